//! The kernel's structures for what the daemon says, and the other way round.

#![allow(unsafe_code)]

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use nix::errno::Errno;
use uhca_control::cm::{Address, CmEvent, ConnParam, Description, Route, Transport, UDP_QKEY};
use uhca_verbs::*;

/// A `sockaddr_in` or `sockaddr_in6`, padded to the size of the latter.
type Socket = [u8; 28];

const EXACTLY: u8 = 2;

/// `None` for an address that is not set.
pub fn address(socket: sockaddr_in6) -> Result<Option<Address>, Errno> {
    // SAFETY: the structure is 28 plain bytes.
    let bytes: Socket = unsafe { std::mem::transmute(socket) };
    let word = |at: usize| [bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]];
    let (ip, scope) = match i32::from(socket.sin6_family) {
        libc::AF_UNSPEC => return Ok(None),
        libc::AF_INET => (Ipv4Addr::from(word(4)).into(), 0),
        libc::AF_INET6 => {
            let ip = Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|index| bytes[8 + index]));
            (ip.into(), if ip.is_unicast_link_local() { socket.sin6_scope_id } else { 0 })
        }
        _ => return Err(Errno::EAFNOSUPPORT),
    };
    Ok(Some(Address { ip, port: u16::from_be(socket.sin6_port), scope }))
}

fn socket(address: Option<Address>) -> sockaddr_in6 {
    let mut bytes: Socket = [0; _];
    if let Some(Address { ip, port, scope }) = address {
        let family = if ip.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        bytes[2..4].copy_from_slice(&port.to_be_bytes());
        match ip {
            IpAddr::V4(ip) => bytes[4..8].copy_from_slice(&ip.octets()),
            IpAddr::V6(ip) => {
                bytes[8..].copy_from_slice(&[&ip.octets()[..], &scope.to_ne_bytes()].concat())
            }
        }
    }
    // SAFETY: any 28 bytes make that structure.
    unsafe { std::mem::transmute(bytes) }
}

pub fn param(param: &rdma_ucm_conn_param) -> Option<ConnParam> {
    (param.valid != 0).then(|| ConnParam {
        qpn: param.qp_num,
        private: param.private_data[..param.private_data_len.into()].to_vec(),
        responder_resources: param.responder_resources,
        initiator_depth: param.initiator_depth,
        retry_count: param.retry_count,
        rnr_retry_count: param.rnr_retry_count,
        flow_control: param.flow_control != 0,
        srq: param.srq != 0,
    })
}

fn address_vector(route: &Route) -> ib_uverbs_ah_attr {
    if let Some(path) = route.subnet {
        let dlid = path.dlid;
        let static_rate = path.rate;
        let port_num = route.port;
        return ib_uverbs_ah_attr { dlid, static_rate, port_num, ..Default::default() };
    }
    let Route { dgid, flow_label, sgid_index, hop_limit, traffic_class, .. } = *route;
    let grh = ib_uverbs_global_route {
        dgid,
        flow_label,
        sgid_index,
        hop_limit,
        traffic_class,
        reserved: 0,
    };
    ib_uverbs_ah_attr { grh, is_global: 1, port_num: route.port, ..Default::default() }
}

pub fn route(description: &Description) -> rdma_ucm_query_route_resp {
    let mut reply = rdma_ucm_query_route_resp {
        src_addr: socket(description.source),
        dst_addr: socket(description.destination),
        num_paths: description.has_path.into(),
        // With no index, librdmacm finds the device by its GUID.
        ibdev_index: u32::MAX,
        ..Default::default()
    };
    if let Some(route) = description.route {
        reply.node_guid = route.guid.to_be();
        reply.port_num = route.port;
        reply.ib_route[0] = ib_user_path_rec {
            dgid: route.dgid,
            sgid: route.sgid,
            flow_label: route.flow_label.to_be(),
            reversible: 1,
            mtu: route.mtu.into(),
            pkey: route.pkey().to_be(),
            slid: route.subnet.map_or(0, |path| path.slid.to_be()),
            dlid: route.subnet.map_or(0, |path| path.dlid.to_be()),
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
            numb_path: 1,
            mtu_selector: EXACTLY,
            rate_selector: EXACTLY,
            rate: route.rate(),
            packet_life_time_selector: EXACTLY,
            packet_life_time: route.ack_timeout.saturating_sub(1),
            ..Default::default()
        };
    }
    reply
}

/// The attributes that take the id's QP to `qp_state`.
pub fn qp_attributes(description: &Description, qp_state: u32) -> Result<ib_uverbs_qp_attr, Errno> {
    let route = description.route.filter(|_| !description.is_over).ok_or(Errno::EINVAL)?;
    let mut attr = ib_uverbs_qp_attr { qp_state, port_num: route.port, ..Default::default() };
    attr.pkey_index = route.subnet.map_or(0, |path| path.pkey_index);
    let reliable = |mask| if description.transport == Transport::Rc { mask } else { 0 };
    let place = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    let mask = match (qp_state, description.qp_params) {
        _ if description.transport == Transport::Ud => {
            attr.qkey = UDP_QKEY;
            place | IBV_QP_QKEY
        }
        (IBV_QPS_INIT, None) => place | IBV_QP_ACCESS_FLAGS,
        (IBV_QPS_INIT, Some(params)) => {
            let fetches = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
            attr.qp_access_flags =
                IBV_ACCESS_REMOTE_WRITE | if params.responder_resources > 0 { fetches } else { 0 };
            place | IBV_QP_ACCESS_FLAGS
        }
        (IBV_QPS_RTR, Some(params)) => {
            attr.ah_attr = address_vector(&route);
            attr.path_mtu = route.mtu.into();
            attr.dest_qp_num = params.remote_qpn;
            attr.rq_psn = params.rq_psn;
            attr.max_dest_rd_atomic = params.responder_resources;
            IBV_QP_AV
                | IBV_QP_PATH_MTU
                | IBV_QP_DEST_QPN
                | IBV_QP_RQ_PSN
                | reliable(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
        }
        (IBV_QPS_RTS, Some(params)) => {
            attr.sq_psn = params.sq_psn;
            attr.timeout = route.ack_timeout;
            attr.max_rd_atomic = params.initiator_depth;
            attr.retry_cnt = params.retry_count;
            attr.rnr_retry = params.rnr_retry_count;
            IBV_QP_SQ_PSN
                | reliable(
                    IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
                )
        }
        _ => return Err(Errno::EINVAL),
    };
    attr.qp_attr_mask = IBV_QP_STATE | mask;
    Ok(attr)
}

pub fn event(event: &CmEvent, transport: Transport, uid: u64, id: u32) -> rdma_ucm_event_resp {
    let param = &event.param;
    let mut private_data = [0; _];
    for (slot, byte) in private_data.iter_mut().zip(&param.private) {
        *slot = *byte;
    }
    let qp_num = param.qpn;
    let private_data_len = param.private.len() as u8;
    let mut reply = rdma_ucm_event_resp {
        uid,
        id,
        event: event.kind as u32,
        status: event.status as u32,
        ..Default::default()
    };
    if transport == Transport::Ud {
        let (ah_attr, qkey) =
            event.service.map(|(route, qkey)| (address_vector(&route), qkey)).unwrap_or_default();
        reply.param.ud = rdma_ucm_ud_param {
            qp_num,
            qkey,
            ah_attr,
            private_data,
            private_data_len,
            ..Default::default()
        };
    } else {
        reply.param.conn = rdma_ucm_conn_param {
            qp_num,
            private_data,
            private_data_len,
            srq: param.srq.into(),
            responder_resources: param.responder_resources,
            initiator_depth: param.initiator_depth,
            flow_control: param.flow_control.into(),
            retry_count: param.retry_count,
            rnr_retry_count: param.rnr_retry_count,
            ..Default::default()
        };
    }
    reply
}
