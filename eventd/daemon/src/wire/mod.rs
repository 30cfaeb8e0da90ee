//! The daemon's part in RoCE v2: it binds the UDP port, and has the kernel steer each packet
//! straight to the process that owns its QP. On lo the port is open only while a process needs
//! it; on other netdevs, which the user has named, QP1 always listens.

mod qp1;
mod sockets;
mod takeover;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;

use nix::errno::Errno;
use uhca_control::device::DeviceId;
use uhca_control::directory::EndpointId;
use uhca_control::message::{Listen, Notice};
use uhca_ipc::location::UDP_PORT_VAR;
use uhca_wire::roce::Verifier;
use uhca_wire::{Gid, Psn};

pub use self::sockets::Place;
use self::sockets::Sockets;
use crate::connection::ConnectionId;
use crate::device::Device;
use crate::refusal::{Refusal, Result};
use crate::server::Daemon;
use crate::shares::Resource;
use crate::state::format;
use crate::watch::{Wake, Watcher};

#[derive(Default)]
pub struct Wire {
    /// Each with the port that it was first opened for, against which strays are counted.
    places: BTreeMap<Place, (Sockets, (DeviceId, u8))>,
    /// The last daemon's sockets, which its clients still hold.
    awaited: BTreeMap<Place, format::SocketGroup>,
    /// Whether the state file may be out of date.
    pub has_changed: bool,
    /// The connections that reach local peers by RoCE too.
    forcing: BTreeSet<ConnectionId>,
    /// The netdevs of all ports, as providers were last told.
    netdevs: BTreeSet<u32>,
    /// Of the last management datagram.
    psn: Psn,
    verifier: Verifier,
}

impl Wire {
    fn open(
        &mut self,
        place: Place,
        port: (DeviceId, u8),
        udp_port: u16,
        watcher: &Watcher,
    ) -> nix::Result<&mut Sockets> {
        let (sockets, _) = match self.places.entry(place) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(_) if self.awaited.contains_key(&place) => return Err(Errno::EAGAIN),
            Entry::Vacant(closed) => {
                place.check_free(udp_port)?;
                let strays = watcher
                    .watch(place.first(udp_port)?, Wake::Strays(place))
                    .map_err(|_| Errno::ENOMEM)?;
                self.has_changed = true;
                closed.insert((Sockets::new(strays, udp_port), port))
            }
        };
        Ok(sockets)
    }

    fn close_unless(&mut self, mut stays: impl FnMut(Place, &mut Sockets) -> bool) {
        self.places.retain(|place, (sockets, _)| {
            let is_kept = stays(*place, sockets);
            if !is_kept {
                sockets.empty_vault();
            }
            is_kept
        });
        self.has_changed = true;
    }
}

/// The UDP port that the environment asks for, or else the configured or the standard one.
pub fn udp_port(configured: Option<u16>) -> anyhow::Result<u16> {
    let Some(text) = std::env::var_os(UDP_PORT_VAR).filter(|text| !text.is_empty()) else {
        return Ok(configured.unwrap_or(uhca_wire::roce::UDP_PORT));
    };
    let port = text.to_str().and_then(|text| text.trim().parse().ok()).filter(|&port| port != 0);
    port.ok_or_else(|| anyhow::anyhow!("{UDP_PORT_VAR} is {text:?}; give a number from 1 to 65535"))
}

fn refusal(netdev: &str, udp_port: u16, errno: Errno) -> Refusal {
    let reason = match errno {
        Errno::EADDRINUSE => format!(
            "UDP port {udp_port} is taken on {netdev:?}, perhaps by Soft-RoCE or another uhca daemon; \
             free it, or give the daemons of all peers another with {UDP_PORT_VAR} or udp_port"
        ),
        Errno::EAGAIN => format!(
            "UDP port {udp_port} on {netdev:?} is held by processes that have not returned since \
             the daemon's restart; let them run, or end them"
        ),
        _ => format!("cannot listen on UDP port {udp_port} of {netdev:?}: {}", errno.desc()),
    };
    Refusal::new(errno, reason)
}

impl Daemon {
    /// The place of a port's sockets, and its netdev's name.
    fn place(&mut self, device: DeviceId, port: u8, ipv6: bool) -> Result<(Place, String)> {
        let ports = self.devices.get_mut(device)?.ports();
        let port =
            ports.get(usize::from(port).wrapping_sub(1)).filter(|port| port.state().ifindex != 0);
        let port = port.ok_or_else(|| Refusal::new(Errno::ENETDOWN, "the port has no netdev"))?;
        Ok((Place { ifindex: port.state().ifindex, ipv6 }, port.netdev_name().to_owned()))
    }

    /// Fails if a port of the device could not listen, so that a user is told before a program is.
    pub(crate) fn check_udp_port(&mut self, device: DeviceId) -> Result<()> {
        let udp_port = self.endpoints.directory().udp_port();
        for port in 1..=self.devices.get_mut(device)?.info.ports {
            if let Ok((place, netdev)) = self.place(device, port, false)
                && !self.wire.places.contains_key(&place)
                && !self.wire.awaited.contains_key(&place)
            {
                place.check_free(udp_port).map_err(|errno| refusal(&netdev, udp_port, errno))?;
            }
        }
        Ok(())
    }

    pub(crate) fn listen(
        &mut self,
        id: ConnectionId,
        endpoint: EndpointId,
        what: Listen,
    ) -> Result<OwnedFd> {
        self.endpoints.check_owner(id, endpoint)?;
        let (place, netdev) = self.place(what.device, what.port, what.ipv6)?;
        let (user, udp_port) = (self.connection(id).user, self.endpoints.directory().udp_port());
        let claim = self.connection(id).account.claim(Resource::Files, 1)?;
        let failed = |errno| refusal(&netdev, udp_port, errno);
        self.look_for_freed_ports();
        self.wire.has_changed = true;
        let sockets = self
            .wire
            .open(place, (what.device, what.port), udp_port, &self.watcher)
            .map_err(failed)?;
        // A subscriber borrows a socket too, which keeps the port this daemon's.
        let lent = sockets.lend(endpoint, user, || Ok((place.member(udp_port)?, claim)));
        let steered = sockets.steer(|id| self.endpoints.blocks(id));
        match what.group.map(|group| Gid(group).ip()) {
            None => steered.and(lent),
            Some(group) if group.is_multicast() && group.is_ipv6() == place.ipv6 => {
                steered.and(lent).and_then(|_| place.subscriber(group, udp_port))
            }
            Some(_) => Err(Errno::EINVAL),
        }
        .map_err(failed)
    }

    /// Call it when endpoints have gone, or got more QP numbers.
    pub(crate) fn steer(&mut self) {
        let exists =
            |id| self.endpoints.owner(id).is_some() || self.endpoints.blocks(id).next().is_some();
        self.wire.close_unless(|place, sockets| sockets.reclaim(exists) || place.is_on_a_network());
        for (sockets, _) in self.wire.places.values() {
            if let Err(errno) = sockets.steer(|id| self.endpoints.blocks(id)) {
                tracing::warn!("cannot steer packets to all processes: {errno}");
            }
        }
    }

    /// Notes whether a connection reaches local peers by RoCE. While any does, all listen on lo.
    pub(crate) fn force_wire(&mut self, id: ConnectionId, forces: bool) {
        let was_forced = !self.wire.forcing.is_empty();
        if forces {
            self.wire.forcing.insert(id);
        } else {
            self.wire.forcing.remove(&id);
        }
        self.endpoints.directory().set_wire_forced(!self.wire.forcing.is_empty());
        if forces && !was_forced {
            self.ask_to_listen_again();
        }
    }

    /// Call it when devices have changed. A socket is bound to one netdev, and ends with it.
    pub(crate) fn follow_netdevs(&mut self) {
        let netdevs: BTreeSet<_> =
            self.devices.iter().flat_map(Device::ports).map(|port| port.state().ifindex).collect();
        if netdevs != self.wire.netdevs {
            self.wire.close_unless(|place, _| netdevs.contains(&place.ifindex));
            self.wire.netdevs = netdevs;
            self.open_qp1();
            self.ask_to_listen_again();
        }
    }

    /// Listens on every real network that a port is on, so that even a request for no listener is
    /// answered. A port that is taken is no error here; it is one for a QP that needs it.
    pub(crate) fn open_qp1(&mut self) {
        let udp_port = self.endpoints.directory().udp_port();
        for device in self.devices.iter() {
            for ((number, port), ipv6) in
                (1..).zip(device.ports()).flat_map(|port| [(port, false), (port, true)])
            {
                let place = Place { ifindex: port.state().ifindex, ipv6 };
                if place.is_on_a_network()
                    && let Err(errno) =
                        self.wire.open(place, (device.info.id, number), udp_port, &self.watcher)
                {
                    tracing::debug!(
                        "{}",
                        refusal(port.netdev_name(), udp_port, errno).into_reason()
                    );
                }
            }
        }
    }

    fn ask_to_listen_again(&mut self) {
        for notices in self.connections.values_mut().filter_map(|it| it.notices.as_mut()) {
            let _ = notices.send(Notice::ListenAgain);
        }
    }
}
