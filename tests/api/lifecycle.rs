//! Connecting, resetting, closing and dropping queue pairs.

use bnxt_re::{Endpoint, Mtu, QpAttributes, QpState, Rc, Request, Status};
use bnxt_re_sim::Profile;

use crate::support::*;

#[test]
fn a_query_shows_what_the_connection_set() {
    on_every_profile(|rig| {
        let (near, far) = (rig.end::<Rc>(|it| it), rig.end::<Rc>(|it| it));
        assert_eq!(near.qp.query().unwrap().state, QpState::Init);
        let (local, mut peer) = (near.qp.endpoint().unwrap(), far.qp.endpoint().unwrap());
        (peer.mtu, peer.reads_in_flight) = (Mtu::Bytes1024, 4);
        refused(near.qp.connect(&peer, &local), &["`local` is of QP"]);
        near.qp.connect(&local, &peer).unwrap();
        let status = near.qp.query().unwrap();
        assert_eq!(
            (status.state, status.mtu, status.outgoing_reads),
            (QpState::ReadyToSend, Some(peer.mtu), 4)
        );
        assert_eq!((status.peer_qp, status.route.destination), (peer.qp_number, peer.gid));
        assert_eq!((status.send_psn, status.recv_psn), (local.psn, peer.psn));
    });
}

#[test]
fn an_endpoint_has_a_fixed_byte_form_and_refuses_others() {
    let mut bytes = [0; Endpoint::BYTES];
    bytes[..16].copy_from_slice(&[1, 3, 16, 0, 0, 0, 0, 0, 0, 1, 2, 3, 0, 4, 5, 6]);
    bytes[31] = 1;
    let endpoint = Endpoint::from_bytes(&bytes).unwrap();
    assert_eq!(
        (endpoint.qp_number, endpoint.psn, endpoint.mtu),
        (0x01_0203, 0x04_0506, Mtu::Bytes1024)
    );
    assert!(endpoint.gid.is_loopback() && endpoint.reads_in_flight == 16);
    assert_eq!(endpoint.to_bytes(), bytes);
    refused(Endpoint::from_bytes(&bytes[1..]), &["32 bytes, not 31"]);
    for (offset, fault) in [(0, "version 9"), (1, "MTU code 9"), (8, "24 bits"), (12, "24 bits")] {
        let mut bad = bytes;
        bad[offset] = 9;
        refused(Endpoint::from_bytes(&bad), &[fault]);
    }
}

#[test]
fn attributes_out_of_range_are_named_with_their_limit() {
    on_every_profile(|rig| {
        let (end, none) = (rig.end::<Rc>(|it| it), QpAttributes::new());
        for (attributes, fault) in [
            (none.timeout(32), "TIMEOUT is 32, but the limit is 31"),
            (none.retries(8), "RETRY_CNT is 8, but the limit is 7"),
            (none.send_psn(1 << 24), "SQ_PSN is 16777216"),
            (none.incoming_reads(200), "MAX_DEST_RD_ATOMIC is 200"),
            (none.state(QpState::Reset), "use `reset`"),
            (
                none.state(QpState::ReadyToReceive).peer_qp(2),
                "missing attributes: AV | PATH_MTU | RQ_PSN",
            ),
        ] {
            refused(end.qp.modify(&attributes), &["modify_qp", fault]);
        }
    });
}

#[test]
fn a_rate_limit_reaches_the_kernels_that_have_one() {
    on_every_profile(|rig| {
        let (near, _far) = rig.pair();
        let taken = near.qp.modify(&QpAttributes::new().rate_limit(1000)).is_ok();
        assert_eq!(
            taken,
            [Profile::P7Linux2026, Profile::P7Vendor8].contains(&rig.adapter.profile())
        );
        assert_eq!(rig.controls().rate_limit(near.qp.number()), if taken { 1000 } else { 0 });
    });
}

#[test]
fn a_rate_that_broadcoms_driver_would_refuse_or_drop_is_named() {
    on(&[Profile::P7Vendor8], |rig| {
        let ((near, _far), idle) = (rig.pair(), rig.end::<Rc>(|it| it));
        let rate = |kbit_per_second| QpAttributes::new().rate_limit(kbit_per_second);
        near.qp.modify(&rate(1000)).unwrap();
        refused(near.qp.modify(&rate(0)), &["rate_limit is 0", "minimum is 1"]);
        refused(near.qp.modify(&rate(u32::MAX)), &["rate_limit", "limit is 100000000"]);
        refused(near.qp.modify(&rate(2000).state(QpState::Error)), &["only in RTS"]);
        refused(idle.qp.modify(&rate(2000)), &["only in RTS"]);
        assert_eq!(rig.controls().rate_limit(near.qp.number()), 1000);
    });
}

#[test]
fn reset_and_close_return_every_buffer_from_both_cqs() {
    on_every_profile(|rig| {
        for closing in [false, true] {
            let mut recv_cq = rig.cq();
            let mut near = rig.end(|it| it.recv_cq(&recv_cq));
            let mut far = rig.peer_of(&near.qp, |it| it);
            near.expect(3..5);
            far.expect(0..1);
            far.post(Request::send(b"unpolled"));
            (0..3).for_each(|id| near.post(Request::send(rig.space(8)).id(id)));
            let returned = match closing {
                true => near.qp.close([&mut recv_cq, &mut near.cq]).unwrap(),
                false => near.qp.reset([&mut recv_cq, &mut near.cq]).unwrap(),
            };
            assert_eq!(outcomes(&returned), all(0..5, Status::Flushed));
            assert!(returned.iter().all(|it| it.buffer().is_some()));
            assert!(drain(&mut near.cq).is_empty() && drain(&mut recv_cq).is_empty());
        }
    });
}

#[test]
fn no_completion_outlives_a_reset_on_any_lap() {
    on_every_profile(|rig| {
        let (srq, mut recv_cq) = (rig.pd.create_srq(4, 1).unwrap(), rig.cq());
        let mut near = rig.end(|it| it);
        let mut far = rig.peer_of(&near.qp, |it| it.srq(&srq).recv_cq(&recv_cq));
        let send = |near: &mut End, id| {
            srq.post(id, rig.space(96)).unwrap();
            near.post(Request::send(&[1; 96]).id(id));
        };
        for count in [1, 170, 300, 450] {
            for id in 0..count {
                send(&mut near, id);
                assert_eq!((near.done().id(), next(&mut recv_cq).id()), (id, id));
            }
            send(&mut near, 999);
            assert_eq!(outcomes(&near.reset()), [(999, Status::Flushed)]);
            assert_eq!(
                outcomes(&far.qp.reset([&mut far.cq, &mut recv_cq]).unwrap()),
                [(999, Status::Flushed)]
            );
            near.qp.init().and(far.qp.init()).unwrap();
            connect(&near.qp, &far.qp);
        }
    });
}

#[test]
fn a_purge_keeps_the_completions_of_other_qps_in_order() {
    on_every_profile(|rig| {
        let (mut cq, window) = (rig.cq(), rig.window(8));
        let (mut stays, mut goes) = (rig.qp(&cq, |it| it), rig.qp(&cq, |it| it));
        connect(&stays, &goes);
        for id in 0..6 {
            stays.send.post(Request::write(b"x", window.remote()).id(id)).unwrap();
            goes.send.post(Request::write(b"x", window.remote()).id(100)).unwrap();
        }
        assert_eq!(goes.close([&mut cq]).unwrap().len(), 6);
        stays.send.post(Request::write(b"x", window.remote()).id(6)).unwrap();
        stays.modify(&QpAttributes::new().state(QpState::Error)).unwrap();
        assert_eq!(
            outcomes(&drain(&mut cq)),
            [all(0..6, Status::Success), all(6..7, Status::Flushed)].concat()
        );
    });
}

#[test]
fn completions_that_a_reset_took_back_use_no_room_in_the_cq() {
    on_every_profile(|rig| {
        let mut near = rig.end_on(rig.context.create_cq(4).unwrap(), |it| it);
        let (mut far, window) = (rig.peer_of(&near.qp, |it| it), rig.window(8));
        for round in 0..10 {
            (0..4).for_each(|id| near.post(Request::write(b"x", window.remote()).id(id)));
            if round < 9 {
                reconnect(&mut near, &mut far);
            }
        }
        assert_eq!(rig.events(), []);
        assert_eq!(near.outcomes(), all(0..4, Status::Success));
    });
}

#[test]
fn a_dropped_qps_completions_never_reach_the_qp_that_takes_its_place() {
    on_every_profile(|rig| {
        let (mut cq, window) = (rig.cq(), rig.window(8));
        let objects = rig.controls().live_objects();
        for id in 0..20 {
            let mut qp = rig.qp(&cq, |it| it);
            let _far = rig.peer_of(&qp, |it| it);
            qp.send.post(Request::write(rig.space(8), window.remote()).id(id)).unwrap();
            if id % 3 == 0 {
                assert_eq!(outcomes(&drain(&mut cq)), [(id, Status::Success)]);
            }
        }
        assert!(drain(&mut cq).is_empty());
        assert_eq!(rig.controls().live_objects(), objects, "the poll frees the buffers");
    });
}

#[test]
fn busy_qps_can_be_dropped_while_another_thread_polls() {
    const QPS: u64 = 40;
    on_every_profile(|rig| {
        let (mut cq, window) = (rig.cq(), rig.window(8));
        let config = bnxt_re::QpConfig::new(&cq);
        std::thread::scope(|scope| {
            let churn = scope.spawn(|| {
                for round in 0..QPS {
                    let mut qp = rig.pd.create_qp(&config).unwrap();
                    let _far = rig.peer_of(&qp, |it| it);
                    qp.recv.post(u64::MAX, rig.space(8)).unwrap();
                    for id in round * 8..(round + 1) * 8 {
                        qp.send
                            .post(
                                Request::write(rig.buffer(&id.to_ne_bytes()), window.remote())
                                    .id(id),
                            )
                            .unwrap();
                    }
                }
            });
            let mut last = None;
            while !churn.is_finished() {
                for done in drain(&mut cq) {
                    assert_eq!(
                        (done.status(), data(&done)),
                        (Status::Success, done.id().to_ne_bytes().to_vec())
                    );
                    assert!(last.replace(done.id()) < Some(done.id()));
                }
            }
        });
    });
}

#[test]
fn a_refused_reset_or_close_loses_nothing() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair();
        near.expect(0..1);
        refused(near.qp.reset([&mut far.cq]), &["was not given"]);
        near.qp = refused(near.qp.close([]), &["was not given"]).value;
        rig.controls().fail_nth_call(1, libc::EIO);
        refused(near.qp.reset([&mut near.cq]), &["modify_qp"]);
        rig.controls().fail_nth_call(1, libc::EIO);
        near.qp = refused(near.qp.close([&mut near.cq]), &["destroy_qp"]).value;
        far.post(Request::send(b"alive"));
        assert_eq!(data(&near.done()), b"alive");
    });
}
