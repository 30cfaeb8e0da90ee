//! Who makes a request, and what that client may do.

use std::rc::Rc;

use nix::errno::Errno;
use nix::unistd::{Gid, Group};

use crate::peer::{ConnectionId, User};
use crate::quota::Account;
use crate::refusal::{Refusal, Result};

/// All that a service learns of a client.
pub struct Caller {
    pub id: ConnectionId,
    pub user: User,
    /// This is 0 if the client is in a namespace that the daemon cannot see.
    pub pid: u32,
    pub account: Account,
    /// Whether the client is root, the daemon's own user or in the admin group.
    pub is_trusted: bool,
    pub admin_group: Option<Rc<AdminGroup>>,
}

impl Caller {
    pub fn require_admin(&self, action: &str) -> Result<()> {
        if self.is_trusted {
            return Ok(());
        }
        let reason = match self.admin_group.as_deref() {
            Some(AdminGroup { name, .. }) => format!(
                "only root, the daemon's own user and members of the group {name:?} may {action}"
            ),
            None => format!("only root and the daemon's own user may {action}"),
        };
        Err(Refusal::new(Errno::EPERM, reason))
    }

    /// A client of the daemon's own user.
    #[cfg(test)]
    pub fn admin(id: u64) -> Self {
        let user = User::with_id(nix::unistd::geteuid().as_raw());
        let account = crate::quota::Quotas::new(1024).account(user);
        let pid = std::process::id();
        Self { id: ConnectionId(id), user, pid, account, is_trusted: true, admin_group: None }
    }
}

/// The group whose members may change what the daemon holds.
pub struct AdminGroup {
    name: String,
    /// `None` if the system has no such group, which then has no members.
    id: Option<Gid>,
}

impl AdminGroup {
    /// A missing group must not keep the daemon from serving its devices.
    pub fn look_up(name: String) -> Self {
        let found = Group::from_name(&name).map_err(|errno| format!("cannot be found: {errno}"));
        let found = found.and_then(|group| group.ok_or_else(|| "does not exist".to_owned()));
        if let Err(cause) = &found {
            tracing::warn!("the admin_group {name:?} {cause}; make it, and reload the daemon");
        }
        Self { name, id: found.ok().map(|group| group.gid) }
    }

    pub fn is_among(&self, groups: &[Gid]) -> bool {
        self.id.is_some_and(|id| groups.contains(&id))
    }
}
