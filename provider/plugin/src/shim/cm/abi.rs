//! The parts of the kernel's interface that older headers lack, or give no whole structure for.

use uhca_wire::mad::sa::{PathRecord, ServiceRecord};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

// Linux 6.18 has added these.
pub const CMD_RESOLVE_IB_SERVICE: u32 = 23;
pub const CMD_WRITE_CM_EVENT: u32 = 24;
pub const QUERY_IB_SERVICE: u32 = 3;
pub const SERVICE_FLAG_ID: u32 = 1;
pub const SERVICE_FLAG_NAME: u32 = 2;

/// `struct rdma_ucm_resolve_ib_service`.
#[repr(C)]
pub struct ResolveIbService {
    pub id: u32,
    _reserved: u32,
    pub service_id: u64,
    pub service_name: [u8; ServiceRecord::NAME_LEN],
    pub flags: u32,
}

impl Default for ResolveIbService {
    fn default() -> Self {
        Self { id: 0, _reserved: 0, service_id: 0, service_name: [0; _], flags: 0 }
    }
}

/// The start of `struct rdma_ucm_write_cm_event`, which is all that the kernel uses.
#[repr(C)]
#[derive(Default)]
pub struct WriteCmEvent {
    pub id: u32,
    _reserved: u32,
    pub event: u32,
    pub status: i32,
    pub argument: u64,
}

/// `struct ib_path_rec_data`.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct PathData {
    flags: [u8; 4],
    _reserved: [u8; 4],
    pub record: [u8; PathRecord::LEN],
}

impl PathData {
    /// `IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL` is the only use that Linux takes or gives.
    const FOR_ALL_USES: [u8; 4] = 0x2b_u32.to_ne_bytes();

    pub fn new(record: PathRecord) -> Self {
        Self { flags: Self::FOR_ALL_USES, _reserved: [0; 4], record: record.emit() }
    }

    pub fn is_for_all_uses(&self) -> bool {
        self.flags == Self::FOR_ALL_USES
    }
}

/// Makes a reply that is a count, padded to 8 bytes, and as many of the items as fit in `room`.
pub fn list<T: IntoBytes + Immutable>(items: &[T], room: usize) -> Vec<u8> {
    let header = [items.len() as u32, 0];
    let fitting = items.len().min(room.saturating_sub(size_of_val(&header)) / size_of::<T>());
    [header.as_bytes(), items[..fitting].as_bytes()].concat()
}
