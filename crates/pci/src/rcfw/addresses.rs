//! The GID table, and address handles.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use anyhow::{Context, Result};
use bnxt_re_nic::Nic;
use bnxt_re_nic::wire::Route;

use super::layouts::{AddGid, CreateAh, DeleteGid};

pub const MAX_GIDS: u16 = 128;
pub const FLOW_LABEL_MASK: u32 = 0xf_ffff;

/// The port's addresses, by firmware's index. RoCE v1 and v2 share an entry.
#[derive(Default)]
pub struct Gids(BTreeMap<u16, Ipv6Addr>);

impl Gids {
    pub(super) fn add(&mut self, AddGid { gid }: AddGid) -> Result<u32> {
        let index = (0..MAX_GIDS).find(|index| !self.0.contains_key(index));
        let index = index.with_context(|| format!("all {MAX_GIDS} GIDs are in use"))?;
        self.0.insert(index, u128::from_le_bytes(gid).into());
        Ok(index.into())
    }

    pub(super) fn delete(&mut self, DeleteGid { gid_index }: DeleteGid) -> Result<()> {
        self.get(gid_index)?;
        self.0.remove(&gid_index);
        Ok(())
    }

    pub(super) fn get(&self, index: u16) -> Result<Ipv6Addr> {
        self.0.get(&index).copied().with_context(|| format!("there is no GID {index}"))
    }

    pub fn contains(&self, gid: Ipv6Addr) -> bool {
        self.0.values().any(|&own| own == gid)
    }
}

pub fn create_ah(nic: &mut Nic, gids: &Gids, command: CreateAh) -> Result<u32> {
    let route = Route {
        source: gids.get(command.sgid_index)?,
        destination: command.dgid.into(),
        destination_mac: command.dest_mac,
        traffic_class: command.traffic_class,
        flow_label: command.dest_vlan_id_flow_label & FLOW_LABEL_MASK,
        hop_limit: command.hop_limit,
    };
    Ok(nic.create_ah(command.pd_id, route)?)
}
