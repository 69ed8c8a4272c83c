//! A CQ that a task polls, and that any number of async QPs share.

use std::fmt;
use std::sync::Arc;

use tokio::runtime::Handle;

use super::dispatcher::Dispatcher;
use super::queue_pair::AsyncQueuePair;
use crate::error::{Error, Result};
use crate::verbs::{Buffer, Context, ProtectionDomain, QpConfig, Transport};

/// A CQ that a tokio task polls, to complete the futures of its [`AsyncQueuePair`]s.
///
/// Clones share it. Its task ends when they and its QPs are gone.
///
/// ```
/// # use bnxt_re::{Rc, Request};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let context = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?;
/// let (pd, cq) = (context.alloc_pd()?, context.create_async_cq(1024)?);
/// let mut qp = cq.create_qp::<Rc>(&pd, |config| config.depths(16, 16))?;
/// qp.with_qp(|qp| qp.connect(&qp.endpoint()?, &qp.endpoint()?))?;
///
/// qp.recv.post(0, pd.buffer(4096)?)?;
/// let sent = qp.send.post(Request::send(b"to myself")).await?;
/// sent.await?.check()?;
/// let message = qp.recv.message().await?.into_buffer().ok_or("no buffer")?;
/// assert_eq!(&message[..], b"to myself");
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[doc(alias = "ibv_cq")]
pub struct AsyncCompletionQueue(Arc<Dispatcher>);

impl Context {
    /// Makes a CQ for at least `depth` completions, and spawns its task on the current runtime.
    ///
    /// Each QP will need its send depth, its receive depth and one more. An SRQ's depth counts once,
    /// in place of its QPs' receive depths.
    #[doc(alias = "ibv_create_cq")]
    pub fn create_async_cq(&self, depth: u32) -> Result<AsyncCompletionQueue> {
        let runtime =
            Handle::try_current().map_err(|why| Error::invalid("create_cq", why.to_string()))?;
        let channel = self.create_channel()?;
        Ok(AsyncCompletionQueue(Dispatcher::start(&runtime, channel.create_cq(depth)?, channel)))
    }
}

impl AsyncCompletionQueue {
    /// Makes a queue pair in INIT, with both queues on this CQ. `configure` sets the rest.
    ///
    /// It is refused if the CQ's QPs could then overflow it.
    #[doc(alias = "ibv_create_qp")]
    pub fn create_qp<K: Transport>(
        &self,
        pd: &ProtectionDomain,
        configure: impl FnOnce(QpConfig) -> QpConfig,
    ) -> Result<AsyncQueuePair<K>> {
        AsyncQueuePair::create(&self.0, pd, &configure(self.0.qp_config()))
    }

    /// Gives `handler` each buffer that nobody is left to take, for a program that keeps a pool.
    /// With no handler they are dropped, which returns an [`Arena`](crate::Arena)'s to that.
    ///
    /// These are the buffers of requests whose future was dropped, and of receives that were flushed
    /// or never read. The adapter is done with them. The handler runs on any thread, with no lock held.
    pub fn on_unclaimed(&self, handler: impl Fn(Buffer) + Send + Sync + 'static) {
        self.0.unclaimed.set_handler(Arc::new(handler));
    }
}

impl fmt::Debug for AsyncCompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncCompletionQueue").finish_non_exhaustive()
    }
}
