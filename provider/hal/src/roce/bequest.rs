//! Receipts on the wire. A peer there can read none, but the daemon sends what is bequeathed.

use uhca_control::bequests::Bequest;
use uhca_wire::{Psn, Qpn};

use crate::Route;
use crate::receipt::{Receipt, ReceiptBook};

#[derive(Debug)]
pub struct Testament;

impl ReceiptBook for Testament {
    fn leave(&self, route: &Route, requester: Qpn, receipt: Receipt) -> bool {
        let (list, destination) = (route.port.bequests(), requester.get());
        if let Some(psn) = receipt.bequeathed {
            let (sgid, dgid) = (route.path.sgid.0, route.path.dgid.0);
            let ifindex = route.port.ifindex();
            list.push(Bequest { ifindex, sgid, dgid, destination, psn: psn.get() });
        } else if let Some(index) = list.count().checked_sub(1) {
            // The write that was last bequeathed has failed if the responder has not come so far.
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
