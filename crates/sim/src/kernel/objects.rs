//! A context's table of handles, and the end of each kind of object.

use std::collections::BTreeMap;

use bnxt_re::abi::uverbs::{DestroyCqReply, QueryQpReply};

use super::context::Context;
use super::{Driver, EBUSY, EINVAL, ENOENT, ENOMEM, Result, Session, require};
use crate::model::MAX_OBJECTS;
use crate::nic::Nic;

/// Doorbells and WQEs have room for this many IDs.
const IDS: u32 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pd,
    Region,
    AddressHandle,
    Cq,
    Srq,
    Qp,
    Flow,
    Page,
    PushPage,
    TogglePage,
}

/// What the driver knows of a QP and the NIC's model has no use for.
#[derive(Default)]
pub struct QpRecord {
    pub attributes: QueryQpReply,
    pub rate_limit: u32,
    /// An error event has overwritten the state that the driver was about to record.
    pub recorded_as_failed: bool,
}

pub struct Object {
    kind: Kind,
    /// The NIC's name for it: an ID, a key or a QP number.
    pub id: u32,
    /// The `mmap` offset that goes with it.
    pub offset: Option<u64>,
    /// A CQ's old ring is still pinned.
    pub is_resizing: bool,
    pub qp: Option<Box<QpRecord>>,
    parents: Vec<u32>,
    children: u32,
}

impl Object {
    /// `parents` are the handles of the objects that it keeps alive.
    pub fn new(kind: Kind, id: u32, parents: impl IntoIterator<Item = u32>) -> Self {
        let parents = parents.into_iter().collect();
        Self { kind, id, offset: None, is_resizing: false, qp: None, parents, children: 0 }
    }
}

#[derive(Default)]
pub struct Objects {
    table: BTreeMap<u32, Object>,
    next_handle: u32,
    /// The handles that the latest command has looked up.
    pub named: Vec<u32>,
}

impl Objects {
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Returns the object's handle.
    pub fn insert(&mut self, object: Object) -> u32 {
        for parent in &object.parents {
            self.table.entry(*parent).and_modify(|parent| parent.children += 1);
        }
        while self.table.contains_key(&self.next_handle) {
            self.next_handle = self.next_handle.wrapping_add(1);
        }
        let handle = self.next_handle;
        self.next_handle = handle.wrapping_add(1);
        self.table.insert(handle, object);
        handle
    }

    pub fn get(&mut self, handle: u32, kind: Kind) -> Result<&mut Object> {
        let object = self.table.get_mut(&handle).ok_or(ENOENT)?;
        self.named.push(handle);
        let same = object.kind == kind || (object.kind, kind) == (Kind::PushPage, Kind::Page);
        same.then_some(object).ok_or(EINVAL)
    }

    /// The NIC's name for an object.
    pub fn id(&mut self, handle: u32, kind: Kind) -> Result<u32> {
        self.get(handle, kind).map(|object| object.id)
    }

    fn remove(&mut self, handle: u32, kind: Kind) -> Result<Object> {
        require(self.get(handle, kind)?.children == 0, EBUSY)?;
        let object = self.table.remove(&handle).ok_or(ENOENT)?;
        for parent in &object.parents {
            self.table.entry(*parent).and_modify(|parent| parent.children -= 1);
        }
        Ok(object)
    }

    /// Counts a command in flight as a user of `handles`, or no longer.
    pub fn set_in_use(&mut self, handles: &[u32], in_use: bool) {
        for handle in handles {
            self.table.entry(*handle).and_modify(|object| match in_use {
                true => object.children += 1,
                false => object.children -= 1,
            });
        }
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = Object> + use<> {
        std::mem::take(&mut self.table).into_values()
    }

    pub fn rate_limit(&self, qp: u32) -> Option<u32> {
        let mut records = self
            .table
            .values()
            .filter(|object| object.id == qp)
            .filter_map(|object| object.qp.as_ref());
        records.next().map(|record| record.rate_limit)
    }
}

impl Session<'_> {
    /// An ID that no PD, CQ, SRQ or AH has, for one more of a kind of which there are `count`.
    pub(super) fn new_id(&mut self, count: usize) -> Result<u32> {
        require(count < MAX_OBJECTS as usize, ENOMEM)?;
        let (resources, last) = (&self.nic.resources, self.driver.last_id);
        let is_free = |id: &u32| {
            !(self.driver.pds.contains(id)
                || resources.cqs.contains_key(id)
                || resources.srqs.contains_key(id)
                || resources.address_handles.contains_key(id))
        };
        self.driver.last_id = (last + 1..IDS).chain(1..IDS).find(is_free).ok_or(ENOMEM)?;
        Ok(self.driver.last_id)
    }

    /// Returns how many of the object's events the program has read.
    pub(super) fn destroy(&mut self, handle: u32, kind: Kind) -> Result<DestroyCqReply> {
        let object = self.context.objects.remove(handle, kind)?;
        Ok(self.driver.release(object, self.context, self.nic))
    }
}

impl Driver {
    pub(super) fn release(
        &mut self,
        object: Object,
        context: &mut Context,
        nic: &mut Nic,
    ) -> DestroyCqReply {
        let (id, resources) = (object.id, &mut nic.resources);
        let (mut completions, mut events) = (None, None);
        match object.kind {
            Kind::Pd => _ = self.pds.remove(&id),
            Kind::Region => resources.keys.remove(id),
            Kind::AddressHandle => _ = resources.address_handles.remove(&id),
            Kind::Cq => {
                (completions, events) =
                    resources.cqs.remove(&id).map(|cq| (cq.completions, cq.events)).unzip()
            }
            Kind::Srq => events = resources.srqs.remove(&id).map(|srq| srq.events),
            Kind::Qp => {
                events = nic.qps.remove(&id).map(|qp| qp.events);
                nic.station.release_qp_number(id);
            }
            Kind::Flow => self.has_flow = false,
            Kind::PushPage => context.push_page = None,
            Kind::Page | Kind::TogglePage => {}
        }
        if let Some(offset) = object.offset {
            context.withdraw(offset);
        }
        DestroyCqReply {
            comp_events_reported: completions.unwrap_or_default().retire(),
            async_events_reported: events.unwrap_or_default().retire(),
        }
    }
}
