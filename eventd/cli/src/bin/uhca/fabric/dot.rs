//! The fabric as a graph for Graphviz.

use std::fmt::{self, Display, Formatter};

use uhca_control::fabric::{FabricReport, NodeKind, PortId};
use uhca_subnet::port::State;

pub struct Graph<'a>(pub &'a FabricReport);

impl Display for Graph<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let FabricReport { topology, ports } = self.0;
        writeln!(f, "graph fabric {{\n    ranksep=1.2\n    edge [fontsize=8]")?;
        for (index, (node, ports)) in topology.nodes.iter().zip(ports).enumerate() {
            let shape = match node.kind {
                NodeKind::Hca => "ellipse",
                NodeKind::Switch => "box",
                NodeKind::Router => "diamond",
            };
            let mut label = escape(&node.description);
            for end in node.end_ports.iter().filter(|end| end.lid != 0) {
                label += &format!("\\nlid {}", end.lid);
            }
            let outlines = 1 + u8::from(ports.iter().any(|port| port.is_sm));
            writeln!(f, "    n{index} [shape={shape}, peripheries={outlines}, label=\"{label}\"]")?;
        }
        let status = |end: PortId| ports[end.node.0 as usize][usize::from(end.number)];
        for [tail, head] in topology.cables.iter().map(|cable| cable.ends) {
            let look = match status(tail).state.min(status(head).state) {
                state if state == State::Active as u8 => "color=black",
                state if state == State::Down as u8 => "color=red, style=dashed",
                _ => "color=orange",
            };
            let labels = format!("taillabel={}, headlabel={}", tail.number, head.number);
            writeln!(f, "    n{} -- n{} [{labels}, {look}]", tail.node.0, head.node.0)?;
        }
        writeln!(f, "}}")
    }
}

/// Graphviz reads backslash escapes and HTML's entities in a label.
fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}
