//! Three connections draw on one shared receive queue, which warns when it runs low.

use std::time::Duration;

use bnxt_re::{QpConfig, Rc, Request};
use bnxt_re_sim::{Adapter, Profile};

const PATIENCE: Duration = Duration::from_secs(10);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = Adapter::new(Profile::P7).open()?;
    let pd = context.alloc_pd()?;
    let mut cq = context.create_cq(256)?;
    let srq = pd.create_srq(4, 1)?;
    for buffer in pd.buffers(4, 64)? {
        srq.post(0, buffer)?;
    }
    srq.set_limit(2)?;

    let mut connections = Vec::new();
    for greeting in ["one", "two", "three"] {
        let mut client = pd.create_qp::<Rc>(&QpConfig::new(&cq))?;
        let server = pd.create_qp::<Rc>(&QpConfig::new(&cq).srq(&srq))?;
        let (near, far) = (client.endpoint()?, server.endpoint()?);
        client.connect(&near, &far)?;
        server.connect(&far, &near)?;
        client.send.post(Request::send(greeting.as_bytes()).unsignaled())?;
        connections.push((client, server));
    }

    println!("{:?}", context.async_events().next(PATIENCE)?.ok_or("no event")?);
    for _ in &connections {
        let completion = cq.wait(PATIENCE)?.ok_or("no message")?;
        let qp = completion.qp_number();
        let buffer = completion.into_buffer().ok_or("no buffer")?;
        println!("QP {qp} got {}", str::from_utf8(&buffer)?);
        srq.post(0, buffer)?;
    }
    Ok(())
}
