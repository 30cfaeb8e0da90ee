//! The report of a misuse, and the end of the program.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fmt;
use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use uhca_control::admin::AdminRequest;
use uhca_ipc::client::Client;
use uhca_ipc::location;

use super::site::Site;
use crate::process::boundary::uncancellable;
use crate::process::thread::Thread;
use crate::verbs::context::Context;
use crate::verbs::failing;

/// ThreadSanitizer ends a program with the same status.
const EXIT_STATUS: c_int = 66;
/// The end waits so long for the daemon, and for the program's standard output.
const PATIENCE: Duration = Duration::from_secs(2);

/// The id of the process that has begun a report. A forked child may find its parent's here.
static REPORTING: AtomicU32 = AtomicU32::new(0);

/// A verbs object, as a report names it.
pub struct Subject {
    name: String,
    device: String,
    daemon_dir: std::path::PathBuf,
    /// The address of its `ibv_context`.
    pub context: usize,
    pub made_at: Site,
}

impl Subject {
    /// Describes the object that the calling verb has made.
    ///
    /// # Safety
    /// `context` must be open.
    pub unsafe fn new(context: *mut uhca_verbs::ibv_context, name: String) -> Arc<Self> {
        // SAFETY: the caller promises an open context.
        let own = unsafe { Context::without_reopening(context) };
        Arc::new(Self {
            name,
            device: own.device.name.clone(),
            daemon_dir: own.session.dir().to_owned(),
            context: context.addr(),
            made_at: Site::here(),
        })
    }

    /// Describes an object of librdmacm's, which may have no device.
    pub fn of_rdma_cm(name: String) -> Arc<Self> {
        Arc::new(Self {
            name,
            device: String::new(),
            daemon_dir: location::provider_dir().unwrap_or_default(),
            context: 0,
            made_at: Site::default(),
        })
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let on = if self.device.is_empty() { "" } else { " on " };
        write!(out, "{}{on}{}", self.name, self.device)
    }
}

/// What the program has done wrong. It is boxed, since it travels in many results.
pub struct Misuse {
    headline: &'static str,
    subject: Arc<Subject>,
    /// It follows the subject's name.
    detail: String,
    sites: Vec<(&'static str, Site)>,
}

pub type Verdict<T = ()> = Result<T, Box<Misuse>>;

impl Misuse {
    pub fn new(headline: &'static str, subject: &Arc<Subject>, detail: String) -> Box<Self> {
        Box::new(Self { headline, subject: subject.clone(), detail, sites: Vec::new() })
    }

    /// Adds a call site, if it is known. `what` happened there.
    pub fn at(mut self: Box<Self>, what: &'static str, site: impl Into<Option<Site>>) -> Box<Self> {
        self.sites.extend(site.into().map(|site| (what, site)));
        self
    }

    /// Any thread may call this, under any lock of the data path. So it takes none of those, and
    /// runs none of the program's exit handlers.
    pub fn end_program(&self) -> ! {
        let pid = std::process::id();
        uncancellable(|| {
            if REPORTING.swap(pid, Ordering::SeqCst) == pid {
                wait_for_the_end();
            }
            failing::note_misuse();
            let Self { headline, subject, detail, sites } = self;
            let mut text = format!("uhca[{pid}]: strict: {headline}\n  {subject}{detail}\n");
            text.extend(sites.iter().map(|(what, site)| format!("  {what} at:\n{site}")));
            let _ = std::io::stderr().write_all(text.as_bytes());

            let text = format!("process {pid}: {headline}: {}{detail}", subject.name);
            let subject = subject.clone();
            let (done, is_done) = mpsc::channel();
            let _thread = Thread::spawn("uhca-strict", move || {
                tell_monitors(&subject, text);
                flush_stdout();
                let _ = done.send(());
            });
            let _ = is_done.recv_timeout(PATIENCE);
            // SAFETY: it ends the process, and touches nothing.
            unsafe { libc::_exit(EXIT_STATUS) }
        })
    }
}

/// Keeps the program from exiting with its own status while another thread writes a report.
pub fn yield_to_report() {
    if REPORTING.load(Ordering::SeqCst) == std::process::id() {
        wait_for_the_end();
    }
}

fn wait_for_the_end() -> ! {
    loop {
        std::thread::sleep(PATIENCE);
    }
}

/// It makes a connection of its own, since whoever has the session's may wait for the caller.
fn tell_monitors(subject: &Subject, text: String) {
    if subject.daemon_dir.as_os_str().is_empty() {
        return;
    }
    let request = AdminRequest::ReportMisuse { device: subject.device.clone(), text };
    let _ = Client::connect_within(&subject.daemon_dir, PATIENCE / 4).map(|mut it| it.ask(request));
}

fn flush_stdout() {
    unsafe extern "C" {
        static mut stdout: *mut libc::FILE;
    }
    // SAFETY: glibc never frees this stream, and locks it.
    unsafe { libc::fflush(stdout) };
}
