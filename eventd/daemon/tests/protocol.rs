//! The daemon as a provider sees it, on a thread of the test and with devices on lo.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, send, socketpair};
use tempfile::TempDir;
use uhca_control::admin::{AdminReply, AdminRequest};
use uhca_control::event::{EventKind, EventRecord};
use uhca_control::message::{ContextId, Notice, Peer, Reply, Request};
use uhca_daemon::{Daemon, Mode, Settings};
use uhca_ipc::channel::Channel;
use uhca_ipc::client::{Client, Error};
use uhca_ipc::location::{self, Location, LocationKind};
use uhca_pages::counters::CounterPage;
use uhca_pages::device::DevicePage;
use uhca_pages::directory::{Directory, EndpointId};
use uhca_pages::shared::{Page, Rights};
use zerocopy::FromBytes;

struct Fixture {
    dir: TempDir,
    admin: Client,
    thread: Option<JoinHandle<()>>,
}

struct Provider {
    client: Client,
    notices: Channel,
    directory: Page,
}

impl Fixture {
    fn new() -> Self {
        Self::configured("")
    }

    fn configured(settings: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let config = dir.path().join("uhca.toml");
        fs::write(&config, format!("version = 1\n{settings}")).unwrap();
        let location = Location { dir: dir.path().to_owned(), kind: LocationKind::Named };
        let (ready, started) = mpsc::channel();
        let thread = thread::spawn(move || {
            let settings = Settings {
                mode: Mode::User,
                config: Some(&config),
                standby: None,
                is_restart: false,
            };
            let daemon = Daemon::start(&location, settings).unwrap();
            ready.send(()).unwrap();
            daemon.run().unwrap();
        });
        started.recv().unwrap();
        let mut this =
            Self { admin: Client::connect(dir.path()).unwrap(), dir, thread: Some(thread) };
        this.ask(AdminRequest::AddDevice {
            name: "dev".into(),
            netdevs: vec!["lo".into()],
            gid_order: Default::default(),
        });
        this
    }

    fn ask(&mut self, request: AdminRequest) {
        self.admin.call(&Request::Admin(request), &[]).unwrap();
    }

    fn hold(&mut self, held: bool) {
        self.ask(AdminRequest::HoldPort { name: "dev".into(), port: 1, held });
    }

    fn open_on(
        &mut self,
        context: u64,
        socket: BorrowedFd,
    ) -> Result<(Reply, Vec<OwnedFd>), Error> {
        let Reply::Devices(devices) = self.admin.call(&Request::ListDevices, &[]).unwrap().0 else {
            panic!("no list of devices");
        };
        let request = Request::OpenContext { context: ContextId(context), device: devices[0].id };
        self.admin.call(&request, &[socket])
    }

    fn open(&mut self, context: u64) -> (File, Page) {
        let (reader, writer) = event_sockets();
        let (_, fds) = self.open_on(context, writer.as_fd()).unwrap();
        (reader.into(), Page::open(fds[0].as_fd(), DevicePage::words(1), Rights::Read).unwrap())
    }

    fn provider(&self, endpoint: EndpointId) -> Provider {
        let mut client = Client::connect(self.dir.path()).unwrap();
        let (notices, theirs) = Channel::pair().unwrap();
        let (_, doorbell) = Page::create("doorbell", 1, Rights::ReadWrite).unwrap();
        let sent = [theirs.as_fd(), doorbell.as_fd(), doorbell.as_fd()];
        let (_, fds) = client.call(&Request::Attach, &sent).unwrap();
        let directory = Page::open(fds[0].as_fd(), Directory::WORDS, Rights::Read).unwrap();
        let (_, counters) = Page::create("counters", CounterPage::WORDS, Rights::Read).unwrap();
        client.call(&Request::AddEndpoint { endpoint }, &[counters.as_fd()]).unwrap();
        Provider { client, notices, directory }
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        if self.admin.call(&Request::Admin(AdminRequest::Stop), &[]).is_ok() {
            self.thread.take().unwrap().join().unwrap();
        }
    }
}

impl Provider {
    fn link(&mut self, from: EndpointId, to: EndpointId) -> Result<Reply, Errno> {
        let (_, page) = Page::create("link", 1, Rights::ReadWrite).unwrap();
        outcome(self.client.call(&Request::Link { from, to }, &[page.as_fd()]))
    }

    fn next_link(&self) -> (EndpointId, EndpointId) {
        await_input(self.notices.as_fd());
        let (Notice::Link { from, to }, fds) = self.notices.receive().unwrap() else {
            panic!("not a link")
        };
        assert!(from.same_user && fds.len() == 2);
        (from.endpoint, to)
    }
}

fn event_sockets() -> (OwnedFd, OwnedFd) {
    socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC).unwrap()
}

fn outcome<T>(result: Result<(Reply, T), Error>) -> Result<Reply, Errno> {
    result.map(|(reply, _)| reply).map_err(|error| Errno::from_raw(error.errno()))
}

fn await_input(fd: BorrowedFd) {
    assert_eq!(poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], 30_000u16), Ok(1));
}

fn next_event(socket: &mut File) -> EventRecord {
    await_input(socket.as_fd());
    let mut bytes = [0; size_of::<EventRecord>()];
    socket.read_exact(&mut bytes).unwrap();
    EventRecord::read_from_bytes(&bytes).unwrap()
}

const A: EndpointId = EndpointId(0xa);
const B: EndpointId = EndpointId(0xb);

#[test]
fn every_context_gets_each_event_and_a_deletion_comes_last() {
    let mut daemon = Fixture::new();
    let mut contexts = [daemon.open(1), daemon.open(2)];
    let files = location::sysfs_device(&location::sysfs_root(daemon.dir.path()), "dev");
    let read = |name| fs::read_to_string(files.join("ports/1").join(name)).unwrap();
    assert_eq!(read("gids/0"), "0000:0000:0000:0000:0000:ffff:7f00:0001\n");
    assert_eq!([read("state"), read("pkeys/0")], ["4: ACTIVE\n", "0xffff\n"]);

    daemon.hold(true);
    daemon.hold(true);
    assert_eq!(read("state"), "1: DOWN\n");
    daemon.ask(AdminRequest::DeleteDevice { name: "dev".into() });
    assert!(!files.exists());
    for (context, (socket, page)) in (1..).zip(&mut contexts) {
        let (error, fatal) = (EventKind::PortErr as u32, EventKind::DeviceFatal as u32);
        assert_eq!(next_event(socket), EventRecord { element: 1, kind: error, sequence: 0 });
        let last = EventRecord { element: EventRecord::LAST, kind: fatal, sequence: 1 };
        assert_eq!(next_event(socket), last);
        assert!(DevicePage(page).is_removed() && !DevicePage(page).is_active(1));
        daemon.admin.call(&Request::CloseContext { context: ContextId(context) }, &[]).unwrap();
        await_input(socket.as_fd());
        assert_eq!(socket.read(&mut [0; 16]).unwrap(), 0);
    }
}

#[test]
fn events_behind_a_full_socket_arrive_once_it_is_read() {
    let mut daemon = Fixture::new();
    let (mut socket, _) = daemon.open(1);
    // A socket takes at most a few hundred, unless its buffer is raised.
    let events = 1000;
    (0..events).for_each(|n| daemon.hold(n % 2 == 0));
    for sequence in 0..events {
        let kind = [EventKind::PortErr, EventKind::PortActive][sequence as usize % 2] as u32;
        assert_eq!(next_event(&mut socket), EventRecord { element: 1, kind, sequence });
    }
}

#[test]
fn a_client_that_fills_its_blocking_socket_stalls_nobody() {
    let mut daemon = Fixture::new();
    let (_reader, writer) = event_sockets();
    daemon.open_on(1, writer.as_fd()).unwrap();
    while send(writer.as_raw_fd(), &[0; 16], MsgFlags::MSG_DONTWAIT).is_ok() {}
    let (mut other, _) = daemon.open(2);
    daemon.hold(true);
    assert_eq!(next_event(&mut other).kind, EventKind::PortErr as u32);
}

#[test]
fn a_file_of_the_wrong_kind_is_refused() {
    let mut daemon = Fixture::new();
    let (mut a, null) = (daemon.provider(A), File::open("/dev/null").unwrap());
    let (_reader, writer) = nix::unistd::pipe().unwrap();
    let unsealed = memfd_create("page", MFdFlags::MFD_CLOEXEC).unwrap();
    let (_, page) = Page::create("page", 1, Rights::ReadWrite).unwrap();
    let mut fresh = Client::connect(daemon.dir.path()).unwrap();
    let link = Request::Link { from: A, to: A };
    for wrong in [null.as_fd(), writer.as_fd(), unsealed.as_fd()] {
        let outcomes = [
            outcome(daemon.open_on(1, wrong)),
            outcome(fresh.call(&Request::Attach, &[wrong])),
            outcome(a.client.call(&Request::AddEndpoint { endpoint: B }, &[wrong])),
            outcome(a.client.call(&link, &[wrong])),
            outcome(fresh.call(&Request::Attach, &[a.notices.as_fd(), page.as_fd(), wrong])),
            outcome(a.client.call(&Request::AskForInventory { connection: 0 }, &[wrong])),
            outcome(daemon.admin.call(&Request::LoadFabric, &[wrong])),
        ];
        assert_eq!(outcomes, [const { Err(Errno::EINVAL) }; 7]);
    }
}

#[test]
fn blocks_and_links_belong_to_their_connection_and_go_with_it() {
    let daemon = Fixture::new();
    let (mut a, mut b) = (daemon.provider(A), daemon.provider(B));
    let allocate = Request::AllocateBlock { endpoint: B };
    assert_eq!(outcome(a.client.call(&allocate, &[])), Err(Errno::EPERM));
    let Ok(Reply::Block(block)) = outcome(b.client.call(&allocate, &[])) else {
        panic!("no block")
    };
    assert_eq!(Directory(&a.directory).owner(block), Some(B));

    assert_eq!(
        a.link(A, B),
        Ok(Reply::Peer(Peer {
            endpoint: B,
            user: nix::unistd::geteuid().as_raw(),
            same_user: true
        }))
    );
    assert_eq!(b.next_link(), (A, B));
    a.link(A, A).unwrap();
    assert_eq!(a.next_link(), (A, A));
    assert_eq!(a.link(B, A), Err(Errno::EPERM));
    assert_eq!(a.link(A, EndpointId(0xc)), Err(Errno::ENOENT));
    assert_eq!(outcome(a.client.call(&Request::Link { from: A, to: B }, &[])), Err(Errno::EINVAL));

    drop(b);
    let deadline = Instant::now() + Duration::from_secs(30);
    while Directory(&a.directory).owner(block).is_some() {
        assert!(Instant::now() < deadline, "the block is never freed");
        thread::yield_now();
    }
    assert_eq!(a.link(A, B), Err(Errno::ENOENT));
}

#[test]
fn links_for_a_slow_peer_are_taken_while_its_socket_has_room() {
    let daemon = Fixture::new();
    let (mut a, b) = (daemon.provider(A), daemon.provider(B));
    let accepted = (0..10_000).take_while(|_| a.link(A, B).is_ok()).count();
    assert_eq!(a.link(A, B), Err(Errno::EAGAIN));
    assert!(accepted > 64);
    (0..accepted).for_each(|_| assert_eq!(b.next_link(), (A, B)));
    a.link(A, B).unwrap();
}

#[test]
fn an_absent_kernel_device_keeps_its_name_and_is_none_of_uhcas_own() {
    let mut daemon = Fixture::configured("adopt = ['absent0']");
    let (_reader, socket) = event_sockets();
    let name = || "absent0".to_owned();
    for name in [name(), "dev".into(), "other".into()] {
        let reply = daemon
            .admin
            .call(&Request::OpenAdopted { name, reported: Vec::new() }, &[socket.as_fd()]);
        assert_eq!(outcome(reply), Err(Errno::ENODEV));
    }
    let own = outcome(daemon.admin.call(&Request::ListDevices, &[]));
    assert!(matches!(own, Ok(Reply::Devices(own)) if own.len() == 1));

    let mut ask = |request| outcome(daemon.admin.call(&Request::Admin(request), &[]));
    let names = |names| Ok(Reply::Admin(AdminReply::Names(names)));
    let add = || AdminRequest::AddDevice {
        name: name(),
        netdevs: vec!["lo".into()],
        gid_order: Default::default(),
    };
    assert_eq!(ask(AdminRequest::ListAdopted), names(vec![name()]));
    assert_eq!(ask(add()), Err(Errno::EEXIST));
    assert_eq!(ask(AdminRequest::DeleteDevice { name: name() }), Err(Errno::EOPNOTSUPP));
    assert_eq!(ask(AdminRequest::Adopt { name: "dev".into() }), Err(Errno::EINVAL));
    assert_eq!(ask(AdminRequest::Release { name: "dev".into() }), Err(Errno::ENODEV));
    assert!(ask(AdminRequest::Release { name: name() }).is_ok());
    assert_eq!(ask(AdminRequest::ListAdopted), names(vec![]));
    assert_eq!(ask(AdminRequest::Adopt { name: name() }), Err(Errno::ENODEV));
    assert!(ask(add()).is_ok());
}
