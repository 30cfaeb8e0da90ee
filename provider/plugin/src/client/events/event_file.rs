//! What carries an event queue's records to the program.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, open};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, sockopt};
use nix::sys::stat::Mode;
use nix::unistd::{pipe2, read, write};

/// The send buffer to ask for, which `net.core.wmem_max` usually cuts down.
const SOCKET_BUFFER: usize = 2 << 20;

/// The library's own ends. They never block, whatever the program does to its end, and there is
/// always a reader, so no SIGPIPE.
pub enum EventFile {
    /// This one descriptor is open for both reading and writing.
    Pipe(OwnedFd),
    /// Unlike a pipe, it has no lock by which the program could make the daemon wait.
    Socket { reader: OwnedFd, writer: OwnedFd },
}

impl EventFile {
    /// Makes a pipe, and gives the library's ends and the program's.
    pub fn pipe() -> Result<(Self, OwnedFd), Errno> {
        let (reader, writer) = pipe2(OFlag::O_CLOEXEC)?;
        fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let path = format!("/proc/thread-self/fd/{}", reader.as_raw_fd());
        let flags = OFlag::O_RDWR | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
        // Without /proc, tokens cannot be taken back, and readers skip them.
        Ok((Self::Pipe(open(path.as_str(), flags, Mode::empty()).unwrap_or(writer)), reader))
    }

    /// Makes a socket pair, and gives the library's ends and the program's.
    pub fn socket() -> Result<(Self, OwnedFd), Errno> {
        let flags = SockFlag::SOCK_CLOEXEC;
        let (programs, writer) =
            socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        socket::setsockopt(&writer, sockopt::SndBuf, &SOCKET_BUFFER)?;
        // The kernel's file is never writable. Nor is a socket with more than its least buffer unread.
        socket::setsockopt(&programs, sockopt::SndBuf, &0)?;
        socket::send(programs.as_raw_fd(), &[0; 4096], MsgFlags::MSG_DONTWAIT)?;
        let reader = programs.try_clone().map_err(|_| Errno::EMFILE)?;
        Ok((Self::Socket { reader, writer }, programs))
    }

    pub fn writer(&self) -> BorrowedFd<'_> {
        let (Self::Pipe(writer) | Self::Socket { writer, .. }) = self;
        writer.as_fd()
    }

    pub fn write(&self, bytes: &[u8]) -> nix::Result<usize> {
        match self {
            Self::Pipe(pipe) => write(pipe, bytes),
            Self::Socket { writer, .. } => socket::send(
                writer.as_raw_fd(),
                bytes,
                MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL,
            ),
        }
    }

    pub fn read(&self, bytes: &mut [u8]) -> nix::Result<usize> {
        match self {
            Self::Pipe(pipe) => read(pipe, bytes),
            Self::Socket { reader, .. } => {
                socket::recv(reader.as_raw_fd(), bytes, MsgFlags::MSG_DONTWAIT)
            }
        }
    }
}
