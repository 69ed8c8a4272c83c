//! QPs on one CQ of an adapter whose doorbells are plain memory.

use bnxt_re::{
    CompletionQueue, ProtectionDomain, QpAttributes, QpConfig, QpState, QueuePair, Rc, Route,
    SharedRecvQueue,
};
use bnxt_re_sim::{Adapter, Profile};

use super::{BATCH, MESSAGE_BYTES, Row, Work};

const SGES: u32 = 2;
const CQ_DEPTH: u32 = 4 * BATCH as u32;

pub struct Rig {
    pub qps: Vec<QueuePair<Rc>>,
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
        // `connect` would read the GID table for each QP, which takes long under callgrind.
        let gid = context.routable_gid()?;
        let state = |state| QpAttributes::new().state(state);
        let to_receive = state(QpState::ReadyToReceive)
            .route(&Route::new(gid.gid, gid.index))
            .mtu(context.port()?.mtu)
            .peer_qp(0)
            .recv_psn(0)
            .incoming_reads(1)
            .rnr_timer(1);
        let to_send = state(QpState::ReadyToSend)
            .send_psn(0)
            .outgoing_reads(1)
            .timeout(0)
            .retries(0)
            .rnr_retries(0);
        let connected = |_| {
            let qp = pd.create_qp(&config)?;
            qp.modify(&to_receive)?;
            qp.modify(&to_send).map(|()| qp)
        };
        let qps = (0..count).map(connected).collect::<Result<_, _>>()?;
        // The poller learns of new QPs at its next poll.
        assert!(cq.poll()?.is_none());
        Ok(Self { qps, srq, cq, pd, adapter })
    }
}
