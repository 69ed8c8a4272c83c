//! The pairs of chip and kernel that the adapter can be.

use std::fmt;

/// A chip generation under one release of the kernel driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Profile {
    /// BCM57414 under Linux 6.12: static WQEs and no atomics.
    P4,
    /// BCM57508 under Linux 6.12: static WQEs, push and doorbell pacing.
    P5,
    /// BCM57608 under Linux 6.12: variable WQEs, an MSN table, toggle pages and pacing.
    P7,
    /// P4 under Linux 5.10, whose context reply has no WQE mode.
    P4Linux5_10,
    /// P5 under Linux 6.1: depths round up to powers of two, and CQs cannot be resized.
    P5Linux6_1,
    /// P7 under the driver of 2026: rate limits, raw QPs, flows and sizes taken as given.
    P7Linux2026,
    /// P7 under Linux 6.11: static WQEs with an MSN table.
    P7Linux6_11,
    /// P5 under Broadcom's own driver, release 230: ABI 6, static WQEs and push.
    P5Vendor6,
    /// P7 under Broadcom's release 230: ABI 6, variable WQEs and doorbell copies.
    P7Vendor6,
    /// P7 under Broadcom's release 233 on an old kernel: ABI 7, and no dma-bufs.
    P7Vendor7,
    /// P7 under Broadcom's release 233: ABI 8, with the driver's ioctl methods and rate limits.
    P7Vendor8,
}

impl Profile {
    /// Every profile.
    pub const ALL: &[Self] = &[
        Self::P4,
        Self::P5,
        Self::P7,
        Self::P4Linux5_10,
        Self::P5Linux6_1,
        Self::P7Linux2026,
        Self::P7Linux6_11,
        Self::P5Vendor6,
        Self::P7Vendor6,
        Self::P7Vendor7,
        Self::P7Vendor8,
    ];

    /// A short name, such as `p7` or `p5-linux-6.1`.
    pub fn name(self) -> &'static str {
        match self {
            Self::P4 => "p4",
            Self::P5 => "p5",
            Self::P7 => "p7",
            Self::P4Linux5_10 => "p4-linux-5.10",
            Self::P5Linux6_1 => "p5-linux-6.1",
            Self::P7Linux2026 => "p7-linux-2026",
            Self::P7Linux6_11 => "p7-linux-6.11",
            Self::P5Vendor6 => "p5-vendor-6",
            Self::P7Vendor6 => "p7-vendor-6",
            Self::P7Vendor7 => "p7-vendor-7",
            Self::P7Vendor8 => "p7-vendor-8",
        }
    }

    /// The profile with this [`name`](Self::name).
    #[doc(hidden)]
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|profile| profile.name() == name)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
