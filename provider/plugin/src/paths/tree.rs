//! Decides whether a path in an RDMA directory is the kernel's or the daemon's.

#![forbid(unsafe_code)]

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use uhca_control::admin::AdminRequest;
use uhca_control::message::Request;
use uhca_ipc::client::Client;
use uhca_ipc::location::{self, DAEMON_DIR_VAR, RDMA_DIRS};

use crate::cm;

/// The up-to-date stand-in for `directory` followed by `rest`, if the daemon has one.
pub fn stand_in(directory: &str, rest: &[u8]) -> Option<OsString> {
    std::env::var_os(DAEMON_DIR_VAR).filter(|dir| !dir.is_empty())?;
    let dir = location::provider_dir()?;
    let (_, ours) = RDMA_DIRS.iter().find(|(kernel, _)| *kernel == directory)?;
    let ours = location::sysfs_root(&dir).join(ours);
    let entry = rest.split(|&byte| byte == b'/').find(|name| !name.is_empty());
    let entry = entry.map(OsStr::from_bytes);
    if let Some(entry) = entry {
        let is_kernels = location::kernel_path(directory).join(entry).exists();
        if is_kernels || !ours.join(entry).exists() || entry == "rdma_cm" && !cm::is_ours() {
            return None;
        }
    }
    // A killed daemon leaves its tree behind, so only one that answers counts. The connection is
    // not kept: a shell takes all file descriptors to be its own.
    let name = entry.map(|name| name.to_string_lossy().into_owned());
    let refresh = Request::Admin(AdminRequest::RefreshFiles { name });
    Client::connect(&dir).ok()?.call(&refresh, &[]).ok()?;
    let mut path = ours.into_os_string();
    path.push(OsStr::from_bytes(rest));
    Some(path)
}
