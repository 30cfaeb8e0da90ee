//! The provider's ops, one file for each kind of object.

mod ah;
mod batch_lock;
mod census;
pub mod channel;
pub mod cmd_fd;
pub mod context;
mod cq;
mod cq_ex;
mod device_memory;
mod dm;
mod dmabuf;
pub mod failing;
mod injected;
mod inventory;
pub mod leftovers;
pub mod library;
mod mr;
mod multicast;
mod mw;
pub mod notices;
pub mod object;
mod object_faults;
mod owned;
mod pd;
mod post;
mod qp;
mod qp_addresses;
mod qp_attr;
mod qp_create;
pub mod query;
mod srq;
pub mod strict;
pub mod ufile;
mod wr;
mod xrc;
mod xrcd;

use uhca_verbs::ContextOps;

/// The table for a new context. Only a process that asks for checks or failures pays for them.
pub fn ops() -> ContextOps {
    failing::wrap(strict::wrap(OPS))
}

/// libibverbs answers all other ops with EOPNOTSUPP.
const OPS: ContextOps = ContextOps {
    free_context: context::free_context,
    query_device_ex: query::query_device_ex,
    query_port: query::query_port,
    query_port_speed: query::query_port_speed,
    alloc_pd: pd::alloc_pd,
    dealloc_pd: pd::dealloc_pd,
    import_pd: pd::import_pd,
    unimport_pd: pd::unimport_pd,
    alloc_parent_domain: pd::alloc_parent_domain,
    alloc_td: pd::alloc_td,
    dealloc_td: pd::dealloc_td,
    reg_mr: mr::reg_mr,
    reg_mr_ex: dmabuf::reg_mr_ex,
    reg_dmabuf_mr: dmabuf::reg_dmabuf_mr,
    reg_dm_mr: dm::reg_dm_mr,
    alloc_null_mr: mr::alloc_null_mr,
    import_mr: mr::import_mr,
    unimport_mr: mr::unimport_mr,
    dereg_mr: mr::dereg_mr,
    rereg_mr: mr::rereg_mr,
    advise_mr: mr::advise_mr,
    alloc_dm: dm::alloc_dm,
    free_dm: dm::free_dm,
    import_dm: dm::import_dm,
    unimport_dm: dm::unimport_dm,
    dm_export_dmabuf_fd: dm::dm_export_dmabuf_fd,
    alloc_mw: mw::alloc_mw,
    bind_mw: post::bind_mw,
    dealloc_mw: mw::dealloc_mw,
    create_cq: cq::create_cq,
    poll_cq: cq::poll_cq,
    req_notify_cq: cq::req_notify_cq,
    resize_cq: cq::resize_cq,
    modify_cq: cq::modify_cq,
    destroy_cq: cq::destroy_cq,
    create_cq_ex: cq_ex::create_cq_ex,
    query_rt_values: cq_ex::query_rt_values,
    create_qp: qp_create::create_qp,
    create_qp_ex: qp_create::create_qp_ex,
    destroy_qp: qp::destroy_qp,
    modify_qp: qp_attr::modify_qp,
    modify_qp_rate_limit: qp_attr::modify_qp_rate_limit,
    query_qp: qp_attr::query_qp,
    post_send: post::post_send,
    post_recv: post::post_recv,
    create_srq: srq::create_srq,
    create_srq_ex: srq::create_srq_ex,
    modify_srq: srq::modify_srq,
    query_srq: srq::query_srq,
    post_srq_recv: srq::post_srq_recv,
    destroy_srq: srq::destroy_srq,
    open_xrcd: xrc::open_xrcd,
    close_xrcd: xrc::close_xrcd,
    open_qp: xrc::open_qp,
    get_srq_num: xrc::get_srq_num,
    create_ah: ah::create_ah,
    destroy_ah: ah::destroy_ah,
    attach_mcast: multicast::attach_mcast,
    detach_mcast: multicast::detach_mcast,
};
