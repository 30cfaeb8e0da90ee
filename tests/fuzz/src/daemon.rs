//! A whole daemon, on a thread and in a network of its own.

use std::process::Command;
use std::sync::mpsc;
use std::thread::JoinHandle;

use nix::sched::{CloneFlags, unshare};
use tempfile::TempDir;
use uhca_control::admin::AdminRequest;
use uhca_control::message::Request;
use uhca_daemon::{Daemon, Mode, Settings};
use uhca_ipc::client::Client;
use uhca_ipc::location::{Location, LocationKind};

thread_local! {
    /// An input can name any interface and any address, so no real one may be in reach.
    static IS_ISOLATED: bool = unshare(CloneFlags::CLONE_NEWNET).is_ok()
        && Command::new("ip").args(["link", "set", "lo", "up"]).status().is_ok_and(|it| it.success());
}

pub struct Site {
    pub dir: TempDir,
    daemon: Option<JoinHandle<()>>,
}

impl Site {
    /// It has no daemon yet. Only root gets one.
    pub fn new() -> Option<Self> {
        if !IS_ISOLATED.with(|it| *it) {
            assert!(std::env::var_os("CI").is_none(), "this target needs root and `ip`");
            println!("skipped: this target needs root and `ip`");
            return None;
        }
        let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir());
        Some(Self { dir: dir.unwrap(), daemon: None })
    }

    /// Whatever the directory holds, a daemon must start in it.
    pub fn start(&mut self) {
        let location = Location { dir: self.dir.path().to_owned(), kind: LocationKind::Named };
        let (ready, started) = mpsc::channel();
        self.daemon = Some(std::thread::spawn(move || {
            // As a restart, it can be asked to leave its state to the next.
            let settings =
                Settings { mode: Mode::User, config: None, standby: None, is_restart: true };
            let daemon = Daemon::start(&location, settings).unwrap();
            ready.send(()).unwrap();
            daemon.run().unwrap();
        }));
        started.recv().expect("the daemon starts");
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.dir.path()).expect("the daemon takes connections")
    }

    /// It must still answer, and leaves its state.
    pub fn end(&mut self) {
        let request = Request::Admin(AdminRequest::GiveWay { after_crash: false });
        self.connect().call(&request, &[]).expect("the daemon answers");
        self.daemon
            .take()
            .into_iter()
            .for_each(|thread| thread.join().expect("it has not panicked"));
    }
}
