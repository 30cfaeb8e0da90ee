//! What `rdma dev`, `rdma link` and `rdma statistic` are told of uhca's devices.

use nix::errno::Errno;
use uhca_control::admin::{AdminReply, AdminRequest, Counted, DeviceReport, PortReport};
use uhca_control::gid_order::GidOrder;
use uhca_control::message::{Reply, Request};
use uhca_ipc::client::{Client, Error};
use uhca_ipc::location;
use uhca_pages::device::{DeviceInfo, LinkLayer};
use uhca_verbs::*;

use super::message::{Attributes, Message, Refusal};
use crate::client::{Hold, Session};
use crate::shim::loader::listing::{self, DeviceDescription};
use crate::shim::visible;
use crate::verbs::query;

/// The questions go over a connection of their own, since the answer to one may have to come from
/// this process's session.
pub struct Daemon {
    session: Hold,
    pub client: Client,
}

impl Daemon {
    pub fn connect() -> Result<Self, Error> {
        let session = Session::current()?;
        Ok(Self { client: Client::connect(session.dir())?, session })
    }

    pub fn devices(&self) -> Result<Vec<DeviceInfo>, Error> {
        visible::devices(&self.session)
    }

    /// A host's HCAs have other names in the daemon than in its programs.
    fn name_of(&mut self, device: &DeviceInfo) -> Result<String, Error> {
        let Reply::Devices(all) = self.client.call(&Request::ListDevices, &[])?.0 else {
            return Err(Error::Unexpected);
        };
        Ok(all.iter().find(|it| it.id == device.id).unwrap_or(device).name.clone())
    }

    fn report(&mut self, device: &DeviceInfo) -> Result<DeviceReport, Error> {
        let name = self.name_of(device)?;
        match self.client.ask(AdminRequest::DescribeDevice { name })? {
            AdminReply::Device(report) => Ok(report),
            _ => Err(Error::Unexpected),
        }
    }
}

/// Every message about a device starts with these.
pub fn handle(device: &DeviceInfo) -> Attributes {
    (Attributes::default().u32(RDMA_NLDEV_ATTR_DEV_INDEX, listing::index(device)))
        .text(RDMA_NLDEV_ATTR_DEV_NAME, &device.name)
}

/// What libibverbs needs of a device.
pub fn identify(device: &DeviceDescription) -> Attributes {
    (Attributes::default().u32(RDMA_NLDEV_ATTR_DEV_INDEX, device.index.unwrap_or(u32::MAX)))
        .text(RDMA_NLDEV_ATTR_DEV_NAME, &device.name)
        .u32(RDMA_NLDEV_ATTR_PORT_INDEX, device.ports)
        .u64(RDMA_NLDEV_ATTR_NODE_GUID, device.guid)
        .u8(RDMA_NLDEV_ATTR_DEV_NODE_TYPE, device.node_type)
}

pub fn describe(device: &DeviceInfo) -> Attributes {
    let protocol = if device.link_layer == LinkLayer::InfiniBand { "ib" } else { "roce" };
    let attributes = identify(&listing::describe(device))
        .u64(RDMA_NLDEV_ATTR_CAP_FLAGS, query::common_attr(device).device_cap_flags_ex)
        .u64(RDMA_NLDEV_ATTR_SYS_IMAGE_GUID, device.system_guid)
        .text(RDMA_NLDEV_ATTR_DEV_PROTOCOL, protocol);
    match firmware(device) {
        Some(version) => attributes.text(RDMA_NLDEV_ATTR_FW_VERSION, version.trim_end()),
        None => attributes,
    }
}

fn firmware(device: &DeviceInfo) -> Option<String> {
    if !device.has_driver {
        return Some(env!("CARGO_PKG_VERSION").into());
    }
    let tree = location::sysfs_root(&location::provider_dir()?);
    std::fs::read_to_string(location::sysfs_device(&tree, &device.name).join("fw_ver")).ok()
}

pub fn node(device: &DeviceDescription) -> Attributes {
    let number = libc::makedev(device.number.0, device.number.1);
    (Attributes::default().u64(RDMA_NLDEV_ATTR_CHARDEV, number))
        .u64(RDMA_NLDEV_ATTR_CHARDEV_ABI, device.abi)
        .text(RDMA_NLDEV_ATTR_CHARDEV_NAME, &device.node)
}

/// The port that a request names, if it names one.
pub fn port_of(request: Message, device: &DeviceInfo) -> Result<Option<u8>, Errno> {
    let Some(port) = request.u32(RDMA_NLDEV_ATTR_PORT_INDEX) else { return Ok(None) };
    if (1..=device.ports.into()).contains(&port) {
        Ok(Some(port as u8))
    } else {
        Err(Errno::EINVAL)
    }
}

pub fn ports(
    daemon: &mut Daemon,
    device: &DeviceInfo,
    request: Message,
) -> Result<Vec<Attributes>, Refusal> {
    let only = match request.is_dump() {
        true => None,
        false => Some(port_of(request, device)?.ok_or(Errno::EINVAL)?),
    };
    let ports = (1..=device.ports).zip(daemon.report(device)?.ports);
    let chosen = ports.filter(|(number, _)| only.is_none_or(|only| only == *number));
    Ok(chosen.map(|(number, report)| port(device, number, &report)).collect())
}

fn port(device: &DeviceInfo, number: u8, port: &PortReport) -> Attributes {
    let mut attributes = handle(device)
        .u32(RDMA_NLDEV_ATTR_PORT_INDEX, number.into())
        .u8(RDMA_NLDEV_ATTR_PORT_STATE, port.state)
        .u8(RDMA_NLDEV_ATTR_PORT_PHYS_STATE, port.phys_state);
    if let Some((lid, sm_lid)) = port.lids {
        let prefix = port.gids.first().map_or(0, |(_, gid)| u128::from_be_bytes(*gid) >> 64);
        attributes = attributes
            .u64(RDMA_NLDEV_ATTR_CAP_FLAGS, port.capabilities)
            .u64(RDMA_NLDEV_ATTR_SUBNET_PREFIX, prefix as u64)
            .u32(RDMA_NLDEV_ATTR_LID, lid.into())
            .u32(RDMA_NLDEV_ATTR_SM_LID, sm_lid.into())
            .u8(RDMA_NLDEV_ATTR_LMC, port.lmc);
    }
    if port.ifindex != 0 && !device.has_driver {
        attributes = attributes
            .u32(RDMA_NLDEV_ATTR_NDEV_INDEX, port.ifindex)
            .text(RDMA_NLDEV_ATTR_NDEV_NAME, &port.netdev);
    }
    attributes
}

/// Only ports have counters. As with a driver that has no others, no QP is ever bound to one.
pub fn statistics(
    daemon: &mut Daemon,
    device: &DeviceInfo,
    request: Message,
) -> Result<Vec<Attributes>, Refusal> {
    let kind = request.u32(RDMA_NLDEV_ATTR_STAT_RES);
    let port = port_of(request, device)?;
    if request.is_dump() {
        return kind.map(|_| Vec::new()).ok_or(Errno::EINVAL.into());
    }
    let port = port.ok_or(Errno::EINVAL)?;
    let attributes = handle(device).u32(RDMA_NLDEV_ATTR_PORT_INDEX, port.into());
    match kind {
        Some(RDMA_NLDEV_ATTR_RES_QP) => {
            return Ok(vec![attributes.u32(RDMA_NLDEV_ATTR_STAT_MODE, RDMA_COUNTER_MODE_NONE)]);
        }
        Some(_) => return Err(Errno::EINVAL.into()),
        None => {}
    }
    let read = AdminRequest::ReadCounters { device: device.id, of: Counted::Trusted };
    let AdminReply::Counters(ports) = daemon.client.ask(read)? else {
        return Err(Error::Unexpected.into());
    };
    let counters = (0..).zip(&ports[usize::from(port - 1)]).map(|(index, (name, value))| {
        let entry = Attributes::default().text(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME, name);
        match request.command() {
            Some(RDMA_NLDEV_CMD_STAT_GET) => {
                entry.u64(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE, *value)
            }
            _ => entry.u32(RDMA_NLDEV_ATTR_STAT_HWCOUNTER_INDEX, index),
        }
    });
    let table = RDMA_NLDEV_ATTR_STAT_HWCOUNTERS;
    Ok(vec![attributes.table(table, RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY, counters)])
}

/// `rdma link add NAME type rxe netdev IF`.
pub fn add_soft_roce(request: Message) -> Result<(), Refusal> {
    let name = request.text(RDMA_NLDEV_ATTR_DEV_NAME).ok_or(Errno::EINVAL)?;
    let netdev = request.text(RDMA_NLDEV_ATTR_NDEV_NAME).ok_or(Errno::EINVAL)?;
    let mut daemon = Daemon::connect()?;
    for device in daemon.session.devices()? {
        let report = daemon.report(&device)?;
        if report.gid_order == Some(GidOrder::Rxe) && report.ports[0].netdev == netdev {
            return Err(Refusal(
                Errno::EEXIST,
                Some(format!("{netdev} has {} already", device.name)),
            ));
        }
    }
    let netdevs = vec![netdev.to_owned()];
    let add = AdminRequest::AddDevice { name: name.into(), netdevs, gid_order: GidOrder::Rxe };
    Ok(daemon.client.ask(add).map(drop)?)
}

pub fn delete(daemon: &mut Daemon, device: &DeviceInfo) -> Result<(), Refusal> {
    let name = daemon.name_of(device)?;
    Ok(daemon.client.ask(AdminRequest::DeleteDevice { name }).map(drop)?)
}
