//! The records that the daemon writes into the socket behind a context's `async_fd`.

use borsh::{BorshDeserialize, BorshSerialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The events that concern a port or a whole device, numbered as in `enum ibv_event_type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, BorshSerialize, BorshDeserialize)]
#[borsh(use_discriminant = true)]
pub enum EventKind {
    DeviceFatal = 8,
    PortActive = 9,
    PortErr = 10,
    LidChange = 11,
    PkeyChange = 12,
    SmChange = 13,
    ClientReregister = 17,
    GidChange = 18,
    /// It names no port. A libibverbs that does not know it passes it on all the same.
    DeviceSpeedChange = 20,
}

/// One event, laid out as the kernel's `ib_uverbs_async_event_desc` with its padding put to use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct EventRecord {
    /// The port's number, 0 for a device event, or [`Self::LAST`].
    pub element: u64,
    /// An [`EventKind`].
    pub kind: u32,
    /// Counts the records written into this socket, and wraps. It restores their order when two of
    /// the provider's threads take records out at once.
    pub sequence: u32,
}

impl EventRecord {
    /// The element of the DEVICE_FATAL of a deleted device. Reads after it fail with EIO.
    pub const LAST: u64 = u64::MAX;
}
