//! ARP, with hardware type 32 and 20-byte addresses on the fabric (RFC 4391, section 9.2).

use super::{Sender, Translator, array, well_formed};
use crate::address::{LinkAddress, Mac};
use crate::counters::Dropped;

/// The hardware type, IPv4, and the lengths of their addresses.
const ETHERNET: [u8; 6] = [0, 1, 8, 0, 6, 4];
const INFINIBAND: [u8; 6] = [0, 32, 8, 0, 20, 4];

/// The operation, and the hardware and the IP address of sender and target.
type Parts<const N: usize> = ([u8; 2], [([u8; N], [u8; 4]); 2]);

fn parse<const N: usize>(packet: &[u8], kind: [u8; 6]) -> Result<Parts<N>, Dropped> {
    well_formed(array(packet, 0)? == kind)?;
    let party = |at| Ok((array(packet, at)?, array(packet, at + N)?));
    Ok((array(packet, 6)?, [party(8)?, party(12 + N)?]))
}

/// A request from no IP address for none, which hosts ignore.
pub fn announcement(own: LinkAddress) -> Vec<u8> {
    [&INFINIBAND[..], &[0, 1], &own.bytes(), &[0; 4 + LinkAddress::LEN + 4]].concat()
}

pub fn to_fabric(translator: &Translator, packet: &[u8]) -> Result<Vec<u8>, Dropped> {
    let (operation, [(_, source_ip), (target, target_ip)]) = parse(packet, ETHERNET)?;
    let source = translator.own.bytes();
    let target = translator.neighbour(Mac(target)).map(LinkAddress::bytes).unwrap_or_default();
    Ok([&INFINIBAND[..], &operation, &source, &source_ip, &target, &target_ip].concat())
}

pub fn to_host(
    translator: &mut Translator,
    packet: &[u8],
    sender: Sender,
) -> Result<Vec<u8>, Dropped> {
    let (operation, [(source, source_ip), (target, target_ip)]) =
        parse::<{ LinkAddress::LEN }>(packet, INFINIBAND)?;
    let source = LinkAddress::parse(&source).ok_or(Dropped::Malformed)?;
    let source = translator.learn(source, Some(sender));
    let is_for_us = LinkAddress::parse(&target).is_some_and(|it| it.gid == translator.own.gid);
    let target = if is_for_us { translator.mac.0 } else { [0; 6] };
    Ok([&ETHERNET[..], &operation, &source.0, &source_ip, &target, &target_ip].concat())
}
