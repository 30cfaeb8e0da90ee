//! The functions that a provider gives libibverbs, with the types that they have there.

use std::ffi::{c_int, c_uint, c_void};

use crate::MrInitAttr;
use crate::bindings::*;
use crate::driver::verbs_mr;

macro_rules! context_ops {
    ($($op:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The part of `verbs_context_ops` that uhca fills. The fields are in no release's order:
        /// [`Layout`](crate::ops::Layout) finds the slot of each.
        #[derive(Clone, Copy)]
        pub struct ContextOps {
            $(pub $op: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl ContextOps {
            /// Gives the name and the address of each function.
            pub(crate) fn entries(&self) -> Vec<(&'static str, usize)> {
                vec![$((stringify!($op), self.$op as usize)),*]
            }
        }
    };
}

context_ops! {
    free_context(*mut ibv_context);
    query_device_ex(*mut ibv_context, *const ibv_query_device_ex_input, *mut ibv_device_attr_ex, usize) -> c_int;
    query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    query_port_speed(*mut ibv_context, u32, *mut u64) -> c_int;
    query_rt_values(*mut ibv_context, *mut ibv_values_ex) -> c_int;
    alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    dealloc_pd(*mut ibv_pd) -> c_int;
    import_pd(*mut ibv_context, u32) -> *mut ibv_pd;
    unimport_pd(*mut ibv_pd);
    alloc_parent_domain(*mut ibv_context, *mut ibv_parent_domain_init_attr) -> *mut ibv_pd;
    alloc_td(*mut ibv_context, *mut ibv_td_init_attr) -> *mut ibv_td;
    dealloc_td(*mut ibv_td) -> c_int;
    reg_mr(*mut ibv_pd, *mut c_void, usize, u64, c_int) -> *mut verbs_mr;
    reg_mr_ex(*mut ibv_pd, *mut MrInitAttr) -> *mut verbs_mr;
    reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut verbs_mr;
    reg_dm_mr(*mut ibv_pd, *mut ibv_dm, u64, usize, c_uint) -> *mut verbs_mr;
    alloc_null_mr(*mut ibv_pd) -> *mut verbs_mr;
    import_mr(*mut ibv_pd, u32) -> *mut verbs_mr;
    unimport_mr(*mut verbs_mr);
    dereg_mr(*mut verbs_mr) -> c_int;
    rereg_mr(*mut verbs_mr, c_int, *mut ibv_pd, *mut c_void, usize, c_int) -> c_int;
    advise_mr(*mut ibv_pd, ib_uverbs_advise_mr_advice, u32, *mut ibv_sge, u32) -> c_int;
    alloc_dm(*mut ibv_context, *mut ibv_alloc_dm_attr) -> *mut ibv_dm;
    free_dm(*mut ibv_dm) -> c_int;
    import_dm(*mut ibv_context, u32) -> *mut ibv_dm;
    unimport_dm(*mut ibv_dm);
    dm_export_dmabuf_fd(*mut ibv_dm) -> c_int;
    alloc_mw(*mut ibv_pd, ibv_mw_type) -> *mut ibv_mw;
    bind_mw(*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind) -> c_int;
    dealloc_mw(*mut ibv_mw) -> c_int;
    create_cq(*mut ibv_context, c_int, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    create_cq_ex(*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex;
    poll_cq(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
    req_notify_cq(*mut ibv_cq, c_int) -> c_int;
    resize_cq(*mut ibv_cq, c_int) -> c_int;
    modify_cq(*mut ibv_cq, *mut ibv_modify_cq_attr) -> c_int;
    destroy_cq(*mut ibv_cq) -> c_int;
    create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    create_qp_ex(*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp;
    modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    modify_qp_rate_limit(*mut ibv_qp, *mut ibv_qp_rate_limit_attr) -> c_int;
    query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
    destroy_qp(*mut ibv_qp) -> c_int;
    post_send(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;
    post_recv(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;
    create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    create_srq_ex(*mut ibv_context, *mut ibv_srq_init_attr_ex) -> *mut ibv_srq;
    modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_int) -> c_int;
    query_srq(*mut ibv_srq, *mut ibv_srq_attr) -> c_int;
    post_srq_recv(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;
    destroy_srq(*mut ibv_srq) -> c_int;
    open_xrcd(*mut ibv_context, *mut ibv_xrcd_init_attr) -> *mut ibv_xrcd;
    close_xrcd(*mut ibv_xrcd) -> c_int;
    open_qp(*mut ibv_context, *mut ibv_qp_open_attr) -> *mut ibv_qp;
    get_srq_num(*mut ibv_srq, *mut u32) -> c_int;
    create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    destroy_ah(*mut ibv_ah) -> c_int;
    attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
}
