//! RDMA netlink: how libibverbs finds devices, and what `rdma dev`, `link` and `statistic` show.
//!
//! Only netlink gives a device's driver, and stock knows the newest chips by nothing else.

use bnxt_re::abi::ioctl::DRIVER_BNXT_RE;
use bnxt_re::abi::rdma_cm;
use zerocopy::IntoBytes;

use crate::counters::HW_COUNTERS;
use crate::function::Function;
use crate::model::{self, DEVICE_CAPABILITIES, PORT};
use crate::netlink::{self, Attributes, Header, find, find_text, find_value};

/// `RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, 0)`.
const NLDEV: u16 = 5 << 10;
const GET: u16 = NLDEV + 1;
const PORT_GET: u16 = NLDEV + 5;
const SYS_GET: u16 = NLDEV + 6;
const GET_CHARDEV: u16 = NLDEV + 15;
const STAT_GET: u16 = NLDEV + 17;
const STAT_GET_STATUS: u16 = NLDEV + 24;

// `enum rdma_nldev_attr`.
const DEV_INDEX: u16 = 1;
const DEV_NAME: u16 = 2;
const PORT_INDEX: u16 = 3;
const CAP_FLAGS: u16 = 4;
const FW_VERSION: u16 = 5;
const NODE_GUID: u16 = 6;
const SYS_IMAGE_GUID: u16 = 7;
const PORT_STATE: u16 = 12;
const PORT_PHYS_STATE: u16 = 13;
const DEV_NODE_TYPE: u16 = 14;
const NDEV_INDEX: u16 = 50;
const NDEV_NAME: u16 = 51;
const NETNS_MODE: u16 = 66;
const DEV_PROTOCOL: u16 = 67;
const CHARDEV_TYPE: u16 = 69;
const CHARDEV_NAME: u16 = 70;
const CHARDEV_ABI: u16 = 71;
const CHARDEV: u16 = 72;
const UVERBS_DRIVER_ID: u16 = 73;
const STAT_RES: u16 = 75;
const STAT_HWCOUNTERS: u16 = 80;
const HWCOUNTER_ENTRY: u16 = 81;
const HWCOUNTER_ENTRY_NAME: u16 = 82;
const HWCOUNTER_ENTRY_VALUE: u16 = 83;
const COPY_ON_FORK: u16 = 93;

const CHANNEL_ADAPTER: u8 = 1;

/// The messages that answer `request`.
pub fn replies(functions: &[Function], request: &[u8]) -> Vec<Vec<u8>> {
    let Some((header, attributes)) = netlink::messages(request).next() else {
        return Vec::new();
    };
    let message = |kind: u16, flags: i32, body: &[u8]| {
        Header { kind, flags: flags as u16, ..header }.with(body)
    };
    let status = |errno: i32| {
        message(libc::NLMSG_ERROR as u16, 0, &[(-errno).as_bytes(), header.as_bytes()].concat())
    };
    let has = |flags: i32| i32::from(header.flags) & flags != 0;
    let is_dump = has(libc::NLM_F_DUMP);
    let bodies = match answer(functions, header.kind, is_dump, attributes) {
        Ok(bodies) => bodies,
        Err(errno) => return vec![status(errno)],
    };
    let (flags, end) = if is_dump {
        (libc::NLM_F_MULTI, Some(message(libc::NLMSG_DONE as u16, libc::NLM_F_MULTI, &[0; 4])))
    } else {
        (0, has(libc::NLM_F_ACK).then(|| status(0)))
    };
    bodies.iter().map(|body| message(header.kind, flags, &body.0)).chain(end).collect()
}

fn answer(
    functions: &[Function],
    command: u16,
    is_dump: bool,
    request: &[u8],
) -> Result<Vec<Attributes>, i32> {
    let present = || functions.iter().filter(|function| !function.kernel.driver.is_removed);
    let named = || {
        let index = find_value::<u32>(request, DEV_INDEX);
        let has_port = find_value(request, PORT_INDEX).is_none_or(|port: u32| port == PORT.into());
        let function = present().find(|it| Some(it.kernel.driver.index.into()) == index);
        function.filter(|_| has_port).ok_or(libc::EINVAL)
    };
    Ok(vec![match command {
        GET if is_dump => return Ok(present().map(device).collect()),
        GET => device(named()?),
        PORT_GET => port(named()?),
        // No QP has counters of its own.
        STAT_GET if is_dump => return Ok(Vec::new()),
        STAT_GET if find(request, STAT_RES).is_some() => identity(named()?),
        STAT_GET | STAT_GET_STATUS => statistics(named()?),
        GET_CHARDEV => match find_text(request, CHARDEV_TYPE).as_deref() {
            Some("uverbs") => uverbs_node(named()?),
            Some(rdma_cm::NODE) => node(rdma_cm::NODE, rdma_cm::ABI_VERSION, model::RDMA_CM_NUMBER),
            _ => return Err(libc::ENOENT),
        },
        // The adapter works on the process's own addresses, which `fork` leaves alone.
        SYS_GET => Attributes::default().add(NETNS_MODE, &1u8).add(COPY_ON_FORK, &1u8),
        _ => return Err(libc::EOPNOTSUPP),
    }])
}

/// In a device's description, the port's index stands for the number of ports.
fn identity(function: &Function) -> Attributes {
    let driver = &function.kernel.driver;
    Attributes::default()
        .add(DEV_INDEX, &u32::from(driver.index))
        .add_text(DEV_NAME, &driver.name())
        .add(PORT_INDEX, &u32::from(PORT))
}

fn device(function: &Function) -> Attributes {
    let guid = u64::from_be_bytes(function.kernel.driver.guid);
    identity(function)
        .add(CAP_FLAGS, &u64::from(DEVICE_CAPABILITIES))
        .add_text(FW_VERSION, &model::firmware_version())
        .add(NODE_GUID, &guid)
        .add(SYS_IMAGE_GUID, &guid)
        .add(DEV_NODE_TYPE, &CHANNEL_ADAPTER)
        .add_text(DEV_PROTOCOL, "roce")
}

fn port(function: &Function) -> Attributes {
    let (state, phys_state) = model::port_state(function.nic.is_link_up());
    let port = identity(function).add(PORT_STATE, &state).add(PORT_PHYS_STATE, &phys_state);
    match function.kernel.driver.gids.get(0) {
        Some(gid) => port.add(NDEV_INDEX, &gid.interface_index).add_text(NDEV_NAME, &gid.interface),
        None => port,
    }
}

fn statistics(function: &Function) -> Attributes {
    let standard_names = function.kernel.driver.model.release.standard_counter_names;
    let mut table = Attributes::default();
    for (index, counter) in HW_COUNTERS.iter().enumerate() {
        let entry = Attributes::default()
            .add_text(HWCOUNTER_ENTRY_NAME, counter.name(standard_names))
            .add(HWCOUNTER_ENTRY_VALUE, &function.hw_counters.get(index));
        table = table.add_nested(HWCOUNTER_ENTRY, entry);
    }
    identity(function).add_nested(STAT_HWCOUNTERS, table)
}

fn uverbs_node(function: &Function) -> Attributes {
    let (driver, abi_version) = (&function.kernel.driver, function.kernel.abi_version);
    node(&driver.node(), abi_version, model::uverbs_number(driver.index))
        .add(UVERBS_DRIVER_ID, &DRIVER_BNXT_RE)
}

fn node(name: &str, abi_version: u32, (major, minor): (u32, u32)) -> Attributes {
    Attributes::default()
        .add_text(CHARDEV_NAME, name)
        .add(CHARDEV_ABI, &u64::from(abi_version))
        .add(CHARDEV, &libc::makedev(major, minor))
}
