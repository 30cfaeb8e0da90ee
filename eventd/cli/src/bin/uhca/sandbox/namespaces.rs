//! The sandbox's namespaces, and what its programs may do in them.

use std::fs;

use anyhow::{Context, Result};
use nix::sched::{self, CloneFlags};
use nix::unistd::{getegid, geteuid};
use rustix::thread::{
    CapabilitySet, capabilities, configure_capability_in_ambient_set, set_capabilities,
};

use super::obstacle::{Step, explain};

/// Moves this process into new namespaces. Its next child is the first of the PID namespace.
pub fn unshare() -> Result<()> {
    let mut flags = CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWPID;
    // In a user namespace root would lose its access to other users' files.
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN;
    let is_privileged = capabilities(None)?.effective.contains(needed);
    flags.set(CloneFlags::CLONE_NEWUSER, !is_privileged);
    let (uid, gid) = (geteuid(), getegid());
    sched::unshare(flags).map_err(|errno| explain(Step::Unshare, errno))?;
    if is_privileged {
        return Ok(());
    }
    // The command keeps its ids, since programs such as mpirun refuse to run as root.
    fs::write("/proc/self/setgroups", "deny")
        .and_then(|()| fs::write("/proc/self/uid_map", format!("{uid} {uid} 1")))
        .and_then(|()| fs::write("/proc/self/gid_map", format!("{gid} {gid} 1")))
        .map_err(|error| explain(Step::MapUser, error))
}

/// Lets the programs that start from here change and capture the sandbox's network.
///
/// `ip` drops all capabilities of an ordinary user unless CAP_NET_ADMIN is inheritable, which an
/// ambient capability has to be anyway.
pub fn pass_on_network_capabilities() -> Result<()> {
    let mut sets = capabilities(None)?;
    let passed = sets.permitted & (CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW);
    sets.inheritable |= passed;
    set_capabilities(None, sets)
        .and_then(|()| {
            passed.iter().try_for_each(|it| configure_capability_in_ambient_set(it, true))
        })
        .context("cannot give the command CAP_NET_ADMIN over the sandbox's network")
}
