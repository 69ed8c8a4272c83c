//! From WQE straight to CQE, with no doorbell, packet or data, so that a benchmark can time the
//! provider alone. Each function gives `None` if the QP or a WQE is not there.

use super::cqe::{Cqe, ReceiveStatus, Received};
use super::{Nic, Source};
use crate::transport::Arrival;
use crate::wire::Extra;

const SUCCESS: u8 = 0;

impl Nic {
    pub fn complete_sends(&mut self, qp: u32, count: u32) -> Option<()> {
        let qp = self.qps.get_mut(&qp)?;
        let cq = self.resources.cqs.get_mut(&qp.identity.send_cq)?;
        for _ in 0..count {
            let header = qp.send_queue.pass_over();
            if header.request()?.length == 0 {
                return None;
            }
            if header.is_signalled() {
                let index = qp.send_queue.cqe_index(qp.send_queue.completed);
                cq.write(Cqe::send(qp.identity.handle, index, SUCCESS));
            }
        }
        Some(())
    }

    pub fn complete_receives(&mut self, qp: u32, count: u32) -> Option<()> {
        let qp = self.qps.get_mut(&qp)?;
        let cq = self.resources.cqs.get_mut(&qp.identity.receive_cq)?;
        let (queue, from_srq) = match &mut qp.inbox.source {
            Source::Own(queue) => (queue, false),
            Source::Shared(id) => (&mut self.resources.srqs.get_mut(id)?.queue, true),
        };
        for _ in 0..count {
            let receive = queue.take_unannounced()?;
            receive.check().ok()?;
            cq.write(Cqe::receive(&Received {
                qp_handle: qp.identity.handle,
                tag: receive.header.tag(),
                from_srq,
                status: ReceiveStatus::Ok,
                arrival: Arrival {
                    length: receive.capacity().try_into().ok()?,
                    extra: Extra::None,
                    solicited: false,
                    written: false,
                },
                sender: None,
            }));
        }
        Some(())
    }
}
