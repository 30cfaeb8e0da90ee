//! `uhca inject connection`.

use anyhow::Result;
use clap::ArgGroup;
use uhca_control::admin::AdminRequest;
use uhca_control::object_fault::{AttemptFault, ConnectionFault as Request};

use super::selector::SelectorArgs;
use crate::daemon::Daemon;
use crate::words;

#[derive(Debug, Clone, PartialEq, Eq, clap::Args)]
#[command(group(ArgGroup::new("fault").required(true)))]
pub struct ConnectionFault {
    #[command(flatten)]
    pub selector: SelectorArgs,
    /// So many attempts (1 by default), or at most so many established connections
    #[arg(long, value_name = "N", value_parser = words::count)]
    count: Option<u32>,
    /// End the next rdma_connect or rdma_accept with RDMA_CM_EVENT_REJECTED
    #[arg(long, group = "fault")]
    reject: bool,
    /// The status of that event: 28 is a refusal by the program, 8 no listener, 10 a stale connection
    #[arg(long, value_name = "N", default_value = "28")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    #[arg(conflicts_with_all = ["timeout", "cut", "clear"])]
    reason: u16,
    /// End it at once with RDMA_CM_EVENT_UNREACHABLE and -ETIMEDOUT
    #[arg(long, group = "fault")]
    timeout: bool,
    /// Give both ends of established connections RDMA_CM_EVENT_DISCONNECTED
    #[arg(long, group = "fault")]
    cut: bool,
    /// End the rejections and timeouts that still wait
    #[arg(long, group = "fault", conflicts_with_all = ["pid", "comm", "qpn", "peer", "count"])]
    clear: bool,
}

impl ConnectionFault {
    /// Whether the fault waits for attempts that are yet to come.
    pub fn is_armed(&self) -> bool {
        self.reject || self.timeout
    }

    /// The daemon tells the monitors, since it sees which connections meet the fault.
    pub fn apply(&self, daemon: &mut Daemon, while_connected: bool) -> Result<()> {
        let fault = if self.reject {
            Request::Arm(AttemptFault::Reject(self.reason))
        } else if self.timeout {
            Request::Arm(AttemptFault::Timeout)
        } else if self.cut {
            Request::Cut
        } else {
            Request::Clear
        };
        let count = self.count.unwrap_or(if self.is_armed() { 1 } else { u32::MAX });
        let selector = self.selector.resolve(daemon, count)?;
        daemon.ask(AdminRequest::FailConnections { selector, fault, while_connected })?;
        Ok(())
    }
}
