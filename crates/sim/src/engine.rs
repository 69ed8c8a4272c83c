//! Who does the adapter's work, and when.
//!
//! The thread that rings a doorbell, sends a command or polls an empty CQ does it on the spot.
//! The adapter's own thread sleeps, and takes what is left: timers, and frames from other
//! processes that nobody is polling for.
#![expect(unsafe_code, reason = "calls pthread_sigmask")]

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, process, ptr};

use parking_lot::Mutex;

use crate::device::Device;
use crate::link::{LIVENESS_PERIOD, Station};
use crate::os::uncancellable;

/// While a poller takes the frames, the thread looks in this often and costs senders nothing.
const NAP: Duration = Duration::from_millis(1);
/// Stands for no deadline.
const NO_DEADLINE: Duration = Duration::from_secs(24 * 60 * 60);
/// A poller that has left a frame lying this long is waiting for something else.
const POLLER_GRACE: Duration = Duration::from_micros(100);
/// How long the thread then listens, whoever polls.
const LISTEN_PERIOD: Duration = Duration::from_millis(100);
/// A peer that never stops sending must not keep a poller from its completions.
const SHARED_ROUNDS: usize = 16;
/// A poller offers its processor after this many polls that find no work, which outlast a round trip.
const POLLS_PER_YIELD: u32 = 192;

struct State {
    device: Device,
    /// When the thread wakes by itself, and whether frames wake it sooner.
    asleep: Option<(Instant, bool)>,
    /// When there is next work that no doorbell, command or frame brings.
    deadline: Option<Instant>,
    last_poll: Option<Instant>,
    listen_until: Instant,
    stopping: bool,
}

struct Shared {
    state: Mutex<State>,
    station: Arc<Station>,
    /// Frames may come from other adapters.
    has_peers: bool,
    idle_polls: AtomicU32,
}

impl Shared {
    /// Works until nothing is left, and sees to it that the thread wakes for what comes later.
    fn work(&self, state: &mut State, now: Instant) {
        let mut rounds = if self.has_peers { SHARED_ROUNDS } else { usize::MAX };
        // Time stands still, or short RNR timers could run out for ever with the lock held.
        while rounds > 0 && state.device.run(now) && self.station.has_work() {
            rounds -= 1;
        }
        state.device.publish_counters();
        let armed = self.has_peers && state.device.has_armed_cqs() && !state.device.is_paused;
        // Only a later try finds out that the peer whose ring is full has died.
        let retry = state.device.is_held_back().then(|| now + LIVENESS_PERIOD);
        state.deadline = state.device.deadline().into_iter().chain(retry).min();
        if let Some((until, listening)) = state.asleep
            && (state.deadline.is_some_and(|deadline| deadline < until) || armed && !listening)
        {
            state.asleep = None;
            self.station.wake();
        }
    }

    fn serve(&self) {
        loop {
            let mut state = self.state.lock();
            if state.stopping {
                return;
            }
            let napped = state.asleep.take().is_some_and(|(_, listening)| !listening);
            if napped
                && self.station.has_work()
                && state.last_poll.is_some_and(|at| at.elapsed() > POLLER_GRACE)
            {
                state.listen_until = Instant::now() + LISTEN_PERIOD;
            }
            let now = Instant::now();
            state.device.refill_event_files(now);
            self.work(&mut state, now);
            let (until, listening) = self.plan_sleep(&state, now);
            state.asleep = Some((until, listening));
            drop(state);
            if listening { self.station.wait(Some(until)) } else { self.station.nap(until) }
        }
    }

    fn plan_sleep(&self, state: &State, now: Instant) -> (Instant, bool) {
        let device = &state.device;
        let mut deadline = device.deadline().unwrap_or(now + NO_DEADLINE);
        if !self.has_peers || device.is_paused {
            return (deadline, false);
        }
        let polled = state.last_poll.is_some_and(|at| now < at + NAP);
        let listening = !polled || now < state.listen_until || device.has_armed_cqs();
        if !listening {
            deadline = deadline.min(now + NAP);
        } else if device.is_held_back() {
            deadline = deadline.min(now + LIVENESS_PERIOD);
        } else if now < state.listen_until {
            deadline = deadline.min(state.listen_until);
        }
        (deadline, listening)
    }
}

/// A device with its lock and its thread, which ends when this is dropped.
pub struct Engine {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    /// The process that the thread runs in.
    process: u32,
}

impl Engine {
    pub fn start(device: Device, has_peers: bool) -> io::Result<Self> {
        let station = device.link.station.clone();
        let state = State {
            device,
            asleep: None,
            deadline: None,
            last_poll: None,
            listen_until: Instant::now(),
            stopping: false,
        };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            station,
            has_peers,
            idle_polls: AtomicU32::new(0),
        });
        let served = shared.clone();
        let thread = spawn("bnxt-re-sim", move || served.serve())?;
        Ok(Self { shared, thread: Some(thread), process: process::id() })
    }

    /// Runs `change`, and then the work that it has caused.
    pub fn with<T>(&self, change: impl FnOnce(&mut Device) -> T) -> T {
        uncancellable(|| {
            let mut state = self.shared.state.lock();
            // Whoever has just changed an interface finds its device changed too.
            state.device.follow_netdevs();
            let result = change(&mut state.device);
            self.shared.work(&mut state, Instant::now());
            result
        })
    }

    /// Lends the adapter a thread that has found its CQ empty.
    pub fn idle(&self) {
        let shared = &*self.shared;
        let had_work = shared.station.has_work();
        if let Some(mut state) = shared.state.try_lock() {
            let now = *state.last_poll.insert(Instant::now());
            if had_work || state.deadline.is_some_and(|deadline| deadline <= now) {
                uncancellable(|| shared.work(&mut state, now));
            }
        }
        let polls = if had_work { 0 } else { shared.idle_polls.load(Relaxed).wrapping_add(1) };
        shared.idle_polls.store(polls, Relaxed);
        if !had_work && polls.is_multiple_of(POLLS_PER_YIELD) {
            thread::yield_now();
        }
    }

    /// Waits for the round of work that another thread may be in. It gives up after a while, as a
    /// signal handler may have interrupted that very round.
    pub fn finish_round(&self) {
        const TRIES: usize = 100;
        for _ in (0..TRIES).take_while(|_| self.shared.state.is_locked()) {
            uncancellable(|| thread::sleep(NAP));
        }
    }

    /// Whether this is a forked child's copy.
    pub fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    /// Makes the thread think again about how to sleep.
    pub fn wake(&self) {
        self.shared.station.wake();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            if self.is_inherited() {
                return std::mem::forget(thread);
            }
            self.shared.state.lock().stopping = true;
            self.wake();
            _ = thread.join();
        }
    }
}

/// Starts a thread with all signals blocked, so that it takes none of the program's.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = thread::Builder::new().name(name.into()).spawn(|| uncancellable(body));
    // SAFETY: the call above has filled the set.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    result
}
