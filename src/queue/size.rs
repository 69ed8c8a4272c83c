//! Ring sizes. The kernel works most of them out again for itself, so these follow its arithmetic.

use super::memory::Pages;
use crate::abi::capabilities::{Capabilities, Chip, WqeMode};
use crate::abi::hardware::{HEADER_SLOTS, MAX_SGES, SLOT_BYTES, STATIC_SLOTS};
use crate::abi::qp_state::QpType;
use crate::abi::uverbs::QueryDeviceReply;
use crate::error::{Result, within};
use crate::wqe::retransmit::TableFormat;

/// CQEs and MSN entries name a place in the send ring in 16 bits.
const MAX_RING_ENTRIES: u32 = 1 << 16;
/// The NIC is told a variable ring's size in these steps.
const SLOT_STEP: u32 = 256;
/// The last such step at which no index can be 0xFFFF, which a terminal CQE uses for "none".
const MAX_VARIABLE_SLOTS: u32 = MAX_RING_ENTRIES - SLOT_STEP;
const STATIC_SGES: u32 = STATIC_SLOTS - HEADER_SLOTS;

/// The most that can be asked of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_device_attr")]
pub struct Limits {
    /// Requests in a send or receive queue.
    #[doc(alias = "max_qp_wr")]
    pub queue_depth: u32,
    /// Entries in a request's scatter list.
    #[doc(alias = "max_sge")]
    pub sges: u32,
    /// Bytes of inline data in a request.
    pub inline_bytes: u32,
    /// Completions in a CQ.
    #[doc(alias = "max_cqe")]
    pub cq_depth: u32,
    /// Receives in an SRQ.
    #[doc(alias = "max_srq_wr")]
    pub srq_depth: u32,
    /// Entries in the scatter list of a receive in an SRQ.
    #[doc(alias = "max_srq_sge")]
    pub srq_sges: u32,
    /// Reads and atomics in flight on a QP, in each direction.
    #[doc(alias("max_qp_rd_atom", "max_qp_init_rd_atom"))]
    pub reads_in_flight: u8,
    /// Whether it has atomics.
    #[doc(alias = "atomic_cap")]
    pub atomics: bool,
}

/// What a queue pair holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_cap")]
pub struct QpCapacity {
    /// Requests in the send queue.
    #[doc(alias = "max_send_wr")]
    pub send_depth: u32,
    /// Requests in the receive queue.
    #[doc(alias = "max_recv_wr")]
    pub recv_depth: u32,
    /// Entries in a send's scatter list.
    #[doc(alias = "max_send_sge")]
    pub send_sges: u32,
    /// Entries in a receive's scatter list.
    #[doc(alias = "max_recv_sge")]
    pub recv_sges: u32,
    /// Bytes of inline data in a send.
    #[doc(alias = "max_inline_data")]
    pub inline_bytes: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct SendSize {
    pub mode: WqeMode,
    /// What the doorbell counts: WQEs if they are static, and else slots.
    pub entries: u32,
    /// The ring's length in 16-byte slots, which stock calls its depth.
    pub slots: u32,
    pub table: TableFormat,
    /// With the table, and as much as the kernel pins.
    pub bytes: usize,
    /// How many requests can be outstanding.
    pub depth: u32,
    pub sges: u32,
    pub inline_bytes: u32,
}

/// The default is for a QP that has an SRQ instead.
#[derive(Clone, Copy, Debug, Default)]
pub struct RecvSize {
    pub entries: u32,
    pub entry_slots: u32,
    /// As much as the kernel pins.
    pub bytes: usize,
    pub depth: u32,
    pub sges: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct CqSize {
    /// What to ask of the kernel.
    pub request: u32,
    pub entries: u32,
    /// The doorbell is rung once for this many CQEs.
    pub release_every: u32,
    pub depth: u32,
}

/// Sizes rings for one context.
#[derive(Clone, Copy, Debug)]
pub struct Sizer {
    pub capabilities: Capabilities,
    pub limits: Limits,
    kernel_max_wr: u32,
    kernel_max_sge: u32,
    kernel_max_srq_sge: u32,
}

impl Sizer {
    pub fn new(capabilities: Capabilities, device: &QueryDeviceReply) -> Self {
        let sges = device.max_sge.min(match capabilities.wqe_mode {
            WqeMode::Static => STATIC_SGES,
            WqeMode::Variable => MAX_SGES as u32,
        });
        let queue_depth = device.max_qp_wr.min(match capabilities.wqe_mode {
            WqeMode::Static => MAX_RING_ENTRIES - capabilities.reserved_wqes - 2,
            WqeMode::Variable => (MAX_VARIABLE_SLOTS - 1) / (HEADER_SLOTS + 1),
        });
        let reads_in_flight = device.max_qp_rd_atom.min(device.max_qp_init_rd_atom);
        let limits = Limits {
            queue_depth,
            sges,
            inline_bytes: sges * SLOT_BYTES,
            cq_depth: capabilities.max_cq_depth.min(i32::MAX as u32),
            // The kernel refuses the depth that it advertises.
            srq_depth: device.max_srq_wr.min(MAX_RING_ENTRIES).saturating_sub(1),
            srq_sges: device.max_srq_sge.min(STATIC_SGES),
            reads_in_flight: reads_in_flight.try_into().unwrap_or(u8::MAX),
            atomics: device.atomic_cap != 0,
        };
        let kernel_max_sge = device.max_sge.min(u8::MAX.into());
        Self {
            capabilities,
            limits,
            kernel_max_wr: device.max_qp_wr,
            kernel_max_sge,
            kernel_max_srq_sge: device.max_srq_sge.min(u8::MAX.into()),
        }
    }

    fn round(&self, entries: u32) -> u32 {
        if self.capabilities.exact_depths { entries } else { entries.next_power_of_two() }
    }

    /// The kernel's rule for a ring that holds `depth` requests and keeps `spare` entries empty.
    fn entries(&self, depth: u32, spare: u32, max_depth: u32) -> u32 {
        self.round(depth + spare).min(max_depth.saturating_add(spare))
    }

    /// How many WQEs of this many slots a variable ring can be asked to hold.
    fn deepest(&self, wqe_slots: u32) -> u32 {
        let Capabilities { kernel_counts_slots, exact_depths, reserved_wqes, .. } =
            self.capabilities;
        let (fit, spare) = (MAX_VARIABLE_SLOTS / wqe_slots, reserved_wqes + 1);
        if !kernel_counts_slots {
            // Linux asks for no reserve here, so the largest queues go without.
            (MAX_VARIABLE_SLOTS - 1) / wqe_slots
        } else if exact_depths || self.kernel_max_wr <= fit - spare {
            fit - spare
        } else {
            (1 << fit.ilog2()) - spare
        }
    }

    pub fn send(&self, qp_type: QpType, wanted: &QpCapacity) -> Result<SendSize> {
        const VERB: &str = "create_qp";
        let Self { capabilities, limits, .. } = self;
        let &QpCapacity { send_depth, inline_bytes, .. } = wanted;
        within(VERB, "max_send_wr", send_depth, 0..=limits.queue_depth)?;
        within(VERB, "max_send_sge", wanted.send_sges, 0..=limits.sges)?;
        within(VERB, "max_inline_data", inline_bytes, 0..=limits.inline_bytes)?;
        let sges = wanted.send_sges.max(1);
        let spare = capabilities.reserved_wqes + 1;

        let (entries, slots, depth) = match capabilities.wqe_mode {
            WqeMode::Static => {
                let entries = self.entries(send_depth, spare, self.kernel_max_wr);
                (entries, entries * STATIC_SLOTS, entries - spare)
            }
            WqeMode::Variable => {
                let largest = HEADER_SLOTS + sges.max(inline_bytes.div_ceil(SLOT_BYTES));
                let most = self.deepest(largest);
                within(VERB, "max_send_wr at this WQE size", send_depth, 0..=most)?;
                let wqes = match capabilities.kernel_counts_slots {
                    true => self.entries(send_depth, spare, self.kernel_max_wr),
                    false => self.round(send_depth + spare),
                };
                let slots = (wqes * largest).next_multiple_of(SLOT_STEP).min(MAX_VARIABLE_SLOTS);
                (slots, slots, send_depth.max((slots / largest).min(wqes) - spare))
            }
        };

        let (table, table_bytes) = match (qp_type, capabilities.msn_table, capabilities.chip) {
            (QpType::Ud | QpType::RawPacket, ..) => (TableFormat::None, 0),
            (QpType::Rc, true, _) => {
                let pinned = entries.next_power_of_two();
                let variable = capabilities.wqe_mode == WqeMode::Variable;
                (TableFormat::Msn { mask: (pinned >> u32::from(variable)) - 1 }, pinned * 16)
            }
            (QpType::Rc, false, Chip::P4) => (TableFormat::ShortPsn, entries * 8),
            (QpType::Rc, false, _) => (TableFormat::LongPsn, entries * 16),
        };
        Ok(SendSize {
            mode: capabilities.wqe_mode,
            entries,
            slots,
            table,
            // Broadcom's driver pins the ring in whole pages, and then the table.
            bytes: Pages::round_up((slots * SLOT_BYTES) as usize) + table_bytes as usize,
            depth: depth.min(limits.queue_depth),
            sges,
            inline_bytes,
        })
    }

    pub fn recv(&self, wanted: &QpCapacity) -> Result<RecvSize> {
        within("create_qp", "max_recv_wr", wanted.recv_depth, 0..=self.limits.queue_depth)?;
        within("create_qp", "max_recv_sge", wanted.recv_sges, 0..=self.limits.sges)?;
        // Even an empty receive has one SGE.
        let sges = wanted.recv_sges.max(1);
        let max_depth = self.capabilities.max_recv_entries.map(|most| most.saturating_sub(1));
        let max_depth = max_depth.unwrap_or(self.kernel_max_wr);
        within("create_qp", "max_recv_wr", wanted.recv_depth, 0..=max_depth)?;
        let entries = self.entries(wanted.recv_depth, 1, max_depth);
        let (entry_slots, pinned_slots) = match self.capabilities.wqe_mode {
            WqeMode::Static => (STATIC_SLOTS, STATIC_SLOTS.max(HEADER_SLOTS + self.kernel_max_sge)),
            WqeMode::Variable => (HEADER_SLOTS + sges, HEADER_SLOTS + sges),
        };
        let bytes = (entries * pinned_slots * SLOT_BYTES) as usize;
        let depth = (entries - 1).min(self.limits.queue_depth);
        Ok(RecvSize { entries, entry_slots, bytes, depth, sges })
    }

    pub fn shared_recv(&self, depth: u32, sges: u32) -> Result<RecvSize> {
        within("create_srq", "max_wr", depth, 1..=self.limits.srq_depth)?;
        within("create_srq", "max_sge", sges, 0..=self.limits.srq_sges)?;
        let entries = self.entries(depth, 1, self.limits.srq_depth + 1);
        // Most kernels pin by the firmware's count of SGEs, even where an entry holds fewer.
        let pinned_slots = STATIC_SLOTS.max(HEADER_SLOTS + self.kernel_max_srq_sge);
        Ok(RecvSize {
            entries,
            entry_slots: STATIC_SLOTS,
            bytes: (entries * pinned_slots * SLOT_BYTES) as usize,
            depth: (entries - 1).min(self.limits.srq_depth),
            sges: sges.max(1),
        })
    }

    /// The ring is twice the depth where it can be, so that one doorbell serves half a lap.
    pub fn cq(&self, verb: &'static str, depth: u32) -> Result<CqSize> {
        let most = self.limits.cq_depth;
        within(verb, "cqe", depth, 1..=most)?;
        let request = (depth * 2).min(most);
        let entries = self.entries(request, 1, most);
        let release_every = (entries / 2).min(entries - depth);
        Ok(CqSize { request, entries, release_every, depth: entries - release_every })
    }
}

#[cfg(test)]
mod tests;
