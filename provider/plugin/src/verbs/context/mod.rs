//! An open device.

#![allow(unsafe_code)]

mod lifetime;

use std::os::fd::{AsFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;
use uhca_control::message::{ContextId, Request};
use uhca_hal::Capabilities;
use uhca_ipc::client::Error;
use uhca_pages::device::{DeviceInfo, DevicePage, DevicePort, PortState};
use uhca_pages::shared::{Page, Rights};
use uhca_pages::speed::LinkSpeed;
use uhca_verbs::ibv_context;

use self::lifetime::CONTEXTS;
pub use self::lifetime::{all_open, free_context, open, ufile_for_import};
use super::census::Census;
use super::cmd_fd::CmdFd;
use super::owned::Owned;
use super::ufile::Ufile;
use crate::client::events::{EventQueue, ReadEnd};
use crate::client::{self, Hold, Session};
use crate::drivers;
use crate::process::advice::{self, Mistake};
use crate::process::boundary::uncancellable;
use crate::process::fork::{self, lock};
use crate::runtime::Runtime;
use crate::verbs::library::{self, Libibverbs};

/// Has the verbs objects hear the notices of a session. A forked child calls it for its own.
type Subscribe = fn(&Arc<Session>) -> Result<(), Errno>;

/// The fields are dropped in this order, so the hold goes last.
pub struct Context {
    pub library: &'static Libibverbs,
    subscribe: Subscribe,
    /// The program's `ibv_context`. It is null until libibverbs has made it.
    raw: AtomicPtr<ibv_context>,
    pub device: DeviceInfo,
    pub page: Arc<Page>,
    pub events: Arc<EventQueue>,
    pub capabilities: Capabilities,
    pub census: Arc<Census>,
    owned: OnceLock<Owned>,
    pub ufile: Arc<Ufile>,
    pub runtime: Arc<Runtime>,
    entry: DaemonEntry,
    pub session: Hold,
}

/// The daemon's knowledge of a context, which ends with this value at the latest.
struct DaemonEntry {
    session: Arc<Session>,
    context: ContextId,
    has_ended: AtomicBool,
}

impl DaemonEntry {
    fn end(&self) {
        let context = self.context;
        if !self.has_ended.swap(true, Ordering::Relaxed) {
            self.session.give_up(&Request::CloseContext { context }, |it| {
                drop(it.contexts.remove(&context))
            });
        }
    }
}

impl Drop for DaemonEntry {
    fn drop(&mut self) {
        self.end();
    }
}

impl Context {
    fn new(
        library: &'static Libibverbs,
        listed: &DeviceInfo,
        ufile: Arc<Ufile>,
        subscribe: Subscribe,
    ) -> Result<(Self, ReadEnd), Errno> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let session = Session::current().map_err(client::report)?;
        subscribe(&session)?;
        // The daemon may have been replaced since the listing, and number its devices differently.
        let device = (session.devices().map_err(client::report)?.into_iter())
            .find(|device| device.name == listed.name && device.guid == listed.guid)
            .ok_or(Errno::ENODEV)?;
        let runtime = drivers::of(&session)?.runtime_for(&device)?;
        let capabilities = runtime.driver.capabilities();
        let (events, end) = EventQueue::for_context()?;
        let writer = events.writer()?;
        let id = ContextId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        let entry =
            DaemonEntry { session: Arc::clone(&session), context: id, has_ended: false.into() };
        let request = Request::OpenContext { context: id, device: device.id };
        let page = session.call_and_keep(&request, &[writer.as_fd()], |replay, _, fds| {
            let page = fds.first().ok_or(Error::Unexpected)?;
            let page = Arc::new(Page::open(page.as_fd(), device.page_words(), Rights::Read)?);
            replay.add_context(id, &device, &page, &events);
            Ok(page)
        });
        let page = page.map_err(client::report)?;
        Ok((
            Self {
                library,
                subscribe,
                raw: AtomicPtr::default(),
                session,
                device,
                page,
                events,
                capabilities,
                runtime,
                census: Arc::default(),
                owned: OnceLock::new(),
                ufile,
                entry,
            },
            end,
        ))
    }

    /// In a forked child this opens the device again behind the program's context, if it can: librdmacm
    /// keeps its contexts for good, and on Linux a child can make new objects on them.
    ///
    /// # Safety
    /// `context` must be one of this provider's, and stay open for `'a`.
    #[inline]
    pub unsafe fn from_raw<'a>(context: *mut ibv_context) -> &'a Self {
        // SAFETY: the caller promises an open context of this provider.
        unsafe {
            let known = Self::without_reopening(context);
            if known.session.is_inherited() {
                let _ = uncancellable(|| known.reopen());
            }
            Self::without_reopening(context)
        }
    }

    /// As [`Self::from_raw`], for a verb that only destroys an object.
    ///
    /// # Safety
    /// As for [`Self::from_raw`].
    pub unsafe fn without_reopening<'a>(context: *mut ibv_context) -> &'a Self {
        // SAFETY: `open` or `reopen` put the pointer there, and its target is in `CONTEXTS` or abandoned.
        unsafe { &*library::provider_word(context).load(Ordering::Acquire).cast() }
    }

    /// Puts a context of this process's own in the place of this inherited one.
    #[cold]
    fn reopen(&self) -> Result<(), Errno> {
        let ufile = Ufile::join(self.cmd_fd(), self.ufile.token);
        let (context, end) = Self::new(self.library, &self.device, ufile, self.subscribe)?;
        context.census.mark_context_borrowed();
        let context = Arc::new(context);
        let raw = self.raw.load(Ordering::Relaxed);
        context.raw.store(raw, Ordering::Relaxed);
        // SAFETY: the program's context is open while this one is in use.
        let (key, async_fd) = unsafe { ((*raw).cmd_fd, (*raw).async_fd) };
        // Of two threads that do this at once, one wins.
        let inherited = CONTEXTS.with(|all| {
            let entry = all.open.get_mut(&key).filter(|known| std::ptr::eq(&***known, self))?;
            // SAFETY: the program's context is open, and `CONTEXTS` keeps the new one.
            unsafe { library::provider_word(raw) }
                .store(Arc::as_ptr(&context).cast_mut().cast(), Ordering::Release);
            Some(std::mem::replace(entry, context.clone()))
        });
        fork::abandon(inherited.ok_or(Errno::EALREADY)?);
        if self.events.is_behind(async_fd) {
            return context.events.publish_as(end, async_fd);
        }
        // SAFETY: the program's context is open. Its old descriptor is gone, so nobody uses that.
        unsafe { (*raw).async_fd = context.events.publish(end) };
        Ok(())
    }

    /// This context, or the one that takes its place in a forked child.
    pub fn current(&self) -> &Self {
        // SAFETY: the program's context is open while this one is in use.
        unsafe { Self::from_raw(self.raw.load(Ordering::Relaxed)) }
    }

    /// Gives a forked child events of its own, if `fd` is the `async_fd` of an inherited context.
    pub fn reopen_behind(fd: RawFd) {
        let Some(queue) = EventQueue::behind(fd) else { return };
        if let Some(context) = all_open().iter().find(|it| Arc::ptr_eq(&it.events, &queue)) {
            context.current();
        }
    }

    pub fn id(&self) -> ContextId {
        self.entry.context
    }

    pub fn with_cmd_fd(fd: RawFd) -> Option<Arc<Self>> {
        CONTEXTS.with(|all| all.open.get(&fd).cloned())
    }

    /// The program must not have closed the context.
    pub fn cmd_fd(&self) -> CmdFd {
        // SAFETY: the program's context is open while this one is in use.
        CmdFd(unsafe { (*self.raw.load(Ordering::Relaxed)).cmd_fd })
    }

    /// The program must not have closed the context.
    pub fn async_fd(&self) -> RawFd {
        // SAFETY: the program's context is open while this one is in use.
        unsafe { (*self.raw.load(Ordering::Relaxed)).async_fd }
    }

    /// Fails as the kernel does once the device has been deleted.
    pub fn check_present(&self) -> Result<(), Errno> {
        if DevicePage(&self.page).is_removed() { Err(Errno::EIO) } else { Ok(()) }
    }

    /// Fails unless this process can make objects on the context.
    pub fn check_usable(&self) -> Result<(), Errno> {
        self.check_present()?;
        if self.session.is_inherited() {
            log::warn!("this forked child could not open its parent's device again");
            return Err(Errno::EIO);
        }
        Ok(())
    }

    /// The data path, for a verb that makes or changes an object.
    pub fn data_path(&self) -> Result<&Owned, Errno> {
        self.check_usable()?;
        self.owned().or_else(|_| {
            let adapter = self.runtime.adapter()?;
            Ok(self.owned.get_or_init(|| Owned::new(adapter)))
        })
    }

    /// The data path, for a verb that destroys an object: those work whatever has happened.
    pub fn owned(&self) -> Result<&Owned, Errno> {
        self.owned.get().ok_or(Errno::EINVAL)
    }

    pub fn port_id(&self, number: u8) -> DevicePort {
        DevicePort { device: self.device.id, number }
    }

    /// The speed of a port, with the errors of [`Self::port`].
    pub fn speed(&self, number: impl Into<u32>) -> Result<LinkSpeed, Errno> {
        let number = number.into();
        self.port(number).map(|_| DevicePage(&self.page).speed(number as u8))
    }

    /// The present state of a port, whose number may come straight from the program.
    pub fn port(&self, number: impl TryInto<u8>) -> Result<PortState, Errno> {
        self.check_present()?;
        match number.try_into() {
            Ok(port @ 1..) if port <= self.device.ports => {
                let state = DevicePage(&self.page).read(port);
                // lo is the first netdev of every namespace, and has no address until it is set up.
                if state.ifindex == 1 && state.gids.iter().all(|gid| *gid == [0; 16]) {
                    advice::note(Mistake::LoopbackDown);
                }
                Ok(state)
            }
            _ => {
                log::warn!("{} has only ports 1 to {}", self.device.name, self.device.ports);
                Err(Errno::EINVAL)
            }
        }
    }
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
