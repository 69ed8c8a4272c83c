//! The commands that come by `write`, or wrapped in the `INVOKE_WRITE` method.

use std::mem::offset_of;
use std::os::fd::RawFd;

use bnxt_re::abi::uverbs::command::*;
use bnxt_re::abi::uverbs::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::objects::Kind;
use super::state_table::Mask;
use super::{EFAULT, EINVAL, ENOSPC, EOPNOTSUPP, Result, Session, query, require};
use crate::log::Traced;
use crate::memory::Span;
use crate::model::{COMPLETION_VECTORS, Linux, Model};

const NUMBER_MASK: u32 = 0xff;
/// The units in which plain and extended commands give lengths.
const WORD: usize = 4;
const EXTENDED_WORD: usize = 8;

/// As much of a `T` as `bytes` hold, and then zeros.
pub fn zero_extended<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    let length = bytes.len().min(size_of::<T>());
    value.as_mut_bytes()[..length].copy_from_slice(&bytes[..length]);
    value
}

/// Stores as much of `value` as fits, and zeros after it.
pub fn fill(out: Span, value: &[u8]) {
    let (head, tail) = out.split(value.len());
    head.write(0, &value[..head.len()]);
    tail.write(0, &vec![0; tail.len()]);
}

/// The driver's part of a command and of its reply.
pub struct DriverData<'a> {
    pub input: &'a [u8],
    pub output: Span,
}

impl DriverData<'_> {
    /// The driver's request, of which the first `least` bytes must be there.
    ///
    /// The newest driver alone insists on that, and on zeros after what it knows. It also clears
    /// the room that its reply does not fill.
    pub fn request<T: FromBytes + IntoBytes>(&self, model: Model, least: usize) -> Result<T> {
        if model.is_newest() {
            require(self.input.len() >= least, EINVAL)?;
            let mut unknown = self.input.iter().skip(size_of::<T>());
            require(unknown.all(|&byte| byte == 0), EOPNOTSUPP)?;
            fill(self.output, &[]);
        }
        Ok(zero_extended(self.input))
    }

    /// Leaves the rest of the room untouched.
    pub fn reply(&self, reply: &[u8]) {
        self.output.write(0, &reply[..reply.len().min(self.output.len())]);
    }
}

/// What only the newer ways to create a queue can say.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    pub flags: u64,
    pub event_file: Option<RawFd>,
}

pub struct Command<'a> {
    pub number: u32,
    pub input: &'a [u8],
    pub output: Span,
    pub driver: DriverData<'a>,
}

impl Command<'_> {
    fn request<T: FromBytes + IntoBytes>(&self) -> T {
        zero_extended(self.input)
    }

    fn handle(&self) -> u32 {
        self.request::<Handle>().handle
    }

    fn handle_after_response(&self) -> u32 {
        self.request::<HandleWithReply>().handle
    }

    fn reply(&self, reply: impl IntoBytes + Immutable) {
        fill(self.output, reply.as_bytes());
    }

    /// The `response_length` of an extended reply of `size` bytes.
    fn reply_length(&self, size: usize) -> u32 {
        self.output.len().min(size) as u32
    }

    /// An extended creation is the plain one `T` less its reply address, then a mask and flags.
    fn extended<T: FromBytes + IntoBytes>(&self, mask_offset: usize) -> Result<(T, Extras)> {
        let plain = [Bare::default().as_bytes(), self.input].concat();
        let [comp_mask, flags]: [u32; 2] =
            zero_extended(plain.get(mask_offset..).unwrap_or_default());
        require(comp_mask == 0, EINVAL)?;
        Ok((zero_extended(&plain), Extras { flags: flags.into(), event_file: None }))
    }

    fn reply_extended(&self, plain: impl IntoBytes + Immutable) {
        let length = self.reply_length(size_of_val(&plain) + size_of::<ExModifyQpReply>());
        let tail = ExModifyQpReply { comp_mask: 0, response_length: length };
        fill(self.output, &[plain.as_bytes(), tail.as_bytes()].concat());
    }
}

const EX_CREATE_CQ: u32 = EXTENDED | CREATE_CQ;
const EX_CREATE_QP: u32 = EXTENDED | CREATE_QP;
/// Commands whose driver's part reaches the driver, which has no use for it.
const WITHOUT_DRIVER_REQUEST: [u32; 8] = [
    ALLOC_PD,
    CREATE_AH,
    REG_MR,
    MODIFY_QP,
    MODIFY_SRQ,
    EX_QUERY_DEVICE,
    EX_MODIFY_QP,
    EX_CREATE_FLOW,
];

/// The least sizes of a command's request and reply, if this kernel has the command.
pub fn sizes(model: Model, number: u32) -> Result<(usize, usize)> {
    const fn of<Request, Reply>() -> (usize, usize) {
        (size_of::<Request>(), size_of::<Reply>())
    }
    require(number & !(EXTENDED | NUMBER_MASK) == 0, EOPNOTSUPP)?;
    require(number & EXTENDED == 0 || model.linux > Linux::V5_10, EOPNOTSUPP)?;
    Ok(match number {
        GET_CONTEXT => of::<Bare, GetContextReply>(),
        QUERY_DEVICE => of::<Bare, QueryDeviceReply>(),
        QUERY_PORT => of::<QueryPort, QueryPortReply>(),
        ALLOC_PD | CREATE_COMP_CHANNEL => of::<Bare, Handle>(),
        DEALLOC_PD | DESTROY_AH | DEREG_MR => of::<Handle, ()>(),
        CREATE_AH => of::<CreateAh, Handle>(),
        REG_MR => of::<RegMr, RegMrReply>(),
        CREATE_CQ => of::<CreateCq, CreateCqReply>(),
        RESIZE_CQ if model.is_modern() => of::<ResizeCq, ResizeCqReply>(),
        POLL_CQ if model.is_modern() => (size_of::<PollCq>(), offset_of!(PollCqReply, completion)),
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
        EX_CREATE_FLOW if model.is_newest() => of::<CreateFlow, Flow>(),
        EX_DESTROY_FLOW if model.is_newest() => of::<Flow, ()>(),
        _ => return Err(EOPNOTSUPP),
    })
}

impl Session<'_> {
    pub(super) fn write(&mut self, bytes: &[u8]) -> Result {
        let (header, rest) = CommandHeader::read_from_prefix(bytes).map_err(|_| EINVAL)?;
        let (least_in, least_out) = sizes(self.driver.model, header.command)?;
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
            self.caller.buffer(address, room).ok_or(EFAULT)?.split(core_out);
        let driver = DriverData { input: driver_input, output: driver_output };
        self.execute(&Command { number: header.command, input, output, driver })
    }

    pub(super) fn execute(&mut self, command: &Command) -> Result {
        self.nic.resources.log.trace(|| Traced::Command {
            number: command.number,
            core: command.input.to_vec(),
            driver: command.driver.input.to_vec(),
        });
        if command.number == GET_CONTEXT {
            self.get_context(&command.driver)?;
            let async_fd = self.context.create_async_file()?;
            command.reply(GetContextReply { async_fd, num_comp_vectors: COMPLETION_VECTORS });
            return Ok(());
        }
        self.require_context()?;
        if WITHOUT_DRIVER_REQUEST.contains(&command.number) {
            command.driver.request::<()>(self.driver.model, 0)?;
        }
        if command.number & EXTENDED == 0 {
            self.execute_plain(command)
        } else {
            self.execute_extended(command)
        }
    }

    fn execute_plain(&mut self, command: &Command) -> Result {
        let (data, extras) = (&command.driver, Extras::default());
        match command.number {
            QUERY_DEVICE => command.reply(query::device(self.driver.model)),
            QUERY_PORT => {
                command.reply(self.query_port(command.request::<QueryPort>().port_num.into())?)
            }
            ALLOC_PD => command.reply(self.allocate_pd(data)?),
            DEALLOC_PD => _ = self.destroy(command.handle(), Kind::Pd)?,
            CREATE_AH => command.reply(self.create_address_handle(&command.request())?),
            DESTROY_AH => _ = self.destroy(command.handle(), Kind::AddressHandle)?,
            REG_MR => command.reply(self.register(&command.request())?),
            DEREG_MR => _ = self.destroy(command.handle(), Kind::Region)?,
            CREATE_COMP_CHANNEL => command.reply(self.context.create_channel()?),
            CREATE_CQ => command.reply(self.create_cq(&command.request(), extras, data)?),
            RESIZE_CQ => command.reply(self.resize_cq(&command.request(), data)?),
            POLL_CQ => {
                command.reply(self.finish_resize(command.handle_after_response()).map(|()| 0_u32)?)
            }
            DESTROY_CQ => command.reply(self.destroy(command.handle_after_response(), Kind::Cq)?),
            CREATE_QP => command.reply(self.create_qp(&command.request(), extras, data)?),
            QUERY_QP => command.reply(self.query_qp(command.handle_after_response())?),
            MODIFY_QP => {
                let base: ModifyQp = command.request();
                require(base.attr_mask & Mask::RATE_LIMIT.bits() == 0, EOPNOTSUPP)?;
                self.modify_qp(&ExModifyQp { base, ..ExModifyQp::default() })?;
            }
            DESTROY_QP => command.reply(
                self.destroy(command.handle_after_response(), Kind::Qp)?.async_events_reported,
            ),
            CREATE_SRQ => command.reply(self.create_srq(&command.request(), extras, data)?),
            MODIFY_SRQ => self.modify_srq(&command.request())?,
            QUERY_SRQ => command.reply(self.query_srq(command.handle_after_response())?),
            DESTROY_SRQ => command.reply(
                self.destroy(command.handle_after_response(), Kind::Srq)?.async_events_reported,
            ),
            _ => return Err(EOPNOTSUPP),
        }
        Ok(())
    }

    fn execute_extended(&mut self, command: &Command) -> Result {
        match command.number {
            EX_QUERY_DEVICE => self.query_device_extended(command)?,
            EX_CREATE_CQ => {
                let (request, extras) = command.extended(offset_of!(CreateCq, reserved))?;
                command.reply_extended(self.create_cq(&request, extras, &command.driver)?);
            }
            EX_CREATE_QP => {
                let (request, extras) = command.extended(size_of::<CreateQp>())?;
                command.reply_extended(self.create_qp(&request, extras, &command.driver)?);
            }
            EX_MODIFY_QP => {
                self.modify_qp(&command.request())?;
                command.reply_extended(());
            }
            EX_CREATE_FLOW => command
                .reply(Flow { comp_mask: 0, flow_handle: self.create_flow(&command.request())? }),
            EX_DESTROY_FLOW => {
                _ = self.destroy(command.request::<Flow>().flow_handle, Kind::Flow)?
            }
            _ => return Err(EOPNOTSUPP),
        }
        Ok(())
    }

    fn query_device_extended(&self, command: &Command) -> Result {
        require(command.request::<ExQueryDevice>() == ExQueryDevice::default(), EINVAL)?;
        let base = query::device(self.driver.model);
        command.reply(ExQueryDeviceReply {
            base,
            response_length: command.reply_length(size_of::<ExQueryDeviceReply>()),
            device_cap_flags_ex: base.device_cap_flags.into(),
            ..ExQueryDeviceReply::default()
        });
        if self.driver.model.is_newest() {
            command.driver.reply(query::rate_limits().as_bytes());
        }
        Ok(())
    }
}
