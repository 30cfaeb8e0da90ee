//! The connection between two endpoints: a shared page, and each other's doorbell.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use nix::unistd::Pid;
use uhca_control::link::{self, Desk, Ring, Side};
use uhca_control::message::Peer;
use uhca_ipc::shared::{Page, Rights};
use uhca_wire::{Header, Qpn, Reth};

use super::doorbell::Doorbell;
use super::lending::{self, Lending, Lent, Site};
use super::reach::Reach;
use super::ring::{Corrupt, Cursor, Reader, Writer};
use super::{bell, receipts};
use crate::direct::{Grant, Scope};
use crate::memory::Process;
use crate::memory::pin::Exposed;
use crate::receipt::{Inquiry, Responder};
use crate::{Arrival, Flight, Memory, Refusal, Route};

/// One call takes at most so many slots and bytes, so that acknowledgements go out in time and
/// other links get their turn.
const BATCH: (usize, usize) = (64, 128 * 1024);

/// Whether this side can reach the other's memory.
#[derive(Debug, Clone, Copy)]
enum Standing {
    /// This process has offered its own, and has yet to hear from the peer.
    Untried(Process),
    Within {
        own_pid: u64,
        peer: Process,
    },
    Apart,
}

pub struct Link {
    pub(super) peer: Peer,
    page: Arc<Page>,
    side: Side,
    doorbell: Doorbell,
    writer: Writer,
    reader: Reader,
    /// How far the peer had read at the last [`Self::prod`], and whether that rang.
    prodded: Option<(Cursor, bool)>,
    /// Whether a full ring is to be followed by a wake-up once it has room.
    armed: bool,
    /// Whether the ring has been found empty since the last read.
    was_quiet: bool,
    /// The reader's count at the end of the backlog that was last marked.
    backlog_end: u64,
    standing: Standing,
    /// It is made once each side can reach the other's memory, and the engine first asks.
    lending: Option<Exposed<Lending>>,
    has_loans: bool,
}

impl Link {
    /// Makes a link. `offer` hands its page to the peer, and gives the peer's doorbell.
    pub fn create(
        offer: impl FnOnce(BorrowedFd) -> io::Result<(Peer, OwnedFd)>,
    ) -> io::Result<Self> {
        let (page, memory) = Page::create("uhca-link", link::WORDS, Rights::ReadWrite)?;
        let offered = offer(memory.as_fd());
        match offered.and_then(|(peer, doorbell)| Ok((peer, Doorbell::open(doorbell.as_fd())?))) {
            Ok((peer, doorbell)) => Ok(Self::new(peer, page, Side::Creator, doorbell)),
            Err(error) => {
                // The peer may have got the page all the same.
                link::hung_up(&page, Side::Creator).store(1, Ordering::Release);
                Err(error)
            }
        }
    }

    /// Opens a link that a peer has offered.
    pub fn accept(peer: Peer, memory: BorrowedFd, doorbell: BorrowedFd) -> io::Result<Self> {
        let page = Page::open(memory, link::WORDS, Rights::ReadWrite)?;
        Ok(Self::new(peer, page, Side::Acceptor, Doorbell::open(doorbell)?))
    }

    fn new(peer: Peer, page: Page, side: Side, doorbell: Doorbell) -> Self {
        let (writer, reader) = Default::default();
        Self {
            peer,
            page: Arc::new(page),
            side,
            doorbell,
            writer,
            reader,
            prodded: None,
            armed: false,
            was_quiet: false,
            backlog_end: 0,
            standing: Standing::Apart,
            lending: None,
            has_loans: false,
        }
    }

    /// Lets a peer of the same user reach this process's memory. Call it before the first write.
    pub(super) fn offer_memory(&mut self, anchor: Pid) {
        if let Some(own) = self.peer.same_user.then(|| Process::own(anchor)).flatten() {
            let [desk, _] = desks(&self.page, self.side);
            desk.mark().store(own.mark, Ordering::Relaxed);
            desk.pid().store(own.pid, Ordering::Relaxed);
            self.standing = Standing::Untried(own);
        }
    }

    /// Call it once the peer has said on its desk what it is going to.
    #[cold]
    fn try_reach(&mut self, own: Process) {
        let [desk, theirs] = desks(&self.page, self.side);
        let peer = Process {
            pid: theirs.pid().load(Ordering::Relaxed),
            mark: theirs.mark().load(Ordering::Relaxed),
        };
        self.standing = Standing::Apart;
        if peer.pid != 0 && peer.is_within_reach() {
            self.standing = Standing::Within { own_pid: own.pid, peer };
            desk.borrows().store(1, Ordering::Release);
        }
    }

    /// Whether each side can reach the other's memory.
    #[inline]
    pub(super) fn is_direct(&mut self) -> bool {
        if desks(&self.page, self.side)[1].borrows().load(Ordering::Acquire) == 0 {
            return false;
        }
        self.lending.is_some() || self.start_lending()
    }

    #[cold]
    fn start_lending(&mut self) -> bool {
        // Nothing is ever read from the link that this side made, if the peer has made one too.
        if let Standing::Untried(own) = self.standing {
            self.try_reach(own);
        }
        if let Standing::Within { .. } = self.standing {
            self.lending = Lending::new(self.page.clone(), self.side).and_then(Exposed::new).ok();
        }
        self.lending.is_some()
    }

    /// Helps a peer that is fetching what was lent, and says whether it did.
    #[inline]
    pub(super) fn help(&mut self) -> bool {
        self.has_loans && {
            let reach = reach(&self.page, self.side, self.standing);
            let helped = self.lending.as_ref().zip(reach).and_then(|(it, reach)| it.help(&reach));
            self.has_loans = helped.is_some();
            helped == Some(true)
        }
    }

    pub(super) fn has_loans(&self) -> bool {
        self.has_loans
    }

    /// With no scope, everything.
    pub(super) fn retract(&mut self, scope: Option<Scope>) {
        if let Some(lending) = &self.lending {
            lending.retract(scope);
        }
    }

    #[inline(always)]
    fn outgoing(&self) -> Ring<'_> {
        Ring::new(&self.page, self.side)
    }

    #[inline(always)]
    fn incoming(&self) -> Ring<'_> {
        Ring::new(&self.page, self.side.other())
    }

    #[inline]
    pub(super) fn write(
        &mut self,
        route: &Route,
        header: &Header,
        payload: &[Memory],
        lent: bool,
    ) -> Result<Cursor, Refusal> {
        let ring = Ring::new(&self.page, self.side);
        match self.writer.write(&ring, route, header, payload, lent) {
            Err(Refusal::Busy) if self.armed => self.write_or_ask(route, header, payload, lent),
            result => result,
        }
    }

    #[cold]
    fn write_or_ask(
        &mut self,
        route: &Route,
        header: &Header,
        payload: &[Memory],
        lent: bool,
    ) -> Result<Cursor, Refusal> {
        let ring = Ring::new(&self.page, self.side);
        bell::ask(ring.writer_asleep);
        self.writer.write(&ring, route, header, payload, lent)
    }

    /// Notes that the last slot holds a request of that connection.
    #[inline(always)]
    pub(super) fn note_request(&self, flight: &mut Flight) {
        flight.before.get_or_insert(self.writer.count - 1);
        flight.last = Some(self.writer.count);
    }

    /// Whether the peer is still there, if the link shows that. Other users could forge the word in
    /// a doorbell that they share.
    #[inline]
    pub(super) fn is_peer_alive(&self) -> Option<bool> {
        if link::hung_up(&self.page, self.side.other()).load(Ordering::Acquire) != 0 {
            return Some(false);
        }
        self.doorbell.is_attended().filter(|_| self.peer.same_user)
    }

    /// Reads the receipt of the QP `peer`, and sees how far its process has read.
    pub(super) fn inquire(&self, route: &mut Route, peer: Qpn, is_alive: bool) -> Inquiry {
        let before = *route.flight.before.get_or_insert(self.writer.count);
        let last = route.flight.last.unwrap_or(self.writer.count);
        // A receipt is left before its slot is released, so this is read first.
        let consumed = self.writer.count_consumed(&self.outgoing());
        let found = receipts::find(&self.outgoing(), peer, route.source);
        let (receipt, slot) = found.filter(|&(_, slot)| slot > before).unwrap_or_default();
        if !is_alive {
            let acknowledged = receipt.bequeathed.or(receipt.acknowledged);
            return Inquiry { acknowledged, responder: Responder::Gone };
        }
        let responder = if consumed < last {
            Responder::Behind
        } else if receipt.is_answering && slot >= last {
            Responder::Answering
        } else {
            Responder::Silent
        };
        Inquiry { acknowledged: receipt.acknowledged, responder }
    }

    pub(super) fn has_written(&self) -> bool {
        self.writer.count > 0
    }

    pub(super) fn is_drained(&self) -> bool {
        !self.reader.is_ready(&self.incoming())
    }

    pub(super) fn mark_backlog(&mut self) {
        self.backlog_end = self.reader.count + self.reader.backlog(&self.incoming());
    }

    /// A peer that takes back what it has written has no backlog either.
    pub(super) fn has_backlog(&self) -> bool {
        self.reader.count < self.backlog_end && !self.is_drained()
    }

    #[inline(always)]
    pub(super) fn ride(&mut self, route: &Route, header: &Header) -> bool {
        self.writer.ride(&Ring::new(&self.page, self.side), route, header)
    }

    /// Shows the peer all that was written, and wakes it if it sleeps.
    #[inline]
    pub(super) fn announce(&mut self) {
        self.writer.publish(&Ring::new(&self.page, self.side));
        if bell::is_due(self.outgoing().reader_asleep) {
            self.ring_bell();
        }
    }

    #[inline(always)]
    pub(super) fn is_ready(&mut self) -> bool {
        let is_ready = self.reader.is_ready(&self.incoming());
        self.was_quiet |= !is_ready;
        is_ready
    }

    #[inline]
    pub(super) fn read(&mut self, mut deliver: impl FnMut(&Arrival)) -> Result<(), Corrupt> {
        if let Standing::Untried(own) = self.standing {
            self.try_reach(own);
        }
        let ring = Ring::new(&self.page, self.side.other());
        let reach = || reach(&self.page, self.side, self.standing);
        let (mut slots, mut bytes) = (0, 0);
        // A burst after a silence is likely to be alone, and to look for another is a cache miss.
        let most = if std::mem::take(&mut self.was_quiet) && !self.armed { 1 } else { BATCH.0 };
        while slots < most && bytes < BATCH.1 && self.reader.is_ready(&ring) {
            bytes += self.reader.read(&ring, reach, &mut deliver)?;
            slots += 1;
        }
        if bell::is_due(ring.writer_asleep) {
            self.ring_bell();
        }
        Ok(())
    }

    pub(super) fn arm(&mut self, wake: bool) {
        self.armed = wake;
        if wake {
            bell::ask(self.incoming().reader_asleep);
        } else {
            bell::withdraw(self.incoming().reader_asleep);
            bell::withdraw(self.outgoing().writer_asleep);
        }
    }

    /// Wakes, once, a peer that has read nothing since the last call although it could: its
    /// program has stopped polling, and its progress thread has yet to notice.
    pub(super) fn prod(&mut self) {
        let consumed = Cursor::consumed(&self.outgoing());
        self.prodded = match self.prodded {
            _ if consumed == self.writer.written => None,
            Some((before, rung)) if before == consumed => {
                if !rung {
                    self.ring_bell();
                }
                Some((consumed, true))
            }
            _ => Some((consumed, false)),
        };
    }

    /// Says on which CPU this side waits, and tells whether the peer last waited there too.
    pub(super) fn shares_cpu(&self, cpu: usize) -> bool {
        let (own, word) = (self.outgoing().writer_cpu, cpu as u64 + 1);
        if own.load(Ordering::Relaxed) != word {
            own.store(word, Ordering::Relaxed);
        }
        self.incoming().writer_cpu.load(Ordering::Relaxed) == word
    }

    fn ring_bell(&self) {
        self.doorbell.ring(self.peer.endpoint.doorbell_bit());
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        link::hung_up(&self.page, self.side).store(1, Ordering::Release);
        if self.is_peer_alive() != Some(false) {
            self.doorbell.ring(Doorbell::HANG_UP);
        }
    }
}

/// This side's and the other's.
#[inline]
fn desks(page: &Page, side: Side) -> [Desk<'_>; 2] {
    [Desk::new(page, side), Desk::new(page, side.other())]
}

#[inline]
fn reach(page: &Page, side: Side, standing: Standing) -> Option<Reach<'_>> {
    let (Standing::Within { own_pid, peer }, [own, theirs]) = (standing, desks(page, side)) else {
        return None;
    };
    Some(Reach { own, theirs, peer, thread: thread_id(own_pid) })
}

fn thread_id(own_pid: u64) -> u64 {
    thread_local! {
        /// A forked child makes links of its own, from threads whose id it must ask for again.
        static THREAD: std::cell::Cell<(u64, u64)> = const { std::cell::Cell::new((0, 0)) };
    }
    if THREAD.get().0 != own_pid {
        THREAD.set((own_pid, nix::unistd::gettid().as_raw() as u64));
    }
    THREAD.get().1
}

/// The methods of [`Direct`](crate::direct::Direct), for this link.
impl Link {
    pub(super) fn lend(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: Memory,
        key: u32,
    ) -> Result<(), Refusal> {
        let at = self.write(route, header, &[payload], true)?;
        if !header.operation.is_response() {
            self.note_request(&mut route.flight);
        }
        if let Some(lending) = &self.lending {
            let (address, len) = (payload.address(), payload.len());
            lending.lend(Lent { at, qp: route.source, key, address, len }, payload);
            self.has_loans = true;
        }
        Ok(())
    }

    pub(super) fn grant(&mut self, route: &Route, site: Site, peer: Qpn, grant: &Grant) {
        if self.is_direct()
            && let Some(lending) = &self.lending
        {
            lending.grant(route, site, peer, grant);
        }
    }

    pub(super) fn access(
        &mut self,
        route: &Route,
        site: Site,
        peer: Qpn,
        reth: &Reth,
        write: bool,
        local: &[Memory],
    ) -> bool {
        reach(&self.page, self.side, self.standing)
            .is_some_and(|reach| lending::use_grant(&reach, route, site, peer, reth, write, local))
    }
}
