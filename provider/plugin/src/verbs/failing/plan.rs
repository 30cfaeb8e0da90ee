//! The failures that this process is to meet, and its counts of calls.

#![allow(unsafe_code)]

use std::path::PathBuf;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, OnceLock};
use std::{env, fs};

use nix::errno::Errno;
use uhca_control::admin::AdminRequest;
use uhca_control::failure::record::{POINT, Record};
use uhca_control::failure::{Call, Effect, Failure};
use uhca_control::message::Request;
use uhca_ipc::location::{FAIL_LATER_VAR, FAIL_VAR, SWEEP_VAR};
use zerocopy::FromZeros;

use super::identity::Identity;
use super::record::{self, RecordFile};
use crate::client::Session;
use crate::process::boundary::{self, uncancellable};
use crate::process::fork::{Global, Origin, lock};
use crate::process::logging;
use crate::verbs::leftovers;

/// What the environment asks for.
struct Settings {
    failures: Vec<Failure>,
    sweep: Option<PathBuf>,
}

impl Settings {
    fn get() -> Option<&'static Self> {
        static SETTINGS: OnceLock<Option<Settings>> = OnceLock::new();
        SETTINGS.get_or_init(Self::read).as_ref()
    }

    fn read() -> Option<Self> {
        let sweep = env::var_os(SWEEP_VAR).filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let point = sweep.as_ref().and_then(|dir| fs::read_to_string(dir.join(POINT)).ok());
        let asked = env::var_os(FAIL_VAR).unwrap_or_default();
        let text = format!("{},{}", asked.to_string_lossy(), point.unwrap_or_default());
        let failures = Failure::parse_list(&text).unwrap_or_else(|reason| {
            logging::complain(format_args!("{FAIL_VAR} is ignored: {reason}"));
            Vec::new()
        });
        if sweep.is_some() {
            leftovers::at_exit(record::note_exit);
        }
        let takes_later = env::var_os(FAIL_LATER_VAR).is_some_and(|value| value == "1");
        (takes_later || sweep.is_some() || !failures.is_empty()).then_some(Self { failures, sweep })
    }
}

pub fn is_enabled() -> bool {
    Settings::get().is_some()
}

/// A failure that has yet to be met.
#[derive(Clone, Copy)]
pub struct Pending {
    pub effect: Effect,
    pub nth: u64,
    /// It ends with the script that has set it.
    pub script: Option<u64>,
}

/// A forked child has a plan of its own, and counts from zero.
pub struct Plan {
    pub record: &'static Record,
    /// The counts in `record` change only under this lock.
    pub pending: Mutex<Vec<Pending>>,
    program: String,
    origin: Origin,
}

impl Plan {
    pub fn own() -> Option<&'static Self> {
        static LATEST: AtomicPtr<Plan> = AtomicPtr::new(std::ptr::null_mut());
        static TURN: Global<()> = Global::new(());
        let settings = Settings::get()?;
        let find = || {
            // SAFETY: what is stored there is never freed.
            let latest = unsafe { LATEST.load(Ordering::Acquire).as_ref() };
            latest.filter(|plan| !plan.origin.is_inherited())
        };
        let make = |_: &mut ()| {
            if find().is_none() {
                LATEST.store(Box::leak(Box::new(Self::new(settings))), Ordering::Release);
            }
            find()
        };
        find().or_else(|| uncancellable(|| TURN.with(make)))
    }

    fn new(settings: &Settings) -> Self {
        let identity = Identity::of_process();
        let file = settings.sweep.as_ref().and_then(|dir| {
            let complain = |error: &_| {
                logging::complain(format_args!("the sweep misses this process: {dir:?}: {error}"))
            };
            RecordFile::create(dir, &identity).inspect_err(complain).ok()
        });
        let name = file.map_or(&identity.name, |file| &file.name);
        let is_meant = |failure: &&Failure| {
            failure.process.as_ref().is_none_or(|it| *it == identity.program || it == name)
        };
        let pending = settings.failures.iter().filter(is_meant);
        let pending =
            pending.map(|it| Pending { effect: it.effect, nth: it.nth, script: None }).collect();
        let unshared = || &*Box::leak(Box::new(Record::new_zeroed()));
        Self {
            record: file.map_or_else(unshared, |file| file.record),
            pending: Mutex::new(pending),
            program: identity.program,
            origin: Origin::here(),
        }
    }

    /// Tells the log, the sweep, the script and `uhca monitor` that `what` has happened.
    #[cold]
    pub fn report(&self, met: Pending, device: &str, what: &str) {
        self.record.has_failed.store(1, Ordering::Relaxed);
        let text = format!("{what} in {}[{}]", self.program, std::process::id());
        log::warn!("{text}, as was asked for");
        let report = AdminRequest::ReportFault { device: device.into(), port: 0, text };
        let Ok(session) = Session::current() else { return };
        let to_script = met.script.map(|script| Request::MetFault { script });
        for request in to_script.into_iter().chain([Request::Admin(report)]) {
            let _ = session.call(&request, &[]);
        }
    }
}

/// Counts a call on a device, and fails if it is to. `errno` is set then.
#[inline(never)]
pub fn check_on(device: &str, call: Call) -> Result<(), Errno> {
    boundary::guard(|| {
        let Some(plan) = Plan::own() else { return Ok(()) };
        let mut pending = lock(&plan.pending);
        let count = plan.record.calls[call as usize].fetch_add(1, Ordering::Relaxed) + 1;
        let due = pending.iter().enumerate().find_map(|(place, it)| match it.effect {
            Effect::Call(of, (_, errno)) if of == call && it.nth == count => Some((place, errno)),
            _ => None,
        });
        let Some((place, errno)) = due else { return Ok(()) };
        let met = pending.remove(place);
        drop(pending);
        let errno = Errno::from_raw(errno);
        plan.report(met, device, &format!("call {count} of {} fails with {errno:?}", call.name()));
        Err(errno)
    })
}

/// As [`check_on`], for a call that names no device.
pub fn check_alone(call: Call) -> Result<(), Errno> {
    check_on("", call)
}

/// Notes that the program has been told of the end of a connection, so it has no reason to wait.
pub fn note_told() {
    if let Some(plan) = Plan::own() {
        plan.record.was_told.store(1, Ordering::Relaxed);
    }
}

/// Whether the process takes a further failure.
pub fn has_room() -> bool {
    Plan::own().is_some_and(|plan| lock(&plan.pending).len() < Failure::MAX)
}

/// Has the `nth` call or send request from now fail.
pub fn add(effect: Effect, nth: u64, script: Option<u64>) {
    let Some(plan) = Plan::own() else { return };
    let mut pending = lock(&plan.pending);
    let so_far = match effect {
        Effect::Call(call, _) => &plan.record.calls[call as usize],
        Effect::Completion(_) => &plan.record.send_requests,
    };
    let nth = so_far.load(Ordering::Relaxed).saturating_add(nth.max(1));
    pending.push(Pending { effect, nth, script });
}

/// Drops the failures of the scripts for which `has_ended` holds.
pub fn end_scripts(has_ended: impl Fn(u64) -> bool) {
    if let Some(plan) = Plan::own() {
        lock(&plan.pending).retain(|failure| !failure.script.is_some_and(&has_ended));
    }
}
