//! Adopted devices, kept in step with the kernel's list of RDMA devices.

use std::collections::BTreeSet;
use std::time::Instant;

use nix::errno::Errno;
use uhca_control::device::DeviceId;
use uhca_link::rdma::KernelDevice;
use uhca_link::uevent::Uevents;

use super::scan::Subject;
use super::{Devices, MAX_DEVICES};
use crate::connection::ConnectionId;
use crate::device::{Device, Kernel, netdev_behind};
use crate::identity;
use crate::refusal::{Refusal, Result};
use crate::watch::{Wake, Watched, Watcher};

/// The daemon's view of the kernel's devices. It costs nothing while none is adopted.
pub struct Scanner {
    watcher: Watcher,
    uevents: Option<Watched<Uevents>>,
    pub(super) is_due: bool,
    pub(super) scanned_at: Instant,
    /// The names that the next scan looks for besides, since they are to be adopted.
    pub(super) candidates: Vec<String>,
    /// What the last scan has asked about, and found.
    pub(super) answered: Vec<Subject>,
    pub(super) list: std::result::Result<Vec<KernelDevice>, String>,
    dismissed: BTreeSet<ConnectionId>,
}

impl Scanner {
    pub fn new(watcher: Watcher) -> Self {
        let (uevents, is_due, candidates, answered, dismissed) = Default::default();
        let (scanned_at, list) = (Instant::now(), Ok(Vec::new()));
        Self { watcher, uevents, is_due, scanned_at, candidates, answered, list, dismissed }
    }

    fn start(&mut self) {
        if self.uevents.is_none() {
            self.uevents = Uevents::open()
                .and_then(|socket| self.watcher.watch(socket, Wake::Uevent))
                .inspect_err(|error| tracing::warn!("cannot listen to uevents: {error}"))
                .ok();
        }
        self.is_due = true;
    }
}

impl Devices {
    pub fn adopted(&self) -> impl Iterator<Item = (&Device, &Kernel)> {
        self.all.values().filter_map(|device| Some((device, device.kernel.as_ref()?)))
    }

    pub fn find_adopted(&self, name: &str) -> Result<(&Device, &Kernel)> {
        self.adopted().find(|(device, _)| device.info.name == name).ok_or_else(|| {
            let reason = format!("{name:?} is not adopted; `uhca link show` tells which are");
            Refusal::new(Errno::ENODEV, reason)
        })
    }

    /// Adopts a device that the last scan has [considered](Self::consider), if it has a port to follow.
    pub fn adopt(&mut self, name: &str, is_scanned: bool) -> Result<()> {
        self.check_adoptable(name)?;
        if self.find_adopted(name).is_ok() {
            return Ok(());
        }
        let list = if is_scanned { self.scanner.list.clone() } else { Err("no answer".into()) };
        let list = list.map_err(|error| {
            Refusal::new(
                Errno::EIO,
                format!("the daemon cannot list the kernel's devices: {error}"),
            )
        })?;
        let found = list.iter().find(|device| device.name == name).ok_or_else(|| {
            let reason =
                format!("the kernel has no RDMA device {name:?}; `uhca link show` lists them");
            Refusal::new(Errno::ENODEV, reason)
        })?;
        let obstacles = found.ports.iter().map(|port| {
            let reason = netdev_behind(name, port, self.source.netdevs()).err()?;
            Some(format!("port {} {reason}", port.number))
        });
        if let Some(obstacles) = obstacles.collect::<Option<Vec<_>>>() {
            let first = obstacles.first().map_or("it has no port", String::as_str);
            let reason = format!("{name:?} has no port that can be adopted: {first}");
            return Err(Refusal::new(Errno::EOPNOTSUPP, reason));
        }
        self.await_device(name, false)?;
        self.follow_arrival(found);
        self.aim_watchdog();
        Ok(())
    }

    /// Releases the devices that the configuration file adopted, except those that it still names.
    pub fn release_all_but(&mut self, names: &[&str]) {
        let dropped = |it: &Kernel| it.in_file.as_deref().is_some_and(|it| !names.contains(&it));
        let ids = self.adopted().filter(|it| dropped(it.1)).map(|it| it.0.info.id);
        ids.collect::<Vec<_>>().into_iter().for_each(|id| self.release(id));
    }

    /// Adopts a device for the configuration file, at the next [`Self::rescan`] that finds it.
    pub fn adopt_waiting(&mut self, name: &str) -> Result<()> {
        let renamed = self.adopted().any(|(_, it)| it.in_file.as_deref() == Some(name));
        if renamed || self.find_adopted(name).is_ok() {
            return Ok(());
        }
        self.check_adoptable(name)?;
        self.await_device(name, true)
    }

    pub(super) fn check_adoptable(&self, name: &str) -> Result<()> {
        identity::check_kernel_name(name)?;
        if self.iter().any(|device| device.info.name == name) {
            let reason = format!("{name} is uhca's own device, and follows its netdevs already");
            return Err(Refusal::new(Errno::EINVAL, reason));
        }
        Ok(())
    }

    pub(super) fn await_device(&mut self, name: &str, in_file: bool) -> Result<()> {
        if self.adopted().count() >= MAX_DEVICES {
            let reason = format!("{MAX_DEVICES} devices are adopted already; release one");
            return Err(Refusal::new(Errno::ENOSPC, reason));
        }
        let id = self.new_id();
        let device = Device::awaited(id, name, in_file)
            .map_err(Refusal::failed("make the device's page"))?;
        self.all.insert(id, device);
        self.scanner.start();
        tracing::info!("{name}: adopted");
        Ok(())
    }

    pub fn release(&mut self, id: DeviceId) {
        let Some(device) = self.all.remove(&id) else { return };
        tracing::info!("{}: released", device.info.name);
        self.scanner.dismissed.extend(device.audience.keys().map(|(connection, _)| connection));
        self.scanner.dismissed.extend(device.kernel.into_iter().flat_map(|it| it.former));
        self.orphans.absorb(device.audience);
        self.aim_watchdog();
        if self.adopted().next().is_none() {
            self.scanner.uevents = None;
        }
    }

    /// The connections to close, so that their contexts go back to the kernel's events.
    pub fn take_dismissed(&mut self) -> BTreeSet<ConnectionId> {
        std::mem::take(&mut self.scanner.dismissed)
    }

    pub fn follow_uevents(&mut self) {
        if self.scanner.uevents.as_ref().is_some_and(|socket| socket.drain()) {
            self.rescan();
        }
    }

    /// Takes in which adopted devices are there, under which names and on which netdevs.
    pub(super) fn follow_list(&mut self, list: &[KernelDevice]) {
        self.adopted_ids().into_iter().for_each(|id| self.follow_present(id, list));
        list.iter().for_each(|found| self.follow_arrival(found));
        self.aim_watchdog();
    }

    pub(super) fn adopted_ids(&self) -> Vec<DeviceId> {
        self.adopted().map(|(device, _)| device.info.id).collect()
    }

    fn follow_present(&mut self, id: DeviceId, list: &[KernelDevice]) {
        let Some(device) = self.all.get_mut(&id) else { return };
        let Some(index) = device.kernel.as_ref().and_then(|it| it.index) else { return };
        let followed = |device: &Device| device.kernel.as_ref().map(Kernel::followed);
        let before = followed(device);
        match list.iter().find(|found| found.index == index) {
            Some(found) => device.align(found, self.source.netdevs(), Instant::now()),
            None => {
                tracing::info!("{}: gone, and adopted again if it returns", device.info.name);
                device.lose(Instant::now());
            }
        }
        // A context learns only when it opens whose events the daemon supplies.
        if followed(device) != before {
            self.scanner.dismissed.extend(device.audience.keys().map(|(connection, _)| connection));
        }
        self.after_change(id);
    }

    fn follow_arrival(&mut self, found: &KernelDevice) {
        let waits = |it: &(&Device, &Kernel)| it.1.index.is_none() && it.0.info.name == found.name;
        let Some(old_id) = self.adopted().find(waits).map(|it| it.0.info.id) else { return };
        if self.adopted().any(|(_, kernel)| kernel.index == Some(found.index)) {
            // A device that is adopted already was renamed to the awaited name.
            return self.release(old_id);
        }
        let id = self.new_id();
        let Some(old) = self.all.get_mut(&old_id) else { return };
        if let Some(kernel) = &mut old.kernel {
            kernel.former.retain(|former| self.orphans.keys().any(|key| key.0 == *former));
        }
        let mut device = match old.successor(id, found) {
            Ok(device) => device,
            Err(error) => return tracing::warn!("{}: cannot make its page: {error}", found.name),
        };
        device.align(found, self.source.netdevs(), Instant::now());
        for number in 1..=device.info.ports {
            if let Err(refusal) = device.check_followed(number) {
                tracing::warn!("{}", refusal.into_reason());
            }
        }
        self.all.remove(&old_id).into_iter().for_each(|old| self.orphans.absorb(old.audience));
        self.all.insert(id, device);
        self.after_change(id);
    }
}
