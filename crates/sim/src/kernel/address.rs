//! Address vectors and address handles.

use std::net::Ipv6Addr;

use bnxt_re::abi::driver::AH_ID_OFFSET;
use bnxt_re::abi::uverbs::{AhAttr, CreateAh, QpDest};

use super::objects::{Kind, Object};
use super::{EINVAL, ENETUNREACH, ENODATA, Result, Session, require};
use crate::model::PORT;
use crate::nic::AddressHandle;
use crate::wire::{Route, is_ipv4};

impl Session<'_> {
    /// Every unicast address counts as a neighbour, since the fabric goes by QP number alone.
    pub(super) fn resolve(&self, vector: &QpDest) -> Result<Route> {
        require(vector.port_num == PORT && vector.is_global != 0, EINVAL)?;
        let source = self.driver.gids.get(usize::from(vector.sgid_index)).ok_or(ENODATA)?.address;
        let destination = Ipv6Addr::from(vector.dgid);
        require(is_ipv4(source) == is_ipv4(destination), EINVAL)?;
        require(!destination.to_canonical().is_unspecified(), ENETUNREACH)?;
        let route = Route::between(source, destination);
        Ok(Route { traffic_class: vector.traffic_class, flow_label: vector.flow_label, ..route })
    }

    pub(super) fn create_address_handle(&mut self, request: &CreateAh) -> Result<u32> {
        let AhAttr { dgid, flow_label, sgid_index, traffic_class, is_global, port_num, .. } =
            request.attr;
        require(port_num == PORT, EINVAL)?;
        let pd = self.context.objects.id(request.pd_handle, Kind::Pd)?;
        let vector = QpDest {
            dgid,
            flow_label,
            sgid_index,
            traffic_class,
            is_global,
            port_num,
            ..QpDest::default()
        };
        let route = self.resolve(&vector)?;
        let id = self.new_id(self.nic.resources.address_handles.len())?;
        self.context.shared_page.as_ref().ok_or(EINVAL)?.write(AH_ID_OFFSET, &id.to_ne_bytes())?;
        self.nic.resources.address_handles.insert(id, AddressHandle { pd, route });
        Ok(self.context.objects.insert(Object::new(Kind::AddressHandle, id, [request.pd_handle])))
    }
}
