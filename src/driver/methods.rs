//! The ioctl methods and queries that Linux's driver and Broadcom's have in common.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::Extensions;
use crate::abi::driver::{DeviceReply, NOTIFY_DRIVER, alloc_page, toggle_page};
use crate::error::Result;
use crate::kernel::call::Call;
use crate::kernel::object::Object;
use crate::kernel::pages::{Page, TogglePage};
use crate::kernel::uverbs::Uverbs;
use crate::queue::pacing::{Pacing, PacingLayout};

/// Allocates and maps a page that lasts as long as the context. Returns its DPI too.
pub fn alloc_page(uverbs: &Uverbs, verb: &'static str, page_type: u64) -> Result<(Page, u32)> {
    use alloc_page::*;
    let (mut offset, mut length, mut dpi) = (0u64, 0u32, 0u32);
    let call = Call::new(METHOD)
        .creates(HANDLE)
        .constant(TYPE, page_type)
        .output(MMAP_OFFSET, offset.as_mut_bytes())
        .output(MMAP_LENGTH, length.as_mut_bytes())
        .output(DPI, dpi.as_mut_bytes());
    // SAFETY: the inputs hold no address.
    unsafe { uverbs.call(verb, call) }?;
    Ok((uverbs.map_page(verb, offset, page_type != TYPE_PACING_DATA)?, dpi))
}

/// Maps the pacing pages, with NOTIFY_DRV as the alarm.
pub fn pacing(uverbs: &Arc<Uverbs>, layout: PacingLayout) -> Result<Pacing> {
    let (data, _) = alloc_page(uverbs, "open_device", alloc_page::TYPE_PACING_DATA)?;
    let (registers, _) = alloc_page(uverbs, "open_device", alloc_page::TYPE_PACING_REGISTERS)?;
    let alarm = |uverbs: &Uverbs| {
        // SAFETY: the call holds no address.
        _ = unsafe { uverbs.call("notify_driver", Call::new(NOTIFY_DRIVER)) };
    };
    Ok(Pacing::new(uverbs, data, registers, layout, alarm))
}

/// Maps the toggle page of a CQ or an SRQ.
pub fn toggle_page(
    uverbs: &Arc<Uverbs>,
    verb: &'static str,
    queue_type: u64,
    queue_id: u32,
) -> Result<TogglePage> {
    use toggle_page::*;
    let (mut page, mut offset, mut length) = (0u64, 0u32, 0u32);
    let call = Call::new(GET)
        .creates(HANDLE)
        .constant(TYPE, queue_type)
        .input(QUEUE_ID, queue_id.as_bytes())
        .output(MMAP_PAGE, page.as_mut_bytes())
        .output(MMAP_LENGTH, length.as_mut_bytes())
        .output(OFFSET_IN_PAGE, offset.as_mut_bytes());
    // SAFETY: the inputs hold no address.
    let handle = unsafe { uverbs.call(verb, call) }?;
    let handle = Object::of_driver(uverbs.clone(), RELEASE, handle);
    Ok(TogglePage::new(uverbs.map_page(verb, page, false)?, offset as usize, handle))
}

pub fn query_extensions(uverbs: &Uverbs) -> Result<Extensions> {
    let (reply, rates): (_, DeviceReply) = uverbs.query_device_ex()?;
    Ok(Extensions {
        device_cap_flags_ex: reply.device_cap_flags_ex,
        raw_packet_caps: reply.raw_packet_caps,
        packet_pacing_caps: [rates.rate_limit_min, rates.rate_limit_max, rates.rate_limit_qp_types],
    })
}
