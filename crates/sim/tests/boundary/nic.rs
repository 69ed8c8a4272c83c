use std::thread;
use std::time::{Duration, Instant};

use bnxt_re::abi::driver::{AH_ID_OFFSET, ResizeCqRequest};
use bnxt_re::abi::uverbs::command::*;
use bnxt_re::abi::uverbs::*;
use bnxt_re_sim::testing::driver::*;
use bnxt_re_sim::{Profile, Side};
use zerocopy::IntoBytes;

const SEND_CQE: u8 = 0;
const TERMINAL: u8 = 0xe;
const CUT_OFF: u8 = 0xf;
const LOCAL_OPERATION: u8 = 3;
const LOCAL_PROTECTION: u8 = 4;

const CQ: u64 = 4;
const ARM: u64 = 6;
const CUT_OFF_ACK: u64 = 9;
const EPOCH: u32 = 1 << 24;
const TOGGLE_1: u32 = 1 << 25;
const STATE: u32 = 0x1;

fn inject(driver: &Driver, count: usize) {
    (0..count)
        .for_each(|_| driver.adapter.controls().inject_cqe(driver.qp.qpn, Side::Send, [0; 32]));
}

#[test]
fn sends_that_finish_together_share_one_cqe_that_counts_wqes() {
    for (profile, producer) in [(Profile::P5, 3), (Profile::P7, 9)] {
        let driver = Driver::new(profile, RC);
        driver.data.put(0, b"hello");
        (0..3).for_each(|nth| {
            driver.place(nth, &driver.write_wqe(5, driver.key), nth as u64..nth as u64 + 1)
        });
        driver.ring_send(producer);
        assert_eq!(driver.cqes(), [(SEND_CQE, 0, 3)]);
        assert_eq!(
            (&driver.data.get(2048), driver.cq_ring.get(0)),
            (b"hello", QP_HANDLE.to_le_bytes())
        );
        assert_eq!(driver.adapter.violations(), []);
    }
}

#[test]
fn a_variable_mode_error_cqe_holds_the_failing_slot() {
    for (profile, producer, index) in [(Profile::P5, 2, 2), (Profile::P7, 6, 3)] {
        let mut driver = Driver::new(profile, RC);
        let good_key = driver.key;
        driver.place(0, &driver.write_wqe(5, good_key), 0..1);
        driver.key += 1;
        driver.place(1, &driver.write_wqe(5, good_key), 1..2);
        driver.ring_send(producer);
        assert_eq!(
            driver.cqes(),
            [(SEND_CQE, 0, 1), (SEND_CQE, LOCAL_PROTECTION, index), (TERMINAL, 0, 2)]
        );
        driver.assert_reported(&format!(
            "send request 2 (write of 5 bytes): key {:#x} belongs to no region",
            driver.key
        ));
    }
}

#[test]
fn a_region_that_the_program_has_unmapped_is_an_error_and_no_crash() {
    let driver = Driver::new(Profile::P5, RC);
    driver.place(0, &driver.write_wqe(5, driver.key), 0..1);
    driver.data.revoke();
    driver.ring_send(1);
    assert_eq!(driver.cqes()[0], (SEND_CQE, LOCAL_PROTECTION, 1));
    driver.assert_reported("were unmapped");
}

#[test]
fn a_malformed_wqe_fails_and_is_described() {
    let faults = [
        (0, 0xff, "no send WQE has this type"),
        (2, 1, "its size is less than a header"),
        (2, 4, "its size reaches past the doorbell's index"),
        (8, 6, "its SGEs add up to 5 bytes"),
    ];
    for (offset, byte, words) in faults {
        let driver = Driver::new(Profile::P7, RC);
        let mut wqe = driver.write_wqe(5, driver.key);
        wqe[offset] = byte;
        driver.place(0, &wqe, 0..1);
        driver.ring_send(3);
        assert_eq!(driver.cqes()[0], (SEND_CQE, LOCAL_OPERATION, 0));
        driver.assert_reported(words);
    }
}

#[test]
fn a_lost_packet_is_sent_again_only_from_a_right_entry() {
    for (profile, producer) in [(Profile::P5, 1), (Profile::P7, 3)] {
        for (psns, status) in [(0..3, 0), (1..4, LOCAL_OPERATION)] {
            let driver = Driver::new(profile, RC);
            driver.place(0, &driver.write_wqe(600, driver.key), psns);
            driver.adapter.controls().drop_nth_packet(2);
            driver.ring_send(producer);
            assert_eq!(driver.cqes()[0].1, status);
            assert_eq!(driver.adapter.malformed().is_empty(), status == 0);
        }
    }
}

#[test]
fn only_p7_drops_a_doorbell_with_the_wrong_epoch() {
    for (profile, producer, heeds) in [(Profile::P5, 1, false), (Profile::P7, 3, true)] {
        let driver = Driver::new(profile, RC);
        driver.place(0, &driver.write_wqe(5, driver.key), 0..1);
        driver.ring_send(producer | EPOCH);
        assert_eq!(
            (driver.cqes().is_empty(), driver.adapter.malformed().len()),
            (heeds, heeds.into())
        );
    }
}

#[test]
fn a_bad_doorbell_is_described() {
    let faults = [
        (0, SEND_DEPTH, "beyond the ring"),
        (0, 129, "128 WQEs"),
        (CQ, 1, "beyond the last CQE"),
        (7, 0, "only the kernel"),
    ];
    for (kind, index, words) in faults {
        let driver = Driver::new(Profile::P4, RC);
        driver.adapter.controls().pause();
        driver.ring(kind, if kind == CQ { driver.cq.1.cq_id } else { driver.qp.qpn }, index);
        driver.assert_reported(words);
    }
}

#[test]
fn an_arm_gives_one_event_and_a_stale_toggle_none() {
    let driver = Driver::new(Profile::P7, RC);
    let events_after = |arm: u32| {
        driver.ring(ARM, driver.cq.1.cq_id, arm);
        inject(&driver, 2);
        std::iter::from_fn(|| driver.channel.next::<u64>()).count()
    };
    assert_eq!([0, 2, 4 | TOGGLE_1].map(events_after), [1, 0, 1]);
}

#[test]
fn an_arm_behind_a_cqe_has_both_readings() {
    for fires in [true, false] {
        let driver = Driver::new(Profile::P5, RC);
        driver.adapter.controls().arm_fires_for_old_cqes(fires);
        inject(&driver, 1);
        driver.ring(ARM, driver.cq.1.cq_id, 0);
        assert_eq!(driver.channel.next::<u64>().is_some(), fires);
    }
}

#[test]
fn an_arm_fires_once_for_a_cqe_that_came_while_unarmed() {
    let driver = Driver::new(Profile::P5, RC);
    inject(&driver, 1);
    for fires in [true, false] {
        driver.ring(ARM, driver.cq.1.cq_id, 0);
        assert_eq!(driver.channel.next::<u64>().is_some(), fires);
    }
}

#[test]
fn a_full_cq_overruns_and_keeps_its_entries() {
    const CQ_ERROR: u32 = 0;
    let driver = Driver::new(Profile::P5, RC);
    inject(&driver, 7);
    driver.modify(ERR, STATE).unwrap();
    assert_eq!(driver.cqes().len(), 7);
    assert_eq!(driver.events.next().map(|event: AsyncEvent| event.event_type), Some(CQ_ERROR));
    driver.assert_reported("is overrun");
}

#[test]
fn without_cq_errors_an_overrun_shows_as_its_qps_fatal_error() {
    const QP_FATAL: u32 = 1;
    let driver = Driver::new(Profile::P5, RC);
    driver.adapter.controls().withhold_cq_errors();
    inject(&driver, 7);
    driver.place(0, &driver.write_wqe(8, driver.key), 0..1);
    driver.ring_send(1);
    let next = || driver.events.next().map(|event: AsyncEvent| event.event_type);
    assert_eq!([next(), next()], [Some(QP_FATAL), None]);
}

#[test]
fn a_resize_cuts_off_even_a_full_ring_and_wants_its_toggle_back() {
    let (ring, driver) = (Memory::new(), Driver::new(Profile::P7, RC));
    let request = ResizeCq { response: 0, cq_handle: driver.cq.0.cq_handle, cqe: 20 };
    let resize = || {
        driver.node.call::<ResizeCqReply, ()>(
            RESIZE_CQ,
            request,
            ResizeCqRequest { ring: ring.address() },
        )
    };
    inject(&driver, 7);
    assert_eq!(
        [resize(), resize()].map(|reply| reply.map(|reply| reply.0.cqe)),
        [Ok(32), Err(libc::EBUSY)]
    );
    inject(&driver, 1);
    assert_eq!((driver.cqes()[7].0, ring.get(24)), (CUT_OFF, [1]));
    driver.ring(CUT_OFF_ACK, driver.cq.1.cq_id, EPOCH);
    driver.ring(CUT_OFF_ACK, driver.cq.1.cq_id, EPOCH | TOGGLE_1);
    driver.assert_reported("its toggle is not that of the cut-off CQE");
}

#[test]
fn p4_stalls_after_two_to_the_23_datagrams_until_moved_from_rts_to_rts() {
    const STALL: u64 = 1 << 23;
    const BURST: u32 = 64;
    let driver = Driver::new(Profile::P4, UD);
    let attr = AhAttr { dgid: driver.own_gid(), is_global: 1, port_num: 1, ..AhAttr::default() };
    driver
        .node
        .call::<u32, ()>(
            CREATE_AH,
            CreateAh { pd_handle: driver.pd, attr, ..CreateAh::default() },
            (),
        )
        .unwrap();
    let handle =
        u32::from_ne_bytes(Memory(driver.node.0.map(0, 4096, false).unwrap()).get(AH_ID_OFFSET));
    let empty_send: [u32; 6] = [0x02_0000, 0, 0, 0, driver.qp.qpn, handle];
    (0..SEND_DEPTH as usize)
        .for_each(|nth| driver.send_ring.put(nth * STATIC_WQE_BYTES, empty_send.as_bytes()));
    let controls = driver.adapter.controls();
    controls.set_port_up(false);

    (1..=STALL as u32 / BURST + 1).for_each(|burst| driver.ring_send(burst * BURST % SEND_DEPTH));
    assert_eq!(controls.packets_sent(), STALL);
    driver.assert_reported("has stalled");
    driver.modify(RTS, STATE).unwrap();
    assert_eq!(controls.packets_sent(), STALL + u64::from(BURST));
}

#[test]
fn a_send_that_waits_for_a_receive_lets_the_program_post_one() {
    const RECEIVE: u64 = 1;
    const RECEIVE_CQE: u8 = 1;
    const SHORTEST_RNR_TIMER: u8 = 1;
    const RNR_TIMER_AND_RETRIES: u32 = 0x8800;
    let driver = Driver::new(Profile::P5, RC);
    let request = ModifyQp {
        qp_handle: driver.qp.qp_handle,
        attr_mask: RNR_TIMER_AND_RETRIES,
        min_rnr_timer: SHORTEST_RNR_TIMER,
        rnr_retry: 7,
        ..ModifyQp::default()
    };
    driver.node.call::<(), ()>(MODIFY_QP, request, ()).unwrap();
    let mut wqe = driver.write_wqe(4096, driver.key);
    wqe[0] = 0x00;
    driver.place(0, &wqe, 0..16);
    driver.ring_send(1);
    driver.assert_reported("no receive is posted");

    wqe[0] = 0x80;
    driver.receive_ring.put(0, &wqe);
    driver.ring(RECEIVE, driver.qp.qpn, 1);
    let deadline = Instant::now() + Duration::from_secs(60);
    while driver.cqes().len() < 2 && Instant::now() < deadline {
        thread::yield_now();
    }
    let kinds: Vec<_> = driver.cqes().iter().map(|cqe| (cqe.0, cqe.1)).collect();
    assert_eq!(kinds, [(RECEIVE_CQE, 0), (SEND_CQE, 0)]);
}
