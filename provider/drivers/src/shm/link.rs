//! The connection between two endpoints: a shared page, and each other's doorbell.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use uhca_control::message::Peer;
use uhca_hal::receipt::{Inquiry, ReceiptBook, Responder};
use uhca_hal::{Arrival, Flight, Memory, Route, TxError};
use uhca_pages::device::DevicePort;
use uhca_pages::doorbell::Doorbell;
use uhca_pages::link::{self, Ring, Side};
use uhca_pages::shared::{Page, Rights};
use uhca_wire::{Header, Qpn};

use super::direct::DirectAccess;
use super::lending::Lent;
use super::ring::{Corrupt, Cursor, Reader, Writer};
use super::{receipts, wakeup};

/// One call takes at most so many slots and bytes, so that acknowledgements go out in time and
/// other links get their turn.
const BATCH: Taken = Taken { slots: 64, bytes: 128 * 1024 };

/// What one call has taken from a ring.
#[derive(Debug, Clone, Copy)]
pub(super) struct Taken {
    pub slots: usize,
    pub bytes: usize,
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
    pub(super) direct: DirectAccess,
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
        let page = Arc::new(page);
        Self {
            peer,
            direct: DirectAccess::new(page.clone(), side),
            page,
            side,
            doorbell,
            writer: Writer::default(),
            reader: Reader::default(),
            kicked: None,
            armed: false,
            owes_fence: false,
            was_quiet: false,
            backlog_end: 0,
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

    /// As [`Self::write`], but a full ring leads to no wake-up.
    #[inline(always)]
    pub(super) fn write_at_once(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: Memory,
    ) -> bool {
        if self.piggyback_ack(route, header) {
            return true;
        }
        let ring = Ring::new(&self.page, self.side);
        let is_written = self.writer.write(&ring, route, header, &[payload], false).is_ok();
        if is_written && !header.operation.is_response() {
            self.note_request(&mut route.flight);
        }
        is_written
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

    /// Writes a burst whose payload the peer is to fetch.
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
        let (address, len) = (payload.address(), payload.len());
        self.direct.lend(Lent { at, qp: route.source, key, address, len }, payload);
        Ok(())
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

    #[inline(always)]
    pub(super) fn read(&mut self, mut deliver: impl FnMut(&Arrival)) -> Result<Taken, Corrupt> {
        self.direct.on_peer_wrote();
        let ring = Ring::new(&self.page, self.side.other());
        let cma = || self.direct.cma();
        let start = self.reader.read;
        let mut slots = 0;
        let mut bytes = 0;
        // A message after a silence is likely to be alone, and to look for another is a cache miss.
        let is_alone = std::mem::take(&mut self.was_quiet) && !self.armed;
        while slots < BATCH.slots && bytes < BATCH.bytes && self.reader.is_ready(&ring) {
            bytes += self.reader.read(&ring, cma, &mut deliver)?;
            slots += 1;
            if is_alone && bytes > 0 {
                break;
            }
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
        Ok(Taken { slots, bytes })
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
