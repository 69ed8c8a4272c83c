//! Structures of which only some fields matter here, declared by their offsets.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A structure that the guest writes or reads. Its fields are little-endian.
pub trait Layout: Sized {
    /// Takes the fields from `bytes`. One that lies beyond them is zero, as an older driver meant.
    fn parse(bytes: &[u8]) -> Self;

    /// Writes the fields that fit in `bytes`, and leaves the rest of it alone.
    fn emit(&self, bytes: &mut [u8]);

    /// The structure as an entry of `N` bytes.
    fn to_bytes<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        self.emit(&mut bytes);
        bytes
    }
}

pub fn get<T: FromBytes>(bytes: &[u8], offset: usize) -> T {
    let field = bytes.get(offset..).and_then(|rest| T::read_from_prefix(rest).ok());
    field.map_or_else(T::new_zeroed, |(value, _)| value)
}

pub fn put<T: IntoBytes + Immutable>(bytes: &mut [u8], offset: usize, value: &T) {
    _ = bytes.get_mut(offset..).map(|rest| value.write_to_prefix(rest));
}

/// Declares structs whose fields are written `OFFSET => NAME: TYPE`.
macro_rules! layouts {
    ($($(#[$doc:meta])* struct $name:ident {
        $($(#[$field_doc:meta])* $offset:literal => $field:ident: $type:ty,)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl $crate::layout::Layout for $name {
            fn parse(bytes: &[u8]) -> Self {
                Self { $($field: $crate::layout::get(bytes, $offset),)* }
            }

            fn emit(&self, bytes: &mut [u8]) {
                $($crate::layout::put(bytes, $offset, &self.$field);)*
            }
        }
    )*};
}
pub(crate) use layouts;
