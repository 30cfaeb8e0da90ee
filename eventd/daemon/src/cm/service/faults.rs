//! The daemon's part in `uhca inject connection`.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Instant;

use nix::errno::Errno;
use uhca_cm::End;
use uhca_control::cm::CmRequest;
use uhca_control::object_fault::{AttemptFault, ConnectionFault, Selector};
use uhca_pages::device::DevicePort;

use super::{Cm, Output};
use crate::caller::Caller;
use crate::cm::armed::selects;
use crate::peer::ConnectionId;
use crate::refusal::{Refusal, Result};

/// An armed fault that an attempt is about to meet.
#[derive(Clone, Copy)]
pub(super) struct Due {
    pub fault: AttemptFault,
    place: usize,
    attempt: End,
}

/// Gives the fault in the words of a script.
fn describe(fault: AttemptFault) -> String {
    match fault {
        AttemptFault::Reject(reason) => format!("reject reason {reason}"),
        AttemptFault::Timeout => "timeout".into(),
    }
}

fn report(end: &End, pid: u32, effect: &str) -> Output {
    let peer = SocketAddr::new(end.peer.ip, end.peer.port);
    let at = DevicePort { device: end.route.device, number: end.route.port };
    Output::Fault(at, format!("connection to {peer} pid {pid} {effect}"))
}

impl Cm {
    pub fn inject(
        &mut self,
        caller: &Caller,
        selector: Selector,
        fault: ConnectionFault,
        script: Option<ConnectionId>,
        now: Instant,
    ) -> Result<()> {
        let at = DevicePort { device: selector.device, number: selector.port.unwrap_or(0) };
        let text = match fault {
            ConnectionFault::Cut => return self.cut(caller, &selector, now),
            ConnectionFault::Clear => {
                self.armed.clear(caller, &selector, script);
                "connection clear".into()
            }
            ConnectionFault::Arm(fault) => {
                let text = format!("connection {} count {}", describe(fault), selector.count);
                self.armed.arm(caller, selector, fault, script)?;
                text
            }
        };
        self.outputs.push(Output::Fault(at, text));
        Ok(())
    }

    pub fn check_fault_met(&self, script: ConnectionId) -> Result<()> {
        if !self.armed.met.contains(&script) {
            return Err(Refusal::new(Errno::ENOENT, "no attempt to connect has met a fault"));
        }
        Ok(())
    }

    fn cut(&mut self, caller: &Caller, selector: &Selector, now: Instant) -> Result<()> {
        let time = now - self.epoch;
        let owners = std::mem::take(&mut self.owners);
        // A connection counts once, even if both of its ends match.
        let mut cut = HashSet::new();
        let mut reports = Vec::new();
        for (_, manager) in self.managers() {
            let mut ends: Vec<_> = manager.established().collect();
            ends.sort_unstable_by_key(|end| end.handle);
            for end in ends {
                if cut.len() < selector.count as usize
                    && let Some(pid) = owners.pid_for(end.owner, caller.user)
                    && selects(selector, &end, pid)
                    && let Some((ours, theirs)) = manager.communication_ids(end.handle)
                    && cut.insert((ours.min(theirs), ours.max(theirs)))
                {
                    manager.cut(end.handle, time);
                    reports.push(report(&end, pid, "cut"));
                }
            }
        }
        self.owners = owners;
        if reports.is_empty() {
            let reason = "no established connection matches; `rdma resource show cm_id` lists them";
            return Err(Refusal::new(Errno::ENOENT, reason));
        }
        reports.into_iter().for_each(|report| self.outputs.push(report));
        Ok(())
    }

    pub(super) fn fault_for(&self, caller: &Caller, request: &CmRequest) -> Option<Due> {
        let host = self.homes.get(&caller.id).and_then(|home| self.hosts.all.get(home));
        let attempt = host.map_or(&self.local, |host| &host.manager).attempt(request)?;
        let (place, fault) = self.armed.find(caller, &attempt)?;
        Some(Due { fault, place, attempt })
    }

    /// Counts and reports a fault that the process `pid` has met.
    pub(super) fn use_up(&mut self, due: Due, pid: u32) {
        self.armed.use_up(due.place);
        self.outputs.push(report(&due.attempt, pid, &describe(due.fault)));
    }
}
