//! `uhca wait`, whose conditions are also steps of a script.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::{Subcommand, ValueEnum};
use nix::errno::Errno;
use uhca_control::admin::{Counted, DeviceReport};
use uhca_control::inventory::{CmIdReport, CmIdState};
use uhca_ipc::client::Error;
use uhca_ipc::survey::{cm_ids, survey};

use crate::daemon::Daemon;
use crate::words::{self, PortName};

/// How often a condition is looked at.
pub const INTERVAL: Duration = Duration::from_millis(5);
/// RTS in `enum ibv_qp_state`.
const READY_TO_SEND: u8 = 3;

#[derive(Debug, Clone, PartialEq, Eq, clap::Args)]
#[command(subcommand_required = true, arg_required_else_help = false)]
pub struct WaitArgs {
    #[command(subcommand)]
    pub condition: Condition,
    /// Fail after this long; 30s unless it is a step of a script
    #[arg(long, global = true, value_name = "DURATION", value_parser = words::duration)]
    pub timeout: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Eq, Subcommand)]
pub enum Condition {
    /// Until a port has this state
    Port {
        #[arg(value_name = "NAME/PORT", value_parser = PortName::parse)]
        port: PortName,
        #[arg(ignore_case = true)]
        state: State,
    },
    /// Until programs have a device open
    Open {
        #[arg(value_name = "NAME", value_parser = whole_device)]
        device: String,
        /// How many contexts
        #[arg(long, value_name = "N", default_value = "1", value_parser = words::count)]
        contexts: u32,
    },
    /// Until a program listens with rdma_cm
    Listener {
        #[arg(value_name = "NAME", value_parser = whole_device)]
        device: String,
        /// On this port number
        #[arg(long, value_name = "N")]
        service: Option<u16>,
    },
    /// Until RC or UC QPs are connected and ready to send; each end counts
    Qps {
        #[arg(value_name = "NAME[/PORT]", value_parser = Target::parse)]
        target: Target,
        /// How many QPs
        #[arg(long, value_name = "N", default_value = "1", value_parser = words::count)]
        count: u32,
    },
    /// Until more packets have been sent or received
    Traffic {
        #[arg(value_name = "NAME[/PORT]", value_parser = Target::parse)]
        target: Target,
        /// How many, from the start of the wait
        #[arg(long, value_name = "N", default_value = "1", value_parser = words::count)]
        packets: u32,
    },
}

/// The numbers are those of `enum ibv_port_state`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum State {
    Down = 1,
    Init,
    Armed,
    Active,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    device: String,
    port: Option<u8>,
}

impl Target {
    fn parse(text: &str) -> Result<Self> {
        words::device_or_port(text).map(|(device, port)| Self { device: device.into(), port })
    }

    fn has(&self, port: Option<u8>) -> bool {
        self.port.is_none() || self.port == port
    }
}

fn whole_device(name: &str) -> Result<String> {
    ensure!(!name.contains('/'), "a program opens a whole device; leave out the port");
    Ok(name.into())
}

impl Condition {
    /// Gives the device, and the port if it names one.
    pub fn target(&self) -> (&str, Option<u8>) {
        match self {
            Self::Port { port, .. } => (&port.device, Some(port.number)),
            Self::Open { device, .. } | Self::Listener { device, .. } => (device, None),
            Self::Qps { target, .. } | Self::Traffic { target, .. } => {
                (&target.device, target.port)
            }
        }
    }
}

/// One wait for a condition.
pub struct Watch<'a> {
    condition: &'a Condition,
    deadline: Option<Instant>,
    /// The packets that had been sent, and received, at the first look.
    packets_before: Option<[u64; 2]>,
}

impl<'a> Watch<'a> {
    pub fn new(condition: &'a Condition, timeout: Option<Duration>) -> Self {
        Self { condition, deadline: timeout.map(|it| Instant::now() + it), packets_before: None }
    }

    /// Tells whether the condition holds, and fails if it does not and the time is up. The daemon and
    /// the device may be yet to come, since a program that makes them may just have been started.
    pub fn is_met(&mut self, daemon: Option<&mut Daemon>) -> Result<bool> {
        let name = self.condition.target().0;
        let shortfall = match daemon.map(|daemon| (daemon.describe(name), daemon)) {
            Some((Ok(device), daemon)) => self.shortfall(daemon, &device)?,
            Some((Err(Error::Refused { errno, .. }), _)) if errno == Errno::ENODEV as i32 => {
                Some(self.absent(format!("no device {name:?}")))
            }
            Some((Err(error), _)) => return Err(error.into()),
            None => Some(self.absent("no daemon running".into())),
        };
        match shortfall {
            Some(text) if self.deadline.is_some_and(|end| Instant::now() >= end) => {
                bail!("timed out with {text}")
            }
            _ => Ok(shortfall.is_none()),
        }
    }

    /// All packets of a device that comes later count.
    fn absent(&mut self, shortfall: String) -> String {
        self.packets_before = Some([0; 2]);
        shortfall
    }

    /// Says how things stand, unless the condition holds.
    fn shortfall(&mut self, daemon: &mut Daemon, device: &DeviceReport) -> Result<Option<String>> {
        let (name, port) = self.condition.target();
        if let Some(port) = port {
            ensure!(
                (1..=device.info.ports).contains(&port),
                "{name} has no port {port}; `uhca link show` lists its ports"
            );
        }
        let short_of = |wanted: u32, found: u64, what| {
            (found < wanted.into()).then(|| format!("{found} of {wanted} {what} on {name}"))
        };
        Ok(match self.condition {
            Condition::Port { port, state } => {
                let now = device.ports[usize::from(port.number - 1)].state;
                (now != *state as u8).then(|| format!("{port} {}", words::state_name(now)))
            }
            Condition::Open { contexts, .. } => {
                short_of(*contexts, device.contexts.into(), "contexts open")
            }
            Condition::Listener { service, .. } => {
                let ids = cm_ids(&mut daemon.client, device.info.id)?;
                let is_wanted = |id: &CmIdReport| {
                    id.state == CmIdState::Listen
                        && (service.is_none() || id.source.map(|it| it.port) == *service)
                };
                (!ids.iter().any(is_wanted)).then(|| format!("no such listener on {name}"))
            }
            Condition::Qps { target, count } => {
                short_of(*count, connected_qps(daemon, device, target)?, "QPs connected")
            }
            Condition::Traffic { target, packets } => {
                let now = packet_counts(daemon, device, target)?;
                let before = self.packets_before.get_or_insert(now);
                let more = now[0].saturating_sub(before[0]).max(now[1].saturating_sub(before[1]));
                short_of(*packets, more, "packets")
            }
        })
    }
}

fn connected_qps(daemon: &mut Daemon, device: &DeviceReport, target: &Target) -> Result<u64> {
    let id = device.info.id;
    let processes = survey(&mut daemon.client, |process| process.devices.contains(&id))?;
    let contexts = processes.into_iter().filter_map(|(_, inventory)| inventory).flat_map(|it| it.0);
    let qps = contexts.filter(|(device, _)| *device == id).flat_map(|(_, objects)| objects.qps);
    let connected = qps.filter(|qp| qp.state == READY_TO_SEND && qp.peer.is_some());
    Ok(connected.filter(|qp| target.has(qp.port)).count() as u64)
}

fn packet_counts(daemon: &mut Daemon, device: &DeviceReport, target: &Target) -> Result<[u64; 2]> {
    let ports = daemon.counters(device.info.id, Counted::Everybody)?;
    Ok(["tx_packets", "rx_packets"].map(|wanted| {
        let chosen = (1..).zip(&ports).filter(|(port, _)| target.has(Some(*port)));
        let counts = chosen.flat_map(|(_, counters)| counters).filter(|(name, _)| name == wanted);
        counts.fold(0, |sum, (_, count)| count.saturating_add(sum))
    }))
}

pub fn execute(WaitArgs { condition, timeout }: WaitArgs) -> Result<()> {
    let mut watch = Watch::new(&condition, timeout.or(Some(Duration::from_secs(30))));
    let mut daemon = Daemon::running()?;
    while !watch.is_met(daemon.as_mut())? {
        std::thread::sleep(INTERVAL);
        if daemon.is_none() {
            daemon = Daemon::running()?;
        }
    }
    Ok(())
}
