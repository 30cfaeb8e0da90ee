//! The faults that are both a subcommand of `uhca inject` and a step of a script.

use anyhow::Result;
use clap::Subcommand;

use super::cable::CableArgs;
use super::call::CallFault;
use super::connection::ConnectionFault;
use super::counter::CounterArgs;
use super::cq::CqFault;
use super::gid::GidArgs;
use super::ibsim::IbsimArgs;
use super::qp::QpFault;
use super::speed::SpeedArgs;
use super::switch::SwitchArgs;
use crate::daemon::Daemon;

#[derive(Debug, Clone, PartialEq, Eq, Subcommand)]
pub enum Fault {
    /// Fail a coming call or send request of programs that run with --fail-later
    Call(CallFault),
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
    /// Set a port's counter or have it rise, in sysfs and for perfquery
    Counter(CounterArgs),
    /// Have a cable of the fabric lose packets until cleared, or pull it
    Cable(CableArgs),
    /// Take a whole switch of the fabric down, or bring it back
    Switch(SwitchArgs),
    /// As in ibsim, lose what a port receives: "NODE"[PORT] PERCENT [ATTRIBUTE]
    #[command(name = "Error", alias = "error")]
    Error(IbsimArgs),
    /// As in ibsim, set a counter: "NODE"[PORT] ATTRIBUTE.FIELD=VALUE
    #[command(name = "PerformanceSet", alias = "performanceset")]
    PerformanceSet(IbsimArgs),
}

impl Fault {
    /// Gives the device and the port that a script must find before anything runs.
    pub fn target(&self) -> Option<(&str, Option<u8>)> {
        match self {
            Self::Call(fault) => Some((&fault.device, None)),
            Self::Qp(fault) => Some(fault.selector.target()),
            Self::Cq(fault) => Some(fault.selector.target()),
            Self::Connection(fault) => Some(fault.selector.target()),
            Self::Speed(SpeedArgs { port, .. }) | Self::Gid(GidArgs { port, .. }) => {
                Some((&port.device, Some(port.number)))
            }
            // These may name a node of the fabric, which is no device.
            Self::Counter(_)
            | Self::Cable(_)
            | Self::Switch(_)
            | Self::Error(_)
            | Self::PerformanceSet(_) => None,
        }
    }

    /// Causes the fault, and shows it to `uhca monitor`. What a script sets lasts only
    /// `while_connected`.
    pub fn apply(&self, daemon: &mut Daemon, while_connected: bool) -> Result<()> {
        match self {
            Self::Call(fault) => fault.apply(daemon, while_connected),
            Self::Qp(fault) => fault.apply(daemon, while_connected),
            Self::Cq(fault) => fault.apply(daemon),
            Self::Connection(fault) => fault.apply(daemon, while_connected),
            Self::Speed(speed) => speed.apply(daemon, while_connected),
            Self::Gid(gid) => gid.apply(daemon, while_connected),
            Self::Counter(args) => args.apply(daemon, while_connected),
            Self::Cable(args) => args.apply(daemon, while_connected),
            Self::Switch(args) => args.apply(daemon, while_connected),
            Self::Error(args) => args.apply("Error", daemon, while_connected),
            Self::PerformanceSet(args) => args.apply("PerformanceSet", daemon, while_connected),
        }
    }
}
