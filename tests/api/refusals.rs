//! Refusals in the forms that programs handle them in.

use std::error::Error;
use std::io;

use bnxt_re::{Rc, Request};
use bnxt_re_sim::Profile;

use crate::support::*;

#[test]
fn a_refused_request_can_be_posted_again_as_it_was() {
    on_every_profile(|rig| {
        let ((mut near, _far), window) = (rig.pair(), rig.window(8));
        let filler = Request::write(b"", window.remote());
        (0..near.qp.send.room()).for_each(|_| near.post(filler.clone()));

        let request = Request::write(rig.buffer(b"late"), window.remote().offset(4)).id(77);
        let request = refused(near.qp.send.try_post(request), &["full"]).value;
        let request = refused(near.qp.send.batch().try_add(request), &["full"]).value;
        drain(&mut near.cq);
        near.qp.send.try_post(request).unwrap();
        assert_eq!((near.done().id(), contents(&window)), (77, b"\0\0\0\0late".to_vec()));
    });
}

#[test]
fn a_full_queue_would_block() {
    on(&[Profile::P7], |rig| {
        let mut end = rig.end::<Rc>(|it| it);
        end.expect(0..end.qp.recv.room().into());
        let refusal = end.qp.recv.post(0, rig.space(1)).unwrap_err();
        assert_eq!(refusal.error.errno(), libc::ENOMEM);
        assert_eq!(io::Error::from(refusal).kind(), io::ErrorKind::WouldBlock);
    });
}

#[test]
fn the_question_mark_boxes_inline_posts_and_closes() {
    fn attempt(rig: &Rig, bytes: &[u8]) -> Result<(), Box<dyn Error + Send + Sync>> {
        let ((mut near, _far), window) = (rig.pair(), rig.window(8));
        near.qp.send.post_inline(Request::write(bytes, window.remote()))?;
        near.qp.send.batch().add_inline(Request::send(&[bytes[0]]))?;
        near.qp.close([&mut near.cq])?;
        rig.pd.create_srq(1, 1)?.close()?;
        rig.pd.create_arena(vec![0], bnxt_re::Access::empty())?.close()?;
        Ok(window.close()?)
    }
    on(&[Profile::P7], |rig| {
        attempt(rig, b"short").unwrap();
        refused(attempt(rig, &[0; 1000]), &["inline length is 1000"]);
    });
}
