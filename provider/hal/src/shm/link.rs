//! The connection between two endpoints: a shared page, and a socket that wakes the other side and
//! tells when it has gone.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType};
use uhca_control::link::{self, Ring, Side};
use uhca_control::message::Peer;
use uhca_ipc::shared::{Page, Rights};
use uhca_wire::Header;

use super::bell;
use super::ring::{Corrupt, Cursor, Reader, Writer};
use crate::{Arrival, Memory, Refusal, Route};

/// One call takes at most so many slots and bytes, so that acknowledgements go out in time and
/// other links get their turn.
const BATCH: (usize, usize) = (64, 128 * 1024);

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
        Self { peer, page, side, socket, writer, reader, prodded: None }
    }

    #[inline]
    fn outgoing(&self) -> Ring<'_> {
        Ring::new(&self.page, self.side)
    }

    #[inline]
    fn incoming(&self) -> Ring<'_> {
        Ring::new(&self.page, self.side.other())
    }

    /// With `wake`, a full ring is followed by a wake-up once it has room.
    #[inline]
    pub fn write(
        &mut self,
        route: &Route,
        header: &Header,
        payload: &[Memory],
        mut wake: bool,
    ) -> Result<(), Refusal> {
        let ring = Ring::new(&self.page, self.side);
        loop {
            match self.writer.write(&ring, route, header, payload) {
                Err(Refusal::Busy) if std::mem::take(&mut wake) => bell::ask(ring.writer_asleep),
                result => return result,
            }
        }
    }

    /// Wakes the peer for what was written, if it sleeps.
    #[inline]
    pub fn announce(&self) {
        if bell::is_due(self.outgoing().reader_asleep) {
            self.ring_bell();
        }
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        self.reader.is_ready(&self.incoming())
    }

    #[inline]
    pub fn read(&mut self, mut deliver: impl FnMut(&Arrival)) -> Result<(), Corrupt> {
        let ring = Ring::new(&self.page, self.side.other());
        let (mut slots, mut bytes) = (0, 0);
        while slots < BATCH.0 && bytes < BATCH.1 && self.reader.is_ready(&ring) {
            bytes += self.reader.read(&ring, &mut deliver)?;
            slots += 1;
        }
        if bell::is_due(ring.writer_asleep) {
            self.ring_bell();
        }
        Ok(())
    }

    pub fn arm(&self, wake: bool) {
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
        let _ = socket::send(self.socket.as_raw_fd(), &[0], flags);
    }

    /// Takes the wake-ups out of the socket, and says whether the peer is still there.
    pub fn answer_bell(&self) -> bool {
        let received = socket::recv(self.socket.as_raw_fd(), &mut [0; 256], MsgFlags::MSG_DONTWAIT);
        matches!(received, Ok(1..) | Err(Errno::EAGAIN | Errno::EINTR))
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
