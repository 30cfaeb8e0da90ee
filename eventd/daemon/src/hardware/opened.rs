//! A device that its driver has open: it is made, programmed, and follows its links.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Instant;

use nix::errno::Errno;
use uhca_control::driver::DriverInfo;
use uhca_control::fabric::{NodeKind, NodeSpec};
use uhca_driver_host::{Info, Link, PortConfig};
use uhca_link::netdev::Address;
use uhca_link::port::{DeviceLink, Port};
use uhca_pages::device::{DeviceId, DevicePort, PortState};
use uhca_subnet::fabric::Fabric;
use uhca_subnet::fabric::external::LinkMode;
use uhca_wire::Gid;

use super::messages::Command;
use super::node::node_spec;
use super::saved::Wanted;
use super::spec;
use super::thread::DeviceThread;
use crate::devices::{Devices, DrivenPorts, apply_settings};
use crate::fabric::{self, FabricService};
use crate::peer::ConnectionId;
use crate::refusal::{Refusal, Result};

pub struct Opened {
    pub id: DeviceId,
    pub info: Info,
    /// These connections may have a queue.
    pub users: BTreeSet<ConnectionId>,
    links: Vec<Link>,
    /// What the driver was last told of each port.
    configs: Vec<PortConfig>,
}

fn device_link(link: &Link) -> DeviceLink {
    let Link { is_up, downs, width, speed, .. } = *link;
    DeviceLink { is_up, downs, mtu: link.mtu.bytes() as u32, width, speed }
}

fn ethernet_port(info: &Info, number: u8, given: &[(u8, Address)], link: &Link) -> Port {
    let link_local = Ipv6Addr::from(0xfe80 << 112 | u128::from(info.port_guid(number)));
    let given = given.iter().filter(|(port, _)| *port == number).map(|(_, address)| *address);
    let addresses = given.chain([Address { ip: link_local.into(), prefix_len: 64 }]);
    Port::driven(addresses.collect(), device_link(link))
}

fn hca_spec(name: &str, info: &Info) -> NodeSpec {
    // This is the description that rdma-ndd gives.
    let host = nix::unistd::gethostname().unwrap_or_default();
    let host = host.to_string_lossy();
    let description = format!("{} {name}", host.split('.').next().unwrap_or_default());
    node_spec(NodeKind::Hca, name, description, info)
}

fn check_addresses(info: &Info, addresses: &[(u8, Address)]) -> Result<()> {
    let reason = match addresses.iter().find(|(port, _)| !(1..=info.ports).contains(port)) {
        _ if info.is_infiniband && !addresses.is_empty() => {
            "an InfiniBand port takes no address; give it to an interface of `uhca ipoib`".into()
        }
        Some((port, address)) => format!("it has no port {port} for the address {}", address.ip),
        None => return Ok(()),
    };
    Err(Refusal::new(Errno::EINVAL, reason))
}

impl Opened {
    /// Makes the device. Its ports stay disabled until [`Self::enable`].
    pub fn install(
        wanted: &Wanted,
        (path, info, links): (PathBuf, Info, Vec<Link>),
        devices: &mut Devices,
        subnets: &mut FabricService,
        now: Instant,
    ) -> Result<Self> {
        let addresses = spec::check(&wanted.spec())?.addresses;
        check_addresses(&info, &addresses)?;
        let driver = DriverInfo {
            name: wanted.driver.clone(),
            path: path.into_os_string().into_vec(),
            vendor_id: info.vendor_id,
            vendor_part_id: info.vendor_part_id,
            hw_ver: info.hw_ver,
            fw_ver: info.fw_ver.clone(),
            max_qp: info.max_qp,
            max_mr_size: info.max_mr_size,
            is_lossy: info.is_lossy,
        };
        let mut configs = vec![PortConfig::default(); links.len()];
        let id = if info.is_infiniband {
            let fabric = Fabric::external(hca_spec(&wanted.name, &info), now)
                .map_err(|error| Refusal::new(Errno::EINVAL, error.to_string()))?;
            let ports = DrivenPorts::InfiniBand(fabric::hca_of(&fabric));
            let id = devices.add_driven(&wanted.name, info.guid, driver, ports)?;
            subnets.attach(id, fabric);
            id
        } else {
            let port = |(number, link)| ethernet_port(&info, number, &addresses, link);
            let ports: Vec<_> = (1..).zip(&links).map(port).collect();
            for (config, port) in configs.iter_mut().zip(&ports) {
                config.gids = port.gids().map(|(_, gid)| Gid(gid)).collect();
            }
            devices.add_driven(&wanted.name, info.guid, driver, DrivenPorts::Ethernet(ports))?
        };
        // The settings do not fit if another kind of device has come under the name.
        let _ = devices.change(id, |device| apply_settings(device, &wanted.ports));
        let down = links.iter().map(|link| Link { is_up: false, ..*link }).collect();
        let mut opened = Self { id, info, users: BTreeSet::new(), links: down, configs };
        opened.follow_links(links, devices, subnets, now);
        Ok(opened)
    }

    /// A held InfiniBand port stays disabled.
    pub fn enable(&mut self, devices: &Devices, thread: &DeviceThread) {
        let Some(device) = devices.get(self.id) else { return };
        for number in 1..=self.info.ports {
            let is_enabled = !(self.info.is_infiniband && device.is_held(number));
            self.configure(number, thread, |config| config.is_enabled = is_enabled);
        }
    }

    fn configure(&mut self, port: u8, thread: &DeviceThread, change: impl FnOnce(&mut PortConfig)) {
        let config = &mut self.configs[usize::from(port - 1)];
        let before = config.clone();
        change(config);
        if *config != before {
            thread.send(Command::SetPort(port, config.clone()));
        }
    }

    pub fn set_lids(&mut self, port: u8, state: &PortState, thread: &DeviceThread) {
        self.configure(port, thread, |config| {
            config.lid = state.subnet.lid;
            config.lmc = state.subnet.lmc;
        });
    }

    pub fn retrain(&mut self, port: u8, is_enabled: bool, thread: &DeviceThread) {
        self.configure(port, thread, |config| config.is_enabled = false);
        self.configure(port, thread, |config| config.is_enabled = is_enabled);
    }

    pub fn follow_links(
        &mut self,
        links: Vec<Link>,
        devices: &mut Devices,
        subnets: &mut FabricService,
        now: Instant,
    ) {
        let before = std::mem::replace(&mut self.links, links);
        for ((number, link), before) in (1..).zip(&self.links).zip(before) {
            let Some(subnet) = subnets.attached(self.id) else {
                devices.follow_link(DevicePort { device: self.id, number }, device_link(link), now);
                continue;
            };
            if link.downs != before.downs {
                subnet.set_link(number, None, now);
            }
            if *link != before {
                let mode = LinkMode { width: link.width, speed: link.speed, mtu: link.mtu };
                subnet.set_link(number, link.is_up.then_some(mode), now);
            }
        }
    }
}
