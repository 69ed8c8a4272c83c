//! UD queue pairs.

use bnxt_re::{Mtu, QpAttributes, QpState, Request, Status, Ud};
use bnxt_re_sim::Side;

use crate::support::*;

#[test]
fn a_datagram_names_its_sender_and_carries_its_immediate() {
    on_every_profile(|rig| {
        rig.controls().set_next_qp_number(0x01_2345);
        let (mut near, mut far) = (rig.datagram_end(), rig.datagram_end());
        for entry in rig.context.gids().unwrap().into_iter().filter(|it| it.roce_v2) {
            let way = rig.pd.create_ah(&rig.context.route_to(entry.gid).unwrap()).unwrap();
            far.expect(0..1);
            near.post(Request::datagram_with_immediate(b"hello", &way, far.qp.number(), QKEY, 77));
            assert_eq!(near.done().byte_len(), 5);
            let got = far.done();
            let sender = got.sender().unwrap();
            assert_eq!(
                (sender.qp_number, sender.gid, got.immediate()),
                (0x01_2345, entry.gid, Some(77))
            );
            assert_eq!(&data(&got)[GRH..], b"hello");
        }
    });
}

#[test]
fn a_datagram_arrives_with_the_hop_limit_of_its_route() {
    /// Where an IPv4 header has it, in the second half of the GRH's room, and where IPv6 has.
    const TTL: usize = 28;
    const HOP_LIMIT: usize = 7;
    on_every_profile(|rig| {
        let (mut near, mut far) = (rig.datagram_end(), rig.datagram_end());
        for entry in rig.context.gids().unwrap().into_iter().filter(|it| it.roce_v2) {
            let mut route = rig.context.route_to(entry.gid).unwrap();
            route.hop_limit = 9;
            let way = rig.pd.create_ah(&route).unwrap();
            far.expect(0..1);
            near.post(Request::datagram(b"", &way, far.qp.number(), QKEY));
            near.done();
            let is_ipv4 = entry.gid.to_ipv4_mapped().is_some();
            assert_eq!(data(&far.done())[if is_ipv4 { TTL } else { HOP_LIMIT }], 9);
        }
    });
}

#[test]
fn a_datagrams_source_has_24_bits_and_its_length_14() {
    on_every_profile(|rig| {
        let mut end = rig.datagram_end();
        end.expect(0..1);
        let handle = rig.controls().qp_handle(end.qp.number());
        let cqe = wire::Cqe::datagram(handle, 0, 0xffff_c000 | 100, 0xfe_2345);
        rig.controls().inject_cqe(end.qp.number(), Side::Receive, cqe.0);
        let got = end.done();
        assert_eq!((got.source_qp(), got.byte_len()), (Some(0xfe_2345), 100));
    });
}

#[test]
fn a_qp_in_rts_takes_a_new_qkey_and_traffic_follows_it() {
    const NEW: u32 = 0x2222;
    on_every_profile(|rig| {
        let (mut near, mut far, way) =
            (rig.datagram_end(), rig.datagram_end(), rig.address_handle());
        let with_state = QpAttributes::new().state(QpState::ReadyToSend);
        for (attributes, old, new) in [(QpAttributes::new(), QKEY, NEW), (with_state, NEW, QKEY)] {
            far.qp.modify(&attributes.qkey(new)).unwrap();
            let status = far.qp.query().unwrap();
            assert_eq!((status.state, status.qkey), (QpState::ReadyToSend, new));
            far.expect(0..1);
            near.post(Request::datagram(b"old", &way, far.qp.number(), old));
            assert_eq!(far.outcomes(), []);
            near.post(Request::datagram(b"new", &way, far.qp.number(), new));
            assert_eq!(&data(&far.done())[GRH..], b"new");
        }
    });
}

#[test]
fn rts_to_rtr_is_refused_and_a_bad_mask_is_spelled_out() {
    on_every_profile(|rig| {
        let to = |state| QpAttributes::new().state(state);
        let ready = rig.datagram_end();
        refused(ready.qp.modify(&to(QpState::ReadyToReceive)), &["cannot move from RTS to RTR"]);
        refused(
            ready.qp.modify(&QpAttributes::new().qkey(1).send_psn(0)),
            &["surplus attributes: SQ_PSN"],
        );
        assert_eq!(ready.qp.query().unwrap().qkey, QKEY);

        let new = rig.end::<Ud>(|it| it);
        new.qp.modify(&to(QpState::ReadyToReceive)).unwrap();
        let faults = ["missing attributes: SQ_PSN", "surplus attributes: TIMEOUT | RETRY_CNT"];
        let error =
            refused(new.qp.modify(&to(QpState::ReadyToSend).timeout(1).retries(1)), &faults);
        assert_eq!(error.errno(), libc::EINVAL);
    });
}

#[test]
fn a_full_mtu_datagram_lands_in_a_header_and_a_page_and_a_longer_one_is_refused() {
    const HEADER: usize = 4;
    on_every_profile(|rig| {
        assert_eq!(rig.context.port().unwrap().mtu, Mtu::Bytes4096);
        let (mut near, mut far, way) =
            (rig.datagram_end(), rig.datagram_end(), rig.address_handle());
        far.qp.recv.post(0, rig.space(GRH + HEADER).chain(rig.space(4096))).unwrap();
        let datagram = |length| {
            Request::datagram(rig.buffer(&pattern(1, length)), &way, far.qp.number(), QKEY)
        };
        refused(near.qp.send.post(datagram(4097)), &["length is 4097", "limit is 4096"]);
        near.post(datagram(4096));
        refused(near.qp.send.post(datagram(4097)), &["length is 4097", "limit is 4096"]);
        let got = far.done();
        assert_eq!(got.byte_len() as usize, GRH + 4096);
        let mut head = got.into_buffer().unwrap();
        let page = head.unchain().unwrap();
        assert_eq!((&head[GRH..], &page[..]), pattern(1, 4096).split_at(HEADER));
    });
}

#[test]
fn the_ports_mtu_limits_a_datagram_and_an_endpoint() {
    const MTU_1024: u8 = 3;
    on_every_profile(|rig| {
        rig.controls().report_mtu(MTU_1024);
        assert_eq!(rig.pair().0.qp.endpoint().unwrap().mtu, Mtu::Bytes1024);
        let (mut near, far, way) = (rig.datagram_end(), rig.datagram_end(), rig.address_handle());
        let datagram = |length| Request::datagram(rig.space(length), &way, far.qp.number(), QKEY);
        near.post(datagram(1024));
        refused(near.qp.send.post(datagram(1025)), &["length is 1025", "limit is 1024"]);
        assert_eq!(near.done().byte_len(), 1024);
    });
}

#[test]
fn a_datagram_too_long_for_its_buffer_leaves_the_qp_running() {
    on_every_profile(|rig| {
        let (mut near, mut far, way) =
            (rig.datagram_end(), rig.datagram_end(), rig.address_handle());
        far.expect(0..3);
        for length in [1000, 10] {
            near.post(Request::datagram(rig.space(length), &way, far.qp.number(), QKEY));
        }
        assert_eq!(far.outcomes(), [(0, Status::LocalLength), (1, Status::Success)]);
        assert_eq!(far.qp.query().unwrap().state, QpState::ReadyToSend);
    });
}

#[test]
fn a_datagram_keeps_nothing_of_the_one_that_had_its_place() {
    on_every_profile(|rig| {
        let (mut near, mut far, way) =
            (rig.datagram_end(), rig.datagram_end(), rig.address_handle());
        for length in [64, 8] {
            for round in 0..700 {
                let message = pattern(round, length);
                far.expect(0..1);
                near.post(Request::datagram(&message[..], &way, far.qp.number(), QKEY));
                near.done();
                assert_eq!(data(&far.done())[GRH..], message);
            }
        }
    });
}
