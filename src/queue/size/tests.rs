use proptest::prelude::*;

use super::*;

/// A context under any driver, with the limits that drivers report in its mode.
fn sizers() -> impl Strategy<Value = Sizer> {
    let chips = prop::sample::select(vec![Chip::P4, Chip::P5, Chip::P7]);
    (chips, any::<[bool; 5]>()).prop_map(
        |(chip, [variable, exact_depths, msn_table, counts, reserve])| {
            let capabilities = Capabilities {
                chip,
                wqe_mode: if variable { WqeMode::Variable } else { WqeMode::Static },
                exact_depths,
                msn_table,
                reserved_wqes: if counts && !reserve { 0 } else { 128 },
                kernel_counts_slots: counts,
                max_recv_entries: counts.then_some(1 << 16),
                rate_limit: false,
                max_cq_depth: 0xf_ffff,
            };
            let (max_qp_wr, max_sge) = if variable { (4351, 13) } else { (65405, 6) };
            let device = QueryDeviceReply {
                max_qp_wr,
                max_sge,
                max_srq_wr: 65534,
                max_srq_sge: 13,
                ..<_>::default()
            };
            Sizer::new(capabilities, &device)
        },
    )
}

/// Mostly small, as programs' depths are, and often at an edge.
fn up_to(most: u32) -> impl Strategy<Value = u32> {
    prop_oneof![0..=most.min(600), 0..=most, most.saturating_sub(200)..=most]
}

fn queues() -> impl Strategy<Value = (Sizer, QpCapacity)> {
    sizers().prop_flat_map(|sizer| {
        let Limits { queue_depth, sges, inline_bytes, .. } = sizer.limits;
        (up_to(queue_depth), 0..=sges, 0..=inline_bytes).prop_map(
            move |(depth, sges, inline_bytes)| {
                let (send_depth, recv_depth, send_sges, recv_sges) = (depth, depth, sges, sges);
                (sizer, QpCapacity { send_depth, recv_depth, send_sges, recv_sges, inline_bytes })
            },
        )
    })
}

/// The WQEs and the slots that a kernel driver works out from a command's caps.
fn kernels_send_ring(sizer: &Sizer, wanted: &QpCapacity) -> (u32, u32) {
    let Capabilities { exact_depths, reserved_wqes, .. } = sizer.capabilities;
    let asked = wanted.send_depth + reserved_wqes + 1;
    let rounded = if exact_depths { asked } else { asked.next_power_of_two() };
    let wqes = rounded.min(sizer.kernel_max_wr + reserved_wqes + 1);
    let bytes = 32 + (16 * wanted.send_sges.max(1)).max(wanted.inline_bytes.next_multiple_of(16));
    (wqes, (wqes * bytes / 16).next_multiple_of(256))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, failure_persistence: None, ..<_>::default() })]

    #[test]
    fn a_send_ring_is_the_kernels_and_holds_its_depth((sizer, wanted) in queues()) {
        let Capabilities { wqe_mode, kernel_counts_slots, .. } = sizer.capabilities;
        let (wqes, slots) = kernels_send_ring(&sizer, &wanted);
        let sized = sizer.send(QpType::Rc, &wanted);
        let too_large = wqe_mode == WqeMode::Variable && kernel_counts_slots && slots > 0xffff;
        prop_assert_eq!(sized.is_err(), too_large);
        let Ok(size) = sized else { return Ok(()) };

        let largest = match wqe_mode {
            WqeMode::Static => 8,
            WqeMode::Variable => 2 + size.sges.max(wanted.inline_bytes.div_ceil(16)),
        };
        match wqe_mode {
            WqeMode::Static => prop_assert_eq!((size.entries, size.slots), (wqes, wqes * 8)),
            WqeMode::Variable if kernel_counts_slots => prop_assert_eq!(size.slots, slots),
            WqeMode::Variable => prop_assert_eq!(size.slots % 256, 0),
        }
        prop_assert!(size.entries <= 0xffff);
        prop_assert!(size.depth >= wanted.send_depth && size.depth * largest < size.slots);
        let table = match size.table {
            TableFormat::Msn { mask } if size.depth <= mask + 1 => 16 * size.entries.next_power_of_two(),
            TableFormat::LongPsn => 16 * size.entries,
            TableFormat::ShortPsn => 8 * size.entries,
            other => return Err(TestCaseError::fail(format!("{other:?} cannot hold the depth"))),
        };
        prop_assert!(size.bytes >= (size.slots as usize * 16).next_multiple_of(4096) + table as usize);
    }

    #[test]
    fn a_receive_ring_is_the_kernels_and_keeps_an_entry_empty((sizer, wanted) in queues()) {
        let size = sizer.recv(&wanted).unwrap();
        let Capabilities { exact_depths, max_recv_entries, .. } = sizer.capabilities;
        let asked = wanted.recv_depth + 1;
        let rounded = if exact_depths { asked } else { asked.next_power_of_two() };
        prop_assert_eq!(size.entries, rounded.min(max_recv_entries.unwrap_or(sizer.kernel_max_wr + 1)));
        prop_assert!((wanted.recv_depth..size.entries).contains(&size.depth));
        prop_assert!(size.entry_slots >= 2 + size.sges);
        prop_assert!(size.bytes >= (size.entries * size.entry_slots * 16) as usize);
    }

    #[test]
    fn an_srq_maps_all_that_the_kernel_pins_for_firmware_with_more_sges(
        sizer in sizers(),
        depth in up_to(65532),
    ) {
        let size = sizer.shared_recv(depth + 1, 6).unwrap();
        prop_assert!((depth + 1..size.entries).contains(&size.depth));
        prop_assert_eq!((size.entry_slots, size.bytes), (8, size.entries as usize * 240));
    }

    #[test]
    fn a_cq_holds_its_depth_between_doorbells(sizer in sizers(), depth in up_to(0xf_fffe)) {
        let size = sizer.cq("create_cq", depth + 1).unwrap();
        prop_assert!(size.depth > depth && size.release_every > 0);
        prop_assert!(size.depth + size.release_every <= size.entries);
    }
}
