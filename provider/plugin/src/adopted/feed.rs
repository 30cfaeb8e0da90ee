//! What the daemon supplies for one context of a kernel device.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::sys::stat::{fstat, major, minor};
use uhca_control::device::{DevicePage, PortState};
use uhca_control::message::{Reply, Request};
use uhca_ipc::client::{Client, Error};
use uhca_ipc::location;
use uhca_ipc::shared::{Page, Rights};

use crate::fork::lock;

/// Programs on real hardware do not need the daemon, so one that is stuck may cost them little.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long such a daemon is then not asked.
const BACK_OFF: Duration = Duration::from_secs(10);

fn connect() -> Result<Client, Error> {
    Client::connect_within(&location::provider_dir().ok_or(Error::NoDaemon)?, PATIENCE)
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

pub struct Feed {
    pub device: KernelDevice,
    /// The ports whose events the daemon supplies.
    pub followed: Vec<u8>,
    /// The connection's socket, which hangs up when the daemon ends or releases the device.
    pub socket: OwnedFd,
    page: Page,
    /// With the time before which it is not used.
    client: Mutex<(Client, Instant)>,
}

impl Feed {
    /// Has the daemon write the device's port events into `pipe`.
    pub fn open(device: KernelDevice, pipe: BorrowedFd) -> Result<Self, Error> {
        let name = device.name()?;
        let mut client = connect()?;
        let (reply, fds) = client.call(&Request::OpenAdopted { name }, &[pipe])?;
        let (Reply::Adopted { ports, mut followed }, [page]) = (reply, &fds[..]) else {
            return Err(Error::Unexpected);
        };
        followed.retain(|port| (1..=ports).contains(port));
        Ok(Self {
            device,
            followed,
            socket: client.as_fd().try_clone_to_owned()?,
            page: Page::open(page.as_fd(), DevicePage::words(ports), Rights::Read)?,
            client: Mutex::new((client, Instant::now())),
        })
    }

    /// Waits until the page and the pipe show every link change so far. False if the daemon has
    /// gone or has released the device.
    pub fn refresh(&self) -> bool {
        let (client, not_before) = &mut *lock(&self.client);
        if Instant::now() < *not_before {
            return true;
        }
        match client.call(&Request::Refresh, &[]) {
            Err(Error::Io(error)) if error.kind() == io::ErrorKind::TimedOut => {
                *not_before = Instant::now() + BACK_OFF;
                true
            }
            result => !matches!(result, Err(Error::Io(_))),
        }
    }

    /// Panics on a port that is not followed.
    pub fn port(&self, number: u8) -> PortState {
        DevicePage(&self.page).read(number)
    }
}
