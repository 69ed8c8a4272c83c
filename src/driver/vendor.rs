//! Broadcom's out-of-tree bnxt_re driver: ABI 6, 7 and 8.
//!
//! It sizes every ring from the caps in the command, and cannot tell if the provider disagrees.

use std::mem::offset_of;
use std::ops::RangeInclusive;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    Doorbells, Driver, Extensions, NewQueue, NewQueuePair, Opened, QpRings, check_cqe_size,
    check_rate_limit, methods,
};
use crate::abi::capabilities::{Capabilities, Chip, WqeMode};
use crate::abi::driver::{AH_ID_OFFSET, ContextRequest, HAS_TOGGLE_PAGE, SHARED_PAGE};
use crate::abi::driver::{alloc_page, toggle_page};
use crate::abi::qp_state::{QpMask, QpState};
use crate::abi::uverbs::{AhAttr, CreateCq, CreateQp, CreateSrq, ExModifyQp, PORT};
use crate::abi::vendor::*;
use crate::error::{Error, Result, within};
use crate::kernel::linux::page_size;
use crate::kernel::object::Object;
use crate::kernel::pages::{Page, TogglePage};
use crate::kernel::uverbs::Uverbs;
use crate::queue::doorbell::DoorbellCopy;
use crate::queue::memory::{Pages, locks_new_mappings};
use crate::queue::pacing::{Pacing, PacingLayout, Setting};

struct Vendor {
    uverbs: Arc<Uverbs>,
    abi: u32,
    bits: &'static Bits,
    capabilities: Capabilities,
    context: ContextReply,
    /// The rate limits that a QP may have, in kbit/s.
    rates: Option<RangeInclusive<u32>>,
    /// ABI 6 only. ABI 7 would map physical page 0 at its offset.
    shared_page: Option<Mutex<Page>>,
    /// Held from making a queue until its doorbell copies are claimed.
    creating: Mutex<()>,
}

pub fn open(uverbs: &Arc<Uverbs>, abi: u32) -> Result<Opened> {
    let bits = if abi == 6 { &BITS_6 } else { &BITS_7 };
    // With a reserve, the deepest queue of the largest WQEs would not fit a ring.
    let request =
        ContextRequest { comp_mask: REQUEST_EXACT_DEPTHS | bits.request_no_reserved_wqes };
    let (async_events, completion_vectors, context) =
        uverbs.get_context::<ContextReply>(&request)?;
    let has = |bit| context.comp_mask & bit != 0;
    let chip = Chip::from_number(context.chip_id0 as u16)?;
    check_cqe_size(context.cqe_size)?;
    let extensions = (abi > 6).then(|| methods::query_extensions(uverbs).ok()).flatten();
    let rates = extensions.map(|it| it.packet_pacing_caps).filter(|caps| *caps != [0; 3]);
    let rates = rates.map(|[least, most, _]| least..=most);
    let capabilities = Capabilities {
        chip,
        // An administrator can switch the mode, so neither it nor the table goes by the chip.
        wqe_mode: WqeMode::from_number(context.mode)?,
        msn_table: has(bits.msn_table),
        exact_depths: has(bits.exact_depths),
        reserved_wqes: if has(bits.no_reserved_wqes) { 0 } else { Capabilities::RESERVED_WQES },
        kernel_counts_slots: true,
        max_recv_entries: has(HAS_MAX_RQ_WQES).then_some(context.max_rq_wqes.get()),
        rate_limit: rates.is_some(),
        max_cq_depth: context.max_cq_depth,
    };
    let shared_page = (abi == 6).then(|| map_page(uverbs, "open_device", SHARED_PAGE, true));
    let shared_page = shared_page.transpose()?.map(Mutex::new);
    let (uverbs, creating) = (uverbs.clone(), Mutex::new(()));
    let driver = Vendor { uverbs, abi, bits, capabilities, context, rates, shared_page, creating };
    Ok(Opened { driver: Arc::new(driver), capabilities, async_events, completion_vectors })
}

/// Maps a page under ABI 6 or 7, which take any locked mapping for a page of doorbell copies.
fn map_page(uverbs: &Uverbs, verb: &'static str, key: u64, writable: bool) -> Result<Page> {
    if locks_new_mappings().map_err(Error::kernel(verb))? {
        let reason = "this kernel driver can crash once `mlockall` locks new mappings; \
                      leave MCL_FUTURE out, or call it after the queues are made";
        return Err(Error::unsupported(verb, reason));
    }
    uverbs.map_page(verb, key, writable)
}

/// Where a context's pages are. ABI 8 has only the first, and asks for the others by ioctl.
struct Keys {
    doorbell: u64,
    pacing_data: u64,
    pacing_register: u64,
    push: u64,
    push_dpi: u32,
}

impl Vendor {
    fn keys(&self, pd: &PdReply6) -> Keys {
        let (context, page) = (&self.context, page_size() as u64);
        match self.abi {
            6 => Keys {
                doorbell: pd.doorbell_key.get(),
                pacing_data: PACING_PAGE_6 * page,
                pacing_register: pd.pacing_register_address.get() / page * page,
                push: PUSH_PAGE_6 * page,
                push_dpi: pd.push_dpi,
            },
            _ => Keys {
                doorbell: context.doorbell_key.get(),
                pacing_data: context.pacing_data_key.get(),
                pacing_register: context.pacing_register_key.get(),
                push: context.push_key.get(),
                push_dpi: context.push_dpi.get(),
            },
        }
    }

    fn map_doorbells(&self, keys: &Keys) -> Result<Doorbells> {
        let has = |bit| self.context.comp_mask & bit != 0;
        let pacing = has(self.bits.pacing).then(|| self.pacing(keys)).transpose()?;
        let push_page = || match self.abi {
            8 => methods::alloc_page(&self.uverbs, "alloc_pd", alloc_page::TYPE_PUSH),
            _ => Ok((map_page(&self.uverbs, "alloc_pd", keys.push, true)?, keys.push_dpi)),
        };
        let push = (has(HAS_PUSH_PAGE) && self.context.push_mode == PUSH_MODE_WCB).then(push_page);
        let page = match self.abi {
            8 => self.uverbs.map_page("alloc_pd", keys.doorbell, true),
            _ => map_page(&self.uverbs, "alloc_pd", keys.doorbell, true),
        };
        Ok(Doorbells::new(&self.uverbs, page?, pacing.map(Arc::new), push))
    }

    fn pacing(&self, keys: &Keys) -> Result<Pacing> {
        let (uverbs, layout) = (&self.uverbs, pacing_layout(self.capabilities.chip));
        if self.abi == 8 {
            return methods::pacing(uverbs, layout);
        }
        let data = map_page(uverbs, "alloc_pd", keys.pacing_data, false)?;
        let registers = map_page(uverbs, "alloc_pd", keys.pacing_register, true)?;
        let alarm_cq = self.create_alarm_cq();
        let alarm =
            move |uverbs: &Uverbs| _ = alarm_cq.as_ref().map(|cq| uverbs.poll_cq(cq.handle()));
        Ok(Pacing::new(uverbs, data, registers, layout, alarm))
    }

    /// The CQ that is polled to raise the pacing alarm. Pacing works without it.
    fn create_alarm_cq(&self) -> Option<Object> {
        // Release 229 would take it for an ordinary CQ, and log an error.
        if self.context.comp_mask & HAS_MAX_RQ_WQES == 0 {
            return None;
        }
        let command = CreateCq { cqe: 1, comp_channel: -1, ..Default::default() };
        let capability = if self.abi == 6 { ALARM_CQ } else { 0 };
        let request =
            CqRequest { comp_mask: self.bits.request_alarm_cq, capability, ..<_>::default() };
        // SAFETY: the request names no ring.
        let made = unsafe { self.uverbs.create_cq::<CqReply6>(&command, &request, &Arc::new(())) };
        made.ok().map(|(cq, _)| cq)
    }

    /// ABI 8 announces a toggle page in `comp_mask`, as Linux does. The others give its `key`.
    fn toggle_page(
        &self,
        verb: &'static str,
        (queue_type, id): (u64, u32),
        comp_mask: u64,
        key: u64,
    ) -> Result<Option<TogglePage>> {
        let by_method = || methods::toggle_page(&self.uverbs, verb, queue_type, id);
        let by_key = || Ok(TogglePage::new(map_page(&self.uverbs, verb, key, false)?, 0, ()));
        match self.abi {
            8 => (comp_mask & HAS_TOGGLE_PAGE != 0).then(by_method),
            _ => (key != 0).then(by_key),
        }
        .transpose()
    }

    /// Finds and claims the `count` doorbell copies of the queue that has just been made.
    ///
    /// Up to release 232 the key is their address. In 233 it names only their page, which other
    /// queues share. So they are known by still holding what the driver has filled them with.
    fn claim_copies(
        &self,
        verb: &'static str,
        key: u64,
        count: usize,
    ) -> Result<Option<DoorbellCopy>> {
        const WORD: usize = size_of::<u64>();
        if key == 0 {
            return Ok(None);
        }
        let named = key as usize % COPIES_PAGE_BYTES;
        let page = self.uverbs.file().map_locked(key - named as u64, COPIES_PAGE_BYTES);
        let page = page.map_err(Error::kernel(verb))?;
        let claim = |offset: &usize| page.replace(*offset, NEW_COPY, DoorbellCopy::NONE);
        let found = match self.abi {
            6 => Some(named),
            _ => (named..COPIES_PAGE_BYTES).step_by(WORD).find(claim),
        };
        // Any other place may be another queue's, so do without.
        let Some(offset) = found.filter(|it| it + count * WORD <= COPIES_PAGE_BYTES) else {
            return Ok(None);
        };
        (0..count).for_each(|slot| _ = claim(&(offset + slot * WORD)));
        // The driver keeps a CQ's ARMENA in slot 1 up to release 230, and then in slot 0. ABI 6 may be
        // either, so there the acknowledgement shares the last slot with the consumer index.
        let (arm_slot, cut_off_slot) = if self.abi == 6 { (2, 3) } else { (1, 2) };
        Ok(Some(DoorbellCopy { page, offset, arm_slot, cut_off_slot, extra_bits: 0 }))
    }
}

/// Older releases leave the FIFO's description zero, so Broadcom's libraries have these defaults.
fn pacing_layout(chip: Chip) -> PacingLayout {
    let (depth, mask) =
        if chip == Chip::P7 { (0x8000, 0x3fff_8000) } else { (0x2c00, 0x1fff_8000) };
    let or = |offset, default| Setting { offset, default };
    PacingLayout {
        pacing_threshold: Setting::at(offset_of!(PacingData, pacing_threshold)),
        alarm_threshold: Setting::at(offset_of!(PacingData, alarm_threshold)),
        dev_err_state: Setting::at(offset_of!(PacingData, dev_err_state)),
        register_offset: or(offset_of!(PacingData, register_offset), 0x21a8),
        fifo_max_depth: or(offset_of!(PacingData, fifo_max_depth), depth),
        fifo_room_mask: or(offset_of!(PacingData, fifo_room_mask), mask),
        fifo_room_shift: or(offset_of!(PacingData, fifo_room_shift), 15),
    }
}

impl Driver for Vendor {
    fn alloc_pd(&self, doorbells: &mut Option<Doorbells>) -> Result<Object> {
        let (pd, reply) = self.uverbs.alloc_pd()?;
        if doorbells.is_none() {
            *doorbells = Some(self.map_doorbells(&self.keys(&reply))?);
        }
        Ok(pd)
    }

    unsafe fn create_cq(&self, command: &CreateCq, ring: &Arc<Pages>) -> Result<NewQueue> {
        let (cq_handle, comp_mask) = (command.user_handle, self.bits.request_cq_copies);
        let request = CqRequest { ring: ring.address(), cq_handle, comp_mask, ..<_>::default() };
        let _creating = self.creating.lock();
        // SAFETY: the request names this ring, and the caller vouches for its size.
        let (object, CqReply7 { cq_id: id, comp_mask, toggle_key, copies_key, .. }) = unsafe {
            if self.abi == 6 {
                let (cq, CqReply6 { cq_id, toggle_key, copies_key, .. }) =
                    self.uverbs.create_cq(command, &request, ring)?;
                (cq, CqReply7 { cq_id, toggle_key, copies_key, ..<_>::default() })
            } else {
                self.uverbs.create_cq(command, &request, ring)?
            }
        };
        let toggle_page =
            self.toggle_page("create_cq", (toggle_page::TYPE_CQ, id), comp_mask, toggle_key)?;
        let doorbell_copy = self.claim_copies("create_cq", copies_key, CQ_COPIES)?;
        Ok(NewQueue { object, id, toggle_page, doorbell_copy })
    }

    unsafe fn create_qp(&self, command: &CreateQp, rings: &QpRings<'_>) -> Result<NewQueuePair> {
        let &QpRings { pages, recv_ring, qp_handle, .. } = rings;
        let request =
            QpRequest { send_ring: pages.address(), recv_ring, qp_handle, ..<_>::default() };
        let _creating = self.creating.lock();
        // SAFETY: the request names rings in these pages, and the caller vouches for their sizes.
        let (object, reply, QpReply { qp_id: id, debug_trace, send_copies_key, recv_copies_key }) =
            unsafe { self.uverbs.create_qp(command, &request, pages) }?;
        let claim = |key| self.claim_copies("create_qp", key, WORK_QUEUE_COPIES);
        let extra_bits = if debug_trace == 0 { 0 } else { DEBUG_TRACE };
        let send_copy = claim(send_copies_key)?.map(|copy| DoorbellCopy { extra_bits, ..copy });
        let recv_copy = claim(recv_copies_key)?;
        Ok(NewQueuePair { object, id, number: reply.qpn, send_copy, recv_copy })
    }

    fn modify_qp(&self, command: &ExModifyQp, state: QpState) -> Result<()> {
        let (mut command, mask) = (*command, QpMask::from_bits_retain(command.base.attr_mask));
        // Releases 229 and 230 would lower it in silence, and every PSN that we count would be wrong.
        if mask.contains(QpMask::PATH_MTU) {
            let link = self.uverbs.query_port(PORT)?.base.active_mtu;
            within(
                "modify_qp",
                "path_mtu, on this link,",
                command.base.path_mtu,
                1..=link.max(1).into(),
            )?;
        }
        check_rate_limit(&command, self.rates.is_some())?;
        if let Some(rates) = self.rates.clone().filter(|_| mask.contains(QpMask::RATE_LIMIT)) {
            // Linux's driver takes 0 for no limit. This one has no such rate.
            within("modify_qp", "rate_limit", command.rate_limit, rates)?;
            // It takes a rate only with a move to RTS, and drops one that comes with no state.
            if !mask.contains(QpMask::STATE) {
                command.base.attr_mask |= QpMask::STATE.bits();
                command.base.qp_state = state as u8;
            }
            if command.base.qp_state != QpState::ReadyToSend as u8 {
                return Err(Error::invalid(
                    "modify_qp",
                    "this kernel driver sets a rate only in RTS",
                ));
            }
        }
        self.uverbs.modify_qp(&command)
    }

    unsafe fn create_srq(&self, command: &CreateSrq, ring: &Arc<Pages>) -> Result<NewQueue> {
        let request =
            SrqRequest { ring: ring.address(), srq_handle: command.user_handle, ..<_>::default() };
        let _creating = self.creating.lock();
        // SAFETY: the request names this ring, and the caller vouches for its size.
        let (object, SrqReply { srq_id: id, comp_mask, toggle_key, copies_key, .. }) =
            unsafe { self.uverbs.create_srq(command, &request, ring) }?;
        let queue = (toggle_page::TYPE_SRQ, id);
        let toggle_page = self.toggle_page("create_srq", queue, comp_mask, toggle_key.get())?;
        let doorbell_copy = self.claim_copies("create_srq", copies_key.get(), SRQ_COPIES)?;
        Ok(NewQueue { object, id, toggle_page, doorbell_copy })
    }

    fn create_ah(&self, pd: &Object, attr: AhAttr) -> Result<(Object, u32)> {
        // ABI 6 leaves the id in the one shared page, so hold that until it is read.
        let shared_page = self.shared_page.as_ref().map(Mutex::lock);
        let (ah, AhReply7 { ah_id, .. }) = self.uverbs.create_ah(pd.handle(), attr)?;
        Ok((ah, shared_page.map_or(ah_id, |page| page.read(AH_ID_OFFSET))))
    }

    fn query_extensions(&self) -> Result<Extensions> {
        methods::query_extensions(&self.uverbs)
    }
}
