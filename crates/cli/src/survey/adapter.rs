//! One adapter: what it is, and what keeps it from working.

use std::fmt;
use std::net::IpAddr;

use bnxt_re::driver::check_abi;
use bnxt_re::kernel::discovery::SysfsDevice;
use bnxt_re::{Context, Device, Error, GidEntry};
use serde::Serialize;

use super::driver::Driver;
use super::finding::{Finding, Findings};

#[derive(Serialize)]
pub struct Adapter {
    pub name: String,
    pub software: bool,
    node: String,
    pci_device: Option<String>,
    firmware: Option<String>,
    pub driver: Driver,
    pub kernel_abi: u32,
    chip: Option<String>,
    wqe_mode: Option<String>,
    #[serde(serialize_with = "serialize_limits")]
    limits: Option<bnxt_re::Limits>,
    port: Option<Port>,
    gid: Option<Gid>,
    pub findings: Findings,
    /// `None` if it cannot be used.
    #[serde(skip)]
    pub context: Option<Context>,
}

#[derive(Serialize)]
struct Port {
    active: bool,
    mtu: u32,
}

/// The GID to use.
#[derive(Serialize)]
struct Gid {
    index: u8,
    address: IpAddr,
    interface: Option<String>,
}

#[derive(Serialize)]
#[serde(remote = "bnxt_re::Limits")]
struct Limits {
    queue_depth: u32,
    sges: u32,
    inline_bytes: u32,
    cq_depth: u32,
    srq_depth: u32,
    srq_sges: u32,
    reads_in_flight: u8,
    atomics: bool,
}

fn serialize_limits<S: serde::Serializer>(
    limits: &Option<bnxt_re::Limits>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match limits {
        Some(limits) => Limits::serialize(limits, serializer),
        None => serializer.serialize_none(),
    }
}

impl Adapter {
    pub(super) fn examine(device: &SysfsDevice) -> Self {
        let mut adapter = Self {
            name: device.name.clone(),
            software: device.attribute("hca_type").as_deref() == Some(bnxt_re_sim::DESCRIPTION),
            node: format!("/dev/infiniband/{}", device.node),
            pci_device: device.attribute("device/device"),
            firmware: device.attribute("fw_ver"),
            driver: Driver::of(device),
            kernel_abi: device.driver_abi,
            chip: None,
            wqe_mode: None,
            limits: None,
            port: None,
            gid: None,
            findings: Findings::default(),
            context: None,
        };
        if let Err(finding) = adapter.look_inside(device) {
            adapter.findings.add(finding);
        }
        adapter
    }

    fn look_inside(&mut self, device: &SysfsDevice) -> Result<(), Finding> {
        let context = (Device::from_sysfs(device.clone()).open())
            .map_err(|error| self.why_not_open(&error))?;
        self.chip = Some(context.chip().to_string());
        self.wqe_mode = Some(context.wqe_mode().to_string());
        self.limits = Some(context.limits());
        let port = context.port().map_err(|error| kernel_refuses(&error))?;
        self.port = Some(Port { active: port.active, mtu: port.mtu.bytes() });
        let gid = context.routable_gid().ok();
        let interface = (gid.as_ref().and_then(|gid| gid.interface.clone()))
            .or_else(|| device.attribute("ports/1/gid_attrs/ndevs/0"))
            .unwrap_or("INTERFACE".into());
        if !port.active {
            let remedy = format!("run `ip link set {interface} up`, and check cable and switch");
            (self.findings).add(Finding::error("port-down", "the port is down", remedy));
        }
        (self.findings.0).extend(gid_finding(gid.as_ref(), &interface));
        self.gid = gid.map(|entry| Gid {
            index: entry.index,
            address: entry.gid.to_canonical(),
            interface: entry.interface,
        });
        if let Err(error) = device.host.open("rdma_cm") {
            self.findings.add(Finding::warning(
                "no-rdma-cm",
                format!("programs cannot connect by address: /dev/infiniband/rdma_cm: {error}"),
                "run `modprobe rdma_ucm`, and let this user read and write the node",
            ));
        }
        self.context = Some(context);
        Ok(())
    }

    fn why_not_open(&self, error: &Error) -> Finding {
        let (node, abi) = (&self.node, self.kernel_abi);
        match error.errno() {
            _ if check_abi(abi).is_err() => Finding::error(
                "unknown-kernel-abi",
                error,
                "use the provider that came with this driver, or a newer bnxt-re",
            ),
            libc::ENOENT | libc::ENXIO => Finding::error(
                "no-device-node",
                format!("{node} does not exist"),
                "give a container `--device /dev/infiniband`; on a host, run `udevadm trigger`",
            ),
            libc::EACCES | libc::EPERM => Finding::error(
                "no-permission",
                format!("this user may not open {node}"),
                format!(
                    "run `chmod a+rw {node}`; give a container `--device /dev/infiniband`, \
                     as a bind mount is not enough"
                ),
            ),
            _ => kernel_refuses(error),
        }
    }
}

fn kernel_refuses(error: &Error) -> Finding {
    Finding::error("kernel-error", error, "see `dmesg | grep bnxt`")
}

fn gid_finding(gid: Option<&GidEntry>, interface: &str) -> Option<Finding> {
    let remedy = format!("give it an address: `ip address add ADDRESS/PREFIX dev {interface}`");
    let Some(entry) = gid else {
        let problem = "the port has no RoCE v2 GID";
        return Some(Finding::error("no-gid", problem, remedy));
    };
    let is_link_local = match entry.gid.to_canonical() {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    let problem = "the port has only link-local GIDs, which no router forwards";
    is_link_local.then(|| Finding::warning("link-local-gid", problem, remedy))
}

/// One line of a report.
pub fn row(f: &mut fmt::Formatter<'_>, label: &str, value: impl fmt::Display) -> fmt::Result {
    writeln!(f, "  {label:<12}{value}")
}

/// All but the findings, which commands add to.
impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = |value: &Option<String>| value.clone().unwrap_or("unknown".into());
        let kind = if self.software { " (software)" } else { "" };
        writeln!(f, "{}{kind}", self.name)?;
        row(f, "node", &self.node)?;
        let (chip, pci_device) = (known(&self.chip), known(&self.pci_device));
        row(f, "chip", format_args!("{chip}, PCI device {pci_device}"))?;
        row(f, "firmware", known(&self.firmware))?;
        row(f, "driver", &self.driver)?;
        row(f, "kernel ABI", self.kernel_abi)?;
        row(f, "WQE mode", known(&self.wqe_mode))?;
        if let Some(limits) = &self.limits {
            write_limits(f, limits)?;
        }
        if let Some(Port { active, mtu }) = self.port {
            let state = if active { "active" } else { "down" };
            row(f, "port", format_args!("{state}, MTU {mtu}"))?;
        }
        if let Some(gid) = &self.gid {
            let (index, address, interface) = (gid.index, gid.address, known(&gid.interface));
            row(f, "GID", format_args!("index {index}: {address} on {interface}"))?;
        }
        Ok(())
    }
}

fn write_limits(f: &mut fmt::Formatter<'_>, limits: &bnxt_re::Limits) -> fmt::Result {
    let atomics = if limits.atomics { "" } else { "no " };
    let qp = format_args!(
        "{} requests, {} SGEs, {} bytes inline, {} reads in flight, {atomics}atomics",
        limits.queue_depth, limits.sges, limits.inline_bytes, limits.reads_in_flight
    );
    row(f, "QP limits", qp)?;
    let srq = format_args!("{} receives, {} SGEs", limits.srq_depth, limits.srq_sges);
    row(f, "SRQ limits", srq)?;
    row(f, "CQ limit", format_args!("{} entries", limits.cq_depth))
}
