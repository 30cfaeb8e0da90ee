//! What an injected fault does in each state.

use std::time::Duration;

use uhca_control::cm::{CmEventKind as Kind, ConnParam};
use uhca_control::object_fault::AttemptFault;
use uhca_wire::cm::{self, Rej};

use super::{Effect, IbCmId, State};

impl IbCmId {
    /// Ends an attempt whose REQ, SIDR_REQ or REP has not left.
    pub fn fail_attempt(&mut self, fault: AttemptFault, now: Duration) {
        let is_sidr = self.state == State::SidrSent;
        if self.state == State::RepSent {
            // The peer would otherwise ask again, and the attempt would not have failed for it.
            let reason = match fault {
                AttemptFault::Reject(reason) => reason,
                AttemptFault::Timeout => cm::REJECT_TIMEOUT,
            };
            let _ = self.reject(reason, Vec::new(), now);
        } else {
            self.enter(State::Closed);
        }
        match fault {
            AttemptFault::Timeout => self.emit_event(Kind::Unreachable, -libc::ETIMEDOUT),
            AttemptFault::Reject(_) if is_sidr => {
                self.emit_event(Kind::Unreachable, cm::SIDR_REJECTED.into())
            }
            AttemptFault::Reject(reason) => {
                let param = ConnParam { private: vec![0; Rej::PRIVATE_LEN], ..Default::default() };
                self.effects.push(Effect::Event(Kind::Rejected, reason.into(), param, None));
            }
        }
    }

    /// Sends a DREQ, and tells the program at once, as if the peer had sent one.
    pub fn cut(&mut self, now: Duration) {
        self.disconnect(now);
        self.emit_disconnected(0);
    }
}
