//! The methods that come by `ioctl`.

mod device;
mod pages;
mod queues;

use bnxt_re::abi::ioctl::{
    Attribute, DRIVER_BNXT_RE, DRIVER_NAMESPACE, Header, Method, invoke_write,
};
use zerocopy::FromBytes;

use super::attributes::{Attributes, Spec, Use};
use super::command::DriverData;
use super::{EINVAL, EPROTONOSUPPORT, Result, Session, require};
use crate::log::Traced;
use crate::memory::page_size;
use crate::model::Linux;

const NEEDED: bool = true;
const OPTIONAL: bool = false;
const IN_32: Use = Use::In(size_of::<u32>());
const IN_64: Use = Use::In(size_of::<u64>());
const OUT_32: Use = Use::Out(size_of::<u32>());
const OUT_64: Use = Use::Out(size_of::<u64>());
const DRIVER_IN: Spec = (invoke_write::DRIVER_IN, Use::In(0), OPTIONAL);
const DRIVER_OUT: Spec = (invoke_write::DRIVER_OUT, Use::Out(0), OPTIONAL);

/// The objects of the uverbs core.
mod object {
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

/// One method: its name, what it takes and what it does.
struct Definition {
    name: Method,
    /// The oldest kernel that has it.
    since: Linux,
    attributes: &'static [Spec],
    run: fn(&mut Session, &mut Attributes) -> Result,
}

impl Definition {
    const fn new(
        object: u16,
        method: u16,
        attributes: &'static [Spec],
        run: fn(&mut Session, &mut Attributes) -> Result,
    ) -> Self {
        Self::named(Method { object, method }, attributes, run)
    }

    const fn named(
        name: Method,
        attributes: &'static [Spec],
        run: fn(&mut Session, &mut Attributes) -> Result,
    ) -> Self {
        let since = if name.object < DRIVER_NAMESPACE { Linux::V5_10 } else { Linux::V6_11 };
        Self { name, since, attributes, run }
    }
}

impl Session<'_> {
    pub(super) fn ioctl(&mut self, request: &mut [u8]) -> Result {
        let (header, _) = Header::read_from_prefix(request).map_err(|_| EINVAL)?;
        let length = size_of::<Header>() + usize::from(header.num_attrs) * size_of::<Attribute>();
        require(usize::from(header.length) == length && length <= page_size(), EINVAL)?;
        require(header.reserved1 == 0 && header.reserved2 == 0, EPROTONOSUPPORT)?;
        require(header.driver_id == DRIVER_BNXT_RE, EINVAL)?;
        let name = Method { object: header.object_id, method: header.method_id };
        let mut definitions =
            [device::METHODS, queues::METHODS, pages::METHODS].into_iter().flatten();
        let definition =
            definitions.find(|known| known.name == name && known.since <= self.driver.model.linux);
        let definition = definition.ok_or(EPROTONOSUPPORT)?;
        let list = request.get_mut(size_of::<Header>()..length).ok_or(EINVAL)?;
        let mut attributes = Attributes::new(list, definition.attributes, self.caller)?;
        if name != invoke_write::METHOD {
            let Method { object, method } = name;
            self.nic.resources.log.trace(|| Traced::Method {
                object,
                method,
                attributes: attributes.describe(),
            });
        }
        if name != invoke_write::METHOD && name != device::GET_CONTEXT {
            self.require_context()?;
        }
        (definition.run)(self, &mut attributes)
    }
}

/// Runs `verb` with the driver's part of a method's input and output.
fn with_driver_data<T>(
    attributes: &mut Attributes,
    verb: impl FnOnce(&DriverData) -> Result<T>,
) -> Result<T> {
    let input = attributes.bytes(DRIVER_IN.0)?;
    let result = verb(&DriverData { input: &input, output: attributes.room(DRIVER_OUT.0)? })?;
    attributes.mark_valid(DRIVER_OUT.0);
    Ok(result)
}
