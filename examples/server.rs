//! Answers one message from the `client` example, or from rdma-core's `rdma_client`.
//!
//! `cargo run --example server [ADDRESS:PORT]`. With no adapter, put `bnxt-re run --` in front.

use std::error::Error;
use std::time::Duration;

use bnxt_re::{Device, QpConfig, Rc, Request};

const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Result<(), Box<dyn Error>> {
    let address = std::env::args().nth(1).unwrap_or("0.0.0.0:7471".into());
    let context = Device::list()?.first().ok_or("no adapter")?.open()?;
    let listener = context.listen(address.parse()?)?;
    println!("listening on {}", listener.local_addr());
    let request = listener.next_request(Duration::MAX)?.ok_or("no client")?;

    let (pd, mut cq) = (context.alloc_pd()?, context.create_cq(2)?);
    let mut qp = pd.create_qp::<Rc>(&QpConfig::new(&cq).depths(1, 1))?;
    qp.recv.post(0, pd.buffer(16)?)?;
    let mut connection = request.accept(&mut qp, b"", PATIENCE)?;

    let received = cq.wait(PATIENCE)?.ok_or("no message")?;
    received.check()?;
    let message = received.into_buffer().ok_or("no buffer")?;
    println!("{} says {}", connection.peer_addr(), message.escape_ascii());
    qp.send.post(Request::send(b"hello, client"))?;
    connection.wait_for_end(PATIENCE)?;
    Ok(())
}
