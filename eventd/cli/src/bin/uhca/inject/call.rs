//! `uhca inject call`.

use anyhow::{Result, bail, ensure};
use uhca_control::failure::{Effect, Failure};
use uhca_control::object_fault::{ObjectFault, Selector};
use uhca_ipc::survey;

use crate::daemon::{Daemon, owner_of};
use crate::words;

#[derive(Debug, Clone, PartialEq, Eq, clap::Args)]
pub struct CallFault {
    /// The processes that have this device open
    #[arg(value_name = "NAME")]
    pub device: String,
    /// As for `uhca run --fail`, but counted from now
    #[arg(value_name = "VERB:N[:ERRNO]", value_parser = failure)]
    failure: Failure,
    /// Only in this process
    #[arg(long, value_name = "PID", value_parser = words::count)]
    pid: Option<u32>,
    /// Only in processes of this name, as `uhca resource` shows it
    #[arg(long, value_name = "NAME")]
    comm: Option<String>,
}

fn failure(text: &str) -> Result<Failure, String> {
    if text.contains('@') {
        return Err("choose the processes with --pid or --comm".into());
    }
    text.parse()
}

impl CallFault {
    pub fn apply(&self, daemon: &mut Daemon, while_connected: bool) -> Result<()> {
        let name = &self.device;
        owner_of(name, Some(daemon))?.ensure_ours(name, "this fault needs a device of uhca")?;
        let selector = Selector {
            device: daemon.describe(name)?.info.id,
            port: None,
            pid: self.pid,
            comm: self.comm.as_ref().map(|name| Selector::comm_of(name.as_bytes())),
            qpn: None,
            peer: None,
            count: 1,
        };
        let Failure { effect, nth, .. } = self.failure;
        let fault = match effect {
            Effect::Call(call, (_, errno)) => ObjectFault::Call { call, errno, nth },
            Effect::Completion(it) => {
                ObjectFault::Completion { status: it.map(|it| it.number), nth }
            }
        };
        let mut has_matched = false;
        let mut silent = None;
        for (process, answer) in
            survey::inject(&mut daemon.client, &selector, fault, while_connected)?
        {
            match answer {
                Some(affected) if affected.count > 0 => {
                    has_matched = true;
                    daemon.report_fault(
                        name,
                        0,
                        format!("call {} pid {}", self.failure, process.pid),
                    )?;
                }
                Some(_) => {}
                None => silent = Some(process.pid),
            }
        }
        if let Some(pid) = silent {
            bail!("process {pid} does not answer; continue it, or choose others with --pid");
        }
        ensure!(
            has_matched,
            "no process on {name} matches and takes failures; it needs `uhca run --fail-later`, a PD, and fewer than {} failures ahead",
            Failure::MAX
        );
        Ok(())
    }
}
