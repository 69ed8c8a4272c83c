//! Resizing a CQ.

use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use bnxt_re::abi::uverbs::command::CREATE_CQ;
use bnxt_re::{CompletionQueue, ExposedMemory, Request, Status};
use bnxt_re_sim::Profile;

use crate::support::*;

/// A QP whose writes each give one CQE.
struct Writer {
    end: End,
    peer: End,
    window: ExposedMemory,
}

impl Writer {
    fn new(rig: &Rig, cq: CompletionQueue) -> Self {
        let end = rig.end_on(cq, |it| it.depths(64, 1));
        Self { peer: rig.peer_of(&end.qp, |it| it), end, window: rig.window(8) }
    }

    fn write(&mut self, ids: std::ops::Range<u64>) {
        for id in ids {
            self.end.post(Request::write(b"x", self.window.remote()).id(id));
        }
    }

    #[track_caller]
    fn completes(&mut self, ids: std::ops::Range<u64>) {
        assert_eq!(self.end.outcomes(), all(ids, Status::Success));
    }
}

#[test]
fn resizes_keep_waiting_completions_in_order_and_events_working() {
    on(MODERN, |rig| {
        let channel = rig.context.create_channel().unwrap();
        let mut writer = Writer::new(rig, channel.create_cq(8).unwrap());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let waiting = random.u64(0..=writer.end.cq.depth().min(30).into());
            writer.write(0..waiting);
            let mut depth = 0;
            for _ in 0..random.u8(1..=2) {
                depth = random.u64(waiting + 1..40);
                writer.end.cq.resize(depth as u32).unwrap();
                assert!(u64::from(writer.end.cq.depth()) >= depth);
            }
            writer.end.cq.arm();
            writer.write(waiting..depth);
            assert_eq!(channel.next_event(Duration::ZERO).unwrap(), Some(writer.end.cq.id()));
            writer.completes(0..depth);
        }
    });
}

#[test]
fn a_resize_keeps_the_rest_of_a_cqe_that_stands_for_several_sends() {
    on(MODERN, |rig| {
        let mut writer = Writer::new(rig, rig.context.create_cq(8).unwrap());
        rig.controls().pause();
        writer.write(0..5);
        rig.controls().resume();
        assert_eq!(writer.end.done().id(), 0);
        writer.end.cq.resize(100).unwrap();
        writer.completes(1..5);
    });
}

#[test]
fn a_refused_resize_leaves_the_cq_working() {
    on_every_profile(|rig| {
        let mut writer = Writer::new(rig, rig.context.create_cq(8).unwrap());
        let depth = writer.end.cq.depth();
        writer.write(0..4);
        refused(writer.end.cq.resize(0), &["cqe is 0", "minimum is 1"]);
        refused(writer.end.cq.resize(u32::MAX), &["the limit is"]);
        refused(writer.end.cq.resize(3), &["not polled", "minimum is 4"]);
        rig.controls().fail_nth_call(1, libc::ENOMEM);
        refused(writer.end.cq.resize(100), &["resize_cq", "ulimit -l"]);
        let calls = rig.controls().calls();
        writer.end.cq.resize(8).unwrap();
        assert_eq!((rig.controls().calls(), writer.end.cq.depth()), (calls, depth));
        writer.write(4..8);
        writer.completes(0..8);
    });
}

#[test]
fn old_kernels_say_that_they_cannot_resize() {
    on(&[Profile::P4Linux5_10, Profile::P5Linux6_1], |rig| {
        assert_eq!(refused(rig.cq().resize(5000), &["resize_cq"]).errno(), libc::EOPNOTSUPP);
    });
}

#[test]
fn a_reset_purges_completions_that_were_carried_over() {
    on(MODERN, |rig| {
        let mut writer = Writer::new(rig, rig.context.create_cq(8).unwrap());
        writer.write(0..4);
        writer.end.cq.resize(100).unwrap();
        reconnect(&mut writer.end, &mut writer.peer);
        writer.write(10..12);
        writer.completes(10..12);
    });
}

/// Lets a resize time out with write 0 in the old ring and write 1 in the new, and then writes the
/// cut-off CQE that the adapter has withheld.
fn after_a_late_cut_off(rig: &Rig) -> Writer {
    let trace = rig.controls().trace();
    let cq = rig.context.create_cq(8).unwrap();
    let ring = wire::number(&wire::commands(&trace, CREATE_CQ)[0], 0, 8) as usize;
    let mut writer = Writer::new(rig, cq);
    writer.write(0..1);
    rig.controls().withhold_cut_off_cqes(true);
    refused(writer.end.cq.resize(100), &["no cut-off CQE"]);
    writer.write(1..2);
    let type_byte =
        std::ptr::with_exposed_provenance_mut(ring + wire::CQE_BYTES + wire::CQE_TYPE_BYTE);
    let first_lap = 1;
    // SAFETY: the CQ keeps its old ring mapped, and this is how the device writes to it.
    unsafe { AtomicU8::from_ptr(type_byte) }
        .store(wire::Cqe::cut_off(1).0[wire::CQE_TYPE_BYTE] | first_lap, Ordering::Release);
    writer
}

/// Each profile waits out a time-out, so they do it side by side.
fn on_modern_at_once(test: impl Fn(&Rig) + Sync) {
    std::thread::scope(|scope| {
        MODERN.chunks(1).for_each(|profile| _ = scope.spawn(|| on(profile, &test)))
    });
}

#[test]
fn a_resize_gives_up_on_a_missing_cut_off_and_a_poll_finishes_it() {
    on_modern_at_once(|rig| {
        let mut writer = after_a_late_cut_off(rig);
        writer.completes(0..2);
        assert!(writer.end.cq.depth() >= 100);
    });
}

#[test]
fn a_reset_purges_completions_beyond_a_late_cut_off() {
    on_modern_at_once(|rig| {
        let mut writer = after_a_late_cut_off(rig);
        reconnect(&mut writer.end, &mut writer.peer);
        rig.controls().pause();
        writer.write(10..13);
        writer.completes(0..0);
        rig.controls().resume();
        writer.completes(10..13);
    });
}

#[test]
fn a_resize_to_the_reported_depth_asks_nothing_of_the_kernel() {
    on_every_profile(|rig| {
        let mut cq = rig.context.create_cq(128).unwrap();
        let (depth, calls) = (cq.depth(), rig.controls().calls());
        cq.resize(depth).unwrap();
        assert_eq!((cq.depth(), rig.controls().calls()), (depth, calls));
    });
}
