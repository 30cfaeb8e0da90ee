//! `uhca link`.

mod show;

use anyhow::{Context, Result, ensure};
use uhca_control::admin::AdminRequest;

use crate::args::{LinkCommand, Setting};
use crate::daemon::Daemon;
use crate::output;
use crate::words::PortName;

pub fn execute(command: Option<LinkCommand>, json: bool) -> Result<()> {
    match command.unwrap_or(LinkCommand::Show { only: None }) {
        LinkCommand::Add { name, ports } => {
            let netdevs = parse_netdevs(&ports)?;
            let request = AdminRequest::AddDevice { name: name.clone(), netdevs };
            let ports = Daemon::start_and_ask(request)?.0.describe(&name)?.ports;
            for (number, port) in (1..).zip(ports) {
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

fn parse_netdevs(words: &[String]) -> Result<Vec<String>> {
    let pairs = words.chunks(2).map(|pair| match pair {
        [keyword, netdev] if keyword == "netdev" => Some(netdev.clone()),
        _ => None,
    });
    (pairs.collect::<Option<Vec<_>>>().filter(|netdevs| !netdevs.is_empty())).context(
        "each port needs an interface; write `uhca link add NAME netdev IF [netdev IF]...`",
    )
}
