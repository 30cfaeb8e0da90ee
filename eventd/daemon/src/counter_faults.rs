//! The faults in the counters of Ethernet ports, which have no agent to keep them.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use uhca_control::port_counters::{Counter, CounterFault};
use uhca_pages::device::DeviceId;
use uhca_subnet::counters::Counters;

use crate::peer::{ConnectionId, Scope};
use crate::scoped::Scoped;
use crate::state::{Changes, LogFile, Persistent, check_version, json_line};

const VERSION: u32 = 1;

/// A counter, with its device and its port.
pub type Key = (DeviceId, u8, Counter);

/// Every later release must read this.
#[derive(Serialize, Deserialize)]
struct Snapshot {
    version: u32,
    faults: Vec<(u32, u8, Counter, CounterFault)>,
}

#[derive(Default)]
pub struct CounterFaults {
    faults: Scoped<Key, CounterFault>,
    /// These count nothing themselves, and hold only what is injected.
    ports: BTreeMap<(DeviceId, u8), Counters>,
    is_unsaved: bool,
}

impl CounterFaults {
    /// `counted` is what the counter would show without a fault.
    pub fn set(
        &mut self,
        key: Key,
        scope: Scope,
        fault: Option<CounterFault>,
        counted: u64,
        now: Instant,
    ) {
        self.faults.set(key, scope, fault);
        self.is_unsaved |= scope == Scope::Permanent;
        self.apply(key, counted, now);
    }

    /// Ends a connection's faults, and returns the counters to which to [apply](Self::apply) that.
    pub fn end(&mut self, connection: ConnectionId) -> Vec<Key> {
        self.faults.end(connection)
    }

    pub fn apply(&mut self, key: Key, counted: u64, now: Instant) {
        let (device, port, counter) = key;
        let counters = self.ports.entry((device, port)).or_default();
        counters.inject(counter, self.faults.get(key), counted, now);
    }

    /// Gives each port's, for [`Counters::shown`].
    pub fn of(&self, device: DeviceId, ports: u8) -> Vec<Counters> {
        (1..=ports)
            .map(|port| self.ports.get(&(device, port)).cloned().unwrap_or_default())
            .collect()
    }

    pub fn forget_deleted(&mut self, exists: impl Fn(DeviceId) -> bool) {
        self.is_unsaved |= self.ports.keys().any(|(device, _)| !exists(*device));
        self.ports.retain(|(device, _), _| exists(*device));
        self.faults.retain(|(device, ..)| exists(device));
    }
}

impl Persistent for CounterFaults {
    fn log_file(&self) -> LogFile {
        LogFile { stays_open: false, ..LogFile::new("counters.jsonl") }
    }

    /// All counters start from zero in a new daemon, and so each fault starts again.
    fn restore(&mut self, log: &[u8], now: Instant) -> anyhow::Result<()> {
        check_version(log, VERSION)?;
        for (device, port, counter, fault) in serde_json::from_slice::<Snapshot>(log)?.faults {
            self.set((DeviceId(device), port, counter), Scope::Permanent, Some(fault), 0, now);
        }
        Ok(())
    }

    fn take_changes(&mut self) -> Changes {
        if std::mem::take(&mut self.is_unsaved) { Changes::Snapshot } else { Changes::None }
    }

    fn snapshot(&mut self) -> Option<Vec<u8>> {
        let saved = |((device, port, counter), fault): (Key, _)| (device.0, port, counter, fault);
        let faults: Vec<_> = self.faults.permanent().map(saved).collect();
        (!faults.is_empty()).then(|| json_line(&Snapshot { version: VERSION, faults }))
    }
}
