//! Threads that make, stop and destroy a QP, while another polls its CQ.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::thread::{spawn, yield_now};

use super::commands::{Command, Commands, flag};
use super::work_queue::QpHandle;
use crate::posting::stage;
use crate::queue::control::Stopped;
use crate::queue::shadow::{Consumer, shadow};
use crate::sync::AtomicBool;

/// Loom fails a model that leaks one of these.
type Buffer = Option<loom::alloc::Track<()>>;

#[derive(Debug, PartialEq)]
enum Outcome {
    Completed,
    Flushed,
}

struct Cq {
    commands: Commands<Buffer>,
    /// The device has written a CQE for the one request.
    cqe: AtomicBool,
}

/// The steps of a slow poll, in its order, for one QP.
struct Poller {
    cq: Arc<Cq>,
    queue: Option<Consumer<u64, Buffer>>,
    cqe_is_spent: bool,
    stopped: bool,
}

impl Poller {
    fn new() -> (Self, Arc<Cq>) {
        let cq = Arc::new(Cq { commands: Commands::new(0), cqe: AtomicBool::new(false) });
        (Self { cq: cq.clone(), queue: None, cqe_is_spent: false, stopped: false }, cq)
    }

    fn run_commands(&mut self) {
        for command in self.cq.commands.take() {
            match command {
                Command::AttachSends(queue) | Command::AttachReceives(queue) => {
                    self.queue = Some(queue)
                }
                Command::Flush(_) => self.stopped = true,
                Command::Detach(_) => {
                    self.cqe_is_spent |= self.cq.cqe.load(Acquire);
                    assert!(
                        self.queue.take().is_some() && self.cqe_is_spent,
                        "a CQE outlives its QP"
                    );
                }
            }
        }
    }

    fn poll(&mut self) -> Option<Outcome> {
        if self.cq.commands.has(flag::COMMANDS) {
            self.run_commands();
        }
        if self.cqe_is_spent || !self.cq.cqe.load(Acquire) {
            let queue = self.queue.as_mut().filter(|_| self.stopped)?;
            return queue.pop().map(|_| Outcome::Flushed);
        }
        if self.queue.is_none() {
            self.run_commands();
        }
        if std::mem::replace(&mut self.cqe_is_spent, true) {
            return None;
        }
        let queue = self.queue.as_mut().expect("a CQE's QP is known");
        assert!(queue.pop().expect("a CQE's request is known").1.is_some());
        Some(Outcome::Completed)
    }

    fn wait(&mut self) -> Outcome {
        loop {
            match self.poll() {
                Some(outcome) => return outcome,
                None => yield_now(),
            }
        }
    }
}

/// Makes a QP and posts one request. The CQE, if any, follows the doorbell.
fn create_and_post(cq: &Cq, completes: bool) {
    let (_, mut producer, consumer) = shadow(1);
    cq.commands.send(Command::AttachSends(consumer));
    assert!(stage(&mut producer, 0, Some(loom::alloc::Track::new(()))));
    producer.publish();
    cq.cqe.store(completes, Release);
}

#[test]
fn a_new_qps_first_cqe_finds_its_queue_and_its_request() {
    loom::model(|| {
        let (mut poller, cq) = Poller::new();
        let poster = spawn(move || create_and_post(&cq, true));
        assert_eq!(poller.wait(), Outcome::Completed);
        poster.join().unwrap();
    });
}

#[test]
fn a_stopped_qp_flushes_a_request_only_if_it_has_no_cqe() {
    for completes in [true, false] {
        loom::model(move || {
            let (mut poller, cq) = Poller::new();
            let stopper = spawn(move || {
                create_and_post(&cq, completes);
                cq.commands.send(Command::Flush(Stopped(QpHandle)));
            });
            assert_eq!(poller.wait() == Outcome::Completed, completes);
            stopper.join().unwrap();
            assert_eq!(poller.poll(), None);
        });
    }
}

#[test]
fn a_qp_destroyed_during_a_poll_leaves_no_cqe_and_no_buffer() {
    loom::model(|| {
        let (mut poller, cq) = Poller::new();
        let destroyer = spawn(move || {
            create_and_post(&cq, true);
            cq.commands.send(Command::Detach(Stopped(QpHandle)));
        });
        let early = [poller.poll(), poller.poll()];
        destroyer.join().unwrap();
        assert!(early.iter().flatten().count() <= 1);
        assert!(poller.poll().is_none() && poller.queue.is_none());
    });
}

#[test]
fn no_command_waits_behind_a_lowered_flag() {
    loom::model(|| {
        let commands = Arc::new(Commands::<()>::new(0));
        let senders = [commands.clone(), commands.clone()]
            .map(|it| spawn(move || it.send(Command::Flush(Stopped(QpHandle)))));
        commands.set(flag::UNSTOPPED, true);
        let early = commands.take().len();
        senders.into_iter().for_each(|sender| sender.join().unwrap());
        assert_eq!(
            (commands.has(flag::UNSTOPPED), commands.has(flag::COMMANDS)),
            (true, early < 2)
        );
        assert_eq!(early + commands.take().len(), 2);
    });
}

#[test]
fn a_flush_is_found_by_the_poll_after_an_arm_or_else_raises_the_event() {
    loom::model(|| {
        let (_, cq) = Poller::new();
        let flusher = cq.clone();
        let raises_event = spawn(move || {
            flusher.commands.send(Command::Flush(Stopped(QpHandle)));
            flusher.commands.set(flag::ARMED, false)
        });
        cq.commands.set(flag::ARMED, true);
        let is_found = cq.commands.has(flag::COMMANDS);
        assert!(raises_event.join().unwrap() || is_found);
    });
}
