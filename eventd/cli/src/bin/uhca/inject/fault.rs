//! The faults that are both a subcommand of `uhca inject` and a step of a script.

use anyhow::Result;
use clap::Subcommand;

use super::connection::ConnectionFault;
use super::cq::CqFault;
use super::gid::GidArgs;
use super::qp::QpFault;
use super::speed::SpeedArgs;
use crate::daemon::Daemon;

#[derive(Debug, Clone, PartialEq, Eq, Subcommand)]
pub enum Fault {
    /// Fail QPs of running programs, or lose or delay their packets
    Qp(QpFault),
    /// Overrun CQs of running programs
    Cq(CqFault),
    /// Reject, time out or cut connections of rdma_cm
    Connection(ConnectionFault),
    /// Have a port report another speed, until cleared; `packets --rate` slows it
    Speed(SpeedArgs),
    /// Move a GID to another index, until cleared; what uses the old index can send no more
    Gid(GidArgs),
}

impl Fault {
    /// Gives the device and the port that a script must find before anything runs.
    pub fn target(&self) -> Option<(&str, Option<u8>)> {
        match self {
            Self::Qp(fault) => Some(fault.selector.target()),
            Self::Cq(fault) => Some(fault.selector.target()),
            Self::Connection(fault) => Some(fault.selector.target()),
            Self::Speed(SpeedArgs { port, .. }) | Self::Gid(GidArgs { port, .. }) => {
                Some((&port.device, Some(port.number)))
            }
        }
    }

    /// Causes the fault, and shows it to `uhca monitor`. What a script sets lasts only
    /// `while_connected`.
    pub fn apply(&self, daemon: &mut Daemon, while_connected: bool) -> Result<()> {
        match self {
            Self::Qp(fault) => fault.apply(daemon, while_connected),
            Self::Cq(fault) => fault.apply(daemon),
            Self::Connection(fault) => fault.apply(daemon, while_connected),
            Self::Speed(speed) => speed.apply(daemon, while_connected),
            Self::Gid(gid) => gid.apply(daemon, while_connected),
        }
    }
}
