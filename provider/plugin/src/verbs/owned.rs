//! What a context has put on the data path. Closing the context takes it all off again, as the
//! kernel does, so that no peer can reach the memory of a program that has let go of it.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use nix::errno::Errno;
use uhca_engine::keys::Keys;
use uhca_engine::{Cq, Error};
use uhca_hal::Registration;
use uhca_wire::Qpn;

use super::object::{make_room, refuse};
use crate::client::events::EventQueue;
use crate::process::fork::{self, lock};
use crate::runtime::xrc::{NumberedSrq, OpenDomain, ReceiveQp};
use crate::runtime::{Adapter, QpError, QpHandle};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyKind {
    Window,
    Region,
}

/// Each is found by the address of the program's object, and ends when it is dropped.
#[derive(Default)]
pub struct XrcObjects {
    /// A context may have one QP open several times.
    receive_qps: HashMap<Qpn, HashMap<u64, ReceiveQp>>,
    pub srqs: HashMap<u64, NumberedSrq>,
    /// Each has the file that names it, if any does.
    pub domains: HashMap<u64, (Arc<OpenDomain>, Option<OwnedFd>)>,
}

pub struct Owned {
    pub adapter: &'static Adapter,
    pub qps: Mutex<HashMap<Qpn, QpHandle>>,
    pub xrc: Mutex<XrcObjects>,
    /// The regions and windows, by the key that each was made with.
    pub keys: Mutex<HashMap<u32, KeyKind>>,
    /// The regions whose pages the driver holds, by key.
    registrations: Mutex<HashMap<u32, Registration>>,
    /// The CQs, by their handles.
    pub cqs: Mutex<HashMap<u32, Arc<Cq>>>,
    pub channels: Mutex<Vec<Weak<EventQueue>>>,
}

impl Owned {
    pub fn new(adapter: &'static Adapter) -> Self {
        Self {
            adapter,
            qps: Mutex::default(),
            xrc: Mutex::default(),
            keys: Mutex::default(),
            registrations: Mutex::default(),
            cqs: Mutex::default(),
            channels: Mutex::default(),
        }
    }

    pub fn destroy_qp(&self, qp: &QpHandle) -> Result<(), QpError> {
        qp.destroy()?;
        lock(&self.qps).remove(&qp.number);
        Ok(())
    }

    pub fn add_receive_qp(&self, address: u64, qp: ReceiveQp) {
        let mut qps = lock(&self.qps);
        qps.insert(qp.handle.number, qp.handle);
        lock(&self.xrc).receive_qps.entry(qp.handle.number).or_default().insert(address, qp);
    }

    pub fn close_receive_qp(&self, address: u64, number: Qpn) {
        let mut qps = lock(&self.qps);
        let receive_qps = &mut lock(&self.xrc).receive_qps;
        let Some(uses) = receive_qps.get_mut(&number) else { return };
        uses.remove(&address);
        if uses.is_empty() {
            receive_qps.remove(&number);
            qps.remove(&number);
        }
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

    /// Gives `registration` to the region whose key `put` returns, and releases the pages that it had.
    pub fn set_registration(
        &self,
        registration: Option<Registration>,
        put: impl FnOnce() -> Result<u32, Errno>,
    ) -> Result<u32, Errno> {
        make_room(&mut lock(&self.registrations))?;
        let key = put()?;
        match registration {
            Some(registration) => lock(&self.registrations).insert(key, registration),
            None => lock(&self.registrations).remove(&key),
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
        lock(&self.registrations).remove(&key);
        Ok(())
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let xrc = std::mem::take(self.xrc.get_mut().unwrap_or_else(PoisonError::into_inner));
        if self.adapter.is_inherited() {
            return fork::abandon(xrc);
        }
        drop(xrc);
        let qps = std::mem::take(&mut *lock(&self.qps));
        for qp in qps.values().filter(|qp| !qp.is_replica) {
            let _ = qp.detach_all().and_then(|()| qp.destroy());
        }
        let keys = std::mem::take(&mut *lock(&self.keys));
        for turn in [KeyKind::Window, KeyKind::Region] {
            for (&key, _) in keys.iter().filter(|(_, kind)| **kind == turn) {
                let _ = self.remove_key(key, turn);
            }
        }
    }
}
