//! A system daemon in a sandbox, and its users' programs and raw connections.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};
use uhca_control::message::{Reply, Request};
use uhca_control::restart::RestartRequest;
use uhca_ipc::channel::Channel;
use uhca_ipc::location;
use uhca_pages::counters::CounterPage;
use uhca_pages::device::DeviceId;
use uhca_pages::directory::{Block, Directory, EndpointId};
use uhca_pages::doorbell::Doorbell;
use uhca_pages::shared::{Page, Rights};
use uhca_pages::version;
use uhca_tests::{Cmd, Connection, DEADLINE, Process, Sandbox, Signal, require_root, wait_until};

pub const ALICE: u32 = 61_001;
pub const BOB: u32 = 61_002;
/// The daemon's limit on open files.
pub const FILES: usize = 1024;

pub struct Rig {
    pub daemon: Process,
    pub sandbox: Sandbox,
}

pub fn sandbox() -> Sandbox {
    require_root("be two users");
    Sandbox::isolated(&["prlimit", "ibv_devices", "rping"])
}

fn start(sandbox: &Sandbox) -> Process {
    let limit = format!("--nofile={FILES}");
    sandbox.start_daemon_by(sandbox.command([
        "prlimit",
        &limit,
        "uhca-eventd",
        "--system",
        "--no-restart",
    ]))
}

impl Rig {
    pub fn new() -> Self {
        let sandbox = sandbox();
        let daemon = start(&sandbox);
        sandbox.uhca(["link", "add", "uhca0", "netdev", "lo"]).succeed();
        Self { daemon, sandbox }
    }

    /// The daemon's files stay open until the last of its threads has ended.
    pub fn kill(&mut self) {
        self.daemon.signal(Signal::SIGKILL);
        wait_until("the daemon's end", || !self.daemon.is_running());
    }

    pub fn restart(&mut self) {
        self.kill();
        self.daemon = start(&self.sandbox);
    }

    pub fn uhca(&self, user: u32, words: &str) -> Cmd {
        self.sandbox.command_as(user, ["uhca"]).args(words.split(' '))
    }

    /// A program from tests/programs.
    pub fn run(&self, user: u32, program: &str) -> Cmd {
        self.uhca(user, "run --").arg(self.sandbox.program(program))
    }

    pub fn transfer(&self, users: [u32; 2]) -> Connection {
        Connection::open(self.run(users[0], "transfer"), self.run(users[1], "transfer"))
    }

    /// A connection on which nothing has been said.
    pub fn dial(&self, user: u32) -> Channel {
        let flags = SockFlag::SOCK_CLOEXEC;
        let fd = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None).unwrap();
        let max_wait = TimeVal::seconds(DEADLINE.as_secs() as i64);
        socket::setsockopt(&fd, sockopt::ReceiveTimeout, &max_wait).unwrap();
        let dir = self.sandbox.runtime_dir();
        let connect = || {
            // SAFETY: it takes only integers. Unlike libc's wrapper it changes this thread alone.
            assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, user, user, user) }, 0);
            location::with_socket_address(&dir, |it| socket::connect(fd.as_raw_fd(), it)).unwrap();
        };
        std::thread::scope(|scope| scope.spawn(connect).join().unwrap());
        fd.into()
    }

    /// A connection, unless the daemon turns it away.
    pub fn try_connect(&self, user: u32) -> Result<RawClient, Errno> {
        let channel = self.dial(user);
        assert_eq!(channel.receive::<u64>().unwrap().0, version::STAMP);
        // A daemon that refuses may have hung up already, with its reason left to read.
        let _ = channel.send(&version::STAMP, &[]);
        let _ = channel.send(&Request::ListDevices, &[]);
        match channel.receive().or_else(|_| channel.receive()).unwrap().0 {
            Reply::Devices(devices) => Ok(RawClient { channel, device: devices[0].id }),
            Reply::Refused { errno, .. } => Err(Errno::from_raw(errno)),
            other => panic!("{other:?}"),
        }
    }

    pub fn connect(&self, user: u32) -> RawClient {
        self.try_connect(user).unwrap()
    }

    /// A connection that can have ids of the connection manager.
    pub fn connect_for_ids(&self, user: u32) -> RawClient {
        let (client, name) = (self.connect(user), user.into());
        client.ask(Request::Restart(RestartRequest::OwnIds { name, again: false })).unwrap();
        client
    }

    pub fn attach(&self, user: u32, endpoint: EndpointId) -> Attached {
        let (client, (notices, far)) = (self.connect(user), Channel::pair().unwrap());
        let (_, doorbell) = Doorbell::create().unwrap();
        let sent = [far.as_fd(), doorbell.as_fd(), doorbell.as_fd()];
        let (_, fds) = client.call(&Request::Attach, &sent).unwrap();
        let directory = Page::open(fds[0].as_fd(), Directory::WORDS, Rights::Read).unwrap();
        let (counters, page) = Page::create("counters", CounterPage::WORDS, Rights::Read).unwrap();
        let attached = Attached { client, notices, directory, counters, page };
        attached.add(endpoint).unwrap();
        attached
    }
}

/// A connection that speaks the control protocol without the provider.
pub struct RawClient {
    pub channel: Channel,
    pub device: DeviceId,
}

impl RawClient {
    pub fn call(
        &self,
        request: &Request,
        fds: &[BorrowedFd],
    ) -> Result<(Reply, Vec<OwnedFd>), Errno> {
        self.channel.send(request, fds).unwrap();
        self.reply()
    }

    pub fn ask(&self, request: Request) -> Result<Reply, Errno> {
        self.call(&request, &[]).map(|(reply, _)| reply)
    }

    pub fn reply(&self) -> Result<(Reply, Vec<OwnedFd>), Errno> {
        match self.channel.receive().unwrap() {
            (Reply::Refused { errno, .. }, _) => Err(Errno::from_raw(errno)),
            answer => Ok(answer),
        }
    }
}

/// A connection with an endpoint.
pub struct Attached {
    pub client: RawClient,
    pub notices: Channel,
    pub counters: Page,
    directory: Page,
    page: OwnedFd,
}

impl Attached {
    pub fn add(&self, endpoint: EndpointId) -> Result<(), Errno> {
        self.client.call(&Request::AddEndpoint { endpoint }, &[self.page.as_fd()]).map(drop)
    }

    pub fn allocate(&self, endpoint: EndpointId) -> Result<Block, Errno> {
        match self.client.ask(Request::AllocateBlock { endpoint })? {
            Reply::Block(block) => Ok(block),
            other => panic!("{other:?}"),
        }
    }

    /// The endpoints in the directory.
    pub fn owners(&self) -> Vec<EndpointId> {
        Block::ASSIGNABLE.filter_map(|it| Directory(&self.directory).owner(Block(it))).collect()
    }

    /// Offers a link, and gives its page and the peer's doorbell.
    pub fn link(&self, from: EndpointId, to: EndpointId) -> Result<(Page, Doorbell), Errno> {
        let words = uhca_pages::link::WORDS;
        let (page, memory) = Page::create("link", words, Rights::ReadWrite).unwrap();
        let (_, fds) = self.client.call(&Request::Link { from, to }, &[memory.as_fd()])?;
        assert_eq!(nix::unistd::ftruncate(&memory, 0), Err(Errno::EPERM));
        Ok((page, Doorbell::open(fds[0].as_fd()).unwrap()))
    }
}

/// Whether the other end has been closed. What waits is thrown away.
pub fn has_ended(channel: &Channel) -> bool {
    use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
    channel
        .try_receive::<u8>()
        .is_err_and(|it| matches!(it.kind(), UnexpectedEof | ConnectionReset))
}
