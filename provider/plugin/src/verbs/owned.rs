//! What a context has put on the data path. Closing the context takes it all off again, as the
//! kernel does, so that no peer can reach the memory of a program that has let go of it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use nix::errno::Errno;
use uhca_engine::keys::Keys;
use uhca_engine::{Cq, Error};
use uhca_hal::memory::pin::Pin;
use uhca_wire::Qpn;

use super::object::{make_room, refuse};
use crate::datapath::{Adapter, Shard};
use crate::events::EventQueue;
use crate::fork::lock;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyKind {
    Window,
    Region,
}

pub struct Owned {
    pub adapter: &'static Adapter,
    pub qps: Mutex<HashMap<Qpn, &'static Shard>>,
    /// By the key that each was made with.
    pub keys: Mutex<HashMap<u32, KeyKind>>,
    /// Those of the regions that have one, by key.
    pins: Mutex<HashMap<u32, Pin>>,
    /// By their handles.
    pub cqs: Mutex<HashMap<u32, Arc<Cq>>>,
    pub channels: Mutex<Vec<Weak<EventQueue>>>,
}

impl Owned {
    pub fn new(adapter: &'static Adapter) -> Self {
        Self {
            adapter,
            qps: Mutex::default(),
            keys: Mutex::default(),
            pins: Mutex::default(),
            cqs: Mutex::default(),
            channels: Mutex::default(),
        }
    }

    pub fn destroy_qp(&self, number: Qpn, shard: &Shard) -> Result<(), Error> {
        let destroyed = shard.with(|endpoint| {
            endpoint.catch_up_for(number);
            endpoint.engine.destroy_qp(number).map(|()| endpoint.give_back_number(number))
        });
        destroyed.unwrap_or(Ok(())).map(|()| _ = lock(&self.qps).remove(&number))
    }

    /// Notes the key that `add` puts into the adapter's table.
    pub fn add_key(
        &self,
        kind: KeyKind,
        add: impl FnOnce(&Keys) -> Result<u32, Error>,
    ) -> Result<u32, Errno> {
        let mut keys = lock(&self.keys);
        make_room(&mut keys)?;
        let key = add(&self.adapter.keys).map_err(refuse)?;
        keys.insert(key, kind);
        Ok(key)
    }

    /// Gives `pin` to the region whose key `put` returns, and releases the pages that it had.
    pub fn set_pin(
        &self,
        pin: Option<Pin>,
        put: impl FnOnce() -> Result<u32, Errno>,
    ) -> Result<u32, Errno> {
        make_room(&mut lock(&self.pins))?;
        let key = put()?;
        match pin {
            Some(pin) => lock(&self.pins).insert(key, pin),
            None => lock(&self.pins).remove(&key),
        };
        Ok(key)
    }

    /// Once this returns, nothing is accessed under the key.
    pub fn remove_key(&self, key: u32, kind: KeyKind) -> Result<(), Error> {
        match kind {
            KeyKind::Window => self.adapter.keys.remove_window(key),
            KeyKind::Region => self.adapter.keys.deregister(key)?,
        }
        lock(&self.keys).remove(&key);
        self.adapter.quiesce(key);
        lock(&self.pins).remove(&key);
        Ok(())
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if self.adapter.is_inherited() {
            return;
        }
        let qps = std::mem::take(&mut *lock(&self.qps));
        for (number, shard) in qps {
            let _ = shard.with(|endpoint| {
                let groups: Vec<_> = endpoint.engine.groups_of(number).collect();
                groups.into_iter().try_for_each(|group| endpoint.detach(number, group))
            });
            let _ = self.destroy_qp(number, shard);
        }
        let keys = std::mem::take(&mut *lock(&self.keys));
        for turn in [KeyKind::Window, KeyKind::Region] {
            for (&key, _) in keys.iter().filter(|(_, kind)| **kind == turn) {
                let _ = self.remove_key(key, turn);
            }
        }
    }
}
