//! The I/O around the connection manager: programs' calls, and QP1.

mod clients;
mod counting;
mod host;
pub mod interfaces;
mod journal;
mod subnet;

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, UdpSocket};
use std::time::Instant;

use nix::errno::Errno;
use uhca_cm::{Manager, Output, Owner, PortView};
use uhca_control::cm::{Action, CmReply, CmRequest};
use uhca_control::device::{DeviceId, PortState};
use uhca_wire::cm::Mad;
use uhca_wire::{Gid, Path};

use self::clients::Clients;
use self::host::Host;
pub use self::journal::JOURNAL;
use self::journal::Journal;
use crate::connection::ConnectionId;
use crate::refusal::{Refusal, Result};
use crate::server::Daemon;

pub struct Cm {
    /// That of the Ethernet devices.
    pub manager: Manager,
    epoch: Instant,
    /// The HCAs that have had ids or interfaces.
    hosts: BTreeMap<DeviceId, Host>,
    /// Those of the last daemon's hosts that nobody has used since.
    dormant: BTreeMap<DeviceId, Manager>,
    homes: HashMap<ConnectionId, DeviceId>,
    /// Whether an IP interface of a host may have changed since the last survey began.
    pub has_interface_news: bool,
    clients: Clients,
    journal: Journal,
}

fn seed() -> u64 {
    RandomState::new().hash_one(0)
}

impl Cm {
    fn host(&mut self, device: DeviceId) -> &mut Host {
        self.hosts.get_mut(&device).expect("a host outlives the connections that are on it")
    }

    pub fn is_idle(&self) -> bool {
        self.manager.is_idle()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let managers = self.hosts.values().map(|host| &host.manager).chain([&self.manager]);
        let protocol = managers.filter_map(Manager::deadline).map(|time| self.epoch + time);
        let on_fabric = self.hosts.values().flat_map(|host| &host.searches).map(|it| it.next_look);
        on_fabric.chain(protocol).chain(self.clients.deadline()).min()
    }

    pub fn receive(&mut self, path: &Path, mad: Mad) {
        self.manager.receive(path, mad, self.epoch.elapsed());
    }

    fn expire(&mut self) {
        let now = Instant::now();
        self.look_for_absent(now);
        self.manager.expire(now - self.epoch);
    }
}

fn is_this_hosts(ip: IpAddr) -> bool {
    UdpSocket::bind((ip, 0)).err().and_then(|error| error.raw_os_error())
        != Some(libc::EADDRNOTAVAIL)
}

impl Daemon {
    /// Call it when a connection has ended.
    pub(crate) fn leave_cm(&mut self, id: ConnectionId) {
        self.cm.take_leave(id);
        if let Some(device) = self.cm.homes.remove(&id) {
            let host = self.cm.host(device);
            host.partitions.values_mut().for_each(|slot| _ = slot.take_if(|it| it.owner == id));
            self.refresh_host(device);
        }
    }

    fn call_cm(&mut self, id: ConnectionId, request: CmRequest) -> Result<CmReply> {
        let owner = self.owner_of_ids(id)?;
        if let Some(device) = self.cm_home(id) {
            return self.call_host(device, owner, request);
        }
        let mut bound = None;
        if let CmRequest::On(_, action) = &request {
            match action {
                Action::Bind(address) => bound = Some(address.ip),
                Action::ResolveAddress { source, .. } => bound = source.map(|source| source.ip),
                _ => {}
            }
            if matches!(action, Action::Listen { .. } | Action::ResolveAddress { .. }) {
                self.open_qp1();
            }
        }
        let reply = self.cm.manager.call(owner, request, self.cm.epoch.elapsed());
        if let Some((handle, lookup)) = self.cm.manager.take_lookup() {
            self.routes.resolve(Some(id), handle, lookup);
        }
        reply.map_err(|uhca_cm::Error(errno, reason)| match Errno::from_raw(errno) {
            Errno::ENODEV if bound.is_some_and(|ip| !is_this_hosts(ip)) => {
                Refusal::new(Errno::EADDRNOTAVAIL, "that is no address of this host")
            }
            errno => Refusal::new(errno, reason),
        })
    }

    fn call_host(&mut self, device: DeviceId, owner: Owner, request: CmRequest) -> Result<CmReply> {
        self.refresh_host(device);
        let is_there = self.devices.get(device).is_some();
        let now = self.cm.epoch.elapsed();
        let reply = self.cm.host(device).manager.call(owner, request, now);
        reply.map_err(|uhca_cm::Error(errno, reason)| match Errno::from_raw(errno) {
            Errno::ENODEV if is_there => {
                let reason = "no interface of this node has that address; see `uhca ipoib`";
                Refusal::new(Errno::EADDRNOTAVAIL, reason)
            }
            errno => Refusal::new(errno, reason),
        })
    }

    /// Call it when devices have changed.
    pub(crate) fn show_ports_to_cm(&mut self) {
        let mut ports = Vec::new();
        for device in self.devices.iter() {
            ports.extend((1..).zip(device.ports()).map(|(number, port)| PortView {
                device: device.info.id,
                guid: device.info.guid,
                number,
                ifindex: port.state().ifindex,
                active: port.state().state == PortState::ACTIVE,
                mtu: port.state().active_mtu,
                gids: port.gids().map(|(index, gid)| (index as u8, Gid(gid))).collect(),
                hardware: port.hardware(),
                membership: None,
            }));
        }
        self.cm.manager.set_ports(ports, self.cm.epoch.elapsed());
        self.refresh_hosts();
        let Cm { hosts, homes, clients, .. } = &mut self.cm;
        hosts.retain(|device, _| {
            self.devices.get(*device).is_some()
                || homes.values().any(|home| home == device)
                || clients.any_is_on(*device)
        });
        self.run_cm();
    }

    /// Carries out all that the manager has to do now.
    pub(crate) fn run_cm(&mut self) {
        self.cm.expire();
        while let Some(output) = self.cm.manager.output() {
            match output {
                Output::Event(owner, event) => self.tell_within_share(owner, event),
                Output::Send(ifindex, path, mad) => self.send_mad(ifindex, &path, &mad),
                Output::Lookup(handle, lookup) => self.routes.resolve(None, handle, lookup),
                // None of its ports is in a subnet.
                Output::Forward(..) => {}
            }
        }
        self.run_hosts();
        self.send_cm_events();
    }
}
