//! What the tests share: an adapter with a context, connected queue pairs, and short ways to wait.

pub mod spy;
#[cfg(target_arch = "x86_64")]
pub mod trap;
pub mod wire;

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use bnxt_re::kernel::boundary::Host;
use bnxt_re::{
    Access, AddressHandle, AsyncEvent, Buffer, Completion, CompletionQueue, Context, Data, Device,
    ExposedMemory, Mtu, ProtectionDomain, QpAttributes, QpConfig, QpState, QueuePair, Rc, Remote,
    Request, Status, Transport, Ud,
};
use bnxt_re_sim::{Adapter, Controls, Profile};

/// Longer than any wait that ends well, even on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const QKEY: u32 = 0x1111;
pub const GRH: usize = Completion::GRH_BYTES;
/// A place whose key belongs to no region.
pub const NOWHERE: Remote = Remote { address: 0x1000, rkey: 0 };
/// The profiles whose kernel can resize CQs, and tells the errors of a QP apart.
pub const MODERN: &[Profile] = &[
    Profile::P4,
    Profile::P5,
    Profile::P7,
    Profile::P7Linux2026,
    Profile::P7Linux6_11,
    Profile::P5Vendor6,
    Profile::P7Vendor6,
    Profile::P7Vendor7,
    Profile::P7Vendor8,
];
/// The profiles that have Broadcom's own driver.
pub const VENDOR: &[Profile] =
    &[Profile::P5Vendor6, Profile::P7Vendor6, Profile::P7Vendor7, Profile::P7Vendor8];
const CQ_DEPTH: u32 = 1024;

pub struct Rig {
    pub adapter: Adapter,
    pub context: Context,
    pub pd: ProtectionDomain,
}

pub fn on_every_profile(test: impl Fn(&Rig)) {
    on(Profile::ALL, test);
}

pub fn on(profiles: &[Profile], test: impl Fn(&Rig)) {
    for &profile in profiles {
        on_adapter(Adapter::new(profile), &test);
    }
}

/// Runs `test`, which must leave nothing in the kernel and give the adapter nothing malformed.
pub fn on_adapter(adapter: Adapter, test: impl FnOnce(&Rig)) {
    on_adapter_leaking(&adapter, test);
    assert_eq!(adapter.controls().live_objects(), 0, "objects are left");
    assert_eq!(adapter.controls().live_mappings().unwrap(), 0, "pages are left");
}

/// For a test that leaks on purpose.
pub fn on_adapter_leaking(adapter: &Adapter, test: impl FnOnce(&Rig)) {
    println!("on {}", adapter.profile());
    test(&Rig::open(adapter));
    assert_eq!(adapter.malformed(), []);
}

fn host(adapter: &Adapter) -> Arc<dyn Host> {
    #[cfg(target_arch = "x86_64")]
    if std::env::var_os(trap::VARIABLE).is_some() {
        return trap::host(adapter);
    }
    adapter.host()
}

/// A queue pair with a CQ of its own.
pub struct End<K = Rc> {
    pub qp: QueuePair<K>,
    pub cq: CompletionQueue,
}

impl Rig {
    pub fn new(adapter: &Adapter, context: Context) -> Self {
        Self { adapter: adapter.clone(), pd: context.alloc_pd().unwrap(), context }
    }

    /// A new context on `adapter`.
    pub fn open(adapter: &Adapter) -> Self {
        Self::new(adapter, Device::list_on(host(adapter)).unwrap()[0].open().unwrap())
    }

    pub fn controls(&self) -> Controls<'_> {
        self.adapter.controls()
    }

    pub fn cq(&self) -> CompletionQueue {
        self.context.create_cq(CQ_DEPTH).unwrap()
    }

    /// A QP on `cq`, for 16 requests of 2 SGEs or 96 inline bytes unless `shape` says otherwise.
    pub fn qp<K: Transport>(
        &self,
        cq: &CompletionQueue,
        shape: impl Fn(QpConfig) -> QpConfig,
    ) -> QueuePair<K> {
        let config = QpConfig::new(cq).depths(16, 16).sges(2, 2).inline_bytes(96);
        self.pd.create_qp(&shape(config)).unwrap()
    }

    pub fn end_on<K: Transport>(
        &self,
        cq: CompletionQueue,
        shape: impl Fn(QpConfig) -> QpConfig,
    ) -> End<K> {
        End { qp: self.qp(&cq, shape), cq }
    }

    pub fn end<K: Transport>(&self, shape: impl Fn(QpConfig) -> QpConfig) -> End<K> {
        self.end_on(self.cq(), shape)
    }

    pub fn pair(&self) -> (End, End) {
        self.pair_with(|config| config)
    }

    pub fn pair_with(&self, shape: impl Fn(QpConfig) -> QpConfig) -> (End, End) {
        let near = self.end(&shape);
        let far = self.peer_of(&near.qp, shape);
        (near, far)
    }

    pub fn peer_of(&self, qp: &QueuePair<Rc>, shape: impl Fn(QpConfig) -> QpConfig) -> End {
        let peer = self.end(shape);
        connect(qp, &peer.qp);
        peer
    }

    pub fn datagram_end(&self) -> End<Ud> {
        let end = self.end::<Ud>(|config| config);
        end.qp.activate(QKEY).unwrap();
        end
    }

    /// The way to the adapter's own port.
    pub fn address_handle(&self) -> AddressHandle {
        let route = self.context.route_to(self.context.routable_gid().unwrap().gid);
        self.pd.create_ah(&route.unwrap()).unwrap()
    }

    pub fn space(&self, capacity: usize) -> Buffer {
        self.pd.buffer(capacity).unwrap()
    }

    pub fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.space(bytes.len().max(1));
        buffer.copy_from(bytes).unwrap();
        buffer
    }

    /// A chain of buffers that holds `bytes`, `each` to a buffer.
    pub fn chain(&self, bytes: &[u8], each: usize) -> Buffer {
        bytes.chunks(each).map(|part| self.buffer(part)).reduce(Buffer::chain).unwrap()
    }

    pub fn window(&self, length: usize) -> ExposedMemory {
        self.pd.expose(length, Access::all()).unwrap()
    }

    /// The async events that are waiting.
    pub fn events(&self) -> Vec<AsyncEvent> {
        std::iter::from_fn(|| self.context.async_events().next(Duration::ZERO).unwrap()).collect()
    }
}

impl<K: Transport> End<K> {
    /// Posts a request that must be taken. Out of line, it makes the tests build much faster.
    #[track_caller]
    #[inline(never)]
    pub fn post(&mut self, request: Request<K, impl Data>) {
        self.qp.send.post(request).unwrap();
    }

    #[track_caller]
    pub fn next(&mut self) -> Completion {
        next(&mut self.cq)
    }

    /// The next completion, which must be a success.
    #[track_caller]
    pub fn done(&mut self) -> Completion {
        let completion = self.next();
        assert_eq!(completion.status(), Status::Success, "{completion:?}");
        completion
    }

    /// The ids and statuses of all that can be polled now.
    #[track_caller]
    pub fn outcomes(&mut self) -> Vec<(u64, Status)> {
        outcomes(&drain(&mut self.cq))
    }

    pub fn reset(&mut self) -> Vec<Completion> {
        self.qp.reset([&mut self.cq]).unwrap()
    }

    pub fn fail(&self) {
        self.qp.modify(&QpAttributes::new().state(QpState::Error)).unwrap();
    }

    /// Posts a receive of 256 bytes for each id.
    pub fn expect(&mut self, ids: std::ops::Range<u64>) {
        let buffers = self.qp.pd().buffers(ids.clone().count(), 256).unwrap();
        for (id, buffer) in ids.zip(buffers) {
            self.qp.recv.post(id, buffer).unwrap();
        }
    }
}

pub fn connect(one: &QueuePair<Rc>, other: &QueuePair<Rc>) {
    let (near, far) = (one.endpoint().unwrap(), other.endpoint().unwrap());
    one.connect(&near, &far).unwrap();
    other.connect(&far, &near).unwrap();
}

/// Resets both ends and connects them again.
pub fn reconnect(one: &mut End, other: &mut End) {
    for end in [&mut *one, &mut *other] {
        end.reset();
        end.qp.init().unwrap();
    }
    connect(&one.qp, &other.qp);
}

/// Connects with small packets and short timers, for tests that lose packets.
pub fn connect_impatiently(one: &QueuePair<Rc>, other: &QueuePair<Rc>, psn: u32, rnr_retries: u8) {
    let context = one.pd().context();
    let route = context.route_to(context.routable_gid().unwrap().gid).unwrap();
    for (qp, peer) in [(one, other), (other, one)] {
        let receiving =
            QpAttributes::new().state(QpState::ReadyToReceive).route(&route).mtu(Mtu::Bytes256);
        let receiving =
            receiving.peer_qp(peer.number()).recv_psn(psn).incoming_reads(8).rnr_timer(1);
        qp.modify(&receiving).unwrap();
        let sending =
            QpAttributes::new().state(QpState::ReadyToSend).send_psn(psn).outgoing_reads(8);
        qp.modify(&sending.timeout(5).retries(7).rnr_retries(rnr_retries)).unwrap();
    }
}

#[track_caller]
#[inline(never)]
pub fn next(cq: &mut CompletionQueue) -> Completion {
    cq.wait(PATIENCE).unwrap().expect("a completion comes")
}

#[track_caller]
pub fn drain(cq: &mut CompletionQueue) -> Vec<Completion> {
    std::iter::from_fn(|| cq.poll().unwrap()).collect()
}

pub fn outcomes(completions: &[Completion]) -> Vec<(u64, Status)> {
    completions.iter().map(|it| (it.id(), it.status())).collect()
}

/// Each of `ids`, with `status`.
pub fn all(ids: impl IntoIterator<Item = u64>, status: Status) -> Vec<(u64, Status)> {
    ids.into_iter().map(|id| (id, status)).collect()
}

/// The bytes of a completion's whole chain.
#[track_caller]
pub fn data(completion: &Completion) -> Vec<u8> {
    let segments = completion.buffer().expect("it has a buffer").segments();
    segments.map(|buffer| &buffer[..]).collect::<Vec<_>>().concat()
}

pub fn contents(window: &ExposedMemory) -> Vec<u8> {
    let mut bytes = vec![0; window.size()];
    window.read_at(0, &mut bytes).unwrap();
    bytes
}

/// Bytes that differ by place and by seed.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Asserts that a call has failed, with each of `words` in its message, and returns the error.
#[track_caller]
pub fn refused<T, E: Display>(outcome: Result<T, E>, words: &[&str]) -> E {
    let Err(error) = outcome else { panic!("it succeeded, and should have said {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks some of {words:?}");
    error
}
