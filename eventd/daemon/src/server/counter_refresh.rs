//! Keeps the counters in the stand-in for /sys current.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_control::fabric::NodeFault;
use uhca_control::port_counters::CounterFault;
use uhca_pages::device::DeviceId;
use uhca_subnet::counters::Counters;

use crate::counter_faults::{CounterFaults, Key};
use crate::counters::Totals;
use crate::devices::{Devices, counted_by_device};
use crate::endpoints::Endpoints;
use crate::fabric::FabricService;
use crate::peer::{ConnectionId, Scope};
use crate::refusal::{Refusal, Result};

/// An open file may need two updates, and both are to fall within a second.
const INTERVAL: Duration = Duration::from_millis(400);

/// The services that count, and the one that has the files.
pub struct CounterSources<'a> {
    pub devices: &'a mut Devices,
    pub endpoints: &'a Endpoints,
    pub fabric: &'a mut FabricService,
    pub faults: &'a mut CounterFaults,
}

impl CounterSources<'_> {
    /// Writes all counters if that is `due`, and gives the next time. This serves readers that the
    /// daemon does not hear of: those that keep a file open, and those that read the runtime
    /// directory. Call it whenever the daemon has been awake, since it may then have counted something.
    pub fn write_if_due(&mut self, due: Option<Instant>, now: Instant) -> Option<Instant> {
        match due {
            None => Some(now + INTERVAL),
            Some(time) if now < time => due,
            Some(_) => {
                let some_rise = self.write_all();
                // Endpoints count without waking the daemon.
                let may_change =
                    some_rise || !self.endpoints.is_empty() || self.devices.files().counters_lag();
                may_change.then_some(now + INTERVAL)
            }
        }
    }

    /// Writes a device's counters for someone who is about to read them. A `user` who is not
    /// trusted gets a directory with its own in them, and that is returned.
    pub fn write(&mut self, device: DeviceId, user: Option<u32>) -> Result<Option<String>> {
        if let Some(subnet) = self.fabric.subnet_with_device(device) {
            subnet.account_flows();
        }
        let agent = self.agent_counters(device);
        self.devices.write_counters(device, &self.totals(Some(device), None), &agent);
        let Some(user) = user else { return Ok(None) };
        let totals = self.totals(Some(device), Some(user));
        self.devices.write_users_counters((user, device), &totals, &agent).map(Some)
    }

    /// Sets or ends the fault of a counter of a device.
    pub fn set_fault(
        &mut self,
        key: Key,
        scope: Scope,
        fault: Option<CounterFault>,
        now: Instant,
    ) -> Result<()> {
        let (device, port, counter) = key;
        let info = &self.devices.require_own(device)?.info;
        let name = &info.name;
        if !(1..=info.ports).contains(&port) {
            let reason = format!("{name} has no port {port}; `uhca link show` lists its ports");
            return Err(Refusal::new(Errno::EINVAL, reason));
        }
        if let Some(subnet) = self.fabric.subnet_with_device(device)
            && let Some(node) = subnet.hcas.node_of(device)
        {
            subnet.set_fault(node, NodeFault::Counter { port, counter, fault }, scope, now)?;
        } else if counter.is_on_ethernet() {
            self.faults.set(key, scope, fault, self.counted(key), now);
        } else {
            let reason = format!(
                "{name} is on Ethernet, and only InfiniBand ports have {}",
                counter.field()
            );
            return Err(Refusal::new(Errno::EINVAL, reason));
        }
        self.write(device, None).map(drop)
    }

    /// Ends the faults that a connection has set on Ethernet ports.
    pub fn release_connection(&mut self, id: ConnectionId, now: Instant) {
        for key in self.faults.end(id) {
            self.faults.apply(key, self.counted(key), now);
        }
    }

    fn counted(&self, (device, port, counter): Key) -> u64 {
        let totals = self.totals(Some(device), None);
        self.devices.get(device).map_or(0, |it| counted_by_device(it, &totals, port, counter))
    }

    /// Says whether a fault has some of them rise.
    fn write_all(&mut self) -> bool {
        self.fabric.subnets().for_each(|subnet| subnet.account_flows());
        let totals = self.totals(None, None);
        let mut agents = BTreeMap::new();
        for device in Vec::from_iter(self.devices.own().map(|device| device.info.id)) {
            let agent = self.agent_counters(device);
            self.devices.write_counters(device, &totals, &agent);
            agents.insert(device, agent);
        }
        let mut of_users = BTreeMap::new();
        for (user, device) in self.devices.files().readers() {
            let totals = of_users.entry(user).or_insert_with(|| self.totals(None, Some(user)));
            let agent = agents.get(&device).map_or(&[][..], Vec::as_slice);
            // The user's next look-up gets the refusal.
            let _ = self.devices.write_users_counters((user, device), totals, agent);
        }
        agents.values().flatten().any(Counters::rise)
    }

    fn totals(&self, device: Option<DeviceId>, reader: Option<u32>) -> Totals {
        self.endpoints.totals(device, |user| user.is_none() || user == reader)
    }

    fn agent_counters(&mut self, device: DeviceId) -> Vec<Counters> {
        match self.fabric.subnet_with_device(device) {
            Some(subnet) => subnet.agent_counters(device),
            None => self.faults.of(device, self.devices.get(device).map_or(0, |it| it.info.ports)),
        }
    }
}
