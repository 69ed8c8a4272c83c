//! What a poller gives out before its ring: CQEs that it has taken out of that, and flushes.

use std::collections::{BTreeMap, BTreeSet};

use super::work_queue::QpHandle;
use crate::abi::hardware::Cqe;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    Cqe(Cqe),
    /// A stopped QP's requests, up to these positions in its send and receive queue.
    Flush {
        handle: QpHandle,
        sends_end: u32,
        receives_end: u32,
    },
}

impl Item {
    fn handle(&self) -> QpHandle {
        match self {
            Self::Cqe(cqe) => QpHandle(cqe.qp_handle()),
            Self::Flush { handle, .. } => *handle,
        }
    }
}

/// A queue from which one QP's items can be taken without looking at the others.
#[derive(Default)]
pub struct Backlog {
    items: BTreeMap<u64, Item>,
    by_qp: BTreeSet<(QpHandle, u64)>,
    pushed: u64,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Item> {
        self.items.values()
    }

    pub fn push(&mut self, item: Item) {
        self.items.insert(self.pushed, item);
        self.by_qp.insert((item.handle(), self.pushed));
        self.pushed += 1;
    }

    pub fn pop(&mut self) -> Option<Item> {
        let (serial, item) = self.items.pop_first()?;
        self.by_qp.remove(&(item.handle(), serial));
        Some(item)
    }

    /// Takes out the items of one QP, oldest first.
    pub fn remove(&mut self, handle: QpHandle) -> Vec<Item> {
        let keys = self.by_qp.extract_if((handle, 0)..=(handle, u64::MAX), |_| true);
        keys.filter_map(|(_, serial)| self.items.remove(&serial)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removing_one_qp_keeps_the_order_of_the_rest() {
        let item = |nth: u32| Item::Flush {
            handle: QpHandle((nth % 3).into()),
            sends_end: nth,
            receives_end: 0,
        };
        let mut backlog = Backlog::default();
        (0..8).map(item).for_each(|item| backlog.push(item));
        assert_eq!(backlog.pop(), Some(item(0)));
        assert_eq!(backlog.remove(QpHandle(0)), [3, 6].map(item));
        assert_eq!(
            std::iter::from_fn(|| backlog.pop()).collect::<Vec<_>>(),
            [1, 2, 4, 5, 7].map(item)
        );
        assert!(backlog.by_qp.is_empty());
    }
}
