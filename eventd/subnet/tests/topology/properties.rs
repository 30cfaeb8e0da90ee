//! What holds for every file and every fat tree.

use std::collections::BTreeSet;
use std::time::Instant;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use uhca_control::fabric::{NodeKind, Speed, Width};
use uhca_subnet::fabric::Fabric;
use uhca_subnet::topology::rate::Rate;
use uhca_subnet::topology::{Misfit, fat_tree};

use super::*;

const RATE: Rate = Rate(Width::X4, Speed::Edr);

fn rates() -> impl Strategy<Value = Rate> {
    "(1|2|4|8|12)x([SDQFEHNX]DR|FDR10)".prop_map(|text| text.parse().unwrap())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(9),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_is_written_reads_back_the_same(
        hcas in 1..17usize,
        nodes in vec(("[ \"#=@a-z0-9é\\[\\\\]{1,64}", 0..0xc000u16, 0..8u8, any::<bool>()), 40),
        rates in vec(rates(), 5),
    ) {
        let mut topology = fat_tree(hcas, 4, RATE).unwrap();
        for (node, (description, lid, lmc, flag)) in topology.nodes.iter_mut().zip(nodes) {
            (node.description, node.vendor_id, node.device_id) = (description, lid.into(), !lid);
            (node.end_ports[0].lid, node.end_ports[0].lmc) = (lid, lmc);
            node.enhanced_port_0 = flag && node.kind == NodeKind::Switch;
        }
        for (cable, rate) in topology.cables.iter_mut().zip(rates.iter().cycle()) {
            Rate(cable.width, cable.speed) = *rate;
        }
        prop_assert_eq!(parse(topology::write(&topology)), topology);
    }

    #[test]
    fn a_damaged_file_gives_an_error_of_one_line_or_a_sound_fabric(
        edits in vec((any::<Index>(), 0..40usize, select(b"\"[]()#@=0129x \n\r\xc3".as_slice())), 1..3),
    ) {
        let mut bytes = TWO_SPINE.as_bytes().to_vec();
        for (at, length, byte) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..bytes.len().min(at + length / 8), [byte]);
        }
        match parse_with(bytes, &[]) {
            Ok(parsed) => prop_assert!(Fabric::new(parsed.topology, Instant::now()).is_ok()),
            Err(it) => prop_assert!(it.line.is_some() && !it.cause.contains(char::is_control)),
        }
    }

    #[test]
    fn a_fat_tree_is_regular_and_joins_all_its_nodes(ports in 4..10usize, hcas: Index) {
        let hcas = 1 + hcas.index(ports * (ports / 2).pow(2));
        let topology = fat_tree(hcas, ports, RATE).unwrap();
        let links = links(&topology);
        let level = |node: usize| topology.nodes[node].description.get(..4).unwrap();
        let (mut reached, mut waiting) = (BTreeSet::new(), vec![0]);
        let mut shapes = BTreeSet::new();
        while let Some(node) = waiting.pop() {
            if reached.insert(node) {
                let far: Vec<_> = links[node].iter().map(|it| it.far.node.0 as usize).collect();
                let up = far.iter().filter(|&&it| it < node).count();
                prop_assert!(up == 0 || up >= far.len() - up);
                shapes.insert((level(node), up, far.iter().filter(|&&it| level(it) != "node").count()));
                waiting.extend(far);
            }
        }
        prop_assert_eq!(reached.len(), topology.nodes.len());
        prop_assert_eq!(shapes.len(), if hcas > ports * (ports / 2) { 4 } else { 3 });
        prop_assert_eq!(reached.iter().filter(|&&it| level(it) == "node").count(), hcas);
        prop_assert!(Fabric::new(topology, Instant::now()).is_ok());
    }
}

#[test]
fn fat_trees_have_the_usual_sizes_up_to_their_limits() {
    let switches = |hcas, ports| fat_tree(hcas, ports, RATE).map(|it| it.nodes.len() - hcas);
    assert_eq!([4, 648, 5184, 11_664].map(|it| switches(it, 36)), [4, 54, 900, 1620].map(Ok));
    assert_eq!(switches(11_665, 36), Err(Misfit::TooMany { ports: 36, most: 11_664 }));
    assert_eq!([switches(0, 36), switches(1, 3)], [Misfit::NoHca, Misfit::Ports(3)].map(Err));
    assert!(matches!(switches(49_000, 64), Err(Misfit::Lids(_))));
}
