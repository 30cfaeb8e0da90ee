//! `uhca link`.

use std::net::Ipv6Addr;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use serde::Serialize;
use uhca_control::admin::{AdminReply, AdminRequest, DeviceReport, PortReport};
use uhca_control::device::PortState;
use uhca_ipc::client::Error;

use crate::args::{AdminState, LinkCommand};
use crate::daemon::Daemon;
use crate::output;

pub fn execute(command: Option<LinkCommand>, json: bool) -> Result<()> {
    match command.unwrap_or(LinkCommand::Show { only: None }) {
        LinkCommand::Add { name, ports } => {
            let netdevs = parse_netdevs(&ports)?;
            Daemon::start_and_ask(AdminRequest::AddDevice { name, netdevs })?;
        }
        LinkCommand::Delete { name } => {
            daemon_with(&name)?.ask(AdminRequest::DeleteDevice { name })?;
        }
        LinkCommand::Set { port, state } => {
            let (name, Some(port)) = parse_port(&port)? else {
                bail!("{port:?} names no port; write NAME/PORT, such as uhca0/1");
            };
            let held = state == AdminState::Down;
            daemon_with(name)?.ask(AdminRequest::HoldPort { name: name.to_owned(), port, held })?;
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

/// The daemon, for a command on a device that a new one would not have.
fn daemon_with(name: &str) -> Result<Daemon> {
    Daemon::running()?.with_context(|| {
        format!("there is no device {name:?}, since no daemon runs; `uhca link add` makes one")
    })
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

fn parse_port(text: &str) -> Result<(&str, Option<u8>)> {
    let Some((name, port)) = text.split_once('/') else { return Ok((text, None)) };
    let port = port.parse().ok().with_context(|| {
        format!("{port:?} is not a port number; write NAME/PORT, such as uhca0/1")
    })?;
    Ok((name, Some(port)))
}

fn all_devices() -> Result<Vec<Device>> {
    let Some(mut daemon) = Daemon::running()? else { return Ok(Vec::new()) };
    let mut devices = Vec::new();
    for info in daemon.devices()? {
        match describe(&mut daemon, &info.name) {
            // It was deleted meanwhile.
            Err(Error::Refused { errno, .. }) if errno == Errno::ENODEV as i32 => {}
            result => devices.push(result?),
        }
    }
    Ok(devices)
}

fn one_device(text: &str) -> Result<Vec<Device>> {
    let (name, number) = parse_port(text)?;
    let mut device = describe(&mut daemon_with(name)?, name)?;
    if let Some(number) = number {
        device.ports.retain(|port| port.port == number);
        ensure!(
            !device.ports.is_empty(),
            "{name} has no port {number}; `uhca link show` lists its ports"
        );
    }
    Ok(vec![device])
}

fn describe(daemon: &mut Daemon, name: &str) -> Result<Device, Error> {
    match daemon.ask(AdminRequest::DescribeDevice { name: name.to_owned() })? {
        AdminReply::Device(report) => Ok(Device::new(report)),
        _ => Err(Error::Unexpected),
    }
}

// These are the JSON that docs/cli.md promises: add fields, but never change or remove one.

#[derive(Serialize)]
struct Device {
    name: String,
    guid: String,
    automatic: bool,
    ports: Vec<Port>,
}

#[derive(Serialize)]
struct Port {
    port: u8,
    state: &'static str,
    physical_state: &'static str,
    held: bool,
    netdev: String,
    netdev_index: Option<u32>,
    active_mtu: u32,
    gids: Vec<Gid>,
}

#[derive(Serialize)]
struct Gid {
    index: u16,
    gid: Ipv6Addr,
}

impl Device {
    fn new(DeviceReport { info, automatic, ports }: DeviceReport) -> Self {
        let guid = [48, 32, 16, 0].map(|shift| format!("{:04x}", (info.guid >> shift) as u16));
        let ports = (1..).zip(ports).map(|(number, port)| Port::new(number, port)).collect();
        Self { name: info.name, guid: guid.join(":"), automatic, ports }
    }

    fn lines(&self) -> impl Iterator<Item = String> {
        self.ports.iter().map(|port| {
            format!(
                "link {}/{} state {} physical_state {} netdev {}{}{}\n",
                self.name,
                port.port,
                port.state,
                port.physical_state,
                port.netdev.escape_debug(),
                if port.netdev_index.is_none() { " absent" } else { "" },
                if port.held { " held" } else { "" },
            )
        })
    }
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
            netdev: report.netdev,
            netdev_index: (report.ifindex != 0).then_some(report.ifindex),
            active_mtu: 128 << report.active_mtu,
            gids: report.gids.iter().map(|&(index, gid)| Gid { index, gid: gid.into() }).collect(),
        }
    }
}
