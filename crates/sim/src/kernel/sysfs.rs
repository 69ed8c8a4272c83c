//! The device's files below `/sys`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::Ipv6Addr;

use bnxt_re::abi::{rdma_cm, uverbs};

use super::driver::Driver;
use super::errno::{EINVAL, ENOENT, Result};
use crate::model::{DESCRIPTION, FIRMWARE, GID_TABLE_LENGTH, PORT, VENDOR};

/// The device's node in `/dev/infiniband`.
pub const NODE: &str = "uverbs0";
const DEVICE_NUMBER: &str = "231:192";
const RDMA_CM_NUMBER: &str = "10:58";

/// The contents of each file, by path.
#[derive(Default)]
pub struct Sysfs(BTreeMap<String, String>);

impl Sysfs {
    pub fn new(driver: &Driver, abi_version: u32, port_is_up: bool) -> Self {
        let mut sysfs = Self::default();
        sysfs.add("class/infiniband_verbs", &[("abi_version", &uverbs::ABI_VERSION)]);
        sysfs.add(
            "class/misc/rdma_cm",
            &[("abi_version", &rdma_cm::ABI_VERSION), ("dev", &RDMA_CM_NUMBER)],
        );
        if let Some(version) = driver.model.release.module_version {
            sysfs.add("module/bnxt_re", &[("version", &version)]);
        }
        if !driver.is_removed {
            let (verbs, device) = (
                format!("class/infiniband_verbs/{NODE}"),
                format!("class/infiniband/{}", driver.name),
            );
            sysfs.add(
                &verbs,
                &[("ibdev", &driver.name), ("dev", &DEVICE_NUMBER), ("abi_version", &abi_version)],
            );
            sysfs.add_device(&device, driver);
            sysfs.add_port(&format!("{device}/ports/{PORT}"), driver, port_is_up);
            sysfs.add_pci_function(&format!("{verbs}/device"), driver);
            sysfs.add_pci_function(&format!("{device}/device"), driver);
        }
        sysfs
    }

    /// Puts files of one line each into `directory`.
    pub fn add(&mut self, directory: &str, files: &[(&str, &dyn Display)]) {
        self.0.extend(
            files.iter().map(|(name, line)| (format!("{directory}/{name}"), format!("{line}\n"))),
        );
    }

    fn add_device(&mut self, directory: &str, driver: &Driver) {
        let guid = in_groups(&driver.guid);
        self.add(
            directory,
            &[
                ("node_type", &"1: CA"),
                ("node_guid", &guid),
                ("sys_image_guid", &guid),
                ("node_desc", &DESCRIPTION),
                ("hca_type", &DESCRIPTION),
                ("hw_rev", &format_args!("{VENDOR:#x}")),
                ("fw_ver", &FIRMWARE.map(|part| part.to_string()).join(".")),
            ],
        );
    }

    fn add_pci_function(&mut self, directory: &str, driver: &Driver) {
        let device = driver.model.chip_number;
        let alias = format!("pci:v{VENDOR:08X}d{device:08X}sv{VENDOR:08X}sd00000000bc02sc00i00");
        let (vendor, device) = (format!("{VENDOR:#06x}"), format!("{device:#06x}"));
        self.add(
            directory,
            &[("vendor", &vendor), ("device", &device), ("modalias", &alias), ("numa_node", &-1)],
        );
        if let Some(gid) = driver.gids.first() {
            self.add(
                &format!("{directory}/net/{}", gid.interface),
                &[("ifindex", &gid.interface_index)],
            );
        }
    }

    fn add_port(&mut self, directory: &str, driver: &Driver, is_up: bool) {
        let (state, physical) =
            if is_up { ("4: ACTIVE", "5: LinkUp") } else { ("1: DOWN", "3: Disabled") };
        self.add(
            directory,
            &[
                ("state", &state),
                ("phys_state", &physical),
                ("link_layer", &"Ethernet"),
                ("rate", &"100 Gb/sec (4X EDR)"),
                ("lid", &"0x0"),
                ("pkeys/0", &"0xffff"),
            ],
        );
        for index in 0..GID_TABLE_LENGTH as usize {
            let (name, gid) = (index.to_string(), driver.gids.get(index));
            let address = gid.map_or(Ipv6Addr::UNSPECIFIED, |gid| gid.address);
            self.add(&format!("{directory}/gids"), &[(&name, &in_groups(&address.octets()))]);
            if let Some(gid) = gid {
                self.add(&format!("{directory}/gid_attrs/types"), &[(&name, &"RoCE v2")]);
                self.add(&format!("{directory}/gid_attrs/ndevs"), &[(&name, &gid.interface)]);
            }
        }
    }

    pub fn read(&self, path: &str) -> Result<String> {
        // The attributes of an empty GID entry exist, but cannot be read.
        let missing = || {
            if path.contains("/gid_attrs/") { EINVAL } else { ENOENT }
        };
        self.0.get(path).cloned().ok_or_else(missing)
    }

    pub fn list(&self, path: &str) -> Result<Vec<String>> {
        let prefix = format!("{}/", path.trim_end_matches('/'));
        let below =
            self.0.range(prefix.clone()..).map_while(|(file, _)| file.strip_prefix(&prefix));
        let names: BTreeSet<_> = below.filter_map(|rest| rest.split('/').next()).collect();
        if names.is_empty() {
            Err(ENOENT)
        } else {
            Ok(names.into_iter().map(str::to_owned).collect())
        }
    }
}

/// Hexadecimal, with a colon after every two bytes.
fn in_groups(bytes: &[u8]) -> String {
    let groups =
        bytes.as_chunks().0.iter().map(|&pair| format!("{:04x}", u16::from_be_bytes(pair)));
    groups.collect::<Vec<_>>().join(":")
}
