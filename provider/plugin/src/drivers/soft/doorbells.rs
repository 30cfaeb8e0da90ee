//! The threads that local peers wake.
//!
//! Whoever has a doorbell can keep its owner from waking. So peers of other users get a second one,
//! whose thread starts with the first such peer and never sleeps for long.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::unistd::Pid;
use uhca_drivers::switch::Switch;
use uhca_hal::{QueueHandle, Worker};
use uhca_pages::directory::EndpointId;
use uhca_pages::doorbell::Doorbell;

use crate::client::Attachment;
use crate::process::fork::{self, Origin, lock};
use crate::process::thread::Thread;
use crate::process::{boundary, scheduling};

const QUEUES: u32 = (1 << EndpointId::PER_PROCESS) - 1;
/// The bits with which the process rings for itself.
const OTHER_USER: u32 = 1 << 30;
const STOP: u32 = 1 << 29;

/// How often the links are searched for peers that have died.
const SWEEP: Duration = Duration::from_secs(1);
/// The most that one user can delay the wake-up that another has asked for.
const LONGEST_DELAY: Duration = Duration::from_millis(20);
/// How soon the second thread is started again if that has failed.
const RETRY_PAUSE: Duration = Duration::from_millis(5);

pub struct Doorbells {
    attachment: Arc<Attachment>,
    /// Each queue is at the index of its doorbell bit.
    queues: Mutex<[Option<QueueHandle<Switch>>; EndpointId::PER_PROCESS]>,
    origin: Origin,
    is_ending: AtomicBool,
    thread: Mutex<Option<Thread>>,
}

impl Doorbells {
    pub fn new(attachment: Arc<Attachment>) -> Self {
        Self {
            attachment,
            queues: Mutex::default(),
            origin: Origin::here(),
            is_ending: AtomicBool::new(false),
            thread: Mutex::default(),
        }
    }

    /// Has the queue served when a peer rings for it. Returns the thread that does so, which peers
    /// name to reach this process's memory: the main thread may leave early.
    pub fn serve(self: &Arc<Self>, queue: &QueueHandle<Switch>) -> io::Result<Option<Pid>> {
        lock(&self.queues)[queue.id().doorbell_bit().ilog2() as usize] = Some(queue.clone());
        let mut thread = lock(&self.thread);
        if thread.is_none() {
            let doorbells = self.clone();
            let queue = queue.clone();
            *thread = Some(Thread::spawn("uhca-doorbell", move || doorbells.answer(&queue))?);
        }
        Ok(thread.as_ref().and_then(Thread::id))
    }

    pub fn ring(&self, queue: EndpointId) {
        self.attachment.doorbells[0].ring(queue.doorbell_bit());
    }

    pub fn expect_other_user(&self) {
        self.attachment.doorbells[0].ring(OTHER_USER);
    }

    pub fn stop(&self) {
        self.is_ending.store(true, Ordering::Release);
        for doorbell in &self.attachment.doorbells {
            doorbell.ring(STOP);
        }
        if let Some(thread) = lock(&self.thread).take() {
            thread.join();
        }
        lock(&self.queues).fill(None);
    }

    /// Runs the thread behind the doorbell for this process's own user.
    fn answer(self: &Arc<Self>, queue: &QueueHandle<Switch>) {
        let answer_others = || {
            let mut waiter = Waiter::new(self, 1, queue);
            move || while boundary::guard(|| waiter.turn(LONGEST_DELAY)) != Err(Errno::EBADF) {}
        };
        scheduling::ask_for_short_slices();
        let mut waiter = Waiter::new(self, 0, queue);
        let mut second = None;
        let mut is_missing = false;
        let mut turn = || {
            let rung = waiter.turn(if is_missing { RETRY_PAUSE } else { SWEEP })?;
            if second.is_none() && (is_missing || rung & OTHER_USER != 0) {
                second = Thread::spawn("uhca-others", answer_others()).ok();
                is_missing = second.is_none();
            }
            Ok(())
        };
        let own = &self.attachment.doorbells[0];
        own.run_as_owner(|| while boundary::guard(&mut turn) != Err(Errno::EBADF) {});
        if let Some(second) = second {
            second.join();
        }
    }
}

/// The state of the thread behind one doorbell.
struct Waiter {
    doorbells: Arc<Doorbells>,
    index: usize,
    worker: Box<dyn Worker>,
    next_sweep: Instant,
    /// When all queues are next served, whether or not anybody has rung for them.
    next_round: Instant,
}

impl Waiter {
    fn new(doorbells: &Arc<Doorbells>, index: usize, queue: &QueueHandle<Switch>) -> Self {
        let doorbells = doorbells.clone();
        let later = Instant::now() + SWEEP;
        Self { doorbells, index, worker: queue.worker(), next_sweep: later, next_round: later }
    }

    /// Gives the bits that were rung. EBADF ends the thread.
    fn turn(&mut self, longest: Duration) -> nix::Result<u32> {
        let Doorbells { attachment, queues, origin, is_ending, .. } = &*self.doorbells;
        let before = Instant::now();
        self.next_round = self.next_round.min(before + longest);
        let left = self.next_round.saturating_duration_since(before);
        let timeout = self.worker.timeout().map_or(left, |timeout| timeout.min(left));
        let rung = attachment.doorbells[self.index].wait(timeout);
        if is_ending.load(Ordering::Acquire) || origin.is_inherited() {
            return Err(Errno::EBADF);
        }
        // A queue writes to pipes and sockets, whose numbers may be the program's by now.
        if !attachment.spare_fds.is_intact() {
            fork::disown_all();
            return Err(Errno::EBADF);
        }
        let now = Instant::now();
        let mut due = rung & QUEUES;
        if now >= self.next_round {
            self.next_round = now + longest;
            due |= self.worker.armed();
        }
        if rung & Doorbell::HANG_UP != 0 || now >= self.next_sweep {
            self.next_sweep = now + SWEEP;
            let queues = lock(queues).clone();
            for queue in queues.iter().flatten() {
                if queue.with(|queue| queue.shm.find_departed()) == Some(true) {
                    due |= queue.id().doorbell_bit();
                }
            }
        }
        self.worker.serve(due);
        Ok(rung)
    }
}
