//! The kernel's structures for what the daemon says, and the other way round.

use nix::errno::Errno;
use uhca_control::cm::Transport::{Rc, XrcRecv, XrcSend};
use uhca_control::cm::{Address, ConnParam, Description, IbAddress, Route, Transport, UDP_QKEY};
use uhca_verbs::*;
use uhca_wire::Gid;
use uhca_wire::mad::sa::EXACTLY;

use super::{Waiting, sockaddr};

/// With no index, librdmacm finds the device by its GUID.
const NO_INDEX: u32 = u32::MAX;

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
    let mut attr = ib_uverbs_ah_attr { port_num: route.port, ..Default::default() };
    if let Some(path) = route.subnet {
        attr.dlid = path.dlid;
        attr.sl = path.sl;
        attr.src_path_bits = path.path_bits;
        attr.static_rate = path.rate;
    }
    // On InfiniBand the path record asks for a GRH by its hop limit, and a group needs one.
    if route.subnet.is_none() || route.hop_limit > 0 || Gid(route.dgid).is_multicast() {
        let Route { dgid, flow_label, sgid_index, hop_limit, traffic_class, .. } = *route;
        attr.is_global = 1;
        attr.grh = ib_uverbs_global_route {
            dgid,
            flow_label,
            sgid_index,
            hop_limit,
            traffic_class,
            reserved: 0,
        };
    }
    attr
}

fn path_rec(route: &Route) -> ib_user_path_rec {
    let record = route.record(0);
    ib_user_path_rec {
        dgid: record.dgid.0,
        sgid: record.sgid.0,
        flow_label: record.flow_label.to_be(),
        reversible: 1,
        mtu: record.mtu.into(),
        pkey: record.pkey.to_be(),
        slid: record.slid.to_be(),
        dlid: record.dlid.to_be(),
        hop_limit: record.hop_limit,
        traffic_class: record.traffic_class,
        numb_path: 1,
        sl: record.sl,
        mtu_selector: EXACTLY,
        rate_selector: EXACTLY,
        rate: record.rate,
        packet_life_time_selector: EXACTLY,
        packet_life_time: record.packet_life,
        ..Default::default()
    }
}

/// The primary path and the alternate one, once the route has been resolved.
pub fn paths(description: &Description) -> impl Iterator<Item = Route> {
    description.route.filter(|_| description.has_path).into_iter().chain(description.alternate)
}

pub fn route(description: &Description) -> rdma_ucm_query_route_resp {
    let mut reply = rdma_ucm_query_route_resp {
        src_addr: sockaddr::emit_short(description.source),
        dst_addr: sockaddr::emit_short(description.destination),
        num_paths: paths(description).count() as u32,
        ibdev_index: NO_INDEX,
        ..Default::default()
    };
    if let Some(route) = description.route {
        reply.node_guid = route.guid.to_be();
        reply.port_num = route.port;
        reply.ib_route[0] = path_rec(&route);
        reply.ib_route[1] = description.alternate.as_ref().map(path_rec).unwrap_or_default();
    }
    reply
}

fn pkey(description: &Description) -> u16 {
    description.missing_pkey.or(description.route.map(|route| route.pkey())).unwrap_or(0)
}

/// The id's device and addresses. With `as_gids`, IP addresses are given as those of their ports.
pub fn addresses(description: &Description, as_gids: bool) -> rdma_ucm_query_addr_resp {
    let Description { route, source, .. } = *description;
    // Binding gives the destination its family.
    let destination = description.destination.or(source.map(|source| source.wildcard()));
    let shown = |address: Option<Address>, gid: Option<[u8; 16]>| {
        if !as_gids || address.is_some_and(|it| it.ib.is_some()) {
            return sockaddr::emit(address);
        }
        let service_id = address.unwrap_or(Address::ANY).service_id(description.port_space);
        let ib = IbAddress { pkey: pkey(description), service_id, ..IbAddress::default() };
        sockaddr::emit(Some(Address::of_gid(Gid(gid.unwrap_or_default()), ib)))
    };
    let (src_addr, src_size) = shown(source, route.map(|route| route.sgid));
    let (dst_addr, dst_size) = shown(destination, route.map(|route| route.dgid));
    rdma_ucm_query_addr_resp {
        node_guid: route.map_or(0, |route| route.guid.to_be()),
        port_num: route.map_or(0, |route| route.port),
        pkey: pkey(description).to_be(),
        src_size,
        dst_size,
        src_addr,
        dst_addr,
        ibdev_index: NO_INDEX,
        ..Default::default()
    }
}

/// The attributes that take the id's QP to `qp_state`.
pub fn qp_attributes(description: &Description, qp_state: u32) -> Result<ib_uverbs_qp_attr, Errno> {
    let route = description.route.filter(|_| !description.is_over).ok_or(Errno::EINVAL)?;
    let mut attr = ib_uverbs_qp_attr { qp_state, port_num: route.port, ..Default::default() };
    attr.pkey_index = route.subnet.map_or(0, |path| path.pkey_index);
    if description.missing_pkey.is_some() {
        log::warn!("rdma_cm: port {} lacks the P_Key {:#06x}", route.port, pkey(description));
        return Err(Errno::ENOENT);
    }
    let only_for =
        |types: &[Transport], mask| if types.contains(&description.transport) { mask } else { 0 };
    let with_alternate = |mask| description.alternate.map_or(0, |_| mask);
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
            if let Some(alternate) = description.alternate {
                attr.alt_ah_attr = address_vector(&alternate);
                attr.alt_port_num = alternate.port;
                attr.alt_pkey_index = alternate.subnet.map_or(0, |path| path.pkey_index);
                attr.alt_timeout = alternate.ack_timeout;
            }
            IBV_QP_AV
                | IBV_QP_PATH_MTU
                | IBV_QP_DEST_QPN
                | IBV_QP_RQ_PSN
                | only_for(&[Rc, XrcRecv], IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
                | with_alternate(IBV_QP_ALT_PATH)
        }
        (IBV_QPS_RTS, Some(params)) => {
            attr.sq_psn = params.sq_psn;
            attr.timeout = route.ack_timeout;
            attr.max_rd_atomic = params.initiator_depth;
            attr.retry_cnt = params.retry_count;
            attr.rnr_retry = params.rnr_retry_count;
            attr.path_mig_state = with_alternate(IBV_MIG_REARM);
            IBV_QP_SQ_PSN
                | only_for(
                    &[Rc, XrcSend],
                    IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
                )
                | only_for(&[Rc, XrcSend, XrcRecv], IBV_QP_TIMEOUT)
                | with_alternate(IBV_QP_PATH_MIG_STATE)
        }
        _ => return Err(Errno::EINVAL),
    };
    attr.qp_attr_mask = IBV_QP_STATE | mask;
    Ok(attr)
}

pub fn event(waiting: &Waiting, transport: Transport, uid: u64, id: u32) -> rdma_ucm_event_resp {
    let event = &waiting.event;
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
    if let Some(argument) = waiting.argument {
        // Older headers lack `arg32`, which is the first two words of the union.
        let [qp_num, qkey]: [u32; 2] = zerocopy::transmute!(argument);
        reply.param.conn = rdma_ucm_conn_param { qp_num, qkey, ..Default::default() };
    } else if transport == Transport::Ud {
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
