//! What sets an adopted device apart: the kernel says which ports and netdevs it has.

use std::time::{Duration, Instant};

use uhca_link::netdev::{Netdev, Netdevs};
use uhca_link::port::{Event, Port};
use uhca_link::rdma::{KernelDevice, KernelPort};
use uhca_pages::device::PortState;

use crate::peer::ConnectionId;

/// A port that loses its netdev is usually about to go with its device. If it lasts this long, the
/// netdev has moved to another namespace, where the link may well be up.
const NETDEV_GRACE: Duration = Duration::from_secs(1);
const NO_NETDEV: &str = "has no netdev in the daemon's network namespace";

#[derive(Default)]
pub struct Adoption {
    /// The kernel's number for the device, while it is there.
    pub index: Option<u32>,
    /// The name under which the configuration file adopts the device, if it does.
    pub in_file: Option<String>,
    /// These connections have a context on a device that had this name before.
    pub former: Vec<ConnectionId>,
    pub ports: Vec<Port>,
    following: Vec<Following>,
}

#[derive(Clone, Copy)]
enum Following {
    Yes,
    NoNetdevSince(Instant),
    No { reason: &'static str },
}

fn unfollowed() -> Port {
    Port::adopted(&Netdev::default(), false)
}

impl Adoption {
    pub fn new(in_file: Option<String>) -> Self {
        Self { in_file, ..Self::default() }
    }

    /// Says why a port is not followed, in words that come after "port 1 of mlx5_0".
    pub fn obstacle(&self, number: u8) -> Option<&'static str> {
        match self.following.get(usize::from(number).wrapping_sub(1))? {
            Following::No { reason } => Some(reason),
            _ => None,
        }
    }

    pub fn followed(&self) -> Vec<u8> {
        (1..=self.following.len() as u8).filter(|&it| self.obstacle(it).is_none()).collect()
    }

    /// Moves to a device that the kernel has just got.
    pub fn bind(&mut self, index: u32, ports: u8) {
        self.index = Some(index);
        self.ports.resize_with(ports.into(), unfollowed);
        self.following.resize(ports.into(), Following::No { reason: NO_NETDEV });
    }

    /// Takes over the kernel's word on a port's netdev, and returns the events if it has that port.
    pub fn follow_port(
        &mut self,
        device: &KernelDevice,
        seen: &KernelPort,
        netdevs: &Netdevs,
        now: Instant,
    ) -> Option<Vec<Event>> {
        let index = usize::from(seen.number).wrapping_sub(1);
        let following = self.following.get_mut(index)?;
        let port = self.ports.get_mut(index)?;
        let mut events = Vec::new();
        *following = match (netdev_behind(&device.name, seen, netdevs), *following) {
            (Ok(netdev), Following::No { .. }) => {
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
            (Err(_), Following::NoNetdevSince(time)) if now < time + NETDEV_GRACE => return None,
            (Err(reason), _) => {
                *port = unfollowed();
                Following::No { reason }
            }
        };
        Some(events)
    }
}

/// Returns the netdev whose link is the port's, or why there is none.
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
