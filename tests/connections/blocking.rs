use std::thread;

use bnxt_re::{Connection, Error, QpState, Status};

use super::*;

impl End {
    fn receive(&mut self) -> Vec<u8> {
        let completion = self.cq.wait(PATIENCE).unwrap().unwrap();
        completion.check().unwrap();
        completion.into_buffer().unwrap().to_vec()
    }

    fn connect(&mut self, address: SocketAddr) -> bnxt_re::Result<Connection> {
        self.qp.connect_to(address, b"knock", PATIENCE)
    }
}

/// Returns the client's and the server's side.
fn establish(context: &Context) -> [(End, Connection); 2] {
    let (listener, address) = listen(context);
    let (mut client, mut server) = (End::new(context), End::new(context));
    let serving = thread::spawn(move || {
        let request = listener.next_request(PATIENCE).unwrap().unwrap();
        let connection = request.accept(&mut server.qp, b"welcome", PATIENCE).unwrap();
        (server, connection)
    });
    let connection = client.connect(address).unwrap();
    [(client, connection), serving.join().unwrap()]
}

#[test]
fn messages_and_private_data_travel_both_ways_on_every_chip() {
    for profile in [Profile::P4, Profile::P5, Profile::P7] {
        let context = Adapter::new(profile).open().unwrap();
        let [(mut client, calling), (mut server, called)] = establish(&context);
        assert!(called.private_data().starts_with(b"knock\0"));
        assert!(calling.private_data().starts_with(b"welcome\0"));
        assert_eq!(calling.local_addr(), called.peer_addr());
        assert_eq!(calling.peer_addr(), called.local_addr());

        client.send(b"question");
        server.send(b"answer");
        assert_eq!(server.receive(), b"question");
        assert_eq!(client.receive(), b"answer");
    }
}

#[test]
fn the_handshake_lets_each_end_read_as_much_as_the_adapter_allows() {
    let context = open();
    for (end, _connection) in establish(&context) {
        let status = end.qp.query().unwrap();
        assert_eq!(status.state, QpState::ReadyToSend);
        let reads = context.limits().reads_in_flight;
        assert_eq!((status.incoming_reads, status.outgoing_reads), (reads, reads));
    }
}

#[test]
fn disconnecting_flushes_the_qp_and_tells_the_peer() {
    let [(mut client, calling), (_server, mut called)] = establish(&open());
    assert!(!called.wait_for_end(Duration::ZERO).unwrap());
    calling.disconnect(&client.qp).unwrap();

    let flushed = client.cq.wait(PATIENCE).unwrap().unwrap();
    assert_eq!(flushed.status(), Status::Flushed);
    assert!(flushed.into_buffer().is_some());
    assert!(called.wait_for_end(PATIENCE).unwrap());
    assert!(called.wait_for_end(Duration::ZERO).unwrap());
}

#[test]
fn dropping_a_connection_disconnects() {
    let [(_client, mut calling), (_server, called)] = establish(&open());
    drop(called);
    assert!(calling.wait_for_end(PATIENCE).unwrap());
}

#[test]
fn a_port_with_no_listener_refuses() {
    let context = open();
    let (_, address) = listen(&context);
    let error = End::new(&context).connect(address).unwrap_err();
    assert_eq!(error.to_string(), "connect: nothing listens there (reject reason 8)");
    assert_eq!(error.errno(), libc::ECONNREFUSED);
}

#[test]
fn a_rejection_carries_private_data_and_leaves_the_qp_fit_for_another_try() {
    let context = open();
    let (listener, address) = listen(&context);
    let (mut client, mut server) = (End::new(&context), End::new(&context));
    let serving = thread::spawn(move || {
        let next = || listener.next_request(PATIENCE).unwrap().unwrap();
        next().reject(b"busy").unwrap();
        drop(next());
        next().accept(&mut server.qp, b"", PATIENCE).unwrap()
    });

    for expected in [&b"busy\0"[..], b"\0"] {
        let Err(Error::Rejected { reason, private_data, .. }) = client.connect(address) else {
            panic!("the request was not rejected");
        };
        assert!(reason == 28 && private_data.starts_with(expected));
    }
    let connection = client.connect(address).unwrap();
    assert_eq!(serving.join().unwrap().peer_addr(), connection.local_addr());
}

#[test]
fn a_request_that_timed_out_is_withdrawn() {
    let context = open();
    let (listener, address) = listen(&context);
    let (mut client, mut server) = (End::new(&context), End::new(&context));
    assert!(listener.next_request(Duration::ZERO).unwrap().is_none());
    let error = client.qp.connect_to(address, b"", Duration::ZERO).unwrap_err();
    assert_eq!(error.errno(), libc::ETIMEDOUT);

    let request = listener.next_request(PATIENCE).unwrap().unwrap();
    let error = request.accept(&mut server.qp, b"", PATIENCE).unwrap_err();
    assert_eq!(error.errno(), libc::ECONNABORTED);
    assert_eq!(server.qp.query().unwrap().state, QpState::Init);
}

#[test]
fn a_port_is_in_use_until_its_listener_is_dropped() {
    let context = open();
    let (listener, address) = listen(&context);
    assert_eq!(context.listen(address).unwrap_err().errno(), libc::EADDRINUSE);
    drop(listener);
    assert_eq!(context.listen(address).unwrap().local_addr(), address);
}

#[test]
fn misuse_is_named() {
    let context = open();
    let [(mut client, calling), (server, _called)] = establish(&context);
    let address = calling.peer_addr();
    let too_long = End::new(&context).qp.connect_to(address, &[0; 57], PATIENCE);
    assert_eq!(
        too_long.unwrap_err().to_string(),
        "connect: private_data's length is 57, but the limit is 56"
    );
    assert_eq!(
        client.connect(address).unwrap_err().to_string(),
        "connect: the QP is in RTS, but must be in INIT"
    );
    let refused = calling.disconnect(&server.qp).unwrap_err();
    assert!(refused.to_string().starts_with("disconnect: the connection is of QP"), "{refused}");
    assert_eq!(client.qp.query().unwrap().state, bnxt_re::QpState::ReadyToSend);
    refused.value.disconnect(&client.qp).unwrap();
}

#[test]
fn unplugging_the_adapter_ends_every_wait() {
    let adapter = Adapter::new(Profile::P7);
    let context = adapter.open().unwrap();
    let (listener, _) = listen(&context);
    let ends = establish(&context);
    adapter.controls().remove_device();
    assert_eq!(listener.next_request(PATIENCE).unwrap_err().errno(), libc::ENODEV);
    for (_end, mut connection) in ends {
        assert!(connection.wait_for_end(PATIENCE).unwrap());
    }
}
