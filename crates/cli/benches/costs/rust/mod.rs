//! The rows of the benchmark, as the Rust layers and the bare loop do them.

mod bare;
mod clock;
mod layers;
mod rig;

use bnxt_re::{Remote, Sge};
use bnxt_re_sim::Profile;

/// The requests of one round, between two readings of the clock.
pub const BATCH: usize = 256;
/// The requests that share a doorbell, or a CQE.
const CHAIN: usize = 16;
const MESSAGE_BYTES: usize = 64;
const SGES: usize = 2;
const QKEY: u32 = 0x1111_1111;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layer {
    Bare,
    Raw,
    Safe,
}

/// A kind of request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    Write,
    WriteImmediate,
    Read,
    FetchAdd,
    SendTwoSges,
    Datagram,
    Inline,
    /// Writes, of which only the last of each chain is signalled.
    Chain,
    Receive,
    ReceiveTwoSges,
    SharedReceive,
}

impl Work {
    /// The doorbells of one round.
    const fn calls(self) -> usize {
        if let Self::Chain = self { BATCH / CHAIN } else { BATCH }
    }
}

#[derive(Clone, Copy)]
pub enum Row {
    Post(Work),
    Poll(Work),
    /// The poller has other things to do between two completions.
    PollSingly,
    PollEmpty,
    /// Writes from so many QPs in turn.
    PollQps(usize),
    TwoThreads,
}

pub const ROWS: [(&str, Row); 21] = [
    ("post_write", Row::Post(Work::Write)),
    ("post_write_imm", Row::Post(Work::WriteImmediate)),
    ("post_read", Row::Post(Work::Read)),
    ("post_fetch_add", Row::Post(Work::FetchAdd)),
    ("post_send_2_sges", Row::Post(Work::SendTwoSges)),
    ("post_datagram", Row::Post(Work::Datagram)),
    ("post_inline_64", Row::Post(Work::Inline)),
    ("post_chain_16", Row::Post(Work::Chain)),
    ("post_recv", Row::Post(Work::Receive)),
    ("post_recv_2_sges", Row::Post(Work::ReceiveTwoSges)),
    ("post_srq_recv", Row::Post(Work::SharedReceive)),
    ("poll_send_1", Row::PollSingly),
    ("poll_send_16", Row::Poll(Work::Write)),
    ("poll_unsignaled", Row::Poll(Work::Chain)),
    ("poll_recv_16", Row::Poll(Work::Receive)),
    ("poll_srq_16", Row::Poll(Work::SharedReceive)),
    ("poll_empty", Row::PollEmpty),
    ("poll_1_qp", Row::PollQps(1)),
    ("poll_100_qps", Row::PollQps(100)),
    ("poll_1000_qps", Row::PollQps(1000)),
    ("two_threads", Row::TwoThreads),
];

/// What requests are made of. Each is read again for every request.
#[derive(Clone, Copy)]
struct Inputs {
    sges: [Sge; SGES],
    immediate: u32,
    qp_number: u32,
    remote: Remote,
    bytes: [u8; MESSAGE_BYTES],
}

impl Inputs {
    /// No data moves, so the addresses and keys need name nothing.
    const ANY: Self = Self {
        sges: [Sge { address: 0x10_0000, length: MESSAGE_BYTES as u32, lkey: 0x100 }; SGES],
        immediate: 5,
        qp_number: 0x300,
        remote: Remote { address: 0x20_0000, rkey: 0x200 },
        bytes: [1; MESSAGE_BYTES],
    };
}

impl Layer {
    /// The median over `rounds` of the nanoseconds for one request, if this layer has the row.
    pub fn measure(self, profile: Profile, row: Row, rounds: usize) -> Option<f64> {
        let mut times = match self {
            Self::Bare => bare::rounds(profile, row, rounds)?,
            Self::Raw => layers::rounds::<false>(profile, row, rounds),
            Self::Safe => layers::rounds::<true>(profile, row, rounds),
        };
        times.sort();
        clock::end_of_row();
        Some(times[rounds / 2].as_nanos() as f64 / BATCH as f64)
    }
}
