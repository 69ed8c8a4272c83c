//! Access rights to registered memory.

bitflags::bitflags! {
    /// What the adapter and its peers may do to a region, beyond reading it locally.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[doc(alias = "ibv_access_flags")]
    pub struct Access: u32 {
        /// Receives, reads and atomics may land in it.
        #[doc(alias = "IBV_ACCESS_LOCAL_WRITE")]
        const LOCAL_WRITE = 1;
        /// Peers may write it.
        #[doc(alias = "IBV_ACCESS_REMOTE_WRITE")]
        const REMOTE_WRITE = 2;
        /// Peers may read it.
        #[doc(alias = "IBV_ACCESS_REMOTE_READ")]
        const REMOTE_READ = 4;
        /// Peers may use atomics on it.
        #[doc(alias = "IBV_ACCESS_REMOTE_ATOMIC")]
        const REMOTE_ATOMIC = 8;
    }
}

impl Access {
    /// Lets the adapter's writes to a region pass each other on PCIe, which is faster on some hosts.
    /// Data is then in place only once a completion says so, not when its last byte shows.
    ///
    /// It is a hint and not a right, so [`all`](Self::all) leaves it out.
    #[doc(alias = "IBV_ACCESS_RELAXED_ORDERING")]
    pub const RELAXED_ORDERING: Self = Self::from_bits_retain(1 << 20);
}
