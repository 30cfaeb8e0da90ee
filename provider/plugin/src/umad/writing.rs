//! `write` on a umad file. It does not wait for the daemon's word.

#![forbid(unsafe_code)]

use std::io::IoSlice;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::poll::PollFlags;
use nix::sys::socket::{MsgFlags, sendmsg};
use uhca_control::umad::{CHUNK_LEN, CHUNK_MARK, Header, Transaction, UmadReply, UmadRequest};
use uhca_wire::mad::{MAD_LEN, Mad};
use zerocopy::IntoBytes;

use super::file::insist;
use super::{File, call, invalid};
use crate::fork::lock;

impl File {
    pub fn write(&self, fd: BorrowedFd, record: &[u8]) -> Result<usize, Errno> {
        let parts = record.split_at_checked(self.header_len());
        let (given, message) = parts.ok_or_else(|| invalid("the header is cut short"))?;
        let (start, rest) = message.split_at(message.len().min(MAD_LEN));
        let mut header = Header::default();
        header.as_mut_bytes()[..given.len()].copy_from_slice(given);
        header.more = rest.len() as u32;

        let _turn = lock(&self.writer);
        if let Some(transaction) = self.admit(&header, &Mad::from_prefix(start), message.len())? {
            let question = UmadRequest::AskInFlight { file: self.id, transaction };
            if call(question)?.0 == UmadReply::InFlight(true) {
                return Err(invalid("a request with that transaction id is still in flight"));
            }
        }
        send(fd, [header.as_bytes(), start])?;
        rest.chunks(CHUNK_LEN).try_for_each(|chunk| send(fd, [&CHUNK_MARK, chunk]))?;
        Ok(record.len())
    }

    /// Gives the transaction if it may be a duplicate, which only the daemon can tell.
    fn admit(&self, header: &Header, mad: &Mad, len: usize) -> Result<Option<Transaction>, Errno> {
        let mut state = lock(&self.state);
        let agent = state.agents.get(header.agent as usize).copied().flatten();
        let agent = agent.ok_or_else(|| invalid("the file has no such agent"))?;
        agent.check_send(self.port, mad, len).map_err(invalid)?;
        if mad.is_response() || mad.is_rmpp_active() && !agent.has_rmpp() {
            return Ok(None);
        }
        let transaction = Transaction::of(header, mad);
        let is_known = match header.timeout_ms {
            0 => state.unanswered.contains(&transaction),
            _ => !state.unanswered.insert(transaction),
        };
        Ok(is_known.then_some(transaction))
    }
}

fn send(fd: BorrowedFd, parts: [&[u8]; 2]) -> Result<(), Errno> {
    let (parts, flags) = (parts.map(IoSlice::new), MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
    match insist(fd, PollFlags::POLLOUT, || sendmsg::<()>(fd.as_raw_fd(), &parts, &[], flags, None))
    {
        Err(Errno::EPIPE | Errno::ECONNRESET) => Err(Errno::EIO),
        result => result.map(drop),
    }
}
