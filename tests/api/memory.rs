//! Buffers, regions and their keys.

use std::fs::File;
use std::os::fd::{AsFd, FromRawFd};
use std::os::unix::fs::FileExt;

use bnxt_re::{Access, Remote, Request, Sge, Status};
use bnxt_re_sim::{Adapter, Profile};

use crate::support::*;

/// Writes through `place` on a connection that is made new afterwards, if need be.
fn write_through((near, far): &mut (End, End), place: Remote) -> Status {
    near.post(Request::write(b"intruder", place));
    let status = near.next().status();
    if status != Status::Success {
        reconnect(near, far);
    }
    status
}

#[test]
fn buffers_are_zeroed_disjoint_and_bounded() {
    on_every_profile(|rig| {
        let mut buffers = rig.pd.buffers(100, 65).unwrap();
        assert!(buffers.iter().all(|buffer| **buffer == [0; 65]));
        (1..).zip(&mut buffers).for_each(|(mark, buffer)| buffer.fill(mark));
        assert!((1..).zip(&buffers).all(|(mark, buffer)| **buffer == [mark; 65]));
        refused(buffers[0].set_len(66), &["is 66", "limit is 65"]);
        refused(buffers[0].copy_from(&[0; 66]), &["is 66", "limit is 65"]);
        assert_eq!(*buffers[0], [1; 65]);
    });
}

#[test]
fn absurd_sizes_are_refused() {
    on_every_profile(|rig| {
        for (count, capacity) in
            [(0, 1), (1, 0), (1, usize::MAX), (usize::MAX, 1), (u32::MAX as usize, 1 << 31)]
        {
            refused(rig.pd.buffers(count, capacity), &["reg_mr"]);
        }
        for length in [0, usize::MAX, 1 << 62] {
            refused(rig.pd.expose(length, Access::REMOTE_READ), &["reg_mr"]);
        }
    });
}

#[test]
fn exposed_memory_copies_any_range_and_no_other() {
    on(&[Profile::P7], |rig| {
        let (window, mut model) = (rig.window(21), vec![0; 21]);
        for (start, end) in (0..=21).flat_map(|start| (start..=21).map(move |end| (start, end))) {
            let (bytes, mut back) =
                (pattern((start * 32 + end) as u64, end - start), vec![0; end - start]);
            window.write_at(start, &bytes).unwrap();
            window.read_at(start, &mut back).unwrap();
            model[start..end].copy_from_slice(&bytes);
            assert_eq!((back, &contents(&window)), (bytes, &model));
        }
        for offset in [21, usize::MAX] {
            refused(window.write_at(offset, &[1]), &["limit is 21"]);
            refused(window.read_at(offset, &mut [1]), &["limit is 21"]);
        }
    });
}

#[test]
fn a_peer_is_held_to_bounds_rights_and_domain() {
    on_every_profile(|rig| {
        let mut pair = rig.pair();
        let (open, read_only) = (rig.window(16), rig.pd.expose(16, Access::REMOTE_READ).unwrap());
        let foreign = rig.context.alloc_pd().unwrap().expose(16, Access::all()).unwrap();
        for (window, offset) in [(&open, 9), (&open, u64::MAX), (&read_only, 0), (&foreign, 0)] {
            assert_eq!(
                write_through(&mut pair, window.remote().offset(offset)),
                Status::RemoteAccess
            );
            assert_eq!(contents(window), [0; 16]);
        }
        assert_eq!(write_through(&mut pair, open.remote().offset(8)), Status::Success);
    });
}

#[test]
fn a_bad_local_key_is_a_protection_error() {
    on_every_profile(|rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(8));
        let list = [Sge { address: window.remote().address, length: 8, lkey: 0 }];
        // SAFETY: the key leads to no memory.
        unsafe { near.qp.send.post_raw(Request::write(&list, window.remote())) }.unwrap();
        assert_eq!(near.next().status(), Status::LocalProtection);
    });
}

#[test]
fn a_stale_rkey_writes_nothing_across_a_hundred_thousand_registrations() {
    const CYCLES: u32 = 100_000;
    on_every_profile(|rig| {
        let (mut pair, mut memory) = (rig.pair(), [0u8; 8]);
        let place = &raw mut memory;
        // SAFETY: the memory outlives the regions, and nothing refers to it meanwhile.
        let register = || unsafe { rig.pd.register(place, Access::REMOTE_WRITE) }.unwrap();
        let stale = register().remote();
        let mut tags = std::collections::BTreeSet::new();
        for cycle in 1..=CYCLES {
            let region = register();
            let rkey = region.remote().rkey;
            assert_ne!(rkey >> 8, stale.rkey >> 8);
            tags.insert(rkey as u8);
            if cycle.is_power_of_two() || cycle % 10_000 == 0 {
                assert_eq!(write_through(&mut pair, stale), Status::RemoteAccess);
            }
        }
        assert_eq!((memory, tags.len()), ([0; 8], 256));
    });
}

#[test]
fn with_keys_reused_at_once_a_stale_rkey_reaches_the_next_region() {
    for &profile in Profile::ALL {
        on_adapter(Adapter::builder(profile).reuse_keys(true).build().unwrap(), |rig| {
            let stale = rig.window(8).remote();
            let window = rig.window(8);
            assert_eq!(
                write_through(&mut rig.pair(), Remote { rkey: stale.rkey, ..window.remote() }),
                Status::Success
            );
            assert_eq!(contents(&window), b"intruder");
        });
    }
}

#[test]
fn a_window_that_will_not_close_stays_usable() {
    on_every_profile(|rig| {
        let (mut pair, window) = (rig.pair(), rig.window(8));
        let place = window.remote();
        rig.controls().fail_nth_call(1, libc::EBUSY);
        let window = refused(window.close(), &["dereg_mr"]).value;
        assert_eq!(write_through(&mut pair, place), Status::Success);
        window.close().unwrap();
        assert_eq!(write_through(&mut pair, place), Status::RemoteAccess);
    });
}

fn memory_file(length: u64) -> File {
    // SAFETY: the name is a C string, and the descriptor is new.
    let file =
        unsafe { File::from_raw_fd(libc::memfd_create(c"dma-buf".as_ptr(), libc::MFD_CLOEXEC)) };
    file.set_len(length).unwrap();
    file
}

fn has_dma_bufs(profile: Profile) -> bool {
    MODERN.contains(&profile) && profile != Profile::P7Vendor7
}

#[test]
fn a_dma_buf_is_written_and_sent_at_its_own_address_where_the_kernel_has_them() {
    const PAGE: u64 = 1 << 16;
    const ADDRESS: u64 = 0x7000_0000 + 16;
    on_every_profile(|rig| {
        let file = memory_file(2 * PAGE);
        let register = |length| {
            rig.pd.register_dmabuf(file.as_fd(), PAGE + 16, length, ADDRESS, Access::REMOTE_WRITE)
        };
        refused(register(PAGE), &["reg_dmabuf_mr"]);
        assert_eq!(register(100).is_ok(), has_dma_bufs(rig.adapter.profile()));
        let Ok(region) = register(100) else { return };

        let (mut pair, mut landed) = (rig.pair(), [0; 8]);
        assert_eq!(write_through(&mut pair, region.remote().offset(2)), Status::Success);
        file.read_exact_at(&mut landed, PAGE + 18).unwrap();
        assert_eq!(&landed, b"intruder");
        pair.1.expect(0..1);
        let list = [Sge { address: ADDRESS + 2, length: 5, lkey: region.lkey() }];
        // SAFETY: the region outlives the request.
        unsafe { pair.0.qp.send.post_raw(Request::send(&list)) }.unwrap();
        assert_eq!(data(&pair.1.done()), b"intru");
    });
}

#[test]
fn a_dma_buf_that_shrinks_even_in_mid_message_raises_no_signal() {
    const BYTES: usize = 1 << 16;
    on_every_profile(|rig| {
        let file = memory_file(BYTES as u64);
        let registered = rig.pd.register_dmabuf(file.as_fd(), 0, 1 << 16, 0, Access::REMOTE_WRITE);
        assert_eq!(registered.is_ok(), has_dma_bufs(rig.adapter.profile()));
        let Ok(region) = registered else { return };

        // The last packet waits for a receive, so it lands after the file has shrunk.
        let mut pair = rig.pair();
        pair.0.post(Request::write_with_immediate(rig.space(BYTES), region.remote(), 1));
        file.set_len(0).unwrap();
        pair.1.expect(0..1);
        assert_eq!(pair.0.next().status(), Status::Success);
        assert_eq!(write_through(&mut pair, region.remote()), Status::RemoteAccess);
        assert_eq!(file.metadata().unwrap().len(), 0);
    });
}
