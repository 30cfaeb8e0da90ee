//! XRC domains.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fs::OpenOptions;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, Weak};

use nix::errno::Errno;
use uhca_control::xrc::Inode;
use uhca_verbs::*;

use super::context::Context;
use super::object::{Object, Users, check_own, control, creation, require, support};
use crate::process::boundary::errno_of;
use crate::process::fork::{self, Origin, lock};
use crate::runtime::xrc::{Device, OpenDomain};

pub struct Xrcd {
    /// The context owns the domain, so that closing the context closes it.
    domain: Weak<OpenDomain>,
    pub users: Users,
    origin: Origin,
}

impl Object for Xrcd {
    type Public = ibv_xrcd;
}

impl Xrcd {
    /// Gives the domain for a new object of `context`.
    ///
    /// # Safety
    /// `raw` must be null, or live for `'a`.
    pub unsafe fn of<'a>(
        raw: *mut ibv_xrcd,
        context: *mut ibv_context,
    ) -> Result<(&'a Self, Arc<OpenDomain>), Errno> {
        // SAFETY: the caller promises that one that is not null is live. One of this context is one
        // of this provider's.
        let xrcd = unsafe {
            let is_own = !raw.is_null() && (*raw).context == context;
            require(is_own, "that needs an XRC domain of the same context")?;
            Self::from_raw(raw)
        };
        check_own(xrcd.origin)?;
        Ok((xrcd, xrcd.domain.upgrade().ok_or(Errno::EINVAL)?))
    }
}

pub fn check_supported(context: &Context) -> Result<(), Errno> {
    support(context.capabilities.has_xrc, "the device's driver does not support XRC")
}

/// Gives the inode behind `fd`, and a descriptor that keeps its number from going to another file.
fn pin_inode(fd: c_int) -> Result<(Inode, OwnedFd), Errno> {
    let inode = fork::identity(fd).ok_or(Errno::EBADF)?;
    // A duplicate would keep the program's `flock`, and lift its record locks when it is closed.
    let path = format!("/proc/thread-self/fd/{fd}");
    let pin = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path);
    // SAFETY: the descriptor has just been found open, and the program lends it for the call.
    let duplicate = |_| unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned();
    Ok((inode, pin.map(OwnedFd::from).or_else(duplicate).map_err(|error| errno_of(&error))?))
}

pub unsafe extern "C" fn open_xrcd(
    raw_context: *mut ibv_context,
    attr: *mut ibv_xrcd_init_attr,
) -> *mut ibv_xrcd {
    creation(|| {
        // SAFETY: the program passes an open context and its attributes.
        let (context, attr) = unsafe { (Context::from_raw(raw_context), &*attr) };
        check_supported(context)?;
        let needed = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        support(attr.comp_mask & !needed == 0, "comp_mask names an unknown attribute")?;
        require(attr.comp_mask == needed, "an XRC domain needs fd and oflags in comp_mask")?;
        let owned = context.data_path()?;
        let (inode, pin) = (attr.fd != -1).then(|| pin_inode(attr.fd)).transpose()?.unzip();
        let page = context.page.clone();
        let device = Device { id: context.device.id, ports: context.device.ports, page };
        let domain = Arc::new(OpenDomain::open(owned.adapter, device, inode, attr.oflags)?);
        Xrcd::create(|address| {
            let users = Users::default();
            let xrcd = Xrcd { domain: Arc::downgrade(&domain), users, origin: Origin::here() };
            lock(&owned.xrc).domains.insert(address, (domain, pin));
            Ok((ibv_xrcd { context: raw_context }, xrcd))
        })
    })
}

pub unsafe extern "C" fn close_xrcd(raw: *mut ibv_xrcd) -> c_int {
    // SAFETY: the program passes a live domain of an open context, which it gives up.
    control(|| unsafe {
        let xrcd = Xrcd::from_raw(raw);
        xrcd.users.check_none("the XRC domain still has a QP or an SRQ")?;
        if !xrcd.origin.is_inherited() {
            let owned = Context::without_reopening((*raw).context).owned()?;
            let domain = lock(&owned.xrc).domains.remove(&(raw.addr() as u64));
            drop(domain);
        }
        Xrcd::free(raw);
        Ok(())
    })
}
