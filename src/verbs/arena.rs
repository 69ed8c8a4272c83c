//! The program's own memory, registered once and dealt out as buffers.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use super::buffer::{Buffer, Pool, bounds, check_capacity};
use super::domain::ProtectionDomain;
use crate::abi::access::Access;
use crate::error::{Error, Refused, Result};

/// Memory of the program's, such as a `Vec<u8>`, a `Box<[u8]>` or a mapping, that is registered
/// once and dealt out as [`Buffer`]s. It may be of any size, and threads can share it.
///
/// A buffer that is dropped goes back to its arena, with its bytes as they were left.
///
/// ```
/// # use bnxt_re::Access;
/// # let pd = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?.alloc_pd()?;
/// let arena = pd.create_arena(b"mine, all of it".to_vec(), Access::LOCAL_WRITE)?;
/// let mut word = arena.buffer_at(..4)?;
/// word.make_ascii_uppercase();
/// assert_eq!(arena.available(), 11);
///
/// drop(word);
/// assert_eq!(arena.close()?, b"MINE, all of it");
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[doc(alias("ibv_mr", "pool"))]
pub struct Arena<M> {
    pool: Arc<Pool>,
    size: usize,
    memory: PhantomData<fn(M) -> M>,
}

impl ProtectionDomain {
    /// Takes ownership of `memory` and registers it. [`Arena::close`] gives it back.
    ///
    /// For huge pages, pass a mapping that has them, such as the `MmapMut` of memmap2.
    ///
    /// `access` is [`Access::LOCAL_WRITE`], which is implied, or [`Access::RELAXED_ORDERING`]. Peers
    /// never reach a whole arena, only a buffer that is [lent](Buffer::lend) or
    /// [frozen](crate::FrozenBuffer::remote).
    #[doc(alias = "ibv_reg_mr")]
    pub fn create_arena<M: AsMut<[u8]> + Send + 'static>(
        &self,
        memory: M,
        access: Access,
    ) -> Result<Arena<M>, Refused<M>> {
        if access.intersects(Access::all() - Access::LOCAL_WRITE) {
            let reason = "an arena takes no remote access; lend or freeze its buffers instead";
            return Err(Refused::new(Error::invalid("create_arena", reason), memory));
        }
        let (pool, size) = Pool::adopt(self, memory, access)?;
        Ok(Arena { pool: Arc::new(pool), size, memory: PhantomData })
    }
}

impl<M: 'static> Arena<M> {
    /// The arena's size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// How many bytes are in no buffer. They need not be in one piece.
    pub fn available(&self) -> usize {
        self.pool.free.as_ref().map_or(0, |free| free.lock().bytes())
    }

    /// Takes a buffer of up to 2 GiB from the shortest free range that holds it. Its length starts
    /// at its capacity, and its bytes are not cleared.
    ///
    /// Buffers are not padded, so they keep the arena's alignment if their capacities do.
    pub fn buffer(&self, capacity: usize) -> Result<Buffer> {
        const VERB: &str = "arena_buffer";
        check_capacity(VERB, capacity)?;
        let mut longest = 0;
        let buffer = self.pool.take(capacity as u32, |free| {
            longest = free.longest() as u64;
            free.best_fit(capacity)
        });
        buffer.ok_or_else(|| Error::limit(VERB, "the free range needed", capacity as u64, longest))
    }

    /// Takes a given range of the arena, of up to 2 GiB, as a buffer. No other may hold any of it.
    pub fn buffer_at(&self, range: impl RangeBounds<usize>) -> Result<Buffer> {
        const VERB: &str = "buffer_at";
        let range = bounds(VERB, range, self.size)?;
        check_capacity(VERB, range.len())?;
        let buffer = self.pool.take(range.len() as u32, |_| Some(range.start));
        buffer.ok_or_else(|| Error::invalid(VERB, format!("a buffer holds some of {range:?}")))
    }

    /// Deregisters the memory and gives it back. This fails while any of its buffers exists.
    ///
    /// If the arena is dropped instead, the memory is freed with its last buffer.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn close(self) -> Result<M, Refused<Self>> {
        let Self { pool, size, memory } = self;
        let mut pool = Arc::try_unwrap(pool).map_err(|pool| {
            let arena = Self { pool, size, memory };
            let held = size - arena.available();
            let reason = format!("buffers still hold {held} bytes of the arena");
            Refused::new(Error::invalid("dereg_mr", reason), arena)
        })?;
        match pool.region.close() {
            Ok(owner) => Ok(owner.into_inner()),
            Err(Refused { error, value }) => {
                pool.region = value;
                Err(Refused::new(error, Self { pool: Arc::new(pool), size, memory }))
            }
        }
    }
}

impl<M: 'static> fmt::Debug for Arena<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arena({} of {} bytes available)", self.available(), self.size)
    }
}
