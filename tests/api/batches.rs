//! Batches go out together, or not at all.

use bnxt_re::{Request, Status};

use crate::support::*;

#[test]
fn a_batch_rings_once_and_only_when_committed() {
    on_every_profile(|rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(8));
        let (one, two, trace) = (rig.buffer(b"left"), rig.buffer(b"over"), rig.controls().trace());
        near.qp.send.batch().commit();
        let mut batch = near.qp.send.batch();
        batch.add(Request::write(one, window.remote()).id(0)).unwrap();
        batch.add(Request::write(two, window.remote().offset(4)).id(1)).unwrap();
        assert_eq!(wire::doorbells(&trace), []);
        batch.commit();
        assert_eq!(wire::doorbells(&trace), [0]);
        assert_eq!(contents(&window), b"leftover");
        assert_eq!(near.outcomes(), all(0..2, Status::Success));
    });
}

#[test]
fn long_batches_of_plain_and_inline_requests_cross_the_ring_end() {
    const BATCH: u64 = 128;
    on_every_profile(|rig| {
        let (mut near, _far) = rig.pair_with(|it| it.depths(BATCH as u32, 1));
        for round in 0..12 {
            let (window, message) =
                (rig.window(BATCH as usize * 70), pattern(round, BATCH as usize * 70));
            let mut buffers = rig.pd.buffers(BATCH as usize, 70).unwrap();
            let mut batch = near.qp.send.batch();
            for (id, part) in (0..).zip(message.chunks(70)) {
                let (place, mut buffer) = (window.remote().offset(id * 70), buffers.pop().unwrap());
                buffer.copy_from(part).unwrap();
                match id % 3 {
                    0 => batch.add(Request::write(buffer, place).id(id)).unwrap(),
                    _ => batch.add(Request::write(part, place).id(id)).unwrap(),
                }
            }
            batch.commit();
            assert_eq!(near.outcomes(), all(0..BATCH, Status::Success));
            assert_eq!(contents(&window), message);
        }
    });
}

#[test]
fn an_aborted_batch_returns_its_buffers_and_its_psns() {
    on_every_profile(|rig| {
        let (mut near, mut far) = (rig.end(|it| it), rig.end(|it| it));
        connect_impatiently(&near.qp, &far.qp, 0x12_3456, 7);
        for _ in 0..2 {
            let mut batch = near.qp.send.batch();
            batch.add(Request::send(rig.space(4096))).unwrap();
            batch.add(Request::send(b"inline")).unwrap();
            batch.add(Request::send(rig.space(5))).unwrap();
            assert_eq!(batch.abort().iter().map(|it| it.len()).collect::<Vec<_>>(), [4096, 5]);
            // Only a resend looks at the PSNs that the provider has written.
            rig.controls().drop_nth_packet(2);
            far.qp.recv.post(0, rig.space(1000)).unwrap();
            near.post(Request::send(rig.buffer(&pattern(1, 1000))).id(9));
            assert_eq!((near.done().id(), data(&far.done())), (9, pattern(1, 1000)));
        }
    });
}

#[test]
fn a_refusal_spoils_neither_its_batch_nor_the_next() {
    on_every_profile(|rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(8));
        let write = |id| Request::write(b"fine", window.remote()).id(id);
        let depth = near.qp.capacity().send_depth.into();
        for _ in 0..2 {
            let mut batch = near.qp.send.batch();
            refused(batch.add(Request::write(&[0; 1000], window.remote())), &["inline length"]);
            (0..depth).for_each(|id| batch.add(write(id)).unwrap());
            refused(batch.add(write(depth)), &["full"]);
            batch.commit();
            assert_eq!(near.outcomes(), all(0..depth, Status::Success));
        }
    });
}

#[test]
fn a_queue_that_fills_after_an_aborted_batch_still_drains() {
    on_every_profile(|rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(8));
        let quiet = || Request::write(b"quiet", window.remote()).unsignaled();
        near.post(quiet());
        let room = near.qp.send.room();
        let mut batch = near.qp.send.batch();
        (0..room).for_each(|_| batch.add(quiet()).unwrap());
        drop(batch);
        (0..room).for_each(|_| near.post(quiet()));
        assert_eq!(near.outcomes(), []);
        assert_eq!(near.qp.send.room(), room + 1);
    });
}

#[test]
fn polling_makes_room_for_unsignalled_batches_of_any_length() {
    on_every_profile(|rig| {
        for (depth, length) in [(64, 3), (16, 5), (16, 9), (16, 16), (7, 2)] {
            let (mut near, _far) = rig.pair_with(|it| it.depths(depth, 1));
            let window = rig.window(8);
            let try_batch = |near: &mut End| {
                let mut batch = near.qp.send.batch();
                let write = || Request::write(b"quiet", window.remote()).unsignaled();
                let fits = (0..length).all(|_| batch.add(write()).is_ok());
                if fits {
                    batch.commit()
                } else {
                    drop(batch.abort())
                }
                fits
            };
            for sent in 0..100 {
                if !try_batch(&mut near) {
                    assert_eq!(near.outcomes(), []);
                    assert!(try_batch(&mut near), "stuck after {sent} batches of {length}");
                }
            }
        }
    });
}
