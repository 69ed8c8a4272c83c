//! The devices' files below `/sys`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::Ipv6Addr;

use bnxt_re::abi::{rdma_cm, uverbs};

use super::driver::Driver;
use super::errno::{EINVAL, ENOENT, Result};
use crate::counters::HW_COUNTERS;
use crate::gid::GidType;
use crate::model::{self, DESCRIPTION, GID_TABLE_LENGTH, PCI_BUS, PORT, PORT_CAPABILITIES, VENDOR};

/// Anything in sysfs but a directory.
#[derive(Debug, Hash)]
pub enum SysfsEntry {
    /// A file with these contents.
    File(String),
    /// A symbolic link to this path.
    Link(String),
    /// One of a device's `hw_counters`, whose value is found when it is read.
    Counter {
        /// The device's index.
        device: u8,
        /// The counter's.
        counter: usize,
    },
}

/// The files at one moment, by their paths below `/sys`.
#[derive(Debug, Hash)]
pub struct Sysfs(BTreeMap<String, SysfsEntry>);

impl Sysfs {
    /// The files of a machine with no device.
    pub(crate) fn new() -> Self {
        let mut sysfs = Self(BTreeMap::new());
        sysfs.add("class/infiniband_verbs", &[("abi_version", &uverbs::ABI_VERSION)]);
        let (major, minor) = model::RDMA_CM_NUMBER;
        sysfs.add(
            "class/misc/rdma_cm",
            &[("abi_version", &rdma_cm::ABI_VERSION), ("dev", &format_args!("{major}:{minor}"))],
        );
        sysfs
    }

    /// Adds a device below its PCI function, with the links that lead there.
    pub(crate) fn add_device(&mut self, driver: &Driver, abi_version: u32, port_is_up: bool) {
        if let Some(version) = driver.model.release.module_version {
            self.add("module/bnxt_re", &[("version", &version)]);
        }
        let (name, node) = (driver.name(), driver.node());
        let address = format!("{PCI_BUS}:{:02x}.0", driver.index);
        let function = format!("devices/pci{PCI_BUS}/{address}");
        self.add_pci_function(&function, &address, driver);
        self.link(format!("bus/pci/devices/{address}"), &function);
        let [device, verbs] = [format!("infiniband/{name}"), format!("infiniband_verbs/{node}")]
            .map(|path| {
                let directory = format!("{function}/{path}");
                self.link(format!("class/{path}"), &directory);
                self.link(format!("{directory}/device"), &function);
                directory
            });
        let (major, minor) = model::uverbs_number(driver.index);
        let number = format!("{major}:{minor}");
        self.add(&verbs, &[("ibdev", &name), ("dev", &number), ("abi_version", &abi_version)]);
        let guid = in_groups(&driver.guid);
        let hw_rev = if driver.model.release.reports_revision { 0 } else { VENDOR };
        self.add(
            &device,
            &[
                ("node_type", &"1: CA"),
                ("node_guid", &guid),
                ("sys_image_guid", &guid),
                ("node_desc", &DESCRIPTION),
                ("hca_type", &DESCRIPTION),
                ("hw_rev", &format_args!("{hw_rev:#x}")),
                ("fw_ver", &model::firmware_version()),
            ],
        );
        self.add_port(&format!("{device}/ports/{PORT}"), driver, port_is_up);
    }

    /// Puts files of one line each into `directory`.
    fn add(&mut self, directory: &str, files: &[(&str, &dyn Display)]) {
        for (name, line) in files {
            self.0.insert(format!("{directory}/{name}"), SysfsEntry::File(format!("{line}\n")));
        }
    }

    fn link(&mut self, path: String, target: &str) {
        self.0.insert(path, SysfsEntry::Link(target.into()));
    }

    fn add_pci_function(&mut self, directory: &str, address: &str, driver: &Driver) {
        let device = driver.model.chip_number;
        let alias = format!("pci:v{VENDOR:08X}d{device:08X}sv{VENDOR:08X}sd00000000bc02sc00i00");
        self.add(
            directory,
            &[
                ("vendor", &format_args!("{VENDOR:#06x}")),
                ("device", &format_args!("{device:#06x}")),
                ("class", &"0x020000"),
                ("modalias", &alias),
                ("numa_node", &-1),
                ("uevent", &format_args!("DRIVER=bnxt_en\nPCI_SLOT_NAME={address}")),
            ],
        );
        if let Some(gid) = driver.gids.get(0) {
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
                ("cap_mask", &format_args!("{PORT_CAPABILITIES:#010x}")),
                ("lid", &"0x0"),
                ("lid_mask_count", &0),
                ("sm_lid", &"0x0"),
                ("sm_sl", &0),
                ("pkeys/0", &"0xffff"),
            ],
        );
        for index in 0..GID_TABLE_LENGTH as usize {
            let (name, gid) = (index.to_string(), driver.gids.get(index));
            let address = gid.map_or(Ipv6Addr::UNSPECIFIED, |gid| gid.address);
            self.add(&format!("{directory}/gids"), &[(&name, &in_groups(&address.octets()))]);
            if let Some(gid) = gid {
                let gid_type = match gid.gid_type {
                    GidType::RoceV1 => "IB/RoCE v1",
                    GidType::RoceV2 => "RoCE v2",
                };
                self.add(&format!("{directory}/gid_attrs/types"), &[(&name, &gid_type)]);
                self.add(&format!("{directory}/gid_attrs/ndevs"), &[(&name, &gid.interface)]);
            }
        }
        for (index, counter) in HW_COUNTERS.iter().enumerate() {
            let name = counter.name(driver.model.release.standard_counter_names);
            let entry = SysfsEntry::Counter { device: driver.index, counter: index };
            self.0.insert(format!("{directory}/hw_counters/{name}"), entry);
        }
    }

    /// Every entry, in the order of their paths.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &SysfsEntry)> {
        self.0.iter().map(|(path, entry)| (&**path, entry))
    }

    /// The name and the device number of each node in `/dev/infiniband`.
    pub fn nodes(&self) -> impl Iterator<Item = (&str, libc::dev_t)> {
        self.entries().filter_map(|(path, entry)| {
            let (_, name) = path.strip_suffix("/dev")?.rsplit_once('/')?;
            let SysfsEntry::File(number) = entry else { return None };
            let (major, minor) = number.trim_end().split_once(':')?;
            Some((name, libc::makedev(major.parse().ok()?, minor.parse().ok()?)))
        })
    }

    /// `path` with its links followed.
    fn resolve(&self, path: &str) -> String {
        path.split('/').filter(|name| !name.is_empty()).fold(String::new(), |above, name| {
            let path = if above.is_empty() { name.into() } else { format!("{above}/{name}") };
            match self.0.get(&path) {
                Some(SysfsEntry::Link(target)) => target.clone(),
                _ => path,
            }
        })
    }

    /// The contents of a file. `count` gives the value of a device's counter.
    pub(crate) fn read(&self, path: &str, count: impl Fn(u8, usize) -> u64) -> Result<String> {
        match self.0.get(&self.resolve(path)) {
            Some(SysfsEntry::File(contents)) => Ok(contents.clone()),
            Some(&SysfsEntry::Counter { device, counter }) => {
                Ok(format!("{}\n", count(device, counter)))
            }
            // The attributes of an empty GID entry exist, but cannot be read.
            _ if path.contains("/gid_attrs/") => Err(EINVAL),
            _ => Err(ENOENT),
        }
    }

    pub(crate) fn list(&self, path: &str) -> Result<Vec<String>> {
        let prefix = self.resolve(path) + "/";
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
