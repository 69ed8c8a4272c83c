//! Polling into the program's array of work completions.

use bnxt_re::Status;
use bnxt_re::cq::completion::WorkCompletion;
use bnxt_re::cq::poller::Poller;
use bnxt_re::queue::lock::{Guard, User};
use bnxt_re::resource::cq;
use libc::c_int;

use crate::c::{ibv_cq_ex, ibv_wc};
use crate::objects::Cq;
use crate::report::{explain, guarded};

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq_ex, room: c_int, wc: *mut ibv_wc) -> c_int {
    // SAFETY: the CQ is live, and the program has lent its array.
    unsafe {
        let cq = &*Cq::state(cq).cq;
        if room <= 0 || cq.shared.is_idle() { 0 } else { poll(cq, room, wc) }
    }
}

/// Out of line, so that an empty poll saves no registers.
#[inline(never)]
unsafe extern "C" fn poll(cq: &cq::Cq<()>, room: c_int, wc: *mut ibv_wc) -> c_int {
    // SAFETY: the array has that much room.
    unsafe {
        match cq.poller.lock_as_first(User::this_thread()) {
            None => poll_as_other(cq, room, wc),
            poller => poll_fast(cq, room, wc, poller),
        }
    }
}

/// For a thread that is not the lock's first user. Out of line, so that the first keeps a fixed flag.
#[inline(never)]
unsafe extern "C" fn poll_as_other(cq: &cq::Cq<()>, room: c_int, wc: *mut ibv_wc) -> c_int {
    // SAFETY: the array has that much room.
    unsafe { poll_fast(cq, room, wc, cq.poller.lock_fast(User::this_thread())) }
}

/// Fills up to `room` entries from good CQEs. It calls nothing, and jumps to the slow path for more.
/// Returns how many, or else a negative errno.
#[inline(always)]
pub unsafe fn poll_fast(
    cq: &cq::Cq<()>,
    room: c_int,
    wc: *mut ibv_wc,
    poller: Option<Guard<'_, Poller<()>>>,
) -> c_int {
    // SAFETY: the array has that much room.
    unsafe {
        let count = match poller {
            Some(mut poller) => fill(&mut poller, room, wc),
            None => 0,
        };
        if count == room || cq.shared.is_idle() { count } else { poll_slow(cq, room, wc, count) }
    }
}

/// There must be room for one entry at least.
#[inline(always)]
unsafe fn fill(poller: &mut Poller<()>, room: c_int, first: *mut ibv_wc) -> c_int {
    // SAFETY: the array has that much room.
    unsafe {
        let (mut next, end) = (first, first.add(room.cast_unsigned() as usize));
        poller.poll_fast(
            #[inline(always)]
            |completion| {
                deliver(next, &completion);
                next = next.add(1);
                next != end
            },
        );
        if next == end { room } else { next.offset_from_unsigned(first) as c_int }
    }
}

/// Goes on with a poll that has filled `count` entries. Returns how many, or else a negative errno.
#[cold]
#[inline(never)]
unsafe extern "C" fn poll_slow(
    cq: &cq::Cq<()>,
    room: c_int,
    wc: *mut ibv_wc,
    mut count: c_int,
) -> c_int {
    if count == 0 {
        cq.idle();
    }
    let mut poller = cq.poller.lock(User::this_thread());
    while count < room {
        // A bad CQE stays for the next call, so that the good ones before it are not lost.
        let completion = match guarded(|| poller.poll_slow(count == 0)) {
            Ok(Some(completion)) => completion,
            Err(errno) if count == 0 => return -errno,
            _ => break,
        };
        if completion.status != Status::Success {
            let WorkCompletion { qp_num, opcode, wr_id, status, vendor_err, .. } = completion;
            explain(format_args!(
                "QP {qp_num:#x}: {opcode:?} with wr_id {wr_id:#x} failed (vendor_err {vendor_err}): {status}"
            ));
        }
        // SAFETY: the array has that much room.
        unsafe {
            deliver(wc.add(count as usize), &completion);
            count += 1;
            if count < room {
                count += fill(&mut poller, room - count, wc.add(count as usize));
            }
        }
    }
    count
}

/// Writes whole words, which takes half as many stores as writing each field.
#[inline(always)]
unsafe fn deliver(to: *mut ibv_wc, wc: &WorkCompletion<()>) {
    let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    // RoCE has no service level to report here, and UCX reads the IP version from it.
    let (pkey_index_and_slid, sl) = (0, wc.ip_version.into());
    let words = [
        wc.wr_id,
        pair(wc.status as u32, wc.opcode as u32),
        pair(wc.vendor_err.into(), wc.byte_len),
        pair(wc.imm_data_or_rkey, wc.qp_num),
        pair(wc.src_qp, wc.wc_flags.bits().into()),
        pair(pkey_index_and_slid, sl),
    ];
    const { assert!(size_of::<ibv_wc>() == size_of::<[u64; 6]>()) };
    // SAFETY: the caller's entry is writable.
    unsafe { to.cast::<[u64; 6]>().write(words) };
}

#[cfg(test)]
mod tests {
    use bnxt_re::Opcode;
    use bnxt_re::cq::completion::WcFlags;

    use super::*;

    #[test]
    fn each_field_lands_in_its_place() {
        let completion = WorkCompletion {
            wr_id: 1,
            held: (),
            status: Status::Flushed,
            opcode: Opcode::Receive,
            vendor_err: 2,
            signaled: true,
            byte_len: 3,
            qp_num: 4,
            wc_flags: WcFlags::GRH | WcFlags::WITH_INV,
            imm_data_or_rkey: 6,
            src_qp: 7,
            ip_version: 8,
        };
        let mut wc = ibv_wc::default();
        // SAFETY: it is writable.
        unsafe { deliver(&raw mut wc, &completion) };
        assert_eq!((wc.wr_id, wc.status, wc.opcode, wc.vendor_err), (1, 5, 128, 2));
        assert_eq!((wc.byte_len, wc.qp_num, wc.imm_data, wc.src_qp, wc.wc_flags), (3, 4, 6, 7, 9));
        assert_eq!((wc.pkey_index, wc.slid, wc.sl, wc.dlid_path_bits), (0, 0, 8, 0));
    }
}
