//! What a queue adds when its peers are processes on this host.

use uhca_wire::Qpn;

use crate::Route;
use crate::direct::Scope;
use crate::receipt::ReceiptBook;

pub trait LocalPeers {
    /// Closes loans and grants. No access follows, so this waits for a copy that has begun.
    fn revoke(&mut self, scope: Scope);

    /// Lets a responder leave a receipt for the QP `peer` although no burst is being delivered.
    fn with_receipts(
        &mut self,
        route: &mut Route,
        peer: Qpn,
        leave: &mut dyn FnMut(&dyn ReceiptBook),
    );

    /// Whether a peer is likely to need this side within microseconds, so that sleeping is unwise.
    fn expects_work(&self) -> bool;

    /// Wakes the peers that have left packets unread, after the caller has polled in vain for a
    /// while. Returns whether a peer may be waiting for the caller's CPU.
    fn kick(&mut self) -> bool;

    /// The number of peers that each call of `receive` looks at.
    fn count(&self) -> usize;

    /// Whether a peer has gone and left nothing to read. The caller then inquires after its
    /// receipts, and calls [`Self::forget_departed`].
    fn has_departed(&self) -> bool;

    fn forget_departed(&mut self);
}
