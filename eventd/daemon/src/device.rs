//! One device: its ports, its page, and the contexts that hear of its events.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use uhca_control::admin::{DeviceReport, PortReport};
use uhca_control::device::{DeviceInfo, DevicePage};
use uhca_control::event::{EventKind, EventRecord};
use uhca_control::message::ContextId;
use uhca_ipc::shared::{Page, Rights};
use uhca_link::netdev::Change;
use uhca_link::port::{Event, Port};
use uhca_link::queue::EventQueue;

use crate::connection::ConnectionId;
use crate::refusal::{Refusal, Result};
use crate::watch::Watched;

pub type Contexts = BTreeMap<(ConnectionId, ContextId), EventQueue<Watched<File>>>;

pub struct Device {
    pub info: DeviceInfo,
    /// Made for `uhca run`, not by hand.
    pub automatic: bool,
    pub contexts: Contexts,
    ports: Vec<Port>,
    page: Page,
    page_fd: OwnedFd,
}

impl Device {
    pub fn new(info: DeviceInfo, ports: Vec<Port>, automatic: bool) -> io::Result<Self> {
        let (page, page_fd) =
            Page::create("uhca-device", DevicePage::words(info.ports), Rights::Read)?;
        for (number, port) in (1..).zip(&ports) {
            DevicePage(&page).publish(number, port.state());
        }
        Ok(Self { info, automatic, contexts: Contexts::new(), ports, page, page_fd })
    }

    pub fn ports(&self) -> &[Port] {
        &self.ports
    }

    pub fn page_fd(&self) -> BorrowedFd<'_> {
        self.page_fd.as_fd()
    }

    /// Tells whether the change concerned this device.
    pub fn observe(&mut self, change: Change) -> bool {
        let mut concerned = false;
        for index in 0..self.ports.len() {
            if let Some(events) = self.ports[index].observe(change) {
                self.announce(index, &events);
                concerned = true;
            }
        }
        concerned
    }

    pub fn hold(&mut self, number: u8, held: bool) -> Result<()> {
        let DeviceInfo { name, ports, .. } = &self.info;
        if !(1..=*ports).contains(&number) {
            let reason = format!("{name} has no port {number}; `uhca link show` lists its ports");
            return Err(Refusal::new(Errno::EINVAL, reason));
        }
        let index = usize::from(number - 1);
        let events = self.ports[index].set_held(held);
        self.announce(index, &events);
        Ok(())
    }

    /// Ends the device. Its contexts are left, since they may still have events to take.
    pub fn remove(mut self) -> Contexts {
        let page = DevicePage(&self.page);
        for (number, port) in (1..).zip(&mut self.ports) {
            port.set_held(true);
            page.publish(number, port.state());
        }
        page.set_removed();
        for queue in self.contexts.values_mut() {
            queue.push(EventKind::DeviceFatal, EventRecord::LAST);
        }
        self.contexts
    }

    pub fn report(&self) -> DeviceReport {
        let ports = self.ports.iter().map(|port| PortReport {
            netdev: port.netdev_name().to_owned(),
            ifindex: port.state().ifindex,
            state: port.state().state,
            phys_state: port.state().phys_state,
            active_mtu: port.state().active_mtu,
            held: port.is_held(),
            gids: port.gids().collect(),
        });
        DeviceReport { info: self.info.clone(), automatic: self.automatic, ports: ports.collect() }
    }

    /// State first, then the events: a consumer that queries on one sees this state or a later one.
    fn announce(&mut self, index: usize, events: &[Event]) {
        let (page, number) = (DevicePage(&self.page), index as u8 + 1);
        let state = self.ports[index].state();
        if page.read(number) != *state {
            page.publish(number, state);
        }
        for event in events {
            self.contexts.values_mut().for_each(|queue| queue.push(event.kind, number.into()));
        }
        for Event { kind, cause } in events {
            tracing::info!("{}/{number}: {kind:?} ({cause:?})", self.info.name);
        }
    }
}
