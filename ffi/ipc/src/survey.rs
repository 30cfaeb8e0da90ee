//! Asks processes for their inventories, and to fail their objects.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use uhca_control::admin::{AdminReply, AdminRequest};
use uhca_control::inventory::{CmIdReport, Inventory, ProcessReport};
use uhca_control::message::Request;
use uhca_control::object_fault::{Affected, ObjectFault, Selector};
use uhca_pages::device::DeviceId;
use uhca_pages::version;

use crate::channel::Channel;
use crate::client::{Client, Error};

/// How long a process may take to begin its answer, and then to finish it.
const TO_BEGIN: Duration = Duration::from_secs(1);
const TO_FINISH: Duration = Duration::from_secs(10);
/// A fault that misses a process is an error, so a busy one gets longer.
const TO_BEGIN_FAULT: Duration = Duration::from_secs(3);
/// Room for millions of objects.
const MAX_BYTES: u64 = 256 << 20;

/// The processes that are `wanted`, each with its inventory if it answered.
pub fn survey(
    daemon: &mut Client,
    wanted: impl Fn(&ProcessReport) -> bool,
) -> Result<Vec<(ProcessReport, Option<Inventory>)>, Error> {
    ask_each(daemon, wanted, |connection| Request::AskForInventory { connection }, receive)
}

/// Has the processes that match cause a fault. Gives each, with what it has affected if it answered.
pub fn inject(
    daemon: &mut Client,
    selector: &Selector,
    fault: ObjectFault,
    while_connected: bool,
) -> Result<Vec<(ProcessReport, Option<Affected>)>, Error> {
    let wanted = |process: &ProcessReport| {
        process.devices.contains(&selector.device)
            && selector.has_process(process.pid, || process.command.clone().into())
    };
    let request = |connection| Request::InjectInProcess {
        connection,
        selector: selector.clone(),
        fault,
        while_connected,
    };
    ask_each(daemon, wanted, request, |socket, start| {
        let mut affected = Affected::default();
        match follow_fault(socket, start, &mut affected) {
            // The process has ended, perhaps because of this very fault.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(affected),
            outcome => outcome.map(|()| affected),
        }
    })
}

fn follow_fault(socket: &Channel, start: Instant, affected: &mut Affected) -> io::Result<()> {
    next_message(socket, start + TO_BEGIN_FAULT)?;
    await_message(socket, start + TO_FINISH)?;
    *affected = socket.try_receive()?.0;
    next_message(socket, start + TO_FINISH).map(drop)
}

/// `request` is given a process's connection. A process without objects has the default answer.
fn ask_each<T: Default>(
    daemon: &mut Client,
    wanted: impl Fn(&ProcessReport) -> bool,
    request: impl Fn(u64) -> Request,
    receive: impl Fn(&Channel, Instant) -> io::Result<T>,
) -> Result<Vec<(ProcessReport, Option<T>)>, Error> {
    let mut found = Vec::new();
    let mut from = 0;
    loop {
        let page = list(daemon, from)?;
        let Some(last) = page.last() else { return Ok(found) };
        from = last.connection + 1;
        // All are asked before any is waited for, so that the waits for stopped ones overlap.
        let mut asked = Vec::new();
        for process in page.into_iter().filter(&wanted) {
            if process.attached {
                asked.push((ask(daemon, &request(process.connection))?, process));
            } else {
                found.push((process, Some(T::default())));
            }
        }
        let start = Instant::now();
        for (socket, process) in asked {
            let answer = socket.and_then(|socket| receive(&socket, start).ok());
            // A process that has ended meanwhile is left out.
            let is_same = |now: &ProcessReport| now.connection == process.connection;
            if answer.is_some() || list(daemon, process.connection)?.iter().any(is_same) {
                found.push((process, answer));
            }
        }
    }
}

/// The `rdma_cm` ids on a device, which the daemon holds for the processes.
pub fn cm_ids(daemon: &mut Client, device: DeviceId) -> Result<Vec<CmIdReport>, Error> {
    let mut all = Vec::new();
    let mut next = Some(0);
    while let Some(from) = next {
        let AdminReply::CmIds(page) = daemon.ask(AdminRequest::ListCmIds { device, from })? else {
            return Err(Error::Unexpected);
        };
        next = page.last().and_then(|id| id.handle.0.checked_add(1));
        all.extend(page);
    }
    Ok(all)
}

fn list(daemon: &mut Client, from: u64) -> Result<Vec<ProcessReport>, Error> {
    match daemon.ask(AdminRequest::ListProcesses { from })? {
        AdminReply::Processes(page) => Ok(page),
        _ => Err(Error::Unexpected),
    }
}

/// The socket on which the answer comes, unless the daemon cannot reach the process.
fn ask(daemon: &mut Client, request: &Request) -> Result<Option<Channel>, Error> {
    let (near, far) = Channel::pair()?;
    match daemon.call(request, &[far.as_fd()]) {
        Ok(_) => Ok(Some(near)),
        Err(Error::Refused { errno, .. })
            if matches!(Errno::from_raw(errno), Errno::ENOENT | Errno::EAGAIN) =>
        {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

fn receive(socket: &Channel, start: Instant) -> io::Result<Inventory> {
    next_message(socket, start + TO_BEGIN)?;
    let file = next_message(socket, start + TO_FINISH)?.pop().ok_or(ErrorKind::InvalidData)?;
    // Only files in memory have seals. Reading any other kind could block.
    fcntl(&file, FcntlArg::F_GET_SEALS)?;
    let file = File::from(file);
    let mut bytes = vec![0; file.metadata()?.len().min(MAX_BYTES) as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Inventory::parse(&bytes)
}

fn await_message(socket: &Channel, deadline: Instant) -> io::Result<()> {
    let left = PollTimeout::try_from(deadline.saturating_duration_since(Instant::now()));
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], left.map_err(io::Error::other)?)?;
    Ok(())
}

fn next_message(socket: &Channel, deadline: Instant) -> io::Result<Vec<OwnedFd>> {
    await_message(socket, deadline)?;
    let (stamp, fds) = socket.try_receive()?;
    version::check(stamp).map_err(io::Error::other)?;
    Ok(fds)
}
