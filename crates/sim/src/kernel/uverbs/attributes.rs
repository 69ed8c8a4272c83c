//! The attributes of an ioctl request.

use std::os::fd::RawFd;

use bnxt_re::abi::ioctl::{Attribute, MANDATORY};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unalign};

use crate::kernel::errno::{EFAULT, EINVAL, EPROTONOSUPPORT, Result, require};
use crate::kernel::udata::{fill, zero_extended};
use crate::memory::{Caller, Span};

const VALID_OUTPUT: u16 = 2;

/// How a method uses an attribute.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// Bytes that go in, with their least length.
    In(usize),
    /// Room for a reply, with its least length.
    Out(usize),
    /// An object's handle or a descriptor, old or new.
    Handle,
}

/// An attribute that a method knows: its ID, its use, and whether it must be there.
pub type Spec = (u16, Use, bool);

pub struct Attributes<'a> {
    list: &'a mut [Unalign<Attribute>],
    specs: &'static [Spec],
    caller: Caller,
}

impl<'a> Attributes<'a> {
    /// Checks `bytes`, a whole number of attributes, against what a method knows and needs.
    pub fn new(bytes: &'a mut [u8], specs: &'static [Spec], caller: Caller) -> Result<Self> {
        let list = <[Unalign<Attribute>]>::mut_from_bytes(bytes).map_err(|_| EINVAL)?;
        let attributes = Self { list, specs, caller };
        for (position, attribute) in attributes.all().enumerate() {
            let id = attribute.attr_id;
            require(attribute.flags & !(MANDATORY | VALID_OUTPUT) == 0, EINVAL)?;
            require(attributes.all().take(position).all(|earlier| earlier.attr_id != id), EINVAL)?;
            match attributes.use_of(id) {
                None => require(attribute.flags & MANDATORY == 0, EPROTONOSUPPORT)?,
                Some(Use::Handle) => require(attribute.len == 0, EINVAL)?,
                Some(Use::In(least) | Use::Out(least)) => {
                    require(usize::from(attribute.len) >= least, EINVAL)?
                }
            }
            if matches!(attributes.use_of(id), Some(Use::Out(_))) {
                attributes.room(id)?;
            }
        }
        require(
            specs.iter().all(|&(id, _, needed)| !needed || attributes.find(id).is_some()),
            EINVAL,
        )?;
        Ok(attributes)
    }

    fn all(&self) -> impl Iterator<Item = Attribute> {
        self.list.iter().map(Unalign::get)
    }

    fn use_of(&self, id: u16) -> Option<Use> {
        self.specs.iter().find(|spec| spec.0 == id).map(|spec| spec.1)
    }

    fn find(&self, id: u16) -> Option<Attribute> {
        self.all().find(|attribute| attribute.attr_id == id)
    }

    fn update(&mut self, id: u16, change: impl FnOnce(&mut Attribute)) {
        if let Some(attribute) =
            self.list.iter_mut().find(|attribute| attribute.get().attr_id == id)
        {
            attribute.update(change);
        }
    }

    /// An input's bytes: none if it is absent. Up to eight are held in the attribute itself.
    pub fn bytes(&self, id: u16) -> Result<Vec<u8>> {
        let Attribute { data, len, .. } = self.find(id).unwrap_or_default();
        if let Some(inline) = data.as_bytes().get(..len.into()) {
            return Ok(inline.to_vec());
        }
        let mut bytes = vec![0; len.into()];
        self.room(id)?.read(0, &mut bytes);
        Ok(bytes)
    }

    /// An input: zero if it is absent.
    pub fn value<T: FromBytes + IntoBytes>(&self, id: u16) -> Result<T> {
        self.bytes(id).map(|bytes| zero_extended(&bytes))
    }

    pub fn optional_handle(&self, id: u16) -> Option<u32> {
        self.find(id).map(|attribute| attribute.data.try_into().unwrap_or(u32::MAX))
    }

    pub fn handle(&self, id: u16) -> u32 {
        self.optional_handle(id).unwrap_or(u32::MAX)
    }

    pub fn descriptor(&self, id: u16) -> Option<RawFd> {
        self.find(id).map(|attribute| attribute.data as RawFd)
    }

    pub fn set_handle(&mut self, id: u16, handle: u32) {
        self.update(id, |attribute| attribute.data = handle.into());
    }

    /// The memory that an attribute points at: none if it is absent.
    pub fn room(&self, id: u16) -> Result<Span> {
        let Attribute { data, len, .. } = self.find(id).unwrap_or_default();
        self.caller.buffer(data, len.into()).ok_or(EFAULT)
    }

    /// Says that an output has been written.
    pub fn mark_valid(&mut self, id: u16) {
        self.update(id, |attribute| attribute.flags |= VALID_OUTPUT);
    }

    pub fn reply(&mut self, id: u16, value: &(impl IntoBytes + Immutable + ?Sized)) -> Result {
        fill(self.room(id)?, value.as_bytes());
        self.mark_valid(id);
        Ok(())
    }

    /// Each attribute's ID with the bytes that it brings.
    pub fn describe(&self) -> Vec<(u16, Vec<u8>)> {
        let contents = |attribute: Attribute| match self.use_of(attribute.attr_id) {
            Some(Use::In(_)) => self.bytes(attribute.attr_id).unwrap_or_default(),
            Some(Use::Handle) => attribute.data.as_bytes().to_vec(),
            Some(Use::Out(_)) | None => Vec::new(),
        };
        self.all().map(|attribute| (attribute.attr_id, contents(attribute))).collect()
    }
}
