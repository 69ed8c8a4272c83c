//! Event files. The root crate's other tests make the adapter raise events.
#![expect(unsafe_code, reason = "issues commands, and writes to a ring")]

use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::time::Duration;

use bnxt_re::QpState;
use bnxt_re::abi::qp_state::QpType;
use bnxt_re::abi::uverbs::{AsyncEvent, CompletionEvent, event};
use bnxt_re::kernel::events::{Deadline, EventFile};

use crate::session::{PORT, Session, both_ways, is_soft_roce};
use crate::transitions::Qp;

const PATIENCE: Duration = Duration::from_secs(60);
const USER_HANDLE: u64 = 0x1122_3344_5566_7788;
const REQ_NOTIFY_CQ: u32 = 23;
/// Where one of Soft-RoCE's rings keeps its producer's index.
const PRODUCER_OFFSET: usize = 128;

fn channel(session: &Session) -> EventFile {
    EventFile::new(session.uverbs.create_comp_channel().unwrap()).unwrap()
}

#[test]
fn a_quiet_channel_times_out() {
    both_ways(|session| {
        let soon = Deadline::after(Duration::from_millis(1));
        assert_eq!(channel(session).next::<CompletionEvent>(soon).unwrap(), None);
    });
}

#[test]
#[ignore = "needs the guest of `make test-kernel`"]
fn a_completion_event_names_its_cq_and_is_counted() {
    both_ways(|session| {
        let channel = channel(session);
        let descriptor = channel.as_fd().as_raw_fd();
        let cq =
            session.cq(|it| (it.comp_channel, it.user_handle) = (descriptor, USER_HANDLE)).unwrap();
        let (object, _, [offset, length, ..]) =
            session.qp(|it| it.recv_cq_handle = cq.handle()).unwrap();
        let qp = Qp::adopt(session, QpType::Rc, object, QpState::ReadyToSend);
        let ring = session.uverbs.file().map(offset, length as u32 as usize, true).unwrap();
        // SAFETY: the index is in the mapping, and the command holds no address.
        unsafe {
            // An entry of zeros is an empty receive.
            ring.as_mut_ptr().add(PRODUCER_OFFSET).cast::<u32>().write_volatile(1);
            let arm = [cq.handle(), 0];
            session.uverbs.execute::<(), ()>("arm", REQ_NOTIFY_CQ, &arm, &()).unwrap();
        }
        assert_eq!(qp.move_to(QpState::Error, |_| ()), 0);
        let event = channel.next(Deadline::after(PATIENCE)).unwrap();
        assert_eq!(event, Some(CompletionEvent { user_handle: USER_HANDLE }));
        drop(qp);
        assert_eq!(cq.destroy().unwrap().completion, 1);
    });
}

#[test]
#[ignore = "needs the guest of `make test-kernel`"]
fn a_new_address_raises_an_event_and_gets_a_gid() {
    assert!(is_soft_roce(), "this changes the machine's addresses");
    both_ways(|session| {
        let address = format!("192.0.2.{}", 2 + u8::from(session.by_ioctl));
        let interface = session.gid.interface.as_deref().unwrap();
        let mut ip = Command::new("ip");
        assert!(
            ip.args(["address", "add", &address, "dev", interface]).status().unwrap().success()
        );
        let deadline = Deadline::after(PATIENCE);
        let is_new = |it: &bnxt_re::GidEntry| it.gid.to_canonical().to_string() == address;
        loop {
            let event: AsyncEvent = session.async_events.next(deadline).unwrap().unwrap();
            assert_eq!((event.event_type, event.element), (event::GID_CHANGE, PORT.into()));
            if session.device.gids(PORT, 8).any(|gid| is_new(&gid)) {
                break;
            }
        }
    });
}
