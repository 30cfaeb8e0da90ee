//! A subnet, and all that ends with it: the loaded fabric, or the one node of a driver's device.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Instant;

use nix::errno::Errno;
use uhca_control::admin::Cause;
use uhca_control::fabric::{NodeId, NodeKind, NodeLabel, PortId};
use uhca_control::message::GroupSender;
use uhca_control::umad::{FileId, MAX_LEN};
use uhca_link::port::Event;
use uhca_pages::device::{DeviceId, DevicePort};
use uhca_pages::directory::EndpointId;
use uhca_pages::flows::RouteLoss;
use uhca_pages::shared::Page;
use uhca_subnet::counters::Counters;
use uhca_subnet::fabric::{self, Fabric};
use uhca_subnet::umad::{Issm, MadLayer};
use uhca_wire::mad::class;

use super::changes::ChangeLog;
use super::faults::Faults;
use super::flows::Flows;
use super::format::Change;
use super::hcas::Hcas;
use super::output::Output;
use super::reach::Reach;
use super::{names, ports};
use crate::caller::Caller;
use crate::devices::{Devices, Hca};
use crate::outputs::Outputs;
use crate::peer::{ConnectionId, Scope};
use crate::refusal::{Refusal, Result};

/// One umad file may have so many bytes unread, and as many under way.
const FILE_BUDGET: usize = 2 * MAX_LEN;

pub struct Subnet {
    pub fabric: Fabric,
    pub hcas: Hcas,
    pub layer: MadLayer,
    pub(super) issm: Issm,
    pub(super) files: BTreeMap<FileId, PortId>,
    /// These ports had a manager under the last daemon, which may return until `managers_due`.
    pub(super) awaited_managers: BTreeSet<PortId>,
    pub(super) managers_due: Option<Instant>,
    /// An HCA keeps its id, so that a process finds it however late it returns after a restart.
    pub(super) device_ids: BTreeMap<NodeId, DeviceId>,
    /// These cables are out, each named by its lesser end.
    pub(super) pulls: BTreeSet<(PortId, Scope)>,
    pub(super) faults: Faults,
    pub(super) reach: Reach,
    flows: Flows,
    pub(super) changes: ChangeLog,
    pub(super) outputs: Outputs<Output>,
}

impl Subnet {
    pub(super) fn new(mut fabric: Fabric) -> Self {
        fabric.keeps_writes = !fabric.is_external();
        Self {
            fabric,
            hcas: Hcas::default(),
            layer: MadLayer::new(FILE_BUDGET),
            issm: Issm::default(),
            files: BTreeMap::new(),
            awaited_managers: BTreeSet::new(),
            managers_due: None,
            device_ids: BTreeMap::new(),
            pulls: BTreeSet::new(),
            faults: Faults::default(),
            reach: Reach::default(),
            flows: Flows::default(),
            changes: ChangeLog::default(),
            outputs: Outputs::default(),
        }
    }

    /// Delivers all datagrams that are under way, and queues what follows from them.
    pub fn run(&mut self, now: Instant) {
        self.run_for(Cause::Manager, now);
    }

    pub(super) fn run_for(&mut self, cause: Cause, now: Instant) {
        // A manager that has its answer must find the port as it has set it.
        let mut for_driver = Vec::new();
        while let Some(output) = self.fabric.next_output() {
            match output {
                fabric::Output::Deliver(port, packet)
                    if self.fabric.is_external() && packet.mad.class() == class::CONNECTION =>
                {
                    for_driver.extend(self.device_port(port).map(|it| Output::ForCm(it, packet)));
                }
                fabric::Output::Deliver(port, packet) => {
                    self.layer.deliver(&mut self.fabric, port, &packet, now);
                }
                fabric::Output::Changed(port) => self.publish_port(port),
                fabric::Output::Event(PortId { node, number: port }, kind) => {
                    if let Some(device) = self.hcas.device_of(node) {
                        self.outputs.push(Output::PortEvent {
                            device,
                            port,
                            event: Event { kind, cause },
                        });
                    }
                }
                fabric::Output::Trace(trace) => {
                    let nodes = [trace.from, trace.end].map(|port| {
                        let spec = &self.fabric.node(port.node).spec;
                        NodeLabel { guid: spec.guid, description: spec.description.clone() }
                    });
                    self.outputs.push(Output::Trace(trace, Box::new(nodes)));
                }
                fabric::Output::Transmit(port, packet) => {
                    for_driver
                        .extend(self.device_port(port).map(|it| Output::Transmit(it, packet)));
                }
                fabric::Output::Retrain(port) => for_driver.extend(self.retraining(port)),
            }
        }
        for output in for_driver {
            self.outputs.push(output);
        }
        self.changes.push_writes(self.fabric.take_writes(), now);
    }

    fn device_port(&self, PortId { node, number }: PortId) -> Option<DevicePort> {
        Some(DevicePort { device: self.hcas.device_of(node)?, number })
    }

    pub(super) fn is_pulled(&self, end: PortId) -> bool {
        self.pulls.iter().any(|(other, _)| *other == end)
    }

    pub(super) fn retraining(&self, port: PortId) -> Option<Output> {
        let is_enabled = !self.is_pulled(port) && !self.fabric.port(port).is_disabled();
        Some(Output::Retrain { port: self.device_port(port)?, is_enabled })
    }

    fn publish_port(&mut self, port: PortId) {
        if let Some(device) = self.hcas.device_of(port.node) {
            let state = Box::new(ports::state_of(self.fabric.port(port)));
            self.outputs.push(Output::PortState { device, port: port.number, state });
        }
    }

    /// What a port reaches comes before its state and events: whoever sees it Active can send.
    pub(super) fn output(&mut self, devices: &Devices, now: Instant) -> Option<Output> {
        let next = self.outputs.peek();
        let is_urgent = matches!(next, Some(Output::PortState { .. } | Output::PortEvent { .. }));
        if !self.fabric.is_external()
            && self.reach.update(&self.fabric, &self.hcas, devices, is_urgent, now)
        {
            return Some(Output::ReachChanged);
        }
        self.outputs.pop()
    }

    pub fn find(&self, name: &str) -> Result<NodeId> {
        names::find(self.fabric.nodes().iter().map(|node| &node.spec), name)
    }

    pub(super) fn find_hca(&self, name: &str) -> Result<NodeId> {
        let node = self.find(name)?;
        let kind = match self.fabric.node(node).spec.kind {
            NodeKind::Hca => return Ok(node),
            NodeKind::Switch => "switch",
            NodeKind::Router => "router",
        };
        let reason = format!(
            "{name:?} is a {kind}, and programs run on HCAs; `uhca fabric show` lists them"
        );
        Err(Refusal::new(Errno::EINVAL, reason))
    }

    pub fn find_hca_port(&self, node: &str, number: u8) -> Result<PortId> {
        let port = self.fabric.check_port(PortId { node: self.find_hca(node)?, number });
        port.map_err(|_| Refusal::new(Errno::ENOENT, format!("{node:?} has no port {number}")))
    }

    pub(super) fn make_device(
        &mut self,
        id: NodeId,
        devices: &mut Devices,
        now: Instant,
    ) -> Result<DeviceId> {
        let earlier = self.fabric.nodes()[..id.0 as usize].iter();
        let index = earlier.filter(|node| node.spec.kind == NodeKind::Hca).count();
        let node = self.fabric.node(id);
        let ports = node.port_numbers().map(|number| ports::state_of(node.port(number))).collect();
        let hca = Hca { node: id, spec: node.spec.clone(), ports };
        let former = self.device_ids.get(&id).copied();
        let device = devices.add_hca(former, format!("uhca_ib{index}"), hca)?;
        if self.device_ids.insert(id, device) != Some(device) {
            self.changes.push(Change::Device { node: id.0, id: device.0 }, now);
        }
        Ok(device)
    }

    /// Returns the highest id that an HCA has or had. No other device may get such an id.
    pub fn last_device_id(&self) -> Option<DeviceId> {
        self.device_ids.values().copied().max()
    }

    fn ports_of(&self, device: DeviceId) -> Vec<PortId> {
        let Some(node) = self.hcas.node_of(device) else { return Vec::new() };
        self.fabric.node(node).port_numbers().map(|number| PortId { node, number }).collect()
    }

    /// Publishes also what changes without notice, such as the counts of violations.
    pub fn refresh_hca(&mut self, device: DeviceId) {
        self.account_flows();
        for port in self.ports_of(device) {
            self.publish_port(port);
        }
    }

    /// Returns what the performance agent reports of each port of a device, if that is an HCA.
    pub fn agent_counters(&self, device: DeviceId) -> Vec<Counters> {
        self.ports_of(device).into_iter().map(|it| self.fabric.port(it).counters.clone()).collect()
    }

    /// Has the reach tables cover a device whose first context has opened, or is about to reopen.
    pub fn extend_reach_to(&mut self, device: DeviceId, is_reopening: bool, now: Instant) {
        if let Some(node) = self.hcas.node_of(device) {
            self.reach.add(node, is_reopening, now);
        }
    }

    /// Counts the traffic of the caller's endpoints from now on, if it is on an HCA.
    pub fn follow_flows<'a>(
        &mut self,
        caller: &Caller,
        pages: impl Iterator<Item = (EndpointId, &'a Rc<Page>)>,
    ) {
        // The fabric's counters are everybody's, and a process can write any number.
        let may_use = self.fabric.is_external() || self.hcas.by_connection.contains_key(&caller.id);
        if caller.is_trusted && may_use {
            for (endpoint, page) in pages {
                self.flows.add(caller.id, endpoint, page);
            }
        }
    }

    /// Enters the traffic so far. That must precede a reading of counters and a change of routes.
    pub fn account_flows(&mut self) {
        self.flows.account(&mut self.fabric, &self.hcas);
    }

    /// Returns the ports that a multicast packet from `sender` reaches, its own included, each with
    /// what is lost on the way.
    pub fn multicast_receivers(&self, sender: GroupSender) -> Vec<(PortId, RouteLoss)> {
        let DevicePort { device, number } = sender.port;
        let from = self.ports_of(device).into_iter().find(|it| it.number == number);
        let Some(from) = from else { return Vec::new() };
        let mut ports = self.fabric.multicast_receivers(from, sender.mlid, sender.pkey);
        ports.insert(0, (from, RouteLoss::default()));
        ports
    }

    pub fn find_port(&self, node: &str, number: u8) -> Result<PortId> {
        let port = PortId { node: self.find(node)?, number };
        let ports = self.fabric.node(port.node).spec.ports;
        if !(1..=ports).contains(&number) {
            let reason = format!("{node:?} has no port {number}; its last is {ports}");
            return Err(Refusal::new(Errno::EINVAL, reason));
        }
        Ok(port)
    }

    /// Pulls a cable, or ends that. A cable is in if nobody has pulled it.
    pub fn pull_cable(
        &mut self,
        caller: &Caller,
        port: PortId,
        scope: Scope,
        pulled: bool,
        now: Instant,
    ) -> Result<()> {
        caller.require_admin("pull or replace a cable")?;
        self.set_pull(port.min(self.require_peer(port)?), scope, pulled, now);
        Ok(())
    }

    pub(super) fn require_peer(&self, port: PortId) -> Result<PortId> {
        self.fabric.peer(port).ok_or_else(|| {
            let node = &self.fabric.node(port.node).spec.description;
            let reason = format!(
                "port {} of {node:?} has no cable; `uhca fabric show` lists them",
                port.number
            );
            Refusal::new(Errno::ENOENT, reason)
        })
    }

    /// Publishes what a change of the faults has done.
    pub(super) fn follow_faults(&mut self, now: Instant) {
        if !self.fabric.is_external() {
            self.run_for(Cause::Cable, now);
            self.reach.due = Some(now);
        }
    }

    pub(super) fn set_pull(&mut self, end: PortId, scope: Scope, pulled: bool, now: Instant) {
        if pulled {
            self.pulls.insert((end, scope));
        } else {
            self.pulls.remove(&(end, scope));
        }
        self.account_flows();
        let is_in = !self.is_pulled(end);
        let is_pulled_for_good = self.pulls.contains(&(end, Scope::Permanent));
        self.changes.push(Change::Cable { end: end.into(), is_in, is_pulled_for_good }, now);
        self.fabric.set_cable(end, is_in, now);
        self.run_for(Cause::Cable, now);
        self.reach.due = Some(now);
    }

    /// Ends what a connection had. Its HCA stays in use while its process has a lease.
    pub fn release_connection(&mut self, id: ConnectionId, has_lease: bool, now: Instant) {
        self.account_flows();
        self.flows.remove(id);
        let own = self.pulls.iter().filter(|(_, scope)| *scope == Scope::Connection(id));
        for (end, scope) in own.copied().collect::<Vec<_>>() {
            self.set_pull(end, scope, false, now);
        }
        if self.faults.end(&mut self.fabric, id, now) {
            self.changes.is_stale = true;
            self.follow_faults(now);
        }
        self.hcas.by_connection.remove(&id);
        if !has_lease {
            self.hcas.remove_user(id, now);
        }
    }
}
