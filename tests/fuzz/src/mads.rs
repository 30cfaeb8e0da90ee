//! Management datagrams, written to umad files or put straight on the links of a small fabric.
//! Once the files are closed, nothing stays under way.

#[allow(dead_code)]
#[path = "../../../eventd/subnet/tests/fabric/line.rs"]
mod line;

use std::sync::LazyLock;
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_control::fabric::PortId;
use uhca_control::umad::{FileId, Header, Registration};
use uhca_subnet::fabric::{Fabric, Output, Packet, Traffic};
use uhca_subnet::umad::{MadLayer, Message};
use uhca_wire::mad::attributes::id;
use uhca_wire::mad::rmpp::{self, field};
use uhca_wire::mad::{Mad, class, header, method};
use zerocopy::{FromBytes, IntoBytes};

use self::line::{A, B, Line, ROUTES};
use crate::steps;

/// Each step is that of the program on one of the two HCAs.
type Step = (bool, Act);

#[derive(BorshSerialize, BorshDeserialize)]
enum Act {
    /// The bytes are a MAD, which goes past the MAD layer.
    Send {
        dlid: u16,
        pkey: u16,
    },
    /// The bytes are a message, which zeros make longer.
    Write {
        header: [u8; Header::LEN],
        zeros: u16,
    },
    /// Takes the oldest message, and writes it back with the bytes laid over it.
    Answer {
        zeros: u16,
    },
    Register(Registration),
    Unregister(u8),
    Reopen,
    Wait {
        millis: u16,
    },
    Cable {
        is_plugged: bool,
    },
    Manage(bool),
    Traffic {
        dlid: u16,
        pkey: u16,
        packets: u64,
        bytes: u64,
    },
}

/// Copied for each input, which is quicker than to manage it again.
static MANAGED: LazyLock<Line> = LazyLock::new(Line::managed);
const BUDGET: usize = 64 << 10;
/// Far more than the segments and ACKs of the longest message.
const MAX_OUTPUTS: usize = 100_000;

/// What the daemon asks of a fabric when it has changed.
pub fn survey(fabric: &mut Fabric, from: PortId, dlid: u16, pkey: u16, traffic: Traffic) {
    fabric.reach(from, dlid);
    fabric.receivers(from, dlid, pkey);
    fabric.unicast_path(from, dlid, pkey);
    fabric.rate(from);
    fabric.account(from, dlid, pkey, traffic, traffic);
}

fn pump(Line { fabric, now, .. }: &mut Line, layer: &mut MadLayer) {
    for _ in 0..MAX_OUTPUTS {
        match fabric.next_output() {
            Some(Output::Deliver(port, packet)) => layer.deliver(fabric, port, &packet, *now),
            Some(_) => {}
            None => return,
        }
    }
    panic!("datagrams go round for ever");
}

pub fn run(input: &[u8]) {
    let (fabric, now) = (MANAGED.fabric.clone(), MANAGED.now);
    let (mut line, mut layer) = (
        Line { fabric, now, m_key: 0, events: Vec::new(), asked: Vec::new() },
        MadLayer::new(BUDGET),
    );
    line.fabric.is_traced = true;
    let ends = [(FileId(0), A), (FileId(1), B)];
    ends.into_iter().for_each(|(file, port)| layer.open(file, port));
    for ((is_far, act), bytes) in steps::decode::<Step>(input) {
        let ((file, port), Line { fabric, now, .. }) = (ends[usize::from(is_far)], &mut line);
        let lengthen = |mut message: Message, zeros: u16| {
            message.bytes.resize(message.bytes.len() + usize::from(zeros), 0);
            message
        };
        match act {
            Act::Send { dlid, pkey } => {
                let packet = Packet::new(fabric.port(port).lid(), dlid, Mad::from_prefix(bytes));
                fabric.send(port, Packet { pkey, ..packet }, *now);
            }
            Act::Write { header, zeros } => {
                let header = Header::read_from_bytes(&header).expect("the length is right");
                let message = Message { header, bytes: bytes.to_vec() };
                _ = layer.write(fabric, file, lengthen(message, zeros), *now);
            }
            Act::Answer { zeros } => {
                let Some(mut message) = layer.read(file) else { continue };
                message.bytes.iter_mut().zip(bytes).for_each(|(own, byte)| *own ^= byte);
                _ = layer.write(fabric, file, lengthen(message, zeros), *now);
            }
            Act::Register(registration) => _ = layer.register(file, registration),
            Act::Unregister(agent) => _ = layer.unregister(file, agent.into()),
            Act::Reopen => {
                layer.close(file);
                layer.open(file, port);
            }
            Act::Wait { millis } => {
                *now += Duration::from_millis(millis.into());
                layer.expire(fabric, *now);
                fabric.expire(*now);
            }
            Act::Cable { is_plugged } => _ = fabric.set_cable(port, is_plugged, *now),
            Act::Manage(is_sm) => fabric.set_is_sm(port, is_sm, *now),
            Act::Traffic { dlid, pkey, packets, bytes } => {
                survey(fabric, port, dlid, pkey, Traffic { packets, bytes });
            }
        }
        pump(&mut line, &mut layer);
    }
    for dlid in [1, 4, 0xc000] {
        survey(&mut line.fabric, A, dlid, 0xffff, Traffic { packets: 1, bytes: 1 });
    }
    line.fabric.report();
    ends.into_iter().for_each(|(file, _)| layer.close(file));
    assert_eq!(layer.deadline(), None);
}

/// Each attribute of an HCA and of a switch, set to what it is.
fn attributes() -> Vec<Vec<u8>> {
    let (mut line, mut seeds) = (Line::managed(), Vec::new());
    let send = |dlid, mad: &Mad| ((false, Act::Send { dlid, pkey: 0xffff }), mad.0.to_vec());
    for attribute in (0..=id::SM_INFO).chain([id::EXTENDED_PORT_INFO]) {
        for (dlid, route) in [(2, ROUTES[1]), (4, ROUTES[3])] {
            let performance = Mad::new(class::PERFORMANCE, method::GET, attribute, 0);
            let directed = line.directed(route, method::GET, attribute, 0);
            for (dlid, get) in [(dlid, performance), (0xffff, directed)] {
                let Some(got) = line.ask(dlid, get.clone()).filter(|it| it.status() != 0x0c) else {
                    continue;
                };
                let mut set = get.clone();
                set.set(header::METHOD, method::SET);
                set.0[Mad::DATA..][..64].copy_from_slice(got.smp_data());
                let cable = |is_plugged| ((true, Act::Cable { is_plugged }), Vec::new());
                let wait = ((true, Act::Wait { millis: 1000 }), Vec::new());
                seeds.push(steps::encode([send(dlid, &set), send(dlid, &get), cable(false), wait]));
            }
        }
    }
    seeds
}

/// A long request and its answer, with each side's segments made by the layer or by the program.
fn transfer([near, far]: [bool; 2]) -> Vec<u8> {
    let register = |user_rmpp, methods| {
        let (class, class_version, rmpp_version) = (class::ADMINISTRATION, 1, 1);
        let (qpn, oui) = (1, 0);
        let it = Registration { qpn, class, class_version, methods, oui, rmpp_version, user_rmpp };
        Act::Register(it)
    };
    let mut mad = Mad::new(class::ADMINISTRATION, method::GET, 0x11, 0);
    for set in [field::VERSION, field::TYPE, field::ACTIVE, field::FIRST, field::SEGMENT] {
        mad.set(set, rmpp::VERSION);
    }
    let (qpn, lid) = (1.into(), 4.into());
    let header = Header { timeout_ms: 100, retries: 2, qpn, lid, ..Header::default() };
    let header = header.as_bytes().try_into().expect("the length is right");
    let zeros = |is_user| if is_user { 0 } else { 700 };
    let mut overlay = vec![0; rmpp::PAYLOAD];
    (overlay[3], overlay[25]) = (method::RESPONSE, if far { 3 } else { 0 });
    steps::encode([
        ((false, register(near, 0)), Vec::new()),
        ((true, register(far, 1 << method::GET)), Vec::new()),
        ((false, Act::Write { header, zeros: zeros(near) }), mad.0.to_vec()),
        ((true, Act::Answer { zeros: zeros(far) }), overlay.clone()),
        ((false, Act::Answer { zeros: 0 }), overlay),
        ((true, Act::Wait { millis: 5000 }), Vec::new()),
        ((true, Act::Traffic { dlid: 1, pkey: 0xffff, packets: 1, bytes: 1 }), Vec::new()),
    ])
}

pub fn seeds() -> Vec<Vec<u8>> {
    let transfers = [[false, false], [false, true], [true, false], [true, true]].map(transfer);
    [attributes(), transfers.into()].concat()
}
