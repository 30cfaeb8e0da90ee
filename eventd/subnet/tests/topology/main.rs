//! Topology files: the parser, the writer and the generator.

mod errors;
mod forms;
mod lenient;
mod properties;

use uhca_control::fabric::Topology;
use uhca_subnet::topology::{self, Parsed, Remark, Source, links};

const TWO_SPINE: &str = include_str!("../../../../tests/data/topologies/two-spine.topo");

/// The text is the file `t`, and may include `others`.
fn parse_with(text: impl Into<Vec<u8>>, others: &[(&str, &str)]) -> Result<Parsed, Remark> {
    let mut include = |_: &str, name: &str| match others.iter().find(|it| it.0 == name) {
        Some(&(name, text)) => Ok(Source { name: name.into(), bytes: text.into() }),
        None => Err("no such file".into()),
    };
    topology::parse(Source { name: "t".into(), bytes: text.into() }, &mut include)
}

#[track_caller]
fn parse(text: impl Into<Vec<u8>>) -> Topology {
    let Parsed { topology, warnings, .. } = parse_with(text, &[]).unwrap();
    assert_eq!(warnings, []);
    topology
}

/// Each as `ID/PORT ID/PORT RATE`.
fn cables(topology: &Topology) -> Vec<String> {
    let mut lines = Vec::new();
    for (index, (node, links)) in (0..).zip(topology.nodes.iter().zip(links(topology))) {
        for link in links.iter().filter(|it| (index, it.port) < (it.far.node.0, it.far.number)) {
            let far = &topology.nodes[link.far.node.0 as usize].id;
            lines
                .push(format!("{}/{} {far}/{} {}", node.id, link.port, link.far.number, link.rate));
        }
    }
    lines
}
