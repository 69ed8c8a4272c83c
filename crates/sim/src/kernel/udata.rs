//! Copying requests from the program, and replies to it.

use zerocopy::{FromBytes, IntoBytes};

use super::errno::{EINVAL, EOPNOTSUPP, Result, require};
use crate::memory::Span;

/// As much of a `T` as `bytes` hold, and then zeros.
pub fn zero_extended<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    let length = bytes.len().min(size_of::<T>());
    value.as_mut_bytes()[..length].copy_from_slice(&bytes[..length]);
    value
}

/// Stores as much of `value` as fits, and zeros after it.
pub fn fill(out: Span, value: &[u8]) {
    let (head, tail) = out.split(value.len());
    head.write(0, &value[..head.len()]);
    tail.write(0, &vec![0; tail.len()]);
}

/// The driver's part of a command and of its reply: `struct ib_udata`.
#[derive(Clone, Copy)]
pub struct Udata<'a> {
    pub input: &'a [u8],
    pub output: Span,
    /// The driver insists on its least length, and on zeros after what it knows. It also clears
    /// the room that its reply does not fill.
    pub strict: bool,
}

impl Udata<'_> {
    /// The driver's request, of which the first `least` bytes must be there.
    pub fn request<T: FromBytes + IntoBytes>(&self, least: usize) -> Result<T> {
        if self.strict {
            require(self.input.len() >= least, EINVAL)?;
            let mut unknown = self.input.iter().skip(size_of::<T>());
            require(unknown.all(|&byte| byte == 0), EOPNOTSUPP)?;
            fill(self.output, &[]);
        }
        Ok(zero_extended(self.input))
    }

    /// Stores as much of the driver's reply as fits, and leaves the rest of the room untouched.
    pub fn reply(&self, reply: &[u8]) {
        self.output.write(0, &reply[..reply.len().min(self.output.len())]);
    }
}
