//! What must come out of a connection, given what went in. It knows nothing of rings.

use std::collections::VecDeque;

use bnxt_re::{Completion, Opcode, Status};

use crate::support::data;

pub struct Sent {
    pub id: u64,
    pub opcode: Opcode,
    pub signaled: bool,
    pub has_buffer: bool,
    /// What its buffer holds after a success. `None` if it cannot succeed.
    pub bytes: Option<Vec<u8>>,
}

impl Sent {
    /// Whether it gives no completion if it succeeds.
    pub fn may_be_silent(&self) -> bool {
        !self.signaled && !self.has_buffer
    }
}

pub struct Message {
    pub bytes: Vec<u8>,
    pub immediate: Option<u32>,
}

#[derive(Default)]
pub struct Model {
    pub sends: VecDeque<Sent>,
    pub receives: VecDeque<u64>,
    pub messages: VecDeque<Message>,
    /// The peer's memory, once all that is posted has been carried out.
    pub window: Vec<u8>,
    pub counter: u64,
    /// Something has been done that fails requests.
    pub doomed: bool,
    sends_have_failed: bool,
}

impl Model {
    pub fn note_send(&mut self, completion: &Completion) {
        let mut sent = self.sends.pop_front().expect("a send is outstanding");
        while sent.id != completion.id() {
            let may_be_silent = sent.may_be_silent() && !self.sends_have_failed;
            assert!(may_be_silent, "{completion:?} came before request {}", sent.id);
            sent = self.sends.pop_front().expect("it completes only once");
        }
        assert_eq!((completion.opcode(), completion.is_signaled()), (sent.opcode, sent.signaled));
        assert_eq!(completion.buffer().is_some(), sent.has_buffer);
        if completion.status() != Status::Success {
            assert!(self.doomed, "{completion:?} has no cause");
            let is_first = !std::mem::replace(&mut self.sends_have_failed, true);
            return assert!(is_first || completion.status() == Status::Flushed, "{completion:?}");
        }
        assert!(!self.sends_have_failed && !sent.may_be_silent(), "{completion:?}");
        let bytes = sent.bytes.expect("it had a good key");
        assert_eq!(completion.byte_len() as usize, bytes.len());
        assert!(!sent.has_buffer || data(completion) == bytes, "{completion:?} has wrong data");
    }

    pub fn note_receive(&mut self, completion: &Completion) {
        assert_eq!(self.receives.pop_front(), Some(completion.id()));
        if completion.status() != Status::Success {
            return assert!(self.doomed, "{completion:?} has no cause");
        }
        let message = self.messages.pop_front().expect("a message was sent");
        assert_eq!(completion.immediate(), message.immediate);
        assert!(data(completion) == message.bytes, "{completion:?} has wrong data");
    }

    /// Starts again after a reset, which must have returned every send.
    pub fn restart(&mut self, window: Vec<u8>, counter: u64) {
        assert!(self.sends.is_empty(), "a send has not come back");
        let receives = std::mem::take(&mut self.receives);
        *self = Self { receives, window, counter, ..Self::default() };
    }
}
