//! Lets stock's empty polls drive the adapter, as our provider's do.
//!
//! Otherwise, with no processor to spare, the adapter's thread waits behind the spinning poller.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use std::{mem, ptr};

use crate::exports::{bnxt_re_software_doorbell, doorbells_are_plain};
use crate::glue::{errno, to_c};

const STOCK_LIBRARY: &str = "libbnxt_re-rdmav";

type PollCq = unsafe extern "C" fn(*mut c_void, c_int, *mut c_void) -> c_int;
type OpenDevice = unsafe extern "C" fn(*mut c_void) -> *mut Context;

/// The start of `struct ibv_context`. Programs inline `ibv_poll_cq`, so this can never change.
#[repr(C)]
struct Context {
    device: *mut c_void,
    earlier_operations: [*mut c_void; 11],
    poll_cq: PollCq,
}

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

fn is_stock(function: PollCq) -> bool {
    // SAFETY: zero is valid for every field, and on success the name is a C string.
    unsafe {
        let mut library: libc::Dl_info = mem::zeroed();
        libc::dladdr(function as *const c_void, &raw mut library) != 0
            && CStr::from_ptr(library.dli_fname).to_string_lossy().contains(STOCK_LIBRARY)
    }
}

/// `RTLD_NEXT` would miss a libibverbs that was loaded privately, as by Python.
fn real_open_device() -> Option<OpenDevice> {
    // SAFETY: the names are C strings, the symbol has this type, and the caller's own reference
    // keeps the library loaded.
    unsafe {
        let library =
            libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let name = c"ibv_open_device".as_ptr();
        let Some(library) = ptr::NonNull::new(library) else {
            return mem::transmute::<*mut c_void, Option<OpenDevice>>(libc::dlsym(
                libc::RTLD_NEXT,
                name,
            ));
        };
        let function = libc::dlsym(library.as_ptr(), name);
        libc::dlclose(library.as_ptr());
        mem::transmute::<*mut c_void, Option<OpenDevice>>(function)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_open_device(device: *mut c_void) -> *mut Context {
    let Some(open_device) = real_open_device() else {
        return to_c(Err(errno(libc::ENOSYS)));
    };
    // SAFETY: the caller meant the argument for it, and nobody else has the new context yet.
    unsafe {
        let opened = open_device(device);
        if let Some(context) = opened.as_mut()
            && is_stock(context.poll_cq)
            && !doorbells_are_plain()
        {
            STOCK_POLL_CQ.get_or_init(|| context.poll_cq);
            context.poll_cq = poll_cq;
        }
        opened
    }
}
