//! An open adapter, its port and its GIDs.

use std::fmt;
use std::net::Ipv6Addr;
use std::sync::Arc;

use super::events::AsyncEvents;
use crate::abi::capabilities::{Chip, WqeMode};
use crate::abi::qp_state::Mtu;
use crate::error::{Error, Result};
use crate::kernel::discovery::{GidEntry, SysfsDevice};
use crate::queue::size::Limits;
use crate::resource::context::{self, PORT};

/// An open adapter. Clones share it, and it closes when they and all its objects are gone.
///
/// ```
/// # let context = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?;
/// println!("{} is a {:?}, at {}", context.name(), context.chip(), context.routable_gid()?.gid);
/// assert!(context.port()?.active && context.limits().queue_depth >= 1024);
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias("ibv_context", "ibv_close_device"))]
pub struct Context(Arc<Shared>);

struct Shared {
    resources: Arc<context::Context>,
    events: AsyncEvents,
    sysfs: SysfsDevice,
}

/// The state of the adapter's one port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_port_attr")]
pub struct Port {
    /// Whether the link is up and carries traffic.
    pub active: bool,
    /// The largest RoCE MTU that fits the Ethernet interface's.
    #[doc(alias = "active_mtu")]
    pub mtu: Mtu,
}

impl Context {
    pub(super) fn open(sysfs: SysfsDevice) -> Result<Self> {
        let (resources, async_fd) = context::Context::open(sysfs.open()?, sysfs.driver_abi)?;
        Ok(Self(Arc::new(Shared { resources, events: AsyncEvents::new(async_fd)?, sysfs })))
    }

    pub(crate) fn resources(&self) -> &Arc<context::Context> {
        &self.0.resources
    }

    #[doc(hidden)]
    pub fn sysfs(&self) -> &SysfsDevice {
        &self.0.sysfs
    }

    /// The adapter's name, such as `bnxt_re0`.
    #[doc(alias = "ibv_get_device_name")]
    pub fn name(&self) -> &str {
        &self.0.sysfs.name
    }

    /// The adapter's generation.
    pub fn chip(&self) -> Chip {
        self.resources().sizer.capabilities.chip
    }

    /// The WQE mode that the kernel chose.
    pub fn wqe_mode(&self) -> WqeMode {
        self.resources().sizer.capabilities.wqe_mode
    }

    /// The most that queues can be asked to hold.
    #[doc(alias = "ibv_query_device")]
    pub fn limits(&self) -> Limits {
        self.resources().sizer.limits
    }

    /// Events of the adapter and its objects that belong to no request.
    pub fn async_events(&self) -> &AsyncEvents {
        &self.0.events
    }

    /// The port as it is now.
    #[doc(alias = "ibv_query_port")]
    pub fn port(&self) -> Result<Port> {
        const ACTIVE: u8 = 4;
        let port = self.resources().uverbs.query_port(PORT)?.base;
        let mtu = Mtu::from_kernel(port.active_mtu).ok_or_else(|| {
            Error::device("query_port", format!("MTU code {} is unknown", port.active_mtu))
        })?;
        Ok(Port { active: port.state == ACTIVE, mtu })
    }

    /// The entries of the port's GID table that are in use.
    #[doc(alias("ibv_query_gid", "ibv_query_gid_table"))]
    pub fn gids(&self) -> Result<Vec<GidEntry>> {
        Ok(self.read_gids()?.collect())
    }

    /// The GIDs that are in use, read one at a time: the whole table is hundreds of files.
    pub(super) fn read_gids(&self) -> Result<impl Iterator<Item = GidEntry>> {
        let table_length = self.resources().uverbs.query_port(PORT)?.base.gid_tbl_len;
        Ok(self.0.sysfs.gids(PORT, table_length))
    }

    /// The RoCE v2 GID that most peers can reach: IPv4 before IPv6, and loopback and link-local
    /// addresses only if there is no other.
    pub fn routable_gid(&self) -> Result<GidEntry> {
        let candidates = self.read_gids()?.filter(|entry| entry.roce_v2);
        candidates.min_by_key(|entry| reach(entry.gid)).ok_or_else(|| {
            Error::invalid(
                "query_gid",
                "the port has no RoCE v2 GID; give its interface an address",
            )
        })
    }
}

/// Lower reaches further.
fn reach(gid: Ipv6Addr) -> impl Ord {
    match gid.to_ipv4_mapped() {
        Some(v4) => (v4.is_link_local(), v4.is_loopback(), false),
        None => (gid.is_unicast_link_local(), gid.is_loopback(), true),
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.name()).finish()
    }
}
