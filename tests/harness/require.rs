//! What a test needs of the machine, and what happens without it.

use std::io::Write;
use std::path::Path;

/// The search path of every command. The caller's own may lead where the test user cannot go.
pub(crate) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Says that the current test cannot run here. Under `CI=true` that fails it.
#[track_caller]
pub fn skip(reason: &str) {
    assert!(
        std::env::var("CI").as_deref() != Ok("true"),
        "CI=true allows no skipped test: {reason}"
    );
    let thread = std::thread::current();
    // Unlike eprintln!, this gets past the test runner's capture.
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {reason}", thread.name().unwrap_or("a test"));
}

/// Whether all these programs are installed. If not, it calls [`skip`].
#[track_caller]
pub fn have(programs: &[&str]) -> bool {
    let installed = |name: &str| PATH.split(':').any(|dir| Path::new(dir).join(name).is_file());
    let missing: Vec<_> = programs.iter().copied().filter(|name| !installed(name)).collect();
    if !missing.is_empty() {
        skip(&format!("not installed: {} (`make deps` installs them)", missing.join(", ")));
    }
    missing.is_empty()
}
