//! The devices that this program sees, and the provider that claims them from libibverbs.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::{Mode, stat};
use uhca_control::failure::Call;
use uhca_ipc::location;
use uhca_pages::device::DeviceInfo;
use uhca_verbs::*;

use super::numa;
use crate::client::{self, Session};
use crate::process::boundary::{self, uncancellable};
use crate::process::fork::Global;
use crate::shim::visible::{select, wanted};
use crate::verbs::cmd_fd::{CmdFd, Mark};
use crate::verbs::library::Libibverbs;
use crate::verbs::ufile::{self, Ufile};
use crate::verbs::{self, context, notices};

/// Our devices' netlink indexes start far above any that the kernel reaches.
const FIRST_INDEX: u32 = 0x7f00_0000;

/// The visible devices of the last listing.
static LISTED: Global<Vec<DeviceInfo>> = Global::new(Vec::new());
/// The names of all devices ever listed: a program may open one from an earlier list.
static NAMES: Global<Vec<String>> = Global::new(Vec::new());

#[repr(C)]
struct Device {
    verbs: verbs_device,
    info: DeviceInfo,
}

/// Asks the daemon for its devices, and returns those that the program sees, in order.
pub fn refresh() -> Vec<DeviceInfo> {
    let wanted = wanted();
    let all = Session::current().and_then(|session| {
        let mut all = session.devices()?;
        if wanted.is_none() {
            numa::near_first(&session, &mut all);
        }
        Ok(all)
    });
    let all = all.map_err(client::report).unwrap_or_default();
    let visible = select(&all, wanted.as_deref());
    LISTED.with(|listed| listed.clone_from(&visible));
    NAMES.with(|names| {
        names.extend(visible.iter().map(|device| device.name.clone()));
        names.sort();
        names.dedup();
    });
    visible
}

pub fn index(device: &DeviceInfo) -> u32 {
    FIRST_INDEX | device.id.0 & 0xff_ffff
}

/// Whether a netlink index is of the range that [`index`] gives.
pub fn is_index(index: u32) -> bool {
    index & !0xff_ffff == FIRST_INDEX
}

/// Whether `path` is where the device node of one of our devices would be.
pub fn is_node(path: &CStr) -> bool {
    let name = path.to_bytes().strip_prefix(b"/dev/infiniband/");
    // The kernel's nodes are never ours, whatever a device has been called.
    name.filter(|name| !name.starts_with(b"uverbs"))
        .is_some_and(|name| NAMES.with(|names| names.iter().any(|ours| ours.as_bytes() == name)))
}

/// The character device that is opened in place of the node of one of our devices.
pub fn stand_in_node() -> &'static CStr {
    // A command written to /dev/full fails, where /dev/null would let it seem to succeed.
    if stat(c"/dev/full").is_ok() { c"/dev/full" } else { c"/dev/null" }
}

/// The provider as one copy of libibverbs knows it. Each device leads back here by its `ops`.
#[repr(C)]
struct Provider {
    ops: verbs_device_ops,
    library: Libibverbs,
}

pub fn register(library: Libibverbs) {
    let ops = verbs_device_ops {
        name: c"uhca".as_ptr(),
        match_min_abi_version: 0,
        match_max_abi_version: u32::MAX,
        match_table: &verbs_match_ent::SENTINEL,
        static_providers: std::ptr::null(),
        match_device,
        alloc_context,
        import_context: Some(import_context),
        alloc_device,
        uninit_device,
    };
    let register = library.register_driver;
    // SAFETY: the ops are never freed.
    unsafe { register(Box::into_raw(Box::new(Provider { ops, library })).cast()) };
}

/// Our device that libibverbs has found, in our netlink replies or in the daemon's sysfs tree.
fn identify(found: &verbs_sysfs_dev) -> Option<DeviceInfo> {
    let is_named = |field: &[c_char], device: &DeviceInfo| {
        field.iter().map(|&byte| byte as u8).take_while(|&byte| byte != 0).eq(device.name.bytes())
    };
    let is_it = |device: &&DeviceInfo| {
        // A kernel device differs from ours in that its node is not named after it.
        is_named(&found.ibdev_name, device) && is_named(&found.sysfs_name, device)
    };
    LISTED.with(|listed| listed.iter().find(is_it).cloned())
}

unsafe extern "C" fn match_device(found: *mut verbs_sysfs_dev) -> bool {
    // SAFETY: libibverbs passes a device that it has found, and holds its lock.
    let found = unsafe { &*found };
    boundary::guard(|| {
        // Devices that come from sysfs were not preceded by a listing of ours.
        if found.ibdev_idx == -1 {
            uncancellable(refresh);
        }
        Ok(identify(found).is_some())
    })
    .unwrap_or(false)
}

unsafe extern "C" fn alloc_device(found: *mut verbs_sysfs_dev) -> *mut verbs_device {
    // SAFETY: libibverbs passes a device that it has found, and holds its lock.
    let found = unsafe { &mut *found };
    boundary::pointer(|| {
        let info = identify(found).ok_or(Errno::ENODEV)?;
        // libibverbs reads P_Keys from files below this path.
        let path = uncancellable(|| sysfs_path(&info, found.ibdev_path.len()))?;
        found.ibdev_path.fill(0);
        for (slot, &byte) in found.ibdev_path.iter_mut().zip(path.as_os_str().as_bytes()) {
            *slot = byte as c_char;
        }
        // ibv_import_device finds a device by the number of its node.
        found.sysfs_cdev = stat(stand_in_node()).map_or(0, |node| node.st_rdev);
        Ok(Box::into_raw(Box::new(Device { verbs: verbs_device::default(), info })).cast())
    })
}

/// The device's directory in the daemon's sysfs tree, by a path of fewer than `room` bytes.
fn sysfs_path(device: &DeviceInfo, room: usize) -> Result<PathBuf, Errno> {
    let session = Session::current().map_err(client::report)?;
    let dir = std::path::absolute(session.dir()).map_err(|error| boundary::errno_of(&error))?;
    let mut tree = String::new();
    if device.is_of_fabric() {
        tree = session.hcas().map_err(client::report)?.ok_or(Errno::ENODEV)?.tree;
    }
    let below =
        |dir: &Path| location::sysfs_device(&location::sysfs_root(dir).join(&tree), &device.name);
    let path = below(&dir);
    if path.as_os_str().len() < room {
        return Ok(path);
    }
    // It stays open for good, since programs copy the path.
    let dir = open(&dir, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?.into_raw_fd();
    Ok(below(format!("/proc/self/fd/{dir}").as_ref()))
}

unsafe extern "C" fn uninit_device(device: *mut verbs_device) {
    // SAFETY: `alloc_device` made it, and the last reference has gone.
    drop(unsafe { Box::from_raw(device.cast::<Device>()) });
}

/// # Safety
/// `device` must come from [`alloc_device`], and live for `'a`.
unsafe fn parts<'a>(device: *mut ibv_device) -> (&'static Libibverbs, &'a DeviceInfo) {
    let own = device.cast::<Device>();
    // SAFETY: the caller promises a live device of ours. Its provider is never freed.
    unsafe { (&(*(*own).verbs.ops.cast::<Provider>()).library, &(*own).info) }
}

unsafe extern "C" fn alloc_context(
    device: *mut ibv_device,
    cmd_fd: c_int,
    _private: *mut c_void,
) -> *mut verbs_context {
    boundary::pointer(|| {
        // SAFETY: libibverbs passes a device from `alloc_device`, and hands over an open fd.
        uncancellable(|| unsafe {
            let (library, info) = parts(device);
            let file = OwnedFd::from_raw_fd(cmd_fd);
            verbs::failing::check_on(&info.name, Call::OpenDevice)?;
            let ufile = Ufile::open(CmdFd(cmd_fd), info);
            context::open(library, device, info, file, ufile, &verbs::ops(), notices::subscribe)
        })
    })
}

/// All our devices have the same node, so libibverbs passes the first, whichever the file is of.
unsafe extern "C" fn import_context(first: *mut ibv_device, cmd_fd: c_int) -> *mut verbs_context {
    boundary::pointer(|| {
        // SAFETY: libibverbs passes a device from `alloc_device`. The list keeps its devices live,
        // and ends with null.
        uncancellable(|| unsafe {
            let (library, _) = parts(first);
            let list = (library.get_device_list)(std::ptr::null_mut());
            if list.is_null() {
                return Err(Errno::last());
            }
            let all = (0..).map(|index| *list.add(index)).take_while(|device| !device.is_null());
            let ops = |device: *mut ibv_device| (*device.cast::<verbs_device>()).ops;
            let imported = import(all.filter(|&device| ops(device) == ops(first)), CmdFd(cmd_fd));
            (library.free_device_list)(list);
            imported
        })
    })
}

/// A descriptor that is refused for what it is stays the program's.
///
/// # Safety
/// The devices must come from [`alloc_device`] and be live, and `cmd_fd` must be open.
unsafe fn import(
    mut devices: impl Iterator<Item = *mut ibv_device>,
    cmd_fd: CmdFd,
) -> Result<*mut verbs_context, Errno> {
    let refuse = |errno: Errno, reason: &str| {
        log::warn!("{errno:?}: cannot import descriptor {}: {reason}", cmd_fd.0);
        errno
    };
    let marks = cmd_fd.marks().map_err(|error| match boundary::errno_of(&error) {
        Errno::ENOENT => refuse(Errno::EOPNOTSUPP, "that needs /proc"),
        errno => errno,
    })?;
    let token = marks.iter().find_map(|mark| match mark {
        Mark::Token(token) => Some(*token),
        _ => None,
    });
    let token =
        token.ok_or_else(|| refuse(Errno::EINVAL, "it is no copy of a context's cmd_fd"))?;
    // SAFETY: the caller promises live devices of ours, and an open fd, which passes to the context.
    unsafe {
        let device =
            devices.find(|&it| marks.contains(&Mark::Device(ufile::device_tag(parts(it).1))));
        let device =
            device.ok_or_else(|| refuse(Errno::ENODEV, "its device is not listed here"))?;
        let (library, info) = parts(device);
        verbs::failing::check_on(&info.name, Call::ImportDevice)?;
        let ufile = context::ufile_for_import(cmd_fd, token)?;
        let file = OwnedFd::from_raw_fd(cmd_fd.0);
        context::open(library, device, info, file, ufile, &verbs::ops(), notices::subscribe)
    }
}
