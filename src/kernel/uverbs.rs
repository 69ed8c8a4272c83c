//! Carries commands to a uverbs node: by ioctl, or by `write` where the kernel is older.
#![expect(unsafe_code, reason = "commands carry pointers")]

use std::io;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::boundary::DeviceFile;
use super::call::Call;
use super::linux::page_size;
use super::pages::Page;
use crate::abi::ioctl::{DRIVER_NAMESPACE, Method, invoke_write};
use crate::abi::uverbs::{CommandHeader, ExtendedHeader, command};
use crate::error::{Error, Result};

/// A struct that the kernel fills.
pub trait Reply: FromBytes + IntoBytes {}
impl<T: FromBytes + IntoBytes> Reply for T {}

/// A struct that the kernel reads.
pub trait Request: IntoBytes + Immutable {}
impl<T: IntoBytes + Immutable + ?Sized> Request for T {}

/// An open uverbs node. It knows no driver but by its id.
pub struct Uverbs {
    file: Box<dyn DeviceFile>,
    driver_id: u32,
    by_ioctl: bool,
}

impl Uverbs {
    pub fn new(file: Box<dyn DeviceFile>, driver_id: u32) -> Self {
        // A kernel that has the method finds this command too short; others do not get that far.
        let mut probe = Call::new(invoke_write::METHOD)
            .constant(invoke_write::COMMAND, command::QUERY_DEVICE.into());
        // SAFETY: the call holds no address.
        let answer = unsafe { file.ioctl(probe.argument(driver_id)) };
        let by_ioctl = answer.is_err_and(|error| error.raw_os_error() == Some(libc::ENOSPC));
        Self { file, driver_id, by_ioctl }
    }

    pub fn file(&self) -> &dyn DeviceFile {
        &*self.file
    }

    pub fn map_page(&self, verb: &'static str, offset: u64, writable: bool) -> Result<Page> {
        self.file.map(offset, page_size(), writable).map(Page::from).map_err(Error::kernel(verb))
    }

    /// Makes the call, and returns the handle of what it created, if anything.
    ///
    /// # Safety
    /// Addresses inside the inputs must be valid for what the method does with them.
    pub(crate) unsafe fn call(&self, verb: &'static str, mut call: Call<'_>) -> Result<u32> {
        // SAFETY: the call borrows its attributes; the caller vouches for the rest.
        unsafe { self.file.ioctl(call.argument(self.driver_id)) }.map_err(Error::kernel(verb))?;
        Ok(call.created())
    }

    /// Issues a command and returns the shared and the driver's part of the reply.
    /// What a kernel does not fill stays zero.
    ///
    /// # Safety
    /// Addresses in the request must be valid for as long as the kernel and the device use them.
    pub unsafe fn execute<R: Reply, D: Reply>(
        &self,
        verb: &'static str,
        command: u32,
        request: &(impl Request + ?Sized),
        driver_request: &impl Request,
    ) -> Result<(R, D)> {
        let mut replies = (R::new_zeroed(), D::new_zeroed());
        let requests = [request.as_bytes(), driver_request.as_bytes()];
        let room = [replies.0.as_mut_bytes(), replies.1.as_mut_bytes()];
        // SAFETY: passed on to the caller.
        let outcome = unsafe { self.exchange(command, requests, room) };
        tracing::debug!(verb, ?outcome);
        outcome.map(|()| replies).map_err(Error::kernel(verb))
    }

    /// Issues a command that has no driver's part and holds no address.
    pub(super) fn plain<R: Reply>(
        &self,
        verb: &'static str,
        command: u32,
        request: &(impl Request + ?Sized),
    ) -> Result<R> {
        // SAFETY: the callers, in `commands` and `object`, pass no address.
        unsafe { self.execute(verb, command, request, &()) }.map(|(reply, ())| reply)
    }

    /// Destroys one of the driver's own objects.
    pub(super) fn destroy_by_method(&self, destroy: Method, handle: u32) -> Result<()> {
        let call = Call::new(destroy).object(DRIVER_NAMESPACE, handle);
        // SAFETY: the call holds no address.
        unsafe { self.call("release_page", call) }.map(drop)
    }

    unsafe fn exchange(
        &self,
        command: u32,
        requests: [&[u8]; 2],
        [reply, driver_reply]: [&mut [u8]; 2],
    ) -> io::Result<()> {
        let file = self.file();
        // In Linux 6.16 and 7.3, GET_CONTEXT takes INVOKE_WRITE's command attribute for a list of
        // descriptors, and fails.
        if self.by_ioctl && command != command::GET_CONTEXT {
            let mut call = Call::new(invoke_write::METHOD)
                .constant(invoke_write::COMMAND, command.into())
                .input(invoke_write::CORE_IN, requests[0])
                .output(invoke_write::CORE_OUT, reply)
                .input(invoke_write::DRIVER_IN, requests[1])
                .output(invoke_write::DRIVER_OUT, driver_reply);
            // SAFETY: passed on to the caller.
            return unsafe { file.ioctl(call.argument(self.driver_id)) };
        }
        let mut joined = vec![0; reply.len() + driver_reply.len()];
        let message = frame(command, requests, &mut joined, reply.len());
        // SAFETY: the message points at `joined`; the caller vouches for the rest.
        unsafe { file.write(&message) }?;
        let (first, second) = joined.split_at(reply.len());
        reply.copy_from_slice(first);
        driver_reply.copy_from_slice(second);
        Ok(())
    }
}

/// Lays a command out for `write`. The driver's part of `replies` starts at `split`.
fn frame(command: u32, requests: [&[u8]; 2], replies: &mut [u8], split: usize) -> Vec<u8> {
    let response = if replies.is_empty() { 0 } else { replies.as_mut_ptr().expose_provenance() };
    let response = response as u64;
    let mut body = requests.concat();
    if command & command::EXTENDED != 0 {
        let words = |bytes: usize| (bytes / 8) as u16;
        let header =
            CommandHeader { command, in_words: words(requests[0].len()), out_words: words(split) };
        let extended = ExtendedHeader {
            response,
            provider_in_words: words(requests[1].len()),
            provider_out_words: words(replies.len() - split),
            reserved: 0,
        };
        return [header.as_bytes(), extended.as_bytes(), &body].concat();
    }
    if !replies.is_empty() {
        body[..size_of::<u64>()].copy_from_slice(response.as_bytes());
    }
    let words = |bytes: usize| (bytes / 4) as u16;
    let in_words = words(size_of::<CommandHeader>() + body.len());
    [CommandHeader { command, in_words, out_words: words(replies.len()) }.as_bytes(), &body]
        .concat()
}
