//! What one side of a link has opened to the other: the payloads that it has lent, and its grants.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use uhca_control::directory::Directory;
use uhca_control::link::{Desk, GRANTS, Ring};
use uhca_wire::{Qpn, Reth};

use super::reach::{Reach, wait_out};
use super::ring::{self, Cursor};
use crate::direct::{Grant, Scope};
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

#[derive(Debug, Default)]
pub struct Lending {
    pub loans: VecDeque<Lent>,
    /// This side's own copy of its grants, with the permit's value for the next.
    grants: Vec<Option<Terms>>,
    serial: u64,
}

fn name(owner: Qpn, key: u32) -> (u64, usize) {
    (u64::from(owner.get()) << 32 | u64::from(key), (owner.get() ^ key >> 8) as usize % GRANTS)
}

impl Lending {
    /// Forgets the loans whose slots have been read.
    pub fn settle(&mut self, ring: &Ring) {
        let consumed = Cursor::consumed(ring);
        while self.loans.front().is_some_and(|loan| consumed.is_past(loan.at)) {
            self.loans.pop_front();
        }
    }

    /// Does half of the copying for a peer that is fetching a loan.
    pub fn help(&self, reach: &Reach) -> bool {
        let Some([word, source, target, len]) = reach.offered_job() else { return false };
        let holds = |loan: &Lent| {
            Memory::readable(loan.address, loan.len)
                .get((source as usize).checked_sub(loan.address)?, len as usize)
        };
        self.loans.iter().find_map(holds).map(|source| reach.do_job(word, source, target)).is_some()
    }

    pub fn grant(
        &mut self,
        [own, theirs]: [Desk; 2],
        route: &Route,
        site: Site,
        peer: Qpn,
        grant: &Grant,
    ) {
        let (name, index) = name(route.source, grant.key);
        let rights =
            if grant.readable { READABLE } else { 0 } | if grant.writable { WRITABLE } else { 0 };
        let (address, len) = (grant.memory.address() as u64, grant.memory.len() as u64);
        let parties = u64::from(route.seat.pkey) << PKEY_SHIFT | u64::from(peer.get());
        let terms = [name, rights | parties, site.0, grant.iova, address, len];
        self.grants.resize(GRANTS, None);
        if self.grants[index] == Some(terms) {
            return;
        }
        let words = own.grant(index);
        // An access under the grant that is replaced would be missed by a later retraction.
        if self.grants[index].replace(terms).is_some() {
            words[0].store(0, Relaxed);
            wait_out(theirs);
        }
        words[1..].iter().zip(terms).for_each(|(word, value)| word.store(value, Release));
        self.serial += 1;
        words[0].store(self.serial, Release);
    }

    /// Closes what `covers` names, and waits until the peer has let go.
    pub fn retract(&mut self, ring: &Ring, [own, theirs]: [Desk; 2], scope: Option<Scope>) {
        let covers = |qp, key| scope.is_none_or(|scope| scope.covers(qp, key));
        let mut any = false;
        self.settle(ring);
        self.loans.retain(|loan| {
            let goes = covers(loan.qp, loan.key);
            if goes {
                ring::permit(ring, loan.at).store(0, Relaxed);
            }
            any |= goes;
            !goes
        });
        for (index, grant) in self.grants.iter_mut().enumerate() {
            if grant
                .take_if(|[name, ..]| covers(Qpn::new((*name >> 32) as u32), *name as u32))
                .is_some()
            {
                own.grant(index)[0].store(0, Relaxed);
                any = true;
            }
        }
        if any {
            wait_out(theirs);
        }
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
    permit != 0
        && (name, rights as u32, place) == (wanted, route.source.get(), site.0)
        && route.seat.admits((rights >> PKEY_SHIFT) as u16)
        && rights & if write { WRITABLE } else { READABLE } != 0
        && reth.address >= iova
        && offset.checked_add(reth.len.into()).is_some_and(|end| end <= len)
        && reach.access((&words[0], permit), write, address.wrapping_add(offset), local)
}
