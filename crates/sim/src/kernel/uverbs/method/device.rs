//! Methods of the device, and of its memory regions.

use bnxt_re::abi::ioctl::{
    Method, QueryPortReplyEx, invoke_write, query_port, reg_dmabuf_mr as dma_buf,
};
use bnxt_re::abi::uverbs::{self, QueryPortReply, RegMr};
use zerocopy::IntoBytes;

use super::definition::object::{ASYNC_EVENT, DEVICE};
use super::definition::*;
use crate::kernel::errno::{EINVAL, ENOSPC, Result, require};
use crate::kernel::udata::fill;
use crate::kernel::uverbs::attributes::{Attributes, Use};
use crate::kernel::uverbs::command::{self, Command};
use crate::kernel::uverbs::events::FileKind;
use crate::kernel::uverbs::session::Session;
use crate::model::{COMPLETION_VECTORS, PORT};

pub const GET_CONTEXT: Method = Method { object: DEVICE, method: 3 };
const CONTEXT_VECTORS: u16 = 0;
const CONTEXT_CORE_SUPPORT: u16 = 1;
const SUPPORTS_OPTIONAL_ACCESS: u64 = 1;

const QUERY_GID_TABLE: u16 = 5;
const TABLE_ENTRY_SIZE: u16 = 0;
const TABLE_FLAGS: u16 = 1;
const TABLE_ENTRIES: u16 = 2;
const TABLE_COUNT: u16 = 3;

const QUERY_GID_ENTRY: u16 = 6;
const GID_PORT: u16 = 0;
const GID_INDEX: u16 = 1;
const GID_FLAGS: u16 = 2;
const GID_ENTRY: u16 = 3;

const ALLOCATE_ASYNC_FILE: u16 = 0;
const ASYNC_FILE: u16 = 0;

pub const METHODS: &[Definition] = &[
    Definition::named(
        invoke_write::METHOD,
        &[
            (invoke_write::COMMAND, IN_64, NEEDED),
            (invoke_write::CORE_IN, Use::In(0), OPTIONAL),
            (invoke_write::CORE_OUT, Use::Out(0), OPTIONAL),
            DRIVER_IN,
            DRIVER_OUT,
        ],
        invoke,
    ),
    Definition::named(
        GET_CONTEXT,
        &[
            (CONTEXT_VECTORS, OUT_32, OPTIONAL),
            (CONTEXT_CORE_SUPPORT, OUT_64, OPTIONAL),
            DRIVER_IN,
            DRIVER_OUT,
        ],
        get_context,
    ),
    Definition::named(
        query_port::METHOD,
        &[
            (query_port::PORT, IN_64, NEEDED),
            (query_port::REPLY, Use::Out(size_of::<QueryPortReply>()), NEEDED),
        ],
        query_port,
    ),
    Definition::new(
        DEVICE,
        QUERY_GID_TABLE,
        &[
            (TABLE_ENTRY_SIZE, IN_64, NEEDED),
            (TABLE_FLAGS, IN_32, OPTIONAL),
            (TABLE_ENTRIES, Use::Out(0), NEEDED),
            (TABLE_COUNT, OUT_64, NEEDED),
        ],
        query_gid_table,
    ),
    Definition::new(
        DEVICE,
        QUERY_GID_ENTRY,
        &[
            (GID_PORT, IN_64, NEEDED),
            (GID_INDEX, IN_64, NEEDED),
            (GID_FLAGS, IN_32, NEEDED),
            (GID_ENTRY, Use::Out(0), NEEDED),
        ],
        query_gid_entry,
    ),
    Definition::new(
        ASYNC_EVENT,
        ALLOCATE_ASYNC_FILE,
        &[(ASYNC_FILE, Use::Handle, NEEDED)],
        allocate_async_file,
    ),
    Definition::named(
        dma_buf::METHOD,
        &[
            (dma_buf::HANDLE, Use::Handle, NEEDED),
            (dma_buf::PD, Use::Handle, NEEDED),
            (dma_buf::OFFSET, IN_64, NEEDED),
            (dma_buf::LENGTH, IN_64, NEEDED),
            (dma_buf::IOVA, IN_64, NEEDED),
            (dma_buf::FD, IN_32, NEEDED),
            (dma_buf::ACCESS, IN_32, OPTIONAL),
            (dma_buf::LKEY, OUT_32, NEEDED),
            (dma_buf::RKEY, OUT_32, NEEDED),
        ],
        register_dma_buf,
    ),
];

fn invoke(session: &mut Session, attributes: &mut Attributes) -> Result {
    let number = attributes.value::<u64>(invoke_write::COMMAND)?.try_into().map_err(|_| EINVAL)?;
    let (least_in, least_out) = command::sizes(session.release(), number)?;
    let (input, output) =
        (attributes.bytes(invoke_write::CORE_IN)?, attributes.room(invoke_write::CORE_OUT)?);
    require(input.len() >= least_in && output.len() >= least_out, ENOSPC)?;
    let misread =
        number == uverbs::command::GET_CONTEXT && session.release().misreads_wrapped_get_context;
    require(!misread, EINVAL)?;
    with_udata(session, attributes, |session, &udata| {
        command::execute(session, &Command { number, input: &input, output, udata })
    })?;
    attributes.mark_valid(invoke_write::CORE_OUT);
    Ok(())
}

fn get_context(session: &mut Session, attributes: &mut Attributes) -> Result {
    with_udata(session, attributes, |session, udata| session.get_context(udata))?;
    attributes.reply(CONTEXT_VECTORS, &COMPLETION_VECTORS)?;
    attributes.reply(CONTEXT_CORE_SUPPORT, &SUPPORTS_OPTIONAL_ACCESS)
}

fn query_port(session: &mut Session, attributes: &mut Attributes) -> Result {
    let base = session.call.query_port(attributes.value(query_port::PORT)?)?;
    let active_speed_ex =
        if session.release().extended_port_speed { base.active_speed.into() } else { 0 };
    attributes.reply(
        query_port::REPLY,
        &QueryPortReplyEx { base, active_speed_ex, ..QueryPortReplyEx::default() },
    )
}

fn query_gid_table(session: &mut Session, attributes: &mut Attributes) -> Result {
    let entry_size: usize = attributes.value(TABLE_ENTRY_SIZE)?;
    let gids = &session.call.driver.gids;
    let (mut room, count) = (attributes.room(TABLE_ENTRIES)?, gids.iter().count());
    require(attributes.value::<u32>(TABLE_FLAGS)? == 0 && entry_size > 0, EINVAL)?;
    require(
        room.len().is_multiple_of(entry_size) && room.len() / entry_size >= count.max(1),
        EINVAL,
    )?;
    for (index, _) in gids.iter() {
        let (entry, rest) = room.split(entry_size);
        fill(entry, session.call.query_gid(PORT.into(), index.into())?.as_bytes());
        room = rest;
    }
    attributes.mark_valid(TABLE_ENTRIES);
    attributes.reply(TABLE_COUNT, &count)
}

fn query_gid_entry(session: &mut Session, attributes: &mut Attributes) -> Result {
    require(attributes.value::<u32>(GID_FLAGS)? == 0, EINVAL)?;
    let entry =
        session.call.query_gid(attributes.value(GID_PORT)?, attributes.value(GID_INDEX)?)?;
    attributes.reply(GID_ENTRY, &entry)
}

fn allocate_async_file(session: &mut Session, attributes: &mut Attributes) -> Result {
    attributes.set_handle(ASYNC_FILE, session.create_event_file(FileKind::Async)?.cast_unsigned());
    Ok(())
}

fn register_dma_buf(session: &mut Session, attributes: &mut Attributes) -> Result {
    let request = RegMr {
        response: 0,
        start: attributes.value(dma_buf::OFFSET)?,
        length: attributes.value(dma_buf::LENGTH)?,
        hca_va: attributes.value(dma_buf::IOVA)?,
        pd_handle: attributes.handle(dma_buf::PD),
        access_flags: attributes.value(dma_buf::ACCESS)?,
    };
    let reply = session.reg_mr(&request, Some(attributes.value(dma_buf::FD)?))?;
    attributes.set_handle(dma_buf::HANDLE, reply.mr_handle);
    attributes.reply(dma_buf::LKEY, &reply.lkey)?;
    attributes.reply(dma_buf::RKEY, &reply.rkey)
}
