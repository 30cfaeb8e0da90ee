//! What a device and its ports say about themselves.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};

use nix::errno::Errno;
use uhca_control::message::Request;
use uhca_engine::limits;
use uhca_hal::Capabilities;
use uhca_pages::device::{
    DeviceInfo, GID_TABLE_LEN, INFINIBAND_GIDS, LinkLayer, PKEY_TABLE_LEN, PortState, SubnetState,
};
use uhca_pages::speed::LinkSpeed;
use uhca_verbs::*;

use super::context::Context;
use crate::process::boundary;
use crate::runtime::Shard;

/// The numeric limits and the capability flags.
fn limits() -> ibv_device_attr_ex {
    let orig_attr = ibv_device_attr {
        page_size_cap: !0xfff,
        device_cap_flags: IBV_DEVICE_PORT_ACTIVE_EVENT
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | IBV_DEVICE_CURR_QP_STATE_MOD
            | IBV_DEVICE_SRQ_RESIZE
            | IBV_DEVICE_MEM_MGT_EXTENSIONS
            | IBV_DEVICE_MEM_WINDOW
            | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
        max_qp_wr: limits::MAX_QP_WR as c_int,
        max_sge: limits::MAX_SGE as c_int,
        max_cq: limits::MAX_PLAIN_OBJECTS as c_int,
        max_cqe: limits::MAX_CQE as c_int,
        max_mr: limits::MAX_KEYS as c_int,
        max_pd: limits::MAX_PLAIN_OBJECTS as c_int,
        max_sge_rd: limits::MAX_SGE as c_int,
        max_qp_rd_atom: limits::MAX_RD_ATOMIC.into(),
        max_qp_init_rd_atom: limits::MAX_RD_ATOMIC.into(),
        atomic_cap: IBV_ATOMIC_GLOB,
        max_mw: limits::MAX_KEYS as c_int,
        max_mcast_grp: limits::MAX_MULTICAST_GROUPS as c_int,
        max_mcast_qp_attach: limits::MAX_GROUP_MEMBERS as c_int,
        max_total_mcast_qp_attach: (limits::MAX_MULTICAST_GROUPS * limits::MAX_GROUP_MEMBERS)
            as c_int,
        max_ah: limits::MAX_PLAIN_OBJECTS as c_int,
        max_srq: limits::MAX_PLAIN_OBJECTS as c_int,
        max_srq_wr: limits::MAX_QP_WR as c_int,
        max_srq_sge: limits::MAX_SGE as c_int,
        max_pkeys: 1,
        local_ca_ack_delay: limits::MIN_ACK_TIMEOUT,
        ..Default::default()
    };
    let datagram = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
    let mut odp_caps = ibv_odp_caps {
        general_caps: (IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT).into(),
        ..Default::default()
    };
    let transports = &mut odp_caps.per_transport_caps;
    transports.ud_odp_caps = datagram;
    transports.uc_odp_caps = datagram | IBV_ODP_SUPPORT_WRITE;
    transports.rc_odp_caps = transports.uc_odp_caps
        | IBV_ODP_SUPPORT_READ
        | IBV_ODP_SUPPORT_ATOMIC
        | IBV_ODP_SUPPORT_FLUSH
        | IBV_ODP_SUPPORT_ATOMIC_WRITE;
    ibv_device_attr_ex {
        orig_attr,
        odp_caps,
        device_cap_flags_ex: IB_UVERBS_DEVICE_FLUSH_GLOBAL,
        cq_mod_caps: ibv_cq_moderation_caps {
            max_cq_count: u16::MAX,
            max_cq_period: limits::MAX_CQ_PERIOD,
        },
        packet_pacing_caps: ibv_packet_pacing_caps {
            qp_rate_limit_min: 1,
            qp_rate_limit_max: u32::MAX,
            supported_qpts: 1 << IBV_QPT_RC | 1 << IBV_QPT_UC | 1 << IBV_QPT_UD,
        },
        max_dm_size: super::device_memory::MAX_DM_SIZE as u64,
        completion_timestamp_mask: u64::MAX,
        hca_core_clock: super::cq_ex::CLOCK_KHZ,
        ..Default::default()
    }
}

/// An InfiniBand port may have several LIDs, but an Ethernet device needs a second port to migrate to.
pub fn can_migrate(device: &DeviceInfo) -> bool {
    device.link_layer == LinkLayer::InfiniBand || device.ports > 1
}

/// What does not depend on the device's driver.
pub fn common_attr(device: &DeviceInfo) -> ibv_device_attr_ex {
    let mut attr = limits();
    attr.phys_port_cnt_ex = device.ports.into();
    if device.link_layer == LinkLayer::InfiniBand {
        attr.orig_attr.max_pkeys = PKEY_TABLE_LEN as u16;
        attr.orig_attr.device_cap_flags |= IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR;
    }
    if can_migrate(device) {
        attr.orig_attr.device_cap_flags |= IBV_DEVICE_AUTO_PATH_MIG;
    }
    attr.device_cap_flags_ex |= u64::from(attr.orig_attr.device_cap_flags);
    attr
}

fn device_attr(device: &DeviceInfo, capabilities: &Capabilities) -> ibv_device_attr_ex {
    let mut attr = common_attr(device);
    let base = &mut attr.orig_attr;
    for (slot, byte) in base.fw_ver.iter_mut().zip(capabilities.fw_ver.bytes()) {
        *slot = byte as c_char;
    }
    base.node_guid = device.guid.to_be();
    base.sys_image_guid = device.system_guid.to_be();
    base.vendor_id = capabilities.vendor_id;
    base.vendor_part_id = capabilities.vendor_part_id;
    base.hw_ver = capabilities.hw_ver;
    base.max_mr_size = capabilities.max_mr_size;
    base.max_qp = capabilities.max_qp.min(limits::MAX_QP) as c_int;
    base.max_res_rd_atom = base.max_qp * base.max_qp_rd_atom;
    base.phys_port_cnt = device.ports;
    attr
}

pub unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    input: *const ibv_query_device_ex_input,
    out: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    boundary::status(|| {
        // SAFETY: libibverbs passes an open context, and an input that is null or valid.
        let (context, input) = unsafe { (Context::from_raw(context), input.as_ref()) };
        if input.is_some_and(|input| input.comp_mask != 0) || size < size_of::<ibv_device_attr>() {
            log::warn!("ibv_query_device_ex: unknown comp_mask, or no room for the attributes");
            return Err(Errno::EINVAL);
        }
        context.check_present()?;
        let mut attr = device_attr(&context.device, &context.capabilities);
        super::xrc::advertise(context, &mut attr);
        // SAFETY: `out` has `size` bytes. The structure only ever grows at its end.
        unsafe {
            out.cast::<u8>().write_bytes(0, size);
            out.cast::<u8>().copy_from((&raw const attr).cast(), size.min(size_of_val(&attr)));
        }
        Ok(())
    })
}

/// Has the daemon enter this process's counts of bad keys into the page. A process that has none
/// does not ask, and so does not depend on the daemon.
fn report_violations(context: &Context) {
    let has_any = |shard: &Shard| shard.with(|endpoint| endpoint.has_violations()) == Ok(true);
    if context.device.link_layer == LinkLayer::InfiniBand
        && !context.session.is_inherited()
        && context.owned().is_ok_and(|owned| owned.adapter.shards.iter().any(has_any))
    {
        // If it fails, the counts are older ones.
        let _ = context.session.call(&Request::Refresh, &[]);
    }
}

pub unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
) -> c_int {
    boundary::status(|| {
        // SAFETY: libibverbs passes an open context.
        let context = unsafe { Context::from_raw(context) };
        report_violations(context);
        let state = context.port(port)?;
        let speed = context.speed(port)?;
        let (subnet, pkeys, link_layer, flags) = if state.link_layer == PortState::INFINIBAND {
            (state.subnet, PKEY_TABLE_LEN, IBV_LINK_LAYER_INFINIBAND, 0)
        } else {
            let nominal = SubnetState {
                capability_mask: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
                vl_cap: 1,
                ..SubnetState::default()
            };
            (nominal, 1, IBV_LINK_LAYER_ETHERNET, IB_UVERBS_QPF_GRH_REQUIRED)
        };
        // SAFETY: libibverbs passes a zeroed structure of its own release. That may be shorter
        // than this build's, so only fields that every release has are written, one by one.
        unsafe {
            (*out).state = state.state.into();
            (*out).phys_state = state.phys_state;
            (*out).max_mtu = IBV_MTU_4096;
            (*out).active_mtu = state.active_mtu.into();
            (*out).gid_tbl_len = gid_table_len(&state) as c_int;
            (*out).pkey_tbl_len = pkeys as u16;
            (*out).port_cap_flags = subnet.capability_mask;
            (*out).port_cap_flags2 = subnet.capability_mask2;
            (*out).max_msg_sz = limits::MAX_MESSAGE;
            (*out).bad_pkey_cntr = subnet.bad_pkeys;
            (*out).qkey_viol_cntr = subnet.bad_qkeys;
            (*out).lid = subnet.lid;
            (*out).lmc = subnet.lmc;
            (*out).sm_lid = subnet.sm_lid;
            (*out).sm_sl = subnet.sm_sl;
            (*out).subnet_timeout = subnet.subnet_timeout;
            (*out).max_vl_num = subnet.vl_cap;
            (*out).active_width = speed.width;
            (*out).active_speed = speed.speed;
            (*out).link_layer = link_layer as u8;
            (*out).flags = flags as u8;
        }
        Ok(())
    })
}

pub unsafe extern "C" fn query_port_speed(
    context: *mut ibv_context,
    port: u32,
    out: *mut u64,
) -> c_int {
    boundary::status(|| {
        // SAFETY: libibverbs passes an open context.
        let speed = unsafe { Context::from_raw(context) }.speed(port)?;
        // SAFETY: the program passes room for the answer.
        unsafe { out.write((speed.mbit / LinkSpeed::STEP_MBIT).into()) };
        Ok(())
    })
}

fn gid_table_len(state: &PortState) -> usize {
    if state.link_layer == PortState::INFINIBAND { INFINIBAND_GIDS } else { GID_TABLE_LEN }
}

/// One slot of a port's GID table, with the kernel's errors.
pub fn gid_entry(context: &Context, port: u64, index: u64) -> Result<ibv_gid_entry, Errno> {
    let state = context.port(port)?;
    if index >= gid_table_len(&state) as u64 {
        return Err(Errno::EINVAL);
    }
    entry(&state, port as u8, index as usize).ok_or(Errno::ENODATA)
}

/// The GIDs of all ports.
pub fn gid_table(context: &Context) -> Result<Vec<ibv_gid_entry>, Errno> {
    let mut entries = Vec::new();
    for port in 1..=context.device.ports {
        let state = context.port(port)?;
        entries.extend((0..gid_table_len(&state)).filter_map(|index| entry(&state, port, index)));
    }
    Ok(entries)
}

fn entry(state: &PortState, port: u8, index: usize) -> Option<ibv_gid_entry> {
    let raw = state.gids[index];
    let is_infiniband = state.link_layer == PortState::INFINIBAND;
    (raw != [0; 16]).then_some(ibv_gid_entry {
        gid: ibv_gid { raw },
        gid_index: index as u32,
        port_num: port.into(),
        gid_type: if is_infiniband { IBV_GID_TYPE_IB } else { IBV_GID_TYPE_ROCE_V2 },
        ndev_ifindex: state.ifindex,
    })
}
