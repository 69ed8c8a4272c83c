//! Access rights to registered memory.

bitflags::bitflags! {
    /// What the adapter and its peers may do to a region, beyond reading it locally.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Receives, reads and atomics may land in it.
        const LOCAL_WRITE = 1;
        /// Peers may write it.
        const REMOTE_WRITE = 2;
        /// Peers may read it.
        const REMOTE_READ = 4;
        /// Peers may use atomics on it.
        const REMOTE_ATOMIC = 8;
    }
}
