//! One allocation of device memory: a sealed memfd, which other processes find by its name.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, IntoRawFd, OwnedFd};
use std::sync::atomic::AtomicU32;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::fstat;
use nix::unistd::ftruncate;
use uhca_control::message::ContextId;
use uhca_hal::Registered;
use uhca_hal::memory::FileMapping;
use uhca_hal::memory::pin::Shareable;
use uhca_pages::shared::{Page, is_sealed_memory};

use super::object::Users;
use crate::process::boundary::errno_of;
use crate::process::fork::{Global, Origin};

/// A process can allocate so much on each device.
pub const MAX_DM_SIZE: usize = 256 * 1024;
/// As on mlx5, each allocation takes whole blocks of this size.
const BLOCK: usize = 64;

/// The bytes that are allocated, by the GUID of their device.
static ALLOCATED: Global<BTreeMap<u64, usize>> = Global::new(BTreeMap::new());

/// Part of a device's [`MAX_DM_SIZE`], until this is dropped.
pub struct Charge {
    context: ContextId,
    guid: u64,
    bytes: usize,
}

impl Charge {
    pub fn new(context: ContextId, guid: u64, len: usize) -> Result<Self, Errno> {
        let bytes = len.next_multiple_of(BLOCK);
        let taken = ALLOCATED.with(|all| {
            let allocated = all.entry(guid).or_default();
            if bytes > MAX_DM_SIZE - *allocated {
                return Err(MAX_DM_SIZE - *allocated);
            }
            *allocated += bytes;
            Ok(())
        });
        if let Err(left) = taken {
            log::warn!("ENOMEM: only {left} of {MAX_DM_SIZE} bytes of device memory are free");
            return Err(Errno::ENOMEM);
        }
        Ok(Self { context, guid, bytes })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        ALLOCATED.with(|all| *all.entry(self.guid).or_default() -= self.bytes);
    }
}

pub struct DeviceMemory {
    /// Each region of this process keeps a clone.
    pub users: Users,
    _shareable: Shareable,
    mapping: FileMapping,
    file: Option<OwnedFd>,
    origin: Origin,
    /// Another process's allocation has none.
    charge: Option<Charge>,
}

fn name(token: u64, handle: u32) -> String {
    format!("uhca-dm-{token:x}-{handle}")
}

impl DeviceMemory {
    /// Allocates zeros, for this handle of the `cmd_fd` with this token.
    pub fn allocate(token: u64, handle: u32, len: usize, charge: Charge) -> Result<Self, Errno> {
        Page::check_size_limit(len.div_ceil(8)).map_err(|reason| {
            log::warn!("ENOMEM: {reason}");
            Errno::ENOMEM
        })?;
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = memfd_create(name(token, handle).as_str(), flags)?;
        ftruncate(&file, len as libc::off_t)?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
        Self::map(file, Some(charge))
    }

    /// Opens what another process has open. That needs the right to list its files.
    pub fn find_in(pid: u32, token: u64, handle: u32) -> Option<OwnedFd> {
        let wanted = format!("/memfd:{} (deleted)", name(token, handle));
        let is_it = |path: &std::path::Path| fs::read_link(path).is_ok_and(|it| it == *wanted);
        let paths = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten().map(|it| it.path());
        paths.filter(|path| is_it(path)).find_map(|path| {
            let file = File::options().read(true).write(true).open(&path).ok()?;
            // The number may have passed to another file meanwhile.
            (is_it(&path) && is_sealed_memory(file.as_fd())).then(|| file.into())
        })
    }

    pub fn map(file: OwnedFd, charge: Option<Charge>) -> Result<Self, Errno> {
        let mapping = FileMapping::new(file.as_fd(), 0, fstat(&file)?.st_size as usize, true)?;
        // SAFETY: the fields are dropped in their order.
        let _shareable = Shareable::new(unsafe { mapping.registered() }.memory(), file.as_fd())?;
        let origin = Origin::here();
        Ok(Self { users: Users::default(), _shareable, mapping, file: Some(file), origin, charge })
    }

    pub fn was_allocated_by(&self, context: ContextId) -> bool {
        self.charge.as_ref().is_some_and(|charge| charge.context == context)
    }

    /// # Safety
    /// The result must not be used once this is dropped.
    pub unsafe fn registered(&self) -> Registered {
        // SAFETY: the caller keeps this, and so the mapping.
        unsafe { self.mapping.registered() }
    }

    pub fn len(&self) -> usize {
        // SAFETY: it is used only now.
        unsafe { self.registered() }.memory().len()
    }

    /// The whole words of the memory.
    pub fn words(&self) -> &[AtomicU32] {
        // SAFETY: the mapping is page-aligned, lives as long as `self` and lies inside a file that
        // cannot shrink. Any bits make a valid atomic, and others may change one at any time.
        unsafe {
            let start = std::ptr::with_exposed_provenance(self.registered().memory().address());
            std::slice::from_raw_parts(start, self.len() / 4)
        }
    }

    pub fn export(&self) -> Result<OwnedFd, Errno> {
        self.file.as_ref().ok_or(Errno::EBADF)?.try_clone().map_err(|error| errno_of(&error))
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // In a forked child the number may be the program's by now.
        if self.origin.is_inherited() {
            let _ = self.file.take().map(IntoRawFd::into_raw_fd);
        }
    }
}
