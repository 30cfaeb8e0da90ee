//! `uhca link`.

pub mod args;
mod show;

use anyhow::{Context, Result, bail, ensure};
use uhca_control::admin::AdminRequest;
use uhca_control::driver::DriverSpec;
use uhca_control::gid_order::GidOrder;

use self::args::{LinkCommand, Setting};
use crate::daemon::Daemon;
use crate::words::PortName;
use crate::{kernel, output};

pub fn execute(command: Option<LinkCommand>, json: bool) -> Result<()> {
    match command.unwrap_or(LinkCommand::Show { only: None }) {
        LinkCommand::Add { name, words } if words.first().is_some_and(|it| it == "driver") => {
            let spec = parse_driver(&words[1..])?;
            Daemon::start_and_ask(AdminRequest::AddDriverDevice { name, spec })?;
        }
        LinkCommand::Add { name, words } => {
            let (netdevs, gid_order) = parse_netdevs(&words)?;
            let request = AdminRequest::AddDevice { name: name.clone(), netdevs, gid_order };
            let ports = Daemon::start_and_ask(request)?.0.describe(&name)?.ports;
            for (number, port) in (1..).zip(ports) {
                kernel::note_connectx(&port.netdev);
                if let Some(reason) = port.cannot_receive {
                    output::note(format_args!("{name}/{number} cannot receive: {reason}"));
                }
            }
        }
        LinkCommand::Delete { name } => {
            let why = "uhca cannot delete it, but `uhca link release` ends an adoption";
            Daemon::with_own_device(&name, why)?.ask(AdminRequest::DeleteDevice { name })?;
        }
        LinkCommand::Adopt { name } => {
            Daemon::start_and_ask(AdminRequest::Adopt { name: whole_device(name)? })?;
        }
        LinkCommand::Release { name } => {
            let name = whole_device(name)?;
            Daemon::running()?
                .with_context(|| format!("{name:?} is not adopted, since no daemon runs"))?
                .ask(AdminRequest::Release { name })?;
        }
        LinkCommand::Set { port, setting } => {
            let PortName { device, number: port } = PortName::parse(&port)?;
            let (mut daemon, owner) = Daemon::with_device(&device)?;
            let name = device.clone();
            daemon.ask(match setting {
                Setting::Down => AdminRequest::HoldPort { name, port, held: true },
                Setting::Up => AdminRequest::HoldPort { name, port, held: false },
                Setting::HoldDown { duration } => {
                    let millis = duration.as_nanos().div_ceil(1_000_000).try_into()?;
                    AdminRequest::SetHoldDown { name, port, millis }
                }
            })?;
            owner.note_limits(&device);
        }
        LinkCommand::Show { only } => show::print(only.as_deref(), json)?,
    }
    Ok(())
}

fn whole_device(name: String) -> Result<String> {
    ensure!(!name.contains('/'), "adoption concerns a whole device; leave out the port");
    Ok(name)
}

fn parse_driver(words: &[String]) -> Result<DriverSpec> {
    let usage = "write `uhca link add NAME driver DRIVER [KEY VALUE]...`";
    let (driver, options) =
        words.split_first().with_context(|| format!("the driver is missing; {usage}"))?;
    let (pairs, odd) = options.as_chunks();
    ensure!(odd.is_empty(), "the key {:?} has no value; {usage}", odd[0]);
    let options = pairs.iter().cloned().map(|[key, value]| (key, value)).collect();
    if !driver.contains('/') {
        return Ok(DriverSpec { driver: driver.clone(), options });
    }
    // The daemon has another working directory.
    let path = std::path::absolute(driver)?;
    let driver = path.to_str().with_context(|| format!("the path {path:?} is not UTF-8"))?.into();
    Ok(DriverSpec { driver, options })
}

fn parse_netdevs(words: &[String]) -> Result<(Vec<String>, GidOrder)> {
    let usage = "each port needs an interface; write `uhca link add NAME netdev IF [netdev IF]... \
                 [gid-order ORDER]`, or `uhca link add NAME driver DRIVER [KEY VALUE]...`";
    let mut netdevs = Vec::new();
    let mut order = GidOrder::default();
    for pair in words.chunks(2) {
        match pair {
            [key, netdev] if key == "netdev" => netdevs.push(netdev.clone()),
            [key, name] if key == "gid-order" => {
                order = name.parse().map_err(anyhow::Error::msg)?
            }
            _ => bail!(usage),
        }
    }
    ensure!(!netdevs.is_empty(), usage);
    Ok((netdevs, order))
}
