//! The waits of the public API as futures for tokio.
//!
//! None holds a completion, a buffer or a request across an `await`, so cancelling loses nothing.

use std::net::SocketAddr;
use std::ops::Deref;
use std::time::Duration;

use tokio::task::coop::consume_budget;

use crate::connect::{ConnectRequest, Connection, Handshake, Listener};
use crate::error::{Error, Result};
use crate::kernel::events::Deadline;
use crate::verbs::{
    AsyncEvent, AsyncEvents, Completion, CompletionChannel, CompletionQueue, QueuePair, Rc,
};

/// Takes a handshake to its end. `qp` lends the QP for each step.
pub(super) async fn finish<Q: Deref<Target = QueuePair<Rc>>>(
    mut handshake: Handshake,
    qp: impl Fn() -> Q,
) -> Result<Connection> {
    while !handshake.advance(&qp(), Deadline::after(Duration::ZERO))? {
        handshake.id.readable().await.map_err(Error::kernel(handshake.verb))?;
    }
    handshake.into_connection(&qp())
}

impl CompletionChannel {
    pub(super) async fn next_event_async(&self, verb: &'static str) -> Result<()> {
        while self.next_event(Duration::ZERO)?.is_none() {
            self.file.readable().await.map_err(Error::kernel(verb))?;
        }
        Ok(())
    }
}

impl CompletionQueue {
    /// Awaits the next completion. The CQ needs a channel, and should have that to itself.
    ///
    /// If this is cancelled, the completion stays in the CQ.
    pub async fn wait_async(&mut self) -> Result<Completion> {
        const VERB: &str = "wait_async";
        let no_channel = || Error::invalid(VERB, "the CQ was not made on a completion channel");
        let channel = self.channel().ok_or_else(no_channel)?.clone();
        // A CQ that is never empty must not starve the runtime's other tasks.
        consume_budget().await;
        loop {
            if let Some(completion) = self.poll_before_sleep(true)? {
                return Ok(completion);
            }
            channel.next_event_async(VERB).await?;
        }
    }
}

impl AsyncEvents {
    /// Awaits the next event. If this is cancelled, the event stays. One task at a time may wait.
    #[doc(alias = "ibv_get_async_event")]
    pub async fn next_async(&self) -> Result<AsyncEvent> {
        consume_budget().await;
        loop {
            if let Some(event) = self.next(Duration::ZERO)? {
                return Ok(event);
            }
            self.file.readable().await.map_err(Error::kernel("get_async_event"))?;
        }
    }
}

impl Listener {
    /// Awaits the next request. If this is cancelled, the request stays with the listener.
    #[doc(alias = "rdma_get_request")]
    pub async fn next_request_async(&mut self) -> Result<ConnectRequest> {
        consume_budget().await;
        loop {
            if let Some(request) = self.next_request(Duration::ZERO)? {
                return Ok(request);
            }
            self.id.readable().await.map_err(Error::kernel("next_request"))?;
        }
    }
}

impl ConnectRequest {
    /// [Accepts](Self::accept) the request on `qp`, and awaits the peer's confirmation. If this is
    /// cancelled, the peer is refused or disconnected, and the QP may need a [reset](QueuePair::reset).
    #[doc(alias = "rdma_accept")]
    pub async fn accept_async(
        self,
        qp: &mut QueuePair<Rc>,
        private_data: &[u8],
    ) -> Result<Connection> {
        finish(self.start(qp, private_data)?, || &*qp).await
    }
}

impl QueuePair<Rc> {
    /// [Connects](Self::connect_to) to whatever listens at `address`, with no time-out. If this is
    /// cancelled, the request is withdrawn and the QP stays in INIT.
    #[doc(alias = "rdma_connect")]
    pub async fn connect_to_async(
        &mut self,
        address: SocketAddr,
        private_data: &[u8],
    ) -> Result<Connection> {
        finish(Handshake::connect(self, address, private_data)?, || &*self).await
    }
}

impl Connection {
    /// Awaits the peer's disconnection or death. Cancelling this changes nothing.
    pub async fn wait_for_end_async(&mut self) -> Result<()> {
        while !self.wait_for_end(Duration::ZERO)? {
            self.id.readable().await.map_err(Error::kernel("wait_for_end"))?;
        }
        Ok(())
    }
}
