use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bnxt_re::abi::driver::{CqRequest, toggle_page};
use bnxt_re::abi::ioctl::DRIVER_BNXT_RE;
use bnxt_re::abi::uverbs::command::*;
use bnxt_re::abi::uverbs::*;
use bnxt_re::kernel::uverbs::Uverbs;
use bnxt_re_sim::testing::driver::*;
use bnxt_re_sim::{Adapter, Profile, Side};
use zerocopy::IntoBytes;

const STATE: u32 = 0x1;
const QKEY: u32 = 0x40;
const ARM: u64 = 6;

#[test]
fn each_kernel_offers_what_it_knows() {
    let expected = [(0x03, 0), (0x0f, 0), (0x4b, 1), (0x01, 0), (0x03, 0), (0xcb, 1), (0x49, 0)];
    for (&profile, expected) in Profile::ALL.iter().zip(expected) {
        let (core, reply) =
            Node(Adapter::new(profile).host().open("uverbs0").unwrap()).get_context();
        drop(EventFile::own(core.async_fd));
        assert_eq!((reply.comp_mask, reply.mode), expected, "{profile}");
    }
}

#[test]
fn commands_fail_with_the_kernels_errno() {
    const UC: u8 = 3;
    const REMOTE_WRITE_ALONE: u32 = 0x2;
    let driver = Driver::new(Profile::P5, UD);
    let free_pd = |handle: u32| driver.node.call::<(), ()>(DEALLOC_PD, handle, ()).err();
    assert_eq!(free_pd(driver.pd), Some(libc::EBUSY));
    assert_eq!(free_pd(driver.qp.qp_handle), Some(libc::EINVAL));
    assert_eq!(free_pd(1000), Some(libc::ENOENT));
    assert_eq!(driver.create_qp(UC).err(), Some(libc::EOPNOTSUPP));
    assert_eq!(
        driver.register(driver.data.address(), REMOTE_WRITE_ALONE).err(),
        Some(libc::EINVAL)
    );
    assert_eq!(driver.register(4096, ALL_ACCESS).err(), Some(libc::EFAULT));
    assert_eq!(
        driver.node.call::<u32, ()>(QUERY_DEVICE, Bare::default(), ()).err(),
        Some(libc::ENOSPC)
    );
    assert_eq!(driver.modify(RTR, STATE), Err(libc::EINVAL));
    assert_eq!(driver.modify(RTR, QKEY), Ok(()));
}

#[test]
fn only_the_newest_driver_checks_the_length_and_tail_of_its_request() {
    let refusals = [Some(libc::EINVAL), Some(libc::EOPNOTSUPP), Some(libc::EOPNOTSUPP)];
    for (profile, expected) in [(Profile::P7, [None; 3]), (Profile::P7Linux2026, refusals)] {
        let (ring, driver) = (Memory::new(), Driver::new(profile, RC));
        let (node, ring) = (&driver.node, ring.address());
        let cq = CreateCq { cqe: 1, comp_channel: -1, ..CreateCq::default() };
        let outcomes = [
            node.call::<CreateCqReply, ()>(CREATE_CQ, cq, ring).err(),
            node.call::<CreateCqReply, ()>(CREATE_CQ, cq, [ring, 0, 0, 1]).err(),
            node.call::<Handle, ()>(ALLOC_PD, Bare::default(), 1_u64).err(),
        ];
        assert_eq!(outcomes, expected, "{profile}");
    }
}

#[test]
fn on_demand_paging_is_refused_with_each_kernels_errno() {
    const ON_DEMAND: u32 = 0x40;
    for (profile, errno) in [(Profile::P5Linux6_1, libc::EINVAL), (Profile::P5, libc::EOPNOTSUPP)] {
        let driver = Driver::new(profile, RC);
        assert_eq!(driver.register(driver.data.address(), ON_DEMAND).err(), Some(errno));
    }
}

#[test]
fn the_newest_driver_shows_a_toggle_page_only_to_its_own_context() {
    for (profile, errno) in [(Profile::P7, None), (Profile::P7Linux2026, Some(libc::EOPNOTSUPP))] {
        let owner = Driver::new(profile, RC);
        let file = owner.adapter.host().open("uverbs0").unwrap();
        let stranger = Arc::new(Uverbs::new(file, DRIVER_BNXT_RE));
        stranger.get_context::<()>(&()).unwrap();
        let page = bnxt_re::driver::methods::toggle_page(
            &stranger,
            "test",
            toggle_page::TYPE_CQ,
            owner.cq.1.cq_id,
        );
        assert_eq!(page.err().map(|error| error.errno()), errno);
    }
}

#[test]
#[expect(unsafe_code, reason = "sends a command")]
fn an_unmapped_reply_is_a_fault_and_no_crash() {
    let (gone, driver) = (Memory::new(), Driver::new(Profile::P5, RC));
    gone.revoke();
    let header = CommandHeader { command: ALLOC_PD, in_words: 4, out_words: 1 };
    let command = [header.as_bytes(), gone.address().as_bytes()].concat();
    // SAFETY: nothing can be stored at the one address.
    let outcome = unsafe { driver.node.0.write(&command) };
    assert_eq!(outcome.unwrap_err().raw_os_error(), Some(libc::EFAULT));
}

#[test]
fn an_absurd_cq_is_refused_before_anything_is_pinned() {
    let driver = Driver::new(Profile::P7, RC);
    let request = CreateCq { cqe: u32::MAX, comp_channel: -1, ..CreateCq::default() };
    let created = driver.node.call::<CreateCqReply, ()>(CREATE_CQ, request, CqRequest::default());
    assert_eq!(created.err(), Some(libc::EINVAL));
}

#[test]
fn destroying_a_cq_withdraws_its_unread_events_and_no_others() {
    let (ring, mut driver) = (Memory::new(), Driver::new(Profile::P5, RC));
    let raise = |driver: &Driver| {
        driver.ring(ARM, driver.cq.1.cq_id, 0);
        driver.adapter.controls().inject_cqe(driver.qp.qpn, Side::Send, [0; 32]);
    };
    raise(&driver);
    let (first_cq, first_qp) = (driver.cq.0.cq_handle, driver.qp.qp_handle);
    assert_eq!(driver.channel.next(), Some(1_u64));
    raise(&driver);
    driver.cq = driver.create_cq(&ring, 2);
    driver.qp = driver.create_qp(RC).unwrap();
    raise(&driver);

    let name = |handle| HandleWithReply { handle, ..HandleWithReply::default() };
    driver.node.call::<Destroyed, ()>(DESTROY_QP, name(first_qp), ()).unwrap();
    let (reply, ()): (DestroyCqReply, _) =
        driver.node.call(DESTROY_CQ, name(first_cq), ()).unwrap();
    assert_eq!(reply.comp_events_reported, 1);
    assert_eq!([driver.channel.next(), driver.channel.next()], [Some(2_u64), None]);
}

#[test]
fn more_events_than_any_pipe_holds_all_arrive_in_order_around_a_withdrawal() {
    const EVENTS: u64 = 140_000;
    let (rings, mut driver) = ([(); 3].map(|()| Memory::new()), Driver::new(Profile::P5, RC));
    driver.adapter.controls().arm_fires_for_old_cqes(true);
    let cqs = [2, 3].map(|user_handle| {
        driver.cq = driver.create_cq(&rings[user_handle as usize - 2], user_handle);
        let qp = driver.create_qp(RC).unwrap();
        driver.adapter.controls().inject_cqe(qp.qpn, Side::Send, [0; 32]);
        driver.cq.1.cq_id
    });
    let doomed = driver.create_cq(&rings[2], 4);
    driver.cq = doomed;
    let qp = driver.create_qp(RC).unwrap();
    driver.adapter.controls().inject_cqe(qp.qpn, Side::Send, [0; 32]);
    for nth in 0..EVENTS {
        driver.ring(ARM, cqs[usize::from(nth % 3 == 0)], 0);
        if nth % 1000 == 0 {
            driver.ring(ARM, doomed.1.cq_id, 0);
        }
    }

    let name = |handle| HandleWithReply { handle, ..HandleWithReply::default() };
    driver.node.call::<Destroyed, ()>(DESTROY_QP, name(qp.qp_handle), ()).unwrap();
    driver.node.call::<DestroyCqReply, ()>(DESTROY_CQ, name(doomed.0.cq_handle), ()).unwrap();
    for nth in 0..EVENTS {
        let event = (0..60_000).find_map(|tries| {
            thread::sleep(Duration::from_millis(tries.min(1)));
            driver.channel.next()
        });
        assert_eq!(event, Some(2 + u64::from(nth % 3 == 0)));
    }
    assert_eq!(driver.channel.next::<u64>(), None);
}

#[test]
fn closing_a_context_frees_all_that_it_held() {
    let driver = Driver::new(Profile::P7, RC);
    let adapter = driver.adapter.clone();
    let live = || (adapter.controls().live_objects(), adapter.controls().live_mappings().unwrap());
    assert_eq!(live(), (6, 1));
    drop(driver);
    assert_eq!(live(), (0, 0));
}

#[test]
fn a_removed_device_says_so_and_fails_every_command() {
    const DEVICE_FATAL: u32 = 8;
    let driver = Driver::new(Profile::P7, RC);
    driver.adapter.controls().remove_device();
    assert_eq!(driver.events.next().map(|event: AsyncEvent| event.event_type), Some(DEVICE_FATAL));
    assert_eq!(driver.create_qp(RC).err(), Some(libc::EIO));
    assert_eq!(
        driver.adapter.host().list_sysfs("class/infiniband_verbs").unwrap(),
        ["abi_version"]
    );
}

#[test]
fn only_the_chosen_call_fails() {
    let driver = Driver::new(Profile::P4, RC);
    driver.adapter.controls().fail_nth_call(2, libc::ENOMEM);
    let outcomes = [(); 3].map(|()| driver.register(driver.data.address(), 0).err());
    assert_eq!(outcomes, [None, Some(libc::ENOMEM), None]);
}

#[test]
#[expect(unsafe_code, reason = "forks")]
fn a_forked_child_that_closes_the_node_leaves_the_parents_qp_alone() {
    let driver = Driver::new(Profile::P5, RC);
    // SAFETY: the child takes no lock that another thread may hold, and ends without unwinding.
    let status = unsafe {
        let child = libc::fork();
        if child == 0 {
            let refused = driver
                .node
                .0
                .write(&[])
                .is_err_and(|error| error.raw_os_error() == Some(libc::EACCES));
            drop(driver.node);
            libc::_exit((!refused).into());
        }
        let mut status = -1;
        libc::waitpid(child, &raw mut status, 0);
        status
    };
    driver.place(0, &driver.write_wqe(5, driver.key), 0..1);
    driver.ring_send(1);
    assert_eq!((status, driver.cqes()), (0, vec![(0, 0, 1)]));
}

#[test]
fn an_object_cannot_be_destroyed_while_a_command_uses_it() {
    let driver = Driver::new(Profile::P7, RC);
    let (node, controls) = (&driver.node, driver.adapter.controls());
    let name = HandleWithReply { handle: driver.qp.qp_handle, ..HandleWithReply::default() };
    let destroy = || node.call::<Destroyed, ()>(DESTROY_QP, name, ()).err();
    controls.slow_next_command(Duration::from_secs(2));
    thread::scope(|scope| {
        scope.spawn(|| node.call::<QueryQpReply, ()>(QUERY_QP, name, ()).unwrap());
        while controls.commands_in_flight() == 0 {
            thread::yield_now();
        }
        assert_eq!(destroy(), Some(libc::EBUSY));
    });
    assert_eq!(destroy(), None);
}

#[test]
fn an_error_during_a_reset_blocks_init_until_a_second_reset() {
    const RESET: u8 = 0;
    const TO_INIT: u32 = 0x39;
    let driver = Driver::new(Profile::P5, RC);
    driver.adapter.controls().fail_during_next_reset();
    let recycle = || driver.modify(RESET, STATE).and_then(|()| driver.modify(INIT, TO_INIT));
    assert_eq!([recycle(), recycle()], [Err(libc::EINVAL), Ok(())]);
}
