//! Async events: what happens to the adapter and its objects outside any request.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::abi::uverbs::{self, event};
use crate::error::{Error, Result};
use crate::kernel::events::{Deadline, EventFile};
use crate::queue::shadow::Held;
use crate::resource::cq::Cq;
use crate::resource::qp_control::Qp;
use crate::resource::srq::Srq;

/// An async event. Where it is about a QP, a CQ or an SRQ, it has that one's number or id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("ibv_async_event", "ibv_event_type"))]
pub enum AsyncEvent {
    /// The CQ has overflowed or failed, and is of no more use.
    #[doc(alias = "IBV_EVENT_CQ_ERR")]
    CqError(u32),
    /// The QP has failed.
    #[doc(alias = "IBV_EVENT_QP_FATAL")]
    QpFatal(u32),
    /// The QP has failed on an invalid request from its peer.
    #[doc(alias = "IBV_EVENT_QP_REQ_ERR")]
    QpRequestError(u32),
    /// The QP has failed because its peer broke access rights.
    #[doc(alias = "IBV_EVENT_QP_ACCESS_ERR")]
    QpAccessError(u32),
    /// The QP got its first packet while in RTR.
    #[doc(alias = "IBV_EVENT_COMM_EST")]
    CommunicationEstablished(u32),
    /// The QP's send queue has drained.
    #[doc(alias = "IBV_EVENT_SQ_DRAINED")]
    SendQueueDrained(u32),
    /// The QP has failed, and will take no more receives from its SRQ.
    #[doc(alias = "IBV_EVENT_QP_LAST_WQE_REACHED")]
    LastReceiveReached(u32),
    /// The SRQ has failed.
    #[doc(alias = "IBV_EVENT_SRQ_ERR")]
    SrqError(u32),
    /// The SRQ has fewer receives than its limit.
    #[doc(alias = "IBV_EVENT_SRQ_LIMIT_REACHED")]
    SrqLimitReached(u32),
    /// The link is up.
    #[doc(alias = "IBV_EVENT_PORT_ACTIVE")]
    PortActive,
    /// The link is down.
    #[doc(alias = "IBV_EVENT_PORT_ERR")]
    PortError,
    /// The GID table has changed.
    #[doc(alias = "IBV_EVENT_GID_CHANGE")]
    GidChange,
    /// The adapter has failed or been removed.
    #[doc(alias = "IBV_EVENT_DEVICE_FATAL")]
    DeviceFatal,
    /// An event with no name here, by its number in `enum ibv_event_type`. A later release may
    /// give it one.
    Other(u32),
}

/// An object that the kernel sends events about.
pub(super) trait Subject: Send + Sync {
    fn number(&self) -> u32;

    fn notice(&self, _event_type: u32) {}
}

impl<T: Held> Subject for Qp<T> {
    fn number(&self) -> u32 {
        self.number
    }

    fn notice(&self, event_type: u32) {
        self.note_event(event_type);
    }
}

impl<T: Held> Subject for Srq<T> {
    fn number(&self) -> u32 {
        self.id
    }
}

impl<T: Held> Subject for Cq<T> {
    fn number(&self) -> u32 {
        self.id
    }

    fn notice(&self, event_type: u32) {
        self.note_event(event_type);
    }
}

/// A context's async events. Its descriptor is readable when one is waiting.
///
/// Read them: a QP that fails with no CQE flushes its requests only when its event is read.
///
/// ```
/// # use bnxt_re::AsyncEvent;
/// # let adapter = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7);
/// let context = adapter.open()?;
/// adapter.controls().set_port_up(false);
/// let event = context.async_events().next(std::time::Duration::from_secs(60))?;
/// assert_eq!(event, Some(AsyncEvent::PortError));
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[doc(alias = "async_fd")]
pub struct AsyncEvents {
    pub(crate) file: EventFile,
    subjects: Mutex<Subjects>,
}

#[derive(Default)]
struct Subjects {
    by_handle: HashMap<u64, Weak<dyn Subject>>,
    last_handle: u64,
}

impl AsyncEvents {
    pub(super) fn new(fd: OwnedFd) -> Result<Self> {
        let file = EventFile::new(fd).map_err(Error::kernel("open_device"))?;
        Ok(Self { file, subjects: Mutex::default() })
    }

    /// A handle for the kernel to put in a new object's events. It is never used again.
    pub(super) fn new_handle(&self) -> u64 {
        let mut subjects = self.subjects.lock();
        subjects.last_handle += 1;
        subjects.last_handle
    }

    pub(super) fn watch(&self, handle: u64, subject: &Arc<impl Subject + 'static>) {
        let by_handle = &mut self.subjects.lock().by_handle;
        // Sweeping only when the table would grow keeps the cost constant on average.
        if by_handle.len() == by_handle.capacity() {
            by_handle.retain(|_, subject| subject.strong_count() > 0);
            by_handle.reserve(by_handle.len());
        }
        by_handle.insert(handle, Arc::downgrade(subject) as _);
    }

    /// The object with this handle, if it still exists.
    pub(super) fn subject(&self, handle: u64) -> Option<Arc<dyn Subject>> {
        self.subjects.lock().by_handle.get(&handle)?.upgrade()
    }

    /// The next event, or `None` if none comes in time. A time-out of zero never blocks.
    #[doc(alias("ibv_get_async_event", "ibv_ack_async_event"))]
    pub fn next(&self, timeout: Duration) -> Result<Option<AsyncEvent>> {
        let deadline = Deadline::after(timeout);
        while let Some(raw) = self.file.next(deadline).map_err(Error::kernel("get_async_event"))? {
            if let Some(event) = self.interpret(raw) {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    fn interpret(&self, raw: uverbs::AsyncEvent) -> Option<AsyncEvent> {
        let about: fn(u32) -> AsyncEvent = match raw.event_type {
            event::CQ_ERROR => AsyncEvent::CqError,
            event::QP_FATAL | event::PATH_MIGRATION_ERROR => AsyncEvent::QpFatal,
            event::QP_REQUEST_ERROR => AsyncEvent::QpRequestError,
            event::QP_ACCESS_ERROR => AsyncEvent::QpAccessError,
            event::COMMUNICATION_ESTABLISHED => AsyncEvent::CommunicationEstablished,
            event::SQ_DRAINED => AsyncEvent::SendQueueDrained,
            event::LAST_WQE_REACHED => AsyncEvent::LastReceiveReached,
            event::SRQ_ERROR => AsyncEvent::SrqError,
            event::SRQ_LIMIT_REACHED => AsyncEvent::SrqLimitReached,
            event::PORT_ACTIVE => return Some(AsyncEvent::PortActive),
            event::PORT_ERROR => return Some(AsyncEvent::PortError),
            event::GID_CHANGE => return Some(AsyncEvent::GidChange),
            event::DEVICE_FATAL => {
                let all: Vec<_> = self.subjects.lock().by_handle.values().cloned().collect();
                all.iter().filter_map(Weak::upgrade).for_each(|it| it.notice(raw.event_type));
                return Some(AsyncEvent::DeviceFatal);
            }
            other => return Some(AsyncEvent::Other(other)),
        };
        let subject = self.subject(raw.element)?;
        subject.notice(raw.event_type);
        Some(about(subject.number()))
    }
}

impl AsFd for AsyncEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl std::fmt::Debug for AsyncEvents {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("AsyncEvents").field(&self.as_fd()).finish()
    }
}
