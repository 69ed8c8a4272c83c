//! The send queue as the transport sees it: checks WQEs, moves their data and writes their CQEs.

use std::fmt::Display;

use super::config::{QpConfig, QpType};
use super::resources::Resources;
use crate::chip::limits::{MAX_MESSAGE_BYTES, SLOT_BYTES};
use crate::event::{Entry, Fault};
use crate::hsi::cqe::Cqe;
use crate::mr::{Access, Denial};
use crate::queue::{SendQueue, SendWqe, TableEntry};
use crate::transport::{Operation, PsnRange, Request, Requests, SendError, Wire};
use crate::wire::{Body, Headers, ImmOrInv, MAX_MTU};

/// In a WQE, this bit of the Q_Key stands for the QP's own.
const USE_OWN_QKEY: u32 = 1 << 31;

/// One QP's send queue, with what it needs to carry out WQEs.
pub struct Sending<'a> {
    pub qp: &'a QpConfig,
    pub queue: &'a mut SendQueue,
    pub resources: &'a mut Resources,
    /// New WQEs may be started.
    pub open: bool,
}

impl Sending<'_> {
    fn report(&mut self, kind: Fault, nth: usize, rule: impl Display) {
        let (qp, header) = (self.qp.number, self.queue.fetched[nth].header);
        let count = self.queue.completed + nth as u64 + 1;
        self.resources
            .events
            .report(kind, format_args!("QP {qp:#x}, send request {count} ({header}): {rule}"));
    }

    fn newest(&self) -> usize {
        self.queue.fetched.len() - 1
    }

    fn malformed(&mut self, rule: impl Display) -> SendError {
        self.report(Fault::Provider, self.newest(), rule);
        SendError::LocalOperation
    }

    fn refuse(&mut self, error: SendError, rule: impl Display) -> SendError {
        self.report(Fault::Program, self.newest(), rule);
        error
    }

    fn deny(&mut self, nth: usize, denial: Denial) -> SendError {
        self.report(Fault::Program, nth, denial);
        SendError::LocalProtection
    }

    fn take(&mut self) -> Result<Request, SendError> {
        let size = self.queue.fetch();
        let wqe = self.queue.fetched[self.newest()];
        let (qp, queue) = (self.qp.number, &self.queue);
        self.resources.events.trace(qp, Entry::SendWqe, || queue.bytes(wqe.position));
        size.map_err(|rule| self.malformed(rule))?;
        let request =
            wqe.header.request().ok_or_else(|| self.malformed("no send WQE has this type"))?;
        self.check_operation(&request)?;
        self.check_length(&wqe, &request)?;
        self.resources.counters.requests += 1;
        self.resources.counters.request_bytes += u64::from(request.length);
        let access =
            if request.operation.is_rd_atomic() { Access::LOCAL_WRITE } else { Access::empty() };
        let admit = |buffer| self.resources.keys.admit(self.qp.domain(), buffer, access).map(drop);
        let admitted = self.queue.sges(&wqe).try_for_each(admit);
        admitted.map(|()| request).map_err(|denial| self.deny(self.newest(), denial))
    }

    fn check_operation(&mut self, request: &Request) -> Result<(), SendError> {
        let rule = match (self.qp.qp_type, request.operation) {
            (QpType::RawPacket, _) => "a raw QP is for capture, and cannot send",
            (QpType::Ud, _) if request.fenced => "a UD WQE must have no fence",
            (QpType::Ud, Operation::Send(ImmOrInv::None | ImmOrInv::Immediate(_))) => {
                return Ok(());
            }
            (QpType::Ud, _) => "a UD QP can only send, with or without an immediate",
            (_, Operation::Atomic(_)) if !self.resources.config.chip.has_atomics() => {
                "this chip has no atomics"
            }
            _ => return Ok(()),
        };
        Err(self.malformed(rule))
    }

    fn check_length(&mut self, wqe: &SendWqe, request: &Request) -> Result<(), SendError> {
        let (length, slots) = (request.length, wqe.header.data_slots());
        let held: u64 = self.queue.sges(wqe).map(|buffer| u64::from(buffer.length)).sum();
        let limit = if self.qp.qp_type == QpType::Ud { MAX_MTU as u32 } else { MAX_MESSAGE_BYTES };
        let atomic = matches!(request.operation, Operation::Atomic(_));
        if wqe.header.is_inline() {
            if request.operation.is_rd_atomic() {
                return Err(self.malformed("a read or an atomic cannot be inline"));
            } else if length > slots * SLOT_BYTES {
                return Err(self.malformed(format_args!(
                    "its size leaves only {slots} slots for inline data"
                )));
            }
        } else if atomic && slots != 1 {
            return Err(self.malformed("an atomic needs exactly one SGE"));
        } else if atomic && held < length.into() {
            return Err(
                self.refuse(SendError::LocalLength, "its buffer is too short for the result")
            );
        } else if !atomic && held > limit.into() {
            return Err(self.refuse(
                SendError::LocalLength,
                format_args!("a message holds {limit} bytes at most"),
            ));
        } else if !atomic && held != length.into() {
            return Err(self.malformed(format_args!("its SGEs add up to {held} bytes")));
        }
        Ok(())
    }

    /// A test of whether a retransmit entry is right for `wqe`.
    fn fits(&self, wqe: &SendWqe, psns: PsnRange) -> impl Fn(TableEntry) -> bool + Copy + use<> {
        let position = wqe.position;
        move |entry| entry.psns == psns && entry.start.is_none_or(|start| start == position)
    }

    /// Sends the next datagram, or the one that found the wire full. True if one has gone.
    pub fn send_datagram(
        &mut self,
        own_qkey: u32,
        psn: u32,
        wire: &mut impl Wire,
    ) -> Result<bool, SendError> {
        if self.queue.fetched.is_empty() && self.fetch().transpose()?.is_none() {
            return Ok(false);
        }
        self.check(0)?;
        let header = self.queue.fetched[0].header;
        let Some(Request { operation: Operation::Send(imm_or_inv), length, solicited, .. }) =
            header.request()
        else {
            return Err(SendError::LocalOperation);
        };
        let to = header.ud_address();
        let handle = self.resources.address_handles.get(&to.avid);
        let Some(route) =
            handle.filter(|handle| handle.pd == self.qp.pd).map(|handle| handle.route)
        else {
            let rule = format_args!("its protection domain has no address handle {}", to.avid);
            return Err(self.refuse(SendError::LocalOperation, rule));
        };
        let qkey = if to.qkey & USE_OWN_QKEY == 0 { to.qkey } else { own_qkey };
        let body = Body::Datagram { qkey, source_qp: self.qp.number, imm_or_inv };
        let headers = Headers { solicited, ..Headers::new(route, to.qp, psn, body) };
        let sent = wire.send(&headers, length as usize, |out| self.gather(0, 0, out));
        if sent {
            self.complete();
        }
        Ok(sent)
    }

    /// Writes one CQE for all signaled WQEs that have finished since the last.
    pub fn report_completions(&mut self) {
        if let Some(completed) = self.queue.unreported.take() {
            let cqe = Cqe::send(self.qp.qp_handle, self.queue.sq_cons_idx(completed), 0);
            self.resources.complete(self.qp.number, self.qp.send_cq, cqe, false);
        }
    }

    /// Ends the oldest WQE with `error`.
    pub fn fail(&mut self, error: SendError) {
        self.report_completions();
        match error {
            SendError::RetriesExceeded => {
                self.report(Fault::Program, 0, "the peer has not answered, and no retry is left")
            }
            SendError::RnrRetriesExceeded => self.report(
                Fault::Program,
                0,
                "the peer has no receive posted, and no retry is left",
            ),
            _ => {}
        }
        self.resources.counters.count_failure(error);
        let Some(wqe) = self.queue.fetched.pop_front() else {
            return;
        };
        self.queue.completed += 1;
        // An erratum: in variable mode an error CQE has the WQE's slot, and not the count.
        let index = if self.queue.variable {
            wqe.position as u16
        } else {
            self.queue.sq_cons_idx(self.queue.completed)
        };
        let cqe = Cqe::send(self.qp.qp_handle, index, error as u8);
        self.resources.complete(self.qp.number, self.qp.send_cq, cqe, true);
    }
}

impl Requests for Sending<'_> {
    fn fetch(&mut self) -> Option<Result<Request, SendError>> {
        (self.open && self.queue.has_unfetched()).then(|| self.take())
    }

    fn assign(&mut self, psns: PsnRange) {
        let nth = self.newest();
        let wqe = self.queue.fetched[nth];
        let fits = self.fits(&wqe, psns);
        let Some(table) = &mut self.queue.table else {
            return;
        };
        let index = table.take_next(wqe.position, fits);
        self.resources.events.trace(self.qp.number, Entry::Retransmit, || table.bytes(index));
        let entry = table.entry(index);
        self.queue.fetched[nth].recorded = Some((psns, index));
        if !fits(entry) {
            let start = wqe.position;
            let rule = format_args!(
                "it has {psns:x?} and index {start:x}, but retransmit entry {index} is {entry:x?}"
            );
            self.report(Fault::Provider, nth, rule);
        }
    }

    fn recorded_psns(&mut self) -> Option<PsnRange> {
        let wqe = self.queue.fetched.front()?;
        let (table, (psns, index)) = self.queue.table.as_ref().zip(wqe.recorded)?;
        let fits = self.fits(wqe, psns);
        let entry = table.entry(table.locate(index, fits));
        if !fits(entry) {
            self.report(
                Fault::Provider,
                0,
                format_args!("it cannot be sent again from retransmit entry {entry:x?}"),
            );
        }
        fits(entry).then_some(entry.psns)
    }

    fn check(&mut self, nth: usize) -> Result<(), SendError> {
        let resolve = |buffer| {
            self.resources.keys.resolve(self.qp.domain(), buffer, Access::empty()).map(drop)
        };
        let resolved = self.queue.sges(&self.queue.fetched[nth]).try_for_each(resolve);
        // A later request is asked about again and again until it is the oldest.
        resolved.map_err(
            |denial| {
                if nth == 0 { self.deny(nth, denial) } else { SendError::LocalProtection }
            },
        )
    }

    fn gather(&mut self, nth: usize, offset: u32, out: &mut [u8]) {
        let wqe = &self.queue.fetched[nth];
        if wqe.header.is_inline() {
            self.queue.read_inline(wqe, out);
        } else {
            self.resources.keys.gather(self.qp.domain(), self.queue.sges(wqe), offset, out);
        }
    }

    fn scatter(&mut self, offset: u32, data: &[u8]) -> Result<(), SendError> {
        let buffers = self.queue.sges(&self.queue.fetched[0]);
        let scattered = self.resources.keys.scatter(self.qp.domain(), buffers, offset, data);
        scattered.map_err(|denial| self.deny(0, denial))
    }

    fn complete(&mut self) {
        if let Some(wqe) = self.queue.fetched.pop_front() {
            self.queue.completed += 1;
            if wqe.header.is_signaled() || self.qp.sq_sig_all {
                self.queue.unreported = Some(self.queue.completed);
            }
        }
    }
}
