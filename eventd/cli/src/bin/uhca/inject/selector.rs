//! The options that choose the objects of `uhca inject qp`, `cq` and `connection`.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use uhca_control::object_fault::{ObjectFault, Selector};
use uhca_ipc::survey;

use crate::daemon::{Daemon, owner_of};
use crate::words::{self, PortName};

#[derive(Debug, Clone, PartialEq, Eq, clap::Args)]
pub struct SelectorArgs {
    #[arg(value_name = "NAME[/PORT]", value_parser = target)]
    target: (String, Option<u8>),
    /// Only in this process
    #[arg(long, value_name = "PID", value_parser = words::count)]
    pid: Option<u32>,
    /// Only in processes of this name, as `uhca resource` shows it
    #[arg(long, value_name = "NAME")]
    comm: Option<String>,
    /// Only for the QP of this number
    #[arg(long, value_name = "N", value_parser = qpn)]
    qpn: Option<u32>,
    /// Only for QPs that are connected to this IP address or GID
    #[arg(long, value_name = "ADDRESS")]
    peer: Option<IpAddr>,
}

fn target(text: &str) -> Result<(String, Option<u8>)> {
    words::device_or_port(text).map(|(device, port)| (device.into(), port))
}

/// The stock programs print QP numbers in hexadecimal, and `uhca resource` in decimal.
fn qpn(text: &str) -> Result<u32> {
    let number = match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => text.parse(),
    };
    (number.ok().filter(|number| *number < 1 << 24))
        .context("write a QP number below 2^24, such as 4660 or 0x1234")
}

impl SelectorArgs {
    pub fn target(&self) -> (&str, Option<u8>) {
        (&self.target.0, self.target.1)
    }

    /// Finds the device and the port.
    pub fn resolve(&self, daemon: &mut Daemon, count: u32) -> Result<Selector> {
        let (name, port) = self.target();
        owner_of(name, Some(daemon))?.ensure_ours(name, "this fault needs a device of uhca")?;
        let device = daemon.describe(name)?.info.id;
        if let Some(number) = port {
            daemon.port(&PortName { device: name.into(), number })?;
        }
        let comm = self.comm.as_ref().map(|name| Selector::comm_of(name.as_bytes()));
        Ok(Selector { device, port, pid: self.pid, comm, qpn: self.qpn, peer: self.peer, count })
    }

    pub fn report(&self, daemon: &mut Daemon, text: String) -> Result<()> {
        let (name, port) = self.target();
        Ok(daemon.report_fault(name, port.unwrap_or(0), text)?)
    }

    /// Has each process that matches cause `fault` in up to `count` objects, and waits until they
    /// have. The monitor shows `effect` after the `kind` and the numbers of the objects.
    pub fn inject(
        &self,
        daemon: &mut Daemon,
        fault: ObjectFault,
        count: Option<u32>,
        effect: &str,
        while_connected: bool,
    ) -> Result<()> {
        let selector = self.resolve(daemon, count.unwrap_or(u32::MAX))?;
        let (kind, wanted) = match fault {
            ObjectFault::QpError => ("qp", "QP outside RESET and ERR"),
            ObjectFault::QpPackets { .. } => ("qp", "QP"),
            ObjectFault::CqOverrun { .. } => ("cq", "CQ that has not overrun"),
            ObjectFault::Call { .. } | ObjectFault::Completion { .. } => ("call", "process"),
        };
        let mut has_matched = false;
        let mut silent = None;
        for (process, answer) in
            survey::inject(&mut daemon.client, &selector, fault, while_connected)?
        {
            let Some(affected) = answer else {
                silent = Some(process.pid);
                continue;
            };
            if affected.count > 0 {
                has_matched = true;
                let mut numbers: Vec<_> = affected.numbers.iter().map(u32::to_string).collect();
                if affected.count as usize > numbers.len() {
                    numbers.push(format!("... ({} in all)", affected.count));
                }
                let text = format!("{kind} {} pid {} {effect}", numbers.join(","), process.pid);
                self.report(daemon, text)?;
            }
        }
        // Only one process has a QP of that number, so the others need not answer.
        if let Some(pid) = silent.filter(|_| !(has_matched && self.qpn.is_some())) {
            bail!("process {pid} does not answer; continue it, or choose others with --pid");
        }
        let name = self.target().0;
        ensure!(has_matched, "no {wanted} on {name} matches; `uhca resource` lists the objects");
        Ok(())
    }
}
