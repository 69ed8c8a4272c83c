//! Which moves between QP states exist, and which attributes go with each.

use crate::nic::{Service, State};

bitflags::bitflags! {
    /// `enum ibv_qp_attr_mask`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Mask: u32 {
        const STATE = 1 << 0;
        const CURRENT_STATE = 1 << 1;
        const NOTIFY_DRAINED = 1 << 2;
        const ACCESS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const ADDRESS = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRIES = 1 << 10;
        const RNR_RETRIES = 1 << 11;
        const RECEIVE_PSN = 1 << 12;
        const FETCHES = 1 << 13;
        const ALTERNATE_PATH = 1 << 14;
        const RNR_TIMER = 1 << 15;
        const SEND_PSN = 1 << 16;
        const PEER_FETCHES = 1 << 17;
        const MIGRATION = 1 << 18;
        const CAPACITY = 1 << 19;
        const REMOTE_QP = 1 << 20;
        const RATE_LIMIT = 1 << 25;
    }
}

macro_rules! mask {
    ($($flag:ident)*) => { Mask::empty()$(.union(Mask::$flag))* };
}

/// The required and the optional attributes of a move.
type Rule = (Mask, Mask);

const BARE: Rule = (mask!(), mask!());

/// Whether a QP of `service` may make this move with these attributes.
pub fn allows(service: Service, from: State, to: State, mask: Mask) -> bool {
    use State::*;
    if mask.contains(Mask::CURRENT_STATE) && matches!(from, Reset | Init | Error) {
        return false;
    }
    let (required, optional) = match (from, to) {
        (Reset, Error) => return false,
        (_, Reset | Error) => BARE,
        (Reset | Init, Init)
        | (Init, ReadyToReceive)
        | (ReadyToReceive | ReadyToSend | SendDrained | SendError, ReadyToSend)
        | (ReadyToSend | SendDrained, SendDrained) => match service {
            Service::Reliable => reliable(from, to),
            Service::Datagram => datagram(from, to),
            Service::Raw if from == Reset => (mask!(PORT), mask!()),
            Service::Raw => BARE,
        },
        _ => return false,
    };
    mask.contains(required) && (required | optional | Mask::STATE).contains(mask)
}

fn reliable(from: State, to: State) -> Rule {
    use State::*;
    let while_sending = mask!(CURRENT_STATE ACCESS ALTERNATE_PATH MIGRATION RNR_TIMER);
    match (from, to) {
        (Reset, _) => (mask!(PKEY_INDEX PORT ACCESS), mask!()),
        (Init, Init) => (mask!(), mask!(PKEY_INDEX PORT ACCESS)),
        (Init, _) => (
            mask!(ADDRESS PATH_MTU REMOTE_QP RECEIVE_PSN PEER_FETCHES RNR_TIMER),
            mask!(ALTERNATE_PATH ACCESS PKEY_INDEX RATE_LIMIT),
        ),
        (ReadyToReceive, _) => {
            (mask!(TIMEOUT RETRIES RNR_RETRIES SEND_PSN FETCHES), while_sending | Mask::RATE_LIMIT)
        }
        (ReadyToSend, ReadyToSend) => (mask!(), while_sending | Mask::RATE_LIMIT),
        (ReadyToSend, _) => (mask!(), mask!(NOTIFY_DRAINED)),
        (SendDrained, ReadyToSend) => (mask!(), while_sending),
        (SendDrained, _) => (
            mask!(),
            mask!(PORT ADDRESS TIMEOUT RETRIES RNR_RETRIES FETCHES PEER_FETCHES)
                | mask!(ALTERNATE_PATH ACCESS PKEY_INDEX RNR_TIMER MIGRATION),
        ),
        (SendError | Error, _) => BARE,
    }
}

fn datagram(from: State, to: State) -> Rule {
    use State::*;
    match (from, to) {
        (Reset, _) => (mask!(PKEY_INDEX PORT QKEY), mask!()),
        (Init, Init) => (mask!(), mask!(PKEY_INDEX PORT QKEY)),
        (Init, _) | (SendDrained, SendDrained) => (mask!(), mask!(PKEY_INDEX QKEY)),
        (ReadyToReceive, _) => (mask!(SEND_PSN), mask!(CURRENT_STATE QKEY)),
        (_, SendDrained) => (mask!(), mask!(NOTIFY_DRAINED)),
        _ => (mask!(), mask!(CURRENT_STATE QKEY)),
    }
}
