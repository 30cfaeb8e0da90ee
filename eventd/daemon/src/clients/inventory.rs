//! The daemon's part in `uhca resource` and `uhca inject qp`: it names the processes, and passes
//! requests on to them.

use std::collections::BTreeSet;
use std::os::fd::AsFd;

use nix::errno::Errno;
use uhca_control::inventory::ProcessReport;
use uhca_control::message::Notice;
use uhca_pages::device::DeviceId;

use super::connection::Connection;
use super::table::Clients;
use crate::caller::Caller;
use crate::os::client_fd::ClientFd;
use crate::os::process;
use crate::peer::{ConnectionId, User};
use crate::refusal::{Refusal, Result};

/// So many processes fit one message, even if each has every device open.
const PAGE: usize = 48;

/// Lists the processes from the connection `from` on, with their devices that are `present`.
pub fn processes(
    clients: &Clients,
    asker: User,
    from: u64,
    present: &BTreeSet<DeviceId>,
) -> Vec<ProcessReport> {
    let mut found: Vec<_> =
        clients.iter().filter(|(id, it)| id.0 >= from && is_listed(it, asker)).collect();
    found.sort_unstable_by_key(|(id, _)| *id);
    found.into_iter().take(PAGE).map(|(id, connection)| report(id, connection, present)).collect()
}

/// Hands a notice to a process, with the socket on which it answers.
pub fn ask_process(
    clients: &mut Clients,
    caller: &Caller,
    of: ConnectionId,
    notice: Notice,
    socket: ClientFd,
) -> Result<()> {
    let notices = (clients.get(of).filter(|it| is_listed(it, caller.user)))
        .and_then(|connection| connection.notices.as_mut())
        .ok_or_else(|| Refusal::new(Errno::ENOENT, "the process has gone"))?;
    notices.pass_on(notice, &[socket.as_fd()], &caller.account)
}

/// An inventory holds keys and addresses, so it is not for other users. Nor are faults.
fn is_listed(connection: &Connection, asker: User) -> bool {
    connection.has_contexts()
        && !connection.adopted
        && (asker.is_admin() || asker.is_same_as(connection.user))
}

fn report(
    id: ConnectionId,
    connection: &Connection,
    present: &BTreeSet<DeviceId>,
) -> ProcessReport {
    let pid = connection.pid;
    let devices: BTreeSet<_> = connection.contexts().map(|(_, device)| device).collect();
    ProcessReport {
        connection: id.0,
        pid,
        command: String::from_utf8_lossy(&process::comm(pid)).into_owned(),
        devices: devices.intersection(present).copied().collect(),
        attached: connection.notices.is_some(),
    }
}
