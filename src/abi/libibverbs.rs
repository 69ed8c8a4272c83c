//! What the provider, the command and the installer must agree on about libibverbs.

/// The private ABIs that the provider serves. libibverbs loads it as `NAME-rdmavN.so`.
pub const PRIVATE_ABIS: [u32; 5] = [34, 57, 59, 64, 65];

/// What the provider says on standard error, before the reason, of a libibverbs it does not know.
pub const DECLINING: &str = "leaving this libibverbs to other providers";
