//! Topology files. What parses makes a fabric, and reads back the same once it is written.

use std::time::Instant;

use uhca_control::fabric::{NodeKind, Topology};
use uhca_subnet::fabric::Fabric;
use uhca_subnet::topology::{self, Parsed, Remark, Source, links};

/// The first part of the input is the file. It may include the others, as `1`, `2` and so on.
const NEXT_FILE: u8 = 0x1c;

fn parse(files: &[&[u8]]) -> Result<Parsed, Remark> {
    let mut include = |_: &str, name: &str| {
        let bytes = name.parse().ok().and_then(|index: usize| files.get(index));
        Ok(Source { name: name.into(), bytes: bytes.ok_or("no such file")?.to_vec() })
    };
    topology::parse(Source { name: "0".into(), bytes: files[0].to_vec() }, &mut include)
}

/// All that ibnetdiscover's form holds. It has no ids, and no word of a port without a cable.
fn essence(topology: &Topology) -> Vec<String> {
    let nodes = topology.nodes.iter().cloned().zip(links(topology));
    let describe = nodes.map(|(mut node, links)| {
        node.id.clear();
        node.description = node.description.replace(char::is_control, " ");
        if node.kind != NodeKind::Switch {
            node.end_ports =
                links.iter().map(|link| node.end_ports[usize::from(link.port) - 1]).collect();
        }
        format!("{node:?} {links:?}")
    });
    describe.collect()
}

fn check(remark: &Remark) {
    assert!(!remark.to_string().contains(char::is_control), "{remark:?}");
}

pub fn run(input: &[u8]) {
    let files: Vec<_> = input.split(|&byte| byte == NEXT_FILE).collect();
    let Ok(Parsed { topology, warnings, .. }) = parse(&files).inspect_err(check) else { return };
    warnings.iter().for_each(check);
    let text = topology::write(&topology);
    let again = parse(&[text.as_bytes()]).unwrap_or_else(|error| panic!("{error}\n{text}"));
    assert_eq!(essence(&again.topology), essence(&topology), "{text}");
    Fabric::new(topology, Instant::now()).expect("a file that parses is consistent");
}

pub fn seeds() -> Vec<Vec<u8>> {
    let ibsim = "Switch 4 \"s\"\n[1] \"a\"[1] w=4 s=2\n[2] \"r\"[2]\n\ninclude \"1\"\n\x1c\
                 Hca 2 \"a\"\n[1] \"s\"[1]\n\nRt 2 \"r\"\n[2] \"s\"[2]\ndo Baselid \"a\"[1] 5 1\n\
                 do Error \"a\"[1] 5 17\ndo PerformanceSet \"s\"[1] PortCounters.VL15Dropped=1\n";
    let files = crate::files("tests/data/topologies", "topo").into_iter().map(|(_, bytes)| bytes);
    files.filter(|bytes| bytes.len() < 8192).chain([ibsim.into()]).collect()
}
