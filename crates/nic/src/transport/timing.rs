//! The standard's codes for lengths of time.

use std::time::Duration;

const ACK_TIMEOUT_UNIT_NANOS: u64 = 4096;
const CODES: usize = 32;
const RNR_UNIT_MICROS: u64 = 10;
const RNR_UNITS: [u32; CODES] = [
    65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536,
    2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
];

/// How long a requester waits for an answer. Code 0 means for ever.
pub fn ack_timeout(code: u8) -> Option<Duration> {
    let exponent = usize::from(code) % CODES;
    (exponent != 0).then(|| Duration::from_nanos(ACK_TIMEOUT_UNIT_NANOS << exponent))
}

/// How long a requester waits for a receive to be posted.
pub fn rnr_delay(code: u8) -> Duration {
    Duration::from_micros(RNR_UNIT_MICROS * u64::from(RNR_UNITS[usize::from(code) % CODES]))
}
