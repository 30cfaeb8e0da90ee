//! The objects that a program has not destroyed when it exits.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::census::{self, Counted};
use super::context::{self, Context};
use super::owned::KeyKind;
use crate::process::boundary::{self, uncancellable};
use crate::process::fork::{Global, lock};

/// How many there are of each kind, by its name. It is shown as `2 MRs, 1 PD`.
#[derive(Debug, Default)]
pub struct Leftovers(Vec<(&'static str, u64)>);

static IS_WANTED: AtomicBool = AtomicBool::new(false);
static REPORTS: Global<Vec<fn(&Leftovers)>> = Global::new(Vec::new());
static CM_COUNT: OnceLock<fn(&mut Leftovers)> = OnceLock::new();

/// Has `report` called when the process exits, also if nothing is left. Call it once, before the
/// first context is opened.
pub fn at_exit(report: fn(&Leftovers)) {
    census::tell_librdmacm_apart();
    REPORTS.with(|reports| reports.push(report));
    IS_WANTED.store(true, Ordering::Relaxed);
}

/// Lets the layer above add the objects of rdma_cm.
pub fn count_cm_with(count: fn(&mut Leftovers)) {
    let _ = CM_COUNT.set(count);
}

impl Leftovers {
    fn now() -> Self {
        let mut left = Self::default();
        for context in context::all_open().iter().filter(|it| !it.session.is_inherited()) {
            left.add_context(context);
        }
        if let Some(count) = CM_COUNT.get() {
            count(&mut left);
        }
        left
    }

    fn add_context(&mut self, context: &Context) {
        let census = &context.census;
        if let Ok(owned) = context.owned() {
            self.add("QP", lock(&owned.qps).len() as u64);
            self.add("CQ", lock(&owned.cqs).len() as u64);
            self.add("XRC domain", lock(&owned.xrc).domains.len() as u64);
            for kind in lock(&owned.keys).values() {
                self.add(if *kind == KeyKind::Region { "MR" } else { "MW" }, 1);
            }
            let open = lock(&owned.channels).iter().filter(|it| it.strong_count() > 0).count();
            self.add("completion channel", open as u64);
        }
        self.add("DM", context.ufile.dms.count(|it| it.was_allocated_by(context.id())));
        self.add("AH", census.ahs.downgrade().count());
        for object in census.take().into_keys() {
            match object {
                Counted::Srq { .. } => self.add("SRQ", 1),
                Counted::Pd { number } if !census.is_librdmacm_pd(number) => self.add("PD", 1),
                Counted::Pd { .. } | Counted::Cq { .. } => {}
            }
        }
        self.add("context", (!census.is_context_borrowed()).into());
    }

    pub fn add(&mut self, kind: &'static str, count: u64) {
        match self.0.binary_search_by_key(&kind, |(name, _)| name) {
            Ok(index) => self.0[index].1 += count,
            Err(index) if count > 0 => self.0.insert(index, (kind, count)),
            Err(_) => {}
        }
    }

    /// Gives each kind of which any are left, with their number.
    pub fn kinds(&self) -> &[(&'static str, u64)] {
        &self.0
    }
}

impl fmt::Display for Leftovers {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (index, (kind, count)) in self.kinds().iter().enumerate() {
            let comma = if index == 0 { "" } else { ", " };
            write!(out, "{comma}{count} {kind}{}", if *count == 1 { "" } else { "s" })?;
        }
        Ok(())
    }
}

unsafe extern "C" {
    fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = count_last;

/// Other libraries destroy their objects in destructors that come after this one. A handler that
/// is registered now runs when all of those have.
extern "C" fn count_last() {
    if IS_WANTED.load(Ordering::Relaxed) {
        // SAFETY: the library is never unloaded, so the function is still there.
        unsafe { on_exit(count_and_report, std::ptr::null_mut()) };
    }
}

extern "C" fn count_and_report(_: c_int, _: *mut c_void) {
    boundary::status(|| {
        uncancellable(|| {
            let left = Leftovers::now();
            REPORTS.with(|reports| reports.clone()).iter().for_each(|report| report(&left));
        });
        Ok(())
    });
}
