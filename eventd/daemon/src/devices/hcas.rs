//! The devices that stand for HCAs of the fabric.

use nix::errno::Errno;
use uhca_control::device::{DeviceId, DeviceInfo, LinkLayer, PortState};
use uhca_control::fabric::NodeSpec;
use uhca_link::port::Event;

use super::links::record;
use super::{Devices, MAX_PORTS};
use crate::device::{Device, Hca};
use crate::refusal::{Refusal, Result};

/// With [`MAX_DEVICES`](super::MAX_DEVICES) others, the list of devices still fits a message.
const MAX_HCAS: usize = 1024;

impl Devices {
    /// uhca's own devices, less the HCAs.
    pub fn on_netdevs(&self) -> impl Iterator<Item = &Device> {
        self.iter().filter(|device| device.hca.is_none())
    }

    pub fn get(&self, id: DeviceId) -> Option<&Device> {
        self.all.get(&id)
    }

    /// Keeps the id of an HCA from all other devices.
    pub fn reserve(&mut self, id: DeviceId) {
        self.next_id = self.next_id.max(id.0.saturating_add(1));
    }

    /// `id` is the one that the HCA has had before, if any.
    pub fn add_hca(&mut self, id: Option<DeviceId>, name: String, hca: Hca) -> Result<DeviceId> {
        let node = &hca.spec.description;
        let (errno, reason) = if self.is_taken(&name) {
            (
                Errno::EEXIST,
                format!("{node:?} needs the name {name}; delete the device that has it"),
            )
        } else if self.iter().filter(|device| device.hca.is_some()).count() >= MAX_HCAS {
            (Errno::ENOSPC, format!("{MAX_HCAS} HCAs are in use already; end some programs"))
        } else if hca.ports.len() > MAX_PORTS {
            (Errno::EINVAL, format!("{node:?} has more than the {MAX_PORTS} ports of a device"))
        } else {
            let NodeSpec { guid, system_guid, ports, .. } = hca.spec;
            let (id, link_layer) = (
                id.filter(|id| !self.all.contains_key(id)).unwrap_or_else(|| self.new_id()),
                LinkLayer::InfiniBand,
            );
            let info = DeviceInfo { id, name, guid, system_guid, ports, link_layer };
            return self.install(Device::of_hca(info, hca));
        };
        Err(Refusal::new(errno, reason))
    }

    /// Deletes a device that is out of use. The HCA lives on, so that is no event.
    pub fn retire_hca(&mut self, id: DeviceId) {
        match self.all.get(&id).map(|device| device.audience.len()) {
            Some(0) => self.all.remove(&id).iter().for_each(|device| self.uninstall(&device.info)),
            _ => self.delete(id),
        }
    }

    /// Costs a comparison if nothing has changed.
    pub fn set_hca_port(&mut self, id: DeviceId, number: u8, state: PortState) {
        let Some(device) = self.all.get_mut(&id) else { return };
        if device.set_hca_port(number, state) {
            self.update_files(id);
        }
    }

    pub fn tell_of_hca_port(&mut self, id: DeviceId, number: u8, event: Event) {
        let Some(device) = self.all.get_mut(&id) else { return };
        device.tell_of_port(number, event);
        record(device, &mut self.journal, &mut self.watchdog);
    }

    /// Lists devices of netdevs in the stand-in for sysfs of an HCA.
    pub fn show_beside_hca(&self, id: DeviceId, names: &[String]) -> Result<()> {
        let linked = self.all.get(&id).map_or(Ok(()), |it| self.sysfs.link_beside(&it.info, names));
        linked.map_err(Refusal::failed("write to its runtime directory"))
    }
}
