//! Loads, unloads, saves and restores the fabric, and keeps the drivers' subnets beside it.

use std::collections::BTreeMap;
use std::time::Instant;

use nix::errno::Errno;
use uhca_control::fabric::Topology;
use uhca_control::umad::FileId;
use uhca_ipc::location::FABRIC;
use uhca_pages::device::DeviceId;
use uhca_subnet::fabric::Fabric;

use super::attached::Attached;
use super::changes::ChangeLog;
use super::format::{self, Restored, Snapshot, VERSION};
use super::hcas::PlacedHca;
use super::output::Output;
use super::subnet::Subnet;
use crate::devices::Devices;
use crate::outputs::Outputs;
use crate::peer::{ConnectionId, Scope};
use crate::refusal::{Refusal, Result};
use crate::state::{Changes, LogFile, Persistent, json_line};

#[derive(Default)]
pub struct FabricService {
    subnet: Option<Subnet>,
    attached: BTreeMap<DeviceId, Attached>,
    is_traced: bool,
    needs_snapshot: bool,
    /// These outputs outlast the subnet that they are about.
    outputs: Outputs<Output>,
}

fn not_loaded() -> Refusal {
    Refusal::new(Errno::ENOENT, "no fabric is loaded; run `uhca fabric load FILE`")
}

impl FabricService {
    pub fn is_loaded(&self) -> bool {
        self.subnet.is_some()
    }

    /// Returns the subnet of the loaded fabric.
    pub fn subnet(&mut self) -> Option<&mut Subnet> {
        self.subnet.as_mut()
    }

    pub fn require(&mut self) -> Result<&mut Subnet> {
        self.subnet().ok_or_else(not_loaded)
    }

    pub fn subnets(&mut self) -> impl Iterator<Item = &mut Subnet> {
        self.subnet.iter_mut().chain(self.attached.values_mut().map(|it| &mut it.0))
    }

    pub fn subnet_with_file(&mut self, file: FileId) -> Option<&mut Subnet> {
        self.subnets().find(|subnet| subnet.port_of(file).is_some())
    }

    pub fn subnet_with_device(&mut self, device: DeviceId) -> Option<&mut Subnet> {
        self.subnets().find(|subnet| subnet.hcas.node_of(device).is_some())
    }

    /// Returns the driver's device of this name, if it is an InfiniBand one.
    pub fn attached_named(&self, name: &str) -> Option<DeviceId> {
        self.attached.iter().find(|(_, it)| it.name() == name).map(|(device, _)| *device)
    }

    /// Returns the subnet in which to look for a node.
    pub fn subnet_for_node(&mut self, name: &str) -> Result<&mut Subnet> {
        match self.attached_named(name) {
            Some(device) => self.subnet_with_device(device).ok_or_else(not_loaded),
            None => self.require(),
        }
    }

    /// Adds the external fabric of a driver's device.
    pub fn attach(&mut self, device: DeviceId, mut fabric: Fabric) {
        fabric.is_traced = self.is_traced;
        self.attached.insert(device, Attached::new(fabric, device));
    }

    pub fn attached(&mut self, device: DeviceId) -> Option<&mut Attached> {
        self.attached.get_mut(&device)
    }

    /// Has the drivers' subnets follow their devices, which may have been deleted or held.
    pub fn follow_devices(&mut self, devices: &Devices, now: Instant) {
        self.attached.retain(|&id, attached| {
            let Some(device) = devices.get(id) else {
                self.outputs.push(Output::FilesEnded(attached.0.files.keys().copied().collect()));
                return false;
            };
            for number in 1..=device.info.ports {
                attached.set_held(number, device.is_held(number), now);
            }
            true
        });
    }

    pub fn model(&self) -> Option<&Fabric> {
        self.subnet.as_ref().map(|subnet| &subnet.fabric)
    }

    pub fn model_mut(&mut self) -> Option<&mut Fabric> {
        self.subnet().map(|subnet| &mut subnet.fabric)
    }

    /// Returns the HCAs that a connection is on.
    pub fn hcas_of(&self, connection: ConnectionId) -> &[PlacedHca] {
        let placed = self.subnet.as_ref().and_then(|it| it.hcas.by_connection.get(&connection));
        placed.map_or(&[], Vec::as_slice)
    }

    pub fn load(&mut self, topology: Topology, now: Instant) -> Result<()> {
        if self.is_loaded() {
            let reason = "a fabric is loaded already; run `uhca fabric unload` first";
            return Err(Refusal::new(Errno::EEXIST, reason));
        }
        let mut fabric = Fabric::new(topology, now)
            .map_err(|error| Refusal::new(Errno::EINVAL, error.to_string()))?;
        tracing::info!("loaded a fabric of {} nodes", fabric.nodes().len());
        fabric.is_traced = self.is_traced;
        self.subnet = Some(Subnet::new(fabric));
        self.needs_snapshot = true;
        Ok(())
    }

    pub fn unload(&mut self) -> Result<()> {
        let subnet = self.subnet.take().ok_or_else(not_loaded)?;
        self.needs_snapshot = true;
        self.outputs.push(Output::FilesEnded(subnet.files.keys().copied().collect()));
        for (_, device) in subnet.hcas.iter() {
            self.outputs.push(Output::HcaUnused(device));
        }
        tracing::info!("unloaded a fabric of {} nodes", subnet.fabric.nodes().len());
        Ok(())
    }

    /// Sets whether each datagram yields an [`Output::Trace`].
    pub fn set_traced(&mut self, is_traced: bool) {
        self.is_traced = is_traced;
        for subnet in self.subnets() {
            subnet.fabric.is_traced = is_traced;
        }
    }

    /// The changes must have been saved, since the outputs show what a manager has written.
    pub fn output(&mut self, devices: &Devices, now: Instant) -> Option<Output> {
        self.outputs.pop().or_else(|| self.subnets().find_map(|it| it.output(devices, now)))
    }

    pub fn deadline(&self) -> Option<Instant> {
        let subnets = self.subnet.iter().chain(self.attached.values().map(|it| &it.0));
        let deadlines = subnets.flat_map(|subnet| {
            [
                subnet.fabric.deadline(),
                subnet.layer.deadline(),
                subnet.managers_due,
                subnet.hcas.retire_at,
                subnet.reach.due,
                subnet.changes.snapshot_at,
            ]
        });
        deadlines.flatten().min()
    }

    pub fn expire(&mut self, now: Instant) {
        for subnet in self.subnets() {
            subnet.fabric.expire(now);
            subnet.layer.expire(&mut subnet.fabric, now);
            subnet.expire_managers(now);
            for (node, device) in subnet.hcas.take_unused(now) {
                subnet.reach.remove(node);
                subnet.outputs.push(Output::HcaUnused(device));
            }
            subnet.run(now);
        }
        let snapshot_at = self.subnet().and_then(|subnet| subnet.changes.snapshot_at);
        self.needs_snapshot |= snapshot_at.is_some_and(|time| time <= now);
    }

    /// Brings a snapshot that was put off forward, since the daemon is about to end.
    pub fn prepare_handover(&mut self) {
        self.needs_snapshot |= self.subnet().is_some_and(|it| it.changes.snapshot_at.is_some());
    }
}

impl Persistent for FabricService {
    /// No fabric is better than one that differs from what its manager believes. One that is out
    /// of use costs no file descriptor.
    fn log_file(&self) -> LogFile {
        LogFile { name: FABRIC, is_standalone: true, must_be_current: true, stays_open: false }
    }

    fn restore(&mut self, log: &[u8], now: Instant) -> anyhow::Result<()> {
        let Restored { fabric, pulls, devices, faults } = format::parse(log, now)?;
        tracing::info!("took over a fabric of {} nodes", fabric.nodes().len());
        let subnet = self.subnet.insert(Subnet::new(fabric));
        subnet.pulls = pulls.into_iter().map(|end| (end, Scope::Permanent)).collect();
        subnet.reach.awaited = devices.keys().copied().collect();
        subnet.device_ids = devices;
        subnet.faults = faults;
        subnet.await_managers(now);
        Ok(())
    }

    fn take_changes(&mut self) -> Changes {
        if std::mem::take(&mut self.needs_snapshot) {
            return Changes::Snapshot;
        }
        self.subnet().map_or(Changes::None, |subnet| subnet.changes.take())
    }

    fn snapshot(&mut self) -> Option<Vec<u8>> {
        let subnet = self.subnet()?;
        subnet.fabric.take_writes().for_each(drop);
        subnet.changes = ChangeLog::default();
        let permanent = subnet.pulls.iter().filter(|(_, scope)| *scope == Scope::Permanent);
        Some(json_line(&Snapshot {
            version: VERSION,
            fabric: subnet.fabric.image(),
            pulls: permanent.map(|&(end, _)| end.into()).collect(),
            devices: subnet.device_ids.iter().map(|(node, id)| (node.0, id.0)).collect(),
            faults: subnet.faults.saved(),
        }))
    }
}
