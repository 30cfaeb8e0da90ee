//! What all verbs objects have in common.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::collections::HashMap;
use std::ffi::c_int;
use std::hash::Hash;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::sys::time::TimeSpec;
use uhca_engine::{Error, Event, Listener};
use uhca_sys::heap::{self, OutOfMemory};
use uhca_verbs::*;

use crate::client::events::EventQueue;
use crate::process::boundary::{self, uncancellable};
use crate::process::fork::Origin;
use crate::runtime::QpError;

#[repr(C)]
struct Whole<Public, Own> {
    /// libibverbs and the program write to it, so no reference to it is ever kept.
    public: UnsafeCell<Public>,
    own: Own,
}

/// This provider's part of an object that the program knows by a pointer to `Public`.
pub trait Object: Sized {
    type Public;

    /// Allocates an object. `build` is told the address that it will have.
    fn create(
        build: impl FnOnce(u64) -> Result<(Self::Public, Self), Errno>,
    ) -> Result<*mut Self::Public, Errno> {
        let place = Box::<Whole<Self::Public, Self>>::new_uninit();
        let (public, own) = build(place.as_ptr().expose_provenance() as u64)?;
        Ok(Box::into_raw(Box::write(place, Whole { public: UnsafeCell::new(public), own })).cast())
    }

    /// # Safety
    /// `raw` must come from [`Self::create`], and the object live for `'a`.
    #[inline]
    unsafe fn from_raw<'a>(raw: *mut Self::Public) -> &'a Self {
        // SAFETY: the caller promises a live object from `create`; the public part comes first.
        unsafe { &(*raw.cast::<Whole<Self::Public, Self>>()).own }
    }

    /// # Safety
    /// As for [`Self::from_raw`], and nothing may use the object afterwards.
    unsafe fn free(raw: *mut Self::Public) {
        // SAFETY: the caller promises an object from `create` that nothing uses afterwards.
        drop(unsafe { Box::from_raw(raw.cast::<Whole<Self::Public, Self>>()) });
    }
}

/// Counts the objects that depend on this one: each keeps a clone.
#[derive(Debug, Clone, Default)]
pub struct Users(Arc<()>);

/// Counts the users without being one.
pub struct WeakUsers(Weak<()>);

impl WeakUsers {
    pub fn count(&self) -> u64 {
        self.0.strong_count().saturating_sub(1) as u64
    }
}

impl Users {
    pub fn downgrade(&self) -> WeakUsers {
        WeakUsers(Arc::downgrade(&self.0))
    }

    pub fn check_none(&self, what: &'static str) -> Result<(), Errno> {
        if Arc::strong_count(&self.0) == 1 { Ok(()) } else { Err(refuse(Error::Busy(what))) }
    }
}

/// Logs why a verb is refused, and gives the error number.
#[cold]
pub fn refuse(error: Error) -> Errno {
    let errno = match error {
        Error::Invalid(_) => Errno::EINVAL,
        // A full queue is how some programs pace themselves.
        Error::Full(_) => {
            log::debug!("ENOMEM: {error}");
            return Errno::ENOMEM;
        }
        Error::Unsupported(_) => Errno::EOPNOTSUPP,
        Error::Busy(_) => Errno::EBUSY,
    };
    log::warn!("{errno:?}: {error}");
    errno
}

pub fn refuse_qp(error: QpError) -> Errno {
    match error {
        QpError::Engine(error) => refuse(error),
        QpError::Os(errno) => errno,
    }
}

/// Fails with EINVAL unless `condition` holds.
#[inline]
pub fn require(condition: bool, otherwise: &'static str) -> Result<(), Errno> {
    Error::check(condition, otherwise).map_err(refuse)
}

/// Fails with EOPNOTSUPP unless `condition` holds.
pub fn support(condition: bool, otherwise: &'static str) -> Result<(), Errno> {
    if condition { Ok(()) } else { Err(refuse(Error::Unsupported(otherwise))) }
}

/// Fails with EIO for an object that a forked child has from its parent.
pub fn check_own(origin: Origin) -> Result<(), Errno> {
    if origin.is_inherited() {
        log::warn!("EIO: a forked child cannot use its parent's queues, regions and channels");
        return Err(Errno::EIO);
    }
    Ok(())
}

/// Refuses what would hold on to memory, while there is none but the reserve.
pub fn check_memory() -> Result<(), Error> {
    if heap::is_short() { Err(OutOfMemory.into()) } else { Ok(()) }
}

/// Makes room for one more entry.
pub fn make_room<K: Eq + Hash, V>(table: &mut HashMap<K, V>) -> Result<(), Errno> {
    heap::grow(|| table.try_reserve(1)).map_err(|error| refuse(error.into()))
}

/// Runs the body of a verb off the data path that returns 0 or an error number.
pub fn control(body: impl FnOnce() -> Result<(), Errno>) -> c_int {
    boundary::status(|| uncancellable(body))
}

/// Runs the body of a verb that returns a new object.
pub fn creation<T>(body: impl FnOnce() -> Result<*mut T, Errno>) -> *mut T {
    boundary::pointer(|| check_memory().map_err(refuse).and_then(|()| uncancellable(body)))
}

/// `count` items at `start`, which may be null if there are none.
///
/// # Safety
/// They must be readable and unchanged for `'a`.
#[inline]
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller promises that the items are readable and unchanged for `'a`.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}

/// Passes the events of the object at `element` on to the program.
pub fn listener(
    element: u64,
    events: Arc<EventQueue>,
    channel: Option<Arc<EventQueue>>,
) -> Listener {
    Box::new(move |event| {
        let event_type = match event {
            Event::Completion => {
                if let Some(channel) = &channel {
                    channel.push(element, 0);
                }
                return;
            }
            Event::CqError | Event::InjectedCqError => IBV_EVENT_CQ_ERR,
            Event::QpFatal => IBV_EVENT_QP_FATAL,
            Event::QpRequestError => IBV_EVENT_QP_REQ_ERR,
            Event::QpAccessError => IBV_EVENT_QP_ACCESS_ERR,
            Event::CommunicationEstablished => IBV_EVENT_COMM_EST,
            Event::SendQueueDrained => IBV_EVENT_SQ_DRAINED,
            Event::PathMigrated => IBV_EVENT_PATH_MIG,
            Event::PathMigrationError => IBV_EVENT_PATH_MIG_ERR,
            Event::LastWqeReached => IBV_EVENT_QP_LAST_WQE_REACHED,
            Event::SrqLimitReached => IBV_EVENT_SRQ_LIMIT_REACHED,
        };
        events.push(element, event_type);
    })
}

/// A limit on how long the destruction of an object waits for its events to be acknowledged.
pub struct AckLimit {
    pub wait: Duration,
    /// It gets the object's address, and the number of events. If it returns, the wait goes on.
    pub on_overdue: fn(usize, u32),
}

impl AckLimit {
    /// When a wait that begins now is overdue, by the clock of a condition variable.
    pub fn end(&self) -> TimeSpec {
        TimeSpec::from_duration(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + self.wait)
    }
}

/// Without one the wait has no end, as with any provider.
pub static ACK_LIMIT: OnceLock<AckLimit> = OnceLock::new();

/// Removes the unread events of the object at `raw` from `queue`, and waits until the program has
/// acknowledged the others, which libibverbs counts in `acknowledged`.
///
/// # Safety
/// The last three pointers must be to those fields of a live object.
pub unsafe fn retire_events<T>(
    raw: *mut T,
    queue: &EventQueue,
    mutex: *mut pthread_mutex_t,
    cond: *mut pthread_cond_t,
    acknowledged: *const u32,
) {
    let delivered = queue.forget(raw.addr() as u64);
    if delivered == 0 {
        return;
    }
    let mut limit = ACK_LIMIT.get().map(|limit| (limit.end(), limit.on_overdue));
    // SAFETY: the caller promises that these are fields of a live object. libibverbs changes the
    // count only under this mutex.
    unsafe {
        libc::pthread_mutex_lock(mutex.cast());
        let mut is_overdue = false;
        while let missing @ 1.. = delivered.wrapping_sub(acknowledged.read()) as i32 {
            match limit {
                None => _ = libc::pthread_cond_wait(cond.cast(), mutex.cast()),
                Some((_, on_overdue)) if is_overdue => {
                    on_overdue(raw.addr(), missing as u32);
                    limit = None;
                }
                Some((end, _)) => {
                    let status =
                        libc::pthread_cond_timedwait(cond.cast(), mutex.cast(), end.as_ref());
                    is_overdue = status == libc::ETIMEDOUT;
                }
            }
        }
        libc::pthread_mutex_unlock(mutex.cast());
    }
}
