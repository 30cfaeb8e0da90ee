//! The limits that a device reports and enforces. Counts are for one process.

/// This limit holds for each context.
pub const MAX_QP: u32 = 1 << 18;
pub const MAX_QP_WR: u32 = 1 << 20;
pub const MAX_SGE: u32 = 32;
pub const MAX_INLINE: u32 = 1024;
pub const MAX_CQE: u32 = (1 << 22) - 1;
/// The longest period of a CQ's moderation in microseconds, as on mlx5.
pub const MAX_CQ_PERIOD: u16 = 4095;
pub const MAX_RD_ATOMIC: u8 = 128;
pub const MAX_MESSAGE: u32 = 1 << 31;
/// This limit holds for regions and for windows separately.
pub const MAX_KEYS: u32 = 1 << 20;
pub const MAX_MULTICAST_GROUPS: u32 = 1024;
pub const MAX_GROUP_MEMBERS: u32 = 256;
/// Protection domains, CQs, SRQs and address handles are bounded only by memory.
pub const MAX_PLAIN_OBJECTS: u32 = 1 << 20;
/// The least ACK timeout, as a power of two times 4.096 µs: 17 ms. A peer is a process, and the
/// scheduler may keep it waiting for some milliseconds.
pub const MIN_ACK_TIMEOUT: u8 = 12;
