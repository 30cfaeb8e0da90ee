//! The GID table of a port on a netdev.

use std::net::IpAddr;

use uhca_control::gid_order::GidOrder;

use crate::netdev::Netdev;

pub const NO_GID: [u8; 16] = [0; 16];

/// QPs refer to GIDs by index, so no entry moves by itself. New ones take the lowest free slots, IPv4
/// first. Tells whether the table changed.
pub fn update(table: &mut [[u8; 16]], netdev: &Netdev, order: GidOrder) -> bool {
    let before = table.to_vec();
    let mut ips: Vec<_> = netdev.addresses.iter().map(|address| address.ip).collect();
    ips.sort_by_key(IpAddr::is_ipv6);
    let mut wanted: Vec<_> = ips.into_iter().map(gid).collect();
    let copies = copies(order);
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

/// How many slots each GID takes.
fn copies(order: GidOrder) -> usize {
    if order == GidOrder::Mlx5 { 2 } else { 1 }
}

/// A GID's move to another index, as when its address goes and comes back while QPs hold its slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GidMove {
    /// Each index is the first of the GID's slots.
    pub from: u8,
    pub to: u8,
    gid: [u8; 16],
    copies: usize,
}

impl GidMove {
    pub(super) fn plan(
        table: &[[u8; 16]],
        order: GidOrder,
        from: u8,
        to: Option<u8>,
    ) -> Result<Self, String> {
        let copies = copies(order);
        let first_slot = |index: u8| index - index % copies as u8;
        let is_reserved = |index| order != GidOrder::Uhca && first_slot(index) == 0;
        let is_free = |index| !is_reserved(index) && table.get(usize::from(index)) == Some(&NO_GID);
        let Some(&gid) = table.get(usize::from(from)).filter(|gid| **gid != NO_GID) else {
            return Err(format!("index {from} has no GID"));
        };
        if is_reserved(from) {
            return Err(format!("index {from} has the default GID, which never moves"));
        }
        let to = to.or_else(|| (0..=u8::MAX).find(|&it| is_free(it))).ok_or("the table is full")?;
        if !is_free(to) {
            return Err(format!("index {to} is not a free one of the table's {}", table.len()));
        }
        Ok(Self { from: first_slot(from), to: first_slot(to), gid, copies })
    }

    pub(super) fn apply(self, table: &mut [[u8; 16]]) {
        table[self.from.into()..][..self.copies].fill(NO_GID);
        table[self.to.into()..][..self.copies].fill(self.gid);
    }

    /// Moves the GID back, unless it has gone or another has its slot. Says whether it did.
    pub fn undo(self, table: &mut [[u8; 16]]) -> bool {
        let can =
            table[usize::from(self.to)] == self.gid && table[usize::from(self.from)] == NO_GID;
        if can {
            Self { from: self.to, to: self.from, ..self }.apply(table);
        }
        can
    }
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
    fn a_moved_gid_stays_in_its_new_slots_in_each_order() {
        let netdev = netdev(&["10.0.0.1"]);
        for (order, from, to) in
            [(GidOrder::Uhca, 0, 1), (GidOrder::Rxe, 1, 2), (GidOrder::Mlx5, 3, 4)]
        {
            let mut table = [NO_GID; 6];
            update(&mut table, &netdev, order);
            let before = table;
            assert_eq!(GidMove::plan(&table, order, 0, None).is_ok(), order == GidOrder::Uhca);
            for (from, to) in [(from, Some(from)), (from, Some(6)), (5, None), (200, None)] {
                assert!(GidMove::plan(&table, order, from, to).is_err());
            }
            let planned = GidMove::plan(&table, order, from, None).unwrap();
            planned.apply(&mut table);
            assert!(!update(&mut table, &netdev, order));
            let slots = (0..6).filter(|&at| text(table)[at] == "10.0.0.1");
            assert!(slots.eq(to..to + copies(order)), "{order:?}");
            assert!(planned.undo(&mut table) && !planned.undo(&mut table));
            assert_eq!(table, before);
        }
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
