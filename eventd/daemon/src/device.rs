//! One device: its ports, its page, and the contexts that hear of its events.

mod hca;
mod kernel;

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant, SystemTime};

use nix::errno::Errno;
use uhca_control::admin::{Cause, DeviceReport, EventReport, PortReport};
use uhca_control::device::{DeviceInfo, DevicePage};
use uhca_control::event::{EventKind, EventRecord};
use uhca_control::faults::PacketFaults;
use uhca_control::restart::Told;
use uhca_ipc::shared::{Page, Rights};
use uhca_link::netdev::Change;
use uhca_link::port::{Event, Port};

use crate::audience::{Audience, Key};
use crate::connection::ConnectionId;
use crate::refusal::{Refusal, Result};
pub use hca::Hca;
pub use kernel::{Kernel, netdev_behind};

/// Who holds a port down: a connection for as long as it lasts, or else the user until told.
pub type Holder = Option<ConnectionId>;

pub struct Device {
    pub info: DeviceInfo,
    /// Made for `uhca run`, not by hand.
    pub automatic: bool,
    /// Set if the device is the kernel's, and only its port events are the daemon's.
    pub kernel: Option<Kernel>,
    /// Set if the device is an HCA of the fabric.
    pub hca: Option<Hca>,
    pub audience: Audience,
    /// Events that the audience has been told, each with its port's netdev, for the journal.
    pub told: Vec<(EventReport, u32)>,
    ports: Vec<Port>,
    holds: BTreeSet<(u8, Holder)>,
    /// Of those for one port, the last is in force.
    faults: Vec<(u8, Holder, PacketFaults)>,
    page: Page,
    page_fd: OwnedFd,
}

pub fn epoch_nanos() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

impl Device {
    pub fn new(info: DeviceInfo, ports: Vec<Port>, automatic: bool) -> io::Result<Self> {
        let (page, page_fd) = Page::create("uhca-device", info.page_words(), Rights::Read)?;
        (1..=info.ports).for_each(|it| DevicePage(&page).start_generations(it, epoch_nanos() >> 2));
        for (number, port) in (1..).zip(&ports) {
            DevicePage(&page).publish(number, port.state());
            DevicePage(&page).set_carrier(number, port.carrier());
        }
        let (kernel, hca, audience, told, holds, faults) = Default::default();
        Ok(Self {
            info,
            automatic,
            kernel,
            hca,
            audience,
            told,
            ports,
            holds,
            faults,
            page,
            page_fd,
        })
    }

    /// Those that follow netdevs.
    pub fn ports(&self) -> &[Port] {
        &self.ports
    }

    pub fn page_fd(&self) -> BorrowedFd<'_> {
        self.page_fd.as_fd()
    }

    /// Whether the user has set something that would be lost with the daemon.
    pub fn is_set_by_hand(&self) -> bool {
        !self.automatic || self.has_settings()
    }

    pub fn has_settings(&self) -> bool {
        !self.faults.is_empty()
            || self.ports.iter().any(|it| it.is_held() || !it.hold_down().is_zero())
    }

    pub fn check_followed(&self, number: u8) -> Result<()> {
        self.kernel.as_ref().and_then(|kernel| kernel.obstacle(number)).map_or(Ok(()), |why| {
            let reason = format!("port {number} of {} is not adopted: it {why}", self.info.name);
            Err(Refusal::new(Errno::EOPNOTSUPP, reason))
        })
    }

    /// Refuses an adopted device, for which `lack` says what cannot be had.
    pub fn check_own(&self, lack: &str) -> Result<()> {
        if self.kernel.is_none() {
            return Ok(());
        }
        let reason = format!("{} is the kernel's device, so {lack}", self.info.name);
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

    fn port(&mut self, number: u8) -> Result<&mut Port> {
        self.check_port(number)?;
        self.check_not_hca(|guid| {
            format!(
                "its ports follow their cables and the subnet manager, \
                 so use `uhca fabric cable {guid}/{number} down|up`"
            )
        })?;
        Ok(&mut self.ports[usize::from(number - 1)])
    }

    /// Tells whether the change concerned this device.
    pub fn observe(&mut self, change: Change, now: Instant) -> bool {
        let mut concerned = false;
        for number in 1..=self.ports.len() as u8 {
            if let Some(events) = self.ports[usize::from(number - 1)].observe(change, now) {
                self.announce(number, &events);
                concerned = true;
            }
        }
        concerned
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.ports.iter().filter_map(Port::deadline).min()
    }

    pub fn expire(&mut self, now: Instant) {
        for number in 1..=self.ports.len() as u8 {
            let events = self.ports[usize::from(number - 1)].expire(now);
            self.announce(number, &events);
        }
    }

    pub fn hold(&mut self, number: u8, holder: Holder, held: bool) -> Result<()> {
        self.port(number)?;
        if held {
            self.holds.insert((number, holder));
        } else {
            self.holds.remove(&(number, holder));
        }
        let held = self.holds.iter().any(|(port, _)| *port == number);
        let events = self.port(number)?.set_held(held);
        self.announce(number, &events);
        Ok(())
    }

    pub fn ports_held_by(&self, holder: Holder) -> impl Iterator<Item = u8> {
        self.holds.iter().filter(move |hold| hold.1 == holder).map(|hold| hold.0)
    }

    pub fn set_faults(&mut self, number: u8, holder: Holder, faults: PacketFaults) -> Result<()> {
        self.check_own("its packets do not pass through uhca and can have no faults")?;
        self.check_port(number)?;
        if !faults.is_in_range() {
            return Err(Refusal::new(Errno::EINVAL, "a chance or the delay is out of range"));
        }
        self.faults.retain(|(port, by, _)| *port != number || holder.is_some() && *by != holder);
        if !faults.is_none() {
            self.faults.push((number, holder, faults));
        }
        let last = self.faults.iter().rfind(|it| it.0 == number);
        DevicePage(&self.page).set_faults(number, last.map(|it| it.2).unwrap_or_default());
        Ok(())
    }

    /// The packet faults that belong to no connection.
    pub fn lasting_faults(&self, number: u8) -> Option<PacketFaults> {
        self.faults.iter().find(|it| (it.0, it.1) == (number, None)).map(|it| it.2)
    }

    /// Tells a context of an earlier daemon how its ports differ from what it has been told.
    pub fn catch_up(&mut self, context: Key, told: &[Told]) {
        for (number, told) in (1..=self.info.ports).zip(told) {
            let now = Told::of(DevicePage(&self.page), number);
            let port = self.ports.get(usize::from(number - 1));
            let flaps = port.map_or(0, |port| port.flaps_since(told.carrier, told.is_active));
            self.audience.tell_one(context, told.events_until(now, flaps), number.into());
        }
    }

    /// Ends the packet faults that were to last as long as this connection.
    pub fn end_faults_of(&mut self, connection: ConnectionId) {
        for (number, holder, _) in self.faults.clone() {
            if holder == Some(connection) {
                let _ = self.set_faults(number, holder, PacketFaults::default());
            }
        }
    }

    pub fn set_hold_down(&mut self, number: u8, time: Duration) -> Result<()> {
        self.port(number)?.set_hold_down(time);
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
        self.tell(number, number.into(), &[Event { kind, cause: Cause::Injected }]);
        Ok(())
    }

    /// Ends the device. Its audience is left, since it may still have events to take.
    pub fn remove(&mut self) {
        self.take_hca_down();
        let page = DevicePage(&self.page);
        for (number, port) in (1..).zip(&mut self.ports) {
            port.set_held(true);
            page.publish(number, port.state());
        }
        page.set_removed();
        let event = Event { kind: EventKind::DeviceFatal, cause: Cause::Removed };
        self.tell(0, EventRecord::LAST, &[event]);
    }

    pub fn report(&self) -> DeviceReport {
        let ports = (1..=self.info.ports).zip(&self.ports).map(|(number, port)| PortReport {
            netdev: port.netdev_name().to_owned(),
            ifindex: port.state().ifindex,
            state: port.state().state,
            phys_state: port.state().phys_state,
            active_mtu: port.state().active_mtu,
            held: port.is_held(),
            hold_down_millis: port.hold_down().as_millis() as u32,
            faults: DevicePage(&self.page).faults(number).1,
            gids: port.gids().collect(),
            lids: None,
            cannot_receive: None,
        });
        DeviceReport {
            info: self.info.clone(),
            automatic: self.automatic,
            ports: ports.chain(self.report_hca_ports()).collect(),
            contexts: self.audience.len() as u32,
            dropped_events: self.audience.dropped(),
        }
    }

    /// State first, then the events: a consumer that queries on one sees this state or a later one.
    fn announce(&mut self, number: u8, events: &[Event]) {
        let (page, state) = (DevicePage(&self.page), self.ports[usize::from(number - 1)].state());
        if page.read(number) != *state {
            page.publish(number, state);
        }
        self.tell(number, number.into(), events);
        DevicePage(&self.page).set_carrier(number, self.ports[usize::from(number - 1)].carrier());
    }

    fn tell(&mut self, port: u8, element: u64, events: &[Event]) {
        let nanos = epoch_nanos();
        self.audience.tell(events.iter().map(|event| event.kind), element);
        let ifindex =
            self.ports.get(usize::from(port).wrapping_sub(1)).map_or(0, |it| it.state().ifindex);
        for &Event { kind, cause } in events {
            let device = self.info.name.clone();
            self.told.push((EventReport { nanos, device, port, kind, cause, missed: 0 }, ifindex));
        }
    }
}
