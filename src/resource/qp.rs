//! Makes a queue pair: its rings, the kernel's object, and the ends for posters and pollers.
#![expect(unsafe_code, reason = "gives rings to the kernel")]

use std::sync::{Arc, Weak};

use super::context::Context;
use super::cq::{Cq, TableIndex};
use super::qp_control::Qp;
use super::srq::Srq;
use crate::abi::capabilities::{Chip, WqeMode};
use crate::abi::hardware::DoorbellType;
use crate::abi::qp_state::QpType;
use crate::abi::uverbs::CreateQp;
use crate::cq::commands::Command;
use crate::cq::work_queue::{InOrder, QpHandle, Receives, WorkQueue};
use crate::driver::{Doorbells, NewQueuePair, QpRings};
use crate::error::{Error, Result};
use crate::kernel::object::Object;
use crate::queue::control::QpControl;
use crate::queue::doorbell::Doorbell;
use crate::queue::memory::{Allocator, Pages, ensure_heap_room};
use crate::queue::recv::{EntryRing, RecvRing};
use crate::queue::send::{SendParts, SendRing};
use crate::queue::shadow::{Held, shadow};
use crate::queue::size::{QpCapacity, RecvSize, SendSize};

const VERB: &str = "create_qp";

pub struct QpRequirements<'a, T: Held> {
    pub qp_type: QpType,
    pub pd: &'a Arc<Object>,
    pub send_cq: &'a Arc<Cq<T>>,
    pub recv_cq: &'a Arc<Cq<T>>,
    pub srq: Option<&'a Arc<Srq<T>>>,
    pub capacity: QpCapacity,
    pub signal_all: bool,
    /// What the kernel puts in this QP's events.
    pub user_handle: u64,
    pub allocator: Option<&'a dyn Allocator>,
}

/// A QP with the posters' ends of its queues. With an SRQ, the receive queue refuses everything.
pub struct NewQp<T: Held> {
    pub qp: Arc<Qp<T>>,
    pub send: SendRing<T>,
    pub recv: RecvRing<T>,
}

impl<T: Held> QpRequirements<'_, T> {
    fn check_context(&self, context: &Context) -> Result<()> {
        context.check_owns(VERB, "send CQ", self.send_cq.object())?;
        context.check_owns(VERB, "receive CQ", self.recv_cq.object())?;
        self.srq.map_or(Ok(()), |srq| context.check_owns(VERB, "SRQ", &srq.object))
    }

    /// The depths go as they were asked for, since the kernel sizes the rings from them.
    fn command(&self, send: &SendSize, recv: &RecvSize) -> CreateQp {
        CreateQp {
            user_handle: self.user_handle,
            pd_handle: self.pd.handle(),
            send_cq_handle: self.send_cq.object().handle(),
            recv_cq_handle: self.recv_cq.object().handle(),
            srq_handle: self.srq.map_or(0, |srq| srq.object.handle()),
            max_send_wr: self.capacity.send_depth,
            max_recv_wr: self.srq.map_or(self.capacity.recv_depth, |_| 0),
            max_send_sge: send.sges,
            max_recv_sge: recv.sges,
            max_inline_data: send.inline_bytes,
            sq_sig_all: self.signal_all.into(),
            qp_type: self.qp_type as u8,
            is_srq: self.srq.is_some().into(),
            ..Default::default()
        }
    }

    pub fn create(&self, context: &Arc<Context>) -> Result<NewQp<T>> {
        self.check_context(context)?;
        let sizer = &context.sizer;
        let send_size = sizer.send(self.qp_type, &self.capacity)?;
        let recv_size = self.srq.map_or(sizer.recv(&self.capacity), |_| Ok(RecvSize::default()))?;
        let Doorbells { page, push } = context.doorbells()?;
        let indices = [TableIndex::take(self.send_cq)?, TableIndex::take(self.recv_cq)?];
        let handle = QpHandle::new(indices[0].index, indices[1].index, context.next_qp_serial());

        // One mapping holds both rings, each from the start of a page.
        let recv_offset = Pages::round_up(send_size.bytes);
        let pages = Arc::new(Pages::new(VERB, recv_offset + recv_size.bytes, self.allocator)?);
        ensure_heap_room(VERB, send_size.depth + recv_size.depth)?;
        let (send_ring, recv_ring) = (pages.start(), pages.start::<u8>().wrapping_add(recv_offset));
        let rings = QpRings {
            pages: &pages,
            recv_ring: self.srq.map_or(pages.address() + recv_offset as u64, |_| 0),
            qp_handle: handle.0,
            sq_slots: if send_size.mode == WqeMode::Variable { send_size.slots } else { 0 },
        };
        // SAFETY: the rings have the sizes that go with the command.
        let NewQueuePair { object, id: qp_id, number, send_copy, recv_copy } =
            unsafe { context.driver.create_qp(&self.command(&send_size, &recv_size), &rings) }
                .map_err(|error| explain_refusal(error, &send_size))?;

        let (send_shadow, send_producer, send_consumer) = shadow(send_size.depth);
        let (recv_shadow, recv_producer, recv_consumer) = shadow(recv_size.depth);
        recv_shadow.divert(true);
        let [send_doorbell, recv_doorbell] =
            [send_copy, recv_copy].map(|copy| Doorbell::new(page.clone(), qp_id).with_copy(copy));
        let qp = Arc::new(Qp {
            number,
            qp_type: self.qp_type,
            capacity: QpCapacity {
                send_depth: send_size.depth,
                recv_depth: recv_size.depth,
                send_sges: send_size.sges,
                recv_sges: recv_size.sges,
                inline_bytes: send_size.inline_bytes,
            },
            handle,
            object,
            control: <_>::default(),
            context: context.clone(),
            user_handle: self.user_handle,
            send_shadow,
            recv_shadow,
            send_doorbell: send_doorbell.clone(),
            recv_doorbell: recv_doorbell.clone(),
            indices,
            srq: self.srq.cloned(),
            pd: self.pd.clone(),
        });

        let control: Arc<dyn QpControl> = qp.clone();
        let receives = match self.srq {
            Some(srq) => Receives::Shared(srq.ring.clone()),
            None => Receives::Own(InOrder::new(recv_consumer, recv_size.entries)),
        };
        let sends = InOrder::new(send_consumer, send_size.entries);
        let (mode, weak) = (send_size.mode, Arc::downgrade(&control));
        let queue = WorkQueue::new(handle, number, mode, sends, Weak::clone(&weak));
        self.send_cq.shared.commands.send(Command::AttachSends(queue));
        let queue = WorkQueue::new(handle, number, mode, receives, weak);
        self.recv_cq.shared.commands.send(Command::AttachReceives(queue));

        let parts = SendParts {
            qp: control.clone(),
            ring: send_ring,
            size: send_size,
            shadow: send_producer,
            qp_id,
            doorbell: send_doorbell,
            // Only inline WQEs are pushed, so leave the few buffers to QPs that have some.
            pusher: push
                .filter(|_| send_size.inline_bytes > 0)
                .and_then(|it| it.claim(&page, qp_id)),
            atomics: sizer.limits.atomics,
            stalls: self.qp_type == QpType::Ud && sizer.capabilities.chip == Chip::P4,
        };
        let key = DoorbellType::Receive.key(qp_id);
        // SAFETY: the rings are new and of these sizes, and the QP keeps them.
        unsafe {
            let entries = EntryRing::new(recv_ring.cast(), recv_size, key, recv_doorbell);
            let recv = RecvRing::new(control, entries, recv_producer);
            Ok(NewQp { qp, send: SendRing::new(parts), recv })
        }
    }
}

/// The kernel does not tell its inline limit, and every other size has been checked.
fn explain_refusal(error: Error, size: &SendSize) -> Error {
    const OLD_INLINE_LIMIT: u32 = 96;
    if error.errno() != libc::EINVAL || size.inline_bytes <= OLD_INLINE_LIMIT {
        return error;
    }
    let attribute = "max_inline_data, under this kernel or firmware,";
    Error::limit(VERB, attribute, size.inline_bytes.into(), OLD_INLINE_LIMIT.into())
}
