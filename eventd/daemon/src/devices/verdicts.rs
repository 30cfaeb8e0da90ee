//! Asking the drivers of adopted devices whether their ports are active.

use std::io;
use std::time::{Duration, Instant};

use uhca_control::device::{DeviceId, PortState};
use uhca_link::port::Port;

use super::Devices;
use crate::device::Device;

/// A driver tells only its own contexts when its mind changes.
const RECHECK: Duration = Duration::from_millis(100);
/// How often a question is put again at once, because the link changed meanwhile.
const ATTEMPTS: usize = 4;

impl Devices {
    /// Gets a verdict on each wanted port whose link is up.
    pub fn consult_drivers(&mut self, wanted: impl Fn(&Device, &Port) -> bool) {
        let mut unsettled = false;
        for id in self.adopted_ids(|_| true) {
            for number in 1..=self.all[&id].info.ports {
                if !wanted(&self.all[&id], self.port(id, number)) {
                    continue;
                }
                let mut outcomes = (0..ATTEMPTS).map(|_| self.consult(id, number));
                match outcomes.find(|outcome| !matches!(outcome, Ok(false))) {
                    Some(Ok(_)) => {}
                    // Usually the device is going, which a rescan finds out.
                    Some(Err(error)) => tracing::debug!("cannot ask about a port: {error}"),
                    None => unsettled = true,
                }
            }
        }
        if unsettled {
            self.scanner.recheck_at = Some(Instant::now());
        }
    }

    /// Does what is due for adopted devices.
    pub(super) fn expire_adopted(&mut self, now: Instant) {
        if self.scanner.rescan_at.is_some_and(|time| time <= now) {
            self.rescan();
        }
        if self.scanner.recheck_at.take_if(|time| *time <= now).is_some() {
            self.consult_drivers(|device, port| device.audience.len() > 0 || port.awaits_verdict());
        }
        if self.adopted().any(|(device, _)| device.audience.len() > 0) {
            self.scanner.recheck_at.get_or_insert(now + RECHECK);
        }
    }

    /// Tells whether the matter is settled.
    fn consult(&mut self, id: DeviceId, number: u8) -> io::Result<bool> {
        // Taken first: a change that is read with an answer below may be later than that answer.
        let before = self.port(id, number).link_epoch();
        if before.is_none() {
            return Ok(true);
        }
        let mut active = self.is_active(id, number)?;
        if self.port(id, number).agrees_with(active) {
            return Ok(true);
        }
        if !active {
            // The driver may not have heard yet that the link is up, or may have heard before the
            // daemon that it is down. A question about the link shows either.
            if self.fresh_epoch(id, number)? != before {
                return Ok(false);
            }
            active = self.is_active(id, number)?;
            if !active && self.fresh_epoch(id, number)? != before {
                return Ok(false);
            }
        }
        self.all.entry(id).and_modify(|device| device.set_verdict(number, active));
        self.after_change(id);
        Ok(true)
    }

    fn fresh_epoch(&mut self, id: DeviceId, number: u8) -> io::Result<Option<u64>> {
        self.ask_about(id)?;
        self.drain_links()?;
        // That may have brought news of a port whose turn is over.
        if self.adopted().any(|(device, _)| device.ports().iter().any(Port::awaits_verdict)) {
            self.scanner.recheck_at = Some(Instant::now());
        }
        Ok(self.port(id, number).link_epoch())
    }

    fn is_active(&self, id: DeviceId, number: u8) -> io::Result<bool> {
        let index = self.all[&id].kernel.as_ref().and_then(|kernel| kernel.index);
        let (rdma, index) = self.scanner.rdma.as_ref().zip(index).ok_or(io::ErrorKind::NotFound)?;
        Ok(rdma.port(index, number)?.state == PortState::ACTIVE)
    }

    fn port(&self, id: DeviceId, number: u8) -> &Port {
        &self.all[&id].ports()[usize::from(number - 1)]
    }
}
