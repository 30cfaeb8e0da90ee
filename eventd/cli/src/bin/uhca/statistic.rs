//! `uhca statistic`.

use anyhow::{Result, ensure};
use nix::errno::Errno;
use serde::{Serialize, Serializer};
use uhca_control::admin::{AdminRequest, Counted};
use uhca_ipc::client::Error;

use crate::args::StatisticCommand;
use crate::filter::Filter;
use crate::output;

const USAGE: &str = "uhca statistic show [link NAME[/PORT]] [user USER|all]";

/// The JSON that docs/reference/cli.md promises: add fields, but never change or remove one.
#[derive(Serialize)]
struct Port {
    device: String,
    port: u8,
    #[serde(serialize_with = "as_object")]
    counters: Vec<(String, u64)>,
}

fn as_object<S: Serializer>(pairs: &[(String, u64)], to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(pairs.iter().map(|(name, value)| (name, value)))
}

pub fn execute(command: Option<StatisticCommand>, json: bool) -> Result<()> {
    let words = match command {
        Some(StatisticCommand::Reset { filter }) => return reset(&filter),
        Some(StatisticCommand::Show { filter }) => filter,
        None => Vec::new(),
    };
    let filter = Filter::parse(&words, USAGE)?;
    ensure!(filter.pid.is_none(), "counters are kept by port, not by process; write `{USAGE}`");
    let ports = ports(&filter)?;
    if json {
        return output::json(&ports);
    }
    let lines = ports.iter().map(|Port { device, port, counters }| {
        let pairs: Vec<_> = counters.iter().map(|(name, sum)| format!("{name} {sum}")).collect();
        format!("link {device}/{port} {}\n", pairs.join(" "))
    });
    output::bytes(lines.collect::<String>().as_bytes())
}

fn reset(words: &[String]) -> Result<()> {
    let usage = "uhca statistic reset [link NAME[/PORT]]";
    let filter = Filter::parse(words, usage)?;
    ensure!(filter.pid.is_none(), "counters are kept by port, not by process; write `{usage}`");
    let Some((mut daemon, devices)) = filter.devices()? else { return Ok(()) };
    for device in devices {
        daemon.ask(AdminRequest::ResetCounters { device: device.id, port: filter.port })?;
    }
    Ok(())
}

fn ports(filter: &Filter) -> Result<Vec<Port>> {
    let Some((mut daemon, devices)) = filter.devices()? else { return Ok(Vec::new()) };
    let mut ports = Vec::new();
    let of = filter.user.unwrap_or(Counted::Trusted);
    for device in devices {
        let rows = match daemon.counters(device.id, of) {
            // The device was deleted meanwhile.
            Err(Error::Refused { errno, .. }) if errno == Errno::ENODEV as i32 => continue,
            other => other?,
        };
        for (port, counters) in (1..).zip(rows).filter(|(port, _)| filter.has_port(Some(*port))) {
            ports.push(Port { device: device.name.clone(), port, counters });
        }
    }
    Ok(ports)
}
