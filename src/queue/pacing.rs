//! Doorbell pacing: holding back while the NIC's doorbell FIFO is too full.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::abi::driver::{PacingData, alloc_page};
use crate::error::Result;
use crate::kernel::pages::Page;
use crate::kernel::uverbs::Uverbs;

const LONGEST_PAUSE_MICROS: u32 = 128;
/// A FIFO that stays full this long belongs to a device whose register is stuck.
const PATIENCE: Duration = Duration::from_millis(500);

pub struct Pacing {
    data: Page,
    registers: Page,
    uverbs: Arc<Uverbs>,
    /// Unloading the driver leaves `dev_err_state` clear, and the register at "no room".
    removed: AtomicBool,
}

macro_rules! setting {
    ($pacing:ident.$field:ident) => {
        $pacing.data.read(offset_of!(PacingData, $field))
    };
}

impl Pacing {
    pub fn new(uverbs: &Arc<Uverbs>) -> Result<Self> {
        let (data, _) = uverbs.alloc_page("open_device", alloc_page::TYPE_PACING_DATA)?;
        let (registers, _) = uverbs.alloc_page("open_device", alloc_page::TYPE_PACING_REGISTERS)?;
        Ok(Self { data, registers, uverbs: uverbs.clone(), removed: false.into() })
    }

    /// Where the kernel says how many of 65,536 doorbells should look at the FIFO first.
    pub fn odds(&self) -> *const u32 {
        self.data.at(offset_of!(PacingData, do_pacing))
    }

    fn occupancy(&self) -> u32 {
        let register = self.registers.read(setting!(self.register_offset) as usize);
        let room = register & setting!(self.fifo_room_mask);
        setting!(self.fifo_max_depth)
            .saturating_sub(room.wrapping_shr(setting!(self.fifo_room_shift)))
    }

    /// If `dice` falls under the odds, waits for room with a random back-off.
    pub fn wait(&self, dice: u32) {
        if dice >= setting!(self.do_pacing) {
            return;
        }
        let (mut started, mut window) = (None, 1);
        while setting!(self.dev_err_state) == 0 && !self.removed.load(Ordering::Relaxed) {
            let occupancy = self.occupancy();
            if occupancy <= setting!(self.pacing_threshold) {
                return;
            }
            let waited = started.get_or_insert_with(Instant::now).elapsed();
            if waited > PATIENCE {
                return;
            }
            if window == 1 && occupancy == setting!(self.fifo_max_depth) {
                self.removed.store(self.uverbs.is_removed(), Ordering::Relaxed);
            }
            if (1..occupancy).contains(&setting!(self.alarm_threshold)) {
                // The alarm is advice. If it is lost, waiting is still right.
                let _ = self.uverbs.raise_pacing_alarm();
            }
            let jitter = waited.subsec_nanos().wrapping_add(dice) % window;
            spin_for(Duration::from_micros(jitter.into()));
            window = (window * 2).min(LONGEST_PAUSE_MICROS);
        }
    }
}

/// Sleeping would take far longer than the FIFO takes to drain.
fn spin_for(pause: Duration) {
    let start = Instant::now();
    while start.elapsed() < pause {
        std::hint::spin_loop();
    }
}
