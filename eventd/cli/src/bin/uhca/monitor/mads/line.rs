//! One datagram as text and as JSON.

use std::fmt::{self, Display, Formatter};

use serde::{Serialize, Serializer};
use serde_json::Value;
use uhca_control::fabric::{MadTrace, NodeLabel, PortId};
use uhca_wire::mad::Mad;

use super::decode::{self, Fields};
use super::names;
use crate::fabric::show::guid;

/// What the text keeps of an attribute with more than [`FEW`] fields.
const MAIN_FIELDS: &[&str] = &[
    "description",
    "node_type",
    "num_ports",
    "node_guid",
    "local_port_num",
    "lid",
    "lmc",
    "master_sm_lid",
    "capability_mask",
    "port_state",
    "port_physical_state",
    "linear_fdb_top",
    "port_state_change",
    "port_select",
    "xmit_pkts",
    "rcv_pkts",
    "xmit_discards",
    "trap_number",
    "issuer_lid",
    "dgid",
    "sgid",
    "dlid",
    "slid",
    "p_key",
    "sl",
    "mgid",
    "port_gid",
    "mlid",
    "join_state",
];
const FEW: usize = 4;

/// The JSON that docs/reference/cli.md promises: add fields, but never change or remove one.
#[derive(Serialize)]
pub struct MadLine {
    time: String,
    from: PortLabel,
    end: PortLabel,
    slid: u16,
    dlid: u16,
    class: String,
    method: String,
    attribute: String,
    modifier: u32,
    tid: String,
    status: u16,
    error: Option<String>,
    path: Option<Vec<u8>>,
    rmpp: Option<Fields>,
    sa: Option<Fields>,
    data: Option<Fields>,
    loss: Option<String>,
    missed: u64,
    #[serde(serialize_with = "hex")]
    bytes: Mad,
}

#[derive(Serialize)]
struct PortLabel {
    guid: String,
    description: String,
    port: u8,
}

impl MadLine {
    pub fn new(time: String, missed: u64, trace: MadTrace, [from, end]: [NodeLabel; 2]) -> Self {
        let label = |node: NodeLabel, port: PortId| PortLabel {
            guid: guid(node.guid),
            description: node.description,
            port: port.number,
        };
        let mad = Mad(trace.mad);
        Self {
            time,
            from: label(from, trace.from),
            end: label(end, trace.end),
            slid: trace.slid,
            dlid: trace.dlid,
            class: names::class(&mad),
            method: names::method(&mad),
            attribute: names::attribute(&mad),
            modifier: mad.modifier(),
            tid: format!("{:#x}", mad.tid()),
            status: mad.status(),
            error: names::status(&mad),
            path: decode::path(&mad),
            rmpp: decode::rmpp(&mad),
            sa: decode::sa(&mad),
            data: decode::data(&mad),
            loss: trace.loss.map(|loss| loss.to_string()),
            missed,
            bytes: mad,
        }
    }
}

impl Display for MadLine {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self { time, from, end, class, method, attribute, modifier, tid, .. } = self;
        write!(f, "{time} {from} > {end} {class} {method} {attribute}({modifier:#x}) tid {tid}")?;
        match &self.path {
            Some(path) => {
                write!(f, " path 0")?;
                path.iter().try_for_each(|port| write!(f, ",{port}"))?;
            }
            None => write!(f, " slid {} dlid {}", self.slid, self.dlid)?,
        }
        if let Some(error) = &self.error {
            write!(f, " status {error:?}")?;
        }
        for (name, fields) in [("rmpp", &self.rmpp), ("sa", &self.sa), ("data", &self.data)] {
            let Some(Fields(fields)) = fields else { continue };
            let is_whole = name != "data" || fields.len() <= FEW;
            let shown = fields.iter().filter(|it| is_whole || MAIN_FIELDS.contains(&&*it.0));
            let shown = shown.filter(|it| it.0 != "sm_key");
            let shown: Vec<_> =
                shown.map(|(key, value)| format!("{key}={}", text(key, value))).collect();
            write!(f, " {name}[{}]", shown.join(" "))?;
        }
        if self.missed > 0 {
            write!(f, " missed {}", self.missed)?;
        }
        self.loss.iter().try_for_each(|loss| write!(f, " LOST: {loss}"))
    }
}

fn text(key: &str, value: &Value) -> String {
    match value {
        Value::String(text) if key == "description" => format!("{text:?}"),
        Value::String(text) => text.clone(),
        // Tables mostly end in a run of unused entries.
        Value::Array(entries) => {
            let run = entries.iter().rev().take_while(|&it| Some(it) == entries.last()).count();
            let shown = entries[..entries.len() - run.saturating_sub(1)].iter();
            let shown: Vec<_> = shown.map(|entry| text(key, entry)).collect();
            shown.join(",") + &if run > 1 { format!("*{run}") } else { String::new() }
        }
        _ => value.to_string(),
    }
}

impl Display for PortLabel {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{:?}/{}", self.description, self.port)
    }
}

impl Serialize for Fields {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

fn hex<S: Serializer>(mad: &Mad, serializer: S) -> Result<S::Ok, S::Error> {
    let words =
        mad.0.as_chunks().0.iter().map(|word| format!("{:032x}", u128::from_be_bytes(*word)));
    serializer.serialize_str(&words.collect::<String>())
}

#[cfg(test)]
mod tests {
    use uhca_control::fabric::{Loss, NodeId};
    use uhca_wire::mad::{class, method};

    use super::*;

    fn line(mad: Mad, loss: Option<Loss>) -> MadLine {
        let [from, end] = [1, 2].map(|number| PortId { node: NodeId(0), number });
        let nodes = ["a", "b\n"].map(|it| NodeLabel { guid: 1, description: it.into() });
        MadLine::new(
            "T".into(),
            2,
            MadTrace { from, slid: 3, dlid: 4, end, loss, mad: mad.0 },
            nodes,
        )
    }

    #[test]
    fn a_line_has_the_route_the_table_and_the_loss() {
        let mut mad = Mad::new(class::SUBNET_DIRECTED, method::SET, 0x19, 1);
        mad.0[7] = 2;
        mad.0[128..131].copy_from_slice(&[0, 1, 7]);
        mad.0[64..128].fill(255);
        mad.0[65] = 3;
        assert_eq!(
            line(mad, Some(Loss::LinkDown)).to_string(),
            "T \"a\"/1 > \"b\\n\"/2 SubnDR Set LinearForwardingTable(0x1) tid 0x0 path 0,1,7 \
             data[ports=255,3,255*62] missed 2 LOST: the link is down"
        );
    }

    #[test]
    fn any_datagram_gives_one_line_of_each_kind() {
        for (class, attribute) in
            [1, 3, 4, 7, 0x32, 0x81].into_iter().flat_map(|it| (0..0x40).map(move |n| (it, n)))
        {
            for filler in [1, b'\n', 0xff] {
                let mut mad = Mad::new(class, method::GET_RESP, attribute, 0);
                mad.0[6..16].fill(filler);
                mad.0[27..].fill(filler);
                let line = line(mad, None);
                assert!(!line.to_string().contains(char::is_control));
                let json = serde_json::to_value(&line).unwrap();
                assert_eq!(json["bytes"].as_str().unwrap().len(), 512);
            }
        }
    }
}
