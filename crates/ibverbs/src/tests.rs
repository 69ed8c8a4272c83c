//! Has the C compiler compare our structs and constants with the installed headers.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use bnxt_re::abi::qp_state::{QpMask, QpType};
use bnxt_re::abi::uverbs::event;
use bnxt_re::cq::completion::WcFlags;
use bnxt_re::{Opcode, QpState, Sge, Status};

use super::{attributes, objects, requests, wr};

pub struct Layout {
    pub name: &'static str,
    pub size: Option<usize>,
    /// Name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

fn assert_in_c(facts: impl IntoIterator<Item = (String, usize)>) {
    let mut source = String::from("#include <infiniband/verbs.h>\n#include <stddef.h>\n");
    for (expression, value) in facts {
        source +=
            &format!("_Static_assert({expression} == {value}, \"{expression} is not {value}\");\n");
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("a C compiler is installed");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "the headers differ, or are not installed");
}

#[test]
fn structs_match_the_headers() {
    let mut facts = Vec::new();
    for Layout { name, size, fields } in
        [objects::LAYOUTS, requests::LAYOUTS, attributes::LAYOUTS].into_iter().flatten()
    {
        facts.extend(size.map(|size| (format!("sizeof(struct {name})"), size)));
        for &(field, offset, size) in *fields {
            let field = field.trim_start_matches("r#");
            facts.push((format!("offsetof(struct {name}, {field})"), offset));
            facts.push((format!("sizeof(((struct {name} *)0)->{field})"), size));
        }
    }
    let in_union = offset_of!(requests::ibv_send_wr, wr);
    let offsets = [
        ("ibv_sge, addr", offset_of!(Sge, address)),
        ("ibv_sge, length", offset_of!(Sge, length)),
        ("ibv_sge, lkey", offset_of!(Sge, lkey)),
        ("ibv_cq, cqe", offset_of!(objects::ibv_cq_ex, cqe)),
        ("ibv_cq, async_events_completed", offset_of!(objects::ibv_cq_ex, async_events_completed)),
        ("ibv_send_wr, wr.rdma.remote_addr", in_union + wr::REMOTE_ADDR),
        ("ibv_send_wr, wr.rdma.rkey", in_union + wr::RDMA_RKEY),
        ("ibv_send_wr, wr.atomic.remote_addr", in_union + wr::REMOTE_ADDR),
        ("ibv_send_wr, wr.atomic.compare_add", in_union + wr::COMPARE_ADD),
        ("ibv_send_wr, wr.atomic.swap", in_union + wr::SWAP),
        ("ibv_send_wr, wr.atomic.rkey", in_union + wr::ATOMIC_RKEY),
        ("ibv_send_wr, wr.ud.ah", in_union + wr::AH),
        ("ibv_send_wr, wr.ud.remote_qpn", in_union + wr::REMOTE_QPN),
        ("ibv_send_wr, wr.ud.remote_qkey", in_union + wr::REMOTE_QKEY),
    ];
    facts.extend(offsets.map(|(member, offset)| (format!("offsetof(struct {member})"), offset)));
    assert_in_c(facts);
}

#[test]
fn constants_match_the_headers() {
    macro_rules! values {
        ($($c:ident $ours:expr,)*) => { [$((concat!("IBV_", stringify!($c)), $ours as u32)),*] };
    }
    let shared_with_the_library = values! {
        WC_SEND Opcode::Send, WC_RDMA_WRITE Opcode::Write, WC_RDMA_READ Opcode::Read,
        WC_COMP_SWAP Opcode::CompareSwap, WC_FETCH_ADD Opcode::FetchAdd, WC_RECV Opcode::Receive,
        WC_RECV_RDMA_WITH_IMM Opcode::ReceiveWrite,
        WC_SUCCESS Status::Success, WC_LOC_LEN_ERR Status::LocalLength,
        WC_LOC_QP_OP_ERR Status::LocalOperation, WC_LOC_PROT_ERR Status::LocalProtection,
        WC_WR_FLUSH_ERR Status::Flushed, WC_MW_BIND_ERR Status::MemoryOperation,
        WC_BAD_RESP_ERR Status::BadResponse, WC_LOC_ACCESS_ERR Status::LocalAccess,
        WC_REM_INV_REQ_ERR Status::RemoteInvalidRequest, WC_REM_ACCESS_ERR Status::RemoteAccess,
        WC_REM_OP_ERR Status::RemoteOperation, WC_RETRY_EXC_ERR Status::RetryExceeded,
        WC_RNR_RETRY_EXC_ERR Status::RnrRetryExceeded, WC_GENERAL_ERR Status::General,
        WC_GRH WcFlags::GRH.bits(), WC_WITH_IMM WcFlags::WITH_IMM.bits(),
        WC_WITH_INV WcFlags::WITH_INV.bits(),
        QPT_RC QpType::Rc, QPT_UD QpType::Ud, QPT_RAW_PACKET QpType::RawPacket,
        QPS_RESET QpState::Reset, QPS_RTS QpState::ReadyToSend, QPS_ERR QpState::Error,
        EVENT_QP_FATAL event::QP_FATAL, EVENT_QP_REQ_ERR event::QP_REQUEST_ERROR,
        EVENT_QP_ACCESS_ERR event::QP_ACCESS_ERROR, EVENT_PATH_MIG_ERR event::PATH_MIGRATION_ERROR,
        EVENT_DEVICE_FATAL event::DEVICE_FATAL, EVENT_SRQ_LIMIT_REACHED event::SRQ_LIMIT_REACHED,
    };
    let named = [requests::CONSTANTS, attributes::CONSTANTS, &shared_with_the_library].concat();
    let named = named.into_iter().map(|(name, value)| (name.to_owned(), value));
    let masks =
        QpMask::all().iter_names().map(|(name, bit)| (format!("IBV_QP_{name}"), bit.bits()));
    assert_in_c(named.chain(masks).map(|(name, value)| (name, value as usize)));
}
