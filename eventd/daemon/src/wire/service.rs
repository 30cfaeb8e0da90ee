//! Which socket groups are open, and to whom their sockets are lent.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_control::message::{Listen, Reply};
use uhca_ipc::location::UDP_PORT_VAR;
use uhca_pages::counters::Counter;
use uhca_pages::device::DeviceId;
use uhca_pages::directory::EndpointId;
use uhca_wire::cm::Mad;
use uhca_wire::roce::Verifier;
use uhca_wire::{Gid, Path, Psn};

use super::group::{GroupKey, SavedGroup, SocketGroup};
use super::relay::Relay;
use crate::caller::Caller;
use crate::endpoints::Endpoints;
use crate::os::watch::{Wake, Watcher};
use crate::outputs::Outputs;
use crate::peer::ConnectionId;
use crate::quota::Resource;
use crate::refusal::{Refusal, Result};
use crate::state::{Row, Table};

/// How often the daemon tries again for a UDP port that somebody else has.
const RETRY: Duration = Duration::from_millis(250);

#[derive(Debug, PartialEq)]
pub enum Output {
    /// Every provider is to ask for its sockets again.
    ListenAgain,
    /// Whether any connection reaches local peers by RoCE, so that all must listen on lo.
    Forced(bool),
    /// A datagram has come to QP1.
    Mad(Path, Box<Mad>),
    /// A packet has reached no endpoint.
    Dropped { device: DeviceId, port: u8, counter: Counter },
}

/// What the wire needs to know of a port.
pub struct EthernetPort {
    pub device: DeviceId,
    pub device_name: String,
    pub number: u8,
    /// This is 0 while the port has no netdev.
    pub ifindex: u32,
    pub netdev: String,
}

pub struct Wire {
    pub(super) udp_port: u16,
    pub(super) watcher: Watcher,
    ports: Vec<EthernetPort>,
    pub(super) netdevs: BTreeSet<u32>,
    pub(super) groups: BTreeMap<GroupKey, SocketGroup>,
    /// These are the last daemon's groups, which its clients still hold.
    pub(super) awaited: BTreeMap<GroupKey, SavedGroup>,
    /// These connections reach local peers by RoCE too.
    forcing: BTreeSet<ConnectionId>,
    /// On these netdevs the UDP port cannot be had, each for its reason.
    obstacles: BTreeMap<u32, String>,
    pub(super) retry_at: Option<Instant>,
    /// The PSN of the last management datagram.
    pub(super) psn: Psn,
    pub(super) verifier: Verifier,
    pub(super) saved: Table<SavedGroup>,
    pub(super) outputs: Outputs<Output>,
}

/// Returns the UDP port that the environment asks for, or else the configured or the standard one.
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

impl Wire {
    pub fn new(udp_port: u16, watcher: Watcher) -> Self {
        Self {
            udp_port,
            watcher,
            ports: Vec::new(),
            netdevs: BTreeSet::new(),
            groups: BTreeMap::new(),
            awaited: BTreeMap::new(),
            forcing: BTreeSet::new(),
            obstacles: BTreeMap::new(),
            retry_at: None,
            psn: Psn::default(),
            verifier: Verifier::default(),
            saved: Table::default(),
            outputs: Outputs::default(),
        }
    }

    pub fn output(&mut self) -> Option<Output> {
        self.outputs.pop()
    }

    /// Says why a port on that netdev gets no packets from other hosts.
    pub fn obstacle(&self, ifindex: u32) -> Option<String> {
        self.obstacles.get(&ifindex).cloned()
    }

    /// Takes the ports as they are now. A socket is bound to one netdev, and ends with it.
    pub fn set_ports(&mut self, ports: Vec<EthernetPort>, endpoints: &Endpoints) {
        let netdevs: BTreeSet<_> = ports.iter().map(|port| port.ifindex).collect();
        self.ports = ports;
        if netdevs != self.netdevs {
            self.netdevs = netdevs;
            self.steer(endpoints);
            self.open_qp1();
            self.outputs.push_once(Output::ListenAgain);
        }
    }

    /// Returns the key of a port's group, and its netdev's name.
    pub(super) fn key_of(&self, what: &Listen) -> Result<(GroupKey, String)> {
        let is_meant = |it: &&EthernetPort| it.device == what.device && it.number == what.port;
        let port = self.ports.iter().find(is_meant).filter(|port| port.ifindex != 0);
        let port = port.ok_or_else(|| Refusal::new(Errno::ENETDOWN, "the port has no netdev"))?;
        Ok((GroupKey { ifindex: port.ifindex, ipv6: what.ipv6 }, port.netdev.clone()))
    }

    fn open(&mut self, key: GroupKey, port: (DeviceId, u8)) -> nix::Result<&mut SocketGroup> {
        let group = match self.groups.entry(key) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(_) if self.awaited.contains_key(&key) => return Err(Errno::EAGAIN),
            Entry::Vacant(closed) => {
                key.check_free(self.udp_port)?;
                let wake = Wake::Qp1 { ifindex: key.ifindex, ipv6: key.ipv6 };
                let socket = self.watcher.watch(key.first(self.udp_port)?, wake);
                closed.insert(SocketGroup::new(
                    socket.map_err(|_| Errno::ENOMEM)?,
                    self.udp_port,
                    port,
                ))
            }
        };
        group.port = port;
        Ok(group)
    }

    pub(super) fn save(&mut self) {
        let exists = |key| self.groups.contains_key(&key) || self.awaited.contains_key(&key);
        self.saved.retain(|row| exists(row.key()));
        for (key, group) in &self.groups {
            self.saved.put(group.saved(*key));
        }
    }

    /// Fails if a port of the device could not listen, so that a user is told before a program is.
    pub fn check_udp_port(&self, device: DeviceId) -> Result<()> {
        for port in self.ports.iter().filter(|port| port.device == device && port.ifindex != 0) {
            let key = GroupKey { ifindex: port.ifindex, ipv6: false };
            if !self.groups.contains_key(&key) && !self.awaited.contains_key(&key) {
                let free = key.check_free(self.udp_port);
                free.map_err(|errno| refusal(&port.netdev, self.udp_port, errno))?;
            }
        }
        Ok(())
    }

    /// Returns a socket on which one of the caller's endpoints gets its packets.
    pub fn listen(
        &mut self,
        caller: &Caller,
        endpoint: EndpointId,
        what: Listen,
        endpoints: &Endpoints,
    ) -> Result<(Reply, OwnedFd)> {
        self.forget_freed_groups();
        let lent = self.lend(caller, endpoint, what, endpoints);
        self.save();
        lent
    }

    fn lend(
        &mut self,
        caller: &Caller,
        endpoint: EndpointId,
        what: Listen,
        endpoints: &Endpoints,
    ) -> Result<(Reply, OwnedFd)> {
        let (key, netdev) = self.key_of(&what)?;
        let udp_port = self.udp_port;
        let account = &caller.account;
        let claim = account.claim(Resource::Files, 1)?;
        let failed = |errno| refusal(&netdev, udp_port, errno);
        let sockets = self.open(key, (what.device, what.port)).map_err(failed)?;
        // A subscriber borrows a socket too, which keeps the port this daemon's.
        let lent = sockets.lend(endpoint, caller.user, || Ok((key.member(udp_port)?, claim)));
        let steered = sockets.steer(endpoints);
        let lent = steered.and(lent).map_err(failed)?;
        match what.group.map(|group| Gid(group).ip()) {
            None if caller.is_trusted => Ok((Reply::Done, lent)),
            None => {
                sockets.set_relay(endpoint, None);
                let claims =
                    [account.claim(Resource::Relays, 1)?, account.claim(Resource::Files, 2)?];
                let (relay, socket) = Relay::start(lent, key.ipv6, claims)
                    .map_err(Refusal::failed("relay packets"))?;
                sockets.set_relay(endpoint, Some(relay));
                Ok((Reply::Relayed, socket))
            }
            Some(group) if group.is_multicast() && group.is_ipv6() == key.ipv6 => {
                Ok((Reply::Done, key.subscriber(group, udp_port).map_err(failed)?))
            }
            Some(_) => Err(failed(Errno::EINVAL)),
        }
    }

    /// Takes back the sockets of endpoints that have gone, and steers each block to its owner.
    ///
    /// Sockets that are lent stay open even if their device has gone: the borrower holds the UDP
    /// port anyway, and a new device on that netdev could not have it.
    pub fn steer(&mut self, endpoints: &Endpoints) {
        let exists = |id| endpoints.owner(id).is_some() || endpoints.blocks(id).next().is_some();
        self.groups.retain(|key, group| {
            let is_lent = group.reclaim(exists);
            let stays = is_lent || key.is_on_a_network() && self.netdevs.contains(&key.ifindex);
            if !stays {
                group.empty_vault();
            }
            stays
        });
        for group in self.groups.values() {
            if let Err(errno) = group.steer(endpoints) {
                tracing::warn!("cannot steer packets to all processes: {errno}");
            }
        }
        self.save();
    }

    /// Frees the UDP port, as far as the daemon can: a process may still hold a socket.
    pub fn close(&mut self) {
        for group in std::mem::take(&mut self.groups).values_mut() {
            group.empty_vault();
        }
    }

    /// Notes whether a connection reaches local peers by RoCE.
    pub fn set_forced(&mut self, id: ConnectionId, forces: bool) {
        let was_forced = !self.forcing.is_empty();
        if forces {
            self.forcing.insert(id);
        } else {
            self.forcing.remove(&id);
        }
        if forces && !was_forced {
            self.outputs.push(Output::Forced(true));
            self.outputs.push(Output::ListenAgain);
        } else if was_forced && self.forcing.is_empty() {
            self.outputs.push(Output::Forced(false));
        }
    }

    /// Listens on every real network that a port is on, so that even a request for no listener is
    /// answered. A UDP port that is taken is reported, and tried again.
    pub fn open_qp1(&mut self) {
        let mut before = std::mem::take(&mut self.obstacles);
        let ports = std::mem::take(&mut self.ports);
        for &EthernetPort { device, ref device_name, number, ifindex, ref netdev } in &ports {
            if !(GroupKey { ifindex, ipv6: false }).is_on_a_network() {
                continue;
            }
            let [ipv4, ipv6] = [false, true].map(|ipv6| {
                let failure = self.open(GroupKey { ifindex, ipv6 }, (device, number)).err();
                // A kernel may have no IPv6.
                failure.filter(|&errno| errno != Errno::EAFNOSUPPORT)
            });
            let known = before.remove(&ifindex).or_else(|| self.obstacle(ifindex));
            if let Some(errno) = ipv4.or(ipv6) {
                let reason = refusal(netdev, self.udp_port, errno).into_reason();
                // After a restart the last daemon's clients are about to bring the sockets back.
                if known.as_ref() != Some(&reason) && errno != Errno::EAGAIN {
                    tracing::warn!("{device_name}/{number} cannot receive: {reason}");
                }
                self.obstacles.insert(ifindex, reason);
            } else if known.is_some() {
                tracing::info!("{device_name}/{number} receives");
                self.outputs.push_once(Output::ListenAgain);
            }
        }
        self.ports = ports;
        self.retry_at = (!self.obstacles.is_empty()).then(|| Instant::now() + RETRY);
        self.save();
    }

    /// Starts afresh wherever no socket of the last daemon, or of whoever had the port, is left.
    pub fn forget_freed_groups(&mut self) {
        let before = self.awaited.len();
        self.awaited.retain(|key, _| {
            self.netdevs.contains(&key.ifindex) && key.check_free(self.udp_port).is_err()
        });
        if self.awaited.len() < before {
            self.open_qp1();
            self.outputs.push_once(Output::ListenAgain);
        } else if self.retry_at.is_some_and(|time| time <= Instant::now()) {
            self.open_qp1();
        }
    }
}
