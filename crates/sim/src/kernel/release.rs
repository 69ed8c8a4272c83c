//! What each release of Linux can do, and gets wrong. Each is written as a change to the last.

use super::errno::{EINVAL, EOPNOTSUPP, Errno};

/// When the context reply says which WQE mode there is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModeReport {
    /// The reply ends before that field.
    Absent,
    Always,
    /// The field is there, and its bit is never set.
    Never,
    /// If variable WQEs were asked for. Only then can P7 have them.
    OnRequest,
}

/// The features of the uverbs core and the bnxt_re driver in one release.
#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub extended_commands: bool,
    /// The core has the method that registers a dma-buf.
    pub dmabuf_method: bool,
    /// A query of the port gives `active_speed_ex`.
    pub extended_port_speed: bool,
    /// The answer to access flags that the device lacks, such as on-demand paging.
    pub unsupported_access: Errno,
    /// Inside INVOKE_WRITE, GET_CONTEXT takes the command's number for a list of descriptors.
    pub misreads_wrapped_get_context: bool,

    pub wqe_mode: ModeReport,
    /// The driver reads the context request, and can leave depths unrounded.
    pub exact_depths: bool,
    /// The driver has its own ioctl methods, and with them push, pacing and toggle pages.
    pub driver_methods: bool,
    pub resize_cq: bool,
    pub dmabuf: bool,
    /// `max_qp_wr` allows for the reserved WQEs on every chip, and not on P4 alone.
    pub reserves_wqes_on_every_chip: bool,
    /// A QP's error becomes an event of its own kind, and not always `QP_FATAL`.
    pub tells_qp_errors_apart: bool,
    /// A query of a QP gives its port, and not 0.
    pub reports_qp_port: bool,
    /// A query of a QP gives the UDP source port as its flow label.
    pub reports_udp_port_as_flow_label: bool,
    /// A new SRQ gets ARMENA even if it is made with no limit.
    pub always_enables_srq: bool,
    /// `modify_srq` arms the SRQ, and does not ring some QP's send doorbell.
    pub arms_srq: bool,
    /// Every QP allows remote reads and writes, whatever it is told.
    pub forces_remote_access: bool,
    /// The driver checks the length and the tail of its part of a command.
    pub strict_udata: bool,
    /// A context gets no toggle page of another's.
    pub private_toggle_pages: bool,
    /// An MSN table is pinned at 8 bytes an entry, and not 16.
    pub pins_msn_table_exactly: bool,
    pub rate_limit: bool,
    /// Raw packet QPs, and one sniffer flow.
    pub raw_packet_qps: bool,
}

pub const LINUX_5_10: Release = Release {
    extended_commands: false,
    dmabuf_method: false,
    extended_port_speed: false,
    unsupported_access: EINVAL,
    misreads_wrapped_get_context: false,
    wqe_mode: ModeReport::Absent,
    exact_depths: false,
    driver_methods: false,
    resize_cq: false,
    dmabuf: false,
    reserves_wqes_on_every_chip: true,
    tells_qp_errors_apart: false,
    reports_qp_port: false,
    reports_udp_port_as_flow_label: false,
    always_enables_srq: false,
    arms_srq: false,
    forces_remote_access: true,
    strict_udata: false,
    private_toggle_pages: false,
    pins_msn_table_exactly: false,
    rate_limit: false,
    raw_packet_qps: false,
};

pub const LINUX_6_1: Release = Release {
    extended_commands: true,
    dmabuf_method: true,
    wqe_mode: ModeReport::Always,
    ..LINUX_5_10
};

pub const LINUX_6_11: Release = Release {
    extended_port_speed: true,
    unsupported_access: EOPNOTSUPP,
    wqe_mode: ModeReport::Never,
    exact_depths: true,
    driver_methods: true,
    resize_cq: true,
    dmabuf: true,
    tells_qp_errors_apart: true,
    reports_qp_port: true,
    arms_srq: true,
    ..LINUX_6_1
};

pub const LINUX_6_12: Release = Release {
    wqe_mode: ModeReport::OnRequest,
    reserves_wqes_on_every_chip: false,
    always_enables_srq: true,
    ..LINUX_6_11
};

pub const LINUX_7_3: Release = Release {
    misreads_wrapped_get_context: true,
    reports_udp_port_as_flow_label: true,
    forces_remote_access: false,
    strict_udata: true,
    private_toggle_pages: true,
    pins_msn_table_exactly: true,
    rate_limit: true,
    raw_packet_qps: true,
    ..LINUX_6_12
};
