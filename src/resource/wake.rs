//! Raising a CQ's completion event when the library has flushed a request, which writes no CQE.
//!
//! Only a CQE fires an armed CQ, and only the kernel can write to a completion channel. So a spare
//! QP is made on the CQ and moved to ERR, for which the device writes a terminal CQE.
#![expect(unsafe_code, reason = "gives rings to the kernel")]

use std::sync::Arc;

use super::context::{Context, PORT};
use crate::abi::capabilities::WqeMode;
use crate::abi::qp_state::{QpMask, QpState, QpType};
use crate::abi::uverbs::{CreateQp, ExModifyQp, ModifyQp};
use crate::driver::QpRings;
use crate::error::Result;
use crate::kernel::object::Object;
use crate::queue::memory::Pages;
use crate::queue::size::QpCapacity;

/// Has the device write a CQE that the poller skips. `user_handle` is that of the QP in whose name
/// this is done, so that a stray event of the spare QP names an object that the program knows.
pub(super) fn write_spare_cqe(
    context: &Context,
    pd: &Object,
    cq: &Object,
    user_handle: u64,
) -> Result<()> {
    let capacity = QpCapacity { send_depth: 1, recv_depth: 1, ..Default::default() };
    let (send, recv) = (context.sizer.send(QpType::Ud, &capacity)?, context.sizer.recv(&capacity)?);
    let recv_offset = Pages::round_up(send.bytes);
    let pages = Arc::new(Pages::new("create_qp", recv_offset + recv.bytes, None)?);
    let command = CreateQp {
        user_handle,
        pd_handle: pd.handle(),
        send_cq_handle: cq.handle(),
        recv_cq_handle: cq.handle(),
        max_send_wr: capacity.send_depth,
        max_recv_wr: capacity.recv_depth,
        max_send_sge: send.sges,
        max_recv_sge: recv.sges,
        qp_type: QpType::Ud as u8,
        ..Default::default()
    };
    let rings = QpRings {
        pages: &pages,
        recv_ring: pages.address() + recv_offset as u64,
        sq_slots: if send.mode == WqeMode::Variable { send.slots } else { 0 },
        qp_handle: 0,
    };
    // SAFETY: the rings have the sizes that go with the command.
    let spare = unsafe { context.driver.create_qp(&command, &rings) }?;
    let modify = |from, to: QpState, mask: QpMask| {
        let (qp_handle, attr_mask) = (spare.object.handle(), (mask | QpMask::STATE).bits());
        let base =
            ModifyQp { qp_handle, attr_mask, qp_state: to as u8, port_num: PORT, ..<_>::default() };
        context.driver.modify_qp(&ExModifyQp { base, ..<_>::default() }, from)
    };
    modify(QpState::Reset, QpState::Init, QpMask::PORT | QpMask::PKEY_INDEX | QpMask::QKEY)?;
    modify(QpState::Init, QpState::Error, QpMask::empty())
}
