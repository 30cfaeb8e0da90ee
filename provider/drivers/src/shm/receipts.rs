//! The receipts that the reader of a ring leaves for its writer. The writer looks at them only when
//! an ACK is overdue, so leaving one costs no cache miss.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use uhca_pages::link::Ring;
use uhca_wire::{Psn, Qpn};

use uhca_hal::Route;
use uhca_hal::receipt::{Receipt, ReceiptBook};

const PRESENT: u64 = 1 << 24;
const IS_ANSWERING: u64 = 1 << 63;
/// For this many slots after a receipt was left, its ACK may still be owed, so no other QP takes
/// its place.
const RECENT: u64 = 256;

fn names(responder: Qpn, requester: Qpn) -> u64 {
    u64::from(responder.get()) << 32 | u64::from(requester.get())
}

#[inline]
fn pack(receipt: Receipt) -> u64 {
    let psn = |psn: Option<Psn>| psn.map_or(0, |psn| PRESENT | u64::from(psn.get()));
    let flag = if receipt.is_answering { IS_ANSWERING } else { 0 };
    flag | psn(receipt.acknowledged_on_exit) << 32 | psn(receipt.acknowledged)
}

fn unpack(word: u64) -> Receipt {
    let psn = |word: u64| (word & PRESENT != 0).then(|| Psn::new(word as u32));
    let is_answering = word & IS_ANSWERING != 0;
    Receipt { acknowledged: psn(word), acknowledged_on_exit: psn(word >> 32), is_answering }
}

/// The receipts of a ring, while its slot number `slot` is delivered. The first slot is number 1.
pub struct Receipts<'a> {
    pub ring: &'a Ring<'a>,
    pub slot: u64,
}

impl std::fmt::Debug for Receipts<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the receipts at slot {}", self.slot)
    }
}

impl ReceiptBook for Receipts<'_> {
    #[inline(always)]
    fn leave(&self, route: &Route, requester: Qpn, receipt: Receipt) -> bool {
        let [owner, content, slot] = self.ring.receipt(route.source.get());
        let names = names(route.source, requester);
        if owner.load(Relaxed) != names {
            let last = slot.load(Relaxed);
            if last != 0 && self.slot.wrapping_sub(last) < RECENT {
                return false;
            }
            slot.store(0, Release);
            owner.store(names, Release);
        }
        content.store(pack(receipt), Release);
        slot.store(self.slot, Release);
        true
    }
}

/// The last receipt that `responder` has left for `requester`, and the number of its slot.
pub fn find(ring: &Ring, responder: Qpn, requester: Qpn) -> Option<(Receipt, u64)> {
    let [owner, content, slot] = ring.receipt(responder.get());
    let is_ours = || owner.load(Acquire) == names(responder, requester);
    // The content is at least as new as the slot, and the owner is the same before and after.
    let found = is_ours().then(|| (slot.load(Acquire), content.load(Acquire)));
    found.filter(|_| is_ours()).map(|(slot, content)| (unpack(content), slot))
}
