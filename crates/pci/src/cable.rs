//! The Unix socket that joins two functions. Each message on it is one Ethernet frame.

use std::fs::{self, File};
use std::io::ErrorKind::WouldBlock;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::port::MAX_FRAME_BYTES;

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

/// One end. The first function to plug in listens, and the second connects.
pub struct Cable {
    path: PathBuf,
    state: State,
}

enum State {
    Unplugged,
    Listening(Arc<OwnedFd>),
    Joined(Arc<OwnedFd>),
}

impl Cable {
    pub fn new(path: &Path) -> Result<Self> {
        Ok(Self { path: std::path::absolute(path)?, state: State::Unplugged })
    }

    pub fn is_joined(&self) -> bool {
        matches!(self.state, State::Joined(_))
    }

    /// What to wait on for a frame or for the other end.
    pub fn socket(&self) -> Option<&Arc<OwnedFd>> {
        match &self.state {
            State::Unplugged => None,
            State::Listening(socket) | State::Joined(socket) => Some(socket),
        }
    }

    /// Joins the other end if it is there, and else waits for it without blocking.
    pub fn plug_in(&mut self) -> Result<()> {
        match &self.state {
            State::Unplugged => {
                let failure = || format!("cannot use {} for the link", self.path.display());
                self.state = self.connect_or_listen().with_context(failure)?;
            }
            State::Listening(listener) => {
                if let Ok(socket) = net::accept_with(listener, FLAGS) {
                    self.unplug();
                    self.state = State::Joined(socket.into());
                }
            }
            State::Joined(_) => {}
        }
        Ok(())
    }

    fn connect_or_listen(&self) -> Result<State> {
        // Both ends may come at once, and only one must listen.
        let directory = File::open(self.path.parent().unwrap_or(&self.path))?;
        directory.lock()?;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        let address = SocketAddrUnix::new(&self.path)?;
        match net::connect(&socket, &address) {
            Ok(()) => return Ok(State::Joined(socket.into())),
            Err(Errno::NOENT) => {}
            // A function that was killed has left its socket behind.
            Err(Errno::CONNREFUSED) => {
                ensure!(fs::metadata(&self.path)?.file_type().is_socket(), "it is not a socket");
                fs::remove_file(&self.path)?;
            }
            Err(error) => return Err(error.into()),
        }
        net::bind(&socket, &address)?;
        net::listen(&socket, 1)?;
        Ok(State::Listening(socket.into()))
    }

    /// Leaves the link, which the other end sees go down.
    pub fn unplug(&mut self) {
        match std::mem::replace(&mut self.state, State::Unplugged) {
            State::Unplugged => {}
            State::Listening(_) => _ = fs::remove_file(&self.path),
            // Another thread may hold the socket open as it waits.
            State::Joined(socket) => _ = net::shutdown(socket, net::Shutdown::Both),
        }
    }

    /// False if the frame must wait for room. With no other end, it is lost.
    pub fn send(&self, frame: &[u8]) -> bool {
        let State::Joined(socket) = &self.state else {
            return true;
        };
        !net::send(socket, frame, SendFlags::NOSIGNAL)
            .is_err_and(|error| error.kind() == WouldBlock)
    }

    /// The next frame, if one has come. Unplugs this end if the other has gone.
    pub fn receive<'a>(&mut self, buffer: &'a mut [u8; MAX_FRAME_BYTES]) -> Option<&'a [u8]> {
        let State::Joined(socket) = &self.state else {
            return None;
        };
        match net::recv(socket, &mut buffer[..], RecvFlags::empty()) {
            Ok((length @ 1.., _)) => return Some(&buffer[..length]),
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => self.unplug(),
        }
        None
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        self.unplug();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn join(first: &mut Cable, path: &Path) -> Cable {
        let mut second = Cable::new(path).unwrap();
        first.plug_in().unwrap();
        assert!(!first.is_joined());
        second.plug_in().unwrap();
        first.plug_in().unwrap();
        assert!(first.is_joined() && second.is_joined());
        second
    }

    #[test]
    fn an_end_whose_peer_has_gone_takes_another() {
        let directory = tempfile::tempdir().unwrap();
        let (path, mut buffer) = (directory.path().join("a link"), [0; MAX_FRAME_BYTES]);
        // As a function that was killed leaves it.
        drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
        let mut first = Cable::new(&path).unwrap();
        for frame in [b"one", b"two"] {
            assert!(join(&mut first, &path).send(frame));
            assert_eq!(first.receive(&mut buffer), Some(&frame[..]));
            assert_eq!(first.receive(&mut buffer), None);
        }
        assert!(!first.is_joined() && !path.exists());
    }

    #[test]
    fn a_file_in_the_way_is_named_and_kept() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let error = Cable::new(file.path()).unwrap().plug_in().unwrap_err();
        assert!(format!("{error:#}").ends_with("for the link: it is not a socket"), "{error:#}");
        assert!(file.path().exists());
    }
}
