//! The fields of a management datagram, by name.

use std::net::Ipv6Addr;

use serde_json::Value;
use uhca_wire::mad::attributes::{
    class_port_info, extended_port_info, id, node_info, notice, port_counters,
    port_counters_extended, port_info, sm_info, switch_info,
};
use uhca_wire::mad::rmpp::{self, kind};
use uhca_wire::mad::sa::{self, member_record, node_record, path_record};
use uhca_wire::mad::{Field, Mad, class, method, smp};

use super::names;

/// The fields are in the order of the datagram.
#[derive(Default)]
pub struct Fields(pub Vec<(String, Value)>);

impl Fields {
    fn add(&mut self, name: &str, value: impl Into<Value>) {
        self.0.push((name.to_ascii_lowercase(), value.into()));
    }

    /// Keys, masks and GUIDs are hex strings, which also keeps JSON's numbers exact.
    fn read(&mut self, layout: &[(&str, Field)], bytes: &[u8]) {
        for &(name, field) in layout {
            let value = field.get(bytes);
            if ["GUID", "KEY", "MASK", "PREFIX", "_ID"].iter().any(|end| name.ends_with(end)) {
                self.add(name, format!("{value:#x}"));
            } else {
                self.add(name, value);
            }
        }
    }

    fn gids(&mut self, names: [&str; 2], bytes: &[u8]) {
        for (name, gid) in names.into_iter().zip(bytes.as_chunks::<16>().0) {
            self.add(name, Ipv6Addr::from(*gid).to_string());
        }
    }

    fn description(&mut self, bytes: &[u8]) {
        let text = bytes[..64].split(|&byte| byte == 0).next().unwrap_or_default();
        self.add("description", String::from_utf8_lossy(text));
    }
}

/// The ports by which a directed route leaves each node on its way out.
pub fn path(mad: &Mad) -> Option<Vec<u8>> {
    let hops = mad.0[Mad::INITIAL_PATH + 1..Mad::RETURN_PATH].iter().copied();
    mad.is_directed().then(|| hops.take(mad.get(smp::HOP_COUNT) as usize).collect())
}

pub fn rmpp(mad: &Mad) -> Option<Fields> {
    use rmpp::field::{FIRST, LAST, NEW_WINDOW_LAST, PAYLOAD_LENGTH, SEGMENT, STATUS, TYPE};
    let kind = mad.is_rmpp_active().then(|| mad.get(TYPE) as u8)?;
    let layout: &[_] = match kind {
        kind::DATA => {
            &[("SEGMENT", SEGMENT), ("FIRST", FIRST), ("LAST", LAST), ("LENGTH", PAYLOAD_LENGTH)]
        }
        kind::ACK => &[("SEGMENT", SEGMENT), ("WINDOW", NEW_WINDOW_LAST)],
        _ => &[("STATUS", STATUS)],
    };
    let mut fields = Fields::default();
    fields.add("type", names::rmpp_type(kind));
    fields.read(layout, &mad.0);
    Some(fields)
}

pub fn sa(mad: &Mad) -> Option<Fields> {
    let mut fields = (mad.class() == class::ADMINISTRATION).then(Fields::default)?;
    fields.read(sa::header::ALL, &mad.0);
    Some(fields)
}

/// The attribute, or the first record of a table. `None` if there is none, or its layout is unknown.
pub fn data(mad: &Mad) -> Option<Fields> {
    let mut fields = Fields::default();
    let is_sa = mad.class() == class::ADMINISTRATION;
    let data = &mad.0[if is_sa { sa::DATA } else { Mad::DATA }..];
    let is_question = mad.method() == method::GET && mad.class() != class::PERFORMANCE && !is_sa;
    if is_question || mad.status() != 0 || !starts_attribute(mad) {
        return None;
    }
    match (if mad.is_smp() { class::SUBNET } else { mad.class() }, mad.attribute()) {
        (class::SUBNET | class::ADMINISTRATION, id::NOTICE) => fields.read(notice::ALL, data),
        (class::SUBNET, attribute) => subnet_attribute(attribute, data, &mut fields),
        (class::PERFORMANCE | class::ADMINISTRATION, id::CLASS_PORT_INFO) => {
            fields.read(class_port_info::ALL, data);
        }
        (class::PERFORMANCE, id::PORT_COUNTERS) => fields.read(port_counters::ALL, data),
        (class::PERFORMANCE, id::PORT_COUNTERS_EXTENDED) => {
            fields.read(port_counters_extended::ALL, data);
        }
        (class::ADMINISTRATION, sa::NODE_RECORD) => {
            fields.read(node_record::ALL, data);
            fields.read(node_info::ALL, &data[sa::NODE_INFO..]);
            fields.description(&data[sa::NODE_DESCRIPTION..]);
        }
        (class::ADMINISTRATION, sa::PATH_RECORD) => {
            fields.gids(["dgid", "sgid"], &data[sa::PATH_GIDS..]);
            fields.read(path_record::ALL, data);
        }
        (class::ADMINISTRATION, sa::MEMBER_RECORD) => {
            fields.gids(["mgid", "port_gid"], data);
            fields.read(member_record::ALL, data);
        }
        _ => {}
    }
    (!fields.0.is_empty()).then_some(fields)
}

/// Later segments start anywhere in a record, and an empty table has only the SA's header.
fn starts_attribute(mad: &Mad) -> bool {
    use rmpp::field::{FIRST, PAYLOAD_LENGTH, TYPE};
    let is_empty = mad.get(PAYLOAD_LENGTH) == (sa::DATA - rmpp::PAYLOAD) as u64;
    !mad.is_rmpp_active()
        || mad.get(TYPE) == u64::from(kind::DATA) && mad.get(FIRST) != 0 && !is_empty
}

fn subnet_attribute(attribute: u16, data: &[u8], fields: &mut Fields) {
    let mut entries = |name, size| {
        let word = Field::new(0, 8 * size);
        let entries = data[..64].chunks(size).map(|entry| format!("{:#x}", word.get(entry)));
        fields.add(name, Value::from_iter(entries));
    };
    match attribute {
        id::PKEY_TABLE => entries("p_keys", 2),
        id::GUID_INFO => entries("guids", 8),
        id::MULTICAST_FORWARDING => entries("port_masks", 2),
        id::VL_ARBITRATION => entries("entries", 2),
        id::LINEAR_FORWARDING => fields.add("ports", &data[..64]),
        id::SL_TO_VL => {
            fields.add("vls", Value::from_iter(data[..8].iter().flat_map(|it| [it >> 4, it & 15])));
        }
        id::NODE_DESCRIPTION => fields.description(data),
        id::NODE_INFO => fields.read(node_info::ALL, data),
        id::SWITCH_INFO => fields.read(switch_info::ALL, data),
        id::PORT_INFO => fields.read(port_info::ALL, data),
        id::EXTENDED_PORT_INFO => fields.read(extended_port_info::ALL, data),
        id::SM_INFO => fields.read(sm_info::ALL, data),
        _ => {}
    }
}
