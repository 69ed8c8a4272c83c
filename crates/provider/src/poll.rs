//! Polling into the program's array of work completions.
//!
//! Each function of the common case ends by jumping to the next, so that none saves registers for
//! another's sake. That is why they are out of line, and `extern "C"`, which cannot unwind.

use std::mem::MaybeUninit;

use bnxt_re::Status;
use bnxt_re::cq::poller::Poller;
use bnxt_re::cq::retired::{Extras, Retired};
use bnxt_re::queue::lock::SpinGuard;
use libc::c_int;

use crate::c::{ibv_cq_ex, ibv_wc};
use crate::lookout::Sight;
use crate::objects::{Cq, CqState, Polling};
use crate::report::{explain, guarded};

type Completions = [MaybeUninit<ibv_wc>];

/// Writes whole words, which takes half as many stores as writing each field.
#[inline(always)]
fn deliver(to: &mut MaybeUninit<ibv_wc>, retired: &Retired<()>) {
    let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    let (pkey_index_and_slid, wc_flags) = (0, retired.extras.bits().into());
    let imm_data = match retired.extras.contains(Extras::IMMEDIATE) {
        true => retired.immediate_or_key.to_be(),
        false => retired.immediate_or_key,
    };
    // RoCE has no service level to report here, and UCX reads the IP version from it.
    let sl = retired.ip_version.into();
    let words = [
        retired.id,
        pair(retired.status as u32, retired.opcode as u32),
        pair(retired.vendor_status.into(), retired.length),
        pair(imm_data, retired.qp_number),
        pair(retired.source_qp, wc_flags),
        pair(pkey_index_and_slid, sl),
    ];
    // SAFETY: any bits make an `ibv_wc`.
    *to = unsafe { std::mem::transmute::<[u64; 6], MaybeUninit<ibv_wc>>(words) };
}

/// Fills as much of `completions` as it can. Returns how many, or else a negative errno.
#[inline(always)]
pub fn fill(poller: &mut Poller<()>, completions: &mut Completions) -> c_int {
    match fill_routinely(poller, completions) {
        Ok(count) => count as c_int,
        Err(count) => fill_thoroughly(poller, completions, count),
    }
}

/// Returns how many it has filled, as an error if a thorough poll must go on from there.
#[inline(always)]
fn fill_routinely(poller: &mut Poller<()>, completions: &mut Completions) -> Result<usize, usize> {
    if !poller.ring_comes_first() {
        return Err(0);
    }
    for (count, next) in completions.iter_mut().enumerate() {
        let delivered = poller.poll_routinely(
            #[inline(always)]
            |retired| deliver(next, &retired),
        );
        if delivered.is_none() {
            return if poller.is_idle() { Ok(count) } else { Err(count) };
        }
    }
    Ok(completions.len())
}

#[cold]
#[inline(never)]
fn fill_thoroughly(
    poller: &mut Poller<()>,
    completions: &mut Completions,
    mut count: usize,
) -> c_int {
    while let Some(next) = completions.get_mut(count) {
        // A bad CQE stays for the next call, so that the good ones before it are not lost.
        let retired = match guarded(|| poller.poll_thoroughly(count == 0)) {
            Ok(Some(retired)) => retired,
            Err(errno) if count == 0 => return -errno,
            _ => break,
        };
        if retired.status != Status::Success {
            explain_failure(&retired);
        }
        deliver(next, &retired);
        let (Ok(more) | Err(more)) = fill_routinely(poller, &mut completions[count + 1..]);
        count += 1 + more;
    }
    count as c_int
}

fn explain_failure(retired: &Retired<()>) {
    let Retired { qp_number, opcode, id, status, vendor_status, .. } = retired;
    explain(format_args!(
        "QP {qp_number}: {opcode:?} with wr_id {id:#x} failed (vendor_err {vendor_status}): {status}"
    ));
}

/// The program's array, as a slice that an `extern "C"` function can take.
#[derive(Clone, Copy)]
#[repr(C)]
struct Array {
    room: c_int,
    start: *mut ibv_wc,
}

impl Array {
    #[inline(always)]
    unsafe fn slice<'a>(self) -> &'a mut Completions {
        match self.room {
            ..=0 => &mut [],
            // SAFETY: the program has that many, and has lent them for the call.
            room => unsafe { std::slice::from_raw_parts_mut(self.start.cast(), room as usize) },
        }
    }
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq_ex, room: c_int, start: *mut ibv_wc) -> c_int {
    // SAFETY: the CQ is live. Here and below, the program answers for the array and for threads.
    unsafe {
        let state = Cq::state(cq);
        match state.lookout.look() {
            Sight::Nothing => 0,
            Sight::Cqe if room == 1 => poll_one(state, start),
            Sight::Cqe => poll_many(state, Array { room, start }),
            Sight::Unclear => idle_and_poll(state, Array { room, start }),
        }
    }
}

/// A copy with no loop.
#[inline(never)]
unsafe extern "C" fn poll_one(state: &CqState, start: *mut ibv_wc) -> c_int {
    // SAFETY: as in `poll_cq`.
    unsafe { poll(state, Array { room: 1, start }) }
}

#[inline(never)]
unsafe extern "C" fn poll_many(state: &CqState, array: Array) -> c_int {
    // SAFETY: as in `poll_cq`.
    unsafe { poll(state, array) }
}

#[inline(always)]
unsafe fn poll(state: &CqState, array: Array) -> c_int {
    // SAFETY: as in `poll_cq`.
    unsafe {
        let Some(mut polling) = state.polling.try_lock() else {
            return wait_and_poll(state, array);
        };
        match fill_routinely(&mut polling.poller, array.slice()) {
            Ok(count) => {
                state.lookout.follow(&polling.poller);
                count as c_int
            }
            Err(count) => poll_rest(state, array, polling, count),
        }
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn idle_and_poll(state: &CqState, array: Array) -> c_int {
    state.lookout.idle();
    // SAFETY: as in `poll_cq`.
    unsafe { poll_many(state, array) }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn wait_and_poll(state: &CqState, array: Array) -> c_int {
    // SAFETY: as in `poll_cq`.
    unsafe { poll_rest(state, array, state.polling.lock(), 0) }
}

/// Goes on with a poll that has filled `count`.
#[cold]
#[inline(never)]
unsafe extern "C" fn poll_rest(
    state: &CqState,
    array: Array,
    mut polling: SpinGuard<'_, Polling>,
    count: usize,
) -> c_int {
    // SAFETY: as in `poll_cq`.
    let outcome = fill_thoroughly(&mut polling.poller, unsafe { array.slice() }, count);
    state.lookout.follow(&polling.poller);
    outcome
}

#[cfg(test)]
mod tests {
    use bnxt_re::Opcode;

    use super::*;

    #[test]
    fn each_field_lands_in_its_place() {
        let retired = Retired {
            id: 1,
            held: (),
            status: Status::Flushed,
            opcode: Opcode::Receive,
            vendor_status: 2,
            signaled: true,
            length: 3,
            qp_number: 4,
            extras: Extras::GRH | Extras::INVALIDATED,
            immediate_or_key: 6,
            source_qp: 7,
            ip_version: 8,
        };
        let mut wc = MaybeUninit::uninit();
        deliver(&mut wc, &retired);
        // SAFETY: it has just been written.
        let wc = unsafe { wc.assume_init() };
        assert_eq!((wc.wr_id, wc.status, wc.opcode, wc.vendor_err), (1, 5, 128, 2));
        assert_eq!((wc.byte_len, wc.qp_num, wc.imm_data, wc.src_qp, wc.wc_flags), (3, 4, 6, 7, 9));
        assert_eq!((wc.pkey_index, wc.slid, wc.sl, wc.dlid_path_bits), (0, 0, 8, 0));
    }
}
