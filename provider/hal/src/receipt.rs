//! What a responder leaves behind for its requester, before its program can see a message.
//!
//! An adapter acknowledges a message whatever becomes of the process that it was for. Here that
//! process sends the ACK itself, and it may be stopped or killed first.

use uhca_wire::{Psn, Qpn};

use crate::Route;

/// How far an RC responder has come.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Receipt {
    /// The requester may take this as an ACK at any time.
    pub acknowledged: Option<Psn>,
    /// This ACK holds only once the responder's process has ended. It is for a write that is about
    /// to land: a real ACK would let the requester run ahead of the data.
    pub acknowledged_on_exit: Option<Psn>,
    /// Whether a response or a NAK is on its way.
    pub is_answering: bool,
}

/// Takes the receipt for a burst that is being delivered.
pub trait ReceiptBook: std::fmt::Debug {
    /// `route` leads back to `requester`. Returns whether the requester can read the receipt by
    /// itself, so that the ACK need not go before the completion.
    fn leave(&self, route: &Route, requester: Qpn, receipt: Receipt) -> bool;
}

/// What a queue knows of a responder that has not answered.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Inquiry {
    /// The last packet that its receipt acknowledges.
    pub acknowledged: Option<Psn>,
    pub responder: Responder,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Responder {
    /// What was sent may have been lost or dropped.
    #[default]
    Silent,
    /// Nothing can reach it, as when its process has ended.
    Gone,
    /// Its process is alive, and has yet to come to the last request.
    Behind,
    /// It has taken the last request, and had an answer to send.
    Answering,
}
