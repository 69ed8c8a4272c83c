//! Whose kernel driver an adapter has, and Broadcom's release numbers.

use std::fmt;

use bnxt_re::abi::vendor;
use bnxt_re::kernel::discovery::SysfsDevice;
use serde::Serialize;

#[derive(Serialize)]
pub struct Driver {
    pub kind: Kind,
    /// Only Broadcom's has one.
    pub release: Option<Release>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Linux,
    Broadcom,
}

impl Driver {
    pub fn of(device: &SysfsDevice) -> Self {
        let version = device.host.read_sysfs("module/bnxt_re/version");
        Self::new(device.driver_abi, version.unwrap_or_default().trim())
    }

    /// From release 238 on, Broadcom's driver has Linux's ABI number.
    fn new(abi: u32, module_version: &str) -> Self {
        let release = Release::parse(module_version);
        let is_broadcoms = release.is_some() || vendor::ABI_VERSIONS.contains(&abi);
        Self { kind: if is_broadcoms { Kind::Broadcom } else { Kind::Linux }, release }
    }
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.kind, &self.release) {
            (Kind::Linux, _) => write!(f, "Linux's bnxt_re"),
            (Kind::Broadcom, Some(release)) => write!(f, "Broadcom's bnxt_re {release}"),
            (Kind::Broadcom, None) => write!(f, "Broadcom's bnxt_re of an unknown release"),
        }
    }
}

/// A release of Broadcom's driver and library, such as 233.2.77.9.
#[derive(Clone, Serialize)]
pub struct Release(String);

impl Release {
    fn parse(text: &str) -> Option<Self> {
        let numbers: Vec<u16> = text.split('.').map(|it| it.parse().ok()).collect::<Option<_>>()?;
        matches!(numbers[..], [200..400, _, _, _]).then(|| Self(text.to_owned()))
    }

    /// The release of a library's file. Broadcom's has it as a string, and rdma-core's has none.
    pub fn in_library(bytes: &[u8]) -> Option<Self> {
        bytes.split(|&byte| byte == 0).find_map(|string| Self::parse(str::from_utf8(string).ok()?))
    }

    /// Whether both have the same first number. The others differ within one of Broadcom's packages.
    pub fn goes_with(&self, other: &Self) -> bool {
        self.0.split('.').next() == other.0.split('.').next()
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_abi_or_the_modules_version_tells_whose_driver_it_is() {
        for (abi, version, words) in [
            (1, "", "Linux's bnxt_re"),
            (1, "4.18.0-553.el8_10.x86_64", "Linux's bnxt_re"),
            (1, "238.1.138.0", "Broadcom's bnxt_re 238.1.138.0"),
            (8, "233.2.77.9", "Broadcom's bnxt_re 233.2.77.9"),
            (6, "", "Broadcom's bnxt_re of an unknown release"),
        ] {
            assert_eq!(Driver::new(abi, version).to_string(), words);
        }
    }

    #[test]
    fn releases_go_together_by_their_first_number() {
        let [a, b, c] = ["233.2.77.9", "233.0.152.2", "234.0.154.0"].map(|it| Release(it.into()));
        assert!(a.goes_with(&b) && !a.goes_with(&c));
    }
}
