//! Which moves between QP states exist, and which attributes go with each.

use bnxt_re_nic::{QpState, QpType};

bitflags::bitflags! {
    /// `enum ibv_qp_attr_mask`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Mask: u32 {
        const STATE = 1 << 0;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const CAP = 1 << 19;
        const DEST_QPN = 1 << 20;
        const RATE_LIMIT = 1 << 25;
    }
}

macro_rules! mask {
    ($($flag:ident)*) => { Mask::empty()$(.union(Mask::$flag))* };
}

/// The required and the optional attributes of a move.
type Rule = (Mask, Mask);

const BARE: Rule = (mask!(), mask!());

/// Checks a move as `ib_modify_qp_is_ok` does. An error ends a sentence about that move.
pub fn check(qp_type: QpType, from: QpState, to: QpState, mask: Mask) -> Result<(), String> {
    use QpState::*;
    if mask.contains(Mask::CUR_STATE) && matches!(from, Reset | Init | Error) {
        return Err(" with CUR_STATE".into());
    }
    let (required, optional) = match (from, to) {
        (Reset, Error) => return Err(String::new()),
        (_, Reset | Error) => BARE,
        (Reset | Init, Init) | (Init, Rtr) | (Rtr | Rts | Sqd | Sqe, Rts) | (Rts | Sqd, Sqd) => {
            match qp_type {
                QpType::Rc => rc_rule(from, to),
                QpType::Ud => ud_rule(from, to),
                QpType::RawPacket if from == Reset => (mask!(PORT), mask!()),
                QpType::RawPacket => BARE,
            }
        }
        _ => return Err(String::new()),
    };
    let names = |mask: Mask| mask.iter_names().map(|flag| flag.0).collect::<Vec<_>>().join(", ");
    match (required - mask, mask - required - optional - Mask::STATE) {
        (missing, _) if !missing.is_empty() => Err(format!(" without {}", names(missing))),
        (_, excess) if !excess.is_empty() => Err(format!(" with {}", names(excess))),
        _ => Ok(()),
    }
}

fn rc_rule(from: QpState, to: QpState) -> Rule {
    use QpState::*;
    let while_sending = mask!(CUR_STATE ACCESS_FLAGS ALT_PATH PATH_MIG_STATE MIN_RNR_TIMER);
    match (from, to) {
        (Reset, _) => (mask!(PKEY_INDEX PORT ACCESS_FLAGS), mask!()),
        (Init, Init) => (mask!(), mask!(PKEY_INDEX PORT ACCESS_FLAGS)),
        (Init, _) => (
            mask!(AV PATH_MTU DEST_QPN RQ_PSN MAX_DEST_RD_ATOMIC MIN_RNR_TIMER),
            mask!(ALT_PATH ACCESS_FLAGS PKEY_INDEX RATE_LIMIT),
        ),
        (Rtr, _) => (
            mask!(TIMEOUT RETRY_CNT RNR_RETRY SQ_PSN MAX_QP_RD_ATOMIC),
            while_sending | Mask::RATE_LIMIT,
        ),
        (Rts, Rts) => (mask!(), while_sending | Mask::RATE_LIMIT),
        (Rts, _) => (mask!(), mask!(EN_SQD_ASYNC_NOTIFY)),
        (Sqd, Rts) => (mask!(), while_sending),
        (Sqd, _) => (
            mask!(),
            mask!(PORT AV TIMEOUT RETRY_CNT RNR_RETRY MAX_QP_RD_ATOMIC MAX_DEST_RD_ATOMIC)
                | mask!(ALT_PATH ACCESS_FLAGS PKEY_INDEX MIN_RNR_TIMER PATH_MIG_STATE),
        ),
        (Sqe | Error, _) => BARE,
    }
}

fn ud_rule(from: QpState, to: QpState) -> Rule {
    use QpState::*;
    match (from, to) {
        (Reset, _) => (mask!(PKEY_INDEX PORT QKEY), mask!()),
        (Init, Init) => (mask!(), mask!(PKEY_INDEX PORT QKEY)),
        (Init, _) | (Sqd, Sqd) => (mask!(), mask!(PKEY_INDEX QKEY)),
        (Rtr, _) => (mask!(SQ_PSN), mask!(CUR_STATE QKEY)),
        (_, Sqd) => (mask!(), mask!(EN_SQD_ASYNC_NOTIFY)),
        _ => (mask!(), mask!(CUR_STATE QKEY)),
    }
}
