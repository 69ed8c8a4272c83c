//! Lays out one uverbs ioctl.

use std::marker::PhantomData;

use zerocopy::{FromBytes, IntoBytes};

use crate::abi::ioctl::{self, Attribute, Header, Method};

const MAX_ATTRIBUTES: usize = 9;

#[repr(C)]
#[derive(Default, FromBytes, IntoBytes)]
struct Request {
    header: Header,
    attributes: [Attribute; MAX_ATTRIBUTES],
}

/// A method call that borrows its inputs and outputs until it is made.
pub struct Call<'a> {
    request: Request,
    borrows: PhantomData<&'a mut [u8]>,
}

impl<'a> Call<'a> {
    pub fn new(Method { object, method }: Method) -> Self {
        let header = Header { object_id: object, method_id: method, ..Header::default() };
        Self { request: Request { header, ..Request::default() }, borrows: PhantomData }
    }

    fn attribute(mut self, attr_id: u16, len: usize, data: u64) -> Self {
        let Request { header, attributes } = &mut self.request;
        let len = len.try_into().expect("commands are short");
        attributes[usize::from(header.num_attrs)] =
            Attribute { attr_id, len, flags: ioctl::MANDATORY, reserved: 0, data };
        header.num_attrs += 1;
        self
    }

    /// The object that the call creates. It must be the first attribute.
    pub fn creates(self, id: u16) -> Self {
        self.attribute(id, 0, 0)
    }

    pub fn object(self, id: u16, handle: u32) -> Self {
        self.attribute(id, 0, handle.into())
    }

    pub fn constant(self, id: u16, value: u64) -> Self {
        self.attribute(id, size_of::<u64>(), value)
    }

    /// An input, unless it is empty.
    pub fn input(self, id: u16, bytes: &'a [u8]) -> Self {
        let mut data = 0u64;
        match data.as_mut_bytes().get_mut(..bytes.len()) {
            Some([]) => return self,
            Some(in_place) => in_place.copy_from_slice(bytes),
            None => data = bytes.as_ptr().expose_provenance() as u64,
        }
        self.attribute(id, bytes.len(), data)
    }

    /// An output, unless it is empty.
    pub fn output(self, id: u16, bytes: &'a mut [u8]) -> Self {
        match bytes.len() {
            0 => self,
            len => self.attribute(id, len, bytes.as_mut_ptr().expose_provenance() as u64),
        }
    }

    /// The ioctl's argument, whose attributes point at what `self` borrows.
    pub(super) fn argument(&mut self, driver_id: u32) -> &mut [u8] {
        let header = &mut self.request.header;
        let length = size_of::<Header>() + usize::from(header.num_attrs) * size_of::<Attribute>();
        header.length = length as u16;
        header.driver_id = driver_id;
        &mut self.request.as_mut_bytes()[..length]
    }

    /// The handle of what the call has created.
    pub(super) fn created(&self) -> u32 {
        self.request.attributes[0].data as u32
    }
}
