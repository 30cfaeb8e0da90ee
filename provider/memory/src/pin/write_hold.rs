//! Holding up the threads that write to pages while those are replaced by a copy.

use std::ops::Range;

use nix::sys::signal::{SigSet, SigmaskHow};

use super::kernel::{self, call};

// These are from linux/userfaultfd.h.
const UFFD_API: usize = 0xaa;
const UFFD_USER_MODE_ONLY: usize = 1;
const UFFDIO_API: usize = 0xc018_aa3f;
const UFFDIO_REGISTER: usize = 0xc020_aa00;
const UFFDIO_UNREGISTER: usize = 0x8010_aa01;
const UFFDIO_WAKE: usize = 0x8010_aa02;
const UFFDIO_WRITEPROTECT: usize = 0xc018_aa06;
const UFFDIO_REGISTER_MODE_WP: usize = 2;
const UFFDIO_WRITEPROTECT_MODE_WP: usize = 1;

/// A userfaultfd that nobody reads. Until this is dropped, a write to the pages sleeps; then it is
/// made again, to whatever lies there.
pub struct WriteHold {
    fd: usize,
    pages: Range<usize>,
    /// The thread's signals wait too, since a handler that wrote to the pages would sleep for good.
    signals: SigSet,
}

impl WriteHold {
    /// Fails where seccomp forbids userfaultfd, and before Linux 5.19.
    pub fn new(pages: &Range<usize>) -> nix::Result<Self> {
        let signals = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        // SAFETY: the call only makes a descriptor.
        let open = |flags| unsafe {
            call(libc::SYS_userfaultfd, [libc::O_CLOEXEC as usize | flags, 0, 0, 0, 0])
        };
        // Only a privileged process may hold up system calls. In any other they fail with EFAULT.
        let fd = open(0).or_else(|_| open(UFFD_USER_MODE_ONLY));
        let fd = fd.inspect_err(|_| _ = signals.thread_set_mask())?;
        let hold = Self { fd, pages: pages.clone(), signals };
        hold.ioctl(UFFDIO_API, [UFFD_API, 0, 0, 0])?;
        // A page that has never been touched cannot be protected.
        kernel::advise(pages, libc::MADV_POPULATE_READ)?;
        hold.on_pages(UFFDIO_REGISTER, UFFDIO_REGISTER_MODE_WP)?;
        hold.on_pages(UFFDIO_WRITEPROTECT, UFFDIO_WRITEPROTECT_MODE_WP)?;
        Ok(hold)
    }

    fn on_pages(&self, request: usize, mode: usize) -> nix::Result<()> {
        self.ioctl(request, [self.pages.start, self.pages.len(), mode, 0])
    }

    fn ioctl(&self, request: usize, mut words: [usize; 4]) -> nix::Result<()> {
        let argument = words.as_mut_ptr().expose_provenance();
        // SAFETY: no structure of these requests has more than four words, and none changes memory.
        unsafe { call(libc::SYS_ioctl, [self.fd, request, argument, 0, 0]) }.map(drop)
    }
}

impl Drop for WriteHold {
    fn drop(&mut self) {
        // Closing would not do: a child that was forked meanwhile has the descriptor too.
        let _ = self.on_pages(UFFDIO_UNREGISTER, 0);
        let _ = self.on_pages(UFFDIO_WAKE, 0);
        // SAFETY: the descriptor is ours alone.
        unsafe { kernel::close(self.fd) };
        let _ = self.signals.thread_set_mask();
    }
}
