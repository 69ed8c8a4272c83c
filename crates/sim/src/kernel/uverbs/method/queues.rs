//! Methods that create queues, and that destroy objects.

use bnxt_re::abi::uverbs::{CreateCq, CreateQp, CreateSrq, DestroyCqReply};

use super::definition::object::{AH, CQ, FLOW, MR, PD, QP, SRQ};
use super::definition::*;
use crate::kernel::errno::{EINVAL, EOPNOTSUPP, Result, require};
use crate::kernel::uverbs::attributes::{Attributes, Spec, Use};
use crate::kernel::uverbs::objects::Kind;
use crate::kernel::uverbs::session::{CreateOptions, Session};

const CREATE: u16 = 0;
/// The number of that method where it is an object's first, and where its second.
const DESTROY_FIRST: u16 = 0;
const DESTROY: u16 = 1;
const HANDLE: u16 = 0;
const EVENTS_READ: u16 = 1;

const HANDLE_ONLY: &[Spec] = &[(HANDLE, Use::Handle, NEEDED)];
const WITH_ONE_COUNT: &[Spec] = &[(HANDLE, Use::Handle, NEEDED), (EVENTS_READ, OUT_32, NEEDED)];
const WITH_TWO_COUNTS: &[Spec] = &[(HANDLE, Use::Handle, NEEDED), (EVENTS_READ, OUT_64, NEEDED)];

pub const METHODS: &[Definition] = &[
    Definition::new(CQ, CREATE, cq::ATTRIBUTES, cq::create),
    Definition::new(QP, CREATE, qp::ATTRIBUTES, qp::create),
    Definition::new(SRQ, CREATE, srq::ATTRIBUTES, srq::create),
    Definition::new(CQ, DESTROY, WITH_TWO_COUNTS, |session, attributes| {
        destroy(session, attributes, Kind::Cq)
    }),
    Definition::new(QP, DESTROY, WITH_ONE_COUNT, |session, attributes| {
        destroy(session, attributes, Kind::Qp)
    }),
    Definition::new(SRQ, DESTROY, WITH_ONE_COUNT, |session, attributes| {
        destroy(session, attributes, Kind::Srq)
    }),
    Definition::new(MR, DESTROY, HANDLE_ONLY, |session, attributes| {
        destroy(session, attributes, Kind::Mr)
    }),
    Definition::new(PD, DESTROY_FIRST, HANDLE_ONLY, |session, attributes| {
        destroy(session, attributes, Kind::Pd)
    }),
    Definition::new(AH, DESTROY_FIRST, HANDLE_ONLY, |session, attributes| {
        destroy(session, attributes, Kind::Ah)
    }),
    Definition::new(FLOW, DESTROY_FIRST, HANDLE_ONLY, |session, attributes| {
        destroy(session, attributes, Kind::Flow)
    }),
];

fn destroy(session: &mut Session, attributes: &mut Attributes, kind: Kind) -> Result {
    let read: DestroyCqReply = session.destroy(attributes.handle(HANDLE), kind)?;
    match kind {
        Kind::Cq => attributes.reply(EVENTS_READ, &read),
        Kind::Qp | Kind::Srq => attributes.reply(EVENTS_READ, &read.async_events_reported),
        _ => Ok(()),
    }
}

mod cq {
    use super::*;

    const CQES: u16 = 1;
    const USER_HANDLE: u16 = 2;
    const CHANNEL: u16 = 3;
    const VECTOR: u16 = 4;
    const FLAGS: u16 = 5;
    const DEPTH: u16 = 6;
    const EVENT_FILE: u16 = 7;

    pub const ATTRIBUTES: &[Spec] = &[
        (HANDLE, Use::Handle, NEEDED),
        (CQES, IN_32, NEEDED),
        (USER_HANDLE, IN_64, NEEDED),
        (CHANNEL, Use::Handle, OPTIONAL),
        (VECTOR, IN_32, NEEDED),
        (FLAGS, IN_32, OPTIONAL),
        (DEPTH, OUT_32, NEEDED),
        (EVENT_FILE, Use::Handle, OPTIONAL),
        DRIVER_IN,
        DRIVER_OUT,
    ];

    pub fn create(session: &mut Session, attributes: &mut Attributes) -> Result {
        let request = CreateCq {
            user_handle: attributes.value(USER_HANDLE)?,
            cqe: attributes.value(CQES)?,
            comp_vector: attributes.value(VECTOR)?,
            comp_channel: attributes.descriptor(CHANNEL).unwrap_or(-1),
            ..CreateCq::default()
        };
        let options = CreateOptions {
            flags: attributes.value(FLAGS)?,
            event_file: attributes.descriptor(EVENT_FILE),
        };
        let reply = with_udata(session, attributes, |session, udata| {
            session.create_cq(&request, options, udata)
        })?;
        attributes.set_handle(HANDLE, reply.cq_handle);
        attributes.reply(DEPTH, &reply.cqe)
    }
}

mod qp {
    use super::*;

    const XRC_DOMAIN: u16 = 1;
    const PD: u16 = 2;
    const SRQ: u16 = 3;
    const SEND_CQ: u16 = 4;
    const RECEIVE_CQ: u16 = 5;
    const USER_HANDLE: u16 = 7;
    const WANTED: u16 = 8;
    const TYPE: u16 = 9;
    const FLAGS: u16 = 10;
    const EVENT_FILE: u16 = 12;
    const GRANTED: u16 = 13;
    const NUMBER: u16 = 14;
    const SIGNAL_ALL: u64 = 1 << 12;

    /// `struct ib_uverbs_qp_cap`.
    type Capacity = [u32; 5];

    pub const ATTRIBUTES: &[Spec] = &[
        (HANDLE, Use::Handle, NEEDED),
        (XRC_DOMAIN, Use::Handle, OPTIONAL),
        (PD, Use::Handle, OPTIONAL),
        (SRQ, Use::Handle, OPTIONAL),
        (SEND_CQ, Use::Handle, OPTIONAL),
        (RECEIVE_CQ, Use::Handle, OPTIONAL),
        (USER_HANDLE, IN_64, NEEDED),
        (WANTED, Use::In(size_of::<Capacity>()), NEEDED),
        (TYPE, IN_64, NEEDED),
        (FLAGS, IN_32, OPTIONAL),
        (EVENT_FILE, Use::Handle, OPTIONAL),
        (GRANTED, Use::Out(size_of::<Capacity>()), NEEDED),
        (NUMBER, OUT_32, NEEDED),
        DRIVER_IN,
        DRIVER_OUT,
    ];

    pub fn create(session: &mut Session, attributes: &mut Attributes) -> Result {
        let [max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data] =
            attributes.value::<Capacity>(WANTED)?;
        let flags: u64 = attributes.value(FLAGS)?;
        let request = CreateQp {
            user_handle: attributes.value(USER_HANDLE)?,
            pd_handle: attributes.handle(PD),
            send_cq_handle: attributes.handle(SEND_CQ),
            recv_cq_handle: attributes.handle(RECEIVE_CQ),
            srq_handle: attributes.handle(SRQ),
            max_send_wr,
            max_recv_wr,
            max_send_sge,
            max_recv_sge,
            max_inline_data,
            sq_sig_all: (flags & SIGNAL_ALL != 0).into(),
            qp_type: attributes.value::<u64>(TYPE)?.try_into().map_err(|_| EINVAL)?,
            is_srq: attributes.optional_handle(SRQ).is_some().into(),
            ..CreateQp::default()
        };
        let options = CreateOptions {
            flags: flags & !SIGNAL_ALL,
            event_file: attributes.descriptor(EVENT_FILE),
        };
        let reply = with_udata(session, attributes, |session, udata| {
            session.create_qp(&request, options, udata)
        })?;
        attributes.set_handle(HANDLE, reply.qp_handle);
        attributes.reply(
            GRANTED,
            &[max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, reply.max_inline_data],
        )?;
        attributes.reply(NUMBER, &reply.qpn)
    }
}

mod srq {
    use super::*;

    const PD: u16 = 1;
    const USER_HANDLE: u16 = 4;
    const REQUESTS: u16 = 5;
    const SGES: u16 = 6;
    const LIMIT: u16 = 7;
    const TYPE: u16 = 9;
    const EVENT_FILE: u16 = 10;
    const GRANTED_REQUESTS: u16 = 11;
    const GRANTED_SGES: u16 = 12;
    const BASIC: u64 = 0;

    pub const ATTRIBUTES: &[Spec] = &[
        (HANDLE, Use::Handle, NEEDED),
        (PD, Use::Handle, NEEDED),
        (USER_HANDLE, IN_64, NEEDED),
        (REQUESTS, IN_32, NEEDED),
        (SGES, IN_32, NEEDED),
        (LIMIT, IN_32, NEEDED),
        (TYPE, IN_64, NEEDED),
        (EVENT_FILE, Use::Handle, OPTIONAL),
        (GRANTED_REQUESTS, OUT_32, NEEDED),
        (GRANTED_SGES, OUT_32, NEEDED),
        DRIVER_IN,
        DRIVER_OUT,
    ];

    pub fn create(session: &mut Session, attributes: &mut Attributes) -> Result {
        require(attributes.value::<u64>(TYPE)? == BASIC, EOPNOTSUPP)?;
        let request = CreateSrq {
            response: 0,
            user_handle: attributes.value(USER_HANDLE)?,
            pd_handle: attributes.handle(PD),
            max_wr: attributes.value(REQUESTS)?,
            max_sge: attributes.value(SGES)?,
            srq_limit: attributes.value(LIMIT)?,
        };
        let options = CreateOptions { flags: 0, event_file: attributes.descriptor(EVENT_FILE) };
        let reply = with_udata(session, attributes, |session, udata| {
            session.create_srq(&request, options, udata)
        })?;
        attributes.set_handle(HANDLE, reply.srq_handle);
        attributes.reply(GRANTED_REQUESTS, &reply.max_wr)?;
        attributes.reply(GRANTED_SGES, &reply.max_sge)
    }
}
