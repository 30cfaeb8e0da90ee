//! The half of a device that never blocks.

use std::time::Duration;

use uhca_pages::device::DevicePort;
use uhca_wire::{Header, Path, Qpn};

use crate::direct::Direct;
use crate::local::LocalPeers;
use crate::receipt::{Inquiry, ReceiptBook};
use crate::{Fault, Memory, Route};

/// Moves packets between queue pairs. It may lose, duplicate and reorder them.
///
/// The unit is a *burst*: consecutive packets of one message under one header, as
/// [`Header::part`] describes them. A queue whose medium carries single packets cuts a burst up
/// at the route's MTU, and may join what it receives. No method blocks, and the caller's lock
/// keeps calls from overlapping.
///
/// The program may change a payload at any time, so a queue reads it only through
/// [`memory::copy`](crate::memory::copy). It drops damaged packets, and counts them at their port.
pub trait Queue {
    /// Gives the burst size and the loss behaviour of this route.
    fn route_limits(&mut self, route: &mut Route) -> RouteLimits;

    /// Takes a whole burst or none of it. The payload has been read when this returns, unless
    /// the queue has [`Self::tx_counts`].
    fn transmit(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError>;

    /// As [`Self::transmit`], for one packet of RC on a route that loses none. It may refuse any, and
    /// need not give the reason or arrange for a wake-up, since the caller then tries the other.
    #[inline(always)]
    fn transmit_at_once(&mut self, route: &mut Route, header: &Header, payload: Memory) -> bool {
        !self.route_limits(route).lossy && self.transmit(route, header, &[payload]).is_ok()
    }

    /// As [`Self::transmit`], for one packet that is to fail its receiver's check of the ICRC. It
    /// is only lost where the device makes the ICRC.
    fn transmit_corrupt(
        &mut self,
        _route: &mut Route,
        _header: &Header,
        _payload: &[Memory],
    ) -> Result<(), TxError> {
        Ok(())
    }

    /// Says whether [`Self::transmit`] would be spared [`TxError::Unresolved`], and if not, starts
    /// to resolve the route as that would.
    fn is_resolved(&mut self, _route: &mut Route, _header: &Header) -> bool {
        true
    }

    /// Ends a batch of [`Self::transmit`] calls: whatever was held back now goes out.
    fn flush(&mut self);

    /// Hands a bounded batch of bursts to `deliver`, and says whether there were any.
    fn receive(&mut self, deliver: &mut impl FnMut(&Arrival)) -> bool;

    /// Asks to be woken, through a [`Poller`](crate::Poller), when something arrives or a busy
    /// route has room; or, with `false`, says that the caller polls. What came before the call
    /// wakes nobody, so the caller looks once more before it sleeps.
    fn arm(&mut self, wake: bool);

    /// The file descriptor that the queue registered under `token` is readable.
    fn woken(&mut self, token: u32);

    /// A queue that sends by DMA may keep the [registered](Memory::as_registered) pieces of a
    /// payload, and read them later. The requests of such a burst complete only once it is counted
    /// as completed here. That wakes an armed caller, as an arrival does.
    #[inline(always)]
    fn tx_counts(&mut self) -> TxCounts {
        TxCounts::default()
    }

    /// Notes all that has arrived by now.
    fn mark_backlog(&mut self) {}

    /// Whether [`Self::receive`] has yet to deliver some of what was last marked. A queue whose
    /// batch is all that it holds needs neither method.
    fn has_backlog(&self) -> bool {
        false
    }

    /// Gives access to the memory of the process that has the QP `peer`, if this route has any.
    #[inline]
    fn direct(&mut self, _route: &mut Route, _peer: Qpn) -> Option<&mut dyn Direct> {
        None
    }

    /// Tells what is known of the RC QP `peer`, whose answer on this route is overdue.
    fn inquire(&mut self, _route: &mut Route, _peer: Qpn) -> Inquiry {
        Inquiry::default()
    }

    /// Only a queue that has peers on this host has this.
    #[inline(always)]
    fn local_peers(&mut self) -> Option<&mut dyn LocalPeers> {
        None
    }

    /// When the caller is to receive and transmit again although nothing wakes it, on its
    /// monotonic clock. It holds until the next call that takes `&mut self`.
    fn deadline(&self) -> Option<Duration> {
        None
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RouteLimits {
    /// The most payload in one burst: a multiple of the route's MTU.
    pub burst: usize,
    /// Whether the medium loses packets, by chance or when the receiver falls behind.
    pub lossy: bool,
    /// The bytes that may wait for a receiver, if the medium drops what comes beyond them.
    pub receive_buffer: Option<usize>,
}

/// The bursts that a queue has taken, and those whose payload it has read. It reads them in order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TxCounts {
    pub submitted: u64,
    pub completed: u64,
}

/// Why a burst was not sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TxError {
    /// There is no room now.
    Busy,
    /// The driver is still resolving the route, and will have the caller try again. No datagram is
    /// dropped for this, however long it takes.
    Unresolved,
    /// The port's rate lets nothing go before the queue's deadline. No datagram is dropped for this
    /// either.
    Paced,
    /// Nothing lies at the other end. The burst counts as lost.
    NoRoute,
    /// The payload could not be read.
    Fault,
}

impl From<Fault> for TxError {
    fn from(_: Fault) -> Self {
        Self::Fault
    }
}

/// A burst that has arrived. Only `payload` may still be changed by someone else.
#[derive(Debug, Clone, Copy)]
pub struct Arrival<'a> {
    /// The port that it came in by. Shared memory has no wire, and leaves this out for a unicast
    /// packet: that is at whichever port has its destination address.
    pub port: Option<DevicePort>,
    pub path: &'a Path,
    pub header: &'a Header,
    pub payload: &'a [Memory<'a>],
    /// The payload of the burst's first packet, in bytes.
    pub segment: usize,
    /// The sending queue pair, if the medium knows it.
    pub source: Option<Qpn>,
    /// Where a receipt for it can be left, if anywhere.
    pub receipts: Option<&'a dyn ReceiptBook>,
}

impl Arrival<'_> {
    /// Shared memory has no ICRC. There a corrupt packet comes from and goes to this number, which
    /// no QP of a program has, so that sound packets pay for no check.
    pub const CORRUPT: Qpn = Qpn::new(0);

    pub fn is_corrupt(&self) -> bool {
        self.source == Some(Self::CORRUPT) && self.header.destination == Self::CORRUPT
    }
}

/// The earlier of two deadlines.
#[inline(always)]
pub fn earlier(one: Option<Duration>, other: Option<Duration>) -> Option<Duration> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        _ => one.or(other),
    }
}
