//! DHCP, in the form of RFC 4390 on the fabric: hardware type 32, no `chaddr`, the broadcast flag
//! while the client has no address, and a client identifier as RFC 4361 has it.

use std::collections::VecDeque;
use std::ops::Range;

use super::ip::{Packet, UDP, put};
use super::{Sender, Translated, Translator, array, number, well_formed};
use crate::address::Mac;
use crate::counters::Dropped;

const PORTS: [u16; 2] = [67, 68];
const REQUEST: u8 = 1;
/// Hardware type and length.
const ETHERNET: [u8; 2] = [1, 6];
const INFINIBAND: [u8; 2] = [32, 0];

// Places in the UDP datagram.
const OP: usize = 8;
const HARDWARE: usize = 9;
const XID: usize = 12;
const FLAGS: usize = 18;
const CIADDR: usize = 20;
const GIADDR: usize = 32;
const CHADDR: Range<usize> = 36..52;
const COOKIE: usize = 244;
const OPTIONS: usize = 248;

const MAGIC: [u8; 4] = [99, 130, 83, 99];
const PAD: u8 = 0;
const END: u8 = 255;
const CLIENT_IDENTIFIER: u8 = 61;
/// The type of an identifier that is made of an IAID and a DUID.
const NODE_SPECIFIC: u8 = 255;
const REMEMBERED: usize = 16;

/// The host's latest requests, each with the identifier option that it had. Replies are broadcast,
/// and only the transaction id says whose they are.
#[derive(Default)]
pub struct Transactions(VecDeque<([u8; 4], Vec<u8>)>);

/// A message with all of its fixed part.
struct Message(Vec<u8>);

impl Message {
    /// Nothing for a packet that is not DHCP for that hardware.
    fn of(packet: &Packet, hardware: [u8; 2]) -> Result<Option<Self>, Dropped> {
        let udp = packet.payload;
        let is_dhcp_port = |at| number(udp, at).is_ok_and(|port| PORTS.contains(&port));
        if packet.protocol != Some(UDP) || !is_dhcp_port(0) || !is_dhcp_port(2) {
            return Ok(None);
        }
        well_formed(usize::from(number(udp, 4)?) == udp.len())?;
        well_formed(number(udp, 6)? == 0 || packet.checksum(udp) == 0)?;
        let fits = array(udp, COOKIE)? == MAGIC && array(udp, HARDWARE)? == hardware;
        // A relay agent speaks for a client on another link.
        Ok((fits && array(udp, GIADDR)? == [0; 4]).then(|| Self(udp.to_vec())))
    }

    fn set_hardware(&mut self, mac: Option<Mac>) {
        self.0[HARDWARE..][..2].copy_from_slice(if mac.is_some() {
            &ETHERNET
        } else {
            &INFINIBAND
        });
        self.0[CHADDR].fill(0);
        self.0[CHADDR][..6].copy_from_slice(&mac.map_or([0; 6], |mac| mac.0));
    }

    /// Where the client identifier option lies, or else where it would go.
    fn identifier(&self) -> Result<Range<usize>, Dropped> {
        let mut at = OPTIONS;
        loop {
            let kind = match self.0.get(at) {
                None | Some(&END) => return Ok(at..at),
                Some(&kind) => kind,
            };
            let len =
                if kind == PAD { 1 } else { 2 + usize::from(array::<1>(&self.0, at + 1)?[0]) };
            well_formed(at + len <= self.0.len())?;
            if kind == CLIENT_IDENTIFIER {
                return Ok(at..at + len);
            }
            at += len;
        }
    }

    fn inside(mut self, packet: &Packet) -> Translated {
        let len = self.0.len() as u16;
        put(&mut self.0, 4, len);
        Ok(Some(packet.with(self.0, 6)))
    }
}

pub fn to_fabric(translator: &mut Translator, packet: &[u8]) -> Translated {
    let packet = Packet::v4(packet)?;
    let Some(mut message) = Message::of(&packet, ETHERNET)? else { return Ok(None) };
    message.set_hardware(None);
    if message.0[OP] == REQUEST {
        if array(&message.0, CIADDR)? == [0; 4] {
            message.0[FLAGS] |= 0x80;
        }
        let range = message.identifier()?;
        let own = message.0[range.clone()].to_vec();
        if own.get(2) != Some(&NODE_SPECIFIC) {
            // The P_Key as the IAID, and a DUID of type 3: the hardware type and the port's GUID.
            let [high, low] = translator.pkey.to_be_bytes();
            let head = [CLIENT_IDENTIFIER, 17, NODE_SPECIFIC, 0, 0, high, low, 0, 3, 0, 32];
            message.0.splice(range, [&head[..], &translator.own.gid.0[8..]].concat());
        }
        translator.transactions.0.truncate(REMEMBERED - 1);
        translator.transactions.0.push_front((array(&message.0, XID)?, own));
    }
    message.inside(&packet)
}

pub fn to_host(translator: &Translator, packet: &[u8], sender: Sender) -> Translated {
    let packet = Packet::v4(packet)?;
    let Some(mut message) = Message::of(&packet, INFINIBAND)? else { return Ok(None) };
    if message.0[OP] == REQUEST {
        message.set_hardware(Some(translator.mac_of(sender)));
        return message.inside(&packet);
    }
    let xid = array(&message.0, XID)?;
    let Some((_, own)) = translator.transactions.0.iter().find(|(it, _)| *it == xid) else {
        return Ok(None);
    };
    message.set_hardware(Some(translator.mac));
    // A client drops a reply that echoes an identifier other than its own (RFC 6842).
    let range = message.identifier()?;
    if !range.is_empty() {
        message.0.splice(range, own.iter().copied());
    }
    message.inside(&packet)
}
