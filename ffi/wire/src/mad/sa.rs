//! The layouts of subnet administration.

use super::field::fields;

/// Where the first record starts.
pub const DATA: usize = 56;

pub const CLASS_VERSION: u8 = 2;
/// The method that ends a membership.
pub const DELETE: u8 = 0x15;
/// The selector that asks for exactly the MTU or the rate that is given.
pub const EXACTLY: u8 = 2;

pub const NODE_RECORD: u16 = 0x11;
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
    MTU = 434, 6;
    RATE = 442, 6;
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
