//! Finds devices and their GIDs in sysfs.

use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use super::boundary::{DeviceFile, Host};
use crate::abi::uverbs;
use crate::error::{Error, Result};

const VERBS_CLASS: &str = "class/infiniband_verbs";
const BROADCOM: &str = "v000014E4";

/// An RDMA device of any driver.
#[derive(Clone)]
pub struct SysfsDevice {
    pub host: Arc<dyn Host>,
    /// Its name, such as `bnxt_re0`.
    pub name: String,
    /// Its node in `/dev/infiniband`, such as `uverbs0`.
    pub node: String,
    pub driver_abi: u32,
}

/// An entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("ibv_gid_entry", "ibv_gid"))]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u8,
    /// The GID. An IPv4 address appears in its mapped form.
    pub gid: Ipv6Addr,
    /// Whether it is for RoCE v2, which routers forward, or for v1.
    pub roce_v2: bool,
    /// The network interface that has the address.
    pub interface: Option<String>,
}

/// The devices in order of name. A kernel without RDMA has none.
pub fn devices(host: &Arc<dyn Host>) -> Result<Vec<SysfsDevice>> {
    const VERB: &str = "list_devices";
    let nodes = match host.list_sysfs(VERBS_CLASS) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        nodes => nodes.map_err(Error::kernel(VERB))?,
    };
    let read = |path: &str| read_line(&**host, &format!("{VERBS_CLASS}/{path}"));
    let mut devices: Vec<_> = nodes
        .into_iter()
        .filter(|node| node.starts_with("uverbs"))
        // A device may go away while it is being read.
        .filter_map(|node| {
            let name = read(&format!("{node}/ibdev"))?;
            let driver_abi = read(&format!("{node}/abi_version"))?.parse().ok()?;
            Some(SysfsDevice { host: host.clone(), name, node, driver_abi })
        })
        .collect();
    let abi = read("abi_version").unwrap_or_default();
    if !devices.is_empty() && abi.parse() != Ok(uverbs::ABI_VERSION) {
        let reason = format!("the kernel's uverbs ABI is `{abi}`; only 6 is known");
        return Err(Error::unsupported(VERB, reason));
    }
    devices.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));
    Ok(devices)
}

fn read_line(host: &dyn Host, path: &str) -> Option<String> {
    Some(host.read_sysfs(path).ok()?.trim_end().to_owned())
}

impl SysfsDevice {
    pub fn attribute(&self, path: &str) -> Option<String> {
        read_line(&*self.host, &format!("class/infiniband/{}/{path}", self.name))
    }

    /// udev renames devices, so the name alone does not tell.
    pub fn is_bnxt_re(&self) -> bool {
        match self.attribute("device/modalias") {
            _ if self.has_other_driver() => false,
            Some(alias) if alias.starts_with("pci:") => alias["pci:".len()..].starts_with(BROADCOM),
            Some(alias) if alias.starts_with("auxiliary:bnxt_en.") => true,
            _ => self.name.starts_with("bnxt_re"),
        }
    }

    /// Whether sysfs shows that another driver has it, as Broadcom's own bng_re may.
    pub fn has_other_driver(&self) -> bool {
        let uevent = self.attribute("device/uevent").unwrap_or_default();
        match uevent.lines().find_map(|line| line.strip_prefix("DRIVER=")) {
            Some(driver) => !driver.starts_with("bnxt_"),
            None => self.name.starts_with("bng_re"),
        }
    }

    pub fn guid(&self) -> Option<u64> {
        u64::from_str_radix(&self.attribute("node_guid")?.replace(':', ""), 16).ok()
    }

    pub fn open(&self) -> Result<Box<dyn DeviceFile>> {
        self.host.open(&self.node).map_err(Error::kernel("open_device"))
    }

    /// The entries in use, among the first `table_length`.
    pub fn gids(&self, port: u8, table_length: u32) -> impl Iterator<Item = GidEntry> {
        let entry = move |index: u8| {
            let read = |directory| self.attribute(&format!("ports/{port}/{directory}/{index}"));
            let gid = read("gids")?.parse().ok().filter(|gid: &Ipv6Addr| !gid.is_unspecified())?;
            let roce_v2 = read("gid_attrs/types")? == "RoCE v2";
            Some(GidEntry { index, gid, roce_v2, interface: read("gid_attrs/ndevs") })
        };
        (0..=u8::MAX).take(table_length as usize).filter_map(entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A machine whose one device has this `uevent`, and Broadcom's PCI id.
    struct Machine(&'static str);

    impl Host for Machine {
        fn read_sysfs(&self, path: &str) -> io::Result<String> {
            Ok(if path.ends_with("uevent") { self.0 } else { "pci:v000014E4d00001780" }.into())
        }

        fn list_sysfs(&self, _: &str) -> io::Result<Vec<String>> {
            Err(io::ErrorKind::NotFound.into())
        }

        fn open(&self, _: &str) -> io::Result<Box<dyn DeviceFile>> {
            Err(io::ErrorKind::NotFound.into())
        }
    }

    #[test]
    fn a_broadcom_device_of_another_driver_is_not_ours() {
        for (name, uevent, ours) in [
            ("rocep1s0", "DRIVER=bnxt_en\nPCI_CLASS=20000\n", true),
            ("rocep1s0", "DRIVER=bng_en\nPCI_CLASS=20000\n", false),
            ("rocep1s0", "", true),
            ("bng_re0", "", false),
        ] {
            let (host, node) = (Arc::new(Machine(uevent)), "uverbs0".into());
            let device = SysfsDevice { host, name: name.into(), node, driver_abi: 1 };
            assert_eq!(device.is_bnxt_re(), ours, "{name} with {uevent:?}");
        }
    }
}
