//! Watching every use of a key.

use uhca_hal::Memory;
use uhca_wire::Qpn;

use super::Access;

/// An access under a key, for an entry of a work request or for a peer.
#[derive(Debug, Clone, Copy)]
pub struct KeyUse {
    pub qp: Qpn,
    /// The id of the work request and the index of its entry. A peer's request has neither.
    pub entry: Option<(u64, usize)>,
    pub key: u32,
    pub address: u64,
    pub len: u64,
    pub needs: Access,
}

/// Sees each access before it happens, under the lock of its engine, and once for every burst.
///
/// Engines keep no copies of an observed table's entries and grant none of its regions to peers.
/// So a table without an observer pays nothing for this.
pub trait Observer: std::fmt::Debug + Send + Sync {
    fn on_access(&self, key_use: &KeyUse, memory: Memory<'static>);

    /// `cause` gives the range, and says which check it has failed.
    fn on_denial(&self, key_use: &KeyUse, cause: &str);
}
