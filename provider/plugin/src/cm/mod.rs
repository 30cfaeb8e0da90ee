//! The stand-in for /dev/infiniband/rdma_cm, the kernel's side of librdmacm.
//!
//! The daemon holds the ids and speaks the protocol. What is kept here is what the kernel keeps for
//! each open file: the events that wait, and the count of those that the program has got.

mod commands;
mod layout;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::Arc;

use nix::errno::Errno;
use uhca_control::cm::{Action, CmEvent, CmReply, CmRequest, Description, Handle, Transport};
use uhca_control::message::{Reply, Request};
use uhca_ipc::location::{CM_VAR, DAEMON_DIR_VAR};

pub use self::commands::{Outcome, execute, take_event};
use crate::datapath::Adapter;
use crate::events::EventQueue;
use crate::fork::{Global, lock};
use crate::session::{self, Session};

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
    adapter: &'static Adapter,
}

/// An event, and the multicast membership that it is about.
type Waiting = (CmEvent, Option<u32>);

struct Id {
    /// librdmacm's own name for the id. One made for a request has none until it is accepted.
    uid: u64,
    transport: Transport,
    queue: Arc<EventQueue>,
    waiting: VecDeque<Waiting>,
    reported: u32,
}

impl Id {
    fn new(uid: u64, transport: Transport, queue: Arc<EventQueue>) -> Self {
        Self { uid, transport, queue, waiting: VecDeque::new(), reported: 0 }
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
}

fn call(adapter: &Adapter, request: CmRequest) -> Result<CmReply, Errno> {
    match adapter.session.call(&Request::Cm(request), &[]) {
        Ok((Reply::Cm(reply), _)) => Ok(reply),
        Ok(_) => Err(Errno::EPROTO),
        Err(error) => {
            log::warn!("rdma_cm: {error}");
            Err(Errno::from_raw(error.errno()))
        }
    }
}

/// Takes an event from the daemon.
pub fn deliver(adapter: &Adapter, event: CmEvent) {
    let mut ids = lock(&adapter.cm);
    let Some(id) = ids.all.get_mut(&event.handle) else {
        drop(ids);
        // The listener was destroyed while the request was on its way.
        event
            .new_handle
            .into_iter()
            .for_each(|new| _ = call(adapter, CmRequest::On(new, Action::Destroy)));
        return;
    };
    let new = event.new_handle.map(|handle| (handle, Id::new(0, id.transport, id.queue.clone())));
    if id.uid != 0 {
        id.push((event, None));
    }
    ids.all.extend(new);
}

impl Channel {
    /// Makes a channel, and returns the file descriptor for the program.
    pub fn open() -> Result<RawFd, Errno> {
        let adapter = Adapter::of(&Session::current().map_err(session::report)?)?;
        let (queue, ends) = EventQueue::new()?;
        let fd = queue.publish(ends);
        CHANNELS.with(|channels| channels.insert(fd, Self { queue, adapter }));
        Ok(fd)
    }

    pub fn behind(fd: RawFd) -> Option<Self> {
        CHANNELS.with(|channels| channels.get(&fd).cloned())
    }

    /// Ends the channel behind `fd`, if there is one, and with it its ids.
    pub fn close(fd: RawFd) {
        let Some(channel) = CHANNELS.with(|channels| channels.remove(&fd)) else { return };
        if channel.adapter.is_inherited() {
            return;
        }
        let ids = lock(&channel.adapter.cm);
        let own: Vec<_> = ids
            .all
            .iter()
            .filter(|(_, id)| Arc::ptr_eq(&id.queue, &channel.queue))
            .map(|(handle, _)| *handle)
            .collect();
        drop(ids);
        own.into_iter().for_each(|handle| _ = channel.destroy(handle));
    }

    fn act(&self, handle: u32, action: Action) -> Result<(), Errno> {
        call(self.adapter, CmRequest::On(Handle(handle), action)).map(drop)
    }

    fn describe(&self, handle: u32) -> Result<Description, Errno> {
        match call(self.adapter, CmRequest::On(Handle(handle), Action::Describe))? {
            CmReply::Described(description) => Ok(description),
            _ => Err(Errno::EPROTO),
        }
    }

    /// Returns how many of the id's events the program has got.
    fn destroy(&self, handle: Handle) -> Result<u32, Errno> {
        let mut ids = lock(&self.adapter.cm);
        let id = ids.all.remove(&handle).ok_or(Errno::ENOENT)?;
        ids.memberships.retain(|_, membership| membership.handle != handle);
        drop(ids);
        id.queue.forget(handle.0.into());
        // An id is gone for the program even if the daemon is.
        let _ = self.act(handle.0, Action::Destroy);
        id.waiting
            .iter()
            .filter_map(|(event, _)| event.new_handle)
            .for_each(|unread| _ = self.destroy(unread));
        Ok(id.reported)
    }
}
