//! The function under a small driver that does what Linux's never would.
//!
//! `make test-driver` has the tests under Linux's own.

use std::time::Duration;

use bnxt_re_pci::testing::{DPI, Driver, IOVA, MEMORY_BYTES, Page};
use bnxt_re_pci::{Chip, bytes};

const OUTSIDE: u64 = MEMORY_BYTES as u64;

#[track_caller]
fn expect_explanation(driver: &mut Driver, words: &str) {
    let lines = driver.function.take_explanations();
    assert!(lines.iter().any(|line| line.contains(words)), "no {words:?} in {lines:?}");
}

/// Writes from the source page to the target, and gives the status of the CQE.
fn write(driver: &mut Driver) -> u8 {
    driver.poke(Page::Source, 0, b"hello");
    driver.poke(Page::Sq, 0, &driver.write_request(5));
    // Its MSN entry: PSNs from 0 to 1.
    driver.poke(Page::SqTable, 0, &(1u64 << 24).to_le_bytes());
    driver.ring(0, u64::from(driver.qp) << 32 | 3);
    let [phase, status] = driver.peek(Page::Cq, 24);
    assert_eq!(phase, 1);
    status
}

#[test]
fn bad_commands_fail_with_a_reason_and_leave_the_function_working() {
    let mut driver = Driver::load(Chip::P7);
    let (cq, list) = (Page::Cq.address(), Page::RegionList.address());
    for (command, words) in [
        (bytes!(16, 0 => 0x7fu8), "not supported"),
        (bytes!(64, 0 => 0x09u8, 36 => 128u32, 40 => OUTSIDE), "not in the guest's"),
        (bytes!(64, 0 => 0x09u8, 36 => 129u32, 40 => cq), "beyond a page list"),
        (bytes!(64, 0 => 0x09u8, 24 => 1u8, 36 => 300u32, 40 => list), "ends too soon"),
        (bytes!(64, 0 => 0x09u8, 24 => 3u8, 36 => 1u32, 40 => cq), "level 3"),
        (bytes!(64, 0 => 0x09u8, 28 => 3u16, 36 => 128u32, 40 => cq), "ring 3 is no NQ"),
        (bytes!(64, 0 => 0x09u8, 36 => u32::MAX, 40 => cq), "cannot have 4294967295 entries"),
        (bytes!(64, 0 => 0x0fu8, 16 => 12u8 << 2, 24 => list, 32 => IOVA, 40 => 4097u64), "holds"),
        (bytes!(64, 0 => 0x15u8, 42 => 9u16), "no GID 9"),
        (bytes!(144, 0 => 0x03u8, 20 => 77u32), "no QP 0x4d"),
        (bytes!(16, 0 => 0x83u8, 6 => 10u8, 8 => u64::MAX), "not in the guest's"),
    ] {
        assert_eq!(driver.command(command), None, "{words}");
        expect_explanation(&mut driver, words);
    }
    assert_eq!(write(&mut driver), 0);
    assert_eq!(&driver.peek(Page::Target, 0), b"hello");
    assert_eq!(driver.function.take_explanations(), [""; 0]);
}

#[test]
fn bad_rings_and_doorbells_are_refused_with_a_reason() {
    let mut driver = Driver::load(Chip::P5);
    let ring = |vector: u16, address: u64| bytes!(96, 0 => 0x50u16, 20 => 5u8, 24 => address, 40 => 16u32, 44 => vector);
    for (request, words) in [(ring(32, 0), "vector 32"), (ring(0, OUTSIDE), "not in the guest's")] {
        assert_eq!(driver.hwrm(request), Err(2));
        expect_explanation(&mut driver, words);
    }
    for (dpi, doorbell, words) in [
        (0, 0xb << 60 | 256, "beyond the ring"),
        (0, 0xb << 60 | 99 << 32, "no ring 99"),
        (1, 0xb << 60, "only the kernel's page"),
    ] {
        driver.ring(dpi, doorbell);
        expect_explanation(&mut driver, words);
    }
}

#[test]
fn a_page_that_leaves_the_guests_memory_fails_the_request() {
    const LOCAL_PROTECTION_ERROR: u8 = 4;
    let mut driver = Driver::load(Chip::P7);
    driver.poke(Page::RegionList, 0, &OUTSIDE.to_le_bytes());
    assert_eq!(write(&mut driver), LOCAL_PROTECTION_ERROR);
}

#[test]
fn a_function_that_is_reset_leaves_the_guests_memory_alone() {
    let mut driver = Driver::load(Chip::P7);
    driver.function.receive(&[1; 60], driver.now);
    assert_eq!(driver.peek(Page::Target, 0), [1; 60]);

    let mut driver = Driver::load(Chip::P7);
    driver.hwrm(bytes!(24, 0 => 0x11u16)).unwrap();
    driver.function.receive(&[1; 60], driver.now);
    driver.run(Duration::from_secs(1));
    assert_eq!(driver.peek(Page::Target, 0), [0; 60]);
}

#[test]
fn a_large_send_leaves_as_segments_with_their_own_numbers_and_checksums() {
    const HEADERS: [u8; 54] = [
        2, 2, 2, 2, 2, 3, 2, 2, 2, 2, 2, 2, 0x08, 0x00, // Ethernet
        0x45, 0, 0, 0, 0xff, 0xff, 0x40, 0, 64, 6, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2, // IPv4
        0, 1, 0, 2, 0xff, 0xff, 0xff, 0xfe, 0, 0, 0, 9, 0x50, 0x19, 1, 0, 0, 0, 0, 0, // TCP
    ];
    let mut driver = Driver::load(Chip::P7);
    driver.poke(Page::Source, 0, &[&HEADERS[..], b"one large send"].concat());
    let descriptors = bytes!(32, 0 => 0x0250u16, 2 => 68u16, 8 => Page::Source.address(),
        16 => 0x20u16, 20 => 9u16);
    driver.poke(Page::Transmit, 0, &descriptors);
    driver.ring(0, 1 << 56 | u64::from(driver.transmit_ring) << 32 | 2);
    let hex = |frame: &Vec<u8>| frame[14..].iter().map(|byte| format!("{byte:02x}")).collect();
    let frames: Vec<String> = driver.function.outgoing().iter().map(hex).collect();
    // As Scapy makes them.
    assert_eq!(
        frames,
        [
            "45000031ffff40004006b6c3c0000201c000020200010002fffffffe0000000950100100126500006f6e65206c61726765",
            "4500002d000040004006b6c7c0000201c00002020001000200000007000000095019010040ce00002073656e64",
        ]
    );
}

/// Rings the RQ with each index, after writing the copy that goes with it, and destroys the QP.
fn ring_with_copies(steps: &[(u64, Option<u64>)]) -> Vec<String> {
    let mut driver = Driver::load(Chip::P7);
    let rq = 1 << 60 | 1 << 58 | u64::from(driver.qp) << 32;
    for &(index, copy) in steps {
        if let Some(copy) = copy {
            driver.poke(Page::Copies, 128, &(rq | copy).to_le_bytes());
        }
        driver.ring(DPI, rq | index);
    }
    driver.command(bytes!(32, 0 => 0x02u8, 16 => driver.qp)).unwrap();
    driver.function.take_explanations()
}

#[test]
fn a_doorbell_copy_may_be_ahead_but_not_stale_or_missing() {
    assert_eq!(ring_with_copies(&[(1, Some(1))]), [""; 0]);
    assert_eq!(ring_with_copies(&[(1, Some(2)), (2, None)]), [""; 0]);
    assert_eq!(
        ring_with_copies(&[(1, Some(1)), (2, None)]),
        ["malformed: Rq 0x2: its doorbell 0x1400000200000002 had the copy 0x1400000200000001"]
    );
    assert_eq!(
        ring_with_copies(&[(1, None)]),
        ["malformed: Rq 0x2: its doorbell 0x1400000200000001 had no copy"]
    );
}

#[test]
fn a_table_of_copies_that_links_to_itself_is_given_up() {
    let mut driver = Driver::load(Chip::P7);
    driver.poke(Page::CopyTable, 0, &bytes!(16, 0 => 5u8, 8 => Page::CopyTable.address()));
    driver.ring(DPI, 1 << 60 | u64::from(driver.qp) << 32 | 1);
    expect_explanation(&mut driver, "more than 64 pages");
}

#[test]
fn a_cq_error_goes_only_to_a_driver_that_has_named_its_version() {
    const QP_ERROR: u8 = 0xc0;
    const CQ_ERROR: u8 = 0xc1;
    for (flags, expected) in [(0u16, &[QP_ERROR][..]), (4, &[QP_ERROR, CQ_ERROR])] {
        let mut driver = Driver::load(Chip::P7);
        driver.command(bytes!(112, 0 => 0x80u8, 2 => flags)).unwrap();
        for request in 0..130u64 {
            let slot = 3 * request % 256;
            for (nth, bytes) in (slot..).zip(driver.write_request(5).chunks(16)) {
                driver.poke(Page::Sq, nth % 256 * 16, bytes);
            }
            let entry = slot << 48 | (request + 1) << 24 | request;
            driver.poke(Page::SqTable, request * 8, &entry.to_le_bytes());
            let next = slot + 3;
            let epoch = (3 * request + 3) / 256 % 2;
            driver.ring(0, u64::from(driver.qp) << 32 | epoch << 24 | (next % 256));
        }
        let mut events: Vec<_> =
            std::iter::from_fn(|| driver.next_creq_entry()).map(|entry| entry[9]).collect();
        events.sort();
        assert_eq!(events, expected);
    }
}

#[test]
fn a_cqs_arm_may_have_its_copy_in_any_word_of_the_block() {
    for (word, is_copied) in [(1, true), (2, true), (4, false)] {
        let mut driver = Driver::load(Chip::P7);
        let table = bytes!(64, 0 => 0x1a3u16, 16 => 0x19u16, 24 => Page::CopyTable.address());
        driver.hwrm(table).unwrap();
        let create = bytes!(64, 0 => 0x09u8, 32 => DPI, 36 => 128u32, 40 => Page::Cq.address());
        let cq = driver.command(create).unwrap();
        let arm = 6 << 60 | 1 << 58 | u64::from(cq) << 32;
        driver.poke(Page::Copies, 128 + 8 * word, &arm.to_le_bytes());
        driver.ring(DPI, arm);
        driver.command(bytes!(32, 0 => 0x0au8, 16 => cq)).unwrap();
        let lines = driver.function.take_explanations();
        assert_eq!(lines.is_empty(), is_copied, "word {word}: {lines:?}");
    }
}

#[test]
fn only_qp1_and_the_kernels_qps_may_use_bus_addresses() {
    const GSI: u8 = 7;
    const UD: u8 = 4;
    for (qp_type, dpi, succeeds) in [(UD, 0u8, true), (UD, 16, false), (GSI, 16, true)] {
        let mut driver = Driver::load(Chip::P7);
        let create = bytes!(64, 0 => 0x09u8, 36 => 128u32, 40 => Page::Cq.address());
        let cq = driver.command(create).unwrap();
        let ah = driver.command(bytes!(64, 0 => 0x15u8, 24 => 1u128.swap_bytes())).unwrap();
        let create = bytes!(112, 0 => 0x01u8, 24 => 0x16u32, 28 => qp_type, 29 => 1u8, 32 => dpi,
            36 => 256u32, 40 => 32u32, 46 => 6u16, 48 => cq, 52 => cq,
            64 => Page::SqList.address(), 72 => Page::Rq.address());
        let qp = driver.command(create).unwrap();
        for state in 1..=3u8 {
            driver.command(bytes!(144, 0 => 0x03u8, 16 => 1u32, 20 => qp, 24 => state)).unwrap();
        }
        let send = bytes!(48, 0 => 0x03_01_00u32, 8 => 8u32, 16 => 1u32, 20 => ah,
            32 => Page::Source.address(), 40 => u32::MAX, 44 => 8u32);
        driver.poke(Page::Sq, 0, &send);
        driver.ring(0, u64::from(qp) << 32 | 3);
        let [phase, status] = driver.peek(Page::Cq, 24);
        assert_eq!((phase, status == 0), (1, succeeds), "type {qp_type}, DPI {dpi}");
    }
}
