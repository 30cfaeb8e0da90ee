//! Automatic path migration.
//!
//! Every packet says in its MigReq bit whether its sender is Migrated. A QP in Rearm that gets one
//! without the bit learns that its peer has an alternate path too, and is Armed. An Armed QP that
//! gets one with the bit follows its peer.

use uhca_hal::{Arrival, Route};

use super::context::Pending;
use super::{MigState, QpContext, admission};
use crate::Event;

impl QpContext {
    fn alternate_route(&self) -> Option<Route> {
        let alt = self.attributes.alt_path?;
        let mut route = Route::new(self.alternate.as_ref()?.port.clone(), self.number);
        route.port.set_qp_faults(self.route.port.qp_faults().cloned());
        route.mtu = self.route.mtu;
        route.qp_type = self.route.qp_type;
        route.srqn = self.route.srqn;
        route.seat(alt.path, alt.pkey_index as u8);
        Some(route)
    }

    /// Makes the alternate path the primary one, if the QP is armed. Returns whether it was.
    #[cold]
    pub fn migrate(&mut self) -> bool {
        let alt = self.attributes.alt_path.filter(|_| self.attributes.mig_state == MigState::Armed);
        let Some((alt, route)) = alt.zip(self.alternate_route()) else { return false };
        log::info!("QP {}: migrates to port {}", self.number, route.port.number());
        self.route = route;
        self.attributes.path = alt.path;
        self.attributes.pkey_index = alt.pkey_index;
        self.attributes.timeout = alt.timeout;
        self.attributes.mig_state = MigState::Migrated;
        self.pending |= Pending::MIGRATED;
        self.raise(Event::PathMigrated);
        true
    }

    /// Acts on the MigReq bit of a packet for a QP that is not Migrated. Returns false if the packet
    /// is to be dropped, since it asks for a migration to another path than the alternate one.
    #[cold]
    pub(super) fn follow_peer(&mut self, arrival: &Arrival) -> bool {
        match (self.attributes.mig_state, arrival.header.migrated) {
            (MigState::Rearm, false) if self.admit(arrival).is_ok() => {
                self.attributes.mig_state = MigState::Armed;
                if let Some(replica) = &self.replica {
                    replica.arm();
                }
            }
            (MigState::Armed, true) if self.listens_to(arrival) && self.is_from_peer(arrival) => {
                let Some(route) = self.alternate_route() else { return true };
                if admission::is_on_route(&route, self.init.qp_type, arrival).is_ok() {
                    return self.migrate();
                }
                // Shared memory brings packets that a port which is down would never have seen.
                let has_arrived = route.port.is_active()
                    || admission::is_on_route(&self.route, self.init.qp_type, arrival).is_ok();
                if has_arrived {
                    self.refuse_migration();
                }
                return false;
            }
            _ => {}
        }
        true
    }

    fn refuse_migration(&mut self) {
        let Some(alternate) = &mut self.alternate else { return };
        if !std::mem::replace(&mut alternate.has_refused, true) {
            log::warn!("QP {}: its peer has not migrated to the alternate path", self.number);
            self.raise(Event::PathMigrationError);
        }
    }
}
