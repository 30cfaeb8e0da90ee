//! The set of devices, and what is the same for all kinds.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::time::Instant;

use nix::errno::Errno;
use uhca_control::admin::EventReport;
use uhca_control::restart::ReportedState;
use uhca_ipc::location::kernel_path;
use uhca_link::netdev::{Change, Netdevs};
use uhca_pages::device::DeviceId;
use uhca_subnet::counters::Counters;

use super::adoption::Adoption;
use super::device::{Device, Kind, Origin};
use super::identity;
use super::saved::{self, SavedAdoption};
use super::scan::Scanner;
use super::subscribers::{ContextKey, EventSink, Subscribers};
use super::sysfs::{Reader, Sysfs};
use crate::counters::Totals;
use crate::outputs::Outputs;
use crate::peer::ConnectionId;
use crate::refusal::{Refusal, Result};
use crate::state::Table;

/// With these limits the list of devices, and the report on any one, fit a message.
pub const MAX_DEVICES: usize = 256;
pub const MAX_PORTS: usize = 16;

#[derive(Debug, PartialEq, Eq)]
pub enum Output {
    /// One of uhca's own devices has come, gone or changed.
    Changed,
    /// [`Devices::links_in_use`] may have changed.
    LinksInUseChanged,
    /// A device has been adopted or released.
    AdoptionsChanged,
    /// Contexts have got this event, of a port on the netdev `ifindex`.
    Event {
        report: EventReport,
        ifindex: u32,
    },
    NetdevRemoved {
        ifindex: u32,
    },
    /// The connection has a context on a device that has been deleted.
    DeviceRemoved(ConnectionId),
    /// The connection is to be closed, so that its context goes back to the kernel's events.
    Disconnect(ConnectionId),
}

pub struct Devices {
    pub(super) all: BTreeMap<DeviceId, Device>,
    next_id: u32,
    pub(super) netdevs: Netdevs,
    /// These names belong to drivers' devices. Each has the reason for its last absence.
    pub(super) reserved: BTreeMap<String, String>,
    /// The contexts of deleted devices stay here until they are closed.
    pub(super) orphans: Subscribers,
    pub(super) sysfs: Sysfs,
    pub(super) scanner: Scanner,
    /// The settings of the last daemon's adopted devices wait here for the first scan.
    pub(super) inherited: Vec<SavedAdoption>,
    pub(super) saved: Table<saved::Entry>,
    pub(super) outputs: Outputs<Output>,
}

impl Devices {
    pub fn new(runtime_dir: &Path, netdevs: Netdevs) -> io::Result<Self> {
        Ok(Self {
            all: BTreeMap::new(),
            next_id: 1,
            netdevs,
            reserved: BTreeMap::new(),
            orphans: Subscribers::default(),
            sysfs: Sysfs::create(runtime_dir)?,
            scanner: Scanner::new(Instant::now()),
            inherited: Vec::new(),
            saved: Table::default(),
            outputs: Outputs::default(),
        })
    }

    pub fn output(&mut self) -> Option<Output> {
        self.outputs.pop()
    }

    pub fn has_output(&self) -> bool {
        self.outputs.peek().is_some()
    }

    /// Returns uhca's own devices, in the order of their making.
    pub fn own(&self) -> impl Iterator<Item = &Device> {
        self.all.values().filter(|it| it.adoption().is_none())
    }

    /// Returns uhca's own devices on netdevs.
    pub fn ethernet(&self) -> impl Iterator<Item = &Device> {
        self.all.values().filter(|it| matches!(it.kind, Kind::Ethernet { .. }))
    }

    pub fn adopted(&self) -> impl Iterator<Item = (&Device, &Adoption)> {
        self.all.values().filter_map(|device| Some((device, device.adoption()?)))
    }

    pub fn get(&self, id: DeviceId) -> Option<&Device> {
        self.all.get(&id)
    }

    pub fn require(&self, id: DeviceId) -> Result<&Device> {
        self.get(id).ok_or_else(deleted)
    }

    pub fn require_own(&self, id: DeviceId) -> Result<&Device> {
        let device = self.require(id)?;
        device.check_own("uhca neither carries nor counts its packets")?;
        Ok(device)
    }

    pub fn find(&self, name: &str) -> Result<DeviceId> {
        if let Some(device) = self.all.values().find(|device| device.info.name == name) {
            return Ok(device.info.id);
        }
        let reason = if let Some(why) = self.reserved.get(name) {
            format!("{name} is absent: {why}")
        } else if identity::check_kernel_name(name).is_ok() && is_the_kernels(name) {
            format!("{name} is the kernel's device and not adopted; see `uhca link adopt`")
        } else {
            format!("there is no device {name:?}; `uhca link show` lists them")
        };
        Err(Refusal::new(Errno::ENODEV, reason))
    }

    pub fn is_taken(&self, name: &str) -> bool {
        self.find(name).is_ok() || self.reserved.contains_key(name) || is_the_kernels(name)
    }

    /// Counts the devices that [`MAX_DEVICES`] limits.
    pub fn count(&self) -> usize {
        self.ethernet().count() + self.reserved.len()
    }

    /// Checks that one more device can have this name.
    pub fn check_new_name(&self, name: &str) -> Result<()> {
        identity::check_name(name)?;
        let (errno, reason) = if self.is_taken(name) {
            (Errno::EEXIST, format!("the name {name:?} is taken; choose another"))
        } else if self.count() >= MAX_DEVICES {
            (Errno::ENOSPC, format!("there are {MAX_DEVICES} devices already; delete one"))
        } else {
            return Ok(());
        };
        Err(Refusal::new(errno, reason))
    }

    /// Whether anything has been set up by hand or by the configuration file.
    pub fn is_set_up(&self) -> bool {
        !self.reserved.is_empty()
            || self.all.values().any(|device| match device.kind {
                Kind::Ethernet { origin: Origin::Run, .. } | Kind::Hca(_) => device.has_settings(),
                Kind::Ethernet { .. } | Kind::Adopted(_) | Kind::Driven(_) => true,
            })
    }

    /// Whether there is anything that a fresh daemon would not make again by itself.
    pub fn has_manual_state(&self) -> bool {
        self.all.values().any(|device| match &device.kind {
            Kind::Ethernet { origin: Origin::Hand, .. } => true,
            Kind::Ethernet { .. } | Kind::Hca(_) | Kind::Driven(_) => device.has_settings(),
            Kind::Adopted(adoption) => adoption.in_file.is_none(),
        })
    }

    pub(super) fn new_id(&mut self) -> DeviceId {
        let id = DeviceId(self.next_id);
        self.reserve_ids_up_to(id);
        id
    }

    /// Keeps these ids from all new devices, also under later daemons.
    pub fn reserve_ids_up_to(&mut self, id: DeviceId) {
        self.next_id = self.next_id.max(id.0.saturating_add(1));
        self.saved.put(saved::Entry::NextId(self.next_id));
    }

    /// Adds one of uhca's own devices.
    pub(super) fn install(&mut self, device: Device) -> Result<DeviceId> {
        let id = device.info.id;
        self.sysfs.add(&device).map_err(Refusal::failed("write to its runtime directory"))?;
        tracing::info!("{}: added", device.info.name);
        self.all.insert(id, device);
        self.save(id);
        self.outputs.push_once(Output::Changed);
        Ok(id)
    }

    /// Deletes one of uhca's own devices, and tells its contexts.
    pub fn delete(&mut self, id: DeviceId) {
        let Some(device) = self.all.get_mut(&id) else { return };
        device.remove();
        take_reports(device, &mut self.outputs);
        let connections: BTreeSet<_> = device.subscribers.connections().collect();
        self.uninstall(id);
        for connection in connections {
            self.outputs.push_once(Output::DeviceRemoved(connection));
        }
    }

    pub(super) fn uninstall(&mut self, id: DeviceId) {
        let Some(Device { info, subscribers, .. }) = self.all.remove(&id) else { return };
        self.orphans.absorb(subscribers);
        self.save(id);
        self.outputs.push_once(Output::Changed);
        self.outputs.push_once(Output::LinksInUseChanged);
        tracing::info!("{}: deleted", info.name);
        warn_of_files(&info.name, "remove", self.sysfs.remove(&info));
    }

    /// Changes a device, and brings all that depends on it up to date.
    pub fn change(
        &mut self,
        id: DeviceId,
        action: impl FnOnce(&mut Device) -> Result<()>,
    ) -> Result<()> {
        action(self.all.get_mut(&id).ok_or_else(deleted)?)?;
        self.after_change(id);
        Ok(())
    }

    pub(super) fn after_change(&mut self, id: DeviceId) {
        let Some(device) = self.all.get_mut(&id) else { return };
        take_reports(device, &mut self.outputs);
        if device.adoption().is_none() {
            self.outputs.push_once(Output::Changed);
            warn_of_files(&device.info.name, "update", self.sysfs.update(device));
        }
        self.save(id);
    }

    pub(super) fn save(&mut self, id: DeviceId) {
        match self.all.get(&id).and_then(saved::Entry::of) {
            Some(entry) => self.saved.put(entry),
            None => {
                self.saved.delete(&saved::Key::Ethernet(id.0));
                self.saved.delete(&saved::Key::Adopted(id.0));
            }
        }
    }

    /// Takes every change of a netdev that `read` reports.
    pub fn follow_netdevs<T>(&mut self, read: impl FnOnce(&mut dyn FnMut(Change)) -> T) -> T {
        let mut touched = BTreeSet::new();
        let mut any = false;
        let result = read(&mut |change| {
            any = true;
            if let Change::Gone(ifindex) = change {
                self.outputs.push(Output::NetdevRemoved { ifindex });
            }
            for (id, device) in &mut self.all {
                if device.observe(change, Instant::now()) {
                    touched.insert(*id);
                    take_reports(device, &mut self.outputs);
                }
            }
            self.netdevs.record(change);
        });
        // Files are slow, so they wait until every event is out.
        for id in touched {
            self.after_change(id);
        }
        if any {
            self.outputs.push_once(Output::LinksInUseChanged);
        }
        result
    }

    /// Returns the links on which the carrier of these devices' ports depends.
    pub fn links_of(&self, devices: impl IntoIterator<Item = DeviceId>) -> Vec<u32> {
        let ports = devices.into_iter().filter_map(|id| self.get(id)).flat_map(Device::ports);
        self.netdevs.with_all_below(ports.map(|port| port.state().ifindex))
    }

    pub fn links_in_use(&self) -> Vec<u32> {
        self.links_of(self.all.values().filter(|it| it.contexts() > 0).map(|it| it.info.id))
    }

    /// Returns when a hold-down time next ends, or the adopted devices are next scanned.
    pub fn deadline(&self) -> Option<Instant> {
        self.all.values().filter_map(Device::deadline).chain(self.next_scan()).min()
    }

    fn next_scan(&self) -> Option<Instant> {
        let is_in_use = self.adopted().map(|(device, _)| device.contexts() > 0).max()?;
        self.scanner.next_scan(is_in_use)
    }

    pub fn expire(&mut self, now: Instant) {
        self.scanner.is_due |= self.next_scan().is_some_and(|time| time <= now);
        self.change_each(|device| {
            let is_due = device.deadline().is_some_and(|time| time <= now);
            if is_due {
                device.expire(now);
            }
            is_due
        });
    }

    /// Ends the holds and packet faults that were to last as long as the connection.
    pub fn release_connection(&mut self, connection: ConnectionId) {
        self.change_each(|device| device.end_scope(connection));
    }

    /// `change` says whether it has changed the device.
    pub(super) fn change_each(&mut self, mut change: impl FnMut(&mut Device) -> bool) {
        let changed = self.all.iter_mut().filter_map(|(id, device)| change(device).then_some(*id));
        for id in changed.collect::<Vec<_>>() {
            self.after_change(id);
        }
    }

    /// `reported` is what a context of an earlier daemon knows of each port. A new one has none.
    pub fn open_context(
        &mut self,
        device: DeviceId,
        key: ContextKey,
        sink: Box<dyn EventSink>,
        reported: &[ReportedState],
    ) {
        self.subscribers(device).add(key, sink);
        if let Some(device) = self.all.get_mut(&device) {
            device.catch_up(key, reported);
        }
        self.outputs.push_once(Output::LinksInUseChanged);
    }

    pub fn close_context(&mut self, device: DeviceId, key: ContextKey) {
        self.subscribers(device).remove(key);
        self.outputs.push_once(Output::LinksInUseChanged);
    }

    /// Sends the events that have waited for room in a context's socket.
    pub fn flush_events(&mut self, device: DeviceId, key: ContextKey) {
        self.subscribers(device).flush(key);
    }

    fn subscribers(&mut self, device: DeviceId) -> &mut Subscribers {
        self.all.get_mut(&device).map_or(&mut self.orphans, |device| &mut device.subscribers)
    }

    pub fn write_counters(&mut self, id: DeviceId, totals: &Totals, agent: &[Counters]) {
        if let Some(device) = self.all.get(&id) {
            let written = self.sysfs.update_counters(device, totals, agent);
            warn_of_files(&device.info.name, "update", written);
        }
    }

    /// Writes the counters as one user sees them, and returns their path in the stand-in for /sys.
    pub fn write_users_counters(
        &mut self,
        (user, id): Reader,
        totals: &Totals,
        agent: &[Counters],
    ) -> Result<String> {
        let device = self.all.get(&id).ok_or_else(deleted)?;
        let written = self.sysfs.update_users_counters(device, user, totals, agent);
        written.map_err(Refusal::failed("write to its runtime directory"))
    }

    pub fn files(&self) -> &Sysfs {
        &self.sysfs
    }

    pub fn list_kernel_devices(&self) {
        if let Err(error) = self.sysfs.link_kernel_entries() {
            tracing::warn!("cannot list the kernel's devices beside its own: {error}");
        }
    }
}

pub(super) fn take_reports(device: &mut Device, outputs: &mut Outputs<Output>) {
    for (report, ifindex) in device.reports.drain(..) {
        outputs.push(Output::Event { report, ifindex });
    }
}

pub(super) fn warn_of_files(device: &str, action: &str, outcome: io::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!("{device}: cannot {action} its files: {error}");
    }
}

fn deleted() -> Refusal {
    Refusal::new(Errno::ENODEV, "the device has been deleted")
}

pub(super) fn is_the_kernels(name: &str) -> bool {
    kernel_path("/sys/class/infiniband").join(name).exists()
}
