//! The attributes of an XRC receive QP, as the words of its domain's page.

use uhca_pages::xrc::PackedAttributes;
use uhca_wire::{Gid, Lrh, Mtu, Path, Psn, Qpn};

use super::{AltPath, Attributes};
use crate::keys::Access;

const PATH_WORDS: usize = 6;

/// All that a receive QP has but its states and its expected PSN. Ports are counted from 0.
#[derive(Debug, PartialEq)]
pub(super) struct Stored {
    pub attributes: Attributes,
    pub port: u8,
    pub alt_port: u8,
}

fn pack_path(AltPath { path, pkey_index, timeout }: AltPath, port: u8) -> [u64; PATH_WORDS] {
    let lrh = path.lrh.unwrap_or_default();
    let lrh_kind = path.lrh.map_or(0, |lrh| 1 + u8::from(lrh.is_global));
    let [sgid, dgid] = [path.sgid, path.dgid].map(|gid| u128::from_ne_bytes(gid.0));
    let Path { sgid_index, hop_limit, traffic_class, .. } = path;
    let pkey_index = pkey_index as u8;
    [
        sgid as u64,
        (sgid >> 64) as u64,
        dgid as u64,
        (dgid >> 64) as u64,
        u64::from(path.flow_label) << 32 | u64::from(lrh.slid) << 16 | u64::from(lrh.dlid),
        u64::from_le_bytes([
            port,
            sgid_index,
            hop_limit,
            traffic_class,
            lrh_kind,
            lrh.sl,
            pkey_index,
            timeout,
        ]),
    ]
}

fn unpack_path(words: [u64; PATH_WORDS]) -> (AltPath, u8) {
    let [sgid_low, sgid_high, dgid_low, dgid_high, lids, bytes] = words;
    let gid = |low, high| Gid((u128::from(high) << 64 | u128::from(low)).to_ne_bytes());
    let [port, sgid_index, hop_limit, traffic_class, lrh_kind, sl, pkey_index, timeout] =
        bytes.to_le_bytes();
    let lrh = Lrh { slid: (lids >> 16) as u16, dlid: lids as u16, sl, is_global: lrh_kind == 2 };
    let path = Path {
        sgid: gid(sgid_low, sgid_high),
        dgid: gid(dgid_low, dgid_high),
        flow_label: (lids >> 32) as u32,
        traffic_class,
        hop_limit,
        sgid_index,
        lrh: (lrh_kind != 0).then_some(lrh),
    };
    (AltPath { path, pkey_index: pkey_index.into(), timeout }, port)
}

impl Stored {
    pub fn pack(&self) -> PackedAttributes {
        let Attributes { path, pkey_index, timeout, alt_path, .. } = self.attributes;
        let Attributes { mtu, min_rnr_timer, max_dest_rd_atomic, .. } = self.attributes;
        let Attributes { access, destination, sq_psn, .. } = self.attributes;
        let codes = [mtu.code(), min_rnr_timer, max_dest_rd_atomic, alt_path.is_some().into()];
        let mut words = PackedAttributes::default();
        words[0] = u64::from(access.bits()) << 32 | u64::from(destination.get());
        words[1] = u64::from(sq_psn.get()) << 32 | u64::from(u32::from_le_bytes(codes));
        let paths = words[2..].as_chunks_mut().0;
        paths[0] = pack_path(AltPath { path, pkey_index, timeout }, self.port);
        paths[1] = alt_path.map(|alt| pack_path(alt, self.alt_port)).unwrap_or_default();
        words
    }

    pub fn unpack(words: &PackedAttributes) -> Self {
        let [mtu, min_rnr_timer, max_dest_rd_atomic, has_alt_path, ..] = words[1].to_le_bytes();
        let paths = words[2..].as_chunks().0;
        let (AltPath { path, pkey_index, timeout }, port) = unpack_path(paths[0]);
        let (alt_path, alt_port) = unpack_path(paths[1]);
        let attributes = Attributes {
            access: Access::from_bits_truncate((words[0] >> 32) as u32),
            destination: Qpn::new(words[0] as u32),
            sq_psn: Psn::new((words[1] >> 32) as u32),
            mtu: Mtu::from_code(mtu).unwrap_or(Mtu::MIN),
            min_rnr_timer,
            max_dest_rd_atomic,
            path,
            pkey_index,
            timeout,
            alt_path: (has_alt_path != 0).then_some(alt_path),
            ..Attributes::default()
        };
        Self { attributes, port, alt_port }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_come_back_from_the_page() {
        let path = Path {
            sgid: Gid(std::array::from_fn(|index| index as u8)),
            dgid: Gid(std::array::from_fn(|index| !(index as u8))),
            flow_label: 0xf_1234,
            traffic_class: 0xb8,
            hop_limit: 7,
            sgid_index: 5,
            lrh: Some(Lrh { slid: 1, dlid: 0xbfff, sl: 9, is_global: true }),
        };
        let attributes = Attributes {
            access: Access::REMOTE_READ | Access::REMOTE_ATOMIC,
            pkey_index: 3,
            path,
            mtu: Mtu::MAX,
            timeout: 14,
            min_rnr_timer: 12,
            sq_psn: Psn::new(0xab_cdef),
            max_dest_rd_atomic: 128,
            destination: Qpn::new(0x12_3456),
            alt_path: Some(AltPath {
                path: Path { lrh: None, ..path },
                pkey_index: 4,
                timeout: 15,
            }),
            ..Attributes::default()
        };
        let stored = Stored { attributes, port: 2, alt_port: 1 };
        assert_eq!(Stored::unpack(&stored.pack()), stored);
        assert_eq!(Stored::unpack(&PackedAttributes::default()).attributes, Attributes::default());
    }
}
