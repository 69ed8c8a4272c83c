//! Taking CQEs out of the ring, and moving a CQ to another ring without losing a completion.

use std::time::{Duration, Instant};

use super::Poller;
use crate::abi::hardware::{Cqe, cqe_type};
use crate::cq::backlog::{Backlog, Item};
use crate::cq::commands::flag;
use crate::error::{Error, Result};
use crate::queue::shadow::Held;
use crate::queue::size::Sizer;

const VERB: &str = "resize_cq";
const CUT_OFF_PATIENCE: Duration = Duration::from_secs(2);

impl<T: Held> Poller<T> {
    /// Makes the CQ hold at least `depth` completions.
    pub fn resize(&mut self, sizer: &Sizer, depth: u32) -> Result<()> {
        let size = sizer.cq(VERB, depth)?;
        self.run_commands();
        // An earlier resize may have timed out.
        self.await_cut_off()?;
        let is_completion = |item: &&Item| matches!(item, Item::Cqe(cqe) if cqe.cqe_type() <= cqe_type::RECEIVE_RAW);
        let waiting = self.backlog.iter().filter(is_completion).count() as u64;
        if u64::from(depth) < waiting {
            return Err(Error::limit(
                VERB,
                "cqe, with completions not polled",
                depth.into(),
                waiting,
            ));
        }
        let now = self.ring.size();
        if depth == now.depth || size.entries == now.entries && depth < now.depth {
            return Ok(());
        }
        self.shared.memory.start_resize(VERB, size)?;
        self.resizing_to = Some(size);
        self.await_cut_off()
    }

    /// Saves the ring's CQEs, up to the cut-off CQE if one is due. If that does not come in time,
    /// an ordinary poll finishes the resize whenever it does.
    fn await_cut_off(&mut self) -> Result<()> {
        let start = Instant::now();
        loop {
            self.save_cqes();
            self.note_backlog();
            if self.resizing_to.is_none() {
                return Ok(());
            }
            if start.elapsed() > CUT_OFF_PATIENCE {
                let reason = "no cut-off CQE came in 2 s; a poll finishes the resize once it does";
                return Err(Error::device(VERB, reason));
            }
            self.ring.doorbell().page().idle();
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    /// Moves the CQEs that are waiting to the backlog, and those of the next ring if a cut-off is
    /// among them. One lap holds them all, so a busy device cannot keep this going.
    ///
    /// It raises the flag first, so that no peek finds the CQ empty meanwhile.
    pub(super) fn save_cqes(&mut self) {
        self.take_cqes(|backlog, cqe| backlog.push(Item::Cqe(cqe)));
    }

    /// As [`save_cqes`](Self::save_cqes), but `sort` puts each where it belongs.
    pub(super) fn take_cqes(&mut self, mut sort: impl FnMut(&mut Backlog, Cqe)) {
        self.shared.commands.set(flag::BACKLOG, true);
        let mut left = self.ring.size().entries;
        while let Some(cqe) = self.ring.peek().filter(|_| left > 0) {
            if self.finish_resize(&cqe) {
                left = self.ring.size().entries;
            } else {
                sort(&mut self.backlog, cqe);
                self.ring.advance();
                left -= 1;
            }
        }
    }

    pub(super) fn note_backlog(&self) {
        self.shared.commands.set(flag::BACKLOG, !self.backlog.is_empty());
    }

    /// Moves to the next ring, if the CQE at the head is the cut-off that a resize waits for.
    pub(super) fn finish_resize(&mut self, cqe: &Cqe) -> bool {
        let size = self.resizing_to.take_if(|_| cqe.cqe_type() == cqe_type::CUT_OFF);
        size.map(|size| self.shared.memory.finish_resize(&mut self.ring, size, cqe)).is_some()
    }
}
