//! When the requests of a failed QP come back.

use std::time::{Duration, Instant};

use bnxt_re::{QpConfig, QueuePair, Rc, Request, Status};

use crate::support::*;

#[test]
fn one_poll_of_an_error_starts_the_flush_on_the_other_cq() {
    on_every_profile(|rig| {
        rig.controls().withhold_terminal_cqes(true);
        let (mut send_cq, mut recv_cq) = (rig.cq(), rig.cq());
        let config = QpConfig::new(&send_cq).recv_cq(&recv_cq);
        let mut qp = rig.pd.create_qp::<Rc>(&config).unwrap();
        let _peer = rig.peer_of(&qp, |it| it);
        qp.recv.post(7, rig.space(8)).unwrap();
        qp.send.post(Request::write(b"x", NOWHERE)).unwrap();
        assert_eq!(next(&mut send_cq).status(), Status::RemoteAccess);
        assert_eq!(outcomes(&drain(&mut recv_cq)), all([7], Status::Flushed));
    });
}

#[test]
fn a_cq_that_is_never_empty_still_flushes() {
    on_every_profile(|rig| {
        let (mut busy, _peer) = rig.pair();
        let window = rig.window(8);
        let mut failed = rig.pd.create_qp::<Rc>(&QpConfig::new(&busy.cq)).unwrap();
        failed.recv.post(7, rig.space(8)).unwrap();
        rig.controls().fail_qp(failed.number());
        let flushed = (0..8).any(|_| {
            busy.post(Request::write(b"x", window.remote()));
            busy.post(Request::write(b"x", window.remote()));
            busy.next().status() == Status::Flushed
        });
        assert!(flushed);
    });
}

#[test]
fn reposting_what_is_flushed_does_not_hold_up_other_qps() {
    on_every_profile(|rig| {
        let (mut healthy, _peer) = rig.pair();
        let window = rig.window(8);
        let mut failed = rig.pd.create_qp::<Rc>(&QpConfig::new(&healthy.cq)).unwrap();
        failed.recv.post(7, rig.space(8)).unwrap();
        rig.controls().fail_qp(failed.number());
        let buffer = healthy.next().into_buffer().unwrap();
        failed.recv.post(8, buffer).unwrap();
        healthy.post(Request::write(b"x", window.remote()).id(1));
        assert_eq!(healthy.outcomes(), [(1, Status::Success), (8, Status::Flushed)]);
    });
}

#[test]
fn either_half_of_a_qp_can_abort_it() {
    on_every_profile(|rig| {
        for by_sender in [true, false] {
            let (mut near, _far) = rig.pair();
            near.expect(0..2);
            let QueuePair { send, recv } = near.qp;
            assert_eq!(send.qp_number(), recv.qp_number());
            if by_sender { send.abort() } else { recv.abort() }.unwrap();
            assert_eq!(outcomes(&drain(&mut near.cq)), all(0..2, Status::Flushed));
        }
    });
}

#[test]
fn a_post_to_a_failed_qp_gives_an_armed_cq_one_event() {
    on_every_profile(|rig| {
        let channel = rig.context.create_channel().unwrap();
        let mut near = rig.end_on(channel.create_cq(4).unwrap(), |it| it);
        let _far = rig.peer_of(&near.qp, |it| it);
        near.fail();
        assert_eq!(near.outcomes(), []);
        // More rounds than the CQ has entries, or the toggle has values.
        for id in 0..20 {
            if id % 4 < 2 {
                near.cq.arm()
            } else {
                near.cq.arm_solicited()
            }
            if id % 2 == 0 {
                near.post(Request::send(b"x").id(id))
            } else {
                near.expect(id..id + 1)
            }
            assert_eq!(channel.next_event(PATIENCE).unwrap(), Some(near.cq.id()));
            assert_eq!(near.outcomes(), [(id, Status::Flushed)]);
            assert_eq!(channel.next_event(Duration::ZERO).unwrap(), None);
        }
        assert_eq!(rig.events(), []);
    });
}

#[test]
fn a_thread_that_sleeps_in_wait_sees_the_marker_of_each_drain() {
    const ROUNDS: u64 = 40;
    on_every_profile(|rig| {
        let mut cq = rig.context.create_channel().unwrap().create_cq(64).unwrap();
        let mut qps: Vec<_> = (0..ROUNDS).map(|_| rig.qp::<Rc>(&cq, |it| it)).collect();
        let (seen, markers) = std::sync::mpsc::channel();
        let started = Instant::now();
        std::thread::scope(|scope| {
            scope.spawn(|| (0..ROUNDS).for_each(|_| seen.send(next(&mut cq).id()).unwrap()));
            for (id, qp) in (0..).zip(&mut qps) {
                qp.send.abort().unwrap();
                std::thread::sleep(Duration::from_millis(id % 2));
                qp.send.post(Request::send(b"marker").id(id)).unwrap();
                assert_eq!(markers.recv_timeout(PATIENCE), Ok(id));
            }
        });
        assert!(started.elapsed() < PATIENCE, "a wait ended only by its time-out");
    });
}

#[test]
fn idle_qps_that_move_to_err_do_not_overflow_their_cq() {
    on_every_profile(|rig| {
        let mut healthy = rig.end_on(rig.context.create_cq(4).unwrap(), |it| it);
        let (_peer, window) = (rig.peer_of(&healthy.qp, |it| it), rig.window(8));
        let idle: Vec<_> = (0..200).map(|_| rig.qp::<Rc>(&healthy.cq, |it| it)).collect();
        idle.iter().for_each(|qp| qp.send.abort().unwrap());
        assert_eq!(rig.events(), []);
        healthy.post(Request::write(b"x", window.remote()));
        assert_eq!(healthy.outcomes(), [(0, Status::Success)]);
    });
}
