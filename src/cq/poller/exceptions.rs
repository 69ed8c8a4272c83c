//! The thorough poll, which handles any CQE and everything that is not a CQE.

use super::Poller;
use crate::abi::hardware::{Cqe, NO_INDEX, RECEIVE_LENGTH_ERROR, cqe_type};
use crate::abi::outcome::Status;
use crate::cq::link::{Handle, SendLink};
use crate::cq::mailbox::attention;
use crate::cq::retired::Retired;
use crate::error::{Error, Result};
use crate::queue::owner::Evidence;
use crate::queue::shadow::Held;

/// What one look at a CQE gave.
struct Decoded<T> {
    retired: Option<Retired<T>>,
    /// The CQE has no more to give.
    spent: bool,
}

impl<T> Decoded<T> {
    fn last(retired: Option<Retired<T>>) -> Self {
        Self { retired, spent: true }
    }
}

fn bad_cqe(cqe: &Cqe, fault: std::fmt::Arguments<'_>) -> Error {
    Error::device("poll_cq", format!("dropped a CQE of type {}, as {fault}", cqe.cqe_type()))
}

impl<T: Held> Poller<T> {
    /// The next request that is signalled, has failed or holds something, in any state of affairs.
    ///
    /// An error means a CQE that makes no sense. That CQE is dropped, and polling can go on. Unless
    /// the caller `takes_errors`, it stays in the ring instead, and this returns nothing.
    #[cold]
    #[inline(never)]
    pub fn poll_thoroughly(&mut self, takes_errors: bool) -> Result<Option<Retired<T>>> {
        loop {
            if self.mailbox.attention() & attention::MAIL != 0 {
                self.read_mail();
            }
            if self.carried.is_empty()
                && let Some(flushed) = self.flush_overdue()
            {
                return Ok(Some(flushed));
            }
            if let Some(cqe) = self.carried.front().copied().or_else(|| self.ring.peek()) {
                match self.consume(&cqe) {
                    Ok(None) => continue,
                    Err(_) if !takes_errors => return Ok(None),
                    outcome @ Err(_) => {
                        self.step_over();
                        return outcome;
                    }
                    outcome => return outcome,
                }
            }
            if self.retry_stops() {
                continue;
            }
            return Ok(self.flush_one());
        }
    }

    /// A thorough poll that gives a software adapter its turn before it gives up.
    #[cold]
    #[inline(never)]
    pub fn poll_or_idle(&mut self) -> Result<Option<Retired<T>>> {
        match self.poll_thoroughly(true)? {
            None if self.doorbells.idle() => self.poll_thoroughly(true),
            found => Ok(found),
        }
    }

    /// Takes one completion from the oldest CQE, and steps over that once it is spent.
    fn consume(&mut self, cqe: &Cqe) -> Result<Option<Retired<T>>> {
        if self.carried.is_empty() && self.ends_resize(cqe) {
            self.finish_resize(cqe);
            return Ok(None);
        }
        let handle = Handle(cqe.handle());
        // A new QP's first CQE can overtake the flag. Mail may purge the CQE, so look again.
        if self.owner(handle).is_none() && self.read_mail() {
            return Ok(None);
        }
        let Decoded { retired, spent } = self.decode(cqe, handle)?;
        if spent {
            self.step_over();
        }
        Ok(retired)
    }

    fn step_over(&mut self) {
        match self.carried.pop_front() {
            Some(_) => self.note_backlog(),
            None => self.ring.advance(),
        }
    }

    fn decode(&mut self, cqe: &Cqe, handle: Handle) -> Result<Decoded<T>> {
        let unknown = || bad_cqe(cqe, format_args!("its handle {:#x} is of no QP here", handle.0));
        match cqe.cqe_type() {
            cqe_type::CUT_OFF => Err(bad_cqe(cqe, format_args!("no resize is under way"))),
            // Like stock, skip what names no QP, such as a no-op CQE.
            _ if handle.0 == 0 => Ok(Decoded::last(None)),
            cqe_type::SEND => {
                let link = self.sends.find(handle.send_seat(), handle).ok_or_else(unknown)?;
                let decoded = decode_send(link, cqe);
                if cqe.status() != 0 {
                    self.stop(handle, Evidence::Failure);
                }
                decoded
            }
            cqe_type::RECEIVE_RC..=cqe_type::RECEIVE_RAW => {
                self.decode_receive(cqe, handle).unwrap_or_else(|| Err(unknown()))
            }
            cqe_type::TERMINAL => {
                self.decode_terminal(cqe, handle).unwrap_or_else(|| Err(unknown()))
            }
            _ => Ok(Decoded::last(None)),
        }
    }

    fn decode_receive(&mut self, cqe: &Cqe, handle: Handle) -> Option<Result<Decoded<T>>> {
        let link = self.receives.find(handle.recv_seat(), handle)?;
        if link.flushing {
            return Some(Ok(Decoded::last(None)));
        }
        let (retired, qp) = (link.queue.retire(cqe, link.qp_number), link.qp_number);
        let status = cqe.status();
        let survivable = cqe.cqe_type() != cqe_type::RECEIVE_RC && status == RECEIVE_LENGTH_ERROR;
        if status != 0 && !survivable {
            self.stop(handle, Evidence::Failure);
        }
        Some(match retired {
            None => {
                Err(bad_cqe(cqe, format_args!("QP {qp} awaits no receive with tag {}", cqe.tag())))
            }
            Some(retired) if status == 0 => Ok(Decoded::last(Some(retired))),
            Some(retired) => {
                Ok(Decoded::last(Some(retired.failed(Status::of_receive(status), status))))
            }
        })
    }

    /// The sends before a terminal CQE's index have succeeded. The rest are left to the flush.
    fn decode_terminal(&mut self, cqe: &Cqe, handle: Handle) -> Option<Result<Decoded<T>>> {
        self.owner(handle)?;
        if let Some(link) = self.sends.find(handle.send_seat(), handle)
            && !(link.flushing || link.failed)
            && cqe.send_index() != NO_INDEX
            && let Some(count @ 1..) = link.queue.before(cqe.send_index())
        {
            // SAFETY: `before` has seen that many outstanding.
            let (retired, _) = unsafe { link.queue.retire_sends(count, link.qp_number) };
            return Some(Ok(Decoded { retired, spent: false }));
        }
        self.stop(handle, Evidence::Terminal);
        Some(Ok(Decoded::last(None)))
    }
}

fn decode_send<T: Held>(link: &mut SendLink<T>, cqe: &Cqe) -> Result<Decoded<T>> {
    if link.flushing {
        return Ok(Decoded::last(None));
    }
    let (status, qp) = (cqe.status(), link.qp_number);
    let count = match status {
        0 => link.queue.before(cqe.send_index()).filter(|&count| count > 0),
        _ => link.through_failure(cqe),
    };
    let Some(count) = count else {
        return Err(bad_cqe(
            cqe,
            format_args!("QP {qp} has no send at index {}", cqe.send_index()),
        ));
    };
    // Only the last request of an error CQE has failed.
    let good = count - u32::from(status != 0);
    if good == 0 {
        link.failed = true;
        let failed = link.queue.retire_oldest(qp);
        return Ok(Decoded::last(failed.map(|it| it.failed(Status::of_send(status), status))));
    }
    // SAFETY: at least `count` are outstanding.
    let (retired, left) = unsafe { link.queue.retire_sends(good, qp) };
    Ok(Decoded { retired, spent: left == 0 && status == 0 })
}
