//! The packet faults of a port.

use anyhow::Result;
use uhca_control::admin::AdminRequest;
use uhca_pages::faults::PacketFaults;

use crate::daemon::Daemon;
use crate::words::{self, PortName};

pub fn set(
    daemon: &mut Daemon,
    port: &PortName,
    faults: PacketFaults,
    while_connected: bool,
) -> Result<()> {
    let (name, number) = (port.device.clone(), port.number);
    daemon.ask(AdminRequest::SetPacketFaults { name, port: number, faults, while_connected })?;
    Ok(daemon.report_fault(&port.device, number, format!("packets {}", describe(faults)))?)
}

/// Gives the faults in the words of a script.
pub fn describe(faults: PacketFaults) -> String {
    if faults.is_none() {
        return "clear".into();
    }
    let chances = [
        ("loss", faults.loss),
        ("corrupt", faults.corrupt),
        ("duplicate", faults.duplicate),
        ("reorder", faults.reorder),
    ];
    let set = chances.into_iter().filter(|(_, chance)| *chance > 0);
    let mut words: Vec<_> =
        set.map(|(name, it)| format!("{name} {}%", words::percent(it))).collect();
    words.extend((faults.delay_micros > 0).then(|| format!("delay {}us", faults.delay_micros)));
    words.extend(
        (faults.rate_kbit > 0).then(|| format!("rate {}", words::rate_name(faults.rate_kbit))),
    );
    words.extend((faults.seed > 0).then(|| format!("seed {}", faults.seed)));
    words.join(" ")
}
