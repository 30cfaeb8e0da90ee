//! Get and Set of PortInfo.

use uhca_control::event::EventKind;
use uhca_wire::mad::attributes::extended_port_info;
use uhca_wire::mad::attributes::port_info::*;
use uhca_wire::mad::{Field, SmpData, Status};

use super::{Answer, Request};
use crate::node::{Effect, FIRST_MULTICAST_LID};
use crate::port::{EIGHT_VLS, EXTENDED_SPEEDS, MTU_4096, PhysState, Port, SPEEDS, State, WIDTHS};

/// What a Set changes in a port that has an address.
const OF_END_PORTS: [Field; 12] = [
    M_KEY,
    GID_PREFIX,
    LID,
    LMC,
    MASTER_SM_LID,
    MASTER_SM_SL,
    M_KEY_LEASE_PERIOD,
    M_KEY_PROTECT_BITS,
    M_KEY_VIOLATIONS,
    P_KEY_VIOLATIONS,
    Q_KEY_VIOLATIONS,
    SUBNET_TIMEOUT,
];
const OF_SWITCH_PORTS: [Field; 2] = [PARTITION_ENFORCEMENT_INBOUND, PARTITION_ENFORCEMENT_OUTBOUND];
const OF_ALL: [Field; 5] =
    [VL_HIGH_LIMIT, VL_STALL_COUNT, HOQ_LIFE, LOCAL_PHY_ERRORS, OVERRUN_ERRORS];
/// In these fields, 0 asks for no change. Each has its largest value.
const UNLESS_ZERO: [(Field, u8); 3] =
    [(NEIGHBOR_MTU, MTU_4096), (OPERATIONAL_VLS, EIGHT_VLS), (LINK_DOWN_DEFAULT_STATE, 2)];
const NO_EXTENDED_SPEEDS: u64 = 30;

const EVENTS: [(EventKind, &[Field]); 3] = [
    (EventKind::LidChange, &[LID, LMC]),
    (EventKind::SmChange, &[MASTER_SM_LID, MASTER_SM_SL]),
    (EventKind::GidChange, &[GID_PREFIX]),
];

impl Request<'_> {
    /// The top bits of the modifier say what the manager understands.
    fn named_port(&self) -> Result<u8, Status> {
        match self.modifier as u8 {
            0 => Ok(self.end_port()),
            number => self.node.has_port(number).then_some(number).ok_or(Status::InvalidValue),
        }
    }

    pub(super) fn port_info(mut self) -> Answer {
        let number = self.named_port()?;
        if let Some(new) = self.new {
            self.set_port_info(number, new)?;
        }
        let mut data = self.node.port(number).info;
        LOCAL_PORT_NUM.set(&mut data, self.arrival);
        if !self.knows_m_key {
            M_KEY.set(&mut data, 0u8);
        }
        Ok(data)
    }

    pub(super) fn extended_port_info(self) -> Answer {
        let port = self.node.port(self.named_port()?);
        let mut data = [0; 64];
        extended_port_info::LINK_SPEED_SUPPORTED.set(&mut data, port.fdr10);
        extended_port_info::LINK_SPEED_ENABLED.set(&mut data, port.fdr10);
        extended_port_info::LINK_SPEED_ACTIVE.set(&mut data, port.is_fdr10());
        Ok(data)
    }

    /// A Set that is refused changes nothing.
    fn set_port_info(&mut self, number: u8, new: &SmpData) -> Result<(), Status> {
        let is_end_port = self.node.end_port(number) == number;
        let port = self.node.port_mut(number);
        let old = port.info;
        let state = next_state(port, new)?;
        let physical = PORT_PHYSICAL_STATE.get(new);
        require(physical <= PhysState::Disabled as u64)?;
        let retrains = physical != 0 || state == Some(State::Down);
        require(number != 0 || !retrains)?;
        port.info = changed(old, new, is_end_port)?;

        let info = port.info;
        let differ = |fields: &[Field]| fields.iter().any(|it| it.get(&old) != it.get(&info));
        if physical != 0 {
            let disabled = physical == PhysState::Disabled as u64;
            let physical = if disabled { PhysState::Disabled } else { PhysState::Polling };
            port.set(PORT_PHYSICAL_STATE, physical as u8);
        }
        if info != old {
            self.effects.extend([Effect::Rerouted, Effect::Changed(number)]);
        }
        let events = EVENTS.iter().filter(|(_, fields)| differ(fields)).map(|(kind, _)| *kind);
        let reregister = (CLIENT_REREGISTER.get(new) != 0).then_some(EventKind::ClientReregister);
        self.effects.extend(events.chain(reregister).map(|kind| Effect::Event(number, kind)));
        if retrains {
            self.effects.push(Effect::Retrain(number));
        } else if let Some(state) = state {
            self.node.set_state(number, state, self.effects);
        }
        Ok(())
    }
}

fn require(condition: bool) -> Result<(), Status> {
    condition.then_some(()).ok_or(Status::InvalidValue)
}

fn next_state(port: &Port, new: &SmpData) -> Result<Option<State>, Status> {
    match (port.state(), PORT_STATE.get(new)) {
        (_, 1) => Ok(Some(State::Down)),
        (_, 0) | (State::Armed, 3) | (State::Active, 4) => Ok(None),
        (State::Init, 3) => Ok(Some(State::Armed)),
        (State::Armed, 4) => Ok(Some(State::Active)),
        _ => Err(Status::InvalidValue),
    }
}

/// A manager sends the whole attribute back, so all that is not named here is ignored.
fn changed(mut info: SmpData, new: &SmpData, is_end_port: bool) -> Answer {
    let own: &[Field] = if is_end_port { &OF_END_PORTS } else { &OF_SWITCH_PORTS };
    own.iter().chain(&OF_ALL).for_each(|field| field.set(&mut info, field.get(new)));
    require([LID, MASTER_SM_LID].iter().all(|it| it.get(&info) < FIRST_MULTICAST_LID.into()))?;
    for (field, most) in UNLESS_ZERO {
        require(field.get(new) <= most.into())?;
        if field.get(new) != 0 {
            field.set(&mut info, field.get(new));
        }
    }
    for modes in [WIDTHS, SPEEDS, EXTENDED_SPEEDS] {
        let supported = modes.supported.get(&info);
        let enabled = match modes.enabled.get(new) {
            0 => continue,
            all if all == modes.enabled.max() => supported,
            NO_EXTENDED_SPEEDS if modes.enabled == LINK_SPEED_EXT_ENABLED => 0,
            some => require(some & !supported == 0).map(|()| some)?,
        };
        modes.enabled.set(&mut info, enabled);
    }
    Ok(info)
}
