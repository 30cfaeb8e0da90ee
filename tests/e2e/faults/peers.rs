//! Peers that are killed or stopped, and what comes in their place.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use nix::libc;
use uhca_control::message::{Reply, Request};
use uhca_ipc::channel::Channel;
use uhca_ipc::client::Client;
use uhca_ipc::location::RUNTIME_DIR_VAR;
use uhca_pages::counters::CounterPage;
use uhca_pages::directory::{Block, Directory, EndpointId};
use uhca_pages::shared::{Page, Rights};
use uhca_tests::{Sandbox, Setting, all_cores, wait_until};

use super::case;

cases! {
    on [shared_memory, wire] {
        a_lost_peer_gives_an_error_and_leaves_nothing_behind,
    }
}

/// A client of the daemon that sees who owns QP numbers, and can take some.
struct DirectoryClient {
    client: Client,
    directory: Page,
    _notices: Channel,
}

impl DirectoryClient {
    fn new(sandbox: &Sandbox) -> Self {
        let dir = sandbox.runtime_dir();
        let user = fs::metadata(&dir).unwrap().uid();
        // A daemon serves its own user, who need not be the test's.
        let connect = || {
            // SAFETY: it takes only integers. Unlike libc's wrapper it changes this thread alone.
            assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, user, user, user) }, 0);
            Client::connect(&dir).unwrap()
        };
        let mut client = std::thread::scope(|scope| scope.spawn(connect).join().unwrap());
        let (_notices, far) = Channel::pair().unwrap();
        let (_, doorbell) = uhca_pages::doorbell::Doorbell::create().unwrap();
        let sent = [far.as_fd(), doorbell.as_fd(), doorbell.as_fd()];
        let (_, fds) = client.call(&Request::Attach, &sent).unwrap();
        let directory = Page::open(fds[0].as_fd(), Directory::WORDS, Rights::Read).unwrap();
        Self { client, directory, _notices }
    }

    fn owned(&self) -> usize {
        Block::ASSIGNABLE.filter_map(|it| Directory(&self.directory).owner(Block(it))).count()
    }

    fn take(mut self, endpoint: EndpointId, count: usize) {
        let (_, counters) = Page::create("counters", CounterPage::WORDS, Rights::Read).unwrap();
        self.client.call(&Request::AddEndpoint { endpoint }, &[counters.as_fd()]).unwrap();
        for _ in 0..count {
            let (reply, _) = self.client.call(&Request::AllocateBlock { endpoint }, &[]).unwrap();
            assert!(matches!(reply, Reply::Block(_)));
        }
    }
}

/// `SEED` in the environment gives other moments.
fn a_lost_peer_gives_an_error_and_leaves_nothing_behind(setting: &Setting) {
    let sandbox = &setting.sandbox;
    let daemon = sandbox.start_daemon();
    sandbox.uhca("link add uhca0 netdev lo".split(' ')).succeed();
    let directory = DirectoryClient::new(sandbox);
    let held = || {
        let entries = |path| fs::read_dir(path).unwrap().count();
        let maps = fs::read_to_string(format!("/proc/{}/maps", daemon.pid())).unwrap();
        let fds = entries(format!("/proc/{}/fd", daemon.pid()).into());
        [fds, maps.matches("memfd:").count(), entries(sandbox.runtime_dir()), directory.owned()]
    };
    let before = held();
    let seed = std::env::var("SEED").unwrap_or("1".into());
    let cores = all_cores();
    case(setting, "lost_peers", "signalled").env("SEED", seed).succeed();
    drop(cores);
    wait_until("the daemon to let go", || held().iter().zip(before).all(|(&now, was)| now <= was));
}

#[test]
fn a_stopped_peer_does_not_hold_up_datagrams_to_others() {
    let setting = Setting::shared_memory(&[]);
    case(&setting, "lost_peers", "datagrams").succeed();
}

#[test]
fn the_heir_of_a_process_id_is_not_written_to() {
    let sandbox = Sandbox::isolated(&[]);
    let line = "unshare --pid --fork --kill-child --mount-proc uhca run --".split(' ');
    let command = sandbox.admin(line).args([&sandbox.program("lost_peers"), "id_reused"]);
    command.env(RUNTIME_DIR_VAR, sandbox.dir().join("admin")).succeed();
}

#[test]
fn the_heir_of_a_qp_number_gets_nothing_of_the_old_connection() {
    let setting = Setting::shared_memory(&[]);
    let mut survivor = case(&setting, "lost_peers", "number_reused").spawn();
    survivor.wait_for("killed");
    let directory = DirectoryClient::new(&setting.sandbox);
    let settle = || wait_until("only the survivor's numbers", || directory.owned() == 1);
    settle();
    // A block is given out again after all the others.
    let others: Vec<_> = (2..Block::ASSIGNABLE.len() as u64).collect();
    for some in others.chunks(64) {
        DirectoryClient::new(&setting.sandbox).take(EndpointId(some[0]), some.len());
    }
    settle();
    survivor.send_line("go on");
    survivor.succeed();
}
