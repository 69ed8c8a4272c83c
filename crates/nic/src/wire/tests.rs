use std::net::{Ipv4Addr, Ipv6Addr};

use super::*;

const TARGET: Sge = Sge { address: 0x1122_3344_5566_7788, key: 0x99aa_bbcc, length: 5 };

fn ipv4() -> Route {
    let gid = |host| Ipv4Addr::new(192, 0, 2, host).to_ipv6_mapped();
    Route::between(gid(1), gid(2))
}

fn ipv6() -> Route {
    let gid = |host| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host);
    Route { traffic_class: 0xa8, flow_label: 0xf_1234, ..Route::between(gid(1), gid(2)) }
}

fn frame(headers: &Headers, payload: &[u8]) -> Vec<u8> {
    let mut frame = vec![0xee; headers.frame_length(payload.len())];
    headers.emit(&mut frame, payload.len()).copy_from_slice(payload);
    frame
}

/// Every kind of packet, with the opcode that the standard gives it.
fn bodies() -> Vec<(u8, Body)> {
    use Segment::*;
    let (plain, immediate, invalidate) =
        (ImmOrInv::None, ImmOrInv::Immediate(7), ImmOrInv::Invalidate(9));
    let (untargeted, ack) = (Sge::default(), Ack::positive(0xab_cdef));
    let atomic = |compare| Body::Atomic(Atomic { address: 8, key: 3, operand: 1 << 60, compare });
    let ack_due = |syndrome| Body::Acknowledge(Ack { syndrome, msn: 1 });
    let datagram =
        |imm_or_inv| Body::Datagram { qkey: 0x8001_0000, source_qp: 0x01_2345, imm_or_inv };
    vec![
        (0x00, Body::Send(First, plain)),
        (0x01, Body::Send(Middle, plain)),
        (0x02, Body::Send(Last, plain)),
        (0x03, Body::Send(Last, immediate)),
        (0x04, Body::Send(Only, plain)),
        (0x05, Body::Send(Only, immediate)),
        (0x06, Body::Write(First, TARGET, plain)),
        (0x07, Body::Write(Middle, untargeted, plain)),
        (0x08, Body::Write(Last, untargeted, plain)),
        (0x09, Body::Write(Last, untargeted, immediate)),
        (0x0a, Body::Write(Only, TARGET, plain)),
        (0x0b, Body::Write(Only, TARGET, immediate)),
        (0x0c, Body::Read(TARGET)),
        (0x0d, Body::ReadResponse(First, ack)),
        (0x0e, Body::ReadResponse(Middle, Ack::positive(0))),
        (0x0f, Body::ReadResponse(Last, ack)),
        (0x10, Body::ReadResponse(Only, ack)),
        (0x11, Body::Acknowledge(ack)),
        (0x11, ack_due(Syndrome::Rnr(12))),
        (0x11, ack_due(Syndrome::Nak(Nak::Sequence))),
        (0x11, ack_due(Syndrome::Nak(Nak::RemoteOperation))),
        (0x12, Body::AtomicAcknowledge(ack, u64::MAX - 1)),
        (0x13, atomic(Some(0))),
        (0x14, atomic(None)),
        (0x16, Body::Send(Last, invalidate)),
        (0x17, Body::Send(Only, invalidate)),
        (0x64, datagram(plain)),
        (0x65, datagram(immediate)),
    ]
}

#[test]
fn a_write_over_ipv4_has_the_standard_bytes() {
    let body = Body::Write(Segment::Only, TARGET, ImmOrInv::Immediate(0x0102_0304));
    let headers = Headers {
        solicited: true,
        ack_request: true,
        ..Headers::new(ipv4(), 0x01_2345, 0xff_fffe, body)
    };
    let expected: [&[u8]; 7] = [
        &[0x45, 0, 0, 72, 0, 0, 0x40, 0, 64, 17, 0xb6, 0xa1, 192, 0, 2, 1, 192, 0, 2, 2],
        &[0xe3, 0x45, 0x12, 0xb7, 0, 52, 0, 0],
        &[0x0b, 0xf0, 0xff, 0xff, 0, 0x01, 0x23, 0x45, 0x80, 0xff, 0xff, 0xfe],
        &[0x11, 0x22, 0x33, 0x44, 0x55, 0x66, 0x77, 0x88, 0x99, 0xaa, 0xbb, 0xcc, 0, 0, 0, 5],
        &[1, 2, 3, 4],
        b"hello\0\0\0",
        &[0; 4],
    ];
    assert_eq!(frame(&headers, b"hello"), expected.concat());
}

#[test]
fn the_ipv6_header_holds_class_label_and_length() {
    let frame = frame(&Headers::new(ipv6(), 2, 0, Body::Acknowledge(Ack::positive(1))), &[]);
    assert_eq!(frame[..8], [0x6a, 0x8f, 0x12, 0x34, 0, 28, 17, 64]);
    assert_eq!(Packet::parse(&frame).unwrap().ip_header, &frame[..GRH_BYTES]);
}

#[test]
fn every_opcode_parses_back_with_any_padding() {
    for route in [ipv4(), ipv6()] {
        for (opcode, body) in bodies() {
            for length in [0, 1, 2, 3, 4, MAX_MTU] {
                let (headers, payload) =
                    (Headers::new(route, 0xf_0001, 0x12_3456, body), vec![0x5a; length]);
                let frame = frame(&headers, &payload);
                let packet = Packet::parse(&frame).unwrap();
                assert_eq!(frame[route.header_length()], opcode, "{body:?}");
                assert_eq!((packet.headers, packet.payload), (headers, &payload[..]));
            }
        }
    }
}

#[test]
fn a_frame_cut_short_is_refused() {
    for (_, body) in bodies() {
        let frame = frame(&Headers::new(ipv4(), 2, 0, body), b"abc");
        for length in 0..frame.len() {
            assert_eq!(Packet::parse(&frame[..length]), None, "{body:?} at {length}");
        }
    }
}

#[test]
fn another_transport_port_or_an_oversized_payload_is_refused() {
    const UNRELIABLE_CONNECTED_SEND: u8 = 0x24;
    let headers = Headers::new(ipv4(), 2, 0, Body::Send(Segment::Only, ImmOrInv::None));
    for (offset, byte) in [(ipv4().header_length(), UNRELIABLE_CONNECTED_SEND), (23, 0xb8), (9, 6)]
    {
        let mut frame = frame(&headers, &[]);
        frame[offset] = byte;
        assert_eq!(Packet::parse(&frame), None);
    }
    assert_eq!(Packet::parse(&frame(&headers, &[0; MAX_MTU + 1])), None);
}
