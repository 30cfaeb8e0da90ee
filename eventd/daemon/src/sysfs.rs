//! The stand-in for the files that the kernel keeps under /sys for an RDMA device.
//!
//! Everything is made aside and renamed into place, so a reader never sees half of anything. A
//! device's own directory is not touched afterwards: libibverbs takes a new mtime for a new device.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::{fs, io};

use uhca_control::device::{DEFAULT_PKEY, DeviceId, DeviceInfo, GID_TABLE_LEN, PortState};
use uhca_control::version::VERSION;
use uhca_ipc::location;

use crate::device::Device;

/// Marks the tree as the daemon's own, and so as safe to remove.
const MARKER: &str = "uhca-version";
const VERBS_CLASS: &str = "class/infiniband_verbs";

/// Paths below a device's directory, each with its one line.
type Files = BTreeMap<String, String>;

pub struct Sysfs {
    runtime_dir: PathBuf,
    root: PathBuf,
    /// What each device's changing files hold.
    written: HashMap<DeviceId, Files>,
}

impl Sysfs {
    pub fn create(runtime_dir: &Path) -> io::Result<Self> {
        let root = location::sysfs_root(runtime_dir);
        remove_tree(runtime_dir)?;
        fs::create_dir(&root)?;
        fs::write(root.join(MARKER), format!("{VERSION}\n"))?;
        fs::create_dir_all(root.join("class/infiniband"))?;
        write(&root.join(VERBS_CLASS).join("abi_version"), "6")?;
        Ok(Self { runtime_dir: runtime_dir.to_owned(), root, written: HashMap::new() })
    }

    pub fn add(&mut self, device: &Device) -> io::Result<()> {
        let info = &device.info;
        let changing = changing_files(device);
        let verbs = [("ibdev", info.name.as_str()), ("dev", "0:0"), ("abi_version", "1")];
        let verbs = verbs.map(|(path, line)| (path.to_owned(), line.to_owned())).into();
        let [device_dir, verbs_dir] = self.dirs(info);
        let mut files = fixed_files(info);
        files.extend(changing.clone());
        // libibverbs finds a device by its verbs directory, so that comes last.
        self.install(&device_dir, &files)?;
        self.install(&verbs_dir, &verbs).inspect_err(|_| drop(fs::remove_dir_all(device_dir)))?;
        self.written.insert(info.id, changing);
        Ok(())
    }

    /// Rewrites the files that differ.
    pub fn update(&mut self, device: &Device) -> io::Result<()> {
        let dir = location::sysfs_device(&self.runtime_dir, &device.info.name);
        let aside = self.root.join("new-file");
        let written = self.written.entry(device.info.id).or_default();
        let files = changing_files(device);
        if files == *written {
            return Ok(());
        }
        for (path, line) in files.iter().filter(|(path, line)| written.get(*path) != Some(line)) {
            let path = dir.join(path);
            write(&aside, line)?;
            create_parent(&path)?;
            fs::rename(&aside, path)?;
        }
        for path in written.keys().filter(|path| !files.contains_key(*path)) {
            unless_missing(fs::remove_file(dir.join(path)))?;
        }
        *written = files;
        Ok(())
    }

    pub fn remove(&mut self, info: &DeviceInfo) -> io::Result<()> {
        self.written.remove(&info.id);
        let aside = self.root.join("old-dir");
        self.dirs(info).iter().rev().try_for_each(|dir| {
            fs::rename(dir, &aside)?;
            fs::remove_dir_all(&aside)
        })
    }

    fn dirs(&self, info: &DeviceInfo) -> [PathBuf; 2] {
        let verbs = self.root.join(VERBS_CLASS).join(&info.name);
        [location::sysfs_device(&self.runtime_dir, &info.name), verbs]
    }

    fn install(&self, dir: &Path, files: &Files) -> io::Result<()> {
        let aside = self.root.join("new-dir");
        unless_missing(fs::remove_dir_all(&aside))?;
        // Most of the hundreds of files are alike, and a link costs far less than a file.
        let mut originals = HashMap::new();
        for (path, line) in files {
            let path = aside.join(path);
            if originals.get(line).is_none_or(|original| fs::hard_link(original, &path).is_err()) {
                write(&path, line)?;
                originals.insert(line, path);
            }
        }
        fs::rename(aside, dir)
    }
}

/// Removes the tree of a daemon that has ended, but never a directory that is something else.
pub fn remove_tree(runtime_dir: &Path) -> io::Result<()> {
    let root = location::sysfs_root(runtime_dir);
    if root.join(MARKER).exists() {
        // The marker outlasts the bulk, in case this is cut short.
        unless_missing(fs::remove_dir_all(root.join("class")))?;
        return fs::remove_dir_all(root);
    }
    unless_missing(fs::remove_dir(root))
        .map_err(|_| io::Error::other("it holds a \"sys\" that is not uhca's"))
}

fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn write(path: &Path, line: &str) -> io::Result<()> {
    create_parent(path)?;
    fs::write(path, format!("{line}\n"))
}

fn fixed_files(info: &DeviceInfo) -> Files {
    let guid = hex_groups(&info.guid.to_be_bytes());
    let mut files = Files::from([
        ("node_type".into(), "1: CA".into()),
        ("node_desc".into(), info.name.clone()),
        ("node_guid".into(), guid.clone()),
        ("sys_image_guid".into(), guid),
    ]);
    for port in 1..=info.ports {
        files.insert(format!("ports/{port}/link_layer"), "Ethernet".into());
        files.insert(format!("ports/{port}/pkeys/0"), format!("{DEFAULT_PKEY:#06x}"));
        for index in 0..GID_TABLE_LEN {
            files.insert(format!("ports/{port}/gid_attrs/types/{index}"), "RoCE v2".into());
        }
    }
    files
}

fn changing_files(device: &Device) -> Files {
    let mut files = Files::new();
    for (number, port) in (1..).zip(device.ports()) {
        let mut put = |path: &str, line| files.insert(format!("ports/{number}/{path}"), line);
        let PortState { state, phys_state, gids, .. } = port.state();
        put("state", if *state == PortState::ACTIVE { "4: ACTIVE" } else { "1: DOWN" }.into());
        let phys_state = match *phys_state {
            PortState::LINK_UP => "5: LinkUp",
            PortState::POLLING => "2: Polling",
            _ => "3: Disabled",
        };
        put("phys_state", phys_state.into());
        for (index, gid) in gids.iter().enumerate() {
            put(&format!("gids/{index}"), hex_groups(gid));
        }
        for (index, _) in port.gids() {
            put(&format!("gid_attrs/ndevs/{index}"), port.netdev_name().into());
        }
    }
    files
}

fn hex_groups(bytes: &[u8]) -> String {
    let groups = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}
