//! What bnxt_en leaves to the NIC on the way out: checksums, TCP segmentation and VLAN tags.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use crate::layout::{get, put};
use crate::port::{IPV4, IPV6};

const ETHERTYPE: usize = 12;
const VLAN_8021Q: u16 = 0x8100;
const VLAN_8021AD: u16 = 0x88a8;
const VLAN_TAG_BYTES: usize = 4;
const IPV4_BYTES: usize = 20;
const IPV6_BYTES: usize = 40;
const TCP: u8 = 6;
const UDP: u8 = 17;
const TCP_BYTES: usize = 20;
const TCP_FIN_PSH: u8 = 0x09;
const TCP_CWR: u8 = 0x80;
/// Linux sends no smaller segments. A tiny size would turn one send into a flood of frames.
const MIN_MSS: usize = 8;

fn get_u16(frame: &[u8], offset: usize) -> u16 {
    u16::from_be_bytes(get(frame, offset))
}

fn put_u16(frame: &mut [u8], offset: usize, value: u16) {
    put(frame, offset, &value.to_be_bytes());
}

/// Where the headers of a TCP or UDP packet lie in its frame.
struct Headers {
    is_ipv4: bool,
    ip: usize,
    protocol: u8,
    /// From the transport's header to the end of the packet, which padding may follow.
    transport: Range<usize>,
}

impl Headers {
    /// The IP header's length is not looked at if the packet is known to fill the frame.
    fn find(frame: &[u8], fills_frame: bool) -> Result<Self> {
        let mut ethertype = ETHERTYPE;
        while matches!(get_u16(frame, ethertype), VLAN_8021Q | VLAN_8021AD) {
            ethertype += VLAN_TAG_BYTES;
        }
        let ip = ethertype + 2;
        let (is_ipv4, header, protocol, length) = match get_u16(frame, ethertype) {
            IPV4 => {
                let header = usize::from(get::<u8>(frame, ip) & 0xf) * 4;
                (true, header, get(frame, ip + 9), get_u16(frame, ip + 2).into())
            }
            IPV6 => {
                let length = IPV6_BYTES + usize::from(get_u16(frame, ip + 4));
                (false, IPV6_BYTES, get(frame, ip + 6), length)
            }
            other => bail!("it asks for an offload, and its EtherType is {other:#x}"),
        };
        ensure!(matches!(protocol, TCP | UDP), "offloads need TCP or UDP right after IP's header");
        let transport = ip + header..if fills_frame { frame.len() } else { ip + length };
        let is_whole = header >= IPV4_BYTES && frame.get(transport.clone()).is_some();
        ensure!(is_whole, "its IP header does not suit its length");
        Ok(Self { is_ipv4, ip, protocol, transport })
    }
}

fn sum(bytes: &[u8]) -> u64 {
    bytes.chunks(2).map(|pair| u64::from(pair[0]) << 8 | u64::from(get::<u8>(pair, 1))).sum()
}

/// The Internet checksum of words that add up to `sum`. It is never 0, which UDP keeps for none.
fn checksum(sum: u64) -> u16 {
    !((sum % 0xffff) as u16)
}

pub fn fill_checksums(frame: &mut [u8]) -> Result<()> {
    let Headers { is_ipv4, ip, protocol, transport } = Headers::find(frame, false)?;
    if is_ipv4 {
        put_u16(frame, ip + 10, 0);
        put_u16(frame, ip + 10, checksum(sum(&frame[ip..transport.start])));
    }
    let addresses = if is_ipv4 { ip + 12..ip + IPV4_BYTES } else { ip + 8..ip + IPV6_BYTES };
    let pseudo_header = sum(&frame[addresses]) + u64::from(protocol) + transport.len() as u64;
    let (segment, field) = (&mut frame[transport], if protocol == TCP { 16 } else { 6 });
    put_u16(segment, field, 0);
    put_u16(segment, field, checksum(pseudo_header + sum(segment)));
    Ok(())
}

/// Cuts a large TCP send into frames with `mss` bytes of payload.
pub fn segment(frame: &[u8], mss: usize) -> Result<Vec<Vec<u8>>> {
    let Headers { is_ipv4, ip, protocol, transport } = Headers::find(frame, true)?;
    let tcp = transport.start;
    let tcp_bytes = usize::from(get::<u8>(frame, tcp + 12) >> 4) * 4;
    ensure!(protocol == TCP && tcp_bytes >= TCP_BYTES, "only plain TCP can be segmented");
    ensure!(mss >= MIN_MSS, "its segments have {mss} bytes, and {MIN_MSS} is the least");
    let (headers, payload) = frame.split_at_checked(tcp + tcp_bytes).context("it is cut short")?;
    ensure!(headers.len() <= u8::MAX.into(), "its headers have {} bytes", headers.len());
    let sequence = u32::from_be_bytes(get(frame, tcp + 4));
    let make = |(nth, part): (usize, &[u8])| {
        let mut frame = [headers, part].concat();
        let length = frame.len() - ip;
        if is_ipv4 {
            put_u16(&mut frame, ip + 2, length as u16);
            put_u16(&mut frame, ip + 4, get_u16(headers, ip + 4).wrapping_add(nth as u16));
        } else {
            put_u16(&mut frame, ip + 4, (length - IPV6_BYTES) as u16);
        }
        put(&mut frame, tcp + 4, &sequence.wrapping_add((nth * mss) as u32).to_be_bytes());
        if nth > 0 {
            frame[tcp + 13] &= !TCP_CWR;
        }
        if (nth + 1) * mss < payload.len() {
            frame[tcp + 13] &= !TCP_FIN_PSH;
        }
        fill_checksums(&mut frame).map(|()| frame)
    };
    payload.chunks(mss).enumerate().map(make).collect()
}

pub fn insert_vlan_tag(frame: &mut Vec<u8>, is_8021q: bool, tag: u16) -> Result<()> {
    ensure!(frame.len() >= ETHERTYPE, "it is cut short");
    let protocol = if is_8021q { VLAN_8021Q } else { VLAN_8021AD };
    frame.splice(ETHERTYPE..ETHERTYPE, [protocol, tag].into_iter().flat_map(u16::to_be_bytes));
    Ok(())
}
