//! Private namespaces, and the ordinary user that the product runs as.

use std::sync::OnceLock;

use nix::unistd::{Gid, Uid};

use crate::command::{Cmd, Words, words};
use crate::process::Process;

const NOBODY: u32 = 65534;

pub(crate) fn is_root() -> bool {
    Uid::effective().is_root()
}

/// The user that the product runs as.
pub(crate) fn ordinary_user() -> (Uid, Gid) {
    if is_root() { (NOBODY.into(), NOBODY.into()) } else { (Uid::effective(), Gid::effective()) }
}

/// The wrapper that turns the test's user, inside `namespace` if there is one, into an ordinary one.
pub(crate) fn demote(namespace: Option<&Namespace>) -> Words {
    if is_root() {
        let id = NOBODY.to_string();
        words(["setpriv", "--reuid", &id, "--regid", &id, "--clear-groups"])
    } else if namespace.is_some() {
        // The only user of the user namespace is its root, who is ordinary without capabilities.
        words(["setpriv", "--bounding-set=-all", "--inh-caps=-all"])
    } else {
        Words::new()
    }
}

/// A network namespace, inside a user namespace unless the test runs as root. It lasts as long as
/// a process that reads a pipe from the test, so not even a killed test leaves it behind.
pub(crate) struct Namespace {
    pub holder: Process,
}

impl Namespace {
    /// Why this machine allows no private network, if so.
    pub fn unavailable() -> Option<&'static str> {
        static REASON: OnceLock<Option<String>> = OnceLock::new();
        let probe = || {
            let output = unshare(None).args(["ip", "link", "set", "lo", "up"]).output();
            (!output.status.success()).then(|| output.stderr.trim().to_owned())
        };
        REASON.get_or_init(probe).as_deref()
    }

    /// One that shares its user namespace with `sibling`, so that links can join the two.
    pub fn new(sibling: Option<&Self>) -> Self {
        let script = "ip link set lo up; echo ready; exec cat";
        let mut holder = unshare(sibling).args(["sh", "-ec", script]).spawn();
        holder.wait_for("ready");
        Self { holder }
    }

    /// The wrapper that runs a command inside, with privilege.
    pub fn enter(&self) -> Words {
        let mut enter = words(["nsenter", "--target", &self.holder.pid().to_string(), "--net"]);
        if !is_root() {
            enter.extend(words(["--user", "--preserve-credentials"]));
        }
        enter
    }
}

fn unshare(sibling: Option<&Namespace>) -> Cmd {
    let enter = sibling.map(Namespace::enter).unwrap_or_default();
    let user = (!is_root() && sibling.is_none()).then_some("--map-root-user");
    Cmd::new(enter, Words::new(), words(["unshare", "--net"])).args(user)
}
