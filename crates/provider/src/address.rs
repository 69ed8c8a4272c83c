//! Address handles, and addresses between verbs' form and the kernel's.

use bnxt_re::abi::uverbs::QpDest;
use libc::c_int;

use crate::c::*;
use crate::context::Context;
use crate::objects::{Ah, AhState, Child, Pd};
use crate::report::{pointer, status};

pub fn destination(attr: &ibv_ah_attr) -> QpDest {
    let ibv_global_route { dgid: [high, low], flow_label, sgid_index, hop_limit, traffic_class } =
        attr.grh;
    let &ibv_ah_attr { dlid, sl, src_path_bits, static_rate, is_global, port_num, .. } = attr;
    let dgid = (u128::from(low) << 64 | u128::from(high)).to_le_bytes();
    QpDest {
        dgid,
        flow_label,
        dlid,
        reserved: 0,
        sgid_index,
        hop_limit,
        traffic_class,
        sl,
        src_path_bits,
        static_rate,
        is_global,
        port_num,
    }
}

pub fn ah_attr(dest: &QpDest) -> ibv_ah_attr {
    let &QpDest {
        flow_label,
        dlid,
        sgid_index,
        hop_limit,
        traffic_class,
        sl,
        src_path_bits,
        static_rate,
        is_global,
        port_num,
        ..
    } = dest;
    let gid = u128::from_le_bytes(dest.dgid);
    let grh = ibv_global_route {
        dgid: [gid as u64, (gid >> 64) as u64],
        flow_label,
        sgid_index,
        hop_limit,
        traffic_class,
    };
    ibv_ah_attr { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num }
}

pub unsafe extern "C" fn create_ah(pd: *mut ibv_pd, attr: &ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: the domain is live.
    pointer(|| unsafe {
        let (context, domain) = ((*pd).context, Pd::checked("create_ah", pd)?);
        let owner = Context::state(context);
        let (object, id) = owner.resources.create_ah(&domain.object, destination(attr).into())?;
        let ah = ibv_ah { context, pd, handle: object.handle() };
        Ok(owner.adopt(ah, AhState { id, child: Child { object, _pd: domain.clone() } }))
    })
}

pub unsafe extern "C" fn destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the handle is live, and the program is done with it.
    status(|| unsafe {
        Ah::checked("destroy_ah", ah)?.child.object.destroy()?;
        Context::state((*ah).context).release(ah);
        Ok(())
    })
}
