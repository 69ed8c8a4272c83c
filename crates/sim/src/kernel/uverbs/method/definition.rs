//! How a method is described, and what the descriptions share.

use bnxt_re::abi::ioctl::{Method, invoke_write};

use crate::kernel::errno::Result;
use crate::kernel::udata::Udata;
use crate::kernel::uverbs::attributes::{Attributes, Spec, Use};
use crate::kernel::uverbs::session::Session;

pub const NEEDED: bool = true;
pub const OPTIONAL: bool = false;
pub const IN_32: Use = Use::In(size_of::<u32>());
pub const IN_64: Use = Use::In(size_of::<u64>());
pub const OUT_32: Use = Use::Out(size_of::<u32>());
pub const OUT_64: Use = Use::Out(size_of::<u64>());
pub const DRIVER_IN: Spec = (invoke_write::DRIVER_IN, Use::In(0), OPTIONAL);
pub const DRIVER_OUT: Spec = (invoke_write::DRIVER_OUT, Use::Out(0), OPTIONAL);

/// The objects of the uverbs core.
pub mod object {
    pub const DEVICE: u16 = 0;
    pub const PD: u16 = 1;
    pub const CQ: u16 = 3;
    pub const QP: u16 = 4;
    pub const SRQ: u16 = 5;
    pub const AH: u16 = 6;
    pub const MR: u16 = 7;
    pub const FLOW: u16 = 9;
    pub const ASYNC_EVENT: u16 = 16;
}

type Handler = fn(&mut Session, &mut Attributes) -> Result;

/// One method: its name, what it takes and what it does.
pub struct Definition {
    pub name: Method,
    pub attributes: &'static [Spec],
    pub run: Handler,
}

impl Definition {
    pub const fn new(object: u16, method: u16, attributes: &'static [Spec], run: Handler) -> Self {
        Self::named(Method { object, method }, attributes, run)
    }

    pub const fn named(name: Method, attributes: &'static [Spec], run: Handler) -> Self {
        Self { name, attributes, run }
    }
}

/// Runs `verb` with the driver's part of a method's input and output.
pub fn with_udata<T>(
    session: &mut Session,
    attributes: &mut Attributes,
    verb: impl FnOnce(&mut Session, &Udata) -> Result<T>,
) -> Result<T> {
    let (input, output) = (attributes.bytes(DRIVER_IN.0)?, attributes.room(DRIVER_OUT.0)?);
    let strict = session.release().strict_udata;
    let result = verb(session, &Udata { input: &input, output, strict })?;
    attributes.mark_valid(DRIVER_OUT.0);
    Ok(result)
}
