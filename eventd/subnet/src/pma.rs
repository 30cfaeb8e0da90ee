//! The performance management agent, which reports the ports' counters.

use std::time::Instant;

use uhca_wire::mad::attributes::{
    class_port_info, id, port_counters as basic, port_counters_extended as extended,
    port_rcv_error_details as errors, port_xmit_discard_details as discards,
};
use uhca_wire::mad::{Field, Mad, Status, header, method};

use crate::counters::Counter;
use crate::node::{Node, RESPONSE_TIME};
use crate::sma::Disposition;

/// Each counter of an attribute, with its field and its bit in CounterSelect.
type Layout = [(Counter, Field, u8)];

/// The bits of CounterSelect2 follow the 16 of CounterSelect.
const BASIC: &Layout = &[
    (Counter::SymbolErrors, basic::SYMBOL_ERRORS, 0),
    (Counter::LinkErrorRecoveries, basic::LINK_ERROR_RECOVERIES, 1),
    (Counter::LinkDowned, basic::LINK_DOWNED, 2),
    (Counter::RcvErrors, basic::RCV_ERRORS, 3),
    (Counter::RemotePhysicalErrors, basic::RCV_REMOTE_PHYSICAL_ERRORS, 4),
    (Counter::RelayErrors, basic::RCV_SWITCH_RELAY_ERRORS, 5),
    (Counter::XmitDiscards, basic::XMIT_DISCARDS, 6),
    (Counter::XmitConstraintErrors, basic::XMIT_CONSTRAINT_ERRORS, 7),
    (Counter::RcvConstraintErrors, basic::RCV_CONSTRAINT_ERRORS, 8),
    (Counter::LinkIntegrityErrors, basic::LOCAL_LINK_INTEGRITY_ERRORS, 9),
    (Counter::ExcessiveBufferOverruns, basic::EXCESSIVE_BUFFER_OVERRUNS, 10),
    (Counter::Vl15Dropped, basic::VL15_DROPPED, 11),
    (Counter::XmitData, basic::XMIT_DATA, 12),
    (Counter::RcvData, basic::RCV_DATA, 13),
    (Counter::XmitPackets, basic::XMIT_PKTS, 14),
    (Counter::RcvPackets, basic::RCV_PKTS, 15),
    (Counter::XmitWait, basic::XMIT_WAIT, 16),
];
const EXTENDED: &Layout = &[
    (Counter::XmitData, extended::XMIT_DATA, 0),
    (Counter::RcvData, extended::RCV_DATA, 1),
    (Counter::XmitPackets, extended::XMIT_PKTS, 2),
    (Counter::RcvPackets, extended::RCV_PKTS, 3),
    (Counter::UnicastXmitPackets, extended::UNICAST_XMIT_PKTS, 4),
    (Counter::UnicastRcvPackets, extended::UNICAST_RCV_PKTS, 5),
    (Counter::MulticastXmitPackets, extended::MULTICAST_XMIT_PKTS, 6),
    (Counter::MulticastRcvPackets, extended::MULTICAST_RCV_PKTS, 7),
];
const RCV_ERROR_DETAILS: &Layout = &[
    (Counter::LocalPhysicalErrors, errors::LOCAL_PHYSICAL_ERRORS, 0),
    (Counter::MalformedPackets, errors::MALFORMED_PACKET_ERRORS, 1),
    (Counter::BufferOverruns, errors::BUFFER_OVERRUN_ERRORS, 2),
    (Counter::DlidMappingErrors, errors::DLID_MAPPING_ERRORS, 3),
    (Counter::VlMappingErrors, errors::VL_MAPPING_ERRORS, 4),
    (Counter::LoopingErrors, errors::LOOPING_ERRORS, 5),
];
const XMIT_DISCARD_DETAILS: &Layout = &[
    (Counter::InactiveDiscards, discards::INACTIVE_DISCARDS, 0),
    (Counter::NeighborMtuDiscards, discards::NEIGHBOR_MTU_DISCARDS, 1),
    (Counter::SwitchLifetimeDiscards, discards::SW_LIFETIME_LIMIT_DISCARDS, 2),
    (Counter::HoqLifetimeDiscards, discards::SW_HOQ_LIFETIME_LIMIT_DISCARDS, 3),
];
/// AllPortSelect, the counters of 64 bits, and PortXmitWait.
const CAPABILITIES: u16 = 0x1300;
const ALL_PORTS: u8 = 0xff;

/// Takes a datagram of the performance class that has reached `node`.
pub fn handle(node: &mut Node, mad: &Mad, now: Instant) -> Disposition {
    if !matches!(mad.method(), method::GET | method::SET) {
        return Disposition::PassOn;
    }
    let mut response = mad.response(None);
    let data = &mut response.0[Mad::DATA..];
    let is_set = mad.method() == method::SET;
    let outcome = match mad.attribute() {
        _ if mad.get(header::CLASS_VERSION) != 1 => Err(Status::BadVersion),
        id::CLASS_PORT_INFO if !is_set => {
            data.fill(0);
            class_port_info::BASE_VERSION.set(data, 1u8);
            class_port_info::CLASS_VERSION.set(data, 1u8);
            class_port_info::CAPABILITY_MASK.set(data, CAPABILITIES);
            class_port_info::RESP_TIME_VALUE.set(data, RESPONSE_TIME);
            Ok(())
        }
        id::PORT_COUNTERS => report(node, BASIC, is_set, data, now),
        id::PORT_COUNTERS_EXTENDED => report(node, EXTENDED, is_set, data, now),
        id::PORT_RCV_ERROR_DETAILS => report(node, RCV_ERROR_DETAILS, is_set, data, now),
        id::PORT_XMIT_DISCARD_DETAILS => report(node, XMIT_DISCARD_DETAILS, is_set, data, now),
        _ => Err(Status::UnsupportedAttribute),
    };
    Disposition::Reply(Box::new(outcome.map_or_else(|it| mad.response(Some(it)), |()| response)))
}

/// A Set clears the counters that it selects. All attributes start alike.
fn report(
    node: &mut Node,
    layout: &Layout,
    is_set: bool,
    data: &mut [u8],
    now: Instant,
) -> Result<(), Status> {
    let ports = match basic::PORT_SELECT.get(data) as u8 {
        ALL_PORTS => 1..=node.spec.ports,
        port if node.has_port(port) => port..=port,
        _ => return Err(Status::InvalidValue),
    };
    let selected = basic::COUNTER_SELECT_2.get(data) << 16 | basic::COUNTER_SELECT.get(data);
    let cleared = if is_set { selected } else { 0 };
    data[4..].fill(0);
    for &(counter, field, bit) in layout {
        if cleared >> bit & 1 != 0 {
            for port in ports.clone() {
                node.port_mut(port).counters.clear(counter, now);
            }
        }
        let counts = ports.clone().map(|port| node.port(port).counters.get(counter, now));
        field.set(data, counts.fold(0, u64::saturating_add).min(field.max()));
    }
    Ok(())
}
