//! The speeds that `uhca inject speed` has ports report.

use nix::errno::Errno;
use uhca_control::admin::Cause;
use uhca_control::event::EventKind;
use uhca_link::port::Event;
use uhca_pages::speed::LinkSpeed;

use super::Device;
use crate::peer::Scope;
use crate::refusal::{Refusal, Result};

impl Device {
    /// A permanent speed replaces all others of the port. A connection's replaces only its own.
    pub fn set_speed(&mut self, number: u8, scope: Scope, speed: Option<LinkSpeed>) -> Result<()> {
        self.check_own("its speed is its driver's to report")?;
        self.check_port(number)?;
        if speed.is_some_and(|speed| !speed.is_in_range()) {
            return Err(Refusal::new(Errno::EINVAL, "the speed is out of range"));
        }
        let is_replaced = |other| scope == Scope::Permanent || scope == other;
        self.speeds.retain(|&(port, other, _)| port != number || !is_replaced(other));
        self.speeds.extend(speed.map(|speed| (number, scope, speed)));
        let before = self.page().speed(number);
        let last = self.speeds.iter().rfind(|(port, ..)| *port == number);
        self.page().set_injected_speed(number, last.map(|(.., speed)| *speed));
        if self.page().speed(number) != before {
            let event = Event { kind: EventKind::DeviceSpeedChange, cause: Cause::Injected };
            self.send_events(0, 0, &[event]);
        }
        Ok(())
    }

    pub fn permanent_speed(&self, number: u8) -> Option<LinkSpeed> {
        let found = self.speeds.iter().find(|it| it.0 == number && it.1 == Scope::Permanent);
        found.map(|(.., speed)| *speed)
    }

    /// Says whether the scope had any.
    pub(super) fn end_speeds(&mut self, ended: Scope) -> bool {
        let ports: Vec<_> = self.speeds.iter().filter(|it| it.1 == ended).map(|it| it.0).collect();
        for &number in &ports {
            let _ = self.set_speed(number, ended, None);
        }
        !ports.is_empty()
    }
}
