//! `uhca link`.

use std::fmt::Display;
use std::net::Ipv6Addr;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use serde::Serialize;
use uhca_control::admin::{AdminRequest, DeviceReport, PortReport};
use uhca_control::device::PortState;
use uhca_control::faults::PacketFaults;
use uhca_ipc::client::Error;

use crate::args::{LinkCommand, Setting};
use crate::daemon::Daemon;
use crate::output;
use crate::words::{self, PortName};

pub fn execute(command: Option<LinkCommand>, json: bool) -> Result<()> {
    match command.unwrap_or(LinkCommand::Show { only: None }) {
        LinkCommand::Add { name, ports } => {
            let netdevs = parse_netdevs(&ports)?;
            Daemon::start_and_ask(AdminRequest::AddDevice { name, netdevs })?;
        }
        LinkCommand::Delete { name } => {
            Daemon::with_device(&name)?.ask(AdminRequest::DeleteDevice { name })?;
        }
        LinkCommand::Set { port, setting } => {
            let PortName { device: name, number: port } = PortName::parse(&port)?;
            Daemon::with_device(&name)?.ask(match setting {
                Setting::Down => AdminRequest::HoldPort { name, port, held: true },
                Setting::Up => AdminRequest::HoldPort { name, port, held: false },
                Setting::HoldDown { duration } => {
                    let millis = duration.as_nanos().div_ceil(1_000_000).try_into()?;
                    AdminRequest::SetHoldDown { name, port, millis }
                }
            })?;
        }
        LinkCommand::Show { only } => {
            let devices = only.as_deref().map_or_else(all_devices, one_device)?;
            if json {
                return output::json(&devices);
            }
            output::bytes(devices.iter().flat_map(Device::lines).collect::<String>().as_bytes())?;
        }
    }
    Ok(())
}

fn parse_netdevs(words: &[String]) -> Result<Vec<String>> {
    let pairs = words.chunks(2).map(|pair| match pair {
        [keyword, netdev] if keyword == "netdev" => Some(netdev.clone()),
        _ => None,
    });
    (pairs.collect::<Option<Vec<_>>>().filter(|netdevs| !netdevs.is_empty())).context(
        "each port needs an interface; write `uhca link add NAME netdev IF [netdev IF]...`",
    )
}

fn all_devices() -> Result<Vec<Device>> {
    let Some(mut daemon) = Daemon::running()? else { return Ok(Vec::new()) };
    let mut devices = Vec::new();
    for info in daemon.devices()? {
        match daemon.describe(&info.name) {
            // It was deleted meanwhile.
            Err(Error::Refused { errno, .. }) if errno == Errno::ENODEV as i32 => {}
            result => devices.push(Device::new(result?)),
        }
    }
    Ok(devices)
}

fn one_device(text: &str) -> Result<Vec<Device>> {
    let (name, number) = words::device_or_port(text)?;
    let mut device = Device::new(Daemon::with_device(name)?.describe(name)?);
    if let Some(number) = number {
        device.ports.retain(|port| port.port == number);
        ensure!(
            !device.ports.is_empty(),
            "{name} has no port {number}; `uhca link show` lists its ports"
        );
    }
    Ok(vec![device])
}

// These are the JSON that docs/cli.md promises: add fields, but never change or remove one.

#[derive(Serialize)]
struct Device {
    name: String,
    guid: String,
    automatic: bool,
    contexts: u32,
    dropped_events: u64,
    ports: Vec<Port>,
}

#[derive(Serialize)]
struct Port {
    port: u8,
    state: &'static str,
    physical_state: &'static str,
    held: bool,
    hold_down_ms: u32,
    netdev: String,
    netdev_index: Option<u32>,
    active_mtu: u32,
    gids: Vec<Gid>,
    packet_faults: Option<Faults>,
}

#[derive(Serialize)]
struct Faults {
    loss_percent: f64,
    duplicate_percent: f64,
    reorder_percent: f64,
    delay_us: u32,
    seed: u64,
}

#[derive(Serialize)]
struct Gid {
    index: u16,
    gid: Ipv6Addr,
}

impl Device {
    fn new(report: DeviceReport) -> Self {
        let DeviceReport { info, automatic, ports, contexts, dropped_events } = report;
        let guid = [48, 32, 16, 0].map(|shift| format!("{:04x}", (info.guid >> shift) as u16));
        let ports = (1..).zip(ports).map(|(number, port)| Port::new(number, port)).collect();
        Self { name: info.name, guid: guid.join(":"), automatic, contexts, dropped_events, ports }
    }

    fn lines(&self) -> impl Iterator<Item = String> {
        self.ports.iter().map(|port| {
            format!(
                "link {}/{} state {} physical_state {} netdev {}{}{}{}{}{}{}\n",
                self.name,
                port.port,
                port.state,
                port.physical_state,
                port.netdev.escape_debug(),
                if port.netdev_index.is_none() { " absent" } else { "" },
                unless_zero("hold-down", port.hold_down_ms, "ms"),
                unless_zero("contexts", self.contexts, ""),
                unless_zero("dropped_events", self.dropped_events, ""),
                port.packet_faults.as_ref().map(Faults::words).unwrap_or_default(),
                if port.held { " held" } else { "" },
            )
        })
    }
}

impl Faults {
    fn new(faults: PacketFaults) -> Option<Self> {
        (!faults.is_none()).then(|| Self {
            loss_percent: words::percent(faults.loss),
            duplicate_percent: words::percent(faults.duplicate),
            reorder_percent: words::percent(faults.reorder),
            delay_us: faults.delay_micros,
            seed: faults.seed,
        })
    }

    fn words(&self) -> String {
        [
            unless_zero("loss", self.loss_percent, "%"),
            unless_zero("duplicate", self.duplicate_percent, "%"),
            unless_zero("reorder", self.reorder_percent, "%"),
            unless_zero("delay", self.delay_us, "us"),
            unless_zero("seed", self.seed, ""),
        ]
        .concat()
    }
}

fn unless_zero<T: Default + Display + PartialEq>(name: &str, value: T, unit: &str) -> String {
    if value == T::default() { String::new() } else { format!(" {name} {value}{unit}") }
}

impl Port {
    fn new(port: u8, report: PortReport) -> Self {
        Self {
            port,
            state: if report.state == PortState::ACTIVE { "ACTIVE" } else { "DOWN" },
            physical_state: match report.phys_state {
                PortState::LINK_UP => "LINK_UP",
                PortState::POLLING => "POLLING",
                _ => "DISABLED",
            },
            held: report.held,
            hold_down_ms: report.hold_down_millis,
            packet_faults: Faults::new(report.faults),
            netdev: report.netdev,
            netdev_index: (report.ifindex != 0).then_some(report.ifindex),
            active_mtu: 128 << report.active_mtu,
            gids: report.gids.iter().map(|&(index, gid)| Gid { index, gid: gid.into() }).collect(),
        }
    }
}
