//! The methods that come by `ioctl`.

mod definition;
mod device;
mod driver;
mod queues;

use bnxt_re::abi::ioctl::{Attribute, DRIVER_BNXT_RE, Header, Method, invoke_write, reg_dmabuf_mr};
use zerocopy::FromBytes;

use super::attributes::Attributes;
use super::session::Session;
use crate::kernel::errno::{EINVAL, EPROTONOSUPPORT, Result, require};
use crate::log::Traced;
use crate::memory::page_size;

/// Takes a request as `RDMA_VERBS_IOCTL` brings it: a header, and then attributes.
pub fn ioctl(session: &mut Session, request: &mut [u8]) -> Result {
    let (header, _) = Header::read_from_prefix(request).map_err(|_| EINVAL)?;
    let length = size_of::<Header>() + usize::from(header.num_attrs) * size_of::<Attribute>();
    require(usize::from(header.length) == length && length <= page_size(), EINVAL)?;
    require(header.reserved1 == 0 && header.reserved2 == 0, EPROTONOSUPPORT)?;
    require(header.driver_id == DRIVER_BNXT_RE, EINVAL)?;
    let name = Method { object: header.object_id, method: header.method_id };
    let release = session.release();
    require(name != reg_dmabuf_mr::METHOD || release.dmabuf_method, EPROTONOSUPPORT)?;
    let drivers_own = if release.driver_methods { driver::METHODS } else { &[] };
    let mut definitions = [device::METHODS, queues::METHODS, drivers_own].into_iter().flatten();
    let definition = definitions.find(|known| known.name == name).ok_or(EPROTONOSUPPORT)?;
    let list = request.get_mut(size_of::<Header>()..length).ok_or(EINVAL)?;
    let mut attributes = Attributes::new(list, definition.attributes, session.call.caller)?;
    if name != invoke_write::METHOD {
        let Method { object, method } = name;
        session.call.driver.log.trace(|| Traced::Method {
            object,
            method,
            attributes: attributes.describe(),
        });
    }
    if name != invoke_write::METHOD && name != device::GET_CONTEXT {
        session.require_context()?;
    }
    (definition.run)(session, &mut attributes)
}
