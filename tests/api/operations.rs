//! Every RC operation moves the right bytes and reports the right things.

use std::sync::atomic::Ordering;

use bnxt_re::{Access, Opcode, Request, Sge, Status};
use bnxt_re_sim::{Adapter, Profile};

use crate::support::*;

/// Around the edges of a packet of 4096 bytes.
const LENGTHS: [usize; 7] = [0, 1, 255, 4095, 4096, 4097, 70_001];
const IMMEDIATE: u32 = 0x0102_0304;

#[test]
fn sends_arrive_whole_at_every_length() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair();
        for length in LENGTHS {
            let message = pattern(length as u64, length);
            far.qp.recv.post(u64::MAX, rig.space(length + 7)).unwrap();
            near.post(Request::send(rig.buffer(&message)).id(5));
            let (sent, got) = (near.done(), far.done());
            assert_eq!(
                (sent.id(), sent.opcode(), sent.qp_number()),
                (5, Opcode::Send, near.qp.number())
            );
            assert_eq!(
                (got.id(), got.opcode(), got.qp_number()),
                (u64::MAX, Opcode::Receive, far.qp.number())
            );
            assert_eq!((got.immediate(), got.invalidated_rkey(), got.sender()), (None, None, None));
            for completion in [sent, got] {
                assert_eq!(completion.byte_len() as usize, length);
                assert_eq!(data(&completion), message);
            }
        }
    });
}

#[test]
fn a_send_carries_its_immediate() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair();
        far.expect(0..1);
        near.post(Request::send_with_immediate(b"hello", IMMEDIATE));
        let got = far.done();
        assert_eq!((got.immediate(), got.invalidated_rkey()), (Some(IMMEDIATE), None));
        assert_eq!(data(&got), b"hello");
    });
}

#[test]
fn a_send_with_invalidate_reports_the_key_and_ends_it() {
    on_every_profile(|rig| {
        let ((mut near, mut far), window) = (rig.pair(), rig.window(8));
        let (rkey, trace) = (window.remote().rkey, rig.controls().trace());
        far.expect(0..1);
        near.post(Request::send_with_invalidate(b"done", rkey));
        assert_eq!(wire::sends(&trace)[0][0], 2);
        assert_eq!(near.done().opcode(), Opcode::Send);
        let got = far.done();
        assert_eq!((got.invalidated_rkey(), got.immediate()), (Some(rkey), None));
        near.post(Request::write(b"late", window.remote()));
        assert_eq!(near.next().status(), Status::RemoteAccess);
        assert_eq!(contents(&window), [0; 8]);
    });
}

#[test]
fn writes_and_reads_touch_exactly_their_range() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair();
        for length in LENGTHS {
            let (message, window) = (pattern(1, length), rig.window(length + 6));
            let place = window.remote().offset(3);
            near.post(Request::write(rig.buffer(&message), place));
            assert_eq!(near.done().opcode(), Opcode::Write);
            assert_eq!(contents(&window), [&[0; 3], &message[..], &[0; 3]].concat());
            near.post(Request::read(rig.buffer(&vec![0; length]), place));
            let read = near.done();
            assert_eq!((read.opcode(), read.byte_len() as usize), (Opcode::Read, length));
            assert_eq!(data(&read), message);
        }
        assert_eq!(far.outcomes(), []);
    });
}

#[test]
fn a_write_with_immediate_uses_up_a_receive_and_leaves_it_empty() {
    on_every_profile(|rig| {
        let ((mut near, mut far), window) = (rig.pair(), rig.window(5000));
        far.expect(0..1);
        let message = rig.buffer(&pattern(2, 5000));
        near.post(Request::write_with_immediate(message, window.remote(), IMMEDIATE));
        let got = far.done();
        assert_eq!(
            (got.opcode(), got.immediate(), got.byte_len()),
            (Opcode::ReceiveWrite, Some(IMMEDIATE), 5000)
        );
        assert_eq!(data(&got), b"");
        assert_eq!(contents(&window), pattern(2, 5000));
    });
}

#[test]
fn atomics_change_the_word_and_return_the_old_one_where_the_chip_has_them() {
    on_every_profile(|rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(16));
        let word = window.remote().offset(8);
        window.words()[1].store(100, Ordering::Relaxed);
        let steps = [
            (Request::fetch_add(rig.space(8), word, 5), Opcode::FetchAdd, 100u64, 105),
            (Request::compare_swap(rig.space(8), word, 104, 7), Opcode::CompareSwap, 105, 105),
            (Request::compare_swap(rig.space(64), word, 105, 7), Opcode::CompareSwap, 105, 7),
        ];
        for (request, opcode, old, new) in steps {
            let posted = near.qp.send.post(request);
            if !rig.context.limits().atomics {
                assert_eq!(refused(posted, &["no atomics"]).error.errno(), libc::EINVAL);
                continue;
            }
            posted.unwrap();
            let done = near.done();
            assert_eq!((done.opcode(), done.byte_len()), (opcode, 8));
            assert_eq!(data(&done)[..8], old.to_ne_bytes());
            assert_eq!(window.words()[1].load(Ordering::Relaxed), new);
        }
    });
}

#[test]
fn an_atomic_needs_one_buffer_of_eight_bytes() {
    on(&[Profile::P5, Profile::P7], |rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(8));
        for (old, fault) in [(rig.chain(&[0; 8], 4), "SGEs is 2"), (rig.space(7), "length is 7")] {
            let posted = near.qp.send.post(Request::fetch_add(old, window.remote(), 1));
            assert_eq!(refused(posted, &[fault]).error.errno(), libc::EINVAL);
        }
        assert_eq!(contents(&window), [0; 8]);
    });
}

#[test]
fn scatter_lists_of_every_length_gather_and_scatter() {
    on_every_profile(|rig| {
        let most = rig.context.limits().sges;
        let ((mut near, mut far), window) =
            (rig.pair_with(|it| it.sges(most, most)), rig.window(20_000));
        for count in 1..=most as usize {
            let message = pattern(count as u64, count * 1000);
            far.qp.recv.post(0, rig.chain(&vec![0; count * 1300], 1300)).unwrap();
            let mut batch = near.qp.send.batch();
            batch.add(Request::send(rig.chain(&message, 1000))).unwrap();
            batch.add(Request::write(rig.chain(&message, 1000), window.remote())).unwrap();
            batch
                .add(Request::read(rig.chain(&vec![0; message.len()], 1100), window.remote()))
                .unwrap();
            batch.commit();
            for completion in [far.done(), near.done(), near.done(), near.done()] {
                assert_eq!(data(&completion), message);
            }
        }
    });
}

#[test]
fn a_fenced_send_carries_what_the_read_before_it_fetched() {
    on_every_profile(|rig| {
        let ((mut near, mut far), window) = (rig.pair(), rig.window(64));
        window.write_at(0, &pattern(3, 64)).unwrap();
        let mut memory = [0u8; 64];
        far.expect(0..1);
        // SAFETY: the memory outlives the region and the requests, and nothing refers to it.
        unsafe {
            let region = rig.pd.register(&raw mut memory, Access::LOCAL_WRITE).unwrap();
            let list = [Sge { address: region.remote().address, length: 64, lkey: region.lkey() }];
            let mut batch = near.qp.send.batch();
            batch.add_raw(Request::read(&list[..], window.remote()).unsignaled()).unwrap();
            batch.add_raw(Request::send(&list[..]).fenced().id(2)).unwrap();
            batch.commit();
            assert_eq!(near.outcomes(), [(2, Status::Success)]);
        }
        assert_eq!(data(&far.done()), pattern(3, 64));
    });
}

#[test]
fn raw_and_safe_requests_share_a_queue() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair();
        let mut memory = *b"raw.....";
        // SAFETY: the memory outlives the region and the requests, and nothing refers to it.
        unsafe {
            let region = rig.pd.register(&raw mut memory, Access::LOCAL_WRITE).unwrap();
            let part = |offset, length| {
                [Sge { address: region.remote().address + offset, length, lkey: region.lkey() }]
            };
            far.qp.recv.post_raw(1, &part(4, 4)).unwrap();
            far.expect(2..3);
            near.post(Request::send(rig.buffer(b"safe")));
            near.qp.send.post_raw(Request::send(&part(0, 3))).unwrap();
            assert!(near.done().buffer().is_some() && near.done().buffer().is_none());
            assert!(far.done().buffer().is_none());
            region.close().unwrap();
        }
        assert_eq!(data(&far.done()), b"raw");
        assert_eq!(&memory, b"raw.safe");
    });
}

#[test]
fn contexts_of_one_adapter_reach_each_other() {
    on_every_profile(|rig| {
        let other = Rig::open(&rig.adapter);
        let mut near = rig.end(|it| it);
        let mut far = other.peer_of(&near.qp, |it| it);
        far.expect(0..1);
        near.post(Request::send(b"across"));
        assert_eq!(data(&far.done()), b"across");
    });
}

#[test]
fn whichever_packet_is_lost_it_is_resent_across_the_psn_wrap() {
    const PACKETS: u64 = 9;
    on_every_profile(|rig| {
        for lost in 1..=PACKETS {
            let (mut near, mut far) = (rig.end(|it| it), rig.end(|it| it));
            connect_impatiently(&near.qp, &far.qp, 0xff_fffe, 7);
            rig.controls().drop_nth_packet(lost);
            let messages = [pattern(1, 1000), pattern(2, 0), pattern(3, 769)];
            let mut batch = near.qp.send.batch();
            for message in &messages {
                far.qp.recv.post(0, rig.space(1000)).unwrap();
                batch.add(Request::send(rig.buffer(message))).unwrap();
            }
            let before = rig.controls().packets_sent();
            batch.commit();
            for message in messages {
                near.done();
                assert_eq!(data(&far.done()), message);
            }
            assert!(rig.controls().packets_sent() - before > PACKETS + 1);
        }
    });
}

#[test]
fn messages_survive_seeded_loss_for_several_laps() {
    for &profile in Profile::ALL {
        on_adapter(Adapter::builder(profile).loss(0.02).seed(7).build().unwrap(), |rig| {
            let (mut near, mut far) = (rig.end(|it| it), rig.end(|it| it));
            connect_impatiently(&near.qp, &far.qp, 0, 7);
            let (mut out, mut space) = (rig.space(700), rig.space(700));
            for round in 0..900 {
                out.copy_from(&pattern(round, round as usize % 700)).unwrap();
                far.qp.recv.post(0, space).unwrap();
                near.post(Request::send(out));
                (out, space) =
                    (near.done().into_buffer().unwrap(), far.done().into_buffer().unwrap());
                assert_eq!(*out, *space);
            }
        });
    }
}
