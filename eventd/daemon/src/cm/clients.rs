//! The processes that own ids. They outlast a daemon, and get each event exactly once: it is in the
//! log before it is sent, and a process drops one whose serial number it has seen.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_cm::{Manager, Owner};
use uhca_control::cm::{Action, CmEvent, CmRequest, Handle};
use uhca_control::message::Notice;

use super::format::{Entry, SavedClient};
use super::host::Home;
use crate::caller::Caller;
use crate::os::process;
use crate::peer::{ConnectionId, User};
use crate::quota::{Account, Claim, Resource};
use crate::refusal::{Refusal, Result};
use crate::state::RECONNECT_GRACE;

/// The daemon checks this often whether a process that has not returned is still there.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

struct Client {
    saved: SavedClient,
    /// A process of the last daemon has none until it has returned.
    connection: Option<(ConnectionId, Account)>,
    claims: HashMap<Handle, Claim>,
    /// These events may not be in its socket yet. The first `handed` of them wait for room there.
    outbox: VecDeque<(u64, CmEvent)>,
    handed: usize,
}

impl Client {
    fn new(saved: SavedClient) -> Self {
        Self { saved, connection: None, claims: HashMap::new(), outbox: VecDeque::new(), handed: 0 }
    }
}

#[derive(Default)]
pub struct IdOwners {
    all: HashMap<Owner, Client>,
    by_connection: HashMap<ConnectionId, Owner>,
    with_new_events: BTreeSet<Owner>,
    /// Both are set while processes of the last daemon are awaited.
    pub next_check: Option<Instant>,
    grace_ends: Option<Instant>,
    pub unsaved: Vec<Entry>,
}

impl IdOwners {
    pub fn of(&self, connection: ConnectionId) -> Option<Owner> {
        self.by_connection.get(&connection).copied()
    }

    pub fn any_is_on(&self, home: &Home) -> bool {
        self.all.values().any(|client| client.saved.home.as_ref() == Some(home))
    }

    /// Gives the owner's process, unless it is hidden from `asker`.
    pub fn pid_for(&self, owner: Owner, asker: User) -> Option<u32> {
        let saved = &self.all.get(&owner)?.saved;
        (asker.is_admin() || asker.is_same_as(User::with_id(saved.user)))
            .then_some(saved.pid as u32)
    }

    pub fn any_is_awaited(&self) -> bool {
        self.all.len() > self.by_connection.len()
    }

    /// Checks that the caller may take that name, and says whether its ids are known on `home`.
    pub fn recognises(&self, caller: &Caller, owner: Owner, home: Option<&Home>) -> Result<bool> {
        let known = self.all.get(&owner);
        let is_anothers =
            |it: &Client| it.connection.is_some() || it.saved.user != caller.user.id();
        if known.is_some_and(is_anothers) || self.of(caller.id).is_some() {
            return Err(Refusal::new(Errno::EEXIST, "that name or connection is in use"));
        }
        Ok(known.is_some_and(|client| client.saved.home.as_ref() == home))
    }

    pub fn connect(&mut self, caller: &Caller, owner: Owner, home: Option<Home>) {
        let client = self.all.entry(owner).or_insert_with(|| {
            let saved =
                SavedClient { user: caller.user.id(), pid: caller.pid as i32, home, serial: 0 };
            self.unsaved.push(Entry::Client(owner, Some(saved.clone())));
            Client::new(saved)
        });
        client.connection = Some((caller.id, caller.account.clone()));
        self.by_connection.insert(caller.id, owner);
        self.with_new_events.insert(owner);
    }

    pub fn remove(&mut self, owner: Owner) -> Option<SavedClient> {
        let client = self.all.remove(&owner)?;
        if let Some((connection, _)) = client.connection {
            self.by_connection.remove(&connection);
        }
        self.unsaved.push(Entry::Client(owner, None));
        Some(client.saved)
    }

    /// Counts an id against its user's share, or with `None` stops counting it.
    pub fn set_claim(&mut self, owner: Owner, handle: Handle, claim: Option<Claim>) {
        let Some(client) = self.all.get_mut(&owner) else { return };
        match claim {
            Some(claim) => client.claims.insert(handle, claim),
            None => client.claims.remove(&handle),
        };
    }

    pub fn shrink(&mut self) {
        for client in self.all.values_mut() {
            client.claims.shrink_to_fit();
        }
    }

    /// Queues an event of `manager`. A peer's request makes an id too; if the user has no room for
    /// that, the request is rejected and the event dropped.
    pub fn queue_event(
        &mut self,
        manager: &mut Manager,
        owner: Owner,
        event: CmEvent,
        now: Duration,
    ) {
        let Some(client) = self.all.get_mut(&owner) else { return };
        if let Some(handle) = event.new_handle
            && let Some((_, account)) = &client.connection
        {
            let Ok(claim) = account.claim(Resource::CmIds, 1) else {
                let _ = manager.call(owner, CmRequest::On(handle, Action::Destroy), now);
                return;
            };
            client.claims.insert(handle, claim);
        }
        client.saved.serial += 1;
        self.unsaved.push(Entry::Event(owner, client.saved.serial, event.clone()));
        client.outbox.push_back((client.saved.serial, event));
        self.with_new_events.insert(owner);
    }

    pub fn send_events<'m>(
        &mut self,
        manager_at: impl Fn(Option<&Home>) -> Option<&'m Manager>,
        mut send: impl FnMut(ConnectionId, Notice) -> Option<usize>,
    ) {
        for owner in std::mem::take(&mut self.with_new_events) {
            let Some(client) = self.all.get_mut(&owner) else { continue };
            let Some((id, _)) = client.connection else { continue };
            let manager = manager_at(client.saved.home.as_ref());
            let mut waiting = client.handed;
            for (serial, event) in client.outbox.split_off(client.handed) {
                let description = manager.and_then(|it| it.describe_for(&event)).map(Box::new);
                match send(id, Notice::Cm(serial, event.clone(), description)) {
                    Some(backlog) => {
                        client.outbox.push_back((serial, event));
                        waiting = backlog;
                    }
                    None => tracing::debug!("connection {} misses an event", id.0),
                }
            }
            // Only the last of them can still be waiting for room.
            client.outbox.drain(..client.outbox.len().saturating_sub(waiting));
            client.handed = client.outbox.len();
        }
    }

    /// Returns the processes that have ended while there was no daemon, or stay away too long.
    pub fn find_lost(&mut self, now: Instant) -> Vec<Owner> {
        if self.next_check.take_if(|time| *time <= now).is_none() || !self.any_is_awaited() {
            return Vec::new();
        }
        self.next_check = Some(now + CHECK_INTERVAL);
        let is_late = self.grace_ends.is_some_and(|time| time <= now);
        let absent = self.all.iter().filter(|(_, client)| client.connection.is_none());
        let lost = absent.filter(|(_, client)| is_late || process::has_ended(client.saved.pid));
        lost.map(|(owner, _)| *owner).collect()
    }

    pub fn restore_client(&mut self, owner: Owner, saved: Option<SavedClient>, now: Instant) {
        match saved {
            Some(saved) => self.all.insert(owner, Client::new(saved)),
            None => self.all.remove(&owner),
        };
        self.next_check = Some(now);
        self.grace_ends = Some(now + RECONNECT_GRACE);
    }

    pub fn restore_event(&mut self, owner: Owner, serial: u64, event: CmEvent) {
        if let Some(client) = self.all.get_mut(&owner) {
            client.saved.serial = client.saved.serial.max(serial);
            client.outbox.push_back((serial, event));
        }
    }

    pub fn snapshot(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for (&owner, client) in &self.all {
            entries.push(Entry::Client(owner, Some(client.saved.clone())));
            for (serial, event) in &client.outbox {
                entries.push(Entry::Event(owner, *serial, event.clone()));
            }
        }
        entries
    }
}
