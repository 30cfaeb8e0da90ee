//! The requests that inject faults into the fabric and into counters.

use std::time::Instant;

use nix::errno::Errno;
use uhca_control::fabric::NodeFault;
use uhca_control::port_counters::{Counter, CounterFault};

use super::daemon::Daemon;
use crate::caller::Caller;
use crate::peer::Scope;
use crate::refusal::{Refusal, Result};

fn scope_of(caller: &Caller, while_connected: bool) -> Scope {
    if while_connected { Scope::Connection(caller.id) } else { Scope::Permanent }
}

impl Daemon {
    pub(super) fn set_node_faults(
        &mut self,
        caller: &Caller,
        faults: &[(String, NodeFault)],
        while_connected: bool,
    ) -> Result<()> {
        caller.require_admin("inject faults into the fabric")?;
        if faults.len() > NodeFault::BATCH {
            let reason = format!("a request may have up to {} faults", NodeFault::BATCH);
            return Err(Refusal::new(Errno::EINVAL, reason));
        }
        let scope = scope_of(caller, while_connected);
        for (name, fault) in faults {
            let device = self.find_device(caller, name).ok();
            let subnet = self.fabric.require()?;
            let node = match device.and_then(|device| subnet.hcas.node_of(device)) {
                Some(node) => node,
                None => subnet.find(name)?,
            };
            subnet.set_fault(node, *fault, scope, Instant::now())?;
        }
        Ok(())
    }

    /// A device's name comes before a node's.
    pub(super) fn set_counter_fault(
        &mut self,
        caller: &Caller,
        (name, port, counter): (String, u8, Counter),
        fault: Option<CounterFault>,
        while_connected: bool,
    ) -> Result<()> {
        caller.require_admin("change a counter")?;
        let device = match self.find_device(caller, &name) {
            Err(_) if self.fabric.is_loaded() => {
                let fault = NodeFault::Counter { port, counter, fault };
                return self.set_node_faults(caller, &[(name, fault)], while_connected);
            }
            found => found?,
        };
        if self.devices.require(device)?.adoption().is_some() {
            let reason = format!("{name} is the kernel's device, so its counters are the kernel's");
            return Err(Refusal::new(Errno::EOPNOTSUPP, reason));
        }
        let scope = scope_of(caller, while_connected);
        self.counters().set_fault((device, port, counter), scope, fault, Instant::now())
    }
}
