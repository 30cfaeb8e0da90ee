//! An IPoIB interface, between a host and a fabric that both send anything.

use std::collections::VecDeque;
use std::time::Instant;

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_ipoib::address::LinkAddress;
use uhca_ipoib::interface::{Action, ETHERNET_HEADER, GRH, HEADER, Interface};
use uhca_ipoib::translate::{ARP, IPV4, IPV6, Sender};
use uhca_wire::mad::Mad;
use uhca_wire::mad::sa::{self, member_record};
use uhca_wire::{Gid, Qpn, ip};

#[derive(BorshSerialize, BorshDeserialize)]
pub enum Step {
    Transmit {
        mends_checksum: bool,
    },
    Receive {
        mends_checksum: bool,
        sender: u8,
        has_grh: bool,
    },
    /// The bytes are laid over the record of the oldest request. With none, it times out.
    Answer,
    Wait,
    Port {
        is_active: bool,
    },
}

const OWN: LinkAddress = LinkAddress { qpn: Qpn::new(1), gid: Gid([0xfe; 16]) };

pub struct Node {
    interface: Interface,
    asked: VecDeque<Box<Mad>>,
    now: Instant,
}

impl Node {
    /// Joined to the broadcast group.
    pub fn new() -> Self {
        let now = Instant::now();
        let mut node =
            Self { interface: Interface::new(OWN, 0xffff, now), asked: VecDeque::new(), now };
        node.take(Step::Port { is_active: true }, &[]);
        let mut record = [0; 64];
        member_record::MLID.set(&mut record, 0xc000u16);
        member_record::MTU.set(&mut record, 4u8);
        node.take(Step::Answer, &record);
        node
    }

    pub fn take(&mut self, step: Step, bytes: &[u8]) {
        let (interface, mut bytes) = (&mut self.interface, bytes.to_vec());
        match step {
            Step::Transmit { mends_checksum } => {
                mend_checksum(mends_checksum, &mut bytes, ETHERNET_HEADER);
                interface.transmit(&mut bytes, self.now);
            }
            Step::Receive { mends_checksum, sender, has_grh } => {
                mend_checksum(mends_checksum, &mut bytes, GRH + HEADER);
                let sender = Sender { lid: sender.into(), qpn: Qpn::new(sender.into()) };
                interface.receive(&mut bytes, sender, has_grh, |frame| {
                    assert!(frame.len() >= ETHERNET_HEADER);
                    true
                });
            }
            Step::Answer => {
                let Some(mut mad) = self.asked.pop_front() else { return };
                mad.0[sa::DATA..].iter_mut().zip(&bytes).for_each(|(own, byte)| *own ^= byte);
                let answer = (!bytes.is_empty()).then_some(&*mad);
                interface.answered(mad.tid() as u32, answer, self.now);
            }
            Step::Wait => {
                self.now = self.now.max(interface.deadline());
                interface.expire(self.now);
            }
            Step::Port { is_active } => {
                interface.port_changed(is_active.then_some(OWN.gid), self.now);
            }
        }
        while let Some(action) = interface.next_action() {
            if let Action::Ask(mad) = action {
                self.asked.push_back(mad);
            }
        }
    }
}

/// Takes what lies from `start` on for ICMPv6, and sets its length and checksum.
fn mend_checksum(is_wanted: bool, bytes: &mut [u8], start: usize) {
    let Some(packet) = bytes.get_mut(start..).filter(|it| is_wanted && it.len() >= 44) else {
        return;
    };
    let len = ((packet.len() - 40) as u16).to_be_bytes();
    packet[4..6].copy_from_slice(&len);
    packet[42..44].fill(0);
    let sum = ip::checksum(&[&len[..], &[0, packet[6]], &packet[8..]].concat());
    packet[42..44].copy_from_slice(&sum.to_be_bytes());
}

/// ARP, DHCP and neighbour discovery, with the link address of Ethernet or of InfiniBand.
fn packets(link: &[u8], op: u8) -> [(u16, Vec<u8>); 3] {
    let (kind, len) = if link.len() == 6 { (1, 6) } else { (32, 20) };
    let arp = [&[0, kind, 8, 0, len, 4, 0, op], link, &[10, 0, 0, 1], link, &[10, 0, 0, 2]];
    let ip = [0x45, 0, 1, 26, 0, 0, 0, 0, 64, 17, 0, 0, 0, 0, 0, 0, 255, 255, 255, 255];
    let udp = [0, 69 - op, 0, 66 + op, 1, 6, 0, 0, op, kind, len % 20];
    let options = [99, 130, 83, 99, 53, 1, 1, 61, 7, 1, 2, 2, 2, 2, 2, 2, 0, 255];
    let dhcp = [&ip[..], &udp, &[0; 25], &[2; 6], &[0; 202], &options];
    let option = if len == 6 { &[op, 1][..] } else { &[op, 3, 0, 0] };
    let ipv6 = [0x60, 0, 0, 0, 0, 0, 58, 255];
    let discovery = [&ipv6[..], &[0xfe; 16], &[0xff; 16], &[134 + op], &[0; 23], option, link];
    [(ARP, arp.concat()), (IPV4, dhcp.concat()), (IPV6, discovery.concat())]
}

pub fn seeds() -> Vec<Vec<(Step, Vec<u8>)>> {
    let (mac, peer) = ([2; 6], LinkAddress { qpn: Qpn::new(2), gid: Gid([0xfd; 16]) });
    let exchange = |((protocol, sent), (_, received)): ((u16, Vec<u8>), (u16, Vec<u8>))| {
        let (mends_checksum, protocol) = (protocol == IPV6, protocol.to_be_bytes());
        let buffer = [&[0; 8][..], &peer.gid.0, &[0xff; 16], &protocol, &[0; 2], &received];
        vec![
            (Step::Transmit { mends_checksum }, [&[0xff; 6][..], &mac, &protocol, &sent].concat()),
            (Step::Receive { mends_checksum, sender: 2, has_grh: true }, buffer.concat()),
            (Step::Answer, vec![0; 64]),
            (Step::Wait, Vec::new()),
        ]
    };
    let pairs = |op| packets(&mac, op).into_iter().zip(packets(&peer.bytes(), 3 - op));
    [1, 2].into_iter().flat_map(pairs).map(exchange).collect()
}
