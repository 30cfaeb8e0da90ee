//! A place to run commands: one network, one runtime directory, and so one daemon.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, sockopt};
use nix::unistd::Pid;
use uhca_ipc::location;

use crate::command::{Cmd, Words, words};
use crate::namespace::{Namespace, demote, ordinary_user};
use crate::process::Process;
use crate::require::PATH;
use crate::sandbox::Files;
use crate::wait::wait_until;
use crate::{build, procfs};

/// Commands start in [`Self::dir`], with `UHCA_RUNTIME_DIR` set and the product on their `PATH`.
pub struct Host {
    pub(crate) files: Arc<Files>,
    dir: PathBuf,
    pub(crate) namespace: Option<Namespace>,
}

impl Host {
    pub(crate) fn new(files: Arc<Files>, name: &str, namespace: Option<Namespace>) -> Self {
        Self { dir: files.user_dir(name), files, namespace }
    }

    #[track_caller]
    pub(crate) fn namespace(&self) -> &Namespace {
        self.namespace.as_ref().expect("this needs Sandbox::isolated")
    }

    /// A directory that the ordinary user owns: the home and working directory of commands.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The daemon's directory, which does not exist at first.
    pub fn runtime_dir(&self) -> PathBuf {
        self.dir.join("run")
    }

    /// The sandbox's copy of `uhca`, `uhca-eventd` or `libuhca.so`.
    pub fn product(&self, name: &str) -> PathBuf {
        self.files.bin.join(name)
    }

    /// Compiles tests/programs/NAME.c, and returns a path at which the ordinary user can run it.
    pub fn program(&self, name: &str) -> String {
        let path = self.files.bin.join(name);
        build::stage(&build::compile(name), &path);
        path.into_os_string().into_string().expect("a UTF-8 path")
    }

    /// As [`Self::program`], compiled afresh by that compiler with one more flag.
    pub fn program_with(&self, name: &str, compiler: &str, flag: &str) -> String {
        let path = self.files.bin.join(format!("{name}-with"));
        let source = crate::repository().join(format!("tests/programs/{name}.c"));
        let status = std::process::Command::new(compiler)
            .args(["-g", "-D_GNU_SOURCE", "-pthread", "-o"])
            .args([&path, &source])
            .args(["-libverbs", "-Wl,--no-as-needed", flag])
            .status();
        assert!(status.expect("the compiler starts").success(), "{compiler} {flag} {name}");
        fs::set_permissions(&path, Permissions::from_mode(0o755)).expect("chmod");
        path.into_os_string().into_string().expect("a UTF-8 path")
    }

    /// Writes a file in [`Self::dir`] that the ordinary user can read.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir.join(name);
        fs::write(&path, contents).expect("a file in the sandbox");
        fs::set_permissions(&path, Permissions::from_mode(0o644)).expect("chmod");
        path
    }

    /// Any command, as the ordinary user.
    pub fn command(&self, argv: impl IntoIterator<Item: AsRef<OsStr>>) -> Cmd {
        let namespace = self.namespace.as_ref();
        let enter = namespace.map(Namespace::enter).unwrap_or_default();
        self.with_environment(Cmd::new(enter, demote(namespace), words(argv)))
    }

    /// Any command, with privilege over this host's private network.
    #[track_caller]
    pub fn admin(&self, argv: impl IntoIterator<Item: AsRef<OsStr>>) -> Cmd {
        self.with_environment(Cmd::new(self.namespace().enter(), Words::new(), words(argv)))
    }

    /// Any command, as the user with that id. Only root can run it.
    #[track_caller]
    pub fn command_as(&self, user: u32, argv: impl IntoIterator<Item: AsRef<OsStr>>) -> Cmd {
        let id = user.to_string();
        self.admin(["setpriv", "--reuid", &id, "--regid", &id, "--clear-groups"]).args(argv)
    }

    fn with_environment(&self, command: Cmd) -> Cmd {
        command
            .current_dir(&self.dir)
            .env("PATH", format!("{}:{PATH}", self.files.bin.display()))
            .env("HOME", &self.dir)
            .env("TMPDIR", &self.dir)
            .env(location::RUNTIME_DIR_VAR, self.runtime_dir())
            // For the commands that run as root, or as a second user.
            .env(uhca_ipc::owner::TRUST_VAR, ordinary_user().0.to_string())
    }

    /// `uhca ARGS`.
    pub fn uhca(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Cmd {
        self.command(["uhca"]).args(args)
    }

    /// `uhca run -- ARGV`.
    pub fn run(&self, argv: impl IntoIterator<Item: AsRef<OsStr>>) -> Cmd {
        self.run_with([""; 0], argv)
    }

    /// `uhca run OPTIONS -- ARGV`.
    pub fn run_with(
        &self,
        options: impl IntoIterator<Item: AsRef<OsStr>>,
        argv: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> Cmd {
        self.uhca(["run"]).args(options).arg("--").args(argv)
    }

    /// Starts `uhca-eventd` in the foreground, and waits until it takes connections. It does not come
    /// back if it is killed.
    #[track_caller]
    pub fn start_daemon(&self) -> Process {
        self.start_daemon_by(self.command(["uhca-eventd", "--no-restart"]))
    }

    /// As [`Self::start_daemon`], with a command that is the daemon or execs it.
    #[track_caller]
    pub fn start_daemon_by(&self, command: Cmd) -> Process {
        let mut daemon = command.spawn();
        wait_until("the daemon's socket", || {
            assert!(daemon.is_running(), "the daemon ended at once");
            self.daemon_pid() == Some(daemon.pid())
        });
        daemon
    }

    /// The process that listens in this host's runtime directory.
    pub fn daemon_pid(&self) -> Option<Pid> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let fd =
            socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None).expect("socket");
        let connect = |address: &socket::UnixAddr| socket::connect(fd.as_raw_fd(), address);
        location::with_socket_address(&self.runtime_dir(), connect).ok()?;
        Some(Pid::from_raw(socket::getsockopt(&fd, sockopt::PeerCredentials).ok()?.pid()))
    }

    /// Signals this host's daemon. After SIGSTOP it has stopped, and after SIGKILL or SIGTERM it
    /// has ended, and does not come back.
    #[track_caller]
    pub fn signal_daemon(&self, signal: Signal) {
        let is_fatal = matches!(signal, Signal::SIGKILL | Signal::SIGTERM);
        let standby = self.standby_pid().filter(|_| is_fatal);
        standby.iter().for_each(|&pid| _ = kill(pid, Signal::SIGSTOP));
        self.signal_daemon_alone(signal);
        standby.iter().for_each(|&pid| _ = kill(pid, Signal::SIGKILL));
    }

    /// The process that takes the daemon's place if that dies.
    pub fn standby_pid(&self) -> Option<Pid> {
        procfs::family(self.daemon_pid()?).get(1).copied()
    }

    /// As [`Self::signal_daemon`], but a daemon that ends may come back.
    #[track_caller]
    pub fn signal_daemon_alone(&self, signal: Signal) {
        let pid = self.daemon_pid().expect("a running daemon");
        kill(pid, signal).expect("kill");
        wait_until("the signal to take effect", || match signal {
            Signal::SIGSTOP => procfs::stat(pid).is_some_and(|stat| stat.state == 'T'),
            Signal::SIGKILL | Signal::SIGTERM => !procfs::is_running(pid),
            _ => true,
        });
    }
}
