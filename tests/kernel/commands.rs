//! Good commands, and what their replies say.

use bnxt_re::abi::qp_state::{QpMask, QpType};
use bnxt_re::{Access, QpState};

use crate::session::{
    DriverReply, PORT, both_ways, device, errno, is_bnxt_re_of_6_1, is_soft_roce, own_gid,
};
use crate::transitions::{PEER_QP, QKEY, Qp};

const PORT_ACTIVE: u8 = 4;
const LINK_ETHERNET: u8 = 2;

#[test]
fn discovery_finds_the_device_and_knows_whose_it_is() {
    let device = device();
    let name = if is_soft_roce() { "rxe0" } else { "bnxt_re0" };
    assert_eq!((&*device.name, &*device.node), (name, "uverbs0"));
    assert_eq!(device.is_bnxt_re(), !is_soft_roce());
    let ours = bnxt_re::Device::list_on(device.host.clone()).unwrap();
    assert_eq!(ours.len(), usize::from(!is_soft_roce()));
    assert!(own_gid(&device).interface.is_some());
}

#[test]
fn the_plain_and_the_extended_query_agree_with_sysfs() {
    both_ways(|session| {
        let plain = session.uverbs.query_device().unwrap();
        let (extended, ()) = session.uverbs.query_device_ex().unwrap();
        assert_eq!(extended.base, plain);
        assert_eq!(extended.response_length as usize, size_of_val(&extended));
        let guid = session.device.attribute("node_guid").unwrap().replace(':', "");
        assert_eq!(guid, format!("{:016x}", u64::from_be_bytes(plain.node_guid)));
        assert_eq!(plain.phys_port_cnt, 1);
    });
}

#[test]
fn the_port_is_active_ethernet() {
    both_ways(|session| {
        let port = session.uverbs.query_port(PORT).unwrap().base;
        assert_eq!((port.state, port.link_layer), (PORT_ACTIVE, LINK_ETHERNET));
        assert!((1..=port.max_mtu).contains(&port.active_mtu));
        assert!(session.device.gids(PORT, port.gid_tbl_len).any(|gid| gid == session.gid));
    });
}

#[test]
fn each_kind_of_object_is_made_and_destroyed() {
    both_ways(|session| {
        let everything = Access::all().bits();
        let regions = [(); 2].map(|()| session.region(|it| it.access_flags = everything).unwrap());
        assert_ne!(regions[0].1.rkey, regions[1].1.rkey);
        let [(first, _), (second, _)] = regions;
        let others = [
            session.uverbs.alloc_pd::<DriverReply>().unwrap().0,
            session.ah(|_| ()).unwrap(),
            session.cq(|_| ()).unwrap(),
            session.srq(|_| ()).unwrap(),
            session.qp(|_| ()).unwrap().0,
        ];
        for object in others.iter().chain([&first, &second, &session.cq, &session.pd]) {
            object.destroy().unwrap();
        }
    });
}

#[test]
fn a_cq_is_resized() {
    let expected = if is_bnxt_re_of_6_1() { libc::EOPNOTSUPP } else { 0 };
    both_ways(|session| assert_eq!(errno(session.resize_cq(session.cq.handle(), 200)), expected));
}

#[test]
fn an_srq_has_at_least_what_was_asked() {
    both_ways(|session| {
        let srq = session.srq(|it| (it.max_wr, it.max_sge) = (100, 3)).unwrap();
        let reply = session.uverbs.query_srq(srq.handle()).unwrap();
        assert!((100..=128).contains(&reply.max_wr), "{reply:?}");
        assert_eq!((reply.max_sge, reply.srq_limit), (3, 0));
    });
}

#[test]
fn a_query_gives_back_what_modifications_have_set() {
    both_ways(|session| {
        let query = |qp_type| {
            let qp = Qp::new(session, qp_type, QpState::ReadyToSend);
            let all = QpMask::all() - QpMask::RATE_LIMIT;
            session.uverbs.query_qp(qp.object.handle(), all.bits()).unwrap()
        };
        let rc = query(QpType::Rc);
        assert_eq!(rc.qp_state, QpState::ReadyToSend as u8);
        assert_eq!((rc.dest.dgid, rc.dest.sgid_index), (session.route().dgid, session.gid.index));
        assert_eq!((rc.dest_qp_num, rc.rq_psn, rc.sq_psn), (PEER_QP, 7, 9));
        // bnxt_re says 256 whatever was set.
        assert_eq!(rc.path_mtu, if is_soft_roce() { 2 } else { 1 });
        assert_eq!((rc.max_rd_atomic, rc.max_dest_rd_atomic), (4, 8));
        assert_eq!((rc.min_rnr_timer, rc.timeout, rc.retry_cnt, rc.rnr_retry), (12, 14, 6, 5));
        assert_eq!(query(QpType::Ud).qkey, QKEY);
    });
}
