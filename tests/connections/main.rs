//! Connecting by socket address, on the software adapter.

#[cfg(feature = "tokio")]
mod awaiting;
mod blocking;
mod options;
#[cfg(feature = "tokio")]
mod registration;
#[cfg(feature = "tokio")]
mod requests;

use std::net::SocketAddr;
use std::time::Duration;

use bnxt_re::{CompletionQueue, Context, Listener, QpConfig, QueuePair, Rc, Request};
use bnxt_re_sim::{Adapter, Profile};

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(200);
const ANY_PORT: &str = "127.0.0.1:0";

fn open() -> Context {
    Adapter::new(Profile::P7).open().unwrap()
}

fn listen(context: &Context) -> (Listener, SocketAddr) {
    let listener = context.listen(ANY_PORT.parse().unwrap()).unwrap();
    let address = listener.local_addr();
    (listener, address)
}

/// A QP with one receive posted, and its CQ.
struct End {
    qp: QueuePair<Rc>,
    cq: CompletionQueue,
}

impl End {
    fn new(context: &Context) -> Self {
        let pd = context.alloc_pd().unwrap();
        let cq = context.create_channel().unwrap().create_cq(8).unwrap();
        let mut qp = pd.create_qp(&QpConfig::new(&cq).depths(4, 4)).unwrap();
        qp.recv.post(0, pd.buffer(64).unwrap()).unwrap();
        Self { qp, cq }
    }

    fn send(&mut self, message: &[u8]) {
        self.qp.send.post(Request::send(message).unsignaled()).unwrap();
    }
}
