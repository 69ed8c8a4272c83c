//! Ring sizes, against an adapter that works them out by the kernel's rules.
//!
//! If the two differ by one entry, the rings wrap in different places. So each is filled to the
//! brim, and sent round more than once.

use bnxt_re::{QpConfig, Request, Status};
use fastrand::Rng;

use crate::support::*;

/// Small depths, those around powers of two with and without the reserve, the limit, and some at random.
fn depths(most: u32, random: &mut Rng) -> Vec<u32> {
    let edges = [1, 2, 126, 127, 128, 255, 256, 383, 384, most];
    edges.into_iter().chain((0..6).map(|_| random.u32(1..=most.min(3000)))).collect()
}

/// Posts until it is refused, and returns how many were taken.
fn fill(mut post: impl FnMut() -> bnxt_re::Result<()>) -> u32 {
    std::iter::from_fn(|| post().ok()).count() as u32
}

/// Fills the send queue with its largest WQEs, and the receive queue, until both have wrapped.
fn go_round(rig: &Rig, depth: u32, shape: impl Fn(QpConfig) -> QpConfig) {
    let cq = || rig.context.create_cq(2 * depth + 256).unwrap();
    let mut near = rig.end_on(cq(), &shape);
    let mut far = rig.end_on(cq(), &shape);
    connect_impatiently(&near.qp, &far.qp, 0, 7);
    let capacity = near.qp.capacity();
    let receives = capacity.recv_depth;
    assert!(capacity.send_depth >= depth && receives >= depth, "{capacity:?} for {depth}");
    let (message, window) = (pattern(0, capacity.inline_bytes as usize), rig.window(256));
    let (count, mut taken) = (capacity.send_depth, receives);
    for _ in 0..2 + 600 / count {
        // SAFETY: the list is empty.
        assert_eq!(fill(|| unsafe { far.qp.recv.post_raw(0, &[]) }), taken);
        taken = count.min(receives);
        rig.controls().pause();
        for id in 0..count {
            let request = match id < taken {
                true => Request::write_with_immediate(&message[..], window.remote(), id),
                false => Request::write(&message[..], window.remote()),
            };
            near.post(request.id(id.into()));
        }
        assert_eq!(near.qp.send.room(), 0);
        // The resend needs the table, which starts where the ring ends.
        rig.controls().drop_nth_packet(1);
        rig.controls().resume();
        (0..count).for_each(|id| assert_eq!(near.done().id(), id.into()));
        (0..taken).for_each(|id| assert_eq!(far.done().immediate(), Some(id)));
    }
}

#[test]
fn send_and_receive_rings_agree_with_the_kernel_up_to_the_limits() {
    on_every_profile(|rig| {
        let (limits, mut random) = (rig.context.limits(), Rng::with_seed(1));
        for depth in depths(limits.queue_depth, &mut random) {
            let (sges, inline) = match depth == limits.queue_depth {
                true => (limits.sges, limits.inline_bytes),
                false => (random.u32(..=limits.sges), random.u32(..=limits.inline_bytes)),
            };
            println!("depth {depth}, {sges} SGEs, {inline} bytes inline");
            go_round(rig, depth, |it| {
                it.depths(depth, depth).sges(sges, sges).inline_bytes(inline)
            });
        }
    });
}

#[test]
fn srq_rings_agree_with_the_kernel_up_to_the_limits() {
    on_every_profile(|rig| {
        let (limits, mut random) = (rig.context.limits(), Rng::with_seed(2));
        for depth in depths(limits.srq_depth, &mut random) {
            let srq = rig.pd.create_srq(depth, random.u32(..=limits.srq_sges)).unwrap();
            let mut near = rig.end(|it| it);
            let mut far = rig.peer_of(&near.qp, |it| it.srq(&srq));
            // SAFETY: the list is empty.
            let top_up = || fill(|| unsafe { srq.post_raw(0, &[]) });
            assert!(srq.depth() >= depth && top_up() == srq.depth());
            for _ in 0..srq.depth() + 3 {
                near.post(Request::send(b""));
                _ = (near.done(), far.done());
                assert_eq!(top_up(), 1);
            }
        }
    });
}

#[test]
fn cq_rings_agree_with_the_kernel_up_to_the_limit() {
    on_every_profile(|rig| {
        let most = rig.context.limits().cq_depth;
        for depth in depths(most, &mut Rng::with_seed(3)) {
            let mut end = rig.end_on::<bnxt_re::Rc>(rig.context.create_cq(depth).unwrap(), |it| it);
            let (qp, held) = (end.qp.number(), end.cq.depth());
            let terminal = wire::Cqe::terminal(rig.controls().qp_handle(qp), u16::MAX);
            assert!(held >= depth);
            for count in [held, held.min(5000), held.min(5000)] {
                (0..count).for_each(|_| {
                    rig.controls().inject_cqe(qp, bnxt_re_sim::Side::Send, terminal.0)
                });
                assert_eq!(end.outcomes(), []);
            }
            let unknown = wire::Cqe::terminal(u64::MAX, u16::MAX);
            // Only a poller that has kept in step finds this one.
            rig.controls().inject_cqe(qp, bnxt_re_sim::Side::Send, unknown.0);
            refused(end.cq.poll(), &["of no QP here"]);
            assert_eq!(rig.events(), []);
        }
    });
}

#[test]
fn capacities_are_what_was_asked_for_and_a_queue_may_be_empty() {
    on_every_profile(|rig| {
        let limits = rig.context.limits();
        for (sges, inline) in [(1, 0), (3, 20), (limits.sges, limits.inline_bytes)] {
            let mut end =
                rig.end::<bnxt_re::Rc>(|it| it.depths(0, 0).sges(sges, sges).inline_bytes(inline));
            let capacity = end.qp.capacity();
            assert_eq!(
                (capacity.send_sges, capacity.recv_sges, capacity.inline_bytes),
                (sges, sges, inline)
            );
            refused(end.qp.recv.post(0, rig.space(1)), &["full"]);
            end.fail();
            let taken = std::iter::from_fn(|| end.qp.send.post(Request::send(b"")).ok()).count();
            assert_eq!(end.outcomes(), all(vec![0; capacity.send_depth as usize], Status::Flushed));
            assert_eq!(taken as u32, capacity.send_depth);
        }
    });
}
