//! QPs on one CQ of an adapter whose doorbells are plain memory.

use bnxt_re::{
    AddressHandle, CompletionQueue, ProtectionDomain, QpConfig, QueuePair, Rc, SharedRecvQueue, Ud,
};
use bnxt_re_sim::{Adapter, Profile};

use super::{BATCH, MESSAGE_BYTES, QKEY, Row, Work};

const SGES: u32 = super::SGES as u32;
const CQ_DEPTH: u32 = 4 * BATCH as u32;

pub struct Rig {
    pub qps: Vec<QueuePair<Rc>>,
    pub ud: QueuePair<Ud>,
    pub ah: AddressHandle,
    pub srq: SharedRecvQueue,
    pub cq: CompletionQueue,
    pub pd: ProtectionDomain,
    pub adapter: Adapter,
}

impl Rig {
    pub fn new(profile: Profile, row: Row) -> bnxt_re::Result<Self> {
        let adapter = Adapter::new(profile);
        adapter.controls().plain_doorbells();
        let context = adapter.open()?;
        let (pd, mut cq) = (context.alloc_pd()?, context.create_cq(CQ_DEPTH)?);
        let srq = pd.create_srq(BATCH as u32, SGES)?;
        let (count, depth) = match row {
            Row::PollQps(count) => (count, BATCH.div_ceil(count) as u32),
            Row::TwoThreads => (1, 2 * BATCH as u32),
            _ => (1, BATCH as u32),
        };
        let mut config = QpConfig::new(&cq)
            .depths(depth, depth)
            .sges(SGES, SGES)
            .inline_bytes(MESSAGE_BYTES as u32);
        if let Row::Post(Work::SharedReceive) | Row::Poll(Work::SharedReceive) = row {
            config = config.srq(&srq);
        }
        // Finding an endpoint reads the whole GID table, so all QPs start from one.
        let mut itself = pd.create_qp::<Rc>(&config)?.endpoint()?;
        let connected = |_| {
            let qp = pd.create_qp(&config)?;
            itself.qp_number = qp.number();
            qp.connect(&itself, &itself).map(|()| qp)
        };
        let qps = (0..count).map(connected).collect::<Result<_, _>>()?;
        let ud = pd.create_qp::<Ud>(&config)?;
        ud.activate(QKEY)?;
        let ah = pd.create_ah(&context.route_to(itself.gid)?)?;
        // The poller learns of new QPs at its next poll.
        assert!(cq.poll()?.is_none());
        Ok(Self { qps, ud, ah, srq, cq, pd, adapter })
    }
}
