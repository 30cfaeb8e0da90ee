//! The state of a manager as records, from which another carries on.

use std::collections::BTreeSet;
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_control::cm::{CmEvent, CmEventKind as Kind, Handle, Route};
use uhca_wire::Gid;

use crate::Manager;
use crate::ib_cm::{IbCmId, State};
use crate::id::{Id, IdState, Owner};
use crate::question::Question;

/// Rises whenever the encoding of a [`Record`] changes.
pub const RECORD_VERSION: u32 = 2;

/// The latest state of one id or IB CM id, or its end.
#[derive(Debug, Clone, BorshSerialize, BorshDeserialize)]
pub struct Record(Entry);

#[derive(Debug, Clone, BorshSerialize, BorshDeserialize)]
enum Entry {
    Id(Handle, Option<Box<Id>>),
    /// The flag says whether the peer has started it.
    IbCmId(u32, Option<(Box<IbCmId>, bool)>),
}

/// What has changed since the last records were taken.
#[derive(Default)]
pub(crate) struct Changes {
    pub ids: BTreeSet<Handle>,
    pub cm_ids: BTreeSet<u32>,
}

impl Manager {
    /// The records that supersede earlier ones. Take them when there is no more output.
    pub fn take_changes(&mut self) -> Vec<Record> {
        let changes = std::mem::take(&mut self.changes);
        self.records_of(changes)
    }

    /// The records that stand for all earlier ones.
    pub fn records(&self) -> Vec<Record> {
        let ids = self.ids.keys().copied();
        let cm_ids = self.cm_ids.keys().copied();
        self.records_of(Changes { ids: ids.collect(), cm_ids: cm_ids.collect() })
    }

    fn records_of(&self, Changes { ids, cm_ids }: Changes) -> Vec<Record> {
        let ids = ids
            .into_iter()
            .map(|handle| Entry::Id(handle, self.ids.get(&handle).cloned().map(Box::new)));
        let cm_id = |it: &IbCmId| {
            (
                Box::new(it.clone()),
                self.by_peer.get(&(Gid(it.route.dgid), it.remote_id)) == Some(&it.local_id),
            )
        };
        let cm_ids =
            cm_ids.into_iter().map(|id| Entry::IbCmId(id, self.cm_ids.get(&id).map(cm_id)));
        ids.chain(cm_ids).map(Record).collect()
    }

    /// Carries on from another manager's records, oldest first. What was unanswered is sent again,
    /// and what was being resolved or joined fails.
    pub fn restore(seed: u64, records: impl IntoIterator<Item = Record>, now: Duration) -> Self {
        let mut ids = std::collections::BTreeMap::new();
        let mut cm_ids = std::collections::BTreeMap::new();
        for Record(entry) in records {
            match entry {
                Entry::Id(handle, id) => drop(ids.insert(handle, id)),
                Entry::IbCmId(id, cm_id) => drop(cm_ids.insert(id, cm_id)),
            }
        }
        let mut manager = Self::new(seed);
        manager.now = now;
        for (handle, mut id) in ids.into_iter().filter_map(|(handle, id)| Some((handle, id?))) {
            // The id of a request has its listener's port, without being bound to it.
            let is_bound = !id.is_for_request && id.state != IdState::Removed;
            if let Some(service_id) = id.service_id().filter(|_| is_bound) {
                manager.bindings.add(service_id, handle);
            }
            id.unread_by = None;
            if let IdState::Listening { unread, .. } = &mut id.state {
                *unread = 0;
            }
            let joining: Vec<_> = id.groups.iter().filter(|it| !it.has_joined).copied().collect();
            manager.ids.insert(handle, *id);
            for group in joining {
                manager.on_joined(handle, group, Err(libc::ETIMEDOUT));
            }
            manager.on_path_resolved(handle, Err(libc::ETIMEDOUT));
            manager.on_sa_answer(Question::Path(handle), Err(libc::ETIMEDOUT));
            manager.on_sa_answer(Question::Services(handle), Err(libc::ETIMEDOUT));
        }
        for (mut cm_id, is_passive) in cm_ids.into_values().flatten() {
            if is_passive && cm_id.state != State::Closed {
                let key = (Gid(cm_id.route.dgid), cm_id.remote_id);
                manager.by_peer.insert(key, cm_id.local_id);
            }
            cm_id.resume(now);
            manager.add_cm_id(*cm_id);
        }
        manager
    }

    pub fn handles_of(&self, owner: Owner) -> impl Iterator<Item = Handle> {
        self.ids.iter().filter(move |(_, id)| id.owner == owner).map(|(handle, _)| *handle)
    }

    pub fn routes(&self) -> impl Iterator<Item = Route> {
        self.ids.values().filter_map(|id| id.route)
    }

    /// Tells those of an owner's restored ids whose device is no longer there.
    pub fn remove_ids_without_device(&mut self, owner: Owner) {
        let is_gone = |route: Route| self.network.of(&[route.device]).next().is_none();
        let own =
            self.ids.iter().filter(|(_, id)| id.owner == owner && id.state != IdState::Removed);
        let stranded = own.filter(|(_, id)| id.route.is_some_and(is_gone)).map(|(it, _)| *it);
        for handle in stranded.collect::<BTreeSet<_>>() {
            self.detach(handle, IdState::Removed);
            self.emit_event(CmEvent::new(handle, Kind::DeviceRemoval, 0));
        }
    }
}
