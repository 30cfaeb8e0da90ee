//! All that one test owns.

use std::fs::{self, Permissions};
use std::ops::Deref;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::host::Host;
use crate::namespace::{Namespace, is_root, ordinary_user};
use crate::require::{require, skip};
use crate::wait::{DEADLINE, poll};
use crate::{build, procfs};

const PRODUCT: [&str; 3] = ["uhca", "uhca-eventd", "libuhca.so"];

/// A temporary directory with a copy of the product, and the first [`Host`], to which it
/// dereferences. Dropping it kills the daemons that were started from that copy.
pub struct Sandbox {
    host: Host,
    hosts: AtomicUsize,
}

impl Sandbox {
    /// A sandbox for a test that needs these programs and only the loopback interface. It uses no
    /// user namespace; as root it has a private network where that is allowed.
    ///
    /// The test is skipped if a program is missing.
    #[track_caller]
    pub fn new(programs: &[&str]) -> Self {
        require(programs);
        require(&["setpriv", "nsenter", "cc"]);
        let private = is_root() && Namespace::unavailable().is_none();
        Self::create(private.then(|| Namespace::new(None)))
    }

    /// As [`Self::new`], always in a private network, where the test may make links and hosts.
    #[track_caller]
    pub fn isolated(programs: &[&str]) -> Self {
        require(programs);
        require(&["setpriv", "nsenter", "cc", "unshare", "ip"]);
        if let Some(reason) = Namespace::unavailable() {
            skip(&format!("no private network namespace: {reason}"));
        }
        Self::create(Some(Namespace::new(None)))
    }

    fn create(namespace: Option<Namespace>) -> Self {
        let host = Host::new(Arc::new(Files::new()), "host0", namespace);
        Self { host, hosts: AtomicUsize::new(1) }
    }

    /// Another host, with a network namespace and a daemon of its own.
    pub fn add_host(&self) -> Host {
        let name = format!("host{}", self.hosts.fetch_add(1, Ordering::Relaxed));
        let namespace = Namespace::new(Some(self.host.namespace()));
        Host::new(self.host.files.clone(), &name, Some(namespace))
    }

    /// A host in the test's own network, for a guest's kernel devices. It has no [`Host::admin`].
    pub fn add_outer_host(&self) -> Host {
        Host::new(self.host.files.clone(), "outer", None)
    }

    /// The running `uhca-eventd` processes of all hosts.
    pub fn daemons(&self) -> Vec<Pid> {
        let running = procfs::running_from(&self.host.files.bin).into_iter();
        let is_daemon = |pid: &Pid| {
            fs::read(format!("/proc/{pid}/comm")).is_ok_and(|it| it == b"uhca-eventd\n")
        };
        running.map(|(pid, _)| pid).filter(is_daemon).collect()
    }
}

impl Deref for Sandbox {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

/// The directory of a sandbox. The build directory may be closed to the ordinary user, so the
/// product runs from `bin`, which also tells this test's daemons from all others.
pub(crate) struct Files {
    root: TempDir,
    pub bin: PathBuf,
}

impl Files {
    fn new() -> Self {
        let temp = std::env::temp_dir().canonicalize().expect("the temporary directory");
        let root =
            tempfile::Builder::new().prefix("uhca-test-").tempdir_in(temp).expect("a sandbox");
        let bin = root.path().join("bin");
        make_public_dir(root.path());
        make_public_dir(&bin);
        for name in PRODUCT {
            build::stage(&build::built(name), &bin.join(name));
        }
        Self { root, bin }
    }

    /// Makes a directory that belongs to the ordinary user.
    pub fn user_dir(&self, name: &str) -> PathBuf {
        let dir = self.root.path().join(name);
        make_public_dir(&dir);
        let (uid, gid) = ordinary_user();
        chown(&dir, Some(uid.as_raw()), Some(gid.as_raw())).expect("chown");
        dir
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        poll(DEADLINE, || {
            let running = procfs::running_from(&self.bin);
            for (pid, _) in &running {
                let _ = kill(*pid, Signal::SIGKILL);
            }
            running.is_empty().then_some(())
        });
    }
}

fn make_public_dir(dir: &Path) {
    fs::create_dir_all(dir).expect("a directory in the sandbox");
    fs::set_permissions(dir, Permissions::from_mode(0o755)).expect("chmod");
}
