//! The umad and issm entries of InfiniBand ports.

use std::path::Path;
use std::{fs, io};

use uhca_ipc::location::{self, MAD_DIR};
use uhca_pages::device::DeviceInfo;

use super::classes::NODES;
use super::write::{add_node, unless_missing, write};

/// IB_USER_MAD_ABI_VERSION.
const ABI_VERSION: &str = "5";
const KINDS: [&str; 2] = ["umad", "issm"];

/// Gives each port the lowest number that is free. An HCA of the fabric hides the kernel's entries,
/// and a driver's device stands beside them.
pub fn add(tree: &Path, info: &DeviceInfo) -> io::Result<()> {
    let class = tree.join(MAD_DIR.1);
    if !class.exists() {
        write(&class.join("abi_version"), ABI_VERSION)?;
    }
    let kernel = location::kernel_path(MAD_DIR.0);
    let is_free = |number: &u32| {
        let name = format!("umad{number}");
        !(class.join(&name).exists() || info.has_driver && kernel.join(&name).exists())
    };
    for (port, number) in (1..=info.ports).zip((0..).filter(is_free)) {
        for name in KINDS.map(|kind| format!("{kind}{number}")) {
            write(&class.join(&name).join("ibdev"), &info.name)?;
            write(&class.join(&name).join("port"), &port.to_string())?;
            add_node(&tree.join(NODES), &name)?;
        }
    }
    Ok(())
}

/// Removes a device's entries, and with the last of uhca's the directory.
pub fn remove(tree: &Path, info: &DeviceInfo) -> io::Result<()> {
    let class = tree.join(MAD_DIR.1);
    let mut has_others = false;
    for entry in fs::read_dir(&class)? {
        let entry = entry?;
        if !entry.file_type()?.is_dir() {
            continue;
        }
        if fs::read_to_string(entry.path().join("ibdev"))?.trim_end() == info.name {
            fs::remove_dir_all(entry.path())?;
            unless_missing(fs::remove_file(tree.join(NODES).join(entry.file_name())))?;
        } else {
            has_others = true;
        }
    }
    if has_others { Ok(()) } else { fs::remove_dir_all(class) }
}
