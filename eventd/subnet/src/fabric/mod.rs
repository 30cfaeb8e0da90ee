//! Nodes, and the cables between them.

mod datagrams;
pub mod external;
mod forwarding;
pub mod image;
mod losses;
pub mod paths;
mod power;
pub mod replay;

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use uhca_control::event::EventKind;
use uhca_control::fabric::{
    Cable, FabricReport, MadTrace, NodeId, NodeKind, PortId, PortLoss, PortStatus, Topology,
};
use uhca_wire::mad::attributes::capability;
use uhca_wire::mad::attributes::port_info::{
    CAPABILITY_MASK, LMC, MASTER_SM_LID, PORT_PHYSICAL_STATE,
};

pub use self::datagrams::{Packet, unclaimed};
pub use self::forwarding::{Traffic, is_multicast};
use self::losses::Losses;
use crate::node::{Effect, Node};
use crate::port::Port;

const TRAP_INTERVAL: Duration = Duration::from_secs(1);

/// What the fabric has for the programs on its HCAs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Output {
    /// A datagram that the node's own agents have no use for.
    Deliver(PortId, Box<Packet>),
    /// The port's PortInfo, GUIDs or P_Keys have changed. It comes ahead of the events.
    Changed(PortId),
    Event(PortId, EventKind),
    /// This comes only while [`Fabric::is_traced`].
    Trace(Box<MadTrace>),
    /// The datagram is to leave by a port of an [`external`] fabric.
    Transmit(PortId, Box<Packet>),
    /// The link of such a port is to be dropped, and trained again unless the port is disabled.
    Retrain(PortId),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("node {} or one of its cables does not fit the rest of the topology", .0.0)]
pub struct Inconsistent(pub NodeId);

#[derive(Clone)]
pub struct Fabric {
    pub is_traced: bool,
    /// Whether its owner calls [`Self::take_writes`].
    pub keeps_writes: bool,
    is_external: bool,
    writes: Vec<replay::Write>,
    nodes: Vec<Node>,
    cables: Vec<Cable>,
    /// This has the other end of each cable, by node and port number.
    peers: Vec<Vec<Option<PortId>>>,
    /// Both ends of each cable that is pulled.
    pulled: BTreeSet<PortId>,
    powered_off: BTreeSet<NodeId>,
    losses: Losses,
    /// The effects wait until the reply to what caused them has left.
    effects: VecDeque<(NodeId, Effect)>,
    outputs: VecDeque<Output>,
    /// When each node that has sent a trap may repeat it, in order.
    trapping: VecDeque<(Instant, NodeId)>,
    edition: u64,
}

impl Fabric {
    /// Every cable starts plugged in, and so every cabled port in Init.
    pub fn new(topology: Topology, now: Instant) -> Result<Self, Inconsistent> {
        let mut peers = Vec::new();
        for (id, spec) in (0..).map(NodeId).zip(&topology.nodes) {
            let end_ports = if spec.kind == NodeKind::Switch { 1 } else { spec.ports.into() };
            if spec.end_ports.len() != end_ports || !(1..=254).contains(&spec.ports) {
                return Err(Inconsistent(id));
            }
            peers.push(vec![None; usize::from(spec.ports) + 1]);
        }
        let mut nodes: Vec<_> = topology.nodes.into_iter().map(Node::new).collect();
        for &Cable { ends: [one, other], width, speed } in &topology.cables {
            for (near, far) in [(one, other), (other, one)] {
                let node = near.node.0 as usize;
                let number = near.number;
                match peers.get_mut(node).and_then(|ports| ports.get_mut(usize::from(number))) {
                    Some(peer @ None) if number != 0 => *peer = Some(far),
                    _ => return Err(Inconsistent(near.node)),
                }
                nodes[node].port_mut(number).support(width, speed);
            }
        }
        let cables = topology.cables;
        let is_traced = false;
        let mut fabric = Self {
            is_traced,
            keeps_writes: false,
            is_external: false,
            writes: Vec::new(),
            nodes,
            cables,
            peers,
            pulled: Default::default(),
            powered_off: Default::default(),
            losses: Default::default(),
            effects: Default::default(),
            outputs: Default::default(),
            trapping: Default::default(),
            edition: 0,
        };
        fabric.retrain_all(now);
        Ok(fabric)
    }

    /// Returns the nodes in the order of the topology.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Panics if there is no such node, as do all that take the id of a node or a port.
    #[inline]
    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0 as usize]
    }

    #[inline]
    pub fn port(&self, id: PortId) -> &Port {
        self.node(id.node).port(id.number)
    }

    #[inline]
    pub fn port_mut(&mut self, id: PortId) -> &mut Port {
        self.nodes[id.node.0 as usize].port_mut(id.number)
    }

    fn end_port(&self, id: PortId) -> PortId {
        PortId { number: self.node(id.node).end_port(id.number), ..id }
    }

    /// The other end of the port's cable, pulled or not.
    #[inline]
    pub fn peer(&self, id: PortId) -> Option<PortId> {
        self.peers[id.node.0 as usize][usize::from(id.number)]
    }

    /// A number that changes whenever [`Self::reach`] or [`Self::receivers`] may have.
    pub fn edition(&self) -> u64 {
        self.edition
    }

    pub fn next_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// Pulls the port's cable, or puts it back. False if it has none.
    pub fn set_cable(&mut self, id: PortId, plugged: bool, now: Instant) -> bool {
        let Some(peer) = self.peer(id) else { return false };
        if plugged == self.pulled.contains(&id) {
            for end in [id, peer] {
                _ = if plugged { self.pulled.remove(&end) } else { self.pulled.insert(end) };
            }
            self.retrain(id);
            self.settle(now);
        }
        true
    }

    /// Replaces what is lost of the packets that come to a port.
    pub fn set_loss(&mut self, id: PortId, loss: Option<PortLoss>) {
        self.losses.set(id, loss);
        self.edition += 1;
    }

    /// Whether any cable loses data.
    pub fn loses_data(&self) -> bool {
        self.losses.affect_data()
    }

    /// A subnet manager has started on the port, or ended.
    pub fn set_is_sm(&mut self, id: PortId, is_sm: bool, now: Instant) {
        self.change(id.node, |node, effects| node.set_is_sm(id.number, is_sm, effects));
        self.settle(now);
    }

    /// When [`Self::expire`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        self.trapping.front().map(|(time, _)| *time)
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some(&(_, id)) = self.trapping.front().filter(|(time, _)| *time <= now) {
            self.trapping.pop_front();
            self.change(id, Node::repeat_traps);
            self.settle(now);
        }
    }

    pub fn report(&self) -> FabricReport {
        let mut nodes = Vec::new();
        let mut ports = Vec::new();
        for (id, node) in (0..).map(NodeId).zip(&self.nodes) {
            let mut spec = node.spec.clone();
            for (end, number) in spec.end_ports.iter_mut().zip(node.port_numbers()) {
                end.lid = node.port(number).lid();
                end.lmc = node.port(number).get(LMC) as u8;
            }
            let status = |number: u8| {
                let port = node.port(number.max(*node.port_numbers().start()));
                PortStatus {
                    state: port.state() as u8,
                    phys_state: port.get(PORT_PHYSICAL_STATE) as u8,
                    sm_lid: port.get(MASTER_SM_LID) as u16,
                    is_sm: port.get(CAPABILITY_MASK) as u32 & capability::IS_SM != 0,
                    pulled: self.pulled.contains(&PortId { node: id, number }),
                }
            };
            ports.push((0..=spec.ports).map(status).collect());
            nodes.push(spec);
        }
        FabricReport { topology: Topology { nodes, cables: self.cables.clone() }, ports }
    }

    fn change<T>(&mut self, id: NodeId, act: impl FnOnce(&mut Node, &mut Vec<Effect>) -> T) -> T {
        let mut effects = Vec::new();
        let result = act(&mut self.nodes[id.0 as usize], &mut effects);
        self.effects.extend(effects.into_iter().map(|effect| (id, effect)));
        result
    }

    /// Drops the port's link, and brings it up again if nothing is against that.
    fn retrain(&mut self, near: PortId) {
        self.effects.push_back((near.node, Effect::Changed(near.number)));
        if self.is_external {
            self.change(near.node, |node, effects| node.set_link(near.number, false, effects));
            return self.outputs.push_back(Output::Retrain(near));
        }
        let Some(far) = self.peer(near) else { return };
        self.set_link([near, far], false);
        let comes_up = [(near, far), (far, near)].into_iter().all(|(own, peer)| {
            let peer = self.port(peer).info;
            !self.pulled.contains(&own)
                && !self.powered_off.contains(&own.node)
                && !self.port(own).is_disabled()
                && self.port_mut(own).train(&peer)
        });
        self.set_link([near, far], comes_up);
    }

    fn set_link(&mut self, ends: [PortId; 2], up: bool) {
        for end in ends {
            self.change(end.node, |node, effects| node.set_link(end.number, up, effects));
        }
    }

    fn settle(&mut self, now: Instant) {
        while let Some((node, effect)) = self.effects.pop_front() {
            let port = |number| PortId { node, number };
            let is_hca = self.node(node).spec.kind == NodeKind::Hca;
            match effect {
                Effect::Changed(number) if is_hca => {
                    self.outputs.push_back(Output::Changed(port(number)));
                }
                Effect::Event(number, kind) if is_hca => {
                    self.outputs.push_back(Output::Event(port(number), kind));
                }
                Effect::Changed(_) | Effect::Event(..) => {}
                Effect::Retrain(number) => self.retrain(port(number)),
                Effect::Rerouted => self.edition += 1,
                Effect::Trap(number, mad) => {
                    let own = self.port(port(number));
                    let packet = Packet::new(own.lid(), own.get(MASTER_SM_LID) as u16, *mad);
                    self.carry(port(number), packet, now);
                    self.trapping.retain(|(_, other)| *other != node);
                    self.trapping.push_back((now + TRAP_INTERVAL, node));
                }
            }
        }
    }
}
