//! The kernel's RDMA devices, and what commands may do to them.

use anyhow::{Context, Result, bail};
use uhca_link::rdma::{KernelDevice, Rdma};

use crate::daemon::Daemon;
use crate::output;

const CANNOT_LIST: &str = "cannot list the kernel's RDMA devices";

pub fn devices() -> Result<Vec<KernelDevice>> {
    ask(Rdma::devices)
}

/// Each device's index and name. Unlike [`devices`], this asks nothing of the drivers.
pub fn names() -> Result<Vec<(u32, String)>> {
    ask(Rdma::names)
}

fn ask<T>(question: fn(&Rdma) -> std::io::Result<Vec<T>>) -> Result<Vec<T>> {
    let answer = Rdma::open().and_then(|rdma| rdma.as_ref().map_or(Ok(Vec::new()), question));
    answer.context(CANNOT_LIST)
}

/// Whose device a name stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// The device is uhca's, or does not exist, which the daemon says when it is asked.
    Uhca,
    Kernel,
    Adopted,
}

impl Owner {
    pub fn of(name: &str, daemon: Option<&mut Daemon>) -> Result<Self> {
        if let Some(daemon) = daemon {
            if daemon.devices()?.iter().any(|device| device.name == name) {
                return Ok(Self::Uhca);
            }
            if daemon.adopted()?.iter().any(|adopted| adopted == name) {
                return Ok(Self::Adopted);
            }
        }
        // The answer only chooses between two errors, so a failure here must not hide both.
        let is_kernels = names().unwrap_or_default().iter().any(|(_, it)| it == name);
        Ok(if is_kernels { Self::Kernel } else { Self::Uhca })
    }

    /// This check is for a command that changes a port's state or sends events.
    pub fn ensure_followed(self, name: &str) -> Result<()> {
        if self == Self::Kernel {
            let name = name.escape_debug();
            bail!("{name} is the kernel's device and not adopted; run `uhca link adopt {name}`");
        }
        Ok(())
    }

    /// This check is for a command that needs uhca's own data path.
    pub fn ensure_ours(self, name: &str, why: &str) -> Result<()> {
        if self != Self::Uhca {
            bail!("{} is the kernel's device; {why}", name.escape_debug());
        }
        Ok(())
    }

    /// Keeps a test of failover from being taken for one of a real outage.
    pub fn note_limits(self, name: &str) {
        if self == Self::Adopted {
            output::note(format_args!(
                "{} is adopted: only the events and the reported state are affected, not traffic",
                name.escape_debug()
            ));
        }
    }
}
