//! Where a daemon is found, and what its runtime directory holds.

use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use nix::sys::stat::Mode;
use nix::unistd::geteuid;
use uhca_control::fabric::Placement;

/// Names the daemon's directory outright, for the `uhca` command and the provider alike.
pub const RUNTIME_DIR_VAR: &str = "UHCA_RUNTIME_DIR";
/// The directory that `uhca run` found, for the provider alone: a nested `uhca run` in another
/// network namespace must look for that namespace's daemon.
pub const DAEMON_DIR_VAR: &str = "UHCA_DAEMON_DIR";
/// The hold that `uhca env` has taken on the daemon, which `uhca stop` gives up.
pub const HOLD_VAR: &str = "UHCA_HOLD";
/// The devices that a program sees, in order, with commas between them. Unset, it sees all.
pub const DEVICES_VAR: &str = "UHCA_DEVICES";
/// The HCA of the fabric that a program runs on, or the GUIDs of several with commas between them.
pub const NODE_VAR: &str = "UHCA_NODE";
/// The host of the fabric that a program runs on, unless [`NODE_VAR`] is set.
pub const HOST_VAR: &str = "UHCA_HOST";
/// Set to 1, a program reaches local peers by RoCE v2 too.
pub const WIRE_VAR: &str = "UHCA_WIRE";
/// Set to 1, a program ends at its first misuse of verbs.
pub const STRICT_VAR: &str = "UHCA_STRICT";
/// Set to 0, a program does without UDP segmentation and receive offload.
pub const OFFLOAD_VAR: &str = "UHCA_OFFLOAD";
/// Whose connection manager librdmacm uses: `uhca` or `kernel`.
pub const CM_VAR: &str = "UHCA_CM";
/// Set to 0, a program neither reaches into its peers' memory nor lets them reach its own.
pub const DIRECT_VAR: &str = "UHCA_DIRECT";
/// Set to 1, a program lets peers of its user map the memory that it registers for them.
pub const MAP_MEMORY_VAR: &str = "UHCA_MAP_MEMORY";
/// The UDP port of a daemon that is started with it.
pub const UDP_PORT_VAR: &str = "UHCA_UDP_PORT";
/// The pcap file to which a program appends its packets.
pub const CAPTURE_VAR: &str = "UHCA_CAPTURE";
/// The calls and send requests that are to fail, separated by commas.
pub const FAIL_VAR: &str = "UHCA_FAIL";
/// Lets `uhca inject call` add failures, if it is 1.
pub const FAIL_LATER_VAR: &str = "UHCA_FAIL_LATER";
/// The directory of the sweep's run that the process is a part of.
pub const SWEEP_VAR: &str = "UHCA_SWEEP";

/// The control socket's name in the runtime directory.
pub const SOCKET: &str = "control";
/// The file on which the daemon holds a POSIX write lock. That never changes, so any release can
/// find the process of any other.
pub const LOCK: &str = "uhca.lock";
/// What the next daemon takes over. It is there for as long as one is expected.
pub const STATE: &str = "state.json";
/// The fabric that the next daemon takes over.
pub const FABRIC: &str = "fabric.jsonl";
/// A symbolic link whose target is the [`network_namespace`] of the daemon.
pub const NAMESPACE_LINK: &str = "uhca.netns";
/// The runtime directory of the system's daemon.
pub const SYSTEM_DIR: &str = "/run/uhca";
/// In a sandbox, whose /sys and /dev lead to the stand-ins, this holds the kernel's `sys` and `dev`.
pub const SANDBOX_KERNEL_ROOT: &str = "/run/uhca-kernel";

/// A daemon's runtime directory, and how it was chosen.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Location {
    /// An absolute path.
    pub dir: PathBuf,
    pub kind: LocationKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LocationKind {
    /// [`RUNTIME_DIR_VAR`] names it.
    Named,
    System,
    /// It is for this user and network namespace. Anyone could have made a directory of that name,
    /// so it must pass [`check_private`] before each use.
    Private,
}

impl Location {
    /// The directory that [`RUNTIME_DIR_VAR`] names, if it is set.
    pub fn named() -> io::Result<Option<Self>> {
        let dir = variable(RUNTIME_DIR_VAR).map(std::path::absolute).transpose()?;
        Ok(dir.map(|dir| Self { dir, kind: LocationKind::Named }))
    }

    /// Where the caller's daemon runs, or is to run.
    pub fn find() -> io::Result<Self> {
        if let Some(named) = Self::named()? {
            return Ok(named);
        }
        let namespace = network_namespace()?;
        if runs_in(Path::new(SYSTEM_DIR), &namespace) {
            return Ok(Self { dir: SYSTEM_DIR.into(), kind: LocationKind::System });
        }
        // A daemon keeps its namespace alive, so the number is not reused while it runs.
        let number: String =
            namespace.to_string_lossy().chars().filter(char::is_ascii_digit).collect();
        Ok(Self { dir: user_dir(&format!("net{number}")), kind: LocationKind::Private })
    }

    /// Fails if the directory may be someone else's trap, or is a private one and missing.
    pub fn check(&self) -> io::Result<()> {
        match self.kind {
            LocationKind::Private => check_private(&self.dir),
            LocationKind::Named | LocationKind::System => crate::owner::of_directory(&self.dir)
                .map(drop)
                .map_err(|fault| io::Error::new(io::ErrorKind::PermissionDenied, fault)),
        }
    }
}

/// The name of the calling thread's network namespace, such as `net:[4026531840]`.
pub fn network_namespace() -> io::Result<PathBuf> {
    fs::read_link("/proc/thread-self/ns/net").or_else(|_| fs::read_link("/proc/self/ns/net"))
}

/// Whether a daemon of that network namespace listens in `dir`.
fn runs_in(dir: &Path, namespace: &Path) -> bool {
    let knock = |address: &UnixAddr| {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
        socket::connect(socket.as_raw_fd(), address)
    };
    fs::read_link(dir.join(NAMESPACE_LINK)).is_ok_and(|theirs| theirs == namespace)
        && matches!(with_socket_address(dir, knock), Ok(()) | Err(Errno::EAGAIN))
}

/// The path of one of this user's own directories. It depends on no variable, so that a login
/// shell, a cron job and an MPI launcher all arrive at the same one.
pub fn user_dir(purpose: &str) -> PathBuf {
    let uid = geteuid().as_raw();
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    format!("/tmp/uhca-{}-{purpose}", outer_uid(uid, &map).unwrap_or(uid)).into()
}

/// Every user is root in a user namespace of their own; the number outside tells them apart.
fn outer_uid(uid: u32, uid_map: &str) -> Option<u32> {
    uid_map.lines().find_map(|line| {
        let mut fields = line.split_whitespace().map(|field| field.parse::<u32>().ok());
        let inside = fields.next()??;
        let outside = fields.next()??;
        let count = fields.next()??;
        outside.checked_add(uid.checked_sub(inside).filter(|&offset| offset < count)?)
    })
}

/// Makes `dir` for this user alone, unless it exists, and checks it.
pub fn create_private(dir: &Path) -> io::Result<()> {
    match fs::DirBuilder::new().mode(0o700).create(dir) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => check_private(dir),
    }
}

/// Fails unless `dir` is a directory of this user that nobody else can enter.
pub fn check_private(dir: &Path) -> io::Result<()> {
    let status = fs::symlink_metadata(dir)?;
    let fault = if !status.is_dir() {
        "it is not a directory"
    } else if status.uid() != geteuid().as_raw() {
        "it belongs to another user"
    } else if status.mode() & 0o077 != 0 {
        "it is open to other users"
    } else {
        return Ok(());
    };
    Err(io::Error::new(io::ErrorKind::PermissionDenied, fault))
}

/// A variable that is set and not empty. A setuid program must not trust its caller's.
pub(crate) fn variable(name: &str) -> Option<PathBuf> {
    #[allow(unsafe_code)]
    // SAFETY: getauxval only reads what the kernel passed to this process at its start.
    let privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    std::env::var_os(name).filter(|value| !privileged && !value.is_empty()).map(PathBuf::from)
}

/// The kernel's directories of RDMA devices, each with its stand-in below [`sysfs_root`].
pub const RDMA_DIRS: [(&str, &str); 3] = [
    ("/sys/class/infiniband", "class/infiniband"),
    ("/sys/class/infiniband_verbs", "class/infiniband_verbs"),
    ("/dev/infiniband", "nodes"),
];

/// As [`RDMA_DIRS`], but only a tree with an InfiniBand device has a stand-in for it.
pub const MAD_DIR: (&str, &str) = ("/sys/class/infiniband_mad", "class/infiniband_mad");
/// As [`RDMA_DIRS`], but only the entries in one of [`PCI_DOMAINS`] have stand-ins. The third
/// string is what an entry's name has before the domain.
pub const PCI_DIRS: [(&str, &str, &str); 2] =
    [("/sys/devices", "devices", "pci"), ("/sys/bus/pci/devices", "bus/pci/devices", "")];
/// The domain of the host's devices, and that of the fabric's HCAs. Real ones count from 0.
pub const PCI_DOMAINS: [&str; 2] = ["7568", "7569"];
/// What `dev` says in the verbs directory of one of uhca's devices, and of none of the kernel's.
pub const NO_DEVICE_NUMBER: &str = "0:0";
/// An HCA's tree outlasts a connection on it by well over this time, unless the fabric is unloaded.
pub const TREE_STAYS: Duration = Duration::from_millis(250);

/// A path in /sys or /dev, spelled so that neither a preloaded provider nor a sandbox leads it to a
/// stand-in.
pub fn kernel_path(path: &str) -> PathBuf {
    let root = if Path::new(SANDBOX_KERNEL_ROOT).exists() { SANDBOX_KERNEL_ROOT } else { "/." };
    format!("{root}{path}").into()
}

/// The stand-in for /sys in the runtime directory.
pub fn sysfs_root(dir: &Path) -> PathBuf {
    dir.join("sys")
}

/// The stand-in for a device's directory under /sys/class/infiniband, in a tree.
pub fn sysfs_device(tree: &Path, name: &str) -> PathBuf {
    tree.join(RDMA_DIRS[0].1).join(name)
}

/// The runtime directory of the daemon that the provider in this process uses.
pub fn provider_dir() -> Option<PathBuf> {
    // A directory that is not private is checked on connecting, where the fault can be reported.
    let is_usable = |it: &Location| it.kind != LocationKind::Private || it.check().is_ok();
    variable(DAEMON_DIR_VAR).or_else(|| Location::find().ok().filter(is_usable).map(|it| it.dir))
}

/// The HCAs that [`NODE_VAR`] or [`HOST_VAR`] names.
pub fn placement() -> Option<Placement> {
    let text = |name| variable(name).map(|value| value.to_string_lossy().into_owned());
    let Some(nodes) = text(NODE_VAR) else { return text(HOST_VAR).map(Placement::Host) };
    // A description may have a comma too.
    let is_list = nodes.split(',').all(|node| node.trim().starts_with("0x"));
    let nodes = if is_list { nodes.split(',').map(str::to_owned).collect() } else { vec![nodes] };
    Some(Placement::Nodes(nodes))
}

/// The file that [`CAPTURE_VAR`] names.
pub fn capture_file() -> Option<PathBuf> {
    variable(CAPTURE_VAR)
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

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_user_namespace_does_not_hide_the_user() {
        assert_eq!(outer_uid(1000, "         0          0 4294967295\n"), Some(1000));
        let container = "0 1000 1\n1 100000 65536\n";
        assert_eq!(outer_uid(0, container), Some(1000));
        assert_eq!(outer_uid(33, container), Some(100_032));
        assert_eq!(outer_uid(65537, container), None);
    }

    #[test]
    fn a_private_directory_is_neither_a_link_nor_open_to_others() {
        let scratch = tempfile::tempdir().unwrap();
        let (dir, link) = (scratch.path().join("dir"), scratch.path().join("link"));
        create_private(&dir).unwrap();
        create_private(&dir).unwrap();
        symlink(&dir, &link).unwrap();
        assert_eq!(create_private(&link).unwrap_err().to_string(), "it is not a directory");
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o770)).unwrap();
        assert_eq!(create_private(&dir).unwrap_err().to_string(), "it is open to other users");
    }

    #[test]
    fn a_daemon_counts_only_while_it_listens_and_in_its_own_namespace() {
        let scratch = tempfile::tempdir().unwrap();
        let (dir, ours) = (scratch.path(), Path::new("net:[1]"));
        symlink(ours, dir.join(NAMESPACE_LINK)).unwrap();
        let listener =
            socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::empty(), None)
                .unwrap();
        with_socket_address(dir, |address| socket::bind(listener.as_raw_fd(), address)).unwrap();
        assert!(!runs_in(dir, ours));
        socket::listen(&listener, socket::Backlog::MAXCONN).unwrap();
        assert!(runs_in(dir, ours));
        assert!(!runs_in(dir, Path::new("net:[2]")));
    }
}
