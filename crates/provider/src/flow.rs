//! Flow rules, which steer packets to a raw packet QP.

use bnxt_re::abi::uverbs::CreateFlow;
use bnxt_re::{Error, Result};
use libc::c_int;

use crate::c::*;
use crate::context::Context;
use crate::objects::{Flow, Qp, verbs_qp};
use crate::report::{only_known, pointer, status};

const VERB: &str = "create_flow";

/// Appends the kernel's form of the specification at `spec`, and returns the program's size for it.
///
/// Both forms are a type, a size, a filter and a mask, but they are padded differently.
unsafe fn translate(spec: *const u8, into: &mut Vec<u8>) -> Result<usize> {
    // SAFETY: every specification starts with these two.
    let (kind, size) = unsafe {
        (spec.cast::<u32>().read_unaligned(), spec.add(4).cast::<u16>().read_unaligned())
    };
    // Where the program's filter starts, its size, and the size of the kernel's.
    let (kernel_kind, start, ours, theirs): (_, usize, usize, usize) = match kind {
        IBV_FLOW_SPEC_ETH => (kind, 6, 16, 16),
        IBV_FLOW_SPEC_IPV4 => (kind, 8, 8, 12),
        IBV_FLOW_SPEC_IPV4_EXT => (IBV_FLOW_SPEC_IPV4, 8, 12, 12),
        IBV_FLOW_SPEC_IPV6 => (kind, 8, 40, 40),
        IBV_FLOW_SPEC_TCP | IBV_FLOW_SPEC_UDP => (kind, 6, 4, 4),
        _ => {
            return Err(Error::unsupported(
                VERB,
                format!("specification type {kind:#x} is not Ethernet, IP, TCP or UDP"),
            ));
        }
    };
    if usize::from(size) < start + 2 * ours {
        return Err(Error::limit(
            VERB,
            "a specification's size",
            size.into(),
            (start + 2 * ours) as u64,
        ));
    }
    into.extend(kernel_kind.to_ne_bytes());
    into.extend((8 + 2 * theirs as u32).to_le_bytes());
    for offset in [start, start + ours] {
        // SAFETY: the specification is that long.
        into.extend(unsafe { std::slice::from_raw_parts(spec.add(offset), ours) });
        into.resize(into.len() + theirs - ours, 0);
    }
    Ok(size.into())
}

pub unsafe extern "C" fn create_flow(
    qp: *mut verbs_qp,
    attr: *const ibv_flow_attr,
) -> *mut ibv_flow {
    // SAFETY: the QP is live, and the specifications follow the attributes.
    pointer(|| unsafe {
        let ibv_flow_attr { comp_mask, r#type, priority, num_of_specs, port, flags, .. } = *attr;
        only_known(VERB, "comp_mask", comp_mask, 0)?;
        let (mut spec, mut specs) = (attr.add(1).cast::<u8>(), Vec::new());
        for _ in 0..num_of_specs {
            spec = spec.add(translate(spec, &mut specs)?);
        }
        let (context, target) = ((*qp).ex.qp_base.context, &Qp::checked(VERB, qp)?.qp.object);
        let (qp_handle, size) = (target.handle(), specs.len() as u16);
        let flow = CreateFlow {
            qp_handle,
            flow_type: r#type,
            size,
            priority,
            num_of_specs,
            port,
            flags,
            ..Default::default()
        };
        let object = target.uverbs().create_flow(&flow, &specs)?;
        Ok(Context::state(context)
            .adopt(ibv_flow { comp_mask: 0, context, handle: object.handle() }, object))
    })
}

pub unsafe extern "C" fn destroy_flow(flow: *mut ibv_flow) -> c_int {
    // SAFETY: the flow is live, and the program is done with it.
    status(|| unsafe {
        Flow::checked("destroy_flow", flow)?.destroy()?;
        Context::state((*flow).context).release(flow);
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_ipv4_filter_is_padded_for_the_kernel() {
        let spec = [[0x30, 0, 0, 0], [24, 0, 0, 0], [1; 4], [2; 4], [3; 4], [4; 4]].concat();
        let mut kernel = Vec::new();
        // SAFETY: the specification is whole.
        let size = unsafe { translate(spec.as_ptr(), &mut kernel) }.unwrap();
        assert_eq!(size, 24);
        let expected =
            [[0x30, 0, 0, 0], [32, 0, 0, 0], [1; 4], [2; 4], [0; 4], [3; 4], [4; 4], [0; 4]];
        assert_eq!(kernel, expected.concat());
    }
}
