//! What one side of a link has opened to the other: the payloads that it has lent, and its grants.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use uhca_pages::directory::Directory;
use uhca_pages::link::{ControlBlock, GRANTS, Ring, SLOTS, Side};
use uhca_pages::shared::Page;
use uhca_wire::Qpn;

use super::cma::{Cma, wait_for_accessor};
use super::gather::Gather;
use super::ring::{self, Cursor};
use uhca_hal::direct::{Batch, Grant, Scope};
use uhca_hal::memory::pin::{self, Exposure};
use uhca_hal::{Memory, Route, memory};
use uhca_sys::heap::{self, OutOfMemory};

const READABLE: u64 = 1 << 32;
const WRITABLE: u64 = 1 << 33;
const PKEY_SHIFT: u32 = 48;

/// Where a grant holds. Its user cannot see the owner's port, so on Ethernet both must be on one.
/// On InfiniBand it holds between two LIDs until the directory's generation moves, as it does
/// with every change to the subnet. The next request then goes as packets, and renews the grant.
#[derive(Debug, Clone, Copy)]
pub struct GrantScope(u64);

impl GrantScope {
    pub fn of_owner(route: &Route, directory: Directory) -> Option<Self> {
        Self::new(route, directory, |slid, dlid| slid << 16 | dlid)
    }

    #[inline]
    pub fn of_user(route: &Route, directory: Directory) -> Option<Self> {
        Self::new(route, directory, |slid, dlid| dlid << 16 | slid)
    }

    #[inline]
    fn new(route: &Route, directory: Directory, ends: impl Fn(u64, u64) -> u64) -> Option<Self> {
        let Some(lrh) = route.path.lrh else { return Some(Self(route.port.id().to_word())) };
        // The generation is read first, so that the state that is checked next is no older.
        let generation = directory.generation();
        let scope = Self(1 << 63 | generation << 32 | ends(lrh.slid.into(), lrh.dlid.into()));
        (!route.is_stale() && route.reaches()).then_some(scope)
    }
}

#[derive(Debug)]
pub struct Lent {
    /// The ring's cursor at its slot.
    pub at: Cursor,
    pub qp: Qpn,
    pub key: u32,
    pub address: usize,
    pub len: usize,
}

/// A grant's words after its validity word: key and owner's QP, P_Key, rights and peer's QP, scope,
/// iova, address and length.
type GrantWords = [u64; 6];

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

fn name(owner: Qpn, key: u32) -> (u64, usize) {
    (u64::from(owner.get()) << 32 | u64::from(key), (owner.get() ^ key >> 8) as usize % GRANTS)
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

    pub fn grant(&self, route: &Route, scope: GrantScope, peer: Qpn, grant: &Grant) {
        let (name, index) = name(route.source, grant.key);
        let rights =
            if grant.readable { READABLE } else { 0 } | if grant.writable { WRITABLE } else { 0 };
        let address = grant.memory.address() as u64;
        let len = grant.memory.len() as u64;
        let pkey_and_peer = u64::from(route.port_cache.pkey) << PKEY_SHIFT | u64::from(peer.get());
        let fields = [name, rights | pkey_and_peer, scope.0, grant.iova, address, len];
        pin::while_in_place(&[grant.memory], || self.publish(index, fields));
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
        let is_covered = |&mut [name, .., address, len]: &mut GrantWords| {
            let addresses = address as usize..(address + len) as usize;
            covers(Qpn::new((name >> 32) as u32), name as u32, addresses)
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

/// Does the first transfers of a batch, as far as one of the peer's grants covers them, and says how many.
pub fn use_grant(cma: &Cma, route: &Route, scope: GrantScope, peer: Qpn, batch: &Batch) -> usize {
    let (wanted, index) = name(peer, batch.rkey);
    let words = cma.theirs.grant(index);
    // The validity word is read again after the others, which shows that they belong together.
    let [validity, name, rights, place, iova, address, len] =
        std::array::from_fn(|at| words[at].load(Acquire));
    let is_granted = validity != 0
        && (name, rights as u32, place) == (wanted, route.source.get(), scope.0)
        && route.port_cache.admits((rights >> PKEY_SHIFT) as u16)
        && rights & if batch.write { WRITABLE } else { READABLE } != 0;
    if !is_granted {
        return 0;
    }
    let mut scratch = [0; Gather::LONGEST_GAP];
    let mut gather = Gather::new((!batch.write).then(|| Memory::of_mut(&mut scratch)));
    for transfer in batch.transfers {
        let size = memory::total(&transfer.local) as u64;
        let is_inside = |offset: &u64| offset.checked_add(size).is_some_and(|end| end <= len);
        let offset = transfer.address.checked_sub(iova).filter(is_inside);
        if !offset.is_some_and(|offset| gather.add(address.wrapping_add(offset), &transfer.local)) {
            break;
        }
    }
    let Gather { ranges, local, .. } = &gather;
    let access = || cma.access_ranges((&words[0], validity), batch.write, ranges, local);
    if ranges.is_empty() {
        return 0;
    }
    gather.transfers_within(pin::while_in_place(local, access).unwrap_or(0))
}
