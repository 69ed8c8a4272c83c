//! Lets stock's empty polls drive the adapter, as our provider's do.
//!
//! Otherwise, with no processor to spare, the adapter's thread waits behind the spinning poller.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use std::{mem, slice};

use bnxt_re_ibverbs::library::{LIBIBVERBS, Library, file_at};
use bnxt_re_ibverbs::{Function, ibv_context, ibv_device};

use crate::exports::{bnxt_re_software_doorbell, doorbells_are_plain};
use crate::glue::{errno, to_c};
use crate::thread_sanitizer;

const STOCK_LIBRARY: &str = "libbnxt_re-rdmav";

type PollCq = unsafe extern "C" fn(*mut c_void, c_int, *mut c_void) -> c_int;
type OpenDevice = unsafe extern "C" fn(*mut ibv_device) -> *mut ibv_context;

static STOCK_POLL_CQ: OnceLock<PollCq> = OnceLock::new();

unsafe extern "C" fn poll_cq(cq: *mut c_void, room: c_int, completions: *mut c_void) -> c_int {
    // SAFETY: the caller meant these arguments for stock's function.
    let poll = || unsafe { STOCK_POLL_CQ.wait()(cq, room, completions) };
    match poll() {
        0 => {
            bnxt_re_software_doorbell(0, 0);
            // That may have taken long, and a program counts on an empty poll being recent.
            poll()
        }
        count => count,
    }
}

fn is_stock(function: Function) -> bool {
    file_at(function).is_some_and(|file| file.to_string_lossy().contains(STOCK_LIBRARY))
}

/// The function that ours hides. `RTLD_NEXT` would miss a libibverbs that was loaded privately, as
/// by Python, and there may be several.
fn real_open_device(device: *mut ibv_device) -> Option<OpenDevice> {
    const NAME: &CStr = c"ibv_open_device";
    let copies = Library::loaded(LIBIBVERBS);
    let owner = copies.iter().find(|&&copy| copies.len() > 1 && lists(copy, device) == Some(true));
    // SAFETY: the function has this type.
    unsafe {
        match owner.or(copies.first()) {
            Some(library) => library.function(NAME),
            None => mem::transmute::<*mut c_void, Option<OpenDevice>>(libc::dlsym(
                libc::RTLD_NEXT,
                NAME.as_ptr(),
            )),
        }
    }
}

/// Whether `device` is in the list of this copy of libibverbs.
fn lists(library: Library, device: *mut ibv_device) -> Option<bool> {
    type List = *mut *mut ibv_device;
    // SAFETY: these are the functions' types, and the list is as long as it says.
    unsafe {
        let get: unsafe extern "C" fn(&mut c_int) -> List =
            library.function(c"ibv_get_device_list")?;
        let free: unsafe extern "C" fn(List) = library.function(c"ibv_free_device_list")?;
        let mut count = 0;
        let list = Some(get(&mut count)).filter(|list| !list.is_null())?;
        let found = slice::from_raw_parts(list, count as usize).contains(&device);
        free(list);
        Some(found)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    let Some(open_device) = real_open_device(device) else {
        return to_c(Err(errno(libc::ENOSYS)));
    };
    // SAFETY: the caller meant the argument for it, nobody else has the new context yet, and its
    // `poll_cq` has this type.
    unsafe {
        let opened = open_device(device);
        if let Some(ibv_context { ops, .. }) = opened.as_mut()
            && is_stock(ops.poll_cq)
            && !doorbells_are_plain()
        {
            STOCK_POLL_CQ.get_or_init(|| mem::transmute::<Function, PollCq>(ops.poll_cq));
            ops.poll_cq = (poll_cq as *const ()).expose_provenance();
        }
        if !opened.is_null() {
            thread_sanitizer::watch_completions(opened);
        }
        opened
    }
}
