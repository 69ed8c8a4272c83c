//! Errors as the kernel gives them.

use std::io;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

pub type Result<T = ()> = std::result::Result<T, Errno>;

macro_rules! errnos {
    ($($name:ident)*) => {$(pub const $name: Errno = Errno(libc::$name);)*};
}
errnos!(EAGAIN EBADF EBUSY EEXIST EFAULT EINVAL EIO ENETUNREACH ENODATA ENOENT ENOMEM);
errnos!(ENOSPC ENOTTY EOPNOTSUPP EPERM EPROTONOSUPPORT);

pub fn require(condition: bool, errno: Errno) -> Result {
    if condition { Ok(()) } else { Err(errno) }
}

impl From<Errno> for io::Error {
    fn from(errno: Errno) -> Self {
        Self::from_raw_os_error(errno.0)
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or(EIO, Self)
    }
}

impl From<rustix::io::Errno> for Errno {
    fn from(errno: rustix::io::Errno) -> Self {
        Self(errno.raw_os_error())
    }
}

/// The driver gives `EIO` for whatever firmware refuses, but counts most objects by itself.
impl From<bnxt_re_nic::Error> for Errno {
    fn from(error: bnxt_re_nic::Error) -> Self {
        if error == bnxt_re_nic::Error::Exhausted { ENOMEM } else { EIO }
    }
}
