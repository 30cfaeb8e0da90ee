//! Whose daemon a process may use. A daemon decides which peers reach into the process's memory,
//! and any user can make a directory and a socket under a name that is still free.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::geteuid;

use crate::location::{SYSTEM_DIR, variable};

/// The number of one more user whose directory and daemon may be used.
pub const TRUST_VAR: &str = "UHCA_TRUST_UID";
/// What every user that a user namespace does not map appears as there.
pub const OVERFLOW_UID: u32 = 65534;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Foreign {
    #[error("it belongs to user {0} ({TRUST_VAR}={0} trusts that user)")]
    Directory(u32),
    #[error("its socket belongs to user {0} ({TRUST_VAR}={0} trusts that user)")]
    Socket(u32),
    #[error("every user can write to it")]
    OpenToAll,
}

/// The owner of a runtime directory that may be used, or `None` if there is no directory.
pub fn of_directory(dir: &Path) -> Result<Option<u32>, Foreign> {
    let Some(status) = fs::metadata(dir).ok().filter(Metadata::is_dir) else { return Ok(None) };
    let owner = status.uid();
    // Only root can make or mount the system's directory, whatever its owner looks like from here.
    let is_systems = |it: Metadata| (it.dev(), it.ino()) == (status.dev(), status.ino());
    // Whoever gets into a closed directory owns it, even if no user is mapped.
    let is_own = owner == geteuid().as_raw() && status.mode() & 0o077 == 0;
    if !(is_own || is_trusted(owner) || fs::metadata(SYSTEM_DIR).is_ok_and(is_systems)) {
        return Err(Foreign::Directory(owner));
    }
    if status.mode() & 0o002 != 0 { Err(Foreign::OpenToAll) } else { Ok(Some(owner)) }
}

/// Checks the user who listens. The directory may have been swapped since it was looked at.
pub fn check_listener(user: u32, directory: Option<u32>) -> Result<(), Foreign> {
    if directory == Some(user) || is_trusted(user) { Ok(()) } else { Err(Foreign::Socket(user)) }
}

fn is_trusted(user: u32) -> bool {
    let own = geteuid();
    let is_named =
        |name| variable(name).and_then(|it| it.to_str()?.trim().parse().ok()) == Some(user);
    let is_known = || {
        user == 0
            || user == own.as_raw()
            || own.is_root() && is_named("SUDO_UID")
            || fs::metadata(SYSTEM_DIR).is_ok_and(|status| status.uid() == user)
    };
    is_named(TRUST_VAR) || is_known() && (user != OVERFLOW_UID || maps_every_user())
}

/// A kernel without user namespaces has no `uid_map`, and maps every user.
fn maps_every_user() -> bool {
    fs::read_to_string("/proc/self/uid_map")
        .map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}
