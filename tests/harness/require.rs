//! What a test needs of the machine, and what happens without it.

use std::panic::{self, AssertUnwindSafe};
use std::path::Path;

use crate::namespace::is_root;

/// The search path of every command. The caller's own may lead where the test user cannot go.
pub(crate) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What [`skip`] unwinds with.
struct Skip(String);

/// Ends the current test as one that cannot run here. Under `CI=true` that fails it.
#[track_caller]
pub fn skip(reason: &str) -> ! {
    assert!(
        std::env::var("CI").as_deref() != Ok("true"),
        "CI=true allows no skipped test: {reason}"
    );
    panic::resume_unwind(Box::new(Skip(reason.to_owned())))
}

/// Runs `work`. If that calls [`skip`], the error is the reason.
pub fn catch_skip<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        match payload.downcast::<Skip>() {
            Ok(skip) => skip.0,
            Err(failure) => panic::resume_unwind(failure),
        }
    })
}

/// Skips the test unless all these programs are installed.
#[track_caller]
pub fn require(programs: &[&str]) {
    let installed = |name: &str| PATH.split(':').any(|dir| Path::new(dir).join(name).is_file());
    let missing: Vec<_> = programs.iter().copied().filter(|name| !installed(name)).collect();
    if !missing.is_empty() {
        skip(&format!("not installed: {}; run `make deps`", missing.join(", ")));
    }
}

/// Skips the test unless root runs it. `purpose` completes "only root can".
#[track_caller]
pub fn require_root(purpose: &str) {
    if !is_root() {
        skip(&format!("only root can {purpose}"));
    }
}
