//! Linux's own bnxt_re driver: ABI 1.
//!
//! Broadcom's reports that ABI too from release 238. Only its library's source is known, so under
//! it we keep to what is right whichever driver's rules it follows.

use std::mem::offset_of;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    Doorbells, Driver, Extensions, NewQueue, NewQueuePair, Opened, QpRings, check_cqe_size,
    check_rate_limit, methods,
};
use crate::abi::capabilities::{Capabilities, Chip, WqeMode};
use crate::abi::driver::*;
use crate::abi::qp_state::QpState;
use crate::abi::uverbs::{AhAttr, CreateCq, CreateQp, CreateSrq, ExModifyQp};
use crate::error::Result;
use crate::kernel::object::Object;
use crate::kernel::pages::{Page, TogglePage};
use crate::kernel::uverbs::Uverbs;
use crate::queue::memory::Pages;
use crate::queue::pacing::{Pacing, PacingLayout, Setting};

const PACING: PacingLayout = PacingLayout {
    pacing_threshold: Setting::at(offset_of!(PacingData, pacing_threshold)),
    alarm_threshold: Setting::at(offset_of!(PacingData, alarm_threshold)),
    dev_err_state: Setting::at(offset_of!(PacingData, dev_err_state)),
    register_offset: Setting::at(offset_of!(PacingData, register_offset)),
    fifo_max_depth: Setting::at(offset_of!(PacingData, fifo_max_depth)),
    fifo_room_mask: Setting::at(offset_of!(PacingData, fifo_room_mask)),
    fifo_room_shift: Setting::at(offset_of!(PacingData, fifo_room_shift)),
};

struct Upstream {
    uverbs: Arc<Uverbs>,
    shared_page: Mutex<Page>,
    pacing: Option<Arc<Pacing>>,
    push: bool,
    is_broadcoms: bool,
}

pub fn open(uverbs: &Arc<Uverbs>) -> Result<Opened> {
    let request =
        ContextRequest { comp_mask: request_mask::EXACT_DEPTHS | request_mask::VARIABLE_WQES };
    let (async_events, completion_vectors, reply) = uverbs.get_context::<ContextReply>(&request)?;
    let capabilities = negotiate(&reply)?;
    let shared_page = Mutex::new(uverbs.map_page("open_device", SHARED_PAGE, true)?);
    let pacing =
        (reply.comp_mask & reply_mask::PACING != 0).then(|| methods::pacing(uverbs, PACING));
    let is_broadcoms = reply.comp_mask & reply_mask::BROADCOM != 0;
    let driver = Upstream {
        uverbs: uverbs.clone(),
        shared_page,
        pacing: pacing.transpose()?.map(Arc::new),
        is_broadcoms,
        push: reply.comp_mask & reply_mask::PUSH != 0
            && !is_broadcoms
            && capabilities.chip != Chip::P4,
    };
    Ok(Opened { driver: Arc::new(driver), capabilities, async_events, completion_vectors })
}

/// What an old kernel leaves out of its reply is zero: static WQEs, rounded depths and P4.
fn negotiate(reply: &ContextReply) -> Result<Capabilities> {
    let has = |bit| reply.comp_mask & bit != 0;
    let chip =
        if has(reply_mask::CHIP_ID) { Chip::from_number(reply.chip_id0 as u16)? } else { Chip::P4 };
    let wqe_mode = WqeMode::from_number(if has(reply_mask::WQE_MODE | reply_mask::BROADCOM) {
        reply.mode
    } else {
        MODE_STATIC
    })?;
    check_cqe_size(reply.cqe_size)?;
    Ok(Capabilities {
        chip,
        wqe_mode,
        exact_depths: has(reply_mask::EXACT_DEPTHS),
        // Linux 6.8 to 6.10 give P7 static WQEs and an MSN table, and have no bit for it.
        msn_table: has(reply_mask::MSN_TABLE)
            || (chip, wqe_mode) == (Chip::P7, WqeMode::Static) && !has(reply_mask::BROADCOM),
        reserved_wqes: Capabilities::RESERVED_WQES,
        kernel_counts_slots: has(reply_mask::BROADCOM),
        max_recv_entries: None,
        rate_limit: has(reply_mask::RATE_LIMIT) && !has(reply_mask::BROADCOM),
        max_cq_depth: reply.max_cq_depth,
    })
}

impl Upstream {
    fn toggle_page(
        &self,
        verb: &'static str,
        comp_mask: u64,
        queue_type: u64,
        id: u32,
    ) -> Result<Option<TogglePage>> {
        let map = || methods::toggle_page(&self.uverbs, verb, queue_type, id);
        (comp_mask & HAS_TOGGLE_PAGE != 0).then(map).transpose()
    }
}

impl Driver for Upstream {
    fn alloc_pd(&self, doorbells: &mut Option<Doorbells>) -> Result<Object> {
        let (pd, reply): (_, PdReply) = self.uverbs.alloc_pd()?;
        if doorbells.is_none() {
            let offset = u64::from_ne_bytes(reply.doorbell_offset);
            let page = self.uverbs.map_page("alloc_pd", offset, true)?;
            let alloc = || methods::alloc_page(&self.uverbs, "alloc_pd", alloc_page::TYPE_PUSH);
            *doorbells = Some(Doorbells::new(
                &self.uverbs,
                page,
                self.pacing.clone(),
                self.push.then(alloc),
            ));
        }
        Ok(pd)
    }

    unsafe fn create_cq(&self, command: &CreateCq, ring: &Arc<Pages>) -> Result<NewQueue> {
        let request =
            CqRequest { ring: ring.address(), cq_handle: command.user_handle, comp_mask: 0 };
        // SAFETY: the request names this ring, and the caller vouches for its size.
        let (object, CqReply { cq_id: id, comp_mask, .. }) =
            unsafe { self.uverbs.create_cq(command, &request, ring) }?;
        let toggle_page = self.toggle_page("create_cq", comp_mask, toggle_page::TYPE_CQ, id)?;
        Ok(NewQueue { object, id, toggle_page, doorbell_copy: None })
    }

    unsafe fn create_qp(&self, command: &CreateQp, rings: &QpRings<'_>) -> Result<NewQueuePair> {
        let &QpRings { pages, recv_ring, sq_slots, qp_handle } = rings;
        let send_ring = pages.address();
        let request = QpRequest { send_ring, recv_ring, qp_handle, sq_slots, ..Default::default() };
        // SAFETY: the request names rings in these pages, and the caller vouches for their sizes.
        let (object, reply, QpReply { qp_id, .. }) =
            unsafe { self.uverbs.create_qp(command, &request, pages) }?;
        Ok(NewQueuePair { object, id: qp_id, number: reply.qpn, send_copy: None, recv_copy: None })
    }

    fn modify_qp(&self, command: &ExModifyQp, _: QpState) -> Result<()> {
        // Linux refuses for itself.
        check_rate_limit(command, !self.is_broadcoms)?;
        self.uverbs.modify_qp(command)
    }

    unsafe fn create_srq(&self, command: &CreateSrq, ring: &Arc<Pages>) -> Result<NewQueue> {
        let request = SrqRequest { ring: ring.address(), srq_handle: command.user_handle };
        // SAFETY: the request names this ring, and the caller vouches for its size.
        let (object, SrqReply { srq_id: id, comp_mask, .. }) =
            unsafe { self.uverbs.create_srq(command, &request, ring) }?;
        let toggle_page = self.toggle_page("create_srq", comp_mask, toggle_page::TYPE_SRQ, id)?;
        Ok(NewQueue { object, id, toggle_page, doorbell_copy: None })
    }

    fn create_ah(&self, pd: &Object, attr: AhAttr) -> Result<(Object, u32)> {
        // The kernel leaves the id in the one shared page, so hold that until it is read.
        let shared_page = self.shared_page.lock();
        let (ah, ()) = self.uverbs.create_ah(pd.handle(), attr)?;
        Ok((ah, shared_page.read(AH_ID_OFFSET)))
    }

    fn query_extensions(&self) -> Result<Extensions> {
        methods::query_extensions(&self.uverbs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(comp_mask: u64, chip_id0: u32, mode: u32) -> ContextReply {
        ContextReply { cqe_size: 32, comp_mask, chip_id0, mode, ..Default::default() }
    }

    #[test]
    fn fields_count_only_with_their_bit() {
        let found = negotiate(&reply(0, 0x1760, 1)).unwrap();
        assert_eq!((found.chip, found.wqe_mode), (Chip::P4, WqeMode::Static));
        assert!(!found.exact_depths && !found.msn_table);
    }

    #[test]
    fn chip_revision_and_unknown_bits_are_ignored() {
        let found = negotiate(&reply(0xff00_0003, 0x0102_d818, 1)).unwrap();
        assert_eq!((found.chip, found.wqe_mode), (Chip::P7, WqeMode::Variable));
    }

    #[test]
    fn only_a_static_p7_has_an_msn_table_with_no_bit() {
        let has_one = |chip, mode| negotiate(&reply(3, chip, mode)).unwrap().msn_table;
        assert_eq!(
            [has_one(0x1760, 0), has_one(0x1760, 1), has_one(0x1750, 0)],
            [true, false, false]
        );
    }

    #[test]
    fn release_238_has_no_rate_limit_bit_and_may_count_slots_itself() {
        let found = negotiate(&reply(1 << 63 | 0x81, 0x1760, 1)).unwrap();
        assert!(found.kernel_counts_slots && !found.rate_limit);
        assert_eq!((found.wqe_mode, found.reserved_wqes), (WqeMode::Variable, 128));
    }

    #[test]
    fn unknown_mode_is_refused() {
        let error = negotiate(&reply(3, 0x1760, 2)).unwrap_err();
        assert!(error.to_string().contains("WQE mode 2"), "{error}");
    }
}
