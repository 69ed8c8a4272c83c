use std::net::Ipv4Addr;
use std::sync::{LazyLock, mpsc};

use zerocopy::IntoBytes;

use super::*;
use crate::link::{Fabric, Link};

const VENDOR: Class = Class { number: 0x09, version: 1 };
const RETRY: Retry = Retry { interval: Duration::from_secs(1), retries: 2 };
const TOKEN: Token = 7;

static STATIONS: LazyLock<[StationId; 2]> = LazyLock::new(|| {
    let fabric = Fabric::private().unwrap();
    [(); 2].map(|()| Link::attach(&fabric, None).unwrap().station.id())
});

fn datagram(method: u8, transaction: u64) -> Datagram {
    let route = Route {
        station: STATIONS[0],
        local: Ipv4Addr::LOCALHOST.into(),
        remote: Ipv4Addr::LOCALHOST.into(),
    };
    let mad = Mad::new(VENDOR, method, transaction, 1);
    Datagram { route, mad }
}

/// Sends a query from a new client, and returns the client and the response that would answer.
fn query(gsi: &mut Gsi, now: Instant) -> (Agent, Datagram) {
    let client = gsi.register(VENDOR, &[]).unwrap();
    let mut sender = gsi.sender(client, now);
    let transaction = sender.transaction();
    sender.request(TOKEN, datagram(method::GET, transaction), RETRY);
    (client, datagram(method::GET_RESPONSE, transaction))
}

#[test]
fn a_second_claim_on_a_class_and_method_is_refused_whole() {
    let mut gsi = Gsi::default();
    let first = gsi.register(VENDOR, &[method::GET]).unwrap();

    let refusal = gsi.register(VENDOR, &[method::SET, method::GET]);
    assert_eq!(
        refusal.unwrap_err().to_string(),
        "method 0x01 of management class 0x09 already has a consumer"
    );

    let second = gsi.register(VENDOR, &[method::SET]).unwrap();
    for (method, consumer) in [(method::GET, first), (method::SET, second)] {
        let expected = Delivery::Unsolicited(datagram(method, 1));
        assert_eq!(gsi.receive(datagram(method, 1)), Some((consumer, expected)));
    }
}

#[test]
fn a_response_reaches_only_its_requester_and_only_once() {
    let (mut gsi, now) = (Gsi::default(), Instant::now());
    gsi.register(VENDOR, &[method::GET]).unwrap();
    let queries = [query(&mut gsi, now), query(&mut gsi, now)];

    for (client, response) in queries.into_iter().rev() {
        let expected = Delivery::Response(TOKEN, response.clone());
        assert_eq!(gsi.receive(response.clone()), Some((client, expected)));
        assert_eq!(gsi.receive(response), None);
    }
    assert_eq!(gsi.deadline(), None);
}

#[test]
fn a_response_of_another_transaction_class_or_sender_reaches_nobody() {
    let mut gsi = Gsi::default();
    let (_, response) = query(&mut gsi, Instant::now());
    let changes: [fn(&mut Datagram); 3] = [
        |stray| stray.mad.transaction += 1,
        |stray| stray.mad.class.number += 1,
        |stray| stray.route.station = STATIONS[1],
    ];
    for change in changes {
        let mut stray = response.clone();
        change(&mut stray);
        assert_eq!(gsi.receive(stray), None);
    }
    assert!(gsi.receive(response).is_some());
}

#[test]
fn an_unanswered_request_is_retried_and_then_times_out() {
    let (mut gsi, start) = (Gsi::default(), Instant::now());
    let (client, late_response) = query(&mut gsi, start);
    let original = gsi.transmit().unwrap();

    for round in 1..=RETRY.retries {
        let due = start + RETRY.interval * round.into();
        assert_eq!(gsi.deadline(), Some(due));
        assert_eq!(gsi.expire(due - Duration::from_nanos(1)), []);
        assert_eq!(gsi.transmit(), None);
        assert_eq!(gsi.expire(due), []);
        assert_eq!(gsi.transmit(), Some(original.clone()));
    }

    let end = gsi.deadline().unwrap();
    assert_eq!(gsi.expire(end), [(client, Delivery::TimedOut(TOKEN))]);
    assert_eq!((gsi.transmit(), gsi.deadline()), (None, None));
    assert_eq!(gsi.receive(late_response), None);
}

#[test]
fn an_unclaimed_query_is_declined_and_an_unclaimed_send_dropped() {
    let mut gsi = Gsi::default();
    assert_eq!(gsi.receive(datagram(method::SEND, 1)), None);
    assert_eq!(gsi.transmit(), None);

    assert_eq!(gsi.receive(datagram(method::SET, 2)), None);
    let mut expected = datagram(method::GET_RESPONSE, 2);
    expected.mad.status = STATUS_UNSUPPORTED.into();
    assert_eq!(gsi.transmit(), Some(expected));
}

#[test]
fn a_snooper_sees_both_directions_and_consumes_nothing() {
    let mut gsi = Gsi::default();
    let (copies, seen) = mpsc::channel();
    gsi.snoop(move |direction, datagram| copies.send((direction, datagram.clone())).unwrap());

    let (_, response) = query(&mut gsi, Instant::now());
    let request = gsi.transmit().unwrap();
    assert!(gsi.receive(response.clone()).is_some());

    let expected = [(Direction::Sent, request), (Direction::Received, response)];
    assert_eq!(seen.try_iter().collect::<Vec<_>>(), expected);
}

#[test]
fn a_payload_of_the_wrong_size_or_version_is_no_mad() {
    let mad = datagram(method::GET, 1).mad;
    let mut bytes = mad.as_bytes().to_vec();
    assert_eq!(Mad::parse(&bytes), Some(mad));
    assert_eq!(Mad::parse(&bytes[..255]), None);
    bytes[0] = 2;
    assert_eq!(Mad::parse(&bytes), None);
}
