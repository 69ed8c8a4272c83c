//! A queue pair's state: modifying, failing and destroying it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::context::PORT;
use super::cq::{Cq, Seat};
use super::srq::Srq;
use crate::abi::hardware::{MAX_24_BITS, MAX_MESSAGE};
use crate::abi::qp_state::{Mtu, QpMask, QpState, QpType, check_move};
use crate::abi::uverbs::{ExModifyQp, ModifyQp, QpDest, QueryQpReply, event};
use crate::cq::link::Handle;
use crate::cq::mailbox::Mail;
use crate::driver::Driver;
use crate::error::{Error, Result, within};
use crate::kernel::object::Object;
use crate::queue::owner::{Evidence, Owner, SendSettings};
use crate::queue::shadow::{Held, Shadow};
use crate::queue::size::QpCapacity;

const VERB: &str = "modify_qp";

pub(super) struct Control {
    /// `Error` only once the device has provably stopped.
    state: QpState,
    settings: SendSettings,
    /// What was last set of the attributes that the kernel driver misreports.
    path: QpDest,
    path_mtu: u8,
    pkey_index: u16,
    was_reset: bool,
}

impl Default for Control {
    fn default() -> Self {
        let settings = SendSettings { first_psn: 0, mtu: Mtu::Bytes4096, max_message: MAX_MESSAGE };
        let path = QpDest::default();
        Self { state: QpState::Reset, settings, path, path_mtu: 0, pkey_index: 0, was_reset: false }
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
    pub handle: Handle,
    pub object: Object,
    pub(super) control: Mutex<Control>,
    pub(super) driver: Arc<dyn Driver>,
    /// The device can reach what their requests hold until the QP is destroyed.
    pub(super) shadows: Option<[Arc<Shadow<T>>; 2]>,
    pub(super) seats: [Seat<T>; 2],
    pub(crate) srq: Option<Arc<Srq<T>>>,
    pub pd: Arc<Object>,
}

impl<T: Held> Qp<T> {
    /// Its CQs: one if both queues share it, and else the send CQ first.
    pub fn cqs(&self) -> impl Iterator<Item = &Arc<Cq<T>>> {
        let [send, recv] = &self.seats;
        [&send.cq, &recv.cq].into_iter().take(if Arc::ptr_eq(&send.cq, &recv.cq) { 1 } else { 2 })
    }

    /// After a move to RESET, the caller must rewind both queues and purge the CQs.
    pub fn modify(&self, request: &ExModifyQp) -> Result<()> {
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
        self.enter(&mut control, to);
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
            self.driver.modify_qp(&request, control.state)
        })
    }

    fn enter(&self, control: &mut Control, state: QpState) {
        if state == QpState::Error && control.state != QpState::Error {
            self.cqs().for_each(|cq| cq.mailbox.send(Mail::Stopped(self.handle)));
        }
        if state == QpState::Reset && control.state != QpState::Reset {
            *control = Control { was_reset: true, ..Control::default() };
        }
        control.state = state;
    }

    /// The QP's attributes. The capacities are ring depths, which cannot all be used.
    pub fn query(&self, mask: u32) -> Result<QueryQpReply> {
        let mut control = self.control.lock();
        let reply =
            self.object.while_alive("query_qp", |uverbs, handle| uverbs.query_qp(handle, mask))?;
        if reply.qp_state == QpState::Error as u8 {
            self.enter(&mut control, QpState::Error);
        }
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
        let was_reset = self.control.lock().was_reset;
        // The event may be older than a reset. Then a query settles it, and flushes if need be.
        if fatal && (!was_reset || self.query(QpMask::STATE.bits()).is_err()) {
            self.stop(Evidence::Failure);
        }
    }
}

/// A modification that sets the state alone.
pub fn move_to(state: QpState) -> ExModifyQp {
    let base =
        ModifyQp { attr_mask: QpMask::STATE.bits(), qp_state: state as u8, ..<_>::default() };
    ExModifyQp { base, ..<_>::default() }
}

impl<T: Held> Owner for Qp<T> {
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
            tracing::warn!(%error, qp = self.number, "could not refresh a UD QP");
        }
    }

    fn stop(&self, evidence: Evidence) -> bool {
        let mut control = self.control.lock();
        if matches!(control.state, QpState::Reset | QpState::Error) {
            return true;
        }
        let proven = evidence == Evidence::Terminal && self.cqs().count() == 1;
        if !proven
            && let Err(error) = self.tell_kernel(&control, move_to(QpState::Error))
            && !self.object.uverbs().is_removal(&error)
        {
            tracing::warn!(%error, qp = self.number, "a failed QP keeps its requests for now");
            return false;
        }
        self.enter(&mut control, QpState::Error);
        true
    }
}

impl<T: Held> Drop for Qp<T> {
    fn drop(&mut self) {
        // The pollers own the other ends of the shadow queues, and free them when they read this.
        if self.object.destroy_before(self.shadows.take()) {
            self.cqs().for_each(|cq| cq.mailbox.send(Mail::Detach(self.handle)));
        } else {
            // Its CQEs may still come, so its seats stay taken.
            self.seats.iter_mut().for_each(Seat::keep);
        }
    }
}
