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
fn query(services: &mut Gsi, now: Instant) -> (Agent, Datagram) {
    let client = services.register(VENDOR, &[]).unwrap();
    let mut sender = services.sender(client, now);
    let transaction = sender.transaction();
    sender.request(TOKEN, datagram(method::GET, transaction), RETRY);
    (client, datagram(method::GET_RESPONSE, transaction))
}

#[test]
fn a_second_claim_on_a_class_and_method_is_refused_whole() {
    let mut services = Gsi::default();
    let first = services.register(VENDOR, &[method::GET]).unwrap();

    let refusal = services.register(VENDOR, &[method::SET, method::GET]);
    assert_eq!(
        refusal.unwrap_err().to_string(),
        "method 0x01 of management class 0x09 already has a consumer"
    );

    let second = services.register(VENDOR, &[method::SET]).unwrap();
    for (method, consumer) in [(method::GET, first), (method::SET, second)] {
        let expected = Delivery::Unsolicited(datagram(method, 1));
        assert_eq!(services.receive(datagram(method, 1)), Some((consumer, expected)));
    }
}

#[test]
fn a_response_reaches_only_its_requester_and_only_once() {
    let (mut services, now) = (Gsi::default(), Instant::now());
    services.register(VENDOR, &[method::GET]).unwrap();
    let queries = [query(&mut services, now), query(&mut services, now)];

    for (client, response) in queries.into_iter().rev() {
        let expected = Delivery::Response(TOKEN, response.clone());
        assert_eq!(services.receive(response.clone()), Some((client, expected)));
        assert_eq!(services.receive(response), None);
    }
    assert_eq!(services.deadline(), None);
}

#[test]
fn a_response_of_another_transaction_class_or_sender_reaches_nobody() {
    let mut services = Gsi::default();
    let (_, response) = query(&mut services, Instant::now());
    let changes: [fn(&mut Datagram); 3] = [
        |stray| stray.mad.transaction += 1,
        |stray| stray.mad.class.number += 1,
        |stray| stray.route.station = STATIONS[1],
    ];
    for change in changes {
        let mut stray = response.clone();
        change(&mut stray);
        assert_eq!(services.receive(stray), None);
    }
    assert!(services.receive(response).is_some());
}

#[test]
fn an_unanswered_request_is_retried_and_then_times_out() {
    let (mut services, start) = (Gsi::default(), Instant::now());
    let (client, late_response) = query(&mut services, start);
    let original = services.transmit().unwrap();

    for round in 1..=RETRY.retries {
        let due = start + RETRY.interval * round.into();
        assert_eq!(services.deadline(), Some(due));
        assert_eq!(services.expire(due - Duration::from_nanos(1)), []);
        assert_eq!(services.transmit(), None);
        assert_eq!(services.expire(due), []);
        assert_eq!(services.transmit(), Some(original.clone()));
    }

    let end = services.deadline().unwrap();
    assert_eq!(services.expire(end), [(client, Delivery::TimedOut(TOKEN))]);
    assert_eq!((services.transmit(), services.deadline()), (None, None));
    assert_eq!(services.receive(late_response), None);
}

#[test]
fn an_unclaimed_query_is_declined_and_an_unclaimed_send_dropped() {
    let mut services = Gsi::default();
    assert_eq!(services.receive(datagram(method::SEND, 1)), None);
    assert_eq!(services.transmit(), None);

    assert_eq!(services.receive(datagram(method::SET, 2)), None);
    let mut expected = datagram(method::GET_RESPONSE, 2);
    expected.mad.status = STATUS_UNSUPPORTED.into();
    assert_eq!(services.transmit(), Some(expected));
}

#[test]
fn a_snooper_sees_both_directions_and_consumes_nothing() {
    let mut services = Gsi::default();
    let (copies, seen) = mpsc::channel();
    services.snoop(move |direction, datagram| copies.send((direction, datagram.clone())).unwrap());

    let (_, response) = query(&mut services, Instant::now());
    let request = services.transmit().unwrap();
    assert!(services.receive(response.clone()).is_some());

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
