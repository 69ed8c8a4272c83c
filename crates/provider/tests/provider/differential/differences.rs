//! The deliberate differences from stock, which docs/compatibility.md lists. There are no others.

use std::collections::BTreeSet;
use std::ops::Range;

use bnxt_re::QpState;
use bnxt_re::resource::qp_control::move_to;

use super::{Entry, Record};

const SEND: u8 = 0;
const SEND_IMMEDIATE: u8 = 1;
const WRITE: u8 = 4;
const WRITE_IMMEDIATE: u8 = 5;
const READ: u8 = 6;
const FETCH_ADD: u8 = 0xb;
const INLINE_FLAG: u8 = 0x10;

const TYPE: usize = 0;
const FLAGS: usize = 1;
const IMMEDIATE: Range<usize> = 4..8;
const LENGTH: Range<usize> = 8..12;
const DATAGRAM_ADDRESS: Range<usize> = 12..24;
const AFTER_LENGTH: Range<usize> = 12..16;
const LAST_WORD: Range<usize> = 24..32;
const AFTER_KEY: Range<usize> = 28..32;
const HEADER_BYTES: usize = 32;

const PSN_TYPE: usize = 3;
const CQ_DOORBELL: &str = "doorbell 0 4";

/// Changes stock's record into what ours must be, wherever that can be worked out.
pub fn allow(chip: &str, stock: &mut Record, ours: &mut Record) {
    let reliable: BTreeSet<u32> = stock.psn_entries.iter().map(|entry| entry.qp).collect();
    for wqe in &mut stock.sends {
        clear_unused_words(&mut wqe.bytes, reliable.contains(&wqe.qp));
    }
    stock.sends.iter_mut().chain(&mut ours.sends).for_each(drop_inline_padding);
    if chip != "p7" {
        let wqes = stock.sends.iter().filter(|wqe| reliable.contains(&wqe.qp));
        stock.psn_entries.iter_mut().zip(wqes).for_each(follow_the_kernel);
    }
    // Stock never gives these back.
    let commands = ours.lines.entry("commands").or_default();
    commands.retain(|command| command != "release_toggle_page");
    // The program moves no QP to ERR, but we do before destroying one that has an SRQ.
    let to_err = format!("{:?}", move_to(QpState::Error).base);
    commands.retain(|command| *command != to_err);
    // Such a move may first release the entries of a CQ. Those two QPs go last, and have four CQs.
    let (count, doorbells) =
        (stock.lines["doorbells"].len(), ours.lines.get_mut("doorbells").unwrap());
    let extra = doorbells.split_off(count.min(doorbells.len()));
    assert!(extra.len() <= 4 && extra.iter().all(|it| it.starts_with(CQ_DOORBELL)), "{extra:?}");
}

/// With an SRQ the kernel ignores the receive caps. Stock passes them on, and we send zeroes.
pub fn caps_that_count(caps: [u32; 5], has_srq: bool) -> [u32; 5] {
    let [sends, _, send_sges, _, inline] = caps;
    if has_srq { [sends, 0, send_sges, 0, inline] } else { caps }
}

/// Stock leaves there what the ring held before.
fn clear_unused_words(wqe: &mut [u8], reliable: bool) {
    let kind = wqe[TYPE];
    let unused = [
        (IMMEDIATE, matches!(kind, SEND | WRITE | READ)),
        (DATAGRAM_ADDRESS, matches!(kind, SEND | SEND_IMMEDIATE) && reliable),
        (LAST_WORD, matches!(kind, SEND | SEND_IMMEDIATE | FETCH_ADD)),
        (AFTER_LENGTH, matches!(kind, WRITE | WRITE_IMMEDIATE | READ)),
        (AFTER_KEY, matches!(kind, WRITE | WRITE_IMMEDIATE | READ)),
    ];
    for (range, _) in unused.into_iter().filter(|(_, unused)| *unused) {
        wqe[range].fill(0);
    }
}

fn drop_inline_padding(wqe: &mut Entry) {
    if wqe.bytes[FLAGS] & INLINE_FLAG != 0 {
        let length = u32::from_le_bytes(wqe.bytes[LENGTH].try_into().unwrap());
        wqe.bytes.truncate(HEADER_BYTES + length as usize);
    }
}

/// Stock stores the verbs opcode, and the kernel the WQE's type. The NIC reads neither.
fn follow_the_kernel((entry, wqe): (&mut Entry, &Entry)) {
    entry.bytes[PSN_TYPE] = wqe.bytes[TYPE];
}
