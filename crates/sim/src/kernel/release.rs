//! What each release of Linux, and of Broadcom's driver, can do and gets wrong. Each is written as
//! a change to an earlier one.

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

/// What `modify_srq` does with a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SrqLimit {
    /// It rings some QP's send doorbell by mistake.
    RingsQp,
    Arms,
    /// It leaves the arming to the provider.
    OnlyRecords,
}

/// The features of the uverbs core and the bnxt_re driver in one release.
#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub extended_commands: bool,
    /// The driver turns this one extended command on, under a core that leaves it to drivers.
    pub extended_modify_qp: bool,
    /// The core has the method that registers a dma-buf.
    pub dmabuf_method: bool,
    /// A query of the port gives `active_speed_ex`.
    pub extended_port_speed: bool,
    /// The answer to access flags that the device lacks, such as on-demand paging.
    pub unsupported_access: Errno,
    /// Inside INVOKE_WRITE, GET_CONTEXT takes the command's number for a list of descriptors.
    pub misreads_wrapped_get_context: bool,

    /// The driver's `abi_version` in sysfs.
    pub abi_version: u32,
    /// What `/sys/module/bnxt_re/version` says. Linux's own module has none.
    pub module_version: Option<&'static str>,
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
    pub srq_limit: SrqLimit,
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
    /// The `hw_counters` are named as those of other drivers are.
    pub standard_counter_names: bool,
    /// `hw_rev` in sysfs is the PCI revision, and not the vendor's ID.
    pub reports_revision: bool,
    /// A region that the core refuses gives `EFAULT`, whatever the core's reason was.
    pub hides_region_errno: bool,
}

impl Release {
    /// Whether the driver is Broadcom's own, and not the one in Linux.
    pub fn is_broadcom(&self) -> bool {
        self.module_version.is_some()
    }
}

pub const LINUX_5_10: Release = Release {
    extended_commands: false,
    extended_modify_qp: false,
    dmabuf_method: false,
    extended_port_speed: false,
    unsupported_access: EINVAL,
    misreads_wrapped_get_context: false,
    abi_version: 1,
    module_version: None,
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
    srq_limit: SrqLimit::RingsQp,
    forces_remote_access: true,
    strict_udata: false,
    private_toggle_pages: false,
    pins_msn_table_exactly: false,
    rate_limit: false,
    raw_packet_qps: false,
    standard_counter_names: false,
    reports_revision: false,
    hides_region_errno: true,
};

pub const LINUX_6_1: Release = Release {
    extended_commands: true,
    extended_modify_qp: true,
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
    srq_limit: SrqLimit::Arms,
    hides_region_errno: false,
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
    standard_counter_names: true,
    reports_revision: true,
    ..LINUX_6_12
};

/// Broadcom's release 230, on the core of Linux 6.1.
pub const BROADCOM_230: Release = Release {
    abi_version: 6,
    module_version: Some("230.0.132.0"),
    exact_depths: true,
    resize_cq: true,
    dmabuf: true,
    reserves_wqes_on_every_chip: false,
    tells_qp_errors_apart: true,
    reports_qp_port: true,
    srq_limit: SrqLimit::OnlyRecords,
    forces_remote_access: false,
    hides_region_errno: false,
    ..LINUX_6_1
};

/// Broadcom's release 233, on the core of Linux 6.12.
pub const BROADCOM_233: Release = Release {
    extended_port_speed: true,
    unsupported_access: EOPNOTSUPP,
    abi_version: 8,
    module_version: Some("233.2.77.9"),
    driver_methods: true,
    rate_limit: true,
    reports_revision: true,
    ..BROADCOM_230
};

/// The same on a core so old that it has no ranged `mmap` entries, and no dma-bufs.
pub const BROADCOM_233_ABI_7: Release = Release {
    extended_commands: false,
    dmabuf_method: false,
    extended_port_speed: false,
    unsupported_access: EINVAL,
    abi_version: 7,
    driver_methods: false,
    dmabuf: false,
    ..BROADCOM_233
};
