//! The counter that makes P7 ignore an arm from before the last event.

use std::sync::Arc;

use super::doorbell::{Doorbell, TOGGLE_MASK};
use crate::page::Page;

/// A queue's toggle. Without a page, the chip has none.
pub struct Toggle {
    pub page: Option<Arc<Page>>,
    value: u8,
}

impl Toggle {
    pub fn new(page: Option<Arc<Page>>) -> Self {
        Self { page, value: 0 }
    }

    pub fn is_current(&self, doorbell: &Doorbell) -> bool {
        self.page.is_none() || doorbell.toggle == self.value
    }

    /// Moves on, before an event is raised.
    pub fn advance(&mut self) {
        let next = (self.value + 1) & TOGGLE_MASK;
        if self
            .page
            .as_ref()
            .is_some_and(|page| page.write(0, &u32::from(next).to_ne_bytes()).is_ok())
        {
            self.value = next;
        }
    }
}
