use std::time::Duration;

use bnxt_re::QpState::{self, ReadyToReceive, ReadyToSend};
use bnxt_re::abi::rdma_cm::port_space::{TCP, UDP};
use bnxt_re::abi::rdma_cm::*;

use crate::cm::message::Message;
use crate::gsi::Datagram;
use crate::testing::cm::*;

const CONSUMER: i32 = reject_reason::CONSUMER as i32;

fn attributes(process: &mut Process, id: u32, state: QpState) -> QpAttr {
    process.query(command::INIT_QP_ATTR, id, state as u32).unwrap()
}

fn reject(process: &mut Process, id: u32, data: &[u8]) {
    let reject = Reject {
        id,
        private_data_len: data.len() as u8,
        private_data: padded(data).unwrap(),
        ..Reject::default()
    };
    process.ask::<()>(command::REJECT, reject).unwrap();
}

#[test]
fn a_handshake_carries_private_data_and_gives_both_qps_matching_attributes() {
    let [mut client, mut server] = processes();
    server.listen(TCP, "0.0.0.0:7471", 0);
    let active = client.route(TCP, SERVICE);
    let offer = ConnParam {
        initiator_depth: 4,
        retry_count: 9,
        rnr_retry_count: 5,
        ..param(CLIENT_QP, &[1; 56])
    };
    client.connect(active, offer).unwrap();
    run(&mut [&mut client, &mut server], 0);

    let request = server.expect(event::CONNECT_REQUEST, 0);
    let heard: ConnParam = param_of(&request);
    assert_eq!((heard.private_data(), heard.responder_resources), (&[1; 56][..], 4));
    let answer =
        ConnParam { responder_resources: 2, rnr_retry_count: 3, ..param(SERVER_QP, &[2; 196]) };
    server.accept(request.id, answer).unwrap();
    run(&mut [&mut client, &mut server], 0);
    let heard: ConnParam = param_of(&client.expect(event::CONNECT_RESPONSE, 0));
    assert_eq!(heard.private_data(), [2; 196]);

    let [client_rtr, client_rts] =
        [ReadyToReceive, ReadyToSend].map(|s| attributes(&mut client, active, s));
    let [server_rtr, server_rts] =
        [ReadyToReceive, ReadyToSend].map(|s| attributes(&mut server, request.id, s));
    assert_eq!((client_rtr.dest_qp_num, server_rtr.dest_qp_num), (SERVER_QP, CLIENT_QP));
    assert_eq!((client_rts.sq_psn, server_rts.sq_psn), (server_rtr.rq_psn, client_rtr.rq_psn));
    assert_eq!((client_rts.max_rd_atomic, server_rtr.max_dest_rd_atomic), (2, 2));
    assert_eq!((client_rts.retry_cnt, client_rts.rnr_retry, server_rts.rnr_retry), (7, 3, 5));
    assert_eq!(client_rtr.ah_attr, server_rtr.ah_attr);
    assert_eq!(client_rtr.ah_attr.sgid_index, 1);

    let near: QueryRouteReply = client.query(command::QUERY_ROUTE, active, 0).unwrap();
    let far: QueryRouteReply = server.query(command::QUERY_ROUTE, request.id, 0).unwrap();
    assert_eq!((far.source, far.destination), (address(SERVICE), near.source));
}

#[test]
fn private_data_that_does_not_fit_is_refused() {
    let [mut client, mut server] = processes();
    server.listen(TCP, SERVICE, 0);
    let active = client.route(TCP, SERVICE);
    assert_eq!(client.connect(active, param(CLIENT_QP, &[1; 57])), Err(libc::EINVAL));
    client.connect(active, param(CLIENT_QP, b"")).unwrap();
    run(&mut [&mut client, &mut server], 0);

    let passive = server.expect(event::CONNECT_REQUEST, 0).id;
    assert_eq!(server.accept(passive, param(SERVER_QP, &[1; 197])), Err(libc::EINVAL));
    run(&mut [&mut client, &mut server], 0);
    client.expect(event::REJECTED, CONSUMER);
}

#[test]
fn a_disconnection_reaches_both_ends_and_then_the_adapters_sleep() {
    let [mut client, mut server] = processes();
    let (active, passive) = establish(&mut client, &mut server);
    client.disconnect(active);
    run(&mut [&mut client, &mut server], 0);
    server.expect(event::DISCONNECTED, 0);
    assert_eq!(client.event(), None);

    server.disconnect(passive);
    run(&mut [&mut client, &mut server], 2);
    client.expect(event::DISCONNECTED, 0);
    for process in [&mut client, &mut server] {
        process.expect(event::TIMEWAIT_EXIT, 0);
        run(&mut [process], 1);
        assert_eq!(process.management.deadline(), None);
    }
}

#[test]
fn both_ends_may_disconnect_at_once() {
    let [mut client, mut server] = processes();
    let (active, passive) = establish(&mut client, &mut server);
    client.disconnect(active);
    server.disconnect(passive);
    run(&mut [&mut client, &mut server], 0);
    for process in [&mut client, &mut server] {
        process.expect(event::DISCONNECTED, 0);
        assert_eq!(process.event(), None);
    }
}

#[test]
fn each_event_comes_once_over_a_wire_that_loses_and_repeats() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pass = |client: &mut Process, server: &mut Process| {
            let copies = |_: &Datagram| [0, 1, 1, 2, 3][random.usize(..5)];
            run_over(&mut [client, server], Duration::from_secs(150), copies);
        };
        let [mut client, mut server] = processes();
        server.listen(TCP, SERVICE, 0);
        let active = client.call(TCP, SERVICE);
        pass(&mut client, &mut server);
        let passive = server.expect(event::CONNECT_REQUEST, 0).id;
        server.accept(passive, param(SERVER_QP, b"")).unwrap();
        pass(&mut client, &mut server);
        client.expect(event::CONNECT_RESPONSE, 0);
        client.accept(active, ConnParam::default()).unwrap();
        // Once a receipt has slowed the retries down, a lost confirmation takes minutes.
        (0..4).for_each(|_| pass(&mut client, &mut server));
        server.expect(event::ESTABLISHED, 0);
        server.destroy(passive);
        pass(&mut client, &mut server);
        client.expect(event::DISCONNECTED, 0);
        assert_eq!((client.event(), server.event()), (None, None), "seed {seed}");
    }
}

#[test]
fn a_lost_refusal_is_said_again_without_asking_the_program_twice() {
    let [mut client, mut server] = processes();
    server.listen(TCP, SERVICE, 0);
    client.call(TCP, SERVICE);
    run(&mut [&mut client, &mut server], 0);
    let passive = server.expect(event::CONNECT_REQUEST, 0).id;
    reject(&mut server, passive, b"busy");
    server.destroy(passive);
    run_over(&mut [&mut client, &mut server], Duration::ZERO, |_| 0);

    run(&mut [&mut client, &mut server], 2);
    let refusal: ConnParam = param_of(&client.expect(event::REJECTED, CONSUMER));
    assert!(refusal.private_data().starts_with(b"busy\0"));
    assert_eq!(server.event(), None);
}

#[test]
fn a_request_that_nothing_answers_is_sent_sixteen_times_and_is_then_unreachable() {
    let [mut client, mut server] = processes();
    server.listen(TCP, SERVICE, 0);
    client.call(TCP, SERVICE);
    let mut requests = 0;
    run_over(&mut [&mut client, &mut server], Duration::from_secs(60), |datagram| {
        requests += usize::from(matches!(Message::parse(&datagram.mad), Some(Message::Request(_))));
        0
    });
    assert_eq!(requests, 16);
    client.expect(event::UNREACHABLE, -libc::ETIMEDOUT);
}

#[test]
fn a_disconnection_that_nothing_answers_times_out() {
    let [mut client, mut server] = processes();
    let (active, _) = establish(&mut client, &mut server);
    client.disconnect(active);
    run(&mut [&mut client], 60);
    client.expect(event::DISCONNECTED, -libc::ETIMEDOUT);
}

#[test]
fn a_server_may_take_minutes_to_accept() {
    let [mut client, mut server] = processes();
    server.listen(TCP, SERVICE, 0);
    client.call(TCP, SERVICE);
    run(&mut [&mut client, &mut server], 300);
    let passive = server.expect(event::CONNECT_REQUEST, 0).id;
    server.accept(passive, param(SERVER_QP, b"")).unwrap();
    run(&mut [&mut client, &mut server], 0);
    client.expect(event::CONNECT_RESPONSE, 0);
}

#[test]
fn a_port_with_no_listener_refuses() {
    let [mut client, mut server] = processes();
    let bound = server.create(TCP);
    server.bind(bound, SERVICE).unwrap();
    client.call(TCP, SERVICE);
    run(&mut [&mut client, &mut server], 1);
    client.expect(event::REJECTED, reject_reason::INVALID_SERVICE_ID.into());

    client.call(UDP, SERVICE);
    run(&mut [&mut client, &mut server], 1);
    client.expect(event::UNREACHABLE, 1);
}

#[test]
fn a_server_that_listens_a_moment_late_gets_the_requests_that_still_stand() {
    let [mut client, mut server] = processes();
    let withdrawn = client.call(TCP, SERVICE);
    client.call(TCP, SERVICE);
    run_over(&mut [&mut client], Duration::from_millis(400), |_| 1);
    client.destroy(withdrawn);
    server.listen(TCP, SERVICE, 0);
    run(&mut [&mut client, &mut server], 1);
    server.expect(event::CONNECT_REQUEST, 0);
    assert_eq!((client.event(), server.event()), (None, None));
}

#[test]
fn a_request_beyond_the_backlog_waits_its_turn() {
    let [mut client, mut server] = processes();
    server.listen(TCP, SERVICE, 1);
    client.call(TCP, SERVICE);
    client.call(TCP, SERVICE);
    for _ in 0..2 {
        run(&mut [&mut client, &mut server], 2);
        server.expect(event::CONNECT_REQUEST, 0);
        assert_eq!((client.event(), server.event()), (None, None));
    }
}

#[test]
fn destroying_a_listener_refuses_the_requests_that_it_has_not_read() {
    let [mut client, mut server] = processes();
    let listener = server.listen(TCP, SERVICE, 0);
    client.call(TCP, SERVICE);
    run(&mut [&mut client, &mut server], 0);
    assert_eq!(server.destroy(listener), 0);
    run(&mut [&mut client, &mut server], 0);
    client.expect(event::REJECTED, CONSUMER);
    assert_eq!(server.event(), None);
}

#[test]
fn a_request_that_its_client_has_withdrawn_cannot_be_accepted() {
    let [mut client, mut server] = processes();
    server.listen(TCP, SERVICE, 0);
    let active = client.call(TCP, SERVICE);
    assert_eq!(client.destroy(active), 2);
    run(&mut [&mut client, &mut server], 0);
    let passive = server.expect(event::CONNECT_REQUEST, 0).id;
    assert_eq!(server.accept(passive, param(SERVER_QP, b"")), Err(libc::EINVAL));
}

#[test]
fn closing_the_file_disconnects() {
    let [mut client, mut server] = processes();
    establish(&mut client, &mut server);
    client.management.close(client.channel, client.now);
    run(&mut [&mut client, &mut server], 0);
    server.expect(event::DISCONNECTED, 0);
}

#[test]
fn a_peer_that_dies_disconnects_or_refuses() {
    let [mut client, mut server] = processes();
    establish(&mut client, &mut server);
    client.call(TCP, SERVICE);
    run(&mut [&mut client, &mut server], 0);
    drop(server);
    run(&mut [&mut client], 1);
    client.expect(event::DISCONNECTED, 0);
    client.expect(event::REJECTED, CONSUMER);
}

#[test]
fn data_that_overtakes_the_confirmation_establishes() {
    const COMMUNICATION_ESTABLISHED: u32 = 4;
    let [mut client, mut server] = processes();
    server.listen(TCP, SERVICE, 0);
    client.call(TCP, SERVICE);
    run(&mut [&mut client, &mut server], 0);
    let id = server.expect(event::CONNECT_REQUEST, 0).id;
    server.accept(id, param(SERVER_QP, b"")).unwrap();

    let notify = IdAndValue { id, value: COMMUNICATION_ESTABLISHED };
    server.ask::<()>(command::NOTIFY, notify).unwrap();
    server.expect(event::ESTABLISHED, 0);
    assert_eq!(server.ask::<()>(command::NOTIFY, notify), Err(libc::EISCONN));
}

#[test]
fn a_lookup_finds_the_datagram_qp_though_its_answer_is_lost_once() {
    let [mut client, mut server] = processes();
    server.listen(UDP, "[::]:7471", 0);
    client.call(UDP, "[::1]:7471");
    run(&mut [&mut client, &mut server], 0);
    let request = server.expect(event::CONNECT_REQUEST, 0);
    assert!(param_of::<UdParam>(&request).private_data.starts_with(b"hello\0"));
    server.accept(request.id, param(SERVER_QP, b"here")).unwrap();
    run_over(&mut [&mut client, &mut server], Duration::ZERO, |_| 0);

    run(&mut [&mut client, &mut server], 2);
    let found: UdParam = param_of(&client.expect(event::ESTABLISHED, 0));
    assert_eq!((found.qp_num, found.qkey, found.ah_attr.sgid_index), (SERVER_QP, UDP_QKEY, 2));
    assert!(found.private_data.starts_with(b"here\0"));
    assert_eq!(server.event(), None);
}
