//! Keeps files open for as long as any process holds one file descriptor.
//!
//! A vault is a socket whose queue has the files in flight. The first is the socket's own peer, so
//! whoever opens the vault can add more.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::channel::Channel;
use crate::udp;

/// The send buffer to ask for, which `net.core.wmem_max` usually cuts down. Each file takes under 1
/// KiB.
const SEND_BUFFER: i32 = 4 << 20;

pub struct Vault {
    queue: Channel,
    slot: Channel,
}

impl Vault {
    pub fn new() -> io::Result<Self> {
        let (queue, slot) = Channel::pair()?;
        udp::set(&slot, libc::SOL_SOCKET, libc::SO_SNDBUF, SEND_BUFFER)?;
        let vault = Self { queue, slot };
        vault.add(vault.slot.as_fd()).map(|()| vault)
    }

    /// The vault behind `fd`, and copies of its files in their order. They stay in it.
    pub fn open(fd: OwnedFd) -> io::Result<(Self, Vec<OwnedFd>)> {
        udp::set(&fd, libc::SOL_SOCKET, libc::SO_PEEK_OFF, 0)?;
        let queue = Channel::from(fd);
        let mut files = Vec::new();
        loop {
            match queue.try_peek::<u8>() {
                Ok((_, fds)) => files.extend(fds),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        let mut files = files.into_iter();
        let slot = files.next().ok_or(io::ErrorKind::UnexpectedEof)?.into();
        Ok((Self { queue, slot }, files.collect()))
    }

    pub fn add(&self, file: BorrowedFd) -> io::Result<()> {
        self.slot.try_send(&0u8, &[file])
    }

    /// Lets go of the files, whoever else holds the vault.
    pub fn empty(self) {
        while self.queue.try_receive::<u8>().is_ok() {}
    }
}

impl AsFd for Vault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_outlast_each_owner_in_their_order_until_it_is_emptied() {
        let (mut vault, mut ends) = (Vault::new().unwrap(), Vec::new());
        let held = vault.as_fd().try_clone_to_owned().unwrap();
        for count in 1..=3 {
            let (near, far) = Channel::pair().unwrap();
            vault.add(far.as_fd()).unwrap();
            ends.push(near);
            drop((far, vault));
            let files;
            (vault, files) = Vault::open(held.try_clone().unwrap()).unwrap();
            assert_eq!(files.len(), count);
            for (file, end) in files.into_iter().zip(&ends) {
                Channel::from(file).send(&count, &[]).unwrap();
                assert_eq!(end.receive::<usize>().unwrap().0, count);
            }
        }
        vault.empty();
        assert_eq!(ends[0].receive::<usize>().unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
