//! The NIC's events, as entries of an NQ or of the CREQ.

use anyhow::Result;
use bnxt_re_nic::wire::Nak;
use bnxt_re_nic::{Event, Fault, QpError, SendError};

use super::layouts::*;
use super::queues::{Notifier, Queues};
use crate::explain::Explanations;
use crate::layout::Layout;
use crate::rings::{CQ_NOTIFICATION, Notification, Rings};

pub fn deliver(
    event: Event,
    queues: &mut Queues,
    creq: u16,
    rings: &mut Rings,
    explanations: &mut Explanations,
) -> Result<()> {
    match event {
        Event::CqNotification { cq, toggle } => {
            notify(queues.cqs.get_mut(&cq), (CQ_NOTIFICATION, 0), toggle, rings)
        }
        Event::SrqLimit { srq, toggle } => {
            notify(queues.srqs.get_mut(&srq), (NQ_SRQ_EVENT, SRQ_THRESHOLD_EVENT), toggle, rings)
        }
        Event::CqOverflow { cq: xid } => {
            let (kind, event) = (CREQ_QP_EVENT, EVENT_CQ_ERROR);
            let entry = CreqCqError { kind, event, xid, cq_err_reason: CQ_OVERFLOW_ERROR };
            rings.post(creq, &[entry.to_bytes()])
        }
        Event::QpError { qp, cause, sq_cons_idx, rq_cons_idx } => {
            let (req_err_state_reason, res_err_state_reason) = cause.map_or((0, 0), reasons);
            let entry = CreqQpError {
                kind: CREQ_QP_EVENT,
                event: EVENT_QP_ERROR,
                xid: qp,
                req_err_state_reason,
                res_err_state_reason,
                sq_cons_idx,
                rq_cons_idx,
            };
            rings.post(creq, &[entry.to_bytes()])
        }
        Event::Violation { kind: Fault::Provider, message } => Err(anyhow::Error::msg(message)),
        Event::Violation { kind: Fault::Program, message } => {
            explanations.broken_rule(message);
            Ok(())
        }
        _ => Ok(()),
    }
}

fn notify(
    notifier: Option<&mut Notifier>,
    (kind, event): (u8, u8),
    toggle: u8,
    rings: &mut Rings,
) -> Result<()> {
    let Some(notifier) = notifier else {
        return Ok(());
    };
    let entry = Notification::about(notifier.handle, kind | toggle << NQ_TOGGLE_SHIFT);
    rings.post(notifier.nq, &[Notification { event, ..entry }.to_bytes()])?;
    notifier.events = notifier.events.wrapping_add(1);
    Ok(())
}

/// The requester's reason and the responder's, by which the driver chooses the async event.
fn reasons(cause: QpError) -> (u8, u8) {
    match cause {
        QpError::Requester(error) => (requester_reason(error), 0),
        QpError::Responder(Nak::RemoteAccess) => (0, RES_RX_INVALID_R_KEY),
        QpError::Responder(Nak::InvalidRequest) => (0, RES_OPCODE_ERROR),
        QpError::Responder(_) => (0, RES_MEMORY_ERROR),
        QpError::CqOverflow | QpError::Internal => (REQ_CMP_ERROR, 0),
    }
}

fn requester_reason(error: SendError) -> u8 {
    match error {
        SendError::RetriesExceeded => REQ_TIMEOUT_RETRY_LIMIT,
        SendError::RnrRetriesExceeded => REQ_RNR_TIMEOUT_RETRY_LIMIT,
        SendError::RemoteInvalidRequest => REQ_NAK_ARRIVAL_1,
        SendError::RemoteAccess => REQ_NAK_ARRIVAL_2,
        SendError::RemoteOperation => REQ_NAK_ARRIVAL_3,
        SendError::BadResponse => REQ_READ_RESP_LENGTH,
        SendError::LocalLength | SendError::LocalOperation => REQ_WQE_FORMAT_ERROR,
        SendError::LocalProtection => REQ_TX_MEMORY_ERROR,
    }
}
