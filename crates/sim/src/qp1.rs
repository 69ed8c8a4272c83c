//! Carries management datagrams between the general services and the NIC's port.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use crate::gid;
use crate::link::{Destination, StationId};
use crate::nic::{MANAGEMENT_QP, Port};
use crate::services::mad::Mad;
use crate::services::{Datagram, Route};
use crate::wire::{self, Body, Extra, Headers, Packet};

/// The well-known Q_Key of QP1.
const QKEY: u32 = 0x8001_0000;

/// The management datagram in a packet for QP1, if it is one.
pub fn unpack(station: StationId, packet: &Packet) -> Option<Datagram> {
    let Headers { route, body: Body::Datagram { qkey: QKEY, .. }, .. } = packet.headers else {
        return None;
    };
    let route = Route {
        station,
        local: route.destination.to_canonical(),
        remote: route.source.to_canonical(),
    };
    Some(Datagram { route, mad: Mad::parse(packet.payload)? })
}

/// QP1's send queue.
#[derive(Default)]
pub struct Qp1 {
    waiting: VecDeque<Datagram>,
    psn: u32,
}

impl Qp1 {
    pub fn is_held_back(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Sends `new` after those that have had to wait for room. False if nothing left.
    pub fn send(&mut self, port: &mut Port, new: impl Iterator<Item = Datagram>) -> bool {
        self.waiting.extend(new);
        let before = self.waiting.len();
        self.waiting.retain(|Datagram { route, mad }| {
            let ends = wire::Route::between(gid::from_ip(route.local), gid::from_ip(route.remote));
            let body = Body::Datagram { qkey: QKEY, source_qp: MANAGEMENT_QP, extra: Extra::None };
            let headers = Headers::new(ends, MANAGEMENT_QP, self.psn, body);
            let fill = |payload: &mut [u8]| payload.copy_from_slice(mad.as_bytes());
            let sent =
                port.send_to(Destination::Station(route.station), &headers, size_of::<Mad>(), fill);
            self.psn = self.psn.wrapping_add(sent.into());
            !sent
        });
        self.waiting.len() < before
    }
}
