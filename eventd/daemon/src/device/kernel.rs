//! What sets an adopted device apart: the kernel says which ports and netdevs it has.

use std::io;
use std::time::{Duration, Instant};

use uhca_control::device::{DeviceId, DeviceInfo, LinkLayer, PortState};
use uhca_link::netdev::{Netdev, Netdevs};
use uhca_link::port::Port;
use uhca_link::rdma::{KernelDevice, KernelPort};

use super::Device;
use crate::connection::ConnectionId;

/// A port that loses its netdev is usually about to go with its device. If it lasts this long, the
/// netdev has moved to another namespace, where the link may well be up.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Kernel {
    /// The kernel's number for the device, while it is there.
    pub index: Option<u32>,
    /// The name under which the configuration file adopts it, if it does.
    pub in_file: Option<String>,
    /// Those with a context on a device that had this name before.
    pub former: Vec<ConnectionId>,
    following: Vec<Following>,
}

#[derive(Clone)]
enum Following {
    Yes,
    NoNetdevSince(Instant),
    /// With the reason.
    No(&'static str),
}

impl Kernel {
    /// Why a port is not followed, in words that come after "port 1 of mlx5_0".
    pub fn obstacle(&self, number: u8) -> Option<&'static str> {
        match self.following.get(usize::from(number).wrapping_sub(1))? {
            Following::No(reason) => Some(reason),
            _ => None,
        }
    }

    pub fn followed(&self) -> Vec<u8> {
        (1..=self.following.len() as u8).filter(|&it| self.obstacle(it).is_none()).collect()
    }
}

const NO_NETDEV: &str = "has no netdev in the daemon's network namespace";

/// The netdev whose link is the port's, or why there is none.
pub fn netdev_behind<'a>(
    device: &str,
    port: &KernelPort,
    netdevs: &'a Netdevs,
) -> Result<&'a Netdev, &'static str> {
    if port.infiniband {
        return Err("is an InfiniBand port, whose state comes from a subnet manager, not a netdev");
    }
    let own = port.netdev.as_ref().and_then(|(index, _)| netdevs.by_index(*index));
    let own = own.ok_or(NO_NETDEV)?;
    // Drivers call a device on a bond "mlx5_bond_0" or the like, but name a member as its netdev.
    let is_member = device.contains("bond") && netdevs.members(own.ifindex).next().is_none();
    Ok(netdevs.by_index(own.master).filter(|_| is_member).unwrap_or(own))
}

fn unfollowed() -> Port {
    Port::adopted(&Netdev::default(), false)
}

impl Device {
    /// An adopted device that has not been seen yet.
    pub fn awaited(id: DeviceId, name: &str, in_file: bool) -> io::Result<Self> {
        let link_layer = LinkLayer::Ethernet;
        let info =
            DeviceInfo { id, name: name.to_owned(), guid: 0, system_guid: 0, ports: 0, link_layer };
        let kernel = Kernel { in_file: in_file.then(|| name.to_owned()), ..Kernel::default() };
        Ok(Self { kernel: Some(kernel), ..Self::new(info, Vec::new(), false)? })
    }

    /// The device that has come under this one's name. It takes over all that was set by hand, but
    /// not the page or the contexts: for those the old device stays dead.
    pub fn successor(&mut self, id: DeviceId, found: &KernelDevice) -> io::Result<Self> {
        let ports = found.ports.iter().map(|port| port.number).max().unwrap_or(0);
        let link_layer = LinkLayer::Ethernet;
        let (name, guid) = (found.name.clone(), found.guid);
        let info = DeviceInfo { id, name, guid, system_guid: guid, ports, link_layer };
        let mut next = Self::new(info, (0..ports).map(|_| unfollowed()).collect(), false)?;
        next.ports.iter_mut().zip(&mut self.ports).for_each(|(a, b)| std::mem::swap(a, b));
        next.holds = self.holds.iter().copied().filter(|hold| hold.0 <= ports).collect();
        let mut kernel = self.kernel.take().unwrap_or_default();
        kernel.index = Some(found.index);
        kernel.following.resize(ports.into(), Following::No(NO_NETDEV));
        kernel.former.extend(self.audience.keys().map(|(connection, _)| connection));
        next.kernel = Some(kernel);
        (1..=ports).for_each(|number| next.announce(number, &[]));
        Ok(next)
    }

    /// The kernel's device has gone.
    pub fn lose(&mut self, now: Instant) {
        let Some(kernel) = &mut self.kernel else { return };
        kernel.index = None;
        for number in 1..=self.info.ports {
            let events = self.ports[usize::from(number - 1)].rebind(None, now);
            self.announce(number, &events);
        }
    }

    /// Takes over the kernel's present word on which netdev each port has.
    pub fn align(&mut self, found: &KernelDevice, netdevs: &Netdevs, now: Instant) {
        self.info.name.clone_from(&found.name);
        for seen in &found.ports {
            let at = usize::from(seen.number).wrapping_sub(1);
            let following = self.kernel.as_mut().and_then(|it| it.following.get_mut(at));
            let (Some(following), Some(port)) = (following, self.ports.get_mut(at)) else {
                continue;
            };
            let mut events = Vec::new();
            *following = match (netdev_behind(&found.name, seen, netdevs), following.clone()) {
                (Ok(netdev), Following::No(_)) => {
                    *port = Port::adopted(netdev, seen.state == PortState::ACTIVE);
                    Following::Yes
                }
                (Ok(netdev), _) => {
                    events = port.rebind(Some(netdev), now);
                    Following::Yes
                }
                (Err(_), Following::Yes) => {
                    events = port.rebind(None, now);
                    Following::NoNetdevSince(now)
                }
                (Err(_), Following::NoNetdevSince(time)) if now < time + GRACE => continue,
                (Err(reason), _) => {
                    *port = unfollowed();
                    self.holds.retain(|hold| hold.0 != seen.number);
                    Following::No(reason)
                }
            };
            self.announce(seen.number, &events);
        }
    }

    pub fn set_verdict(&mut self, number: u8, active: bool) {
        let events = self.ports[usize::from(number - 1)].set_verdict(active);
        self.announce(number, &events);
    }
}
