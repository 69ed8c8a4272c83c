//! Requests for a send queue.

use std::marker::PhantomData;

use super::{AddressHandle, Buffer};
use crate::abi::hardware::wqe_flag;
use crate::abi::qp_state::QpType;
use crate::queue::send::Head;
use crate::wqe::operation::{Operation, Remote};
use crate::wqe::payload::Sge;

/// Reliable connected: one peer; sends, writes, reads and atomics.
#[derive(Debug)]
pub enum Rc {}

/// Unreliable datagram: any peer; sends of up to one MTU.
#[derive(Debug)]
pub enum Ud {}

/// [`Rc`] or [`Ud`].
pub trait Transport: sealed::Transport + Send + Sync + 'static {}
impl Transport for Rc {}
impl Transport for Ud {}

/// What a safe request sends: a [`Buffer`], or bytes, which are copied into the request inline.
pub trait Data: sealed::Data {}
impl Data for Buffer {}
impl Data for &[u8] {}
impl<const N: usize> Data for &[u8; N] {}

/// What the adapter can write to: a [`Buffer`], or for the raw layer a slice of [`Sge`]s.
pub trait Target: sealed::Target {}
impl Target for Buffer {}
impl Target for &[Sge] {}

pub(super) mod sealed {
    use super::{Buffer, QpType, Rc, Sge, Ud};

    pub trait Transport {
        #[doc(hidden)]
        const TYPE: QpType;
    }

    impl Transport for Rc {
        const TYPE: QpType = QpType::Rc;
    }

    impl Transport for Ud {
        const TYPE: QpType = QpType::Ud;
    }

    pub trait Target {}
    impl Target for Buffer {}
    impl Target for &[Sge] {}

    pub use crate::verbs::send::Stage as Data;
}

/// A request for the send queue of a `K` QP, with data `D`. It starts out signalled, with id 0.
#[must_use = "a request does nothing until it is posted"]
pub struct Request<K, D> {
    pub(super) head: Head,
    pub(super) data: D,
    transport: PhantomData<K>,
}

impl<K, D> std::fmt::Debug for Request<K, D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Request").field(&self.head.id).field(&self.head.operation.opcode).finish()
    }
}

impl<K, D> Request<K, D> {
    #[inline(always)]
    fn new(operation: Operation, data: D) -> Self {
        Self {
            head: Head { id: 0, operation, flags: wqe_flag::SIGNAL },
            data,
            transport: PhantomData,
        }
    }

    /// Sets the id that its completion will have.
    #[inline(always)]
    pub fn id(mut self, id: u64) -> Self {
        self.head.id = id;
        self
    }

    /// Spares the adapter a CQE. The request retires with the next that has one.
    #[inline(always)]
    pub fn unsignaled(mut self) -> Self {
        self.head.flags &= !wqe_flag::SIGNAL;
        self
    }

    /// Wakes a receiver whose CQ is armed for solicited completions.
    #[inline(always)]
    pub fn solicited(mut self) -> Self {
        self.head.flags |= wqe_flag::SOLICITED;
        self
    }
}

impl<D> Request<Rc, D> {
    /// Sends `data` to the peer's next receive.
    #[inline(always)]
    pub fn send(data: D) -> Self {
        Self::new(Operation::send(), data)
    }

    /// A send that carries a number too.
    #[inline(always)]
    pub fn send_with_immediate(data: D, immediate: u32) -> Self {
        Self::new(Operation::send_with_immediate(immediate), data)
    }

    /// A send that invalidates one of the peer's remote keys.
    ///
    /// It is for a kernel peer, such as an NVMe-oF initiator, which makes such keys by fast
    /// registration. On hardware an ordinary region's key cannot be invalidated, and fails the
    /// peer's QP. The software adapter accepts one.
    #[inline(always)]
    pub fn send_with_invalidate(data: D, rkey: u32) -> Self {
        Self::new(Operation::send_with_invalidate(rkey), data)
    }

    /// Writes `data` to the peer's memory.
    #[inline(always)]
    pub fn write(data: D, to: Remote) -> Self {
        Self::new(Operation::write(to), data)
    }

    /// A write that also completes one of the peer's receives, with a number.
    #[inline(always)]
    pub fn write_with_immediate(data: D, to: Remote, immediate: u32) -> Self {
        Self::new(Operation::write_with_immediate(to, immediate), data)
    }

    /// Holds the request back until earlier reads and atomics are done.
    #[inline(always)]
    pub fn fenced(mut self) -> Self {
        self.head.flags |= wqe_flag::FENCE;
        self
    }
}

impl<D: Target> Request<Rc, D> {
    /// Fills `into` from the peer's memory.
    #[inline(always)]
    pub fn read(into: D, from: Remote) -> Self {
        Self::new(Operation::read(from), into)
    }

    /// Sets the peer's word to `swap` if it is `compare`. The first 8 bytes of `old` get what it was.
    #[inline(always)]
    pub fn compare_swap(old: D, word: Remote, compare: u64, swap: u64) -> Self {
        Self::new(Operation::compare_swap(word, compare, swap), old)
    }

    /// Adds to the peer's word. The first 8 bytes of `old` get what it was.
    #[inline(always)]
    pub fn fetch_add(old: D, word: Remote, addend: u64) -> Self {
        Self::new(Operation::fetch_add(word, addend), old)
    }
}

impl<D> Request<Ud, D> {
    /// Sends `data` to a UD QP that has the Q_Key `qkey`. Only the low 24 bits of its number count.
    ///
    /// The address handle must be of the sending QP's domain, and live until the send completes.
    #[inline(always)]
    pub fn datagram(data: D, to: &AddressHandle, qp_number: u32, qkey: u32) -> Self {
        Self::new(Operation::send().addressed(to.id, qp_number, qkey), data)
    }

    /// A datagram that carries a number too.
    #[inline(always)]
    pub fn datagram_with_immediate(
        data: D,
        to: &AddressHandle,
        qp_number: u32,
        qkey: u32,
        immediate: u32,
    ) -> Self {
        Self::new(Operation::send_with_immediate(immediate).addressed(to.id, qp_number, qkey), data)
    }
}
