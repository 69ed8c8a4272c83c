//! Commands to `/dev/infiniband/rdma_cm`.
#![expect(unsafe_code, reason = "issues commands")]

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::boundary::{DeviceFile, Host};
use super::events::{Deadline, wait_readable};
use super::linux::set_nonblocking;
use super::readiness::Watched;
use crate::abi::qp_state::QpState;
use crate::abi::rdma_cm::{command::*, *};

/// The kernel drops the events of an ID whose user value is 0.
const UID: u64 = 1;
/// How long the kernel may take to find the peer's link address, and then the path.
const RESOLVE_TIMEOUT_MS: u32 = 2000;

struct Channel(Watched<Box<dyn DeviceFile>>);

impl Channel {
    fn open(host: &dyn Host) -> io::Result<Self> {
        let file = host.open(NODE)?;
        set_nonblocking(file.as_fd())?;
        Ok(Self(Watched::new(file)))
    }

    /// Issues the command that `body` makes, given the address of the reply.
    ///
    /// The only other address in a command is that of an option's value, which the kernel reads.
    fn ask<R: FromBytes + IntoBytes, B: IntoBytes + Immutable>(
        &self,
        command: u32,
        body: impl FnOnce(u64) -> B,
    ) -> io::Result<R> {
        let mut reply = R::new_zeroed();
        let body = body(reply.as_mut_bytes().as_mut_ptr().expose_provenance() as u64);
        let (in_size, out_size) = (size_of::<B>() as u16, size_of::<R>() as u16);
        let header = CommandHeader { command, in_size, out_size };
        // SAFETY: the kernel stores at most `out_size` bytes in `reply`, and any bytes will do.
        unsafe { self.0.file().write(&[header.as_bytes(), body.as_bytes()].concat()) }?;
        Ok(reply)
    }

    fn query<R: FromBytes + IntoBytes>(
        &self,
        command: u32,
        id: u32,
        argument: u32,
    ) -> io::Result<R> {
        self.ask(command, |response| Query { response, id, argument })
    }
}

/// An `rdma_cm_id` for reliable connections.
///
/// It has a file to itself, so every event there is its own, and closing the file destroys it.
pub struct CmId {
    host: Arc<dyn Host>,
    channel: Channel,
    id: u32,
}

impl CmId {
    pub fn new(host: Arc<dyn Host>) -> io::Result<Self> {
        let channel = Channel::open(&*host)?;
        let Id { id } = channel.ask(CREATE_ID, |response| CreateId {
            uid: UID,
            response,
            port_space: port_space::TCP,
            ..CreateId::default()
        })?;
        Ok(Self { host, channel, id })
    }

    /// Sleeps until there may be an event. Call it only when `next_event` has found none.
    #[cfg(feature = "tokio")]
    pub async fn readable(&self) -> io::Result<()> {
        self.channel.0.readable().await
    }

    /// Takes over the new ID of a listener's `CONNECT_REQUEST` event, or else refuses the request.
    pub fn adopt(&self, id: u32) -> io::Result<Self> {
        let migrate = |channel: Channel| {
            channel.query::<EventCount>(MIGRATE_ID, id, self.as_fd().as_raw_fd() as u32)?;
            Ok(Self { host: self.host.clone(), channel, id })
        };
        let destroy = |_: &_| _ = self.channel.query::<EventCount>(DESTROY_ID, id, 0);
        Channel::open(&*self.host).and_then(migrate).inspect_err(destroy)
    }

    fn tell(&self, command: u32, body: impl IntoBytes + Immutable) -> io::Result<()> {
        self.channel.ask(command, |_| body)
    }

    pub fn bind(&self, address: SocketAddr) -> io::Result<()> {
        self.tell(BIND_IP, BindIp { response: 0, address: address.into(), id: self.id })
    }

    /// Sets an [`option`] whose value is one byte.
    pub fn set_option(&self, (level, name): (u32, u32), value: u8) -> io::Result<()> {
        let value = std::ptr::from_ref(&value).expose_provenance() as u64;
        self.tell(SET_OPTION, SetOption { value, id: self.id, level, name, length: 1 })
    }

    /// Listens, with the longest backlog that the kernel allows.
    pub fn listen(&self) -> io::Result<()> {
        self.tell(LISTEN, IdAndValue { id: self.id, value: 0 })
    }

    /// Ends with `ADDR_RESOLVED` or `ADDR_ERROR`. An ID that is not bound gets a source address.
    pub fn resolve_address(&self, destination: SocketAddr) -> io::Result<()> {
        let resolve = ResolveIp {
            source: InetAddress::default(),
            destination: destination.into(),
            id: self.id,
            timeout_ms: RESOLVE_TIMEOUT_MS,
        };
        self.tell(RESOLVE_IP, resolve)
    }

    /// Ends with `ROUTE_RESOLVED` or `ROUTE_ERROR`.
    pub fn resolve_route(&self) -> io::Result<()> {
        self.tell(RESOLVE_ROUTE, IdAndValue { id: self.id, value: RESOLVE_TIMEOUT_MS })
    }

    pub fn route(&self) -> io::Result<QueryRouteReply> {
        self.channel.query(QUERY_ROUTE, self.id, 0)
    }

    /// The attributes that take the connection's QP to `state`.
    pub fn qp_attributes(&self, state: QpState) -> io::Result<QpAttr> {
        self.channel.query(INIT_QP_ATTR, self.id, state as u32)
    }

    /// Ends with `CONNECT_RESPONSE`, `REJECTED` or `UNREACHABLE`.
    pub fn connect(&self, param: ConnParam) -> io::Result<()> {
        let param = ConnParam { valid: 1, ..param };
        self.tell(CONNECT, Connect { param, id: self.id, reserved: 0 })
    }

    /// Ends with `ESTABLISHED`, `REJECTED` or `UNREACHABLE`.
    pub fn accept(&self, param: ConnParam) -> io::Result<()> {
        let param = ConnParam { valid: 1, ..param };
        self.tell(ACCEPT, Accept { uid: UID, param, id: self.id, reserved: 0 })
    }

    /// Answers `CONNECT_RESPONSE`, once the QP is ready to send.
    pub fn confirm(&self) -> io::Result<()> {
        self.tell(ACCEPT, Accept { id: self.id, ..Accept::default() })
    }

    /// Refuses a request, with the private data of `param`.
    pub fn reject(&self, param: ConnParam) -> io::Result<()> {
        let ConnParam { private_data, private_data_len, .. } = param;
        self.tell(
            REJECT,
            Reject { id: self.id, private_data, private_data_len, ..Reject::default() },
        )
    }

    pub fn disconnect(&self) -> io::Result<()> {
        self.tell(DISCONNECT, Id { id: self.id })
    }

    /// The next event, or `None` once the deadline has passed.
    pub fn next_event(&self, deadline: Deadline) -> io::Result<Option<Event>> {
        loop {
            match self.channel.ask(GET_EVENT, |response| GetEvent { response }) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return outcome.map(Some),
            }
            if !wait_readable(self.as_fd(), deadline)? {
                return Ok(None);
            }
        }
    }
}

impl AsFd for CmId {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.0.file().as_fd()
    }
}
