//! Reaching into a peer's memory, so that the peer can put an end to it at any moment.
//!
//! Each access rests on a *permit*: a word that the owner of the memory can clear. The accessor
//! writes the ranges on its desk, marks itself busy, and looks at the permit; the owner clears the
//! permit, and looks whether the accessor is busy. With a fence inside each, either the access does
//! not start or the owner waits for it. An accessor that is stopped need not be waited for: the
//! owner empties the ranges, which the kernel has yet to read.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::{Duration, Instant};

use uhca_control::link::Desk;

use crate::memory::{self, Fault, Lender, Memory, Process};

/// A fetch of this size is worth sharing with the lender, whose CPU would otherwise be idle.
const LEAST_SHARED: usize = 64 * 1024;
/// Far longer than half of the largest loan takes.
const PATIENCE: Duration = Duration::from_micros(500);
/// An owner that has lost patience sleeps so long between looks, since the accessor may need its CPU.
const NAP: Duration = Duration::from_micros(100);

// The phases of a job, in the low bits of its word. Above them is a serial number.
const OFFERED: u64 = 1;
const TAKEN: u64 = 2;
const DONE: u64 = 3;

/// One side's means of access.
#[derive(Clone, Copy)]
pub struct Reach<'a> {
    pub own: Desk<'a>,
    pub theirs: Desk<'a>,
    pub peer: Process,
    /// The id of the calling thread.
    pub thread: u64,
}

impl Reach<'_> {
    /// Transfers between `local` and the peer's `address` while `permit` holds `expected`.
    pub fn access(
        &self,
        (permit, expected): (&AtomicU64, u64),
        write: bool,
        address: u64,
        local: &[Memory],
    ) -> bool {
        for (word, value) in
            self.own.ranges().iter().zip(self.peer.ranges(write, address, memory::total(local)))
        {
            word.store(value, Release);
        }
        self.own.busy().store(self.thread, Release);
        fence(SeqCst);
        let done =
            permit.load(Relaxed) == expected && self.peer.transfer(self.own.ranges(), write, local);
        self.own.busy().store(0, Release);
        done
    }

    /// The peer's job, if it has offered one: the word, the source here, its target and length.
    #[inline]
    pub fn offered_job(&self) -> Option<[u64; 4]> {
        let job = self.theirs.job();
        let word = job[0].load(Acquire);
        (word & 3 == OFFERED)
            .then(|| [word, job[1].load(Relaxed), job[2].load(Relaxed), job[3].load(Relaxed)])
    }

    /// Writes `source` to the job's target, unless the peer has taken the job back.
    pub fn do_job(&self, offered: u64, source: Memory, target: u64) {
        let (word, serial) = (&self.theirs.job()[0], offered & !3);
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

/// After clearing permits: returns once no access under them is going on, or can start. There is no
/// limit to the wait, since a copy that is stuck in a page fault goes on afterwards.
pub fn wait_out(accessor: Desk) {
    fence(SeqCst);
    let thread = accessor.busy().load(Acquire);
    if thread == 0 {
        return;
    }
    accessor.ranges()[3].store(0, SeqCst);
    let process =
        Process { pid: accessor.pid().load(Relaxed), mark: accessor.mark().load(Relaxed) };
    // A later access has put a length there again, and has seen the permits as they are now.
    let is_same_access =
        || accessor.busy().load(Acquire) == thread && accessor.ranges()[3].load(Acquire) == 0;
    let start = Instant::now();
    while is_same_access() {
        if start.elapsed() < PATIENCE {
            std::thread::yield_now();
        } else if process.is_running(thread) {
            uhca_ipc::cancel::uncancellable(|| std::thread::sleep(NAP));
        } else {
            return;
        }
    }
}

/// The payload of a burst that still lies in its sender's memory.
pub struct Loan<'a> {
    pub reach: Reach<'a>,
    pub permit: &'a AtomicU64,
}

impl Loan<'_> {
    pub const PERMITTED: u64 = 1;

    fn read(&self, to: &[Memory], address: u64) -> bool {
        self.reach.access((self.permit, Self::PERMITTED), false, address, to)
    }

    /// Offers the lender the copying of `first`, and meanwhile copies `rest`.
    fn read_together(&self, first: Memory, rest: &[Memory], address: u64) -> bool {
        let job = self.reach.own.job();
        let serial = (job[0].load(Relaxed) | 3) + 1;
        for (word, value) in
            job[1..].iter().zip([address, first.address() as u64, first.len() as u64])
        {
            word.store(value, Relaxed);
        }
        job[0].store(serial | OFFERED, Release);
        let has_rest = self.read(rest, address + first.len() as u64);
        if job[0].compare_exchange(serial | OFFERED, serial, Acquire, Acquire).is_err() {
            let start = Instant::now();
            while job[0].load(Acquire) == serial | TAKEN && start.elapsed() < PATIENCE {
                std::hint::spin_loop();
            }
            if job[0].load(Acquire) == serial | DONE {
                return has_rest;
            }
            job[0].store(serial, Relaxed);
            wait_out(self.reach.theirs);
        }
        has_rest && self.read(&[first], address)
    }

    /// Whose fault a failed fetch was. If the source's, the lender goes back to sending copies,
    /// which tells it what is wrong.
    #[cold]
    fn blame(&self, address: u64, len: usize) -> Fault {
        let mut scratch = [0; 4096];
        let is_readable = (0..len).step_by(scratch.len()).all(|offset| {
            let part = Memory::of_mut(&mut scratch).split(len - offset).0;
            self.read(&[part], address + offset as u64)
        });
        if is_readable {
            return Fault::Unmapped;
        }
        if self.permit.load(Relaxed) == Self::PERMITTED {
            self.reach.own.borrows().store(0, Relaxed);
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
        // A second try, since the lender calls off whatever goes on when it retracts anything.
        if (0..2).any(|_| self.try_fetch(to, address as u64)) {
            return Ok(());
        }
        match self.blame(address as u64, memory::total(to)) {
            Fault::Unmapped if self.read(to, address as u64) => Ok(()),
            fault => Err(fault),
        }
    }
}
