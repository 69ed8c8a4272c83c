//! The NIC through its own interface, on virtual time and a link that fills up.

use std::collections::VecDeque;
use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use crate::wire::{Body, Headers, Packet, Route};
use crate::*;

const PD: u32 = 1;
const DPI: u32 = 7;
const SEND: u8 = 0;
const WRITE: u8 = 4;
const WRITE_WITH_IMM: u8 = 5;
const READ: u8 = 6;
const MTU: u32 = 256;
const DATA_BYTES: u32 = 1 << 16;
const CQ_DEPTH: u32 = 4096;
/// About 67 ms.
const TIMEOUT: u8 = 14;

struct Bytes(Mutex<Vec<u8>>);

fn memory(bytes: u32) -> Arc<Bytes> {
    Arc::new(Bytes(Mutex::new(vec![0; bytes as usize])))
}

impl Dma for Bytes {
    fn size(&self) -> u64 {
        self.0.lock().unwrap().len() as u64
    }

    fn read(&self, offset: u64, out: &mut [u8]) {
        out.copy_from_slice(&self.0.lock().unwrap()[offset as usize..][..out.len()]);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        self.0.lock().unwrap()[offset as usize..][..data.len()].copy_from_slice(data);
    }

    fn update(&self, _: u64, _: &dyn Fn(u64) -> u64) -> Option<u64> {
        None
    }

    fn is_mapped(&self, _: u64, _: u64, _: bool) -> bool {
        true
    }
}

/// A loopback link with room for a few frames besides ACKs.
#[derive(Default)]
struct Loopback {
    frames: VecDeque<Vec<u8>>,
    attempts: usize,
}

impl Link for Loopback {
    fn send(
        &mut self,
        headers: &Headers,
        length: usize,
        build: impl FnOnce(&mut [u8]),
    ) -> Result<(), Full> {
        self.attempts += 1;
        if self.frames.len() >= 16 && !matches!(headers.body, Body::Acknowledge(_)) {
            return Err(Full(0));
        }
        build(self.frames.push_back_mut(vec![0; length]));
        Ok(())
    }
}

/// A P5 NIC with one CQ and one region, whose QPs are each connected to themselves.
struct Rig {
    nic: Nic,
    link: Loopback,
    now: Instant,
    cq: (u32, Arc<Bytes>),
    key: u32,
    qps: u32,
}

impl Rig {
    fn new() -> Self {
        let physical_memory = Some(memory(DATA_BYTES) as _);
        let mut nic = Nic::new(Config { physical_memory, ..Config::new(Chip::P5) });
        let ring = memory(CQ_DEPTH * 32);
        let cq = nic.create_cq(CqConfig { ring: ring.clone(), depth: CQ_DEPTH, dpi: DPI }).unwrap();
        let (key, access) = (nic.allocate_key(PD).unwrap(), Access::all() - Access::ZERO_BASED);
        nic.register_mr(key, Mr { memory: memory(DATA_BYTES), iova: 0, access }).unwrap();
        Self { nic, link: Loopback::default(), now: Instant::now(), cq: (cq, ring), key, qps: 0 }
    }

    fn config(&self) -> QpConfig {
        QpConfig {
            number: self.qps + 1,
            qp_type: QpType::Rc,
            pd: PD,
            dpi: DPI,
            qp_handle: 1,
            send_cq: self.cq.0,
            recv_cq: self.cq.0,
            sq_sig_all: true,
            reserved_lkey: false,
        }
    }

    fn ring(&mut self, dpi: u32, kind: u64, xid: u32, index: u64) {
        self.nic.ring(dpi, 0, kind << 60 | u64::from(xid) << 32 | index);
    }

    /// Makes a QP with an empty receive, and posts one request from and to address 0.
    fn post_on(&mut self, config: QpConfig, wqe_type: u8, length: u32, lkey: u32, rkey: u32) {
        const DEPTH: u32 = 130;
        let (sq, rq) = (memory(DEPTH * (128 + 16)), memory(2 * 128));
        sq.write(0, [0x03_0000 | u32::from(wqe_type), 0, length, 0, 0, 0, rkey, 0].as_bytes());
        sq.write(32, [0, 0, lkey, length].as_bytes());
        sq.write((DEPTH * 128).into(), [0, length.div_ceil(MTU).max(1)].as_bytes());
        rq.write(0, &[0x80, 0, 3]);
        let sq = SqConfig { ring: sq, depth: DEPTH, variable: false };
        self.nic
            .create_qp(config, sq, RecvConfig::Rq { ring: rq, depth: 2, wqe_slots: 8 })
            .unwrap();
        self.qps += 1;
        let change = QpChange {
            state: Some(QpState::Rts),
            access: Some(Access::all()),
            route: Some(Route::between(Ipv6Addr::LOCALHOST, Ipv6Addr::LOCALHOST)),
            path_mtu: Some(MTU),
            dest_qp: Some(config.number),
            timeout: Some(TIMEOUT),
            retry_cnt: Some(1),
            ..QpChange::default()
        };
        self.nic.modify_qp(config.number, &change).unwrap();
        self.ring(DPI, 1, config.number, 1);
        self.ring(DPI, 0, config.number, 1);
        self.nic.transmit(&mut self.link, self.now);
    }

    fn post(&mut self, wqe_type: u8, length: u32) {
        self.post_on(self.config(), wqe_type, length, self.key, self.key);
    }

    /// Delivers a frame every `period`, until none is left.
    fn carry(&mut self, period: Duration) {
        while let Some(frame) = self.link.frames.pop_front() {
            self.now += period;
            self.nic.receive(&Packet::parse(&frame).unwrap(), [0; 6], self.now);
            self.nic.expire(self.now);
            self.nic.transmit(&mut self.link, self.now);
        }
    }

    /// Lets every timer run out, and delivers nothing.
    fn wait(&mut self) {
        while let Some(deadline) = self.nic.deadline() {
            self.nic.expire(deadline);
            self.nic.transmit(&mut self.link, deadline);
        }
    }

    /// The type and status of each CQE but the terminal ones.
    fn cqes(&self) -> Vec<(u8, u8)> {
        let ring = self.cq.1.0.lock().unwrap();
        let written = ring.chunks(32).take_while(|cqe| cqe[24] & 1 == 1);
        written.map(|cqe| (cqe[24] >> 1, cqe[25])).filter(|cqe| cqe.0 != 0xe).collect()
    }
}

#[test]
fn qps_that_wait_for_a_busy_link_do_not_time_out() {
    for (wqe_type, period) in [(WRITE, 1000), (READ, 20)] {
        let mut rig = Rig::new();
        (0..400).for_each(|_| rig.post(wqe_type, DATA_BYTES));
        rig.carry(Duration::from_micros(period));
        assert_eq!(rig.cqes(), [(0, 0); 400]);
        assert_eq!(rig.nic.counters().resent_pkts, 0);
    }
}

#[test]
fn reads_do_not_time_out_while_their_responses_wait_for_thousands_of_others() {
    let mut rig = Rig::new();
    (0..2000).for_each(|_| rig.post(READ, 8 * MTU));
    rig.carry(Duration::from_micros(100));
    assert_eq!(rig.nic.counters().resent_pkts, 0);
    assert_eq!(rig.cqes(), [(0, 0); 2000]);
}

#[test]
fn a_qp_with_no_peer_times_out_while_others_are_busy() {
    let mut rig = Rig::new();
    rig.post(READ, 8);
    rig.nic.modify_qp(1, &QpChange { dest_qp: Some(0xfffff), ..<_>::default() }).unwrap();
    (0..100).for_each(|_| rig.post(READ, DATA_BYTES));
    rig.carry(Duration::from_micros(20));
    assert_eq!(rig.cqes()[0], (0, SendError::RetriesExceeded as u8));
    assert_eq!(rig.cqes()[1..], [(0, 0); 100]);
}

#[test]
fn every_qp_that_waits_for_a_stopped_peer_times_out() {
    let mut rig = Rig::new();
    (0..4).for_each(|_| rig.post(WRITE, DATA_BYTES));
    rig.wait();
    assert_eq!(rig.cqes(), [(0, SendError::RetriesExceeded as u8); 4]);
    assert_eq!(rig.nic.counters().max_retry_exceeded, 4);
}

#[test]
fn a_post_tries_the_link_no_more_often_when_many_qps_wait() {
    let mut rig = Rig::new();
    let attempts_of_last = [10, 1000].map(|count| {
        (0..count).for_each(|_| rig.post(WRITE, DATA_BYTES));
        rig.link.attempts = 0;
        rig.post(WRITE, DATA_BYTES);
        rig.link.attempts
    });
    assert_eq!(attempts_of_last, [2, 2]);
}

#[test]
fn a_receive_completes_only_after_its_ack_has_left() {
    let mut rig = Rig::new();
    rig.post(SEND, 0);
    let frame = rig.link.frames.pop_front().unwrap();
    rig.nic.receive(&Packet::parse(&frame).unwrap(), [0; 6], rig.now);
    assert_eq!(rig.cqes(), []);
    rig.nic.transmit(&mut rig.link, rig.now);
    assert_eq!((rig.link.frames.len(), rig.cqes()), (1, vec![(1, 0)]));
}

#[test]
fn a_denied_write_with_immediate_ends_its_receive_with_an_access_error() {
    let mut rig = Rig::new();
    rig.post_on(rig.config(), WRITE_WITH_IMM, 8, rig.key, rig.key + 1);
    rig.carry(Duration::ZERO);
    assert_eq!(rig.cqes(), [(1, 1)]);
}

#[test]
fn a_zero_based_region_is_reached_by_offset() {
    let mut rig = Rig::new();
    let mr = Mr { memory: memory(8), iova: 0x1000, access: Access::all() };
    rig.nic.register_mr(rig.key, mr).unwrap();
    rig.post(WRITE, 8);
    rig.carry(Duration::ZERO);
    assert_eq!(rig.cqes(), [(0, 0)]);
}

#[test]
fn the_reserved_lkey_serves_only_a_kernels_qp_and_is_no_rkey() {
    let denied = SendError::LocalProtection as u8;
    for (reserved_lkey, as_rkey, expected) in
        [(true, false, vec![(0, 0)]), (false, false, vec![(0, denied)]), (true, true, vec![])]
    {
        let mut rig = Rig::new();
        let rkey = if as_rkey { u32::MAX } else { rig.key };
        rig.post_on(QpConfig { reserved_lkey, ..rig.config() }, WRITE, 8, u32::MAX, rkey);
        rig.carry(Duration::ZERO);
        assert_eq!(rig.cqes(), expected);
    }
}

#[test]
fn a_notification_waits_for_the_kernels_armena() {
    const ARM: u64 = 6;
    const ARMENA: u64 = 7;
    let mut rig = Rig::new();
    let cq = rig.cq.0;
    rig.ring(DPI, ARM, cq, 0);
    assert!(rig.nic.has_armed_cqs());
    rig.post(WRITE, 8);
    rig.carry(Duration::ZERO);
    assert_eq!((rig.nic.next_event(), rig.nic.has_armed_cqs()), (None, false));
    rig.ring(KERNEL_DPI, ARMENA, cq, 0);
    assert_eq!(rig.nic.next_event(), Some(Event::CqNotification { cq, toggle: 0 }));
}

#[test]
fn a_port_with_gids_takes_no_packet_for_another_address() {
    let mut rig = Rig::new();
    rig.nic.set_gids(Some(vec![Ipv6Addr::UNSPECIFIED]));
    rig.post(WRITE, 8);
    rig.carry(Duration::ZERO);
    assert_eq!((rig.cqes(), rig.nic.counters().rx_roce_discards), (vec![], 1));
}

#[test]
fn a_ring_that_its_pages_cannot_hold_is_refused() {
    let mut rig = Rig::new();
    let shapes =
        [(0, false), (u32::MAX, false), (33, false), (32, false), (100, true), (256, true)];
    for (depth, variable) in shapes {
        let sq = SqConfig { ring: memory(4096), depth, variable };
        let rq = RecvConfig::Rq { ring: memory(4096), depth: 2, wqe_slots: 8 };
        let refusal = rig.nic.create_qp(rig.config(), sq, rq);
        assert!(matches!(refusal, Err(Error::Invalid(_))), "{depth} {variable}");
    }
}

#[test]
fn a_running_qp_keeps_its_psns_and_mtu_and_cannot_go_back() {
    let mut rig = Rig::new();
    rig.post(WRITE, 8);
    let (before, same) = (rig.nic.query_qp(1), QpChange::default());
    for change in [
        QpChange { sq_psn: Some(9), ..same },
        QpChange { rq_psn: Some(9), ..same },
        QpChange { path_mtu: Some(2 * MTU), ..same },
        QpChange { state: Some(QpState::Init), ..same },
    ] {
        assert!(rig.nic.modify_qp(1, &change).is_err(), "{change:?}");
    }
    assert_eq!(rig.nic.query_qp(1), before);
}
