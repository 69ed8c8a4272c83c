//! When the requests of a failed QP come back.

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
