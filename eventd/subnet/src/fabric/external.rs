//! A fabric of one node, whose links are real and lead to nodes that others run.
//!
//! Its owner reports the links, hands in the frames that arrive, and carries out
//! [`Output::Transmit`] and [`Output::Retrain`]. A datagram takes one hop here, so a directed route
//! goes by its hop pointer, as the kernel's `smi.c` has it.

use std::time::Instant;

use uhca_control::fabric::{Loss, NodeId, NodeSpec, PortId, Speed, Topology, Width};
use uhca_wire::mad::attributes::port_info::{MTU_CAP, NEIGHBOR_MTU};
use uhca_wire::mad::{Mad, smp};
use uhca_wire::{Deth, Header, Lrh, Mtu, Operation, Path, Psn, QpType, Qpn, frame};

use super::datagrams::ONE_MAD;
use super::forwarding::{Lost, require};
use super::{Fabric, Inconsistent, Output, Packet};
use crate::node::PERMISSIVE_LID;
use crate::port::State;

/// The id of the one node.
pub const NODE: NodeId = NodeId(0);

/// What a link that is up has trained to. The codes are those of `ibv_port_attr`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LinkMode {
    pub width: u8,
    pub speed: u8,
    pub mtu: Mtu,
}

/// Where a datagram goes from this node.
pub(super) enum Step {
    Here,
    Out(u8),
}

impl Fabric {
    /// Every link starts down.
    pub fn external(spec: NodeSpec, now: Instant) -> Result<Self, Inconsistent> {
        let fabric = Self::new(Topology { nodes: vec![spec], cables: Vec::new() }, now)?;
        Ok(Self { is_external: true, ..fabric })
    }

    pub fn is_external(&self) -> bool {
        self.is_external
    }

    /// The link of a port has come up, or with `None` has gone down.
    pub fn set_external_link(&mut self, number: u8, mode: Option<LinkMode>, now: Instant) {
        let id = PortId { node: NODE, number };
        let port = self.port_mut(id);
        let mode = mode.filter(|_| !port.is_disabled());
        if let Some(mode) = mode {
            port.support(width_of(mode.width), speed_of(mode.speed));
            port.set(MTU_CAP, mode.mtu.code());
            if port.state() == State::Down || port.get(NEIGHBOR_MTU) > mode.mtu.code().into() {
                port.set(NEIGHBOR_MTU, mode.mtu.code());
            }
            self.outputs.push_back(Output::Changed(id));
        }
        self.change(NODE, |node, effects| node.set_link(number, mode.is_some(), effects));
        self.settle(now);
    }

    /// Takes a frame that has come in by a port. All but a management datagram is dropped.
    pub fn receive_frame(&mut self, number: u8, frame: &[u8], now: Instant) {
        let Ok(at) = self.check_port(PortId { node: NODE, number }) else { return };
        let Some(packet) = Packet::from_frame(frame) else { return };
        let least = if packet.mad.is_smp() { State::Init } else { State::Armed };
        if number != 0 && self.port(at).state() >= least {
            self.count_at(at, true, false, ONE_MAD);
            self.carry_from(at, packet, true, now);
            self.settle(now);
        }
    }

    /// Gives the port at which the node itself takes the datagram, or sends it on.
    pub(super) fn travel_external(
        &mut self,
        at: PortId,
        packet: &mut Packet,
        has_arrived: bool,
    ) -> Result<Option<PortId>, Lost> {
        let step = if packet.mad.is_directed() {
            self.step_directed(at, packet, has_arrived)?
        } else if has_arrived && packet.mad.is_smp() && packet.dlid == PERMISSIVE_LID {
            Step::Here
        } else {
            self.step_by_lid(at, packet.dlid, has_arrived)?
        };
        let Step::Out(number) = step else { return Ok(Some(at)) };
        let exit = PortId { number, ..at };
        let state = self.port(exit).state();
        require(state != State::Down, (exit, Loss::LinkDown))?;
        require(state == State::Active || packet.mad.is_smp(), (exit, Loss::NotActive))?;
        self.count_at(exit, false, false, ONE_MAD);
        self.trace(exit, packet, None);
        self.outputs.push_back(Output::Transmit(exit, Box::new(packet.clone())));
        Ok(None)
    }

    fn step_by_lid(&self, at: PortId, dlid: u16, has_arrived: bool) -> Result<Step, Lost> {
        let node = self.node(at.node);
        if self.port(self.end_port(at)).has_lid(dlid) {
            Ok(Step::Here)
        } else if node.is_switch() {
            node.route(dlid).filter(|&it| it != 0).map(Step::Out).ok_or((at, Loss::NoRoute))
        } else if has_arrived || dlid == PERMISSIVE_LID {
            Err((at, Loss::WrongLid))
        } else {
            Ok(Step::Out(at.number))
        }
    }

    /// A directed route may have a leg by LID before it and one behind it.
    fn step_directed(
        &self,
        at: PortId,
        packet: &mut Packet,
        has_arrived: bool,
    ) -> Result<Step, Lost> {
        let bad_path = (at, Loss::BadPath);
        let mad = &mut packet.mad;
        let count = mad.get(smp::HOP_COUNT) as usize;
        let pointer = mad.get(smp::HOP_POINTER) as usize;
        let is_returning = mad.get(smp::RETURNING) != 0;
        require(count < 64 && pointer <= count + 1, bad_path)?;
        let mut ends = [smp::DR_SLID, smp::DR_DLID].map(|field| mad.get(field) as u16);
        if is_returning {
            ends.reverse();
        }
        let is_by_lid = PERMISSIVE_LID != if has_arrived { packet.dlid } else { ends[0] };
        if is_by_lid && let Step::Out(number) = self.step_by_lid(at, packet.dlid, has_arrived)? {
            return Ok(Step::Out(number));
        }
        if pointer == if is_returning { 0 } else { count + 1 } {
            return Ok(Step::Here);
        }
        if has_arrived && !is_returning && pointer > 0 {
            mad.0[Mad::RETURN_PATH + pointer] = at.number;
        }
        let next = if is_returning { pointer - 1 } else { pointer + 1 };
        mad.set(smp::HOP_POINTER, next as u8);
        packet.slid = PERMISSIVE_LID;
        packet.dlid = PERMISSIVE_LID;
        if (1..=count).contains(&next) {
            let path = if is_returning { Mad::RETURN_PATH } else { Mad::INITIAL_PATH };
            let number = mad.0[path + next];
            let node = self.node(at.node);
            let may_leave = if node.is_switch() {
                number != 0 && node.has_port(number)
            } else {
                !has_arrived && number == at.number
            };
            return require(may_leave, bad_path).map(|()| Step::Out(number));
        }
        if ends[1] == PERMISSIVE_LID {
            return Ok(Step::Here);
        }
        packet.slid = self.port(self.end_port(at)).lid();
        packet.dlid = ends[1];
        self.step_by_lid(at, ends[1], has_arrived)
    }
}

impl Packet {
    pub fn path(&self) -> Path {
        let is_global = self.grh.is_some();
        let lrh = Lrh { slid: self.slid, dlid: self.dlid, sl: self.sl, is_global };
        Path { lrh: Some(lrh), ..self.grh.unwrap_or_default() }
    }

    pub fn to_frame(&self) -> Vec<u8> {
        let deth = Deth { qkey: self.qkey, source: Qpn::new((!self.mad.is_smp()).into()) };
        let header = Header {
            qp_type: QpType::Ud,
            operation: Operation::Datagram { deth, immediate: None },
            destination: self.destination,
            psn: Psn::new(0),
            pkey: self.pkey,
            solicited: false,
            ack_request: false,
            migrated: false,
            srqn: Qpn::new(0),
        };
        frame::build(&self.path(), &header, &self.mad.0)
    }

    fn from_frame(bytes: &[u8]) -> Option<Self> {
        let frame::Head { path, header, len, payload_len } =
            frame::parse(bytes, bytes.len(), true)?;
        let Operation::Datagram { deth, .. } = header.operation else { return None };
        let Lrh { slid, dlid, sl, is_global } = path.lrh?;
        Some(Self {
            slid,
            dlid,
            sl,
            pkey: header.pkey,
            destination: header.destination,
            qkey: deth.qkey,
            grh: is_global.then_some(Path { lrh: None, ..path }),
            origin: None,
            mad: Mad(bytes[len..][..payload_len].try_into().ok()?),
        })
    }
}

fn width_of(code: u8) -> Width {
    let widths = [Width::X2, Width::X4, Width::X8, Width::X12];
    widths.into_iter().find(|&it| it as u8 == code).unwrap_or(Width::X1)
}

fn speed_of(code: u8) -> Speed {
    use Speed::*;
    [Sdr, Ddr, Qdr, Fdr10, Fdr, Edr, Hdr, Ndr][code.trailing_zeros() as usize % 8]
}
