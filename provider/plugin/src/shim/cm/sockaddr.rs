//! Socket addresses of the three families that rdma_cm knows.

#![allow(unsafe_code)]

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use nix::errno::Errno;
use uhca_control::cm::{Address, IbAddress};
use uhca_verbs::{__kernel_sockaddr_storage as Storage, sockaddr_in6};
use uhca_wire::Gid;

type Bytes = [u8; size_of::<Storage>()];
type ShortBytes = [u8; size_of::<sockaddr_in6>()];

/// Gives the size of a family's structure, or 0.
fn size_of_family(bytes: &[u8]) -> u16 {
    match family(bytes) {
        libc::AF_INET => 16,
        libc::AF_INET6 => 28,
        libc::AF_IB => 48,
        _ => 0,
    }
}

fn family(bytes: &[u8]) -> i32 {
    u16::from_ne_bytes(at(bytes, 0)).into()
}

fn at<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}

/// `bytes` must be as long as its family's structure.
fn parse_bytes(bytes: &[u8]) -> Result<Option<Address>, Errno> {
    let port = u16::from_be_bytes(at(bytes, 2));
    Ok(Some(match family(bytes) {
        libc::AF_UNSPEC => return Ok(None),
        libc::AF_INET => Address::new(Ipv4Addr::from(at::<4>(bytes, 4)).into(), port),
        libc::AF_INET6 => {
            let ip = Ipv6Addr::from(at::<16>(bytes, 8));
            let scope =
                if ip.is_unicast_link_local() { u32::from_ne_bytes(at(bytes, 24)) } else { 0 };
            Address { scope, ..Address::new(ip.into(), port) }
        }
        libc::AF_IB => {
            let ib = IbAddress {
                pkey: u16::from_be_bytes(at(bytes, 2)),
                flow_info: u32::from_be_bytes(at(bytes, 4)),
                service_id: u64::from_be_bytes(at(bytes, 24)),
                service_mask: u64::from_be_bytes(at(bytes, 32)),
            };
            Address::of_gid(Gid(at(bytes, 8)), ib)
        }
        _ => return Err(Errno::EAFNOSUPPORT),
    }))
}

/// Reads an address that comes with its size. `None` is for one that is not set.
pub fn parse(storage: Storage, size: u16) -> Result<Option<Address>, Errno> {
    // SAFETY: the structure is plain bytes, all of which the command has set.
    let bytes: Bytes = unsafe { std::mem::transmute(storage) };
    if size != 0 && size != size_of_family(&bytes) {
        return Err(Errno::EINVAL);
    }
    if size == 0 { Ok(None) } else { parse_bytes(&bytes) }
}

/// Reads an address of the commands that have room only for IP.
pub fn parse_short(socket: sockaddr_in6) -> Result<Option<Address>, Errno> {
    // SAFETY: the structure is 28 plain bytes.
    let bytes: ShortBytes = unsafe { std::mem::transmute(socket) };
    if family(&bytes) == libc::AF_IB { Err(Errno::EINVAL) } else { parse_bytes(&bytes) }
}

fn emit_bytes(address: Option<Address>) -> Bytes {
    let mut bytes: Bytes = [0; _];
    let Some(Address { ip, port, scope, ib }) = address else { return bytes };
    let mut put = |offset: usize, part: &[u8]| bytes[offset..][..part.len()].copy_from_slice(part);
    let family = match (ip, ib) {
        (_, Some(ib)) => {
            put(2, &ib.pkey.to_be_bytes());
            put(4, &ib.flow_info.to_be_bytes());
            put(8, &Gid::from(ip).0);
            put(24, &ib.service_id.to_be_bytes());
            put(32, &ib.service_mask.to_be_bytes());
            libc::AF_IB
        }
        (IpAddr::V4(ip), None) => {
            put(2, &port.to_be_bytes());
            put(4, &ip.octets());
            libc::AF_INET
        }
        (IpAddr::V6(ip), None) => {
            put(2, &port.to_be_bytes());
            put(8, &ip.octets());
            put(24, &scope.to_ne_bytes());
            libc::AF_INET6
        }
    };
    put(0, &(family as u16).to_ne_bytes());
    bytes
}

/// Gives the structure and its size.
pub fn emit(address: Option<Address>) -> (Storage, u16) {
    let bytes = emit_bytes(address);
    // SAFETY: any bytes make that structure.
    (unsafe { std::mem::transmute::<Bytes, Storage>(bytes) }, size_of_family(&bytes))
}

/// As in Linux, an `AF_IB` address is cut short.
pub fn emit_short(address: Option<Address>) -> sockaddr_in6 {
    // SAFETY: any 28 bytes make that structure.
    unsafe { std::mem::transmute::<ShortBytes, sockaddr_in6>(at(&emit_bytes(address), 0)) }
}
