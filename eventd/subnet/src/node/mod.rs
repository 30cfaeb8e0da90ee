//! An HCA or a switch: all the state that its management agents read and write.
//!
//! A node knows nothing of cables. Whoever owns it, the [fabric](crate::fabric) or a driver for
//! hardware, says when a link comes and goes, and carries out the [`Effect`]s.

mod traps;

use std::collections::BTreeMap;

use uhca_control::event::EventKind;
use uhca_control::fabric::{NodeKind, NodeSpec};
use uhca_wire::mad::attributes::port_info::*;
use uhca_wire::mad::attributes::{capability, switch_info};
use uhca_wire::mad::{Mad, SmpData};

use self::traps::{Trap, Traps};
use crate::counters::Counter;
use crate::port::{GUIDS, PhysState, Port, SWITCH_PKEYS, State};

pub const FIRST_MULTICAST_LID: u16 = uhca_wire::MULTICAST_LIDS.start;
pub const PERMISSIVE_LID: u16 = 0xffff;
pub const MULTICAST_LIDS: u16 = 1024;
pub(crate) const NO_PORT: u8 = 0xff;
const DEFAULT_GID_PREFIX: u64 = 0xfe80 << 48;
/// CapabilityMask2: 2x, HDR and NDR links.
const CAPABILITIES_2: u16 = 0x0430;
/// 4.096 µs times two to this power, about a quarter of a second.
pub(crate) const RESPONSE_TIME: u8 = 16;

/// What a change to a node means outside it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect {
    /// What consumers of this port can see has changed. It comes ahead of the events.
    Changed(u8),
    Event(u8, EventKind),
    /// The port's link is to be dropped, and trained again unless the port is disabled.
    Retrain(u8),
    /// Packets may now take other ways, or none.
    Rerouted,
    /// The trap is to be sent from this port to its manager.
    Trap(u8, Box<Mad>),
}

#[derive(Debug, Clone)]
pub(crate) struct Switch {
    pub info: SmpData,
    /// The output port by LID, up to the last block that was written.
    pub linear: Vec<u8>,
    /// The key is a block and a group of 16 ports.
    pub multicast: BTreeMap<(u16, u8), SmpData>,
}

#[derive(Debug, Clone)]
pub struct Node {
    /// This is the node as it was made; the LIDs in it are not kept up to date.
    pub spec: NodeSpec,
    ports: Vec<Port>,
    pub(crate) switch: Option<Box<Switch>>,
    pub(crate) traps: Traps,
}

impl Node {
    /// Every link starts down.
    pub fn new(spec: NodeSpec) -> Self {
        let is_switch = spec.kind == NodeKind::Switch;
        let mut ports = vec![Port::new(); usize::from(spec.ports) + usize::from(is_switch)];
        let mut capabilities = capability::TRAP
            | capability::SL_MAPPING
            | capability::SYSTEM_IMAGE_GUID
            | capability::EXTENDED_SPEEDS
            | capability::MASK_2;
        if spec.kind == NodeKind::Hca {
            capabilities |= capability::CONNECTION_MANAGEMENT
                | capability::MASK_NOTICE
                | capability::CLIENT_REREGISTRATION;
        }
        for (port, end) in ports.iter_mut().zip(&spec.end_ports) {
            port.guid = end.guid;
            port.set(LID, end.lid);
            port.set(LMC, end.lmc);
            port.set(GID_PREFIX, DEFAULT_GID_PREFIX);
            port.set(CAPABILITY_MASK, capabilities);
            port.set(CAPABILITY_MASK_2, CAPABILITIES_2);
            port.set(GUID_CAP, GUIDS as u8);
            port.set(RESP_TIME_VALUE, RESPONSE_TIME);
        }
        let switch = is_switch.then(|| {
            let state = if spec.enhanced_port_0 { State::Init } else { State::Active };
            ports[0].set(PORT_STATE, state as u8);
            ports[0].set(PORT_PHYSICAL_STATE, PhysState::LinkUp as u8);
            let mut info = [0; 64];
            switch_info::LINEAR_FDB_CAP.set(&mut info, FIRST_MULTICAST_LID);
            switch_info::MULTICAST_FDB_CAP.set(&mut info, MULTICAST_LIDS);
            switch_info::PARTITION_ENFORCEMENT_CAP.set(&mut info, SWITCH_PKEYS as u8);
            switch_info::INBOUND_ENFORCEMENT_CAP.set(&mut info, true);
            switch_info::OUTBOUND_ENFORCEMENT_CAP.set(&mut info, true);
            switch_info::ENHANCED_PORT_0.set(&mut info, spec.enhanced_port_0);
            Box::new(Switch { info, linear: Vec::new(), multicast: BTreeMap::new() })
        });
        Self { spec, ports, switch, traps: Traps::default() }
    }

    pub fn is_switch(&self) -> bool {
        self.switch.is_some()
    }

    pub fn port_numbers(&self) -> std::ops::RangeInclusive<u8> {
        u8::from(!self.is_switch())..=self.spec.ports
    }

    pub fn has_port(&self, number: u8) -> bool {
        self.port_numbers().contains(&number)
    }

    /// Panics if there is no such port, as do all that take a port's number.
    #[inline]
    pub fn port(&self, number: u8) -> &Port {
        &self.ports[usize::from(number) - usize::from(!self.is_switch())]
    }

    #[inline]
    pub fn port_mut(&mut self, number: u8) -> &mut Port {
        let index = usize::from(number) - usize::from(!self.is_switch());
        &mut self.ports[index]
    }

    /// The port that holds the address and the keys for this one.
    pub fn end_port(&self, number: u8) -> u8 {
        if self.is_switch() { 0 } else { number }
    }

    /// The port by which a switch forwards a unicast packet.
    pub fn route(&self, lid: u16) -> Option<u8> {
        let switch = self.switch.as_ref()?;
        let is_in_use = u64::from(lid) <= switch_info::LINEAR_FDB_TOP.get(&switch.info);
        switch.linear.get(usize::from(lid)).copied().filter(|&it| is_in_use && self.has_port(it))
    }

    /// The ports by which a switch forwards a multicast packet.
    pub fn multicast_ports(&self, lid: u16) -> impl Iterator<Item = u8> {
        let index = lid.wrapping_sub(FIRST_MULTICAST_LID);
        let block = index / 32;
        let at = usize::from(index % 32) * 2;
        self.port_numbers().filter(move |port| {
            let masks = self.switch.as_ref().and_then(|it| it.multicast.get(&(block, port / 16)));
            masks.is_some_and(|it| u16::from_be_bytes([it[at], it[at + 1]]) >> (port % 16) & 1 != 0)
        })
    }

    /// The link has been trained, or lost.
    pub fn set_link(&mut self, number: u8, up: bool, effects: &mut Vec<Effect>) {
        let port = self.port_mut(number);
        if up == (port.state() != State::Down) {
            return;
        }
        if up {
            port.set(PORT_PHYSICAL_STATE, PhysState::LinkUp as u8);
        } else {
            port.counters.add(Counter::LinkDowned, 1);
            if !port.is_disabled() {
                port.set(PORT_PHYSICAL_STATE, PhysState::Polling as u8);
            }
        }
        self.set_state(number, if up { State::Init } else { State::Down }, effects);
        if let Some(switch) = &mut self.switch {
            switch_info::PORT_STATE_CHANGE.set(&mut switch.info, true);
            self.raise(0, Trap::LinkStateChange, effects);
        }
    }

    pub(crate) fn set_state(&mut self, number: u8, state: State, effects: &mut Vec<Effect>) {
        let port = self.port_mut(number);
        let was_active = port.state() == State::Active;
        port.set(PORT_STATE, state as u8);
        effects.extend([Effect::Rerouted, Effect::Changed(number)]);
        if was_active != (state == State::Active) {
            let event = if was_active { EventKind::PortErr } else { EventKind::PortActive };
            effects.push(Effect::Event(number, event));
        }
    }

    /// A subnet manager has started on the port, or ended.
    pub fn set_is_sm(&mut self, number: u8, is_sm: bool, effects: &mut Vec<Effect>) {
        let port = self.port_mut(number);
        let old = port.get(CAPABILITY_MASK) as u32;
        let new = if is_sm { old | capability::IS_SM } else { old & !capability::IS_SM };
        if new != old {
            port.set(CAPABILITY_MASK, new);
            effects.push(Effect::Changed(number));
            self.raise(number, Trap::CapabilityChange, effects);
        }
    }
}
