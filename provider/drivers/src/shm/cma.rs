//! Cross-memory attach (CMA): access to a peer's memory, which the peer can revoke at any moment.
//!
//! Each access rests on a *validity word*, which the owner of the memory can clear. The accessor
//! writes the ranges into its control block, marks itself busy, and reads the validity word; the
//! owner clears the validity word, and checks whether the accessor is busy. With a fence inside
//! each, either the access does not start or the owner waits for it. An accessor that is stopped
//! need not be waited for: the owner spoils the first range, which the kernel has yet to read, and
//! an access to a mapping starts again with the validity word.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::{Duration, Instant};

use uhca_pages::link::ControlBlock;

use uhca_hal::memory::{self, Fault, Lender, Memory, Process};

/// A fetch of this size is worth sharing with the lender, whose CPU would otherwise be idle.
const LEAST_SHARED: usize = 64 * 1024;
/// Far longer than half of the largest loan takes.
const LONGEST_SPIN: Duration = Duration::from_micros(500);
/// After [`LONGEST_SPIN`] the owner sleeps this long between checks, since the accessor may need
/// its CPU.
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// No process has memory at this address, so the kernel ends a transfer that starts there.
const CALLED_OFF: u64 = 1 << 63;

// The phases of a shared copy, in the low bits of its word. Above them is a serial number.
const OFFERED: u64 = 1;
const TAKEN: u64 = 2;
const DONE: u64 = 3;

/// What one side of a link needs to access the other's memory.
#[derive(Clone, Copy)]
pub struct Cma<'a> {
    pub own: ControlBlock<'a>,
    pub theirs: ControlBlock<'a>,
    pub peer: Process,
    /// The id of the calling thread.
    pub thread: u64,
}

impl Cma<'_> {
    /// Transfers between `local` and the peer's `address` while `validity` holds `expected`.
    pub fn access(
        &self,
        validity: (&AtomicU64, u64),
        write: bool,
        address: u64,
        local: &[Memory],
    ) -> bool {
        let len = memory::total(local);
        self.access_ranges(validity, write, &[[address, len as u64]], local) == len
    }

    /// As [`Self::access`], for ranges that are each an address and a length. Says how many bytes went.
    pub fn access_ranges(
        &self,
        (validity, expected): (&AtomicU64, u64),
        write: bool,
        ranges: &[[u64; 2]],
        local: &[Memory],
    ) -> usize {
        let words = &self.own.ranges()[..2 + 2 * ranges.len()];
        let cookie = self.peer.cookie_range(write);
        for (word, &value) in words.iter().zip(cookie.iter().chain(ranges.as_flattened())) {
            word.store(value, Release);
        }
        self.while_busy(|| {
            let is_valid = validity.load(Relaxed) == expected;
            if is_valid { self.peer.transfer(words, write, local) } else { 0 }
        })
    }

    /// Runs a restartable access to a mapping, which reads its validity word itself.
    #[inline(always)]
    pub fn access_mapped(&self, access: impl FnOnce() -> bool) -> bool {
        self.own.ranges()[0].store(0, Release);
        self.while_busy(access)
    }

    #[inline(always)]
    fn while_busy<T>(&self, access: impl FnOnce() -> T) -> T {
        self.own.busy().store(self.thread, Release);
        fence(SeqCst);
        let outcome = access();
        self.own.busy().store(0, Release);
        outcome
    }

    /// The shared copy that the peer has offered, if any: its state word, the source here, its
    /// target and length.
    #[inline]
    pub fn offered_copy(&self) -> Option<[u64; 4]> {
        let shared_copy = self.theirs.shared_copy();
        let word = shared_copy[0].load(Acquire);
        (word & 3 == OFFERED).then(|| {
            [
                word,
                shared_copy[1].load(Relaxed),
                shared_copy[2].load(Relaxed),
                shared_copy[3].load(Relaxed),
            ]
        })
    }

    /// Writes `source` to `target` in the peer, unless the peer has withdrawn its offer.
    pub fn do_shared_copy(&self, offered: u64, source: Memory, target: u64) {
        let word = &self.theirs.shared_copy()[0];
        let serial = offered & !3;
        if word.compare_exchange(offered, serial | TAKEN, AcqRel, Relaxed).is_ok() {
            let done = self.access((word, serial | TAKEN), true, target, &[source]);
            let _ = word.compare_exchange(
                serial | TAKEN,
                serial | if done { DONE } else { 0 },
                Release,
                Relaxed,
            );
        }
    }
}

/// The owner calls this after it has cleared validity words. It returns once no access under them
/// is going on, or can start. There is no limit to the wait, since a copy that is stuck in a page
/// fault goes on afterwards.
pub fn wait_for_accessor(accessor: ControlBlock) {
    fence(SeqCst);
    let thread = accessor.busy().load(Acquire);
    if thread == 0 {
        return;
    }
    accessor.ranges()[0].store(CALLED_OFF, SeqCst);
    let process =
        Process { pid: accessor.pid().load(Relaxed), cookie: accessor.cookie().load(Relaxed) };
    // A later access has put an address there again, and has seen the validity words as they are now.
    let is_same_access = || {
        accessor.busy().load(Acquire) == thread && accessor.ranges()[0].load(Acquire) == CALLED_OFF
    };
    let start = Instant::now();
    while is_same_access() {
        if start.elapsed() < LONGEST_SPIN {
            std::thread::yield_now();
        } else if process.is_running(thread) {
            uhca_sys::cancel::uncancellable(|| std::thread::sleep(POLL_INTERVAL));
        } else {
            return;
        }
    }
}

/// The payload of a burst that still lies in its sender's memory.
pub struct Loan<'a> {
    pub cma: Cma<'a>,
    pub validity: &'a AtomicU64,
}

impl Loan<'_> {
    pub const VALID: u64 = 1;

    fn read(&self, to: &[Memory], address: u64) -> bool {
        self.cma.access((self.validity, Self::VALID), false, address, to)
    }

    /// Offers the lender the copying of `first`, and meanwhile copies `rest`.
    fn read_together(&self, first: Memory, rest: &[Memory], address: u64) -> bool {
        let shared_copy = self.cma.own.shared_copy();
        let serial = (shared_copy[0].load(Relaxed) | 3) + 1;
        for (word, value) in
            shared_copy[1..].iter().zip([address, first.address() as u64, first.len() as u64])
        {
            word.store(value, Relaxed);
        }
        shared_copy[0].store(serial | OFFERED, Release);
        let has_rest = self.read(rest, address + first.len() as u64);
        if shared_copy[0].compare_exchange(serial | OFFERED, serial, Acquire, Acquire).is_err() {
            let start = Instant::now();
            while shared_copy[0].load(Acquire) == serial | TAKEN && start.elapsed() < LONGEST_SPIN {
                std::hint::spin_loop();
            }
            if shared_copy[0].load(Acquire) == serial | DONE {
                return has_rest;
            }
            shared_copy[0].store(serial, Relaxed);
            wait_for_accessor(self.cma.theirs);
        }
        has_rest && self.read(&[first], address)
    }

    /// Finds out whether a fetch failed at its target or at its source. If at the source, the
    /// lender goes back to sending copies, which tells it what is wrong.
    #[cold]
    fn classify_failure(&self, address: u64, len: usize) -> Fault {
        let mut scratch = [0; 4096];
        let is_readable = (0..len).step_by(scratch.len()).all(|offset| {
            let part = Memory::of_mut(&mut scratch).split(len - offset).0;
            self.read(&[part], address + offset as u64)
        });
        if is_readable {
            return Fault::Unmapped;
        }
        if self.validity.load(Relaxed) == Self::VALID {
            self.cma.own.borrows().store(0, Relaxed);
        }
        Fault::Withdrawn
    }

    fn try_fetch(&self, to: &[Memory], address: u64) -> bool {
        match to {
            [whole] if whole.len() >= LEAST_SHARED => {
                let (first, rest) = whole.split(whole.len() / 2);
                self.read_together(first, &[rest], address)
            }
            // The end of a write is the last to change, so it is put aside until the rest is in.
            [body, tail]
                if body.len() + tail.len() >= LEAST_SHARED && tail.continues_page_of(body) =>
            {
                let (first, rest) = body.split((body.len() + tail.len()) / 2);
                let mut aside = [0; 8];
                let aside = Memory::of_mut(&mut aside).split(tail.len()).0;
                aside.len() == tail.len()
                    && !rest.is_empty()
                    && self.read_together(first, &[rest, aside], address)
                    && tail.store_after(&rest, aside)
                    || self.read(to, address)
            }
            _ => self.read(to, address),
        }
    }
}

impl Lender for Loan<'_> {
    fn fetch(&self, to: &[Memory], address: usize) -> Result<(), Fault> {
        // A fetch is tried twice, since a lender that revokes anything cancels whichever access is
        // in progress.
        if (0..2).any(|_| self.try_fetch(to, address as u64)) {
            return Ok(());
        }
        match self.classify_failure(address as u64, memory::total(to)) {
            Fault::Unmapped if self.read(to, address as u64) => Ok(()),
            fault => Err(fault),
        }
    }
}
