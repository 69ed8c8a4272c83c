//! What Linux's driver gets wrong or makes hard, which the program must not notice.

use std::time::Duration;

use bnxt_re::abi::uverbs::command::MODIFY_SRQ;
use bnxt_re::{AsyncEvent, Mtu, QpConfig, QpState, Rc, Request};
use bnxt_re_sim::{Adapter, Profile};

use crate::support::*;

#[test]
fn a_query_gives_the_mtu_that_is_in_force() {
    on_every_profile(|rig| {
        let ((mut near, _far), port) = (rig.pair(), rig.context.port().unwrap());
        assert!(port.mtu > Mtu::Bytes256);
        assert_eq!(near.qp.query().unwrap().mtu, Some(port.mtu));
        assert_eq!(rig.datagram_end().qp.query().unwrap().mtu, Some(port.mtu));
        near.reset();
        assert_eq!(near.qp.query().unwrap().mtu, None);
    });
}

#[test]
fn a_qp_can_be_destroyed_while_another_thread_takes_its_event() {
    on(&[Profile::P7], |rig| {
        let (mut near, mut far) = rig.pair();
        // After a reset, only a query can tell whether an event is stale.
        reconnect(&mut near, &mut far);
        rig.controls().fail_qp(near.qp.number());
        rig.controls().slow_next_command(Duration::from_millis(500));
        std::thread::scope(|scope| {
            let taker = scope.spawn(|| rig.events());
            while rig.controls().commands_in_flight() == 0 && !taker.is_finished() {
                std::thread::yield_now();
            }
            near.qp.close([&mut near.cq]).unwrap();
        });
    });
}

#[test]
fn a_qp_that_fails_during_its_reset_starts_again() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair();
        rig.controls().fail_during_next_reset();
        reconnect(&mut near, &mut far);
        rig.events();
        assert_eq!(near.qp.query().unwrap().state, QpState::ReadyToSend);
        far.expect(0..1);
        near.post(Request::send(b"again"));
        assert_eq!(data(&far.done()), b"again");
    });
}

#[test]
fn an_srq_limit_gives_one_event_however_full_the_srq_was() {
    on_every_profile(|rig| {
        let trace = rig.controls().trace();
        for posted in [2, 4, 6] {
            let (srq, mut near) = (rig.pd.create_srq(16, 1).unwrap(), rig.end(|it| it));
            let mut far = rig.peer_of(&near.qp, |it| it.srq(&srq));
            let fill = |count| (0..count).for_each(|id| srq.post(id, rig.space(1)).unwrap());
            let mut empty = |count| {
                for _ in 0..count {
                    near.post(Request::send(b""));
                    _ = (near.done(), far.done());
                }
            };
            fill(posted);
            srq.set_limit(4).unwrap();
            empty(posted);
            fill(8);
            empty(8);
            assert_eq!(rig.events(), [AsyncEvent::SrqLimitReached(srq.id())]);
        }
        assert!(wire::commands(&trace, MODIFY_SRQ).is_empty());
    });
}

#[test]
fn doorbells_do_not_wait_for_a_removed_device() {
    on(&[Profile::P5, Profile::P7], |plain| {
        let rig = spy::rig(&plain.adapter);
        let srq = rig.pd.create_srq(8, 1).unwrap();
        rig.controls().set_fifo_occupancy(600).unwrap();
        rig.controls().remove_device();
        // A doorbell that waited would raise the alarm, which is a command.
        let before = spy::commands();
        (0..4).for_each(|limit| srq.set_limit(limit).unwrap());
        assert_eq!(spy::commands(), before);
    });
}

#[test]
fn an_unknown_chip_is_declined_by_its_number() {
    let adapter = Adapter::new(Profile::P7);
    for number in [0x1770, 0x1778, 0x1780] {
        adapter.controls().set_chip_number(number);
        let error = refused(adapter.open(), &[&format!("chip {number:#x}")]);
        assert_eq!(error.errno(), libc::EOPNOTSUPP);
    }
}

#[test]
fn p7_resends_under_a_kernel_that_does_not_announce_its_msn_table() {
    let adapter = Adapter::new(Profile::P7Linux6_11);
    adapter.controls().withhold_msn_bit();
    on_adapter(adapter, |rig| {
        let (mut near, mut far) = rig.pair();
        far.expect(0..3);
        rig.controls().drop_nth_packet(3);
        for message in [b"one", b"two", b"six"] {
            near.post(Request::send(message));
        }
        assert_eq!([(); 3].map(|()| data(&far.done())), [b"one", b"two", b"six"]);
    });
}

#[test]
fn a_kernel_with_less_inline_room_says_so() {
    on(&[Profile::P7], |rig| {
        rig.controls().limit_inline_data(96);
        let cq = rig.cq();
        let qp = |bytes| rig.pd.create_qp::<Rc>(&QpConfig::new(&cq).inline_bytes(bytes));
        assert_eq!(refused(qp(97), &["max_inline_data", "limit is 96"]).errno(), libc::EINVAL);
        qp(96).unwrap();
    });
}
