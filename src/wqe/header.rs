//! A send work request, and the header of its WQE, with one builder for each opcode.

use zerocopy::transmute;

use crate::abi::hardware::{
    AtomicWqe, MAX_20_BITS, MAX_24_BITS, RdmaWqe, SendWqe, wqe_flag, wqe_type,
};

/// A place in a peer's registered memory.
///
/// ```
/// let table = bnxt_re::Remote { address: 0x1000, rkey: 7 };
/// assert_eq!(table.offset(64).address, 0x1040);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias("remote_addr", "rkey"))]
pub struct Remote {
    /// The address, as the peer registered it.
    pub address: u64,
    /// The region's remote key.
    pub rkey: u32,
}

impl Remote {
    /// The place `bytes` further on.
    #[must_use]
    #[inline]
    pub fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}

/// A send work request, less its payload.
#[derive(Clone, Copy, Default)]
pub struct SendWr {
    pub wr_id: u64,
    pub header: Header,
}

/// A [`SendWqe`], an [`RdmaWqe`] or an [`AtomicWqe`] as four words, with no size or length yet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Header(pub [u64; 4]);

impl Header {
    /// Word by word, or the compiler would carry each narrow field in a register of its own.
    #[inline]
    fn new([a, b, c, d]: [u64; 4]) -> Self {
        Self([a, b, c, d])
    }

    #[inline]
    pub fn of_send(wqe_type: u8, inv_key_or_imm_data: u32) -> Self {
        Self::new(transmute!(SendWqe { wqe_type, inv_key_or_imm_data, ..Default::default() }))
    }

    #[inline]
    pub fn of_rdma(wqe_type: u8, remote: Remote, imm_data: u32) -> Self {
        let Remote { address: remote_va, rkey: remote_key } = remote;
        let wqe = RdmaWqe { wqe_type, imm_data, remote_va, remote_key, ..Default::default() };
        Self::new(transmute!(wqe))
    }

    #[inline]
    fn of_atomic(wqe_type: u8, remote: Remote, swap_data: u64, cmp_data: u64) -> Self {
        let Remote { address: remote_va, rkey: remote_key } = remote;
        let (flags, wqe_size) = (0, 0);
        let wqe =
            AtomicWqe { wqe_type, flags, wqe_size, remote_key, remote_va, swap_data, cmp_data };
        Self::new(transmute!(wqe))
    }

    #[inline]
    pub fn send() -> Self {
        Self::of_send(wqe_type::SEND, 0)
    }

    #[inline]
    pub fn send_with_immediate(immediate: u32) -> Self {
        Self::of_send(wqe_type::SEND_IMMEDIATE, immediate)
    }

    #[inline]
    pub fn send_with_invalidate(rkey: u32) -> Self {
        Self::of_send(wqe_type::SEND_INVALIDATE, rkey)
    }

    #[inline]
    pub fn write(to: Remote) -> Self {
        Self::of_rdma(wqe_type::WRITE, to, 0)
    }

    #[inline]
    pub fn write_with_immediate(to: Remote, immediate: u32) -> Self {
        Self::of_rdma(wqe_type::WRITE_IMMEDIATE, to, immediate)
    }

    #[inline]
    pub fn read(from: Remote) -> Self {
        Self::of_rdma(wqe_type::READ, from, 0)
    }

    #[inline]
    pub fn compare_swap(at: Remote, compare: u64, swap: u64) -> Self {
        Self::of_atomic(wqe_type::COMPARE_SWAP, at, swap, compare)
    }

    #[inline]
    pub fn fetch_add(at: Remote, addend: u64) -> Self {
        Self::of_atomic(wqe_type::FETCH_ADD, at, addend, 0)
    }

    /// Makes a datagram of a send.
    #[inline]
    pub fn addressed(self, ah_id: u32, qp_number: u32, q_key: u32) -> Self {
        let (dst_qp, avid) = (qp_number & MAX_24_BITS, ah_id & MAX_20_BITS);
        Self::new(transmute!(SendWqe { q_key, dst_qp, avid, ..self.fields() }))
    }

    /// Sets some of [`wqe_flag`].
    #[inline]
    pub fn with(mut self, flags: u8) -> Self {
        self.0[0] |= u64::from(flags) << 8;
        self
    }

    /// Sets `length`, which an atomic's header lacks. It must fit 32 bits.
    #[inline]
    pub fn with_length(mut self, length: u64) -> Self {
        self.0[1] |= length;
        self
    }

    /// Sets `wqe_size`.
    #[inline]
    pub fn with_slots(mut self, slots: u32) -> Self {
        self.0[0] |= u64::from(slots << 16);
        self
    }

    /// Clears the flag that asks for a CQE.
    #[inline]
    pub fn unsignaled(mut self) -> Self {
        self.0[0] &= !(u64::from(wqe_flag::SIGNAL) << 8);
        self
    }

    #[inline(always)]
    pub fn is_signaled(self) -> bool {
        self.0[0] & u64::from(wqe_flag::SIGNAL) << 8 != 0
    }

    /// One of [`wqe_type`].
    #[inline]
    pub fn wqe_type(self) -> u8 {
        self.0[0] as u8
    }

    /// Its fields as a send has them. Type, flags and size are the same in every header.
    #[inline]
    pub fn fields(self) -> SendWqe {
        transmute!(self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLACE: Remote = Remote { address: 0x1122_3344_5566_7788, rkey: 0xaabb_ccdd };

    #[test]
    fn each_opcode_has_its_operands_where_the_nic_reads_them() {
        let (address, rkey) = (PLACE.address, u64::from(PLACE.rkey));
        for (header, words) in [
            (Header::send(), [0, 0, 0, 0]),
            (Header::send_with_immediate(9), [9 << 32 | 1, 0, 0, 0]),
            (Header::send_with_invalidate(9), [9 << 32 | 2, 0, 0, 0]),
            (Header::write(PLACE), [4, 0, address, rkey]),
            (Header::write_with_immediate(PLACE, 9), [9 << 32 | 5, 0, address, rkey]),
            (Header::read(PLACE), [6, 0, address, rkey]),
            (Header::compare_swap(PLACE, 1, 2), [rkey << 32 | 8, address, 2, 1]),
            (Header::fetch_add(PLACE, 5), [rkey << 32 | 0xb, address, 5, 0]),
        ] {
            assert_eq!(header.0, words);
        }
    }

    #[test]
    fn an_address_keeps_to_its_bits_and_replaces_an_earlier_one() {
        let header = Header::send_with_immediate(9).addressed(1, 2, 3).addressed(!0, !0, 0x11);
        assert_eq!(header.0, [9 << 32 | 1, 0x11 << 32, 0x000f_ffff_00ff_ffff, 0]);
    }

    #[test]
    fn flags_go_to_the_second_byte() {
        let header = Header::read(PLACE).with(wqe_flag::SIGNAL | wqe_flag::FENCE);
        assert_eq!((header.0[0], header.unsignaled().0[0]), (0x0506, 0x0406));
    }
}
