//! Takes each doorbell to its queue.

use std::ops::RangeInclusive;

use crate::chip::Chip;
use crate::event::Fault;
use crate::hsi::doorbell::{Doorbell, Kind};
use crate::nic::Nic;
use crate::qp::{QpState, Receives};
use crate::queue::check_index;

/// The kernel's doorbell page, which may ring any queue and alone may ring ARMENA.
pub const KERNEL_DPI: u32 = 0;

const REGISTER_BYTES: usize = size_of::<u64>();
const PUSH_BUFFER_BYTES: usize = 256;
const PUSH_PAGE_BYTES: usize = 4096;
/// A push doorbell has twelve bits for the page of its buffer.
const PUSH_DPIS: u32 = 1 << 12;
/// Push buffer `k` has register `k + 1`.
const PUSH_REGISTERS: RangeInclusive<usize> = 2..=16;
const NO_SUCH_QUEUE: &str = "this context has no such queue";

type Outcome<T = ()> = Result<T, &'static str>;

impl Nic {
    /// Takes a 64-bit store at `offset` in the doorbell page `dpi`. A bad one is a violation.
    pub fn ring(&mut self, dpi: u32, offset: usize, value: u64) {
        let outcome = Doorbell::decode(value, self.config().chip == Chip::P7)
            .map(|doorbell| (doorbell, self.deliver(dpi, offset, &doorbell)));
        let fault = match outcome {
            Ok((_, Ok(()))) => return,
            Ok((doorbell, Err(rule))) => format!(" ({doorbell}): {rule}"),
            Err(rule) => format!(": {rule}"),
        };
        self.resources
            .events
            .report(Fault::Provider, format_args!("doorbell {value:#018x}{fault}"));
    }

    /// Takes a store at `offset` in the page of push buffers `dpi`.
    pub fn write_push_buffer(&mut self, dpi: u32, offset: usize, bytes: &[u8]) {
        if dpi < PUSH_DPIS && offset.saturating_add(bytes.len()) <= PUSH_PAGE_BYTES {
            let page = self.push_pages.entry(dpi).or_insert_with(|| vec![0; PUSH_PAGE_BYTES]);
            page[offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    fn deliver(&mut self, dpi: u32, offset: usize, doorbell: &Doorbell) -> Outcome {
        let (resources, xid) = (&mut self.resources, doorbell.xid);
        let check_owner =
            |owner| [owner, KERNEL_DPI].contains(&dpi).then_some(()).ok_or(NO_SUCH_QUEUE);
        match doorbell.kind {
            kind if offset != 0 && !matches!(kind, Kind::PushStart | Kind::PushEnd) => {
                Err("only a push rings anywhere but at the start of the page")
            }
            Kind::CqArmEna | Kind::SrqArmEna if dpi != KERNEL_DPI => {
                Err("only the kernel may enable arming")
            }
            Kind::Srq | Kind::SrqArm | Kind::SrqArmEna => {
                let srq = resources.srqs.get_mut(&xid).ok_or(NO_SUCH_QUEUE)?;
                check_owner(srq.dpi)?;
                srq.ring(doorbell, &mut resources.events)
            }
            Kind::Cq | Kind::CqArmSolicited | Kind::CqArmAll | Kind::CqArmEna | Kind::CutOffAck => {
                let fires = resources.switches.arm_fires_for_old_cqes;
                let rung = resources.with_cq(xid, |cq, events| {
                    check_owner(cq.dpi).and_then(|()| cq.ring(doorbell, fires, events))
                });
                rung.ok_or(NO_SUCH_QUEUE)?
            }
            Kind::Sq | Kind::Rq | Kind::PushStart | Kind::PushEnd => {
                check_owner(self.qps.get(&xid).ok_or(NO_SUCH_QUEUE)?.0.config.dpi)?;
                self.deliver_to_qp(offset, doorbell)
            }
        }
    }

    fn deliver_to_qp(&mut self, offset: usize, doorbell: &Doorbell) -> Outcome {
        let (number, chip) = (doorbell.xid, self.config().chip);
        let (qp, member) = &mut **self.qps.get_mut(&number).ok_or(NO_SUCH_QUEUE)?;
        match (qp.state(), doorbell.kind, &mut qp.rq.receives) {
            // Software flushes these requests by itself.
            (QpState::Error, ..) => {}
            (QpState::Reset, ..) => {
                let message =
                    format_args!("QP {number:#x}: a request was posted in the RESET state");
                self.resources.events.report(Fault::Program, message);
            }
            (_, Kind::Rq, Receives::Rq(queue)) => queue.ring(doorbell)?,
            (_, Kind::Rq, Receives::Srq(_)) => return Err("the QP uses an SRQ"),
            (_, Kind::PushStart, _) => {
                check_index(doorbell, qp.sq.depth)?;
                qp.sq.push_start = Some(doorbell.index);
                push_buffer_offset(offset)?;
            }
            (_, kind, _) => {
                self.scheduler.wake(number, member);
                qp.sq.ring(doorbell, chip)?;
                if kind == Kind::PushEnd {
                    let start = qp.sq.push_start.take().ok_or("no push has been started")?;
                    let page = self.push_pages.get(&doorbell.dpi);
                    let page = page.ok_or("its DPI is not that of a page of push buffers")?;
                    // The NIC may use either copy of a pushed WQE, so the two must agree.
                    if !page[push_buffer_offset(offset)?..].starts_with(&qp.sq.bytes(start)) {
                        return Err("the push buffer differs from the WQE in the ring");
                    }
                    self.pushes += 1;
                }
            }
        }
        Ok(())
    }
}

/// Where in its page the push buffer lies whose doorbell is at `register_offset`.
fn push_buffer_offset(register_offset: usize) -> Outcome<usize> {
    let register = register_offset / REGISTER_BYTES;
    if !register_offset.is_multiple_of(REGISTER_BYTES) || !PUSH_REGISTERS.contains(&register) {
        return Err("its register belongs to no push buffer");
    }
    Ok((register - 1) * PUSH_BUFFER_BYTES)
}
