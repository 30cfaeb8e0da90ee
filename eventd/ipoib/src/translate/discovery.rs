//! IPv6 neighbour discovery, whose link-layer options have 24 bytes on the fabric (RFC 4391,
//! section 9.3).

use super::ip::{ICMPV6, Packet};
use super::{Sender, Translated, Translator, array, well_formed};
use crate::address::{LinkAddress, Mac};
use crate::counters::Dropped;

const SOURCE_ADDRESS: u8 = 1;
const TARGET_ADDRESS: u8 = 2;
const REDIRECT: u8 = 137;

pub fn to_fabric(translator: &Translator, packet: &[u8]) -> Translated {
    rewrite(packet, |_, option| {
        well_formed(option.len() == 8)?;
        let address = translator.neighbour(Mac(array(option, 2)?));
        Ok([&[option[0], 3, 0, 0][..], &address.ok_or(Dropped::UnknownNeighbour)?.bytes()].concat())
    })
}

pub fn to_host(translator: &mut Translator, packet: &[u8], sender: Sender) -> Translated {
    rewrite(packet, |message, option| {
        let address = LinkAddress::parse(&option[4..]).filter(|_| option.len() == 24);
        let sender = (message != REDIRECT).then_some(sender);
        let mac = translator.learn(address.ok_or(Dropped::Malformed)?, sender);
        Ok([&[option[0], 1][..], &mac.0].concat())
    })
}

/// `replace` gets the type of the message, and each option that holds a link address.
fn rewrite(
    packet: &[u8],
    mut replace: impl FnMut(u8, &[u8]) -> Result<Vec<u8>, Dropped>,
) -> Translated {
    let packet = Packet::v6(packet)?;
    let (message, fixed_len) = match (packet.protocol, packet.payload.first()) {
        (Some(ICMPV6), Some(&message @ 133..=REDIRECT)) => {
            (message, [8, 16, 24, 24, 40][usize::from(message - 133)])
        }
        _ => return Ok(None),
    };
    well_formed(packet.checksum(packet.payload) == 0)?;
    let (fixed, mut options) =
        packet.payload.split_at_checked(fixed_len).ok_or(Dropped::Malformed)?;
    let mut payload = fixed.to_vec();
    while !options.is_empty() {
        let [kind, len] = array(options, 0)?;
        let split = options.split_at_checked(usize::from(len) * 8).filter(|_| len != 0);
        let (option, rest) = split.ok_or(Dropped::Malformed)?;
        match kind {
            SOURCE_ADDRESS | TARGET_ADDRESS => payload.extend(replace(message, option)?),
            _ => payload.extend(option),
        }
        options = rest;
    }
    Ok(Some(packet.with(payload, 2)))
}
