//! Whose a device is, and so what commands may do to it.

use anyhow::{Result, bail};

use crate::output;

pub const ON_ADOPTED: &str = "On an adopted kernel device only the events and the reported state are \
                          affected, not traffic.";

/// Whose device a name stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// The device is uhca's, or does not exist, which the daemon says when it is asked.
    Uhca,
    Kernel,
    Adopted,
}

impl Owner {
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
