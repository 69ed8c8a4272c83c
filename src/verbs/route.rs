//! The way to a peer, and address handles for datagrams.

use std::net::Ipv6Addr;

use super::context::Context;
use super::domain::ProtectionDomain;
use crate::abi::hardware::MAX_20_BITS;
use crate::abi::uverbs::{AhAttr, QpDest};
use crate::error::{Error, Result, within};
use crate::kernel::object::Object;
use crate::resource::context::PORT;

/// The addresses and IP header fields of packets to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("ibv_ah_attr", "ibv_global_route"))]
pub struct Route {
    /// The peer's GID.
    #[doc(alias = "dgid")]
    pub destination: Ipv6Addr,
    /// The [index](crate::GidEntry::index) of the local GID.
    #[doc(alias = "sgid_index")]
    pub source_index: u8,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// The VLAN priority, up to 7.
    #[doc(alias = "sl")]
    pub service_level: u8,
    /// The time to live.
    pub hop_limit: u8,
    /// The flow label, of 20 bits.
    pub flow_label: u32,
}

impl Route {
    /// A route with the default class and a hop limit of 64.
    pub fn new(destination: Ipv6Addr, source_index: u8) -> Self {
        Self {
            destination,
            source_index,
            traffic_class: 0,
            service_level: 0,
            hop_limit: 64,
            flow_label: 0,
        }
    }

    pub(super) fn to_kernel(self) -> QpDest {
        QpDest {
            dgid: self.destination.octets(),
            flow_label: self.flow_label,
            sgid_index: self.source_index,
            hop_limit: self.hop_limit,
            traffic_class: self.traffic_class,
            sl: self.service_level,
            is_global: 1,
            port_num: PORT,
            ..QpDest::default()
        }
    }

    pub(super) fn from_kernel(dest: &QpDest) -> Self {
        Self {
            destination: dest.dgid.into(),
            source_index: dest.sgid_index,
            traffic_class: dest.traffic_class,
            service_level: dest.sl,
            hop_limit: dest.hop_limit,
            flow_label: dest.flow_label,
        }
    }

    pub(super) fn check(&self, verb: &'static str) -> Result<()> {
        within(verb, "service_level", self.service_level, 0..=7)?;
        within(verb, "flow_label", self.flow_label, 0..=MAX_20_BITS)
    }
}

impl Context {
    /// A route to `destination` from the local GID that suits it: of the same IP version, and with
    /// the longest prefix in common.
    pub fn route_to(&self, destination: Ipv6Addr) -> Result<Route> {
        let is_ipv4 = |gid: Ipv6Addr| gid.to_ipv4_mapped().is_some();
        let source = self
            .read_gids()?
            .filter(|entry| entry.roce_v2 && is_ipv4(entry.gid) == is_ipv4(destination))
            .min_by_key(|entry| entry.gid.to_bits() ^ destination.to_bits());
        source.map(|source| Route::new(destination, source.index)).ok_or_else(|| {
            let reason = format!("the port has no RoCE v2 GID of the IP version of {destination}");
            Error::invalid("query_gid", reason)
        })
    }
}

/// A route that the adapter has learnt, for datagrams. Keep it until their sends have completed.
///
/// ```
/// # use bnxt_re::Request;
/// # let context = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?;
/// # let (pd, gid, qp_number, qkey) = (context.alloc_pd()?, context.routable_gid()?.gid, 5, 7);
/// let mut route = context.route_to(gid)?;
/// route.traffic_class = 104;
/// let handle = pd.create_ah(&route)?;
/// let request = Request::datagram(b"hello", &handle, qp_number, qkey);
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[doc(alias("ibv_ah", "ah", "ibv_destroy_ah"))]
pub struct AddressHandle {
    pub(super) id: u32,
    _object: Object,
    _pd: ProtectionDomain,
}

impl ProtectionDomain {
    /// Makes an address handle, for datagrams that take `route`.
    #[doc(alias = "ibv_create_ah")]
    pub fn create_ah(&self, route: &Route) -> Result<AddressHandle> {
        route.check("create_ah")?;
        let attr = AhAttr::from(route.to_kernel());
        let (object, id) = self.context().resources().create_ah(&self.object, attr)?;
        Ok(AddressHandle { id, _object: object, _pd: self.clone() })
    }
}

impl std::fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("AddressHandle").field(&self.id).finish()
    }
}
