//! The devices that stand for HCAs of the fabric.

use nix::errno::Errno;
use uhca_control::fabric::{NodeSpec, Placed};
use uhca_link::port::Event;
use uhca_pages::device::{DeviceId, DeviceInfo, LinkLayer, PortState};

use super::device::{Device, Hca, Kind};
use super::service::{Devices, MAX_PORTS, is_the_kernels, take_reports, warn_of_files};
use crate::refusal::{Refusal, Result};

/// With as many other devices as there can be, the list of devices still fits a message.
const MAX_HCAS: usize = 1024;

impl Devices {
    /// `id` is the one that the HCA has had before, if any.
    pub fn add_hca(&mut self, id: Option<DeviceId>, name: String, hca: Hca) -> Result<DeviceId> {
        let node = &hca.spec.description;
        let (errno, reason) = if self.is_taken(&name) {
            (
                Errno::EEXIST,
                format!("{node:?} needs the name {name}; delete the device that has it"),
            )
        } else if self.own().filter(|it| it.info.is_of_fabric()).count() >= MAX_HCAS {
            (Errno::ENOSPC, format!("{MAX_HCAS} HCAs are in use already; end some programs"))
        } else if hca.ports.len() > MAX_PORTS {
            (Errno::EINVAL, format!("{node:?} has more than the {MAX_PORTS} ports of a device"))
        } else {
            let NodeSpec { guid, system_guid, ports, .. } = hca.spec;
            let id = id.filter(|id| !self.all.contains_key(id)).unwrap_or_else(|| self.new_id());
            let link_layer = LinkLayer::InfiniBand;
            let info =
                DeviceInfo { id, name, guid, system_guid, ports, link_layer, has_driver: false };
            return self.install(Device::new(info, Kind::Hca(hca))?);
        };
        Err(Refusal::new(errno, reason))
    }

    /// Shows these HCAs as the only ones of a host, under these names.
    pub fn show_together<'a>(
        &mut self,
        hcas: impl Iterator<Item = (DeviceId, &'a str)>,
    ) -> Result<Placed> {
        let hcas: Vec<_> = hcas.filter_map(|(id, name)| Some((self.all.get(&id)?, name))).collect();
        // libibverbs would list the real adapter in its place.
        if let Some((_, name)) = hcas.iter().find(|(_, name)| is_the_kernels(name)) {
            let reason = format!("the kernel has a device {name} too; give each HCA with --node");
            return Err(Refusal::new(Errno::EEXIST, reason));
        }
        let tree = self.sysfs.show_together(&hcas).map_err(Refusal::failed("show the HCAs"))?;
        let devices = hcas
            .iter()
            .map(|(device, name)| DeviceInfo { name: (*name).to_owned(), ..device.info.clone() });
        Ok(Placed { devices: devices.collect(), tree })
    }

    /// Shows devices of this host beside the HCAs.
    pub fn show_beside(&mut self, hcas: &Placed, names: &[String]) -> Result<()> {
        for name in names {
            if hcas.devices.iter().any(|hca| hca.name == *name) {
                let reason = format!("an HCA has the name {name} too; give each HCA with --node");
                return Err(Refusal::new(Errno::EEXIST, reason));
            }
            let linked = self.sysfs.link_beside(&hcas.tree, self.find(name)?);
            linked.map_err(Refusal::failed("write to its runtime directory"))?;
        }
        Ok(())
    }

    /// Deletes a device that is out of use. The HCA lives on, so that is no event.
    pub fn retire_hca(&mut self, id: DeviceId) {
        match self.all.get(&id).map(Device::contexts) {
            Some(0) => self.uninstall(id),
            _ => self.delete(id),
        }
    }

    /// This costs only a comparison if nothing has changed.
    pub fn set_hca_port(&mut self, id: DeviceId, number: u8, state: PortState) {
        let Some(device) = self.all.get_mut(&id) else { return };
        if device.set_hca_port(number, state) {
            warn_of_files(&device.info.name, "update", self.sysfs.update(device));
        }
    }

    pub fn send_hca_event(&mut self, id: DeviceId, number: u8, event: Event) {
        let Some(device) = self.all.get_mut(&id) else { return };
        device.send_events(number, number.into(), &[event]);
        take_reports(device, &mut self.outputs);
    }
}
