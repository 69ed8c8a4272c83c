//! The kernel, and how much memory this process may pin.

use std::{env, fmt, fs};

use serde::Serialize;

use super::adapter::row;
use super::finding::Finding;

const KIB: u64 = 1 << 10;
/// Below this even small queues do not fit.
const TOO_LITTLE_MEMLOCK: u64 = 1 << 20;
/// Below this MPI and storage programs commonly run out.
const LITTLE_MEMLOCK: u64 = 1 << 30;

#[derive(Serialize)]
pub struct Machine {
    /// This command's.
    version: &'static str,
    kernel: String,
    architecture: &'static str,
    /// `None` if there is no limit.
    memlock_bytes: Option<u64>,
}

impl Machine {
    pub fn this() -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION"),
            kernel: read_proc("sys/kernel/osrelease").trim().to_owned(),
            architecture: env::consts::ARCH,
            memlock_bytes: first_word_after("self/limits", "Max locked memory")
                .and_then(|soft| soft.parse().ok())
                .filter(|_| !may_pin_anything()),
        }
    }

    /// Only hardware pins memory.
    pub(super) fn memlock_finding(&self, has_hardware: bool) -> Option<Finding> {
        let limit = self.memlock_bytes.filter(|&limit| limit < LITTLE_MEMLOCK)?;
        let problem = format!(
            "only {} KiB may be locked, and hardware locks all queues and registered memory",
            limit / KIB
        );
        let remedy = "set `* - memlock unlimited` in /etc/security/limits.conf, \
            LimitMEMLOCK=infinity for a service, or `--ulimit memlock=-1` for a container";
        Some(if has_hardware && limit < TOO_LITTLE_MEMLOCK {
            Finding::error("low-memlock", problem, remedy)
        } else {
            Finding::warning("low-memlock", problem, remedy)
        })
    }
}

/// `CAP_IPC_LOCK` lifts the limit, but only in the first user namespace, which maps every ID.
fn may_pin_anything() -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let capabilities = first_word_after("self/status", "CapEff:")
        .and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    let map = read_proc("self/uid_map");
    let mapped_ids = map.split_whitespace().nth(2);
    capabilities.is_some_and(|mask| mask & CAP_IPC_LOCK != 0)
        && mapped_ids.is_none_or(|count| count.parse() == Ok(u32::MAX))
}

fn read_proc(path: &str) -> String {
    fs::read_to_string(format!("/proc/{path}")).unwrap_or_default()
}

fn first_word_after(path: &str, label: &str) -> Option<String> {
    let text = read_proc(path);
    let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
    rest.split_whitespace().next().map(str::to_owned)
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "bnxt-re {}", self.version)?;
        let kernel = format_args!("Linux {} on {}", self.kernel, self.architecture);
        row(f, "kernel", kernel)?;
        match self.memlock_bytes {
            Some(bytes) => row(f, "memlock", format_args!("{} KiB", bytes / KIB)),
            None => row(f, "memlock", "unlimited"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tiny_limit_with_hardware_is_an_error() {
        let is_error = |memlock_bytes, has_hardware| {
            let machine = Machine { memlock_bytes, ..Machine::this() };
            let finding = machine.memlock_finding(has_hardware);
            finding.map(|finding| finding.is_error())
        };
        assert_eq!(is_error(Some(64 * KIB), true), Some(true));
        assert_eq!(is_error(Some(64 * KIB), false), Some(false));
        assert_eq!(is_error(Some(TOO_LITTLE_MEMLOCK), true), Some(false));
        assert_eq!(is_error(Some(LITTLE_MEMLOCK), true), None);
        assert_eq!(is_error(None, true), None);
    }
}
