//! The client's side of a connection to the daemon.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};
use uhca_control::admin::{AdminReply, AdminRequest};
use uhca_control::fabric::{Placed, Placement};
use uhca_control::message::{Reply, Request};
use uhca_pages::device::DeviceInfo;
use uhca_pages::version::{self, Mismatch};

use crate::channel::Channel;
use crate::location::{self, RUNTIME_DIR_VAR};
use crate::owner::{self, Foreign};

/// How long a daemon may take over one request before it counts as stuck.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no daemon is running")]
    NoDaemon,
    #[error("cannot talk to the daemon: {0}")]
    Mismatch(#[from] Mismatch),
    #[error(
        "cannot use the runtime directory {0:?}: {1}; set {RUNTIME_DIR_VAR} to a directory of your own"
    )]
    Foreign(PathBuf, Foreign),
    #[error("{reason}")]
    Refused { errno: i32, reason: String },
    #[error("the daemon gave an answer that does not fit the request")]
    Unexpected,
    #[error("cannot talk to the daemon: {0}")]
    Io(#[from] io::Error),
}

impl Error {
    /// The nearest error number, for the C interface.
    pub fn errno(&self) -> i32 {
        match self {
            Self::NoDaemon => libc::ENODEV,
            Self::Mismatch(_) | Self::Unexpected => libc::EPROTO,
            Self::Foreign(..) => libc::EACCES,
            Self::Refused { errno, .. } => *errno,
            Self::Io(error) => match error.raw_os_error() {
                Some(errno @ (libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::EAGAIN)) => errno,
                _ if error.kind() == io::ErrorKind::FileTooLarge => libc::EFBIG,
                _ => libc::EIO,
            },
        }
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::Io(errno.into())
    }
}

/// A blocking connection whose version has been checked.
#[derive(Debug)]
pub struct Client {
    channel: Channel,
    /// Replies that were given up on, and must not be taken for the answer to a later request.
    overdue: usize,
}

impl Client {
    /// Connects to the daemon whose runtime directory is `dir`.
    pub fn connect(dir: &Path) -> Result<Self, Error> {
        Self::connect_within(dir, CALL_TIMEOUT)
    }

    /// As [`Self::connect`], with another limit on how long each answer may take.
    pub fn connect_within(dir: &Path, timeout: Duration) -> Result<Self, Error> {
        let foreign = |fault| Error::Foreign(dir.to_owned(), fault);
        let dir_owner = owner::of_directory(dir).map_err(foreign)?;
        let timeout = TimeVal::microseconds(timeout.as_micros() as i64);
        let socket =
            socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)?;
        socket::setsockopt(&socket, sockopt::ReceiveTimeout, &timeout)?;
        socket::setsockopt(&socket, sockopt::SendTimeout, &timeout)?;
        let connected = location::with_socket_address(dir, |address| {
            loop {
                match socket::connect(socket.as_raw_fd(), address) {
                    Err(Errno::EINTR) => {}
                    result => return result,
                }
            }
        });
        match connected {
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ECONNREFUSED) => {
                return Err(Error::NoDaemon);
            }
            result => result?,
        }
        let listener = socket::getsockopt(&socket, sockopt::PeerCredentials)?.uid();
        owner::check_listener(listener, dir_owner).map_err(foreign)?;
        let channel = Channel::from(socket);
        send(&channel, &version::STAMP, &[])?;
        version::check(receive(&channel).map_err(explain)?.0)?;
        Ok(Self { channel, overdue: 0 })
    }

    /// Sends a request and waits for its reply. A refusal comes back as [`Error::Refused`].
    pub fn call(
        &mut self,
        request: &Request,
        fds: &[BorrowedFd],
    ) -> Result<(Reply, Vec<OwnedFd>), Error> {
        send(&self.channel, request, fds).map_err(explain)?;
        self.overdue += 1;
        loop {
            let received = receive(&self.channel);
            if !matches!(&received, Err(error) if error.kind() == io::ErrorKind::WouldBlock) {
                self.overdue -= 1;
            }
            match received.map_err(explain)? {
                _ if self.overdue > 0 => {}
                (Reply::Refused { errno, reason }, _) => {
                    return Err(Error::Refused { errno, reason });
                }
                answer => return Ok(answer),
            }
        }
    }

    pub fn ask(&mut self, request: AdminRequest) -> Result<AdminReply, Error> {
        match self.call(&Request::Admin(request), &[])?.0 {
            Reply::Admin(reply) => Ok(reply),
            _ => Err(Error::Unexpected),
        }
    }

    /// Puts the connection on HCAs of the fabric.
    pub fn place(&mut self, placement: &Placement) -> Result<Placed, Error> {
        match self.call(&Request::Place(placement.clone()), &[])?.0 {
            Reply::Placed(placed) => Ok(placed),
            _ => Err(Error::Unexpected),
        }
    }

    /// Puts the connection on one HCA, and gives its device.
    pub fn use_node(&mut self, node: &str) -> Result<DeviceInfo, Error> {
        self.place(&Placement::Nodes(vec![node.to_owned()]))?.devices.pop().ok_or(Error::Unexpected)
    }
}

/// A daemon that turns a connection away leaves its reason to be read.
fn send(channel: &Channel, message: &impl BorshSerialize, fds: &[BorrowedFd]) -> io::Result<()> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    match channel.send(message, fds) {
        Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => Ok(()),
        result => result,
    }
}

/// A reset is reported once, ahead of the messages that were sent before it.
fn receive<M: BorshDeserialize>(channel: &Channel) -> io::Result<(M, Vec<OwnedFd>)> {
    match channel.receive() {
        Err(error) if error.kind() == io::ErrorKind::ConnectionReset => channel.receive(),
        result => result,
    }
}

fn explain(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => io::Error::new(io::ErrorKind::TimedOut, "it does not answer"),
        io::ErrorKind::UnexpectedEof => io::Error::new(error.kind(), "it closed the connection"),
        _ => error,
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}
