//! Finds and starts the daemon.

use std::io::{self, ErrorKind};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use uhca_control::admin::{AdminReply, AdminRequest, Counted, DeviceReport, PortReport};
use uhca_control::message::{Reply, Request};
use uhca_daemon::running_pid;
use uhca_ipc::client::{Client, Error};
use uhca_ipc::location::{Location, LocationKind, RUNTIME_DIR_VAR, UDP_PORT_VAR};
use uhca_pages::device::{DeviceId, DeviceInfo};

use crate::owner::Owner;
use crate::words::PortName;
use crate::{install, kernel};

/// How long a daemon may take to start or to end.
pub const DAEMON_TIMEOUT: Duration = Duration::from_secs(10);
pub const PAUSE: Duration = Duration::from_millis(5);

/// A connection to the daemon. An on-demand daemon does not leave while there is one.
pub struct Daemon {
    pub client: Client,
    pub location: Location,
}

impl Daemon {
    /// Connects to the daemon, if one runs.
    pub fn running() -> Result<Option<Self>> {
        Self::connect(&locate()?)
    }

    /// The daemon, for a command on the ports of one of its own devices or an adopted one.
    pub fn with_device(name: &str) -> Result<(Self, Owner)> {
        let mut daemon = Self::running()?;
        let owner = owner_of(name, daemon.as_mut())?;
        owner.ensure_followed(name)?;
        Ok((daemon.with_context(|| no_daemon(name))?, owner))
    }

    /// The daemon, for a command that makes no sense on a kernel device, for the reason `why`.
    pub fn with_own_device(name: &str, why: &str) -> Result<Self> {
        let mut daemon = Self::running()?;
        owner_of(name, daemon.as_mut())?.ensure_ours(name, why)?;
        daemon.with_context(|| no_daemon(name))
    }

    pub fn start_and_ask(request: AdminRequest) -> Result<(Self, AdminReply)> {
        match Self::start_and_call(&Request::Admin(request))? {
            (daemon, Reply::Admin(reply)) => Ok((daemon, reply)),
            _ => Err(Error::Unexpected.into()),
        }
    }

    /// Asks the daemon, and starts one if there is none or it leaves without an answer.
    pub fn start_and_call(request: &Request) -> Result<(Self, Reply)> {
        let location = locate()?;
        let deadline = Instant::now() + DAEMON_TIMEOUT;
        let mut pause = Duration::ZERO;
        loop {
            if let Some(mut daemon) = Self::connect(&location)? {
                match daemon.client.call(request, &[]) {
                    Err(Error::Io(error)) if has_left(&error) => {}
                    result => return Ok((daemon, result?.0)),
                }
            }
            ensure!(
                Instant::now() < deadline,
                "the daemon in {:?} does not answer; run `uhca stop` and try again",
                location.dir
            );
            // Of several that start at once, one gets the directory and the rest end quietly.
            if running_pid(&location.dir).is_none() {
                spawn(&location)?;
            }
            std::thread::sleep(std::mem::replace(&mut pause, PAUSE));
        }
    }

    pub fn ask(&mut self, request: AdminRequest) -> Result<AdminReply, Error> {
        self.client.ask(request)
    }

    /// Has `uhca monitor` show a fault. `device` may be empty, and `port` 0.
    pub fn report_fault(&mut self, device: &str, port: u8, text: String) -> Result<(), Error> {
        self.ask(AdminRequest::ReportFault { device: device.into(), port, text }).map(drop)
    }

    /// Gives each port's counters, with their names.
    pub fn counters(
        &mut self,
        device: DeviceId,
        of: Counted,
    ) -> Result<Vec<Vec<(String, u64)>>, Error> {
        match self.ask(AdminRequest::ReadCounters { device, of })? {
            AdminReply::Counters(ports) => Ok(ports),
            _ => Err(Error::Unexpected),
        }
    }

    pub fn devices(&mut self) -> Result<Vec<DeviceInfo>, Error> {
        match self.client.call(&Request::ListDevices, &[])?.0 {
            Reply::Devices(devices) => Ok(devices),
            _ => Err(Error::Unexpected),
        }
    }

    pub fn adopted(&mut self) -> Result<Vec<String>, Error> {
        self.names(AdminRequest::ListAdopted)
    }

    pub fn names(&mut self, request: AdminRequest) -> Result<Vec<String>, Error> {
        match self.ask(request)? {
            AdminReply::Names(names) => Ok(names),
            _ => Err(Error::Unexpected),
        }
    }

    pub fn describe(&mut self, name: &str) -> Result<DeviceReport, Error> {
        match self.ask(AdminRequest::DescribeDevice { name: name.to_owned() })? {
            AdminReply::Device(report) => Ok(report),
            _ => Err(Error::Unexpected),
        }
    }

    pub fn port(&mut self, PortName { device, number }: &PortName) -> Result<PortReport> {
        let mut ports = (1..).zip(self.describe(device)?.ports);
        ports.find_map(|(at, port)| (at == *number).then_some(port)).with_context(|| {
            format!("{device} has no port {number}; `uhca link show` lists its ports")
        })
    }

    pub fn connect(location: &Location) -> Result<Option<Self>> {
        let connected = location.check().map_err(Error::Io);
        match connected.and_then(|()| Client::connect(&location.dir)) {
            Ok(client) => Ok(Some(Self { client, location: location.clone() })),
            Err(Error::NoDaemon) => Ok(None),
            Err(Error::Io(error)) if has_left(&error) => Ok(None),
            Err(Error::Io(error)) => match error.kind() {
                ErrorKind::TimedOut | ErrorKind::WouldBlock => Err(Error::Io(error).into()),
                _ => bail!(
                    "cannot use the runtime directory {:?}: {error}; \
                     set {RUNTIME_DIR_VAR} to a directory of your own",
                    location.dir
                ),
            },
            Err(error) => Err(error.into()),
        }
    }
}

pub fn no_daemon(name: &str) -> String {
    format!("there is no device {name:?}, since no daemon runs; `uhca link add` makes one")
}

pub fn has_left(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, NotFound, UnexpectedEof};
    matches!(error.kind(), NotFound | UnexpectedEof | ConnectionReset | BrokenPipe)
}

pub fn locate() -> Result<Location> {
    Location::find().map_err(|error| {
        anyhow!("cannot find the runtime directory: {error}; mount /proc, or set {RUNTIME_DIR_VAR}")
    })
}

/// Starts a daemon, and waits until it is ready or has given way to another.
fn spawn(location: &Location) -> Result<()> {
    let program = install::daemon()?;
    let mut command = Command::new(&program);
    command.arg("--on-demand").env_clear().stdin(Stdio::null()).stdout(Stdio::null());
    if location.kind == LocationKind::Named {
        command.env(RUNTIME_DIR_VAR, &location.dir);
    }
    command.envs(std::env::var_os(UDP_PORT_VAR).map(|port| (UDP_PORT_VAR, port)));
    // `output` would fail for a caller that ignores SIGCHLD, and the status says nothing.
    let mut child = (command.stderr(Stdio::piped()).spawn())
        .with_context(|| format!("cannot start {program:?}"))?;
    let complaint = child.stderr.take().map(io::read_to_string).transpose()?;
    let _ = child.wait();
    match complaint.as_deref().and_then(|text| text.lines().find(|line| !line.is_empty())) {
        Some(line) => bail!("{line}"),
        None => Ok(()),
    }
}

/// Finds out whose device a name stands for.
pub fn owner_of(name: &str, daemon: Option<&mut Daemon>) -> Result<Owner> {
    if let Some(daemon) = daemon {
        if daemon.devices()?.iter().any(|device| device.name == name) {
            return Ok(Owner::Uhca);
        }
        if daemon.adopted()?.iter().any(|adopted| adopted == name) {
            return Ok(Owner::Adopted);
        }
    }
    // The answer only chooses between two errors, so a failure here must not hide both.
    let is_kernels = kernel::names().unwrap_or_default().iter().any(|(_, it)| it == name);
    Ok(if is_kernels { Owner::Kernel } else { Owner::Uhca })
}
