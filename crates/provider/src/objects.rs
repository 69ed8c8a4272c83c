//! What lies behind each of the program's pointers.

use std::sync::Arc;

use bnxt_re::cq::work_queue::SharedRing;
use bnxt_re::kernel::object::Object;
use bnxt_re::queue::lock::{KeptFlag, Lock};
use bnxt_re::queue::memory::Allocator;
use bnxt_re::queue::recv::RecvRing;
use bnxt_re::queue::send::SendRing;
use bnxt_re::resource::{cq, qp_control, srq};
use bnxt_re::wqe::header::SendWr;
use bnxt_re::{Error, Result};
use libc::c_int;

use crate::c::private::verbs_mr;
use crate::c::*;
use crate::context::Wrapper;
use crate::libibverbs::QP_TAIL_WORDS;
use crate::translate::SendTables;

/// A thread domain's state only counts its users.
pub type Td = Wrapper<ibv_td, Arc<()>>;
pub type Pd = Wrapper<ibv_pd, PdState>;
pub type Mr = Wrapper<verbs_mr, Child>;
pub type Ah = Wrapper<ibv_ah, AhState>;
pub type Flow = Wrapper<ibv_flow, Object>;
pub type Cq = Wrapper<ibv_cq_ex, CqState>;
pub type Srq = Wrapper<ibv_srq, SrqState>;
pub type Qp = Wrapper<verbs_qp, QpState>;

/// Gives each kind of object a `checked`, which is `state` for a verb that goes to the kernel.
macro_rules! checked {
    ($($object:ident($c:ty).$($handle:ident).+ => |$state:ident: $type:ty| $own:expr;)*) => {$(
        impl $object {
            /// Its state, if its public `handle` is still its own. Stock sends the kernel that field.
            ///
            /// # Safety
            /// As for [`state`](Self::state).
            pub unsafe fn checked<'a>(verb: &'static str, object: *mut $c) -> Result<&'a $type> {
                // SAFETY: passed on to the caller.
                let (handle, $state) = unsafe { ((*object).$($handle).+, Self::state(object)) };
                match handle == $own.handle() {
                    true => Ok($state),
                    false => Err(Error::from_errno(verb, libc::ENOENT)),
                }
            }
        }
    )*};
}

checked! {
    Pd(ibv_pd).handle => |state: PdState| state.object;
    Mr(verbs_mr).ibv_mr.handle => |state: Child| state.object;
    Ah(ibv_ah).handle => |state: AhState| state.child.object;
    Flow(ibv_flow).handle => |state: Object| state;
    Cq(ibv_cq_ex).handle => |state: CqState| state.cq.object();
    Srq(ibv_srq).handle => |state: SrqState| state.srq.object;
    Qp(verbs_qp).ex.qp_base.handle => |state: QpState| state.qp.object;
}

/// A PD, or a parent domain. What is made in it keeps a clone.
#[derive(Clone)]
pub struct PdState {
    pub object: Arc<Object>,
    pub parent: Option<Arc<ParentDomain>>,
}

pub struct ParentDomain {
    /// It changes nothing, since a lock that one thread uses costs next to nothing.
    pub _thread_domain: Option<Arc<()>>,
    pub allocator: Option<Box<dyn Allocator>>,
}

impl PdState {
    pub fn allocator(&self) -> Option<&dyn Allocator> {
        self.parent.as_ref()?.allocator.as_deref()
    }
}

pub struct Child {
    pub object: Object,
    pub _pd: PdState,
}

pub struct AhState {
    pub id: u32,
    pub child: Child,
}

pub struct CqState {
    pub cq: Arc<cq::Cq<()>>,
    /// Held from `start_poll` to `end_poll`. The poller's own lock is not, so that the program may
    /// arm the CQ or destroy a QP meanwhile.
    pub iteration: Lock<Iteration>,
    pub _pd: Option<PdState>,
}

/// Where the extended interface of a CQ stands.
#[derive(Default)]
pub struct Iteration {
    pub current: ibv_wc,
    pub lock: KeptFlag<'static>,
}

pub struct SrqState {
    pub ring: SharedRing<()>,
    pub srq: Arc<srq::Srq<()>>,
    pub _pd: PdState,
}

/// `ibv_qp_ex`, and room for what newer releases put after it.
#[repr(C)]
pub struct verbs_qp {
    pub ex: ibv_qp_ex,
    pub tail: [u64; QP_TAIL_WORDS],
}

#[repr(C, align(64))]
pub struct QpState {
    pub sending: Lock<Sending>,
    pub receiving: Lock<RecvRing<()>>,
    pub qp: Arc<qp_control::Qp<()>>,
    pub signal_all: bool,
    pub _pd: PdState,
}

#[repr(C)]
pub struct Sending {
    pub tables: SendTables,
    pub ring: SendRing<()>,
    pub batch: Batch,
}

/// Where the `ibv_wr_*` calls stand.
#[derive(Default)]
pub struct Batch {
    /// The first failure. The batch is then rolled back at its end.
    pub error: c_int,
    pub lacks: Lacks,
    /// The request being built, while it lacks its payload.
    pub wr: SendWr,
    pub lock: KeptFlag<'static>,
}

bitflags::bitflags! {
    /// What the request being built has not been given yet.
    #[derive(Clone, Copy, Default)]
    pub struct Lacks: u8 {
        const PAYLOAD = 1;
        const ADDRESS = 2;
    }
}
