//! The daemon's part in `uhca resource`: it names the processes, and passes questions on to them.

use std::collections::BTreeSet;
use std::os::fd::AsFd;

use nix::errno::Errno;
use uhca_control::device::DeviceId;
use uhca_control::inventory::ProcessReport;
use uhca_control::message::Notice;

use crate::client_fd::ClientFd;
use crate::connection::{Connection, ConnectionId, User};
use crate::refusal::{Refusal, Result};
use crate::server::Daemon;

/// So many fit one message, even if each has every device open.
const PAGE: usize = 48;

impl Daemon {
    pub(crate) fn processes(&mut self, asker: ConnectionId, from: u64) -> Vec<ProcessReport> {
        let user = self.connection(asker).user;
        let present: BTreeSet<_> = self.devices.iter().map(|device| device.info.id).collect();
        let mut found: Vec<_> = (self.connections.iter())
            .filter(|(id, connection)| id.0 >= from && is_listed(connection, user))
            .collect();
        found.sort_unstable_by_key(|(id, _)| **id);
        found
            .into_iter()
            .take(PAGE)
            .map(|(id, connection)| report(*id, connection, &present))
            .collect()
    }

    pub(crate) fn ask_for_inventory(
        &mut self,
        asker: ConnectionId,
        of: ConnectionId,
        socket: ClientFd,
    ) -> Result<()> {
        let (user, account) = (self.connection(asker).user, self.connection(asker).account.clone());
        let notices = (self.connections.get_mut(&of).filter(|it| is_listed(it, user)))
            .and_then(|connection| connection.notices.as_mut())
            .ok_or_else(|| Refusal::new(Errno::ENOENT, "the process has gone"))?;
        notices.pass_on(Notice::Inventory, &[socket.as_fd()], &account)
    }
}

/// An inventory holds keys and addresses, so it is not for other users.
fn is_listed(connection: &Connection, asker: User) -> bool {
    !connection.contexts.is_empty()
        && !connection.adopted
        && (asker.is_admin() || asker.is_same_as(connection.user))
}

fn report(
    id: ConnectionId,
    connection: &Connection,
    present: &BTreeSet<DeviceId>,
) -> ProcessReport {
    let pid = connection.pid;
    let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    let devices: BTreeSet<_> = connection.contexts.values().copied().collect();
    ProcessReport {
        connection: id.0,
        pid,
        command: String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned(),
        devices: devices.intersection(present).copied().collect(),
        attached: connection.notices.is_some(),
    }
}
