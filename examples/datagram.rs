//! A UD queue pair answers whoever sent it a datagram.

use std::time::Duration;

use bnxt_re::{Completion, QpConfig, Request, Ud};
use bnxt_re_sim::{Adapter, Profile};

const QKEY: u32 = 0x1234;
const PATIENCE: Duration = Duration::from_secs(10);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = Adapter::new(Profile::P5).open()?;
    let pd = context.alloc_pd()?;
    let (mut client_cq, mut server_cq) = (context.create_cq(128)?, context.create_cq(128)?);
    let mut client = pd.create_qp::<Ud>(&QpConfig::new(&client_cq))?;
    let mut server = pd.create_qp::<Ud>(&QpConfig::new(&server_cq))?;
    for qp in [&mut client, &mut server] {
        qp.recv.post(0, pd.buffer(Completion::GRH_BYTES + 64)?)?;
        qp.activate(QKEY)?;
    }

    let address = server.endpoint()?;
    let way = pd.create_ah(&context.route_to(address.gid)?)?;
    client.send.post(Request::datagram(b"anyone?", &way, address.qp_number, QKEY).unsignaled())?;

    let question = server_cq.wait(PATIENCE)?.ok_or("no question")?;
    let sender = question.sender().ok_or("no sender")?;
    let way_back = pd.create_ah(&context.route_to(sender.gid)?)?;
    server.send.post(Request::datagram(b"here", &way_back, sender.qp_number, QKEY).unsignaled())?;

    let answer = client_cq.wait(PATIENCE)?.and_then(Completion::into_buffer).ok_or("no answer")?;
    let text = str::from_utf8(&answer[Completion::GRH_BYTES..])?;
    println!("QP {} at {} was told: {text}", sender.qp_number, sender.gid);
    Ok(())
}
