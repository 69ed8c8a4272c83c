//! Doorbell pacing: holding back while the NIC's doorbell FIFO is too full.

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::kernel::pages::Page;
use crate::kernel::uverbs::Uverbs;

const LONGEST_PAUSE_MICROS: u32 = 128;
/// A FIFO that stays full this long belongs to a device whose register is stuck.
const PATIENCE: Duration = Duration::from_millis(500);

/// In every driver's page, the first word says how many of 65,536 doorbells should look at the FIFO.
const DO_PACING: usize = 0;

/// Where a driver's pacing page has its other words.
pub struct PacingLayout {
    pub pacing_threshold: Setting,
    pub alarm_threshold: Setting,
    pub dev_err_state: Setting,
    pub register_offset: Setting,
    pub fifo_max_depth: Setting,
    pub fifo_room_mask: Setting,
    pub fifo_room_shift: Setting,
}

/// One word of the pacing page.
pub struct Setting {
    pub offset: usize,
    /// What a zero there stands for.
    pub default: u32,
}

impl Setting {
    pub const fn at(offset: usize) -> Self {
        Self { offset, default: 0 }
    }

    fn read(&self, page: &Page) -> u32 {
        NonZero::new(page.read(self.offset)).map_or(self.default, NonZero::get)
    }
}

pub struct Pacing {
    data: Page,
    registers: Page,
    layout: PacingLayout,
    alarm: Box<dyn Fn(&Uverbs) + Send + Sync>,
    uverbs: Arc<Uverbs>,
    /// Unloading the driver leaves `dev_err_state` clear, and the register at "no room".
    removed: AtomicBool,
}

macro_rules! setting {
    ($pacing:ident.$field:ident) => {
        $pacing.layout.$field.read(&$pacing.data)
    };
}

impl Pacing {
    /// `alarm` tells the driver that the FIFO is nearly full. That is advice, so it may fail.
    pub fn new(
        uverbs: &Arc<Uverbs>,
        data: Page,
        registers: Page,
        layout: PacingLayout,
        alarm: impl Fn(&Uverbs) + Send + Sync + 'static,
    ) -> Self {
        let (alarm, uverbs) = (Box::new(alarm), uverbs.clone());
        Self { data, registers, layout, alarm, uverbs, removed: false.into() }
    }

    /// Where the kernel says how many of 65,536 doorbells should look at the FIFO first.
    pub fn do_pacing(&self) -> *const u32 {
        self.data.at(DO_PACING)
    }

    fn occupancy(&self) -> u32 {
        let register = self.registers.read(setting!(self.register_offset) as usize);
        let room = register & setting!(self.fifo_room_mask);
        setting!(self.fifo_max_depth)
            .saturating_sub(room.wrapping_shr(setting!(self.fifo_room_shift)))
    }

    /// If the 16-bit `random` is under `do_pacing`, waits for room with a random back-off.
    pub fn wait(&self, random: u32) {
        if random >= self.data.read(DO_PACING) {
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
                (self.alarm)(&self.uverbs);
            }
            let jitter = waited.subsec_nanos().wrapping_add(random) % window;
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
