//! The port's `hw_counters`.

use bnxt_re_nic::Counters;

/// One of the driver's `hw_counters`.
pub struct HwCounter {
    name: &'static str,
    /// Recent kernels have the name that other drivers use.
    standard_name: &'static str,
    pub value: fn(&Counters) -> u64,
}

impl HwCounter {
    pub fn name(&self, standard: bool) -> &'static str {
        if standard { self.standard_name } else { self.name }
    }
}

macro_rules! hw_counters {
    ($($name:ident => $standard_name:ident,)*) => {
        &[$(HwCounter {
            name: stringify!($name),
            standard_name: stringify!($standard_name),
            value: |counters| counters.$name,
        }),*]
    };
}

/// Those that the NIC counts. Processes share them by position, so add new ones at the end.
pub const HW_COUNTERS: &[HwCounter] = hw_counters! {
    rx_pkts => rx_pkts,
    rx_bytes => rx_bytes,
    tx_pkts => tx_pkts,
    tx_bytes => tx_bytes,
    rx_roce_discards => rx_roce_discards,
    to_retransmits => local_ack_timeout_err,
    seq_err_naks_rcvd => packet_seq_err,
    max_retry_exceeded => max_retry_exceeded,
    rnr_naks_rcvd => rnr_nak_retry_err,
    local_protection_err => local_protection_err,
    remote_invalid_req_err => req_remote_invalid_request,
    remote_access_err => req_remote_access_errors,
    remote_op_err => remote_op_err,
    dup_req => duplicate_request,
    rx_out_of_buffer => out_of_buffer,
};

/// Whether a file of this name may be one of the `hw_counters`.
pub fn is_counter_name(name: &str) -> bool {
    HW_COUNTERS.iter().any(|counter| name == counter.name || name == counter.standard_name)
}
