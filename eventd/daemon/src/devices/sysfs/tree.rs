//! The trees: the host's own, and one for each HCA or set of HCAs in use. All links within them are
//! relative, so that they work wherever they are mounted.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use uhca_ipc::location::{self, MAD_DIR};
use uhca_pages::device::{DeviceId, DeviceInfo};
use uhca_pages::version::VERSION;
use uhca_subnet::counters::Counters;

use super::classes::{NODES, VERBS_CLASS};
use super::counter_files::CounterFiles;
use super::directory::{Directory, FORMER};
use super::files::changing_files;
use super::write::{add_node, discard, unless_missing, write};
use super::{counters, pci};
use crate::counters::Totals;
use crate::devices::device::Device;
use crate::devices::identity::fnv1a;

/// Marks the tree as the daemon's own, and so as safe to remove.
const MARKER: &str = "uhca-version";

/// Holds a tree for each HCA in use.
const HCAS: &str = "hcas";
/// Holds a tree for each set of HCAs, or of names for them, that a program has asked for.
const HOSTS: &str = "hosts";
/// Those trees have at most so many devices between them.
const MAX_ON_HOSTS: usize = 1024;
/// Holds the counters of each user who is no administrator, for the last so many that were read.
const USERS: &str = "users";
const MAX_USERS_COUNTERS: usize = 256;

/// A user who is no administrator, and a device whose counters that user has read.
pub type Reader = (u32, DeviceId);

pub struct Sysfs {
    root: PathBuf,
    /// A device's first directory is the one under its own name.
    directories: HashMap<DeviceId, Vec<Directory>>,
    /// For a device of the host, the HCAs' trees that list it too, each with its `uverbsN` there.
    beside: HashMap<DeviceId, BTreeMap<PathBuf, String>>,
    /// The latest to be read comes last.
    users_counters: VecDeque<(Reader, CounterFiles)>,
}

impl Sysfs {
    pub fn create(runtime_dir: &Path) -> io::Result<Self> {
        let root = location::sysfs_root(runtime_dir);
        remove_tree(runtime_dir)?;
        fs::create_dir(&root)?;
        fs::write(root.join(MARKER), format!("{VERSION}\n"))?;
        make_tree(&root)?;
        Ok(Self {
            root,
            directories: HashMap::new(),
            beside: HashMap::new(),
            users_counters: VecDeque::new(),
        })
    }

    pub fn add(&mut self, device: &Device) -> io::Result<()> {
        let info = &device.info;
        let mut tree = self.root.clone();
        if info.is_of_fabric() {
            tree.push(hca_tree(info));
            // Each HCA has a tree of its own, as each host has.
            make_fresh_tree(&tree)?;
        } else {
            // A kernel device that has gone may have left links of this name.
            self.link_kernel_entries()?;
        }
        self.directories.insert(info.id, vec![Directory::create(&tree, device, &info.name)?]);
        Ok(())
    }

    pub fn update(&mut self, device: &Device) -> io::Result<()> {
        let files = changing_files(device);
        self.directories_of(device).try_for_each(|directory| directory.update(&files))
    }

    fn directories_of(&mut self, device: &Device) -> impl Iterator<Item = &mut Directory> {
        self.directories.get_mut(&device.info.id).into_iter().flatten()
    }

    /// `agent` has the counters of an HCA's ports.
    pub fn update_counters(
        &mut self,
        device: &Device,
        totals: &Totals,
        agent: &[Counters],
    ) -> io::Result<()> {
        let readings = counters::read(device, totals, agent);
        self.directories_of(device).try_for_each(|directory| directory.update_counters(&readings))
    }

    /// As [`Self::update_counters`], in a directory of that user's. Gives its path below the root.
    pub fn update_users_counters(
        &mut self,
        device: &Device,
        user: u32,
        totals: &Totals,
        agent: &[Counters],
    ) -> io::Result<String> {
        let reader = (user, device.info.id);
        let name = users_dir(reader);
        let dir = self.root.join(&name);
        let readings = counters::read(device, totals, agent);
        let known = self.users_counters.iter().position(|(other, _)| *other == reader);
        let mut files = match known.and_then(|index| self.users_counters.remove(index)) {
            Some((_, files)) => files,
            None => CounterFiles::create(&dir, dir.join(FORMER), &readings)?,
        };
        let outcome = files.update(&dir, &readings);
        self.users_counters.push_back((reader, files));
        if self.users_counters.len() > MAX_USERS_COUNTERS
            && let Some((oldest, _)) = self.users_counters.pop_front()
        {
            unless_missing(fs::remove_dir_all(self.root.join(users_dir(oldest))))?;
        }
        outcome.map(|()| name)
    }

    /// Updating their counters in this order keeps the order.
    pub fn readers(&self) -> Vec<Reader> {
        self.users_counters.iter().map(|(reader, _)| *reader).collect()
    }

    /// Whether the counters need another update, even if they do not change.
    pub fn counters_lag(&self) -> bool {
        self.directories.values().flatten().any(|it| it.counters.lags())
            || self.users_counters.iter().any(|(_, files)| files.lags())
    }

    /// Gives each directory a link to every entry that only the kernel's has, and to no other.
    pub fn link_kernel_entries(&self) -> io::Result<()> {
        let mad_dir = self.root.join(MAD_DIR.1).exists().then_some(MAD_DIR);
        for (kernel, ours) in location::RDMA_DIRS.into_iter().chain(mad_dir) {
            let kernel = location::kernel_path(kernel);
            let ours = self.root.join(ours);
            for entry in fs::read_dir(&ours)? {
                let path = entry?.path();
                if path.is_symlink() && !path.exists() {
                    fs::remove_file(path)?;
                }
            }
            for entry in fs::read_dir(kernel).into_iter().flatten().flatten() {
                let link = ours.join(entry.file_name());
                if link.symlink_metadata().is_err() {
                    symlink(entry.path(), link)?;
                }
            }
        }
        Ok(())
    }

    pub fn remove(&mut self, info: &DeviceInfo) -> io::Result<()> {
        let directories = self.directories.remove(&info.id).unwrap_or_default();
        let readers = self.readers();
        self.users_counters.retain(|((_, device), _)| *device != info.id);
        for reader in readers.into_iter().filter(|(_, device)| *device == info.id) {
            unless_missing(fs::remove_dir_all(self.root.join(users_dir(reader))))?;
        }
        let beside = self.beside.remove(&info.id).unwrap_or_default();
        for directory in directories {
            for (tree, uverbs) in &beside {
                directory.unlink_from(tree, uverbs)?;
            }
            if info.is_of_fabric() {
                self.discard_tree(&directory.tree)?;
            } else {
                directory.remove()?;
            }
        }
        Ok(())
    }

    fn discard_tree(&mut self, tree: &Path) -> io::Result<()> {
        for directories in self.directories.values_mut() {
            directories.retain(|directory| directory.tree != tree);
        }
        for trees in self.beside.values_mut() {
            trees.remove(tree);
        }
        discard(tree, &self.root)
    }

    /// Makes sure of a tree that has just these HCAs, under these names, and gives its path below
    /// the root. It lasts as long as all of them do, and has the same path under the next daemon.
    pub fn show_together(&mut self, hcas: &[(&Device, &str)]) -> io::Result<String> {
        if let [(only, name)] = hcas
            && only.info.name == *name
        {
            return Ok(hca_tree(&only.info));
        }
        let key: String =
            hcas.iter().map(|(it, name)| format!("{} {name} ", it.info.name)).collect();
        let below = format!("{HOSTS}/{:016x}", fnv1a(key.as_bytes()));
        let tree = self.root.join(&below);
        if tree.exists() {
            return Ok(below);
        }
        let on_hosts: usize = self.directories.values().map(|it| it.len() - 1).sum();
        if on_hosts + hcas.len() > MAX_ON_HOSTS {
            let reason =
                format!("hosts have {MAX_ON_HOSTS} HCAs in use already; end some programs");
            return Err(io::Error::other(reason));
        }
        make_tree(&tree).and_then(|()| self.fill(&tree, hcas)).inspect_err(|_| {
            let _ = self.discard_tree(&tree);
        })?;
        Ok(below)
    }

    fn fill(&mut self, tree: &Path, hcas: &[(&Device, &str)]) -> io::Result<()> {
        for (device, name) in hcas {
            let directory = Directory::create(tree, device, name)?;
            self.directories.entry(device.info.id).or_default().push(directory);
        }
        Ok(())
    }

    /// Lists a device of the host in a tree from [`Self::show_together`] too.
    pub fn link_beside(&mut self, below: &str, device: DeviceId) -> io::Result<()> {
        let tree = self.root.join(below);
        let Some([own, ..]) = self.directories.get(&device).map(Vec::as_slice) else {
            return Ok(());
        };
        let trees = self.beside.entry(device).or_default();
        if let Entry::Vacant(entry) = trees.entry(tree) {
            let uverbs = own.link_into(entry.key())?;
            entry.insert(uverbs);
        }
        Ok(())
    }
}

fn hca_tree(info: &DeviceInfo) -> String {
    format!("{HCAS}/{}", info.name)
}

fn users_dir((user, device): Reader) -> String {
    format!("{USERS}/{user}-{}", device.0)
}

/// Makes what a tree has even without a device.
fn make_tree(root: &Path) -> io::Result<()> {
    location::RDMA_DIRS.iter().try_for_each(|(_, dir)| fs::create_dir_all(root.join(dir)))?;
    fs::create_dir(root.join(pci::BUSES))?;
    fs::create_dir_all(root.join(pci::FUNCTIONS))?;
    write(&root.join(VERBS_CLASS).join("abi_version"), "6")?;
    add_node(&root.join(NODES), "rdma_cm")
}

fn make_fresh_tree(root: &Path) -> io::Result<()> {
    unless_missing(fs::remove_dir_all(root))?;
    make_tree(root)
}

/// Removes the tree of a daemon that has ended, but never a directory that is something else.
pub fn remove_tree(runtime_dir: &Path) -> io::Result<()> {
    let root = location::sysfs_root(runtime_dir);
    if root.join(MARKER).exists() {
        // The marker outlasts the bulk, in case this is cut short.
        for bulk in ["class", pci::BUSES, HCAS, HOSTS, FORMER, USERS] {
            unless_missing(fs::remove_dir_all(root.join(bulk)))?;
        }
        return fs::remove_dir_all(root);
    }
    unless_missing(fs::remove_dir(root))
        .map_err(|_| io::Error::other("it holds a \"sys\" that is not uhca's"))
}
