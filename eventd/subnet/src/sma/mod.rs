//! The subnet management agent. [`handle`] is all that a driver for hardware needs to call.

mod port_info;
mod tables;

use std::time::{Duration, Instant};

use uhca_control::fabric::Loss;
use uhca_wire::mad::attributes::port_info::{
    M_KEY, M_KEY_LEASE_PERIOD, M_KEY_PROTECT_BITS, M_KEY_VIOLATIONS,
};
use uhca_wire::mad::attributes::{id, node_info, switch_info};
use uhca_wire::mad::{Mad, SmpData, Status, header, method, smp};

use crate::node::{Effect, FIRST_MULTICAST_LID, Node};
use crate::port::Port;

/// What an agent makes of a datagram.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Disposition {
    /// The reply is to be sent back the way that the request came.
    Reply(Box<Mad>),
    /// The datagram was for the agent, and needs no reply.
    Consumed,
    /// The datagram is for a manager or another program on the node.
    PassOn,
    Refused(Loss),
}

/// A Get or a Set that has passed the M_Key check.
struct Request<'a> {
    node: &'a mut Node,
    /// The port by which it came in.
    arrival: u8,
    modifier: u32,
    /// The attribute of a Set.
    new: Option<&'a SmpData>,
    knows_m_key: bool,
    effects: &'a mut Vec<Effect>,
}

type Answer = Result<SmpData, Status>;

/// Takes a subnet management packet that has reached `node` by its port `arrival`.
pub fn handle(
    node: &mut Node,
    arrival: u8,
    mad: &Mad,
    now: Instant,
    effects: &mut Vec<Effect>,
) -> Disposition {
    let end_port = node.end_port(arrival);
    match mad.method() {
        method::GET | method::SET | method::TRAP_REPRESS => {}
        method::TRAP | method::RESPONSE.. => return Disposition::PassOn,
        _ => return reply(mad, Err(Status::UnsupportedMethod)),
    }
    let Some(knows_m_key) = check_m_key(node.port_mut(end_port), mad, now) else {
        return Disposition::Refused(Loss::BadMKey);
    };
    if mad.method() == method::TRAP_REPRESS {
        // A standby manager sends traps of its own, and waits for the answer.
        let is_own = node.traps.repress(end_port, mad.tid());
        return if is_own { Disposition::Consumed } else { Disposition::PassOn };
    }
    if mad.get(header::BASE_VERSION) != 1 || mad.get(header::CLASS_VERSION) != 1 {
        return reply(mad, Err(Status::BadVersion));
    }
    let new = (mad.method() == method::SET).then(|| mad.smp_data());
    let request = Request { node, arrival, modifier: mad.modifier(), new, knows_m_key, effects };
    let answer = match mad.attribute() {
        id::SM_INFO => return Disposition::PassOn,
        id::NODE_DESCRIPTION if new.is_none() => Ok(request.node_description()),
        id::NODE_INFO if new.is_none() => Ok(request.node_info()),
        id::SWITCH_INFO => request.switch_info(),
        id::GUID_INFO => request.guid_info(),
        id::PORT_INFO => request.port_info(),
        id::EXTENDED_PORT_INFO => request.extended_port_info(),
        id::PKEY_TABLE => request.pkey_table(),
        id::SL_TO_VL => request.sl_to_vl(),
        id::VL_ARBITRATION => request.vl_arbitration(),
        id::LINEAR_FORWARDING => request.linear_forwarding(),
        id::MULTICAST_FORWARDING => request.multicast_forwarding(),
        _ => Err(Status::UnsupportedAttribute),
    };
    reply(mad, answer)
}

fn reply(request: &Mad, answer: Answer) -> Disposition {
    let mut response = request.response(answer.err());
    if let Ok(data) = answer {
        response.0[Mad::DATA..][..data.len()].copy_from_slice(&data);
    }
    Disposition::Reply(Box::new(response))
}

/// Nothing if the packet is to be dropped; else whether its sender may see the key.
fn check_m_key(port: &mut Port, mad: &Mad, now: Instant) -> Option<bool> {
    let lease_ends = port.tables.as_mut().and_then(|tables| tables.lease_ends.take());
    if lease_ends.is_some_and(|end| end <= now) {
        port.set(M_KEY_PROTECT_BITS, 0u8);
    }
    if [0, mad.get(smp::M_KEY)].contains(&port.get(M_KEY)) {
        return Some(true);
    }
    let protection = port.get(M_KEY_PROTECT_BITS);
    let passes = mad.method() == method::GET && protection < 2;
    let period = Duration::from_secs(port.get(M_KEY_LEASE_PERIOD));
    let starts = (!passes && !period.is_zero()).then(|| now + period);
    port.tables_mut().lease_ends = lease_ends.filter(|end| *end > now).or(starts);
    port.count(M_KEY_VIOLATIONS, (!passes).into());
    passes.then_some(protection == 0)
}

impl Request<'_> {
    fn end_port(&self) -> u8 {
        self.node.end_port(self.arrival)
    }

    /// The port that a part of the modifier names. An HCA ignores it and takes the arrival port.
    fn port_of_switch(&self, number: u32) -> Result<u8, Status> {
        if !self.node.is_switch() {
            return Ok(self.arrival);
        }
        u8::try_from(number).ok().filter(|&it| self.node.has_port(it)).ok_or(Status::InvalidValue)
    }

    fn node_description(&self) -> SmpData {
        let text = self.node.spec.description.as_bytes();
        std::array::from_fn(|index| text.get(index).copied().unwrap_or(0))
    }

    fn node_info(&self) -> SmpData {
        let spec = &self.node.spec;
        let mut data = [0; 64];
        let values = [
            (node_info::BASE_VERSION, 1),
            (node_info::CLASS_VERSION, 1),
            (node_info::NODE_TYPE, spec.kind as u64),
            (node_info::NUM_PORTS, spec.ports.into()),
            (node_info::SYSTEM_IMAGE_GUID, spec.system_guid),
            (node_info::NODE_GUID, spec.guid),
            (node_info::PORT_GUID, self.node.port(self.end_port()).guid),
            (node_info::PARTITION_CAP, self.pkey_capacity() as u64),
            (node_info::DEVICE_ID, spec.device_id.into()),
            (node_info::LOCAL_PORT_NUM, self.arrival.into()),
            (node_info::VENDOR_ID, spec.vendor_id.into()),
        ];
        for (field, value) in values {
            field.set(&mut data, value);
        }
        data
    }

    fn switch_info(self) -> Answer {
        use switch_info::{LIFE_TIME_VALUE, LINEAR_FDB_TOP, PORT_STATE_CHANGE};
        let info = &mut self.node.switch.as_mut().ok_or(Status::UnsupportedAttribute)?.info;
        if let Some(new) = self.new {
            if LINEAR_FDB_TOP.get(new) >= FIRST_MULTICAST_LID.into() {
                return Err(Status::InvalidValue);
            }
            LINEAR_FDB_TOP.set(info, LINEAR_FDB_TOP.get(new));
            LIFE_TIME_VALUE.set(info, LIFE_TIME_VALUE.get(new));
            // Writing 1 clears it.
            let changed = PORT_STATE_CHANGE.get(info) & !PORT_STATE_CHANGE.get(new);
            PORT_STATE_CHANGE.set(info, changed);
            self.effects.push(Effect::Rerouted);
        }
        Ok(*info)
    }
}
