//! The verbs for device memory. Their checks are those of the kernel and of mlx5.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::IntoRawFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use nix::errno::Errno;
use uhca_engine::Error;
use uhca_engine::keys::Access;
use uhca_verbs::*;

use super::cmd_fd::Mark;
use super::context::Context;
use super::device_memory::{Charge, DeviceMemory, MAX_DM_SIZE};
use super::mr::{self, NewRegion};
use super::object::{Object, control, creation, refuse, require};
use super::ufile::RegionKind;
use crate::process::boundary::{self, uncancellable};
use crate::process::fork::Origin;

/// Each allocation starts a page.
const MAX_LOG_ALIGN: u32 = 12;

/// One of the `ibv_dm` for an allocation, which is its [`Ufile`](super::ufile::Ufile)'s.
struct Dm {
    handle: u32,
    token: Option<u64>,
    memory: Weak<DeviceMemory>,
    origin: Origin,
}

impl Object for Dm {
    type Public = ibv_dm;
}

fn publish(
    raw: *mut ibv_context,
    context: &Context,
    (handle, memory): (u32, Arc<DeviceMemory>),
) -> Result<*mut ibv_dm, Errno> {
    let public = ibv_dm {
        context: raw,
        memcpy_to_dm: Some(memcpy_to_dm),
        memcpy_from_dm: Some(memcpy_from_dm),
        comp_mask: IBV_DM_MASK_HANDLE,
        handle,
    };
    let memory = Arc::downgrade(&memory);
    let dm = Dm { handle, token: context.ufile.token, memory, origin: Origin::here() };
    Dm::create(|_| Ok((public, dm)))
}

/// Leaves a mark for other processes, if the context can be imported at all.
fn mark(context: &Context, mark: Mark) -> Result<(), Errno> {
    if context.ufile.token.is_none() {
        return Ok(());
    }
    context.cmd_fd().mark(mark).map_err(|errno| {
        log::warn!("ENOMEM: cannot lock cmd_fd: {errno}");
        Errno::ENOMEM
    })
}

/// The allocation with this handle, whichever process has made it.
fn find(context: &Context, handle: u32) -> Result<Arc<DeviceMemory>, Errno> {
    let ufile = &context.ufile;
    let marks = ufile.marks(context.cmd_fd());
    let is_allocated = marks.as_ref().map(|marks| marks.contains(&Mark::Dm(handle)));
    if is_allocated == Some(false) {
        ufile.dms.remove(handle);
    }
    if let Some(memory) = ufile.dms.get(handle) {
        return Ok(memory);
    }
    let (Some(marks), Some(token), Some(true)) = (marks, ufile.token, is_allocated) else {
        log::warn!("ENOENT: the context has no device memory with handle {handle}");
        return Err(Errno::ENOENT);
    };
    let file = marks.into_iter().find_map(|mark| match mark {
        Mark::Holder(pid) => DeviceMemory::find_in(pid, token, handle),
        _ => None,
    });
    let file = file.ok_or_else(|| {
        refuse(Error::Unsupported(
            "no process that has this device memory is left, or /proc does not show its files",
        ))
    })?;
    mark(context, Mark::Holder(std::process::id()))?;
    let memory = Arc::new(DeviceMemory::map(file, None)?);
    ufile.dms.add(|| Ok((handle, memory))).map(|(_, memory)| memory)
}

pub unsafe extern "C" fn alloc_dm(
    raw: *mut ibv_context,
    attr: *mut ibv_alloc_dm_attr,
) -> *mut ibv_dm {
    static NEXT_NUMBER: AtomicU32 = AtomicU32::new(1);
    creation(|| {
        // SAFETY: the program passes an open context and its attributes.
        let (context, attr) = unsafe { (Context::from_raw(raw), *attr) };
        context.check_usable()?;
        require(attr.comp_mask == 0, "unknown comp_mask")?;
        require(matches!(attr.length, 1..=MAX_DM_SIZE), "the length is 0 or above max_dm_size")?;
        require(attr.log_align_req <= MAX_LOG_ALIGN, "log_align_req is above 12")?;
        let ufile = &context.ufile;
        let allocated = ufile.dms.add(|| {
            let charge = Charge::new(context.id(), context.device.guid, attr.length)?;
            let handle = ufile.handle(NEXT_NUMBER.fetch_add(1, Ordering::Relaxed));
            let token = ufile.token.unwrap_or_default();
            let memory = DeviceMemory::allocate(token, handle, attr.length, charge)?;
            mark(context, Mark::Holder(std::process::id()))?;
            mark(context, Mark::Dm(handle))?;
            Ok((handle, Arc::new(memory)))
        });
        publish(raw, context, allocated?)
    })
}

pub unsafe extern "C" fn free_dm(raw: *mut ibv_dm) -> c_int {
    const BUSY: &str = "the device memory still has regions";
    control(|| {
        // SAFETY: the program passes live device memory of an open context.
        let (context, dm) =
            unsafe { (Context::without_reopening((*raw).context), Dm::from_raw(raw)) };
        if !dm.origin.is_inherited() {
            find(context, dm.handle)?.users.check_none(BUSY)?;
            let marks = context.ufile.marks(context.cmd_fd()).unwrap_or_default();
            if marks
                .iter()
                .any(|it| matches!(*it, Mark::DmRegion { dm: of, .. } if of == dm.handle))
            {
                return Err(refuse(Error::Busy(BUSY)));
            }
            context.cmd_fd().unmark(Mark::Dm(dm.handle));
            context.ufile.dms.remove(dm.handle);
        }
        // SAFETY: the program gives it up.
        unsafe { Dm::free(raw) };
        Ok(())
    })
}

pub unsafe extern "C" fn import_dm(raw: *mut ibv_context, handle: u32) -> *mut ibv_dm {
    creation(|| {
        // SAFETY: libibverbs passes an open context.
        let context = unsafe { Context::from_raw(raw) };
        context.check_usable()?;
        publish(raw, context, (handle, find(context, handle)?))
    })
}

pub unsafe extern "C" fn unimport_dm(raw: *mut ibv_dm) {
    control(|| {
        // SAFETY: libibverbs passes live device memory of an open context.
        let (context, dm) =
            unsafe { (Context::without_reopening((*raw).context), Dm::from_raw(raw)) };
        let is_freed = |marks: Vec<Mark>| !marks.contains(&Mark::Dm(dm.handle));
        // Nothing else tells this process that another has freed it.
        if !dm.origin.is_inherited() && context.ufile.marks(context.cmd_fd()).is_some_and(is_freed)
        {
            context.ufile.dms.remove(dm.handle);
        }
        // SAFETY: the program gives it up.
        unsafe { Dm::free(raw) };
        Ok(())
    });
}

/// Gives the memfd, which `mmap` and `ibv_reg_dmabuf_mr` take as they would a dma-buf.
pub unsafe extern "C" fn dm_export_dmabuf_fd(raw: *mut ibv_dm) -> c_int {
    let export = || {
        // SAFETY: libibverbs passes live device memory of an open context.
        let (context, dm) = unsafe { (Context::from_raw((*raw).context), Dm::from_raw(raw)) };
        context.check_usable()?;
        find(context, dm.handle)?.export().map(IntoRawFd::into_raw_fd)
    };
    boundary::guard(|| uncancellable(export)).unwrap_or(-1)
}

/// Runs `copy` on the words of a range.
///
/// # Safety
/// `raw` must be live.
unsafe fn access(
    raw: *mut ibv_dm,
    offset: u64,
    len: usize,
    copy: impl FnOnce(&[AtomicU32]),
) -> c_int {
    control(|| {
        // SAFETY: the caller promises that it is live.
        let memory = unsafe { Dm::from_raw(raw) }.memory.upgrade();
        let memory = memory.ok_or_else(|| refuse(Error::Invalid("the device memory is freed")))?;
        let offset = offset as usize;
        if offset.checked_add(len).is_none_or(|end| end > memory.len()) {
            log::warn!("EFAULT: {len} bytes at {offset} exceed {} of device memory", memory.len());
            return Err(Errno::EFAULT);
        }
        require((offset | len).is_multiple_of(4), "the offset or length is no multiple of 4")?;
        copy(&memory.words()[offset / 4..][..len / 4]);
        Ok(())
    })
}

pub unsafe extern "C" fn memcpy_to_dm(
    raw: *mut ibv_dm,
    offset: u64,
    from: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the program passes live device memory, and `len` bytes to read.
    unsafe {
        access(raw, offset, len, |words| {
            for (index, word) in words.iter().enumerate() {
                word.store(from.cast::<u32>().add(index).read_unaligned(), Ordering::Release);
            }
        })
    }
}

pub unsafe extern "C" fn memcpy_from_dm(
    to: *mut c_void,
    raw: *mut ibv_dm,
    offset: u64,
    len: usize,
) -> c_int {
    // SAFETY: the program passes live device memory, and `len` bytes to write.
    unsafe {
        access(raw, offset, len, |words| {
            for (index, word) in words.iter().enumerate() {
                to.cast::<u32>().add(index).write_unaligned(word.load(Ordering::Acquire));
            }
        })
    }
}

pub unsafe extern "C" fn reg_dm_mr(
    pd: *mut ibv_pd,
    raw: *mut ibv_dm,
    offset: u64,
    len: usize,
    flags: c_uint,
) -> *mut verbs_mr {
    creation(|| {
        // SAFETY: the program passes a live PD of an open context, and live device memory.
        let (context, dm) = unsafe { (Context::from_raw((*pd).context), Dm::from_raw(raw)) };
        context.check_usable()?;
        require(dm.token == context.ufile.token, "the device memory is of another context")?;
        let known = mr::COMMON_RIGHTS | IBV_ACCESS_ZERO_BASED | IB_UVERBS_ACCESS_OPTIONAL_RANGE;
        require(flags & !known == 0, "device memory does not take those access flags")?;
        let access = mr::access_of(flags as c_int)?;
        require(access.contains(Access::ZERO_BASED), "IBV_ACCESS_ZERO_BASED is missing")?;
        let device_memory = find(context, dm.handle)?;
        // SAFETY: the registration keeps the device memory.
        let whole = unsafe { device_memory.registered() }.memory();
        let memory = whole.get(offset as usize, len).and_then(|part| part.as_registered());
        let outside = || refuse(Error::Invalid("the range does not lie inside the device memory"));
        let region = NewRegion {
            kind: RegionKind::Dm(dm.handle),
            memory: memory.ok_or_else(outside)?,
            registration: Some(Box::new((device_memory.users.clone(), device_memory))),
            iova: 0,
            access,
        };
        // SAFETY: the PD is live, and the region new.
        unsafe {
            let mr = mr::register(pd, region, flags as c_int)?;
            let index = (*mr).ibv_mr.lkey >> 8;
            let marked = mark(context, Mark::DmRegion { dm: dm.handle, index });
            marked.map(|()| mr).inspect_err(|_| _ = mr::dereg_mr(mr))
        }
    })
}
