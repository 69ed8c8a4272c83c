//! Requests for a send queue.

use std::marker::PhantomData;

use super::buffer::{Buffer, FrozenBuffer};
use super::route::AddressHandle;
use crate::abi::hardware::wqe_flag;
use crate::abi::qp_state::QpType;
use crate::cq::completion::opcode_of;
use crate::error::Refused;
use crate::wqe::header::{Header, Remote, SendWr};
use crate::wqe::payload::Sge;

/// Reliable connected: one peer; sends, writes, reads and atomics.
#[doc(alias = "IBV_QPT_RC")]
#[derive(Debug)]
pub enum Rc {}

/// Unreliable datagram: any peer; sends of up to one MTU.
#[doc(alias = "IBV_QPT_UD")]
#[derive(Debug)]
pub enum Ud {}

/// The type of a queue pair: [`Rc`] or [`Ud`].
#[doc(alias = "ibv_qp_type")]
pub trait Transport: sealed::Transport + Send + Sync + 'static {}
impl Transport for Rc {}
impl Transport for Ud {}

/// What a safe request sends: a [`Buffer`], a [`FrozenBuffer`], or bytes, which are copied into the
/// request inline.
pub trait Data: sealed::Data {
    #[doc(hidden)]
    fn into_plain_buffer(self) -> Option<Buffer> {
        None
    }
}
impl Data for Buffer {
    fn into_plain_buffer(self) -> Option<Buffer> {
        Some(self)
    }
}
impl Data for FrozenBuffer {}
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

    pub use crate::verbs::stage::Stage as Data;
}

/// A work request for the send queue of a `K` QP, with data `D`. It starts out signalled, with id 0.
///
/// ```
/// # use bnxt_re::{Remote, Request};
/// # let pd = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?.alloc_pd()?;
/// let place = Remote { address: 0x1000, rkey: 7 };
/// let fetch = Request::read(pd.buffer(512)?, place).id(1);
/// let notice = Request::send(b"I have read it").fenced().unsignaled();
/// assert_eq!(fetch.into_data().len(), 512);
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[doc(alias("ibv_send_wr", "wr"))]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<K, D> {
    pub(super) wr: SendWr,
    pub(super) data: D,
    transport: PhantomData<K>,
}

impl<K, D> std::fmt::Debug for Request<K, D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Request")
            .field(&self.wr.wr_id)
            .field(&opcode_of(self.wr.header.wqe_type()))
            .finish()
    }
}

impl<K, D: Clone> Clone for Request<K, D> {
    fn clone(&self) -> Self {
        Self { wr: self.wr, data: self.data.clone(), transport: PhantomData }
    }
}

impl<K, D> Request<K, D> {
    #[inline(always)]
    fn new(header: Header, data: D) -> Self {
        Self {
            wr: SendWr { wr_id: 0, header: header.with(wqe_flag::SIGNAL) },
            data,
            transport: PhantomData,
        }
    }

    /// Gives the request to `post`, and puts it together again if that refuses its data.
    #[inline(always)]
    pub(super) fn keep_if_refused(
        self,
        post: impl FnOnce(Self) -> Result<(), Refused<D>>,
    ) -> Result<(), Refused<Self>> {
        let wr = self.wr;
        post(self).map_err(|refused| refused.map(|data| Self { wr, data, transport: PhantomData }))
    }

    /// Gives up a request that was not posted, and returns its data.
    pub fn into_data(self) -> D {
        self.data
    }

    /// Sets the id that the request's completion will have.
    #[doc(alias = "wr_id")]
    #[inline(always)]
    pub fn id(mut self, id: u64) -> Self {
        self.wr.wr_id = id;
        self
    }

    /// Spares the adapter a CQE. The request retires with the next that has one.
    #[inline(always)]
    #[doc(alias = "IBV_SEND_SIGNALED")]
    pub fn unsignaled(mut self) -> Self {
        self.wr.header = self.wr.header.unsignaled();
        self
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn signaled(mut self) -> Self {
        self.wr.header = self.wr.header.with(wqe_flag::SIGNAL);
        self
    }

    /// Wakes a receiver whose CQ is armed for solicited completions.
    #[inline(always)]
    #[doc(alias = "IBV_SEND_SOLICITED")]
    pub fn solicited(mut self) -> Self {
        self.wr.header = self.wr.header.with(wqe_flag::SOLICITED);
        self
    }
}

impl<D> Request<Rc, D> {
    /// Sends `data` to the peer's next receive.
    #[inline(always)]
    #[doc(alias("IBV_WR_SEND", "ibv_wr_send"))]
    pub fn send(data: D) -> Self {
        Self::new(Header::send(), data)
    }

    /// Sends `data`, and a number that the peer finds in its completion.
    #[inline(always)]
    #[doc(alias("IBV_WR_SEND_WITH_IMM", "ibv_wr_send_imm"))]
    pub fn send_with_immediate(data: D, immediate: u32) -> Self {
        Self::new(Header::send_with_immediate(immediate), data)
    }

    /// A send that invalidates one of the peer's remote keys.
    ///
    /// It is for a kernel peer, such as an NVMe-oF initiator, which makes such keys by fast
    /// registration. On hardware an ordinary region's key cannot be invalidated, and fails the
    /// peer's QP. The software adapter accepts one.
    #[inline(always)]
    #[doc(alias("IBV_WR_SEND_WITH_INV", "ibv_wr_send_inv"))]
    pub fn send_with_invalidate(data: D, rkey: u32) -> Self {
        Self::new(Header::send_with_invalidate(rkey), data)
    }

    /// Writes `data` to the peer's memory.
    #[inline(always)]
    #[doc(alias("IBV_WR_RDMA_WRITE", "ibv_wr_rdma_write"))]
    pub fn write(data: D, to: Remote) -> Self {
        Self::new(Header::write(to), data)
    }

    /// Writes `data` to the peer's memory, and then completes one of its receives with a number.
    /// That receive may be [empty](crate::RecvQueue::post_empty).
    #[inline(always)]
    #[doc(alias("IBV_WR_RDMA_WRITE_WITH_IMM", "ibv_wr_rdma_write_imm"))]
    pub fn write_with_immediate(data: D, to: Remote, immediate: u32) -> Self {
        Self::new(Header::write_with_immediate(to, immediate), data)
    }

    /// Holds the request back until earlier reads and atomics are done.
    #[inline(always)]
    #[doc(alias = "IBV_SEND_FENCE")]
    pub fn fenced(mut self) -> Self {
        self.wr.header = self.wr.header.with(wqe_flag::FENCE);
        self
    }
}

impl<D: Target> Request<Rc, D> {
    /// Fills `into` from the peer's memory.
    #[inline(always)]
    #[doc(alias("IBV_WR_RDMA_READ", "ibv_wr_rdma_read"))]
    pub fn read(into: D, from: Remote) -> Self {
        Self::new(Header::read(from), into)
    }

    /// Sets the peer's word to `swap` if it is `compare`. The first 8 bytes of `old` get what it was.
    #[inline(always)]
    #[doc(alias("IBV_WR_ATOMIC_CMP_AND_SWP", "ibv_wr_atomic_cmp_swp"))]
    pub fn compare_swap(old: D, word: Remote, compare: u64, swap: u64) -> Self {
        Self::new(Header::compare_swap(word, compare, swap), old)
    }

    /// Adds to the peer's word. The first 8 bytes of `old` get what it was.
    #[inline(always)]
    #[doc(alias("IBV_WR_ATOMIC_FETCH_AND_ADD", "ibv_wr_atomic_fetch_add"))]
    pub fn fetch_add(old: D, word: Remote, addend: u64) -> Self {
        Self::new(Header::fetch_add(word, addend), old)
    }
}

impl<D> Request<Ud, D> {
    /// Sends `data` to a UD QP that has the Q_Key `qkey`. Only the low 24 bits of its number count.
    ///
    /// The address handle must be of the sending QP's domain, and live until the send completes.
    #[inline(always)]
    #[doc(alias = "ibv_wr_set_ud_addr")]
    pub fn datagram(data: D, to: &AddressHandle, qp_number: u32, qkey: u32) -> Self {
        Self::new(Header::send().addressed(to.id, qp_number, qkey), data)
    }

    /// Sends a [datagram](Self::datagram), and a number that the peer finds in its completion.
    #[inline(always)]
    pub fn datagram_with_immediate(
        data: D,
        to: &AddressHandle,
        qp_number: u32,
        qkey: u32,
        immediate: u32,
    ) -> Self {
        Self::new(Header::send_with_immediate(immediate).addressed(to.id, qp_number, qkey), data)
    }
}
