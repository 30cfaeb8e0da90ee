//! The IP interfaces over an HCA, which give its connection manager its addresses.

use std::net::IpAddr;
use std::os::fd::OwnedFd;

use nix::errno::Errno;
use uhca_control::cm::InterfaceSpec;
use uhca_link::foreign::ForeignNetdev;
use uhca_link::netdev::Netdev;

use super::host::Partition;
use crate::connection::ConnectionId;
use crate::refusal::{Refusal, Result};
use crate::server::Daemon;
use crate::watch::{Wake, Watched};

pub struct Interface {
    /// It ends with this connection.
    pub owner: ConnectionId,
    source: Watched<ForeignNetdev>,
    pub netdev: Netdev,
}

impl Interface {
    /// Takes in every change that was made before now.
    pub fn refresh(&mut self) {
        if self.source.take_news() {
            // One that was deleted, or has left its namespace, has no addresses.
            self.netdev = self.source.read().unwrap_or_default();
        }
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.netdev.addresses.iter().map(|address| address.ip)
    }
}

impl Daemon {
    pub(crate) fn add_interface(
        &mut self,
        id: ConnectionId,
        InterfaceSpec { port, pkey, ifindex }: InterfaceSpec,
        sockets: [OwnedFd; 2],
    ) -> Result<()> {
        // Its addresses draw the connections of every user on the HCA.
        self.require_admin(id, "give an HCA an IP interface")?;
        let home = self.cm_home(id).and_then(|device| self.devices.get(device));
        let home =
            home.ok_or_else(|| Refusal::new(Errno::ENODEV, "the connection is on no HCA"))?;
        let device = home.info.id;
        if home.fabric_port(port).is_none() {
            let reason = format!("{} has no port {port}", home.info.name);
            return Err(Refusal::new(Errno::EINVAL, reason));
        }
        let source = ForeignNetdev::new(sockets, ifindex.unwrap_or(0))
            .map_err(Refusal::failed("use the sockets"))?;
        let source = (self.watcher.watch(source, Wake::Interface(device)))
            .map_err(Refusal::failed("watch the interface"))?;
        let netdev = ifindex.map_or(Ok(Netdev::default()), |_| source.read());
        let netdev = netdev.map_err(Refusal::failed("read the interface's addresses"))?;
        let slot = self.cm.host(device).partitions.entry(Partition::new(port, pkey)).or_default();
        if let Some(other) = slot.as_ref().filter(|it| it.owner != id) {
            let reason = format!(
                "port {port} already has the interface {:?} with the P_Key {pkey:#06x}, and two \
                 would share a hardware address; end that one, or give another --port or --pkey",
                other.netdev.name
            );
            return Err(Refusal::new(Errno::EADDRINUSE, reason));
        }
        *slot = Some(Interface { owner: id, source, netdev });
        self.refresh_host(device);
        Ok(())
    }
}
