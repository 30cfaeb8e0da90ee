//! The daemon's claim on its runtime directory.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType};
use nix::unistd::Pid;
use uhca_ipc::location::{self, LOCK, Location, LocationKind, NAMESPACE_LINK, SOCKET};

use crate::devices::remove_sysfs_tree;

/// How often a claim is tried again because a daemon that was leaving removed its files.
const ATTEMPTS: usize = 100;

/// Another daemon has the directory.
#[derive(Debug, thiserror::Error)]
#[error("a daemon already runs in {0:?}; `uhca stop` ends it")]
pub struct AlreadyRunning(pub PathBuf);

/// While this lives no other daemon uses the directory. Dropping it removes the daemon's files,
/// except for its saved state.
pub struct RuntimeDir {
    location: Location,
    lock: File,
}

impl RuntimeDir {
    /// Gives `None` if another daemon has the directory. `shared` lets every user in.
    pub fn claim(location: &Location, shared: bool) -> io::Result<Option<Self>> {
        for _ in 0..ATTEMPTS {
            let lock = match open_lock(location, shared) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                result => result?,
            };
            match fcntl(&lock, FcntlArg::F_SETLK(&whole_file())) {
                Err(Errno::EAGAIN | Errno::EACCES) => return Ok(None),
                result => result?,
            };
            if lock.metadata()?.nlink() > 0 {
                return Ok(Some(Self { location: location.clone(), lock }));
            }
        }
        Err(Errno::ENOENT.into())
    }

    pub fn path(&self) -> &Path {
        &self.location.dir
    }

    /// Whether someone has removed the directory. What is there now may be a successor's.
    pub fn is_lost(&self) -> bool {
        self.lock.metadata().is_ok_and(|status| status.nlink() == 0)
    }

    /// Makes the socket for [`Self::listen`], which no client can reach before that.
    pub fn unbound_listener() -> io::Result<UnixListener> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        Ok(socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?.into())
    }

    pub fn listen(&self, listener: &UnixListener, shared: bool) -> io::Result<()> {
        let dir = &self.location.dir;
        self.remove_socket();
        if let Ok(namespace) = location::network_namespace() {
            symlink(namespace, dir.join(NAMESPACE_LINK))?;
        }
        location::with_socket_address(dir, |address| socket::bind(listener.as_raw_fd(), address))?;
        let mode = if shared { 0o666 } else { 0o600 };
        fs::set_permissions(dir.join(SOCKET), Permissions::from_mode(mode))?;
        Ok(socket::listen(listener, Backlog::MAXCONN)?)
    }

    fn remove_socket(&self) {
        let socket = self.location.dir.join(SOCKET);
        if fs::symlink_metadata(&socket).is_ok_and(|status| status.file_type().is_socket()) {
            let _ = fs::remove_file(socket);
        }
        let _ = fs::remove_file(self.location.dir.join(NAMESPACE_LINK));
    }
}

impl Drop for RuntimeDir {
    fn drop(&mut self) {
        let dir = &self.location.dir;
        if self.is_lost() {
            return;
        }
        self.remove_socket();
        let _ = remove_sysfs_tree(dir);
        let _ = fs::remove_file(dir.join(LOCK));
        if self.location.kind == LocationKind::Private {
            let _ = fs::remove_dir(dir);
        }
    }
}

/// The process of the daemon in `dir`, of whatever release, if there is one that can be seen.
pub fn running_pid(dir: &Path) -> Option<Pid> {
    let mut lock = whole_file();
    fcntl(File::open(dir.join(LOCK)).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
    (i32::from(lock.l_type) != libc::F_UNLCK && lock.l_pid > 0).then(|| Pid::from_raw(lock.l_pid))
}

fn open_lock(location: &Location, shared: bool) -> io::Result<File> {
    if location.kind == LocationKind::Private {
        location::create_private(&location.dir)?;
    } else {
        let mode = if shared { 0o755 } else { 0o700 };
        fs::DirBuilder::new().recursive(true).mode(mode).create(&location.dir)?;
        location.check()?;
    }
    let mut options = File::options();
    options.write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    options.open(location.dir.join(LOCK))
}

fn whole_file() -> libc::flock {
    let l_type = libc::F_WRLCK as _;
    let l_whence = libc::SEEK_SET as _;
    libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 }
}
