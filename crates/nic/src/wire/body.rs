//! The opcode, and the extended transport headers that it brings.

use super::cursor::{Reader, Writer};

/// PSNs, MSNs and QP numbers have 24 bits.
pub const MASK_24: u32 = 0xff_ffff;

const SEND_FIRST: u8 = 0x00;
const SEND_ONLY_IMMEDIATE: u8 = 0x05;
const WRITE_FIRST: u8 = 0x06;
const WRITE_ONLY_IMMEDIATE: u8 = 0x0b;
const READ_REQUEST: u8 = 0x0c;
const READ_RESPONSE_FIRST: u8 = 0x0d;
const READ_RESPONSE_ONLY: u8 = 0x10;
const ACKNOWLEDGE: u8 = 0x11;
const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
const COMPARE_SWAP: u8 = 0x13;
const FETCH_ADD: u8 = 0x14;
const SEND_LAST_INVALIDATE: u8 = 0x16;
const SEND_ONLY_INVALIDATE: u8 = 0x17;
const DATAGRAM: u8 = 0x64;
const DATAGRAM_IMMEDIATE: u8 = 0x65;

/// The six opcodes of a send or a write, in order, and whether each carries an immediate.
const SEGMENTS: [(Segment, bool); 6] = [
    (Segment::First, false),
    (Segment::Middle, false),
    (Segment::Last, false),
    (Segment::Last, true),
    (Segment::Only, false),
    (Segment::Only, true),
];
/// The four opcodes of a read response, in order.
const RESPONSE_SEGMENTS: [Segment; 4] =
    [Segment::First, Segment::Middle, Segment::Last, Segment::Only];

const RETH_BYTES: usize = 16;
const AETH_BYTES: usize = 4;
const DETH_BYTES: usize = 8;
const ATOMIC_ETH_BYTES: usize = 28;

/// Where a packet stands in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Segment {
    First,
    Middle,
    Last,
    Only,
}

impl Segment {
    pub fn new(first: bool, last: bool) -> Self {
        match (first, last) {
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
            (true, true) => Self::Only,
        }
    }

    pub fn is_first(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    pub fn is_last(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }

    fn opcode(self, first_opcode: u8, immediate: bool) -> u8 {
        let step = match self {
            Self::First | Self::Middle | Self::Last => self as u8,
            Self::Only => Self::Last as u8 + 2,
        };
        first_opcode + step + u8::from(immediate)
    }
}

/// The immediate data (ImmDt) or key to invalidate (IETH) of a message's last packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImmOrInv {
    None,
    Immediate(u32),
    /// Sends only.
    Invalidate(u32),
}

impl ImmOrInv {
    pub fn value(self) -> Option<u32> {
        match self {
            Self::None => None,
            Self::Immediate(value) | Self::Invalidate(value) => Some(value),
        }
    }

    fn is_immediate(self) -> bool {
        matches!(self, Self::Immediate(_))
    }

    fn parse(immediate: bool, input: &mut Reader) -> Option<Self> {
        if immediate { input.u32().map(Self::Immediate) } else { Some(Self::None) }
    }
}

/// Bytes of a memory region, as a WQE's SGE or a packet's RETH names them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sge {
    pub address: u64,
    pub key: u32,
    pub length: u32,
}

impl Sge {
    /// The part after the first `bytes`.
    pub fn skip(self, bytes: u32) -> Self {
        let address = self.address.wrapping_add(bytes.into());
        Self { address, length: self.length.saturating_sub(bytes), ..self }
    }

    /// No more than the first `bytes`.
    pub fn limit(self, bytes: u32) -> Self {
        Self { length: self.length.min(bytes), ..self }
    }

    fn emit(self, out: &mut Writer) {
        out.put(self.address.to_be_bytes());
        out.put(self.key.to_be_bytes());
        out.put(self.length.to_be_bytes());
    }

    fn parse(input: &mut Reader) -> Option<Self> {
        Some(Self { address: input.u64()?, key: input.u32()?, length: input.u32()? })
    }
}

/// An atomic operation on eight bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    pub address: u64,
    pub key: u32,
    /// The value to swap in, or to add.
    pub operand: u64,
    /// The value to compare with. Without one, this is a fetch-and-add.
    pub compare: Option<u64>,
}

impl Atomic {
    pub const BYTES: u32 = 8;

    pub fn target(self) -> Sge {
        Sge { address: self.address, key: self.key, length: Self::BYTES }
    }

    /// What the target holds afterwards.
    pub fn apply(self, original: u64) -> u64 {
        match self.compare {
            None => original.wrapping_add(self.operand),
            Some(expected) if expected == original => self.operand,
            Some(_) => original,
        }
    }

    fn parse(compares: bool, input: &mut Reader) -> Option<Self> {
        Some(Self {
            address: input.u64()?,
            key: input.u32()?,
            operand: input.u64()?,
            compare: compares.then_some(input.u64()?),
        })
    }
}

/// Why a responder refuses a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    Sequence,
    InvalidRequest,
    RemoteAccess,
    RemoteOperation,
}

/// What an AETH says: ACK, RNR NAK or NAK.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    Ack,
    /// No receive is posted. It holds the code of the time to wait.
    Rnr(u8),
    Nak(Nak),
}

/// The ACK extended transport header (AETH).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack {
    pub syndrome: Syndrome,
    /// How many messages the responder has finished.
    pub msn: u32,
}

impl Ack {
    const VALUE: u8 = 0x1f;
    const ACK: u8 = 0x00;
    const RNR_NAK: u8 = 0x20;
    const NAK: u8 = 0x60;
    const NO_CREDIT_COUNT: u8 = 0x1f;
    const NAKS: [Nak; 4] =
        [Nak::Sequence, Nak::InvalidRequest, Nak::RemoteAccess, Nak::RemoteOperation];

    pub fn positive(msn: u32) -> Self {
        Self { syndrome: Syndrome::Ack, msn }
    }

    fn emit(self, out: &mut Writer) {
        let mut header = self.msn.to_be_bytes();
        header[0] = match self.syndrome {
            Syndrome::Ack => Self::ACK | Self::NO_CREDIT_COUNT,
            Syndrome::Rnr(timer) => Self::RNR_NAK | timer & Self::VALUE,
            Syndrome::Nak(nak) => Self::NAK | nak as u8,
        };
        out.put(header);
    }

    fn parse(input: &mut Reader) -> Option<Self> {
        let header = input.take()?;
        let value = header[0] & Self::VALUE;
        let syndrome = match header[0] & !Self::VALUE {
            Self::ACK => Syndrome::Ack,
            Self::RNR_NAK => Syndrome::Rnr(value),
            Self::NAK => Syndrome::Nak(*Self::NAKS.get(usize::from(value))?),
            _ => return None,
        };
        Some(Self { syndrome, msn: u32::from_be_bytes(header) & MASK_24 })
    }
}

/// What a packet asks or answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Send(Segment, ImmOrInv),
    /// Only a first packet carries the target.
    Write(Segment, Sge, ImmOrInv),
    Read(Sge),
    Atomic(Atomic),
    /// A middle packet does not carry the acknowledge header.
    ReadResponse(Segment, Ack),
    Acknowledge(Ack),
    /// With the target's original value.
    AtomicAcknowledge(Ack, u64),
    Datagram {
        qkey: u32,
        source_qp: u32,
        imm_or_inv: ImmOrInv,
    },
}

impl Body {
    /// Whether this goes from a responder to a requester.
    pub fn is_response(&self) -> bool {
        matches!(self, Self::ReadResponse(..) | Self::Acknowledge(_) | Self::AtomicAcknowledge(..))
    }

    pub(super) fn opcode(&self) -> u8 {
        match *self {
            Self::Send(Segment::Last, ImmOrInv::Invalidate(_)) => SEND_LAST_INVALIDATE,
            Self::Send(Segment::Only, ImmOrInv::Invalidate(_)) => SEND_ONLY_INVALIDATE,
            Self::Send(segment, imm_or_inv) => {
                segment.opcode(SEND_FIRST, imm_or_inv.is_immediate())
            }
            Self::Write(segment, _, imm_or_inv) => {
                segment.opcode(WRITE_FIRST, imm_or_inv.is_immediate())
            }
            Self::Read(_) => READ_REQUEST,
            Self::Atomic(Atomic { compare: Some(_), .. }) => COMPARE_SWAP,
            Self::Atomic(_) => FETCH_ADD,
            Self::ReadResponse(segment, _) => READ_RESPONSE_FIRST + segment as u8,
            Self::Acknowledge(_) => ACKNOWLEDGE,
            Self::AtomicAcknowledge(..) => ATOMIC_ACKNOWLEDGE,
            Self::Datagram { imm_or_inv, .. } => DATAGRAM + u8::from(imm_or_inv.is_immediate()),
        }
    }

    fn imm_or_inv(&self) -> Option<u32> {
        match *self {
            Self::Send(_, imm_or_inv)
            | Self::Write(_, _, imm_or_inv)
            | Self::Datagram { imm_or_inv, .. } => imm_or_inv.value(),
            _ => None,
        }
    }

    pub(super) fn length(&self) -> usize {
        let headers = match *self {
            Self::Write(segment, ..) if segment.is_first() => RETH_BYTES,
            Self::Send(..) | Self::Write(..) | Self::ReadResponse(Segment::Middle, _) => 0,
            Self::Read(_) => RETH_BYTES,
            Self::Atomic(_) => ATOMIC_ETH_BYTES,
            Self::ReadResponse(..) | Self::Acknowledge(_) => AETH_BYTES,
            Self::AtomicAcknowledge(..) => AETH_BYTES + size_of::<u64>(),
            Self::Datagram { .. } => DETH_BYTES,
        };
        headers + self.imm_or_inv().map_or(0, |value| size_of_val(&value))
    }

    pub(super) fn emit(&self, out: &mut Writer) {
        match *self {
            Self::Write(segment, target, _) if segment.is_first() => target.emit(out),
            Self::Send(..) | Self::Write(..) | Self::ReadResponse(Segment::Middle, _) => {}
            Self::Read(source) => source.emit(out),
            Self::Atomic(atomic) => {
                out.put(atomic.address.to_be_bytes());
                out.put(atomic.key.to_be_bytes());
                out.put(atomic.operand.to_be_bytes());
                out.put(atomic.compare.unwrap_or(0).to_be_bytes());
            }
            Self::ReadResponse(_, ack) | Self::Acknowledge(ack) => ack.emit(out),
            Self::AtomicAcknowledge(ack, original) => {
                ack.emit(out);
                out.put(original.to_be_bytes());
            }
            Self::Datagram { qkey, source_qp, .. } => {
                out.put(qkey.to_be_bytes());
                out.put((source_qp & MASK_24).to_be_bytes());
            }
        }
        if let Some(value) = self.imm_or_inv() {
            out.put(value.to_be_bytes());
        }
    }

    pub(super) fn parse(opcode: u8, input: &mut Reader) -> Option<Self> {
        Some(match opcode {
            SEND_FIRST..=SEND_ONLY_IMMEDIATE => {
                let (segment, immediate) = SEGMENTS[usize::from(opcode - SEND_FIRST)];
                Self::Send(segment, ImmOrInv::parse(immediate, input)?)
            }
            SEND_LAST_INVALIDATE => Self::Send(Segment::Last, ImmOrInv::Invalidate(input.u32()?)),
            SEND_ONLY_INVALIDATE => Self::Send(Segment::Only, ImmOrInv::Invalidate(input.u32()?)),
            WRITE_FIRST..=WRITE_ONLY_IMMEDIATE => {
                let (segment, immediate) = SEGMENTS[usize::from(opcode - WRITE_FIRST)];
                let target = if segment.is_first() { Sge::parse(input)? } else { Sge::default() };
                Self::Write(segment, target, ImmOrInv::parse(immediate, input)?)
            }
            READ_REQUEST => Self::Read(Sge::parse(input)?),
            COMPARE_SWAP | FETCH_ADD => Self::Atomic(Atomic::parse(opcode == COMPARE_SWAP, input)?),
            READ_RESPONSE_FIRST..=READ_RESPONSE_ONLY => {
                match RESPONSE_SEGMENTS[usize::from(opcode - READ_RESPONSE_FIRST)] {
                    Segment::Middle => Self::ReadResponse(Segment::Middle, Ack::positive(0)),
                    segment => Self::ReadResponse(segment, Ack::parse(input)?),
                }
            }
            ACKNOWLEDGE => Self::Acknowledge(Ack::parse(input)?),
            ATOMIC_ACKNOWLEDGE => Self::AtomicAcknowledge(Ack::parse(input)?, input.u64()?),
            DATAGRAM | DATAGRAM_IMMEDIATE => Self::Datagram {
                qkey: input.u32()?,
                source_qp: input.u32()? & MASK_24,
                imm_or_inv: ImmOrInv::parse(opcode == DATAGRAM_IMMEDIATE, input)?,
            },
            _ => return None,
        })
    }
}
