//! The port's statistics.

use crate::transport::SendError;
use crate::wire::{Body, Nak, Packet, Syndrome};

/// Running totals. All but the last three have their names from the driver's `hw_counters`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Packets sent, lost ones included.
    pub tx_pkts: u64,
    /// Their bytes, from the IP header on.
    pub tx_bytes: u64,
    /// Packets that the port has taken.
    pub rx_pkts: u64,
    /// Their bytes, from the IP header on.
    pub rx_bytes: u64,
    /// Packets that came while the port was down, or for another address.
    pub rx_roce_discards: u64,
    /// Acknowledgement timeouts.
    pub to_retransmits: u64,
    /// NAKs received for a PSN sequence error.
    pub seq_err_naks_rcvd: u64,
    /// RNR NAKs received.
    pub rnr_naks_rcvd: u64,
    /// Requests that ran out of retries of either kind.
    pub max_retry_exceeded: u64,
    /// Requests that failed on a local key.
    pub local_protection_err: u64,
    /// Requests that the peer found invalid.
    pub remote_invalid_req_err: u64,
    /// Requests that the peer denied access.
    pub remote_access_err: u64,
    /// Requests that the peer could not carry out.
    pub remote_op_err: u64,
    /// Request packets that had been carried out before.
    pub dup_req: u64,
    /// Messages that found no receive posted.
    pub rx_out_of_buffer: u64,
    /// Well-formed send WQEs fetched.
    pub requests: u64,
    /// The lengths of those requests.
    pub request_bytes: u64,
    /// Request packets sent again.
    pub resent_pkts: u64,
}

impl Counters {
    pub(crate) fn count_failure(&mut self, error: SendError) {
        use SendError::*;
        match error {
            RetriesExceeded | RnrRetriesExceeded => self.max_retry_exceeded += 1,
            LocalProtection => self.local_protection_err += 1,
            RemoteInvalidRequest => self.remote_invalid_req_err += 1,
            RemoteAccess => self.remote_access_err += 1,
            RemoteOperation => self.remote_op_err += 1,
            BadResponse | LocalLength | LocalOperation => {}
        }
    }

    pub(crate) fn count_received(&mut self, packet: &Packet) {
        self.rx_pkts += 1;
        self.rx_bytes += packet.headers.frame_length(packet.payload.len()) as u64;
        if let Body::Acknowledge(ack) = packet.headers.body {
            self.seq_err_naks_rcvd += u64::from(ack.syndrome == Syndrome::Nak(Nak::Sequence));
            self.rnr_naks_rcvd += u64::from(matches!(ack.syndrome, Syndrome::Rnr(_)));
        }
    }
}
