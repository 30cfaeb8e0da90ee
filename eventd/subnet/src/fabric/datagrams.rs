//! The way of a management datagram: by LID or by directed route, to an agent, and back.

use std::time::Instant;

use uhca_control::fabric::{Loss, MadTrace, NodeKind, PortId};
use uhca_wire::cm::QP1_QKEY;
use uhca_wire::mad::attributes::id;
use uhca_wire::mad::attributes::port_info::{P_KEY_VIOLATIONS, Q_KEY_VIOLATIONS};
use uhca_wire::mad::{MAD_LEN, Mad, Status, class, method, smp};
use uhca_wire::{Path, Qpn};

use super::forwarding::{Hops, Lane, Lost, Traffic, require};
use super::replay::Write;
use super::{Fabric, Output};
use crate::node::PERMISSIVE_LID;
use crate::sma::Disposition;
use crate::{pma, sma};

/// A MAD with its LRH, BTH, DETH and ICRC.
pub(super) const ONE_MAD: Traffic = Traffic { packets: 1, bytes: MAD_LEN as u64 + 32 };

/// A management datagram with the headers that carry it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Packet {
    pub slid: u16,
    pub dlid: u16,
    pub sl: u8,
    pub pkey: u16,
    /// QP0 takes subnet management packets, and QP1 all others. The sender's is of the same number.
    pub destination: Qpn,
    pub qkey: u32,
    /// Carried along, and not looked at.
    pub grh: Option<Path>,
    /// The fabric fills this in, for traces.
    pub origin: Option<PortId>,
    pub mad: Mad,
}

impl Packet {
    /// The packet gets the default P_Key, and the QP and Q_Key that the class needs.
    pub fn new(slid: u16, dlid: u16, mad: Mad) -> Self {
        let (qp, qkey) = if mad.is_smp() { (0, 0) } else { (1, QP1_QKEY) };
        let destination = Qpn::new(qp);
        Self { slid, dlid, sl: 0, pkey: 0xffff, destination, qkey, grh: None, origin: None, mad }
    }

    /// The packet that takes `mad` back to the sender of this one, under the replier's P_Key.
    pub fn reply(&self, pkey: u16, mad: Mad) -> Self {
        let grh = self.grh.map(|grh| Path { sgid: grh.dgid, dgid: grh.sgid, ..grh });
        Self { slid: self.dlid, dlid: self.slid, pkey, grh, mad, ..*self }
    }
}

impl Fabric {
    /// Sends a datagram from a port of an HCA. What comes of it is in [`Self::next_output`].
    pub fn send(&mut self, from: PortId, packet: Packet, now: Instant) {
        self.carry(from, packet, now);
        self.settle(now);
    }

    /// Counts a datagram that its sender delivers by itself, and says whether it gets to its LID.
    pub fn lets_through(&mut self, from: PortId, mut packet: Packet) -> bool {
        packet.origin = Some(from);
        let mut hops = Hops::new();
        let arrival = self.travel(from, &mut packet, &mut hops);
        let arrival = self.corrupt(&mut hops).and(arrival);
        self.count(&hops, false, ONE_MAD);
        if let Err((at, loss)) = arrival {
            self.trace(at, &packet, Some(loss));
            self.count_loss((at, loss), &hops, 1);
        }
        arrival.is_ok()
    }

    /// Carries a datagram, and the reply if an agent gives one.
    pub(super) fn carry(&mut self, from: PortId, packet: Packet, now: Instant) {
        self.carry_from(from, packet, false, now);
    }

    /// As [`Self::carry`], also for a datagram that has come in by an external link.
    pub(super) fn carry_from(
        &mut self,
        from: PortId,
        packet: Packet,
        mut has_arrived: bool,
        now: Instant,
    ) {
        let mut next = Some((from, packet));
        while let Some((from, mut packet)) = next.take() {
            packet.origin = Some(from);
            let mut hops = Hops::new();
            let arrival = if self.is_external {
                let outcome = self.travel_external(from, &mut packet, has_arrived);
                let Some(arrival) = outcome.transpose() else { return };
                has_arrived = false;
                arrival
            } else {
                let arrival = self.travel(from, &mut packet, &mut hops);
                self.corrupt(&mut hops).and(arrival)
            };
            self.count(&hops, false, ONE_MAD);
            let verdict = arrival.map(|at| (at, self.arrive(at, &packet, now)));
            let (end, loss) = match verdict {
                Ok((at, Disposition::Refused(loss))) => (at, Some(loss)),
                Ok((at, _)) => (at, None),
                Err((at, loss)) => (at, Some(loss)),
            };
            self.trace(end, &packet, loss);
            match verdict {
                Ok((at, Disposition::Reply(mad))) => {
                    let port = self.port(self.end_port(at));
                    let pkey = port.pkey_index(packet.pkey).map_or(0xffff, |it| port.pkeys()[it]);
                    next = Some((self.end_port(at), packet.reply(pkey, *mad)));
                }
                Ok((at, Disposition::PassOn)) => {
                    self.outputs.push_back(Output::Deliver(at, Box::new(packet)));
                }
                Ok(_) => {}
                Err(lost) => self.count_loss(lost, &hops, 1),
            }
        }
    }

    /// Tells monitors what has become of a datagram at `end`.
    pub(crate) fn trace(&mut self, end: PortId, packet: &Packet, loss: Option<Loss>) {
        if self.is_traced {
            let Packet { slid, dlid, origin, mad: Mad(mad), .. } = *packet;
            let trace = MadTrace { from: origin.unwrap_or(end), slid, dlid, end, loss, mad };
            self.outputs.push_back(Output::Trace(Box::new(trace)));
        }
    }

    fn travel(&self, from: PortId, packet: &mut Packet, hops: &mut Hops) -> Result<PortId, Lost> {
        if packet.mad.is_directed() {
            return self.travel_directed(from, packet, hops);
        }
        let lane = if packet.mad.is_smp() { Lane::Management } else { Lane::Data(packet.pkey) };
        self.walk(from, packet.dlid, lane, hops)
    }

    /// Ends a datagram's way at the first cable that corrupts it, if one does.
    fn corrupt(&mut self, hops: &mut Hops) -> Result<(), Lost> {
        let Some(index) = hops.iter().position(|&[_, far]| self.losses.corrupts(far)) else {
            return Ok(());
        };
        hops.truncate(index + 1);
        Err((hops[index][1], Loss::Corrupted))
    }

    /// A directed route may have a leg by LID before it and one behind it.
    fn travel_directed(
        &self,
        from: PortId,
        packet: &mut Packet,
        hops: &mut Hops,
    ) -> Result<PortId, Lost> {
        let mad = &mut packet.mad;
        let count = mad.get(smp::HOP_COUNT) as usize;
        let returning = mad.get(smp::RETURNING) != 0;
        require(count < 64, (from, Loss::BadPath))?;
        let mut ends = [smp::DR_SLID, smp::DR_DLID].map(|field| mad.get(field) as u16);
        if returning {
            ends.reverse();
        }
        let mut at = from;
        if ends[0] != PERMISSIVE_LID {
            at = self.walk(at, packet.dlid, Lane::Management, hops)?;
        }
        for step in 0..count {
            let hop = if returning { count - step } else { step + 1 };
            let path = if returning { Mad::RETURN_PATH } else { Mad::INITIAL_PATH };
            let number = mad.0[path + hop];
            let node = self.node(at.node);
            let may_leave = if node.is_switch() {
                number != 0 && node.has_port(number)
            } else {
                step == 0 && number == at.number
            };
            require(may_leave, (at, Loss::BadPath))?;
            at = self.cross(PortId { number, ..at }, Lane::Management, hops)?;
            if !returning {
                mad.0[Mad::RETURN_PATH + hop] = at.number;
            }
        }
        mad.set(smp::HOP_POINTER, if returning { 0 } else { count as u8 + 1 });
        packet.slid = PERMISSIVE_LID;
        packet.dlid = ends[1];
        if ends[1] != PERMISSIVE_LID {
            packet.slid = self.port(self.end_port(at)).lid();
            at = self.walk(at, ends[1], Lane::Management, hops)?;
        }
        Ok(at)
    }

    /// Offers a datagram to the node's own agents.
    fn arrive(&mut self, at: PortId, packet: &Packet, now: Instant) -> Disposition {
        let mad = &packet.mad;
        let node = &mut self.nodes[at.node.0 as usize];
        let port = node.port_mut(node.end_port(at.number));
        let verdict = if packet.destination.get() != u32::from(!mad.is_smp()) {
            Disposition::Refused(Loss::WrongQp)
        } else if is_for_own_agent(mad) && self.losses.agent_drops(at, mad) {
            Disposition::Refused(Loss::AgentFault)
        } else if mad.is_smp() {
            let verdict = self
                .change(at.node, |node, effects| sma::handle(node, at.number, mad, now, effects));
            if self.keeps_writes
                && mad.method() == method::SET
                && matches!(verdict, Disposition::Reply(_))
            {
                self.writes.push(Write::of(at, mad));
            }
            verdict
        } else if port.pkey_index(packet.pkey).is_none() {
            port.count(P_KEY_VIOLATIONS, 1);
            Disposition::Refused(Loss::Partition)
        } else if packet.qkey != QP1_QKEY {
            port.count(Q_KEY_VIOLATIONS, 1);
            Disposition::Refused(Loss::WrongQp)
        } else if mad.class() == class::PERFORMANCE {
            pma::handle(node, mad, now)
        } else {
            Disposition::PassOn
        };
        match verdict {
            // Only HCAs run programs.
            Disposition::PassOn if self.node(at.node).spec.kind != NodeKind::Hca => unclaimed(mad),
            verdict => verdict,
        }
    }
}

/// Whether the node itself answers the datagram, and not a program on it.
fn is_for_own_agent(mad: &Mad) -> bool {
    let is_agents = if mad.is_smp() {
        mad.attribute() != id::SM_INFO
    } else {
        mad.class() == class::PERFORMANCE
    };
    is_agents && matches!(mad.method(), method::GET | method::SET)
}

/// What becomes of a datagram that no agent has registered for.
pub fn unclaimed(mad: &Mad) -> Disposition {
    match mad.method() {
        method::GET | method::SET => {
            Disposition::Reply(Box::new(mad.response(Some(Status::UnsupportedAttribute))))
        }
        _ => Disposition::Refused(Loss::Unclaimed),
    }
}
