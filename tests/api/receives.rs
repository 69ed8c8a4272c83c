//! Receive queues, a QP's own and shared ones.

use bnxt_re::{AsyncEvent, Rc, Request, SharedRecvQueue, Status};

use crate::support::*;

fn fill(rig: &Rig, srq: &SharedRecvQueue, first_id: u64) {
    let buffers = rig.pd.buffers(srq.room() as usize, 64).unwrap();
    (first_id..).zip(buffers).for_each(|(id, buffer)| srq.post(id, buffer).unwrap());
}

/// A sender, and a receiver that draws on `srq`.
fn pair_on(rig: &Rig, srq: &SharedRecvQueue) -> (End, End) {
    let near = rig.end(|it| it);
    let far = rig.peer_of(&near.qp, |it| it.srq(srq));
    (near, far)
}

#[test]
fn an_empty_receive_has_one_empty_sge_even_in_a_used_entry() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair_with(|it| it.depths(16, 1).sges(1, 0));
        assert_eq!(far.qp.capacity().recv_sges, 1);
        let trace = rig.controls().trace();
        for _ in 0..4 {
            far.expect(0..1);
            near.post(Request::send(b"data"));
            assert_eq!(data(&far.done()), b"data");
        }
        // SAFETY: the list is empty.
        unsafe { far.qp.recv.post_raw(7, &[]) }.unwrap();
        near.post(Request::send(b""));
        assert_eq!(far.done().id(), 7);
        let wqe = wire::receives(&trace).pop().unwrap();
        assert_eq!(wqe[2 * wire::SLOT..], [0; wire::SLOT]);
    });
}

#[test]
fn receives_are_refused_when_too_many_too_long_in_reset_or_beside_an_srq() {
    on_every_profile(|rig| {
        let mut end = rig.end::<Rc>(|it| it);
        end.expect(0..end.qp.capacity().recv_depth.into());
        assert_eq!(
            refused(end.qp.recv.post(0, rig.space(1)), &["full"]).error.errno(),
            libc::ENOMEM
        );
        refused(end.qp.recv.post(0, rig.chain(&[0; 3], 1)), &["SGEs is 3", "limit is 2"]);
        end.reset();
        refused(end.qp.recv.post(0, rig.space(1)), &["RESET"]);

        let srq = rig.pd.create_srq(4, 1).unwrap();
        let refusal =
            refused(rig.end::<Rc>(|it| it.srq(&srq)).qp.recv.post(0, rig.space(9)), &["SRQ"]);
        assert_eq!((refusal.error.errno(), refusal.value.len()), (libc::EINVAL, 9));
        fill(rig, &srq, 0);
        refused(srq.post(0, rig.space(1)), &["full"]);
        refused(srq.post(0, rig.chain(&[0; 2], 1)), &["SGEs is 2", "limit is 1"]);
    });
}

#[test]
fn a_message_too_long_for_its_buffer_fails_both_ends() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair();
        far.expect(0..2);
        near.post(Request::send(rig.space(257)));
        assert_eq!(near.outcomes(), [(0, Status::RemoteInvalidRequest)]);
        let failed = drain(&mut far.cq);
        assert_eq!(outcomes(&failed), [(0, Status::LocalLength), (1, Status::Flushed)]);
        assert!(failed.iter().all(|it| data(it).is_empty()));
    });
}

#[test]
fn a_send_waits_for_a_receive_unless_its_retries_run_out() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair();
        near.post(Request::send(b"patient"));
        assert_eq!(near.outcomes(), []);
        far.expect(0..1);
        assert_eq!(data(&far.done()), b"patient");

        let (mut near, far) = (rig.end(|it| it), rig.end(|it| it));
        connect_impatiently(&near.qp, &far.qp, 0, 2);
        near.post(Request::send(b"hasty"));
        assert_eq!(near.next().status(), Status::RnrRetryExceeded);
    });
}

#[test]
fn an_srq_goes_round_while_one_of_its_completions_stays_unpolled() {
    on_every_profile(|rig| {
        let srq = rig.pd.create_srq(3, 2).unwrap();
        let (mut slow, mut busy) = (pair_on(rig, &srq), pair_on(rig, &srq));
        srq.post(1000, rig.space(64)).unwrap();
        slow.0.post(Request::send(b"slow"));
        for id in 0..50 {
            srq.post(id, rig.chain(&[0; 64], 32)).unwrap();
            busy.0.post(Request::send(&pattern(id, 50)[..]));
            busy.0.done();
            let got = busy.1.done();
            assert_eq!(
                (got.id(), got.qp_number(), data(&got)),
                (id, busy.1.qp.number(), pattern(id, 50))
            );
        }
        let got = slow.1.done();
        assert_eq!((got.id(), data(&got)), (1000, b"slow".to_vec()));
    });
}

#[test]
fn closing_a_qp_frees_the_srq_entries_of_its_unpolled_completions() {
    on_every_profile(|rig| {
        let srq = rig.pd.create_srq(4, 1).unwrap();
        fill(rig, &srq, 0);
        let (mut near, mut far) = pair_on(rig, &srq);
        near.post(Request::send(b"unread"));
        assert_eq!(outcomes(&far.qp.close([&mut far.cq]).unwrap()), [(0, Status::Flushed)]);
        assert_eq!(srq.room(), 1);
        srq.post(0, rig.space(1)).unwrap();

        let (mut near, mut far) = pair_on(rig, &srq);
        near.post(Request::send(b"unread"));
        drop(far.qp);
        assert!(far.cq.poll().unwrap().is_none());
        assert_eq!(srq.room(), 1);
    });
}

/// Tops `srq` up, and checks that a new connection gets a message through each of its entries.
fn assert_whole(rig: &Rig, srq: &SharedRecvQueue) {
    fill(rig, srq, 0);
    let (mut near, mut far) = pair_on(rig, srq);
    (0..srq.depth()).for_each(|_| near.post(Request::send(b"ping")));
    assert_eq!(far.outcomes().len(), srq.depth() as usize);
}

#[test]
fn a_qp_that_ends_in_mid_message_costs_no_srq_entry() {
    on_every_profile(|rig| {
        for ending in ["close", "reset", "drop"] {
            let srq = rig.pd.create_srq(4, 1).unwrap();
            srq.post(7, rig.space(8192)).unwrap();
            let (mut near, mut far) = pair_on(rig, &srq);
            rig.controls().drop_nth_packet(2);
            near.post(Request::send(rig.space(8192)));
            drop(near);
            assert_eq!(far.outcomes(), [], "only half of the message was to arrive");
            let returned = match ending {
                "close" => Some(far.qp.close([&mut far.cq]).unwrap()),
                "reset" => Some(far.reset()),
                _ => {
                    drop(far.qp);
                    None
                }
            };
            if let Some(returned) = returned {
                assert_eq!(outcomes(&returned), [(7, Status::Flushed)], "{ending}");
            }
            assert_whole(rig, &srq);
        }
    });
}

#[test]
fn a_cq_that_is_dropped_with_completions_costs_no_srq_entry() {
    on_every_profile(|rig| {
        for cq_goes_first in [false, true] {
            let srq = rig.pd.create_srq(4, 1).unwrap();
            fill(rig, &srq, 0);
            let (mut near, End { qp, cq }) = pair_on(rig, &srq);
            (0..3).for_each(|_| near.post(Request::send(b"unread")));
            if cq_goes_first {
                drop((cq, qp))
            } else {
                drop((qp, cq))
            }
            assert_whole(rig, &srq);
        }
    });
}

#[test]
fn a_failed_qp_leaves_the_srqs_receives_to_the_others() {
    on_every_profile(|rig| {
        let srq = rig.pd.create_srq(4, 1).unwrap();
        fill(rig, &srq, 0);
        let ((_near, mut failed), (mut near, mut far)) = (pair_on(rig, &srq), pair_on(rig, &srq));
        failed.fail();
        assert_eq!(failed.outcomes(), []);
        let last = AsyncEvent::LastReceiveReached(failed.qp.number());
        assert_eq!(rig.events() == [last], MODERN.contains(&rig.adapter.profile()));
        near.post(Request::send(b"alive"));
        assert_eq!(far.outcomes(), [(0, Status::Success)]);
    });
}

#[test]
fn an_srq_warns_once_for_each_limit_that_is_set() {
    on_every_profile(|rig| {
        let srq = rig.pd.create_srq(7, 1).unwrap();
        let (mut near, mut far) = pair_on(rig, &srq);
        refused(srq.set_limit(srq.depth() + 1), &["srq_limit"]);
        for armed in [true, true, false, true, true, true] {
            fill(rig, &srq, 0);
            if armed {
                srq.set_limit(3).unwrap();
                assert_eq!(srq.limit().unwrap(), 3);
            }
            for left in (0..srq.depth()).rev() {
                near.post(Request::send(b"one"));
                _ = (near.done(), far.done());
                let due = (armed && left == 2).then_some(AsyncEvent::SrqLimitReached(srq.id()));
                assert_eq!(rig.events(), due.as_slice());
            }
        }
    });
}

#[test]
fn an_srq_closes_only_when_unused_and_returns_its_buffers() {
    on_every_profile(|rig| {
        let srq = rig.pd.create_srq(3, 1).unwrap();
        fill(rig, &srq, 0);
        let (user, clone) = (rig.end::<Rc>(|it| it.srq(&srq)), srq.clone());
        let srq = refused(srq.close(), &["still has the SRQ"]).value;
        drop(user.qp);
        let srq = refused(srq.close(), &["still has the SRQ"]).value;
        drop(clone);
        let left = srq.close().unwrap();
        assert_eq!(outcomes(&left), all(0..3, Status::Flushed));
        assert!(left.iter().all(|it| it.buffer().is_some()));
    });
}
