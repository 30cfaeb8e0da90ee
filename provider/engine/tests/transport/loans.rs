//! A queue pair that fails while its peer may still be reading its memory.

use uhca_engine::qp::{Mask, State};
use uhca_engine::{Caller, Status};
use uhca_hal::direct::{Batch, Direct, Grant, LEAST_LOAN, MappedRequest, Scope};
use uhca_hal::receipt::ReceiptBook;
use uhca_hal::{Arrival, LocalPeers, Memory, Queue, Route, RouteLimits, TxError};
use uhca_wire::{Header, QpType, Qpn};

use crate::pair::{Pair, SEND};

/// A medium whose peer takes loans and never answers.
#[derive(Default)]
struct Silent {
    holds_loan: bool,
}

impl Queue for Silent {
    fn route_limits(&mut self, _: &mut Route) -> RouteLimits {
        RouteLimits { burst: LEAST_LOAN, lossy: false, receive_buffer: None }
    }

    fn transmit(&mut self, _: &mut Route, _: &Header, _: &[Memory]) -> Result<(), TxError> {
        Ok(())
    }

    fn flush(&mut self) {}

    fn receive(&mut self, _: &mut impl FnMut(&Arrival)) -> bool {
        false
    }

    fn arm(&mut self, _: bool) {}

    fn woken(&mut self, _: u32) {}

    fn direct(&mut self, _: &mut Route, _: Qpn) -> Option<&mut dyn Direct> {
        Some(self)
    }

    fn local_peers(&mut self) -> Option<&mut dyn LocalPeers> {
        Some(self)
    }
}

impl LocalPeers for Silent {
    fn revoke(&mut self, _: Scope) {
        self.holds_loan = false;
    }

    fn with_receipts(&mut self, _: &mut Route, _: Qpn, _: &mut dyn FnMut(&dyn ReceiptBook)) {}

    fn expects_work(&self) -> bool {
        false
    }

    fn kick(&mut self) -> bool {
        false
    }

    fn count(&self) -> usize {
        1
    }

    fn has_departed(&self) -> bool {
        false
    }

    fn forget_departed(&mut self) {}
}

impl Direct for Silent {
    fn has_cma(&mut self) -> bool {
        true
    }

    fn access_mapped(&mut self, _: &Route, _: Qpn, _: &MappedRequest) -> bool {
        false
    }

    fn lend(&mut self, _: &mut Route, _: &Header, _: Memory, _: u32) -> Result<(), TxError> {
        self.holds_loan = true;
        Ok(())
    }

    fn grant(&mut self, _: &Route, _: Qpn, _: &Grant) {}

    fn access(&mut self, _: &Route, _: Qpn, _: &Batch) -> usize {
        0
    }
}

#[test]
fn a_request_posted_after_the_failure_completes_nothing_before_the_loan_is_back() {
    for cause in [Status::RetryExceeded, Status::Flushed] {
        let Pair { wire, mut a, .. } = Pair::of(QpType::Rc);
        let mut medium = Silent::default();
        a.post(1, SEND, &[a.sge(0, LEAST_LOAN)]);
        while a.state() != State::Error {
            a.engine.transmit(Caller::Leaving, &mut medium);
            if cause == Status::Flushed {
                a.modify(State::Error, Mask::empty()).unwrap();
            } else {
                wire.advance(a.engine.deadline().unwrap());
                a.engine.expire(&mut medium);
            }
        }
        a.post_recv(3, &[]);
        a.post(2, SEND, &[]);
        assert_eq!((medium.holds_loan, a.outcomes()), (true, vec![]));

        a.engine.transmit(Caller::Leaving, &mut medium);
        let flushed = vec![(1, cause), (2, Status::Flushed), (3, Status::Flushed)];
        assert_eq!((medium.holds_loan, a.outcomes()), (false, flushed));
    }
}
