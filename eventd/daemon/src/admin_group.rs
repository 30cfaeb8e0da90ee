//! The group whose members may change what the daemon holds.

use nix::unistd::{Gid, Group};

pub struct AdminGroup {
    pub name: String,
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
