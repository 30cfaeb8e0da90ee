//! What the words of a grant say, and how the peer that it is for uses it.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use uhca_hal::direct::{Batch, Grant, MappedRequest, Operation};
use uhca_hal::memory::peer_mapping::PeerMapping;
use uhca_hal::memory::pin::{self, SharedFile, SharedRange};
use uhca_hal::memory::restartable::Condition;
use uhca_hal::memory::{MOST_PIECES, OnStack};
use uhca_hal::{Memory, Route, memory};
use uhca_pages::directory::Directory;
use uhca_pages::link::GRANTS;
use uhca_sys::heap;
use uhca_wire::Qpn;

use super::cma::Cma;
use super::gather::Gather;

const READABLE: u64 = 1 << 32;
const WRITABLE: u64 = 1 << 33;
const TAKES_ATOMICS: u64 = 1 << 34;
const PKEY_SHIFT: u32 = 48;

/// Reads of up to this length, and gaps between them, go through a buffer of `BOUNCE` bytes.
const SHORT_READ: usize = 512;
const BOUNCE: usize = 8 * 1024;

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

    #[inline(always)]
    fn new(route: &Route, directory: Directory, ends: impl Fn(u64, u64) -> u64) -> Option<Self> {
        let Some(lrh) = route.path.lrh else { return Some(Self(route.port.id().to_word())) };
        // The generation is read first, so that the state that is checked next is no older.
        let generation = directory.generation();
        let scope = Self(1 << 63 | generation << 32 | ends(lrh.slid.into(), lrh.dlid.into()));
        (!route.is_stale() && route.reaches()).then_some(scope)
    }
}

/// Whose grant it is, for whom, and where.
#[derive(Debug, Clone, Copy)]
pub struct GrantName {
    pub owner: Qpn,
    pub key: u32,
    pub user: Qpn,
    pub scope: GrantScope,
    /// The owner's P_Key. It plays no part in a search.
    pub pkey: u16,
}

impl GrantName {
    #[inline]
    pub fn index(&self) -> usize {
        (self.owner.get() ^ self.key >> 8) as usize % GRANTS
    }

    #[inline]
    fn word(&self) -> u64 {
        u64::from(self.owner.get()) << 32 | u64::from(self.key)
    }
}

/// A grant's words after its validity word: key and owner's QP; P_Key, rights and user's QP; scope;
/// iova, address and length; and the [`SharedRange`] within, whose length is zero if there is none.
pub type GrantWords = [u64; 11];

pub fn encode(name: GrantName, grant: &Grant, shared: Option<SharedRange>) -> GrantWords {
    let rights = [
        (grant.readable, READABLE),
        (grant.writable, WRITABLE),
        (grant.takes_atomics, TAKES_ATOMICS),
    ];
    let rights: u64 = rights.iter().filter(|right| right.0).map(|right| right.1).sum();
    let terms = u64::from(name.pkey) << PKEY_SHIFT | rights | u64::from(name.user.get());
    let mut words = [0; _];
    let [address, len] = [grant.memory.address(), grant.memory.len()].map(|it| it as u64);
    words[..6].copy_from_slice(&[name.word(), terms, name.scope.0, grant.iova, address, len]);
    if let Some(SharedRange { file, offset, address, len }) = shared {
        words[6..].copy_from_slice(&[
            len as u64,
            address as u64,
            offset,
            file.fd as u64,
            file.inode,
        ]);
    }
    words
}

/// The QP, the key and the addresses that a grant is about.
pub fn subject(&[name, _, _, _, address, len, ..]: &GrantWords) -> (Qpn, u32, Range<usize>) {
    (Qpn::new((name >> 32) as u32), name as u32, address as usize..(address + len) as usize)
}

/// A grant of the peer's that has the name and the right which were looked for.
struct Granted<'a> {
    /// Each access checks this again, which shows that the other words belonged together.
    validity: Condition<'a>,
    words: &'a [AtomicU64; 12],
}

impl<'a> Granted<'a> {
    #[inline(always)]
    fn find(cma: &Cma<'a>, route: &Route, name: GrantName, right: u64) -> Option<Self> {
        let words = cma.theirs.grant(name.index());
        let [expected, word, terms, scope] = std::array::from_fn(|at| words[at].load(Acquire));
        let is_granted = expected != 0
            && (word, terms as u32, scope) == (name.word(), name.user.get(), name.scope.0)
            && route.port_cache.admits((terms >> PKEY_SHIFT) as u16)
            && terms & right != 0;
        is_granted.then_some(Self { validity: Condition { word: &words[0], expected }, words })
    }

    /// Where `size` bytes at an iova lie in the peer, if they lie inside the region.
    #[inline(always)]
    fn translate(&self, at: u64, size: usize) -> Option<u64> {
        let [iova, address, len] = std::array::from_fn(|at| self.words[4 + at].load(Acquire));
        let offset = at.checked_sub(iova)?;
        (offset.checked_add(size as u64)? <= len).then_some(address.wrapping_add(offset))
    }

    /// Says how many of the gathered transfers are whole.
    fn transfer(&self, cma: &Cma, write: bool, gather: &Gather, local: &[Memory]) -> usize {
        if gather.ranges.is_empty() {
            return 0;
        }
        let Condition { word, expected } = self.validity;
        gather.transfers_within(cma.access_ranges((word, expected), write, &gather.ranges, local))
    }

    #[inline(always)]
    fn shared(&self) -> Option<SharedRange> {
        let [len, address, offset, fd, inode] =
            std::array::from_fn(|at| self.words[7 + at].load(Acquire));
        let file = SharedFile { fd: fd as i32, inode };
        (len != 0).then_some(SharedRange {
            file,
            offset,
            address: address as usize,
            len: len as usize,
        })
    }
}

/// Does the first transfers of a batch, as far as one of the peer's grants covers them, and says how many.
pub fn access(cma: &Cma, route: &Route, name: GrantName, batch: &Batch) -> usize {
    let right = if batch.write { WRITABLE } else { READABLE };
    let Some(granted) = Granted::find(cma, route, name, right) else { return 0 };
    let is_short = |(_, local): (u64, &[Memory])| memory::total(local) <= SHORT_READ;
    if !batch.write && batch.transfers.len() > 1 && batch.iter().next().is_some_and(is_short) {
        return read_through_buffer(cma, &granted, batch);
    }
    let mut gather = Gather::new(0, usize::MAX);
    let mut pieces = OnStack::new();
    for (at, local) in batch.iter() {
        let len = memory::total(local);
        // One piece may be the end of a write, and one is for the peer's cookie.
        let has_room = pieces.len() + local.len() + 2 <= MOST_PIECES;
        if !has_room || !granted.translate(at, len).is_some_and(|address| gather.add(address, len))
        {
            break;
        }
        pieces.extend_from_slice(local);
        if let Some(last) = pieces.last_mut().filter(|_| batch.write) {
            let [body, tail] = last.in_landing_order();
            *last = body;
            pieces.push(tail);
        }
    }
    let access = || granted.transfer(cma, batch.write, &gather, &pieces);
    pin::while_in_place(&pieces, access).unwrap_or(0)
}

/// The kernel takes longer over each local piece than this takes to copy a short one again.
#[inline(never)]
fn read_through_buffer(cma: &Cma, granted: &Granted, batch: &Batch) -> usize {
    let mut gather = Gather::new(SHORT_READ as u64, BOUNCE);
    for (at, local) in batch.iter() {
        let len = memory::total(local);
        if !granted.translate(at, len).is_some_and(|address| gather.add(address, len)) {
            break;
        }
    }
    let mut buffer = [0; BOUNCE];
    let whole =
        granted.transfer(cma, false, &gather, &[Memory::of_mut(&mut buffer[..gather.len()])]);
    let is_stored = |&((_, local), &end): &((u64, &[Memory]), &usize)| {
        memory::copy(local, &[Memory::of(&buffer[end - memory::total(local)..end])]).is_ok()
    };
    batch.iter().zip(&gather.ends[..whole]).take_while(is_stored).count()
}

/// The ranges of one peer that this side has mapped, or failed to. The latest in use is the last.
#[derive(Default)]
pub struct Mappings(Vec<(SharedRange, Option<PeerMapping>)>);

impl Mappings {
    /// Does a request in the mapping of one of the peer's grants, and says whether it did.
    #[inline]
    pub fn access(
        &mut self,
        cma: &Cma,
        route: &Route,
        name: GrantName,
        &MappedRequest { address, operation, local, .. }: &MappedRequest,
    ) -> Option<bool> {
        let right = match operation {
            Operation::Read => READABLE,
            Operation::Write => WRITABLE,
            Operation::FetchAdd(_) | Operation::CompareSwap { .. } if address % 8 != 0 => {
                return None;
            }
            Operation::FetchAdd(_) | Operation::CompareSwap { .. } => TAKES_ATOMICS,
        };
        let granted = Granted::find(cma, route, name, right)?;
        let range = granted.shared()?;
        let offset =
            (granted.translate(address, local.len())? as usize).checked_sub(range.address)?;
        if self.0.last().is_none_or(|last| last.0 != range) {
            self.bring_up(cma.peer.pid, range);
        }
        let mapping = self.0.last().filter(|last| last.0 == range)?.1.as_ref()?;
        let access = || mapping.access(granted.validity, offset, operation, local);
        pin::while_in_place(&[local], || cma.access_mapped(access))
    }

    #[inline(never)]
    fn bring_up(&mut self, pid: u64, range: SharedRange) {
        if let Some(index) = self.0.iter().position(|known| known.0 == range) {
            self.0[index..].rotate_left(1);
        } else if !heap::is_short() && self.0.try_reserve(1).is_ok() {
            if self.0.len() == GRANTS {
                self.0.remove(0);
            }
            self.0.push((range, PeerMapping::open(pid, &range)));
        }
    }
}
