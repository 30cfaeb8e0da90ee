//! One device's directories in one tree.
//!
//! They are made aside and renamed into place, so a reader never sees half of anything. The
//! device's own directory is not touched afterwards: libibverbs takes a new mtime for a new device.

use std::collections::HashMap;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use uhca_ipc::location::NO_DEVICE_NUMBER;
use uhca_pages::device::{DeviceInfo, LinkLayer};

use super::counter_files::CounterFiles;
use super::counters::{self, Reading};
use super::files::{NETDEVS, changing_files, fixed_files};
use super::format::Files;
use super::pci::Function;
use super::write::{create_parent, discard, unless_missing, write};
use super::{classes, umad};
use crate::counters::Totals;
use crate::devices::device::Device;

/// Holds the counters' files that have been replaced, and that someone may still have open.
pub const FORMER: &str = "former";

pub struct Directory {
    pub tree: PathBuf,
    /// The name is the one that the device has in this tree.
    pub info: DeviceInfo,
    function: Function,
    uverbs: String,
    changing: Files,
    pub counters: CounterFiles,
}

impl Directory {
    pub fn create(tree: &Path, device: &Device, name: &str) -> io::Result<Self> {
        let info = DeviceInfo { name: name.to_owned(), ..device.info.clone() };
        let function = Function::free_in(tree, &info)?;
        let uverbs = classes::free_uverbs(tree);
        let changing = changing_files(device);
        let mut files = fixed_files(device);
        files.extend(function.files(&info));
        files.extend(changing.clone());
        let verbs = [("ibdev", name), ("dev", NO_DEVICE_NUMBER), ("abi_version", "1")];
        let verbs = verbs.map(|(path, line)| (path.to_owned(), line.to_owned())).into();

        let aside = tree.join("new-dir");
        unless_missing(fs::remove_dir_all(&aside))?;
        let [device_dir, verbs_dir] = dirs_below(&aside.join(function.address()), name, &uverbs);
        write_all(&device_dir, function, &files)?;
        write_all(&verbs_dir, function, &verbs)?;
        let former = tree.join(FORMER).join(info.id.0.to_string());
        let readings = counters::read(device, &Totals::default(), &[]);
        let counters = CounterFiles::create(&device_dir, former, &readings)?;
        fs::rename(aside, tree.join(function.bus_dir()))?;

        let directory = Self { tree: tree.to_owned(), info, function, uverbs, changing, counters };
        if let Err(error) = directory.list() {
            let _ = directory.remove();
            return Err(error);
        }
        Ok(directory)
    }

    fn list(&self) -> io::Result<()> {
        if self.info.link_layer == LinkLayer::InfiniBand {
            umad::add(&self.tree, &self.info)?;
        }
        self.function.list(&self.tree)?;
        classes::add(&self.tree, &self.info.name, &self.uverbs, self.dirs())
    }

    /// Lists the device in a tree two levels below its own, and gives its `uverbsN` there.
    pub fn link_into(&self, tree: &Path) -> io::Result<String> {
        let bus = self.function.bus_dir();
        symlink(Path::new("../../..").join(&bus), tree.join(&bus))?;
        let uverbs = classes::free_uverbs(tree);
        classes::add(tree, &self.info.name, &uverbs, self.dirs())?;
        Ok(uverbs)
    }

    /// Undoes [`Self::link_into`].
    pub fn unlink_from(&self, tree: &Path, uverbs: &str) -> io::Result<()> {
        classes::remove(tree, &self.info.name, uverbs)?;
        fs::remove_file(tree.join(self.function.bus_dir()))
    }

    /// The device's directory and its verbs directory, relative to the tree.
    fn dirs(&self) -> [PathBuf; 2] {
        dirs_below(&self.function.dir(), &self.info.name, &self.uverbs)
    }

    fn device_dir(&self) -> PathBuf {
        self.tree.join(&self.dirs()[0])
    }

    /// Rewrites the files that differ.
    pub fn update(&mut self, files: &Files) -> io::Result<()> {
        let dir = self.device_dir();
        let aside = self.tree.join("new-file");
        let is_new = |(path, line): &(&String, &String)| self.changing.get(*path) != Some(line);
        for (path, line) in files.iter().filter(is_new) {
            let path = dir.join(path);
            unless_missing(fs::remove_file(&aside))?;
            write(&aside, line)?;
            create_parent(&path)?;
            fs::rename(&aside, path)?;
        }
        for name in self.changing.keys().filter(|path| !files.contains_key(*path)) {
            let path = dir.join(name);
            unless_missing(fs::remove_file(&path))?;
            // A netdev's directory goes with the last of its files.
            if let Some(netdev) = path.parent().filter(|_| name.starts_with(NETDEVS)) {
                let _ = fs::remove_dir(netdev);
            }
        }
        self.changing.clone_from(files);
        Ok(())
    }

    pub fn update_counters(&mut self, readings: &[Reading]) -> io::Result<()> {
        self.counters.update(&self.device_dir(), readings)
    }

    pub fn remove(self) -> io::Result<()> {
        classes::remove(&self.tree, &self.info.name, &self.uverbs)?;
        self.function.unlist(&self.tree)?;
        discard(&self.tree.join(self.function.bus_dir()), &self.tree)?;
        if self.info.link_layer == LinkLayer::InfiniBand {
            umad::remove(&self.tree, &self.info)?;
        }
        self.counters.remove_former()
    }
}

fn dirs_below(function: &Path, name: &str, uverbs: &str) -> [PathBuf; 2] {
    [function.join("infiniband").join(name), function.join("infiniband_verbs").join(uverbs)]
}

/// Makes a directory with its `device` link, through which the function's files are written.
fn write_all(dir: &Path, function: Function, files: &Files) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    symlink(function.link(), dir.join("device"))?;
    // Most of the hundreds of files are alike, and a link costs far less than a file.
    let mut originals = HashMap::new();
    for (path, line) in files {
        let path = dir.join(path);
        if originals.get(line).is_none_or(|original| fs::hard_link(original, &path).is_err()) {
            write(&path, line)?;
            originals.insert(line, path);
        }
    }
    Ok(())
}
