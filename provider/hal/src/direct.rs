//! What a queue may offer beyond packets: access to a peer's memory, for RC.
//!
//! Whatever a queue lends or grants stays open to the peer until
//! [`LocalPeers::revoke`](crate::LocalPeers::revoke) closes it. A queue hands out addresses only
//! inside `pin::while_in_place`, and implements `pin::Exposure` to learn when pages move. A wrapper
//! that must see every packet offers no direct access, but still forwards its local peers.

use uhca_wire::{Header, Qpn};

pub use crate::memory::peer_mapping::Operation;
use crate::{Memory, Route, TxError};

/// Below this a copy through a ring is cheaper than the peer's system call.
pub const LEAST_LOAN: usize = 32 * 1024;
pub const MAX_BATCH: usize = 64;
pub const MAX_LOAN: usize = 1 << 20;

pub trait Direct {
    /// Whether the kernel copies between the two processes, which `lend` and `access` need.
    fn has_cma(&mut self) -> bool;

    /// As [`Queue::transmit`](crate::Queue::transmit), but the peer fetches the payload when it
    /// receives the burst. `key` is that of the region that `payload` lies in.
    fn lend(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: Memory,
        key: u32,
    ) -> Result<(), TxError>;

    /// Lets the QP `peer` reach a region without asking. The owner has checked all that is granted.
    fn grant(&mut self, route: &Route, peer: Qpn, grant: &Grant);

    /// Does the first of the batch's transfers in memory that the QP `peer` has granted, and says
    /// how many. With none the request must go as packets, which also finds out what is wrong with it.
    fn access(&mut self, route: &Route, peer: Qpn, batch: &Batch) -> usize;

    /// Does a request with the CPU's own loads and stores, if the QP `peer` has granted memory that
    /// this process can map. Says whether it did.
    fn access_mapped(&mut self, route: &Route, peer: Qpn, request: &MappedRequest) -> bool;
}

pub struct MappedRequest<'a> {
    pub rkey: u32,
    /// The peer's iova.
    pub address: u64,
    pub operation: Operation,
    pub local: Memory<'a>,
}

/// Reads, or writes, that go to one region in this order.
pub struct Batch<'a, 'm> {
    pub rkey: u32,
    pub write: bool,
    pub transfers: &'a [Transfer],
    /// The memory of all transfers in this process.
    pub local: &'a [Memory<'m>],
}

impl<'a, 'm> Batch<'a, 'm> {
    /// Gives the iova and the local memory of each transfer.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (u64, &'a [Memory<'m>])> {
        let mut rest = self.local;
        self.transfers.iter().map_while(move |it| Some((it.address, rest.split_off(..it.pieces)?)))
    }
}

pub struct Transfer {
    /// The peer's iova.
    pub address: u64,
    /// So many pieces of the batch's local memory are this transfer's. They are not all empty.
    pub pieces: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Grant {
    pub key: u32,
    pub iova: u64,
    pub memory: Memory<'static>,
    pub readable: bool,
    pub writable: bool,
    pub takes_atomics: bool,
}

/// What to revoke.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Qp(Qpn),
    Key(u32),
}

impl Scope {
    pub fn covers(self, qp: Qpn, key: u32) -> bool {
        self == Self::Qp(qp) || self == Self::Key(key)
    }
}
