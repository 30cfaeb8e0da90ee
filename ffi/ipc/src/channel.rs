//! Messages with file descriptors over a `SOCK_SEQPACKET` socket.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use borsh::{BorshDeserialize, BorshSerialize};
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, sendmsg, socketpair,
};
use uhca_control::message::{MAX_FDS, MAX_MESSAGE};

/// The kernel's SCM_MAX_FD. With room for as many, none can arrive unseen and leak.
const KERNEL_MAX_FDS: usize = 253;

/// One end of a connection. It blocks or not as its socket does, and never raises SIGPIPE.
#[derive(Debug)]
pub struct Channel<F = OwnedFd>(F);

impl Channel {
    /// Two connected, non-blocking ends.
    pub fn pair() -> io::Result<(Self, Self)> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let (a, b) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        Ok((Self(a), Self(b)))
    }
}

impl<F: AsFd> Channel<F> {
    pub fn on(socket: F) -> Self {
        Self(socket)
    }

    pub fn socket(&self) -> &F {
        &self.0
    }

    pub fn send(&self, message: &impl BorshSerialize, fds: &[BorrowedFd]) -> io::Result<()> {
        self.send_with(message, fds, MsgFlags::empty())
    }

    /// Never blocks, whatever a process that shares the socket has done to its flags.
    pub fn try_send(&self, message: &impl BorshSerialize, fds: &[BorrowedFd]) -> io::Result<()> {
        self.send_with(message, fds, MsgFlags::MSG_DONTWAIT)
    }

    /// The next message and its file descriptors. A closed connection gives `UnexpectedEof`, and
    /// a message that does not decode gives `InvalidData`.
    pub fn receive<M: BorshDeserialize>(&self) -> io::Result<(M, Vec<OwnedFd>)> {
        self.receive_with(MsgFlags::empty(), |fd| fd)
    }

    /// As [`Self::receive`], but never blocks.
    pub fn try_receive<M: BorshDeserialize>(&self) -> io::Result<(M, Vec<OwnedFd>)> {
        self.receive_with(MsgFlags::MSG_DONTWAIT, |fd| fd)
    }

    /// As [`Self::try_receive`]. `wrap` gets every file descriptor, also those of a bad message.
    pub fn try_receive_as<M: BorshDeserialize, T>(
        &self,
        wrap: impl FnMut(OwnedFd) -> T,
    ) -> io::Result<(M, Vec<T>)> {
        self.receive_with(MsgFlags::MSG_DONTWAIT, wrap)
    }

    /// As [`Self::try_receive`], but the message stays in the socket.
    pub fn try_peek<M: BorshDeserialize>(&self) -> io::Result<(M, Vec<OwnedFd>)> {
        self.receive_with(MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_PEEK, |fd| fd)
    }

    /// Throws the next message away, with its file descriptors.
    pub fn skip(&self) {
        let _ = nix::sys::socket::recv(self.0.as_fd().as_raw_fd(), &mut [], MsgFlags::MSG_DONTWAIT);
    }

    fn send_with(
        &self,
        message: &impl BorshSerialize,
        fds: &[BorrowedFd],
        flags: MsgFlags,
    ) -> io::Result<()> {
        let bytes = borsh::to_vec(message)?;
        if bytes.len() > MAX_MESSAGE {
            return Err(Errno::EMSGSIZE.into());
        }
        let raw: Vec<_> = fds.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&raw)];
        let control = if raw.is_empty() { &[][..] } else { &rights };
        let flags = flags | MsgFlags::MSG_NOSIGNAL;
        loop {
            match sendmsg::<()>(
                self.0.as_fd().as_raw_fd(),
                &[IoSlice::new(&bytes)],
                control,
                flags,
                None,
            ) {
                Err(Errno::EINTR) => {}
                result => return Ok(result.map(drop)?),
            }
        }
    }

    fn receive_with<M: BorshDeserialize, T>(
        &self,
        flags: MsgFlags,
        wrap: impl FnMut(OwnedFd) -> T,
    ) -> io::Result<(M, Vec<T>)> {
        let mut bytes = Vec::with_capacity(MAX_MESSAGE);
        let mut control = nix::cmsg_space!([i32; KERNEL_MAX_FDS]);
        let flags = flags | MsgFlags::MSG_CMSG_CLOEXEC;
        let outcome = loop {
            match receive_into(self.0.as_fd(), &mut bytes, &mut control, flags) {
                Err(Errno::EINTR) => {}
                result => break result?,
            }
        };
        let fds: Vec<_> = take_fds(&control).into_iter().map(wrap).collect();
        // The control data is cut short only when this process can open no more files.
        if outcome.contains(MsgFlags::MSG_CTRUNC) {
            return Err(Errno::EMFILE.into());
        }
        if bytes.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if outcome.contains(MsgFlags::MSG_TRUNC) || fds.len() > MAX_FDS {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the message is too large"));
        }
        Ok((borsh::from_slice(&bytes)?, fds))
    }
}

/// Fills the capacity of `bytes`. nix would need it cleared, which takes longer than the call.
#[allow(unsafe_code)]
fn receive_into(
    socket: BorrowedFd,
    bytes: &mut Vec<u8>,
    control: &mut [u8],
    flags: MsgFlags,
) -> nix::Result<MsgFlags> {
    let mut room = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.capacity() };
    // SAFETY: the header is plain data, both buffers have the sizes given, and the kernel has filled
    // as much of the first as it says.
    unsafe {
        let mut header: libc::msghdr = std::mem::zeroed();
        header.msg_iov = &raw mut room;
        header.msg_iovlen = 1;
        header.msg_control = control.as_mut_ptr().cast();
        header.msg_controllen = control.len();
        let len = Errno::result(libc::recvmsg(socket.as_raw_fd(), &raw mut header, flags.bits()))?;
        bytes.set_len(len as usize);
        Ok(MsgFlags::from_bits_truncate(header.msg_flags))
    }
}

/// The files in control data that was zero before the call. nix does not show those of a message
/// that was cut short, and they would stay open.
#[allow(unsafe_code)]
fn take_fds(mut control: &[u8]) -> Vec<OwnedFd> {
    const WORD: usize = size_of::<usize>();
    let rights = [libc::SOL_SOCKET, libc::SCM_RIGHTS].map(i32::to_ne_bytes);
    let mut fds = Vec::new();
    while let Some(len) = control.first_chunk().copied().map(usize::from_ne_bytes)
        && let Some((kind, data)) = control.get(WORD..len).and_then(|it| it.split_at_checked(8))
    {
        if kind == rights.as_flattened() {
            // SAFETY: the kernel has just opened these for this process, and nothing else knows them.
            let own = |fd: &[u8; 4]| unsafe { OwnedFd::from_raw_fd(i32::from_ne_bytes(*fd)) };
            fds.extend(data.as_chunks().0.iter().map(own));
        }
        control = control.get(len.next_multiple_of(WORD)..).unwrap_or_default();
    }
    fds
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0
    }
}

impl<F: AsFd> AsFd for Channel<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_arrives_with_its_descriptors() {
        let (a, b) = Channel::pair().unwrap();
        a.send(&7u32, &[a.as_fd()]).unwrap();
        let (value, fds) = b.receive::<u32>().unwrap();
        assert_eq!((value, fds.len()), (7, 1));
        drop(fds);

        a.send(&7u8, &[]).unwrap();
        assert_eq!(b.receive::<u32>().unwrap_err().kind(), io::ErrorKind::InvalidData);
        assert_eq!(b.receive::<u32>().unwrap_err().kind(), io::ErrorKind::WouldBlock);
        drop(a);
        assert_eq!(b.receive::<u32>().unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
