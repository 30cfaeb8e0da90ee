//! Tells when the kernel's RDMA devices may have changed.
//!
//! RDMA netlink announces nothing before Linux 6.12, and uevents need no module. They are only a
//! trigger: not every network namespace gets them.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use netlink_sys::protocols::NETLINK_KOBJECT_UEVENT;
use netlink_sys::{Socket, SocketAddr};

use crate::source::receive;

/// The kernel's own group. udev repeats its messages in another.
const KERNEL_GROUP: u32 = 1;
/// A uevent is a path and at most 2 KiB of variables.
const DATAGRAM: usize = 8 << 10;

/// Call [`Self::drain`] when it is readable.
pub struct Uevents(Socket);

impl Uevents {
    pub fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_KOBJECT_UEVENT)?;
        socket.bind(&SocketAddr::new(0, KERNEL_GROUP))?;
        socket.set_non_blocking(true)?;
        Ok(Self(socket))
    }

    /// Reads all that waits, and says whether an RDMA device may have come, gone or been renamed.
    pub fn drain(&self) -> bool {
        let mut buffer = Vec::with_capacity(DATAGRAM);
        let mut changed = false;
        loop {
            match receive(&self.0, &mut buffer) {
                Ok(()) => changed |= is_infiniband(&buffer),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => changed = true,
                Err(error) => return changed || error.kind() != io::ErrorKind::WouldBlock,
            }
        }
    }
}

impl AsFd for Uevents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Uevents {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

fn is_infiniband(uevent: &[u8]) -> bool {
    uevent.split(|&byte| byte == 0).any(|variable| variable == b"SUBSYSTEM=infiniband")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_subsystem_itself_counts() {
        assert!(is_infiniband(
            b"add@/devices/virtual/infiniband/rxe0\0ACTION=add\0SUBSYSTEM=infiniband\0NAME=rxe0\0"
        ));
        assert!(!is_infiniband(b"add@/devices/uverbs0\0ACTION=add\0SUBSYSTEM=infiniband_verbs\0"));
        assert!(!is_infiniband(b"add@/devices/net/x\0SUBSYSTEM=net\0X=SUBSYSTEM=infiniband\0"));
        assert!(!is_infiniband(b""));
    }
}
