//! The IP interfaces over an HCA, which give its connection manager its addresses.

use std::net::IpAddr;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::socket::AddressFamily;
use uhca_control::cm::InterfaceSpec;
use uhca_control::device::DeviceId;
use uhca_link::foreign::ForeignNetdev;
use uhca_link::netdev::Netdev;

use super::Cm;
use super::host::Partition;
use crate::client_fd::ClientFd;
use crate::connection::ConnectionId;
use crate::refusal::{Refusal, Result};
use crate::server::Daemon;
use crate::watch::{Wake, Watched};

pub struct Interface {
    /// It ends with this connection.
    pub owner: ConnectionId,
    source: Watched<Arc<ForeignNetdev>>,
    pub netdev: Netdev,
    progress: Progress,
}

#[derive(PartialEq)]
enum Progress {
    Unread,
    BeingRead,
    Read,
}

/// One look at an interface, which is taken off the loop.
pub struct Reading {
    host: DeviceId,
    source: Arc<ForeignNetdev>,
    netdev: Netdev,
}

impl Reading {
    pub fn take(self) -> Self {
        // One that was deleted, or has left its namespace, has no addresses.
        Self { netdev: self.source.read().unwrap_or_default(), ..self }
    }
}

impl Cm {
    /// If there are any, the next survey reads them.
    pub fn has_stale_interfaces(&mut self) -> bool {
        let mut all = self.hosts.values().flat_map(|host| host.partitions.values().flatten());
        self.has_interface_news = all.any(Interface::is_stale);
        self.has_interface_news
    }

    /// Give each to [`Daemon::end_reading`] once it has been taken.
    pub fn begin_readings(&mut self) -> Vec<Reading> {
        let mut readings = Vec::new();
        if !std::mem::take(&mut self.has_interface_news) {
            return readings;
        }
        for (&device, host) in &mut self.hosts {
            for interface in host.partitions.values_mut().flatten().filter(|it| it.is_stale()) {
                interface.progress = Progress::BeingRead;
                let source = Arc::clone(&interface.source);
                readings.push(Reading { host: device, source, netdev: Netdev::default() });
            }
        }
        readings
    }
}

impl Interface {
    fn is_stale(&self) -> bool {
        self.progress != Progress::Read || self.source.has_news()
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.netdev.addresses.iter().map(|address| address.ip)
    }
}

impl Daemon {
    pub(crate) fn end_reading(&mut self, Reading { host, source, netdev }: Reading) {
        let all =
            self.cm.hosts.get_mut(&host).into_iter().flat_map(|it| it.partitions.values_mut());
        if let Some(interface) = all.flatten().find(|it| Arc::ptr_eq(&it.source, &source)) {
            (interface.netdev, interface.progress) = (netdev, Progress::Read);
        }
        self.refresh_host(host);
    }

    pub(crate) fn add_interface(
        &mut self,
        id: ConnectionId,
        InterfaceSpec { port, pkey, ifindex }: InterfaceSpec,
        sockets: [ClientFd; 2],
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
        let [news, questions] = sockets.map(|socket| socket.trusted_socket(AddressFamily::Netlink));
        let source = Arc::new(ForeignNetdev::new([news?, questions?], ifindex.unwrap_or(0)));
        let source = (self.watcher.watch(source, Wake::Interface))
            .map_err(Refusal::failed("watch the interface"))?;
        let slot = self.cm.host(device).partitions.entry(Partition::new(port, pkey)).or_default();
        if let Some(other) = slot.as_ref().filter(|it| it.owner != id) {
            let reason = format!(
                "port {port} already has the interface {:?} with the P_Key {pkey:#06x}, and two \
                 would share a hardware address; end that one, or give another --port or --pkey",
                other.netdev.name
            );
            return Err(Refusal::new(Errno::EADDRINUSE, reason));
        }
        *slot = Some(Interface {
            owner: id,
            source,
            netdev: Netdev::default(),
            progress: Progress::Unread,
        });
        self.cm.has_interface_news = true;
        self.refresh_host(device);
        Ok(())
    }
}
