//! How clients and their users are identified.

use nix::unistd::{Uid, geteuid};
use uhca_ipc::owner::OVERFLOW_UID;

/// The daemon never gives the same id to two connections.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

/// How long a held port, a pulled cable or a packet fault lasts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// It lasts until the user ends it, also across a restart.
    Permanent,
    /// It ends with this connection.
    Connection(ConnectionId),
}

#[derive(Debug, Clone, Copy)]
pub struct User(Uid);

impl User {
    pub fn with_id(id: u32) -> Self {
        Self(Uid::from_raw(id))
    }

    pub fn id(self) -> u32 {
        self.0.as_raw()
    }

    /// Whether the user may do and see all, whatever the configuration says.
    pub fn is_admin(self) -> bool {
        self.0.is_root() || self.0 == geteuid()
    }

    pub fn is_same_as(self, other: Self) -> bool {
        self.0 == other.0 && (self.id() != OVERFLOW_UID || self.is_admin())
    }
}
