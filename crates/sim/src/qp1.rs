//! Carries management datagrams between the general services and the NIC's port.

use std::collections::VecDeque;

use bnxt_re_nic::wire::{self, Body, Headers, ImmOrInv, Packet};
use zerocopy::IntoBytes;

use crate::function::Function;
use crate::gid;
use crate::gsi::mad::Mad;
use crate::gsi::{Datagram, Route};
use crate::link::{StationId, Transmitter};

/// The QP of the general services, which has no rings here.
const QP1: u32 = 1;
/// The well-known Q_Key of QP1.
const QKEY: u32 = 0x8001_0000;

/// The management datagram in a packet for QP1, if it is one.
pub fn unpack(station: StationId, packet: &Packet) -> Option<Datagram> {
    let Headers { route, destination_qp: QP1, body: Body::Datagram { qkey: QKEY, .. }, .. } =
        packet.headers
    else {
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
    pub fn send(
        &mut self,
        functions: &mut [Function],
        transmitter: &mut Transmitter,
        new: impl Iterator<Item = Datagram>,
    ) -> bool {
        self.waiting.extend(new);
        let before = self.waiting.len();
        if before == 0 {
            return false;
        }
        self.waiting.retain(|Datagram { route, mad }| {
            let ends = wire::Route::between(gid::from_ip(route.local), gid::from_ip(route.remote));
            let body = Body::Datagram { qkey: QKEY, source_qp: QP1, imm_or_inv: ImmOrInv::None };
            let headers = Headers::new(ends, QP1, self.psn, body);
            let mut link = transmitter.link(Some(route.station));
            let is_source =
                |it: &Function| it.kernel.driver.gids.contains(gid::serving(route.local));
            // Without its address, the datagram is lost.
            let Some(Function { nic, .. }) = functions.iter_mut().find(|it| is_source(it)) else {
                return false;
            };
            let sent = nic.send(&mut link, &headers, mad.as_bytes()).is_ok();
            self.psn = self.psn.wrapping_add(sent.into());
            !sent
        });
        self.waiting.len() < before
    }
}
