//! Arenas, and buffers that are split, narrowed, frozen and lent.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};

use bnxt_re::abi::uverbs::command::REG_MR;
use bnxt_re::{Access, Buffer, Opcode, Request, Status};
use bnxt_re_sim::{Profile, Traced};
use memmap2::MmapMut;

use crate::support::*;

const LOCAL: Access = Access::LOCAL_WRITE;

#[test]
fn a_vec_a_box_and_a_mapping_are_used_in_place_and_given_back() {
    fn round_trip<M: AsMut<[u8]> + Send + 'static>(rig: &Rig, mut memory: M) {
        let (mut near, mut far) = rig.pair();
        memory.as_mut()[3..8].copy_from_slice(b"moved");
        let start = memory.as_mut().as_ptr();
        let arena = rig.pd.create_arena(memory, LOCAL).unwrap();
        far.qp.recv.post(0, arena.buffer_at(20..).unwrap()).unwrap();
        near.post(Request::send(arena.buffer_at(3..8).unwrap()));
        drop((near.done(), far.done()));
        let mut memory = arena.close().unwrap();
        assert_eq!(memory.as_mut().as_ptr(), start);
        assert_eq!(&memory.as_mut()[19..26], b"\0moved\0");
    }
    on_every_profile(|rig| {
        round_trip(rig, vec![0; 64]);
        round_trip(rig, Box::<[u8]>::from([0; 64]));
        round_trip(rig, MmapMut::map_anon(2 << 20).unwrap());
    });
}

#[test]
fn an_arena_reaches_past_4_gib() {
    const PIECE: usize = 32 << 20;
    const SIZE: usize = (4 << 30) + PIECE;
    on(&[Profile::P7], |rig| {
        // All but the last piece show the same pages, so that the test needs little memory.
        let mut memory = MmapMut::map_anon(SIZE).unwrap();
        // SAFETY: the descriptor is new, and the addresses that are replaced are the mapping's own.
        unsafe {
            let file = File::from_raw_fd(libc::memfd_create(c"piece".as_ptr(), 0));
            file.set_len(PIECE as u64).unwrap();
            for offset in (0..SIZE - PIECE).step_by(PIECE) {
                let at = memory.as_mut_ptr().add(offset).cast();
                let flags = libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_POPULATE;
                let rights = libc::PROT_READ | libc::PROT_WRITE;
                assert_eq!(libc::mmap(at, PIECE, rights, flags, file.as_raw_fd(), 0), at);
            }
        }
        let (arena, (mut near, _far)) = (rig.pd.create_arena(memory, LOCAL).unwrap(), rig.pair());
        refused(arena.buffer(3 << 30), &["capacity is 3221225472", "limit is 2147483648"]);
        let [mut low, high] = [(); 2].map(|()| arena.buffer(2 << 30).unwrap());
        refused(low.join(high), &["limit is 2147483648"]);

        let mut source = arena.buffer_at(SIZE - 4..).unwrap();
        source.copy_from(b"high").unwrap();
        let lent = arena.buffer_at(SIZE - 8..SIZE - 4).unwrap().lend().unwrap();
        near.post(Request::write(source, lent.remote()));
        drop((near.done(), lent, low));
        let memory = arena.close().unwrap();
        assert_eq!(
            (&memory[SIZE - 8..], &memory[PIECE - 8..PIECE]),
            (&b"highhigh"[..], &[0; 8][..])
        );
    });
}

#[test]
fn an_arena_says_what_it_cannot_do_and_loses_nothing() {
    on(&[Profile::P7], |rig| {
        let memory = refused(rig.pd.create_arena(vec![7; 100], Access::all()), &["remote"]).value;
        rig.controls().fail_nth_call(1, libc::ENOMEM);
        let memory = refused(rig.pd.create_arena(memory, LOCAL), &["ulimit"]).value;
        refused(rig.pd.create_arena(Vec::new(), LOCAL), &["length is 0"]);

        let arena = rig.pd.create_arena(memory, LOCAL).unwrap();
        let middle = arena.buffer_at(40..70).unwrap();
        refused(arena.buffer(41), &["is 41", "limit is 40"]);
        refused(arena.buffer(0), &["minimum is 1"]);
        refused(arena.buffer_at(69..71), &["holds some of 69..71"]);
        refused(arena.buffer_at(90..=100), &["end is 101", "limit is 100"]);
        assert_eq!(arena.buffer(30).unwrap().as_ptr(), middle.as_ptr_range().end);
        let arena = refused(arena.close(), &["30 bytes"]).value;
        drop(middle);
        rig.controls().fail_nth_call(1, libc::EBUSY);
        let arena = refused(arena.close(), &["dereg_mr"]).value;
        assert_eq!((arena.size(), arena.buffer(100).unwrap().len()), (100, 100));
        assert_eq!(arena.close().unwrap(), [7; 100]);
    });
}

#[test]
fn parts_travel_apart_and_join_only_as_they_were() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair();
        let mut head = rig.buffer(b"abcd....ijkl");
        head.set_len(10).unwrap();
        refused(head.split_off(0), &["minimum is 1"]);
        refused(head.split_off(12), &["limit is 11"]);
        let mut middle = head.split_off(4).unwrap();
        let tail = middle.split_off(4).unwrap();
        assert_eq!((&tail[..], tail.capacity()), (&b"ij"[..], 4));

        far.qp.recv.post(0, middle).unwrap();
        near.post(Request::send(head));
        let [mut head, mut middle] = [near.done(), far.done()].map(|it| it.into_buffer().unwrap());
        let tail = refused(head.join(tail), &["does not follow"]).value;
        refused(head.join(rig.space(8).split_off(4).unwrap()), &["does not follow"]);
        let mut tail = refused(middle.join(tail.chain(rig.space(1))), &["chain"]).value;
        tail.unchain();
        middle.join(tail).and(head.join(middle)).unwrap();
        assert_eq!((&head[..], head.capacity()), (&b"abcdabcdij"[..], 12));
    });
}

#[test]
fn a_request_uses_only_the_range_that_is_set() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair();
        let (mut from, mut into) = (rig.buffer(b"0123456789"), rig.buffer(b"----------"));
        refused(from.set_range(4..11), &["end is 11", "limit is 10"]);
        refused(from.set_range(11..), &["start is 11", "limit is 10"]);
        from.set_range(1..3).and(from.set_range(6..9)).and(into.set_range(2..5)).unwrap();
        far.qp.recv.post(0, into).unwrap();
        near.post(Request::send(from));
        let mut into = far.done().into_buffer().unwrap();

        // What is out of view stays with the part beside it.
        let tail = into.split_off(1).unwrap();
        into.join(tail).unwrap();
        assert_eq!(&into[..], b"678");
        into.set_range(..).unwrap();
        assert_eq!(into.as_ref(), b"--678-----");
    });
}

#[test]
fn many_queues_send_one_frozen_buffer_at_once() {
    spy::on_every_profile(|rig| {
        let value = rig.chain(b"one value", 5).freeze();
        let mut pairs: Vec<_> = (0..4).map(|_| rig.pair()).collect();
        rig.controls().pause();
        for (near, far) in &mut pairs {
            far.expect(0..2);
            near.post(Request::send(value.slice(1..3).unwrap()).unsignaled());
            let allocations = spy::allocations();
            near.post(Request::send(value.clone()));
            assert_eq!(spy::allocations(), allocations);
        }
        let value = refused(value.thaw(), &["still in use"]).value;
        assert_eq!(&value[..], b"one v");
        rig.controls().resume();
        for (near, far) in &mut pairs {
            assert_eq!([data(&far.done()), data(&far.done())], [&b"ne"[..], b"one value"]);
            assert_eq!(&near.done().into_frozen().unwrap()[..], b"ne");
            assert_eq!(near.done().into_frozen().unwrap().as_ptr(), value.as_ptr());
        }
        assert_eq!(format!("{:?}", value.thaw().unwrap()), "Buffer(5/5 + 4/4)");
    });
}

#[test]
fn peers_read_a_frozen_buffer_and_nothing_beside_it_until_it_thaws() {
    on_every_profile(|rig| {
        let attempt = |request: Request<_, Buffer>| {
            let (mut near, _far) = rig.pair();
            near.post(request);
            let completion = near.next();
            completion.check().map(|()| data(&completion))
        };
        let whole = rig.buffer(b"secret|public|secret").freeze();
        let part = whole.slice(7..13).unwrap();
        let place = part.remote().unwrap();
        assert_eq!(part.clone().remote().unwrap(), place);
        assert_eq!(attempt(Request::read(rig.space(6), place)).unwrap(), b"public");
        assert_eq!(attempt(Request::read(rig.space(7), place)), Err(Status::RemoteAccess));
        assert_eq!(attempt(Request::write(rig.space(1), place)), Err(Status::RemoteAccess));

        let part = refused(part.thaw(), &["still in use"]).value;
        drop(whole);
        rig.controls().fail_nth_call(1, libc::EBUSY);
        let part = refused(part.thaw(), &["dereg_mr"]).value;
        assert_eq!(part.thaw().unwrap().len(), 20);
        assert_eq!(attempt(Request::read(rig.space(6), place)), Err(Status::RemoteAccess));
    });
}

#[test]
fn a_peer_fills_a_lent_buffer_in_place_and_says_so_with_no_receive_buffer() {
    on_every_profile(|rig| {
        let srq = rig.pd.create_srq(4, 1).unwrap();
        for shared in [false, true] {
            let mut near = rig.end(|it| it);
            let mut far = rig.peer_of(&near.qp, |it| if shared { it.srq(&srq) } else { it });
            if shared { srq.post_empty(4) } else { far.qp.recv.post_empty(4) }.unwrap();
            let (bytes, buffer) = (pattern(1, 20_000), rig.space(20_000));
            let (start, lent) = (buffer.as_ptr(), buffer.lend().unwrap());
            near.post(Request::write_with_immediate(rig.buffer(&bytes), lent.remote(), 9));
            let notice = far.done();
            assert_eq!((notice.id(), notice.opcode()), (4, Opcode::ReceiveWrite));
            assert_eq!((notice.immediate(), notice.byte_len()), (Some(9), 20_000));
            let buffer = lent.reclaim().unwrap();
            assert!(buffer.as_ptr() == start && *buffer == bytes);
        }
    });
}

#[test]
fn a_buffer_that_cannot_be_lent_comes_back() {
    on(&[Profile::P7], |rig| {
        let buffer = rig.buffer(b"kept");
        rig.controls().fail_nth_call(1, libc::ENOMEM);
        let mut buffer = refused(buffer.lend(), &["reg_mr"]).value;
        assert_eq!(&buffer[..], b"kept");
        buffer.set_len(0).unwrap();
        refused(buffer.lend(), &["length is 0"]);
    });
}

#[test]
fn relaxed_ordering_reaches_the_kernel_only_when_asked_for() {
    on_every_profile(|rig| {
        let (trace, relaxed) = (rig.controls().trace(), Access::RELAXED_ORDERING);
        let _plain = rig.pd.expose(8, Access::all()).unwrap();
        let arena = rig.pd.create_arena([0; 8], relaxed).unwrap();
        let _lent = arena.buffer(8).unwrap().lend().unwrap();
        let access_flags = |traced| match traced {
            Traced::Command { number: REG_MR, core, .. } => Some(wire::number(&core, 36, 4)),
            _ => None,
        };
        let flags: Vec<_> = trace.take().into_iter().filter_map(access_flags).collect();
        assert_eq!(flags, [0xf, 0x10_0001, 0x10_0003]);

        // As a kernel before 5.6 does.
        rig.controls().fail_nth_call(1, libc::EINVAL);
        rig.pd.expose(8, Access::REMOTE_READ | relaxed).unwrap();
    });
}

#[test]
fn copies_of_exposed_memory_are_exact_at_every_offset_and_length() {
    on(&[Profile::P7], |rig| {
        let (window, mut model) = (rig.window(181), vec![0; 181]);
        for offset in 0..41 {
            for length in 0..=140 {
                let (bytes, mut read) = (pattern((offset + length) as u64, length), [0; 142]);
                window.write_at(offset, &bytes).unwrap();
                model[offset..][..length].copy_from_slice(&bytes);
                window.read_at(offset, &mut read[1..=length]).unwrap();
                assert!(read[1..=length] == bytes && (read[0], read[length + 1]) == (0, 0));
                assert_eq!(contents(&window), model);
            }
        }
    });
}
