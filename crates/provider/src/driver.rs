//! Registers the provider with libibverbs, and opens and closes contexts.

use std::ffi::CStr;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::{Arc, Once};

use bnxt_re::abi::driver::ABI_VERSION;
use bnxt_re::abi::ioctl::DRIVER_BNXT_RE;
use bnxt_re::abi::libibverbs::DECLINING;
use bnxt_re::abi::uverbs::event;
use bnxt_re::abi::vendor;
use bnxt_re::driver::check_abi;
use bnxt_re::kernel::discovery::SysfsDevice;
use bnxt_re::kernel::linux::{Linux, Node};
use bnxt_re::{Error, resource};
use libc::{c_int, c_void};
use parking_lot::Mutex;

use crate::c::library::{LIBIBVERBS, Library};
use crate::c::private::*;
use crate::c::{Function, ibv_async_event, ibv_context, ibv_device};
use crate::context::{Context, State};
use crate::libibverbs::Libibverbs;
use crate::objects::Qp;
use crate::report::{explain, pointer, status, warn};
use crate::warnings::Warnings;
use crate::{address, cq, cq_ex, domain, flow, memory, poll, post, qp, qp_attr, query, srq};

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    // This object has its own copy of `tracing`, so no other subscriber is displaced.
    _ = tracing::subscriber::set_global_default(Warnings(explain));
    bnxt_re_rs_register();
}

/// Registers with each libibverbs of the process, once: see `REGISTER_SYMBOL`.
#[unsafe(no_mangle)]
extern "C" fn bnxt_re_rs_register() {
    static SEEN: Mutex<Vec<Library>> = Mutex::new(Vec::new());
    status(|| {
        let mut copies = Library::loaded(LIBIBVERBS);
        if copies.is_empty() {
            explain(format_args!("libibverbs is not loaded, so there is nothing to serve"));
        }
        {
            // Not held for longer, since a constructor runs with the loader's lock.
            let mut seen = SEEN.lock();
            copies.retain(|copy| !seen.contains(copy));
            seen.extend(&copies);
        }
        for copy in copies {
            match Libibverbs::measure(copy) {
                Ok(library) => register(library),
                Err(why) => warn(format_args!("{DECLINING}: {why}")),
            }
        }
        Ok(())
    });
}

/// The table that one libibverbs gets, and keeps a pointer to in each device.
#[repr(C)]
struct Registration {
    ops: verbs_device_ops,
    library: Libibverbs,
}

fn register(library: Libibverbs) {
    let entry = |kind, key| verbs_match_ent { kind, key, ..Default::default() };
    let pattern =
        |text: &'static CStr| entry(VERBS_MATCH_MODALIAS, text.as_ptr().expose_provenance() as u64);
    // Matches by driver id are tried first. The patterns are for kernels that do not give one.
    let table = Box::leak(Box::new([
        entry(VERBS_MATCH_DRIVER_ID, DRIVER_BNXT_RE.into()),
        pattern(c"pci:v000014E4d*"),
        pattern(c"auxiliary:bnxt_en.*"),
        pattern(c"rdma_device:Nbnxt_re*"),
        verbs_match_ent::default(),
    ]));
    let ops = verbs_device_ops {
        name: c"bnxt_re_rs".as_ptr(),
        match_min_abi_version: ABI_VERSION,
        match_max_abi_version: *vendor::ABI_VERSIONS.end(),
        match_table: table.as_ptr(),
        static_providers: 0,
        match_device: function!(match_device),
        alloc_context: function!(alloc_context),
        import_context: 0,
        alloc_device: function!(alloc_device),
        uninit_device: function!(uninit_device),
    };
    let register_driver = library.register_driver;
    // SAFETY: the tables are never freed.
    unsafe { register_driver(Box::into_raw(Box::new(Registration { ops, library })).cast()) };
}

/// Declining here lets another provider take the device, as failing later would not.
unsafe extern "C" fn match_device(device: &verbs_sysfs_dev) -> bool {
    const UNKNOWN_DRIVER: u32 = 0;
    if device.matched.is_null() || ![UNKNOWN_DRIVER, DRIVER_BNXT_RE].contains(&device.driver_id) {
        return false;
    }
    // SAFETY: the name is a C string.
    let name = unsafe { CStr::from_ptr(device.ibdev_name.as_ptr()) }.to_string_lossy().into();
    let sysfs = SysfsDevice {
        host: Arc::new(Linux),
        name,
        node: String::new(),
        driver_abi: device.abi_ver,
    };
    // Broadcom's PCI id is in the table, and bng_re's devices have it too.
    if device.driver_id == UNKNOWN_DRIVER && sysfs.has_other_driver() {
        return false;
    }
    let Err(error) = check_abi(sysfs.driver_abi) else {
        return true;
    };
    // libibverbs asks more than once.
    static SAID: Once = Once::new();
    SAID.call_once(|| warn(format_args!("leaving {} to other providers: {error}", sysfs.name)));
    false
}

/// A device, and the kernel ABI that libibverbs found for it.
#[repr(C)]
struct Device {
    verbs: verbs_device,
    abi: u32,
}

extern "C" fn alloc_device(sysfs: &verbs_sysfs_dev) -> Box<Device> {
    let verbs =
        verbs_device { core_support: CORE_SUPPORT_OPTIONAL_MR_ACCESS, ..Default::default() };
    Box::new(Device { verbs, abi: sysfs.abi_ver })
}

extern "C" fn uninit_device(_: Box<Device>) {}

/// Returns a `verbs_context`, which has our [`Context`] at its end. It owns `cmd_fd` from now on.
unsafe extern "C" fn alloc_context(
    device: *mut ibv_device,
    cmd_fd: c_int,
    _: *mut c_void,
) -> *mut c_void {
    pointer(|| {
        // SAFETY: `alloc_device` made the device, and libibverbs gave it the table of `register`.
        let library = unsafe {
            let ops = (*device.cast::<Device>()).verbs.ops;
            &(*std::ptr::with_exposed_provenance::<Registration>(ops)).library
        };
        let size = library.context_offset + size_of::<Context>();
        // SAFETY: the allocation has room for the library's context and for ours, which overlap in
        // `ibv_context`. `free_context` ends all use of the descriptor before it is closed.
        unsafe {
            let whole = (library.alloc_context)(device, cmd_fd, size, 0, DRIVER_BNXT_RE);
            if whole.is_null() {
                return Err(Error::kernel("open_device")(std::io::Error::last_os_error()));
            }
            let node = Box::new(Node(BorrowedFd::borrow_raw(cmd_fd)));
            let (resources, async_fd) =
                resource::context::Context::open(node, (*device.cast::<Device>()).abi)
                    .inspect_err(|error| {
                        // Only an open device tells its chip, and an errno could not name that.
                        if matches!(error, Error::Unsupported { .. }) {
                            warn(format_args!("{error}"));
                        }
                        (library.uninit_context)(whole);
                        libc::free(whole);
                    })?;
            let context = whole.byte_add(library.context_offset).cast::<Context>();
            (*context).ibv.async_fd = async_fd.into_raw_fd();
            (*context).ibv.num_comp_vectors = resources.completion_vectors as i32;
            (&raw mut (*context).state).write(State::new(resources, library));
            let ops: Vec<Function> = library.ops.iter().map(|name| operation(name)).collect();
            (library.set_ops)(whole, ops.as_ptr());
            Ok(whole)
        }
    })
}

unsafe extern "C" fn free_context(context: *mut ibv_context) {
    status(|| {
        // SAFETY: `alloc_context` made it, and nothing uses it after this call.
        unsafe {
            let state = (&raw const (*context.cast::<Context>()).state).read();
            let whole = context.byte_sub(state.library.context_offset).cast();
            let library = state.library;
            // Closing the descriptor would stop no queue: our mappings keep the file open.
            drop(state);
            (library.uninit_context)(whole);
            libc::free(whole);
        }
        Ok(())
    });
}

/// Our function for an entry of `verbs_context_ops`. Zero keeps the library's refusal.
fn operation(name: &str) -> Function {
    macro_rules! by_name {
        ($($module:ident::{$($verb:ident),*})*) => {
            match name {
                $($(stringify!($verb) => function!($module::$verb),)*)*
                _ => 0,
            }
        };
    }
    by_name! {
        self::{free_context, async_event}
        query::{query_device_ex, query_port}
        domain::{alloc_pd, alloc_parent_domain, dealloc_pd, alloc_td, dealloc_td}
        address::{create_ah, destroy_ah}
        memory::{reg_mr, reg_dmabuf_mr, dereg_mr}
        cq::{create_cq, req_notify_cq, resize_cq, destroy_cq}
        poll::{poll_cq}
        cq_ex::{create_cq_ex}
        srq::{create_srq, modify_srq, query_srq, destroy_srq}
        qp::{create_qp, create_qp_ex, destroy_qp}
        qp_attr::{modify_qp, query_qp, modify_qp_rate_limit}
        post::{post_send, post_recv, post_srq_recv}
        flow::{create_flow, destroy_flow}
    }
}

/// Sees each async event before the program does. The element lives until that acknowledges it.
unsafe extern "C" fn async_event(context: *mut ibv_context, event: &ibv_async_event) {
    let (element, kind) = (event.element, event.event_type);
    status(|| {
        // SAFETY: the event's type says what its element is.
        unsafe {
            match kind {
                event::DEVICE_FATAL => {
                    Context::state(context).for_each_qp(|qp| qp.note_event(kind))
                }
                _ if event::QP_FAILURES.contains(&kind) => {
                    Qp::state(element.cast()).qp.note_event(kind)
                }
                _ => {}
            }
        }
        Ok(())
    });
}
