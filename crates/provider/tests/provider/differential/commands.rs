//! Kernel commands in one form, whether they came as a write command or as an ioctl method.
//!
//! Addresses and handles are left out, as are queries, which change nothing.

use std::collections::BTreeMap;

use bnxt_re::abi::driver::{CqRequest, QpRequest, alloc_page, toggle_page};
use bnxt_re::abi::ioctl::Method;
use bnxt_re::abi::uverbs::{CreateAh, CreateCq, CreateQp, CreateSrq, ModifyQp, RegMr, command::*};
use zerocopy::{FromBytes, IntoBytes};

use super::{bytes, differences};

/// The attribute that holds the driver's part of a method.
const DRIVER: u16 = 0x1000;

/// A struct from a request that may be shorter or longer.
fn read<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    let length = bytes.len().min(size_of::<T>());
    value.as_mut_bytes()[..length].copy_from_slice(&bytes[..length]);
    value
}

fn create_cq(cqe: u32, driver: &[u8]) -> String {
    format!("create_cq {cqe} {}", read::<CqRequest>(driver).comp_mask)
}

fn create_qp(kind: u8, caps: [u32; 5], has_srq: bool, driver: &[u8]) -> String {
    let caps = differences::caps_that_count(caps, has_srq);
    let QpRequest { comp_mask, sq_slots, sq_npsn, .. } = read(driver);
    format!("create_qp type {kind} {caps:?} {comp_mask} slots {sq_slots} psns {sq_npsn}")
}

pub fn from_command(number: &str, parts: &[&str]) -> Option<String> {
    let (core, driver) = (&bytes(parts[0]), &bytes(parts[1]));
    Some(match number.parse().unwrap() {
        QUERY_DEVICE | EX_QUERY_DEVICE | QUERY_PORT | QUERY_QP | QUERY_SRQ => return None,
        GET_CONTEXT => format!("get_context {driver:?}"),
        ALLOC_PD => "alloc_pd".into(),
        REG_MR => format!("{:?}", RegMr { response: 0, pd_handle: 0, ..read(core) }),
        CREATE_CQ => create_cq(read::<CreateCq>(core).cqe, driver),
        CREATE_QP => {
            let qp: CreateQp = read(core);
            let caps = [
                qp.max_send_wr,
                qp.max_recv_wr,
                qp.max_send_sge,
                qp.max_recv_sge,
                qp.max_inline_data,
            ];
            create_qp(qp.qp_type, caps, qp.is_srq != 0, driver)
        }
        CREATE_SRQ => {
            let srq: CreateSrq = read(core);
            // Not the limit: we always send 1, so that every kernel enables arming.
            format!("create_srq {:?}", [srq.max_wr, srq.max_sge])
        }
        CREATE_AH => format!("{:?}", read::<CreateAh>(core).attr),
        MODIFY_QP | EX_MODIFY_QP => format!("{:?}", ModifyQp { qp_handle: 0, ..read(core) }),
        DEALLOC_PD => "dealloc_pd".into(),
        DEREG_MR => "dereg_mr".into(),
        DESTROY_AH => "destroy_ah".into(),
        DESTROY_CQ => "destroy_cq".into(),
        DESTROY_QP => "destroy_qp".into(),
        DESTROY_SRQ => "destroy_srq".into(),
        other => panic!("an unexpected command: {other}"),
    })
}

/// The numbers are those of `<rdma/ib_user_ioctl_cmds.h>`.
pub fn from_method(id: &str, parts: &[&str]) -> Option<String> {
    let attribute =
        |part: &&str| part.split_once('=').map(|(id, hex)| (id.parse().unwrap(), bytes(hex)));
    let attributes: BTreeMap<u16, Vec<u8>> = parts.iter().filter_map(attribute).collect();
    let number = |id| read::<u32>(&attributes[&id]);
    let is = |method: Method| id == format!("{}.{}", method.object, method.method);
    Some(match id {
        // QUERY_PORT, QUERY_GID_TABLE, QUERY_GID_ENTRY, and the event file that GET_CONTEXT lacks.
        "0.2" | "0.5" | "0.6" | "16.0" => return None,
        "0.3" => format!("get_context {:?}", attributes.get(&DRIVER).unwrap_or(&Vec::new())),
        "3.0" => create_cq(number(1), &attributes[&DRIVER]),
        "4.0" => create_qp(
            number(9) as u8,
            read(&attributes[&8]),
            attributes.contains_key(&3),
            &attributes[&DRIVER],
        ),
        "5.0" => format!("create_srq {:?}", [5, 6].map(number)),
        "1.0" => "dealloc_pd".into(),
        "3.1" => "destroy_cq".into(),
        "4.1" => "destroy_qp".into(),
        "5.1" => "destroy_srq".into(),
        "6.0" => "destroy_ah".into(),
        "7.1" => "dereg_mr".into(),
        _ if is(alloc_page::METHOD) => format!("alloc_page {}", number(alloc_page::TYPE)),
        _ if is(toggle_page::GET) => {
            format!("get_toggle_page {:?}", [toggle_page::TYPE, toggle_page::QUEUE_ID].map(number))
        }
        _ if is(toggle_page::RELEASE) => "release_toggle_page".into(),
        _ => panic!("an unexpected method: {id}"),
    })
}
