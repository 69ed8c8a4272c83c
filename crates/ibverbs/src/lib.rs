//! libibverbs' structs and constants, under their C names, and the way to its functions.
#![expect(unsafe_code, reason = "all of this crate faces C")]
#![expect(missing_docs, reason = "rdma-core names and documents these")]

/// Declares `repr(C)` structs that a test holds against the installed headers.
///
/// One marked `prefix` may be longer in C. Fields from `newer` on may be missing in old headers.
macro_rules! c_structs {
    ($($(#[$meta:meta])* $whole:ident $name:ident {
        $($field:ident: $type:ty,)* $(; newer $($new:ident: $new_type:ty,)*)?
    })*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type,)* $($(pub $new: $new_type,)*)? }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: every field is an integer, a raw pointer or an optional function.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub const LAYOUTS: &[super::tests::Layout] = &[$(super::tests::Layout {
            name: stringify!($name),
            size: if matches!(stringify!($whole).as_bytes(), b"prefix") { None } else { Some(size_of::<$name>()) },
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),)*],
        }),*];
    };
}

/// Declares constants that the same test holds against the headers.
macro_rules! c_constants {
    ($($name:ident = $value:expr;)*) => {
        $(pub const $name: u32 = $value;)*

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

mod attributes;
pub mod library;
mod objects;
pub mod private;
mod requests;
pub mod sanitizers;
#[cfg(test)]
mod tests;

#[allow(ambiguous_glob_reexports, reason = "each has its own tables for the test")]
pub use attributes::*;
pub use objects::*;
pub use requests::*;
