//! The data path of one driver in one session.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use nix::errno::Errno;
use nix::sys::timerfd::{ClockId, TimerFd, TimerFlags};
use uhca_control::message::Request;
use uhca_engine::keys::Keys;
use uhca_engine::{Engine, Totals};
use uhca_hal::direct::Scope;
use uhca_hal::{Driver, Poller, Port, QueueFactory, QueueHandle, QueueOwner, Worker};
use uhca_ipc::client::Error;
use uhca_pages::counters::CounterPage;
use uhca_pages::device::DevicePort;
use uhca_pages::directory::EndpointId;
use uhca_pages::port_clocks::PortClocks;
use uhca_pages::shared::{Page, Rights};
use uhca_wire::Gid;

use super::endpoint::{Endpoint, TIMER};
use super::pipeline::{self, Pipeline};
use super::progress::Progress;
use super::qpns::QpnPool;
use super::rounds::Rounds;
use super::shard::Shard;
use super::shards::Shards;

use crate::client::{self, Session};
use crate::process::fork::lock;
use crate::process::thread::Thread;

type OpenQueue =
    dyn Fn(EndpointId, ShardSlot, Poller) -> Result<Box<dyn Pipeline>, Errno> + Send + Sync;

/// A driver and its [`Adapter`], which starts with the first verb that needs it. So a program that
/// only queries or waits for events gets no progress thread.
pub struct Runtime {
    pub driver: Arc<dyn Driver>,
    open_queue: Arc<OpenQueue>,
    session: Arc<Session>,
    running: Mutex<Option<(&'static Adapter, Thread)>>,
}

impl Runtime {
    pub fn new(session: &Arc<Session>, driver: Arc<impl QueueFactory + 'static>) -> Self {
        let factory = driver.clone();
        let open_queue = Arc::new(move |id, slot: ShardSlot, poller| {
            factory.open_queue(QueueHandle::new(id, Arc::new(slot)), poller).map(pipeline::wrap)
        });
        Self { driver, open_queue, session: session.clone(), running: Mutex::default() }
    }

    pub fn adapter(&self) -> Result<&'static Adapter, Errno> {
        let mut running = lock(&self.running);
        match &*running {
            Some((adapter, _)) => Ok(adapter),
            None => Ok(running.insert(self.start().map_err(client::report)?).0),
        }
    }

    fn start(&self) -> Result<(&'static Adapter, Thread), Error> {
        self.session.attach()?;
        let boxed = Box::into_raw(Box::new(Adapter {
            session: self.session.clone(),
            driver: self.driver.clone(),
            open_queue: self.open_queue.clone(),
            progress: Progress::new()?,
            keys: Arc::default(),
            in_flight: Arc::default(),
            shards: Shards::default(),

            claims: Default::default(),
            growing: Mutex::new(()),
            next_shard: AtomicUsize::new(0),
        }));
        // SAFETY: the box lives until `end`, or until the thread has failed to start.
        let adapter = unsafe { &*boxed };
        let thread = adapter.progress.spawn(&adapter.shards);
        // SAFETY: without the thread, nothing refers to it.
        Ok((adapter, thread.inspect_err(|_| drop(unsafe { Box::from_raw(boxed) }))?))
    }

    /// Fails the QPs of devices that have gone.
    pub fn fail_removed(&self) {
        let adapter = lock(&self.running).as_ref().map(|(adapter, _)| *adapter);
        for shard in adapter.iter().flat_map(|adapter| adapter.shards.iter()) {
            let _ = shard.with(Endpoint::fail_removed);
        }
    }

    /// # Safety
    /// No context may be left to use the adapter, as when the session has ended.
    pub unsafe fn end(&self) {
        self.driver.close();
        let Some((adapter, thread)) = lock(&self.running).take() else { return };
        adapter.progress.stop(thread);
        // SAFETY: `start` boxed it, and the driver and the progress thread have let go of it.
        drop(unsafe { Box::from_raw(std::ptr::from_ref(adapter).cast_mut()) });
        uhca_hal::memory::close_spare_files();
    }
}

/// What one shard has got from the driver. No post or poll takes the lock around this, so the
/// driver is called under it.
pub(super) struct Claims {
    pub queue: EndpointId,
    pub qpns: QpnPool,
    pub groups: HashMap<Gid, HashMap<DevicePort, Port>>,
}

/// The shards and the key table of one driver. An adapter is freed only when no context has
/// its [`Runtime`], and at the latest with the session's last [`Hold`](client::Hold). So a `&'static` reference to it or to a shard is kept only beside a
/// context, or in a verbs object, which must not be used once its context is closed.
pub struct Adapter {
    pub(super) session: Arc<Session>,
    pub driver: Arc<dyn Driver>,
    open_queue: Arc<OpenQueue>,
    progress: Progress,
    pub keys: Arc<Keys>,
    in_flight: Arc<Totals>,
    pub shards: Shards,

    claims: [OnceLock<Mutex<Claims>>; Shards::MAX],
    /// This lock is held while a shard is made.
    growing: Mutex<()>,
    next_shard: AtomicUsize,
}

impl Adapter {
    /// Gives the shard for a QP whose CQs are fed by the shards in `preferred`.
    pub(super) fn choose_shard(&'static self, preferred: u32) -> Result<&'static Shard, Errno> {
        if let Some(shard) = self.shards.select(preferred).next() {
            return Ok(shard);
        }
        let _growing = lock(&self.growing);
        // An empty shard is used again, so a program with one connection at a time has one shard.
        if let Some(shard) = self.shards.iter().find(|shard| shard.is_empty()) {
            return Ok(shard);
        }
        match self.shards.iter().count() {
            count if count == self.driver.max_queues().min(Shards::MAX) => {
                let index = self.next_shard.fetch_add(1, Ordering::Relaxed) % count;
                self.shards.get(index).ok_or(Errno::EIO)
            }
            index => self.add_shard(index),
        }
    }

    fn add_shard(&'static self, index: usize) -> Result<&'static Shard, Errno> {
        let id = EndpointId::new(uhca_sys::random(), index);
        let poller = self.progress.poller(index);
        let slot = ShardSlot { shards: &self.shards, index };
        let mut pipeline = (self.open_queue)(id, slot, poller.clone())?;
        let (counters, timer) = self.add_endpoint(id, &poller).map_err(client::report)?;
        match self.port_clocks(id) {
            Ok(page) => pipeline.share_port_clocks(Arc::new(page)),
            Err(error) => log::warn!("a port's rate will not be shared with others: {error}"),
        }
        let engine = Engine::new(self.keys.clone(), self.in_flight.clone(), Arc::new(super::now));
        let claims = Claims { queue: id, qpns: QpnPool::default(), groups: HashMap::new() };
        self.claims[index].get_or_init(|| Mutex::new(claims));
        Ok(self.shards.add(Shard::new(index, Endpoint::new(engine, pipeline, counters, timer))))
    }

    /// Makes an endpoint known to the daemon, and gives its counter page and its timer.
    fn add_endpoint(
        &self,
        endpoint: EndpointId,
        poller: &Poller,
    ) -> Result<(Page, TimerFd), Error> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
        poller.watch(&timer, TIMER)?;
        let (counters, fd) = Page::create("uhca-counters", CounterPage::WORDS, Rights::Read)?;
        let kept = fd.try_clone()?;
        let request = Request::AddEndpoint { endpoint };
        self.session.call_and_keep(&request, &[fd.as_fd()], |replay, _, _| {
            replay.endpoints.push((endpoint, kept));
            Ok((counters, timer))
        })
    }

    fn port_clocks(&self, endpoint: EndpointId) -> Result<Page, Error> {
        let (_, fds) = self.session.call(&Request::SharePortClocks { endpoint }, &[])?;
        let fd = fds.first().ok_or(Error::Unexpected)?;
        Ok(Page::open(fd.as_fd(), PortClocks::WORDS, Rights::ReadWrite)?)
    }

    /// Fails in a forked child.
    pub(super) fn claims(&self, shard: &Shard) -> Result<&Mutex<Claims>, Errno> {
        self.claims[shard.index()].get().filter(|_| !shard.is_inherited()).ok_or(Errno::EIO)
    }

    /// Waits for the requests in these shards that hardware would have sent by now.
    pub fn drain(&self, shards: u32) {
        for claims in self.shards.select(shards).filter_map(|shard| self.claims(shard).ok()) {
            self.driver.drain(lock(claims).queue);
        }
    }

    /// Returns once no access under a key that was removed or changed is going on, by this process
    /// or by a peer.
    pub fn quiesce(&self, key: u32) {
        for shard in self.shards.iter() {
            let _ = shard.with(|endpoint| {
                if let Some(peers) = endpoint.pipeline.local_peers() {
                    peers.revoke(Scope::Key(key));
                }
            });
        }
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.session.is_inherited()
    }
}

/// The place of a shard, which is what a driver's handle leads to.
struct ShardSlot {
    shards: &'static Shards,
    index: usize,
}

impl<Q: 'static> QueueOwner<Q> for ShardSlot {
    fn lock(&self, action: &mut dyn FnMut(&mut Q)) {
        if let Some(shard) = self.shards.get(self.index) {
            let _ = shard.with(|endpoint| endpoint.pipeline.queue().downcast_mut().map(action));
        }
    }

    fn worker(&self) -> Box<dyn Worker> {
        Box::new(Rounds::new(self.shards))
    }
}
