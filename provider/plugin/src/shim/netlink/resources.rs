//! What `rdma resource` is told of the objects on one of uhca's devices.

use std::collections::HashSet;
use std::net::IpAddr;

use nix::errno::Errno;
use uhca_control::cm::Address;
use uhca_control::inventory::{CmIdReport, Objects, ProcessReport, QpReport, ReportedQpType};
use uhca_ipc::client::Error;
use uhca_ipc::survey::{self, survey};
use uhca_pages::device::DeviceInfo;
use uhca_verbs::*;

use super::devices::{self, Daemon};
use super::message::{Attributes, Message, Refusal};

/// libmnl reads a page at a time.
const TABLE_BYTES: usize = 3584;
/// So many ranges of an SRQ's QP numbers fit a table.
const MAX_RANGES: usize = 128;

struct Kind {
    name: &'static str,
    command: u32,
    table: u32,
    entry: u32,
    /// The attribute that tells one object from the others.
    key: u32,
}

macro_rules! kind {
    ($name:literal, $command:ident, $table:ident, $entry:ident, $key:ident) => {
        Kind { name: $name, command: $command, table: $table, entry: $entry, key: $key }
    };
}

/// They stand in the order of the kernel's summary.
#[rustfmt::skip]
const KINDS: [Kind; 7] = [
    kind!("pd", RDMA_NLDEV_CMD_RES_PD_GET, RDMA_NLDEV_ATTR_RES_PD,
        RDMA_NLDEV_ATTR_RES_PD_ENTRY, RDMA_NLDEV_ATTR_RES_PDN),
    kind!("cq", RDMA_NLDEV_CMD_RES_CQ_GET, RDMA_NLDEV_ATTR_RES_CQ,
        RDMA_NLDEV_ATTR_RES_CQ_ENTRY, RDMA_NLDEV_ATTR_RES_CQN),
    kind!("qp", RDMA_NLDEV_CMD_RES_QP_GET, RDMA_NLDEV_ATTR_RES_QP,
        RDMA_NLDEV_ATTR_RES_QP_ENTRY, RDMA_NLDEV_ATTR_RES_LQPN),
    kind!("cm_id", RDMA_NLDEV_CMD_RES_CM_ID_GET, RDMA_NLDEV_ATTR_RES_CM_ID,
        RDMA_NLDEV_ATTR_RES_CM_ID_ENTRY, RDMA_NLDEV_ATTR_RES_CM_IDN),
    kind!("mr", RDMA_NLDEV_CMD_RES_MR_GET, RDMA_NLDEV_ATTR_RES_MR,
        RDMA_NLDEV_ATTR_RES_MR_ENTRY, RDMA_NLDEV_ATTR_RES_MRN),
    kind!("ctx", RDMA_NLDEV_CMD_RES_CTX_GET, RDMA_NLDEV_ATTR_RES_CTX,
        RDMA_NLDEV_ATTR_RES_CTX_ENTRY, RDMA_NLDEV_ATTR_RES_CTXN),
    kind!("srq", RDMA_NLDEV_CMD_RES_SRQ_GET, RDMA_NLDEV_ATTR_RES_SRQ,
        RDMA_NLDEV_ATTR_RES_SRQ_ENTRY, RDMA_NLDEV_ATTR_RES_SRQN),
];

struct Resource {
    /// This is the `key` of its kind.
    key: u32,
    number: u32,
    pid: u32,
    port: Option<u8>,
    details: Attributes,
}

impl Resource {
    fn attributes(&self) -> Attributes {
        (Attributes::default().u32(self.key, self.number).u32(RDMA_NLDEV_ATTR_RES_PID, self.pid))
            .optional_u32(RDMA_NLDEV_ATTR_PORT_INDEX, self.port.map(u32::from))
            .and(&self.details)
    }
}

pub fn summary(daemon: &mut Daemon, device: &DeviceInfo) -> Result<Attributes, Refusal> {
    let mut all = verbs_objects(daemon, device)?;
    all.extend(cm_ids(daemon, device)?);
    let entries = KINDS.iter().map(|kind| {
        let count = all.iter().filter(|resource| resource.key == kind.key).count();
        (Attributes::default().text(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_NAME, kind.name))
            .u64(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR, count as u64)
    });
    let entry = RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY;
    Ok(devices::handle(device).table(RDMA_NLDEV_ATTR_RES_SUMMARY, entry, entries))
}

/// Answers a dump of one kind of object, or a request for one object.
pub fn list(
    daemon: &mut Daemon,
    device: &DeviceInfo,
    command: u32,
    request: Message,
) -> Result<Vec<Attributes>, Refusal> {
    let kind = KINDS.iter().find(|kind| kind.command == command).ok_or(Errno::EOPNOTSUPP)?;
    let port = devices::port_of(request, device)?;
    let mut all = match kind.key {
        RDMA_NLDEV_ATTR_RES_CM_IDN => cm_ids(daemon, device)?,
        _ => verbs_objects(daemon, device)?,
    };
    let has_ports = matches!(kind.key, RDMA_NLDEV_ATTR_RES_LQPN | RDMA_NLDEV_ATTR_RES_CM_IDN);
    all.retain(|it| it.key == kind.key && (!has_ports || port.is_none() || it.port == port));
    all.sort_by_key(|resource| resource.number);
    if !request.is_dump() {
        let number = request.u32(kind.key).ok_or(Errno::EINVAL)?;
        let found = all.iter().find(|it| it.number == number).ok_or(Errno::ENOENT)?;
        return Ok(vec![devices::handle(device).and(&found.attributes())]);
    }
    let entries: Vec<_> = all.iter().map(Resource::attributes).collect();
    let largest = entries.iter().map(Attributes::size).max().unwrap_or(0);
    let head =
        devices::handle(device).optional_u32(RDMA_NLDEV_ATTR_PORT_INDEX, port.map(u32::from));
    let chunks = entries.chunks(TABLE_BYTES / (largest + 4));
    Ok(chunks.map(|chunk| head.clone().table(kind.table, kind.entry, chunk.to_vec())).collect())
}

fn verbs_objects(daemon: &mut Daemon, device: &DeviceInfo) -> Result<Vec<Resource>, Error> {
    let mut all = Vec::new();
    for (process, inventory) in survey(&mut daemon.client, |it| it.devices.contains(&device.id))? {
        let contexts = inventory.unwrap_or_default().0.into_iter();
        let mut contexts: Vec<_> = contexts.filter(|it| it.0 == device.id).map(|it| it.1).collect();
        // Of a process that cannot be asked, the daemon knows only that it has the device open.
        if contexts.is_empty() {
            contexts.push(Objects::default());
        }
        contexts.iter().for_each(|objects| add_context(&mut all, &process, objects));
    }
    // Each of its users reports an XRC receive QP, and the kernel lists it once.
    let mut qps = HashSet::new();
    all.retain(|it| it.key != RDMA_NLDEV_ATTR_RES_LQPN || qps.insert(it.number));
    Ok(all)
}

fn add_context(all: &mut Vec<Resource>, process: &ProcessReport, objects: &Objects) {
    // Each process numbers its objects by itself, and the kernel's numbers are the device's.
    let unique = |number: u64| (process.connection << 20 | number & 0xf_ffff) as u32;
    let mut add = |key, number, port, details| {
        all.push(Resource { key, number, pid: process.pid, port, details });
    };
    let context = unique(objects.context);
    let in_context = || Attributes::default().u32(RDMA_NLDEV_ATTR_RES_CTXN, context);
    let in_pd = |pd| Attributes::default().u32(RDMA_NLDEV_ATTR_RES_PDN, unique(pd));
    add(RDMA_NLDEV_ATTR_RES_CTXN, context, None, Attributes::default());
    for pd in &objects.pds {
        let details = in_context().u64(RDMA_NLDEV_ATTR_RES_USECNT, pd.users);
        add(RDMA_NLDEV_ATTR_RES_PDN, unique(pd.number), None, details);
    }
    for cq in &objects.cqs {
        let details = (in_context().u32(RDMA_NLDEV_ATTR_RES_CQE, cq.size))
            .u64(RDMA_NLDEV_ATTR_RES_USECNT, cq.users);
        add(RDMA_NLDEV_ATTR_RES_CQN, unique(cq.handle.into()), None, details);
    }
    for mr in &objects.mrs {
        let details = (in_pd(mr.pd).u64(RDMA_NLDEV_ATTR_RES_MRLEN, mr.length))
            .u32(RDMA_NLDEV_ATTR_RES_LKEY, mr.key)
            .u32(RDMA_NLDEV_ATTR_RES_RKEY, mr.key);
        add(RDMA_NLDEV_ATTR_RES_MRN, unique((mr.key >> 8).into()), None, details);
    }
    for srq in &objects.srqs {
        let srq_type = if srq.xrc.is_some() { IBV_SRQT_XRC } else { IBV_SRQT_BASIC };
        let cq = srq.xrc.map(|xrc| unique(xrc.cq.into()));
        let details = in_pd(srq.pd)
            .u8(RDMA_NLDEV_ATTR_RES_TYPE, srq_type as u8)
            .optional_u32(RDMA_NLDEV_ATTR_RES_CQN, cq)
            .table(RDMA_NLDEV_ATTR_RES_QP, RDMA_NLDEV_ATTR_RES_QP_ENTRY, qp_ranges(&srq.qps));
        add(RDMA_NLDEV_ATTR_RES_SRQN, unique(srq.handle.into()), None, details);
    }
    for qp in &objects.qps {
        let details = qp.pd.map(in_pd).unwrap_or_default().and(&qp_details(qp));
        add(RDMA_NLDEV_ATTR_RES_LQPN, qp.number, qp.port, details);
    }
}

fn qp_ranges(numbers: &[u32]) -> impl Iterator<Item = Attributes> {
    let ranges = numbers.chunk_by(|low, high| low + 1 == *high).take(MAX_RANGES);
    ranges.map(|range| match *range {
        [low, .., high] => (Attributes::default().u32(RDMA_NLDEV_ATTR_MIN_RANGE, low))
            .u32(RDMA_NLDEV_ATTR_MAX_RANGE, high),
        _ => Attributes::default().u32(RDMA_NLDEV_ATTR_RES_LQPN, range[0]),
    })
}

fn qp_details(qp: &QpReport) -> Attributes {
    let qp_type = match qp.kind {
        ReportedQpType::Rc => IBV_QPT_RC,
        ReportedQpType::Uc => IBV_QPT_UC,
        ReportedQpType::Ud => IBV_QPT_UD,
        ReportedQpType::XrcSend => IBV_QPT_XRC_SEND,
        ReportedQpType::XrcRecv => IBV_QPT_XRC_RECV,
    };
    let details = (Attributes::default().u8(RDMA_NLDEV_ATTR_RES_TYPE, qp_type as u8))
        .u8(RDMA_NLDEV_ATTR_RES_STATE, qp.state)
        .u32(RDMA_NLDEV_ATTR_RES_SQ_PSN, qp.sq_psn);
    if qp.kind == ReportedQpType::Ud {
        return details;
    }
    (details.u32(RDMA_NLDEV_ATTR_RES_RQPN, qp.peer.map_or(0, |(qpn, _)| qpn)))
        .u32(RDMA_NLDEV_ATTR_RES_RQ_PSN, qp.rq_psn)
        .u8(RDMA_NLDEV_ATTR_RES_PATH_MIG_STATE, IBV_MIG_MIGRATED as u8)
}

fn cm_ids(daemon: &mut Daemon, device: &DeviceInfo) -> Result<Vec<Resource>, Error> {
    Ok(survey::cm_ids(&mut daemon.client, device.id)?.iter().map(cm_id).collect())
}

fn cm_id(id: &CmIdReport) -> Resource {
    let mut details = (Attributes::default().u32(RDMA_NLDEV_ATTR_RES_PS, id.port_space.into()))
        .u8(RDMA_NLDEV_ATTR_RES_STATE, id.state as u8);
    if let Some(qpn) = id.qpn {
        details = (details.u32(RDMA_NLDEV_ATTR_RES_LQPN, qpn))
            .u8(RDMA_NLDEV_ATTR_RES_TYPE, id.transport as u8);
    }
    if let Some(source) = id.source {
        details = details.bytes(RDMA_NLDEV_ATTR_RES_SRC_ADDR, &sockaddr_storage(source));
    }
    if let Some(destination) = id.destination {
        details = details.bytes(RDMA_NLDEV_ATTR_RES_DST_ADDR, &sockaddr_storage(destination));
    }
    let key = RDMA_NLDEV_ATTR_RES_CM_IDN;
    Resource { key, number: id.handle.0, pid: id.pid, port: id.port, details }
}

fn sockaddr_storage(address: Address) -> Vec<u8> {
    let (family, rest) = match address.ip {
        IpAddr::V4(ip) => (libc::AF_INET, ip.octets().to_vec()),
        IpAddr::V6(ip) => {
            (libc::AF_INET6, [&[0; 4][..], &ip.octets(), &address.scope.to_ne_bytes()].concat())
        }
    };
    let mut bytes = [&(family as u16).to_ne_bytes(), &address.port.to_be_bytes(), &*rest].concat();
    bytes.resize(size_of::<libc::sockaddr_storage>(), 0);
    bytes
}
