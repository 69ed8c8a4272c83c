//! The part of RDMA netlink through which libibverbs and librdmacm find devices.
//!
//! Only netlink gives a device's driver, and stock knows the newest chips by nothing else.

use bnxt_re::abi::ioctl::DRIVER_BNXT_RE;

use crate::tree::Tree;

const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();
const ATTRIBUTE_HEADER_BYTES: usize = size_of::<libc::nlattr>();
const ALIGNMENT: usize = 4;

/// `RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, 0)`.
const NLDEV: u16 = 5 << 10;
const GET: u16 = NLDEV + 1;
const SYS_GET: u16 = NLDEV + 6;
const GET_CHARDEV: u16 = NLDEV + 15;

/// `enum rdma_nldev_attr`.
#[derive(Clone, Copy)]
enum Attribute {
    DeviceIndex = 1,
    DeviceName = 2,
    PortCount = 3,
    NodeGuid = 6,
    NodeType = 14,
    ChardevType = 69,
    ChardevName = 70,
    ChardevAbi = 71,
    Chardev = 72,
    DriverId = 73,
    CopyOnFork = 93,
}

const DEVICE_INDEX: u32 = 0;
const PORT_COUNT: u32 = 1;
const CHANNEL_ADAPTER: u8 = 1;

/// The messages that answer `request`.
pub fn replies(tree: &Tree, request: &[u8]) -> Vec<Vec<u8>> {
    let Some((header, attributes)) = request.split_first_chunk::<HEADER_BYTES>() else {
        return Vec::new();
    };
    let [_, _, _, _, kind0, kind1, flags0, flags1, sequence_and_port @ ..] = *header;
    let kind = u16::from_ne_bytes([kind0, kind1]);
    let flags = i32::from(u16::from_ne_bytes([flags0, flags1]));
    let message = |kind: u16, flags: i32, body: &[u8]| {
        let length = ((HEADER_BYTES + body.len()) as u32).to_ne_bytes();
        let (kind, flags) = (kind.to_ne_bytes(), (flags as u16).to_ne_bytes());
        [&length[..], &kind, &flags, &sequence_and_port, body].concat()
    };
    let status = |errno: i32| {
        let body = [&(-errno).to_ne_bytes()[..], header].concat();
        message(libc::NLMSG_ERROR as u16, 0, &body)
    };
    let body = match kind {
        GET => device(tree).ok_or(libc::ENODEV),
        GET_CHARDEV => chardev(tree, attributes).ok_or(libc::ENOENT),
        // The adapter works on the process's own addresses, which `fork` leaves alone.
        SYS_GET => Ok(attribute(Attribute::CopyOnFork, &[1])),
        _ => Err(libc::EOPNOTSUPP),
    };
    match body {
        Err(errno) => vec![status(errno)],
        Ok(body) if flags & libc::NLM_F_DUMP != 0 => vec![
            message(kind, libc::NLM_F_MULTI, &body),
            message(libc::NLMSG_DONE as u16, libc::NLM_F_MULTI, &0i32.to_ne_bytes()),
        ],
        Ok(body) if flags & libc::NLM_F_ACK != 0 => vec![message(kind, 0, &body), status(0)],
        Ok(body) => vec![message(kind, 0, &body)],
    }
}

fn device(tree: &Tree) -> Option<Vec<u8>> {
    let name = tree.nodes().find_map(|(_, directory)| tree.read(&format!("{directory}/ibdev")))?;
    let guid = tree.read(&format!("class/infiniband/{name}/node_guid"))?;
    let guid = u64::from_str_radix(&guid.replace(':', ""), 16).ok()?;
    let attributes = [
        attribute(Attribute::DeviceIndex, &DEVICE_INDEX.to_ne_bytes()),
        text(Attribute::DeviceName, name),
        attribute(Attribute::PortCount, &PORT_COUNT.to_ne_bytes()),
        attribute(Attribute::NodeGuid, &guid.to_ne_bytes()),
        attribute(Attribute::NodeType, &[CHANNEL_ADAPTER]),
    ];
    Some(attributes.concat())
}

fn chardev(tree: &Tree, request: &[u8]) -> Option<Vec<u8>> {
    let kind = str::from_utf8(find(request, Attribute::ChardevType)?).ok()?;
    let kind = kind.trim_end_matches('\0');
    let (name, directory) = tree.nodes().find(|(name, _)| name.starts_with(kind))?;
    let abi: u64 = tree.read(&format!("{directory}/abi_version"))?.parse().ok()?;
    let attributes = [
        text(Attribute::ChardevName, name),
        attribute(Attribute::ChardevAbi, &abi.to_ne_bytes()),
        attribute(Attribute::Chardev, &tree.device_number(name)?.to_ne_bytes()),
        attribute(Attribute::DriverId, &DRIVER_BNXT_RE.to_ne_bytes()),
    ];
    Some(attributes.concat())
}

fn find(mut attributes: &[u8], wanted: Attribute) -> Option<&[u8]> {
    loop {
        let &[length0, length1, kind0, kind1] = attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([length0, length1]));
        let value = attributes.get(ATTRIBUTE_HEADER_BYTES..length)?;
        if u16::from_ne_bytes([kind0, kind1]) == wanted as u16 {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(ALIGNMENT)..)?;
    }
}

fn attribute(kind: Attribute, value: &[u8]) -> Vec<u8> {
    let length = (ATTRIBUTE_HEADER_BYTES + value.len()) as u16;
    let mut bytes = [&length.to_ne_bytes(), &(kind as u16).to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
    bytes
}

fn text(kind: Attribute, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}
