//! `read` on a umad file.

use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{MsgFlags, recvmsg};
use uhca_control::umad::{CHUNK_MARK, Header, Transaction};
use uhca_wire::mad::{MAD_LEN, Mad};
use zerocopy::IntoBytes;

use super::file::{Reader, Start};
use super::{File, invalid};
use crate::process::fork::lock;
use crate::process::logging;

/// opensm logs a failed read and tries again at once, which would fill the disk.
const PAUSE_WHEN_GONE: Duration = Duration::from_millis(200);
/// How long the next chunk of a message may take. A daemon may have ended in the middle of one.
const CHUNK_TIMEOUT_MS: u16 = 10_000;

impl File {
    /// Gives EAGAIN if there is no message, whether or not the file blocks.
    pub fn read(&self, fd: BorrowedFd, buffer: &mut [u8]) -> Result<usize, Errno> {
        let mut reader = lock(&self.reader);
        let result = loop {
            if let Some(result) = self.read_message(&mut reader, fd, buffer).transpose() {
                break result;
            }
        };
        if result == Err(Errno::EIO) {
            if std::mem::replace(&mut reader.is_gone, true) {
                std::thread::sleep(PAUSE_WHEN_GONE);
            } else {
                logging::complain(format_args!(
                    "the fabric was unloaded, or its daemon was stopped"
                ));
            }
        }
        result
    }

    /// Gives `None` if it has passed over a message.
    fn read_message(
        &self,
        reader: &mut Reader,
        fd: BorrowedFd,
        out: &mut [u8],
    ) -> Result<Option<usize>, Errno> {
        let too_small = || invalid("the buffer has no room for the header and one MAD");
        let header_len = self.header_len();
        let (header_room, room) = out.split_at_mut_checked(header_len).ok_or_else(too_small)?;
        // A message that is refused must stay in the socket, or `poll` would not show it.
        if room.len() < MAD_LEN
            && (reader.held.is_some() || take_start(fd, MsgFlags::MSG_PEEK)?.len > room.len())
        {
            return Err(too_small());
        }
        let mut start = reader.held.take().map_or_else(|| take_start(fd, MsgFlags::empty()), Ok)?;
        let Start { header, mad, len } = &mut start;
        let total = *len + header.more as usize;
        if header.status == 0 {
            header.length = (header_len + total) as u32;
        }
        header_room
            .copy_from_slice(&Header { more: 0, reserved: 0, ..*header }.as_bytes()[..header_len]);
        room[..*len].copy_from_slice(&mad.0[..*len]);
        let Some(rest) = room.get_mut(*len..total) else {
            reader.held = Some(start);
            return Err(Errno::ENOSPC);
        };
        if !take_chunks(fd, rest)? {
            return Ok(None);
        }
        let is_outcome = mad.is_response() != (header.status != 0);
        let was_awaited = is_outcome
            && lock(&self.agent_table).unanswered.remove(&Transaction::of(header, mad)).is_some();
        let is_second = header.reserved == Header::AFTER_RESTART && !was_awaited;
        Ok((!is_second).then_some(header_len + total))
    }
}

fn take_start(fd: BorrowedFd, flags: MsgFlags) -> Result<Start, Errno> {
    let mut header = Header::default();
    let mut mad = Mad([0; MAD_LEN]);
    let len = receive(fd, [header.as_mut_bytes(), &mut mad.0], flags)?;
    // A chunk is here only if two processes read one file at once, or it came too late.
    let len = len.checked_sub(Header::LEN).filter(|_| header.agent.as_bytes() != CHUNK_MARK);
    Ok(Start { header, mad, len: len.ok_or(Errno::EPROTO)? })
}

/// Reads the chunks of a long message, and says whether they have all come.
fn take_chunks(fd: BorrowedFd, mut room: &mut [u8]) -> Result<bool, Errno> {
    while !room.is_empty() {
        let mut mark = [0; CHUNK_MARK.len()];
        match receive(fd, [&mut mark, &mut []], MsgFlags::MSG_PEEK) {
            Ok(_) if mark != CHUNK_MARK => return Ok(false),
            Ok(_) => {
                let len = receive(fd, [&mut mark, room], MsgFlags::empty())?;
                room = &mut room[len.saturating_sub(mark.len())..];
            }
            Err(Errno::EAGAIN | Errno::EINTR) => {
                if poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], CHUNK_TIMEOUT_MS) == Ok(0) {
                    return Ok(false);
                }
            }
            Err(errno) => return Err(errno),
        }
    }
    Ok(true)
}

fn receive(fd: BorrowedFd, parts: [&mut [u8]; 2], flags: MsgFlags) -> Result<usize, Errno> {
    let mut parts = parts.map(IoSliceMut::new);
    let flags = flags | MsgFlags::MSG_DONTWAIT;
    match recvmsg::<()>(fd.as_raw_fd(), &mut parts, None, flags).map(|got| got.bytes) {
        // The kernel's file gives EIO too once its device has been removed.
        Ok(0) | Err(Errno::ECONNRESET) => Err(Errno::EIO),
        result => result,
    }
}
