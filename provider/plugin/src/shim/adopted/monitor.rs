//! What the daemon supplies for one context of a kernel device.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sys::stat::{fstat, major, minor};
use uhca_control::message::{Reply, Request};
use uhca_control::restart::ReportedState;
use uhca_ipc::client::{Client, Error};
use uhca_ipc::location;
use uhca_pages::device::{DevicePage, PortState};
use uhca_pages::shared::{Page, Rights};

/// Programs on real hardware do not need the daemon, so one that is stuck may cost them little.
const CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// A daemon that has timed out is not asked again for this long.
const BACK_OFF: Duration = Duration::from_secs(10);

fn connect() -> Result<Client, Error> {
    Client::connect_within(&location::provider_dir().ok_or(Error::NoDaemon)?, CALL_TIMEOUT)
}

pub fn is_daemon_there() -> bool {
    connect().inspect_err(|error| log::debug!("{error}")).is_ok()
}

/// A device by the number of its node, which outlasts a change of name.
pub struct KernelDevice(libc::dev_t);

impl KernelDevice {
    pub fn behind(cmd_fd: BorrowedFd) -> nix::Result<Self> {
        Ok(Self(fstat(cmd_fd)?.st_rdev))
    }

    fn name(&self) -> io::Result<String> {
        let path = format!("/sys/dev/char/{}:{}/ibdev", major(self.0), minor(self.0));
        Ok(std::fs::read_to_string(path)?.trim_end().into())
    }

    pub fn is_gone(&self) -> bool {
        self.name().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    /// Whether the kernel calls the port active.
    pub fn is_active(&self, port: u8) -> io::Result<bool> {
        let path = format!("/sys/class/infiniband/{}/ports/{port}/state", self.name()?);
        Ok(std::fs::read_to_string(path)?.starts_with("4:"))
    }
}

pub struct PortMonitor {
    pub device: KernelDevice,
    /// The ports whose events the daemon supplies.
    pub followed: Vec<u8>,
    ports: u8,
    page: Page,
}

/// A connection, which hangs up when the daemon ends or releases the device.
pub struct Subscription {
    pub client: Client,
    /// The connection is not used before this time, because the daemon has timed out.
    not_before: Instant,
}

struct Opened {
    ports: u8,
    followed: Vec<u8>,
    page: OwnedFd,
}

impl Subscription {
    /// Has the daemon write the device's port events into `socket`.
    fn open(
        device: &KernelDevice,
        reported: &[ReportedState],
        socket: BorrowedFd,
    ) -> Result<(Self, Opened), Error> {
        let request = Request::OpenAdopted { name: device.name()?, reported: reported.to_vec() };
        let mut client = connect()?;
        let (reply, mut fds) = client.call(&request, &[socket])?;
        let (Reply::Adopted { ports, mut followed }, Some(page)) = (reply, fds.pop()) else {
            return Err(Error::Unexpected);
        };
        followed.retain(|port| (1..=ports).contains(port));
        Ok((Self { client, not_before: Instant::now() }, Opened { ports, followed, page }))
    }

    /// Waits until the page and the socket show every link change so far. False if the daemon has
    /// gone or has released the device.
    pub fn refresh(&mut self) -> bool {
        if Instant::now() < self.not_before {
            return true;
        }
        match self.client.call(&Request::Refresh, &[]) {
            Err(Error::Io(error)) if error.kind() == io::ErrorKind::TimedOut => {
                self.not_before = Instant::now() + BACK_OFF;
                true
            }
            result => !matches!(result, Err(Error::Io(_))),
        }
    }
}

impl PortMonitor {
    pub fn open(device: KernelDevice, socket: BorrowedFd) -> Result<(Self, Subscription), Error> {
        let (subscription, Opened { ports, followed, page }) =
            Subscription::open(&device, &[], socket)?;
        let page = Page::open(page.as_fd(), DevicePage::words(ports), Rights::Read)?;
        Ok((Self { device, followed, ports, page }, subscription))
    }

    /// Goes over to the next daemon, which sends the events that bring `reported` up to date. Gives
    /// `None` if there may yet be one, and an error if none will follow these ports.
    pub fn reopen(
        &self,
        reported: &[ReportedState],
        socket: BorrowedFd,
    ) -> Result<Option<Subscription>, Error> {
        // A daemon that is stopped for good takes its state with it.
        location::provider_dir()
            .filter(|dir| dir.join(location::STATE).exists())
            .ok_or(Error::NoDaemon)?;
        match Subscription::open(&self.device, reported, socket) {
            Ok((subscription, Opened { ports, followed, page }))
                if ports == self.ports && followed == self.followed =>
            {
                self.page.replace(page.as_fd())?;
                Ok(Some(subscription))
            }
            Ok(_) => Err(Error::Unexpected),
            Err(Error::NoDaemon | Error::Io(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// What the page shows of each port.
    pub fn shown(&self) -> Vec<ReportedState> {
        (1..=self.ports).map(|port| ReportedState::of(DevicePage(&self.page), port)).collect()
    }

    /// Panics on a port that is not followed.
    pub fn port(&self, number: u8) -> PortState {
        DevicePage(&self.page).read(number)
    }
}
