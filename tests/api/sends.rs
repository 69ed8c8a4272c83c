//! What a send queue takes and refuses, and the WQEs that it writes.

use bnxt_re::abi::uverbs::command::MODIFY_QP;
use bnxt_re::{Chip, Error, Rc, Request, Status, WqeMode};
use bnxt_re_sim::{Profile, Traced};

use crate::support::*;

#[test]
fn an_inline_wqe_has_one_slot_for_each_sixteen_bytes() {
    on_every_profile(|rig| {
        let most = rig.context.limits().inline_bytes;
        let (mut near, mut far) = rig.pair_with(|it| it.inline_bytes(most));
        let trace = rig.controls().trace();
        for length in 0..=most as usize {
            let message = pattern(length as u64, length);
            far.expect(0..1);
            near.post(Request::send(&message[..]));
            assert_eq!(usize::from(wire::sends(&trace)[0][2]), 2 + length.div_ceil(wire::SLOT));
            assert!(near.done().buffer().is_none());
            assert_eq!(data(&far.done()), message);
        }
    });
}

#[test]
fn inline_data_wraps_at_each_place_of_the_ring_end() {
    on_every_profile(|rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(80));
        // Seven slots share no factor with the ring's size, so the end moves through the WQE.
        for round in 0..2500 {
            let message = pattern(round, 80);
            near.post(Request::write(&message[..], window.remote()));
            near.done();
            assert_eq!(contents(&window), message);
        }
    });
}

#[test]
fn inline_data_over_the_limit_is_refused_and_leaves_the_ring_alone() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair_with(|it| it.inline_bytes(20));
        let room = near.qp.send.room();
        for length in [21, 4096] {
            let message = pattern(0, length);
            let posted = near.qp.send.post(Request::send(&message[..]));
            let refusal = refused(posted, &["inline length", &length.to_string(), "limit is 20"]);
            assert_eq!((refusal.error.errno(), near.qp.send.room()), (libc::EINVAL, room));
        }
        far.expect(0..2);
        near.post(Request::send(&[7; 20]));
        assert_eq!(data(&far.done()), [7; 20]);
        assert_eq!(far.outcomes(), []);
    });
}

#[test]
fn only_inline_requests_are_pushed() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair();
        far.expect(0..4);
        let mut batch = near.qp.send.batch();
        batch.add(Request::send(b"one")).unwrap();
        batch.add(Request::send(rig.buffer(b"two"))).unwrap();
        batch.add(Request::send(b"three")).unwrap();
        batch.add(Request::send(rig.buffer(b"four"))).unwrap();
        batch.commit();
        for message in ["one", "two", "three", "four"] {
            assert_eq!(data(&far.done()), message.as_bytes());
        }
        assert_eq!(
            rig.controls().pushes(),
            if [Profile::P5, Profile::P5Vendor6].contains(&rig.adapter.profile()) { 2 } else { 0 }
        );
    });
}

#[test]
fn qps_beyond_the_push_buffers_do_without_until_one_is_freed() {
    on(&[Profile::P5], |rig| {
        let window = rig.window(4);
        let write = |end: &mut End| {
            end.post(Request::write(b"push", window.remote()));
            end.done();
        };
        let mut pairs: Vec<_> = (0..10).map(|_| rig.pair()).collect();
        pairs.iter_mut().flat_map(|(near, far)| [near, far]).for_each(write);
        assert_eq!(rig.controls().pushes(), 15);
        pairs.clear();
        write(&mut rig.pair().0);
        assert_eq!(rig.controls().pushes(), 16);
    });
}

#[test]
fn a_request_with_no_sges_has_no_length_and_takes_one_psn() {
    on_every_profile(|rig| {
        let ((mut near, mut far), window) = (rig.pair(), rig.window(8));
        far.expect(0..4);
        let (first_psn, trace) = (far.qp.query().unwrap().recv_psn, rig.controls().trace());
        let mut batch = near.qp.send.batch();
        batch.add(Request::send(rig.buffer(&[1; 64]))).unwrap();
        // SAFETY: the lists are empty.
        unsafe {
            batch.add_raw(Request::send(&[])).unwrap();
            batch.add_raw(Request::write_with_immediate(&[], window.remote(), 9)).unwrap();
        }
        batch.add(Request::send(b"after")).unwrap();
        batch.commit();
        let sizes: Vec<_> = wire::sends(&trace).iter().map(|wqe| wqe[2]).collect();
        assert_eq!(sizes, [3, 2, 2, 3]);
        assert_eq!([(); 4].map(|()| far.done().byte_len()), [64, 0, 0, 5]);
        assert_eq!(far.qp.query().unwrap().recv_psn, (first_psn + 4) % (1 << 24));
    });
}

#[test]
fn sends_before_rts_are_refused_with_their_buffer() {
    on_every_profile(|rig| {
        let mut end = rig.end::<Rc>(|it| it);
        let buffer =
            refused(end.qp.send.post(Request::send(rig.buffer(b"early"))), &["INIT", "RTS"]).value;
        end.reset();
        let refusal = refused(end.qp.send.post(Request::send(buffer)), &["RESET", "RTS"]);
        assert_eq!((refusal.error.errno(), &*refusal.value), (libc::EINVAL, &b"early"[..]));
    });
}

#[test]
fn only_a_full_queue_is_reported_as_full() {
    on_every_profile(|rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(64));
        let depth = near.qp.capacity().send_depth.into();
        for id in 0..depth {
            near.post(Request::write(b"fill", window.remote()).id(id));
        }
        for sges in [3, 14, 64] {
            let posted =
                near.qp.send.post(Request::write(rig.chain(&vec![0; sges], 1), window.remote()));
            let refusal = refused(posted, &[&format!("number of SGEs is {sges}")]);
            assert_eq!(
                (refusal.error.errno(), refusal.value.segments().count()),
                (libc::EINVAL, sges)
            );
        }
        let full =
            refused(near.qp.send.post(Request::write(b"more", window.remote())), &["full"]).error;
        assert!(matches!(full, Error::QueueFull { .. }) && full.errno() == libc::ENOMEM);
        assert_eq!(near.outcomes(), all(0..depth, Status::Success));
    });
}

#[test]
fn small_requests_in_a_queue_for_large_ones_each_come_back_once() {
    on_every_profile(|rig| {
        let ((mut near, _far), window) = (rig.pair_with(|it| it.sges(6, 1)), rig.window(8));
        let write = |id| Request::write(b"x", window.remote()).id(id);
        let taken = (0..1000).take_while(|&id| near.qp.send.post(write(id)).is_ok()).count() as u64;
        assert_eq!(taken, near.qp.capacity().send_depth.into());
        assert_eq!(near.outcomes(), all(0..taken, Status::Success));
    });
}

#[test]
fn a_queue_holds_its_depth_lap_after_lap_with_every_eighth_signalled() {
    on_every_profile(|rig| {
        for depth in [1, 100, 127] {
            let ((mut near, _far), window) =
                (rig.pair_with(|it| it.depths(depth, 1)), rig.window(96));
            let depth = u64::from(depth);
            for first in (0..1000).step_by(depth as usize) {
                let ids = first..first + depth;
                let signalled = |id: &u64| id % 8 == 7 || id + 1 == ids.end;
                rig.controls().pause();
                for id in ids.clone() {
                    let write = Request::write(&[1; 96], window.remote()).id(id);
                    near.post(if signalled(&id) { write } else { write.unsignaled() });
                }
                rig.controls().resume();
                assert_eq!(near.outcomes(), all(ids.clone().filter(signalled), Status::Success));
            }
        }
    });
}

#[test]
fn unsignalled_buffers_come_back_with_the_next_completion() {
    on_every_profile(|rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(8));
        near.post(Request::write(rig.buffer(b"held"), window.remote()).id(1).unsignaled());
        near.post(Request::write(b"copied", window.remote()).id(2).unsignaled());
        assert_eq!(near.outcomes(), []);
        near.post(Request::write(b"last", window.remote()).id(3));
        let (held, last) = (near.done(), near.done());
        assert_eq!((held.id(), held.is_signaled(), data(&held)), (1, false, b"held".to_vec()));
        assert_eq!((last.id(), last.is_signaled()), (3, true));
    });
}

#[test]
fn a_queue_full_of_unsignalled_requests_drains_by_polling() {
    on_every_profile(|rig| {
        for depth in [1, 2, 16] {
            let ((mut near, _far), window) =
                (rig.pair_with(|it| it.depths(depth, 1)), rig.window(8));
            for _ in 0..1000 {
                if near.qp.send.room() == 0 {
                    assert_eq!(near.outcomes(), []);
                }
                near.post(Request::write(b"quiet", window.remote()).unsignaled());
            }
        }
    });
}

#[test]
fn a_p4_ud_qp_is_refreshed_before_it_stalls() {
    const STALLS_AFTER: u32 = 1 << 23;
    const BATCH: u32 = 4096;
    on(&[Profile::P4], |rig| {
        let (mut end, way) =
            (rig.end::<bnxt_re::Ud>(|it| it.depths(BATCH, 1)), rig.address_handle());
        end.qp.activate(QKEY).unwrap();
        // With the link down the adapter has least to do for each.
        rig.controls().set_port_up(false);
        let (send, sent) = std::sync::mpsc::channel();
        rig.controls().observe(move |traced| {
            if let bnxt_re_sim::Traced::Command { number, .. } = traced {
                send.send(number).unwrap();
            }
        });
        for _ in 0..=STALLS_AFTER / BATCH {
            let datagram = || Request::datagram(b"", &way, 0, QKEY);
            let mut batch = end.qp.send.batch();
            (1..BATCH).for_each(|_| batch.add(datagram().unsignaled()).unwrap());
            batch.add(datagram()).unwrap();
            batch.commit();
            end.done();
        }
        assert_eq!(sent.try_iter().collect::<Vec<_>>(), [MODIFY_QP; 2]);
        rig.controls().observe(drop);
    });
}

#[test]
fn posting_and_polling_neither_allocate_nor_enter_the_kernel() {
    spy::on_every_profile(|rig| {
        let (srq, window) = (rig.pd.create_srq(4, 1).unwrap(), rig.window(64));
        let mut near = rig.end(|it| it);
        let mut far = rig.peer_of(&near.qp, |it| it.srq(&srq));
        let mut buffers = vec![rig.space(64), rig.chain(&[0; 64], 32), rig.space(64)];
        // A CQ learns of its QPs at its first poll.
        assert_eq!((near.outcomes(), far.outcomes()), (vec![], vec![]));
        let before = (spy::allocations(), spy::commands());
        for _ in 0..3000 {
            srq.post(0, buffers.pop().unwrap()).unwrap();
            let mut batch = near.qp.send.batch();
            batch.add(Request::write(b"inline", window.remote()).unsignaled()).unwrap();
            batch.add(Request::send(buffers.pop().unwrap())).unwrap();
            batch.commit();
            near.qp.recv.post(0, buffers.pop().unwrap()).unwrap();
            far.post(Request::send(b"reply").unsignaled());
            let (sent, reply) = (near.done(), near.done());
            buffers.extend([reply, sent, far.done()].map(|it| it.into_buffer().unwrap()));
            assert!(near.cq.poll().unwrap().is_none() && far.cq.poll().unwrap().is_none());
        }
        assert_eq!((spy::allocations(), spy::commands()), before);
        drop(rig.space(1));
        assert!(spy::allocations() > before.0 && spy::commands() > before.1, "the spy is blind");
    });
}

#[test]
fn a_retransmit_entry_names_its_wqe_as_the_doorbell_does() {
    on_every_profile(|rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(8));
        let trace = rig.controls().trace();
        for _ in 0..3 {
            near.post(Request::write(b"x", window.remote()));
            near.done();
        }
        let start = |traced| match traced {
            Traced::Retransmit { bytes, .. } => match rig.context.chip() {
                Chip::P4 => None,
                _ => Some(wire::number(&bytes, if bytes.len() == 8 { 6 } else { 8 }, 2)),
            },
            _ => None,
        };
        let wanted: &[u64] = match (rig.context.chip(), rig.context.wqe_mode()) {
            (Chip::P4, _) => &[],
            (_, WqeMode::Static) => &[0, 1, 2],
            _ => &[0, 3, 6],
        };
        assert_eq!(trace.take().into_iter().filter_map(start).collect::<Vec<_>>(), wanted);
    });
}
