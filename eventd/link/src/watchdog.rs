//! Asks the kernel about links again and again, on a thread of its own.
//!
//! The kernel announces most losses of carrier from a timer, up to a second late, but tells the
//! truth at once when asked. Asking takes the RTNL lock, for which the event loop must never wait.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::netdev::Update;
use crate::rtnetlink::{Query, messages};
use crate::source::{LinkQuerier, receive};

/// This interval finds a loss within 20 ms, for well under 1% of a core.
pub const DEFAULT_INTERVAL: Duration = Duration::from_millis(15);

/// What to watch, and how often. With no links or no interval the thread sleeps for good.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PollSet {
    pub links: Vec<u32>,
    pub interval: Option<Duration>,
}

enum Command {
    Watch(PollSet),
    Barrier,
}

struct Barriers {
    passed: AtomicU64,
    eventfd: EventFd,
}

/// Its file descriptor is readable when a barrier has been passed. The thread ends with it.
pub struct Watchdog {
    commands: Sender<Command>,
    polled: PollSet,
    barriers: Arc<Barriers>,
    barriers_set: u64,
}

impl Watchdog {
    /// What it finds arrives at the source that `querier` belongs to.
    pub fn start(querier: LinkQuerier) -> io::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let eventfd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let barriers = Arc::new(Barriers { passed: AtomicU64::new(0), eventfd });
        let socket = Socket::new(NETLINK_ROUTE)?;
        let buffer = Vec::with_capacity(8192);
        let thread =
            Thread { socket, buffer, querier, barriers: barriers.clone(), seen: BTreeMap::new() };
        std::thread::Builder::new().name("watchdog".into()).spawn(move || thread.run(&inbox))?;
        Ok(Self { commands, polled: PollSet::default(), barriers, barriers_set: 0 })
    }

    pub fn watch(&mut self, polled: PollSet) {
        if polled != self.polled {
            self.polled = polled.clone();
            let _ = self.commands.send(Command::Watch(polled));
        }
    }

    /// Returns a number that [`Self::passed`] reaches once the operation that the kernel is now
    /// carrying out on any link has ended, and so has been announced in full.
    pub fn set_barrier(&mut self) -> u64 {
        let _ = self.commands.send(Command::Barrier);
        self.barriers_set += 1;
        self.barriers_set
    }

    pub fn passed(&self) -> u64 {
        let _ = self.barriers.eventfd.read();
        self.barriers.passed.load(Ordering::Acquire)
    }
}

impl AsFd for Watchdog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.barriers.eventfd.as_fd()
    }
}

/// A link's carrier flag and counters.
type Carrier = (bool, u32, u32);

struct Thread {
    socket: Socket,
    buffer: Vec<u8>,
    querier: LinkQuerier,
    barriers: Arc<Barriers>,
    seen: BTreeMap<u32, Option<Carrier>>,
}

impl Thread {
    fn run(mut self, inbox: &Receiver<Command>) {
        let mut polled = PollSet::default();
        let mut last = Instant::now();
        loop {
            let command = match polled.interval.filter(|_| !polled.links.is_empty()) {
                Some(interval) => inbox.recv_timeout(interval.saturating_sub(last.elapsed())),
                None => inbox.recv().map_err(RecvTimeoutError::from),
            };
            match command {
                Ok(Command::Watch(new)) => {
                    polled = new;
                    self.seen.clear();
                }
                Ok(Command::Barrier) => {
                    // Any question about a link waits for the RTNL lock.
                    let _ = self.query(Query::Link(1));
                    self.barriers.passed.fetch_add(1, Ordering::Release);
                    let _ = self.barriers.eventfd.write(1);
                }
                Err(RecvTimeoutError::Timeout) => {
                    last = Instant::now();
                    for &ifindex in &polled.links {
                        self.poll_link(ifindex);
                    }
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// The event loop is woken only for a change. It then gets an answer of its own, because only
    /// on its socket can an answer be set against the announcements around it.
    fn poll_link(&mut self, ifindex: u32) {
        let carrier = match self.query(Query::Link(ifindex)) {
            Ok(Some(Update::Link(link))) => {
                Some((link.lower_up, link.carrier_ups, link.carrier_downs))
            }
            _ => None,
        };
        if self.seen.insert(ifindex, carrier) != Some(carrier) && self.querier.ask(ifindex).is_err()
        {
            self.seen.remove(&ifindex);
        }
    }

    fn query(&mut self, query: Query) -> io::Result<Option<Update>> {
        self.socket.send(&query.encode(), 0)?;
        receive(&self.socket, &mut self.buffer)?;
        Ok(messages(&self.buffer).find_map(|message| message.update()))
    }
}
