//! The connection between two endpoints: a shared page, and a socket that wakes the other side and
//! tells when it has gone.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType};
use uhca_control::link::{self, Desk, Ring, Side};
use uhca_control::message::Peer;
use uhca_ipc::cancel::uncancellable;
use uhca_ipc::shared::{Page, Rights};
use uhca_wire::{Header, Qpn, Reth};

use super::bell;
use super::lending::{self, Lending, Lent, Site};
use super::reach::Reach;
use super::ring::{Corrupt, Cursor, Reader, Writer};
use crate::direct::{Grant, Scope};
use crate::memory::Process;
use crate::{Arrival, Memory, Refusal, Route};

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

#[derive(Debug)]
pub struct Link {
    pub peer: Peer,
    page: Page,
    side: Side,
    socket: OwnedFd,
    writer: Writer,
    reader: Reader,
    /// How far the peer had read at the last [`Self::prod`], and whether that rang.
    prodded: Option<(Cursor, bool)>,
    /// Whether a full ring is to be followed by a wake-up once it has room.
    armed: bool,
    /// Whether the ring has been found empty since the last read.
    was_quiet: bool,
    standing: Standing,
    lending: Lending,
}

impl Link {
    /// Makes a link. `offer` hands its page and the far end of its socket to the peer.
    pub fn create(offer: impl FnOnce([BorrowedFd; 2]) -> io::Result<Peer>) -> io::Result<Self> {
        let (page, memory) = Page::create("uhca-link", link::WORDS, Rights::ReadWrite)?;
        let (near, far) = socket::socketpair(
            AddressFamily::Unix,
            SockType::Stream,
            None,
            SockFlag::SOCK_CLOEXEC,
        )?;
        let peer = offer([memory.as_fd(), far.as_fd()])?;
        Ok(Self::new(peer, page, Side::Creator, near))
    }

    pub fn accept(peer: Peer, [memory, socket]: [OwnedFd; 2]) -> io::Result<Self> {
        let page = Page::open(memory.as_fd(), link::WORDS, Rights::ReadWrite)?;
        Ok(Self::new(peer, page, Side::Acceptor, socket))
    }

    fn new(peer: Peer, page: Page, side: Side, socket: OwnedFd) -> Self {
        let (writer, reader) = Default::default();
        Self {
            peer,
            page,
            side,
            socket,
            writer,
            reader,
            prodded: None,
            armed: false,
            was_quiet: false,
            standing: Standing::Apart,
            lending: Lending::default(),
        }
    }

    /// Lets a peer of the same user reach this process's memory. Call it before the first write.
    pub fn offer_memory(&mut self) {
        if let Some(own) = self.peer.same_user.then(Process::own).flatten() {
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
    pub fn is_direct(&mut self) -> bool {
        if desks(&self.page, self.side)[1].borrows().load(Ordering::Acquire) == 0 {
            return false;
        }
        // Nothing is ever read from the link that this side made, if the peer has made one too.
        if let Standing::Untried(own) = self.standing {
            self.try_reach(own);
        }
        matches!(self.standing, Standing::Within { .. })
    }

    /// Helps a peer that is fetching what was lent, and says whether it did.
    #[inline]
    pub fn help(&mut self) -> bool {
        !self.lending.loans.is_empty() && {
            self.lending.settle(&Ring::new(&self.page, self.side));
            reach(&self.page, self.side, self.standing)
                .is_some_and(|reach| self.lending.help(&reach))
        }
    }

    pub fn has_loans(&self) -> bool {
        !self.lending.loans.is_empty()
    }

    /// With no scope, everything.
    pub fn retract(&mut self, scope: Option<Scope>) {
        self.lending.retract(
            &Ring::new(&self.page, self.side),
            desks(&self.page, self.side),
            scope,
        );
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
    pub fn write(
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

    #[inline(always)]
    pub fn ride(&mut self, route: &Route, header: &Header) -> bool {
        self.writer.ride(&Ring::new(&self.page, self.side), route, header)
    }

    /// Shows the peer all that was written, and wakes it if it sleeps.
    #[inline]
    pub fn announce(&mut self) {
        self.writer.publish(&Ring::new(&self.page, self.side));
        if bell::is_due(self.outgoing().reader_asleep) {
            self.ring_bell();
        }
    }

    #[inline(always)]
    pub fn is_ready(&mut self) -> bool {
        let is_ready = self.reader.is_ready(&self.incoming());
        self.was_quiet |= !is_ready;
        is_ready
    }

    #[inline]
    pub fn read(&mut self, mut deliver: impl FnMut(&Arrival)) -> Result<(), Corrupt> {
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

    pub fn arm(&mut self, wake: bool) {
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
    pub fn prod(&mut self) {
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
    pub fn shares_cpu(&self, cpu: usize) -> bool {
        let (own, word) = (self.outgoing().writer_cpu, cpu as u64 + 1);
        if own.load(Ordering::Relaxed) != word {
            own.store(word, Ordering::Relaxed);
        }
        self.incoming().writer_cpu.load(Ordering::Relaxed) == word
    }

    fn ring_bell(&self) {
        // A full socket wakes the peer anyway, and a closed one shows in `answer_bell`.
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let _ = uncancellable(|| socket::send(self.socket.as_raw_fd(), &[0], flags));
    }

    /// Takes the wake-ups out of the socket, and says whether the peer is still there.
    pub fn answer_bell(&self) -> bool {
        let received = socket::recv(self.socket.as_raw_fd(), &mut [0; 256], MsgFlags::MSG_DONTWAIT);
        matches!(received, Ok(1..) | Err(Errno::EAGAIN | Errno::EINTR))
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
    Some(Reach { own, theirs, peer, own_pid })
}

/// The methods of [`Direct`](crate::direct::Direct), for this link.
impl Link {
    pub fn lend(
        &mut self,
        route: &Route,
        header: &Header,
        payload: Memory,
        key: u32,
    ) -> Result<(), Refusal> {
        let at = self.write(route, header, &[payload], true)?;
        self.lending.loans.push_back(Lent {
            at,
            qp: route.source,
            key,
            address: payload.address(),
            len: payload.len(),
        });
        Ok(())
    }

    pub fn grant(&mut self, route: &Route, site: Site, peer: Qpn, grant: &Grant) {
        self.lending.grant(desks(&self.page, self.side), route, site, peer, grant);
    }

    pub fn access(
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

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
