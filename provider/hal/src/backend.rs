//! What the transport engine needs of a device.

use std::time::Duration;

use uhca_wire::{Header, Path, Qpn};

use crate::direct::{Direct, Scope};
use crate::receipt::{Inquiry, ReceiptBook};
use crate::{Fault, Memory, Route};

/// Moves packets between queue pairs. It may lose, duplicate and reorder them.
///
/// The unit is a *burst*: consecutive packets of one message under one header, as
/// [`Header::part`] describes them. A back end whose medium carries single packets cuts a burst up
/// at the route's MTU, and may join what it receives. No method blocks.
pub trait Backend {
    /// How packets travel on this route.
    fn profile(&mut self, route: &mut Route) -> Profile;

    /// Takes a whole burst or none of it. The payload has been read when this returns.
    fn transmit(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), Refusal>;

    /// Ends a batch of [`Self::transmit`] calls: whatever was held back now goes out.
    fn flush(&mut self);

    /// Hands a bounded batch of bursts to `deliver`, and says whether there were any.
    fn receive(&mut self, deliver: &mut impl FnMut(&Arrival)) -> bool;

    /// Asks to be woken, through a [`Poller`](crate::Poller), when something arrives or a busy
    /// route has room; or, with `false`, says that the caller polls. What came before the call
    /// wakes nobody, so the caller looks once more before it sleeps.
    fn arm(&mut self, wake: bool);

    /// The file descriptor that the back end registered under `token` is readable.
    fn woken(&mut self, token: u32);

    /// Access to the memory of the process that has the QP `peer`, if there is any on this route.
    #[inline]
    fn direct(&mut self, _route: &mut Route, _peer: Qpn) -> Option<&mut dyn Direct> {
        None
    }

    /// What is known of the RC QP `peer`, whose answer on this route is overdue.
    fn inquire(&mut self, _route: &mut Route, _peer: Qpn) -> Inquiry {
        Inquiry::default()
    }

    /// Closes what was lent or granted. It may wait for a peer to finish a copy that has begun.
    fn retract(&mut self, _scope: Scope) {}

    /// Whether a peer is likely to need this side within microseconds, so that sleeping is unwise.
    fn expects_work(&mut self) -> bool {
        false
    }

    /// The caller has polled in vain for a while. A back end that can wakes peers that sit on
    /// its packets, and says whether a peer may be waiting for the caller's CPU.
    fn prod(&mut self) -> bool {
        false
    }

    /// When the caller is to receive and transmit again although nothing wakes it, on its
    /// monotonic clock. It holds until the next call that takes `&mut self`.
    fn deadline(&self) -> Option<Duration> {
        None
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Profile {
    /// The most payload in one burst: a multiple of the route's MTU.
    pub burst: usize,
    /// Whether the medium loses packets, by chance or when the receiver falls behind.
    pub lossy: bool,
    /// The bytes that may wait for a receiver, if the medium drops what comes beyond them.
    pub receive_buffer: Option<usize>,
}

/// Why a burst was not sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// There is no room now.
    Busy,
    /// Nothing lies at the other end. The burst counts as lost.
    NoRoute,
    /// The payload could not be read.
    Fault,
}

impl From<Fault> for Refusal {
    fn from(_: Fault) -> Self {
        Self::Fault
    }
}

/// A burst that has arrived. Only `payload` may still be changed by someone else.
#[derive(Debug, Clone, Copy)]
pub struct Arrival<'a> {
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

/// The earlier of two deadlines.
#[inline(always)]
pub fn earlier(one: Option<Duration>, other: Option<Duration>) -> Option<Duration> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        _ => one.or(other),
    }
}
