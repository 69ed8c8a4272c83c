//! Event files: completion channels, and the files of asynchronous events.
//!
//! Each is a pipe, so that plain `read`, `poll` and `epoll` work on it. The adapter holds only the
//! writing end. As in Linux there is no limit: events that do not fit wait in a backlog.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{IntoRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use bnxt_re::abi::uverbs;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use rustix::fs::{OFlags, Stat};
use rustix::pipe::{PIPE_BUF, PipeFlags, SpliceFlags};
use zerocopy::IntoBytes;

use crate::kernel::driver::{AsyncEvent, ContextId, Element, Notice};
use crate::kernel::errno::{EBADF, Result};
use crate::os::with_descriptor;
use crate::reserved::{self, Reserved};

/// How long a backlog waits before it is moved to the pipe.
const REFILL_PERIOD: Duration = Duration::from_millis(2);
/// How many events go back to the pipe after a withdrawal. More follow once these have been read,
/// so that destroying many objects does not move all unread events each time.
const FIRST_WINDOW: usize = 64;
/// By what factor the window grows each time the program has emptied the pipe.
const WINDOW_GROWTH: usize = 8;
/// After this many events in a pipe, those that have been read are forgotten.
const SYNC_INTERVAL: usize = 256;
/// What a full pipe grows to, if Linux allows.
const LARGE_PIPE: usize = 1 << 20;
const AT_ONCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FileKind {
    Channel,
    Async,
}

/// A file's context in the high half, and its inode number in the low.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileId(u64);

impl FileId {
    fn new(context: ContextId, inode: u32) -> Self {
        Self(u64::from(context.0) << u32::BITS | u64::from(inode))
    }
}

/// What raises events: a CQ has one source for its channel, and one for its errors.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SourceId {
    Completions(u32),
    Async(Element),
}

struct Source {
    file: FileId,
    user_handle: u64,
    /// Tells it from earlier sources with its ID.
    serial: u64,
    unread: u32,
    read: u32,
}

#[derive(Clone, Copy)]
struct Record {
    /// Absent for an event of the device or its port.
    source: Option<(SourceId, u64)>,
    /// A completion event is the first field alone.
    event: uverbs::AsyncEvent,
}

#[derive(Default)]
struct Sources(BTreeMap<SourceId, Source>);

impl Sources {
    /// The source of `record`, unless it has none or has been destroyed.
    fn of(&mut self, record: &Record) -> Option<&mut Source> {
        let (id, serial) = record.source?;
        self.0.get_mut(&id).filter(|source| source.serial == serial)
    }
}

struct EventFile {
    kind: FileKind,
    writer: Reserved<OwnedFd>,
    identity: Stat,
    /// The descriptor by which the program last named it.
    reader: RawFd,
    /// What has been put in the pipe, and was unread when last looked at.
    written: VecDeque<Record>,
    backlog: VecDeque<Record>,
    /// How many events the pipe may hold, until the backlog has gone.
    window: usize,
}

impl EventFile {
    fn record_bytes(&self) -> usize {
        match self.kind {
            FileKind::Channel => size_of::<uverbs::CompletionEvent>(),
            FileKind::Async => size_of::<uverbs::AsyncEvent>(),
        }
    }

    fn is(&self, file: &Stat) -> bool {
        (file.st_dev, file.st_ino) == (self.identity.st_dev, self.identity.st_ino)
    }

    /// Counts all but the last `unread_bytes` of the pipe as read by the program.
    fn settle(&mut self, unread_bytes: usize, sources: &mut Sources) {
        let read = self.written.len().saturating_sub(unread_bytes.div_ceil(self.record_bytes()));
        for record in self.written.drain(..read) {
            if let Some(source) = sources.of(&record) {
                (source.unread, source.read) = (source.unread - 1, source.read.wrapping_add(1));
            }
        }
    }

    fn sync(&mut self, sources: &mut Sources) {
        if let Ok(unread_bytes) = rustix::io::ioctl_fionread(&*self.writer) {
            self.settle(unread_bytes as usize, sources);
        }
    }

    /// Takes the unread events out of the pipe. Unlike `read`, `splice` can be told not to block.
    fn take_back(&mut self, sink: &File, sources: &mut Sources) {
        let taken =
            with_descriptor(self.reader, |reader| match self.is(&rustix::fs::fstat(reader)?) {
                true => rustix::pipe::splice(
                    reader,
                    None,
                    sink,
                    None,
                    LARGE_PIPE,
                    SpliceFlags::NONBLOCK,
                ),
                false => Err(rustix::io::Errno::BADF),
            });
        match taken {
            Ok(bytes) => {
                self.settle(bytes, sources);
                self.move_to_backlog(0);
                self.window = FIRST_WINDOW;
            }
            Err(_) => self.sync(sources),
        }
    }

    /// Puts the events from `start` in `written` at the head of the backlog.
    fn move_to_backlog(&mut self, start: usize) {
        self.written.drain(start..).rev().for_each(|record| self.backlog.push_front(record));
    }

    /// Moves events from the backlog to the pipe, as far as there is room.
    fn flush(&mut self, sources: &mut Sources) {
        // A write with no reader would raise SIGPIPE.
        let mut query = [PollFd::new(&*self.writer, PollFlags::empty())];
        if rustix::event::poll(&mut query, Some(&AT_ONCE)) == Ok(1) {
            return self.backlog.clear();
        }
        if self.written.len() >= self.window {
            self.sync(sources);
            if self.written.is_empty() {
                self.window = self.window.saturating_mul(WINDOW_GROWTH);
            }
        }
        let size = self.record_bytes();
        while self.written.len() < self.window && !self.backlog.is_empty() {
            // A write of this size is whole or nothing.
            let (mut bytes, before) = (Vec::new(), self.written.len());
            while bytes.len() < PIPE_BUF
                && self.written.len() < self.window
                && let Some(record) = self.backlog.pop_front()
            {
                if record.source.is_none() || sources.of(&record).is_some() {
                    bytes.extend(&record.event.as_bytes()[..size]);
                    self.written.push_back(record);
                }
            }
            let write = || rustix::io::write(&*self.writer, &bytes);
            let grow = |_| rustix::pipe::fcntl_setpipe_size(&*self.writer, LARGE_PIPE);
            if write().or_else(|error| grow(error).and_then(|_| write())).is_err() {
                return self.move_to_backlog(before);
            }
            if before / SYNC_INTERVAL != self.written.len() / SYNC_INTERVAL {
                self.sync(sources);
            }
        }
    }
}

#[derive(Default)]
struct State {
    files: BTreeMap<FileId, EventFile>,
    sources: Sources,
    last_serial: u64,
    backlogged: BTreeSet<FileId>,
    refill_at: Option<Instant>,
}

impl State {
    fn push(&mut self, id: FileId, record: Record) {
        if let Some(file) = self.files.get_mut(&id) {
            file.backlog.push_back(record);
            if file.backlog.len() == 1 {
                self.flush(id);
            }
        }
    }

    fn flush(&mut self, id: FileId) {
        let Some(file) = self.files.get_mut(&id) else { return };
        file.flush(&mut self.sources);
        if file.backlog.is_empty() {
            file.window = usize::MAX;
        } else {
            self.backlogged.insert(id);
            self.refill_at.get_or_insert_with(|| Instant::now() + REFILL_PERIOD);
        }
    }

    fn of_context(&self, context: ContextId) -> impl Iterator<Item = (&FileId, &EventFile)> {
        self.files.range(FileId::new(context, 0)..=FileId::new(context, u32::MAX))
    }
}

/// All event files of one adapter. They have a lock of their own, so that the program's `close`
/// can free one whatever the adapter is doing.
pub struct EventFiles {
    state: Mutex<State>,
    /// Reports the files that the program has closed.
    epoll: Reserved<OwnedFd>,
    /// Where withdrawn events go.
    sink: Reserved<File>,
}

impl EventFiles {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            state: Mutex::default(),
            epoll: Reserved::new(epoll::create(epoll::CreateFlags::CLOEXEC)?),
            sink: Reserved::new(File::options().write(true).open("/dev/null")?),
        })
    }

    /// Makes a file, and returns the program's descriptor for it too.
    pub(super) fn create(&self, context: ContextId, kind: FileKind) -> Result<(FileId, RawFd)> {
        let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        let (identity, writer) = (rustix::fs::fstat(&writer)?, Reserved::new(writer));
        let id = FileId::new(context, identity.st_ino as u32);
        rustix::fs::fcntl_setfl(&*writer, OFlags::NONBLOCK)?;
        epoll::add(
            &*self.epoll,
            &*writer,
            epoll::EventData::new_u64(id.0),
            epoll::EventFlags::ERR,
        )?;
        let (reader, written, backlog) = (reader.into_raw_fd(), VecDeque::new(), VecDeque::new());
        reserved::mark_event_file(reader);
        let file =
            EventFile { kind, writer, identity, reader, written, backlog, window: usize::MAX };
        self.state.lock().files.insert(id, file);
        Ok((id, reader))
    }

    /// The file of this context and kind behind a descriptor that a command names.
    pub(super) fn find(&self, context: ContextId, kind: FileKind, reader: RawFd) -> Result<FileId> {
        let identity = with_descriptor(reader, |reader| rustix::fs::fstat(reader))?;
        let (id, mut state) = (FileId::new(context, identity.st_ino as u32), self.state.lock());
        let file = state.files.get_mut(&id).filter(|file| file.kind == kind && file.is(&identity));
        file.ok_or(EBADF)?.reader = reader;
        Ok(id)
    }

    /// Sends the events of `id` to `file` from now on, if there is one.
    pub(super) fn attach(&self, id: SourceId, file: Option<FileId>, user_handle: u64) {
        let state = &mut *self.state.lock();
        state.last_serial += 1;
        let source =
            |file| Source { file, user_handle, serial: state.last_serial, unread: 0, read: 0 };
        state.sources.0.extend(file.map(|file| (id, source(file))));
    }

    pub(super) fn raise(&self, notice: Notice) {
        let (id, event_type) = match notice {
            Notice::Completion(cq) => (SourceId::Completions(cq), 0),
            Notice::Async(element, event) => (SourceId::Async(element), event as u32),
        };
        let mut state = self.state.lock();
        if let Some(source) = state.sources.0.get_mut(&id) {
            source.unread += 1;
            let event = uverbs::AsyncEvent { element: source.user_handle, event_type, reserved: 0 };
            let (file, record) = (source.file, Record { source: Some((id, source.serial)), event });
            state.push(file, record);
        }
    }

    /// Raises an event about the device or its port, in every file of asynchronous events.
    pub fn broadcast(&self, event: AsyncEvent, element: u64) {
        let event = uverbs::AsyncEvent { element, event_type: event as u32, reserved: 0 };
        let mut state = self.state.lock();
        let files = state.files.iter().filter(|(_, file)| file.kind == FileKind::Async);
        for id in files.map(|(id, _)| *id).collect::<Vec<_>>() {
            state.push(id, Record { source: None, event });
        }
    }

    /// Withdraws the unread events of `id`, and returns how many the program has read.
    pub(super) fn detach(&self, id: SourceId) -> u32 {
        let state = &mut *self.state.lock();
        let has_unread = |sources: &Sources| sources.0.get(&id).is_some_and(|it| it.unread > 0);
        let Some(file_id) = state.sources.0.get(&id).map(|source| source.file) else { return 0 };
        if let Some(file) = state.files.get_mut(&file_id).filter(|_| has_unread(&state.sources)) {
            file.sync(&mut state.sources);
            if has_unread(&state.sources) {
                file.take_back(&self.sink, &mut state.sources);
            }
        }
        let source = state.sources.0.remove(&id);
        if source.as_ref().is_some_and(|source| source.unread > 0) {
            state.flush(file_id);
        }
        source.map_or(0, |source| source.read)
    }

    /// When [`refill`](Self::refill) next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.state.lock().refill_at
    }

    /// Moves the backlogs to their pipes, if that is due.
    pub fn refill(&self, now: Instant) {
        let mut state = self.state.lock();
        if state.refill_at.take_if(|due| *due <= now).is_some() {
            std::mem::take(&mut state.backlogged).into_iter().for_each(|id| state.flush(id));
        }
    }

    fn close(&self, state: &mut State, id: FileId) {
        if let Some(mut file) = state.files.remove(&id) {
            file.window = usize::MAX;
            file.flush(&mut state.sources);
            file.sync(&mut state.sources);
            // Closing would not do it while a forked child has the descriptor.
            _ = epoll::delete(&*self.epoll, &*file.writer);
        }
    }

    /// Frees the files that the program has closed.
    pub fn reap(&self) {
        let (mut state, mut room) = (self.state.lock(), [MaybeUninit::uninit(); 16]);
        while let Ok((closed @ [_, ..], _)) = epoll::wait(&*self.epoll, &mut room, Some(&AT_ONCE)) {
            closed.iter().for_each(|event| self.close(&mut state, FileId({ event.data }.u64())));
        }
    }

    /// Ends a context's files. The program can still read what they hold.
    pub(super) fn close_all(&self, context: ContextId) {
        let mut state = self.state.lock();
        for id in state.of_context(context).map(|(id, _)| *id).collect::<Vec<_>>() {
            self.close(&mut state, id);
        }
    }

    pub(super) fn channels(&self) -> usize {
        self.reap();
        self.state.lock().files.values().filter(|file| file.kind == FileKind::Channel).count()
    }
}
