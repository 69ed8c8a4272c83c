//! Decodes what is written to `rdma_cm`, with the checks and errnos of Linux's `ucma`.

use std::io;
use std::net::SocketAddr;

use bnxt_re::QpState;
use bnxt_re::abi::rdma_cm::{
    AF_IB, Accept, AnyAddress, Bind, BindIp, CommandHeader, Connect, CreateId, EventCount,
    GetEvent, IbAddress, Id, IdAndValue, InetAddress, Query, QueryPathReply, Reject, ResolveAddr,
    ResolveIp, SetOption, command, option, query, reject_reason,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::channel::{ChannelId, Handle};
use super::describe;
use super::id::{CmId, RC, errno, require};
use super::id_table::IdTable;
use super::platform::Platform;
use crate::gsi::Sender;

/// `IB_EVENT_COMM_EST`.
const COMMUNICATION_ESTABLISHED: u32 = 4;
/// A time-out's exponent has five bits.
const ACK_TIMEOUT_MASK: u8 = 0x1f;

/// The memory of the program that wrote a command.
pub trait UserMemory {
    fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()>;
    fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()>;
}

/// Carries out one command. GET_EVENT never waits: it fails with `EAGAIN`.
pub fn execute(
    table: &mut IdTable,
    wire: &mut Sender,
    channel: ChannelId,
    written: &[u8],
    memory: &dyn UserMemory,
) -> io::Result<()> {
    let (header, body) =
        CommandHeader::read_from_prefix(written).map_err(|_| errno(libc::EINVAL))?;
    require(usize::from(header.in_size) <= body.len())?;
    let room = header.out_size.into();
    Command { table, channel, body, room, memory }.run(wire, header.command)
}

struct Command<'a> {
    table: &'a mut IdTable,
    channel: ChannelId,
    body: &'a [u8],
    /// The size of the program's buffer for the reply.
    room: usize,
    memory: &'a dyn UserMemory,
}

impl Command<'_> {
    fn run(&mut self, wire: &mut Sender, number: u32) -> io::Result<()> {
        match number {
            command::CREATE_ID => self.create(self.body()?),
            command::DESTROY_ID => self.destroy(wire, self.body()?),
            command::MIGRATE_ID => self.migrate(self.body()?),
            command::GET_EVENT => self.get_event(self.body()?),
            command::SET_OPTION => self.set_option(self.body()?),
            command::BIND_IP => self.bind_ip(self.body()?),
            command::BIND => self.bind(self.body()?),
            command::LISTEN => self.listen(self.body()?),
            command::RESOLVE_IP => self.resolve_ip(self.body()?),
            command::RESOLVE_ADDR => self.resolve_address(self.body()?),
            command::RESOLVE_ROUTE => self.resolve_route(self.body()?),
            command::QUERY_ROUTE => self.describe(self.body()?, describe::route),
            command::QUERY => self.query(self.body()?),
            command::INIT_QP_ATTR => self.qp_attributes(self.body()?),
            command::CONNECT => self.connect(wire, self.body()?),
            command::ACCEPT => self.accept(wire, self.body()?),
            command::REJECT => self.reject(wire, self.body()?),
            command::NOTIFY => self.notify(wire, self.body()?),
            command::DISCONNECT => self.table.disconnect(wire, self.own(self.body::<Id>()?.id)?),
            // The hardware has no multicast.
            command::JOIN_IP_MCAST | command::JOIN_MCAST => Err(errno(libc::EOPNOTSUPP)),
            command::LEAVE_MCAST => Err(errno(libc::ENOENT)),
            command::GET_OPTION => Err(errno(libc::ENOSYS)),
            _ => Err(errno(libc::EINVAL)),
        }
    }

    fn body<T: FromBytes>(&self) -> io::Result<T> {
        let (body, _) = T::read_from_prefix(self.body).map_err(|_| errno(libc::EINVAL))?;
        Ok(body)
    }

    fn own(&self, id: u32) -> io::Result<Handle> {
        self.table.check(self.channel, id)
    }

    fn cm_id(&mut self, id: u32) -> io::Result<(&mut CmId, &Platform)> {
        Ok(self.table.cm_id(self.own(id)?))
    }

    /// Stores what `act` returns. If there is no room for that, `act` does not run.
    fn reply<T: IntoBytes + Immutable>(
        &mut self,
        response: u64,
        act: impl FnOnce(&mut Self) -> io::Result<T>,
    ) -> io::Result<()> {
        if self.room < size_of::<T>() {
            return Err(errno(libc::ENOSPC));
        }
        let reply = act(self)?;
        self.memory.write(response, reply.as_bytes())
    }

    fn create(&mut self, create: CreateId) -> io::Result<()> {
        self.reply(create.response, |this| {
            let id =
                this.table.create(this.channel, create.uid, create.port_space, create.qp_type)?;
            Ok(Id { id })
        })
    }

    fn destroy(&mut self, wire: &mut Sender, destroy: Query) -> io::Result<()> {
        self.reply(destroy.response, |this| {
            let events_reported = this.table.destroy(wire, this.own(destroy.id)?);
            Ok(EventCount { events_reported })
        })
    }

    /// Linux wants the old file as proof of ownership. Here all IDs are one process's anyway.
    fn migrate(&mut self, migrate: Query) -> io::Result<()> {
        self.reply(migrate.response, |this| {
            let events_reported = this.table.migrate(migrate.id, this.channel)?;
            Ok(EventCount { events_reported })
        })
    }

    fn get_event(&mut self, get: GetEvent) -> io::Result<()> {
        self.reply(get.response, |this| {
            this.table.next_event(this.channel).ok_or_else(|| errno(libc::EAGAIN))
        })
    }

    fn set_option(&mut self, set: SetOption) -> io::Result<()> {
        let memory = self.memory;
        let (cm_id, platform) = self.cm_id(set.id)?;
        let byte = || option_value::<u8>(memory, &set);
        let flag = || option_value::<i32>(memory, &set).map(|value| value != 0);
        match (set.level, set.name) {
            option::TOS => cm_id.traffic_class = byte()?,
            option::REUSEADDR => cm_id.set_reusable(platform, flag()?)?,
            option::AFONLY => cm_id.set_one_family(platform, flag()?)?,
            option::ACK_TIMEOUT => {
                require(cm_id.qp_type == RC)?;
                cm_id.ack_timeout = Some(byte()? & ACK_TIMEOUT_MASK);
            }
            // librdmacm then asks for the route instead.
            option::IB_PATH => return Err(errno(libc::EINVAL)),
            _ => return Err(errno(libc::ENOSYS)),
        }
        Ok(())
    }

    fn bind_ip(&mut self, bind: BindIp) -> io::Result<()> {
        let address = ip_address(&bind.address)?;
        let (cm_id, platform) = self.cm_id(bind.id)?;
        cm_id.bind(platform, address)
    }

    fn bind(&mut self, bind: Bind) -> io::Result<()> {
        require(bind.reserved == 0)?;
        let address = stored_address(&bind.address, bind.address_size)?;
        let (cm_id, platform) = self.cm_id(bind.id)?;
        match IbAddress::read_from_prefix(&bind.address.bytes) {
            Ok((ib, _)) if ib.family == AF_IB && ib.gid == [0; 16] => cm_id.bind_without_ip(),
            _ => cm_id.bind(platform, ip_address(&address)?),
        }
    }

    fn listen(&mut self, listen: IdAndValue) -> io::Result<()> {
        self.table.listen(self.own(listen.id)?, listen.value)
    }

    fn resolve_ip(&mut self, resolve: ResolveIp) -> io::Result<()> {
        let source = (resolve.source.family != 0).then(|| ip_address(&resolve.source));
        let (source, destination) = (source.transpose()?, ip_address(&resolve.destination)?);
        self.table.resolve_address(self.own(resolve.id)?, source, destination)
    }

    fn resolve_address(&mut self, resolve: ResolveAddr) -> io::Result<()> {
        require(resolve.reserved == 0)?;
        self.resolve_ip(ResolveIp {
            source: match resolve.source_size {
                0 => InetAddress::default(),
                size => stored_address(&resolve.source, size)?,
            },
            destination: stored_address(&resolve.destination, resolve.destination_size)?,
            id: resolve.id,
            timeout_ms: resolve.timeout_ms,
        })
    }

    fn resolve_route(&mut self, resolve: IdAndValue) -> io::Result<()> {
        let handle = self.own(resolve.id)?;
        require(resolve.value != 0)?;
        self.table.resolve_route(handle)
    }

    fn describe<T: IntoBytes + Immutable>(
        &mut self,
        query: Query,
        describe: fn(&CmId) -> T,
    ) -> io::Result<()> {
        self.reply(query.response, |this| Ok(describe(this.cm_id(query.id)?.0)))
    }

    fn query(&mut self, query: Query) -> io::Result<()> {
        self.own(query.id)?;
        match query.argument {
            query::ADDR => self.describe(query, describe::ip_addresses),
            query::GID => self.describe(query, describe::gids),
            query::PATH => self.query_path(query),
            _ => Err(errno(libc::ENOSYS)),
        }
    }

    fn query_path(&mut self, query: Query) -> io::Result<()> {
        let path = describe::packed_path(self.cm_id(query.id)?.0);
        let head = QueryPathReply { path_count: path.is_some().into(), reserved: 0 };
        self.reply(query.response, |_| Ok(head))?;
        match path.filter(|path| size_of_val(&head) + size_of_val(path) <= self.room) {
            Some(path) => {
                self.memory.write(query.response + size_of_val(&head) as u64, path.as_bytes())
            }
            None => Ok(()),
        }
    }

    fn qp_attributes(&mut self, query: Query) -> io::Result<()> {
        self.reply(query.response, |this| {
            require(query.argument <= QpState::Error as u32)?;
            this.table.qp_attributes(this.own(query.id)?, query.argument)
        })
    }

    fn connect(&mut self, wire: &mut Sender, connect: Connect) -> io::Result<()> {
        require(connect.param.valid != 0)?;
        self.table.connect(wire, self.own(connect.id)?, &connect.param)
    }

    fn accept(&mut self, wire: &mut Sender, accept: Accept) -> io::Result<()> {
        let handle = self.own(accept.id)?;
        let param = (accept.param.valid != 0).then_some(&accept.param);
        self.table.accept(wire, handle, param)?;
        if param.is_some() {
            self.table.cm_id(handle).0.uid = accept.uid;
        }
        Ok(())
    }

    fn reject(&mut self, wire: &mut Sender, reject: Reject) -> io::Result<()> {
        let reason = match reject.reason.into() {
            0 | reject_reason::CONSUMER => reject_reason::CONSUMER,
            reject_reason::VENDOR_OPTION_UNSUPPORTED => reject_reason::VENDOR_OPTION_UNSUPPORTED,
            _ => return Err(errno(libc::EINVAL)),
        };
        let data = &reject.private_data[..reject.private_data_len.into()];
        self.table.reject(wire, self.own(reject.id)?, reason, data)
    }

    fn notify(&mut self, wire: &mut Sender, notify: IdAndValue) -> io::Result<()> {
        let handle = self.own(notify.id)?;
        require(notify.value == COMMUNICATION_ESTABLISHED)?;
        self.table.establish(wire, handle)
    }
}

fn option_value<T: FromBytes + IntoBytes>(
    memory: &dyn UserMemory,
    set: &SetOption,
) -> io::Result<T> {
    require(set.length as usize == size_of::<T>())?;
    let mut value = T::new_zeroed();
    memory.read(set.value, value.as_mut_bytes())?;
    Ok(value)
}

/// The start of `storage`, if `size` is right for its family.
fn stored_address(storage: &AnyAddress, size: u16) -> io::Result<InetAddress> {
    let (address, _) =
        InetAddress::read_from_prefix(&storage.bytes).map_err(|_| errno(libc::EINVAL))?;
    require(size != 0 && usize::from(size) == address.family_size())?;
    Ok(address)
}

fn ip_address(address: &InetAddress) -> io::Result<SocketAddr> {
    address.get().ok_or_else(|| match address.family {
        AF_IB => errno(libc::EAFNOSUPPORT),
        _ => errno(libc::EINVAL),
    })
}
