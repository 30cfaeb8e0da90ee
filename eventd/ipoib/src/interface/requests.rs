//! The requests to the subnet administrator, and what its answers say.

use uhca_wire::mad::sa::{self, EXACTLY, member_record as member, path_record as path};
use uhca_wire::mad::{Mad, method};
use uhca_wire::{Gid, Mtu};

use crate::address::FULL_MEMBER;

/// Bits of JoinState. A send-only full member may create a group, and receives nothing.
pub const RECEIVING: u8 = 1;
pub const SENDING_ONLY: u8 = 8;

/// DGID, SGID, traffic class, NumbPath and P_Key.
const PATH_MASK: u64 = 0x340c;
/// MGID, port GID, P_Key and JoinState.
const JOIN_MASK: u64 = 0x1_0083;
/// This adds all that a new group takes from the broadcast group.
const CREATE_MASK: u64 = 0x1_73f7;

/// What the broadcast group lays down for the whole link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Link {
    pub qkey: u32,
    /// The MTU includes the 4-byte header.
    pub mtu: usize,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    mtu_code: u8,
    rate: u8,
    sl: u8,
}

impl Link {
    pub fn of(answer: &Mad) -> Option<Self> {
        let record = &answer.0[sa::DATA..];
        let mtu_code = member::MTU.get(record) as u8;
        Some(Self {
            qkey: member::Q_KEY.get(record) as u32,
            mtu: Mtu::from_code(mtu_code)?.bytes(),
            traffic_class: member::TRAFFIC_CLASS.get(record) as u8,
            flow_label: member::FLOW_LABEL.get(record) as u32,
            hop_limit: member::HOP_LIMIT.get(record) as u8,
            mtu_code,
            rate: member::RATE.get(record) as u8,
            sl: member::SL.get(record) as u8,
        })
    }
}

/// How packets are addressed to a port or a group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct AddressVector {
    pub lid: u16,
    pub sl: u8,
}

impl AddressVector {
    pub fn of(answer: &Mad) -> Self {
        let is_path = answer.attribute() == sa::PATH_RECORD;
        let (lid, sl) = if is_path { (path::DLID, path::SL) } else { (member::MLID, member::SL) };
        Self { lid: lid.get(&answer.0[sa::DATA..]) as u16, sl: sl.get(&answer.0[sa::DATA..]) as u8 }
    }
}

/// What a connection needs of a path record. The MTU and the rate are its codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PathRecord {
    pub gid: Gid,
    pub lid: u16,
    pub mtu: u8,
    pub rate: u8,
}

impl PathRecord {
    pub fn of(gid: Gid, answer: &Mad) -> Self {
        let [lid, mtu, rate] =
            [path::DLID, path::MTU, path::RATE].map(|it| it.get(&answer.0[sa::DATA..]));
        Self { gid, lid: lid as u16, mtu: mtu as u8, rate: rate as u8 }
    }
}

/// A port in one partition.
#[derive(Debug, Clone, Copy)]
pub struct SaRequester {
    pub gid: Gid,
    pub pkey: u16,
}

impl SaRequester {
    pub fn path(self, to: Gid, link: &Link) -> Mad {
        let mut mad =
            request(method::GET, sa::PATH_RECORD, PATH_MASK, sa::PATH_GIDS, [to, self.gid]);
        path::TRAFFIC_CLASS.set(&mut mad.0[sa::DATA..], link.traffic_class);
        path::NUMB_PATH.set(&mut mad.0[sa::DATA..], 1u8);
        path::P_KEY.set(&mut mad.0[sa::DATA..], self.pkey | FULL_MEMBER);
        mad
    }

    /// With `like`, the group is made if it does not exist.
    pub fn join(self, group: Gid, state: u8, like: Option<&Link>) -> Mad {
        let Some(link) = like else { return self.membership(method::SET, JOIN_MASK, group, state) };
        let mut mad = self.membership(method::SET, CREATE_MASK, group, state);
        let values = [
            (member::Q_KEY, link.qkey),
            (member::MTU_SELECTOR, EXACTLY.into()),
            (member::MTU, link.mtu_code.into()),
            (member::TRAFFIC_CLASS, link.traffic_class.into()),
            (member::RATE_SELECTOR, EXACTLY.into()),
            (member::RATE, link.rate.into()),
            (member::SL, link.sl.into()),
            (member::FLOW_LABEL, link.flow_label),
            (member::HOP_LIMIT, link.hop_limit.into()),
        ];
        for (field, value) in values {
            field.set(&mut mad.0[sa::DATA..], value);
        }
        mad
    }

    pub fn leave(self, group: Gid, state: u8) -> Mad {
        self.membership(sa::DELETE, JOIN_MASK, group, state)
    }

    fn membership(self, method: u8, mask: u64, group: Gid, state: u8) -> Mad {
        let mut mad = request(method, sa::MEMBER_RECORD, mask, 0, [group, self.gid]);
        member::P_KEY.set(&mut mad.0[sa::DATA..], self.pkey | FULL_MEMBER);
        member::JOIN_STATE.set(&mut mad.0[sa::DATA..], state);
        mad
    }
}

/// A request whose record has these two GIDs from byte `at`.
fn request(method: u8, record: u16, mask: u64, at: usize, gids: [Gid; 2]) -> Mad {
    let mut mad = sa::request(method, record, mask, &[]);
    mad.0[sa::DATA + at..][..32].copy_from_slice(gids.map(|gid| gid.0).as_flattened());
    mad
}
