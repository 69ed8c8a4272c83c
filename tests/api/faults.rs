//! A kernel or an adapter that fails, and a process that forks.

use std::time::Duration;

use bnxt_re::{Access, AsyncEvent, QpConfig, Rc, Request, Result, Status, Ud};
use bnxt_re_sim::{Adapter, Profile, Traced};

use crate::support::*;

/// Fails each command and mapping of `make` in turn. Nothing may be left, and traffic must go on.
#[track_caller]
fn fail_each_step<T>(rig: &Rig, make: impl Fn() -> Result<T>) {
    let ((mut near, mut far), controls) = (rig.pair(), rig.controls());
    let held = || (controls.live_objects(), controls.live_mappings().unwrap());
    let (before, mut failures) = (held(), 0);
    for step in 1..100 {
        controls.fail_nth_call(step, libc::ENOMEM);
        let made = make();
        let is_past_the_end = controls.cancel_failure();
        // Some steps are optional, or can be done another way.
        if let Err(error) = &made {
            assert!(!is_past_the_end && error.errno() == libc::ENOMEM, "step {step}: {error}");
            failures += 1;
        }
        drop(made);
        assert_eq!(held(), before, "step {step}");
        far.expect(0..1);
        near.post(Request::send(b"alive"));
        assert_eq!((near.done().byte_len(), data(&far.done())), (5, b"alive".to_vec()));
        if is_past_the_end {
            return assert!(failures > 0);
        }
    }
    panic!("it has no last step");
}

#[test]
fn a_failure_at_any_step_of_any_constructor_leaks_nothing() {
    on_every_profile(|rig| {
        let (context, pd, cq) = (&rig.context, &rig.pd, rig.cq());
        let (srq, channel) = (pd.create_srq(4, 1).unwrap(), context.create_channel().unwrap());
        let route = context.route_to(context.routable_gid().unwrap().gid).unwrap();
        fail_each_step(rig, || rig.adapter.open());
        fail_each_step(rig, || rig.adapter.open()?.alloc_pd());
        fail_each_step(rig, || rig.adapter.open()?.create_cq(8));
        fail_each_step(rig, || context.alloc_pd());
        fail_each_step(rig, || context.create_channel());
        fail_each_step(rig, || context.create_cq(8));
        fail_each_step(rig, || channel.create_cq(8));
        fail_each_step(rig, || pd.create_srq(8, 1));
        fail_each_step(rig, || pd.create_qp::<Rc>(&QpConfig::new(&cq)));
        fail_each_step(rig, || pd.create_qp::<Rc>(&QpConfig::new(&cq).srq(&srq)));
        fail_each_step(rig, || pd.create_qp::<Ud>(&QpConfig::new(&cq))?.activate(QKEY));
        fail_each_step(rig, || pd.create_ah(&route));
        fail_each_step(rig, || pd.buffers(4, 64));
        fail_each_step(rig, || pd.expose(64, Access::all()));
    });
}

#[test]
fn a_half_made_queue_that_the_kernel_will_not_destroy_keeps_its_ring() {
    on_adapter_leaking(&Adapter::new(Profile::P7), |rig| {
        let makers: [&dyn Fn() -> bool; 2] =
            [&|| rig.pd.create_srq(4, 1).is_ok(), &|| rig.context.create_cq(4).is_ok()];
        for make in makers {
            let (trace, objects) = (rig.controls().trace(), rig.controls().live_objects());
            // The second call asks for the toggle page.
            rig.controls().fail_calls(2..=u32::MAX.into(), libc::ENOMEM);
            assert!(!make());
            rig.controls().cancel_failure();
            assert_eq!(rig.controls().live_objects(), objects + 1);
            let Traced::Command { driver, .. } = &trace.take()[0] else { panic!("no command") };
            let ring = usize::from_ne_bytes(*driver.first_chunk().unwrap());
            // SAFETY: the advice changes nothing.
            assert_eq!(unsafe { libc::madvise(ring as *mut _, 1, libc::MADV_NORMAL) }, 0);
        }
    });
}

#[test]
fn a_context_whose_first_pd_failed_can_try_again() {
    on_every_profile(|rig| {
        for step in 1..=4 {
            let context = rig.adapter.open().unwrap();
            rig.controls().fail_nth_call(step, libc::ENOMEM);
            let first = context.alloc_pd();
            rig.controls().cancel_failure();
            drop(first);
            let (mut near, mut far) = Rig::new(&rig.adapter, context).pair();
            far.expect(0..1);
            near.post(Request::send(b"alive"));
            assert_eq!(data(&far.done()), b"alive");
        }
    });
}

#[test]
fn a_removed_device_flushes_every_buffer_and_refuses_new_objects() {
    on_every_profile(|rig| {
        let channel = rig.context.create_channel().unwrap();
        let mut near = rig.end_on(channel.create_cq(64).unwrap(), |it| it);
        let mut far = rig.peer_of(&near.qp, |it| it);
        let (srq, window) = (rig.pd.create_srq(4, 1).unwrap(), rig.window(8));
        srq.post(0, rig.space(8)).unwrap();
        near.post(Request::send(rig.space(8)).id(0));
        near.expect(1..3);
        rig.controls().remove_device();

        let events = rig.context.async_events();
        assert_eq!(events.next(PATIENCE).unwrap(), Some(AsyncEvent::DeviceFatal));
        assert_eq!(near.outcomes(), all(0..3, Status::Flushed));
        far.post(Request::send(b"late"));
        assert_eq!(far.outcomes(), [(0, Status::Flushed)]);
        refused(events.next(Duration::MAX), &["get_async_event", "removed"]);
        refused(near.cq.wait(Duration::MAX), &["get_cq_event", "removed"]);
        assert_eq!(refused(rig.context.create_cq(8), &["create_cq"]).errno(), libc::EIO);
        refused(rig.adapter.open(), &["open_device"]);
        assert_eq!(srq.close().unwrap().len(), 1);
        window.close().unwrap();
    });
}

#[test]
fn closing_a_qp_of_a_removed_device_returns_its_buffers() {
    on_every_profile(|rig| {
        let (mut near, _far) = rig.pair();
        near.expect(0..3);
        rig.controls().remove_device();
        assert_eq!(outcomes(&near.qp.close([&mut near.cq]).unwrap()), all(0..3, Status::Flushed));
    });
}

#[test]
fn an_overrun_cq_raises_its_event_and_every_buffer_still_comes_back() {
    on_every_profile(|rig| {
        let mut near = rig.end_on(rig.context.create_cq(2).unwrap(), |it| it);
        let (_far, window) = (rig.peer_of(&near.qp, |it| it), rig.window(8));
        (0..16).for_each(|id| near.post(Request::write(rig.space(8), window.remote()).id(id)));
        assert!(rig.events().contains(&AsyncEvent::CqError(near.cq.id())));
        let back = near.outcomes();
        let good = back.iter().filter(|(_, status)| *status == Status::Success).count() as u64;
        assert!((2..16).contains(&good));
        assert_eq!(back, [all(0..good, Status::Success), all(good..16, Status::Flushed)].concat());
    });
}

#[test]
fn a_wait_on_an_overrun_cq_returns_every_request_then_fails_and_leaves_the_event() {
    on_every_profile(|rig| {
        let channel = rig.context.create_channel().unwrap();
        for cq in [rig.context.create_cq(2), channel.create_cq(2)] {
            let mut near = rig.end_on(cq.unwrap(), |it| it);
            let (_far, window) = (rig.peer_of(&near.qp, |it| it), rig.window(8));
            (0..16).for_each(|id| near.post(Request::write(rig.space(8), window.remote()).id(id)));
            (0..16).for_each(|id| assert_eq!(near.next().id(), id));
            refused(near.cq.wait(PATIENCE), &["has overflowed"]);
            assert!(rig.events().contains(&AsyncEvent::CqError(near.cq.id())));
        }
    });
}

#[test]
fn with_no_terminal_cqe_buffers_come_back_only_once_the_kernel_has_stopped_the_qp() {
    on_every_profile(|rig| {
        let (mut near, _far) = rig.pair();
        near.expect(1..3);
        rig.controls().withhold_terminal_cqes(true);
        near.post(Request::write(b"x", NOWHERE));
        rig.controls().fail_nth_call(1, libc::ETIMEDOUT);
        assert_eq!(near.next().status(), Status::RemoteAccess);
        assert!(!rig.controls().cancel_failure(), "the kernel was not asked");
        let refused = rig.controls().calls();
        assert_eq!(near.next().status(), Status::Flushed);
        assert_eq!(rig.controls().calls(), refused + 1, "it was not asked again");
        assert_eq!(near.outcomes(), all(2..3, Status::Flushed));
    });
}

/// Runs `child` on a forked copy of `inherited`, and returns whether it said yes.
fn in_a_fork<T>(inherited: T, child: impl FnOnce(T) -> bool) -> (T, bool) {
    const SECONDS_TO_LIVE: u32 = 60;
    let mut status = 0;
    // SAFETY: the child keeps to its own thread's data, and never returns.
    unsafe {
        let process = libc::fork();
        if process == 0 {
            libc::alarm(SECONDS_TO_LIVE);
            let verdict =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| child(inherited)));
            libc::_exit(i32::from(!verdict.unwrap_or(false)));
        }
        assert_eq!(libc::waitpid(process, &raw mut status, 0), process);
    }
    (inherited, status == 0)
}

#[test]
fn a_forked_child_that_drops_live_queues_destroys_nothing_of_its_parents() {
    spy::on_every_profile(|rig| {
        let (near, mut far) = rig.pair();
        far.expect(0..1);
        let others = (rig.window(8), rig.pd.create_srq(4, 1).unwrap(), rig.address_handle());
        let ((mut near, mut far, _others), was_quiet) =
            in_a_fork((near, far, others), |inherited| {
                let before = spy::commands();
                drop(inherited);
                spy::commands() == before
            });
        assert!(was_quiet, "Linux would carry out a child's ioctls");
        near.post(Request::send(b"alive"));
        assert_eq!(data(&far.done()), b"alive");
    });
}

#[test]
fn a_forked_child_does_not_share_pinned_pages() {
    on_every_profile(|rig| {
        let (_, is_unmapped) = in_a_fork(rig.space(8), |buffer| {
            // SAFETY: the advice changes nothing.
            let status =
                unsafe { libc::madvise(buffer.as_ptr().cast_mut().cast(), 1, libc::MADV_NORMAL) };
            std::mem::forget(buffer);
            status != 0
        });
        assert!(is_unmapped);
    });
}
