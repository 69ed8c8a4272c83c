//! The public part of each verbs object.

use libc::{c_char, c_void, pthread_cond_t, pthread_mutex_t};

/// A function's address, in a table that C calls through. Zero is none.
pub type Function = usize;

c_structs! {
    struct ibv_device {
        _ops: [Function; 2],
        node_type: u32,
        transport_type: u32,
        name: [c_char; 64],
        dev_name: [c_char; 64],
        dev_path: [c_char; 256],
        ibdev_path: [c_char; 256],
    }

    struct ibv_context_ops {
        _compat_query_device: Function,
        _compat_query_port: Function,
        _compat_alloc_pd: Function,
        _compat_dealloc_pd: Function,
        _compat_reg_mr: Function,
        _compat_rereg_mr: Function,
        _compat_dereg_mr: Function,
        alloc_mw: Function,
        bind_mw: Function,
        dealloc_mw: Function,
        _compat_create_cq: Function,
        poll_cq: Function,
        req_notify_cq: Function,
        _compat_cq_event: Function,
        _compat_resize_cq: Function,
        _compat_destroy_cq: Function,
        _compat_create_srq: Function,
        _compat_modify_srq: Function,
        _compat_query_srq: Function,
        _compat_destroy_srq: Function,
        post_srq_recv: Function,
        _compat_create_qp: Function,
        _compat_query_qp: Function,
        _compat_modify_qp: Function,
        _compat_destroy_qp: Function,
        post_send: Function,
        post_recv: Function,
        _compat_create_ah: Function,
        _compat_destroy_ah: Function,
        _compat_attach_mcast: Function,
        _compat_detach_mcast: Function,
        _compat_async_event: Function,
    }

    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: i32,
        async_fd: i32,
        num_comp_vectors: i32,
        mutex: pthread_mutex_t,
        abi_compat: *mut c_void,
    }

    struct ibv_td {
        context: *mut ibv_context,
    }

    struct ibv_pd {
        context: *mut ibv_context,
        handle: u32,
    }

    struct ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    struct ibv_ah {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        handle: u32,
    }

    struct ibv_flow {
        comp_mask: u32,
        context: *mut ibv_context,
        handle: u32,
    }

    struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: i32,
        refcnt: i32,
    }

    /// It starts as `ibv_cq` does, so it serves for both.
    prefix ibv_cq_ex {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: i32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
        comp_mask: u32,
        status: u32,
        wr_id: u64,
        start_poll: Function,
        next_poll: Function,
        end_poll: Function,
        read_opcode: Function,
        read_vendor_err: Function,
        read_byte_len: Function,
        read_imm_data: Function,
        read_qp_num: Function,
        read_src_qp: Function,
        read_wc_flags: Function,
        read_slid: Function,
        read_sl: Function,
        read_dlid_path_bits: Function,
        read_completion_ts: Function,
        read_cvlan: Function,
        read_flow_tag: Function,
        read_tm_info: Function,
        read_completion_wallclock_ns: Function,
    }

    struct ibv_srq {
        context: *mut ibv_context,
        srq_context: *mut c_void,
        pd: *mut ibv_pd,
        handle: u32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    }

    struct ibv_qp {
        context: *mut ibv_context,
        qp_context: *mut c_void,
        pd: *mut ibv_pd,
        send_cq: *mut ibv_cq_ex,
        recv_cq: *mut ibv_cq_ex,
        srq: *mut ibv_srq,
        handle: u32,
        qp_num: u32,
        state: u32,
        qp_type: u32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    }

    prefix ibv_qp_ex {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: Function,
        wr_atomic_fetch_add: Function,
        wr_bind_mw: Function,
        wr_local_inv: Function,
        wr_rdma_read: Function,
        wr_rdma_write: Function,
        wr_rdma_write_imm: Function,
        wr_send: Function,
        wr_send_imm: Function,
        wr_send_inv: Function,
        wr_send_tso: Function,
        wr_set_ud_addr: Function,
        wr_set_xrc_srqn: Function,
        wr_set_inline_data: Function,
        wr_set_inline_data_list: Function,
        wr_set_sge: Function,
        wr_set_sge_list: Function,
        wr_start: Function,
        wr_complete: Function,
        wr_abort: Function,
    }

    struct ibv_async_event {
        element: *mut c_void,
        event_type: u32,
    }
}
