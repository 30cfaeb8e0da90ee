//! The ports of an InfiniBand device and the IP interfaces over them, as a manager is shown them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use nix::errno::Errno;
use uhca_cm::{Membership, PortView};
use uhca_control::cm::InterfaceSpec;
use uhca_control::fabric::{NodeId, PortId};
use uhca_link::netdev::Netdev;
use uhca_pages::device::{DEFAULT_PKEY, DeviceId, DeviceInfo, FULL_MEMBER};
use uhca_subnet::fabric::Fabric;
use uhca_subnet::port::State;
use uhca_wire::Gid;
use uhca_wire::mad::attributes::port_info::{GID_PREFIX, LMC, NEIGHBOR_MTU, SUBNET_TIMEOUT};

use crate::peer::ConnectionId;
use crate::refusal::{Refusal, Result};

/// A port's number, and a P_Key of full membership.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    pub port: u8,
    pub pkey: u16,
}

impl Partition {
    pub fn new(port: u8, pkey: u16) -> Self {
        Self { port, pkey: pkey | FULL_MEMBER }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct InterfaceId {
    pub(super) device: DeviceId,
    pub(super) partition: Partition,
}

/// An IP interface over the HCA, which gives the manager its addresses.
pub struct Interface {
    /// The interface ends with this connection.
    pub owner: ConnectionId,
    pub netdev: Netdev,
}

impl Interface {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.netdev.addresses.iter().map(|address| address.ip)
    }
}

pub struct HcaPorts {
    pub node: NodeId,
    pub info: DeviceInfo,
    /// An entry outlasts its interface, since connections do.
    partitions: BTreeMap<Partition, Option<Interface>>,
    /// There is one for each partition, or none once the device has gone.
    pub views: Vec<PortView>,
}

impl HcaPorts {
    pub fn new(node: NodeId, info: DeviceInfo) -> Self {
        // Loopback addresses need no interface.
        let partitions = (1..=info.ports).map(|port| (Partition::new(port, DEFAULT_PKEY), None));
        Self { node, partitions: partitions.collect(), info, views: Vec::new() }
    }

    /// Adds a partition in which there is a connection already. [`Self::refresh`] must follow.
    pub fn add_partition(&mut self, partition: Partition) {
        self.partitions.entry(partition).or_default();
    }

    pub fn add_interface(&mut self, id: ConnectionId, spec: InterfaceSpec) -> Result<InterfaceId> {
        let InterfaceSpec { port, pkey, .. } = spec;
        if !(1..=self.info.ports).contains(&port) {
            return Err(Refusal::new(
                Errno::EINVAL,
                format!("{} has no port {port}", self.info.name),
            ));
        }
        let partition = Partition::new(port, pkey);
        let slot = self.partitions.entry(partition).or_default();
        if let Some(other) = slot.as_ref().filter(|it| it.owner != id) {
            let reason = format!(
                "port {port} already has the interface {:?} with the P_Key {pkey:#06x}, and two \
                 would share a hardware address; end that one, or give another --port or --pkey",
                other.netdev.name
            );
            return Err(Refusal::new(Errno::EADDRINUSE, reason));
        }
        *slot = Some(Interface { owner: id, netdev: Netdev::default() });
        Ok(InterfaceId { device: self.info.id, partition })
    }

    pub fn set_netdev(&mut self, partition: Partition, netdev: Netdev) {
        if let Some(Some(interface)) = self.partitions.get_mut(&partition) {
            interface.netdev = netdev;
        }
    }

    pub fn remove_interfaces_of(&mut self, owner: ConnectionId) {
        for slot in self.partitions.values_mut() {
            slot.take_if(|interface| interface.owner == owner);
        }
    }

    pub fn view(&self, partition: Partition) -> Option<&PortView> {
        self.partitions.keys().zip(&self.views).find(|(it, _)| **it == partition).map(|it| it.1)
    }

    /// Returns the interfaces that can send and answer ARP and neighbour discovery.
    pub fn live_interfaces(&self) -> impl Iterator<Item = (Partition, &Interface, &PortView)> {
        let all = self.partitions.iter().zip(&self.views);
        all.filter_map(|((partition, interface), view)| {
            let interface = interface.as_ref().filter(|it| it.netdev.admin_up && view.active)?;
            Some((*partition, interface, view))
        })
    }

    /// Brings the views up to date, and says whether they are new.
    pub fn refresh(&mut self, fabric: Option<&Fabric>) -> bool {
        // An `AF_IB` address may name any partition that a port is in.
        for number in 1..=self.info.ports {
            let port = fabric.map(|fabric| fabric.port(PortId { node: self.node, number }));
            let pkeys = port.into_iter().flat_map(|port| port.pkeys());
            for &pkey in pkeys.filter(|&pkey| pkey & !FULL_MEMBER != 0) {
                self.add_partition(Partition::new(number, pkey));
            }
        }
        let views = fabric.into_iter().flat_map(|fabric| {
            self.partitions.iter().map(|(at, it)| self.look_at(fabric, *at, it.as_ref()))
        });
        let views: Vec<_> = views.collect();
        views != std::mem::replace(&mut self.views, views.clone())
    }

    fn look_at(&self, fabric: &Fabric, at: Partition, interface: Option<&Interface>) -> PortView {
        let port = fabric.port(PortId { node: self.node, number: at.port });
        // A port that is a member in both ways uses its full membership.
        let entry = [at.pkey, at.pkey & !FULL_MEMBER]
            .into_iter()
            .find_map(|pkey| Some((port.pkeys().iter().position(|own| *own == pkey)?, pkey)));
        let (pkey_index, pkey) = entry.unwrap_or((0, at.pkey));
        let gid = u128::from(port.get(GID_PREFIX)) << 64 | u128::from(port.guids()[0]);
        let addresses = interface.into_iter().flat_map(Interface::addresses);
        PortView {
            device: self.info.id,
            guid: self.info.guid,
            number: at.port,
            ifindex: interface.map_or(0, |it| it.netdev.ifindex),
            active: port.state() == State::Active && entry.is_some(),
            mtu: port.get(NEIGHBOR_MTU) as u8,
            gids: addresses.map(|ip| (0, ip.into())).collect(),
            hardware: Default::default(),
            has_driver: self.info.has_driver,
            membership: Some(Membership {
                gid: Gid(gid.to_be_bytes()),
                lid: port.lid(),
                lmc: port.get(LMC) as u8,
                pkey,
                pkey_index: pkey_index as u16,
                rate: fabric.rate(PortId { node: self.node, number: at.port }),
                packet_life: port.get(SUBNET_TIMEOUT) as u8,
            }),
        }
    }
}
