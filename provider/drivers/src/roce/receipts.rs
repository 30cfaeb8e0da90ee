//! Receipts on the wire. A peer there can read none, but the daemon sends the pending ACKs of a
//! process that has ended.

use uhca_pages::pending_acks::PendingAck;
use uhca_wire::{Psn, Qpn};

use uhca_hal::Route;
use uhca_hal::receipt::{Receipt, ReceiptBook};

#[derive(Debug)]
pub struct WireReceipts;

impl ReceiptBook for WireReceipts {
    fn leave(&self, route: &Route, requester: Qpn, receipt: Receipt) -> bool {
        let list = route.port.pending_acks();
        let destination = requester.get();
        if let Some(psn) = receipt.acknowledged_on_exit {
            let sgid = route.path.sgid.0;
            let dgid = route.path.dgid.0;
            let ifindex = route.port.ifindex();
            list.push(PendingAck { ifindex, sgid, dgid, destination, psn: psn.get() });
        } else if let Some(index) = list.count().checked_sub(1) {
            // If the responder has not come as far as the last pending ACK, that write has failed,
            // and the ACK must not be sent.
            let last = list.get(index);
            let is_ahead = |done| Psn::new(last.psn).since(done) > 0;
            if (last.destination, last.dgid) == (destination, route.path.dgid.0)
                && receipt.acknowledged.is_some_and(is_ahead)
            {
                list.truncate(index);
            }
        }
        false
    }
}
