//! Shared objects and their functions, found at run time, since nothing here links libibverbs.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

/// What every name of libibverbs contains. A Python wheel brings its own, as
/// `libibverbs-HASH.so.1`, so a process may have several.
pub const LIBIBVERBS: &str = "libibverbs";

/// The provider's one export, an `extern "C" fn()` that registers it with each libibverbs that has
/// been loaded since. A later one does not run the provider's constructor again, so the shim of
/// `bnxt-re run` calls this whenever a libibverbs looks for devices.
pub const REGISTER_SYMBOL: &CStr = c"bnxt_re_rs_register";

/// A shared object, which stays loaded for good.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Library(NonNull<c_void>);

// SAFETY: the loader's handles work on any thread.
unsafe impl Send for Library {}
// SAFETY: likewise.
unsafe impl Sync for Library {}

impl Library {
    /// Loads `name` as a program's dependency is loaded. The error is the loader's.
    pub fn load(name: &Path) -> Result<Self, String> {
        let name = CString::new(name.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: after a failure, the error is a C string.
        let why = || unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into();
        Self::open(&name, libc::RTLD_NOW | libc::RTLD_GLOBAL).ok_or_else(why)
    }

    fn open(name: &CStr, flags: c_int) -> Option<Self> {
        // SAFETY: the name is a C string.
        NonNull::new(unsafe { libc::dlopen(name.as_ptr(), flags) }).map(Self)
    }

    /// The shared objects in this process whose file names contain `part`, oldest first.
    pub fn loaded(part: &str) -> Vec<Self> {
        let open = |name: &CString| Self::open(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        loaded_names(part).iter().filter_map(open).collect()
    }

    /// The function `name`, in its default version.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to that function.
    pub unsafe fn function<F>(self, name: &CStr) -> Option<F> {
        // SAFETY: the handle is open, and the caller vouches for the type.
        unsafe { as_function(libc::dlsym(self.0.as_ptr(), name.as_ptr())) }
    }

    /// The function `name` of libibverbs' provider interface, in the private ABI `abi`.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to that function.
    pub unsafe fn private_function<F>(self, abi: u32, name: &str) -> Option<F> {
        let version = CString::new(format!("IBVERBS_PRIVATE_{abi}")).ok()?;
        let name = CString::new(name).ok()?;
        // SAFETY: the handle is open, and the caller vouches for the type.
        unsafe { as_function(libc::dlvsym(self.0.as_ptr(), name.as_ptr(), version.as_ptr())) }
    }
}

/// The files of the shared objects that [`Library::loaded`] gives.
pub fn loaded_files(part: &str) -> Vec<PathBuf> {
    loaded_names(part).iter().map(|name| path(name).into()).collect()
}

fn loaded_names(part: &str) -> Vec<CString> {
    extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, names: *mut c_void) -> c_int {
        // SAFETY: the loader passes an object with a name, and the vector below.
        unsafe { (*names.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
        0
    }
    let mut names = Vec::<CString>::new();
    // SAFETY: the callback takes its argument for this vector.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut names).cast()) };
    names.retain(|name| {
        path(name).file_name().is_some_and(|it| it.to_string_lossy().contains(part))
    });
    names
}

unsafe fn as_function<F>(address: *mut c_void) -> Option<F> {
    // SAFETY: the caller knows the function's type.
    (!address.is_null()).then(|| unsafe { mem::transmute_copy(&address) })
}

fn path(name: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(name.to_bytes()))
}

/// The file of the shared object that holds `address`, with links followed.
pub fn file_at(address: usize) -> Option<PathBuf> {
    // SAFETY: zero is a valid `Dl_info`, and on success its file name is a C string.
    let name = unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        (libc::dladdr(std::ptr::without_provenance(address), &raw mut info) != 0)
            .then(|| path(CStr::from_ptr(info.dli_fname)))?
    };
    Some(name.canonicalize().unwrap_or(name.into()))
}
