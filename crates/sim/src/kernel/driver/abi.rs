//! What differs between drivers of this NIC.

use bnxt_re::abi::uverbs::{CreateQp, CreateSrq, ExModifyQp, QpDest};

use super::device::Call;
use super::queues::QpParents;
use super::ucontext::MmapEntry;
use crate::kernel::errno::Result;
use crate::kernel::udata::Udata;
use crate::log::Log;

/// The verbs that have a driver's part, as in `struct ib_device_ops`.
///
/// Each reads its request from `udata`, works out the rings, has the [`Call`] make the object, and
/// writes its reply. Those that create return the NIC's ID for the object.
pub trait Abi: Sync {
    fn alloc_ucontext(&self, call: &mut Call, udata: &Udata) -> Result;

    fn query_device(&self, call: &mut Call, udata: &Udata) -> Result;

    fn alloc_pd(&self, call: &mut Call, udata: &Udata) -> Result<u32>;

    fn create_ah(&self, call: &mut Call, pd: u32, dest: &QpDest, udata: &Udata) -> Result<u32>;

    /// Also returns the ring's depth.
    fn create_cq(&self, call: &mut Call, cqe: u32, udata: &Udata) -> Result<(u32, u32)>;

    /// Returns the new ring's depth.
    fn resize_cq(&self, call: &mut Call, cq: u32, cqe: u32, udata: &Udata) -> Result<u32>;

    fn create_srq(
        &self,
        call: &mut Call,
        pd: u32,
        request: &CreateSrq,
        udata: &Udata,
    ) -> Result<u32>;

    fn create_qp(
        &self,
        call: &mut Call,
        parents: QpParents,
        request: &CreateQp,
        udata: &Udata,
    ) -> Result<u32>;

    fn modify_qp(&self, call: &mut Call, qp: u32, request: &ExModifyQp, udata: &Udata) -> Result;

    /// Refuses a mapping of what is at `offset` for a reason of this ABI's own.
    fn check_mmap(
        &self,
        _log: &mut Log,
        _offset: u64,
        _entry: Option<&MmapEntry>,
        _map_locked: bool,
    ) -> Result {
        Ok(())
    }
}
