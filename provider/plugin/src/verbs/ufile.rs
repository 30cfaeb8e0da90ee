//! What all contexts on one `cmd_fd` have in common: the objects that can be imported by handle.
//!
//! The kernel calls this a ufile. Here each process that uses the file has a [`Ufile`] of its own, and
//! they know of each other only by the file's [marks](super::cmd_fd).

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use uhca_control::message::ContextId;
use uhca_engine::keys::ProtectionDomain;
use uhca_ipc::location;
use uhca_pages::device::DeviceInfo;

use super::census::Entry;
use super::cmd_fd::{CmdFd, Mark};
use super::device_memory::DeviceMemory;
use super::object::{Users, make_room, require};
use crate::process::fork::{Origin, lock};

/// A protection domain, which any number of `ibv_pd` may stand for.
pub struct Domain {
    pub id: ProtectionDomain,
    pub users: Users,
    pub origin: Origin,
    is_deallocated: AtomicBool,
    /// A parent domain is no object of the device, and has none.
    entry: Mutex<Option<Entry>>,
}

impl Domain {
    pub fn new(id: ProtectionDomain, users: Users, entry: Option<Entry>) -> Arc<Self> {
        let (origin, entry) = (Origin::here(), entry.into());
        Arc::new(Self { id, users, origin, is_deallocated: false.into(), entry })
    }

    /// Fails if the domain was deallocated through another `ibv_pd`.
    pub fn check_allocated(&self) -> Result<(), Errno> {
        let is_allocated = !self.is_deallocated.load(Ordering::Relaxed);
        require(is_allocated, "the protection domain has been deallocated")
    }

    pub fn deallocate(&self) {
        self.is_deallocated.store(true, Ordering::Relaxed);
        lock(&self.entry).take();
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RegionKind {
    /// It lies in the program's own memory.
    User,
    Dmabuf,
    /// It lies in the device memory with this handle.
    Dm(u32),
    Null,
}

/// A region, which any number of `ibv_mr` may stand for.
pub struct RegionEntry {
    pub key: u32,
    pub kind: RegionKind,
    pub origin: Origin,
    /// The context that has registered it, and holds its key.
    pub context: ContextId,
    /// Its hold on its PD, until it is deregistered.
    pub pd: Mutex<Option<Users>>,
}

/// The objects of one kind, by their handles.
pub struct Handles<T>(Mutex<HashMap<u32, Arc<T>>>);

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Handles<T> {
    /// Notes the object that `make` gives with its handle. Once that is made, nothing can fail.
    pub fn add(
        &self,
        make: impl FnOnce() -> Result<(u32, Arc<T>), Errno>,
    ) -> Result<(u32, Arc<T>), Errno> {
        make_room(&mut lock(&self.0))?;
        let (handle, object) = make()?;
        lock(&self.0).insert(handle, object.clone());
        Ok((handle, object))
    }

    pub fn get(&self, handle: u32) -> Option<Arc<T>> {
        lock(&self.0).get(&handle).cloned()
    }

    pub fn remove(&self, handle: u32) -> Option<Arc<T>> {
        lock(&self.0).remove(&handle)
    }

    pub fn count(&self, test: impl Fn(&T) -> bool) -> u64 {
        lock(&self.0).values().filter(|object| test(object)).count() as u64
    }
}

#[derive(Default)]
pub struct Ufile {
    /// There is none if the file could not be marked. It cannot be imported then.
    pub token: Option<u64>,
    /// The handles count from here, which keeps them apart from those of the file's other users.
    first_handle: u32,
    pub pds: Handles<Domain>,
    pub mrs: Handles<RegionEntry>,
    pub dms: Handles<DeviceMemory>,
}

/// Tells a device from the others, also from those of other daemons.
pub fn device_tag(device: &DeviceInfo) -> u32 {
    let dir = location::provider_dir().and_then(|dir| dir.metadata().ok());
    let daemon = dir.map(|dir| (dir.dev(), dir.ino()));
    crc32fast::hash(format!("{daemon:?} {} {}", device.name, device.guid).as_bytes())
}

impl Ufile {
    /// Marks a file that has just been opened.
    pub fn open(fd: CmdFd, device: &DeviceInfo) -> Arc<Self> {
        let token = uhca_sys::random() % Mark::VALUES;
        let marked = fd.mark(Mark::Device(device_tag(device))).and(fd.mark(Mark::Token(token)));
        let marked = marked.inspect_err(|errno| log::info!("cannot lock cmd_fd: {errno}"));
        Arc::new(Self { token: marked.ok().map(|()| token), ..Self::default() })
    }

    /// Takes up a file on which this process has no context of its own.
    pub fn join(fd: CmdFd, token: Option<u64>) -> Arc<Self> {
        let token = token.filter(|_| fd.mark(Mark::Shared).is_ok());
        let first_handle = 1 << 31 | uhca_sys::random() as u32 >> 2;
        Arc::new(Self { token, first_handle, ..Self::default() })
    }

    /// The handle of the object that has this number among those of its kind.
    pub fn handle(&self, number: u32) -> u32 {
        self.first_handle.wrapping_add(number)
    }

    /// The file's marks, if it has any and they can be read.
    pub fn marks(&self, fd: CmdFd) -> Option<Vec<Mark>> {
        let token = Mark::Token(self.token?);
        fd.marks().ok().filter(|marks| marks.contains(&token))
    }

    /// The error for the import of a PD or MR that this process does not have.
    pub fn refuse_import(&self, fd: CmdFd, kind: &str, handle: u32) -> Errno {
        if !self.marks(fd).is_some_and(|marks| marks.contains(&Mark::Shared)) {
            log::warn!("ENOENT: the context has no {kind} with handle {handle}");
            return Errno::ENOENT;
        }
        log::warn!(
            "EOPNOTSUPP: {kind} {handle} is not this process's. Keys hold only in the process that \
             made them, while it has the context open, so only device memory can come from another"
        );
        Errno::EOPNOTSUPP
    }
}
