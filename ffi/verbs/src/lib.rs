//! The C ABI of libibverbs, public and provider side.
//!
//! The public types come from the headers of whichever rdma-core is installed at build time, and
//! the result has to run on every other release. So a structure that has grown (`ibv_port_attr`,
//! `ibv_device_attr_ex`) is never written whole, and those whose fields have moved are left out of
//! the bindings: see [`QpEx`] and [`ops`].

#![allow(non_camel_case_types)]

#[allow(non_snake_case, non_upper_case_globals, unsafe_op_in_unsafe_fn, unnecessary_transmutes)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks, dead_code)]
mod bindings {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}
mod context_ops;
mod driver;
mod mr_init_attr;
pub mod ops;
mod qp_ex;

pub use bindings::*;
pub use context_ops::ContextOps;
pub use driver::*;
pub use mr_init_attr::MrInitAttr;
pub use qp_ex::*;

// Programs may use these although the headers of rdma-core 39 lack them.
pub const IBV_WR_FLUSH: ibv_wr_opcode = 14;
pub const IBV_WR_ATOMIC_WRITE: ibv_wr_opcode = 15;
pub const IBV_WC_ATOMIC_WRITE: ibv_wc_opcode = 9;
pub const IBV_QP_EX_WITH_FLUSH: ibv_qp_create_send_ops_flags = 1 << 11;
pub const IBV_QP_EX_WITH_ATOMIC_WRITE: ibv_qp_create_send_ops_flags = 1 << 12;
pub const IB_UVERBS_DEVICE_FLUSH_GLOBAL: u64 = 1 << 38;
pub const IBV_ODP_SUPPORT_FLUSH: ibv_odp_transport_cap_bits = 1 << 6;
pub const IBV_ODP_SUPPORT_ATOMIC_WRITE: ibv_odp_transport_cap_bits = 1 << 7;
pub const IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC: u32 = 1 << 2;

/// `_IOWR(RDMA_IOCTL_MAGIC, 1, struct ib_uverbs_ioctl_hdr)`, which bindgen cannot evaluate.
pub const RDMA_VERBS_IOCTL: u32 =
    3 << 30 | (size_of::<ib_uverbs_ioctl_hdr>() as u32) << 16 | RDMA_IOCTL_MAGIC << 8 | 1;
