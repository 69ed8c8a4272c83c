//! The NIC under any packet from another station, with requests of its own under way.
//!
//! It must not crash, or touch memory that no region allows it to.

use std::net::Ipv6Addr;

use arbitrary::Arbitrary;
use bnxt_re_sim::Adapter;
use bnxt_re_sim::link::{Destination, Fabric, Link, MAX_FRAME};

use crate::input::{Damage, LinuxProfile, Number};
use crate::nic::{self, Place, Rig};

const UDP: u8 = 17;
const ROCE_PORT: u16 = 4791;
const ICRC_BYTES: usize = 4;

#[derive(Arbitrary)]
pub enum Step {
    Packet(Packet),
    Local(nic::Step),
}

#[derive(Arbitrary)]
pub struct Packet {
    opcode: u8,
    flags: u8,
    psn: Number,
    extension: Extension,
    payload: Number,
    fill: u8,
    damage: Damage,
}

/// What follows the base transport header, whatever the opcode wants there.
#[derive(Arbitrary)]
enum Extension {
    None,
    Word(Number),
    /// An RDMA header. With 12 bytes of payload it is an atomic one.
    Remote(Place, Number),
}

impl Packet {
    fn transport(&self, rig: &Rig) -> Vec<u8> {
        let mut bytes = vec![self.opcode, self.flags, 0xff, 0xff];
        bytes.extend(rig.driver.qp.qpn.to_be_bytes());
        bytes.extend(self.psn.get().to_be_bytes());
        match &self.extension {
            Extension::None => {}
            Extension::Word(word) => bytes.extend(word.get().to_be_bytes()),
            Extension::Remote(place, length) => {
                let (address, key) = rig.locate(place);
                bytes.extend(address.to_be_bytes());
                bytes.extend([key, length.get()].map(u32::to_be_bytes).as_flattened());
            }
        }
        let payload = self.payload.get() as usize % MAX_FRAME;
        bytes.resize(bytes.len() + payload + ICRC_BYTES, self.fill);
        bytes
    }

    /// The frame, from `gid` to itself.
    fn frame(&self, rig: &Rig, gid: Ipv6Addr) -> Vec<u8> {
        let transport = self.transport(rig);
        let length = transport.len() as u16 + 8;
        let mut frame = match gid.to_ipv4_mapped().map(|it| it.octets()) {
            Some(ip) => [[0x45, 0, 0, 0], [0; 4], [64, UDP, 0, 0], ip, ip].concat(),
            None => [&[0x60, 0, 0, 0, 0, 0, UDP, 64][..], &gid.octets(), &gid.octets()].concat(),
        };
        frame.extend([0, ROCE_PORT, length, 0].map(u16::to_be_bytes).as_flattened());
        frame.extend(transport);
        frame.truncate(MAX_FRAME);
        self.damage.apply(&mut frame);
        frame
    }
}

pub fn run((LinuxProfile(profile), datagrams): (LinuxProfile, bool), steps: Vec<Step>) {
    let fabric = Fabric::private().unwrap();
    let mut stranger = Link::attach(&fabric, None).unwrap();
    let mut rig = Rig::new(Adapter::builder(profile).fabric(fabric).build().unwrap(), datagrams);
    let (gid, qp) = (rig.driver.own_gid().into(), Destination::Qp(rig.driver.qp.qpn));
    for step in steps {
        match step {
            Step::Packet(packet) => {
                let frame = packet.frame(&rig, gid);
                _ = stranger.transmitter.send(qp, frame.len(), |room| room.copy_from_slice(&frame));
                // Any call makes the adapter do the work that is waiting.
                rig.driver.adapter.controls().packets_sent();
            }
            Step::Local(step) => rig.take(step),
        }
    }
    rig.check();
}
