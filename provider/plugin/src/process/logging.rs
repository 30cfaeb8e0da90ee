//! The library's output. It is silent unless `UHCA_LOG` asks or a device cannot be used.

use std::fmt::Arguments;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use log::{LevelFilter, Log, Metadata, Record};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::process::boundary::uncancellable;

const LEVEL_VAR: &str = "UHCA_LOG";

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        let level = record.level().as_str().to_ascii_lowercase();
        write_line(format_args!("uhca[{}]: {level}: {}", std::process::id(), record.args()));
    }

    fn flush(&self) {}
}

/// Sets up the logger, the first time that it is called.
pub fn init() {
    if log::set_logger(&Stderr).is_err() {
        return;
    }
    // The library has its own copy of std, so this leaves a Rust program's hook alone.
    std::panic::set_hook(Box::new(|panic| log::error!("{panic}")));
    let value = std::env::var_os(LEVEL_VAR).unwrap_or_default();
    match level(&value.to_string_lossy()) {
        Some(level) => log::set_max_level(level),
        None => write_line(format_args!(
            "uhca: {LEVEL_VAR}={value:?} is ignored; use error, warn, info or debug"
        )),
    }
}

fn level(value: &str) -> Option<LevelFilter> {
    match value.trim() {
        "" => Some(LevelFilter::Off),
        name => name.parse().ok(),
    }
}

/// Says why uhca's devices cannot be used, whatever the log level. Only the first reason is shown,
/// since programs list devices again and again.
pub fn complain(reason: Arguments) {
    static SHOWN: AtomicBool = AtomicBool::new(false);
    if SHOWN.swap(true, Ordering::Relaxed) {
        log::error!("{reason}");
    } else {
        write_line(format_args!("uhca: {reason}"));
    }
}

/// One `write`, so that lines of several threads or processes do not mix.
pub fn write_line(text: Arguments) {
    let mut line = text.to_string().replace(char::is_control, " ");
    line.push('\n');
    let errno = Errno::last();
    uncancellable(|| {
        let stderr = std::io::stderr();
        // A pipe without a reader would raise SIGPIPE.
        let mut state = [PollFd::new(stderr.as_fd(), PollFlags::empty())];
        if poll(&mut state, PollTimeout::ZERO) != Ok(1) {
            let _ = nix::unistd::write(&stderr, line.as_bytes());
        }
    });
    errno.set();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_is_read_in_any_case() {
        assert_eq!(level(" Warn\r"), Some(LevelFilter::Warn));
        assert_eq!(level(""), Some(LevelFilter::Off));
        assert_eq!(level("loud"), None);
    }
}
