//! Where a daemon is found, and what its runtime directory holds.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::socket::UnixAddr;
use nix::sys::stat::Mode;

/// Names the daemon's directory outright, for the `uhca` command and the provider alike.
pub const RUNTIME_DIR_VAR: &str = "UHCA_RUNTIME_DIR";
/// The directory that `uhca run` found, for the provider alone: a nested `uhca run` in another
/// network namespace must look for that namespace's daemon.
pub const DAEMON_DIR_VAR: &str = "UHCA_DAEMON_DIR";
/// The devices that a program sees, in order, with commas between them. Unset, it sees all.
pub const DEVICES_VAR: &str = "UHCA_DEVICES";

/// The control socket's name in the runtime directory.
pub const SOCKET: &str = "control";

/// The stand-in for /sys in the runtime directory.
pub fn sysfs_root(dir: &Path) -> PathBuf {
    dir.join("sys")
}

/// The stand-in for a device's directory under /sys/class/infiniband.
pub fn sysfs_device(dir: &Path, name: &str) -> PathBuf {
    sysfs_root(dir).join("class/infiniband").join(name)
}

/// The runtime directory of the daemon that the provider in this process uses.
pub fn provider_dir() -> Option<PathBuf> {
    [DAEMON_DIR_VAR, RUNTIME_DIR_VAR].into_iter().find_map(std::env::var_os).map(PathBuf::from)
}

/// Calls `action` with the address of the control socket, however long the directory's path is.
pub fn with_socket_address<T>(
    dir: &Path,
    action: impl FnOnce(&UnixAddr) -> nix::Result<T>,
) -> nix::Result<T> {
    match UnixAddr::new(&dir.join(SOCKET)) {
        Err(Errno::ENAMETOOLONG) => {
            let dir =
                open(dir, OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())?;
            action(&UnixAddr::new(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()).as_str())?)
        }
        address => action(&address?),
    }
}
