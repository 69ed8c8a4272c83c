//! Tells ThreadSanitizer that a request happens before its completion or its event.
//!
//! It cannot see that order, which passes through the adapter. One thread that posts and another
//! that polls would seem to race on whatever a `wr_id` leads to.
#![expect(unsafe_code, reason = "calls the sanitizer, and replaces a provider's functions")]

use std::ffi::{c_int, c_void};
use std::mem;
use std::sync::OnceLock;

use bnxt_re_ibverbs::{Function, ibv_context, ibv_cq_ex};

/// How many words before `ibv_context` the public `verbs_context` has `create_cq_ex`.
const CREATE_CQ_EX_WORDS: usize = 15;

/// All requests and completions are ordered through this one object, which the sanitizer knows by
/// its address. It is set only in a program that has the sanitizer.
static ANNOTATIONS: OnceLock<Annotations> = OnceLock::new();

struct Annotations {
    release: extern "C" fn(&Self),
    acquire: extern "C" fn(&Self),
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        // SAFETY: the names are C strings, and the functions take an address.
        let functions = [c"__tsan_release", c"__tsan_acquire"].map(|name| unsafe {
            let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            libc::dlerror();
            mem::transmute::<*mut c_void, Option<extern "C" fn(&Annotations)>>(address)
        });
        if let [Some(release), Some(acquire)] = functions {
            _ = ANNOTATIONS.set(Annotations { release, acquire });
        }
    }
    on_load
};

/// This thread is about to give the adapter a request.
pub fn release() {
    ANNOTATIONS.get().inspect(|it| (it.release)(it));
}

/// This thread has had a completion or an event from the adapter.
pub fn acquire() {
    ANNOTATIONS.get().inspect(|it| (it.acquire)(it));
}

/// Replaces the function in `$entry` by one that calls it and then runs `$after` on its result.
/// Each use serves one function, the first that it meets.
macro_rules! wrap {
    ($entry:expr, ($($name:ident: $type:ty),*) -> $result:ty, $after:expr) => {{
        type Inner = unsafe extern "C" fn($($type),*) -> $result;
        static INNER: OnceLock<Function> = OnceLock::new();
        unsafe extern "C" fn wrapper($($name: $type),*) -> $result {
            // SAFETY: the caller meant these arguments for that function, which has this type.
            let result = unsafe { mem::transmute::<Function, Inner>(*INNER.wait())($($name),*) };
            $after(result);
            result
        }
        let entry: &mut Function = $entry;
        if *entry != 0 && INNER.get_or_init(|| *entry) == entry {
            *entry = (wrapper as *const ()).expose_provenance();
        }
    }};
}

/// Makes each completion that is polled from `context` an [`acquire`].
///
/// # Safety
/// It must be a context that has just been opened.
pub unsafe fn watch_completions(context: *mut ibv_context) {
    if ANNOTATIONS.get().is_none() {
        return;
    }
    // SAFETY: nobody else has the context yet, and it is the end of a `verbs_context`.
    let (poll_cq, create_cq_ex) = unsafe {
        (&mut (*context).ops.poll_cq, &mut *context.cast::<Function>().sub(CREATE_CQ_EX_WORDS))
    };
    wrap!(poll_cq, (cq: usize, room: c_int, wc: usize) -> c_int, |count| (count > 0).then(acquire));
    wrap!(create_cq_ex, (context: usize, attr: usize) -> *mut ibv_cq_ex, watch_extended);
}

fn watch_extended(cq: *mut ibv_cq_ex) {
    // SAFETY: it is null, or a new CQ that nobody else has yet.
    let Some(cq) = (unsafe { cq.as_mut() }) else { return };
    wrap!(&mut cq.start_poll, (cq: usize, attr: usize) -> c_int, |errno| (errno == 0).then(acquire));
    wrap!(&mut cq.next_poll, (cq: usize) -> c_int, |errno| (errno == 0).then(acquire));
}
