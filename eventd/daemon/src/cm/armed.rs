//! The faults that wait for the next attempts to connect.

use std::collections::HashSet;
use std::net::Ipv6Addr;

use borsh::{BorshDeserialize, BorshSerialize};
use nix::errno::Errno;
use uhca_cm::End;
use uhca_control::object_fault::{AttemptFault, Selector};

use crate::caller::Caller;
use crate::os::process;
use crate::peer::{ConnectionId, User};
use crate::refusal::{Refusal, Result};

const MAX_PER_USER: usize = 64;

#[derive(Debug, Clone, BorshSerialize, BorshDeserialize)]
pub struct Armed {
    /// Its count is that of the attempts that are still to fail.
    selector: Selector,
    fault: AttemptFault,
    user: u32,
    /// The fault ends with this connection, and is then not saved.
    #[borsh(skip)]
    script: Option<ConnectionId>,
}

/// The oldest fault that matches an attempt is used.
#[derive(Default)]
pub struct ArmedFaults {
    all: Vec<Armed>,
    /// An attempt has met a fault of each of these scripts.
    pub met: HashSet<ConnectionId>,
    pub is_unsaved: bool,
}

/// Whether the selector takes this end of the process `pid`.
pub fn selects(selector: &Selector, end: &End, pid: u32) -> bool {
    let peer = [end.peer.ip, Ipv6Addr::from(end.route.dgid).into()];
    selector.device == end.route.device
        && selector.has_end(Some(end.route.port), end.qpn, &peer)
        && selector.has_process(pid, || process::comm(pid))
}

fn rules(user: User, other: User) -> bool {
    user.is_admin() || user.is_same_as(other)
}

impl ArmedFaults {
    pub fn restore(lasting: Vec<Armed>) -> Self {
        Self { all: lasting, ..Self::default() }
    }

    pub fn lasting(&self) -> Vec<Armed> {
        self.all.iter().filter(|armed| armed.script.is_none()).cloned().collect()
    }

    pub fn arm(
        &mut self,
        caller: &Caller,
        selector: Selector,
        fault: AttemptFault,
        script: Option<ConnectionId>,
    ) -> Result<()> {
        let user = caller.user.id();
        if selector.count == 0 {
            return Err(Refusal::new(Errno::EINVAL, "a fault is for at least one attempt"));
        }
        if self.all.iter().filter(|armed| armed.user == user).count() >= MAX_PER_USER {
            let reason = format!("{MAX_PER_USER} faults wait for connections already; use --clear");
            return Err(Refusal::new(Errno::ENOSPC, reason));
        }
        self.all.push(Armed { selector, fault, user, script });
        self.is_unsaved = true;
        Ok(())
    }

    /// Ends the faults on a device or port. A script ends only its own.
    pub fn clear(&mut self, caller: &Caller, on: &Selector, script: Option<ConnectionId>) {
        self.is_unsaved = true;
        self.all.retain(|armed| {
            let is_meant = armed.selector.device == on.device
                && (on.port.is_none() || armed.selector.port == on.port)
                && (script.is_none() || armed.script == script)
                && rules(caller.user, User::with_id(armed.user));
            !is_meant
        });
    }

    pub fn release_connection(&mut self, id: ConnectionId) {
        self.all.retain(|armed| armed.script != Some(id));
        self.met.remove(&id);
    }

    /// Gives the fault for the caller's attempt, with its place for [`Self::use_up`].
    pub fn find(&self, caller: &Caller, attempt: &End) -> Option<(usize, AttemptFault)> {
        let place = self.all.iter().position(|armed| {
            rules(User::with_id(armed.user), caller.user)
                && selects(&armed.selector, attempt, caller.pid)
        })?;
        Some((place, self.all[place].fault))
    }

    pub fn use_up(&mut self, place: usize) {
        self.met.extend(self.all[place].script);
        self.all[place].selector.count -= 1;
        self.all.retain(|armed| armed.selector.count > 0);
        self.is_unsaved = true;
    }
}
