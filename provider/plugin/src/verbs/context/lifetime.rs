//! Opening and closing contexts, of which several may share a file.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use nix::errno::Errno;
use nix::unistd::{SysconfVar, sysconf};
use uhca_pages::device::DeviceInfo;
use uhca_verbs::{ContextOps, ibv_context, ibv_device, verbs_context};

use super::{Context, Subscribe};
use crate::process::boundary::{self, uncancellable};
use crate::process::fork::{self, Global, lock};
use crate::verbs::cmd_fd::CmdFd;
use crate::verbs::library::{self, Libibverbs};
use crate::verbs::owned::{KeyKind, Owned};
use crate::verbs::ufile::Ufile;

pub(super) static CONTEXTS: Global<Contexts> =
    Global::new(Contexts { open: BTreeMap::new(), closed: Vec::new() });

pub(super) struct Contexts {
    /// The open contexts by their `cmd_fd`, which is all that an ioctl tells of them.
    pub open: BTreeMap<RawFd, Arc<Context>>,
    /// As in the kernel, the objects of a context last while another on the same file is open.
    closed: Vec<Arc<Context>>,
}

impl Contexts {
    /// Takes out the contexts that end when the program closes `raw`.
    fn close(&mut self, cmd_fd: RawFd, raw: *mut ibv_context) -> Vec<Arc<Context>> {
        // In a child that has closed all descriptors, the number may be another context's.
        if self.open.get(&cmd_fd).is_none_or(|it| it.raw.load(Ordering::Relaxed) != raw) {
            return Vec::new();
        }
        let Some(context) = self.open.remove(&cmd_fd) else { return Vec::new() };
        let ufile = Arc::as_ptr(&context.ufile);
        self.closed.push(context);
        if self.open.values().any(|it| Arc::as_ptr(&it.ufile) == ufile) {
            return Vec::new();
        }
        self.closed.extract_if(.., |it| Arc::as_ptr(&it.ufile) == ufile).collect()
    }
}

/// The contexts that may have objects. Closing one waits while it is held here.
pub fn all_open() -> Vec<Arc<Context>> {
    CONTEXTS.with(|all| all.open.values().chain(&all.closed).cloned().collect())
}

/// The state of the file with this token, for a context that is being imported on `fd`.
pub fn ufile_for_import(fd: CmdFd, token: u64) -> Result<Arc<Ufile>, Errno> {
    let is_own = |context: &Arc<Context>| !context.session.is_inherited();
    if Context::with_cmd_fd(fd.0).as_ref().is_some_and(is_own) {
        log::warn!("EINVAL: ibv_import_device needs a copy of cmd_fd, such as `dup` makes");
        return Err(Errno::EINVAL);
    }
    match all_open().iter().find(|it| is_own(it) && it.ufile.token == Some(token)) {
        Some(sibling) => sibling.check_present().map(|()| sibling.ufile.clone()),
        None => Ok(Ufile::join(fd, Some(token))),
    }
}

/// Opens the device that was listed as `listed`.
///
/// # Safety
/// `device` must be a live device of this provider.
pub unsafe fn open(
    library: &'static Libibverbs,
    device: *mut ibv_device,
    listed: &DeviceInfo,
    cmd_fd: OwnedFd,
    ufile: Arc<Ufile>,
    ops: &ContextOps,
    subscribe: Subscribe,
) -> Result<*mut verbs_context, Errno> {
    let (context, end) = Context::new(library, listed, ufile, subscribe)?;
    let context = Arc::new(context);
    let key = cmd_fd.as_raw_fd();
    // SAFETY: the caller promises that `device` is live.
    let (outer, raw) = unsafe { library.new_context(device, cmd_fd, ops) }?;
    let cpus = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().unwrap_or(1);
    // SAFETY: the context is new, and no other thread knows it.
    unsafe {
        (*raw).async_fd = context.events.publish(end);
        (*raw).num_comp_vectors = cpus as i32;
        library::provider_word(raw)
            .store(Arc::as_ptr(&context).cast_mut().cast(), Ordering::Release);
    }
    context.raw.store(raw, Ordering::Relaxed);
    log::info!("opened {}", context.device.name);
    if let Some(inherited) = CONTEXTS.with(|all| all.open.insert(key, context)) {
        fork::abandon(inherited);
    }
    Ok(outer)
}

/// CQs and SRQs are in the census.
fn has_objects(context: &Context) -> bool {
    let is_in_use = |owned: &Owned| {
        !lock(&owned.qps).is_empty()
            || !lock(&owned.keys).is_empty()
            || !lock(&owned.xrc).domains.is_empty()
    };
    context.owned().is_ok_and(is_in_use)
        || !context.census.take().is_empty()
        || context.ufile.dms.count(|it| it.was_allocated_by(context.id())) > 0
}

/// Takes out the closed contexts that have no objects left, so that they do not pile up.
fn take_spent() -> Vec<Arc<Context>> {
    let mut spent = CONTEXTS.with(|all| all.closed.clone());
    spent.retain(|it| !it.session.is_inherited() && !has_objects(it));
    let is_spent = |context: &mut Arc<Context>| spent.iter().any(|it| Arc::ptr_eq(it, context));
    CONTEXTS.with(|all| all.closed.extract_if(.., is_spent).collect())
}

/// Destroys the contexts and their objects.
fn end(contexts: Vec<Arc<Context>>) {
    for context in contexts.iter().filter(|it| !it.session.is_inherited()) {
        // The thread for notices may be looking at it, and its objects must end before this returns.
        while Arc::strong_count(context) > 1 {
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
        // A window of one context may be bound to a region of another.
        if let Ok(owned) = context.owned()
            && contexts.len() > 1
        {
            let keys = lock(&owned.keys).clone();
            for (key, kind) in keys.into_iter().filter(|(_, kind)| *kind == KeyKind::Window) {
                let _ = owned.remove_key(key, kind);
            }
        }
    }
}

pub unsafe extern "C" fn free_context(raw: *mut ibv_context) {
    boundary::status(|| {
        uncancellable(|| {
            // SAFETY: libibverbs passes a context that `open` made, for the last time.
            let (key, context) = unsafe { ((*raw).cmd_fd, Context::without_reopening(raw)) };
            let library = context.library;
            let is_shared = Arc::strong_count(&context.ufile) > 1;
            // The daemon lets go of the event socket before its read end is closed.
            if is_shared {
                context.entry.end();
                context.census.mark_context_borrowed();
            }
            end(CONTEXTS.with(|all| all.close(key, raw)));
            end(take_spent());
            // SAFETY: the context is from `new_context`, and libibverbs does not use it again.
            unsafe { library.free_context(raw) };
        });
        Ok(())
    });
}
