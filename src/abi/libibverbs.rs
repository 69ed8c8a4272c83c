//! What the provider, the command and the installer must agree on about libibverbs.

use std::path::Path;

/// The private ABIs that the provider serves. libibverbs loads it as `NAME-rdmavN.so`.
pub const PRIVATE_ABIS: [u32; 5] = [34, 57, 59, 64, 65];

/// What the provider says on standard error, before the reason, of a libibverbs it does not know.
pub const DECLINING: &str = "leaving this libibverbs to other providers";

/// The rdma-core release in the library's real name: 44 for `libibverbs.so.1.14.44.0`.
pub fn release_in_name(real: &Path) -> Option<u32> {
    real.file_name()?.to_str()?.split('.').nth(4)?.parse().ok()
}
