//! Adopted devices, kept in step with the kernel's list of RDMA devices.

use std::time::Instant;

use nix::errno::Errno;
use uhca_link::rdma::KernelDevice;
use uhca_pages::device::DeviceId;

use super::adoption::{Adoption, netdev_behind};
use super::device::{Device, Kind, ethernet_info};
use super::identity;
use super::saved::{apply_settings, warn_of_loss};
use super::scan::{PortProbe, ScanRequest, ScanResult};
use super::service::{Devices, MAX_DEVICES, Output};
use crate::refusal::{Refusal, Result};

impl Devices {
    /// Returns an adopted device on which a context can be opened, and the ports that it follows.
    pub fn find_openable(&self, name: &str) -> Result<(&Device, Vec<u8>)> {
        let (device, adoption) = self.find_adopted(name)?;
        let followed = adoption.followed();
        if adoption.index.is_none() || followed.is_empty() {
            let reason = format!("{name} is absent, or has no port with a netdev");
            return Err(Refusal::new(Errno::ENODEV, reason));
        }
        Ok((device, followed))
    }

    pub fn find_adopted(&self, name: &str) -> Result<(&Device, &Adoption)> {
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
            let reason = netdev_behind(name, port, &self.netdevs).err()?;
            Some(format!("port {} {reason}", port.number))
        });
        if let Some(obstacles) = obstacles.collect::<Option<Vec<_>>>() {
            let first = obstacles.first().map_or("it has no port", String::as_str);
            let reason = format!("{name:?} has no port that can be adopted: {first}");
            return Err(Refusal::new(Errno::EOPNOTSUPP, reason));
        }
        self.await_device(name, false)?;
        self.follow_arrival(found);
        self.outputs.push_once(Output::LinksInUseChanged);
        Ok(())
    }

    /// Releases the devices that the configuration file adopted, except those that it still names.
    pub fn release_all_but(&mut self, names: &[&str]) {
        let dropped = |it: &Adoption| it.in_file.as_deref().is_some_and(|it| !names.contains(&it));
        let ids = self.adopted().filter(|it| dropped(it.1)).map(|it| it.0.info.id);
        for id in ids.collect::<Vec<_>>() {
            self.release(id);
        }
    }

    /// Adopts a device for the configuration file, at the next [`Self::rescan`] that finds it.
    pub fn adopt_configured(&mut self, name: &str) -> Result<()> {
        let renamed = self.adopted().any(|(_, it)| it.in_file.as_deref() == Some(name));
        if renamed || self.find_adopted(name).is_ok() {
            return Ok(());
        }
        self.check_adoptable(name)?;
        self.await_device(name, true)
    }

    pub(super) fn check_adoptable(&self, name: &str) -> Result<()> {
        identity::check_kernel_name(name)?;
        if self.own().any(|device| device.info.name == name) {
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
        let adoption = Adoption::new(in_file.then(|| name.to_owned()));
        let device =
            Device::new(ethernet_info(id, name.to_owned(), 0, 0), Kind::Adopted(adoption))?;
        self.all.insert(id, device);
        self.save(id);
        self.scanner.is_due = true;
        self.outputs.push_once(Output::AdoptionsChanged);
        tracing::info!("{name}: adopted");
        Ok(())
    }

    pub fn release(&mut self, id: DeviceId) {
        let Some(device) = self.all.remove(&id) else { return };
        tracing::info!("{}: released", device.info.name);
        let former = device.adoption().into_iter().flat_map(|it| it.former.iter().copied());
        for connection in device.subscribers.connections().chain(former) {
            self.outputs.push(Output::Disconnect(connection));
        }
        self.orphans.absorb(device.subscribers);
        self.save(id);
        self.outputs.push_once(Output::LinksInUseChanged);
        self.outputs.push_once(Output::AdoptionsChanged);
    }

    /// Makes a scan due, if any device is adopted.
    pub fn rescan(&mut self) {
        self.scanner.is_due |= self.adopted().count() > 0;
    }

    /// Has the next scan look for a device that is to be adopted.
    pub fn consider(&mut self, name: &str) {
        self.scanner.candidates.push(name.to_owned());
        self.scanner.is_due = true;
    }

    /// Whether a link has come up whose driver has not answered since.
    pub fn awaits_driver(&self) -> bool {
        self.adopted().any(|(device, _)| self.scanner.awaits_driver(device))
    }

    pub fn is_scan_due(&self) -> bool {
        self.scanner.is_due || self.awaits_driver()
    }

    pub fn begin_scan(&mut self, now: Instant) -> Option<ScanRequest> {
        if !self.is_scan_due() {
            return None;
        }
        let links = self.links_of(self.adopted_ids());
        let adopted: Vec<_> = self.all.values().filter(|it| it.adoption().is_some()).collect();
        Some(self.scanner.begin(&adopted, links, now))
    }

    /// Takes in which adopted devices are there, under which names, on which netdevs and in which
    /// state. All netdevs that the kernel has announced must be known by now.
    pub fn end_scan(&mut self, result: ScanResult) {
        match &result.list {
            Ok(list) => {
                for id in self.adopted_ids() {
                    self.follow_present(id, list);
                }
                for found in list {
                    self.follow_arrival(found);
                }
                for probe in &result.probes {
                    self.follow_driver(probe, list);
                }
                self.outputs.push_once(Output::LinksInUseChanged);
            }
            Err(error) => tracing::warn!("cannot list the kernel's devices: {error}"),
        }
        self.scanner.end(result);
        for saved in std::mem::take(&mut self.inherited) {
            let id = self.find(&saved.name);
            let applied = id.and_then(|id| self.change(id, |it| apply_settings(it, &saved.ports)));
            warn_of_loss(&saved.name, applied);
        }
    }

    fn adopted_ids(&self) -> Vec<DeviceId> {
        self.adopted().map(|(device, _)| device.info.id).collect()
    }

    fn follow_driver(&mut self, probe: &PortProbe, list: &[KernelDevice]) {
        let Some(device) = self.all.get_mut(&probe.device) else { return };
        let port = &device.ports()[usize::from(probe.port - 1)];
        if let Some(active) = probe.is_active_in(list)
            && port.link_epoch() == Some(probe.epoch)
            && !port.agrees_with(active)
        {
            device.set_driver_state(probe.port, active);
            self.after_change(probe.device);
        }
    }

    fn follow_present(&mut self, id: DeviceId, list: &[KernelDevice]) {
        let Some(device) = self.all.get_mut(&id) else { return };
        let Some(index) = device.adoption().and_then(|it| it.index) else { return };
        let followed = |device: &Device| device.adoption().map(Adoption::followed);
        let before = followed(device);
        match list.iter().find(|found| found.index == index) {
            Some(found) => device.follow_kernel(found, &self.netdevs, Instant::now()),
            None => {
                tracing::info!("{}: gone, and adopted again if it returns", device.info.name);
                device.lose_kernel_device(Instant::now());
            }
        }
        // A context learns only when it opens whose events the daemon supplies.
        if followed(device) != before {
            for connection in device.subscribers.connections() {
                self.outputs.push(Output::Disconnect(connection));
            }
        }
        self.after_change(id);
    }

    fn follow_arrival(&mut self, found: &KernelDevice) {
        let waits =
            |it: &(&Device, &Adoption)| it.1.index.is_none() && it.0.info.name == found.name;
        let Some(old_id) = self.adopted().find(waits).map(|it| it.0.info.id) else { return };
        if self.adopted().any(|(_, adoption)| adoption.index == Some(found.index)) {
            // A device that is adopted already was renamed to the awaited name.
            return self.release(old_id);
        }
        let id = self.new_id();
        let Some(old) = self.all.get_mut(&old_id) else { return };
        if let Kind::Adopted(adoption) = &mut old.kind {
            adoption.former.retain(|former| self.orphans.connections().any(|open| open == *former));
        }
        let mut device = match old.successor(id, found) {
            Ok(device) => device,
            Err(refusal) => return tracing::warn!("{}: {}", found.name, refusal.into_reason()),
        };
        device.follow_kernel(found, &self.netdevs, Instant::now());
        for number in 1..=device.info.ports {
            if let Err(refusal) = device.check_followed(number) {
                tracing::warn!("{}", refusal.into_reason());
            }
        }
        if let Some(old) = self.all.remove(&old_id) {
            self.orphans.absorb(old.subscribers);
        }
        self.save(old_id);
        self.all.insert(id, device);
        self.after_change(id);
    }
}
