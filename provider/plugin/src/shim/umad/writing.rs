//! `write` on a umad file. It does not wait for the daemon's answer.

use std::io::IoSlice;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, sendmsg};
use uhca_control::umad::{CHUNK_LEN, CHUNK_MARK, Header, Transaction, UmadReply, UmadRequest};
use uhca_wire::mad::{MAD_LEN, Mad};
use zerocopy::IntoBytes;

use super::pending::Pending;
use super::{File, ask, invalid};
use crate::process::fork::lock;

impl File {
    pub fn write(&self, fd: BorrowedFd, record: &[u8]) -> Result<usize, Errno> {
        let parts = record.split_at_checked(self.header_len());
        let (given, message) = parts.ok_or_else(|| invalid("the header is cut short"))?;
        let (start, rest) = message.split_at(message.len().min(MAD_LEN));
        let mut header = Header::default();
        header.as_mut_bytes()[..given.len()].copy_from_slice(given);
        header.more = rest.len() as u32;
        header.reserved = 0;

        let _turn = lock(&self.writer);
        self.admit(&header, &Mad::from_prefix(start), message.len())?;
        send(fd, [header.as_bytes(), start])?;
        rest.chunks(CHUNK_LEN).try_for_each(|chunk| send(fd, [&CHUNK_MARK, chunk]))?;
        Ok(record.len())
    }

    fn admit(&self, header: &Header, mad: &Mad, len: usize) -> Result<(), Errno> {
        let agent = lock(&self.agent_table).agents.get(header.agent as usize).copied().flatten();
        let agent = agent.ok_or_else(|| invalid("the file has no such agent"))?;
        agent.check_send(self.port, mad, len).map_err(invalid)?;
        if mad.is_response() || mad.is_rmpp_active() && !agent.has_rmpp() {
            return Ok(());
        }
        let transaction = Transaction::of(header, mad);
        if self.is_in_flight(transaction) {
            return Err(invalid("a request with that transaction id is still in flight"));
        }
        if header.timeout_ms != 0 {
            lock(&self.agent_table).unanswered.insert(transaction, Pending::new(header, mad));
        }
        Ok(())
    }

    /// Only the daemon knows whether a request whose outcome is unread is still in flight. Without
    /// a daemon the request stays in flight until it times out.
    fn is_in_flight(&self, transaction: Transaction) -> bool {
        let may_be =
            lock(&self.agent_table).unanswered.get(&transaction).is_some_and(|it| !it.has_ended);
        let question = UmadRequest::AskInFlight { file: self.id, transaction };
        may_be && !matches!(ask(question), Ok((UmadReply::InFlight(false), _)))
    }
}

/// The daemon never waits for a program, so a wait for room does not take long.
fn send(fd: BorrowedFd, parts: [&[u8]; 2]) -> Result<(), Errno> {
    let parts = parts.map(IoSlice::new);
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    loop {
        match sendmsg::<()>(fd.as_raw_fd(), &parts, &[], flags, None) {
            Err(Errno::EAGAIN) => {
                _ = poll(&mut [PollFd::new(fd, PollFlags::POLLOUT)], PollTimeout::NONE)
            }
            Err(Errno::EINTR) => {}
            Err(Errno::EPIPE | Errno::ECONNRESET) => return Err(Errno::EIO),
            result => return result.map(drop),
        }
    }
}
