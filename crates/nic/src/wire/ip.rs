//! The IP and UDP headers.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::cursor::{Reader, Writer};

/// The room that a UD receive keeps for the IP header.
pub const GRH_BYTES: usize = 40;

const IPV4_BYTES: usize = 20;
const IPV6_BYTES: usize = 40;
const UDP_BYTES: usize = 8;
const IPV4_WITHOUT_OPTIONS: u8 = 0x45;
const IPV4_MAPPED: u128 = Ipv4Addr::UNSPECIFIED.to_ipv6_mapped().to_bits();
const IPV4_CHECKSUM: std::ops::Range<usize> = 10..12;
const DONT_FRAGMENT: u16 = 0x4000;
const IPV6_VERSION: u32 = 6;
const IPV6_VERSION_SHIFT: u32 = 28;
const FLOW_LABEL_BITS: u32 = 20;
const FLOW_LABEL_MASK: u32 = (1 << FLOW_LABEL_BITS) - 1;
const PROTOCOL_UDP: u8 = 17;
const ROCE_PORT: u16 = 4791;
const FIRST_SOURCE_PORT: u16 = 0xc000;

/// Whether `gid` stands for an IPv4 address.
#[inline]
pub fn is_ipv4(gid: Ipv6Addr) -> bool {
    // Several times faster than `to_ipv4_mapped`, and each packet asks four times.
    gid.to_bits() >> Ipv4Addr::BITS == IPV4_MAPPED >> Ipv4Addr::BITS
}

/// The UDP port that packets for a QP come from.
pub fn udp_source_port(destination_qp: u32) -> u16 {
    FIRST_SOURCE_PORT | destination_qp as u16
}

/// The GIDs at the two ends, and how packets travel between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub source: Ipv6Addr,
    pub destination: Ipv6Addr,
    /// For a link that adds an Ethernet header. It is zero in a parsed packet.
    pub destination_mac: [u8; 6],
    pub traffic_class: u8,
    /// IPv4 has none.
    pub flow_label: u32,
    pub hop_limit: u8,
}

impl Route {
    pub const DEFAULT_HOP_LIMIT: u8 = 64;

    /// A route with no traffic class or flow label.
    pub const fn between(source: Ipv6Addr, destination: Ipv6Addr) -> Self {
        Self {
            source,
            destination,
            destination_mac: [0; 6],
            traffic_class: 0,
            flow_label: 0,
            hop_limit: Self::DEFAULT_HOP_LIMIT,
        }
    }

    #[inline]
    fn is_ipv4(&self) -> bool {
        is_ipv4(self.source) && is_ipv4(self.destination)
    }

    #[inline]
    fn ip_length(&self) -> usize {
        if self.is_ipv4() { IPV4_BYTES } else { IPV6_BYTES }
    }

    #[inline]
    pub(super) fn header_length(&self) -> usize {
        self.ip_length() + UDP_BYTES
    }

    #[inline]
    pub(super) fn emit(&self, out: &mut Writer, frame_length: usize, destination_qp: u32) {
        let udp_length = (frame_length - self.ip_length()) as u16;
        match self.is_ipv4() {
            true => out.put(self.ipv4_header(frame_length as u16)),
            false => self.emit_ipv6(out, udp_length),
        }
        out.put(udp_source_port(destination_qp).to_be_bytes());
        out.put(ROCE_PORT.to_be_bytes());
        out.put(udp_length.to_be_bytes());
        // The ICRC stands in for UDP's checksum.
        out.put([0; 2]);
    }

    fn ipv4_header(&self, length: u16) -> [u8; IPV4_BYTES] {
        let mut header = [0; IPV4_BYTES];
        let mut out = Writer(&mut header);
        out.put([IPV4_WITHOUT_OPTIONS, self.traffic_class]);
        out.put(length.to_be_bytes());
        out.put([0; 2]);
        out.put(DONT_FRAGMENT.to_be_bytes());
        out.put([self.hop_limit, PROTOCOL_UDP, 0, 0]);
        out.put((self.source.to_bits() as u32).to_be_bytes());
        out.put((self.destination.to_bits() as u32).to_be_bytes());
        let checksum = internet_checksum(&header);
        header[IPV4_CHECKSUM].copy_from_slice(&checksum.to_be_bytes());
        header
    }

    fn emit_ipv6(&self, out: &mut Writer, udp_length: u16) {
        let first_word = IPV6_VERSION << IPV6_VERSION_SHIFT
            | u32::from(self.traffic_class) << FLOW_LABEL_BITS
            | self.flow_label & FLOW_LABEL_MASK;
        out.put(first_word.to_be_bytes());
        out.put(udp_length.to_be_bytes());
        out.put([PROTOCOL_UDP, self.hop_limit]);
        out.put(self.source.octets());
        out.put(self.destination.octets());
    }

    /// Reads past the UDP header, and returns the IP header's bytes too.
    #[inline]
    pub(super) fn parse<'a>(input: &mut Reader<'a>) -> Option<(Self, &'a [u8])> {
        let frame = input.0;
        let route = match *frame.first()? {
            IPV4_WITHOUT_OPTIONS => Self::parse_ipv4(input)?,
            _ => Self::parse_ipv6(input)?,
        };
        let udp_length = input.0.len();
        let (_source_port, port) = (input.u16()?, input.u16()?);
        let (length, _checksum) = (input.u16()?, input.u16()?);
        (port == ROCE_PORT && usize::from(length) == udp_length)
            .then(|| (route, &frame[..frame.len() - udp_length]))
    }

    fn parse_ipv4(input: &mut Reader) -> Option<Self> {
        let [_, traffic_class, .., hop_limit, protocol, _, _] = input.take::<12>()?;
        let route = Self {
            source: Ipv6Addr::from_bits(IPV4_MAPPED | u128::from(input.u32()?)),
            destination: Ipv6Addr::from_bits(IPV4_MAPPED | u128::from(input.u32()?)),
            destination_mac: [0; 6],
            traffic_class,
            flow_label: 0,
            hop_limit,
        };
        (protocol == PROTOCOL_UDP).then_some(route)
    }

    fn parse_ipv6(input: &mut Reader) -> Option<Self> {
        let first_word = input.u32()?;
        let [_, _, protocol, hop_limit] = input.take()?;
        let route = Self {
            source: input.take::<16>()?.into(),
            destination: input.take::<16>()?.into(),
            destination_mac: [0; 6],
            traffic_class: (first_word >> FLOW_LABEL_BITS) as u8,
            flow_label: first_word & FLOW_LABEL_MASK,
            hop_limit,
        };
        (first_word >> IPV6_VERSION_SHIFT == IPV6_VERSION && protocol == PROTOCOL_UDP)
            .then_some(route)
    }
}

fn internet_checksum(header: &[u8]) -> u16 {
    let words = header.as_chunks().0.iter().copied().map(u16::from_be_bytes);
    let fold = |sum: u32| (sum & 0xffff) + (sum >> u16::BITS);
    !fold(fold(words.map(u32::from).sum())) as u16
}
