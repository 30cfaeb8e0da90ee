//! All open connections.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use nix::errno::Errno;
use nix::sys::socket::{getsockopt, sockopt};
use uhca_control::admin::{EventReport, FaultReport};
use uhca_control::fabric::{MadTrace, NodeLabel};
use uhca_control::message::{Notice, Peer, Reply};
use uhca_pages::directory::EndpointId;

use super::connection::{Answer, Connection};
use super::in_flight::ClosedSockets;
use crate::os::client_fd::Closer;
use crate::os::clock::epoch_nanos;
use crate::os::watch::Watcher;
use crate::peer::{ConnectionId, User};
use crate::quota::Quotas;
use crate::refusal::{Refusal, Result};

pub struct Clients {
    all: HashMap<ConnectionId, Connection>,
    accepted: u64,
    quotas: Quotas,
    closers: HashMap<u32, Arc<Closer>>,
    closed: ClosedSockets,
    /// For each monitor of MADs, this counts those that it has missed since the last that it got.
    mad_monitors: HashMap<ConnectionId, u64>,
    /// Each pair is a script, and a process whose faults end with it.
    scripted: BTreeSet<(ConnectionId, ConnectionId)>,
    /// The scripts of which a process has met a failure.
    met: BTreeSet<ConnectionId>,
}

fn peer_gone() -> Refusal {
    Refusal::new(Errno::ENOENT, "the peer has gone")
}

impl Clients {
    pub fn new(file_limit: u64) -> Self {
        Self {
            all: HashMap::new(),
            accepted: 0,
            quotas: Quotas::new(file_limit),
            closers: HashMap::new(),
            closed: ClosedSockets::default(),
            mad_monitors: HashMap::new(),
            scripted: BTreeSet::new(),
            met: BTreeSet::new(),
        }
    }

    pub fn add(&mut self, socket: OwnedFd, watcher: &Watcher) {
        let id = ConnectionId(self.accepted);
        self.accepted += 1;
        if let Err(error) = self.open(id, socket, watcher) {
            tracing::debug!("connection {} fails: {error}", id.0);
        }
    }

    fn open(&mut self, id: ConnectionId, socket: OwnedFd, watcher: &Watcher) -> io::Result<()> {
        let credentials = getsockopt(&socket, sockopt::PeerCredentials)?;
        let user = User::with_id(credentials.uid());
        self.closers.retain(|_, closer| Arc::strong_count(closer) > 1 || !closer.is_idle());
        let closer = self.closers.entry(user.id()).or_default().clone();
        let account = self.quotas.account(user);
        self.all.insert(id, Connection::new(id, socket, credentials, closer, account, watcher)?);
        Ok(())
    }

    pub fn remove(&mut self, id: ConnectionId) {
        self.mad_monitors.remove(&id);
        self.met.remove(&id);
        for (script, process) in std::mem::take(&mut self.scripted) {
            if script == id {
                self.notify(process, Notice::ScriptEnded(id.0));
            } else if process != id {
                self.scripted.insert((script, process));
            }
        }
        if let Some(connection) = self.all.remove(&id) {
            connection.close(&mut self.closed);
        }
    }

    /// Has `process` told when `script` ends.
    pub fn note_script(&mut self, script: ConnectionId, process: ConnectionId) {
        self.scripted.insert((script, process));
    }

    /// Only a process that the script has asked is believed.
    pub fn note_met(&mut self, script: ConnectionId, process: ConnectionId) {
        if self.scripted.contains(&(script, process)) {
            self.met.insert(script);
        }
    }

    pub fn was_met(&self, script: ConnectionId) -> bool {
        self.met.contains(&script)
    }

    /// Returns how many connections there have ever been.
    pub fn accepted(&self) -> u64 {
        self.accepted
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (ConnectionId, &Connection)> {
        self.all.iter().map(|(id, connection)| (*id, connection))
    }

    pub fn get(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.all.get_mut(&id)
    }

    /// Returns the connection whose request is being served.
    pub fn serving(&mut self, id: ConnectionId) -> &mut Connection {
        self.get(id).expect("a connection outlives its request")
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.closed.next_check
    }

    pub fn expire(&mut self, now: Instant) {
        self.closed.expire(now);
    }

    /// Returns how many of the client's notices wait for room, or `None` if this one is lost.
    pub fn notify(&mut self, id: ConnectionId, notice: Notice) -> Option<usize> {
        let notices = self.get(id)?.notices.as_mut()?;
        notices.send(notice).ok()?;
        Some(notices.waiting())
    }

    pub fn notify_all(&mut self, notice: impl Fn() -> Notice) {
        for notices in self.all.values_mut().filter_map(|it| it.notices.as_mut()) {
            let _ = notices.send(notice());
        }
    }

    pub fn flush_notices(&mut self, id: ConnectionId) {
        if let Some(notices) = self.get(id).and_then(|it| it.notices.as_mut())
            && let Err(error) = notices.flush()
        {
            tracing::debug!("connection {} misses notices: {error}", id.0);
        }
    }

    pub fn report_event(&mut self, report: &EventReport) {
        for connection in self.all.values_mut() {
            connection.report(|missed| Notice::Event(EventReport { missed, ..report.clone() }));
        }
    }

    pub fn report_fault(&mut self, device: &str, port: u8, text: &str) {
        self.report_text(device, port, text, false);
    }

    pub fn report_misuse(&mut self, device: &str, text: &str) {
        self.report_text(device, 0, text, true);
    }

    fn report_text(&mut self, device: &str, port: u8, text: &str, is_misuse: bool) {
        let [device, text] =
            [device, text].map(|it| it.chars().take(FaultReport::MAX_TEXT).collect());
        let report = FaultReport { nanos: epoch_nanos(), device, port, text, is_misuse, missed: 0 };
        for connection in self.all.values_mut() {
            connection.report(|missed| Notice::Fault(FaultReport { missed, ..report.clone() }));
        }
    }

    pub fn add_mad_monitor(&mut self, id: ConnectionId) {
        self.mad_monitors.insert(id, 0);
    }

    pub fn has_mad_monitors(&self) -> bool {
        !self.mad_monitors.is_empty()
    }

    pub fn report_mad(&mut self, trace: &MadTrace, nodes: &[NodeLabel; 2]) {
        let nanos = epoch_nanos();
        for (id, missed) in &mut self.mad_monitors {
            if let Some(notices) = self.all.get_mut(id).and_then(|it| it.notices.as_mut()) {
                let trace = Box::new(trace.clone());
                let notice = Notice::Mad { nanos, missed: *missed, trace, nodes: nodes.clone() };
                *missed = if notices.send(notice).is_ok() { 0 } else { *missed + 1 };
            }
        }
    }

    /// Passes a link's page to the owner of `to`, and gives each side the other's doorbell.
    pub fn link(
        &mut self,
        (caller, from): (ConnectionId, EndpointId),
        (peer, to): (Option<ConnectionId>, EndpointId),
        page: &OwnedFd,
    ) -> Result<Answer> {
        let peer = peer.ok_or_else(peer_gone)?;
        let user = self.all[&caller].user;
        let peer_user = self.all[&peer].user;
        let same_user = user.is_same_as(peer_user);
        let doorbell = |of| {
            let doorbells = self.all[&of].doorbells.as_ref().ok_or_else(peer_gone)?;
            let doorbell = if same_user { &doorbells.own_user } else { &doorbells.other_users };
            doorbell.try_clone().map_err(Refusal::failed("share a doorbell"))
        };
        let own_doorbell = doorbell(caller)?;
        let peer_doorbell = doorbell(peer)?;
        let account = self.all[&caller].account.clone();
        let notice = Notice::Link { from: Peer { endpoint: from, user: user.id(), same_user }, to };
        let notices = self.get(peer).and_then(|it| it.notices.as_mut()).ok_or_else(peer_gone)?;
        notices.pass_on(notice, &[page.as_fd(), own_doorbell.as_fd()], &account)?;
        let reply = Reply::Peer(Peer { endpoint: to, user: peer_user.id(), same_user });
        Ok((reply, Some(peer_doorbell)))
    }
}
