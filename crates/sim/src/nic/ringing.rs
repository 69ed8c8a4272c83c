//! Takes each doorbell to its queue.

use super::doorbell::{Doorbell, Kind, check_index};
use super::qp::{Qp, State};
use super::receiving::Source;
use super::{ContextId, Nic};
use crate::log::Traced;
use crate::page::Page;

const REGISTER_BYTES: usize = size_of::<u64>();
const PUSH_BUFFER_BYTES: usize = 256;
/// Buffer `k` has register `k + 1`.
const PUSH_REGISTERS: std::ops::RangeInclusive<usize> = 2..=16;
const NOT_OURS: &str = "this context has no such queue";

/// The doorbell register that a store went to.
pub struct Register<'a> {
    pub context: ContextId,
    pub offset: usize,
    /// The context's page of push buffers, and its DPI.
    pub push_page: Option<(&'a Page, u32)>,
}

impl Nic {
    /// Notes a doorbell. The work that it asks for waits for [`run`](Self::run).
    pub fn ring(&mut self, register: &Register, value: u64) {
        let offset = register.offset;
        self.resources.log.trace(|| Traced::Doorbell { offset, value });
        match Doorbell::decode(value, self.resources.model.is_p7()) {
            Ok(doorbell) => {
                if let Err(rule) = self.deliver(register, &doorbell) {
                    let Doorbell { kind, queue, index, .. } = doorbell;
                    let message = format_args!(
                        "doorbell {value:#018x} ({kind:?}, queue {queue:#x}, index {index}): {rule}"
                    );
                    self.resources.log.malformed(message);
                }
            }
            Err(rule) => {
                self.resources.log.malformed(format_args!("doorbell {value:#018x}: {rule}"))
            }
        }
    }

    fn deliver(&mut self, register: &Register, doorbell: &Doorbell) -> Result<(), &'static str> {
        let (context, resources) = (register.context, &mut self.resources);
        if register.offset != 0 && !matches!(doorbell.kind, Kind::PushStart | Kind::PushEnd) {
            return Err("only a push rings anywhere but at the start of the page");
        }
        match doorbell.kind {
            Kind::Srq | Kind::ArmSrq => {
                let srq =
                    resources.srqs.get_mut(&doorbell.queue).filter(|srq| srq.context == context);
                srq.ok_or(NOT_OURS)?.ring(doorbell)
            }
            Kind::Cq | Kind::ArmSolicited | Kind::ArmAll | Kind::CutOffAck => {
                let cq = resources.cqs.get_mut(&doorbell.queue).filter(|cq| cq.context == context);
                let cq = cq.ok_or(NOT_OURS)?;
                cq.ring(doorbell, &resources.switches)?;
                self.newly_armed |= doorbell.kind != Kind::Cq && cq.is_armed();
                Ok(())
            }
            Kind::Send | Kind::Receive | Kind::PushStart | Kind::PushEnd => {
                self.deliver_to_qp(register, doorbell)
            }
        }
    }

    fn deliver_to_qp(
        &mut self,
        register: &Register,
        doorbell: &Doorbell,
    ) -> Result<(), &'static str> {
        let qp =
            self.qps.get_mut(&doorbell.queue).filter(|qp| qp.identity.context == register.context);
        let qp = qp.ok_or(NOT_OURS)?;
        match (qp.state(), doorbell.kind, &mut qp.inbox.source) {
            // The provider flushes these requests by itself.
            (State::Error, ..) => Ok(()),
            (State::Reset, ..) => {
                let number = doorbell.queue;
                self.resources.log.broken(format_args!(
                    "QP {number:#x}: a request was posted in the RESET state"
                ));
                Ok(())
            }
            (_, Kind::Receive, Source::Own(queue)) => queue.ring(doorbell),
            (_, Kind::Receive, Source::Shared(_)) => Err("the QP uses an SRQ"),
            (_, Kind::PushStart, _) => {
                check_index(doorbell, qp.send_queue.depth())?;
                qp.send_queue.push_start = Some(doorbell.index);
                push_buffer(register, doorbell).map(drop)
            }
            (_, kind, _) => {
                self.schedule.add(qp);
                qp.send_queue.ring(doorbell)?;
                if kind == Kind::PushEnd {
                    check_push(qp, register, doorbell)?;
                    self.pushes += 1;
                }
                Ok(())
            }
        }
    }
}

/// The page and offset of the buffer that a push doorbell is about.
fn push_buffer<'a>(
    register: &Register<'a>,
    doorbell: &Doorbell,
) -> Result<(&'a Page, usize), &'static str> {
    let (page, dpi) = register.push_page.ok_or("the context has no page of push buffers")?;
    let number = register.offset / REGISTER_BYTES;
    if doorbell.dpi != dpi {
        Err("its DPI is not that of the page of push buffers")
    } else if !register.offset.is_multiple_of(REGISTER_BYTES) || !PUSH_REGISTERS.contains(&number) {
        Err("its register belongs to no push buffer")
    } else {
        Ok((page, (number - 1) * PUSH_BUFFER_BYTES))
    }
}

/// The NIC may use either copy of a pushed WQE, so the two must agree.
fn check_push(qp: &mut Qp, register: &Register, doorbell: &Doorbell) -> Result<(), &'static str> {
    let start = qp.send_queue.push_start.take().ok_or("no push has been started")?;
    let (page, offset) = push_buffer(register, doorbell)?;
    let in_ring = qp.send_queue.bytes(start);
    let mut pushed = vec![0; in_ring.len()];
    let same = page.read(offset, &mut pushed).is_ok() && pushed == in_ring;
    same.then_some(()).ok_or("the push buffer differs from the WQE in the ring")
}
