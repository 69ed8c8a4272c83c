//! An RC QP, with a CQ and a region of its own.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::{mem, ptr};

use anyhow::{Result, ensure};
use bnxt_re::abi::qp_state::{QpMask, QpType};
use bnxt_re::{Access, GidEntry, Mtu, QpState, Sge};
use bnxt_re_ibverbs::*;

use super::device::{Context, Libibverbs, call, done, made};

const PORT: u8 = 1;

/// `ibv_post_send` and `ibv_post_recv`, which programs call through the context.
type Post<W> = unsafe extern "C" fn(*mut ibv_qp, *mut W, *mut *mut W) -> c_int;
type PollCq = unsafe extern "C" fn(*mut ibv_cq_ex, c_int, *mut ibv_wc) -> c_int;

pub struct QueuePair {
    library: Libibverbs,
    ops: ibv_context_ops,
    qp: *mut ibv_qp,
    cq: *mut ibv_cq_ex,
    mr: *mut ibv_mr,
    /// Never freed, so the adapter cannot outlive it.
    memory: *mut [u8],
}

impl QueuePair {
    /// Each queue holds `depth` requests, and the region has `bytes`.
    pub fn new(context: &Context, depth: u32, bytes: usize) -> Result<Self> {
        let &Context { library, raw, pd } = context;
        let memory = Box::into_raw(vec![0u8; bytes].into_boxed_slice());
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let cap = ibv_qp_cap {
            max_send_wr: depth,
            max_recv_wr: depth,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        // SAFETY: each verb gets live objects of this context, and the memory is ours.
        unsafe {
            let cq = call!(
                library,
                c"ibv_create_cq",
                fn(*mut ibv_context, u32, usize, usize, c_int) -> *mut ibv_cq_ex,
                raw,
                4 * depth,
                0,
                0,
                0
            );
            let cq = made("ibv_create_cq", cq)?;
            let qp_type = QpType::Rc as u32;
            let mut init =
                ibv_qp_init_attr { send_cq: cq, recv_cq: cq, cap, qp_type, ..Default::default() };
            let qp = call!(
                library,
                c"ibv_create_qp",
                fn(*mut ibv_pd, &mut ibv_qp_init_attr) -> *mut ibv_qp,
                pd,
                &mut init
            );
            let qp = made("ibv_create_qp", qp)?;
            let mr = call!(
                library,
                c"ibv_reg_mr",
                fn(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr,
                pd,
                memory.cast(),
                bytes,
                access.bits() | IBV_ACCESS_LOCAL_WRITE
            );
            Ok(Self { library, ops: (*raw).ops, qp, cq, mr: made("ibv_reg_mr", mr)?, memory })
        }
    }

    /// Destroys the QP, the CQ and the region.
    pub fn destroy(self) -> Result<()> {
        let library = self.library;
        // SAFETY: they are live, and `self` is used up.
        unsafe {
            done(
                "ibv_destroy_qp",
                call!(library, c"ibv_destroy_qp", fn(*mut ibv_qp) -> c_int, self.qp),
            )?;
            done(
                "ibv_destroy_cq",
                call!(library, c"ibv_destroy_cq", fn(*mut ibv_cq_ex) -> c_int, self.cq),
            )?;
            done("ibv_dereg_mr", call!(library, c"ibv_dereg_mr", fn(*mut ibv_mr) -> c_int, self.mr))
        }
    }

    /// Moves it from any state through RESET to RTS, connected to `peer` on the same port.
    pub fn connect(&self, peer: &Self, gid: &GidEntry, mtu: Mtu, psn: u32) -> Result<()> {
        use QpMask as M;
        let dgid = [0, 1].map(|half| u64::from_ne_bytes(gid.gid.octets().as_chunks().0[half]));
        let grh =
            ibv_global_route { dgid, sgid_index: gid.index, hop_limit: 64, ..Default::default() };
        // The timers and retries are those of `bnxt_re::QueuePair::connect`.
        let mut attr = ibv_qp_attr {
            port_num: PORT,
            qp_access_flags: (Access::REMOTE_READ | Access::REMOTE_WRITE).bits(),
            ah_attr: ibv_ah_attr { grh, is_global: 1, port_num: PORT, ..Default::default() },
            path_mtu: mtu as u32,
            // SAFETY: the peer's QP is live.
            dest_qp_num: unsafe { (*peer.qp).qp_num },
            rq_psn: psn,
            sq_psn: psn,
            max_dest_rd_atomic: 1,
            max_rd_atomic: 1,
            min_rnr_timer: 12,
            timeout: 14,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Default::default()
        };
        let path = M::AV | M::PATH_MTU | M::DEST_QPN;
        let retries = M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY;
        for (state, mask) in [
            (QpState::Reset, M::empty()),
            (QpState::Init, M::PKEY_INDEX | M::PORT | M::ACCESS_FLAGS),
            (QpState::ReadyToReceive, path | M::RQ_PSN | M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER),
            (QpState::ReadyToSend, retries | M::SQ_PSN | M::MAX_QP_RD_ATOMIC),
        ] {
            attr.qp_state = state as u32;
            // SAFETY: the QP is live.
            let errno = unsafe {
                call!(
                    self.library,
                    c"ibv_modify_qp",
                    fn(*mut ibv_qp, &mut ibv_qp_attr, u32) -> c_int,
                    self.qp,
                    &mut attr,
                    (mask | M::STATE).bits()
                )
            };
            done(&format!("ibv_modify_qp to {state:?}"), errno)?;
        }
        Ok(())
    }

    /// The start of a range of the region.
    fn address(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.memory.len());
        self.memory.cast::<u8>().wrapping_add(range.start)
    }

    pub fn store(&self, at: usize, bytes: &[u8]) {
        // SAFETY: the range is inside the region, to which there is no reference.
        unsafe { self.address(&(at..at + bytes.len())).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    pub fn load(&self, range: Range<usize>) -> Vec<u8> {
        let start = self.address(&range);
        // SAFETY: the range is inside the region.
        (0..range.len()).map(|at| unsafe { start.add(at).read_volatile() }).collect()
    }

    fn sge(&self, range: &Range<usize>) -> Sge {
        let address = self.address(range).expose_provenance() as u64;
        // SAFETY: the region is live.
        Sge { address, length: range.len() as u32, lkey: unsafe { (*self.mr).lkey } }
    }

    /// Posts a signalled request on `range`. A write or a read goes to the same range of `peer`.
    pub fn post_send(&self, opcode: u32, range: Range<usize>, peer: &Self) -> Result<()> {
        let mut sge = self.sge(&range);
        // SAFETY: the peer's region is live.
        let rkey = unsafe { (*peer.mr).rkey };
        let mut wr = ibv_send_wr {
            sg_list: &raw mut sge,
            num_sge: 1,
            opcode,
            send_flags: IBV_SEND_SIGNALED,
            wr: [peer.sge(&range).address, rkey.into(), 0, 0],
            ..Default::default()
        };
        // SAFETY: the function has this type, and the request names only registered memory.
        done("ibv_post_send", unsafe {
            mem::transmute::<Function, Post<_>>(self.ops.post_send)(
                self.qp,
                &raw mut wr,
                &mut ptr::null_mut(),
            )
        })
    }

    pub fn post_recv(&self, range: Range<usize>) -> Result<()> {
        let mut sge = self.sge(&range);
        let mut wr = ibv_recv_wr { sg_list: &raw mut sge, num_sge: 1, ..Default::default() };
        // SAFETY: the function has this type, and the request names only registered memory.
        done("ibv_post_recv", unsafe {
            mem::transmute::<Function, Post<_>>(self.ops.post_recv)(
                self.qp,
                &raw mut wr,
                &mut ptr::null_mut(),
            )
        })
    }

    pub fn poll(&self) -> Result<Option<ibv_wc>> {
        let mut wc = ibv_wc::default();
        // SAFETY: the function has this type, and there is room for one completion.
        let count = unsafe {
            mem::transmute::<Function, PollCq>(self.ops.poll_cq)(self.cq, 1, &raw mut wc)
        };
        ensure!(count >= 0, "ibv_poll_cq gave {count}");
        Ok((count > 0).then_some(wc))
    }
}
