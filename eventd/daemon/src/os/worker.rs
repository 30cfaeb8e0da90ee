//! A thread for work that may wait, which the event loop must not.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::os::watch::{Wake, Watched, Watcher};

/// A job that takes longer is taken to be stuck, as behind the RTNL lock during a driver's reset.
const STUCK_AFTER: Duration = Duration::from_millis(500);

type Job<T> = Box<dyn FnOnce() -> T + Send>;

/// A worker does its jobs in order, and wakes the loop after each.
pub struct Worker<T> {
    jobs: Sender<Job<T>>,
    results: Receiver<T>,
    eventfd: Watched<Arc<EventFd>>,
    unfinished: usize,
    /// When the current job was begun.
    since: Instant,
}

impl<T: Send + 'static> Worker<T> {
    pub fn start(name: &str, watcher: &Watcher) -> io::Result<Self> {
        let (jobs, inbox) = mpsc::channel::<Job<T>>();
        let (outbox, results) = mpsc::channel();
        let eventfd =
            Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let waker = eventfd.clone();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            for job in inbox {
                // A daemon that has crashed is restarted, and one without a worker would not be.
                let result = catch_unwind(AssertUnwindSafe(job));
                let _ = outbox.send(result.unwrap_or_else(|_| std::process::abort()));
                let _ = waker.write(1);
            }
        })?;
        let eventfd = watcher.watch(eventfd, Wake::Worker)?;
        Ok(Self { jobs, results, eventfd, unfinished: 0, since: Instant::now() })
    }

    pub fn run(&mut self, job: impl FnOnce() -> T + Send + 'static) {
        if !self.is_busy() {
            self.since = Instant::now();
        }
        self.unfinished += 1;
        let _ = self.jobs.send(Box::new(job));
    }

    /// The result of the oldest job, if that is finished.
    pub fn take(&mut self) -> Option<T> {
        if !self.is_busy() {
            return None;
        }
        let _ = self.eventfd.read();
        let result = self.results.try_recv().ok()?;
        self.unfinished -= 1;
        self.since = Instant::now();
        Some(result)
    }

    pub fn is_busy(&self) -> bool {
        self.unfinished > 0
    }

    /// When the worker counts as stuck, unless it finishes a job first.
    pub fn stuck_at(&self) -> Option<Instant> {
        self.is_busy().then_some(self.since + STUCK_AFTER)
    }

    pub fn is_stuck(&self, now: Instant) -> bool {
        self.stuck_at().is_some_and(|time| time <= now)
    }
}
