//! What can go wrong, in words that name the verb, the attribute and the limit.

use std::borrow::Cow;
use std::{fmt, io};

/// The result of a verb.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a verb failed. Unless its documentation says otherwise, it changed nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The kernel refused.
    #[error("{verb}: {answer}{}", remedy(verb, answer))]
    #[non_exhaustive]
    Kernel {
        /// What was asked.
        verb: &'static str,
        /// The kernel's answer.
        answer: io::Error,
    },
    /// A number is outside what the device or the queue allows.
    #[error("{verb}: {attribute} is {value}, but {} is {limit}", if value > limit { "the limit" } else { "the minimum" })]
    #[non_exhaustive]
    Limit {
        /// What was asked.
        verb: &'static str,
        /// The number's name.
        attribute: &'static str,
        /// The number given.
        value: u64,
        /// The nearest value that is allowed.
        limit: u64,
    },
    /// The queue has no room until completions are polled.
    #[error("{verb}: the queue is full with {depth} requests; poll their completions first")]
    #[non_exhaustive]
    QueueFull {
        /// What was asked.
        verb: &'static str,
        /// How many requests the queue holds.
        depth: u32,
    },
    /// The arguments contradict each other or the object's state.
    #[error("{verb}: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// What was asked.
        verb: &'static str,
        /// What is wrong with it.
        reason: Cow<'static, str>,
    },
    /// The adapter or its kernel driver cannot do this.
    #[error("{verb}: {reason}")]
    #[non_exhaustive]
    Unsupported {
        /// What was asked.
        verb: &'static str,
        /// What is lacking.
        reason: Cow<'static, str>,
    },
    /// The peer, or its kernel, will not have the connection.
    #[error("{verb}: {meaning} (reject reason {reason})")]
    #[non_exhaustive]
    Rejected {
        /// What was asked.
        verb: &'static str,
        /// The standard's code: 8 if nothing listens, and 28 if the program has refused.
        reason: u16,
        /// The code in words.
        meaning: &'static str,
        /// What the peer sent along, followed by zeroes.
        private_data: Box<[u8]>,
    },
    /// The adapter or its kernel driver broke its side of the contract.
    #[error("{verb}: {reason}")]
    #[non_exhaustive]
    Device {
        /// What was asked.
        verb: &'static str,
        /// What came back.
        reason: Cow<'static, str>,
    },
}

#[doc(hidden)]
impl Error {
    #[inline]
    pub fn limit(verb: &'static str, attribute: &'static str, value: u64, limit: u64) -> Self {
        Self::Limit { verb, attribute, value, limit }
    }

    #[inline]
    pub fn invalid(verb: &'static str, reason: impl Into<Cow<'static, str>>) -> Self {
        Self::Invalid { verb, reason: reason.into() }
    }

    #[inline]
    pub fn unsupported(verb: &'static str, reason: impl Into<Cow<'static, str>>) -> Self {
        Self::Unsupported { verb, reason: reason.into() }
    }

    pub fn device(verb: &'static str, reason: impl Into<Cow<'static, str>>) -> Self {
        Self::Device { verb, reason: reason.into() }
    }

    pub fn from_errno(verb: &'static str, errno: i32) -> Self {
        Self::kernel(verb)(io::Error::from_raw_os_error(errno))
    }

    /// For `map_err`.
    pub fn kernel(verb: &'static str) -> impl Fn(io::Error) -> Self {
        move |answer| Self::Kernel { verb, answer }
    }
}

impl Error {
    /// The errno that libibverbs would give.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Kernel { answer, .. } => answer.raw_os_error().unwrap_or(libc::EIO),
            Self::Limit { .. } | Self::Invalid { .. } => libc::EINVAL,
            Self::QueueFull { .. } => libc::ENOMEM,
            Self::Unsupported { .. } => libc::EOPNOTSUPP,
            Self::Rejected { .. } => libc::ECONNREFUSED,
            Self::Device { .. } => libc::EIO,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::QueueFull { .. } => io::ErrorKind::WouldBlock,
            _ => Self::from_raw_os_error(error.errno()).kind(),
        };
        Self::new(kind, error)
    }
}

/// The kernel's errno rarely names its commonest causes.
fn remedy(verb: &str, answer: &io::Error) -> &'static str {
    match (verb, answer.raw_os_error()) {
        ("reg_mr" | "create_cq" | "resize_cq" | "create_qp" | "create_srq", Some(libc::ENOMEM)) => {
            "; this pins memory, so check `ulimit -l`"
        }
        ("open_device", Some(libc::EACCES | libc::EPERM | libc::ENOENT)) => {
            "; check the nodes in /dev/infiniband and their permissions"
        }
        ("open_rdma_cm", Some(libc::EACCES | libc::ENOENT)) => {
            "; check /dev/infiniband/rdma_cm, which the module rdma_ucm provides"
        }
        ("bind_source", Some(libc::EADDRNOTAVAIL | libc::ENODEV)) => {
            "; the source address is not the adapter's"
        }
        ("listen", Some(libc::EADDRNOTAVAIL)) => {
            "; the address is not the adapter's, or the port is in use"
        }
        (_, Some(libc::EIO)) => "; the device has been removed, or its firmware has failed",
        _ => "",
    }
}

/// Checks a number against its limits.
pub(crate) fn within(
    verb: &'static str,
    attribute: &'static str,
    value: impl Into<u64>,
    allowed: std::ops::RangeInclusive<u32>,
) -> Result<()> {
    let value = value.into();
    let limit = value.max((*allowed.start()).into()).min((*allowed.end()).into());
    if value == limit { Ok(()) } else { Err(Error::limit(verb, attribute, value, limit)) }
}

/// An error, with the value that the failed call would have consumed.
///
/// ```
/// # let pd = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?.alloc_pd()?;
/// let value = pd.buffer(8)?.freeze();
/// let clone = value.clone();
/// let refused = value.thaw().unwrap_err();
/// assert!(refused.error.to_string().contains("still in use"));
///
/// drop(clone);
/// refused.value.thaw()?;
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[non_exhaustive]
pub struct Refused<T> {
    /// Why the call failed.
    pub error: Error,
    /// What it was given, unchanged.
    pub value: T,
}

impl<T> Refused<T> {
    #[inline]
    pub(crate) fn new(error: Error, value: T) -> Self {
        Self { error, value }
    }

    /// The same error, with another value.
    #[inline]
    pub(crate) fn with<U>(self, value: U) -> Refused<U> {
        Refused::new(self.error, value)
    }

    /// The same error, with the value that `change` makes of this one's.
    #[inline]
    pub(crate) fn map<U>(self, change: impl FnOnce(T) -> U) -> Refused<U> {
        Refused::new(self.error, change(self.value))
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> std::error::Error for Refused<T> {}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl<T> From<Refused<T>> for io::Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error.into()
    }
}
