//! What a queue adds when its peers are processes on this host.

use crate::direct::Scope;

pub trait LocalPeers {
    /// Closes loans and grants. No access follows, so this waits for a copy that has begun.
    fn revoke(&mut self, scope: Scope);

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
