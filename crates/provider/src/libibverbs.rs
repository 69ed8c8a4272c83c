//! Measures the private layouts of a libibverbs.
//!
//! The private ABI's number does not fix them: they have grown within ABIs 34 and 59.

use std::mem::offset_of;

use bnxt_re::abi::libibverbs::{PRIVATE_ABIS, release_in_name};
use libc::{c_int, c_void};

use crate::c::library::{Library, file_at};
use crate::c::private::{VERBS_QP_EX, verbs_device_ops};
use crate::c::{Function, ibv_context, ibv_context_ops, ibv_device, ibv_qp_ex};

/// `verbs_context_ops`, which is in alphabetical order. A number after a name is the size that
/// the table had when that name was added.
const OPS: &str = "advise_mr alloc_buf:83 alloc_dm alloc_dmah:79 alloc_mw alloc_null_mr \
    alloc_parent_domain alloc_pd alloc_td async_event attach_counters_point_flow attach_mcast \
    bind_mw close_xrcd cq_event create_ah create_comp_cntr:93 create_counters create_cq \
    create_cq_ex create_flow create_flow_action_esp create_qp create_qp_ex create_rwq_ind_table \
    create_srq create_srq_ex create_wq dealloc_dmah:79 dealloc_mw dealloc_pd dealloc_td dereg_mr \
    destroy_ah destroy_comp_cntr:93 destroy_counters destroy_cq destroy_flow destroy_flow_action \
    destroy_qp destroy_rwq_ind_table destroy_srq destroy_wq detach_mcast dm_export_dmabuf_fd:81 \
    free_buf:83 free_context free_dm get_srq_num import_dm import_mr import_pd inc_comp_cntr:93 \
    inc_err_comp_cntr:93 modify_cq modify_flow_action_esp modify_qp modify_qp_rate_limit \
    modify_srq modify_wq open_qp open_xrcd poll_cq post_recv post_send post_srq_ops post_srq_recv \
    qp_attach_comp_cntr:93 query_comp_cntr_caps:93 query_device_ex query_ece query_port \
    query_port_speed:81 query_qp query_qp_data_in_order query_rt_values query_srq \
    read_comp_cntr:93 read_counters read_err_comp_cntr:93 reg_dm_mr reg_dmabuf_mr reg_mr \
    reg_mr_ex:79 req_notify_cq rereg_mr resize_cq set_comp_cntr:93 set_ece set_err_comp_cntr:93 \
    unimport_dm unimport_mr unimport_pd";

/// Far more words than any table or context has.
const SCRATCH_WORDS: usize = 512;
/// How many words after `ibv_qp_ex`, as far as we know it, may hold `verbs_qp.comp_mask`.
pub const QP_TAIL_WORDS: usize = 8;

type SetOps = unsafe extern "C" fn(*mut c_void, *const Function);

pub struct Libibverbs {
    pub register_driver: unsafe extern "C" fn(*const verbs_device_ops),
    pub alloc_context:
        unsafe extern "C" fn(*mut ibv_device, c_int, usize, usize, u32) -> *mut c_void,
    pub uninit_context: unsafe extern "C" fn(*mut c_void),
    pub set_ops: SetOps,
    /// The names in `verbs_context_ops`.
    pub ops: Vec<&'static str>,
    /// Where `ibv_context` lies in `verbs_context`.
    pub context_offset: usize,
    /// Which word after `ibv_qp_ex` is `verbs_qp.comp_mask`.
    pub qp_mask_word: usize,
    /// Whether `ibv_port_attr` has `active_speed_ex`.
    pub has_extended_speed: bool,
}

impl Libibverbs {
    /// The error says, in words, why `library` is not one that we know.
    pub fn measure(library: Library) -> Result<Self, String> {
        // SAFETY: these functions have had the same types in every ABI that is listed.
        unsafe {
            let register =
                |abi| library.private_function(abi, &format!("verbs_register_driver_{abi}"));
            let (abi, register_driver) = (PRIVATE_ABIS.into_iter())
                .find_map(|abi| Some((abi, register(abi)?)))
                .ok_or(format!("its private ABI is none of {PRIVATE_ABIS:?}"))?;
            let set_ops: SetOps = required(library, abi, "verbs_set_ops")?;
            let (ops, context_offset) = measure_ops(set_ops)?;
            let release = file_at(set_ops as usize).and_then(|file| release_in_name(&file));
            Ok(Self {
                register_driver,
                alloc_context: required(library, abi, "_verbs_init_and_alloc_context")?,
                uninit_context: required(library, abi, "verbs_uninit_context")?,
                set_ops,
                ops,
                context_offset,
                qp_mask_word: measure_qp(library).ok_or("its extended QP has an unknown layout")?,
                has_extended_speed: abi > 34 || release >= Some(49),
            })
        }
    }
}

unsafe fn required<F>(library: Library, abi: u32, name: &str) -> Result<F, String> {
    // SAFETY: the caller knows the function's type.
    unsafe { library.private_function(abi, name) }.ok_or(format!("it has no {name}"))
}

/// Has the library install a table of numbered markers in scratch memory, and sees where they go.
unsafe fn measure_ops(set_ops: SetOps) -> Result<(Vec<&'static str>, usize), String> {
    let markers: Vec<Function> = (1..=SCRATCH_WORDS).collect();
    let mut private = vec![0; SCRATCH_WORDS];
    // Wherever the context has its `priv` pointer, it leads to `private`.
    let mut context = vec![private.as_mut_ptr().expose_provenance(); SCRATCH_WORDS];
    // SAFETY: the function only copies words from the table to these two.
    unsafe { set_ops(context.as_mut_ptr().cast(), markers.as_ptr()) };

    let count = private.into_iter().max().unwrap_or(0);
    let name_if_present = |entry: &'static str| match entry.split_once(':') {
        Some((name, since)) => {
            since.parse().is_ok_and(|since: usize| since <= count).then_some(name)
        }
        None => Some(entry),
    };
    let ops: Vec<_> = OPS.split_whitespace().filter_map(name_if_present).collect();
    let marker = |name| ops.iter().position(|op| *op == name).map(|index| index + 1);
    let landmarks = [
        ("alloc_pd", offset_of!(ibv_context_ops, _compat_alloc_pd)),
        ("create_qp", offset_of!(ibv_context_ops, _compat_create_qp)),
        ("destroy_qp", offset_of!(ibv_context_ops, _compat_destroy_qp)),
        ("post_send", offset_of!(ibv_context_ops, post_send)),
        ("req_notify_cq", offset_of!(ibv_context_ops, req_notify_cq)),
    ];
    let starts_context = |start: &usize| {
        landmarks.iter().all(|&(name, offset)| {
            let word = (start + offset_of!(ibv_context, ops) + offset) / size_of::<Function>();
            context.get(word).copied() == marker(name)
        })
    };
    let offset = (0..SCRATCH_WORDS).map(|word| word * size_of::<Function>()).find(starts_context);
    match offset {
        Some(offset) if ops.len() == count => Ok((ops, offset)),
        _ => Err(format!("its table of {count} operations has an unknown layout")),
    }
}

/// `ibv_qp_ex` has grown, and with it the place of the mask that `ibv_qp_to_qp_ex` reads.
fn measure_qp(library: Library) -> Option<usize> {
    const KNOWN_WORDS: usize = size_of::<ibv_qp_ex>() / size_of::<u64>();
    // SAFETY: the function has always had this type.
    let to_qp_ex: unsafe extern "C" fn(*mut u64) -> *mut c_void =
        unsafe { library.function(c"ibv_qp_to_qp_ex")? };
    (0..QP_TAIL_WORDS).find(|word| {
        let mut qp = vec![0; SCRATCH_WORDS];
        qp[KNOWN_WORDS + word] = VERBS_QP_EX;
        // SAFETY: the function reads one word of the scratch QP.
        !unsafe { to_qp_ex(qp.as_mut_ptr()) }.is_null()
    })
}
