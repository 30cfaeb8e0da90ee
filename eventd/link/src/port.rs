//! The state of a port that follows a netdev. No I/O: changes go in, events come out.

mod driven;
mod gids;
mod hardware;

use std::time::{Duration, Instant};

use uhca_control::admin::Cause;
use uhca_control::event::EventKind;
use uhca_control::gid_order::GidOrder;
use uhca_pages::device::{Carrier, PortState};

use crate::flaps::Flaps;
use crate::netdev::{Change, Netdev};
pub use driven::DeviceLink;
pub use gids::GidMove;
use gids::NO_GID;
use hardware::DriverState;

/// The most that surrounds a payload: IPv6, UDP, BTH, XRCETH, AtomicETH and ICRC. The kernel
/// counts the same, so both arrive at one MTU for one link.
const ROCE_HEADERS: u32 = 40 + 8 + 12 + 4 + 28 + 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Event {
    pub kind: EventKind,
    pub cause: Cause,
}

#[derive(Debug)]
pub struct Port {
    /// The netdev as last seen. Once it is gone only its name is left, with index 0.
    netdev: Netdev,
    flaps: Flaps,
    gid_order: GidOrder,
    held: bool,
    hold_down: Duration,
    /// When the link came back and why, while the port waits out its hold-down time.
    returned: Option<(Instant, Cause)>,
    /// Only a port of a kernel device has a driver.
    driver_state: Option<DriverState>,
    state: PortState,
}

impl Port {
    pub fn new(netdev: &Netdev) -> Self {
        Self::with_driver_state(netdev, None)
    }

    pub fn with_gid_order(netdev: &Netdev, gid_order: GidOrder) -> Self {
        let mut port = Self { gid_order, ..Self::new(netdev) };
        port.keep_gid_indexes(std::iter::empty());
        port
    }

    pub fn gid_order(&self) -> GidOrder {
        self.gid_order
    }

    fn with_driver_state(netdev: &Netdev, driver_state: Option<DriverState>) -> Self {
        let mut port = Self {
            netdev: netdev.clone(),
            flaps: Flaps::default(),
            gid_order: GidOrder::default(),
            held: false,
            hold_down: Duration::ZERO,
            returned: None,
            driver_state,
            state: PortState::default(),
        };
        port.update_state(Cause::Admin);
        port
    }

    pub fn state(&self) -> &PortState {
        &self.state
    }

    /// The name of the netdev that the port follows, or waits for.
    pub fn netdev_name(&self) -> &str {
        &self.netdev.name
    }

    /// Returns a value that differs after the netdev's hardware address has changed, or a bond has failed over.
    pub fn hardware(&self) -> (Vec<u8>, u32) {
        (self.netdev.mac.clone(), self.netdev.failovers)
    }

    pub fn shares_ipv4_subnet(&self, other: &Self) -> bool {
        let theirs: Vec<_> = other.netdev.ipv4_subnets().collect();
        self.netdev.ipv4_subnets().any(|subnet| theirs.contains(&subnet))
    }

    pub fn is_held(&self) -> bool {
        self.held
    }

    pub fn carrier(&self) -> Carrier {
        let Netdev { ifindex, admin_up, lower_up, carrier_ups, carrier_downs, .. } = self.netdev;
        let ifindex = if admin_up { ifindex } else { 0 };
        Carrier { ifindex, is_on: lower_up, ups: carrier_ups, downs: carrier_downs }
    }

    /// The whole flaps that the port would have shown since its carrier was `then`, beyond the
    /// difference between its state then and now.
    pub fn flaps_since(&self, then: Carrier, was_active: bool) -> u32 {
        if then.ifindex != self.netdev.ifindex || then.is_on != was_active || self.held {
            return 0;
        }
        let old = Netdev {
            admin_up: true,
            lower_up: then.is_on,
            carrier_ups: then.ups,
            carrier_downs: then.downs,
            ..Netdev::default()
        };
        let flaps = Flaps::default().between(&old, &self.netdev);
        // A hold-down time makes one outage of them all.
        let most = u32::from(was_active && self.netdev.lower_up);
        if self.hold_down.is_zero() { flaps } else { flaps.min(most) }
    }

    /// The slots of the GID table that are in use.
    pub fn gids(&self) -> impl Iterator<Item = (u16, [u8; 16])> {
        (0..).zip(self.state.gids).filter(|(_, gid)| *gid != NO_GID)
    }

    /// Puts the GIDs that it still has back where an earlier daemon had them.
    pub fn keep_gid_indexes(&mut self, earlier: impl Iterator<Item = (u16, [u8; 16])>) {
        self.state.gids.fill(NO_GID);
        for (index, gid) in earlier {
            if let Some(slot) = self.state.gids.get_mut(usize::from(index)) {
                *slot = gid;
            }
        }
        self.update_gids();
    }

    /// Moves the GID at `from` to `to`, or to the lowest free slot, or says why it cannot.
    pub fn move_gid(&mut self, from: u8, to: Option<u8>) -> Result<GidMove, String> {
        let planned = GidMove::plan(&self.state.gids, self.gid_order, from, to)?;
        planned.apply(&mut self.state.gids);
        Ok(planned)
    }

    /// Says whether the GID could go back.
    pub fn undo_gid_move(&mut self, done: GidMove) -> bool {
        done.undo(&mut self.state.gids)
    }

    /// Takes in news of any netdev. Gives the events, or `None` if it concerns another port.
    pub fn observe(&mut self, change: Change, now: Instant) -> Option<Vec<Event>> {
        let old = &self.netdev;
        let waits_by_name = old.ifindex == 0 && self.driver_state.is_none();
        let (netdev, cause) = match change {
            Change::Present(new) if new.ifindex == old.ifindex => {
                let admin = new.admin_up != old.admin_up;
                (new.clone(), if admin { Cause::Admin } else { Cause::Carrier })
            }
            Change::Present(new) if waits_by_name && new.name == old.name => {
                (new.clone(), Cause::Removed)
            }
            Change::Gone(ifindex) if ifindex == old.ifindex => {
                (old.after_removal(), Cause::Removed)
            }
            _ => return None,
        };
        let hidden = if cause == Cause::Removed {
            self.flaps = Flaps::default();
            0
        } else {
            self.flaps.between(old, &netdev)
        };
        let mut events = Vec::new();
        for _ in 0..2 * hidden {
            let flipped = Netdev { lower_up: !self.netdev.lower_up, ..self.netdev.clone() };
            events.extend(self.follow(flipped, Cause::Carrier, now));
        }
        events.extend(self.follow(netdev, cause, now));
        Some(events)
    }

    fn follow(&mut self, netdev: Netdev, cause: Cause, now: Instant) -> Vec<Event> {
        let mut events = Vec::new();
        if netdev.lower_up != self.netdev.lower_up {
            events = self.before_link_change(cause);
            self.returned = (netdev.lower_up && !self.hold_down.is_zero()).then_some((now, cause));
        }
        if netdev.watcher_lags != self.netdev.watcher_lags
            && let Some(driver) = &mut self.driver_state
        {
            driver.next_epoch();
        }
        self.netdev = netdev;
        events.extend(self.update_state(cause));
        events
    }

    pub fn hold_down(&self) -> Duration {
        self.hold_down
    }

    /// Sets how long a link that comes back must stay up before the port follows it.
    pub fn set_hold_down(&mut self, time: Duration) {
        self.hold_down = time;
    }

    /// When [`Self::expire`] is due.
    pub fn deadline(&self) -> Option<Instant> {
        self.returned.map(|(time, _)| time + self.hold_down)
    }

    pub fn expire(&mut self, now: Instant) -> Vec<Event> {
        let waited = self.returned.take_if(|(time, _)| *time + self.hold_down <= now);
        waited.map(|(_, cause)| self.update_state(cause)).unwrap_or_default()
    }

    pub fn set_held(&mut self, held: bool) -> Vec<Event> {
        self.held = held;
        self.update_state(Cause::Held)
    }

    /// Derives the state afresh. Events come only from differences, so none is ever doubled.
    fn update_state(&mut self, cause: Cause) -> Vec<Event> {
        let Netdev { ifindex, mtu, admin_up, lower_up, .. } = self.netdev;
        let allowed = self.returned.is_none()
            && self.driver_state.as_ref().is_none_or(DriverState::allows_active);
        let (state, phys_state) = match (self.held, lower_up && allowed, admin_up) {
            (false, true, _) => (PortState::ACTIVE, PortState::LINK_UP),
            (false, false, true) => (PortState::DOWN, PortState::POLLING),
            _ => (PortState::DOWN, PortState::DISABLED),
        };
        let mut events = Vec::new();
        if state != self.state.state {
            let active = state == PortState::ACTIVE;
            let kind = if active { EventKind::PortActive } else { EventKind::PortErr };
            events.push(Event { kind, cause });
        }
        if self.driver_state.is_none() && self.update_gids() {
            let cause = if cause == Cause::Removed { cause } else { Cause::Address };
            events.push(Event { kind: EventKind::GidChange, cause });
        }
        let active_mtu = active_mtu(mtu);
        self.state = PortState { ifindex, state, phys_state, active_mtu, ..self.state };
        events
    }

    fn update_gids(&mut self) -> bool {
        gids::update(&mut self.state.gids, &self.netdev, self.gid_order)
    }
}

/// The largest `enum ibv_mtu` whose packets fit, or else the smallest that there is.
fn active_mtu(netdev_mtu: u32) -> u8 {
    (1..=5).rfind(|code| (128 << code) + ROCE_HEADERS <= netdev_mtu).unwrap_or(1)
}

#[cfg(test)]
mod tests;
