//! Puts engines and back ends together, and keeps them moving.
//!
//! A process's queue pairs are spread over a few [`Shard`]s, each an engine with its own back end
//! under its own lock. Queue pairs that share a completion queue share a shard, so threads with
//! separate completion queues do not meet.

mod daemon;
mod doorbells;
mod endpoint;
mod listening;
mod numbers;
mod progress;
mod reserve;
mod rounds;
mod scheduling;
mod shard;

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags};
use nix::sys::socket::{Shutdown, shutdown};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;
use uhca_control::directory::{Directory, EndpointId};
use uhca_control::message::Request;
use uhca_engine::Totals;
use uhca_engine::keys::Keys;
use uhca_hal::direct::Scope;
use uhca_hal::{Backend, Poller};
use uhca_ipc::channel::Channel;
use uhca_ipc::client::Error;
use uhca_ipc::location::WIRE_VAR;
use uhca_ipc::shared::{Page, Rights};

use self::doorbells::Doorbells;
pub use self::endpoint::Endpoint;
use self::reserve::Reserve;
pub use self::shard::Shard;
use crate::fork::{Global, lock};
use crate::session::{self, Attachment, Hold, Session};
use crate::thread::Thread;

/// More shards mean more rings, and fewer threads that share a lock.
const SHARDS: usize = EndpointId::PER_PROCESS;

type Slot = Arc<Mutex<Option<&'static Adapter>>>;

/// Each session's adapter, or the place for it.
static ADAPTERS: Global<Vec<(Arc<Session>, Slot)>> = Global::new(Vec::new());

/// The time that engines and completion timestamps go by.
pub fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from)
}

/// The data path of all contexts on one session.
///
/// It is freed with the session's last [`Hold`]. So a `&'static` reference to it or to a shard is kept
/// only beside a hold, or in a verbs object, which must not be used once its context is closed.
pub struct Adapter {
    pub session: Arc<Session>,
    pub cm: Mutex<crate::cm::Ids>,
    directory: Arc<Page>,
    epoll: Arc<Epoll>,
    notices: Channel,
    doorbells: Arc<Doorbells>,
    reserve: Arc<Reserve>,
    /// When a thread next looks whether the program still polls, in nanoseconds.
    next_glance: AtomicU64,
    is_ending: AtomicBool,
    /// The thread by which peers reach this process's memory. The main thread may have left.
    anchor: Option<Pid>,
    pub keys: Arc<Keys>,
    in_flight: Arc<Totals>,
    prefers_wire: bool,
    shards: [OnceLock<Shard>; SHARDS],
    /// Held while a shard is made.
    growing: Mutex<()>,
    turn: AtomicUsize,
}

impl Adapter {
    pub fn of(session: &Hold) -> Result<&'static Self, Errno> {
        if session.is_inherited() {
            return Err(Errno::EIO);
        }
        let slot = ADAPTERS.with(|all| {
            let index = all.iter().position(|(known, _)| Arc::ptr_eq(known, session));
            let index = index.unwrap_or_else(|| {
                all.push((Arc::clone(session), Slot::default()));
                all.len() - 1
            });
            all[index].1.clone()
        });
        let mut slot = lock(&slot);
        match *slot {
            Some(adapter) => Ok(adapter),
            None => Ok(slot.insert(Self::start(session).map_err(session::report)?)),
        }
    }

    fn start(session: &Arc<Session>) -> Result<&'static Self, Error> {
        let own = session.clone();
        session.set_on_end(move || Self::forget(&own));
        let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
        let (notices, far) = Channel::pair()?;
        Poller::new(epoll.clone(), progress::NOTICES).watch(&notices, 0)?;
        let thread = progress::spawn("uhca-progress", progress::run)?;
        let porter = progress::spawn("uhca-doorbell", doorbells::answer)?;
        let (doorbells, bells) = Doorbells::new()?;
        let reserve = Reserve::new(&bells[0])?;
        let kept = Channel::from(far.as_fd().try_clone_to_owned()?);
        let copies = [bells[0].try_clone()?, bells[1].try_clone()?];
        let sent = [far.as_fd(), bells[0].as_fd(), bells[1].as_fd()];
        let directory = session.call_and_keep(&Request::Attach, &sent, |standing, _, fds| {
            let page = fds.first().ok_or(Error::Unexpected)?;
            let directory = Arc::new(Page::open(page.as_fd(), Directory::WORDS, Rights::Read)?);
            standing.attachment =
                Some(Attachment { notices: kept, doorbells: copies, directory: directory.clone() });
            Ok(directory)
        })?;
        let prefers_wire = std::env::var_os(WIRE_VAR).is_some_and(|value| value == "1");
        if prefers_wire {
            session.call_and_keep(&Request::ForceWire, &[], |standing, _, _| {
                standing.forces_wire = true;
                Ok(())
            })?;
        }
        let adapter = &*Box::leak(Box::new(Self {
            session: session.clone(),
            directory,
            epoll,
            notices,
            doorbells: Arc::new(doorbells),
            reserve: Arc::new(reserve),
            next_glance: AtomicU64::new(0),
            is_ending: AtomicBool::new(false),
            anchor: thread.thread_id(),
            keys: Arc::default(),
            in_flight: Arc::default(),
            cm: Mutex::default(),
            prefers_wire,
            shards: Default::default(),
            growing: Mutex::new(()),
            turn: AtomicUsize::new(0),
        }));
        let threads = [thread.serve(adapter), porter.serve(adapter)];
        // SAFETY: it was boxed above, and the session ends once, when nothing else refers to it.
        session.set_on_end(move || unsafe { Self::end(adapter, threads) });
        Ok(adapter)
    }

    /// # Safety
    /// `adapter` must be a leaked box, to which nothing but `threads` refers any more.
    unsafe fn end(adapter: *const Self, threads: [Option<Thread>; 2]) {
        // SAFETY: the caller's promise.
        let this = unsafe { &*adapter };
        this.is_ending.store(true, Ordering::Release);
        let _ = Poller::new(this.epoll.clone(), progress::NOTICES).watch(&this.notices, 0);
        let _ = shutdown(this.notices.as_fd().as_raw_fd(), Shutdown::Both);
        this.doorbells.wake_all();
        threads.into_iter().flatten().for_each(Thread::join);
        Self::forget(&this.session);
        // SAFETY: the caller's promise, and the threads have ended.
        drop(unsafe { Box::from_raw(adapter.cast_mut()) });
        uhca_hal::memory::close_spare_files();
    }

    fn forget(session: &Arc<Session>) {
        ADAPTERS.with(|all| all.retain(|(known, _)| !Arc::ptr_eq(known, session)));
    }

    /// The shard for a queue pair whose completion queues are fed by the shards in `preferred`.
    pub fn choose_shard(&self, preferred: u32) -> Result<&Shard, Errno> {
        if let Some(shard) = self.shards_in(preferred).next() {
            return Ok(shard);
        }
        let _growing = lock(&self.growing);
        // An empty shard is used again, so a program with one connection at a time has one shard.
        if let Some(shard) = self.shards().find(|shard| shard.is_empty()) {
            return Ok(shard);
        }
        let Some(index) = self.shards.iter().position(|slot| slot.get().is_none()) else {
            let turn = self.turn.fetch_add(1, Ordering::Relaxed) % SHARDS;
            return self.shards[turn].get().ok_or(Errno::EIO);
        };
        let shard = Shard::new(index, Endpoint::new(self, index).map_err(session::report)?);
        Ok(self.shards[index].get_or_init(|| shard))
    }

    pub fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter().map_while(OnceLock::get)
    }

    /// The shards whose [`Shard::bit`] is in `set`.
    #[inline]
    pub fn shards_in(&self, mut set: u32) -> impl Iterator<Item = &Shard> {
        std::iter::from_fn(move || {
            // They are made in order, so none follows one that is missing.
            let shard = self.shards.get(set.trailing_zeros() as usize)?.get();
            set &= set - 1;
            shard
        })
    }

    /// Returns once no access under a key that was removed or changed is going on, by this process
    /// or by a peer.
    pub fn quiesce(&self, key: u32) {
        self.shards()
            .for_each(|shard| _ = shard.with(|endpoint| endpoint.backend.retract(Scope::Key(key))));
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.session.is_inherited()
    }
}
