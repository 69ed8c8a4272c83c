//! The NIC's way onto the link.

use crate::link::{Destination, Transmitter};
use crate::model::MTU_4096;
use crate::transport::Wire;
use crate::wire::Headers;

pub struct Port {
    pub is_up: bool,
    /// The code of the MTU that a query reports.
    pub active_mtu: u8,
    /// How many packets pass before one is dropped on purpose.
    pub drop_after: Option<u64>,
    pub packets_sent: u64,
    /// A packet has found no room since this was last cleared.
    pub(super) was_full: bool,
    transmitter: Transmitter,
}

impl Port {
    pub fn new(transmitter: Transmitter) -> Self {
        Self {
            is_up: true,
            active_mtu: MTU_4096,
            drop_after: None,
            packets_sent: 0,
            was_full: false,
            transmitter,
        }
    }

    /// Sends a packet whose `length` bytes of payload `fill` writes, unless there is no room now.
    pub fn send_to(
        &mut self,
        to: Destination,
        headers: &Headers,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        if self.is_up && self.drop_after != Some(0) {
            let build = |frame: &mut [u8]| fill(headers.emit(frame, length));
            if self.transmitter.send(to, headers.frame_length(length), build).is_err() {
                self.was_full = true;
                return false;
            }
        }
        self.drop_after = self.drop_after.and_then(|count| count.checked_sub(1));
        self.packets_sent += 1;
        true
    }
}

impl Wire for Port {
    fn send(&mut self, headers: &Headers, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.send_to(Destination::Qp(headers.destination_qp), headers, length, fill)
    }
}
