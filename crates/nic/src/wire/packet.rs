//! The base transport header (BTH), and whole packets.

use super::body::{Body, MASK_24};
use super::cursor::{Reader, Writer};
use super::ip::Route;

/// The largest payload of one packet.
pub const MAX_MTU: usize = 4096;

const BTH_BYTES: usize = 12;
const ICRC_BYTES: usize = 4;
const PAYLOAD_ALIGNMENT: usize = 4;
/// The one partition of Ethernet.
pub const DEFAULT_PKEY: u16 = 0xffff;
const SOLICITED: u8 = 0x80;
const MIGRATED: u8 = 0x40;
const PAD_SHIFT: u8 = 4;
const PAD_MASK: u8 = 3;
const ACK_REQUEST: u32 = 1 << 31;

/// All of a packet but its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headers {
    pub route: Route,
    pub destination_qp: u32,
    pub psn: u32,
    pub solicited: bool,
    pub ack_request: bool,
    pub body: Body,
}

impl Headers {
    /// The headers of a packet that asks for neither an event nor an acknowledgement.
    pub fn new(route: Route, destination_qp: u32, psn: u32, body: Body) -> Self {
        Self { route, destination_qp, psn, solicited: false, ack_request: false, body }
    }

    /// The length of the frame that carries `payload` bytes.
    #[inline]
    pub fn frame_length(&self, payload: usize) -> usize {
        self.route.header_length()
            + BTH_BYTES
            + self.body.length()
            + payload.next_multiple_of(PAYLOAD_ALIGNMENT)
            + ICRC_BYTES
    }

    /// Writes a frame of [`frame_length`](Self::frame_length), and returns its payload's bytes.
    ///
    /// The ICRC is left zero: only a capture needs it.
    pub fn emit<'a>(&self, frame: &'a mut [u8], payload: usize) -> &'a mut [u8] {
        let frame_length = frame.len();
        let pad = payload.next_multiple_of(PAYLOAD_ALIGNMENT) - payload;
        let solicited = if self.solicited { SOLICITED } else { 0 };
        let ack_request = if self.ack_request { ACK_REQUEST } else { 0 };
        let mut out = Writer(frame);
        self.route.emit(&mut out, frame_length, self.destination_qp);
        out.put([self.body.opcode(), solicited | MIGRATED | (pad as u8) << PAD_SHIFT]);
        out.put(DEFAULT_PKEY.to_be_bytes());
        out.put((self.destination_qp & MASK_24).to_be_bytes());
        out.put((ack_request | self.psn & MASK_24).to_be_bytes());
        self.body.emit(&mut out);
        let (payload, trailer) = out.0.split_at_mut(payload);
        trailer.fill(0);
        payload
    }
}

/// A frame, parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    pub headers: Headers,
    /// The IP header as it came, which a UD receive gets in place of a GRH.
    pub ip_header: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Parses `frame`, unless it is cut short or is no RC or UD packet of RoCE v2.
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let mut input = Reader(frame);
        let (route, ip_header) = Route::parse(&mut input)?;
        let [opcode, flags, _, _] = input.take()?;
        let destination_qp = input.u32()? & MASK_24;
        let sequence = input.u32()?;
        let body = Body::parse(opcode, &mut input)?;
        let pad = usize::from(flags >> PAD_SHIFT & PAD_MASK);
        let length = input.0.len().checked_sub(pad + ICRC_BYTES)?;
        let headers = Headers {
            route,
            destination_qp,
            psn: sequence & MASK_24,
            solicited: flags & SOLICITED != 0,
            ack_request: sequence & ACK_REQUEST != 0,
            body,
        };
        (length <= MAX_MTU).then(|| Self { headers, ip_header, payload: &input.0[..length] })
    }
}
