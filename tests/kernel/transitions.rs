//! Every move between QP states, with each attribute added or left out.
//!
//! The provider's own state table says what to expect, so both kernels check it too.

use std::time::{Duration, Instant};

use bnxt_re::QpState::{self, *};
use bnxt_re::abi::qp_state::{QpMask, QpType, check_move};
use bnxt_re::abi::uverbs::{ExModifyQp, ModifyQp};
use bnxt_re::kernel::object::Object;

use crate::session::{PORT, Session, both_ways, errno};

pub const QKEY: u32 = 0x1234;
pub const PEER_QP: u32 = 0x56;
const STATES: [QpState; 7] =
    [Reset, Init, ReadyToReceive, ReadyToSend, SendQueueDrained, SendQueueError, Error];

pub struct Qp<'a> {
    session: &'a Session,
    qp_type: QpType,
    pub object: Object,
}

/// The attributes that the first move to `state` needs.
fn needed(qp_type: QpType, state: QpState) -> QpMask {
    let names = match (qp_type, state) {
        (QpType::Rc, Init) => "PKEY_INDEX | PORT | ACCESS_FLAGS",
        (QpType::Rc, ReadyToReceive) => {
            "AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER"
        }
        (QpType::Rc, ReadyToSend) => "SQ_PSN | TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC",
        (_, Init) => "PKEY_INDEX | PORT | QKEY",
        (_, ReadyToSend) => "SQ_PSN",
        _ => "",
    };
    QpMask::STATE | bitflags::parser::from_str(names).unwrap()
}

impl<'a> Qp<'a> {
    pub fn new(session: &'a Session, qp_type: QpType, state: QpState) -> Self {
        let object = session.qp(|it| it.qp_type = qp_type as u8).unwrap().0;
        Self::adopt(session, qp_type, object, state)
    }

    pub fn adopt(session: &'a Session, qp_type: QpType, object: Object, state: QpState) -> Self {
        let qp = Self { session, qp_type, object };
        qp.restart_in(state);
        qp
    }

    /// Moves it to `state` with good attributes, but for what `change` does to them.
    pub fn move_to(&self, state: QpState, change: impl FnOnce(&mut ModifyQp)) -> i32 {
        let mut base = ModifyQp {
            dest: self.session.route(),
            alt_dest: self.session.route(),
            qp_handle: self.object.handle(),
            attr_mask: needed(self.qp_type, state).bits(),
            qkey: QKEY,
            rq_psn: 7,
            sq_psn: 9,
            dest_qp_num: PEER_QP,
            qp_state: state as u8,
            path_mtu: 2,
            max_rd_atomic: 4,
            max_dest_rd_atomic: 8,
            min_rnr_timer: 12,
            port_num: PORT,
            alt_port_num: PORT,
            timeout: 14,
            retry_cnt: 6,
            rnr_retry: 5,
            ..Default::default()
        };
        change(&mut base);
        errno(self.session.uverbs.modify_qp(&ExModifyQp { base, ..Default::default() }))
    }

    fn restart_in(&self, state: QpState) {
        let path = if state == Error { &[Reset, Init, Error] } else { &STATES[..=state as usize] };
        for &step in path {
            assert_eq!(self.move_to(step, |_| ()), 0, "to {step}");
            if step == SendQueueDrained {
                self.await_drained();
            }
        }
    }

    fn await_drained(&self) {
        let (uverbs, start) = (&self.session.uverbs, Instant::now());
        while uverbs.query_qp(self.object.handle(), 1).unwrap().sq_draining != 0 {
            assert!(start.elapsed() < Duration::from_secs(60), "the QP does not drain");
            std::thread::yield_now();
        }
    }
}

fn sweep(session: &Session, qp_type: QpType) -> Vec<String> {
    let mut faults = Vec::new();
    for from in STATES.into_iter().filter(|&state| state != SendQueueError) {
        for to in STATES {
            let first_time = to as u8 == from as u8 + 1;
            let right = if first_time { needed(qp_type, to) } else { QpMask::STATE };
            let others = QpMask::all() - QpMask::STATE - QpMask::RATE_LIMIT;
            let mut qp = None;
            for mask in others.iter().map(|other| right ^ other).chain([right]) {
                let actual = qp
                    .get_or_insert_with(|| Qp::new(session, qp_type, from))
                    .move_to(to, |it| (it.attr_mask, it.cur_qp_state) = (mask.bits(), from as u8));
                qp.take_if(|_| actual == 0);
                // The table has alternate paths, but the core refuses them on RoCE.
                let allowed =
                    check_move(qp_type, from, to, mask).is_ok() && !mask.contains(QpMask::ALT_PATH);
                if actual != if allowed { 0 } else { libc::EINVAL } {
                    faults.push(format!("{from} to {to} with {mask:?}: errno {actual}"));
                }
            }
        }
    }
    faults
}

#[test]
fn the_kernel_allows_just_the_moves_in_the_providers_table() {
    both_ways(|session| {
        for qp_type in [QpType::Rc, QpType::Ud] {
            let faults = sweep(session, qp_type);
            assert!(faults.is_empty(), "{qp_type:?}: {faults:#?}");
        }
    });
}
