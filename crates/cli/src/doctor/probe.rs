//! Asks the real libibverbs which provider it picks. This runs in a process of its own, since it
//! loads every provider, reads a private struct, and is answered in part on standard error.
#![expect(unsafe_code, reason = "calls libibverbs")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{iter, ptr};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::libraries;

pub const COMMAND: &str = "probe-libibverbs";
/// The process is killed after this long.
const PATIENCE_SECONDS: u32 = 60;

#[derive(clap::Args)]
pub struct Arguments {
    devices: Vec<String>,
}

/// The last line on standard output.
#[derive(Serialize, Deserialize)]
pub enum Answer {
    NotLoaded(String),
    Loaded { file: PathBuf, picks: Vec<Pick> },
}

/// The provider that has taken a device.
#[derive(Serialize, Deserialize)]
pub struct Pick {
    pub device: String,
    /// The provider's name for itself.
    pub name: String,
    pub file: PathBuf,
    pub open_error: Option<String>,
}

/// The start of `verbs_device`, which is the same from rdma-core 34 on.
#[repr(C)]
struct VerbsDevice {
    ibv_device: [u8; 664],
    /// `verbs_device_ops` starts with the provider's name.
    ops: *const *const c_char,
}

type Device = *const VerbsDevice;

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    // SAFETY: it takes a number.
    unsafe { libc::alarm(PATIENCE_SECONDS) };
    let answer = match Library::load(c"libibverbs.so.1") {
        Ok(library) => ask(&library, &arguments.devices)?,
        Err(why) => Answer::NotLoaded(why),
    };
    writeln!(io::stdout(), "\n{}", serde_json::to_string(&answer)?)?;
    Ok(ExitCode::SUCCESS)
}

fn ask(library: &Library, wanted: &[String]) -> Result<Answer> {
    // SAFETY: these are the functions' types in verbs.h.
    let (list, name_of, open) = unsafe {
        (
            library
                .get::<unsafe extern "C" fn(*mut c_int) -> *const Device>(c"ibv_get_device_list")?,
            library.get::<unsafe extern "C" fn(Device) -> *const c_char>(c"ibv_get_device_name")?,
            library.get::<unsafe extern "C" fn(Device) -> *mut c_void>(c"ibv_open_device")?,
        )
    };
    // SAFETY: the list is null or ends with null. Nothing is freed, as the process is about to end.
    let picks = unsafe {
        let first = Some(list(ptr::null_mut())).filter(|list| !list.is_null());
        iter::successors(first, |entry| Some(entry.wrapping_add(1)))
            .map(|entry| *entry)
            .take_while(|device| !device.is_null())
            .filter(|&device| wanted.contains(&text(name_of(device))))
            .map(|device| Pick {
                device: text(name_of(device)),
                name: text(*(*device).ops),
                file: file_at((*(*device).ops).cast()),
                open_error: (open(device).is_null())
                    .then(|| io::Error::last_os_error().to_string()),
            })
            .collect()
    };
    // Now that it cannot sway the picks, let our provider say if it does not know this library.
    if let Ok(provider) = libraries::provider_file() {
        let path = CString::new(provider.into_os_string().into_encoded_bytes())?;
        _ = Library::load(&path).inspect_err(|why| eprintln!("{why}"));
    }
    let file = file_at(list as *const c_void);
    Ok(Answer::Loaded { file, picks })
}

struct Library(*mut c_void);

impl Library {
    fn load(name: &CStr) -> Result<Self, String> {
        // SAFETY: the name is a C string, and so is the error after a failure.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
            let library = (!handle.is_null()).then_some(Self(handle));
            library.ok_or_else(|| text(libc::dlerror()))
        }
    }

    /// # Safety
    /// `F` must be the type of a pointer to that function.
    unsafe fn get<F>(&self, name: &CStr) -> Result<F> {
        // SAFETY: the handle is open, and the name is a C string.
        let address = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        ensure!(!address.is_null(), "libibverbs has no {name:?}");
        // SAFETY: passed on to the caller.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }
}

/// # Safety
/// `string` must be a C string.
unsafe fn text(string: *const c_char) -> String {
    // SAFETY: passed on to the caller.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into()
}

/// The real name of the shared object that has `address`.
fn file_at(address: *const c_void) -> PathBuf {
    // SAFETY: zero is a valid `Dl_info`, and on success its file name is a C string.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &raw mut info) != 0).then(|| text(info.dli_fname))
    };
    let name = name.unwrap_or_default();
    Path::new(&name).canonicalize().unwrap_or(name.into())
}
