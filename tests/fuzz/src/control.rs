//! The control protocol's messages and parcels. What decodes is encoded the same, and a topology
//! either is refused or makes a fabric that answers.

mod cm;

use std::time::Instant;

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_control::fabric::{NodeId, NodeKind, PortId, Speed, Topology, Width};
use uhca_control::inventory::Inventory;
use uhca_control::message::{Notice, Reply, Request};
use uhca_subnet::fabric::{Fabric, Packet, Traffic};
use uhca_subnet::topology::rate::Rate;
use uhca_subnet::topology::{self, fat_tree};
use uhca_wire::mad::attributes::id;
use uhca_wire::mad::{Mad, class, method, smp};

use crate::{mads, steps};

#[derive(BorshSerialize, BorshDeserialize)]
enum Step {
    /// The bytes are any message.
    Message,
    Load(Topology),
    Cm(bool, cm::Step),
}

fn decode<T: BorshSerialize + BorshDeserialize>(bytes: &[u8]) {
    let mut rest = bytes;
    if let Ok(value) = T::deserialize(&mut rest) {
        assert_eq!(borsh::to_vec(&value).unwrap(), bytes[..bytes.len() - rest.len()]);
    }
}

pub fn run(input: &[u8]) {
    let mut hosts = cm::Hosts::new();
    for (step, bytes) in steps::decode(input) {
        match step {
            Step::Message => {
                decode::<Request>(bytes);
                decode::<Reply>(bytes);
                decode::<Notice>(bytes);
                decode::<Inventory>(bytes);
            }
            Step::Load(topology) => load(topology),
            Step::Cm(is_far, step) => hosts.take(is_far.into(), step, bytes),
        }
    }
    hosts.finish();
}

fn load(topology: Topology) {
    let now = Instant::now();
    let Ok(mut fabric) = Fabric::new(topology, now) else { return };
    let topology = fabric.report().topology;
    topology::write(&topology);
    let hcas = (0..).zip(&topology.nodes).filter(|(_, spec)| spec.kind == NodeKind::Hca);
    for (node, spec) in hcas {
        let port = PortId { node: NodeId(node), number: spec.ports };
        for attribute in [id::NODE_DESCRIPTION, id::NODE_INFO, id::PORT_INFO, id::SWITCH_INFO] {
            let mut mad = Mad::new(class::SUBNET_DIRECTED, method::GET, attribute, 0);
            [smp::DR_SLID, smp::DR_DLID].into_iter().for_each(|field| mad.set(field, u16::MAX));
            mad.set(smp::HOP_COUNT, 1u8);
            mad.0[Mad::INITIAL_PATH + 1] = port.number;
            fabric.send(port, Packet::new(0, u16::MAX, mad), now);
        }
        let dlid = spec.end_ports[0].lid;
        mads::survey(&mut fabric, port, dlid, 0xffff, Traffic { packets: 1, bytes: 1 });
        fabric.set_is_sm(port, true, now);
        fabric.set_cable(port, false, now);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let tree = fat_tree(2, 4, Rate(Width::X4, Speed::Edr)).expect("two HCAs fit");
    let messages = (0..32).map(|kind| (Step::Message, [&[kind][..], &[0; 40]].concat()));
    let single = messages.chain([(Step::Load(tree), Vec::new())]).map(|it| steps::encode([it]));
    let calls = cm::seeds().into_iter().map(|steps| {
        steps::encode(steps.into_iter().map(|(far, step, bytes)| (Step::Cm(far, step), bytes)))
    });
    single.chain(calls).collect()
}
