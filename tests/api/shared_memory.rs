//! Attempts to cause undefined behaviour with arenas, frozen buffers and lent ones, from safe Rust.
#![forbid(unsafe_code)]

use std::mem::forget;
use std::sync::Arc;

use bnxt_re::{Access, Arena, Remote, Request, Status};
use bnxt_re_sim::{Adapter, Profile};

use crate::support::*;

fn leaking(test: impl FnOnce(&Rig)) {
    on_adapter_leaking(&Adapter::new(Profile::P7), test);
}

/// Memory whose life a test can watch, by the count of its `Arc`.
struct Watched([u8; 64], #[expect(dead_code, reason = "it is only counted")] Arc<()>);

impl AsMut<[u8]> for Watched {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// An arena, and a way to ask whether its memory is still allocated.
fn watched(rig: &Rig) -> (Arena<Watched>, impl Fn() -> bool + use<>) {
    let life = Arc::new(());
    let arena = rig.pd.create_arena(Watched([0; 64], life.clone()), Access::LOCAL_WRITE);
    (arena.unwrap(), move || Arc::strong_count(&life) > 1)
}

fn write(rig: &Rig, bytes: &[u8], place: Remote) -> Status {
    let (mut near, _far) = rig.pair();
    near.post(Request::write(rig.buffer(bytes), place));
    near.next().status()
}

#[test]
fn an_arena_that_is_dropped_in_flight_lasts_until_its_buffers_are_back() {
    on_every_profile(|rig| {
        let ((arena, is_allocated), (mut near, mut far)) = (watched(rig), rig.pair());
        rig.controls().pause();
        far.qp.recv.post(0, arena.buffer(32).unwrap()).unwrap();
        near.post(Request::send(arena.buffer(32).unwrap().freeze()));
        drop(refused(arena.close(), &["64 bytes"]));
        rig.controls().resume();
        drop(far.done());
        assert!(is_allocated());
        drop(near.done());
        assert!(!is_allocated());
    });
}

#[test]
fn bytes_that_are_forgotten_in_any_form_are_never_dealt_out_again() {
    leaking(|rig| {
        let (arena, is_allocated) = watched(rig);
        let quarter = || arena.buffer(16).unwrap();
        let lent = quarter().lend().unwrap();
        let place = lent.remote();
        forget((quarter(), quarter().freeze().slice(..1), lent));
        let last = quarter();
        assert_eq!((arena.available(), write(rig, &[1; 16], place)), (0, Status::Success));
        assert_eq!(*last, [0; 16]);
        drop(last);
        drop(refused(arena.close(), &["48 bytes"]));
        assert!(is_allocated());
    });
}

#[test]
fn memory_whose_key_the_kernel_will_not_kill_is_never_used_again() {
    leaking(|rig| {
        let (arena, is_allocated) = watched(rig);
        let lent = arena.buffer(32).unwrap().lend().unwrap();
        rig.controls().fail_nth_call(1, libc::EBUSY);
        let lent = refused(lent.reclaim(), &["dereg_mr"]).value;
        rig.controls().fail_nth_call(1, libc::EBUSY);
        drop(lent);

        let frozen = arena.buffer(32).unwrap().freeze();
        let slice = frozen.slice(..1).unwrap();
        slice.remote().unwrap();
        rig.controls().fail_nth_call(1, libc::EBUSY);
        drop(slice);
        drop(refused(frozen.thaw(), &["still in use"]));
        assert_eq!(arena.available(), 0);
        drop(arena);
        assert!(is_allocated());
    });
}

#[test]
fn a_peer_that_writes_late_or_wide_changes_nothing() {
    for &profile in Profile::ALL {
        on_adapter(Adapter::builder(profile).reuse_keys(true).build().unwrap(), |rig| {
            let (mut near, _far) = rig.pair();
            let mut buffer = rig.space(64);
            buffer.set_range(16..32).unwrap();
            let lent = buffer.lend().unwrap();
            let stale = lent.remote();
            let before = Remote { address: stale.address - 1, ..stale };
            assert_eq!(write(rig, &[1; 17], stale), Status::RemoteAccess);
            assert_eq!(write(rig, &[1], before), Status::RemoteAccess);

            // The write is on its way when the buffer is reclaimed, and lent to another.
            rig.controls().pause();
            near.post(Request::write(&[1; 16], stale));
            let again = lent.reclaim().unwrap().lend().unwrap();
            assert_eq!(again.remote().rkey, stale.rkey);
            rig.controls().resume();
            assert_eq!(near.next().status(), Status::RemoteAccess);

            let (stale, mut buffer) = (again.remote(), again.reclaim().unwrap());
            assert_eq!(write(rig, &[1; 16], stale), Status::RemoteAccess);
            buffer.set_range(..).unwrap();
            assert_eq!(*buffer, [0; 64]);
        });
    }
}

#[test]
fn a_write_that_is_half_done_stops_when_its_buffer_is_reclaimed() {
    on_every_profile(|rig| {
        let ((mut near, _far), lent) = (rig.pair(), rig.space(8192).lend().unwrap());
        rig.controls().drop_nth_packet(2);
        near.post(Request::write(rig.buffer(&[1; 8192]), lent.remote()));
        let buffer = lent.reclaim().unwrap();
        let seen = buffer.to_vec();
        // On a slow machine the packet may have been resent before the key died.
        assert_eq!(near.next().check().is_ok(), seen == [1; 8192]);
        assert!(*buffer == seen);
    });
}

#[test]
fn no_way_out_of_a_queue_makes_a_frozen_buffer_writable() {
    on_every_profile(|rig| {
        let (value, (mut near, _far)) = (rig.buffer(b"constant").freeze(), rig.pair());
        let window = rig.window(8);
        let request = Request::write(value.clone(), window.remote());
        let mut batch = near.qp.send.batch();
        batch.add(request.clone()).unwrap();
        assert!(batch.abort().is_empty());

        near.post(request.clone());
        let mut completions = vec![near.done()];
        rig.controls().pause();
        near.post(request.clone());
        completions.extend(near.reset());
        rig.controls().resume();
        assert_eq!(&refused(near.qp.send.post(request), &["RTS"]).value[..], b"constant");

        let value = refused(value.thaw(), &["still in use"]).value;
        assert_eq!(completions.len(), 2);
        assert!(
            completions.into_iter().all(|it| it.buffer().is_none() && it.into_buffer().is_none())
        );
        assert_eq!(&value.thaw().unwrap()[..], b"constant");
    });
}

#[test]
fn threads_that_race_to_thaw_get_one_buffer_between_them() {
    on(&[Profile::P7], |rig| {
        let mut buffer = rig.space(8);
        for _ in 0..200 {
            let value = buffer.freeze();
            let handles = [value.clone(), value.slice(4..).unwrap(), value];
            let racers = handles.map(|it| std::thread::spawn(|| it.thaw().map_err(|no| no.value)));
            let outcomes = racers.map(|it| it.join().unwrap());
            let mut thawed: Vec<_> =
                outcomes.into_iter().flat_map(|it| it.or_else(|frozen| frozen.thaw())).collect();
            assert_eq!(thawed.len(), 1);
            buffer = thawed.remove(0);
        }
    });
}

#[test]
fn an_owner_is_asked_for_its_bytes_once_and_never_moved_after() {
    struct Fickle([[u8; 8]; 2], usize);
    impl AsMut<[u8]> for Fickle {
        fn as_mut(&mut self) -> &mut [u8] {
            self.1 += 1;
            &mut self.0[self.1 % 2]
        }
    }
    on(&[Profile::P7], |rig| {
        let arena = Box::new(rig.pd.create_arena(Fickle([[0; 8]; 2], 0), Access::empty()).unwrap());
        let lent = arena.buffer(8).unwrap().lend().unwrap();
        assert_eq!(write(rig, b"in place", lent.remote()), Status::Success);
        drop(lent);
        let Fickle(halves, asked) = arena.close().unwrap();
        assert_eq!((halves, asked), ([[0; 8], *b"in place"], 1));
    });
}
