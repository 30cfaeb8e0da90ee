//! The provider's side of libibverbs. Distributions do not ship its header, so these are written
//! by hand. They are the same in rdma-core 39 to 65.

use std::ffi::{c_char, c_int, c_long, c_uint, c_void};

use crate::{ibv_context, ibv_device, ibv_mr, ibv_node_type};

/// Opaque, because it grows at its front. It ends with its own size and then an `ibv_context`.
#[repr(C)]
pub struct verbs_context([u8; 0]);

#[repr(C)]
pub struct list_node {
    pub next: *mut list_node,
    pub prev: *mut list_node,
}

#[repr(C)]
pub struct verbs_match_ent {
    pub driver_data: usize,
    pub key: u64,
    pub vendor: u16,
    pub device: u16,
    pub kind: u8,
}

impl verbs_match_ent {
    /// Ends a match table.
    pub const SENTINEL: Self = Self { driver_data: 0, key: 0, vendor: 0, device: 0, kind: 0 };
}

/// A device that libibverbs has found, and for which it seeks a provider.
#[repr(C)]
pub struct verbs_sysfs_dev {
    pub entry: list_node,
    pub provider_data: *mut c_void,
    pub matched: *const verbs_match_ent,
    pub flags: c_uint,
    pub sysfs_name: [c_char; 64],
    pub sysfs_cdev: u64,
    pub ibdev_name: [c_char; 64],
    pub ibdev_path: [c_char; 256],
    pub modalias: [c_char; 512],
    pub node_guid: u64,
    pub driver_id: u32,
    pub node_type: ibv_node_type,
    /// -1 for a device that was found in sysfs.
    pub ibdev_idx: c_int,
    pub num_ports: u32,
    pub abi_ver: u32,
    pub time_created: [c_long; 2],
}

#[repr(C)]
pub struct verbs_device_ops {
    pub name: *const c_char,
    pub match_min_abi_version: u32,
    pub match_max_abi_version: u32,
    /// Never null: libibverbs walks it for every kernel device that has a driver id.
    pub match_table: &'static verbs_match_ent,
    pub static_providers: *const *const verbs_device_ops,
    pub match_device: unsafe extern "C" fn(*mut verbs_sysfs_dev) -> bool,
    pub alloc_context:
        unsafe extern "C" fn(*mut ibv_device, c_int, *mut c_void) -> *mut verbs_context,
    pub import_context: Option<unsafe extern "C" fn(*mut ibv_device, c_int) -> *mut verbs_context>,
    pub alloc_device: unsafe extern "C" fn(*mut verbs_sysfs_dev) -> *mut verbs_device,
    pub uninit_device: unsafe extern "C" fn(*mut verbs_device),
}

#[repr(C)]
pub struct verbs_device {
    pub device: ibv_device,
    pub ops: *const verbs_device_ops,
    pub refcount: c_int,
    pub entry: list_node,
    pub sysfs: *mut verbs_sysfs_dev,
    pub core_support: u64,
}

impl Default for verbs_device {
    fn default() -> Self {
        // SAFETY: every field is an integer or a pointer that may be null.
        unsafe { std::mem::zeroed() }
    }
}

pub const IBV_MR_TYPE_MR: c_uint = 0;
pub const IBV_MR_TYPE_NULL_MR: c_uint = 1;
pub const IBV_MR_TYPE_IMPORTED_MR: c_uint = 2;
pub const IBV_MR_TYPE_DMABUF_MR: c_uint = 3;

/// What libibverbs takes every `ibv_mr` to be the start of.
#[derive(Default)]
#[repr(C)]
pub struct verbs_mr {
    pub ibv_mr: ibv_mr,
    pub mr_type: c_uint,
    pub access: c_int,
}

pub type verbs_register_driver = unsafe extern "C" fn(*const verbs_device_ops);
/// Takes the device, the command fd, the size to allocate, the `verbs_context`'s offset in that,
/// and the driver id.
pub type verbs_init_and_alloc_context =
    unsafe extern "C" fn(*mut ibv_device, c_int, usize, usize, u32) -> *mut verbs_context;
/// Takes a table of functions in the order of the library's [`crate::ops::Layout`].
pub type verbs_set_ops = unsafe extern "C" fn(*mut verbs_context, *const usize);
pub type verbs_uninit_context = unsafe extern "C" fn(*mut verbs_context);
pub type ibv_open_device = unsafe extern "C" fn(*mut ibv_device) -> *mut ibv_context;
pub type ibv_get_device_list = unsafe extern "C" fn(*mut c_int) -> *mut *mut ibv_device;
pub type ibv_free_device_list = unsafe extern "C" fn(*mut *mut ibv_device);
