//! The I/O around an InfiniBand fabric: its loading, and the pump that carries out its outputs.

mod cables;
mod flows;
mod monitors;
mod names;
mod ports;
mod reach;
mod saved;
mod umad;
mod usage;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Instant;

use nix::errno::Errno;
use uhca_control::admin::Cause;
use uhca_control::device::DeviceId;
use uhca_control::directory::EndpointId;
use uhca_control::fabric::{NodeId, PortId};
use uhca_ipc::parcel;
use uhca_subnet::fabric::{Fabric, Output};

use self::reach::Reach;
use self::saved::Record;
use self::umad::Umad;
use self::usage::Usage;
use crate::connection::ConnectionId;
use crate::device::Holder;
use crate::refusal::{Refusal, Result};
use crate::server::{Daemon, Stop};

/// A loaded fabric, and all that ends with it.
pub struct Subnet {
    pub fabric: Fabric,
    umad: Umad,
    /// The HCAs that are devices.
    in_use: HashMap<NodeId, Usage>,
    /// When the next of them may end.
    retire_at: Option<Instant>,
    /// An HCA keeps its id, so that a process finds it however late it returns after a restart.
    device_ids: BTreeMap<NodeId, DeviceId>,
    record: Record,
    reach: Reach,
    /// For each endpoint on an HCA, what has been entered of its flows.
    flows: HashMap<EndpointId, flows::Entered>,
    /// The cables that are out, each by its lesser end, and for whom.
    pulls: BTreeSet<(PortId, Holder)>,
    /// Of the events that the fabric yields now.
    cause: Cause,
}

impl Subnet {
    fn new(mut fabric: Fabric, dir: &Path) -> Self {
        fabric.keeps_writes = true;
        Self {
            fabric,
            umad: Umad::new(),
            in_use: HashMap::new(),
            retire_at: None,
            device_ids: BTreeMap::new(),
            record: Record::new(dir),
            reach: Reach::default(),
            flows: HashMap::new(),
            pulls: BTreeSet::new(),
            cause: Cause::Manager,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let deadlines = [
            self.fabric.deadline(),
            self.umad.layer.deadline(),
            self.umad.awaited_until,
            self.retire_at,
            self.reach.due,
            self.record.due,
        ];
        deadlines.into_iter().flatten().min()
    }

    fn find(&self, name: &str) -> Result<NodeId> {
        names::find(self.fabric.nodes().iter().map(|node| &node.spec), name)
    }
}

fn not_loaded() -> Refusal {
    Refusal::new(Errno::ENOENT, "no fabric is loaded; run `uhca fabric load FILE`")
}

impl Daemon {
    pub(crate) fn subnet(&mut self) -> Result<&mut Subnet> {
        self.fabric.as_mut().ok_or_else(not_loaded)
    }

    pub(crate) fn load_fabric(&mut self, id: ConnectionId, topology: OwnedFd) -> Result<()> {
        self.require_admin(id, "load a fabric")?;
        if self.fabric.is_some() {
            let reason = "a fabric is loaded already; run `uhca fabric unload` first";
            return Err(Refusal::new(Errno::EEXIST, reason));
        }
        let topology = parcel::unpack(topology).map_err(Refusal::failed("read the topology"))?;
        let fabric = Fabric::new(topology, Instant::now())
            .map_err(|error| Refusal::new(Errno::EINVAL, error.to_string()))?;
        tracing::info!("loaded a fabric of {} nodes", fabric.nodes().len());
        self.fabric.insert(Subnet::new(fabric, &self.keeper.dir)).save();
        self.follow_mad_monitors();
        Ok(())
    }

    pub(crate) fn unload_fabric(&mut self, id: ConnectionId) -> Result<()> {
        self.require_admin(id, "unload the fabric")?;
        let mut subnet = self.fabric.take().ok_or_else(not_loaded)?;
        subnet.umad.end_files();
        subnet.record.remove();
        self.connections.values_mut().for_each(|connection| connection.node = None);
        subnet.in_use.values().for_each(|usage| self.devices.retire_hca(usage.device));
        tracing::info!("unloaded a fabric of {} nodes", subnet.fabric.nodes().len());
        Ok(())
    }

    /// Call it last of all.
    pub(crate) fn part_with_fabric(&mut self) {
        let Some(subnet) = &mut self.fabric else { return };
        if self.stopping != Some(Stop::ForNow) {
            subnet.umad.end_files();
        } else if subnet.record.due.is_some() {
            subnet.save();
        }
    }

    pub(crate) fn describe_fabric(&mut self) -> Result<OwnedFd> {
        parcel::pack(&self.subnet()?.fabric.report()).map_err(Refusal::failed("share a report"))
    }

    /// Call it when a connection has ended, while its endpoints are still there.
    pub(crate) fn leave_fabric(&mut self, id: ConnectionId) {
        self.account_flows();
        self.end_pulls_of(id);
        self.release_hca_of(id);
        self.mad_monitors.remove(&id);
        self.follow_mad_monitors();
    }

    pub(crate) fn expire_fabric(&mut self, now: Instant) {
        let Some(subnet) = &mut self.fabric else { return };
        subnet.fabric.expire(now);
        subnet.umad.layer.expire(&mut subnet.fabric, now);
        subnet.expire_managers(now);
        if subnet.record.due.is_some_and(|time| time <= now) {
            subnet.save();
        }
        if subnet.retire_at.is_some_and(|time| time <= now) {
            subnet.retire_unused(&mut self.devices, now);
            self.has_chores = true;
        }
        if subnet.reach.due.take_if(|time| *time <= now).is_some() {
            self.update_reach();
        }
        self.run_fabric();
    }

    /// Carries out all that the fabric has yielded. Call it after each use of the fabric.
    pub(crate) fn run_fabric(&mut self) {
        self.fabric.iter_mut().for_each(Subnet::record_writes);
        while let Some(output) = self.fabric.as_mut().and_then(|it| it.fabric.next_output()) {
            match output {
                Output::Deliver(port, packet) => self.deliver_mad(port, &packet),
                Output::Changed(port) => self.show_port(port),
                Output::Event(port, kind) => self.announce(port, kind),
                Output::Trace(trace) => self.show_trace(&trace),
            }
        }
        self.follow_routes();
        self.fabric.iter_mut().for_each(|subnet| subnet.umad.flush(&self.watcher));
    }
}
