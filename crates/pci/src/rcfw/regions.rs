//! Memory regions.

use std::sync::Arc;

use anyhow::Result;
use bnxt_re_nic::{Access, Mr, Nic};

use super::layouts::*;
use crate::memory::Memory;
use crate::pbl::Pbl;

/// A region's bits are not a QP's, which are those of verbs.
const RIGHTS: [(u8, Access); 5] = [
    (MR_LOCAL_WRITE, Access::LOCAL_WRITE),
    (MR_REMOTE_READ, Access::REMOTE_READ),
    (MR_REMOTE_WRITE, Access::REMOTE_WRITE),
    (MR_REMOTE_ATOMIC, Access::REMOTE_ATOMIC),
    (MR_ZERO_BASED, Access::ZERO_BASED),
];

/// Returns the region's key.
pub fn register(nic: &mut Nic, memory: &Memory, command: RegisterMr) -> Result<u32> {
    let RegisterMr { flags, log2_pg_size_lvl: shape, access, key, pbl, va, mr_size } = command;
    let pages = match (pbl, va, mr_size) {
        // The kernel's region for DMA addresses.
        (0, 0, u64::MAX) => Pbl::physical(memory),
        _ => Pbl::new(memory, pbl, shape & 3, shape >> 2 & 0x1f)?.part(va, mr_size)?,
    };
    let access = RIGHTS.iter().filter(|(bit, _)| access & bit != 0).map(|it| it.1).collect();
    let region = Mr { memory: Arc::new(pages), iova: va, access };
    if flags & MR_ALLOC_MR == 0 {
        nic.register_mr(key, region)?;
        return Ok(key);
    }
    let key = nic.allocate_key(key)?;
    nic.register_mr(key, region).inspect_err(|_| _ = nic.deallocate_key(key))?;
    Ok(key)
}
