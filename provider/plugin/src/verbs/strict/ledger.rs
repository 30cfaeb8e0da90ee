//! What the strict mode knows of the program's objects and requests.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use uhca_engine::keys::Keys;
use uhca_hal::{Memory, Registered};
use uhca_wire::Qpn;

use super::buffers::Buffers;
use super::report::{Misuse, Subject, Verdict};
use super::send_queue::SendQueue;
use super::site::Site;
use crate::process::boundary::uncancellable;
use crate::process::fork::{Global, Origin};
use crate::process::sanitizers::unobserved;

/// Keys and QP numbers are unique within one adapter, which this names by its table of keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct AdapterId(usize);

impl AdapterId {
    pub fn of(keys: &Keys) -> Self {
        Self(std::ptr::from_ref(keys).addr())
    }
}

pub struct Region {
    pub subject: Arc<Subject>,
    pub memory: Registered,
    /// The bytes that count against RLIMIT_MEMLOCK.
    pub locked: u64,
    pub deregistered_at: Option<Site>,
}

/// The latest write of one shard to the program's memory, which may still be going on.
pub struct Write {
    pub request: (Qpn, Option<u64>),
    pub addresses: Range<usize>,
}

#[derive(Default)]
pub struct Ledger {
    /// The QPs, CQs and SRQs, by their addresses.
    pub objects: HashMap<usize, Arc<Subject>>,
    pub send_queues: HashMap<(AdapterId, Qpn), SendQueue>,
    pub regions: HashMap<(AdapterId, u32), Region>,
    /// The keys of the deregistered regions that are still remembered, oldest first.
    pub deregistered: VecDeque<(AdapterId, u32)>,
    /// The sum of [`Region::locked`].
    pub locked: u64,
    pub buffers: Buffers,
    pub writes: HashMap<usize, Write>,
}

/// Runs `action`, and ends the program if that finds a misuse. The locks of the data path may be
/// held, so `action` takes none of them.
pub fn with<T>(action: impl FnOnce(&mut Ledger) -> Verdict<T>) -> T {
    static LEDGER: Global<Option<(Origin, Ledger)>> = Global::new(None);
    let origin = Origin::here();
    unobserved(|| {
        uncancellable(|| {
            let verdict = LEDGER.with(|ledger| {
                // A forked child has none of its parent's regions and queues.
                ledger.take_if(|(origin, _)| origin.is_inherited());
                action(&mut ledger.get_or_insert_with(|| (origin, Ledger::default())).1)
            });
            verdict.unwrap_or_else(|misuse| misuse.end_program())
        })
    })
}

/// As [`with`], for an action that only keeps the books.
pub fn note<T>(action: impl FnOnce(&mut Ledger) -> T) -> T {
    with(|ledger| Ok(action(ledger)))
}

/// One use of a key, as a report describes it.
pub struct Usage<'a> {
    pub subject: &'a Arc<Subject>,
    pub adapter: AdapterId,
    pub key: u32,
    pub request: std::fmt::Arguments<'a>,
    pub posted_at: Option<Site>,
}

impl Ledger {
    /// The misuse of an entry that fails the device's checks for this `cause`.
    pub fn denial(&self, usage: &Usage, cause: &str) -> Box<Misuse> {
        let region = self.regions.get(&(usage.adapter, usage.key));
        let deregistered_at = region.and_then(|region| region.deregistered_at);
        let headline = match deregistered_at {
            Some(_) => "a key is used after its region was deregistered",
            None => "an entry lies outside what its key allows",
        };
        Misuse::new(headline, usage.subject, format!(", {}: {cause}", usage.request))
            .at("posted", usage.posted_at)
            .at("registered", region.map(|region| region.subject.made_at))
            .at("deregistered", deregistered_at)
    }

    /// Checks that the program still has the pages that it registered at these addresses.
    pub fn check_pages(&self, usage: &Usage, memory: Memory) -> Verdict {
        let Some(address) = memory.first_given_up() else { return Ok(()) };
        // The key may be that of a window, so the region is known by its pin.
        let mut live = self.regions.values().filter(|it| it.deregistered_at.is_none());
        let region = live.find(|region| region.memory.memory().pin_id() == memory.pin_id());
        let Usage { request, key, .. } = usage;
        let detail = format!(
            ", {request}: key {key:#x} still leads to the page that was at {address:#x} when it \
             was registered"
        );
        Err(Misuse::new("a key is used whose memory was freed or unmapped", usage.subject, detail)
            .at("posted", usage.posted_at)
            .at("registered", region.map(|region| region.subject.made_at)))
    }

    /// Forgets the requests of a QP that will not complete them in the usual way.
    pub fn clear_send_queue(&mut self, qp: (AdapterId, Qpn)) {
        let buffers = self.send_queues.get_mut(&qp).into_iter().flat_map(SendQueue::clear);
        buffers.for_each(|buffer| self.buffers.forget(buffer));
    }
}
