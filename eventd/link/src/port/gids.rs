//! The GID table of a port on a netdev.

use std::net::IpAddr;

use uhca_control::gid_order::GidOrder;

use crate::netdev::Netdev;

pub const NO_GID: [u8; 16] = [0; 16];

/// QPs refer to GIDs by index, so an entry never moves. New ones take the lowest free slots, IPv4
/// first. Tells whether the table changed.
pub fn update(table: &mut [[u8; 16]], netdev: &Netdev, order: GidOrder) -> bool {
    let before = table.to_vec();
    let mut ips: Vec<_> = netdev.addresses.iter().map(|address| address.ip).collect();
    ips.sort_by_key(IpAddr::is_ipv6);
    let mut wanted: Vec<_> = ips.into_iter().map(gid).collect();
    let copies = if order == GidOrder::Mlx5 { 2 } else { 1 };
    let mut addresses = &mut *table;
    if order != GidOrder::Uhca {
        let default = default_gid(&netdev.mac);
        let (reserved, rest) = addresses.split_at_mut(copies);
        reserved.fill(default);
        wanted.retain(|gid| *gid != default);
        addresses = rest;
    }
    for slot in addresses.iter_mut().filter(|slot| !wanted.contains(slot)) {
        *slot = NO_GID;
    }
    for gid in wanted {
        if !addresses.contains(&gid)
            && let Some(free) = addresses.chunks_mut(copies).find(|slots| slots[0] == NO_GID)
        {
            free.fill(gid);
        }
    }
    before != table
}

pub(super) fn gid(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

/// The kernel gives every RoCE port the link-local address of its MAC's modified EUI-64, whether or
/// not the netdev has that address.
fn default_gid(mac: &[u8]) -> [u8; 16] {
    let &[a, b, c, d, e, f] = mac else { return NO_GID };
    [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f]
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;
    use crate::netdev::Address;

    const DEFAULT: &str = "fe80::b059:abff:fed0:3d4e";

    fn netdev(ips: &[&str]) -> Netdev {
        let address = |ip: &&str| Address { ip: ip.parse().unwrap(), prefix_len: 24 };
        let mac = vec![0xb2, 0x59, 0xab, 0xd0, 0x3d, 0x4e];
        Netdev { mac, addresses: ips.iter().map(address).collect(), ..Netdev::default() }
    }

    fn text<const N: usize>(table: [[u8; 16]; N]) -> [String; N] {
        table.map(|gid| Ipv6Addr::from(gid).to_canonical().to_string())
    }

    #[test]
    fn soft_roce_has_the_default_gid_once_and_then_ipv4() {
        let mut table = [NO_GID; 4];
        assert!(update(&mut table, &netdev(&[DEFAULT, "fd00::1", "192.0.2.1"]), GidOrder::Rxe));
        assert_eq!(text(table), [DEFAULT, "192.0.2.1", "fd00::1", "::"]);
        assert!(!update(&mut table, &netdev(&["fd00::1", "192.0.2.1"]), GidOrder::Rxe));
    }

    #[test]
    fn mlx5_keeps_each_gid_in_its_pair_of_slots() {
        let mut table = [NO_GID; 6];
        update(&mut table, &netdev(&["10.0.0.1", "10.0.0.2", "10.0.0.3"]), GidOrder::Mlx5);
        assert_eq!(text(table), [DEFAULT, DEFAULT, "10.0.0.1", "10.0.0.1", "10.0.0.2", "10.0.0.2"]);
        update(&mut table, &netdev(&["10.0.0.2", "10.0.0.3"]), GidOrder::Mlx5);
        assert_eq!(text(table)[2..], ["10.0.0.3", "10.0.0.3", "10.0.0.2", "10.0.0.2"]);
    }
}
