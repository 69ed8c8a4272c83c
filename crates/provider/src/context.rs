//! A context, and the objects that the program has made on it.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use bnxt_re::resource::{self, qp_control::Qp};
use libc::{pthread_cond_t, pthread_mutex_t};
use parking_lot::Mutex;

use crate::c::ibv_context;
use crate::libibverbs::Libibverbs;

#[repr(C)]
pub struct Context {
    pub ibv: ibv_context,
    pub state: State,
}

pub struct State {
    pub resources: Arc<resource::context::Context>,
    pub library: &'static Libibverbs,
    /// By address. A program may close the context without destroying them.
    objects: Mutex<HashMap<usize, Entry>>,
    objects_made: AtomicU64,
}

struct Entry {
    /// Higher than those of the objects that it was made with.
    serial: u64,
    free: unsafe fn(usize),
    qp: Weak<Qp<()>>,
}

impl Context {
    /// # Safety
    /// The context must be open, and stay so.
    pub unsafe fn state<'a>(context: *mut ibv_context) -> &'a State {
        // SAFETY: every context of this provider is a `Context`.
        unsafe { &(*context.cast::<Self>()).state }
    }
}

/// What C sees, followed by what it does not.
///
/// C and libibverbs write to `c` as they please, so no reference ever covers the whole.
#[repr(C)]
pub struct Wrapper<C, S> {
    c: C,
    state: S,
}

impl<C, S> Wrapper<C, S> {
    /// Memory for an object that must tell the kernel its address before it exists.
    pub fn reserve() -> Box<MaybeUninit<Self>> {
        Box::new_uninit()
    }

    /// # Safety
    /// `object` must be one of this type, and not be destroyed meanwhile.
    #[inline(always)]
    pub unsafe fn state<'a>(object: *mut C) -> &'a S {
        // SAFETY: passed on to the caller.
        unsafe { &(*object.cast::<Self>()).state }
    }

    unsafe fn free(address: usize) {
        // SAFETY: `adopt_at` leaked this box.
        drop(unsafe { Box::from_raw(std::ptr::with_exposed_provenance_mut::<Self>(address)) });
    }
}

/// What the kernel is to put in the events of the object that will be at `place`.
pub fn user_handle<T>(place: &MaybeUninit<T>) -> u64 {
    place.as_ptr().expose_provenance() as u64
}

impl State {
    pub fn new(resources: Arc<resource::context::Context>, library: &'static Libibverbs) -> Self {
        Self { resources, library, objects: Mutex::default(), objects_made: 0.into() }
    }

    /// Hands a new object to C.
    pub fn adopt<C, S>(&self, c: C, state: S) -> *mut C {
        self.adopt_at(Wrapper::reserve(), c, state)
    }

    pub fn adopt_at<C, S>(&self, place: Box<MaybeUninit<Wrapper<C, S>>>, c: C, state: S) -> *mut C {
        let object = Box::into_raw(Box::write(place, Wrapper { c, state }));
        let serial = self.objects_made.fetch_add(1, Ordering::Relaxed);
        let entry = Entry { serial, free: Wrapper::<C, S>::free, qp: Weak::new() };
        self.objects.lock().insert(object.expose_provenance(), entry);
        object.cast()
    }

    /// Notes that `object` is a QP, which must flush if the device goes away.
    pub fn watch<C>(&self, object: *mut C, qp: &Arc<Qp<()>>) {
        self.objects.lock().entry(object.addr()).and_modify(|entry| entry.qp = Arc::downgrade(qp));
    }

    /// Visits the QPs under the table's lock, so that none outlives its destroy and its domain.
    pub fn for_each_qp(&self, visit: impl Fn(&Qp<()>)) {
        self.objects
            .lock()
            .values()
            .filter_map(|entry| entry.qp.upgrade())
            .for_each(|qp| visit(&qp));
    }

    /// Frees an object that the kernel has destroyed.
    ///
    /// # Safety
    /// Nothing may use it afterwards.
    pub unsafe fn release<C>(&self, object: *mut C) {
        let entry = self.objects.lock().remove(&object.addr());
        if let Some(Entry { free, .. }) = entry {
            // SAFETY: passed on to the caller.
            unsafe { free(object.addr()) };
        }
    }
}

impl Drop for State {
    /// Destroys what the program has left, newest first, so that each goes before its parents.
    fn drop(&mut self) {
        let mut left: Vec<_> = self.objects.get_mut().drain().collect();
        left.sort_unstable_by_key(|(_, entry)| Reverse(entry.serial));
        for (address, entry) in left {
            // SAFETY: objects do not outlive their context.
            unsafe { (entry.free)(address) };
        }
    }
}

/// Waits, as verbs promises, until the program has acknowledged each event that it was given.
///
/// # Safety
/// The pointers must be to the fields of one live object.
pub unsafe fn await_acknowledgements(
    mutex: *mut pthread_mutex_t,
    cond: *mut pthread_cond_t,
    acknowledged: *const u32,
    reported: u32,
) {
    // SAFETY: passed on to the caller. The count changes only under the mutex.
    unsafe {
        libc::pthread_mutex_lock(mutex);
        while (reported.wrapping_sub(acknowledged.read_volatile()) as i32) > 0 && reported != 0 {
            libc::pthread_cond_wait(cond, mutex);
        }
        libc::pthread_mutex_unlock(mutex);
    }
}
