//! The notifications that `rdma monitor` prints, of the kernel and of the daemon.

use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{NetlinkAddr, bind};
use uhca_control::admin::{AdminRequest, Registration};
use uhca_control::message::{Notice, Request};
use uhca_ipc::channel::Channel;
use uhca_ipc::client::{Client, Error};
use uhca_ipc::location;
use uhca_pages::device::DeviceInfo;
use uhca_verbs::*;

use super::message::{self, ATTR_EVENT_TYPE, Attributes, CMD_MONITOR};
use super::{devices, kernel};
use crate::process::thread::Thread;
use crate::shim::visible;

/// RDMA_NL_GROUP_NOTIFY, which the headers of older kernels lack.
pub const GROUP: u32 = 4;
pub const GROUP_BIT: u32 = 1 << (GROUP - 1);

/// So often the thread checks that it is still wanted, and looks for a daemon that has gone.
const CHECK_MILLIS: u16 = 100;

/// The notices come while the connection lasts.
struct Feed {
    _client: Client,
    notices: Channel,
}

impl Feed {
    fn open(dir: &Path) -> Result<Self, Error> {
        let mut client = Client::connect(dir)?;
        let (notices, theirs) = Channel::pair()?;
        client.call(&Request::Attach, &[theirs.as_fd()])?;
        client.ask(AdminRequest::MonitorRegistrations)?;
        Ok(Self { _client: client, notices })
    }
}

/// Starts a thread that passes on every notification from now on, until `deliver` returns false.
/// It is also called with none, to learn that.
pub fn start(deliver: impl Fn(Vec<Vec<u8>>) -> bool + Send + 'static) -> Result<(), Error> {
    let dir = location::provider_dir().ok_or(Error::NoDaemon)?;
    let mut feed = Some(Feed::open(&dir)?);
    let kernel = kernel::open(libc::SOCK_CLOEXEC).ok();
    let kernel = kernel.filter(|it| bind(it.as_raw_fd(), &NetlinkAddr::new(0, GROUP_BIT)).is_ok());
    let wanted = visible::wanted();
    let is_shown = move |device: &DeviceInfo| {
        !device.is_of_fabric()
            && !visible::select(std::slice::from_ref(device), wanted.as_deref()).is_empty()
    };
    Thread::spawn("uhca-netlink", move || {
        while deliver(wait(kernel.as_ref(), &mut feed, &is_shown)) {
            feed = feed.or_else(|| Feed::open(&dir).ok());
        }
    })?;
    Ok(())
}

fn wait(
    kernel: Option<&OwnedFd>,
    feed: &mut Option<Feed>,
    is_shown: impl Fn(&DeviceInfo) -> bool,
) -> Vec<Vec<u8>> {
    let sockets =
        kernel.map(AsFd::as_fd).into_iter().chain(feed.iter().map(|it| it.notices.as_fd()));
    let mut sockets: Vec<_> = sockets.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    let _ = poll(&mut sockets, CHECK_MILLIS);
    let mut news = kernel.and_then(|socket| kernel::take_waiting(socket).ok()).unwrap_or_default();
    while let Some(open) = feed {
        match open.notices.try_receive() {
            Ok((Notice::Registration(device, change), _)) if is_shown(&device) => {
                news.push(message::notification(CMD_MONITOR, &describe(&device, change)));
            }
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(_) => *feed = None,
        }
    }
    news
}

/// The events' numbers are those of `enum rdma_nl_notify_event_type`.
fn describe(device: &DeviceInfo, change: Registration) -> Attributes {
    let event = |number| devices::handle(device).u8(ATTR_EVENT_TYPE, number);
    let on_port = |number, port: u8| event(number).u32(RDMA_NLDEV_ATTR_PORT_INDEX, port.into());
    let with_netdev = |number, port, ifindex, netdev: &str| {
        (on_port(number, port).u32(RDMA_NLDEV_ATTR_NDEV_INDEX, ifindex))
            .text(RDMA_NLDEV_ATTR_NDEV_NAME, netdev)
    };
    match change {
        Registration::Register => event(0),
        Registration::Unregister => event(1),
        Registration::NetdevAttach { port, ifindex, netdev } => {
            with_netdev(2, port, ifindex, &netdev)
        }
        Registration::NetdevDetach { port } => on_port(3, port),
        Registration::NetdevRename { port, ifindex, netdev } => {
            with_netdev(5, port, ifindex, &netdev)
        }
    }
}
