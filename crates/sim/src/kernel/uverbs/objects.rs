//! A context's table of handles.

use std::collections::BTreeMap;

use crate::kernel::errno::{EBUSY, EINVAL, ENOENT, Result, require};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pd,
    Mr,
    Ah,
    Cq,
    Srq,
    Qp,
    Flow,
    Page,
    TogglePage,
}

/// `struct ib_uobject`.
pub struct Object {
    pub kind: Kind,
    /// The driver's name for it: an ID, a key, a QP number, or an `mmap` offset in pages.
    pub id: u32,
    /// The handles of the objects that it keeps alive.
    parents: Vec<u32>,
    /// How many objects and commands in flight keep it alive.
    users: u32,
}

#[derive(Default)]
pub struct Objects {
    table: BTreeMap<u32, Object>,
    next_handle: u32,
    /// The handles that the latest command has looked up.
    pub looked_up: Vec<u32>,
}

impl Objects {
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Returns the handle of a new object, which keeps `parents` alive.
    pub fn insert(&mut self, kind: Kind, id: u32, parents: &[u32]) -> u32 {
        self.hold(parents);
        while self.table.contains_key(&self.next_handle) {
            self.next_handle = self.next_handle.wrapping_add(1);
        }
        let handle = self.next_handle;
        self.next_handle = handle.wrapping_add(1);
        self.table.insert(handle, Object { kind, id, parents: parents.to_vec(), users: 0 });
        handle
    }

    /// The driver's name for the object of this `kind` behind `handle`.
    pub fn id(&mut self, handle: u32, kind: Kind) -> Result<u32> {
        let object = self.table.get(&handle).ok_or(ENOENT)?;
        self.looked_up.push(handle);
        require(object.kind == kind, EINVAL).map(|()| object.id)
    }

    /// Keeps objects from being destroyed, until [`release`](Self::release).
    pub fn hold(&mut self, handles: &[u32]) {
        handles.iter().for_each(|it| _ = self.table.entry(*it).and_modify(|it| it.users += 1));
    }

    pub fn release(&mut self, handles: &[u32]) {
        handles.iter().for_each(|it| _ = self.table.entry(*it).and_modify(|it| it.users -= 1));
    }

    pub fn remove(&mut self, handle: u32, kind: Kind) -> Result<Object> {
        self.id(handle, kind)?;
        require(self.table[&handle].users == 0, EBUSY)?;
        let object = self.table.remove(&handle).ok_or(ENOENT)?;
        self.release(&object.parents);
        Ok(object)
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = Object> + use<> {
        std::mem::take(&mut self.table).into_values()
    }
}
