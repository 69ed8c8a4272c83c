//! Threads that make, stop and destroy a QP, while another polls its CQ.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::thread::{spawn, yield_now};

use super::link::Handle;
use super::mailbox::{Mail, Mailbox, attention};
use crate::posting::stage;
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
    mailbox: Mailbox<Buffer>,
    /// The device has written a CQE for the one request.
    cqe: AtomicBool,
}

/// The steps of a thorough poll, in its order, for one QP.
struct Poller {
    cq: Arc<Cq>,
    link: Option<Consumer<Buffer>>,
    cqe_is_spent: bool,
    stopped: bool,
}

impl Poller {
    fn new() -> (Self, Arc<Cq>) {
        let cq = Arc::new(Cq { mailbox: Mailbox::new(0), cqe: AtomicBool::new(false) });
        (Self { cq: cq.clone(), link: None, cqe_is_spent: false, stopped: false }, cq)
    }

    fn read_mail(&mut self) {
        for letter in self.cq.mailbox.collect() {
            match letter {
                Mail::AttachSends(link) | Mail::AttachReceives(link) => self.link = Some(link),
                Mail::Stopped(_) => self.stopped = true,
                Mail::Detach(_) => {
                    self.cqe_is_spent |= self.cq.cqe.load(Acquire);
                    assert!(
                        self.link.take().is_some() && self.cqe_is_spent,
                        "a CQE outlives its QP"
                    );
                }
            }
        }
    }

    fn poll(&mut self) -> Option<Outcome> {
        if self.cq.mailbox.attention() & attention::MAIL != 0 {
            self.read_mail();
        }
        if self.cqe_is_spent || !self.cq.cqe.load(Acquire) {
            let link = self.link.as_mut().filter(|_| self.stopped)?;
            return link.pop().map(|_| Outcome::Flushed);
        }
        if self.link.is_none() {
            self.read_mail();
        }
        if std::mem::replace(&mut self.cqe_is_spent, true) {
            return None;
        }
        let link = self.link.as_mut().expect("a CQE's QP is known");
        assert!(link.pop().expect("a CQE's request is known").1.is_some());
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
    cq.mailbox.send(Mail::AttachSends(consumer));
    assert!(stage(&mut producer, 0, Some(loom::alloc::Track::new(()))));
    producer.publish();
    cq.cqe.store(completes, Release);
}

#[test]
fn a_new_qps_first_cqe_finds_its_link_and_its_request() {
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
                cq.mailbox.send(Mail::Stopped(Handle));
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
            cq.mailbox.send(Mail::Detach(Handle));
        });
        let early = [poller.poll(), poller.poll()];
        destroyer.join().unwrap();
        assert!(early.iter().flatten().count() <= 1);
        assert!(poller.poll().is_none() && poller.link.is_none());
    });
}

#[test]
fn no_letter_waits_behind_a_lowered_flag() {
    loom::model(|| {
        let mailbox = Arc::new(Mailbox::<()>::new(0));
        let senders = [mailbox.clone(), mailbox.clone()]
            .map(|it| spawn(move || it.send(Mail::Stopped(Handle))));
        mailbox.set(attention::FAILED, true);
        let early = mailbox.collect().len();
        senders.into_iter().for_each(|sender| sender.join().unwrap());
        let flag = if early < 2 { attention::MAIL } else { 0 };
        assert_eq!(mailbox.attention(), attention::FAILED | flag);
        assert_eq!(early + mailbox.collect().len(), 2);
    });
}
