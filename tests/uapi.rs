//! Has the C compiler hold `src/abi` against the kernel's own uapi headers.
//!
//! The layouts are read from the source, whose offsets the build asserts, so none can be forgotten.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, iter};

use bnxt_re::abi::{driver, ioctl, rdma_cm, uverbs};

/// A line for each of our structs: the kernel's name, or `-` if it is in no uapi header, and then
/// each field that the kernel names otherwise or lacks. `..` means that one struct is a prefix of
/// the other. Reserved fields are not compared.
const UVERBS: &str = "
    CommandHeader cmd_hdr
    ExtendedHeader ex_cmd_hdr
    Bare get_context
    Handle dealloc_pd handle=pd_handle
    HandleWithReply destroy_qp handle=qp_handle
    Destroyed destroy_qp_resp
    AsyncEvent async_event_desc
    CompletionEvent comp_event_desc user_handle=cq_handle
    GetContextReply get_context_resp
    QueryDeviceReply query_device_resp
    ExQueryDevice ex_query_device
    ExQueryDeviceReply ex_query_device_resp
    QueryPort query_port
    QueryPortReply query_port_resp
    RegMr reg_mr
    RegMrReply reg_mr_resp
    CreateCompChannelReply create_comp_channel_resp
    CreateCq create_cq
    CreateCqReply create_cq_resp
    ResizeCq resize_cq
    ResizeCqReply resize_cq_resp
    PollCq poll_cq
    PollCqReply poll_cq_resp .. completion=wc
    DestroyCqReply destroy_cq_resp
    CreateQp create_qp
    CreateQpReply create_qp_resp
    QpDest qp_dest
    QueryQp query_qp
    QueryQpReply query_qp_resp
    ModifyQp modify_qp
    ExModifyQp ex_modify_qp
    ExModifyQpReply ex_modify_qp_resp
    AhAttr ah_attr dgid=grh.dgid flow_label=grh.flow_label sgid_index=grh.sgid_index \
        hop_limit=grh.hop_limit traffic_class=grh.traffic_class
    CreateAh create_ah
    CreateSrq create_srq
    CreateSrqReply create_srq_resp
    ModifySrq modify_srq
    QuerySrqReply query_srq_resp
    CreateFlow create_flow flow_type=flow_attr.type size=flow_attr.size port=flow_attr.port \
        priority=flow_attr.priority num_of_specs=flow_attr.num_of_specs flags=flow_attr.flags
    Flow create_flow_resp";

const IOCTL: &str = "
    Header ioctl_hdr
    Attribute attr
    QueryPortReplyEx query_port_resp_ex base=legacy_resp";

const DRIVER: &str = "
    ContextRequest uctx_req
    ContextReply uctx_resp page_size=pg_size cqe_size=cqe_sz max_cq_depth=max_cqd
    DeviceReply -
    PdReply pd_resp pd_id=pdid doorbell_offset=dbr
    CqRequest cq_req .. ring=cq_va comp_mask=-
    CqReply cq_resp cq_id=cqid
    ResizeCqRequest resize_cq_req ring=cq_va
    QpRequest qp_req send_ring=qpsva recv_ring=qprva sq_npsn=-
    QpReply qp_resp qp_id=qpid
    SrqRequest srq_req ring=srqva
    SrqReply srq_resp srq_id=srqid
    PacingData -";

const RDMA_CM: &str = "
    CommandHeader rdma_ucm_cmd_hdr command=cmd in_size=in out_size=out
    InetAddress sockaddr_in6 family=sin6_family port=sin6_port ipv4_or_flow=sin6_flowinfo \
        ipv6=sin6_addr scope_id=sin6_scope_id
    IbAddress -
    AnyAddress __kernel_sockaddr_storage bytes=ss_family
    CreateId rdma_ucm_create_id port_space=ps
    Id rdma_ucm_create_id_resp
    Query rdma_ucm_query argument=option
    EventCount rdma_ucm_destroy_id_resp
    IdAndValue rdma_ucm_listen value=backlog
    BindIp rdma_ucm_bind_ip address=addr
    Bind rdma_ucm_bind address_size=addr_size address=addr
    ResolveIp rdma_ucm_resolve_ip source=src_addr destination=dst_addr
    ResolveAddr rdma_ucm_resolve_addr source_size=src_size destination_size=dst_size \
        source=src_addr destination=dst_addr
    UserPath ib_user_path_rec lids=dlid path_count=numb_path
    QueryRouteReply rdma_ucm_query_route_resp .. paths=ib_route source=src_addr \
        destination=dst_addr path_count=num_paths
    QueryAddrReply rdma_ucm_query_addr_resp .. source_size=src_size destination_size=dst_size \
        source=src_addr destination=dst_addr
    QueryPathReply rdma_ucm_query_path_resp path_count=num_paths
    PackedPath ib_path_rec_data service_id=path_rec dgid=- sgid=- lids=- traffic_class=- pkey=- \
        flow_label_and_hop_limit=- reversible_and_count=- qos_and_sl=- mtu=- rate=- rest=- \
        packet_life_time=-
    ConnParam rdma_ucm_conn_param
    UdParam rdma_ucm_ud_param
    Connect rdma_ucm_connect .. param=conn_param
    Accept rdma_ucm_accept .. param=conn_param
    Reject rdma_ucm_reject
    QpAttr ib_uverbs_qp_attr mask=qp_attr_mask capabilities=max_send_wr
    GetEvent rdma_ucm_get_event
    Event rdma_ucm_event_resp .. kind=event
    SetOption rdma_ucm_set_option value=optval name=optname length=optlen";

/// A C expression and the value that we have for it.
type Fact = (String, u64);

/// What the `layout!` in `source` says, in the kernel's names, which start with `prefix`.
fn layouts(source: &str, prefix: &str, table: &str) -> Vec<Fact> {
    let rows = table.trim().lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    let rows: BTreeMap<_, _> = rows.map(|words| (words[0], words)).collect();
    let mut facts = Vec::new();
    let structs: Vec<_> = source.split("\n    struct ").skip(1).collect();
    assert_eq!(structs.len(), rows.len(), "each struct needs a line in the table");
    for declaration in structs {
        let (name, rest) = declaration.split_once(": ").unwrap();
        let (size, body) = rest.split_once(" {").unwrap();
        let row = &rows[name];
        if row[1] == "-" {
            continue;
        }
        let theirs = format!("struct {prefix}{}", row[1]);
        if !row.contains(&"..") {
            facts.push((format!("sizeof({theirs})"), size.parse().unwrap()));
        }
        let lines = body.lines().take_while(|line| line.trim() != "}");
        let fields = lines.filter_map(|line| line.trim().split_once(':')?.0.split_once(' '));
        for (offset, ours) in fields.filter_map(|(at, field)| Some((at.parse().ok()?, field))) {
            let renamed = row.iter().find_map(|word| word.strip_prefix(ours)?.strip_prefix('='));
            let field = renamed.unwrap_or(ours);
            if field != "-" && !ours.contains("reserved") {
                facts.push((format!("offsetof({theirs}, {field})"), offset));
            }
        }
    }
    facts
}

/// Constants of one module, whose names in C are ours after a prefix, unless another is given.
macro_rules! constants {
    ($module:path, $prefix:literal: $($name:ident $(= $theirs:ident)?),*) => {{
        use $module as module;
        vec![$((
            format!("{}{}", $prefix, [$(stringify!($theirs),)? stringify!($name)][0]),
            module::$name as u64,
        )),*]
    }};
}

fn method(ours: ioctl::Method, object: &str, method: &str) -> Vec<Fact> {
    vec![(object.into(), ours.object.into()), (method.into(), ours.method.into())]
}

/// The system's `rdma/` if it is from Linux 6.12 or later, or else that of a kernel's headers.
fn headers() -> PathBuf {
    let kernels = fs::read_dir("/usr/src").into_iter().flatten();
    let kernels = kernels.map(|tree| tree.unwrap().path().join("include/uapi/rdma"));
    let is_recent = |directory: &PathBuf| {
        fs::read_to_string(directory.join("bnxt_re-abi.h")).is_ok_and(|it| it.contains("sq_slots"))
    };
    (iter::once("/usr/include/rdma".into()).chain(kernels).find(is_recent))
        .expect("the uapi headers of Linux 6.12 or later: run scripts/install-deps")
}

fn assert_in_c(test: &str, facts: Vec<Fact>) {
    // The rest of a kernel's own `uapi` cannot be compiled outside the kernel.
    let include = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test);
    fs::create_dir_all(&include).unwrap();
    _ = fs::remove_file(include.join("rdma"));
    std::os::unix::fs::symlink(headers(), include.join("rdma")).unwrap();

    let mut source = String::from("#include <stddef.h>\n");
    for header in
        "ib_user_verbs ib_user_ioctl_verbs rdma_user_ioctl_cmds rdma_user_cm bnxt_re-abi".split(' ')
    {
        source += &format!("#include <rdma/{header}.h>\n");
    }
    for (fact, value) in facts {
        source += &format!("_Static_assert({fact} == {value}ul, \"{fact} is not {value}\");\n");
    }
    let mut cc = Command::new("cc");
    cc.args(["-fsyntax-only", "-xc", "-", "-I"]).arg(include);
    let mut cc = cc.stdin(Stdio::piped()).spawn().expect("a C compiler is installed");
    cc.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(cc.wait().unwrap().success(), "the headers differ");
}

#[test]
fn structs_match_the_kernels_headers() {
    let facts = [
        layouts(include_str!("../src/abi/uverbs.rs"), "ib_uverbs_", UVERBS),
        layouts(include_str!("../src/abi/ioctl.rs"), "ib_uverbs_", IOCTL),
        layouts(include_str!("../src/abi/driver.rs"), "bnxt_re_", DRIVER),
        layouts(include_str!("../src/abi/rdma_cm.rs"), "", RDMA_CM),
    ];
    assert!(facts.iter().all(|facts| facts.len() > 10));
    assert_in_c("structs", facts.concat());
}

#[test]
fn constants_match_the_kernels_headers() {
    let facts = [
        constants!(uverbs, "IB_USER_VERBS_": ABI_VERSION),
        constants!(uverbs::command, "IB_USER_VERBS_CMD_":
            GET_CONTEXT, QUERY_DEVICE, QUERY_PORT, ALLOC_PD, DEALLOC_PD, CREATE_AH, DESTROY_AH,
            REG_MR, DEREG_MR, CREATE_COMP_CHANNEL, CREATE_CQ, RESIZE_CQ, DESTROY_CQ, POLL_CQ,
            CREATE_QP, QUERY_QP, MODIFY_QP, DESTROY_QP, CREATE_SRQ, MODIFY_SRQ, QUERY_SRQ,
            DESTROY_SRQ, EXTENDED = FLAG_EXTENDED),
        constants!(ioctl, "": REQUEST = RDMA_VERBS_IOCTL, DRIVER_BNXT_RE = RDMA_DRIVER_BNXT_RE,
            DRIVER_NAMESPACE = UVERBS_ATTR_UHW_IN, MANDATORY = UVERBS_ATTR_F_MANDATORY),
        method(ioctl::invoke_write::METHOD, "UVERBS_OBJECT_DEVICE", "UVERBS_METHOD_INVOKE_WRITE"),
        constants!(ioctl::invoke_write, "UVERBS_ATTR_":
            CORE_IN, CORE_OUT, COMMAND = WRITE_CMD, DRIVER_IN = UHW_IN, DRIVER_OUT = UHW_OUT),
        method(ioctl::query_port::METHOD, "UVERBS_OBJECT_DEVICE", "UVERBS_METHOD_QUERY_PORT"),
        constants!(ioctl::query_port, "UVERBS_ATTR_QUERY_PORT_": PORT = PORT_NUM, REPLY = RESP),
        method(ioctl::reg_dmabuf_mr::METHOD, "UVERBS_OBJECT_MR", "UVERBS_METHOD_REG_DMABUF_MR"),
        constants!(ioctl::reg_dmabuf_mr, "UVERBS_ATTR_REG_DMABUF_MR_": HANDLE, PD = PD_HANDLE,
            OFFSET, LENGTH, IOVA, FD, ACCESS = ACCESS_FLAGS, LKEY = RESP_LKEY, RKEY = RESP_RKEY),
        constants!(driver, "BNXT_": ABI_VERSION = RE_ABI_VERSION, AH_ID_OFFSET = RE_AVID_OFFT,
            MODE_STATIC = QPLIB_WQE_MODE_STATIC, MODE_VARIABLE = QPLIB_WQE_MODE_VARIABLE,
            HAS_TOGGLE_PAGE = RE_CQ_TOGGLE_PAGE_SUPPORT, HAS_TOGGLE_PAGE = RE_SRQ_TOGGLE_PAGE_SUPPORT),
        constants!(driver::request_mask, "BNXT_RE_COMP_MASK_REQ_UCNTX_":
            EXACT_DEPTHS = POW2_SUPPORT, VARIABLE_WQES = VAR_WQE_SUPPORT),
        constants!(driver::reply_mask, "BNXT_RE_UCNTX_CMASK_": CHIP_ID = HAVE_CCTX,
            WQE_MODE = HAVE_MODE, PUSH = WC_DPI_ENABLED, PACING = DBR_PACING_ENABLED,
            EXACT_DEPTHS = POW2_DISABLED, MSN_TABLE = MSN_TABLE_ENABLED),
        method(
            driver::alloc_page::METHOD,
            "BNXT_RE_OBJECT_ALLOC_PAGE",
            "BNXT_RE_METHOD_ALLOC_PAGE",
        ),
        constants!(driver::alloc_page, "BNXT_RE_ALLOC_PAGE_":
            HANDLE, TYPE, DPI, MMAP_OFFSET, MMAP_LENGTH),
        constants!(driver::alloc_page, "BNXT_RE_ALLOC_": TYPE_PUSH = WC_PAGE,
            TYPE_PACING_REGISTERS = DBR_BAR_PAGE, TYPE_PACING_DATA = DBR_PAGE),
        method(driver::NOTIFY_DRIVER, "BNXT_RE_OBJECT_NOTIFY_DRV", "BNXT_RE_METHOD_NOTIFY_DRV"),
        method(driver::toggle_page::GET, TOGGLE_OBJECT, "BNXT_RE_METHOD_GET_TOGGLE_MEM"),
        method(driver::toggle_page::RELEASE, TOGGLE_OBJECT, "BNXT_RE_METHOD_RELEASE_TOGGLE_MEM"),
        constants!(driver::toggle_page, "BNXT_RE_TOGGLE_MEM_": HANDLE, TYPE, QUEUE_ID = RES_ID,
            MMAP_PAGE, OFFSET_IN_PAGE = MMAP_OFFSET, MMAP_LENGTH),
        constants!(driver::toggle_page, "BNXT_RE_":
            TYPE_CQ = CQ_TOGGLE_MEM, TYPE_SRQ = SRQ_TOGGLE_MEM),
        constants!(rdma_cm, "RDMA_USER_CM_": ABI_VERSION),
        constants!(rdma_cm::command, "RDMA_USER_CM_CMD_":
            CREATE_ID, DESTROY_ID, BIND_IP, RESOLVE_IP, RESOLVE_ROUTE, QUERY_ROUTE, CONNECT, LISTEN,
            ACCEPT, REJECT, DISCONNECT, INIT_QP_ATTR, GET_EVENT, GET_OPTION, SET_OPTION, NOTIFY,
            JOIN_IP_MCAST, LEAVE_MCAST, MIGRATE_ID, QUERY, BIND, RESOLVE_ADDR, JOIN_MCAST),
        constants!(rdma_cm::port_space, "RDMA_PS_": IPOIB, TCP, UDP, IB),
        constants!(rdma_cm::query, "RDMA_USER_CM_QUERY_": ADDR, PATH, GID),
    ];
    const TOGGLE_OBJECT: &str = "BNXT_RE_OBJECT_GET_TOGGLE_MEM";
    assert_in_c("constants", facts.concat());
}
