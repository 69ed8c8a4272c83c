//! A receiver sleeps on a completion channel, while another thread sends.
//!
//! `CompletionQueue::wait` does the same in one call. This is the form for an event loop, which
//! watches the channel's descriptor.

use std::time::Duration;

use bnxt_re::{QpConfig, Rc, Request};
use bnxt_re_sim::{Adapter, Profile};

const MESSAGES: u32 = 3;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = Adapter::new(Profile::P7).open()?;
    let pd = context.alloc_pd()?;
    let channel = context.create_channel()?;
    let (mut cq, send_cq) = (channel.create_cq(64)?, context.create_cq(64)?);
    let mut receiver = pd.create_qp::<Rc>(&QpConfig::new(&cq))?;
    let mut sender = pd.create_qp::<Rc>(&QpConfig::new(&send_cq))?;
    let (near, far) = (receiver.endpoint()?, sender.endpoint()?);
    receiver.connect(&near, &far)?;
    sender.connect(&far, &near)?;
    for buffer in pd.buffers(MESSAGES as usize, 64)? {
        receiver.recv.post(0, buffer)?;
    }

    let sending = std::thread::spawn(move || {
        for number in 0..MESSAGES {
            std::thread::sleep(Duration::from_millis(20));
            sender.send.post(Request::send_with_immediate(b"wake up", number))?;
        }
        Ok::<_, bnxt_re::Error>(sender)
    });

    let mut received = 0;
    loop {
        // Arm first and poll after, so that no completion slips in between.
        cq.arm();
        while let Some(completion) = cq.poll()? {
            println!("message {:?}, {} bytes", completion.immediate(), completion.byte_len());
            received += 1;
        }
        if received == MESSAGES {
            break;
        }
        channel.next_event(Duration::from_secs(10))?.ok_or("no event")?;
    }
    sending.join().map_err(|_| "the sender panicked")??;
    Ok(())
}
