//! Messages to and from the socket of one umad file, many in each system call.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, MultiHeaders, Shutdown, recvmmsg, sendmmsg, shutdown};
use uhca_control::umad::{CHUNK_LEN, CHUNK_MARK, FileId, Header, MAX_LEN};
use uhca_subnet::umad::Message;
use uhca_wire::mad::MAD_LEN;
use zerocopy::{FromBytes, IntoBytes};

use crate::os::watch::{Wake, Watched, Watcher};

const BATCH: usize = 16;
const DATAGRAM_LEN: usize = CHUNK_MARK.len() + CHUNK_LEN;

/// What all sockets share.
pub struct Buffers {
    bytes: Vec<u8>,
    incoming: MultiHeaders<()>,
    outgoing: MultiHeaders<()>,
}

impl Buffers {
    pub fn new() -> Self {
        let [incoming, outgoing] = [(); 2].map(|()| MultiHeaders::preallocate(BATCH, None));
        Self { bytes: vec![0; BATCH * DATAGRAM_LEN], incoming, outgoing }
    }
}

/// What a socket holds after a batch has been read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Remaining {
    Empty,
    PerhapsMore,
    Closed,
}

pub struct Socket {
    id: FileId,
    fd: Watched<OwnedFd>,
    /// A long message whose chunks are still coming.
    partial: Option<Message>,
    unsent: VecDeque<Message>,
    /// How many datagrams of the first of `unsent` have left.
    sent: usize,
    /// The loop waits for room only while the socket is full,
    /// or each read of the program would wake the daemon.
    room: Option<Watched<OwnedFd>>,
}

impl Socket {
    pub fn new(id: FileId, fd: OwnedFd, watcher: &Watcher) -> io::Result<Self> {
        let fd = watcher.watch(fd, Wake::Mads(id))?;
        Ok(Self { id, fd, partial: None, unsent: VecDeque::new(), sent: 0, room: None })
    }

    pub fn rearm(&self) -> io::Result<()> {
        self.fd.rearm()
    }

    pub fn share(&self) -> io::Result<OwnedFd> {
        self.fd.try_clone()
    }

    /// Ends the file. To close this end is not enough, since the program may hold a copy.
    pub fn end(&self) {
        let _ = shutdown(self.fd.as_raw_fd(), Shutdown::Both);
    }

    /// Tells an issm file that it has the port. One that has gone is seen to by its end of file.
    pub fn grant(&self) {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let _ = nix::sys::socket::send(self.fd.as_raw_fd(), &[1], flags);
    }

    /// Gives `take` the messages that one batch completes.
    pub fn receive(&mut self, buffers: &mut Buffers, mut take: impl FnMut(Message)) -> Remaining {
        let mut rooms = buffers.bytes.chunks_mut(DATAGRAM_LEN);
        let mut slices: [_; BATCH] =
            std::array::from_fn(|_| [IoSliceMut::new(rooms.next().unwrap_or_default())]);
        let fd = self.fd.as_raw_fd();
        let flags = MsgFlags::MSG_DONTWAIT;
        let mut lengths = [0; BATCH];
        let mut count = 0;
        match recvmmsg(fd, &mut buffers.incoming, &mut slices, flags, None) {
            Ok(datagrams) => {
                for datagram in datagrams {
                    lengths[count] = datagram.bytes;
                    count += 1;
                }
            }
            Err(Errno::EAGAIN) => return Remaining::Empty,
            // The program has closed the file with messages unread. What it wrote still counts.
            Err(Errno::ECONNRESET | Errno::EINTR) => return Remaining::PerhapsMore,
            Err(_) => return Remaining::Closed,
        }
        for (room, &length) in buffers.bytes.chunks(DATAGRAM_LEN).zip(&lengths[..count]) {
            if length == 0 {
                return Remaining::Closed;
            }
            if let Some(message) = assemble(&mut self.partial, &room[..length]) {
                take(message);
            }
        }
        if count == BATCH { Remaining::PerhapsMore } else { Remaining::Empty }
    }

    /// Sends what `next` gives, as far as there is room.
    pub fn flush(
        &mut self,
        buffers: &mut Buffers,
        watcher: &Watcher,
        mut next: impl FnMut() -> Option<Message>,
    ) -> io::Result<()> {
        loop {
            while self.unsent.len() < BATCH
                && let Some(mut message) = next()
            {
                message.header.more = message.bytes.len().saturating_sub(MAD_LEN) as u32;
                self.unsent.push_back(message);
            }
            if self.unsent.is_empty() {
                self.room = None;
                return Ok(());
            }
            match self.send_batch(buffers) {
                Ok(count) => self.sent += count,
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) if self.room.is_none() => {
                    let fd = self.fd.try_clone()?;
                    self.room = Some(watcher.watch(fd, Wake::RoomForMads(self.id))?);
                    return Ok(());
                }
                Err(Errno::EAGAIN) => return Ok(()),
                // Nobody reads any more, but what was written before may still wait.
                Err(Errno::EPIPE | Errno::ECONNRESET) => {
                    self.unsent.clear();
                    self.sent = 0;
                }
                Err(errno) => return Err(errno.into()),
            }
            while let Some(rest) =
                self.unsent.front().and_then(|it| self.sent.checked_sub(datagrams(it).count()))
            {
                self.unsent.pop_front();
                self.sent = rest;
            }
        }
    }

    fn send_batch(&self, buffers: &mut Buffers) -> nix::Result<usize> {
        let all = self.unsent.iter().flat_map(datagrams).skip(self.sent);
        let batch: Vec<_> = all.take(BATCH).map(|parts| parts.map(IoSlice::new)).collect();
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        sendmmsg(self.fd.as_raw_fd(), &mut buffers.outgoing, &batch, [None; BATCH], [], flags)
            .map(Iterator::count)
    }
}

fn datagrams(message: &Message) -> impl Iterator<Item = [&[u8]; 2]> {
    let (start, rest) = message.bytes.split_at(message.bytes.len().min(MAD_LEN));
    let chunks = rest.chunks(CHUNK_LEN).map(|chunk| [CHUNK_MARK.as_slice(), chunk]);
    std::iter::once([message.header.as_bytes(), start]).chain(chunks)
}

/// Gives the message that `datagram` completes. What does not fit together is dropped.
fn assemble(partial: &mut Option<Message>, datagram: &[u8]) -> Option<Message> {
    let message = match (datagram.strip_prefix(&CHUNK_MARK), partial.take()) {
        (Some(chunk), message) => {
            let mut message = message?;
            message.header.more = message.header.more.checked_sub(chunk.len() as u32)?;
            message.bytes.extend_from_slice(chunk);
            message
        }
        (None, _) => {
            let (header, bytes) = Header::read_from_prefix(datagram).ok()?;
            (header.more as usize <= MAX_LEN).then(|| Message { header, bytes: bytes.to_vec() })?
        }
    };
    *partial = Some(message);
    partial.take_if(|message| message.header.more == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_message_is_put_together_and_a_broken_one_is_dropped() {
        let bytes: Vec<u8> = (0..100_000u32).map(|it| it as u8).collect();
        let header = Header { more: (bytes.len() - MAD_LEN) as u32, ..Header::default() };
        let message = Message { header, bytes };
        let whole: Vec<_> = datagrams(&message).map(|parts| parts.concat()).collect();
        let mut partial = None;
        let stream = whole[1..].iter().chain(&whole[..2]).chain(&whole);
        let got: Vec<_> = stream.filter_map(|it| assemble(&mut partial, it)).collect();
        assert_eq!(got, [Message { header: Header::default(), bytes: message.bytes }]);
    }
}
