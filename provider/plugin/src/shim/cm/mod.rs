//! The stand-in for /dev/infiniband/rdma_cm, the kernel's side of librdmacm.
//!
//! The daemon holds the ids and speaks the protocol. What is kept here is what the kernel keeps for
//! each open file: the events that wait, and the count of those that the program has got.

mod abi;
mod cache;
mod commands;
mod failing;
mod groups;
mod layout;
mod notices;
mod reader;
mod rsockets;
mod sockaddr;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard};

use nix::errno::Errno;
use uhca_control::cm::{
    Action, Address, CmEvent, CmEventKind, CmReply, CmRequest, Description, Handle, Transport,
};
use uhca_control::message::{Reply, Request};
use uhca_ipc::location::{self, CM_VAR, DAEMON_DIR_VAR};

use self::cache::DescriptionCache;
pub use self::commands::{Outcome, execute, take_event};
use self::reader::ReaderWatch;
use crate::client::events::EventQueue;
use crate::client::{self, Hold, Session};
use crate::process::advice::{self, Mistake};
use crate::process::fork::{Global, lock};
use crate::verbs;
use crate::verbs::leftovers::{self, Leftovers};

pub const NODE: &std::ffi::CStr = c"/dev/infiniband/rdma_cm";

/// The event channels, by the file descriptor that the program holds.
static CHANNELS: Global<BTreeMap<RawFd, EventChannel>> = Global::new(BTreeMap::new());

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
pub struct EventChannel {
    /// An event's element is the handle of its id, which has the event itself.
    queue: Arc<EventQueue>,
    watch: Arc<ReaderWatch>,
    owner: Arc<Owner>,
    session: Hold,
}

/// An event that the program has yet to read.
struct Waiting {
    event: CmEvent,
    /// Only an event that the process has written itself has this.
    argument: Option<u64>,
}

impl From<CmEvent> for Waiting {
    fn from(event: CmEvent) -> Self {
        Self { event, argument: None }
    }
}

struct Id {
    /// librdmacm's own name for the id. One made for a request has none until it is accepted.
    uid: u64,
    transport: Transport,
    /// Whether it has had DEVICE_REMOVAL, which is its last event.
    is_removed: bool,
    /// What it means if no device leads to the address that it is resolving.
    if_no_device: Option<Mistake>,
    queue: Arc<EventQueue>,
    waiting: VecDeque<Waiting>,
    reported: u32,
    description: DescriptionCache,
}

impl Id {
    fn new(uid: u64, transport: Transport, queue: Arc<EventQueue>) -> Self {
        Self {
            uid,
            transport,
            is_removed: false,
            if_no_device: None,
            queue,
            waiting: VecDeque::new(),
            reported: 0,
            description: DescriptionCache::default(),
        }
    }

    fn tell(&mut self, event: CmEvent, description: Option<Box<Description>>) {
        self.description.on_event(event.kind, description);
        if event.kind == CmEventKind::AddressError && event.status == -libc::ENODEV {
            self.if_no_device.into_iter().for_each(advice::note);
        }
        if self.uid != 0 && !self.is_removed {
            self.is_removed = event.kind == CmEventKind::DeviceRemoval;
            self.push(event.into());
        }
    }

    fn push(&mut self, waiting: Waiting) {
        let handle = waiting.event.handle;
        self.waiting.push_back(waiting);
        self.queue.push(handle.0.into(), 0);
    }

    /// Makes `queue` the one that announces the waiting events.
    fn requeue(&mut self, handle: Handle, queue: Arc<EventQueue>) {
        self.queue.forget(handle.0.into());
        self.queue = queue;
        for _ in &self.waiting {
            self.queue.push(handle.0.into(), 0);
        }
    }
}

struct Membership {
    uid: u64,
    handle: Handle,
    reported: u32,
    /// The daemon knows only the memberships on InfiniBand.
    is_on_subnet: bool,
}

/// The ids of one process, and the session through which the daemon knows them.
struct Owner {
    session: Arc<Session>,
    ids: Mutex<Ids>,
}

#[derive(Default)]
pub struct Ids {
    all: HashMap<Handle, Id>,
    memberships: HashMap<u32, Membership>,
    last_membership: u32,
    /// The serial number of the last event from a daemon.
    last_serial: u64,
}

fn refused(error: uhca_ipc::client::Error) -> Errno {
    log::warn!("rdma_cm: {error}");
    Errno::from_raw(error.errno())
}

fn lack_of_device(is_loopback: bool) -> Mistake {
    if location::placement().is_some() {
        Mistake::NoIpoibForAddress
    } else if is_loopback {
        Mistake::LoopbackDown
    } else {
        Mistake::NoDeviceForAddress
    }
}

fn call(session: &Session, request: CmRequest) -> Result<CmReply, Errno> {
    match session.call(&Request::Cm(request), &[]) {
        Ok((Reply::Cm(reply), _)) => Ok(reply),
        Ok(_) => Err(Errno::EPROTO),
        Err(error) => Err(refused(error)),
    }
}

fn count_leftovers(left: &mut Leftovers) {
    let channels: Vec<_> = CHANNELS.with(|channels| channels.values().cloned().collect());
    for channel in channels.iter().filter(|it| !it.session.is_inherited()) {
        let ids = lock(&channel.owner.ids);
        let unread = ids.all.values().flat_map(|id| &id.waiting);
        let unread: Vec<_> = unread.filter_map(|it| it.event.new_handle).collect();
        // The program does not know the id of a request until it has read the event.
        let known = channel.own_ids(&ids).filter(|handle| !unread.contains(handle));
        left.add("rdma_cm id", known.count() as u64);
        left.add("rdma_cm event channel", 1);
    }
}

impl EventChannel {
    /// Makes a channel, and returns the file descriptor for the program.
    pub fn open() -> Result<RawFd, Errno> {
        failing::check_open()?;
        let session = Session::current().map_err(client::report)?;
        // `uhca resource` asks every process that is attached.
        verbs::notices::subscribe(&session)?;
        let owner = session
            .subscriber(|| Owner { session: Arc::clone(&session), ids: Mutex::default() })?;
        session.attach().and_then(|_| session.own_ids()).map_err(client::report)?;
        leftovers::count_cm_with(count_leftovers);
        let (queue, end) = EventQueue::new()?;
        let fd = queue.publish(end);
        let watch = Arc::new(ReaderWatch::new(fd));
        CHANNELS.with(|channels| channels.insert(fd, Self { queue, watch, owner, session }));
        Ok(fd)
    }

    pub fn behind(fd: RawFd) -> Option<Self> {
        CHANNELS.with(|channels| channels.get(&fd).cloned()).filter(|it| it.queue.is_behind(fd))
    }

    /// Ends the channel behind `fd`, if there is one, and with it its ids.
    pub fn close(fd: RawFd) {
        let Some(channel) = CHANNELS.with(|channels| channels.remove(&fd)) else { return };
        if channel.session.is_inherited() {
            return;
        }
        let own: Vec<_> = channel.own_ids(&lock(&channel.owner.ids)).collect();
        for handle in own {
            let _ = channel.destroy(lock(&channel.owner.ids), handle);
        }
    }

    fn own_ids(&self, ids: &Ids) -> impl Iterator<Item = Handle> {
        let own = ids.all.iter().filter(|(_, id)| Arc::ptr_eq(&id.queue, &self.queue));
        own.map(|(handle, _)| *handle)
    }

    fn with_id<T>(&self, handle: u32, action: impl FnOnce(&mut Id) -> T) -> Option<T> {
        lock(&self.owner.ids).all.get_mut(&Handle(handle)).map(action)
    }

    fn act(&self, handle: u32, action: Action) -> Result<(), Errno> {
        self.with_id(handle, |id| {
            id.description.on_action(&action);
            if let Action::ResolveAddress { destination: Address { ip, .. }, .. } = action {
                id.if_no_device = Some(lack_of_device(ip.is_loopback() || ip.is_unspecified()));
            }
        });
        let outcome = self.send_action(handle, action);
        self.with_id(handle, |id| id.description.on_action_done());
        outcome
    }

    fn send_action(&self, handle: u32, action: Action) -> Result<(), Errno> {
        // Programs seldom look at the result of this before they wait for the event, so it needs no daemon.
        if action == Action::Disconnect {
            return self.session.act_or_defer(Handle(handle), action).map_err(refused);
        }
        let binds = matches!(
            action,
            Action::Bind(Address { ib: None, .. })
                | Action::ResolveAddress { destination: Address { ib: None, .. }, .. }
        );
        let outcome = self.ask(CmRequest::On(Handle(handle), action)).map(drop);
        if binds && outcome == Err(Errno::ENODEV) {
            advice::note(lack_of_device(false));
        }
        outcome
    }

    /// A call that finds no daemon waits a little for the next.
    fn ask(&self, request: CmRequest) -> Result<CmReply, Errno> {
        self.session.await_daemon();
        call(&self.session, request)
    }

    fn describe(&self, handle: u32) -> Result<Description, Errno> {
        let ticket = match self.with_id(handle, |id| id.description.get()).unwrap_or(Err(0)) {
            Ok(description) => return Ok(description),
            Err(ticket) => ticket,
        };
        let ask = || self.ask(CmRequest::On(Handle(handle), Action::Describe));
        // A question may be put again if the daemon has died over it.
        let reply = ask().or_else(|errno| if errno == Errno::EIO { ask() } else { Err(errno) })?;
        let CmReply::Described(description) = reply else { return Err(Errno::EPROTO) };
        self.with_id(handle, |id| id.description.keep(ticket, &description));
        Ok(*description)
    }

    /// Returns how many of the id's events the program has got.
    fn destroy(&self, mut ids: MutexGuard<Ids>, handle: Handle) -> Result<u32, Errno> {
        let id = ids.all.remove(&handle).ok_or(Errno::ENOENT)?;
        ids.memberships.retain(|_, membership| membership.handle != handle);
        drop(ids);
        id.queue.forget(handle.0.into());
        // An id is gone for the program even if the daemon is.
        let _ = self.session.act_or_defer(handle, Action::Destroy);
        id.waiting
            .iter()
            .filter_map(|it| it.event.new_handle)
            .for_each(|unread| _ = self.destroy(lock(&self.owner.ids), unread));
        Ok(id.reported)
    }
}
