mod rig;

use std::time::Duration;

use super::{Operation, SendError, ack_timeout};
use crate::wire::{Atomic, Body, ImmOrInv, Segment, Sge};
use rig::{FIRST_PSN, KEY, MEMORY_BYTES, MTU, Rig, TIMEOUT};

const SEND: Operation = Operation::Send(ImmOrInv::None);
const ADD_FIVE: Operation =
    Operation::Atomic(Atomic { address: 0, key: KEY, operand: 5, compare: None });
const THREE_PACKETS: usize = 2 * MTU as usize + 1;

fn pattern(length: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(length as u64);
    (0..length).map(|_| random.u8(1..)).collect()
}

fn remote(address: usize, length: usize) -> Sge {
    Sge { address: address as u64, key: KEY, length: length as u32 }
}

fn losing(packets: &'static [usize]) -> Rig {
    let mut rig = Rig::new();
    rig.cable.loses = Box::new(|number| packets.contains(&number));
    rig
}

#[test]
fn a_send_is_cut_by_the_mtu_and_its_psns_wrap() {
    let (mut rig, imm_or_inv) = (Rig::new(), ImmOrInv::Immediate(9));
    rig.post(Operation::Send(imm_or_inv), pattern(THREE_PACKETS), false);
    rig.post(SEND, Vec::new(), false);
    rig.finish().unwrap();
    let expected = [
        (FIRST_PSN, Body::Send(Segment::First, ImmOrInv::None)),
        (FIRST_PSN + 1, Body::Send(Segment::Middle, ImmOrInv::None)),
        (0, Body::Send(Segment::Last, imm_or_inv)),
        (1, Body::Send(Segment::Only, ImmOrInv::None)),
    ];
    assert_eq!(rig.requests(), expected);
    assert_eq!(
        (rig.peer.arrived[0].0.imm_or_inv, &rig.peer.arrived[0].1),
        (imm_or_inv, &pattern(THREE_PACKETS))
    );
    assert_eq!((rig.queue.done.len(), rig.elapsed), (2, Duration::ZERO));
}

#[test]
fn a_gap_is_mended_from_the_lost_packet_with_no_timeout() {
    let mut rig = losing(&[1]);
    rig.post(SEND, pattern(THREE_PACKETS), false);
    rig.finish().unwrap();
    let psns: Vec<_> = rig.requests().iter().map(|request| request.0).collect();
    assert_eq!(psns, [FIRST_PSN, FIRST_PSN + 1, 0, FIRST_PSN + 1, 0]);
    assert_eq!((&rig.peer.arrived[0].1, rig.elapsed), (&pattern(THREE_PACKETS), Duration::ZERO));
}

#[test]
fn a_lost_acknowledgement_costs_a_timeout_and_delivers_once() {
    let mut rig = losing(&[1]);
    rig.post(SEND, pattern(1), false);
    rig.finish().unwrap();
    assert_eq!((rig.queue.done.len(), rig.peer.arrived.len(), rig.elapsed), (1, 1, TIMEOUT));
}

#[test]
fn a_repeated_atomic_is_answered_and_not_applied_again() {
    let mut rig = losing(&[1]);
    rig.post(ADD_FIVE, vec![0xff; 8], false);
    rig.finish().unwrap();
    assert_eq!(rig.requests().len(), 2);
    assert_eq!(
        (&rig.queue.done[0][..], &rig.peer.memory[..8]),
        (&[0; 8][..], &5_u64.to_ne_bytes()[..])
    );
}

#[test]
fn a_read_is_asked_for_again_from_the_lost_response() {
    let mut rig = losing(&[2]);
    rig.peer.memory[..THREE_PACKETS].copy_from_slice(&pattern(THREE_PACKETS));
    let whole = remote(0, THREE_PACKETS);
    rig.post(Operation::Read(whole), vec![0; THREE_PACKETS], false);
    rig.finish().unwrap();
    assert_eq!(
        rig.requests(),
        [(FIRST_PSN, Body::Read(whole)), (FIRST_PSN + 1, Body::Read(whole.skip(MTU)))]
    );
    assert_eq!((&rig.queue.done[0], rig.elapsed), (&pattern(THREE_PACKETS), Duration::ZERO));
}

#[test]
fn a_silent_peer_uses_up_the_retries() {
    let mut rig = Rig::new();
    rig.cable.loses = Box::new(|_| true);
    rig.requester.limits.retry_cnt = 2;
    rig.post(SEND, pattern(1), false);
    assert_eq!(rig.finish(), Err(SendError::RetriesExceeded));
    assert_eq!((rig.requests().len(), rig.elapsed), (3, 3 * TIMEOUT));
}

#[test]
fn a_send_waits_for_a_receive_as_long_as_the_responder_says() {
    let mut rig = Rig::new();
    (rig.peer.receives, rig.responder.min_rnr_timer) = (0, 12);
    rig.post(SEND, pattern(THREE_PACKETS), false);
    for _ in 0..100 {
        rig.settle().unwrap();
        assert!(rig.wait().unwrap());
    }
    rig.peer.receives = 1;
    rig.finish().unwrap();
    assert_eq!((rig.queue.done.len(), rig.elapsed), (1, 100 * Duration::from_micros(640)));
}

#[test]
fn rnr_retries_below_seven_run_out() {
    let mut rig = Rig::new();
    (rig.peer.receives, rig.requester.limits.rnr_retry) = (0, 2);
    rig.post(Operation::Write(remote(0, 1), ImmOrInv::Immediate(1)), pattern(1), false);
    assert_eq!(rig.finish(), Err(SendError::RnrRetriesExceeded));
    assert_eq!((rig.requests().len(), rig.peer.memory[0]), (3, 0));
}

#[test]
fn a_write_that_ends_out_of_bounds_writes_nothing_and_spares_earlier_requests() {
    let mut rig = Rig::new();
    rig.post(Operation::Read(remote(0, THREE_PACKETS)), vec![1; THREE_PACKETS], false);
    rig.post(SEND, pattern(1), false);
    let target = remote(MEMORY_BYTES - THREE_PACKETS + 1, THREE_PACKETS);
    rig.post(Operation::Write(target, ImmOrInv::None), pattern(THREE_PACKETS), false);
    assert_eq!(rig.finish(), Err(SendError::RemoteAccess));
    assert_eq!(rig.queue.done.len(), 2);
    assert!(rig.peer.memory.iter().all(|&byte| byte == 0));
}

#[test]
fn a_faulty_request_fails_only_when_those_before_it_are_done() {
    let mut rig = losing(&[0]);
    rig.post(SEND, pattern(1), false);
    rig.post_faulty(SendError::LocalProtection);
    rig.post(SEND, pattern(2), false);
    assert_eq!(rig.finish(), Err(SendError::LocalProtection));
    assert_eq!((rig.queue.done.len(), rig.peer.arrived.len()), (1, 1));
}

#[test]
fn a_wrong_retransmit_entry_fails_the_request_at_the_first_loss() {
    let mut rig = losing(&[1]);
    rig.queue.recording_error = 1;
    rig.post(SEND, pattern(THREE_PACKETS), false);
    assert_eq!(rig.finish(), Err(SendError::LocalOperation));
}

#[test]
fn ends_with_different_mtus_fail_a_long_message() {
    let mut rig = Rig::new();
    rig.responder_mtu = 2 * MTU;
    rig.post(SEND, pattern(THREE_PACKETS), false);
    assert_eq!(rig.finish(), Err(SendError::RemoteInvalidRequest));
}

#[test]
fn a_fence_and_the_read_depth_hold_requests_back() {
    let first_burst = |operations: &[(Operation, bool)]| {
        let mut rig = Rig::new();
        rig.cable.loses = Box::new(|_| true);
        operations.iter().for_each(|&(operation, fenced)| rig.post(operation, vec![0; 8], fenced));
        rig.settle().unwrap();
        rig.requests().len()
    };
    assert_eq!(first_burst(&[(ADD_FIVE, false); 6]), 4);
    assert_eq!(first_burst(&[(ADD_FIVE, false), (SEND, false), (SEND, true)]), 2);
    assert_eq!(first_burst(&[(SEND, false), (SEND, true)]), 2);
}

#[test]
fn timeout_codes_follow_the_standard() {
    assert_eq!(
        [0, 1, 14].map(ack_timeout),
        [None, Some(Duration::from_nanos(8192)), Some(Duration::from_nanos(67_108_864))]
    );
}

/// Posts a random request. Returns its buffer as it must be afterwards, and what it must deliver.
fn post_random(
    rig: &mut Rig,
    memory: &mut [u8],
    random: &mut fastrand::Rng,
) -> (Vec<u8>, Option<Vec<u8>>) {
    let packets = if random.u8(..20) == 0 { 100 } else { 3 };
    let length = random.usize(..packets * MTU as usize);
    let (address, data) = (random.usize(..MEMORY_BYTES - length), pattern(length));
    // What changes memory is fenced, or a read that is repeated could see it.
    match random.u8(..4) {
        0 => {
            rig.post(SEND, data.clone(), false);
            (data.clone(), Some(data))
        }
        1 => {
            rig.post(Operation::Write(remote(address, length), ImmOrInv::None), data.clone(), true);
            memory[address..][..length].copy_from_slice(&data);
            (data, None)
        }
        2 => {
            rig.post(Operation::Read(remote(address, length)), data, false);
            (memory[address..][..length].to_vec(), None)
        }
        _ => {
            rig.post(ADD_FIVE, vec![0; 8], true);
            let word = memory.first_chunk_mut().unwrap();
            let sum = u64::from_ne_bytes(*word).wrapping_add(5);
            (std::mem::replace(word, sum.to_ne_bytes()).to_vec(), None)
        }
    }
}

#[test]
fn mixed_requests_arrive_whole_once_and_in_order_over_a_narrow_lossy_wire() {
    for seed in 0..100 {
        let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let mut losses = random.fork();
        rig.cable.loses = Box::new(move |_| losses.f64() < 0.05);
        rig.cable.capacity = random.usize(1..100);
        let mut memory = rig.peer.memory.clone();
        let (buffers, messages): (Vec<_>, Vec<_>) =
            (0..100).map(|_| post_random(&mut rig, &mut memory, &mut random)).unzip();
        assert_eq!(rig.finish(), Ok(()), "seed {seed}");
        assert!(rig.queue.done == buffers && rig.peer.memory == memory, "seed {seed}");
        let arrived = rig.peer.arrived.into_iter().map(|(_, message)| message);
        assert!(arrived.eq(messages.into_iter().flatten()), "seed {seed}");
    }
}
