//! What one side of a link has opened to the other: the payloads that it has lent, and its grants.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use uhca_control::directory::Directory;
use uhca_control::link::{Desk, GRANTS, Ring, SLOTS, Side};
use uhca_ipc::shared::Page;
use uhca_wire::{Qpn, Reth};

use super::reach::{Reach, wait_out};
use super::ring::{self, Cursor};
use crate::direct::{Grant, Scope};
use crate::heap::{self, OutOfMemory};
use crate::memory::pin::{self, Exposure};
use crate::{Memory, Route};

const READABLE: u64 = 1 << 32;
const WRITABLE: u64 = 1 << 33;
const PKEY_SHIFT: u32 = 48;

/// Where a grant holds. Its user cannot see the owner's port, so on Ethernet both must be on one.
/// On InfiniBand it holds between two LIDs until the directory's generation moves, as it does
/// with every change to the subnet. The next request then goes as packets, and renews the grant.
#[derive(Debug, Clone, Copy)]
pub struct Site(u64);

impl Site {
    pub fn of_owner(route: &Route, directory: Directory) -> Option<Self> {
        Self::new(route, directory, |slid, dlid| slid << 16 | dlid)
    }

    #[inline]
    pub fn of_user(route: &Route, directory: Directory) -> Option<Self> {
        Self::new(route, directory, |slid, dlid| dlid << 16 | slid)
    }

    #[inline]
    fn new(route: &Route, directory: Directory, ends: impl Fn(u64, u64) -> u64) -> Option<Self> {
        let Some(lrh) = route.path.lrh else { return Some(Self(route.port.identity())) };
        // Read first, so that what is checked next is no older.
        let generation = directory.generation();
        let site = Self(1 << 63 | generation << 32 | ends(lrh.slid.into(), lrh.dlid.into()));
        (!route.is_stale() && route.reaches()).then_some(site)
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

/// A grant's words after its permit: key and owner's QP, P_Key, rights and peer's QP, site, iova,
/// address and length.
type Terms = [u64; 6];

struct Books {
    /// It has room for a loan in every slot, so that nothing is allocated under the lock.
    loans: VecDeque<Lent>,
    /// This side's own copy of its grants, with the permit's value for the next.
    grants: [Option<Terms>; GRANTS],
    serial: u64,
}

/// It has a lock of its own, since any thread may unmap memory that is lent or granted.
pub struct Lending {
    page: Arc<Page>,
    side: Side,
    books: Mutex<Books>,
}

fn name(owner: Qpn, key: u32) -> (u64, usize) {
    (u64::from(owner.get()) << 32 | u64::from(key), (owner.get() ^ key >> 8) as usize % GRANTS)
}

impl Lending {
    pub fn new(page: Arc<Page>, side: Side) -> Result<Self, OutOfMemory> {
        let mut loans = VecDeque::new();
        heap::grow(|| loans.try_reserve_exact(SLOTS))?;
        Ok(Self { page, side, books: Mutex::new(Books { loans, grants: [None; _], serial: 0 }) })
    }

    fn ring(&self) -> Ring<'_> {
        Ring::new(&self.page, self.side)
    }

    /// The books, without the loans whose slots have been read.
    fn books(&self) -> MutexGuard<'_, Books> {
        let mut books = self.books.lock().unwrap_or_else(PoisonError::into_inner);
        let consumed = Cursor::consumed(&self.ring());
        while books.loans.front().is_some_and(|loan| consumed.is_past(loan.at)) {
            books.loans.pop_front();
        }
        books
    }

    /// Notes a loan whose slot is not yet published. If the payload has just been moved, the peer
    /// finds the loan closed, and asks for the burst again.
    pub fn lend(&self, loan: Lent, payload: Memory) {
        let permit = ring::permit(&self.ring(), loan.at);
        if pin::while_in_place(&[payload], || self.books().loans.push_back(loan)).is_none() {
            permit.store(0, Relaxed);
        }
    }

    /// Does half of the copying for a peer that is fetching a loan, and says whether it did. With
    /// no loans left it returns `None`.
    pub fn help(&self, reach: &Reach) -> Option<bool> {
        let books = self.books();
        books.loans.front()?;
        let Some([word, source, target, len]) = reach.offered_job() else { return Some(false) };
        let holds = |loan: &Lent| {
            Memory::readable(loan.address, loan.len)
                .get((source as usize).checked_sub(loan.address)?, len as usize)
        };
        let source = books.loans.iter().find_map(holds);
        Some(source.map(|source| reach.do_job(word, source, target)).is_some())
    }

    pub fn grant(&self, route: &Route, site: Site, peer: Qpn, grant: &Grant) {
        let (name, index) = name(route.source, grant.key);
        let rights =
            if grant.readable { READABLE } else { 0 } | if grant.writable { WRITABLE } else { 0 };
        let (address, len) = (grant.memory.address() as u64, grant.memory.len() as u64);
        let parties = u64::from(route.seat.pkey) << PKEY_SHIFT | u64::from(peer.get());
        let terms = [name, rights | parties, site.0, grant.iova, address, len];
        pin::while_in_place(&[grant.memory], || self.publish(index, terms));
    }

    fn publish(&self, index: usize, terms: Terms) {
        let mut books = self.books();
        if books.grants[index] == Some(terms) {
            return;
        }
        let words = Desk::new(&self.page, self.side).grant(index);
        // An access under the grant that is replaced would be missed by a later retraction.
        if books.grants[index].replace(terms).is_some() {
            words[0].store(0, Relaxed);
            wait_out(Desk::new(&self.page, self.side.other()));
        }
        words[1..].iter().zip(terms).for_each(|(word, value)| word.store(value, Release));
        books.serial += 1;
        words[0].store(books.serial, Release);
    }

    /// With no scope, everything.
    pub fn retract(&self, scope: Option<Scope>) {
        self.close(|qp, key, _| scope.is_none_or(|scope| scope.covers(qp, key)));
    }

    /// Closes what `covers` names by QP, key and addresses, and waits until the peer has let go.
    fn close(&self, covers: impl Fn(Qpn, u32, Range<usize>) -> bool) {
        let mut books = self.books();
        let mut any = false;
        books.loans.retain(|loan| {
            let goes = covers(loan.qp, loan.key, loan.address..loan.address + loan.len);
            if goes {
                ring::permit(&self.ring(), loan.at).store(0, Relaxed);
            }
            any |= goes;
            !goes
        });
        let is_covered = |&mut [name, .., address, len]: &mut Terms| {
            let addresses = address as usize..(address + len) as usize;
            covers(Qpn::new((name >> 32) as u32), name as u32, addresses)
        };
        for (index, grant) in books.grants.iter_mut().enumerate() {
            if grant.take_if(is_covered).is_some() {
                Desk::new(&self.page, self.side).grant(index)[0].store(0, Relaxed);
                any = true;
            }
        }
        if any {
            wait_out(Desk::new(&self.page, self.side.other()));
        }
    }
}

impl Exposure for Lending {
    fn revoke(&self, changed: &Range<usize>) {
        self.close(|_, _, open| open.start < changed.end && changed.start < open.end);
    }
}

/// Carries out a request under one of the peer's grants, if there is one that covers it.
pub fn use_grant(
    reach: &Reach,
    route: &Route,
    site: Site,
    peer: Qpn,
    reth: &Reth,
    write: bool,
    local: &[Memory],
) -> bool {
    let (wanted, index) = name(peer, reth.rkey);
    let words = reach.theirs.grant(index);
    // The permit is looked at again after these, which shows that they belong together.
    let [permit, name, rights, place, iova, address, len] =
        std::array::from_fn(|at| words[at].load(Acquire));
    let offset = reth.address.wrapping_sub(iova);
    let access = || reach.access((&words[0], permit), write, address.wrapping_add(offset), local);
    permit != 0
        && (name, rights as u32, place) == (wanted, route.source.get(), site.0)
        && route.seat.admits((rights >> PKEY_SHIFT) as u16)
        && rights & if write { WRITABLE } else { READABLE } != 0
        && reth.address >= iova
        && offset.checked_add(reth.len.into()).is_some_and(|end| end <= len)
        && pin::while_in_place(local, access) == Some(true)
}
