//! The function with its I/O: the link's socket, the interrupts' eventfds and the clock.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;

use crate::cable::Cable;
use crate::function::Function;
use crate::port::MAX_FRAME_BYTES;

/// Frames taken before any is answered. One acknowledgement then covers several.
const BATCH: usize = 16;

pub struct Device {
    pub function: Function,
    /// Without one, the link is always up and leads nowhere.
    pub cable: Option<Cable>,
    /// By MSI-X vector.
    pub interrupts: BTreeMap<u32, File>,
    pub explain: bool,
}

/// What would give a device more to do.
#[derive(Clone, Default)]
pub struct Wait {
    pub deadline: Option<Instant>,
    pub socket: Option<Arc<OwnedFd>>,
    pub for_room: bool,
}

impl Wait {
    /// Whether a thread that waits for `self` also wakes for all of `other`.
    pub fn covers(&self, other: &Self) -> bool {
        let socket = |wait: &Self| wait.socket.as_ref().map(Arc::as_ptr);
        other.deadline.is_none_or(|other| self.deadline.is_some_and(|own| own <= other))
            && socket(self) == socket(other)
            && self.for_room >= other.for_room
    }
}

impl Device {
    /// Follows the other end's coming and going, and takes the frames that it has sent.
    pub fn receive(&mut self) -> Result<()> {
        let Some(cable) = &mut self.cable else {
            return Ok(());
        };
        let (now, mut buffer) = (Instant::now(), [0; MAX_FRAME_BYTES]);
        for _ in 0..BATCH {
            let Some(frame) = cable.receive(&mut buffer) else { break };
            self.function.receive(frame, now);
        }
        if !self.function.port.is_forced_down {
            cable.plug_in()?;
        }
        self.function.port.has_carrier = cable.is_joined();
        Ok(())
    }

    /// Does one round of the function's work, and passes on what comes of it.
    pub fn run(&mut self) -> Wait {
        let now = Instant::now();
        let mut has_more = self.function.run(now);
        let outgoing = self.function.outgoing();
        while let Some(frame) = outgoing.front()
            && self.cable.as_ref().is_none_or(|cable| cable.send(frame))
        {
            outgoing.pop_front();
            has_more = true;
        }
        let for_room = !outgoing.is_empty();

        let raised = self.function.take_interrupts();
        for (_, mut eventfd) in
            self.interrupts.iter().filter(|(vector, _)| raised >> *vector & 1 != 0)
        {
            _ = eventfd.write(&1u64.to_ne_bytes());
        }
        for line in self.function.take_explanations().iter().filter(|_| self.explain) {
            _ = io::stderr().write_all(format!("bnxt-re: {line}\n").as_bytes());
        }

        if let Some(cable) = &mut self.cable {
            if self.function.port.is_forced_down {
                cable.unplug();
                self.function.port.has_carrier = false;
            } else {
                // It has yet to be plugged in again.
                has_more |= cable.socket().is_none();
            }
        }
        Wait {
            deadline: if has_more { Some(now) } else { self.function.deadline() },
            socket: self.cable.as_ref().and_then(Cable::socket).cloned(),
            for_room,
        }
    }
}
