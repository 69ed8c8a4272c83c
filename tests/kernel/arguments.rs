//! Bad arguments, and the errno that each gets.
#![expect(unsafe_code, reason = "issues commands")]

use std::os::fd::{AsFd, AsRawFd};

use bnxt_re::Access;
use bnxt_re::QpState::{self, *};
use bnxt_re::abi::qp_state::QpType;
use bnxt_re::abi::uverbs::{command::*, *};
use bnxt_re::kernel::commands::DmaBuf;
use libc::*;
use zerocopy::{Immutable, IntoBytes};

use crate::session::{DriverReply, Session, both_ways, errno, is_bnxt_re_of_6_1, is_soft_roce};
use crate::transitions::Qp;

const ABSENT: u32 = 0xffff;
/// Below the lowest address that a process may map.
const UNMAPPED: u64 = 0;
const RELAXED_ORDERING: u32 = 1 << 20;
const TYPE_GSI: u8 = 1;
const TYPE_UC: u8 = 3;
const ALLOC_MW: u32 = 14;

/// What was done, and the errno that it got.
type Case = (&'static str, fn(&Session) -> i32);

fn raw(session: &Session, number: u32, request: impl IntoBytes + Immutable) -> i32 {
    // SAFETY: no request here holds an address.
    errno(unsafe { session.uverbs.execute::<DriverReply, ()>("raw", number, &request, &()) })
}

fn destroy(session: &Session, number: u32, handle: u32) -> i32 {
    match number {
        // SAFETY: the request holds no address.
        DEALLOC_PD | DEREG_MR | DESTROY_AH => errno(unsafe {
            session.uverbs.execute::<(), ()>("destroy", number, &Handle { handle }, &())
        }),
        _ => raw(session, number, HandleWithReply { handle, ..Default::default() }),
    }
}

/// The first move of an RC QP to `to`.
fn rc(session: &Session, to: QpState, change: fn(&mut ModifyQp)) -> i32 {
    let from = [Reset, Init, ReadyToReceive][to as usize - 1];
    Qp::new(session, QpType::Rc, from).move_to(to, change)
}

fn while_alive<T>(_child: T, outcome: impl FnOnce() -> i32) -> i32 {
    outcome()
}

/// The kernel's core decides these, so both kernels must agree.
#[rustfmt::skip]
const SHARED: &[(i32, Case)] = &[
    (EINVAL, ("a second context", |s| errno(s.uverbs.get_context::<DriverReply>(&())))),
    (EOPNOTSUPP, ("an unknown command", |s| raw(s, 0x7f, [0_u64; 4]))),
    (ENOSPC, ("a short command", |s| raw(s, CREATE_CQ, [0_u64; 2]))),
    (EINVAL, ("port 0", |s| errno(s.uverbs.query_port(0)))),
    (EINVAL, ("port 2", |s| errno(s.uverbs.query_port(2)))),
    (EINVAL, ("an extended query with a mask", raw_query_with_mask)),

    (ENOENT, ("freeing no PD", |s| destroy(s, DEALLOC_PD, ABSENT))),
    (ENOENT, ("destroying no region", |s| destroy(s, DEREG_MR, ABSENT))),
    (ENOENT, ("destroying no AH", |s| destroy(s, DESTROY_AH, ABSENT))),
    (ENOENT, ("destroying no CQ", |s| destroy(s, DESTROY_CQ, ABSENT))),
    (ENOENT, ("destroying no QP", |s| destroy(s, DESTROY_QP, ABSENT))),
    (ENOENT, ("destroying no SRQ", |s| destroy(s, DESTROY_SRQ, ABSENT))),
    (EINVAL, ("freeing a CQ as a PD", |s| destroy(s, DEALLOC_PD, s.cq.handle()))),
    (EBUSY, ("freeing a region's PD", |s| while_alive(s.region(|_| ()), || errno(s.pd.destroy())))),
    (EBUSY, ("freeing an AH's PD", |s| while_alive(s.ah(|_| ()), || errno(s.pd.destroy())))),
    (EBUSY, ("freeing an SRQ's PD", |s| while_alive(s.srq(|_| ()), || errno(s.pd.destroy())))),
    (EBUSY, ("freeing a QP's PD", |s| while_alive(s.qp(|_| ()), || errno(s.pd.destroy())))),
    (EBUSY, ("destroying a QP's CQ", |s| while_alive(s.qp(|_| ()), || errno(s.cq.destroy())))),
    (EBUSY, ("destroying a QP's SRQ", |s| {
        let srq = s.srq(|_| ()).unwrap();
        while_alive(s.qp(|it| (it.is_srq, it.srq_handle) = (1, srq.handle())), || errno(srq.destroy()))
    })),

    (ENOENT, ("a region in no PD", |s| errno(s.region(|it| it.pd_handle = ABSENT)))),
    (EINVAL, ("an empty region", |s| errno(s.region(|it| it.length = 0)))),
    (EINVAL, ("a region that wraps", |s| errno(s.region(|it| it.length = u64::MAX)))),
    (EFAULT, ("an unmapped region", |s| errno(s.region(|it| it.start = UNMAPPED)))),
    (EINVAL, ("an IOVA at another offset", |s| errno(s.region(|it| it.hca_va += 1)))),
    (EINVAL, ("remote write without local", |s| errno(s.region(|it| it.access_flags = Access::REMOTE_WRITE.bits())))),
    (EINVAL, ("atomics without local write", |s| errno(s.region(|it| it.access_flags = Access::REMOTE_ATOMIC.bits())))),
    (EINVAL, ("unknown access", |s| errno(s.region(|it| it.access_flags = 1 << 15)))),
    (0, ("relaxed ordering", |s| errno(s.region(|it| it.access_flags = RELAXED_ORDERING)))),

    (EINVAL, ("a vector too many", |s| errno(s.cq(|it| it.comp_vector = s.completion_vectors)))),
    (EBADF, ("a closed channel", |s| errno(s.cq(|it| it.comp_channel = i32::MAX)))),
    (EBADF, ("another file as channel", |s| errno(s.cq(|it| it.comp_channel = s.async_events.as_fd().as_raw_fd())))),
    (EINVAL, ("an empty CQ", |s| errno(s.cq(|it| it.cqe = 0)))),
    (EINVAL, ("an absurd CQ", |s| errno(s.cq(|it| it.cqe = 1 << 30)))),
    (ENOENT, ("resizing no CQ", |s| errno(s.resize_cq(ABSENT, 1)))),
    (EINVAL, ("an absurd resize", |s| errno(s.resize_cq(s.cq.handle(), 1 << 30)))),

    (ENOENT, ("an SRQ in no PD", |s| errno(s.srq(|it| it.pd_handle = ABSENT)))),
    (EINVAL, ("an absurd SRQ", |s| errno(s.srq(|it| it.max_wr = u32::MAX)))),
    (ENOENT, ("querying no SRQ", |s| errno(s.uverbs.query_srq(ABSENT)))),

    (ENOENT, ("a QP in no PD", |s| errno(s.qp(|it| it.pd_handle = ABSENT)))),
    (ENOENT, ("a QP on no CQ", |s| errno(s.qp(|it| it.recv_cq_handle = ABSENT)))),
    (ENOENT, ("a QP on no SRQ", |s| errno(s.qp(|it| (it.is_srq, it.srq_handle) = (1, ABSENT))))),
    (EINVAL, ("a PD as a QP's CQ", |s| errno(s.qp(|it| it.send_cq_handle = s.pd.handle())))),
    (EINVAL, ("a management QP", |s| errno(s.qp(|it| it.qp_type = TYPE_GSI)))),
    (EINVAL, ("an unknown QP type in no PD", |s| errno(s.qp(|it| (it.qp_type, it.pd_handle) = (99, ABSENT))))),
    (EINVAL, ("an absurd send queue", |s| errno(s.qp(|it| it.max_send_wr = u32::MAX)))),
    (EINVAL, ("an absurd receive queue", |s| errno(s.qp(|it| it.max_recv_wr = u32::MAX)))),
    (EINVAL, ("absurd SGEs", |s| errno(s.qp(|it| it.max_send_sge = 1000)))),
    (EINVAL, ("absurd inline data", |s| errno(s.qp(|it| it.max_inline_data = 1 << 20)))),
    (ENOENT, ("querying no QP", |s| errno(s.uverbs.query_qp(ABSENT, 1)))),

    (ENOENT, ("modifying no QP", |s| rc(s, Init, |it| it.qp_handle = ABSENT))),
    (EOPNOTSUPP, ("an unknown attribute", |s| rc(s, Init, |it| it.attr_mask |= 1 << 22))),
    (EINVAL, ("an unknown state", |s| rc(s, Init, |it| it.qp_state = 7))),
    (EINVAL, ("a QP on port 2", |s| rc(s, Init, |it| it.port_num = 2))),
    (EINVAL, ("a path from port 2", |s| rc(s, ReadyToReceive, |it| it.dest.port_num = 2))),
    (EINVAL, ("a path with no GRH", |s| rc(s, ReadyToReceive, |it| it.dest.is_global = 0))),
    (ENODATA, ("a path from no GID", |s| rc(s, ReadyToReceive, |it| it.dest.sgid_index = 200))),
    (EINVAL, ("a path to the zero GID", |s| rc(s, ReadyToReceive, |it| it.dest.dgid = [0; 16]))),
    (0, ("a PSN of over 24 bits", |s| rc(s, ReadyToSend, |it| it.sq_psn = u32::MAX))),

    (ENOENT, ("an AH in no PD", |s| errno(s.uverbs.create_ah::<()>(ABSENT, s.route().into())))),
    (EINVAL, ("an AH on port 2", |s| errno(s.ah(|it| it.port_num = 2)))),
    (EINVAL, ("an AH on port 2 in no PD", |s| errno(s.uverbs.create_ah::<()>(ABSENT, AhAttr { port_num: 2, ..s.route().into() })))),
    (EINVAL, ("an AH with no GRH", |s| errno(s.ah(|it| it.is_global = 0)))),
    (ENODATA, ("an AH from no GID", |s| errno(s.ah(|it| it.sgid_index = 200)))),
    (EINVAL, ("an AH to the zero GID", |s| errno(s.ah(|it| it.dgid = [0; 16])))),
];

/// The driver decides these: the errno of bnxt_re, by its source, and that of Soft-RoCE.
#[rustfmt::skip]
const DIFFERENT: &[(i32, i32, Case)] = &[
    (EOPNOTSUPP, 0, ("a UC QP", |s| errno(s.qp(|it| it.qp_type = TYPE_UC)))),
    (EOPNOTSUPP, ENOENT, ("a memory window in no PD", |s| raw(s, ALLOC_MW, [0, 0, ABSENT, 1]))),
    (0, EOPNOTSUPP, ("polling in the kernel", |s| errno(s.uverbs.poll_cq(s.cq.handle())))),
    (0, EINVAL, ("an empty SRQ", |s| errno(s.srq(|it| it.max_wr = 0)))),
    (0, EINVAL, ("an SRQ limit with no driver's part", |s| {
        let srq = s.srq(|_| ()).unwrap();
        let request = ModifySrq { srq_handle: srq.handle(), attr_mask: SRQ_LIMIT, max_wr: 0, srq_limit: 1 };
        // SAFETY: the request holds no address.
        errno(unsafe { s.uverbs.execute::<(), ()>("modify_srq", command::MODIFY_SRQ, &request, &()) })
    })),
    (0, EINVAL, ("an unknown MTU", |s| rc(s, ReadyToReceive, |it| it.path_mtu = 9))),
    (EINVAL, 0, ("too many incoming reads", |s| rc(s, ReadyToReceive, |it| it.max_dest_rd_atomic = 255))),
    (0, EINVAL, ("too many outgoing reads", |s| rc(s, ReadyToSend, |it| it.max_rd_atomic = 255))),
    (0, EINVAL, ("a timeout of over 5 bits", |s| rc(s, ReadyToSend, |it| it.timeout = 32))),
];

fn raw_query_with_mask(session: &Session) -> i32 {
    let request = ExQueryDevice { comp_mask: 1, reserved: 0 };
    let uverbs = &session.uverbs;
    // SAFETY: the request holds no address.
    errno(unsafe {
        uverbs.execute::<ExQueryDeviceReply, ()>("raw", EX_QUERY_DEVICE, &request, &())
    })
}

/// What the bnxt_re of Linux 6.1 answers, where that differs from later ones.
fn errno_in_6_1(case: &str) -> Option<i32> {
    match case {
        // It looks at the length before the core does, and then hides the core's errno.
        "a region that wraps" => Some(ENOMEM),
        "an empty region" => Some(EFAULT),
        _ => (case.contains("resiz") || case.contains("poll")).then_some(EOPNOTSUPP),
    }
}

fn check(cases: impl Iterator<Item = (i32, Case)> + Clone) {
    let older = |name| errno_in_6_1(name).filter(|_| is_bnxt_re_of_6_1());
    let cases = cases.map(|(errno, case)| (older(case.0).unwrap_or(errno), case));
    both_ways(|session| {
        let outcomes = cases.clone().map(|(expected, (name, run))| (name, expected, run(session)));
        let faults: Vec<_> = outcomes
            .filter(|(_, expected, actual)| expected != actual)
            .map(|(name, expected, actual)| format!("{name}: errno {actual}, not {expected}"))
            .collect();
        assert!(faults.is_empty(), "{faults:#?}");
    });
}

#[test]
fn both_kernels_refuse_alike_where_the_core_decides() {
    check(SHARED.iter().copied());
}

#[test]
fn each_kernel_follows_its_driver_where_that_decides() {
    let pick =
        |&(bnxt_re, soft_roce, case)| (if is_soft_roce() { soft_roce } else { bnxt_re }, case);
    check(DIFFERENT.iter().map(pick));
}

/// Any fault in the method's attributes would give `EINVAL` or `EPROTONOSUPPORT` first.
#[test]
fn the_dma_buf_method_is_understood_up_to_its_pd() {
    both_ways(|session| {
        let range = DmaBuf { fd: session.async_events.as_fd(), offset: 0, length: 1, iova: 0 };
        let expected = if session.by_ioctl { ENOENT } else { ENOTTY };
        assert_eq!(errno(session.uverbs.reg_dmabuf_mr(ABSENT, &range, 0)), expected);
    });
}
