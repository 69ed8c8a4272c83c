//! Where a buffer goes when no future is left to take it.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::verbs::{Buffer, Data, Request};

type Handler = Arc<dyn Fn(Buffer) + Send + Sync>;

/// The program's handler for such buffers. Clones share it.
#[derive(Clone, Default)]
pub struct Unclaimed(Arc<Mutex<Option<Handler>>>);

impl Unclaimed {
    pub fn set_handler(&self, handler: Handler) {
        let _previous = self.0.lock().replace(handler);
    }

    /// The handler may post, or drop a QP, so the caller must hold no lock.
    pub fn hand_over(&self, buffers: impl IntoIterator<Item = Buffer>) {
        for buffer in buffers {
            let handler = self.0.lock().clone();
            if let Some(handler) = handler {
                handler(buffer);
            }
        }
    }
}

/// A request that waits for room. If it is dropped, its buffer is unclaimed.
pub struct Unposted<'a, K, D: Data>(Option<Request<K, D>>, &'a Unclaimed);

impl<'a, K, D: Data> Unposted<'a, K, D> {
    pub fn new(request: Request<K, D>, unclaimed: &'a Unclaimed) -> Self {
        Self(Some(request), unclaimed)
    }

    pub fn into_request(mut self) -> Request<K, D> {
        self.0.take().expect("only this and dropping take it")
    }
}

impl<K, D: Data> Drop for Unposted<'_, K, D> {
    fn drop(&mut self) {
        self.1.hand_over(self.0.take().and_then(|request| request.into_data().into_plain_buffer()));
    }
}
