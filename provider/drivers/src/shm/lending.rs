//! What one side of a link has opened to the other: the payloads that it has lent, and its grants.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use uhca_pages::link::{ControlBlock, GRANTS, Ring, SLOTS, Side};
use uhca_pages::shared::Page;
use uhca_wire::Qpn;

use super::cma::{Cma, wait_for_accessor};
use super::grants::{self, GrantName, GrantWords};
use super::ring::{self, Cursor};
use uhca_hal::Memory;
use uhca_hal::direct::{Grant, Scope};
use uhca_hal::memory::pin::{self, Exposure};
use uhca_sys::heap::{self, OutOfMemory};

#[derive(Debug)]
pub struct Lent {
    /// The ring's cursor at its slot.
    pub at: Cursor,
    pub qp: Qpn,
    pub key: u32,
    pub address: usize,
    pub len: usize,
}

struct Exports {
    /// This has room for a loan in every slot, so that nothing is allocated under the lock.
    loans: VecDeque<Lent>,
    /// This side's own copy of its grants, since the peer can write to the page. Each gets the next
    /// `serial` as its validity word.
    grants: [Option<GrantWords>; GRANTS],
    serial: u64,
}

/// The loans and grants of one side of a link. They have a lock of their own, since any thread may
/// unmap memory that is lent or granted.
pub struct Lending {
    page: Arc<Page>,
    side: Side,
    exports: Mutex<Exports>,
}

impl Lending {
    pub fn new(page: Arc<Page>, side: Side) -> Result<Self, OutOfMemory> {
        let mut loans = VecDeque::new();
        heap::grow(|| loans.try_reserve_exact(SLOTS))?;
        Ok(Self {
            page,
            side,
            exports: Mutex::new(Exports { loans, grants: [None; _], serial: 0 }),
        })
    }

    fn ring(&self) -> Ring<'_> {
        Ring::new(&self.page, self.side)
    }

    /// The exports, without the loans whose slots have been read.
    fn exports(&self) -> MutexGuard<'_, Exports> {
        let mut exports = self.exports.lock().unwrap_or_else(PoisonError::into_inner);
        let consumed = Cursor::consumed(&self.ring());
        while exports.loans.front().is_some_and(|loan| consumed.is_past(loan.at)) {
            exports.loans.pop_front();
        }
        exports
    }

    /// Notes a loan whose slot is not yet published. If the payload has just been moved, the peer
    /// finds the loan closed, and asks for the burst again.
    pub fn lend(&self, loan: Lent, payload: Memory) {
        let validity = ring::validity(&self.ring(), loan.at);
        if pin::while_in_place(&[payload], || self.exports().loans.push_back(loan)).is_none() {
            validity.store(0, Relaxed);
        }
    }

    /// Does half of the copying for a peer that is fetching a loan, and says whether it did. With
    /// no loans left it returns `None`.
    pub fn help(&self, cma: &Cma) -> Option<bool> {
        let exports = self.exports();
        exports.loans.front()?;
        let Some([word, source, target, len]) = cma.offered_copy() else { return Some(false) };
        let holds = |loan: &Lent| {
            Memory::readable(loan.address, loan.len)
                .get((source as usize).checked_sub(loan.address)?, len as usize)
        };
        let source = exports.loans.iter().find_map(holds);
        Some(source.map(|source| cma.do_shared_copy(word, source, target)).is_some())
    }

    /// Without CMA, only memory that the peer can map is worth granting.
    pub fn grant(&self, name: GrantName, grant: &Grant, has_cma: bool) {
        pin::while_exposing(grant.memory, |shared| {
            if has_cma || shared.is_some() {
                self.publish(name.index(), grants::encode(name, grant, shared));
            }
        });
    }

    fn publish(&self, index: usize, fields: GrantWords) {
        let mut exports = self.exports();
        if exports.grants[index] == Some(fields) {
            return;
        }
        let words = ControlBlock::new(&self.page, self.side).grant(index);
        // An access under the grant that is replaced would be missed by a later revocation.
        if exports.grants[index].replace(fields).is_some() {
            words[0].store(0, Relaxed);
            wait_for_accessor(ControlBlock::new(&self.page, self.side.other()));
        }
        words[1..].iter().zip(fields).for_each(|(word, value)| word.store(value, Release));
        exports.serial += 1;
        words[0].store(exports.serial, Release);
    }

    /// Revokes the loans and grants in `scope`, or all of them for `None`.
    pub fn revoke_scope(&self, scope: Option<Scope>) {
        self.close(|qp, key, _| scope.is_none_or(|scope| scope.covers(qp, key)));
    }

    /// Closes what `covers` names by QP, key and addresses, and waits until the peer has let go.
    fn close(&self, covers: impl Fn(Qpn, u32, Range<usize>) -> bool) {
        let mut exports = self.exports();
        let mut any = false;
        exports.loans.retain(|loan| {
            let goes = covers(loan.qp, loan.key, loan.address..loan.address + loan.len);
            if goes {
                ring::validity(&self.ring(), loan.at).store(0, Relaxed);
            }
            any |= goes;
            !goes
        });
        let is_covered = |words: &mut GrantWords| {
            let (owner, key, addresses) = grants::subject(words);
            covers(owner, key, addresses)
        };
        for (index, grant) in exports.grants.iter_mut().enumerate() {
            if grant.take_if(is_covered).is_some() {
                ControlBlock::new(&self.page, self.side).grant(index)[0].store(0, Relaxed);
                any = true;
            }
        }
        if any {
            wait_for_accessor(ControlBlock::new(&self.page, self.side.other()));
        }
    }
}

impl Exposure for Lending {
    fn revoke(&self, changed: &Range<usize>) {
        self.close(|_, _, open| open.start < changed.end && changed.start < open.end);
    }
}
