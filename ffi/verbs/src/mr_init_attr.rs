//! The argument of `ibv_reg_mr_ex`, which came with rdma-core 59.

use std::ffi::{c_int, c_void};

/// A field counts only if `comp_mask` names it. Those that follow these are never read.
#[derive(Default)]
#[repr(C)]
pub struct MrInitAttr {
    pub length: usize,
    pub access: c_int,
    pub comp_mask: u64,
    pub iova: u64,
    pub addr: *mut c_void,
    pub fd: c_int,
    pub fd_offset: u64,
}

impl MrInitAttr {
    pub const IOVA: u64 = 1 << 0;
    pub const ADDR: u64 = 1 << 1;
    pub const FD: u64 = 1 << 2;
    pub const FD_OFFSET: u64 = 1 << 3;
}
