//! Regions on a dma-buf, or on any other descriptor that can be mapped.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use nix::errno::Errno;
use uhca_engine::keys::Access;
use uhca_hal::memory::FileMapping;
use uhca_hal::memory::pin::page_size;
use uhca_verbs::*;

use super::context::Context;
use super::mr::{self, NewRegion};
use super::object::{creation, require, support};
use super::ufile::RegionKind;

pub unsafe extern "C" fn reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    len: usize,
    iova: u64,
    fd: c_int,
    flags: c_int,
) -> *mut verbs_mr {
    creation(|| {
        // SAFETY: libibverbs passes a live PD of an open context.
        let context = unsafe { Context::from_raw((*pd).context) };
        context.check_usable()?;
        require(
            (iova ^ offset).is_multiple_of(page_size() as u64),
            "the iova and the offset lie at different offsets in their pages",
        )?;
        let known = mr::COMMON_RIGHTS | IBV_ACCESS_RELAXED_ORDERING;
        require(flags as u32 & !known == 0, "a dma-buf does not take those access flags")?;
        let access = mr::access_of(flags)?;
        require(len as u64 <= context.capabilities.max_mr_size, "the range is above max_mr_size")?;
        if fd < 0 {
            log::warn!("EBADF: the descriptor is negative");
            return Err(Errno::EBADF);
        }
        // SAFETY: the number is not -1, and the calls on it only fail if it is not open.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        let mapping = FileMapping::new(fd, offset, len, access.contains(Access::LOCAL_WRITE))?;
        // SAFETY: the registration keeps the mapping.
        let memory = unsafe { mapping.registered() };
        let registration = Some(Box::new(mapping) as _);
        let region = NewRegion { kind: RegionKind::Dmabuf, memory, registration, iova, access };
        // SAFETY: the PD is live.
        unsafe { mr::register(pd, region, flags) }
    })
}

/// Registers by descriptor or by address, as the mask says.
pub unsafe extern "C" fn reg_mr_ex(pd: *mut ibv_pd, attr: *mut MrInitAttr) -> *mut verbs_mr {
    const BY_FD: u64 = MrInitAttr::FD | MrInitAttr::FD_OFFSET | MrInitAttr::IOVA;
    // SAFETY: libibverbs passes a live PD, and attributes with the fields that their mask names.
    creation(|| unsafe {
        let mask = (*attr).comp_mask;
        support(mask & !(BY_FD | MrInitAttr::ADDR) == 0, "a DMA handle, or unknown comp_mask")?;
        let (len, access) = ((*attr).length, (*attr).access);
        let raw = if mask == BY_FD {
            reg_dmabuf_mr(pd, (*attr).fd_offset, len, (*attr).iova, (*attr).fd, access)
        } else {
            require(
                mask & !MrInitAttr::IOVA == MrInitAttr::ADDR,
                "comp_mask must name either addr, or fd with fd_offset and iova",
            )?;
            let address = (*attr).addr;
            let has_iova = mask & MrInitAttr::IOVA != 0;
            let iova = if has_iova { (*attr).iova } else { address.addr() as u64 };
            mr::reg_mr(pd, address, len, iova, access)
        };
        if raw.is_null() { Err(Errno::last()) } else { Ok(raw) }
    })
}
