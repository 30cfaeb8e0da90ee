//! What the services make of the HCAs that a connection is on.

use std::time::Instant;

use nix::errno::Errno;
use uhca_control::fabric::{MAX_PLACED, Placed, Placement};
use uhca_pages::device::DeviceId;

use super::daemon::Daemon;
use crate::caller::Caller;
use crate::peer::ConnectionId;
use crate::refusal::{Refusal, Result};

impl Daemon {
    pub(super) fn place(&mut self, caller: &Caller, placement: &Placement) -> Result<Placed> {
        if let Placement::Nodes(names) = placement
            && let Some(placed) = self.drivers_devices(names)?
        {
            return Ok(placed);
        }
        let subnet = self.fabric.require()?;
        subnet.place(caller.id, placement, &mut self.devices, Instant::now())?;
        subnet.follow_flows(caller, self.endpoints.pages_of(caller.id));
        self.show_hcas_of(caller.id)
    }

    /// The devices of drivers are in this host, so naming them puts a connection nowhere.
    fn drivers_devices(&self, names: &[String]) -> Result<Option<Placed>> {
        let mut devices = Vec::new();
        for name in names.iter().take(MAX_PLACED) {
            if let Some(device) = self.fabric.attached_named(name) {
                devices.push(self.devices.require_own(device)?.info.clone());
            } else if self.hardware.has(name) && !self.fabric.is_loaded() {
                self.devices.find(name)?;
                let reason = format!("{name} is an Ethernet device, and a node is on InfiniBand");
                return Err(Refusal::new(Errno::EINVAL, reason));
            }
        }
        let Some(first) = devices.first() else { return Ok(None) };
        if devices.len() < names.len() {
            let name = &first.name;
            let reason =
                format!("{name} is a driver's device; name only such, or only the fabric's");
            return Err(Refusal::new(Errno::EINVAL, reason));
        }
        Ok(Some(Placed { devices, tree: String::new() }))
    }

    pub(super) fn show_hcas_of(&mut self, id: ConnectionId) -> Result<Placed> {
        let hcas = self.fabric.hcas_of(id).iter();
        self.devices.show_together(hcas.map(|hca| (hca.device, hca.name.as_str())))
    }

    /// The names by which the caller's program knows its HCAs come before the daemon's own.
    pub(super) fn find_device(&self, caller: &Caller, name: &str) -> Result<DeviceId> {
        match self.fabric.hcas_of(caller.id).iter().find(|hca| hca.name == name) {
            Some(hca) => Ok(hca.device),
            None => self.devices.find(name),
        }
    }

    pub(super) fn set_cm_home(&mut self, id: ConnectionId) {
        let hcas = self.fabric.hcas_of(id).iter();
        let hcas = hcas.filter_map(|hca| Some((hca.node, &self.devices.get(hca.device)?.info)));
        self.cm.set_home(id, &hcas.collect::<Vec<_>>());
    }
}
