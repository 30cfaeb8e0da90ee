//! The layouts of subnet administration.

use super::field::fields;
use super::{Mad, class, gid_at};
use crate::Gid;

/// Where the first record starts.
pub const DATA: usize = 56;

pub const CLASS_VERSION: u8 = 2;
/// The method that asks for all records that match.
pub const GET_TABLE: u8 = 0x12;
/// The method that ends a membership.
pub const DELETE: u8 = 0x15;
/// The selector that asks for exactly the MTU or the rate that is given.
pub const EXACTLY: u8 = 2;

pub const NODE_RECORD: u16 = 0x11;
pub const SERVICE_RECORD: u16 = 0x31;
pub const PATH_RECORD: u16 = 0x35;
pub const MEMBER_RECORD: u16 = 0x38;

/// Where these two attributes lie in a NodeRecord.
pub const NODE_INFO: usize = 4;
pub const NODE_DESCRIPTION: usize = 44;
/// Where a PathRecord has the DGID and then the SGID.
pub const PATH_GIDS: usize = 8;

fields!(
    /// Counted from the start of the MAD. The offset is a record's size in words of eight bytes.
    header {
        SM_KEY = 288, 64;
        ATTRIBUTE_OFFSET = 352, 16;
        COMPONENT_MASK = 384, 64;
    }
);

fields!(node_record {
    LID = 0, 16;
});

fields!(path_record {
    SERVICE_ID = 0, 64;
    DLID = 320, 16;
    SLID = 336, 16;
    FLOW_LABEL = 356, 20;
    HOP_LIMIT = 376, 8;
    TRAFFIC_CLASS = 384, 8;
    REVERSIBLE = 392, 1;
    NUMB_PATH = 393, 7;
    P_KEY = 400, 16;
    SL = 428, 4;
    MTU_SELECTOR = 432, 2;
    MTU = 434, 6;
    RATE_SELECTOR = 440, 2;
    RATE = 442, 6;
    PACKET_LIFE_TIME_SELECTOR = 448, 2;
    PACKET_LIFE_TIME = 450, 6;
});

fields!(
    /// MCMemberRecord, which starts with the MGID and the port's GID.
    member_record {
        Q_KEY = 256, 32;
        MLID = 288, 16;
        MTU_SELECTOR = 304, 2;
        MTU = 306, 6;
        TRAFFIC_CLASS = 312, 8;
        P_KEY = 320, 16;
        RATE_SELECTOR = 336, 2;
        RATE = 338, 6;
        PACKET_LIFE_TIME = 346, 6;
        SL = 352, 4;
        FLOW_LABEL = 356, 20;
        HOP_LIMIT = 376, 8;
        SCOPE = 384, 4;
        JOIN_STATE = 388, 4;
    }
);

fields!(service_record {
    SERVICE_ID = 0, 64;
    P_KEY = 192, 16;
});

/// A request with this record, of which the components in `mask` count.
pub fn request(method: u8, attribute: u16, mask: u64, record: &[u8]) -> Mad {
    let mut mad = Mad::new(class::ADMINISTRATION, method, attribute, 0);
    mad.set(super::header::CLASS_VERSION, CLASS_VERSION);
    mad.set(header::COMPONENT_MASK, mask);
    mad.0[DATA..][..record.len()].copy_from_slice(record);
    mad
}

/// The records in a whole GetTableResp, if they have at least `LEN` bytes each.
pub fn table<const LEN: usize>(message: &[u8]) -> impl Iterator<Item = &[u8; LEN]> {
    let stride = header::ATTRIBUTE_OFFSET.get(&Mad::from_prefix(message).0) as usize * 8;
    let records = message.get(DATA..).filter(|_| stride >= LEN).unwrap_or_default();
    records.chunks_exact(stride.max(LEN)).filter_map(|record| record.first_chunk())
}

/// A PathRecord, which is also how rdma_cm and its programs exchange paths.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PathRecord {
    pub service_id: u64,
    pub dgid: Gid,
    pub sgid: Gid,
    pub dlid: u16,
    pub slid: u16,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub pkey: u16,
    pub sl: u8,
    /// The MTU is an `enum ibv_mtu`, and the rate an `enum ibv_rate`.
    pub mtu: u8,
    pub rate: u8,
    pub packet_life: u8,
}

impl PathRecord {
    pub const LEN: usize = 64;

    pub fn parse(bytes: &[u8; Self::LEN]) -> Self {
        use path_record::*;
        Self {
            service_id: SERVICE_ID.get(bytes),
            dgid: gid_at(bytes, PATH_GIDS),
            sgid: gid_at(bytes, PATH_GIDS + 16),
            dlid: DLID.get(bytes) as u16,
            slid: SLID.get(bytes) as u16,
            flow_label: FLOW_LABEL.get(bytes) as u32,
            hop_limit: HOP_LIMIT.get(bytes) as u8,
            traffic_class: TRAFFIC_CLASS.get(bytes) as u8,
            pkey: P_KEY.get(bytes) as u16,
            sl: SL.get(bytes) as u8,
            mtu: MTU.get(bytes) as u8,
            rate: RATE.get(bytes) as u8,
            packet_life: PACKET_LIFE_TIME.get(bytes) as u8,
        }
    }

    /// The record is for one reversible path, with exactly these values.
    pub fn emit(&self) -> [u8; Self::LEN] {
        use path_record::*;
        let mut bytes = [0; Self::LEN];
        bytes[PATH_GIDS..][..32].copy_from_slice([self.dgid.0, self.sgid.0].as_flattened());
        SERVICE_ID.set(&mut bytes, self.service_id);
        DLID.set(&mut bytes, self.dlid);
        SLID.set(&mut bytes, self.slid);
        FLOW_LABEL.set(&mut bytes, self.flow_label);
        HOP_LIMIT.set(&mut bytes, self.hop_limit);
        TRAFFIC_CLASS.set(&mut bytes, self.traffic_class);
        REVERSIBLE.set(&mut bytes, true);
        NUMB_PATH.set(&mut bytes, 1u8);
        P_KEY.set(&mut bytes, self.pkey);
        SL.set(&mut bytes, self.sl);
        MTU.set(&mut bytes, self.mtu);
        RATE.set(&mut bytes, self.rate);
        PACKET_LIFE_TIME.set(&mut bytes, self.packet_life);
        for selector in [MTU_SELECTOR, RATE_SELECTOR, PACKET_LIFE_TIME_SELECTOR] {
            selector.set(&mut bytes, EXACTLY);
        }
        bytes
    }
}

/// A ServiceRecord, which the kernel gives to programs as it is on the wire.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ServiceRecord(pub [u8; Self::LEN]);

impl ServiceRecord {
    pub const LEN: usize = 176;
    pub const NAME_LEN: usize = 64;
    pub const GID: usize = 8;
    pub const NAME: usize = 48;

    pub fn id(&self) -> u64 {
        service_record::SERVICE_ID.get(&self.0)
    }

    pub fn gid(&self) -> Gid {
        gid_at(&self.0, Self::GID)
    }

    pub fn pkey(&self) -> u16 {
        service_record::P_KEY.get(&self.0) as u16
    }
}
