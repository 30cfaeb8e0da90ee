//! An open device.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;
use nix::unistd::{SysconfVar, sysconf};
use uhca_control::device::{DeviceInfo, DevicePage, PortState};
use uhca_control::message::{ContextId, Request};
use uhca_ipc::client::Error;
use uhca_ipc::shared::{Page, Rights};
use uhca_verbs::{ibv_context, ibv_device, verbs_context};

use super::owned::Owned;
use crate::boundary::{self, uncancellable};
use crate::datapath::Adapter;
use crate::events::{Ends, EventQueue};
use crate::fork::{Global, lock};
use crate::loader::library::{self, Libibverbs};
use crate::session::{self, Session};

/// The open contexts by their `cmd_fd`, which is all that an ioctl tells of them.
static OPEN: Global<BTreeMap<RawFd, Arc<Context>>> = Global::new(BTreeMap::new());

pub struct Context {
    pub session: Arc<Session>,
    pub device: DeviceInfo,
    pub page: Arc<Page>,
    pub events: Arc<EventQueue>,
    owned: OnceLock<Owned>,
    _registration: Registration,
}

/// The daemon's knowledge of a context, which ends with this value.
struct Registration(Arc<Session>, ContextId);

impl Drop for Registration {
    fn drop(&mut self) {
        let context = self.1;
        self.0.give_up(&Request::CloseContext { context }, |it| drop(it.contexts.remove(&context)));
    }
}

impl Context {
    fn new(listed: &DeviceInfo) -> Result<(Self, Ends), Errno> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let session = Session::current().map_err(session::report)?;
        // The daemon may have been replaced since the listing, and number its devices differently.
        let device = (session.devices().map_err(session::report)?.into_iter())
            .find(|device| device.name == listed.name && device.guid == listed.guid)
            .ok_or(Errno::ENODEV)?;
        let (events, ends) = EventQueue::new()?;
        let id = ContextId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        let registration = Registration(session.clone(), id);
        let request = Request::OpenContext { context: id, device: device.id };
        let page = session.call_and_keep(&request, &[ends.writer()], |standing, _, fds| {
            let page = fds.first().ok_or(Error::Unexpected)?;
            let page = Arc::new(Page::open(page.as_fd(), device.page_words(), Rights::Read)?);
            standing.add_context(id, &device, &page, &events);
            Ok(page)
        });
        let page = page.map_err(session::report)?;
        Ok((
            Self {
                session,
                device,
                page,
                events,
                owned: OnceLock::new(),
                _registration: registration,
            },
            ends,
        ))
    }

    /// # Safety
    /// `context` must be one of this provider's, and stay open for `'a`.
    #[inline]
    pub unsafe fn from_raw<'a>(context: *mut ibv_context) -> &'a Self {
        // SAFETY: `open` put the pointer there, and `OPEN` keeps its target alive.
        unsafe { &*library::provider_word(context).read().cast() }
    }

    pub fn with_cmd_fd(fd: RawFd) -> Option<Arc<Self>> {
        OPEN.with(|open| open.get(&fd).cloned())
    }

    /// Fails as the kernel does once the device has been deleted.
    pub fn check_present(&self) -> Result<(), Errno> {
        if DevicePage(&self.page).is_removed() { Err(Errno::EIO) } else { Ok(()) }
    }

    /// The data path, for a verb that makes or changes an object. It starts with the first such
    /// verb, so a program that only queries or waits for events gets no progress thread.
    pub fn data_path(&self) -> Result<&Owned, Errno> {
        self.check_present()?;
        if self.session.is_inherited() {
            log::warn!("a forked child cannot use its parent's context; open the device again");
            return Err(Errno::EIO);
        }
        self.owned().or_else(|_| {
            let adapter = Adapter::of(&self.session)?;
            Ok(self.owned.get_or_init(|| Owned::new(adapter)))
        })
    }

    /// The data path, for a verb that destroys an object: those work whatever has happened.
    pub fn owned(&self) -> Result<&Owned, Errno> {
        self.owned.get().ok_or(Errno::EINVAL)
    }

    /// The present state of a port, whose number may come straight from the program.
    pub fn port(&self, number: impl TryInto<u8>) -> Result<PortState, Errno> {
        self.check_present()?;
        match number.try_into() {
            Ok(port @ 1..) if port <= self.device.ports => Ok(DevicePage(&self.page).read(port)),
            _ => {
                log::warn!("{} has only ports 1 to {}", self.device.name, self.device.ports);
                Err(Errno::EINVAL)
            }
        }
    }
}

/// The open contexts. Closing one waits while it is held here.
pub fn all_open() -> Vec<Arc<Context>> {
    OPEN.with(|open| open.values().cloned().collect())
}

/// Wakes, with EIO, whoever waits on a completion channel of a deleted device.
pub fn end_channels_of_removed() {
    let contexts = all_open();
    let removed =
        contexts.iter().filter(|it| !it.session.is_inherited() && it.check_present().is_err());
    for owned in removed.filter_map(|context| context.owned.get()) {
        lock(&owned.channels)
            .drain(..)
            .filter_map(|it| it.upgrade())
            .for_each(|channel| channel.end());
    }
}

/// Opens the device that was listed as `listed`.
///
/// # Safety
/// `device` must be a live device of this provider.
pub unsafe fn open(
    device: *mut ibv_device,
    listed: &DeviceInfo,
    cmd_fd: OwnedFd,
) -> Result<*mut verbs_context, Errno> {
    let library = Libibverbs::get();
    let (context, ends) = Context::new(listed)?;
    let context = Arc::new(context);
    let key = cmd_fd.as_raw_fd();
    // SAFETY: the device is live, and `ops` gives each op a function of its signature.
    let (outer, raw) = unsafe { library.new_context(device, cmd_fd, &super::ops()) }?;
    let cpus = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().unwrap_or(1);
    // SAFETY: the context is new, and no other thread knows it.
    unsafe {
        (*raw).async_fd = context.events.publish(ends);
        (*raw).num_comp_vectors = cpus as i32;
        library::provider_word(raw).write(Arc::as_ptr(&context).cast());
    }
    log::info!("opened {}", context.device.name);
    OPEN.with(|open| open.insert(key, context));
    Ok(outer)
}

pub unsafe extern "C" fn free_context(raw: *mut ibv_context) {
    boundary::status(|| {
        uncancellable(|| {
            // SAFETY: libibverbs passes a context that `open` made, for the last time.
            let key = unsafe { (*raw).cmd_fd };
            let context = OPEN.with(|open| open.remove(&key));
            // The progress thread may be looking at it, and its objects must end before this returns.
            let is_held =
                |it: &Arc<Context>| Arc::strong_count(it) > 1 && !it.session.is_inherited();
            while context.as_ref().is_some_and(is_held) {
                std::thread::sleep(std::time::Duration::from_micros(100));
            }
            // The daemon lets go of the event pipe before its read end is closed.
            drop(context);
            // SAFETY: as above.
            unsafe { Libibverbs::get().free_context(raw) };
        });
        Ok(())
    });
}
