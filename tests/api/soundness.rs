//! Attempts to cause undefined behaviour from safe Rust. Those that do not compile are doctests.
#![forbid(unsafe_code)]

use std::any::Any;
use std::mem::{forget, swap};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use bnxt_re::abi::uverbs::command::DEREG_MR;
use bnxt_re::{
    Access, Buffer, QpAttributes, QpConfig, QpState, QueuePair, Rc, Remote, Request, Status,
};
use bnxt_re_sim::{Adapter, Profile};

use crate::support::*;

fn leaking(test: impl Fn(&Rig)) {
    Profile::ALL.iter().for_each(|&profile| on_adapter_leaking(&Adapter::new(profile), &test));
}

/// New memory, which is likely to have the addresses and keys of what was freed last.
fn bystanders(rig: &Rig) -> Vec<Buffer> {
    (0..8).map(|_| rig.space(256)).collect()
}

#[track_caller]
fn assert_untouched(bystanders: &[Buffer]) {
    assert!(bystanders.iter().all(|buffer| **buffer == [0; 256]));
}

#[test]
fn a_forgotten_batch_keeps_its_buffers_until_a_later_post_or_a_reset() {
    on_every_profile(|rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(8));
        let forget_one = |near: &mut End, id| {
            let mut batch = near.qp.send.batch();
            batch.add(Request::write(rig.buffer(b"orphan"), window.remote()).id(id)).unwrap();
            forget(batch);
        };
        forget_one(&mut near, 0);
        assert!(near.qp.send.batch().abort().is_empty() && near.outcomes().is_empty());
        near.post(Request::write(b"", window.remote()).id(1));
        assert_eq!((data(&near.done()), near.done().id()), (b"orphan".to_vec(), 1));
        forget_one(&mut near, 2);
        assert_eq!(outcomes(&near.reset()), [(2, Status::Flushed)]);
    });
}

#[test]
fn a_panic_in_a_batch_takes_it_back() {
    on_every_profile(|rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(8));
        let room = near.qp.send.room();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let mut batch = near.qp.send.batch();
            batch.add(Request::write(rig.buffer(b"half"), window.remote())).unwrap();
            resume_unwind(Box::new(()));
        }));
        assert!(outcome.is_err() && near.qp.send.room() == room);
        near.post(Request::write(b"ok", window.remote().offset(6)).id(1));
        assert_eq!((near.done().id(), contents(&window)), (1, b"\0\0\0\0\0\0ok".to_vec()));
    });
}

#[test]
fn a_forgotten_qp_keeps_its_buffers_when_all_else_is_dropped() {
    leaking(|rig| {
        let (mut near, mut far) = rig.pair();
        far.expect(0..1);
        forget(far.qp);
        drop(far.cq);
        let others = bystanders(rig);
        near.post(Request::send(&[0xff; 96]));
        near.done();
        assert_untouched(&others);
    });
}

#[test]
fn a_qp_that_the_kernel_will_not_destroy_keeps_its_buffers() {
    leaking(|rig| {
        let (_near, mut far) = rig.pair();
        far.expect(0..1);
        let trace = rig.controls().trace();
        rig.controls().fail_nth_call(1, libc::EBUSY);
        drop(far);
        assert!(wire::commands(&trace, DEREG_MR).is_empty() && !rig.controls().cancel_failure());
    });
}

#[test]
fn objects_can_be_dropped_in_any_order_while_traffic_is_pending() {
    on_every_profile(|rig| {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..30 {
            let own = Rig::open(&rig.adapter);
            let (channel, srq) =
                (own.context.create_channel().unwrap(), own.pd.create_srq(4, 1).unwrap());
            let (recv_cq, window) = (channel.create_cq(16).unwrap(), own.window(256));
            let mut near = own.end(|it| it.recv_cq(&recv_cq));
            let mut far = own.peer_of(&near.qp, |it| it.srq(&srq));
            rig.controls().pause();
            srq.post(0, own.space(256)).unwrap();
            near.expect(0..1);
            near.post(Request::send(own.buffer(&[1; 256])));
            near.post(Request::read(own.space(256), window.remote()));
            far.post(Request::send(own.buffer(&[2; 256])));
            let mut objects: Vec<Box<dyn Any>> = vec![
                Box::new(QpConfig::new(&far.cq).srq(&srq)),
                Box::new(near.qp.send),
                Box::new(near.qp.recv),
                Box::new(near.cq),
                Box::new(far.qp.send),
                Box::new(far.qp.recv),
                Box::new(far.cq),
                Box::new(recv_cq),
                Box::new(channel),
                Box::new(srq),
                Box::new(window),
                Box::new(own.pd),
                Box::new(own.context),
            ];
            random.shuffle(&mut objects);
            objects.truncate(random.usize(..=objects.len()));
            let others = bystanders(rig);
            rig.controls().resume();
            assert_untouched(&others);
        }
    });
}

#[test]
fn a_qp_works_on_when_its_cq_and_one_half_are_gone() {
    on_every_profile(|rig| {
        let (mut near, mut far) = rig.pair();
        far.expect(0..1);
        let QueuePair { mut send, recv } = far.qp;
        drop((recv, far.cq));
        let (others, window) = (bystanders(rig), rig.window(8));
        near.post(Request::send(&[0xff; 96]));
        near.done();
        send.post(Request::write(b"unpolled", window.remote())).unwrap();
        assert_eq!(contents(&window), b"unpolled");
        assert_untouched(&others);
    });
}

#[test]
fn a_completion_outlives_everything_that_it_came_from() {
    for &profile in Profile::ALL {
        let mut kept = None;
        on_adapter_leaking(&Adapter::new(profile), |rig| {
            let (mut near, mut far) = rig.pair();
            far.expect(0..1);
            near.post(Request::send(b"survivor"));
            kept = Some(far.done());
        });
        assert_eq!(data(&kept.unwrap()), b"survivor");
    }
}

#[test]
fn swapped_halves_cannot_be_reset_or_closed() {
    on_every_profile(|rig| {
        let mut cq = rig.cq();
        let (mut one, mut two) = (rig.qp::<Rc>(&cq, |it| it), rig.qp::<Rc>(&cq, |it| it));
        connect(&one, &two);
        two.recv.post(7, rig.space(8)).unwrap();
        swap(&mut one.recv, &mut two.recv);
        refused(one.reset([&mut cq]), &["different QPs"]);
        let mut one = refused(one.close([&mut cq]), &["different QPs"]).value;
        assert!(drain(&mut cq).is_empty());
        one.send.post(Request::send(b"intact").unsignaled()).unwrap();
        assert_eq!(data(&next(&mut cq)), b"intact");
    });
}

#[test]
fn a_buffer_of_another_domain_or_context_is_refused_anywhere_in_a_chain() {
    on_every_profile(|rig| {
        let ((mut near, _far), srq) = (rig.pair(), rig.pd.create_srq(4, 2).unwrap());
        let elsewhere = Adapter::new(rig.adapter.profile()).open().unwrap();
        for context in [&rig.context, &rig.adapter.open().unwrap(), &elsewhere] {
            let pd = context.alloc_pd().unwrap();
            let foreign = || pd.buffer(8).unwrap();
            for buffer in [foreign(), foreign().chain(rig.space(8)), rig.space(8).chain(foreign())]
            {
                let fault = &["another protection domain"];
                let buffer =
                    refused(near.qp.send.post(Request::read(buffer, NOWHERE)), fault).value;
                let buffer = refused(near.qp.recv.post(0, buffer), fault).value;
                refused(srq.post(0, buffer), fault);
            }
        }
    });
}

#[test]
fn a_cq_or_srq_of_another_context_is_refused() {
    on_every_profile(|rig| {
        let other = Rig::open(&rig.adapter);
        let (own_cq, cq, srq) = (rig.cq(), other.cq(), other.pd.create_srq(4, 1).unwrap());
        for config in [
            QpConfig::new(&cq),
            QpConfig::new(&own_cq).recv_cq(&cq),
            QpConfig::new(&own_cq).srq(&srq),
        ] {
            refused(rig.pd.create_qp::<Rc>(&config), &["another context"]);
        }
    });
}

#[test]
fn a_reused_key_gives_no_peer_a_way_into_a_buffer() {
    for &profile in Profile::ALL {
        on_adapter(Adapter::builder(profile).reuse_keys(true).build().unwrap(), |rig| {
            let (mut near, _far) = rig.pair();
            let rkey = rig.pd.expose(256, Access::all()).unwrap().remote().rkey;
            let victims = [rig.space(256)];
            let address = victims[0].as_ptr().addr() as u64;
            near.post(Request::write(&[0xff; 96], Remote { address, rkey }));
            assert_eq!(near.next().status(), Status::RemoteAccess);
            assert!(rig.adapter.violations()[0].message.contains("lacks REMOTE_WRITE"));
            assert_untouched(&victims);
        });
    }
}

#[test]
fn a_buffer_that_was_handed_back_is_never_written_again() {
    on_every_profile(|rig| {
        let window = rig.window(256);
        window.write_at(0, &[0xff; 256]).unwrap();
        for way in ["reset", "close", "flush"] {
            let (mut near, mut far) = rig.pair();
            rig.controls().pause();
            near.expect(0..1);
            near.post(Request::read(rig.space(256), window.remote()));
            far.post(Request::send(&[0xff; 96]));
            let returned = match way {
                "reset" => near.reset(),
                "close" => near.qp.close([&mut near.cq]).unwrap(),
                _ => {
                    near.qp.modify(&QpAttributes::new().state(QpState::Error)).unwrap();
                    drain(&mut near.cq)
                }
            };
            let mut buffers: Vec<_> =
                returned.into_iter().flat_map(|it| it.into_buffer()).collect();
            buffers.iter_mut().for_each(|buffer| buffer.set_len(256).unwrap());
            rig.controls().resume();
            assert_eq!(buffers.len(), 2);
            assert_untouched(&buffers);
        }
    });
}

#[test]
fn a_very_long_chain_is_refused_and_dropped_without_overflowing_the_stack() {
    on(&[Profile::P7], |rig| {
        let buffers = rig.pd.buffers(200_000, 1).unwrap();
        let chain = buffers.into_iter().reduce(|rest, buffer| buffer.chain(rest)).unwrap();
        refused(rig.pair().0.qp.recv.post(0, chain), &["SGEs is 200000"]);
    });
}

#[test]
fn posters_and_pollers_on_their_own_threads_pass_each_buffer_on_once() {
    const MESSAGES: u64 = 1500;
    on_every_profile(|rig| {
        let srq = rig.pd.create_srq(8, 1).unwrap();
        rig.pd.buffers(8, 8).unwrap().into_iter().for_each(|buffer| srq.post(0, buffer).unwrap());
        std::thread::scope(|scope| {
            for _ in 0..2 {
                let (mut send_cq, srq) = (rig.cq(), &srq);
                let mut sender = rig.qp(&send_cq, |it| it);
                let mut far = rig.peer_of(&sender, |it| it.srq(srq));
                let (give_back, free) = std::sync::mpsc::channel();
                rig.pd
                    .buffers(16, 8)
                    .unwrap()
                    .into_iter()
                    .for_each(|it| give_back.send(it).unwrap());
                scope.spawn(move || {
                    for (id, mut buffer) in (0..MESSAGES).zip(&free) {
                        Buffer::copy_from(&mut buffer, &id.to_ne_bytes()).unwrap();
                        sender.send.post(Request::send(buffer).id(id)).unwrap();
                    }
                    assert_eq!(free.iter().count(), 16);
                });
                scope.spawn(move || {
                    for id in 0..MESSAGES {
                        let got = far.done();
                        assert_eq!(data(&got), id.to_ne_bytes());
                        srq.post(0, got.into_buffer().unwrap()).unwrap();
                        let sent = next(&mut send_cq);
                        assert_eq!((sent.id(), sent.status()), (id, Status::Success));
                        give_back.send(sent.into_buffer().unwrap()).unwrap();
                    }
                });
            }
        });
    });
}
