//! The library, its devices and their contexts.

use std::ffi::{CStr, c_int};
use std::path::{Path, PathBuf};
use std::{io, iter, ptr};

use anyhow::{Context as _, Result};
use bnxt_re_ibverbs::library::{Library, file_at};
use bnxt_re_ibverbs::private::{verbs_device, verbs_device_ops};
use bnxt_re_ibverbs::{ibv_context, ibv_pd};

/// Calls a function of libibverbs, given its name and its type in `verbs.h`.
macro_rules! call {
    ($library:expr, $name:literal, fn($($type:ty),*) -> $result:ty $(, $argument:expr)*) => {
        $library.function::<unsafe extern "C" fn($($type),*) -> $result>($name)?($($argument),*)
    };
}
pub(super) use call;

/// The result of a verb that gives null and sets errno when it fails.
pub(super) fn made<T>(verb: &str, object: *mut T) -> Result<*mut T> {
    let error = io::Error::last_os_error();
    if object.is_null() { Err(error).context(verb.to_owned()) } else { Ok(object) }
}

/// The result of a verb that returns an errno.
pub(super) fn done(verb: &str, errno: c_int) -> Result<()> {
    if errno == 0 {
        Ok(())
    } else {
        Err(io::Error::from_raw_os_error(errno)).context(verb.to_owned())
    }
}

#[derive(Clone, Copy)]
pub struct Libibverbs(Library);

impl Libibverbs {
    /// The error is the loader's.
    pub fn load() -> Result<Self, String> {
        Library::load(Path::new("libibverbs.so.1")).map(Self)
    }

    /// # Safety
    /// `F` must be the type of a pointer to that function.
    pub(super) unsafe fn function<F>(self, name: &CStr) -> Result<F> {
        // SAFETY: passed on to the caller.
        unsafe { self.0.function(name) }.with_context(|| format!("libibverbs has no {name:?}"))
    }

    pub fn file(self) -> Result<PathBuf> {
        // SAFETY: the function is not called, and its address fits a word.
        Ok(file_at(unsafe { self.function(c"ibv_get_device_list") }?).unwrap_or_default())
    }

    pub fn devices(self) -> Result<Vec<Device>> {
        type List = *const *const verbs_device;
        // SAFETY: the list is null or ends with null, and is never freed.
        unsafe {
            let first =
                call!(self, c"ibv_get_device_list", fn(*mut c_int) -> List, ptr::null_mut());
            let entries = iter::successors(Some(first), |entry| Some(entry.wrapping_add(1)));
            let devices = entries.map_while(|entry| entry.as_ref()?.as_ref());
            Ok(devices.map(|raw| Device { library: self, raw }).collect())
        }
    }
}

/// A device that a provider has taken.
pub struct Device {
    library: Libibverbs,
    /// Only the fields up to `ops` are read, which are the same from rdma-core 34 on.
    raw: &'static verbs_device,
}

impl Device {
    pub fn name(&self) -> String {
        // SAFETY: the field holds a C string.
        unsafe { CStr::from_ptr(self.raw.device.name.as_ptr()) }.to_string_lossy().into()
    }

    /// The provider's name for itself, and its file.
    pub fn provider(&self) -> (String, PathBuf) {
        let ops = ptr::with_exposed_provenance::<verbs_device_ops>(self.raw.ops);
        // SAFETY: a provider's table starts with its name, and both last as long as the process.
        let name = unsafe { CStr::from_ptr((*ops).name) };
        (name.to_string_lossy().into(), file_at(name.as_ptr().addr()).unwrap_or_default())
    }

    /// Opens it, and allocates a PD.
    pub fn open(&self) -> Result<Context> {
        let library = self.library;
        // SAFETY: the device is the library's own, and so is the context.
        unsafe {
            let raw =
                call!(library, c"ibv_open_device", fn(&verbs_device) -> *mut ibv_context, self.raw);
            let raw = made("ibv_open_device", raw)?;
            let pd = call!(library, c"ibv_alloc_pd", fn(*mut ibv_context) -> *mut ibv_pd, raw);
            Ok(Context { library, raw, pd: made("ibv_alloc_pd", pd)? })
        }
    }
}

/// An open device with a PD. Neither is ever freed.
pub struct Context {
    pub(super) library: Libibverbs,
    pub(super) raw: *mut ibv_context,
    pub(super) pd: *mut ibv_pd,
}
