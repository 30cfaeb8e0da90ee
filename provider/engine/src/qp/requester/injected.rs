//! Requests that are made to fail.
//!
//! Such a WQE starts with its `failure` set, so it is never sent. But one that the peer is to
//! refuse is spoiled and sent after all, so that the peer's QP fails as well, wherever it is.

use smallvec::smallvec;
use uhca_wire::Extra;

use super::{Requester, Wqe};
use crate::{Data, Opcode, Remote, Status};

/// No responder takes this, since the address is not aligned.
const INVALID: Opcode = Opcode::AtomicWrite(Remote { address: 1, rkey: 0 });

impl Requester {
    /// Spoils the WQE that has just started, if the peer is to refuse it. Returns whether it is.
    #[cold]
    pub(super) fn spoil_for_peer(&mut self) -> bool {
        let wqe = &mut self.sq[self.cursor];
        let is_unsent = self.sent <= wqe.start;
        match wqe.failure.filter(|_| is_unsent) {
            Some(Status::RemoteAccess) if wqe.spoil_key() => {}
            Some(Status::RemoteAccess | Status::RemoteInvalidRequest | Status::RemoteOperation) => {
                wqe.request.opcode = INVALID;
                wqe.request.data = Data::Inline(smallvec![0; 8]);
                wqe.len = 8;
                wqe.end = wqe.start + 1;
                self.assigned = wqe.end;
            }
            _ => return false,
        }
        wqe.failure = None;
        true
    }

    /// The status for the oldest request. No packet makes a peer answer with each kind of NAK.
    pub(super) fn reported_status(&self, status: Status) -> Status {
        let injected = self.sq.front().and_then(|wqe| wqe.request.injected);
        injected.filter(|_| status == Status::RemoteInvalidRequest).unwrap_or(status)
    }
}

impl Wqe {
    /// Gives the request a key that the peer will refuse, if the peer would look at one.
    fn spoil_key(&mut self) -> bool {
        match &mut self.request.opcode {
            Opcode::Send(extra) => *extra = Extra::Invalidate(0),
            Opcode::Write { to, .. }
            | Opcode::Read(to)
            | Opcode::Atomic(to, _)
            | Opcode::AtomicWrite(to)
                if self.len > 0 =>
            {
                to.rkey ^= 0x80
            }
            Opcode::Flush { of, len: 1.., .. } => of.rkey ^= 0x80,
            _ => return false,
        }
        true
    }
}
