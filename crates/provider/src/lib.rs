//! The bnxt-re data path as a provider for libibverbs, in place of rdma-core's own.
//!
//! It exports no verb, and registers itself when it is loaded. Every `unsafe extern "C"` function
//! here is a verb, and relies on what the verbs manual pages ask of its arguments.
#![expect(unsafe_code, reason = "all of this crate faces C")]

/// A function's address, for a table that C calls through.
macro_rules! function {
    ($function:expr) => {
        ($function as *const ()).expose_provenance()
    };
}

/// Copies fields of the same names, widening them where the types differ.
macro_rules! copy_fields {
    ($from:expr => $to:expr; $($field:ident)*) => {
        $($to.$field = $from.$field as _;)*
    };
}

mod address;
mod allocator;
mod builder;
mod context;
mod cq;
mod cq_ex;
mod decode;
mod domain;
mod driver;
mod flow;
mod libibverbs;
mod memory;
mod objects;
mod poll;
mod post;
mod qp;
mod qp_attr;
mod query;
mod report;
mod srq;
mod translate;
mod warnings;

use bnxt_re_ibverbs as c;
