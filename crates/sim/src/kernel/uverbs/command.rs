//! The commands that come by `write`, or wrapped in the `INVOKE_WRITE` method.

use std::mem::offset_of;

use bnxt_re::abi::uverbs::command::*;
use bnxt_re::abi::uverbs::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::events::FileKind;
use super::objects::Kind;
use super::session::{CreateOptions, Session};
use crate::kernel::driver::Mask;
use crate::kernel::errno::{EFAULT, EINVAL, ENOSPC, EOPNOTSUPP, Result, require};
use crate::kernel::release::Release;
use crate::kernel::udata::{Udata, fill, zero_extended};
use crate::log::Traced;
use crate::memory::Span;
use crate::model::COMPLETION_VECTORS;

const NUMBER_MASK: u32 = 0xff;
/// The units in which plain and extended commands give lengths.
const WORD: usize = 4;
const EXTENDED_WORD: usize = 8;

pub struct Command<'a> {
    pub number: u32,
    pub input: &'a [u8],
    pub output: Span,
    pub udata: Udata<'a>,
}

impl Command<'_> {
    fn request<T: FromBytes + IntoBytes>(&self) -> T {
        zero_extended(self.input)
    }

    fn reply(&self, reply: impl IntoBytes + Immutable) {
        fill(self.output, reply.as_bytes());
    }

    /// The `response_length` of an extended reply of `size` bytes.
    fn reply_length(&self, size: usize) -> u32 {
        self.output.len().min(size) as u32
    }

    /// An extended creation is the plain one `T` less its reply address, then a mask and flags.
    fn extended<T: FromBytes + IntoBytes>(&self, mask_offset: usize) -> Result<(T, CreateOptions)> {
        let plain = [Bare::default().as_bytes(), self.input].concat();
        let [comp_mask, flags]: [u32; 2] =
            zero_extended(plain.get(mask_offset..).unwrap_or_default());
        require(comp_mask == 0, EINVAL)?;
        Ok((zero_extended(&plain), CreateOptions { flags: flags.into(), event_file: None }))
    }

    fn reply_extended(&self, plain: impl IntoBytes + Immutable) {
        let length = self.reply_length(size_of_val(&plain) + size_of::<ExModifyQpReply>());
        let tail = ExModifyQpReply { comp_mask: 0, response_length: length };
        fill(self.output, &[plain.as_bytes(), tail.as_bytes()].concat());
    }
}

const EX_CREATE_CQ: u32 = EXTENDED | CREATE_CQ;
const EX_CREATE_QP: u32 = EXTENDED | CREATE_QP;

/// The least sizes of a command's request and reply, if this kernel has the command.
pub fn sizes(release: &Release, number: u32) -> Result<(usize, usize)> {
    const fn of<Request, Reply>() -> (usize, usize) {
        (size_of::<Request>(), size_of::<Reply>())
    }
    require(number & !(EXTENDED | NUMBER_MASK) == 0, EOPNOTSUPP)?;
    let has_extended = match number {
        EX_MODIFY_QP => release.extended_modify_qp,
        _ => release.extended_commands,
    };
    require(number & EXTENDED == 0 || has_extended, EOPNOTSUPP)?;
    Ok(match number {
        GET_CONTEXT => of::<Bare, GetContextReply>(),
        QUERY_DEVICE => of::<Bare, QueryDeviceReply>(),
        QUERY_PORT => of::<QueryPort, QueryPortReply>(),
        ALLOC_PD | CREATE_COMP_CHANNEL => of::<Bare, Handle>(),
        DEALLOC_PD | DESTROY_AH | DEREG_MR => of::<Handle, ()>(),
        CREATE_AH => of::<CreateAh, Handle>(),
        REG_MR => of::<RegMr, RegMrReply>(),
        CREATE_CQ => of::<CreateCq, CreateCqReply>(),
        RESIZE_CQ if release.resize_cq => of::<ResizeCq, ResizeCqReply>(),
        POLL_CQ if release.resize_cq => (size_of::<PollCq>(), offset_of!(PollCqReply, completion)),
        DESTROY_CQ => of::<HandleWithReply, DestroyCqReply>(),
        CREATE_QP => of::<CreateQp, CreateQpReply>(),
        QUERY_QP => of::<QueryQp, QueryQpReply>(),
        MODIFY_QP => of::<ModifyQp, ()>(),
        DESTROY_QP | DESTROY_SRQ => of::<HandleWithReply, Destroyed>(),
        CREATE_SRQ => of::<CreateSrq, CreateSrqReply>(),
        MODIFY_SRQ => of::<ModifySrq, ()>(),
        QUERY_SRQ => of::<HandleWithReply, QuerySrqReply>(),
        EX_QUERY_DEVICE => (size_of::<ExQueryDevice>(), offset_of!(ExQueryDeviceReply, odp_caps)),
        EX_CREATE_CQ => of::<CreateCq, (CreateCqReply, ExModifyQpReply)>(),
        EX_CREATE_QP => of::<CreateQp, (CreateQpReply, ExModifyQpReply)>(),
        EX_MODIFY_QP => of::<ModifyQp, ExModifyQpReply>(),
        EX_CREATE_FLOW if release.raw_packet_qps => of::<CreateFlow, Flow>(),
        EX_DESTROY_FLOW if release.raw_packet_qps => of::<Flow, ()>(),
        _ => return Err(EOPNOTSUPP),
    })
}

/// Takes a command as `write` brings it, with its header.
pub fn write(session: &mut Session, bytes: &[u8]) -> Result {
    let (header, rest) = CommandHeader::read_from_prefix(bytes).map_err(|_| EINVAL)?;
    let (least_in, least_out) = sizes(session.release(), header.command)?;
    let (in_words, out_words) = (usize::from(header.in_words), usize::from(header.out_words));
    let (body, core_in, address, room, core_out) = if header.command & EXTENDED == 0 {
        require(in_words * WORD == bytes.len(), EINVAL)?;
        require(rest.len() >= least_in && out_words * WORD >= least_out, ENOSPC)?;
        let room = if least_out == 0 { 0 } else { out_words * WORD };
        (rest, least_in, zero_extended::<Bare>(rest).response, room, least_out)
    } else {
        let (extension, body) = ExtendedHeader::read_from_prefix(rest).map_err(|_| EINVAL)?;
        let (core_in, core_out) = (in_words * EXTENDED_WORD, out_words * EXTENDED_WORD);
        let room = core_out + usize::from(extension.provider_out_words) * EXTENDED_WORD;
        require(
            core_in + usize::from(extension.provider_in_words) * EXTENDED_WORD == body.len(),
            EINVAL,
        )?;
        require(core_in >= least_in, ENOSPC)?;
        require(extension.reserved == 0 && (extension.response == 0) == (room == 0), EINVAL)?;
        require(room == 0 || core_out >= least_out, ENOSPC)?;
        (body, core_in, extension.response, room, core_out)
    };
    let (input, driver_input) = body.split_at(core_in);
    let (output, driver_output) =
        session.call.caller.buffer(address, room).ok_or(EFAULT)?.split(core_out);
    let udata = Udata {
        input: driver_input,
        output: driver_output,
        strict: session.release().strict_udata,
    };
    execute(session, &Command { number: header.command, input, output, udata })
}

pub fn execute(session: &mut Session, command: &Command) -> Result {
    session.call.driver.log.trace(|| Traced::Command {
        number: command.number,
        core: command.input.to_vec(),
        driver: command.udata.input.to_vec(),
    });
    if command.number == GET_CONTEXT {
        session.get_context(&command.udata)?;
        let async_fd = session.create_event_file(FileKind::Async)?;
        command.reply(GetContextReply { async_fd, num_comp_vectors: COMPLETION_VECTORS });
        return Ok(());
    }
    session.require_context()?;
    // The driver is shown its part of these, and has no use for it.
    if [REG_MR, MODIFY_SRQ, EX_CREATE_FLOW].contains(&command.number) {
        command.udata.request::<()>(0)?;
    }
    if command.number & EXTENDED == 0 {
        execute_plain(session, command)
    } else {
        execute_extended(session, command)
    }
}

fn execute_plain(session: &mut Session, command: &Command) -> Result {
    let (udata, options) = (&command.udata, CreateOptions::default());
    // An object's handle comes first in a request, or after the address of the reply.
    let first = command.request::<Handle>().handle;
    let second = command.request::<HandleWithReply>().handle;
    match command.number {
        QUERY_DEVICE => command.reply(session.call.query_device()),
        QUERY_PORT => {
            command.reply(session.call.query_port(command.request::<QueryPort>().port_num.into())?)
        }
        ALLOC_PD => command.reply(session.alloc_pd(udata)?),
        DEALLOC_PD => _ = session.destroy(first, Kind::Pd)?,
        CREATE_AH => command.reply(session.create_ah(&command.request(), udata)?),
        DESTROY_AH => _ = session.destroy(first, Kind::Ah)?,
        REG_MR => command.reply(session.reg_mr(&command.request(), None)?),
        DEREG_MR => _ = session.destroy(first, Kind::Mr)?,
        CREATE_COMP_CHANNEL => command.reply(session.create_event_file(FileKind::Channel)?),
        CREATE_CQ => command.reply(session.create_cq(&command.request(), options, udata)?),
        RESIZE_CQ => {
            let (id, cqe) = (session.id(second, Kind::Cq)?, command.request::<ResizeCq>().cqe);
            command.reply(session.abi.resize_cq(&mut session.call, id, cqe, udata)?);
        }
        POLL_CQ => {
            session.id(second, Kind::Cq).map(|id| session.call.poll_cq(id))?;
            command.reply(0_u32);
        }
        DESTROY_CQ => command.reply(session.destroy(second, Kind::Cq)?),
        CREATE_QP => command.reply(session.create_qp(&command.request(), options, udata)?),
        QUERY_QP => {
            command.reply(session.id(second, Kind::Qp).and_then(|id| session.call.query_qp(id))?)
        }
        MODIFY_QP => {
            let base: ModifyQp = command.request();
            require(base.attr_mask & Mask::RATE_LIMIT.bits() == 0, EOPNOTSUPP)?;
            session.modify_qp(&ExModifyQp { base, ..ExModifyQp::default() }, udata)?;
        }
        DESTROY_QP => command.reply(session.destroy(second, Kind::Qp)?.async_events_reported),
        CREATE_SRQ => command.reply(session.create_srq(&command.request(), options, udata)?),
        MODIFY_SRQ => session
            .id(first, Kind::Srq)
            .and_then(|id| session.call.modify_srq(id, &command.request()))?,
        QUERY_SRQ => {
            command.reply(session.id(second, Kind::Srq).and_then(|id| session.call.query_srq(id))?)
        }
        DESTROY_SRQ => command.reply(session.destroy(second, Kind::Srq)?.async_events_reported),
        _ => return Err(EOPNOTSUPP),
    }
    Ok(())
}

fn execute_extended(session: &mut Session, command: &Command) -> Result {
    let udata = &command.udata;
    match command.number {
        EX_QUERY_DEVICE => {
            require(command.request::<ExQueryDevice>() == ExQueryDevice::default(), EINVAL)?;
            session.abi.query_device(&mut session.call, udata)?;
            let base = session.call.query_device();
            command.reply(ExQueryDeviceReply {
                base,
                response_length: command.reply_length(size_of::<ExQueryDeviceReply>()),
                device_cap_flags_ex: base.device_cap_flags.into(),
                ..ExQueryDeviceReply::default()
            });
        }
        EX_CREATE_CQ => {
            let (request, options) = command.extended(offset_of!(CreateCq, reserved))?;
            command.reply_extended(session.create_cq(&request, options, udata)?);
        }
        EX_CREATE_QP => {
            let (request, options) = command.extended(size_of::<CreateQp>())?;
            command.reply_extended(session.create_qp(&request, options, udata)?);
        }
        EX_MODIFY_QP => {
            session.modify_qp(&command.request(), udata)?;
            command.reply_extended(());
        }
        EX_CREATE_FLOW => command
            .reply(Flow { comp_mask: 0, flow_handle: session.create_flow(&command.request())? }),
        EX_DESTROY_FLOW => {
            _ = session.destroy(command.request::<Flow>().flow_handle, Kind::Flow)?
        }
        _ => return Err(EOPNOTSUPP),
    }
    Ok(())
}
