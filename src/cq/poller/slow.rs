//! The slow path of a poll, which takes any CQE, and everything that is not a CQE.

use super::Poller;
use crate::abi::hardware::{Cqe, NO_INDEX, RECEIVE_LENGTH_ERROR, cqe_type};
use crate::abi::outcome::Status;
use crate::cq::backlog::Item;
use crate::cq::commands::flag;
use crate::cq::completion::WorkCompletion;
use crate::cq::work_queue::{QpHandle, SendQueue, State};
use crate::error::{Error, Result};
use crate::queue::control::Evidence;
use crate::queue::shadow::Held;

/// What one look at a CQE gave.
struct Decoded<T> {
    completion: Option<WorkCompletion<T>>,
    /// The CQE has no more to give.
    is_spent: bool,
}

impl<T: Held> Decoded<T> {
    fn last(completion: Option<WorkCompletion<T>>) -> Self {
        Self { completion, is_spent: true }
    }

    /// The next of the good sends through the position `last`. `ends_cqe` if no more follow those.
    fn sends(queue: &mut SendQueue<T>, last: u32, ends_cqe: bool) -> Self {
        let Some((completion, is_last)) = queue.retire(last) else { return Self::last(None) };
        let is_reported = completion.is_reported();
        Self { completion: is_reported.then_some(completion), is_spent: is_last && ends_cqe }
    }
}

fn bad_cqe(cqe: &Cqe, fault: std::fmt::Arguments<'_>) -> Error {
    Error::device("poll_cq", format!("dropped a CQE of type {}, as {fault}", cqe.cqe_type()))
}

impl<T: Held> Poller<T> {
    /// The next request that is signalled, has failed or holds something.
    ///
    /// An error means a CQE that makes no sense. That CQE is dropped, and polling can go on. Unless
    /// the caller `takes_errors`, it stays in the ring instead, and this returns nothing.
    #[cold]
    #[inline(never)]
    pub fn poll_slow(&mut self, takes_errors: bool) -> Result<Option<WorkCompletion<T>>> {
        loop {
            if self.shared.commands.has(flag::COMMANDS) {
                self.run_commands();
            }
            let oldest = self.backlog.iter().next().copied();
            let decoded = match oldest.or_else(|| self.ring.peek().map(Item::Cqe)) {
                Some(Item::Cqe(cqe)) if oldest.is_none() && self.finish_resize(&cqe) => continue,
                // A new QP's first CQE can overtake the flag. Commands may purge it, so look again.
                Some(Item::Cqe(cqe)) if !self.knows(&cqe) && self.run_commands() => continue,
                Some(Item::Cqe(cqe)) => self.decode(&cqe),
                Some(Item::Flush { handle, sends_end, receives_end }) => {
                    let completion = self.flush_one(handle, sends_end, receives_end);
                    if completion.is_none() && self.shared.commands.has(flag::LISTS_FAILED) {
                        self.failed.extend(self.queues.receives(handle).map(|it| it.qp_num));
                    }
                    Ok(Decoded { is_spent: completion.is_none(), completion })
                }
                None if self.retry_stops() => continue,
                None => return Ok(None),
            };
            if decoded.as_ref().map_or(takes_errors, |decoded| decoded.is_spent) {
                self.step_over();
            }
            match decoded {
                Ok(Decoded { completion: None, .. }) => {}
                Err(_) if !takes_errors => return Ok(None),
                decoded => return decoded.map(|decoded| decoded.completion),
            }
        }
    }

    fn knows(&mut self, cqe: &Cqe) -> bool {
        let handle = QpHandle(cqe.qp_handle());
        self.queues.sends(handle).is_some() || self.queues.receives(handle).is_some()
    }

    fn step_over(&mut self) {
        match self.backlog.pop() {
            Some(_) => self.note_backlog(),
            None => self.ring.advance(),
        }
    }

    fn decode(&mut self, cqe: &Cqe) -> Result<Decoded<T>> {
        let handle = QpHandle(cqe.qp_handle());
        let decoded = match cqe.cqe_type() {
            cqe_type::CUT_OFF => return Err(bad_cqe(cqe, format_args!("no resize is under way"))),
            // Like stock, skip what names no QP, such as a no-op CQE.
            _ if handle.0 == 0 => return Ok(Decoded::last(None)),
            cqe_type::SEND => self.decode_send(cqe, handle),
            cqe_type::RECEIVE_RC..=cqe_type::RECEIVE_RAW => self.decode_receive(cqe, handle),
            cqe_type::TERMINAL => self.knows(cqe).then(|| Ok(self.decode_terminal(cqe, handle))),
            _ => return Ok(Decoded::last(None)),
        };
        decoded.unwrap_or_else(|| {
            Err(bad_cqe(cqe, format_args!("its handle {:#x} is of no QP here", handle.0)))
        })
    }

    /// Of an error CQE's requests, only the last has failed.
    fn decode_send(&mut self, cqe: &Cqe, handle: QpHandle) -> Option<Result<Decoded<T>>> {
        let queue = self.queues.sends(handle)?;
        let (status, index, qp) = (cqe.status(), cqe.send().sq_cons_idx, queue.qp_num);
        let decoded = match status {
            _ if queue.state == State::Flushing => Some(Decoded::last(None)),
            0 => queue
                .requests
                .last_before(index.into())
                .map(|last| Decoded::sends(queue, last, true)),
            _ => queue.failed_request(index).map(|failed| {
                if failed != queue.requests.shadow.position() {
                    return Decoded::sends(queue, failed.wrapping_sub(1), false);
                }
                queue.state = State::Failed;
                Decoded::last(queue.pop().map(|it| it.failed(Status::of_send(status), status)))
            }),
        };
        if status != 0 {
            self.stop(handle, Evidence::Failure);
        }
        Some(
            decoded.ok_or_else(|| {
                bad_cqe(cqe, format_args!("QP {qp:#x} has no send at index {index}"))
            }),
        )
    }

    fn decode_receive(&mut self, cqe: &Cqe, handle: QpHandle) -> Option<Result<Decoded<T>>> {
        let queue = self.queues.receives(handle)?;
        if queue.state == State::Flushing {
            return Some(Ok(Decoded::last(None)));
        }
        let (completion, qp, status) = (queue.retire(cqe, true), queue.qp_num, cqe.status());
        let survivable = cqe.cqe_type() != cqe_type::RECEIVE_RC && status == RECEIVE_LENGTH_ERROR;
        if status != 0 && !survivable {
            self.stop(handle, Evidence::Failure);
        }
        let unknown =
            || bad_cqe(cqe, format_args!("QP {qp:#x} awaits no receive with tag {}", cqe.tag()));
        Some(completion.map(|it| Decoded::last(Some(it.with_cqe(cqe)))).ok_or_else(unknown))
    }

    /// The sends before a terminal CQE's index have succeeded. The rest are left to the flush.
    fn decode_terminal(&mut self, cqe: &Cqe, handle: QpHandle) -> Decoded<T> {
        let index = cqe.send().sq_cons_idx.into();
        if let Some(queue) = self.queues.sends(handle)
            && queue.state == State::Running
            && index != NO_INDEX
            && let Some(last) = queue.requests.last_before(index)
        {
            return Decoded::sends(queue, last, false);
        }
        self.stop(handle, Evidence::Terminal);
        Decoded::last(None)
    }
}
