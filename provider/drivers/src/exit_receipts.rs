//! Receipts for a peer on another machine. It can read none, but the daemon sends the pending ACKs of a
//! process that has ended.

use uhca_pages::pending_acks::PendingAck;
use uhca_wire::{Psn, QpType, Qpn};

use uhca_hal::Route;
use uhca_hal::receipt::{Receipt, ReceiptBook};

/// `route` leads back to `requester`.
pub fn pending_ack(route: &Route, requester: Qpn, psn: Psn) -> PendingAck {
    let lrh = route.path.lrh.unwrap_or_default();
    PendingAck {
        port: route.port.id(),
        lids: [lrh.slid, lrh.dlid],
        sl: lrh.sl,
        pkey: route.port_cache.pkey,
        sgid: route.path.sgid.0,
        dgid: route.path.dgid.0,
        destination: requester.get(),
        psn: psn.get(),
        is_xrc: route.qp_type == QpType::XrcRecv,
    }
}

#[derive(Debug)]
pub struct ExitReceipts;

impl ReceiptBook for ExitReceipts {
    fn leave(&self, route: &Route, requester: Qpn, receipt: Receipt) -> bool {
        let list = route.port.pending_acks();
        if let Some(psn) = receipt.acknowledged_on_exit {
            list.push(pending_ack(route, requester, psn));
        } else if let Some(index) = list.count().checked_sub(1) {
            // If the responder has not come as far as the last pending ACK, that write has failed,
            // and the ACK must not be sent.
            let last = list.get(index);
            let is_ahead = |done| Psn::new(last.psn).since(done) > 0;
            if last == pending_ack(route, requester, Psn::new(last.psn))
                && receipt.acknowledged.is_some_and(is_ahead)
            {
                list.truncate(index);
            }
        }
        false
    }
}
