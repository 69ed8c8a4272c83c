//! Sends one message to the `server` example, or to rdma-core's `rdma_server`, and gets one back.
//!
//! `cargo run --example client [ADDRESS:PORT]`. With no adapter, put `bnxt-re run --` in front.

use std::error::Error;
use std::time::Duration;

use bnxt_re::{Device, QpConfig, Rc, Request};

const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Result<(), Box<dyn Error>> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7471".into());
    let context = Device::list()?.first().ok_or("no adapter")?.open()?;
    let (pd, mut cq) = (context.alloc_pd()?, context.create_cq(2)?);
    let mut qp = pd.create_qp::<Rc>(&QpConfig::new(&cq).depths(1, 1))?;
    qp.recv.post(0, pd.buffer(16)?)?;
    let connection = qp.connect_to(address.parse()?, b"", PATIENCE)?;

    qp.send.post(Request::send(b"hello, server"))?;
    for _ in ["send", "receive"] {
        let completion = cq.wait(PATIENCE)?.ok_or("no answer")?;
        completion.check()?;
        if let Some(message) = completion.buffer() {
            println!("{} says {}", connection.peer_addr(), message.escape_ascii());
        }
    }
    Ok(connection.disconnect(&qp)?)
}
