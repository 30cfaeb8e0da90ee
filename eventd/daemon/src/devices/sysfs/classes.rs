//! The entries by which a tree lists a device: its links in `class/`, and its nodes.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use uhca_ipc::location::{NO_DEVICE_NUMBER, RDMA_DIRS, kernel_path};

use super::write::{add_node, stand_in_node, unless_missing};

pub const DEVICE_CLASS: &str = RDMA_DIRS[0].1;
pub const VERBS_CLASS: &str = RDMA_DIRS[1].1;
pub const NODES: &str = RDMA_DIRS[2].1;

/// The lowest `uverbsN` that neither the tree nor the kernel has.
pub fn free_uverbs(tree: &Path) -> String {
    let is_free =
        |name: &String| !tree.join(VERBS_CLASS).join(name).exists() && !is_the_kernels(name);
    (0..).map(|number| format!("uverbs{number}")).find(is_free).unwrap_or_default()
}

/// A container may have only one of the two paths, and a sandbox has uhca's own entries there.
fn is_the_kernels(uverbs: &str) -> bool {
    let [_, class, nodes] = RDMA_DIRS.map(|(kernel, _)| kernel_path(kernel).join(uverbs));
    fs::read_to_string(class.join("dev")).is_ok_and(|number| number.trim() != NO_DEVICE_NUMBER)
        || fs::canonicalize(nodes).is_ok_and(|node| node != stand_in_node())
}

/// Lists a device whose two directories have these paths relative to the tree.
///
/// libibverbs finds a device by its verbs entry, so that comes last. Of the two names there, the
/// provider claims only the device's own.
pub fn add(tree: &Path, name: &str, uverbs: &str, dirs: [PathBuf; 2]) -> io::Result<()> {
    let [device_dir, verbs_dir] = dirs.map(|dir| Path::new("../..").join(dir));
    symlink(device_dir, tree.join(DEVICE_CLASS).join(name))?;
    for name in [uverbs, name] {
        add_node(&tree.join(NODES), name)?;
        symlink(&verbs_dir, tree.join(VERBS_CLASS).join(name))?;
    }
    Ok(())
}

/// Undoes [`add`], or as much of it as has been done.
pub fn remove(tree: &Path, name: &str, uverbs: &str) -> io::Result<()> {
    for name in [name, uverbs] {
        unless_missing(fs::remove_file(tree.join(VERBS_CLASS).join(name)))?;
        unless_missing(fs::remove_file(tree.join(NODES).join(name)))?;
    }
    unless_missing(fs::remove_file(tree.join(DEVICE_CLASS).join(name)))
}
