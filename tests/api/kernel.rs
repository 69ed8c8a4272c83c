//! Opening a device, and what is asked of its kernel driver.

use bnxt_re::abi::uverbs::command::{CREATE_CQ, CREATE_QP};
use bnxt_re::{Chip, Device, QpConfig, Rc, Request, WqeMode};
use bnxt_re_sim::{Adapter, Profile, Traced};

use crate::support::*;

#[test]
fn each_profile_is_recognised() {
    on_every_profile(|rig| {
        let expected = match rig.adapter.profile() {
            Profile::P4 | Profile::P4Linux5_10 => (Chip::P4, WqeMode::Static, 6, 96, false),
            Profile::P5 | Profile::P5Linux6_1 | Profile::P5Vendor6 => {
                (Chip::P5, WqeMode::Static, 6, 96, true)
            }
            Profile::P7Linux6_11 => (Chip::P7, WqeMode::Static, 6, 96, true),
            _ => (Chip::P7, WqeMode::Variable, 13, 208, true),
        };
        let (context, limits) = (&rig.context, rig.context.limits());
        assert_eq!(
            (context.chip(), context.wqe_mode(), limits.sges, limits.inline_bytes, limits.atomics),
            expected
        );
        let devices = Device::list_on(rig.adapter.host()).unwrap();
        assert_eq!(devices.iter().map(Device::name).collect::<Vec<_>>(), [context.name()]);
    });
}

#[test]
fn an_unknown_kernel_abi_is_refused_by_its_number() {
    let adapter = Adapter::new(Profile::P7);
    for version in [0, 2, 5, 9] {
        adapter.controls().set_driver_abi(version);
        assert_eq!(
            refused(adapter.open(), &[&format!("ABI {version} is unknown")]).errno(),
            libc::EOPNOTSUPP
        );
    }
}

#[test]
fn a_node_that_cannot_be_opened_says_where_to_look() {
    let adapter = Adapter::new(Profile::P7);
    for errno in [libc::EACCES, libc::ENOENT] {
        adapter.controls().refuse_open(Some(errno));
        assert_eq!(refused(adapter.open(), &["/dev/infiniband"]).errno(), errno);
    }
}

#[test]
fn a_kernel_that_takes_only_write_carries_traffic() {
    for profile in [Profile::P4, Profile::P4Linux5_10, Profile::P5Linux6_1] {
        let adapter = Adapter::new(profile);
        adapter.controls().refuse_ioctls(true);
        on_adapter(adapter, |rig| {
            let (srq, channel) =
                (rig.pd.create_srq(4, 1).unwrap(), rig.context.create_channel().unwrap());
            let mut far = rig.end_on(channel.create_cq(8).unwrap(), |it| it.srq(&srq));
            let (mut near, _way) = (rig.peer_of(&far.qp, |it| it), rig.address_handle());
            srq.post(0, rig.space(64)).unwrap();
            near.post(Request::send(rig.buffer(b"written")));
            assert_eq!(data(&far.done()), b"written");
            assert_eq!(far.qp.query().unwrap().peer_qp, near.qp.number());
        });
    }
}

#[test]
fn a_link_local_gid_is_chosen_only_if_there_is_no_other() {
    on_every_profile(|rig| {
        let chosen = rig.context.routable_gid().unwrap();
        assert!(chosen.roce_v2 && !chosen.gid.is_unicast_link_local());
        rig.controls().keep_only_link_local_gid();
        assert!(rig.context.routable_gid().unwrap().gid.is_unicast_link_local());
        refused(
            rig.context.route_to(std::net::Ipv4Addr::LOCALHOST.to_ipv6_mapped()),
            &["no RoCE v2 GID"],
        );
    });
}

#[test]
fn sizes_beyond_the_limits_are_named_before_the_kernel_is_asked() {
    on_every_profile(|rig| {
        let (limits, cq) = (rig.context.limits(), rig.cq());
        let calls = rig.controls().calls();
        let check = |error: Option<bnxt_re::Error>, attribute: &str, limit: u32| {
            let error =
                refused(error.map_or(Ok(()), Err), &[attribute, &format!("limit is {limit}")]);
            assert_eq!(error.errno(), libc::EINVAL);
        };
        let qp = |config: QpConfig| rig.pd.create_qp::<Rc>(&config).err();
        let plain = || QpConfig::new(&cq);
        for over in [|limit| limit + 1, |_| u32::MAX] as [fn(u32) -> u32; 2] {
            let (depth, sges, inline) = (limits.queue_depth, limits.sges, limits.inline_bytes);
            check(qp(plain().depths(over(depth), 1)), "max_send_wr", depth);
            check(qp(plain().depths(1, over(depth))), "max_recv_wr", depth);
            check(qp(plain().sges(over(sges), 1)), "max_send_sge", sges);
            check(qp(plain().sges(1, over(sges))), "max_recv_sge", sges);
            check(qp(plain().inline_bytes(over(inline))), "max_inline_data", inline);
            check(rig.context.create_cq(over(limits.cq_depth)).err(), "cqe", limits.cq_depth);
            check(rig.pd.create_srq(over(limits.srq_depth), 1).err(), "max_wr", limits.srq_depth);
            check(rig.pd.create_srq(1, over(limits.srq_sges)).err(), "max_sge", limits.srq_sges);
        }
        refused(rig.context.create_cq(0), &["minimum is 1"]);
        refused(rig.pd.create_srq(0, 1), &["minimum is 1"]);
        assert_eq!(rig.controls().calls(), calls);
    });
}

#[test]
fn the_unused_bytes_of_requests_are_zero_on_a_dirty_stack() {
    on_every_profile(|rig| {
        let trace = rig.controls().trace();
        let dirty_the_stack = || _ = std::hint::black_box([0xffu8; 1 << 16]);
        dirty_the_stack();
        let cq = rig.cq();
        let request = wire::commands(&trace, CREATE_CQ).remove(0);
        // Under Broadcom's driver the mask may ask for doorbell copies.
        let is_vendor = VENDOR.contains(&rig.adapter.profile());
        assert!(
            request[16 + usize::from(is_vendor)..].iter().all(|&byte| byte == 0),
            "{request:?}"
        );
        dirty_the_stack();
        drop(rig.qp::<Rc>(&cq, |it| it));
        let mut request = wire::commands(&trace, CREATE_QP).remove(0);
        let slots: Vec<_> = request.drain(32..36).collect();
        assert_eq!(slots == [0; 4], is_vendor || rig.context.wqe_mode() == WqeMode::Static);
        assert!(request[24..].iter().all(|&byte| byte == 0), "{request:?}");
    });
}

#[test]
fn the_drivers_methods_name_each_attribute_once() {
    on(&[Profile::P5, Profile::P7], |rig| {
        let trace = rig.controls().trace();
        drop(Rig::open(&rig.adapter).cq());
        let ids = |traced| match traced {
            Traced::Method { object: 0x1000.., attributes, .. } => {
                Some(attributes.into_iter().map(|(id, _)| id))
            }
            _ => None,
        };
        let calls: Vec<Vec<u16>> =
            trace.take().into_iter().filter_map(ids).map(Iterator::collect).collect();
        assert!(calls.len() >= 3);
        for ids in calls {
            assert_eq!(ids.iter().collect::<std::collections::BTreeSet<_>>().len(), ids.len());
        }
    });
}

#[test]
fn a_doorbell_waits_for_a_full_fifo_and_raises_the_alarm() {
    on(&[&[Profile::P5, Profile::P7], VENDOR].concat(), |rig| {
        let (mut near, mut far) = rig.pair();
        far.expect(0..1);
        rig.controls().set_fifo_occupancy(600).unwrap();
        near.post(Request::send(b"paced"));
        assert_eq!(rig.controls().pacing_alarms(), 1);
        assert_eq!(data(&far.done()), b"paced");
    });
}

#[test]
fn a_doorbell_backs_off_from_a_stuck_fifo_but_not_for_ever() {
    on(&[Profile::P7], |rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(5));
        rig.controls().set_fifo_occupancy(300).unwrap();
        let started = std::time::Instant::now();
        near.post(Request::write(b"paced", window.remote()));
        assert!(started.elapsed().as_millis() >= 100, "it did not wait");
        assert_eq!((rig.controls().pacing_alarms(), contents(&window)), (0, b"paced".to_vec()));
    });
}
