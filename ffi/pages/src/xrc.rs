//! The page of an XRC domain, which holds its receive QPs. All who map it are of one user.
//!
//! A domain has one [`Block`] of QP numbers, and a slot for each. The data path takes no lock on a
//! slot, so a process that is stopped or killed there holds up no other.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use crate::directory::Block;
use crate::futex;

const ANNOUNCEMENTS: usize = 1;
const HAS_LOST_MEMBER: usize = 2;
const NEXT_SLOT: usize = 3;
const SLOTS: usize = 32;
const SLOT_WORDS: usize = 32;

const STATUS: usize = 0;
const PROGRESS: usize = 1;
const LANDING: usize = 2;
const EVENTS: usize = 3;
/// There are two copies, of which [`Status::version`] picks one.
const ATTRIBUTES: usize = 4;

/// The attributes of a QP, in the engine's encoding. Zeros are those of a new QP.
pub type PackedAttributes = [u64; ATTRIBUTE_WORDS];
const ATTRIBUTE_WORDS: usize = 14;

const MASK_24: u64 = 0xff_ffff;

#[derive(Clone, Copy)]
pub struct DomainPage<'a>(pub &'a [AtomicU64]);

impl<'a> DomainPage<'a> {
    pub const WORDS: usize = SLOTS + Block::LEN as usize * SLOT_WORDS;

    /// The slot of a QP number in the domain's block.
    #[inline]
    pub fn slot(self, qpn: u32) -> Slot<'a> {
        let start = SLOTS + (qpn % Block::LEN) as usize * SLOT_WORDS;
        Slot(self.0[start..].first_chunk().expect("a place inside the page"))
    }

    /// Gives each slot's index in turn, so that a QP number is used again as late as possible.
    pub fn next_index(self) -> u32 {
        self.0[NEXT_SLOT].fetch_add(1, Relaxed) as u32 % Block::LEN
    }

    /// Has every member look at the QPs again: one has an event, or has stopped receiving.
    pub fn announce(self) {
        self.0[ANNOUNCEMENTS].fetch_add(1, Release);
        futex::wake_all(&self.0[ANNOUNCEMENTS]);
    }

    pub fn announcements(self) -> u32 {
        self.0[ANNOUNCEMENTS].load(Acquire) as u32
    }

    /// Sleeps while there have been only `seen` announcements.
    pub fn wait(self, seen: u32) {
        futex::wait(&self.0[ANNOUNCEMENTS], seen, None);
    }

    /// Says that a process may have ended without closing its QPs.
    pub fn announce_lost_member(self) {
        self.0[HAS_LOST_MEMBER].store(1, Release);
        self.announce();
    }

    /// Whether the caller is the one to look for such QPs.
    pub fn take_lost_member(self) -> bool {
        self.0[HAS_LOST_MEMBER].swap(0, AcqRel) != 0
    }
}

/// What all users of a QP must agree on at once.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Status {
    /// This is numbered as in `enum ibv_qp_state`. A free slot has none.
    pub state: Option<u8>,
    /// Whether a request has arrived in RTR, and `IBV_EVENT_COMM_EST` has been raised for it.
    pub is_established: bool,
    /// This is numbered as in `enum ibv_mig_state`.
    pub mig_state: u8,
    /// The QP has migrated since its attributes were written, so their alternate path is in use.
    pub is_on_alternate: bool,
    /// Whether `IBV_EVENT_PATH_MIG_ERR` has been raised since then.
    pub has_refused_migration: bool,
    /// This counts the slot's QPs and their resets.
    pub incarnation: u16,
    /// This counts the changes of the attributes.
    pub version: u32,
}

impl Status {
    #[inline]
    fn unpack(word: u64) -> Self {
        Self {
            state: (word as u8).checked_sub(1),
            is_established: word >> 8 & 1 != 0,
            is_on_alternate: word >> 9 & 1 != 0,
            has_refused_migration: word >> 10 & 1 != 0,
            mig_state: (word >> 11) as u8 & 3,
            incarnation: (word >> 16) as u16,
            version: (word >> 32) as u32,
        }
    }

    fn pack(self) -> u64 {
        u64::from(self.version) << 32
            | u64::from(self.incarnation) << 16
            | u64::from(self.mig_state & 3) << 11
            | u64::from(self.has_refused_migration) << 10
            | u64::from(self.is_on_alternate) << 9
            | u64::from(self.is_established) << 8
            | self.state.map_or(0, |state| u64::from(state) + 1)
    }
}

/// How far the responder has come.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Progress {
    pub expected_psn: u32,
    pub msn: u32,
    pub is_nak_sent: bool,
}

impl Progress {
    #[inline]
    fn unpack(word: u64) -> Self {
        Self {
            expected_psn: (word & MASK_24) as u32,
            msn: (word >> 24 & MASK_24) as u32,
            is_nak_sent: word >> 48 & 1 != 0,
        }
    }

    #[inline]
    fn pack(self, incarnation: u16) -> u64 {
        u64::from(incarnation) << 49
            | u64::from(self.is_nak_sent) << 48
            | (u64::from(self.msn) & MASK_24) << 24
            | u64::from(self.expected_psn) & MASK_24
    }
}

/// A write whose last bytes are being copied. Its program may see them, and end at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Landing {
    pub srqn: u32,
    /// The PSN that follows the write.
    pub next_psn: u32,
}

impl Landing {
    #[inline]
    fn pack(self) -> u64 {
        u64::from(self.srqn) << 32 | u64::from(self.next_psn)
    }
}

/// A view of one receive QP.
#[derive(Clone, Copy)]
pub struct Slot<'a>(&'a [AtomicU64; SLOT_WORDS]);

impl<'a> Slot<'a> {
    /// A user that falls behind by more events than these misses the oldest.
    pub const KEPT_EVENTS: u16 = 12;

    #[inline]
    pub fn status(self) -> Status {
        Status::unpack(self.0[STATUS].load(Acquire))
    }

    /// Replaces the status unless `change` gives `None`, and then returns the new one.
    pub fn update_status(self, change: impl Fn(Status) -> Option<Status>) -> Option<Status> {
        let change_word = |word| change(Status::unpack(word)).map(Status::pack);
        let old = self.0[STATUS].fetch_update(AcqRel, Acquire, change_word).ok()?;
        change(Status::unpack(old))
    }

    fn copy(self, version: u32) -> &'a [AtomicU64] {
        &self.0[ATTRIBUTES + version as usize % 2 * ATTRIBUTE_WORDS..][..ATTRIBUTE_WORDS]
    }

    /// The status, and the attributes that belong to it.
    pub fn read(self) -> (Status, PackedAttributes) {
        loop {
            let status = self.status();
            let copy = self.copy(status.version);
            let attributes = std::array::from_fn(|index| copy[index].load(Relaxed));
            fence(Acquire);
            if self.status().version == status.version {
                return (status, attributes);
            }
        }
    }

    /// Writes the copy that is not in use, and gives the version that puts it into use. Only one
    /// process at a time may change a QP's attributes.
    pub fn stage(self, attributes: &PackedAttributes) -> u32 {
        let version = self.status().version.wrapping_add(1);
        fence(Release);
        for (word, value) in self.copy(version).iter().zip(attributes) {
            word.store(*value, Relaxed);
        }
        version
    }

    #[inline]
    pub fn progress(self) -> Progress {
        Progress::unpack(self.0[PROGRESS].load(Acquire))
    }

    /// Starts a responder that is not receiving at this PSN.
    pub fn start(self, incarnation: u16, expected_psn: u32) {
        self.0[LANDING].store(0, Relaxed);
        let progress = Progress { expected_psn, ..Progress::default() };
        self.0[PROGRESS].store(progress.pack(incarnation), Release);
    }

    /// Replaces the progress, unless the QP has been reset or expects another PSN than `from`.
    #[inline]
    pub fn advance(self, incarnation: u16, from: u32, to: Progress) {
        let new = to.pack(incarnation);
        let is_current = |word: u64| word >> 49 == new >> 49 && word & MASK_24 == u64::from(from);
        let _ = self.0[PROGRESS].fetch_update(AcqRel, Acquire, |it| is_current(it).then_some(new));
    }

    pub fn landing(self) -> Option<Landing> {
        let word = self.0[LANDING].load(Acquire);
        (word != 0).then_some(Landing { srqn: (word >> 32) as u32, next_psn: word as u32 })
    }

    #[inline]
    pub fn begin_landing(self, landing: Landing) {
        self.0[LANDING].store(landing.pack(), Release);
    }

    /// The next write may have begun to land in another process, and then stays.
    #[inline]
    pub fn end_landing(self, landing: Landing) {
        let _ = self.0[LANDING].compare_exchange(landing.pack(), 0, Release, Relaxed);
    }

    /// Adds an event, whose code has four bits. The word has a count, and the latest codes.
    pub fn push_event(self, code: u8) {
        let push = |word: u64| {
            let count = (word as u16).wrapping_add(1);
            Some(word >> 16 << 20 | u64::from(code & 15) << 16 | u64::from(count))
        };
        let _ = self.0[EVENTS].fetch_update(AcqRel, Acquire, push);
    }

    pub fn event_count(self) -> u16 {
        self.0[EVENTS].load(Acquire) as u16
    }

    /// Gives the codes of the events beyond the first `seen`, oldest first, and counts them in.
    pub fn take_events(self, seen: &mut u16) -> impl Iterator<Item = u8> + use<> {
        let word = self.0[EVENTS].load(Acquire);
        let count = word as u16;
        let unseen = count.wrapping_sub(std::mem::replace(seen, count)).min(Self::KEPT_EVENTS);
        (0..unseen).rev().map(move |age| (word >> (16 + 4 * age)) as u8 & 15)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words() -> Vec<AtomicU64> {
        (0..DomainPage::WORDS).map(|_| AtomicU64::new(0)).collect()
    }

    #[test]
    fn a_reader_never_sees_half_of_a_change() {
        let words = words();
        let slot = DomainPage(&words).slot(7);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for value in 1..20_000 {
                    let version = slot.stage(&[value; ATTRIBUTE_WORDS]);
                    slot.update_status(|status| Some(Status { version, ..status }));
                }
            });
            while !writer.is_finished() {
                let (status, attributes) = slot.read();
                assert_eq!(attributes, [status.version.into(); ATTRIBUTE_WORDS]);
            }
        });
    }

    #[test]
    fn a_process_that_is_behind_cannot_take_the_responder_back() {
        let words = words();
        let slot = DomainPage(&words).slot(7);
        let at = |expected_psn| Progress { expected_psn, msn: 3, is_nak_sent: true };
        slot.start(1, 10);
        slot.advance(1, 10, at(12));
        slot.advance(1, 10, at(10));
        assert_eq!(slot.progress(), at(12));
        slot.start(2, 12);
        slot.advance(1, 12, at(13));
        assert_eq!(slot.progress().expected_psn, 12);
    }

    #[test]
    fn the_latest_events_are_kept_in_order() {
        let words = words();
        let slot = DomainPage(&words).slot(7);
        let mut seen = 0;
        [3, 0].into_iter().for_each(|code| slot.push_event(code));
        assert!(slot.take_events(&mut seen).eq([3, 0]));
        assert_eq!(slot.take_events(&mut seen).count(), 0);
        (0..16).for_each(|code| slot.push_event(code));
        assert!(slot.take_events(&mut seen).eq(4..16));
    }
}
