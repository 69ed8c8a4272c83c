//! What tests and benchmarks can make the NIC do, and no driver can.
//!
//! A method that names a QP gives `None` if there is none with that number.

use crate::chip::limits::CQE_BYTES;
use crate::event::QpError;
use crate::hsi::cqe::{Cqe, ReceiveStatus, Received};
use crate::nic::Nic;
use crate::qp::{QpConfig, Receives};
use crate::transport::Message;
use crate::wire::ImmOrInv;

const SUCCESS: u8 = 0;

/// One of a QP's two queues, or the CQ of that queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The send queue.
    Send,
    /// The receive queue.
    Receive,
}

impl Nic {
    /// A CQE that software must skip.
    pub fn no_op_cqe() -> [u8; CQE_BYTES as usize] {
        Cqe::no_op().0
    }

    /// Hands out a freed memory key again at once, as firmware may.
    pub fn reuse_keys(&mut self, at_once: bool) {
        self.resources.keys.reuse_at_once = at_once;
    }

    /// Gives an event for each WQE and retransmit entry that the NIC reads.
    pub fn set_tracing(&mut self, tracing: bool) {
        self.resources.events.tracing = tracing;
    }

    /// Writes no terminal CQEs.
    pub fn withhold_terminal_cqes(&mut self, withhold: bool) {
        self.resources.switches.withhold_terminal = withhold;
    }

    /// Writes no cut-off CQEs.
    pub fn withhold_cut_off_cqes(&mut self, withhold: bool) {
        self.resources.switches.withhold_cut_off = withhold;
    }

    /// Chooses whether CQEs that already lie past an arm's index give a notification.
    pub fn arm_fires_for_old_cqes(&mut self, fires: bool) {
        self.resources.switches.arm_fires_for_old_cqes = Some(fires);
    }

    /// Loses the `nth` packet from now, counting from 1.
    pub fn drop_nth_packet(&mut self, nth: u64) {
        self.port.drop_after = nth.checked_sub(1);
    }

    /// How many WQEs have been pushed.
    pub fn pushes(&self) -> u64 {
        self.pushes
    }

    /// What a QP was created with.
    pub fn qp_config(&self, qp: u32) -> Option<QpConfig> {
        self.qps.get(&qp).map(|entry| entry.0.config)
    }

    /// Writes `cqe` to one of a QP's CQs as it is, but for the phase bit.
    pub fn inject_cqe(&mut self, qp: u32, side: Side, cqe: [u8; CQE_BYTES as usize]) -> Option<()> {
        let config = self.qp_config(qp)?;
        let id = if side == Side::Send { config.send_cq } else { config.recv_cq };
        self.resources.with_cq(id, |cq, events| _ = cq.push(Cqe(cqe), true, events))
    }

    /// Moves a QP to the error state, as after a fault of the NIC's own.
    pub fn fail_qp(&mut self, qp: u32) -> Option<()> {
        self.qps.get_mut(&qp)?.0.stop(Some(QpError::Internal), &mut self.resources);
        self.write_cqes();
        Some(())
    }

    /// Writes the CQEs for the next `count` WQEs of an RC QP, with no doorbell, packet or data, so
    /// that a benchmark can time the provider alone. It gives `None` if a WQE is missing.
    pub fn complete(&mut self, qp: u32, side: Side, count: u32) -> Option<()> {
        match side {
            Side::Send => self.complete_sends(qp, count),
            Side::Receive => self.complete_receives(qp, count),
        }
    }

    fn complete_sends(&mut self, qp: u32, count: u32) -> Option<()> {
        let qp = &mut self.qps.get_mut(&qp)?.0;
        let cq = self.resources.cqs.get_mut(&qp.config.send_cq)?;
        for _ in 0..count {
            let header = qp.sq.pass_over();
            if header.request()?.length == 0 {
                return None;
            }
            if header.is_signaled() {
                let index = qp.sq.sq_cons_idx(qp.sq.completed);
                cq.write(Cqe::send(qp.config.qp_handle, index, SUCCESS));
            }
        }
        Some(())
    }

    fn complete_receives(&mut self, qp: u32, count: u32) -> Option<()> {
        let qp = &mut self.qps.get_mut(&qp)?.0;
        let cq = self.resources.cqs.get_mut(&qp.config.recv_cq)?;
        let (queue, from_srq) = match &mut qp.rq.receives {
            Receives::Rq(queue) => (queue, false),
            Receives::Srq(id) => (&mut self.resources.srqs.get_mut(id)?.queue, true),
        };
        for _ in 0..count {
            let receive = queue.take_unannounced()?;
            receive.check().ok()?;
            let (length, imm_or_inv) = (receive.capacity().try_into().ok()?, ImmOrInv::None);
            cq.write(Cqe::receive(&Received {
                qp_handle: qp.config.qp_handle,
                wr_id: receive.header.wr_id(),
                from_srq,
                status: ReceiveStatus::Ok,
                message: Message { length, imm_or_inv, solicited: false, is_write: false },
                sender: None,
            }));
        }
        Some(())
    }
}
