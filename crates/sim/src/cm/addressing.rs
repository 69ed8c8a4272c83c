//! How socket addresses travel in CM messages (the specification's annex A11).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bnxt_re::abi::rdma_cm::padded;
use zerocopy::big_endian::{U16, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const VERSION: u8 = 0;
const IPV4: u8 = 4 << 4;
const IPV6: u8 = 6 << 4;

/// Comes before the program's private data in a request or a SIDR_REQ.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct IpHeader {
    version: u8,
    ip_version: u8,
    source_port: U16,
    source: U128,
    destination: U128,
}

/// The socket addresses and the program's private data in a REQ or a SIDR_REQ.
pub struct IpRequest<'a> {
    pub space: u16,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub private_data: &'a [u8],
}

impl<'a> IpRequest<'a> {
    /// `None` if the service is not one that is named by an IP address and a port.
    pub fn parse(service_id: u64, private_data: &'a [u8]) -> Option<Self> {
        let (header, private_data) = IpHeader::read_from_prefix(private_data).ok()?;
        let address = |bits: U128| match (header.version, header.ip_version) {
            (VERSION, IPV4) => Some(IpAddr::from(Ipv4Addr::from_bits(bits.get() as u32))),
            (VERSION, IPV6) => Some(Ipv6Addr::from_bits(bits.get()).into()),
            _ => None,
        };
        Some(Self {
            space: u16::try_from(service_id >> u16::BITS).ok()?,
            source: (address(header.source)?, header.source_port.get()).into(),
            destination: (address(header.destination)?, service_id as u16).into(),
            private_data,
        })
    }

    pub fn service_id(&self) -> u64 {
        service_id(self.space, self.destination.port())
    }

    /// The message's private data. `None` if the program's part is too long.
    pub fn to_private_data<const N: usize>(&self) -> Option<[u8; N]> {
        let bits = |address: SocketAddr| match address.ip() {
            IpAddr::V4(v4) => U128::new(v4.to_bits().into()),
            IpAddr::V6(v6) => U128::new(v6.to_bits()),
        };
        let header = IpHeader {
            version: VERSION,
            ip_version: if self.source.is_ipv4() { IPV4 } else { IPV6 },
            source_port: self.source.port().into(),
            source: bits(self.source),
            destination: bits(self.destination),
        };
        padded(&[header.as_bytes(), self.private_data].concat())
    }
}

pub fn service_id(space: u16, port: u16) -> u64 {
    u64::from(space) << u16::BITS | u64::from(port)
}
