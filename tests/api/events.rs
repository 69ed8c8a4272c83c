//! Completion channels and async events.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use bnxt_re::{AsyncEvent, CompletionChannel, QpAttributes, QpState, Rc, Request, Status};

use crate::support::*;

/// A sender, and a receiver with receives posted whose CQ is on the channel.
fn listening(rig: &Rig) -> (End, End, CompletionChannel) {
    let channel = rig.context.create_channel().unwrap();
    let mut receiver = rig.end_on(channel.create_cq(64).unwrap(), |it| it);
    receiver.expect(0..16);
    (rig.peer_of(&receiver.qp, |it| it), receiver, channel)
}

fn waiting(channel: &CompletionChannel) -> Vec<u32> {
    std::iter::from_fn(|| channel.next_event(Duration::ZERO).unwrap()).collect()
}

fn is_readable(file: impl AsFd) -> bool {
    let mut watched =
        libc::pollfd { fd: file.as_fd().as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the array has the one entry.
    unsafe { libc::poll(&raw mut watched, 1, 0) == 1 }
}

#[test]
fn each_arm_gives_one_event_even_with_no_poll() {
    on_every_profile(|rig| {
        rig.controls().arm_fires_for_old_cqes(false);
        let (mut sender, mut receiver, channel) = listening(rig);
        for _ in 0..8 {
            receiver.cq.arm();
            assert!(!is_readable(&channel));
            sender.post(Request::send(b"one"));
            sender.post(Request::send(b"two"));
            assert!(is_readable(&channel));
            assert_eq!(waiting(&channel), [receiver.cq.id()]);
        }
    });
}

#[test]
fn polled_completions_give_no_stale_event() {
    on_every_profile(|rig| {
        rig.controls().arm_fires_for_old_cqes(true);
        let (mut sender, mut receiver, channel) = listening(rig);
        sender.post(Request::send(b"one"));
        receiver.done();
        receiver.cq.arm();
        assert_eq!(waiting(&channel), []);
    });
}

#[test]
fn a_solicited_arm_wakes_only_for_a_solicited_message_or_a_failure() {
    on_every_profile(|rig| {
        let (mut sender, mut receiver, channel) = listening(rig);
        receiver.cq.arm_solicited();
        sender.post(Request::send(b"plain"));
        assert_eq!(waiting(&channel), []);
        sender.post(Request::send(b"urgent").solicited());
        assert_eq!(waiting(&channel), [receiver.cq.id()]);
        receiver.cq.arm_solicited();
        sender.post(Request::send(rig.space(1000)));
        assert_eq!(waiting(&channel), [receiver.cq.id()]);
    });
}

#[test]
fn a_sleeping_poller_misses_no_message_however_arms_are_read() {
    const MESSAGES: u32 = 300;
    for fires_for_old in [false, true] {
        on_every_profile(|rig| {
            rig.controls().arm_fires_for_old_cqes(fires_for_old);
            let (mut sender, mut receiver, _channel) = listening(rig);
            let started = std::time::Instant::now();
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    for number in 0..MESSAGES {
                        sender.post(Request::send_with_immediate(b"", number));
                        sender.done();
                    }
                });
                for number in 0..MESSAGES {
                    let got = receiver.done();
                    assert_eq!(got.immediate(), Some(number));
                    receiver.qp.recv.post(0, got.into_buffer().unwrap()).unwrap();
                }
            });
            assert!(started.elapsed() < PATIENCE, "only the time-out woke the poller");
        });
    }
}

#[test]
fn waits_end_when_their_time_is_up() {
    on_every_profile(|rig| {
        let (mut sender, mut receiver, channel) = listening(rig);
        for timeout in [Duration::ZERO, Duration::from_millis(2)] {
            assert!(sender.cq.wait(timeout).unwrap().is_none());
            assert!(receiver.cq.wait(timeout).unwrap().is_none());
            assert_eq!(channel.next_event(timeout).unwrap(), None);
            assert_eq!(rig.context.async_events().next(timeout).unwrap(), None);
        }
        sender.post(Request::send(b"now"));
        assert!(receiver.cq.wait(Duration::MAX).unwrap().is_some());
    });
}

#[test]
fn a_cq_made_before_any_pd_can_be_armed() {
    on_every_profile(|rig| {
        let context = rig.adapter.open().unwrap();
        let channel = context.create_channel().unwrap();
        let last_vector = context.completion_vectors() - 1;
        refused(channel.create_cq_on_vector(8, last_vector + 1), &["comp_vector"]);
        let mut cq = channel.create_cq_on_vector(8, last_vector).unwrap();
        cq.arm();
        let end = Rig::new(&rig.adapter, context).end_on::<Rc>(cq, |it| it);
        end.fail();
        assert_eq!(waiting(&channel), [end.cq.id()]);
    });
}

#[test]
fn a_qp_that_fails_with_no_terminal_cqe_is_flushed_by_its_event() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair();
        rig.controls().withhold_terminal_cqes(true);
        for _ in 0..2 {
            near.post(Request::send(b"stuck").id(0));
            near.expect(1..3);
            rig.controls().fail_qp(near.qp.number());
            assert!(is_readable(rig.context.async_events()));
            assert_eq!(rig.events(), [AsyncEvent::QpFatal(near.qp.number())]);
            assert_eq!(near.outcomes(), all(0..3, Status::Flushed));
            reconnect(&mut near, &mut far);
        }
    });
}

#[test]
fn an_event_from_before_a_reset_does_not_fail_the_new_connection() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair();
        rig.controls().fail_qp(near.qp.number());
        reconnect(&mut near, &mut far);
        near.expect(0..1);
        assert_eq!(rig.events(), [AsyncEvent::QpFatal(near.qp.number())]);
        assert_eq!(near.outcomes(), []);
        far.post(Request::send(b"alive"));
        assert_eq!(data(&near.done()), b"alive");
    });
}

#[test]
fn events_name_their_srq_qp_or_port() {
    on_every_profile(|rig| {
        let srq = rig.pd.create_srq(4, 1).unwrap();
        let mut near = rig.end(|it| it);
        let far = rig.peer_of(&near.qp, |it| it.srq(&srq));
        rig.controls().fail_srq_of(far.qp.number());
        assert_eq!(rig.events(), [AsyncEvent::SrqError(srq.id())]);

        near.post(Request::write(b"x", NOWHERE));
        let event = if MODERN.contains(&rig.adapter.profile()) {
            AsyncEvent::QpAccessError
        } else {
            AsyncEvent::QpFatal
        };
        assert!(rig.events().contains(&event(far.qp.number())));

        for (up, event) in [(false, AsyncEvent::PortError), (true, AsyncEvent::PortActive)] {
            rig.controls().set_port_up(up);
            assert_eq!((rig.events(), rig.context.port().unwrap().active), (vec![event], up));
        }
    });
}

#[test]
fn events_of_dropped_objects_are_not_reported() {
    on_every_profile(|rig| {
        let (_sender, mut receiver, channel) = listening(rig);
        receiver.cq.arm();
        rig.controls().fail_qp(receiver.qp.number());
        drop(receiver);
        assert_eq!((rig.events(), waiting(&channel)), (vec![], vec![]));
    });
}

#[test]
fn a_drained_send_queue_holds_requests_until_it_is_ready_again() {
    on_every_profile(|rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(8));
        near.qp.modify(&QpAttributes::new().state(QpState::SendQueueDrained)).unwrap();
        near.post(Request::write(b"held", window.remote()));
        assert_eq!(near.outcomes(), []);
        near.qp.modify(&QpAttributes::new().state(QpState::ReadyToSend)).unwrap();
        assert_eq!(near.outcomes(), [(0, Status::Success)]);
    });
}

/// The thread that reads events may still hold a QP that another has just closed, and Linux gives
/// its handle to the next object at once.
#[test]
fn an_event_for_a_closed_qp_sends_no_command_with_its_old_handle() {
    use bnxt_re::abi::qp_state::QpMask;
    use bnxt_re::abi::{qp_state::QpType, uverbs::event::QP_FATAL};
    use bnxt_re::resource::qp_control::move_to;
    use bnxt_re::resource::{context::Context, cq::*, qp::QpRequirements};

    on_every_profile(|rig| {
        let (context, _) =
            Context::open(rig.context.sysfs().open().unwrap(), rig.context.sysfs().driver_abi)
                .unwrap();
        let pd = context.alloc_pd().unwrap().into();
        let wanted =
            CqRequirements { depth: 8, channel: None, vector: 0, user_handle: 0, allocator: None };
        let cq = Cq::<()>::create(&context, &wanted).unwrap();
        let wanted = QpRequirements {
            qp_type: QpType::Ud,
            pd: &pd,
            send_cq: &cq,
            recv_cq: &cq,
            srq: None,
            capacity: <_>::default(),
            signal_all: false,
            user_handle: 0,
            allocator: None,
        };
        let closed = wanted.create(&context).unwrap().qp;
        let mut to_init = move_to(QpState::Init);
        to_init.base.attr_mask |= (QpMask::PORT | QpMask::PKEY_INDEX | QpMask::QKEY).bits();
        to_init.base.port_num = 1;
        closed.modify(&to_init).unwrap();
        closed.object.destroy().unwrap();
        let calls = rig.controls().calls();
        closed.note_event(QP_FATAL);
        assert_eq!(rig.controls().calls(), calls);
    });
}
