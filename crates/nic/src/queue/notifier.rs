//! What lets a CQ or an SRQ raise an event: the driver's ARMENA, and the toggle.

use crate::hsi::doorbell::{Doorbell, TOGGLE_MASK};

pub struct Notifier {
    /// The driver has rung ARMENA since the last event.
    enabled: bool,
    /// An event waits for ARMENA.
    due: bool,
    /// Counts events, so that an arm from before the last is ignored. Absent where the chip has none.
    toggle: Option<u8>,
}

impl Notifier {
    pub fn new(has_toggle: bool) -> Self {
        Self { enabled: false, due: false, toggle: has_toggle.then_some(0) }
    }

    pub fn has_toggle(&self) -> bool {
        self.toggle.is_some()
    }

    /// Whether an arm counts. An event may overtake one, so a stale toggle is no fault.
    pub fn accepts(&self, arm: &Doorbell) -> bool {
        self.toggle.is_none_or(|toggle| toggle == arm.toggle)
    }

    /// Takes an ARMENA doorbell. Returns the toggle of an event that has waited for it.
    pub fn enable(&mut self) -> Option<u8> {
        self.enabled = true;
        if self.due { self.raise() } else { None }
    }

    /// Returns the new event's toggle, unless the event must wait for ARMENA.
    pub fn raise(&mut self) -> Option<u8> {
        self.due = !std::mem::take(&mut self.enabled);
        if self.due {
            return None;
        }
        self.toggle = self.toggle.map(|toggle| (toggle + 1) & TOGGLE_MASK);
        Some(self.toggle.unwrap_or(0))
    }
}
