//! One device: its ports, its page, and the contexts that get its events.

mod gid_moves;
mod speed;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_control::admin::{Cause, DeviceReport, EventReport, PortReport};
use uhca_control::driver::DriverInfo;
use uhca_control::event::{EventKind, EventRecord};
use uhca_control::fabric::{NodeId, NodeSpec, PortId};
use uhca_control::gid_order::GidOrder;
use uhca_control::restart::ReportedState;
use uhca_link::netdev::{Change, Netdevs};
use uhca_link::port::{Event, GidMove, Port};
use uhca_link::rdma::KernelDevice;
use uhca_pages::device::{DeviceId, DeviceInfo, DevicePage, LinkLayer, PortState};
use uhca_pages::faults::PacketFaults;
use uhca_pages::shared::{Page, Rights};
use uhca_pages::speed::LinkSpeed;

use super::adoption::Adoption;
use super::subscribers::{ContextKey, Subscribers};
use crate::os::clock::epoch_nanos;
use crate::peer::{ConnectionId, Scope};
use crate::refusal::{Refusal, Result};

pub enum Kind {
    /// The device is uhca's own, and each port follows a netdev.
    Ethernet { origin: Origin, ports: Vec<Port> },
    /// The device is the kernel's, and only its port events are the daemon's.
    Adopted(Adoption),
    /// The ports follow a subnet: the simulated fabric, or the one at the end of a driver's links.
    Hca(Hca),
    /// Each port follows an Ethernet link of a driver.
    Driven(Vec<Port>),
}

/// What has made a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Run,
    Hand,
    Configuration,
}

pub struct Hca {
    pub node: NodeId,
    pub spec: NodeSpec,
    /// The states of the ports, as they were last published.
    pub ports: Vec<PortState>,
}

pub struct Device {
    pub info: DeviceInfo,
    pub driver: Option<DriverInfo>,
    pub(super) kind: Kind,
    pub(super) subscribers: Subscribers,
    /// The events that have been sent and not yet reported, each with its port's netdev.
    pub(super) reports: Vec<(EventReport, u32)>,
    holds: BTreeSet<(u8, Scope)>,
    /// This counts how often each Ethernet port has gone down.
    link_downed: BTreeMap<u8, u64>,
    /// Of the entries for one port, the last is in force.
    faults: Vec<(u8, Scope, PacketFaults)>,
    speeds: Vec<(u8, Scope, LinkSpeed)>,
    gid_moves: Vec<(u8, Scope, GidMove)>,
    page: Page,
    page_fd: OwnedFd,
}

pub fn ethernet_info(id: DeviceId, name: String, guid: u64, ports: u8) -> DeviceInfo {
    let link_layer = LinkLayer::Ethernet;
    DeviceInfo { id, name, guid, system_guid: guid, ports, link_layer, has_driver: false }
}

impl Device {
    pub(super) fn new(info: DeviceInfo, kind: Kind) -> Result<Self> {
        let (page, page_fd) = Page::create("uhca-device", info.page_words(), Rights::Read)
            .map_err(Refusal::failed("make the device's page"))?;
        let device = Self {
            info,
            driver: None,
            kind,
            subscribers: Subscribers::default(),
            reports: Vec::new(),
            holds: BTreeSet::new(),
            link_downed: BTreeMap::new(),
            faults: Vec::new(),
            speeds: Vec::new(),
            gid_moves: Vec::new(),
            page,
            page_fd,
        };
        for number in 1..=device.info.ports {
            device.page().start_generations(number, epoch_nanos() >> 2);
        }
        for (number, port) in (1..).zip(device.ports()) {
            device.page().publish(number, port.state());
            device.page().set_carrier(number, port.carrier());
        }
        for (number, state) in (1..).zip(device.hca_ports()) {
            device.page().publish(number, state);
        }
        Ok(device)
    }

    pub fn origin(&self) -> Option<Origin> {
        match self.kind {
            Kind::Ethernet { origin, .. } => Some(origin),
            Kind::Adopted(_) | Kind::Hca(_) | Kind::Driven(_) => None,
        }
    }

    pub fn gid_order(&self) -> Option<GidOrder> {
        self.origin().and(self.ports().first()).map(Port::gid_order)
    }

    pub fn adoption(&self) -> Option<&Adoption> {
        match &self.kind {
            Kind::Adopted(adoption) => Some(adoption),
            Kind::Ethernet { .. } | Kind::Hca(_) | Kind::Driven(_) => None,
        }
    }

    pub fn hca(&self) -> Option<&Hca> {
        match &self.kind {
            Kind::Hca(hca) => Some(hca),
            Kind::Ethernet { .. } | Kind::Adopted(_) | Kind::Driven(_) => None,
        }
    }

    /// Returns the Ethernet ports. An HCA has none.
    pub fn ports(&self) -> &[Port] {
        match &self.kind {
            Kind::Ethernet { ports, .. }
            | Kind::Adopted(Adoption { ports, .. })
            | Kind::Driven(ports) => ports,
            Kind::Hca(_) => &[],
        }
    }

    fn ports_mut(&mut self) -> &mut [Port] {
        match &mut self.kind {
            Kind::Ethernet { ports, .. }
            | Kind::Adopted(Adoption { ports, .. })
            | Kind::Driven(ports) => ports,
            Kind::Hca(_) => &mut [],
        }
    }

    fn hca_ports(&self) -> &[PortState] {
        self.hca().map_or(&[], |hca| &hca.ports)
    }

    /// Returns the port of the fabric that this one stands for, if any.
    pub fn fabric_port(&self, number: u8) -> Option<PortId> {
        let node = self.hca().filter(|_| self.info.is_of_fabric())?.node;
        (1..=self.info.ports).contains(&number).then_some(PortId { node, number })
    }

    pub fn page(&self) -> DevicePage<'_> {
        DevicePage(&self.page)
    }

    pub fn share_page(&self) -> Result<OwnedFd> {
        self.page_fd.try_clone().map_err(Refusal::failed("share a page"))
    }

    pub fn link_downed(&self, number: u8) -> u64 {
        self.link_downed.get(&number).copied().unwrap_or(0)
    }

    pub fn contexts(&self) -> usize {
        self.subscribers.len()
    }

    /// Whether the user has held a port, or given one a hold-down time or a fault.
    pub fn has_settings(&self) -> bool {
        !self.faults.is_empty()
            || !self.speeds.is_empty()
            || !self.gid_moves.is_empty()
            || self.ports().iter().any(|it| it.is_held() || !it.hold_down().is_zero())
    }

    pub(super) fn check_followed(&self, number: u8) -> Result<()> {
        let Some(why) = self.adoption().and_then(|it| it.obstacle(number)) else { return Ok(()) };
        let reason = format!("port {number} of {} is not adopted: it {why}", self.info.name);
        Err(Refusal::new(Errno::EOPNOTSUPP, reason))
    }

    /// Refuses an adopted device, for which `lack` says what cannot be had.
    pub(super) fn check_own(&self, lack: &str) -> Result<()> {
        let Kind::Adopted(_) = self.kind else { return Ok(()) };
        let reason = format!("{} is the kernel's device, so {lack}", self.info.name);
        Err(Refusal::new(Errno::EOPNOTSUPP, reason))
    }

    /// Refuses an HCA, with a `remedy` that may name it by its GUID.
    pub(super) fn check_not_hca(&self, remedy: impl FnOnce(String) -> String) -> Result<()> {
        let Some(Hca { spec, .. }) = self.hca().filter(|_| self.info.is_of_fabric()) else {
            return Ok(());
        };
        let remedy = remedy(format!("{:#018x}", spec.guid));
        let name = &self.info.name;
        let reason = format!("{name} is the HCA {:?} of the fabric; {remedy}", spec.description);
        Err(Refusal::new(Errno::EOPNOTSUPP, reason))
    }

    fn check_port(&self, number: u8) -> Result<()> {
        self.check_followed(number)?;
        if (1..=self.info.ports).contains(&number) {
            return Ok(());
        }
        let name = &self.info.name;
        let reason = format!("{name} has no port {number}; `uhca link show` lists its ports");
        Err(Refusal::new(Errno::EINVAL, reason))
    }

    /// Refuses a port that only its cable in the fabric can take down.
    fn check_settable(&self, number: u8) -> Result<()> {
        self.check_port(number)?;
        self.check_not_hca(|guid| {
            format!(
                "its ports follow their cables and the subnet manager, \
                 so use `uhca fabric cable {guid}/{number} down|up`"
            )
        })
    }

    /// Takes news of a netdev, and says whether it concerned this device.
    pub(super) fn observe(&mut self, change: Change, now: Instant) -> bool {
        let mut concerned = false;
        for number in 1..=self.ports().len() as u8 {
            if let Some(events) = self.ports_mut()[usize::from(number - 1)].observe(change, now) {
                self.announce(number, &events);
                concerned = true;
            }
        }
        concerned
    }

    pub(super) fn change_port(&mut self, number: u8, change: impl FnOnce(&mut Port) -> Vec<Event>) {
        let events = change(&mut self.ports_mut()[usize::from(number - 1)]);
        self.announce(number, &events);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.ports().iter().filter_map(Port::deadline).min()
    }

    pub(super) fn expire(&mut self, now: Instant) {
        for number in 1..=self.ports().len() as u8 {
            self.change_port(number, |port| port.expire(now));
        }
    }

    /// The subnet of a driver's InfiniBand port learns of a hold by [`Self::is_held`].
    pub fn hold(&mut self, number: u8, scope: Scope, held: bool) -> Result<()> {
        self.check_settable(number)?;
        if held {
            self.holds.insert((number, scope));
        } else {
            self.holds.remove(&(number, scope));
        }
        let held = self.is_held(number);
        if self.hca().is_none() {
            self.change_port(number, |port| port.set_held(held));
        }
        Ok(())
    }

    pub fn is_held(&self, number: u8) -> bool {
        self.holds.iter().any(|(port, _)| *port == number)
    }

    pub(super) fn is_held_permanently(&self, number: u8) -> bool {
        self.holds.contains(&(number, Scope::Permanent))
    }

    /// Permanent faults replace all others of the port. A connection's replace only its own.
    pub fn set_faults(&mut self, number: u8, scope: Scope, faults: PacketFaults) -> Result<()> {
        self.check_own("its packets do not pass through uhca and can have no faults")?;
        self.check_port(number)?;
        if !faults.is_in_range() {
            return Err(Refusal::new(
                Errno::EINVAL,
                "a chance, the delay or the rate is out of range",
            ));
        }
        let is_replaced = |other| scope == Scope::Permanent || scope == other;
        self.faults.retain(|&(port, other, _)| port != number || !is_replaced(other));
        if !faults.is_none() {
            self.faults.push((number, scope, faults));
        }
        let last = self.faults.iter().rfind(|(port, ..)| *port == number);
        self.page().set_faults(number, last.map(|(.., faults)| *faults).unwrap_or_default());
        Ok(())
    }

    pub(super) fn permanent_faults(&self, number: u8) -> Option<PacketFaults> {
        let found = self.faults.iter().find(|it| it.0 == number && it.1 == Scope::Permanent);
        found.map(|(.., faults)| *faults)
    }

    /// Ends a connection's faults and holds, and says whether a port's state may have changed.
    pub(super) fn end_scope(&mut self, connection: ConnectionId) -> bool {
        let ended = Scope::Connection(connection);
        for (number, scope, _) in self.faults.clone() {
            if scope == ended {
                let _ = self.set_faults(number, scope, PacketFaults::default());
            }
        }
        let held: Vec<_> = self.holds.iter().filter(|hold| hold.1 == ended).copied().collect();
        for &(number, scope) in &held {
            let _ = self.hold(number, scope, false);
        }
        let had_speeds = self.end_speeds(ended);
        let had_moves = self.end_gid_moves(ended);
        !held.is_empty() || had_speeds || had_moves
    }

    /// Tells a context of an earlier daemon how its ports differ from what it has been told.
    pub(super) fn catch_up(&mut self, context: ContextKey, reported: &[ReportedState]) {
        for (number, reported) in (1..=self.info.ports).zip(reported) {
            let now = ReportedState::of(self.page(), number);
            let port = self.ports().get(usize::from(number - 1));
            let flaps =
                port.map_or(0, |port| port.flaps_since(reported.carrier, reported.is_active));
            self.subscribers.send_to(context, reported.events_until(now, flaps), number.into());
            if reported.injected_speed != now.injected_speed {
                self.subscribers.send_to(context, std::iter::once(EventKind::DeviceSpeedChange), 0);
            }
        }
    }

    pub fn set_hold_down(&mut self, number: u8, time: Duration) -> Result<()> {
        self.check_settable(number)?;
        let port = self.ports_mut().get_mut(usize::from(number - 1)).ok_or_else(|| {
            let reason = "an InfiniBand port has no hold-down time; its manager makes it active";
            Refusal::new(Errno::EOPNOTSUPP, reason)
        })?;
        port.set_hold_down(time);
        self.expire(Instant::now());
        Ok(())
    }

    /// Sends an event that no change of state stands behind.
    pub fn inject(&mut self, number: u8, kind: EventKind) -> Result<()> {
        let number = if kind == EventKind::DeviceFatal {
            0
        } else {
            self.check_port(number).map(|()| number)?
        };
        self.send_events(number, number.into(), &[Event { kind, cause: Cause::Injected }]);
        Ok(())
    }

    /// Ends the device. Its subscribers stay, since they may still have events to take.
    pub(super) fn remove(&mut self) {
        for number in 1..=self.hca_ports().len() as u8 {
            let mut state = self.page().read(number);
            state.state = PortState::DOWN;
            state.phys_state = PortState::DISABLED;
            self.set_hca_port(number, state);
        }
        for port in self.ports_mut() {
            port.set_held(true);
        }
        for (number, port) in (1..).zip(self.ports()) {
            self.page().publish(number, port.state());
        }
        self.page().set_removed();
        let event = Event { kind: EventKind::DeviceFatal, cause: Cause::Removed };
        self.send_events(0, EventRecord::LAST, &[event]);
    }

    /// Publishes the state of an HCA's port, and says whether it is a new one.
    pub(super) fn set_hca_port(&mut self, number: u8, state: PortState) -> bool {
        let Kind::Hca(hca) = &mut self.kind else { return false };
        let known = &mut hca.ports[usize::from(number - 1)];
        let is_new = *known != state;
        if is_new {
            DevicePage(&self.page).publish(number, &state);
            *known = state;
        }
        is_new
    }

    /// Makes the device that has come under an adopted one's name. It takes over all that was set
    /// by hand, but not the page or the contexts: for those the old device stays dead.
    pub(super) fn successor(&mut self, id: DeviceId, found: &KernelDevice) -> Result<Self> {
        let ports = found.ports.iter().map(|port| port.number).max().unwrap_or(0);
        let info = ethernet_info(id, found.name.clone(), found.guid, ports);
        let mut next = Self::new(info, Kind::Adopted(Adoption::default()))?;
        std::mem::swap(&mut next.kind, &mut self.kind);
        if let Kind::Adopted(adoption) = &mut next.kind {
            adoption.bind(found.index, ports);
            adoption.former.extend(self.subscribers.connections());
        }
        next.holds = self.holds.iter().copied().filter(|hold| hold.0 <= ports).collect();
        for number in 1..=ports {
            next.announce(number, &[]);
        }
        Ok(next)
    }

    /// Takes the ports down, since the kernel's device has gone.
    pub(super) fn lose_kernel_device(&mut self, now: Instant) {
        let Kind::Adopted(adoption) = &mut self.kind else { return };
        adoption.index = None;
        for number in 1..=self.info.ports {
            self.change_port(number, |port| port.rebind(None, now));
        }
    }

    /// Takes over the kernel's present word on the name, and on which netdev each port has.
    pub(super) fn follow_kernel(&mut self, found: &KernelDevice, netdevs: &Netdevs, now: Instant) {
        self.info.name.clone_from(&found.name);
        for seen in &found.ports {
            let Kind::Adopted(adoption) = &mut self.kind else { return };
            let Some(events) = adoption.follow_port(found, seen, netdevs, now) else { continue };
            if adoption.obstacle(seen.number).is_some() {
                self.holds.retain(|hold| hold.0 != seen.number);
            }
            self.announce(seen.number, &events);
        }
    }

    pub(super) fn set_driver_state(&mut self, number: u8, active: bool) {
        self.change_port(number, |port| port.set_driver_state(active));
    }

    pub fn report(&self) -> DeviceReport {
        let report = |number, state: &PortState| PortReport {
            netdev: String::new(),
            ifindex: 0,
            state: state.state,
            phys_state: state.phys_state,
            active_mtu: state.active_mtu,
            held: self.is_held(number),
            hold_down_millis: 0,
            faults: self.page().faults(number).1,
            injected_speed: self.page().injected_speed(number),
            gids: Vec::new(),
            lids: None,
            lmc: state.subnet.lmc,
            capabilities: u64::from(state.subnet.capability_mask2) << 32
                | u64::from(state.subnet.capability_mask),
            cannot_receive: None,
        };
        let on_netdevs = (1..=self.info.ports).zip(self.ports()).map(|(number, port)| PortReport {
            netdev: port.netdev_name().to_owned(),
            ifindex: port.state().ifindex,
            held: port.is_held(),
            hold_down_millis: port.hold_down().as_millis() as u32,
            gids: port.gids().collect(),
            ..report(number, port.state())
        });
        let on_fabric =
            (1..=self.info.ports).zip(self.hca_ports()).map(|(number, port)| PortReport {
                gids: (0..).zip(port.gids).filter(|(_, gid)| gid[8..] != [0; 8]).collect(),
                lids: Some((port.subnet.lid, port.subnet.sm_lid)),
                ..report(number, port)
            });
        DeviceReport {
            info: self.info.clone(),
            automatic: self.origin() == Some(Origin::Run) || self.info.is_of_fabric(),
            driver: self.driver.as_ref().map(|driver| driver.name.clone()),
            gid_order: self.gid_order(),
            ports: on_netdevs.chain(on_fabric).collect(),
            contexts: self.contexts() as u32,
            dropped_events: self.subscribers.dropped(),
        }
    }

    /// Publishes the state before the events, so that a query on one sees this state or a later one.
    fn announce(&mut self, number: u8, events: &[Event]) {
        let port = &self.ports()[usize::from(number - 1)];
        let carrier = port.carrier();
        if self.page().read(number) != *port.state() {
            self.page().publish(number, port.state());
        }
        self.send_events(number, number.into(), events);
        self.page().set_carrier(number, carrier);
        let downs = events.iter().filter(|event| event.kind == EventKind::PortErr).count();
        *self.link_downed.entry(number).or_default() += downs as u64;
    }

    pub(super) fn send_events(&mut self, port: u8, element: u64, events: &[Event]) {
        let nanos = epoch_nanos();
        self.subscribers.send(events.iter().map(|event| event.kind), element);
        let ifindex =
            self.ports().get(usize::from(port).wrapping_sub(1)).map_or(0, |it| it.state().ifindex);
        for &Event { kind, cause } in events {
            let device = self.info.name.clone();
            self.reports
                .push((EventReport { nanos, device, port, kind, cause, missed: 0 }, ifindex));
        }
    }
}
