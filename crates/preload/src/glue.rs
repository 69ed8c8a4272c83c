//! What a replacement for a C function needs: the definition that it hides, and errno.
#![expect(unsafe_code, reason = "finds C functions and sets errno")]

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::{io, ptr};

use crate::old_glibc;

/// The definition of a function that ours hides. It is found when the shim is loaded, or on an
/// earlier use: `dlsym` would clear the program's `dlerror`, and is not safe in a signal handler or
/// in a sanitizer's symbolizer.
pub struct Hidden {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Hidden {
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("the name must end in a NUL");
        };
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    pub fn address(&self) -> *mut c_void {
        let known = self.address.load(Relaxed);
        let address = if known.is_null() { self.find() } else { known };
        assert!(!address.is_null(), "the C library has no {:?}", self.name);
        address
    }

    /// Searches for it. Null if there is none.
    #[cold]
    pub fn find(&self) -> *mut c_void {
        // Programs built against an old glibc call `__xstat` and its kin, which a new glibc
        // offers only under their first versions.
        const VERSIONS: [&CStr; 3] = [c"GLIBC_2.2.5", c"GLIBC_2.4", c"GLIBC_2.17"];
        let name = self.name.as_ptr();
        // SAFETY: the name is a C string.
        let mut address = unsafe { libc::dlsym(libc::RTLD_NEXT, name) };
        for version in VERSIONS {
            if address.is_null() {
                // SAFETY: so is the version.
                address = unsafe { libc::dlvsym(libc::RTLD_NEXT, name, version.as_ptr()) };
            }
        }
        if address.is_null() {
            address = old_glibc::substitute(self.name);
        }
        // SAFETY: it only takes back the error of a failed search.
        unsafe { libc::dlerror() };
        self.address.store(address, Relaxed);
        address
    }
}

/// Defines C functions of one type under each of several names. In the body, `$next` is the
/// definition that is hidden, and the caller has kept the C function's contract.
macro_rules! interpose {
    ($(fn $($name:ident)|+ ($($arguments:tt)*) -> $result:ty = |$next:ident| $body:expr;)+) => {
        $(interpose!(@each $($name)+; ($($arguments)*) $result, $next, $body);)+
    };
    (@each $($name:ident)+; $arguments:tt $result:ty, $next:ident, $body:expr) => {
        $(interpose!(@one $name $arguments $result, $next, $body);)+
    };
    (@one $name:ident ($($argument:ident: $type:ty),*) $result:ty, $next:ident, $body:expr) => {
        // `pthread_cancel` unwinds out of some of them. A panic never does: see `Process`.
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            type Next = unsafe extern "C-unwind" fn($($type),*) -> $result;
            static HIDDEN: $crate::glue::Hidden =
                $crate::glue::Hidden::new(concat!(stringify!($name), "\0"));
            #[used]
            #[unsafe(link_section = ".init_array")]
            static ON_LOAD: extern "C" fn() = {
                extern "C" fn on_load() {
                    HIDDEN.find();
                }
                on_load
            };
            // SAFETY: the hidden function has this type. The body passes the caller's arguments
            // on, or uses them as that function would.
            unsafe {
                let $next = std::mem::transmute::<*mut std::ffi::c_void, Next>(HIDDEN.address());
                $body
            }
        }
    };
}
pub(crate) use interpose;

/// What a C function returns on failure.
pub trait Failure {
    const FAILURE: Self;
}

impl Failure for c_int {
    const FAILURE: Self = -1;
}

impl Failure for isize {
    const FAILURE: Self = -1;
}

impl<T> Failure for *mut T {
    const FAILURE: Self = ptr::null_mut();
}

/// Turns a result into C's convention.
pub fn to_c<T: Failure>(result: io::Result<T>) -> T {
    result.unwrap_or_else(|error| {
        set_errno(&error);
        T::FAILURE
    })
}

pub fn set_errno(error: &io::Error) {
    let errno = error.raw_os_error().unwrap_or(match error.kind() {
        io::ErrorKind::NotFound => libc::ENOENT,
        _ => libc::EIO,
    });
    // SAFETY: each thread has its errno.
    unsafe { *libc::__errno_location() = errno };
}

pub fn errno(code: c_int) -> io::Error {
    io::Error::from_raw_os_error(code)
}
