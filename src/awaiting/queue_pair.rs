//! A queue pair with a future for each request, and a stream of received messages.

use std::fmt;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_core::Stream;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::{mpsc, oneshot};

use super::dispatcher::Dispatcher;
use super::inbox::Inbox;
use super::unclaimed::{Unclaimed, Unposted};
use super::waits::finish;
use crate::connect::{ConnectRequest, Connection, Handshake};
use crate::error::{Error, Refused, Result};
use crate::verbs::{
    Buffer, Completion, Data, ProtectionDomain, QpConfig, QueuePair, Rc, Request, Transport,
};

/// A queue pair whose requests are awaited, from [`create_qp`](crate::AsyncCompletionQueue::create_qp).
///
/// Its halves can go to different tasks. When all are dropped the QP is destroyed, and the futures
/// of its outstanding requests complete as flushed. A QP that has failed is dropped, not reset.
///
/// ```
/// # use bnxt_re::{Rc, Request};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let context = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?;
/// # let (pd, cq) = (context.alloc_pd()?, context.create_async_cq(1024)?);
/// let mut client = cq.create_qp::<Rc>(&pd, |config| config)?;
/// let mut server = cq.create_qp::<Rc>(&pd, |config| config)?;
/// let mut listener = context.listen("127.0.0.1:0".parse()?)?;
/// let _connections = tokio::try_join!(
///     client.connect_to(listener.local_addr(), b""),
///     async { server.accept(listener.next_request_async().await?, b"").await },
/// )?;
///
/// server.recv.post_empty(0)?;
/// client.send.post(Request::send_with_immediate(b"", 42)).await?;
/// assert_eq!(server.recv.message().await?.immediate(), Some(42));
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[non_exhaustive]
#[doc(alias = "ibv_qp")]
pub struct AsyncQueuePair<K: Transport> {
    /// Where sends, writes, reads and atomics are posted.
    pub send: AsyncSendQueue<K>,
    /// Where receives are posted, and messages arrive.
    pub recv: AsyncRecvQueue<K>,
}

/// The sending half of an [`AsyncQueuePair`]. Clones share it, so any number of tasks can post.
///
/// ```
/// # use bnxt_re::{Access, Rc, Request};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let context = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?;
/// # let (pd, cq) = (context.alloc_pd()?, context.create_async_cq(1024)?);
/// # let qp = cq.create_qp::<Rc>(&pd, |config| config)?;
/// # qp.with_qp(|qp| qp.connect(&qp.endpoint()?, &qp.endpoint()?))?;
/// # let theirs = pd.expose(8, Access::REMOTE_READ)?;
/// let mut in_flight = Vec::new();
/// for buffer in pd.buffers(1000, 8)? {
///     // This waits whenever the send queue is full.
///     in_flight.push(qp.send.post(Request::read(buffer, theirs.remote())).await?);
/// }
/// for read in in_flight {
///     read.await?.check()?;
/// }
/// # Ok(()) }
/// ```
pub struct AsyncSendQueue<K: Transport>(Arc<Shared<K>>);

/// The receiving half of an [`AsyncQueuePair`]: a [`Stream`] of the messages for this QP, be they
/// in its own receives or in its SRQ's. Messages are kept from the QP's creation on.
///
/// The stream ends when the QP fails or is [aborted](AsyncSendQueue::abort). A peer that merely leaves
/// fails no QP, so also await [`Connection::wait_for_end_async`].
///
/// A receive that is flushed, or whose message is never read, is posted to its SRQ again; a raw one
/// would come back empty. If there is no SRQ, its buffer is
/// [unclaimed](crate::AsyncCompletionQueue::on_unclaimed).
pub struct AsyncRecvQueue<K: Transport> {
    shared: Arc<Shared<K>>,
    messages: mpsc::UnboundedReceiver<Completion>,
}

/// The completion of a request that an [`AsyncSendQueue`] has posted, with its status and buffer.
///
/// It gives an error only if no completion can come, as when the device is removed. A QP that fails
/// with no CQE flushes its requests only when the program reads its [event](crate::AsyncEvents).
///
/// The request goes on if this is dropped. Its buffer stays in the queue until the adapter is done,
/// and is then [unclaimed](crate::AsyncCompletionQueue::on_unclaimed).
#[doc(alias = "ibv_wc")]
pub struct CompletionFuture {
    receiver: oneshot::Receiver<Result<Completion>>,
    unclaimed: Unclaimed,
}

/// What the halves share. The QP's lock is never held while the CQ's is taken.
struct Shared<K: Transport> {
    qp: Mutex<Option<QueuePair<K>>>,
    number: u32,
    inbox: Arc<Inbox>,
    dispatcher: Arc<Dispatcher>,
}

impl<K: Transport> Shared<K> {
    fn qp(&self) -> MappedMutexGuard<'_, QueuePair<K>> {
        MutexGuard::map(self.qp.lock(), |qp| qp.as_mut().expect("only dropping takes it"))
    }
}

impl<K: Transport> Drop for Shared<K> {
    fn drop(&mut self) {
        if let Some(qp) = self.qp.get_mut().take() {
            self.dispatcher.close(qp, &self.inbox);
        }
    }
}

impl<K: Transport> AsyncQueuePair<K> {
    pub(super) fn create(
        dispatcher: &Arc<Dispatcher>,
        pd: &ProtectionDomain,
        config: &QpConfig,
    ) -> Result<Self> {
        let qp = pd.create_qp(config)?;
        let (inbox, messages) = Inbox::new(&qp, config.srq.clone());
        let (number, inbox, dispatcher) = (qp.number(), Arc::new(inbox), dispatcher.clone());
        dispatcher.attach(number, config, &inbox)?;
        let shared = Arc::new(Shared { qp: Some(qp).into(), number, inbox, dispatcher });
        Ok(Self { send: AsyncSendQueue(shared.clone()), recv: AsyncRecvQueue { shared, messages } })
    }

    /// The number by which peers and completions name it.
    #[doc(alias = "qp_num")]
    pub fn number(&self) -> u32 {
        self.send.0.number
    }

    /// Lends `control` the plain QP, to connect it by endpoint, activate, modify or query it.
    ///
    /// The halves are locked meanwhile, so `control` must not use them.
    pub fn with_qp<T>(&self, control: impl FnOnce(&QueuePair<K>) -> T) -> T {
        control(&self.send.0.qp())
    }
}

impl AsyncQueuePair<Rc> {
    /// Connects to whatever listens at `address`, which moves the QP from INIT to RTS. The peer gets
    /// `private_data`, of up to 56 bytes. If this is cancelled, the QP can try again.
    #[doc(alias("rdma_connect", "connect_to_async"))]
    pub async fn connect_to(
        &mut self,
        address: SocketAddr,
        private_data: &[u8],
    ) -> Result<Connection> {
        let handshake = self.with_qp(|qp| Handshake::connect(qp, address, private_data))?;
        finish(handshake, || self.send.0.qp()).await
    }

    /// Accepts a peer's request, which moves the QP from INIT to RTS. The peer gets `private_data`,
    /// of up to 196 bytes. If this fails or is cancelled, the peer is refused or disconnected.
    ///
    /// A message that arrives before this returns waits in [`recv`](Self::recv).
    #[doc(alias("rdma_accept", "accept_async"))]
    pub async fn accept(
        &mut self,
        request: ConnectRequest,
        private_data: &[u8],
    ) -> Result<Connection> {
        let handshake = self.with_qp(|qp| request.start(qp, private_data))?;
        finish(handshake, || self.send.0.qp()).await
    }
}

impl<K: Transport> AsyncSendQueue<K> {
    /// Waits for room in the send queue, posts the request, and returns the future of its completion.
    ///
    /// Tasks get room in the order in which they began to wait. Every request is signalled, and a QP
    /// that has failed refuses it. If this is cancelled nothing is posted, and the buffer is
    /// [unclaimed](crate::AsyncCompletionQueue::on_unclaimed).
    #[doc(alias = "ibv_post_send")]
    pub fn post<D: Data>(
        &self,
        request: Request<K, D>,
    ) -> impl Future<Output = Result<CompletionFuture, Refused<D>>> {
        let Shared { inbox, dispatcher, .. } = &*self.0;
        // Made out here, it also covers a future that is never polled.
        let unposted = Unposted::new(request, &dispatcher.unclaimed);
        async move {
            // There is no permit only if the QP has ended, and then the inbox says why.
            let permit = inbox.room.acquire().await;
            let (request, mut qp) = (unposted.into_request().signaled(), self.0.qp());
            let receiver = match inbox.expect_send() {
                Ok(receiver) => receiver,
                Err(error) => return Err(Refused::new(error, request.into_data())),
            };
            qp.send.post(request).inspect_err(|_| inbox.cancel_send())?;
            permit.into_iter().for_each(|permit| permit.forget());
            Ok(CompletionFuture { receiver, unclaimed: dispatcher.unclaimed.clone() })
        }
    }

    /// [Posts](Self::post) a request of inline bytes. The error does not borrow them, so `?` turns it
    /// into any boxed error.
    #[doc(alias = "IBV_SEND_INLINE")]
    pub async fn post_inline(
        &self,
        request: Request<K, impl Data + Copy>,
    ) -> Result<CompletionFuture> {
        Ok(self.post(request).await?)
    }

    /// Moves the QP to the error state. Its requests complete as flushed, and its stream ends after
    /// the messages that have arrived.
    #[doc(alias = "IBV_QPS_ERR")]
    pub fn abort(&self) -> Result<()> {
        self.0.qp().send.abort()?;
        self.0.dispatcher.drain();
        Ok(())
    }
}

impl<K: Transport> AsyncRecvQueue<K> {
    /// Offers a buffer for one message, which will have this `id`. A QP with an SRQ refuses it.
    #[doc(alias = "ibv_post_recv")]
    pub fn post(&self, id: u64, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        match self.shared.inbox.check("post_recv") {
            Ok(()) => self.shared.qp().recv.post(id, buffer),
            Err(error) => Err(Refused::new(error, buffer)),
        }
    }

    /// Posts a receive with no buffer, for a write with an immediate or a send of no bytes.
    pub fn post_empty(&self, id: u64) -> Result<()> {
        self.shared.inbox.check("post_recv")?;
        self.shared.qp().recv.post_empty(id)
    }

    /// Awaits the next message. If this is cancelled, the message stays.
    ///
    /// Its status is success, but for a datagram that was too long. Once the stream has ended, the
    /// error says why.
    #[doc(alias = "rdma_get_recv_comp")]
    pub async fn message(&mut self) -> Result<Completion> {
        let message = self.messages.recv().await;
        message.ok_or_else(|| self.shared.inbox.check("receive").expect_err("the QP has ended"))
    }
}

impl<K: Transport> Stream for AsyncRecvQueue<K> {
    type Item = Completion;

    fn poll_next(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Completion>> {
        self.messages.poll_recv(task)
    }
}

impl<K: Transport> Drop for AsyncRecvQueue<K> {
    fn drop(&mut self) {
        let Shared { inbox, dispatcher, .. } = &*self.shared;
        inbox.while_idle(|| self.messages.close());
        let unread = std::iter::from_fn(|| self.messages.try_recv().ok());
        dispatcher.unclaimed.hand_over(unread.filter_map(|message| inbox.recycle(message)));
    }
}

impl Future for CompletionFuture {
    type Output = Result<Completion>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        let gone = |_| Err(Error::invalid("poll_cq", "the QP is gone"));
        Pin::new(&mut self.receiver).poll(task).map(|sent| sent.unwrap_or_else(gone))
    }
}

impl Drop for CompletionFuture {
    fn drop(&mut self) {
        self.receiver.close();
        if let Ok(Ok(completion)) = self.receiver.try_recv() {
            self.unclaimed.hand_over(completion.into_buffer());
        }
    }
}

impl<K: Transport> Clone for AsyncSendQueue<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K: Transport> fmt::Debug for AsyncSendQueue<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncSendQueue").field(&self.0.number).finish()
    }
}

impl<K: Transport> fmt::Debug for AsyncRecvQueue<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncRecvQueue").field(&self.shared.number).finish()
    }
}

impl fmt::Debug for CompletionFuture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionFuture").finish_non_exhaustive()
    }
}
