//! The set of devices.

mod adopted;
mod hcas;
mod links;
mod saved;
mod scan;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_control::device::{DeviceId, DeviceInfo, LinkLayer};
use uhca_ipc::location::kernel_path;
use uhca_link::netdev::Netdev;
use uhca_link::port::Port;
use uhca_link::source::Source;
use uhca_link::watchdog::{DEFAULT_INTERVAL, Watchdog};
use uhca_subnet::pma::Counters;

use crate::audience::{Audience, Key, Queue};
use crate::connection::ConnectionId;
use crate::device::Device;
use crate::identity;
use crate::journal::Journal;
use crate::refusal::{Refusal, Result};
use crate::sysfs::Sysfs;
use crate::totals::Totals;
use crate::watch::{Watched, Watcher};
use adopted::Scanner;
use links::record;
pub use scan::Scan;

/// With these limits the list of devices, and the report on any one, fit a message.
pub const MAX_DEVICES: usize = 256;
pub const MAX_PORTS: usize = 16;

pub struct Devices {
    all: BTreeMap<DeviceId, Device>,
    next_id: u32,
    /// The contexts of deleted devices, until they are closed.
    orphans: Audience,
    source: Watched<Source>,
    watchdog: Watched<Watchdog>,
    poll_interval: Option<Duration>,
    journal: Journal,
    bereaved: BTreeSet<ConnectionId>,
    sysfs: Sysfs,
    scanner: Scanner,
    /// Whether a device has come, gone or changed since [`Self::take_changed`].
    changed: bool,
}

impl Devices {
    pub fn new(
        source: Watched<Source>,
        watchdog: Watched<Watchdog>,
        sysfs: Sysfs,
        watcher: Watcher,
    ) -> Self {
        let (all, orphans, journal, bereaved, changed) = Default::default();
        let poll_interval = Some(DEFAULT_INTERVAL);
        Self {
            all,
            next_id: 1,
            orphans,
            source,
            watchdog,
            poll_interval,
            journal,
            bereaved,
            sysfs,
            scanner: Scanner::new(watcher),
            changed,
        }
    }

    /// uhca's own, in the order of their making.
    pub fn iter(&self) -> impl Iterator<Item = &Device> {
        self.all.values().filter(|device| device.kernel.is_none())
    }

    /// One of uhca's own.
    pub fn get_mut(&mut self, id: DeviceId) -> Result<&mut Device> {
        let device = self.own_or_adopted(id)?;
        device.check_own("uhca neither carries nor counts its packets")?;
        Ok(device)
    }

    pub fn own_or_adopted(&mut self, id: DeviceId) -> Result<&mut Device> {
        let deleted = || Refusal::new(Errno::ENODEV, "the device has been deleted");
        self.all.get_mut(&id).ok_or_else(deleted)
    }

    pub fn find(&self, name: &str) -> Result<DeviceId> {
        self.all.values().find(|device| device.info.name == name).map(|it| it.info.id).ok_or_else(
            || {
                let reason = if identity::check_kernel_name(name).is_ok() && is_the_kernels(name) {
                    format!("{name} is the kernel's device and not adopted; see `uhca link adopt`")
                } else {
                    format!("there is no device {name:?}; `uhca link show` lists them")
                };
                Refusal::new(Errno::ENODEV, reason)
            },
        )
    }

    /// The first device with a port on that netdev.
    pub fn on_netdev(&self, netdev: &str) -> Option<&Device> {
        self.iter().find(|device| device.ports().iter().any(|port| port.netdev_name() == netdev))
    }

    pub fn netdev(&self, name: &str) -> Result<&Netdev> {
        self.source.netdevs().by_name(name).ok_or_else(|| {
            let reason = format!(
                "there is no netdev {name:?} in the daemon's network namespace; \
                 `ip link` lists them"
            );
            Refusal::new(Errno::ENODEV, reason)
        })
    }

    /// Makes a device. Without a name it is an automatic one, and gets the first free `uhcaN`.
    pub fn add(&mut self, name: Option<&str>, netdevs: &[String]) -> Result<&Device> {
        let automatic = name.is_none();
        let name = name.map_or_else(|| self.free_name(), str::to_owned);
        self.check_new(&name, netdevs)?;
        netdevs.iter().try_for_each(|name| self.netdev(name).map(drop))?;
        let id = self.insert(name, netdevs, automatic)?;
        Ok(&self.all[&id])
    }

    /// Makes a device whose netdevs need not exist yet. A port is down until its netdev does.
    pub fn add_waiting(&mut self, name: &str, netdevs: &[String]) -> Result<DeviceId> {
        self.check_new(name, netdevs)?;
        self.insert(name.to_owned(), netdevs, false)
    }

    /// The netdev of that name, or what a port has in its place until there is one.
    fn netdev_or_stand_in(&self, name: &str) -> Netdev {
        self.netdev(name)
            .cloned()
            .unwrap_or_else(|_| Netdev { name: name.into(), ..Netdev::default() })
    }

    fn insert(&mut self, name: String, netdevs: &[String], automatic: bool) -> Result<DeviceId> {
        let netdevs: Vec<_> = netdevs.iter().map(|name| self.netdev_or_stand_in(name)).collect();
        let guid = identity::guid(&name, &netdevs[0].mac, |guid| {
            self.iter().any(|device| device.info.guid == guid)
        });
        let id = self.new_id();
        let link_layer = LinkLayer::Ethernet;
        let info = DeviceInfo {
            id,
            name,
            guid,
            system_guid: guid,
            ports: netdevs.len() as u8,
            link_layer,
        };
        self.install(Device::new(info, netdevs.iter().map(Port::new).collect(), automatic))
    }

    fn install(&mut self, made: io::Result<Device>) -> Result<DeviceId> {
        let device = made.map_err(Refusal::failed("make the device's page"))?;
        let id = device.info.id;
        self.sysfs.add(&device).map_err(Refusal::failed("write to its runtime directory"))?;
        tracing::info!("{}: added", device.info.name);
        self.changed = true;
        self.all.insert(id, device);
        Ok(id)
    }

    pub fn delete(&mut self, id: DeviceId) {
        let Some(mut device) = self.all.remove(&id) else { return };
        device.remove();
        record(&mut device, &mut self.journal, &mut self.watchdog);
        self.bereaved.extend(device.audience.keys().map(|(connection, _)| connection));
        self.orphans.absorb(device.audience);
        self.aim_watchdog();
        self.uninstall(&device.info);
    }

    fn uninstall(&mut self, info: &DeviceInfo) {
        self.changed = true;
        tracing::info!("{}: deleted", info.name);
        if let Err(error) = self.sysfs.remove(info) {
            tracing::warn!("{}: cannot remove its files: {error}", info.name);
        }
    }

    /// Changes a device, and brings all that depends on it up to date.
    pub fn change(
        &mut self,
        id: DeviceId,
        action: impl FnOnce(&mut Device) -> Result<()>,
    ) -> Result<()> {
        action(self.own_or_adopted(id)?)?;
        self.after_change(id);
        Ok(())
    }

    pub fn set_hold_down(&mut self, id: DeviceId, port: u8, time: Duration) -> Result<()> {
        self.change(id, |device| device.set_hold_down(port, time))
    }

    /// Lets go of the ports that a connection held.
    pub fn release_holds(&mut self, holder: ConnectionId) {
        self.all.values_mut().for_each(|device| device.end_faults_of(holder));
        let held = |device: &Device| {
            device
                .ports_held_by(Some(holder))
                .map(|port| (device.info.id, port))
                .collect::<Vec<_>>()
        };
        for (id, port) in self.all.values().flat_map(held).collect::<Vec<_>>() {
            let _ = self.change(id, |device| device.hold(port, Some(holder), false));
        }
    }

    /// When a port's hold-down time next ends, or the kernel is next asked about adopted devices.
    pub fn deadline(&self) -> Option<Instant> {
        let hold_downs = self.all.values().filter_map(Device::deadline);
        hold_downs.chain(self.next_scan()).min()
    }

    pub fn expire(&mut self, now: Instant) {
        self.scanner.is_due |= self.next_scan().is_some_and(|time| time <= now);
        let is_due = |device: &&Device| device.deadline().is_some_and(|time| time <= now);
        for id in self.all.values().filter(is_due).map(|device| device.info.id).collect::<Vec<_>>()
        {
            self.all.entry(id).and_modify(|device| device.expire(now));
            self.after_change(id);
        }
    }

    /// The connections that had a context on a device that was deleted since the last call.
    pub fn take_bereaved(&mut self) -> BTreeSet<ConnectionId> {
        std::mem::take(&mut self.bereaved)
    }

    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    pub fn open_context(&mut self, device: DeviceId, key: Key, queue: Queue) {
        self.audience(device).join(key, queue);
        self.aim_watchdog();
    }

    pub fn close_context(&mut self, device: DeviceId, key: Key) {
        self.audience(device).leave(key);
        self.aim_watchdog();
    }

    pub fn audience(&mut self, device: DeviceId) -> &mut Audience {
        self.all.get_mut(&device).map_or(&mut self.orphans, |device| &mut device.audience)
    }

    fn after_change(&mut self, id: DeviceId) {
        let Some(device) = self.all.get_mut(&id) else { return };
        record(device, &mut self.journal, &mut self.watchdog);
        if device.kernel.is_none() {
            self.changed = true;
            self.update_files(id);
        }
    }

    fn update_files(&mut self, id: DeviceId) {
        let device = &self.all[&id];
        if let Err(error) = self.sysfs.update(device) {
            tracing::warn!("{}: cannot update its files: {error}", device.info.name);
        }
    }

    pub fn write_counters(&mut self, id: DeviceId, totals: &Totals, agent: &[Counters]) {
        let Some(Device { info, .. }) = self.all.get(&id) else { return };
        if let Err(error) = self.sysfs.update_counters(info, totals, agent) {
            tracing::warn!("{}: cannot update its files: {error}", info.name);
        }
    }

    /// Writes the counters as one user sees them, and gives their place below the stand-in for /sys.
    pub fn write_users_counters(
        &mut self,
        id: DeviceId,
        user: u32,
        totals: &Totals,
    ) -> Result<String> {
        let info = self.get_mut(id)?.info.clone();
        let written = self.sysfs.update_users_counters(&info, user, totals);
        written.map_err(Refusal::failed("write to its runtime directory"))
    }

    pub fn list_kernel_devices(&self) {
        if let Err(error) = self.sysfs.link_kernel_entries() {
            tracing::warn!("cannot list the kernel's devices beside its own: {error}");
        }
    }

    pub fn is_taken(&self, name: &str) -> bool {
        self.find(name).is_ok() || is_the_kernels(name)
    }

    fn new_id(&mut self) -> DeviceId {
        self.next_id += 1;
        DeviceId(self.next_id - 1)
    }

    fn free_name(&self) -> String {
        (0..).map(|n| format!("uhca{n}")).find(|name| !self.is_taken(name)).unwrap_or_default()
    }

    fn check_new(&self, name: &str, netdevs: &[String]) -> Result<()> {
        identity::check_name(name)?;
        let (errno, reason) = if self.is_taken(name) {
            (Errno::EEXIST, format!("the name {name:?} is taken; choose another"))
        } else if self.on_netdevs().count() >= MAX_DEVICES {
            (Errno::ENOSPC, format!("there are {MAX_DEVICES} devices already; delete one"))
        } else if !(1..=MAX_PORTS).contains(&netdevs.len()) {
            (Errno::EINVAL, format!("a device has 1 to {MAX_PORTS} ports, one for each netdev"))
        } else if netdevs.iter().collect::<BTreeSet<_>>().len() < netdevs.len() {
            (Errno::EINVAL, "a netdev is named twice; each port needs its own".to_owned())
        } else {
            return Ok(());
        };
        Err(Refusal::new(errno, reason))
    }
}

fn is_the_kernels(name: &str) -> bool {
    kernel_path("/sys/class/infiniband").join(name).exists()
}
