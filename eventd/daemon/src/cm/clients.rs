//! The processes that own ids. They outlast a daemon, and get each event exactly once: it is in the
//! journal before it is sent, and a process drops one whose serial number it has seen.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::path::Path;
use std::time::{Duration, Instant};

use borsh::{BorshDeserialize, BorshSerialize};
use nix::errno::Errno;
use uhca_cm::{Manager, Owner};
use uhca_control::cm::CmEvent;
use uhca_control::device::DeviceId;
use uhca_control::message::Notice;

use super::journal::{Entry, Journal};
use super::{Cm, seed};
use crate::connection::ConnectionId;
use crate::process;
use crate::refusal::{Refusal, Result};
use crate::server::Daemon;
use crate::shares::Resource;
use crate::state::GRACE;

/// How often the daemon looks whether a process that has not returned is still there.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct Profile {
    user: u32,
    /// 0 if it is in a namespace that the daemon cannot see.
    pid: i32,
    home: Option<DeviceId>,
    /// Of its last event.
    serial: u64,
}

struct Client {
    profile: Profile,
    /// None until it has returned.
    connection: Option<ConnectionId>,
    /// The events that may not be in its socket yet, and how many of them wait for room there.
    outbox: VecDeque<(u64, CmEvent)>,
    handed: usize,
}

impl Client {
    fn new(profile: Profile) -> Self {
        Self { profile, connection: None, outbox: VecDeque::new(), handed: 0 }
    }
}

#[derive(Default)]
pub struct Clients {
    all: HashMap<Owner, Client>,
    owners: HashMap<ConnectionId, Owner>,
    /// Those with new events.
    due: BTreeSet<Owner>,
    /// While the last daemon's are awaited: when to look for them next, and when to give up.
    wait: Option<(Instant, Instant)>,
}

impl Clients {
    pub fn connection(&self, owner: Owner) -> Option<ConnectionId> {
        self.all.get(&owner)?.connection
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.wait.map(|(next_look, _)| next_look)
    }

    pub fn any_is_on(&self, device: DeviceId) -> bool {
        self.all.values().any(|client| client.profile.home == Some(device))
    }
}

impl Cm {
    pub fn open(dir: &Path, takes_over: bool) -> Self {
        let (journal, entries) = Journal::open(dir, takes_over);
        let (mut clients, mut records) = (Clients::default(), BTreeMap::<_, Vec<_>>::new());
        for entry in entries {
            match entry {
                Entry::Client(owner, None) => drop(clients.all.remove(&owner)),
                Entry::Client(owner, Some(it)) => drop(clients.all.insert(owner, Client::new(it))),
                Entry::Told(owner, serial, event) => {
                    let Some(client) = clients.all.get_mut(&owner) else { continue };
                    client.profile.serial = client.profile.serial.max(serial);
                    client.outbox.push_back((serial, event));
                }
                Entry::Record(home, record) => records.entry(home).or_default().push(record),
            }
        }
        let epoch = Instant::now();
        clients.wait = (!clients.all.is_empty()).then_some((epoch, epoch + GRACE));
        let restore = |records| Manager::restore(seed(), records, Duration::ZERO);
        let manager = restore(records.remove(&None).unwrap_or_default());
        let dormant = records.into_iter().filter_map(|(home, it)| Some((home?, restore(it))));
        let (hosts, homes) = Default::default();
        Self {
            manager,
            epoch,
            hosts,
            dormant: dormant.collect(),
            homes,
            has_interface_news: false,
            clients,
            journal,
        }
    }

    /// Whether a process of the last daemon's may still come back for its ids.
    pub fn awaits_clients(&self) -> bool {
        self.clients.all.len() > self.clients.owners.len()
    }

    fn manager_at(&mut self, home: Option<DeviceId>) -> Option<&mut Manager> {
        let Some(device) = home else { return Some(&mut self.manager) };
        self.hosts.get_mut(&device).map(|host| &mut host.manager).or(self.dormant.get_mut(&device))
    }

    pub(super) fn tell(&mut self, owner: Owner, event: CmEvent) {
        let Some(client) = self.clients.all.get_mut(&owner) else { return };
        client.profile.serial += 1;
        self.journal.pending.push(Entry::Told(owner, client.profile.serial, event.clone()));
        client.outbox.push_back((client.profile.serial, event));
        self.clients.due.insert(owner);
    }

    pub(super) fn take_leave(&mut self, id: ConnectionId) {
        self.clients.owners.remove(&id).into_iter().for_each(|owner| self.release(owner));
    }

    fn release(&mut self, owner: Owner) {
        let Some(client) = self.clients.all.remove(&owner) else { return };
        self.journal.pending.push(Entry::Client(owner, None));
        let now = self.epoch.elapsed();
        self.manager_at(client.profile.home).into_iter().for_each(|it| it.release(owner, now));
    }

    /// Ends the ids of the processes that have gone while there was no daemon, or stay away.
    pub(super) fn look_for_absent(&mut self, now: Instant) {
        let Some((_, end)) = self.clients.wait.filter(|(time, _)| *time <= now) else { return };
        let absent = self.clients.all.iter().filter(|(_, client)| client.connection.is_none());
        let gone = absent.filter(|(_, it)| now >= end || process::has_ended(it.profile.pid));
        let gone: Vec<_> = gone.map(|(owner, _)| *owner).collect();
        gone.into_iter().for_each(|owner| self.release(owner));
        self.clients.wait = self.awaits_clients().then_some((now + LOOK_INTERVAL, end));
    }

    fn write_journal(&mut self) {
        let hosts = self.hosts.iter_mut().map(|(device, host)| (device, &mut host.manager));
        let on_fabric = hosts.chain(&mut self.dormant).map(|(device, it)| (Some(*device), it));
        let mut managers: Vec<_> = on_fabric.chain([(None, &mut self.manager)]).collect();
        for (home, manager) in &mut managers {
            let changes = manager.take_changes().into_iter();
            self.journal.pending.extend(changes.map(|record| Entry::Record(*home, record)));
        }
        if self.journal.pending.is_empty() {
            return;
        }
        if !self.journal.is_full() {
            return self.journal.append();
        }
        let mut all = Vec::new();
        for (&owner, client) in &self.clients.all {
            all.push(Entry::Client(owner, Some(client.profile)));
            all.extend(client.outbox.iter().map(|it| Entry::Told(owner, it.0, it.1.clone())));
        }
        for (home, manager) in managers {
            all.extend(manager.records().into_iter().map(|record| Entry::Record(home, record)));
        }
        self.journal.rewrite(&all);
    }
}

impl Daemon {
    /// A connection that has given no name cannot get its ids again.
    pub(super) fn owner_of_ids(&mut self, id: ConnectionId) -> Result<Owner> {
        if !self.cm.clients.owners.contains_key(&id) {
            self.introduce(id, Owner(seed()), false)?;
        }
        Ok(self.cm.clients.owners[&id])
    }

    pub(crate) fn introduce(&mut self, id: ConnectionId, owner: Owner, again: bool) -> Result<()> {
        let (home, user) = (self.cm_home(id), self.connection(id).user);
        let pid = self.connection(id).pid as i32;
        let known = self.cm.clients.all.get(&owner);
        let is_anothers = |it: &Client| it.connection.is_some() || it.profile.user != user.id();
        if known.is_some_and(is_anothers) || self.cm.clients.owners.contains_key(&id) {
            return Err(Refusal::new(Errno::EEXIST, "that name or connection is in use"));
        }
        let is_known = known.is_some_and(|client| client.profile.home == home);
        if !is_known {
            self.cm.release(owner);
            let profile = Profile { user: user.id(), pid, home, serial: 0 };
            self.cm.clients.all.insert(owner, Client::new(profile));
            self.cm.journal.pending.push(Entry::Client(owner, Some(profile)));
            if let Some(notices) = self.connection(id).notices.as_mut().filter(|_| again) {
                let _ = notices.send(Notice::CmLost);
            }
        }
        self.cm.clients.all.entry(owner).and_modify(|client| client.connection = Some(id));
        self.cm.clients.owners.insert(id, owner);
        self.cm.clients.due.insert(owner);
        home.into_iter().for_each(|device| self.refresh_host(device));
        if let Some(manager) = self.cm.manager_at(home).filter(|_| is_known) {
            manager.remove_stranded(owner);
            let handles: Vec<_> = manager.handles_of(owner).collect();
            let connection = self.connection(id);
            let claim = |it| Some((it, connection.account.claim(Resource::CmIds, 1).ok()?));
            connection.cm_ids = handles.into_iter().filter_map(claim).collect();
        }
        Ok(())
    }

    /// Writes down all that has happened, and then sends its events.
    pub(super) fn send_cm_events(&mut self) {
        self.cm.write_journal();
        for owner in std::mem::take(&mut self.cm.clients.due) {
            let Some(client) = self.cm.clients.all.get_mut(&owner) else { continue };
            let Some(id) = client.connection else { continue };
            let mut notices = self.connections.get_mut(&id).and_then(|it| it.notices.as_mut());
            for (serial, event) in client.outbox.split_off(client.handed) {
                let notice = Notice::Cm(serial, event.clone());
                match notices.as_mut().map(|notices| notices.send(notice)) {
                    Some(Ok(())) => client.outbox.push_back((serial, event)),
                    _ => tracing::debug!("connection {} misses an event", id.0),
                }
            }
            // Only the last of them can still be waiting for room.
            let waiting = notices.map_or(0, |notices| notices.waiting());
            client.outbox.drain(..client.outbox.len().saturating_sub(waiting));
            client.handed = client.outbox.len();
        }
    }
}
