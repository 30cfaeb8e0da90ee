//! The daemon's part in RoCE v2: it binds the UDP port, and has the kernel steer each packet
//! straight to the process that owns its QP. On lo the port is open only while a process needs
//! it; on other netdevs, which the user has named, QP1 always listens.

mod qp1;
mod relay;
mod sockets;
mod takeover;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_control::device::DeviceId;
use uhca_control::directory::EndpointId;
use uhca_control::message::{Listen, Notice, Reply};
use uhca_ipc::location::UDP_PORT_VAR;
use uhca_wire::roce::Verifier;
use uhca_wire::{Gid, Psn};

use self::relay::Relay;
pub use self::sockets::Place;
use self::sockets::Sockets;
use crate::connection::ConnectionId;
use crate::device::Device;
use crate::refusal::{Refusal, Result};
use crate::requests::Answer;
use crate::server::Daemon;
use crate::shares::Resource;
use crate::state::format;
use crate::watch::{Wake, Watcher};

/// How often the daemon tries again for a UDP port that somebody else has.
const RETRY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Wire {
    /// Each with the port that it was last opened for, against which strays are counted.
    places: BTreeMap<Place, (Sockets, (DeviceId, u8))>,
    /// The last daemon's sockets, which its clients still hold.
    awaited: BTreeMap<Place, format::SocketGroup>,
    /// Whether the state file may be out of date.
    pub has_changed: bool,
    /// The connections that reach local peers by RoCE too.
    forcing: BTreeSet<ConnectionId>,
    /// The netdevs of all ports, as providers were last told.
    netdevs: BTreeSet<u32>,
    /// The netdevs on which the UDP port cannot be had, each with the reason.
    closed_to_us: BTreeMap<u32, String>,
    retry_at: Option<Instant>,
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
        let (sockets, user) = match self.places.entry(place) {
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
        *user = port;
        Ok(sockets)
    }

    /// Why a port on that netdev gets no packets from other hosts.
    pub fn obstacle(&self, ifindex: u32) -> Option<String> {
        self.closed_to_us.get(&ifindex).cloned()
    }

    /// Frees the UDP port, as far as the daemon can: a process may still hold a vault.
    pub fn close(&mut self) {
        self.close_unless(|_, _| false);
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
    ) -> Result<Answer> {
        self.endpoints.check_owner(id, endpoint)?;
        let (place, netdev) = self.place(what.device, what.port, what.ipv6)?;
        let (user, udp_port) = (self.connection(id).user, self.endpoints.directory().udp_port());
        let claim = self.connection(id).account.claim(Resource::Files, 1)?;
        let (is_trusted, account) = (self.is_trusted(id), self.connection(id).account.clone());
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
        let lent = steered.and(lent).map_err(failed)?;
        match what.group.map(|group| Gid(group).ip()) {
            None if is_trusted => Ok((Reply::Done, Some(lent))),
            None => {
                sockets.set_relay(endpoint, None);
                let claims =
                    [account.claim(Resource::Relays, 1)?, account.claim(Resource::Files, 2)?];
                let (relay, socket) = Relay::start(lent, place.ipv6, claims)
                    .map_err(Refusal::failed("relay packets"))?;
                sockets.set_relay(endpoint, Some(relay));
                Ok((Reply::Relayed, Some(socket)))
            }
            Some(group) if group.is_multicast() && group.is_ipv6() == place.ipv6 => {
                Ok((Reply::Done, Some(place.subscriber(group, udp_port).map_err(failed)?)))
            }
            Some(_) => Err(failed(Errno::EINVAL)),
        }
    }

    /// Call it when endpoints or ports have gone, or endpoints have got more QP numbers.
    ///
    /// Sockets that are lent stay open even if their device has gone: the borrower holds the UDP
    /// port anyway, and a new device on that netdev could not have it.
    pub(crate) fn steer(&mut self) {
        let exists =
            |id| self.endpoints.owner(id).is_some() || self.endpoints.blocks(id).next().is_some();
        let netdevs = self.wire.netdevs.clone();
        self.wire.close_unless(|place, sockets| {
            sockets.reclaim(exists) || place.is_on_a_network() && netdevs.contains(&place.ifindex)
        });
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
            self.wire.netdevs = netdevs;
            self.steer();
            self.open_qp1();
            self.ask_to_listen_again();
        }
    }

    /// Listens on every real network that a port is on, so that even a request for no listener is
    /// answered. A UDP port that is taken is reported, and tried again.
    pub(crate) fn open_qp1(&mut self) {
        let udp_port = self.endpoints.directory().udp_port();
        let mut before = std::mem::take(&mut self.wire.closed_to_us);
        let mut has_opened = false;
        for device in self.devices.iter() {
            for (number, port) in (1..).zip(device.ports()) {
                let (ifindex, name) = (port.state().ifindex, &device.info.name);
                if !(Place { ifindex, ipv6: false }).is_on_a_network() {
                    continue;
                }
                let failures = [false, true].map(|ipv6| {
                    let (place, user) = (Place { ifindex, ipv6 }, (device.info.id, number));
                    // A kernel may have no IPv6.
                    self.wire
                        .open(place, user, udp_port, &self.watcher)
                        .err()
                        .filter(|&it| it != Errno::EAFNOSUPPORT)
                });
                let known = before.remove(&ifindex).or_else(|| self.wire.obstacle(ifindex));
                if let Some(errno) = failures[0].or(failures[1]) {
                    let reason = refusal(port.netdev_name(), udp_port, errno).into_reason();
                    // After a restart the last daemon's clients are about to bring the sockets back.
                    if known.as_ref() != Some(&reason) && errno != Errno::EAGAIN {
                        tracing::warn!("{name}/{number} cannot receive: {reason}");
                    }
                    self.wire.closed_to_us.insert(ifindex, reason);
                } else if known.is_some() {
                    tracing::info!("{name}/{number} receives");
                    has_opened = true;
                }
            }
        }
        self.wire.retry_at = (!self.wire.closed_to_us.is_empty()).then(|| Instant::now() + RETRY);
        if has_opened {
            self.ask_to_listen_again();
        }
    }

    fn ask_to_listen_again(&mut self) {
        for notices in self.connections.values_mut().filter_map(|it| it.notices.as_mut()) {
            let _ = notices.send(Notice::ListenAgain);
        }
    }
}
