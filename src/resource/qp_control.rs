//! A queue pair's state: modifying, failing and destroying it.
#![expect(unsafe_code, reason = "vouches that the device has stopped")]

use std::sync::Arc;

use parking_lot::Mutex;

use super::context::{Context, PORT};
use super::cq::{Cq, TableIndex};
use super::srq::Srq;
use super::wake::write_spare_cqe;
use crate::abi::hardware::{DoorbellType, MAX_24_BITS, MAX_MESSAGE};
use crate::abi::qp_state::{Mtu, QpMask, QpState, QpType, check_move};
use crate::abi::uverbs::{ExModifyQp, ModifyQp, QpDest, QueryQpReply, event};
use crate::cq::commands::{Command, flag};
use crate::cq::completion::WorkCompletion;
use crate::cq::poller::Poller;
use crate::cq::work_queue::QpHandle;
use crate::error::{Error, Result, within};
use crate::kernel::object::{EventCounts, Object};
use crate::queue::barrier;
use crate::queue::control::{Evidence, QpControl, SendSettings, Stopped};
use crate::queue::doorbell::Doorbell;
use crate::queue::shadow::{Held, SendRecord, Shadow};
use crate::queue::size::QpCapacity;
use crate::sync::heavy_fence;

const VERB: &str = "modify_qp";

pub(super) struct Control {
    /// `Error` only once the device has provably stopped.
    state: QpState,
    settings: SendSettings,
    /// What was last set of the attributes that the kernel driver misreports.
    path: QpDest,
    path_mtu: u8,
    pkey_index: u16,
    /// The RQ doorbell, while that waits for RTR.
    held_doorbell: Option<u64>,
    was_reset: bool,
    is_destroyed: bool,
}

impl Default for Control {
    fn default() -> Self {
        let settings = SendSettings { first_psn: 0, mtu: Mtu::Bytes4096, max_message: MAX_MESSAGE };
        let (path, path_mtu, pkey_index, held_doorbell, was_reset, is_destroyed) = <_>::default();
        let state = QpState::Reset;
        Self { state, settings, path, path_mtu, pkey_index, held_doorbell, was_reset, is_destroyed }
    }
}

impl Control {
    fn is_fresh_from_reset(&self) -> bool {
        self.was_reset && self.state == QpState::Reset
    }
}

pub struct Qp<T: Held> {
    pub number: u32,
    pub qp_type: QpType,
    pub capacity: QpCapacity,
    pub handle: QpHandle,
    pub object: Object,
    pub(super) control: Mutex<Control>,
    pub(super) context: Arc<Context>,
    pub(super) user_handle: u64,
    /// The device can reach what their requests hold until the QP is destroyed.
    pub(super) send_shadow: Arc<Shadow<SendRecord, T>>,
    pub(super) recv_shadow: Arc<Shadow<u64, T>>,
    pub(super) send_doorbell: Doorbell,
    pub(super) recv_doorbell: Doorbell,
    pub(super) indices: [TableIndex<T>; 2],
    pub(crate) srq: Option<Arc<Srq<T>>>,
    pub pd: Arc<Object>,
}

impl<T: Held> Qp<T> {
    /// Its CQs: one if both queues share it, and else the send CQ first.
    pub fn cqs(&self) -> impl Iterator<Item = &Arc<Cq<T>>> {
        let [send, recv] = &self.indices;
        [&send.cq, &recv.cq].into_iter().take(if Arc::ptr_eq(&send.cq, &recv.cq) { 1 } else { 2 })
    }

    /// Sets attributes. A move to RESET must go through [`reset`](Self::reset).
    pub fn modify(&self, request: &ExModifyQp) -> Result<()> {
        if is_move_to(request, QpState::Error) {
            self.cqs().for_each(|cq| cq.empty_ring());
        }
        let mut control = self.control.lock();
        let (attributes, mask) = (&request.base, QpMask::from_bits_retain(request.base.attr_mask));
        let mut to = control.state;
        if mask.contains(QpMask::STATE) {
            within(VERB, "qp_state", attributes.qp_state, 0..=QpState::Error as u32)?;
            to = QpState::from_kernel(attributes.qp_state).unwrap_or(to);
        }
        check_move(self.qp_type, control.state, to, mask)?;
        let settings = self.settings_after(control.settings, attributes, mask)?;
        match self.tell_kernel(&control, *request) {
            // If the QP failed during its move to RESET, the kernel driver still takes it for ERR.
            Err(error) if error.errno() == libc::EINVAL && control.is_fresh_from_reset() => {
                self.tell_kernel(&control, move_to(QpState::Reset))?;
                self.tell_kernel(&control, *request)
            }
            outcome => outcome,
        }?;
        control.settings = settings;
        if mask.contains(QpMask::AV) {
            control.path = attributes.dest;
        }
        if mask.intersects(QpMask::PATH_MTU | QpMask::SQ_PSN) {
            control.path_mtu = settings.mtu as u8;
        }
        if mask.contains(QpMask::PKEY_INDEX) {
            control.pkey_index = attributes.pkey_index;
        }
        self.enter(&mut control, to, None);
        Ok(())
    }

    fn settings_after(
        &self,
        mut settings: SendSettings,
        attributes: &ModifyQp,
        mask: QpMask,
    ) -> Result<SendSettings> {
        if mask.contains(QpMask::AV) && attributes.dest.is_global == 0 {
            return Err(Error::invalid(VERB, "RoCE needs a global route (ah_attr.is_global)"));
        }
        if mask.contains(QpMask::PATH_MTU) {
            within(VERB, "path_mtu", attributes.path_mtu, 1..=Mtu::Bytes4096 as u32)?;
            settings.mtu = Mtu::from_kernel(attributes.path_mtu).unwrap_or(settings.mtu);
        }
        if mask.contains(QpMask::SQ_PSN) {
            settings.first_psn = attributes.sq_psn & MAX_24_BITS;
            if self.qp_type == QpType::Ud {
                let port = self.object.uverbs().query_port(PORT)?.base;
                settings.mtu = Mtu::from_kernel(port.active_mtu).unwrap_or(settings.mtu);
                settings.max_message = settings.mtu.bytes();
            }
        }
        Ok(settings)
    }

    fn tell_kernel(&self, control: &Control, mut request: ExModifyQp) -> Result<()> {
        self.object.while_alive(VERB, |_, handle| {
            request.base.qp_handle = handle;
            self.context.driver.modify_qp(&request, control.state)
        })
    }

    /// Follows the device to a state. `polling` is the id of the CQ whose poller has found out.
    fn enter(&self, control: &mut Control, state: QpState, polling: Option<u32>) {
        let (sends, receives) = (&self.send_shadow, &self.recv_shadow);
        match state {
            _ if state == control.state => {}
            QpState::Reset => {
                *control = Control { was_reset: true, ..Control::default() };
                self.send_doorbell.clear_copy();
                self.recv_doorbell.clear_copy();
                sends.divert(false);
                receives.divert(true);
            }
            // Firmware rewrites the QP's context in this move, and would lose an earlier doorbell.
            QpState::ReadyToReceive => {
                if let Some(doorbell) = control.held_doorbell.take() {
                    self.recv_doorbell.ring(doorbell, self.number);
                    barrier::wqes_before_doorbell();
                }
                receives.divert(false);
            }
            QpState::Error => {
                sends.divert(true);
                receives.divert(true);
                heavy_fence();
                self.cqs().for_each(|cq| self.flush(cq));
                for (TableIndex { cq, .. }, is_empty) in
                    self.indices.iter().zip([sends.is_empty(), receives.is_empty()])
                {
                    // The terminal CQE may have come long ago, or never.
                    if !is_empty && polling != Some(cq.id) {
                        self.wake(cq);
                    }
                }
            }
            _ => {}
        }
        control.state = state;
    }

    /// Has a CQ flush what is outstanding. The QP must be in ERR, and its control lock be held.
    fn flush(&self, cq: &Cq<T>) {
        // SAFETY: the device has stopped. A reset has the poller read this before any new post.
        cq.shared.commands.send(Command::Flush(unsafe { Stopped::new(self.handle) }));
    }

    /// Raises the completion event of a CQ that is armed.
    fn wake(&self, cq: &Cq<T>) {
        if cq.has_channel
            && cq.shared.commands.set(flag::ARMED, false)
            && let Err(error) =
                write_spare_cqe(&self.context, &self.pd, cq.object(), self.user_handle)
        {
            tracing::warn!(%error, cq = cq.id, "a flush could not raise the CQ's event");
            cq.shared.commands.set(flag::ARMED, true);
        }
    }

    /// Makes sure that the device has stopped with the QP. Returns false if the kernel refuses.
    fn stop_for(&self, control: &mut Control, evidence: Evidence, polling: Option<u32>) -> bool {
        if matches!(control.state, QpState::Reset | QpState::Error) {
            return true;
        }
        let proven = evidence == Evidence::Terminal && self.cqs().count() == 1;
        if !proven
            && let Err(error) = self.tell_kernel(control, move_to(QpState::Error))
            && !self.object.uverbs().is_removal(&error)
        {
            tracing::warn!(%error, qp = format_args!("{:#x}", self.number), "a failed QP keeps its requests for now");
            return false;
        }
        self.enter(control, QpState::Error, polling);
        true
    }

    /// A reset or a destroy would lose the SRQ's receive that a message is half-way through. A move
    /// to ERR completes that one.
    fn finish_shared_receive(&self) {
        let is_connected = !matches!(self.control.lock().state, QpState::Reset | QpState::Init);
        if self.srq.is_some() && self.qp_type == QpType::Rc && is_connected {
            self.cqs().for_each(|cq| cq.empty_ring());
            self.stop_for(&mut self.control.lock(), Evidence::Failure, None);
        }
    }

    /// Carries out a move to RESET, and returns the outstanding requests as flushed, sends first.
    /// `rewind` must rewind both queues, which then refuse posts.
    pub fn reset(
        &self,
        request: &ExModifyQp,
        rewind: impl FnOnce(),
    ) -> Result<Vec<WorkCompletion<T>>> {
        assert!(is_move_to(request, QpState::Reset));
        self.finish_shared_receive();
        self.modify(request)?;
        rewind();
        // SAFETY: the kernel has reset the QP.
        let stopped = unsafe { Stopped::new(self.handle) };
        Ok(self.cqs().flat_map(|cq| cq.poller.visit(|poller| poller.purge(&stopped))).collect())
    }

    /// Destroys it in the kernel, and returns the outstanding requests as [`reset`](Self::reset) does.
    pub fn destroy(&self, rewind: impl FnOnce()) -> Result<(EventCounts, Vec<WorkCompletion<T>>)> {
        self.finish_shared_receive();
        let events = self.object.destroy()?;
        *self.control.lock() = Control { is_destroyed: true, ..Control::default() };
        rewind();
        // SAFETY: the kernel has destroyed the QP.
        let stopped = unsafe { Stopped::new(self.handle) };
        let left = self.cqs().flat_map(|cq| cq.poller.visit(|poller| poller.detach(&stopped)));
        Ok((events, left.collect()))
    }

    /// Queries the QP, and follows it to ERR if that is where it is.
    fn ask_kernel(&self, control: &mut Control, mask: u32) -> Result<QueryQpReply> {
        let reply =
            self.object.while_alive("query_qp", |uverbs, handle| uverbs.query_qp(handle, mask))?;
        if reply.qp_state == QpState::Error as u8 {
            self.enter(control, QpState::Error, None);
        }
        Ok(reply)
    }

    /// The QP's attributes. The capacities are ring depths, which cannot all be used.
    pub fn query(&self, mask: u32) -> Result<QueryQpReply> {
        let mut control = self.control.lock();
        let reply = self.ask_kernel(&mut control, mask)?;
        // The driver says MTU 256 and RESET for every QP, gives the P_Key for its index, and
        // leaves the ports out.
        Ok(QueryQpReply {
            cur_qp_state: reply.qp_state,
            dest: control.path,
            path_mtu: control.path_mtu,
            pkey_index: control.pkey_index,
            port_num: PORT,
            ..reply
        })
    }

    /// Starts the flush if an async event says that the QP has failed: a terminal CQE may never come.
    pub fn note_event(&self, event_type: u32) {
        let fatal = event_type == event::DEVICE_FATAL || event::QP_FAILURES.contains(&event_type);
        let control = &mut self.control.lock();
        // The event may be older than a reset. Then a query settles it, and flushes if need be.
        if fatal && (!control.was_reset || self.ask_kernel(control, QpMask::STATE.bits()).is_err())
        {
            self.stop_for(control, Evidence::Failure, None);
        }
        // There may be no CQE, and no request to flush.
        if fatal && control.state == QpState::Error {
            let listing = self.cqs().filter(|cq| cq.shared.commands.has(flag::LISTS_FAILED));
            listing.for_each(|cq| self.wake(cq));
        }
    }
}

/// Whether a modification sets this state.
pub fn is_move_to(request: &ExModifyQp, state: QpState) -> bool {
    request.base.attr_mask & QpMask::STATE.bits() != 0 && request.base.qp_state == state as u8
}

/// A modification that sets the state alone.
pub fn move_to(state: QpState) -> ExModifyQp {
    let base =
        ModifyQp { attr_mask: QpMask::STATE.bits(), qp_state: state as u8, ..<_>::default() };
    ExModifyQp { base, ..<_>::default() }
}

impl<T: Held> QpControl for Qp<T> {
    fn open_for_sends(&self) -> Result<SendSettings> {
        let control = self.control.lock();
        if self.qp_type == QpType::RawPacket {
            return Err(Error::unsupported("post_send", "a raw packet QP only receives"));
        }
        match control.state {
            state @ (QpState::Reset | QpState::Init | QpState::ReadyToReceive) => Err(
                Error::invalid("post_send", format!("the QP is in {state}, and sends need RTS")),
            ),
            _ => Ok(control.settings),
        }
    }

    fn open_for_receives(&self) -> Result<()> {
        let reason = match self.control.lock().state {
            _ if self.srq.is_some() => "the QP takes its receives from an SRQ; post them there",
            QpState::Reset => "the QP is in RESET, and receives need INIT or later",
            _ => return Ok(()),
        };
        Err(Error::invalid("post_recv", reason))
    }

    fn prevent_stall(&self) {
        let control = self.control.lock();
        if control.state == QpState::ReadyToSend
            && let Err(error) = self.tell_kernel(&control, move_to(QpState::ReadyToSend))
        {
            // The QP has most likely failed, and then the request is due to be flushed.
            tracing::warn!(%error, qp = format_args!("{:#x}", self.number), "could not refresh a UD QP");
        }
    }

    fn take_doorbell(&self, doorbell: u64) -> bool {
        let (mut control, is_recv) = (self.control.lock(), DoorbellType::Receive.matches(doorbell));
        match control.state {
            QpState::Error => {
                let cq = &self.indices[usize::from(is_recv)].cq;
                self.flush(cq);
                self.wake(cq);
            }
            QpState::Init if is_recv => control.held_doorbell = Some(doorbell),
            state => return state == QpState::Reset,
        }
        true
    }

    fn stop(&self, evidence: Evidence, cq_id: u32) -> bool {
        self.stop_for(&mut self.control.lock(), evidence, Some(cq_id))
    }

    fn has_failed_silently(&self) -> bool {
        let is_running = self.control.lock().state != QpState::Error;
        let is_error = |reply: QueryQpReply| reply.qp_state == QpState::Error as u8;
        is_running && self.query(QpMask::STATE.bits()).is_ok_and(is_error)
    }
}

impl<T: Held> Drop for Qp<T> {
    fn drop(&mut self) {
        if self.control.get_mut().is_destroyed {
            return;
        }
        if !self.object.is_inherited() {
            self.finish_shared_receive();
        }
        if !self.object.destroy_before((self.send_shadow.clone(), self.recv_shadow.clone())) {
            // Its CQEs may still come, so its indices stay taken.
            return self.indices.iter_mut().for_each(TableIndex::keep);
        }
        // This may run inside a poll of the CQ, which then frees the requests itself.
        for cq in self.cqs() {
            // SAFETY: the kernel has destroyed the QP.
            cq.shared.commands.send(Command::Detach(unsafe { Stopped::new(self.handle) }));
            cq.poller.try_visit(Poller::run_commands);
        }
    }
}
