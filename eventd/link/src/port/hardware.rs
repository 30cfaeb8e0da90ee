//! Ports of the kernel's devices, whose driver has a say beside the netdev.
//!
//! The link alone takes such a port down. It comes up only once the driver agrees.

use std::time::Instant;

use uhca_control::admin::Cause;

use super::{Event, Port};
use crate::flaps::Flaps;
use crate::netdev::Netdev;

/// What the driver says of a port.
#[derive(Debug, Default)]
pub(super) struct DriverState {
    /// The driver's last answer while the link was up.
    up: bool,
    /// Why the link came up, if the driver has not answered since.
    pending: Option<Cause>,
    /// The driver has said "down" before it could know that the link is up, and is to be asked once it can.
    postponed: bool,
    epoch: u64,
}

impl DriverState {
    pub(super) fn allows_active(&self) -> bool {
        self.up && self.pending.is_none()
    }

    /// The link has changed, or what the driver knows of it.
    pub(super) fn next_epoch(&mut self) {
        self.epoch += 1;
        self.postponed = false;
    }
}

impl Port {
    /// A port of a kernel device, which its driver now reports as active or not. It has no GIDs,
    /// since that table is the kernel's.
    pub fn adopted(netdev: &Netdev, active: bool) -> Self {
        // Until it knows of a link, the driver's "down" says nothing about the hardware.
        let pending = (!active && netdev.watcher_lags).then_some(Cause::Carrier);
        let up = active || !netdev.lower_up || netdev.watcher_lags;
        Self::with_driver_state(netdev, Some(DriverState { up, pending, ..DriverState::default() }))
    }

    /// Moves the port to another netdev, or takes it down for want of one or of its device.
    pub fn rebind(&mut self, netdev: Option<&Netdev>, now: Instant) -> Vec<Event> {
        if netdev.map_or(0, |it| it.ifindex) == self.netdev.ifindex {
            return Vec::new();
        }
        self.flaps = Flaps::default();
        let netdev = netdev.cloned().unwrap_or_else(|| self.netdev.after_removal());
        self.follow(netdev, Cause::Removed, now)
    }

    /// Whether the link has come up and the port waits for [`Self::set_driver_state`].
    pub fn awaits_driver(&self) -> bool {
        self.driver_state.as_ref().is_some_and(|it| it.pending.is_some() && !it.postponed)
    }

    /// Whether the driver's answer `active` would change nothing.
    pub fn agrees_with(&self, active: bool) -> bool {
        self.driver_state.as_ref().is_none_or(|it| it.pending.is_none() && it.up == active)
    }

    /// While the link is up, a number that stays the same for as long as the link does, and what
    /// the kernel has told the driver of it.
    pub fn link_epoch(&self) -> Option<u64> {
        self.driver_state.as_ref().filter(|_| self.netdev.lower_up).map(|it| it.epoch)
    }

    /// Takes in the driver's answer. Give a "down" only if [`Self::link_epoch`] was the same before
    /// and after the question, since otherwise it may be a mere echo of the link.
    pub fn set_driver_state(&mut self, active: bool) -> Vec<Event> {
        let Some(driver_state) = self.driver_state.as_mut().filter(|_| self.netdev.lower_up) else {
            return Vec::new();
        };
        if !active && self.netdev.watcher_lags && driver_state.pending.is_some() {
            driver_state.postponed = true;
            return Vec::new();
        }
        driver_state.up = active;
        let cause = driver_state.pending.take().unwrap_or(Cause::Hardware);
        self.update_state(cause)
    }

    /// The link is about to come or go. If it goes before the driver could be asked, the driver's
    /// last answer stands in, so that a quick flap counts on sound hardware and on no other.
    pub(super) fn before_link_change(&mut self, cause: Cause) -> Vec<Event> {
        let Some(driver_state) = &mut self.driver_state else { return Vec::new() };
        driver_state.next_epoch();
        let coming_up = (!self.netdev.lower_up).then_some(cause);
        match std::mem::replace(&mut driver_state.pending, coming_up) {
            Some(unanswered) if cause != Cause::Removed => self.update_state(unanswered),
            _ => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests;
