//! Decides whether a path in an RDMA directory is the kernel's or the daemon's.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use uhca_control::admin::{AdminReply, AdminRequest};
use uhca_control::fabric::Placement;
use uhca_control::message::{Reply, Request};
use uhca_ipc::client::Client;
use uhca_ipc::location::{
    self, DAEMON_DIR_VAR, MAD_DIR, PCI_DIRS, PCI_DOMAINS, RDMA_DIRS, TREE_STAYS,
};

use crate::process::fork::Global;
use crate::shim::cm;

/// The tree of the HCAs as the daemon last named it. libibumad reads hundreds of files in a row.
static CONFIRMED: Global<Option<Confirmed>> = Global::new(None);

#[derive(Clone)]
struct Confirmed {
    /// The runtime directory and the HCAs.
    asked: (PathBuf, Placement),
    at: Instant,
    tree: PathBuf,
    names: Vec<String>,
}

/// The up-to-date stand-in for `directory` followed by `rest`, if the daemon has one.
pub fn stand_in(directory: &str, rest: &[u8]) -> Option<OsString> {
    std::env::var_os(DAEMON_DIR_VAR).filter(|dir| !dir.is_empty())?;
    let dir = location::provider_dir()?;
    let pci_dirs = PCI_DIRS.map(|(kernel, ours, _)| (kernel, ours));
    let (_, below) =
        RDMA_DIRS.into_iter().chain([MAD_DIR]).chain(pci_dirs).find(|it| it.0 == directory)?;
    let mut names = rest.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
    let entry = names.next().map(OsStr::from_bytes);
    if entry.is_some_and(|entry| entry == "rdma_cm" && !cm::is_ours()) {
        return None;
    }
    let is_counter = names.any(|name| name.ends_with(b"counters"));
    let is_kernels = |entry| location::kernel_path(directory).join(entry).exists();
    // A program on an HCA may have devices of the host too.
    let is_hosts_function = pci_dirs.contains(&(directory, below))
        && entry.is_some_and(|entry| entry.to_string_lossy().contains(PCI_DOMAINS[0]));
    let placement = location::placement().filter(|_| !is_hosts_function);
    let (ours, is_current) = match &placement {
        // The kernel's entries are hidden, since it too numbers its umad files from 0.
        Some(placement) => {
            let (tree, names) = hca_tree(&dir, placement);
            let ours = tree.join(below);
            let is_own = |entry: &OsStr| {
                directory != RDMA_DIRS[0].0 || names.iter().any(|name| entry == name.as_str())
            };
            if entry.is_some_and(|it| it.as_bytes().starts_with(b"uverbs") && is_kernels(it)) {
                return None;
            }
            // The daemon keeps an HCA's files current, but for the counters.
            let is_current = entry.is_none_or(is_own) && !is_counter;
            (ours, is_current)
        }
        None => {
            let ours = location::sysfs_root(&dir).join(below);
            let is_foreign = |entry| is_kernels(entry) || !ours.join(entry).exists();
            if directory == MAD_DIR.0 && !ours.exists() || entry.is_some_and(is_foreign) {
                return None;
            }
            (ours, false)
        }
    };
    if !is_current {
        // A killed daemon leaves its tree behind, so only one that answers counts. The connection
        // is not kept: a shell takes all file descriptors to be its own.
        let name = entry.map(|name| name.to_string_lossy().into_owned());
        let refresh = Request::Admin(AdminRequest::RefreshFiles { name });
        let mut client = Client::connect(&dir).ok()?;
        if let Some(host @ Placement::Host(_)) = &placement {
            // Only then does the daemon know the name. A refusal leaves the path leading nowhere.
            let _ = client.place(host);
        }
        let (reply, _) = client.call(&refresh, &[]).ok()?;
        // A user who is no administrator has counters of its own.
        if is_counter && let Reply::Admin(AdminReply::Names(own)) = reply {
            let below_device = Path::new(OsStr::from_bytes(rest)).components().skip(2);
            let own = location::sysfs_root(&dir).join(own.first()?);
            return Some(own.join(PathBuf::from_iter(below_device)).into());
        }
    }
    let mut path = ours.into_os_string();
    path.push(OsStr::from_bytes(rest));
    Some(path)
}

/// Gives the tree and the names of its HCAs.
///
/// If the fabric has no such HCA, the path leads nowhere: a manager that is meant for the fabric
/// must not find the host's real adapter instead.
fn hca_tree(dir: &Path, placement: &Placement) -> (PathBuf, Vec<String>) {
    let asked = (dir.to_owned(), placement.clone());
    let at = Instant::now();
    let known = CONFIRMED.with(|known| known.clone());
    if let Some(known) = known.filter(|it| it.asked == asked && at < it.at + TREE_STAYS) {
        return (known.tree, known.names);
    }
    let Ok(placed) = Client::connect(dir).and_then(|mut client| client.place(placement)) else {
        // The path is not below `dir`, which may have been refused as another user's.
        return ("/proc/no-such-hca".into(), Vec::new());
    };
    let tree = location::sysfs_root(dir).join(placed.tree);
    let names = placed.devices.into_iter().map(|device| device.name).collect();
    let confirmed = Confirmed { asked, at, tree, names };
    CONFIRMED.with(|known| *known = Some(confirmed.clone()));
    (confirmed.tree, confirmed.names)
}
