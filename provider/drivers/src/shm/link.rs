//! The connection between two endpoints: a shared page, and each other's doorbell.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use nix::unistd::Pid;
use uhca_control::message::Peer;
use uhca_pages::device::DevicePort;
use uhca_pages::doorbell::Doorbell;
use uhca_pages::link::{self, ControlBlock, Ring, Side};
use uhca_pages::shared::{Page, Rights};
use uhca_wire::{Header, Qpn};

use super::cma::Cma;
use super::grants::{self, GrantName, Mappings};
use super::lending::{Lending, Lent};
use super::ring::{Corrupt, Cursor, Reader, Writer};
use super::{receipts, wakeup};
use uhca_hal::direct::{Batch, Grant, MappedRequest, Scope};
use uhca_hal::memory::pin::Exposed;
use uhca_hal::memory::{Process, restartable};
use uhca_hal::receipt::{Inquiry, ReceiptBook, Responder};
use uhca_hal::{Arrival, Flight, Memory, Route, TxError};

/// One call takes at most so many slots and bytes, so that acknowledgements go out in time and
/// other links get their turn.
const BATCH: (usize, usize) = (64, 128 * 1024);

/// How this side can reach the other's memory.
#[derive(Debug, Clone, Copy)]
enum Capability {
    /// This process has offered its own, and has yet to hear from the peer.
    Unknown(Process),
    /// Both have offered theirs.
    Offered {
        own_pid: u64,
        peer: Process,
        has_cma: bool,
        can_map: bool,
    },
    Unavailable,
}

pub struct Link {
    pub(super) peer: Peer,
    page: Arc<Page>,
    side: Side,
    doorbell: Doorbell,
    writer: Writer,
    reader: Reader,
    /// How far the peer had read at the last [`Self::kick`], and whether that rang.
    kicked: Option<(Cursor, bool)>,
    /// Whether a full ring is to be followed by a wake-up once it has room.
    armed: bool,
    /// Whether slots were announced without the fence that shows a peer who is just falling asleep.
    owes_fence: bool,
    /// Whether the ring has been found empty since the last read.
    was_quiet: bool,
    /// The reader's count at the end of the backlog that was last marked.
    backlog_end: u64,
    capability: Capability,
    /// This is made when the engine first has something to lend or to grant.
    lending: Option<Exposed<Lending>>,
    has_loans: bool,
    mappings: Mappings,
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
        Self {
            peer,
            page: Arc::new(page),
            side,
            doorbell,
            writer: Writer::default(),
            reader: Reader::default(),
            kicked: None,
            armed: false,
            owes_fence: false,
            was_quiet: false,
            backlog_end: 0,
            capability: Capability::Unavailable,
            lending: None,
            has_loans: false,
            mappings: Mappings::default(),
        }
    }

    /// Lets a peer of the same user reach this process's memory. This must come before the first
    /// write, at which the peer reads the control block.
    pub(super) fn offer_memory(&mut self, anchor: Pid) {
        if let Some(own) = self.peer.same_user.then(|| Process::own(anchor)).flatten() {
            let [control, _] = control_blocks(&self.page, self.side);
            control.cookie().store(own.cookie, Ordering::Relaxed);
            control.pid_namespace().store(Process::pid_namespace(), Ordering::Relaxed);
            control.pid().store(own.pid, Ordering::Release);
            self.capability = Capability::Unknown(own);
        }
    }

    /// Tests whether this process can access the peer's memory. The peer must have filled in its
    /// control block by now, or decided not to.
    #[cold]
    fn probe(&mut self, own: Process) {
        let [control, theirs] = control_blocks(&self.page, self.side);
        let peer = Process {
            pid: theirs.pid().load(Ordering::Acquire),
            cookie: theirs.cookie().load(Ordering::Relaxed),
        };
        self.capability = Capability::Unavailable;
        if peer.pid == 0 {
            return;
        }
        let has_cma = peer.is_within_reach();
        control.borrows().store(has_cma.into(), Ordering::Release);
        // The owner of a mapping must be able to tell whether the thread that uses it is running.
        let [ours, other] = [control, theirs].map(|it| it.pid_namespace().load(Ordering::Relaxed));
        let can_map = restartable::is_available() && ours != 0 && ours == other;
        self.capability = Capability::Offered { own_pid: own.pid, peer, has_cma, can_map };
    }

    /// Whether each side has offered the other its memory.
    #[inline]
    pub(super) fn is_direct(&mut self) -> bool {
        // Nothing is ever read from the link that this side made, if the peer has made one too.
        if let Capability::Unknown(own) = self.capability
            && control_blocks(&self.page, self.side)[1].pid().load(Ordering::Acquire) != 0
        {
            self.probe(own);
        }
        matches!(self.capability, Capability::Offered { .. })
    }

    /// Whether the kernel lets each side copy to and from the other's memory.
    #[inline]
    pub(super) fn has_cma(&mut self) -> bool {
        matches!(self.capability, Capability::Offered { has_cma: true, .. })
            && control_blocks(&self.page, self.side)[1].borrows().load(Ordering::Acquire) != 0
            && self.start_lending()
    }

    #[inline]
    fn start_lending(&mut self) -> bool {
        if self.lending.is_none() {
            self.lending = Lending::new(self.page.clone(), self.side).and_then(Exposed::new).ok();
        }
        self.lending.is_some()
    }

    /// Helps a peer that is fetching what was lent, and says whether it did.
    #[inline]
    pub(super) fn help(&mut self) -> bool {
        self.has_loans && {
            let cma = cma_of(&self.page, self.side, self.capability);
            let helped = self.lending.as_ref().zip(cma).and_then(|(it, cma)| it.help(&cma));
            self.has_loans = helped.is_some();
            helped == Some(true)
        }
    }

    pub(super) fn has_loans(&self) -> bool {
        self.has_loans
    }

    /// Revokes the loans and grants in `scope`, or all of them for `None`.
    pub(super) fn revoke(&mut self, scope: Option<Scope>) {
        if let Some(lending) = &self.lending {
            lending.revoke_scope(scope);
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
    ) -> Result<Cursor, TxError> {
        let ring = Ring::new(&self.page, self.side);
        match self.writer.write(&ring, route, header, payload, lent) {
            Err(TxError::Busy) if self.armed => self.write_or_ask(route, header, payload, lent),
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
    ) -> Result<Cursor, TxError> {
        let ring = Ring::new(&self.page, self.side);
        wakeup::ask(ring.writer_asleep);
        self.writer.write(&ring, route, header, payload, lent)
    }

    pub(super) fn set_ingress(&mut self, port: DevicePort) {
        self.writer.set_ingress(&Ring::new(&self.page, self.side), port);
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
        self.doorbell.is_owner_alive().filter(|_| self.peer.same_user)
    }

    /// Reads the receipt of the QP `peer`, and sees how far its process has read.
    pub(super) fn inquire(&self, route: &mut Route, peer: Qpn, is_alive: bool) -> Inquiry {
        let before = *route.flight.before.get_or_insert(self.writer.count);
        let last = route.flight.last.unwrap_or(self.writer.count);
        // A receipt is left before its slot is released, so the cursor is read before the receipt.
        let consumed = self.writer.count_consumed(&self.outgoing());
        let found = receipts::find(&self.outgoing(), peer, route.source);
        let (receipt, slot) = found.filter(|&(_, slot)| slot > before).unwrap_or_default();
        if !is_alive {
            let acknowledged = receipt.acknowledged_on_exit.or(receipt.acknowledged);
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

    pub(super) fn with_receipts(&self, leave: impl FnOnce(&dyn ReceiptBook)) {
        leave(&receipts::Receipts { ring: &self.incoming(), slot: self.reader.count });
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
    pub(super) fn piggyback_ack(&mut self, route: &Route, header: &Header) -> bool {
        self.writer.piggyback_ack(&Ring::new(&self.page, self.side), route, header)
    }

    /// Shows the peer all that was written, and wakes it if it sleeps. The fence waits for the slots'
    /// cache lines, so a side that is not armed leaves it to its next look at the link.
    #[inline(always)]
    pub(super) fn announce(&mut self) {
        self.writer.publish(&Ring::new(&self.page, self.side));
        self.owes_fence = true;
        if self.armed {
            self.pay_fence();
        } else if wakeup::is_due_already(self.outgoing().reader_asleep) {
            self.ring_doorbell();
        }
    }

    #[inline(always)]
    pub(super) fn pay_fence(&mut self) {
        if std::mem::take(&mut self.owes_fence) && wakeup::is_due(self.outgoing().reader_asleep) {
            self.ring_doorbell();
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
        if let Capability::Unknown(own) = self.capability {
            self.probe(own);
        }
        let ring = Ring::new(&self.page, self.side.other());
        let cma = || cma_of(&self.page, self.side, self.capability);
        let start = self.reader.read;
        let mut slots = 0;
        let mut bytes = 0;
        // A burst after a silence is likely to be alone, and to look for another is a cache miss.
        let most = if std::mem::take(&mut self.was_quiet) && !self.armed { 1 } else { BATCH.0 };
        while slots < most && bytes < BATCH.1 && self.reader.is_ready(&ring) {
            bytes += self.reader.read(&ring, cma, &mut deliver)?;
            slots += 1;
            if slots > 2 {
                self.reader.prefetch(&ring);
            }
        }
        // A writer sleeps only on a full ring, so one fence for each quarter of it is enough.
        let is_due = match self.reader.read.quarters() == start.quarters() {
            true => wakeup::is_due_already(ring.writer_asleep),
            false => wakeup::is_due(ring.writer_asleep),
        };
        if is_due {
            self.ring_doorbell();
        }
        Ok(())
    }

    pub(super) fn arm(&mut self, wake: bool) {
        self.armed = wake;
        if wake {
            self.pay_fence();
            wakeup::ask(self.incoming().reader_asleep);
        } else {
            wakeup::withdraw(self.incoming().reader_asleep);
            wakeup::withdraw(self.outgoing().writer_asleep);
        }
    }

    /// Wakes, once, a peer that has read nothing since the last call although it could: its
    /// program has stopped polling, and its progress thread has yet to notice.
    pub(super) fn kick(&mut self) {
        let consumed = Cursor::consumed(&self.outgoing());
        self.kicked = match self.kicked {
            _ if consumed == self.writer.written => None,
            Some((before, rung)) if before == consumed => {
                if !rung {
                    self.ring_doorbell();
                }
                Some((consumed, true))
            }
            _ => Some((consumed, false)),
        };
    }

    /// Says on which CPU this side waits, and tells whether the peer last waited there too.
    pub(super) fn shares_cpu(&self, cpu: usize) -> bool {
        let own = self.outgoing().writer_cpu;
        let word = cpu as u64 + 1;
        if own.load(Ordering::Relaxed) != word {
            own.store(word, Ordering::Relaxed);
        }
        self.incoming().writer_cpu.load(Ordering::Relaxed) == word
    }

    #[inline(never)]
    fn ring_doorbell(&self) {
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

/// Gives this side's control block, and then the peer's.
#[inline]
fn control_blocks(page: &Page, side: Side) -> [ControlBlock<'_>; 2] {
    [ControlBlock::new(page, side), ControlBlock::new(page, side.other())]
}

#[inline]
fn cma_of(page: &Page, side: Side, capability: Capability) -> Option<Cma<'_>> {
    let [own, theirs] = control_blocks(page, side);
    let Capability::Offered { own_pid, peer, .. } = capability else { return None };
    Some(Cma { own, theirs, peer, thread: thread_id(own_pid) })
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

/// The methods of [`Direct`](uhca_hal::direct::Direct), for this link.
impl Link {
    pub(super) fn lend(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: Memory,
        key: u32,
    ) -> Result<(), TxError> {
        let at = self.write(route, header, &[payload], true)?;
        if !header.operation.is_response() {
            self.note_request(&mut route.flight);
        }
        if let Some(lending) = &self.lending {
            let address = payload.address();
            let len = payload.len();
            lending.lend(Lent { at, qp: route.source, key, address, len }, payload);
            self.has_loans = true;
        }
        Ok(())
    }

    pub(super) fn grant(&mut self, name: GrantName, grant: &Grant) {
        if self.is_direct() && self.start_lending() {
            let has_cma = self.has_cma();
            self.lending.iter().for_each(|lending| lending.grant(name, grant, has_cma));
        }
    }

    pub(super) fn access(&mut self, route: &Route, name: GrantName, batch: &Batch) -> usize {
        let cma = cma_of(&self.page, self.side, self.capability);
        cma.map_or(0, |cma| grants::access(&cma, route, name, batch))
    }

    #[inline]
    pub(super) fn access_mapped(
        &mut self,
        route: &Route,
        name: GrantName,
        request: &MappedRequest,
    ) -> bool {
        // The pages outlive their process, and no system call would notice that it has ended.
        matches!(self.capability, Capability::Offered { can_map: true, .. })
            && self.is_peer_alive() == Some(true)
            && cma_of(&self.page, self.side, self.capability)
                .and_then(|cma| self.mappings.access(&cma, route, name, request))
                .unwrap_or(false)
    }
}
