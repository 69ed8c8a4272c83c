//! The framing of netlink: messages and their attributes.

use std::iter;

use zerocopy::{FromBytes, Immutable, IntoBytes};

const ALIGNMENT: usize = 4;
const ATTRIBUTE_HEADER_BYTES: usize = size_of::<libc::nlattr>();

/// `struct nlmsghdr`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub length: u32,
    pub kind: u16,
    pub flags: u16,
    pub sequence: u32,
    pub port: u32,
}

impl Header {
    /// The message with this header, whatever length it gives, and `body`.
    pub fn with(self, body: &[u8]) -> Vec<u8> {
        let length = (size_of::<Self>() + body.len()) as u32;
        [Self { length, ..self }.as_bytes(), body].concat()
    }
}

/// The header and the body of each message in a datagram.
pub fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    iter::from_fn(move || {
        let (header, _) = Header::read_from_prefix(bytes).ok()?;
        Some((header, take(&mut bytes, size_of::<Header>(), header.length as usize)?))
    })
}

/// The value of the first attribute of this kind.
pub fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([length, kind], _) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        let value = take(&mut attributes, ATTRIBUTE_HEADER_BYTES, length.into())?;
        if kind == wanted {
            return Some(value);
        }
    }
}

/// The value of an attribute that has a fixed size.
pub fn find_value<T: FromBytes>(attributes: &[u8], wanted: u16) -> Option<T> {
    T::read_from_bytes(find(attributes, wanted)?).ok()
}

/// The value of an attribute that is a C string.
pub fn find_text(attributes: &[u8], wanted: u16) -> Option<String> {
    let text = find(attributes, wanted)?.split(|&byte| byte == 0).next()?;
    Some(String::from_utf8_lossy(text).into())
}

/// Takes a record of `length` bytes and its padding off `bytes`, and gives what follows its header.
fn take<'a>(bytes: &mut &'a [u8], header: usize, length: usize) -> Option<&'a [u8]> {
    let body = bytes.get(header..length)?;
    *bytes = bytes.get(length.next_multiple_of(ALIGNMENT)..).unwrap_or_default();
    Some(body)
}

/// A list of attributes that is being written.
#[derive(Default)]
pub struct Attributes(pub Vec<u8>);

impl Attributes {
    pub fn add(mut self, kind: u16, value: &(impl IntoBytes + Immutable + ?Sized)) -> Self {
        let length = (ATTRIBUTE_HEADER_BYTES + size_of_val(value)) as u16;
        self.0.extend([length, kind].as_bytes().iter().chain(value.as_bytes()));
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0);
        self
    }

    pub fn add_text(self, kind: u16, text: &str) -> Self {
        self.add(kind, format!("{text}\0").as_bytes())
    }

    pub fn add_nested(self, kind: u16, inner: Self) -> Self {
        self.add(kind, &inner.0[..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_are_found_past_padding_and_not_in_a_record_that_is_cut_short() {
        let attributes = Attributes::default().add_text(3, "eth0").add(4, &1500u32).0;
        assert_eq!(find_text(&attributes, 3).as_deref(), Some("eth0"));
        assert_eq!(find_value(&attributes, 4), Some(1500u32));
        assert_eq!(find(&attributes[..attributes.len() - 1], 4), None);
        assert_eq!(find(&[0; 8], 4), None);
    }
}
