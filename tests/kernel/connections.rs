//! `rdma_cm`, between two IDs on one address.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bnxt_re::QpState;
use bnxt_re::abi::qp_state::{QpMask, QpType, check_move};
use bnxt_re::abi::rdma_cm::{ConnParam, Event, event::*, padded};
use bnxt_re::kernel::discovery::SysfsDevice;
use bnxt_re::kernel::events::Deadline;
use bnxt_re::kernel::rdma_cm::CmId;
use zerocopy::FromBytes;

use crate::session::{device, own_gid};

const CLIENT_QP: u32 = 0x111;
const SERVER_QP: u32 = 0x222;
/// Reasons for a rejection.
const NO_LISTENER: i32 = 8;
const BY_CONSUMER: i32 = 28;

fn new_id(device: &SysfsDevice) -> CmId {
    CmId::new(device.host.clone()).unwrap()
}

fn errno<T>(outcome: io::Result<T>) -> i32 {
    outcome.err().map_or(0, |error| error.raw_os_error().unwrap())
}

fn offer(qp_num: u32, private_data: &[u8]) -> ConnParam {
    ConnParam {
        qp_num,
        private_data: padded(private_data).unwrap(),
        private_data_len: private_data.len() as u8,
        responder_resources: 2,
        initiator_depth: 2,
        retry_count: 6,
        rnr_retry_count: 5,
        ..Default::default()
    }
}

#[track_caller]
fn expect(id: &CmId, kind: u32, status: i32) -> (Event, ConnParam) {
    let event = id.next_event(Deadline::after(Duration::from_secs(60))).unwrap().unwrap();
    assert_eq!((event.kind, event.status), (kind, status));
    (event, ConnParam::read_from_prefix(&event.param).unwrap().0)
}

/// An ID on a port that the kernel has chosen, and its address.
fn bound(device: &SysfsDevice) -> (CmId, SocketAddr) {
    let id = new_id(device);
    id.bind((own_gid(device).gid.to_canonical(), 0).into()).unwrap();
    let address = id.route().unwrap().source.get().unwrap();
    assert_ne!(address.port(), 0);
    (id, address)
}

fn routed(device: &SysfsDevice, address: SocketAddr) -> CmId {
    let id = new_id(device);
    id.resolve_address(address).unwrap();
    expect(&id, ADDR_RESOLVED, 0);
    id.resolve_route().unwrap();
    expect(&id, ROUTE_RESOLVED, 0);
    id
}

/// A client that has called, and the server's ID for the call.
fn call(device: &SysfsDevice) -> (CmId, CmId) {
    let (listener, address) = bound(device);
    listener.listen().unwrap();
    let client = routed(device, address);
    client.connect(offer(CLIENT_QP, b"hello")).unwrap();
    let (request, asked) = expect(&listener, CONNECT_REQUEST, 0);
    assert_eq!((asked.qp_num, asked.private_data().len()), (CLIENT_QP, 56));
    assert!(asked.private_data().starts_with(b"hello\0"));
    (client, listener.adopt(request.id).unwrap())
}

/// Checks the attributes that the kernel gives for a connection's QP.
fn check_attributes(id: &CmId, peer_qp: u32) {
    let states = [QpState::Reset, QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend];
    let [_, to_receive, to_send] = [1, 2, 3].map(|step| {
        let attributes = id.qp_attributes(states[step]).unwrap();
        let mask = QpMask::from_bits_retain(attributes.mask);
        check_move(QpType::Rc, states[step - 1], states[step], mask).unwrap();
        attributes
    });
    assert_eq!((to_receive.dest_qp_num, to_receive.max_dest_rd_atomic), (peer_qp, 2));
    assert_eq!((to_receive.ah_attr.is_global, to_receive.ah_attr.port_num), (1, 1));
    assert_eq!((to_send.retry_cnt, to_send.rnr_retry, to_send.max_rd_atomic), (6, 5, 2));
}

#[test]
fn a_connection_is_made_and_ended() {
    let (client, server) = call(&device());
    check_attributes(&server, CLIENT_QP);
    server.accept(offer(SERVER_QP, b"welcome")).unwrap();
    let (_, answer) = expect(&client, CONNECT_RESPONSE, 0);
    assert_eq!((answer.qp_num, answer.private_data().len()), (SERVER_QP, 196));
    assert!(answer.private_data().starts_with(b"welcome\0"));
    check_attributes(&client, SERVER_QP);
    client.confirm().unwrap();
    expect(&server, ESTABLISHED, 0);
    assert_eq!(server.route().unwrap().destination.get(), client.route().unwrap().source.get());

    client.disconnect().unwrap();
    expect(&server, DISCONNECTED, 0);
    server.disconnect().unwrap();
    expect(&client, DISCONNECTED, 0);
}

#[test]
fn a_refusal_carries_its_words() {
    let (client, server) = call(&device());
    server.reject(offer(0, b"busy")).unwrap();
    let (_, refusal) = expect(&client, REJECTED, BY_CONSUMER);
    assert_eq!(refusal.private_data().len(), 148);
    assert!(refusal.private_data().starts_with(b"busy\0"));
}

#[test]
fn a_call_to_no_listener_is_rejected() {
    let device = device();
    let (_silent, address) = bound(&device);
    let client = routed(&device, address);
    client.connect(offer(CLIENT_QP + 1, b"")).unwrap();
    expect(&client, REJECTED, NO_LISTENER);
}

#[test]
fn commands_out_of_turn_get_the_same_errno_from_both_kernels() {
    let device = device();
    let ((taken, address), fresh) = (bound(&device), || new_id(&device));
    let foreign = "198.51.100.1:0".parse().unwrap();
    let outcomes = [
        ("binding a taken port", errno(fresh().bind(address)), libc::EADDRINUSE),
        ("binding twice", errno(taken.bind(address)), libc::EINVAL),
        ("binding another's address", errno(fresh().bind(foreign)), libc::EADDRNOTAVAIL),
        ("a route before an address", errno(fresh().resolve_route()), libc::EINVAL),
        ("connecting before a route", errno(taken.connect(offer(1, b""))), libc::EINVAL),
        ("accepting no call", errno(taken.accept(offer(1, b""))), libc::EINVAL),
        ("rejecting no call", errno(taken.reject(offer(1, b""))), libc::EINVAL),
        ("disconnecting no call", errno(taken.disconnect()), libc::EINVAL),
        ("attributes with no device", errno(fresh().qp_attributes(QpState::Init)), libc::EINVAL),
        ("adopting no ID", errno(taken.adopt(0xffff)), libc::ENOENT),
        (
            "too much private data",
            errno(routed(&device, address).connect(offer(1, &[1; 57]))),
            libc::EINVAL,
        ),
    ];
    let faults: Vec<_> = outcomes.iter().filter(|it| it.1 != it.2).collect();
    assert!(faults.is_empty(), "{faults:?}");
}
