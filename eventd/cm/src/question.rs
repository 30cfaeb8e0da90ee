//! What a manager asks the subnet administrator.

use uhca_control::cm::Handle;

use crate::id::Group;

/// This is for the calls that take no timeout from the program. It is Linux's for a service.
pub(crate) const TIMEOUT_MILLIS: u32 = 2000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Question {
    Path(Handle),
    Services(Handle),
    /// This is the first step of a join.
    Broadcast(Handle, Group),
    Join(Handle, Group),
    /// It must not be sent while any manager of the port [needs](crate::Manager::needs) the group.
    Leave(Group),
}
