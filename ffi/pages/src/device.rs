//! A device, and the state of its ports.

mod page;

use borsh::{BorshDeserialize, BorshSerialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub use self::page::{DevicePage, PortStatus};

/// Slots in a port's GID table.
pub const GID_TABLE_LEN: usize = 128;
/// The one P_Key of an Ethernet port: full membership of the default partition.
pub const DEFAULT_PKEY: u16 = 0xffff;
/// The bit of a P_Key that marks a full member.
pub const FULL_MEMBER: u16 = 0x8000;
/// Slots in the P_Key table of an InfiniBand port, and those of its GID table that count.
pub const PKEY_TABLE_LEN: usize = 64;
pub const INFINIBAND_GIDS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum LinkLayer {
    Ethernet,
    InfiniBand,
}

/// Names a device for as long as it exists; a daemon never gives a number out twice.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub struct DeviceId(pub u32);

/// Names a port of a device, alike in all processes of a daemon.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub struct DevicePort {
    pub device: DeviceId,
    pub number: u8,
}

impl DevicePort {
    /// Packs it into one word of shared memory.
    #[inline]
    pub fn to_word(self) -> u64 {
        u64::from(self.device.0) << 8 | u64::from(self.number)
    }

    #[inline]
    pub fn from_word(word: u64) -> Self {
        Self { device: DeviceId((word >> 8) as u32), number: word as u8 }
    }
}

/// What never changes about a device.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct DeviceInfo {
    pub id: DeviceId,
    pub name: String,
    /// In host byte order.
    pub guid: u64,
    /// This equals `guid`, unless a topology gives an HCA another.
    pub system_guid: u64,
    pub ports: u8,
    pub link_layer: LinkLayer,
    /// Whether a loaded driver moves its packets.
    pub has_driver: bool,
}

impl DeviceInfo {
    /// Whether it is an HCA of the simulated fabric, and so in a host of its own.
    pub fn is_of_fabric(&self) -> bool {
        self.link_layer == LinkLayer::InfiniBand && !self.has_driver
    }

    /// The size of its [`DevicePage`].
    pub fn page_words(&self) -> usize {
        match self.link_layer {
            LinkLayer::Ethernet => DevicePage::words(self.ports),
            LinkLayer::InfiniBand => DevicePage::infiniband_words(self.ports),
        }
    }
}

/// What an InfiniBand port has of its PortInfo and its P_Key table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SubnetState {
    /// The base LID, or 0 until a manager gives one.
    pub lid: u16,
    pub lmc: u8,
    pub sm_sl: u8,
    pub sm_lid: u16,
    pub subnet_timeout: u8,
    /// PortInfo's VLCap.
    pub vl_cap: u8,
    pub capability_mask: u32,
    pub capability_mask2: u16,
    /// PortInfo's LinkWidthActive.
    pub width: u8,
    /// As in `ibv_port_attr`: 1 SDR, 2 DDR, 4 QDR, 8 FDR10, 16 FDR, 32 EDR, 64 HDR, 128 NDR.
    pub speed: u8,
    /// PortInfo's P_KeyViolations and Q_KeyViolations.
    pub bad_pkeys: u32,
    pub bad_qkeys: u32,
    pub pkeys: [u16; PKEY_TABLE_LEN],
}

impl Default for SubnetState {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

/// A netdev's carrier, and how often it has come and gone. A daemon that takes over works out from it
/// which flaps a context has missed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Carrier {
    /// 0 unless the netdev is set up.
    pub ifindex: u32,
    pub is_on: bool,
    pub ups: u32,
    pub downs: u32,
}

/// All that `ibv_query_port` and the GID queries report of a port.
#[derive(Debug, Clone, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PortState {
    /// The netdev behind the port, or 0 while there is none.
    pub ifindex: u32,
    /// As in `enum ibv_port_state`. An Ethernet port is [`Self::DOWN`] or [`Self::ACTIVE`].
    pub state: u8,
    /// [`Self::POLLING`], [`Self::DISABLED`] or [`Self::LINK_UP`].
    pub phys_state: u8,
    /// As in `enum ibv_mtu`: 1 for 256 bytes, up to 5 for 4096.
    pub active_mtu: u8,
    /// [`Self::ETHERNET`] or [`Self::INFINIBAND`], from the first state that is published.
    pub link_layer: u8,
    /// All zero on Ethernet, but for the width and speed that a driver reports.
    pub subnet: SubnetState,
    /// RoCE v2 GIDs, or the subnet prefix before each GUID. An empty slot is all zero.
    pub gids: [[u8; 16]; GID_TABLE_LEN],
}

impl PortState {
    pub const DOWN: u8 = 1;
    pub const INIT: u8 = 2;
    pub const ARMED: u8 = 3;
    pub const ACTIVE: u8 = 4;
    pub const POLLING: u8 = 2;
    pub const DISABLED: u8 = 3;
    pub const LINK_UP: u8 = 5;
    pub const ETHERNET: u8 = 0;
    pub const INFINIBAND: u8 = 1;
}

impl Default for PortState {
    fn default() -> Self {
        Self { state: Self::DOWN, phys_state: Self::DISABLED, active_mtu: 1, ..Self::new_zeroed() }
    }
}
