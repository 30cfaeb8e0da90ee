//! The stand-in for /dev/infiniband/rdma_cm, the kernel's side of librdmacm.
//!
//! The daemon holds the ids and speaks the protocol. What is kept here is what the kernel keeps for
//! each open file: the events that wait, and the count of those that the program has got.

mod commands;
mod layout;
mod outage;
mod poller;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::{Arc, MutexGuard};

use nix::errno::Errno;
use uhca_control::cm::{
    Action, CmEvent, CmEventKind, CmReply, CmRequest, Description, Handle, Transport,
};
use uhca_control::message::{Reply, Request};
use uhca_ipc::location::{CM_VAR, DAEMON_DIR_VAR};

pub use self::commands::{Outcome, execute, take_event};
pub use self::outage::{bury_all, bury_lost};
use self::poller::Poller;
use crate::datapath::Adapter;
use crate::events::EventQueue;
use crate::fork::{Global, lock};
use crate::session::{self, Hold, Session};

pub const NODE: &std::ffi::CStr = c"/dev/infiniband/rdma_cm";

/// The event channels, by the file descriptor that the program holds.
static CHANNELS: Global<BTreeMap<RawFd, Channel>> = Global::new(BTreeMap::new());

/// Whether this process's librdmacm talks to uhca, and not to the kernel. A plugin that is merely
/// installed leaves a kernel that has a connection manager alone.
pub fn is_ours() -> bool {
    match std::env::var(CM_VAR).map(|value| value.trim().to_ascii_lowercase()).as_deref() {
        Ok("kernel") => false,
        Ok("uhca") => true,
        _ => std::env::var_os(DAEMON_DIR_VAR).is_some() || nix::sys::stat::stat(NODE).is_err(),
    }
}

#[derive(Clone)]
pub struct Channel {
    /// An event's element is the handle of its id, which has the event itself.
    queue: Arc<EventQueue>,
    poller: Arc<Poller>,
    adapter: &'static Adapter,
    _hold: Hold,
}

/// An event, and the multicast membership that it is about.
type Waiting = (CmEvent, Option<u32>);

struct Id {
    /// librdmacm's own name for the id. One made for a request has none until it is accepted.
    uid: u64,
    transport: Transport,
    /// Whether it has had DEVICE_REMOVAL, which is its last event.
    is_removed: bool,
    queue: Arc<EventQueue>,
    waiting: VecDeque<Waiting>,
    reported: u32,
}

impl Id {
    fn new(uid: u64, transport: Transport, queue: Arc<EventQueue>) -> Self {
        Self { uid, transport, is_removed: false, queue, waiting: VecDeque::new(), reported: 0 }
    }

    fn tell(&mut self, event: CmEvent) {
        if self.uid != 0 && !self.is_removed {
            self.is_removed = event.kind == CmEventKind::DeviceRemoval;
            self.push((event, None));
        }
    }

    fn push(&mut self, waiting: Waiting) {
        let handle = waiting.0.handle;
        self.waiting.push_back(waiting);
        self.queue.push(handle.0.into(), 0);
    }

    /// Makes `queue` the one that announces the waiting events.
    fn requeue(&mut self, handle: Handle, queue: Arc<EventQueue>) {
        self.queue.forget(handle.0.into());
        self.queue = queue;
        self.waiting.iter().for_each(|_| self.queue.push(handle.0.into(), 0));
    }
}

struct Membership {
    uid: u64,
    handle: Handle,
    reported: u32,
}

/// The ids of one process.
#[derive(Default)]
pub struct Ids {
    all: HashMap<Handle, Id>,
    memberships: HashMap<u32, Membership>,
    last_membership: u32,
    /// Of the last event from a daemon.
    last_serial: u64,
}

fn refused(error: uhca_ipc::client::Error) -> Errno {
    log::warn!("rdma_cm: {error}");
    Errno::from_raw(error.errno())
}

fn call(adapter: &Adapter, request: CmRequest) -> Result<CmReply, Errno> {
    match adapter.session.call(&Request::Cm(request), &[]) {
        Ok((Reply::Cm(reply), _)) => Ok(reply),
        Ok(_) => Err(Errno::EPROTO),
        Err(error) => Err(refused(error)),
    }
}

/// Takes an event from the daemon.
pub fn deliver(adapter: &Adapter, serial: u64, event: CmEvent) {
    let mut ids = lock(&adapter.cm);
    if serial <= ids.last_serial {
        return;
    }
    ids.last_serial = serial;
    let Some(id) = ids.all.get_mut(&event.handle) else {
        drop(ids);
        // The listener was destroyed while the request was on its way.
        event
            .new_handle
            .into_iter()
            .for_each(|new| _ = adapter.session.act_or_defer(new, Action::Destroy));
        return;
    };
    let new = event.new_handle.map(|handle| (handle, Id::new(0, id.transport, id.queue.clone())));
    id.tell(event);
    ids.all.extend(new);
}

impl Channel {
    /// Makes a channel, and returns the file descriptor for the program.
    pub fn open() -> Result<RawFd, Errno> {
        let _hold = Session::current().map_err(session::report)?;
        let adapter = Adapter::of(&_hold)?;
        adapter.session.own_ids().map_err(session::report)?;
        let (queue, end) = EventQueue::new()?;
        let fd = queue.publish(end);
        let poller = Arc::new(Poller::new(fd));
        CHANNELS.with(|channels| channels.insert(fd, Self { queue, poller, adapter, _hold }));
        Ok(fd)
    }

    pub fn behind(fd: RawFd) -> Option<Self> {
        CHANNELS.with(|channels| channels.get(&fd).cloned()).filter(|it| it.queue.is_behind(fd))
    }

    /// Ends the channel behind `fd`, if there is one, and with it its ids.
    pub fn close(fd: RawFd) {
        let Some(channel) = CHANNELS.with(|channels| channels.remove(&fd)) else { return };
        if channel.adapter.is_inherited() {
            return;
        }
        let own: Vec<_> = channel.own_ids(&lock(&channel.adapter.cm)).collect();
        own.into_iter().for_each(|handle| _ = channel.destroy(lock(&channel.adapter.cm), handle));
    }

    fn own_ids(&self, ids: &Ids) -> impl Iterator<Item = Handle> {
        let own = ids.all.iter().filter(|(_, id)| Arc::ptr_eq(&id.queue, &self.queue));
        own.map(|(handle, _)| *handle)
    }

    fn act(&self, handle: u32, action: Action) -> Result<(), Errno> {
        // Programs seldom look at the result of this before they wait for the event, so it needs no daemon.
        if action == Action::Disconnect {
            return self.adapter.session.act_or_defer(Handle(handle), action).map_err(refused);
        }
        self.ask(CmRequest::On(Handle(handle), action)).map(drop)
    }

    /// A call that finds no daemon waits a little for the next.
    fn ask(&self, request: CmRequest) -> Result<CmReply, Errno> {
        self.adapter.session.await_daemon();
        call(self.adapter, request)
    }

    fn describe(&self, handle: u32) -> Result<Description, Errno> {
        let ask = || self.ask(CmRequest::On(Handle(handle), Action::Describe));
        // A question may be put again if the daemon has died over it.
        match ask().or_else(|errno| if errno == Errno::EIO { ask() } else { Err(errno) })? {
            CmReply::Described(description) => Ok(description),
            _ => Err(Errno::EPROTO),
        }
    }

    /// Returns how many of the id's events the program has got.
    fn destroy(&self, mut ids: MutexGuard<Ids>, handle: Handle) -> Result<u32, Errno> {
        let id = ids.all.remove(&handle).ok_or(Errno::ENOENT)?;
        ids.memberships.retain(|_, membership| membership.handle != handle);
        drop(ids);
        id.queue.forget(handle.0.into());
        // An id is gone for the program even if the daemon is.
        let _ = self.adapter.session.act_or_defer(handle, Action::Destroy);
        id.waiting
            .iter()
            .filter_map(|(event, _)| event.new_handle)
            .for_each(|unread| _ = self.destroy(lock(&self.adapter.cm), unread));
        Ok(id.reported)
    }
}
