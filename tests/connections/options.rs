use std::net::IpAddr;
use std::thread;

use bnxt_re::{ConnectOptions, Connection, Result};

use super::*;

fn qp_with(context: &Context, options: ConnectOptions) -> Result<QueuePair<Rc>> {
    context.alloc_pd()?.create_qp(&QpConfig::new(&context.create_cq(256)?).connect_options(options))
}

fn every_option() -> ConnectOptions {
    let options = ConnectOptions::new().traffic_class(106).service_level(3).reads_in_flight(2);
    options.timeout(12).retries(5).rnr_retries(4).rnr_timer(9)
}

/// What [`every_option`] sets, as [`settings`] reports it.
const EVERY: [u8; 8] = [106, 3, 2, 2, 12, 5, 4, 9];

fn settings(qp: &QueuePair<Rc>) -> [u8; 8] {
    let it = qp.query().unwrap();
    let (class, level) = (it.route.traffic_class, it.route.service_level);
    let (incoming, outgoing) = (it.incoming_reads, it.outgoing_reads);
    [class, level, incoming, outgoing, it.timeout, it.retries, it.rnr_retries, it.rnr_timer]
}

/// The client's side, and then the server's.
fn establish(client: ConnectOptions, server: ConnectOptions) -> [(QueuePair<Rc>, Connection); 2] {
    let context = open();
    let (listener, address) = listen(&context);
    let [mut client, mut server] = [client, server].map(|it| qp_with(&context, it).unwrap());
    let serving = thread::spawn(move || {
        let request = listener.next_request(PATIENCE).unwrap().unwrap();
        let connection = request.accept(&mut server, b"", PATIENCE).unwrap();
        (server, connection)
    });
    let connection = client.connect_to(address, b"", PATIENCE).unwrap();
    [(client, connection), serving.join().unwrap()]
}

#[test]
fn connecting_by_endpoint_sets_every_option() {
    let context = open();
    let source = "127.0.0.1".parse().unwrap();
    let qp = qp_with(&context, every_option().source(source)).unwrap();
    let (local, peer) = (qp.endpoint().unwrap(), qp_with(&context, <_>::default()).unwrap());
    qp.connect(&local, &peer.endpoint().unwrap()).unwrap();
    assert_eq!((settings(&qp), local.gid.to_canonical()), (EVERY, source));
}

#[test]
fn a_server_follows_its_client_where_it_sets_nothing() {
    let [(client, _calling), (server, _called)] = establish(every_option(), ConnectOptions::new());
    assert_eq!((settings(&client), settings(&server)), (EVERY, [106, 0, 2, 2, 12, 5, 4, 12]));
}

#[test]
fn what_a_server_sets_holds_for_its_own_qp() {
    let other = ConnectOptions::new().traffic_class(8).timeout(20).retries(1).rnr_retries(0);
    let [(client, _calling), (server, _called)] = establish(other, every_option());
    assert_eq!((settings(&client), settings(&server)), ([8, 0, 2, 2, 20, 1, 0, 12], EVERY));
}

#[test]
fn a_client_calls_from_its_source_address_however_that_is_written() {
    for text in ["127.0.0.9", "::ffff:127.0.0.9"] {
        let options = ConnectOptions::new().source(text.parse().unwrap());
        let [_client, (_, called)] = establish(options, ConnectOptions::new());
        assert_eq!(called.peer_addr().ip(), IpAddr::from([127, 0, 0, 9]));
    }
}

#[test]
fn a_wrong_option_is_named() {
    let (context, options) = (open(), ConnectOptions::new());
    let error = qp_with(&context, options.retries(8)).unwrap_err();
    assert_eq!(error.to_string(), "create_qp: retries is 8, but the limit is 7");

    let (_listener, address) = listen(&context);
    for (source, fault) in [("203.0.113.77", "not the adapter's"), ("::1", "differ in IP version")]
    {
        let mut qp = qp_with(&context, options.source(source.parse().unwrap())).unwrap();
        let error = qp.connect_to(address, b"", PATIENCE).unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
    }
}
