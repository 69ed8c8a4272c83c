//! The provider under a device that writes any CQE at any time.
//!
//! Each request still comes back exactly once, with its own buffer and no more bytes than fit.

use std::collections::BTreeSet;

use arbitrary::Arbitrary;
use bnxt_re::{
    Buffer, Completion, CompletionQueue, Endpoint, ProtectionDomain, QpAttributes, QpConfig,
    QpState, QueuePair, Rc, Request, SharedRecvQueue,
};
use bnxt_re_sim::{Adapter, Side};
use zerocopy::IntoBytes;

use crate::input::{AnyProfile, Damage, Number};

const QUEUE_DEPTH: u32 = 4;
/// More than one input can fill, so that a resize always gets its cut-off CQE.
const CQ_DEPTH: u32 = 256;
const BUFFER_BYTES: usize = 64;
const TYPE_OFFSET: usize = 24;

/// A `bool` picks one of two: the second QP has the SRQ, and the second CQ the receives.
#[derive(Arbitrary)]
pub enum Step {
    Send { qp: bool, signaled: bool },
    Receive { qp: bool },
    Cqe { qp: bool, cq: bool, cqe: Cqe },
    Poll { cq: bool },
    Resize { cq: bool, extra: u8 },
    Fail { qp: bool },
    Reset { qp: bool },
}

#[derive(Arbitrary)]
pub struct Cqe {
    kind: u8,
    status: Number,
    /// The index or the length.
    count: Number,
    tag: Number,
    damage: Damage,
}

impl Cqe {
    fn bytes(&self, handle: u64) -> [u8; 32] {
        let (kind, count) = (self.kind % 16, self.count.get().into());
        let is_receive = (1..=3).contains(&kind);
        let body = if is_receive { [count, handle] } else { [handle, count] };
        let tail = [u32::from(kind << 1) | self.status.get() << 8, self.tag.get()];
        let mut bytes = [0; 32];
        bytes[..size_of_val(&body)].copy_from_slice(body.as_bytes());
        bytes[TYPE_OFFSET..].copy_from_slice(tail.as_bytes());
        self.damage.apply(&mut bytes);
        bytes
    }
}

/// The requests that have not come back.
#[derive(Default)]
struct Ledger(BTreeSet<u64>);

impl Ledger {
    fn settle(&mut self, completion: Completion) {
        let id = completion.id();
        assert!(self.0.remove(&id), "request {id} is not outstanding");
        _ = (completion.sender(), format!("{completion:?}"));
        let mut buffer = completion.into_buffer().expect("the request's buffer");
        assert!(buffer.len() <= BUFFER_BYTES);
        buffer.set_len(size_of_val(&id)).unwrap();
        assert_eq!(&*buffer, id.as_bytes(), "another request's buffer");
    }

    fn settle_all(&mut self, completions: Vec<Completion>) {
        completions.into_iter().for_each(|it| self.settle(it));
    }
}

struct Rig {
    adapter: Adapter,
    pd: ProtectionDomain,
    cqs: [CompletionQueue; 2],
    qps: [QueuePair<Rc>; 2],
    /// Kept, since finding one reads the whole GID table.
    endpoints: [Endpoint; 2],
    srq: SharedRecvQueue,
    ledger: Ledger,
}

impl Rig {
    fn new(adapter: Adapter) -> Self {
        adapter.controls().pause();
        let context = adapter.open().unwrap();
        let pd = context.alloc_pd().unwrap();
        let cqs = [(); 2].map(|()| context.create_cq(CQ_DEPTH).unwrap());
        let srq = pd.create_srq(QUEUE_DEPTH, 1).unwrap();
        let config = || QpConfig::new(&cqs[0]).depths(QUEUE_DEPTH, QUEUE_DEPTH);
        let qps = [config().recv_cq(&cqs[1]), config().srq(&srq)];
        let qps = qps.map(|config| pd.create_qp(&config).unwrap());
        let endpoints = qps.each_ref().map(|qp| qp.endpoint().unwrap());
        qps.iter().zip(&endpoints).for_each(|(qp, itself)| qp.connect(itself, itself).unwrap());
        let ledger = Ledger::default();
        Self { adapter, pd, cqs, qps, endpoints, srq, ledger }
    }

    fn buffer(&self, id: u64) -> Buffer {
        let mut buffer = self.pd.buffer(BUFFER_BYTES).unwrap();
        buffer.copy_from(id.as_bytes()).unwrap();
        buffer
    }

    fn take(&mut self, id: u64, step: Step) {
        match step {
            Step::Send { qp, signaled } => {
                let request = Request::send(self.buffer(id)).id(id);
                let request = if signaled { request } else { request.unsignaled() };
                let posted = self.qps[usize::from(qp)].send.post(request);
                self.ledger.0.extend(posted.ok().map(|()| id));
            }
            Step::Receive { qp } => {
                let buffer = self.buffer(id);
                let posted = match qp {
                    true => self.srq.post(id, buffer),
                    false => self.qps[0].recv.post(id, buffer),
                };
                self.ledger.0.extend(posted.ok().map(|()| id));
            }
            Step::Cqe { qp, cq, cqe } => {
                let (controls, qp) = (self.adapter.controls(), self.qps[usize::from(qp)].number());
                let side = if cq { Side::Receive } else { Side::Send };
                controls.inject_cqe(qp, side, cqe.bytes(controls.qp_handle(qp)));
            }
            Step::Poll { cq } => {
                if let Ok(Some(completion)) = self.cqs[usize::from(cq)].poll() {
                    self.ledger.settle(completion);
                }
            }
            Step::Resize { cq, extra } => {
                _ = self.cqs[usize::from(cq)].resize(CQ_DEPTH + u32::from(extra));
            }
            Step::Fail { qp } => {
                let error = QpAttributes::new().state(QpState::Error);
                self.qps[usize::from(qp)].modify(&error).unwrap();
            }
            Step::Reset { qp } => self.reset(qp.into()),
        }
    }

    fn reset(&mut self, qp: usize) {
        let itself = &self.endpoints[qp];
        let ([first, second], qp) = (&mut self.cqs, &mut self.qps[qp]);
        self.ledger.settle_all(qp.reset([first, second]).unwrap());
        qp.init().unwrap();
        qp.connect(itself, itself).unwrap();
    }
}

pub fn run(AnyProfile(profile): AnyProfile, steps: Vec<Step>) {
    let mut rig = Rig::new(Adapter::new(profile));
    (0..).zip(steps).for_each(|(id, step)| rig.take(id, step));
    let Rig { qps, cqs: [mut first, mut second], srq, mut ledger, .. } = rig;
    for qp in qps {
        ledger.settle_all(qp.close([&mut first, &mut second]).unwrap());
    }
    ledger.settle_all(srq.close().unwrap());
    assert!(ledger.0.is_empty(), "requests {:?} are lost", ledger.0);
}
