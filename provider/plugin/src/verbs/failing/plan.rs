//! The failures that this process is to meet, and its counts of calls.

#![allow(unsafe_code)]

use std::path::PathBuf;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, OnceLock};
use std::{env, fs};

use nix::errno::Errno;
use uhca_control::admin::AdminRequest;
use uhca_control::failure::record::{POINT, Record};
use uhca_control::failure::{Call, Effect, Failure, SendStatus};
use uhca_control::message::Request;
use uhca_ipc::location::{FAIL_VAR, SWEEP_VAR};
use zerocopy::FromZeros;

use super::identity::Identity;
use super::record::{self, RecordFile};
use crate::client::Session;
use crate::process::boundary::{self, uncancellable};
use crate::process::fork::{Global, Origin};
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
        (sweep.is_some() || !failures.is_empty()).then_some(Self { failures, sweep })
    }
}

pub fn is_enabled() -> bool {
    Settings::get().is_some()
}

/// A send request that has yet to fail.
#[derive(Clone, Copy)]
pub struct SendFailure {
    pub nth: u64,
    pub status: Option<SendStatus>,
}

/// A forked child has a plan of its own, and counts from zero.
pub struct Plan {
    pub record: &'static Record,
    calls: Vec<(Call, u64, Errno)>,
    pub sends: Mutex<Vec<SendFailure>>,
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
        let mut calls = Vec::new();
        let mut sends = Vec::new();
        for &Failure { effect, nth, .. } in settings.failures.iter().filter(is_meant) {
            match effect {
                Effect::Call(call, (_, errno)) => calls.push((call, nth, Errno::from_raw(errno))),
                Effect::Completion(status) => sends.push(SendFailure { nth, status }),
            }
        }
        sends.sort_by_key(|failure| failure.nth);
        let unshared = || &*Box::leak(Box::new(Record::new_zeroed()));
        Self {
            record: file.map_or_else(unshared, |file| file.record),
            calls,
            sends: Mutex::new(sends),
            program: identity.program,
            origin: Origin::here(),
        }
    }

    /// Tells the log, the sweep and `uhca monitor` that `what` has happened.
    #[cold]
    pub fn report(&self, device: &str, what: &str) {
        self.record.has_failed.store(1, Ordering::Relaxed);
        let text = format!("{what} in {}[{}]", self.program, std::process::id());
        log::warn!("{text}, as was asked for");
        let report = AdminRequest::ReportFault { device: device.into(), port: 0, text };
        let request = Request::Admin(report);
        let _ = uncancellable(|| Session::current().and_then(|it| it.call(&request, &[])));
    }
}

/// Counts a call on a device, and fails if it is to. `errno` is set then.
#[inline(never)]
pub fn check_on(device: &str, call: Call) -> Result<(), Errno> {
    boundary::guard(|| {
        let Some(plan) = Plan::own() else { return Ok(()) };
        let count = plan.record.calls[call as usize].fetch_add(1, Ordering::Relaxed) + 1;
        let due = plan.calls.iter().find(|(it, nth, _)| *it == call && *nth == count);
        let Some(&(_, _, errno)) = due else { return Ok(()) };
        plan.report(device, &format!("call {count} of {} fails with {errno:?}", call.name()));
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
