//! The layouts of the attributes of subnet and performance management.

use super::field::fields;

/// The numbers of the subnet management attributes, and ClassPortInfo and Notice, which all share.
pub mod id {
    pub const CLASS_PORT_INFO: u16 = 0x01;
    pub const NOTICE: u16 = 0x02;
    pub const NODE_DESCRIPTION: u16 = 0x10;
    pub const NODE_INFO: u16 = 0x11;
    pub const SWITCH_INFO: u16 = 0x12;
    pub const GUID_INFO: u16 = 0x14;
    pub const PORT_INFO: u16 = 0x15;
    pub const PKEY_TABLE: u16 = 0x16;
    pub const SL_TO_VL: u16 = 0x17;
    pub const VL_ARBITRATION: u16 = 0x18;
    pub const LINEAR_FORWARDING: u16 = 0x19;
    pub const MULTICAST_FORWARDING: u16 = 0x1b;
    pub const SM_INFO: u16 = 0x20;
    /// Mellanox's own attribute, which tells FDR10 from QDR.
    pub const EXTENDED_PORT_INFO: u16 = 0xff90;
    /// This and those below are attributes of the performance class.
    pub const PORT_COUNTERS: u16 = 0x12;
    pub const PORT_RCV_ERROR_DETAILS: u16 = 0x15;
    pub const PORT_XMIT_DISCARD_DETAILS: u16 = 0x16;
    pub const PORT_COUNTERS_EXTENDED: u16 = 0x1d;
}

fields!(node_info {
    BASE_VERSION = 0, 8;
    CLASS_VERSION = 8, 8;
    NODE_TYPE = 16, 8;
    NUM_PORTS = 24, 8;
    SYSTEM_IMAGE_GUID = 32, 64;
    NODE_GUID = 96, 64;
    PORT_GUID = 160, 64;
    PARTITION_CAP = 224, 16;
    DEVICE_ID = 240, 16;
    LOCAL_PORT_NUM = 288, 8;
    VENDOR_ID = 296, 24;
});

fields!(switch_info {
    LINEAR_FDB_CAP = 0, 16;
    MULTICAST_FDB_CAP = 32, 16;
    LINEAR_FDB_TOP = 48, 16;
    LIFE_TIME_VALUE = 88, 5;
    PORT_STATE_CHANGE = 93, 1;
    PARTITION_ENFORCEMENT_CAP = 112, 16;
    INBOUND_ENFORCEMENT_CAP = 128, 1;
    OUTBOUND_ENFORCEMENT_CAP = 129, 1;
    ENHANCED_PORT_0 = 132, 1;
});

fields!(port_info {
    M_KEY = 0, 64;
    GID_PREFIX = 64, 64;
    LID = 128, 16;
    MASTER_SM_LID = 144, 16;
    CAPABILITY_MASK = 160, 32;
    M_KEY_LEASE_PERIOD = 208, 16;
    LOCAL_PORT_NUM = 224, 8;
    LINK_WIDTH_ENABLED = 232, 8;
    LINK_WIDTH_SUPPORTED = 240, 8;
    LINK_WIDTH_ACTIVE = 248, 8;
    LINK_SPEED_SUPPORTED = 256, 4;
    PORT_STATE = 260, 4;
    PORT_PHYSICAL_STATE = 264, 4;
    LINK_DOWN_DEFAULT_STATE = 268, 4;
    M_KEY_PROTECT_BITS = 272, 2;
    LMC = 277, 3;
    LINK_SPEED_ACTIVE = 280, 4;
    LINK_SPEED_ENABLED = 284, 4;
    NEIGHBOR_MTU = 288, 4;
    MASTER_SM_SL = 292, 4;
    VL_CAP = 296, 4;
    VL_HIGH_LIMIT = 304, 8;
    VL_ARBITRATION_HIGH_CAP = 312, 8;
    VL_ARBITRATION_LOW_CAP = 320, 8;
    MTU_CAP = 332, 4;
    VL_STALL_COUNT = 336, 3;
    HOQ_LIFE = 339, 5;
    OPERATIONAL_VLS = 344, 4;
    PARTITION_ENFORCEMENT_INBOUND = 348, 1;
    PARTITION_ENFORCEMENT_OUTBOUND = 349, 1;
    M_KEY_VIOLATIONS = 352, 16;
    P_KEY_VIOLATIONS = 368, 16;
    Q_KEY_VIOLATIONS = 384, 16;
    GUID_CAP = 400, 8;
    CLIENT_REREGISTER = 408, 1;
    SUBNET_TIMEOUT = 411, 5;
    RESP_TIME_VALUE = 419, 5;
    LOCAL_PHY_ERRORS = 424, 4;
    OVERRUN_ERRORS = 428, 4;
    CAPABILITY_MASK_2 = 480, 16;
    LINK_SPEED_EXT_ACTIVE = 496, 4;
    LINK_SPEED_EXT_SUPPORTED = 500, 4;
    LINK_SPEED_EXT_ENABLED = 507, 5;
});

/// Bits of [`port_info::CAPABILITY_MASK`].
pub mod capability {
    pub const IS_SM: u32 = 1 << 1;
    pub const TRAP: u32 = 1 << 3;
    pub const SL_MAPPING: u32 = 1 << 6;
    pub const SYSTEM_IMAGE_GUID: u32 = 1 << 11;
    pub const EXTENDED_SPEEDS: u32 = 1 << 14;
    pub const MASK_2: u32 = 1 << 15;
    pub const CONNECTION_MANAGEMENT: u32 = 1 << 16;
    pub const MASK_NOTICE: u32 = 1 << 22;
    pub const CLIENT_REREGISTRATION: u32 = 1 << 25;
}

fields!(extended_port_info {
    LINK_SPEED_SUPPORTED = 56, 8;
    LINK_SPEED_ENABLED = 88, 8;
    LINK_SPEED_ACTIVE = 120, 8;
});

fields!(sm_info {
    GUID = 0, 64;
    ACT_COUNT = 128, 32;
    PRIORITY = 160, 4;
    SM_STATE = 164, 4;
});

fields!(
    /// With the details of traps 128 and 144.
    notice {
        IS_GENERIC = 0, 1;
        TYPE = 1, 7;
        PRODUCER_TYPE = 8, 24;
        TRAP_NUMBER = 32, 16;
        ISSUER_LID = 48, 16;
        SWITCH_LID = 80, 16;
        PORT_LID = 96, 16;
        CAPABILITY_MASK = 128, 32;
    }
);

fields!(class_port_info {
    BASE_VERSION = 0, 8;
    CLASS_VERSION = 8, 8;
    CAPABILITY_MASK = 16, 16;
    RESP_TIME_VALUE = 59, 5;
});

fields!(port_counters {
    PORT_SELECT = 8, 8;
    COUNTER_SELECT = 16, 16;
    SYMBOL_ERRORS = 32, 16;
    LINK_ERROR_RECOVERIES = 48, 8;
    LINK_DOWNED = 56, 8;
    RCV_ERRORS = 64, 16;
    RCV_REMOTE_PHYSICAL_ERRORS = 80, 16;
    RCV_SWITCH_RELAY_ERRORS = 96, 16;
    XMIT_DISCARDS = 112, 16;
    XMIT_CONSTRAINT_ERRORS = 128, 8;
    RCV_CONSTRAINT_ERRORS = 136, 8;
    COUNTER_SELECT_2 = 144, 8;
    LOCAL_LINK_INTEGRITY_ERRORS = 152, 4;
    EXCESSIVE_BUFFER_OVERRUNS = 156, 4;
    VL15_DROPPED = 176, 16;
    XMIT_DATA = 192, 32;
    RCV_DATA = 224, 32;
    XMIT_PKTS = 256, 32;
    RCV_PKTS = 288, 32;
    XMIT_WAIT = 320, 32;
});

fields!(port_rcv_error_details {
    LOCAL_PHYSICAL_ERRORS = 32, 16;
    MALFORMED_PACKET_ERRORS = 48, 16;
    BUFFER_OVERRUN_ERRORS = 64, 16;
    DLID_MAPPING_ERRORS = 80, 16;
    VL_MAPPING_ERRORS = 96, 16;
    LOOPING_ERRORS = 112, 16;
});

fields!(port_xmit_discard_details {
    INACTIVE_DISCARDS = 32, 16;
    NEIGHBOR_MTU_DISCARDS = 48, 16;
    SW_LIFETIME_LIMIT_DISCARDS = 64, 16;
    SW_HOQ_LIFETIME_LIMIT_DISCARDS = 80, 16;
});

fields!(port_counters_extended {
    PORT_SELECT = 8, 8;
    COUNTER_SELECT = 16, 16;
    XMIT_DATA = 64, 64;
    RCV_DATA = 128, 64;
    XMIT_PKTS = 192, 64;
    RCV_PKTS = 256, 64;
    UNICAST_XMIT_PKTS = 320, 64;
    UNICAST_RCV_PKTS = 384, 64;
    MULTICAST_XMIT_PKTS = 448, 64;
    MULTICAST_RCV_PKTS = 512, 64;
});
