//! uhca's own devices on netdevs.

use std::collections::BTreeSet;

use nix::errno::Errno;
use uhca_control::gid_order::GidOrder;
use uhca_link::netdev::Netdev;
use uhca_link::port::Port;
use uhca_pages::device::{DeviceId, DeviceInfo, DevicePort};
use uhca_wire::Gid;

use super::device::{Device, Kind, Origin, ethernet_info};
use super::identity;
use super::service::{Devices, MAX_PORTS};
use crate::caller::Caller;
use crate::refusal::{Refusal, Result};

/// The netdev of the device that is made when there is none.
const DEFAULT_NETDEV: &str = "lo";

impl Devices {
    /// Makes sure that each netdev has a device, and returns their names. With no netdev named, a
    /// caller that is on no HCA gets some device.
    pub fn prepare(
        &mut self,
        caller: &Caller,
        netdevs: &[String],
        is_on_hca: bool,
    ) -> Result<Vec<String>> {
        // All are checked first, so that a mistyped name leaves nothing behind.
        for netdev in netdevs.iter().filter(|netdev| self.on_netdev(netdev).is_none()) {
            self.netdev(netdev)?;
            caller.require_admin(&format!("add a device on {netdev:?}"))?;
        }
        let has_any = self.ethernet().chain(self.driven()).next().is_some();
        if netdevs.is_empty() && !is_on_hca && !has_any {
            self.add(None, &[DEFAULT_NETDEV.to_owned()], GidOrder::Uhca)?;
        }
        let mut names = Vec::new();
        for netdev in netdevs {
            let id = match self.on_netdev(netdev) {
                Some(device) => device.info.id,
                None => self.add(None, std::slice::from_ref(netdev), GidOrder::Uhca)?,
            };
            let name = &self.all[&id].info.name;
            if !names.contains(name) {
                names.push(name.clone());
            }
        }
        Ok(names)
    }

    /// Makes a device. Without a name it is one for `uhca run`, and gets the first free `uhcaN`.
    pub fn add(
        &mut self,
        name: Option<&str>,
        netdevs: &[String],
        order: GidOrder,
    ) -> Result<DeviceId> {
        let origin = if name.is_some() { Origin::Hand } else { Origin::Run };
        let name = name.map_or_else(|| self.free_name(), str::to_owned);
        self.check_new(&name, netdevs)?;
        for netdev in netdevs {
            self.netdev(netdev)?;
        }
        self.insert(name, netdevs, order, origin)
    }

    /// Makes a device whose netdevs need not exist yet. A port is down until its netdev does.
    pub fn add_configured(
        &mut self,
        name: &str,
        netdevs: &[String],
        order: GidOrder,
    ) -> Result<DeviceId> {
        self.check_new(name, netdevs)?;
        self.insert(name.to_owned(), netdevs, order, Origin::Configuration)
    }

    /// Lists uhca's own devices for programs, in the order of their making. A script for Soft-RoCE
    /// expects the device that it has added to be the first, so then those of `uhca run` go last.
    pub fn listing(&self) -> Vec<DeviceInfo> {
        let mut devices: Vec<_> = self.own().collect();
        if devices.iter().any(|device| device.gid_order() == Some(GidOrder::Rxe)) {
            devices.sort_by_key(|device| device.origin() == Some(Origin::Run));
        }
        devices.into_iter().map(|device| device.info.clone()).collect()
    }

    /// Notes which of the last daemon's devices this daemon's configuration file stands for.
    pub fn set_configured(&mut self, is_configured: impl Fn(DeviceId) -> bool) {
        self.change_each(|device| {
            let new =
                if is_configured(device.info.id) { Origin::Configuration } else { Origin::Hand };
            match &mut device.kind {
                Kind::Ethernet { origin, .. } if *origin != Origin::Run => {
                    std::mem::replace(origin, new) != new
                }
                _ => false,
            }
        });
    }

    /// Deletes a device at the user's request, which only one on netdevs allows.
    pub fn delete_by_name(&mut self, name: &str) -> Result<()> {
        let device = self.require(self.find(name)?)?;
        device.check_own("uhca cannot delete it; `uhca link release` ends its adoption")?;
        device.check_not_hca(|_| {
            "it ends with its last program, or with `uhca fabric unload`".into()
        })?;
        self.delete(device.info.id);
        Ok(())
    }

    /// Returns the index of the netdev behind a port, if the device is on netdevs.
    pub fn ifindex(&self, port: DevicePort) -> Option<u32> {
        let device = self.get(port.device).filter(|device| device.origin().is_some())?;
        Some(device.ports().get(usize::from(port.number).checked_sub(1)?)?.state().ifindex)
    }

    /// Returns the GIDs of uhca's own devices.
    pub fn gids(&self) -> impl Iterator<Item = [u8; 16]> {
        self.ethernet().flat_map(Device::ports).flat_map(Port::gids).map(|(_, gid)| gid)
    }

    /// Whether a packet to `group` from one port must reach the other through shared memory.
    ///
    /// Another netdev on the same network gets IPv6 from the wire. Linux drops IPv4 there, because
    /// its source address is local, so a common subnet has to stand for the network.
    pub fn shares_network(&self, from: DevicePort, to: DevicePort, group: Gid) -> bool {
        let find = |port: DevicePort| {
            self.get(port.device)?.ports().get(usize::from(port.number).checked_sub(1)?)
        };
        find(from).zip(find(to)).is_some_and(|(from, to)| {
            from.netdev_name() == to.netdev_name()
                || group.ip().is_ipv4() && from.shares_ipv4_subnet(to)
        })
    }

    /// Returns the first device with a port on that netdev.
    fn on_netdev(&self, netdev: &str) -> Option<&Device> {
        self.ethernet().find(|device| device.ports().iter().any(|it| it.netdev_name() == netdev))
    }

    fn netdev(&self, name: &str) -> Result<&Netdev> {
        self.netdevs.by_name(name).ok_or_else(|| {
            let reason = format!(
                "there is no netdev {name:?} in the daemon's network namespace; \
                 `ip link` lists them"
            );
            Refusal::new(Errno::ENODEV, reason)
        })
    }

    /// Returns the netdev of that name, or what a port has in its place until there is one.
    pub(super) fn netdev_or_stand_in(&self, name: &str) -> Netdev {
        self.netdev(name)
            .cloned()
            .unwrap_or_else(|_| Netdev { name: name.into(), ..Netdev::default() })
    }

    fn insert(
        &mut self,
        name: String,
        netdevs: &[String],
        order: GidOrder,
        origin: Origin,
    ) -> Result<DeviceId> {
        let netdevs: Vec<_> = netdevs.iter().map(|name| self.netdev_or_stand_in(name)).collect();
        let guid = identity::guid(&name, &netdevs[0].mac, |guid| {
            self.own().any(|device| device.info.guid == guid)
        });
        let id = self.new_id();
        let info = ethernet_info(id, name, guid, netdevs.len() as u8);
        let ports = netdevs.iter().map(|netdev| Port::with_gid_order(netdev, order)).collect();
        self.install(Device::new(info, Kind::Ethernet { origin, ports })?)
    }

    fn free_name(&self) -> String {
        (0..).map(|n| format!("uhca{n}")).find(|name| !self.is_taken(name)).unwrap_or_default()
    }

    pub(super) fn check_new(&self, name: &str, netdevs: &[String]) -> Result<()> {
        self.check_new_name(name)?;
        // Ports on a real netdev would share its wire, on which only the address tells them apart.
        let real: Vec<_> = netdevs.iter().filter(|name| *name != DEFAULT_NETDEV).collect();
        let (errno, reason) = if !(1..=MAX_PORTS).contains(&netdevs.len()) {
            (Errno::EINVAL, format!("a device has 1 to {MAX_PORTS} ports, one for each netdev"))
        } else if real.iter().collect::<BTreeSet<_>>().len() < real.len() {
            (Errno::EINVAL, "a netdev is named twice; only lo may serve several ports".to_owned())
        } else {
            return Ok(());
        };
        Err(Refusal::new(errno, reason))
    }
}
