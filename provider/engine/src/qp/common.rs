//! The state that the queue pairs of one engine share.

use uhca_wire::Qpn;

use crate::congestion::Windows;
use crate::keys::KeyChecker;
use crate::staging::Staging;
use crate::timers::Timers;

pub(crate) struct Common {
    pub checker: KeyChecker,
    pub timers: Timers,
    pub windows: Windows,
    /// The QPs whose loans and grants are to be revoked.
    pub revocations: Vec<Qpn>,
    /// The QPs that have failed, and whose flush needs the queue.
    pub failed: Vec<Qpn>,
    /// The QPs whose receive completions wait for an ACK to leave.
    pub withholding: Vec<Qpn>,
    /// The QPs with a burst whose payload the queue has yet to read.
    pub pending_tx: Vec<Qpn>,
    /// The QPs that keep an ACK for the next round of turns.
    pub delayed: Vec<Qpn>,
    /// Whether a responder may delay its ACK in this round.
    pub may_delay: bool,
    /// The QPs with reads or writes that may be waiting for more to be posted.
    pub batching: Vec<Qpn>,
    /// Whether the next round of turns follows a post.
    pub is_posting: bool,
    pub staging: Staging,
}
