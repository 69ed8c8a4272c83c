//! Errors, flushes, and CQEs that make no sense.

use bnxt_re::{Completion, Error, QpState, Request, Status, WqeMode};
use bnxt_re_sim::Side;

use crate::support::wire::Cqe;
use crate::support::*;

/// A QP that has sends 0 to 2 and receives 10 and 11 outstanding, and whose adapter does nothing.
struct Stalled<'a> {
    rig: &'a Rig,
    end: End,
    handle: u64,
    _peer: End,
}

impl<'a> Stalled<'a> {
    fn new(rig: &'a Rig) -> Self {
        let (mut end, peer) = rig.pair();
        rig.controls().pause();
        end.expect(10..12);
        for id in 0..3 {
            end.post(Request::send(rig.space(8)).id(id));
        }
        Self { rig, handle: rig.controls().qp_handle(end.qp.number()), end, _peer: peer }
    }

    fn inject(&self, cqe: Cqe) {
        self.rig.controls().inject_cqe(self.end.qp.number(), Side::Send, cqe.0);
    }

    /// Each of `cqes` must be an error that costs no request, after which good CQEs still count.
    #[track_caller]
    fn drops(mut self, cqes: impl IntoIterator<Item = Cqe>, fault: &str) {
        for cqe in cqes {
            self.inject(cqe);
            let error = refused(self.end.cq.poll(), &["poll_cq", fault]);
            assert!(matches!(error, Error::Device { .. }));
            assert_eq!(self.end.outcomes(), []);
        }
        self.inject(Cqe::send(self.handle, 3));
        self.inject(Cqe::receive(self.handle, 0, 1));
        assert_eq!(self.end.outcomes(), all([0, 1, 2, 10], Status::Success));
    }
}

#[test]
fn a_cqe_with_a_bad_handle_is_an_error() {
    on_every_profile(|rig| {
        let qp = Stalled::new(rig);
        let handles = (0..u64::BITS).map(|bit| qp.handle ^ 1 << bit).chain([u64::MAX]);
        let cqes =
            handles.flat_map(|it| [Cqe::send(it, 1), Cqe::receive(it, 0, 1), Cqe::terminal(it, 1)]);
        let cqes: Vec<_> = cqes.collect();
        qp.drops(cqes, "handle");
    });
}

#[test]
fn a_cqe_with_a_bad_index_is_an_error() {
    on_every_profile(|rig| {
        let qp = Stalled::new(rig);
        let cqes = [0, 4, 100, u16::MAX].map(|index| Cqe::send(qp.handle, index));
        qp.drops(cqes, "no send at index");
    });
}

#[test]
fn a_cqe_with_a_bad_tag_is_an_error() {
    on_every_profile(|rig| {
        let qp = Stalled::new(rig);
        let cqes = [1, 2, 1000, 0xf_ffff].map(|tag| Cqe::receive(qp.handle, tag, 1));
        qp.drops(cqes, "no receive with tag");
    });
}

#[test]
fn a_cut_off_cqe_with_no_resize_is_an_error() {
    on_every_profile(|rig| Stalled::new(rig).drops([Cqe::cut_off(1)], "no resize"));
}

#[test]
fn a_cqe_of_an_unknown_type_or_with_handle_0_is_skipped() {
    on_every_profile(|rig| {
        let mut qp = Stalled::new(rig);
        for cqe in (4..0xe).map(Cqe::of_type) {
            qp.inject(cqe);
            qp.inject(cqe.with(0, qp.handle.to_le_bytes()));
        }
        for cqe in [Cqe::send(0, 1), Cqe::receive(0, 0, 1), Cqe::terminal(0, 1)] {
            qp.inject(cqe);
        }
        qp.inject(Cqe::send(qp.handle, 2));
        assert_eq!(qp.end.outcomes(), all(0..2, Status::Success));
    });
}

#[test]
fn an_srq_tag_counts_only_once_and_only_if_posted() {
    on_every_profile(|rig| {
        let srq = rig.pd.create_srq(4, 1).unwrap();
        let mut end = rig.end::<bnxt_re::Rc>(|it| it.srq(&srq));
        srq.post(9, rig.space(8)).unwrap();
        let handle = rig.controls().qp_handle(end.qp.number());
        for (tag, is_posted) in [(1, false), (0xf_ffff, false), (0, true), (0, false)] {
            rig.controls().inject_cqe(
                end.qp.number(),
                Side::Receive,
                Cqe::receive(handle, tag, 1).0,
            );
            assert_eq!(end.cq.poll().ok().flatten().map(|it| it.id()), is_posted.then_some(9));
        }
        assert_eq!(srq.room(), srq.depth());
    });
}

#[test]
fn a_length_beyond_the_buffer_is_a_failure_and_not_a_slice() {
    on_every_profile(|rig| {
        let mut qp = Stalled::new(rig);
        for (tag, length) in [(0, 257), (1, u32::MAX)] {
            qp.inject(Cqe::receive(qp.handle, tag, length));
            let got = qp.end.next();
            assert_eq!(
                (got.status(), got.byte_len(), data(&got)),
                (Status::LocalLength, 0, vec![])
            );
        }
    });
}

#[test]
fn an_error_cqe_with_a_bad_index_stops_the_qp_and_loses_no_buffer() {
    on_every_profile(|rig| {
        let mut qp = Stalled::new(rig);
        qp.inject(Cqe::send(qp.handle, 100).status(7));
        refused(qp.end.cq.poll(), &["no send at index 100"]);
        assert_eq!(qp.end.outcomes(), all([0, 1, 2, 10, 11], Status::Flushed));
        assert_eq!(qp.end.qp.query().unwrap().state, QpState::Error);
    });
}

#[test]
fn each_status_of_the_adapter_has_its_name() {
    use Status::*;
    let of_sends = [
        BadResponse,
        LocalLength,
        LocalOperation,
        LocalProtection,
        MemoryOperation,
        RemoteInvalidRequest,
        RemoteAccess,
        RemoteOperation,
        RnrRetryExceeded,
        RetryExceeded,
        Flushed,
        General,
    ];
    let of_receives = [
        LocalAccess,
        LocalLength,
        LocalProtection,
        LocalOperation,
        MemoryOperation,
        RemoteInvalidRequest,
        Flushed,
        Flushed,
        General,
    ];
    on_every_profile(|rig| {
        let first_failure = |cqe: &dyn Fn(u64) -> Cqe| {
            let mut qp = Stalled::new(rig);
            qp.inject(cqe(qp.handle));
            let failed = drain(&mut qp.end.cq);
            assert_eq!(failed.len(), 5);
            (failed[0].id(), failed[0].status(), failed[0].vendor_status())
        };
        // A variable ring's error CQE has the WQE's own slot.
        let first = u16::from(rig.context.wqe_mode() == WqeMode::Static);
        for (code, status) in (1..).zip(of_sends) {
            assert_eq!(first_failure(&|qp| Cqe::send(qp, first).status(code)), (0, status, code));
        }
        for (code, status) in (1..).zip(of_receives) {
            assert_eq!(
                first_failure(&|qp| Cqe::receive(qp, 0, 1).status(code)),
                (10, status, code)
            );
        }
    });
}

#[test]
fn sends_before_a_terminal_cqes_index_have_succeeded() {
    on_every_profile(|rig| {
        for (index, good) in [(2, 2), (0xffff, 0), (100, 0)] {
            let mut qp = Stalled::new(rig);
            qp.inject(Cqe::terminal(qp.handle, index));
            let expected =
                [all(0..good, Status::Success), all((good..3).chain(10..12), Status::Flushed)];
            assert_eq!(qp.end.outcomes(), expected.concat());
        }
    });
}

#[test]
fn one_request_fails_with_the_adapters_code_and_the_rest_are_flushed() {
    on_every_profile(|rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(8));
        near.post(Request::write(b"bad", NOWHERE));
        for id in 1..=8 {
            near.post(Request::write(rig.buffer(b"good"), window.remote()).id(id).unsignaled());
        }
        let failed = near.next();
        assert_eq!(
            (failed.id(), failed.check(), failed.vendor_status()),
            (0, Err(Status::RemoteAccess), 7)
        );
        let flushed = drain(&mut near.cq);
        assert_eq!(outcomes(&flushed), all(1..=8, Status::Flushed));
        assert!(flushed.iter().all(|it| it.vendor_status() == 0 && data(it) == b"good"));
        assert_eq!(contents(&window), [0; 8]);
    });
}

#[test]
fn an_error_names_the_request_that_failed_and_not_the_oldest() {
    on_every_profile(|rig| {
        let ((mut near, mut far), window) = (rig.pair(), rig.window(96));
        // Some of these reach past the ring's end first.
        for before in (0..700).step_by(70) {
            for _ in 0..before {
                near.post(Request::write(&[0; 80], window.remote()));
                near.done();
            }
            let mut batch = near.qp.send.batch();
            batch.add(Request::write(&[0; 96], window.remote()).id(0).unsignaled()).unwrap();
            batch.add(Request::write(b"x", window.remote()).id(1)).unwrap();
            batch.add(Request::write(b"x", window.remote()).id(2).unsignaled()).unwrap();
            batch.add(Request::write(b"x", NOWHERE).id(3).unsignaled()).unwrap();
            batch.add(Request::write(b"x", window.remote()).id(4)).unwrap();
            batch.commit();
            assert_eq!(
                near.outcomes(),
                [(1, Status::Success), (3, Status::RemoteAccess), (4, Status::Flushed)]
            );
            reconnect(&mut near, &mut far);
        }
    });
}

#[test]
fn a_failed_qp_flushes_what_is_posted_later() {
    on_every_profile(|rig| {
        let (mut near, _far) = rig.pair();
        near.fail();
        for id in (0..600).step_by(2) {
            near.post(Request::send(b"late").id(id));
            near.expect(id + 1..id + 2);
            assert_eq!(near.outcomes(), all(id..id + 2, Status::Flushed));
        }
    });
}

#[test]
fn a_peer_that_is_gone_ends_in_exceeded_retries() {
    on_every_profile(|rig| {
        let (mut near, far) = (rig.end(|it| it), rig.end(|it| it));
        connect_impatiently(&near.qp, &far.qp, 0, 7);
        drop(far);
        near.post(Request::send(rig.buffer(b"anyone?")));
        let failed = near.next();
        assert_eq!((failed.status(), data(&failed)), (Status::RetryExceeded, b"anyone?".to_vec()));
    });
}

#[test]
fn two_threads_drain_the_two_cqs_of_a_failed_qp() {
    on_every_profile(|rig| {
        for round in 0..20 {
            rig.controls().withhold_terminal_cqes(round % 2 == 1);
            let mut recv_cq = rig.cq();
            let mut near = rig.end(|it| it.recv_cq(&recv_cq));
            let _far = rig.peer_of(&near.qp, |it| it);
            near.expect(0..8);
            let eight = |cq: &mut _| outcomes(&[(); 8].map(|()| -> Completion { next(cq) }));
            std::thread::scope(|scope| {
                let sends = scope.spawn(|| eight(&mut near.cq));
                let receives = scope.spawn(|| eight(&mut recv_cq));
                (0..8).for_each(|id| {
                    near.qp.send.post(Request::write(b"x", NOWHERE).id(id)).unwrap()
                });
                let expected = [all(0..1, Status::RemoteAccess), all(1..8, Status::Flushed)];
                assert_eq!(sends.join().unwrap(), expected.concat());
                assert_eq!(receives.join().unwrap(), all(0..8, Status::Flushed));
            });
        }
    });
}

#[test]
fn a_cq_holds_its_whole_depth_wherever_its_head_stands() {
    on_every_profile(|rig| {
        for depth in [1, 2, 5, 8] {
            let cq = rig.context.create_cq(depth).unwrap();
            let mut near = rig.end_on(cq, |it| it.depths(32, 1));
            let (_far, window) = (rig.peer_of(&near.qp, |it| it), rig.window(8));
            assert!(near.cq.depth() >= depth);
            for count in [near.cq.depth().into(), 1].repeat(40) {
                (0..count).for_each(|id| near.post(Request::write(b"x", window.remote()).id(id)));
                assert_eq!(near.outcomes(), all(0..count, Status::Success));
            }
        }
    });
}
