//! The environment in which a program finds uhca's devices, and `uhca env`.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use uhca_control::admin::{AdminReply, AdminRequest, Lease};
use uhca_control::failure::Failure;
use uhca_ipc::client::Error;
use uhca_ipc::location::{
    DAEMON_DIR_VAR, DEVICES_VAR, FAIL_LATER_VAR, FAIL_VAR, HOLD_VAR, HOST_VAR, MAP_MEMORY_VAR,
    NODE_VAR, STRICT_VAR, WIRE_VAR,
};
use uhca_pages::device::DeviceInfo;

use crate::daemon::Daemon;
use crate::selection::Selection;
use crate::{install, kernel, output};

const PRELOAD_VAR: &str = "LD_PRELOAD";
/// GCC's ASan refuses to start behind a preloaded library. TSan ends a child that starts a thread if
/// its parent had several, and the library's own count there.
const SANITIZER_OPTIONS: [(&str, &str); 2] =
    [("ASAN_OPTIONS", "verify_asan_link_order=0"), ("TSAN_OPTIONS", "die_after_fork=0")];

/// The variables to set, and (with no value) to unset.
pub type Variables = BTreeMap<&'static str, Option<OsString>>;

/// Makes sure of the daemon and the devices. Gives the reply, and the HCAs that are chosen.
pub fn take_lease(
    selection: &Selection,
    lease: Lease,
) -> Result<(Daemon, AdminReply, Vec<DeviceInfo>)> {
    let request = AdminRequest::Prepare { netdevs: selection.netdevs.clone(), lease };
    let Some(placement) = selection.placement() else {
        return Daemon::start_and_ask(request).map(|(daemon, reply)| (daemon, reply, Vec::new()));
    };
    let mut daemon =
        Daemon::running()?.context("no fabric is loaded; run `uhca fabric load FILE`")?;
    let hcas = daemon.client.place(&placement)?.devices;
    let reply = daemon.ask(request)?;
    Ok((daemon, reply, hcas))
}

/// The variables for a selection. Keep the connection until the program is executed.
pub fn prepare(selection: &Selection, lease: Lease) -> Result<(Variables, Daemon)> {
    ensure!(
        !selection.wire || selection.placement().is_none() || !selection.netdevs.is_empty(),
        "--wire concerns RoCE, and an HCA of the fabric has none; leave it out, or add --netdev"
    );
    let library = install::preloadable_library()?;
    let (mut daemon, reply, mut hcas) = take_lease(selection, lease)?;
    let AdminReply::Prepared { mut devices, keep_connection } = reply else {
        return Err(Error::Unexpected.into());
    };
    selection.netdevs.iter().for_each(|netdev| kernel::note_connectx(netdev));
    // A driver's device is in this host, so choosing it only hides the others.
    devices.splice(..0, hcas.extract_if(.., |it| it.has_driver).map(|it| it.name));
    if keep_connection {
        fcntl(daemon.client.as_fd(), FcntlArg::F_SETFD(FdFlag::empty()))?;
    }
    let dir = daemon.location.dir.as_os_str();
    let preload = preload_list(&env::var_os(PRELOAD_VAR).unwrap_or_default(), &library);
    let mut variables =
        Variables::from([(PRELOAD_VAR, Some(preload)), (DAEMON_DIR_VAR, Some(dir.to_owned()))]);
    for (name, option) in SANITIZER_OPTIONS {
        variables.insert(name, Some(with_option(&env::var_os(name).unwrap_or_default(), option)));
    }
    // What an outer `uhca run` chose holds unless it is chosen anew, or is another daemon's.
    let is_elsewhere = env::var_os(DAEMON_DIR_VAR).is_some_and(|outer| outer != dir);
    if is_elsewhere || !hcas.is_empty() || !devices.is_empty() {
        variables.insert(DEVICES_VAR, (!devices.is_empty()).then(|| devices.join(",").into()));
        let guids: Vec<_> = hcas.iter().map(|hca| format!("{:#018x}", hca.guid)).collect();
        let nodes = (selection.host.is_none() && !guids.is_empty()).then(|| guids.join(","));
        for (name, value) in [(NODE_VAR, nodes), (HOST_VAR, selection.host.clone())] {
            if value.is_some() || env::var_os(name).is_some() {
                variables.insert(name, value.map(OsString::from));
            }
        }
    }
    if selection.strict {
        variables.insert(STRICT_VAR, Some("1".into()));
    }
    if selection.map_memory {
        variables.insert(MAP_MEMORY_VAR, Some("1".into()));
    }
    if selection.wire {
        let inherited = || env::var_os(DEVICES_VAR);
        check_udp_ports(
            &mut daemon,
            variables.get(DEVICES_VAR).cloned().unwrap_or_else(inherited),
        )?;
        variables.insert(WIRE_VAR, Some("1".into()));
    }
    if selection.fail_later {
        variables.insert(FAIL_LATER_VAR, Some("1".into()));
    }
    if !selection.failures.is_empty() {
        let failures: Vec<_> = selection.failures.iter().map(Failure::to_string).collect();
        ensure!(failures.len() <= Failure::MAX, "give --fail at most {} times", Failure::MAX);
        variables.insert(FAIL_VAR, Some(failures.join(",").into()));
    }
    Ok((variables, daemon))
}

/// Fails if a device that the program will see cannot listen. The program would learn only an errno.
fn check_udp_ports(daemon: &mut Daemon, visible: Option<OsString>) -> Result<()> {
    let visible = visible.as_deref().map(OsStr::to_string_lossy);
    for device in daemon.devices()? {
        if visible.as_ref().is_none_or(|names| names.split(',').any(|it| it.trim() == device.name))
        {
            daemon.ask(AdminRequest::CheckUdpPort { name: device.name })?;
        }
    }
    Ok(())
}

pub fn parse_hold(text: &OsStr) -> Option<u64> {
    u64::from_str_radix(text.to_str()?.trim(), 16).ok()
}

/// The hold of the job that this process is a part of.
pub fn own_hold() -> Option<u64> {
    parse_hold(&env::var_os(HOLD_VAR)?)
}

/// A shell that asks again keeps its hold, so that one `uhca stop` gives it up. One that has only
/// inherited a hold is another job.
fn hold_for_caller() -> u64 {
    let caller = u64::from(std::os::unix::process::parent_id());
    let fresh = || caller << 32 | RandomState::new().hash_one(caller) >> 32;
    own_hold().filter(|hold| hold >> 32 == caller).unwrap_or_else(fresh)
}

pub fn print(selection: &Selection, json: bool, plain: bool) -> Result<()> {
    let hold = hold_for_caller();
    let (mut variables, _) = prepare(selection, Lease::Hold(hold))?;
    variables.insert(HOLD_VAR, Some(format!("{hold:016x}").into()));
    if json {
        let mut object = BTreeMap::new();
        for (name, value) in &variables {
            let text = value.as_ref().map(|value| {
                value.to_str().with_context(|| format!("{name} is not UTF-8; leave out --json"))
            });
            object.insert(name, text.transpose()?);
        }
        return output::json(&object);
    }
    let mut text = Vec::new();
    for (name, value) in &variables {
        let name_bytes = name.as_bytes();
        text.extend(match (value.as_deref().map(OsStr::as_bytes), plain) {
            (Some(value), false) => [b"export ", name_bytes, b"=", &quote(value), b"\n"].concat(),
            (None, false) => [b"unset ", name_bytes, b"\n"].concat(),
            (Some(value), true) => {
                ensure!(!value.contains(&b'\n'), "{name} holds a line break; leave out --plain");
                [name_bytes, b"=", value, b"\n"].concat()
            }
            (None, true) => continue,
        });
    }
    output::bytes(&text)
}

/// Ours goes last, since a sanitizer's runtime has to be first, and replaces any other copy.
fn preload_list(current: &OsStr, library: &Path) -> OsString {
    let is_ours = |entry: &[u8]| Path::new(OsStr::from_bytes(entry)).ends_with(install::LIBRARY);
    let entries = current.as_bytes().split(|byte| b" :".contains(byte));
    let mut entries: Vec<_> = entries.filter(|it| !it.is_empty() && !is_ours(it)).collect();
    entries.push(library.as_os_str().as_bytes());
    OsString::from_vec(entries.join(&b':'))
}

/// Ours goes first, so that the user's own options win.
fn with_option(current: &OsStr, option: &str) -> OsString {
    let mut options = OsString::from(option);
    if current.as_bytes().starts_with(option.as_bytes()) {
        return current.to_owned();
    }
    if !current.is_empty() {
        options.push(":");
        options.push(current);
    }
    options
}

/// One word for a POSIX shell.
fn quote(value: &[u8]) -> Vec<u8> {
    let parts: Vec<_> = value.split(|&byte| byte == b'\'').collect();
    [b"'", &parts.join(&b"'\\''"[..])[..], b"'"].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sanitizers_other_options_stay_and_ours_appears_once() {
        for (current, expected) in [("", "a=0"), ("b=1 a=1", "a=0:b=1 a=1"), ("a=0:b=1", "a=0:b=1")]
        {
            assert_eq!(with_option(OsStr::new(current), "a=0"), expected);
        }
    }

    #[test]
    fn other_preloads_stay_and_ours_appears_once() {
        let list = |current| preload_list(OsStr::new(current), Path::new("/new/libuhca.so"));
        assert_eq!(list(""), "/new/libuhca.so");
        assert_eq!(list("a.so /old/libuhca.so::/b.so"), "a.so:/b.so:/new/libuhca.so");
    }
}
