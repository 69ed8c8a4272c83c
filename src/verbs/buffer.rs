//! Buffers: registered memory that moves into a queue and comes back with its completion.
//!
//! A [`Buffer`] and a [`FrozenBuffer`] are each one pointer to a [`Segment`], so a queue holds
//! either in the same way. No two buffers overlap, and nothing writes to one that is frozen.
#![expect(unsafe_code, reason = "views memory that the device writes")]

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Bound, Deref, DerefMut, Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;

use super::domain::ProtectionDomain;
use super::free_list::FreeList;
use super::region::{Owner, Registration};
use crate::abi::access::Access;
use crate::abi::hardware::{MAX_MESSAGE, Slot};
use crate::error::{Error, Refused, Result, within};
use crate::wqe::header::Remote;
use crate::wqe::payload::{Fault, Payload, PayloadLimits, Sge, Written};

/// Buffers that are allocated together start this far apart at least, so that none shares a cache
/// line.
const ALIGNMENT: usize = 64;

/// Registered memory that only its owner can reach. It derefs to its first `len()` bytes.
///
/// Sends, writes and reads use those bytes. A receive offers the whole capacity, and sets the
/// length to what arrived. Buffers can be chained into a scatter list.
///
/// ```
/// # let pd = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?.alloc_pd()?;
/// let mut buffer = pd.buffer(64)?;
/// buffer.copy_from(b"header,body")?;
/// let body = buffer.split_off(7)?;
/// assert_eq!((&buffer[..], &body[..]), (&b"header,"[..], &b"body"[..]));
/// buffer.join(body)?;
/// buffer.set_range(7..11)?;
/// assert_eq!(&buffer[..], b"body");
/// # Ok::<(), bnxt_re::Error>(())
/// ```
pub struct Buffer(ManuallyDrop<Arc<Segment>>);

/// A read-only [`Buffer`] that can be cloned, so that many queues send it at once.
///
/// It derefs to the bytes that the buffer had in view. Clones share them, with no copy.
///
/// ```
/// # let pd = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?.alloc_pd()?;
/// let mut buffer = pd.buffer(64)?;
/// buffer.copy_from(b"one value")?;
/// let value = buffer.freeze();
/// let request = bnxt_re::Request::send(value.clone());
/// assert_eq!(&value.slice(4..)?[..], b"value");
///
/// drop(request);
/// value.thaw()?.copy_from(b"another")?;
/// # Ok::<(), bnxt_re::Error>(())
/// ```
pub struct FrozenBuffer(Buffer);

/// One SGE's worth of memory. A `Buffer` that a program can reach is the only pointer to it.
struct Segment {
    start: *mut u8,
    length: u32,
    lkey: u32,
    capacity: u32,
    pd: usize,
    next: Option<Buffer>,
    frozen: Option<Box<Frozen>>,
    pool: Arc<Pool>,
    /// The bytes of the pool that it owns, in view or not. A frozen segment owns none.
    extent: Range<usize>,
}

/// What a frozen segment is a view of.
struct Frozen {
    /// The region by which peers read the view, once one has been asked for.
    exposed: Mutex<Option<Registration<Buffer>>>,
    original: Buffer,
}

/// A memory region that is dealt out in buffers.
pub(super) struct Pool {
    pub region: Registration<Owner>,
    start: *mut u8,
    /// Relaxed ordering, or nothing: what a region over one of its buffers inherits.
    ordering: Access,
    /// An arena takes dropped buffers back. Other pools do not.
    pub free: Option<Mutex<FreeList>>,
}

// SAFETY: a segment reaches its bytes as a `Box<[u8]>` does, or if frozen as an `Arc<[u8]>` does.
unsafe impl Send for Segment {}
// SAFETY: as for `Send`.
unsafe impl Sync for Segment {}
// SAFETY: a pool only computes addresses from its pointer.
unsafe impl Send for Pool {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pool {}

impl ProtectionDomain {
    /// Allocates and registers one zeroed buffer. Its length starts at its capacity.
    #[doc(alias("ibv_reg_mr", "rdma_reg_msgs"))]
    pub fn buffer(&self, capacity: usize) -> Result<Buffer> {
        Ok(self.buffers(1, capacity)?.remove(0))
    }

    /// Allocates `count` zeroed buffers, which share one registration.
    pub fn buffers(&self, count: usize, capacity: usize) -> Result<Vec<Buffer>> {
        check_capacity("reg_mr", capacity)?;
        within("reg_mr", "the number of buffers", count as u64, 1..=u32::MAX)?;
        let stride = capacity.next_multiple_of(ALIGNMENT);
        let (region, start) = self.allocate(count * stride, Access::LOCAL_WRITE)?;
        let pool = Arc::new(Pool { region, start, ordering: Access::empty(), free: None });
        let offsets = (0..count).map(|index| index * stride);
        Ok(offsets.map(|offset| pool.segment(offset..offset + capacity).into()).collect())
    }
}

pub(super) fn check_capacity(verb: &'static str, capacity: usize) -> Result<()> {
    within(verb, "a buffer's capacity", capacity as u64, 1..=MAX_MESSAGE)
}

impl Pool {
    /// Registers the bytes of `memory` for local use, and returns how many there are.
    pub fn adopt<M: AsMut<[u8]> + Send + 'static>(
        pd: &ProtectionDomain,
        memory: M,
        access: Access,
    ) -> Result<(Self, usize), Refused<M>> {
        let ordering = access & Access::RELAXED_ORDERING;
        let (region, bytes) = pd.adopt(memory, Access::LOCAL_WRITE | ordering)?;
        let mut free = FreeList::default();
        free.release(0..bytes.len());
        Ok((Self { region, start: bytes.cast(), ordering, free: Some(free.into()) }, bytes.len()))
    }

    /// A buffer of `capacity` bytes from the offset that `choose` picks, if those are free.
    pub fn take(
        self: &Arc<Self>,
        capacity: u32,
        choose: impl FnOnce(&FreeList) -> Option<usize>,
    ) -> Option<Buffer> {
        let mut free = self.free.as_ref()?.lock();
        let offset = choose(&free)?;
        let extent = offset..offset.checked_add(capacity as usize)?;
        free.take(extent.clone()).then(|| self.segment(extent).into())
    }

    fn segment(self: &Arc<Self>, extent: Range<usize>) -> Segment {
        Segment {
            start: self.start.wrapping_add(extent.start),
            length: extent.len() as u32,
            lkey: self.region.lkey(),
            capacity: extent.len() as u32,
            pd: self.region.pd.identity(),
            next: None,
            frozen: None,
            pool: self.clone(),
            extent,
        }
    }
}

impl Segment {
    /// Where in the pool the bytes in view begin.
    fn offset(&self) -> usize {
        self.start.addr() - self.pool.start.addr()
    }

    /// A segment that shows `range` of this one's bytes, and owns none.
    fn view(&self, range: Range<usize>) -> Self {
        let mut view = self.pool.segment(self.offset() + range.start..self.offset() + range.end);
        view.extent = 0..0;
        view
    }

    /// Registers the first `length` bytes in view for peers, under an address that is new each time.
    /// The kernel soon gives a dead rkey out again, and a late request must not find the next region.
    ///
    /// # Safety
    /// `keep` must keep the bytes allocated, and from any use that `access` would race with.
    unsafe fn expose(&self, keep: Buffer, access: Access) -> Result<Exposed, Refused<Buffer>> {
        static SERIAL: AtomicU32 = AtomicU32::new(1);
        // The kernel picks a page size by the low bits that the two addresses share.
        const LARGEST_PAGE: usize = 1 << 30;
        let serial = u64::from(SERIAL.fetch_add(1, Ordering::Relaxed) % (1 << 31));
        let iova = serial << 32 | (self.start.addr() % LARGEST_PAGE) as u64;
        let bytes = std::ptr::slice_from_raw_parts_mut(self.start, self.length as usize);
        // SAFETY: passed on to the caller.
        unsafe { self.pool.region.pd.reg_mr(keep, bytes, iova, access | self.pool.ordering) }
    }
}

/// A buffer with a region of its own, for peers.
pub(super) type Exposed = Registration<Buffer>;

impl Drop for Segment {
    fn drop(&mut self) {
        if let Some(free) = self.pool.free.as_ref().filter(|_| !self.extent.is_empty()) {
            free.lock().release(self.extent.clone());
        }
    }
}

impl From<Segment> for Buffer {
    fn from(segment: Segment) -> Self {
        Self(ManuallyDrop::new(Arc::new(segment)))
    }
}

/// `range` as offsets into `size` bytes.
pub(super) fn bounds(
    verb: &'static str,
    range: impl RangeBounds<usize>,
    size: usize,
) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => size,
    };
    match () {
        () if end > size => Err(Error::limit(verb, "the range's end", end as u64, size as u64)),
        () if start > end => Err(Error::limit(verb, "the range's start", start as u64, end as u64)),
        () => Ok(start..end),
    }
}

impl Buffer {
    #[inline(always)]
    fn segment_mut(&mut self) -> &mut Segment {
        // SAFETY: only frozen segments and their originals are shared, and neither is changed.
        unsafe { &mut *Arc::as_ptr(&self.0).cast_mut() }
    }

    /// Another pointer to the segment. Neither may be used to write while both exist.
    fn share(&self) -> Self {
        Self(self.0.clone())
    }

    /// The most that its length can be.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity as usize
    }

    /// Sets the length. Bytes that come into view are as they were left.
    #[inline]
    pub fn set_len(&mut self, length: usize) -> Result<()> {
        if length > self.capacity() {
            let capacity = self.0.capacity.into();
            return Err(Error::limit("set_len", "the length", length as u64, capacity));
        }
        self.segment_mut().length = length as u32;
        Ok(())
    }

    /// Replaces the contents, and the length, with `bytes`.
    #[inline]
    pub fn copy_from(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    /// Narrows the buffer to a range of its bytes, which becomes its length and its capacity, so
    /// that a request uses just that. The other bytes keep their values.
    ///
    /// The range always counts from the first byte of the whole buffer, and `..` shows all again.
    pub fn set_range(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let range = bounds("set_range", range, self.0.extent.len())?;
        let segment = self.segment_mut();
        segment.start = segment.pool.start.wrapping_add(segment.extent.start + range.start);
        (segment.length, segment.capacity) = (range.len() as u32, range.len() as u32);
        Ok(())
    }

    /// Keeps the first `at` bytes of the capacity, and returns the rest as a buffer of its own,
    /// with no copy. Each part needs a byte at least.
    pub fn split_off(&mut self, at: usize) -> Result<Buffer> {
        if !(1..self.capacity()).contains(&at) {
            let limit = if at == 0 { 1 } else { self.capacity().saturating_sub(1) };
            return Err(Error::limit("split_off", "the offset", at as u64, limit as u64));
        }
        let (head, at) = (self.segment_mut(), at as u32);
        let middle = head.offset() + at as usize;
        let mut tail = head.pool.segment(middle..head.extent.end);
        (tail.length, tail.capacity) = (head.length.saturating_sub(at), head.capacity - at);
        (head.length, head.capacity, head.extent.end) = (head.length.min(at), at, middle);
        Ok(tail.into())
    }

    /// Undoes [`split_off`](Self::split_off): takes over `tail`, which must come right after this
    /// buffer in the same allocation. Unless `tail` is empty, the length then ends where its did.
    pub fn join(&mut self, mut tail: Buffer) -> Result<(), Refused<Buffer>> {
        if let Err(error) = self.check_join(&tail) {
            return Err(Refused::new(error, tail));
        }
        let (head, tail) = (self.segment_mut(), tail.segment_mut());
        let distance = (tail.offset() - head.offset()) as u32;
        if tail.length > 0 {
            head.length = distance + tail.length;
        }
        head.capacity = distance + tail.capacity;
        head.extent.end = std::mem::take(&mut tail.extent).end;
        Ok(())
    }

    fn check_join(&self, tail: &Buffer) -> Result<()> {
        let (head, tail) = (&**self.0, &**tail.0);
        if !Arc::ptr_eq(&head.pool, &tail.pool) || head.extent.end != tail.extent.start {
            return Err(Error::invalid("join", "the second buffer does not follow the first"));
        }
        if tail.next.is_some() {
            return Err(Error::invalid("join", "the second buffer has a chain; unchain it first"));
        }
        check_capacity("join", head.extent.len() + tail.extent.len())
    }

    /// Puts `next` at the end of this buffer's scatter list.
    #[must_use]
    #[doc(alias = "sg_list")]
    pub fn chain(mut self, next: Buffer) -> Self {
        let mut end = &mut self.segment_mut().next;
        while let Some(buffer) = end {
            end = &mut buffer.segment_mut().next;
        }
        *end = Some(next);
        self
    }

    /// Takes off the rest of the scatter list.
    #[inline]
    pub fn unchain(&mut self) -> Option<Buffer> {
        self.segment_mut().next.take()
    }

    /// This buffer and those chained to it.
    #[inline]
    pub fn segments(&self) -> impl Iterator<Item = &Buffer> {
        std::iter::successors(Some(self), |buffer| buffer.next())
    }

    /// Makes the buffer read-only and clonable. A request sends its whole chain.
    #[must_use]
    pub fn freeze(self) -> FrozenBuffer {
        let rest: Vec<_> = self.segments().skip(1).collect();
        let next = rest.into_iter().rfold(None, |next, buffer| {
            let mut view = buffer.0.view(0..buffer.len());
            view.next = next;
            Some(view.into())
        });
        let mut view = self.0.view(0..self.len());
        view.next = next;
        FrozenBuffer::new(view, self)
    }

    /// Lets peers write the bytes in view, and keeps the buffer from the program meanwhile.
    pub(super) fn expose_for_writes(self) -> Result<Exposed, Refused<Self>> {
        let segment = Arc::clone(&self.0);
        // SAFETY: a registration gives no way to its buffer until it is deregistered.
        unsafe { segment.expose(self, Access::REMOTE_WRITE) }
    }
}

/// A buffer's scatter list. It stays valid while the buffer moves into a queue.
#[derive(Clone, Copy)]
pub(super) struct Chain<const RECEIVE: bool, const LINKED: bool> {
    first: *const Segment,
    pd: usize,
}

// SAFETY: one slot for each segment, up to the limit, which is at least one.
unsafe impl<const RECEIVE: bool, const LINKED: bool> Payload for Chain<RECEIVE, LINKED> {
    #[inline(always)]
    unsafe fn write(self, to: *mut Slot, limits: &PayloadLimits) -> Result<Written, Fault> {
        let mut written = Written { slots: 0, length: 0 };
        let add = |segment: &Segment, written: &mut Written| {
            if segment.pd != self.pd {
                std::hint::cold_path();
                return Err(Fault::Invalid("a buffer belongs to another protection domain"));
            }
            let length = if RECEIVE { segment.capacity } else { segment.length };
            let sge = Sge { address: segment.start.addr() as u64, length, lkey: segment.lkey };
            // SAFETY: the slot is within the limit.
            unsafe { sge.write(to.add(written.slots)) };
            (written.slots, written.length) =
                (written.slots + 1, written.length + u64::from(length));
            Ok(())
        };
        // SAFETY: the caller keeps the buffer.
        let mut segment = unsafe { &*self.first };
        add(segment, &mut written)?;
        while LINKED && let Some(next) = &segment.next {
            if written.slots == limits.sges as usize {
                limits.check_sges(written.slots + next.segments().count())?;
            }
            segment = &next.0;
            add(segment, &mut written)?;
        }
        Ok(written)
    }
}

/// What posting and polling need.
impl Buffer {
    #[inline(always)]
    pub(super) fn next(&self) -> Option<&Buffer> {
        self.0.next.as_ref()
    }

    /// Its chain as a scatter list for a queue of the domain `pd`: each whole capacity for a
    /// receive, and else the bytes in view. Unless it is `LINKED`, the WQE's size is a constant.
    #[inline(always)]
    pub(super) fn sg_list<const RECEIVE: bool, const LINKED: bool>(
        &self,
        pd: usize,
    ) -> Chain<RECEIVE, LINKED> {
        Chain { first: Arc::as_ptr(&self.0), pd }
    }

    /// Whether it stands for a [`FrozenBuffer`] in a send queue. The program must never get such a
    /// one as a `Buffer`, which it could write to.
    #[inline(always)]
    pub(super) fn is_frozen(&self) -> bool {
        self.0.frozen.is_some()
    }

    /// Sets the lengths along the chain to what a receive of `length` bytes filled.
    /// Returns whether that fits.
    #[inline(always)]
    pub(super) fn note_received(&mut self, mut length: u32) -> bool {
        let mut segment = self.segment_mut();
        if length <= segment.capacity && segment.next.is_none() {
            segment.length = length;
            return true;
        }
        std::hint::cold_path();
        loop {
            segment.length = length.min(segment.capacity);
            length -= segment.length;
            match &mut segment.next {
                Some(next) => segment = next.segment_mut(),
                None => return length == 0,
            }
        }
    }
}

impl FrozenBuffer {
    fn new(mut view: Segment, original: Buffer) -> Self {
        view.frozen = Some(Box::new(Frozen { exposed: Mutex::new(None), original }));
        Self(view.into())
    }

    fn frozen(&self) -> &Frozen {
        self.0.0.frozen.as_ref().expect("a frozen buffer has an original")
    }

    /// The form in which a send queue holds it.
    #[inline(always)]
    pub(super) fn into_posted(self) -> Buffer {
        self.0
    }

    /// Undoes [`into_posted`](Self::into_posted). `None` for a buffer that is not frozen.
    #[inline(always)]
    pub(super) fn from_posted(buffer: Buffer) -> Option<Self> {
        buffer.is_frozen().then(|| Self(buffer))
    }

    /// A frozen buffer for a range of the bytes that this one derefs to, with no copy.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<FrozenBuffer> {
        let view = self.0.0.view(bounds("slice", range, self.len())?);
        Ok(Self::new(view, self.frozen().original.share()))
    }

    /// Lets peers read the bytes that it derefs to, and no others, and returns what they need.
    ///
    /// The first call registers those bytes, which is a system call. The key dies with the last
    /// clone, so keep one until the peers have read.
    #[doc(alias("rkey", "rdma_reg_read"))]
    pub fn remote(&self) -> Result<Remote> {
        let Frozen { exposed, original } = self.frozen();
        let exposed = &mut *exposed.lock();
        if let Some(region) = exposed {
            return Ok(region.remote());
        }
        // SAFETY: peers only read, and the original cannot be thawed while the region shares it.
        let region = unsafe { self.0.0.expose(original.share(), Access::REMOTE_READ) }?;
        Ok(exposed.insert(region).remote())
    }

    /// Gives back the whole buffer that was frozen, and ends the peers' access.
    ///
    /// This fails while a clone or a slice exists, be it in a queue or in a completion.
    pub fn thaw(mut self) -> Result<Buffer, Refused<Self>> {
        match self.release() {
            Ok(buffer) => Ok(buffer),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// After a success `self` is good only for dropping.
    fn release(&mut self) -> Result<Buffer> {
        let shared = || Error::invalid("thaw", "a clone or a slice of the buffer is still in use");
        let view = Arc::get_mut(&mut self.0.0).ok_or_else(shared)?;
        let Frozen { exposed, original } = view.frozen.as_deref_mut().ok_or_else(shared)?;
        let exposed = exposed.get_mut();
        if Arc::strong_count(&original.0) > 1 + usize::from(exposed.is_some()) {
            return Err(shared());
        }
        exposed.as_ref().map(Registration::deregister).transpose()?;
        *exposed = None;
        // This also orders other threads' reads before the writes to come.
        Arc::get_mut(&mut original.0).ok_or_else(shared)?;
        Ok(view.frozen.take().ok_or_else(shared)?.original)
    }
}

impl Clone for FrozenBuffer {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.share())
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the device writes a buffer only while a queue or a registration has it.
        unsafe { std::slice::from_raw_parts(self.0.start, self.0.length as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the range is this buffer's alone.
        unsafe { std::slice::from_raw_parts_mut(self.0.start, self.0.length as usize) }
    }
}

impl Deref for FrozenBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl AsRef<[u8]> for FrozenBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    /// Passing the pointer on by value lets whatever holds a buffer stay in registers.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        free(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

/// A loop, so that a long chain cannot overflow the stack.
#[inline(never)]
fn free(first: Arc<Segment>) {
    let mut rest = Arc::into_inner(first).and_then(|mut segment| segment.next.take());
    while let Some(mut buffer) = rest {
        rest = buffer.unchain();
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = self.segments().map(|buffer| format!("{}/{}", buffer.len(), buffer.capacity()));
        let name = if self.is_frozen() { "FrozenBuffer" } else { "Buffer" };
        write!(f, "{name}({})", sizes.collect::<Vec<_>>().join(" + "))
    }
}

impl fmt::Debug for FrozenBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
