//! The control path of a QP: what it takes of the driver, and then of the engine.

use std::collections::hash_map::Entry;
use std::sync::{Arc, MutexGuard};

use nix::errno::Errno;
use uhca_engine::qp::{Capacity, Change, InitAttributes, Mask, Qp, State};
use uhca_engine::{Engine, Error};
use uhca_hal::{Destination, Port, QpFaults};
use uhca_pages::device::DevicePort;
use uhca_pages::shared::Page;
use uhca_wire::{Gid, QpType, Qpn};

use super::adapter::{Adapter, Claims};
use super::shard::Shard;
use crate::process::fork::lock;

#[derive(Debug, thiserror::Error)]
pub enum QpError {
    #[error(transparent)]
    Engine(#[from] Error),
    /// The driver or the system has failed, and its reason has been logged.
    #[error(transparent)]
    Os(#[from] Errno),
}

#[derive(Clone, Copy)]
pub struct QpHandle {
    pub number: Qpn,
    pub shard: &'static Shard,
    adapter: &'static Adapter,
    /// An XRC receive QP is its domain's, and this stands only for a replica.
    pub is_replica: bool,
}

impl QpHandle {
    /// Makes a QP in one of the shards in `preferred`, if there is any. `port` is any port of the
    /// device behind `page`.
    pub fn create(
        adapter: &'static Adapter,
        preferred: u32,
        init: InitAttributes,
        port: DevicePort,
        page: &Arc<Page>,
    ) -> Result<(Self, Capacity), QpError> {
        let shard = adapter.choose_shard(preferred)?;
        let port = shard.with(|endpoint| endpoint.port(port, page))??;
        let Claims { queue, qpns, .. } = &mut *lock(adapter.claims(shard)?);
        let number = qpns.take(|| adapter.driver.claim_qpns(*queue))?;
        let made = shard.with(|endpoint| {
            endpoint.engine.create_qp(number, init, port).map(|qp| qp.init().capacity)
        })?;
        let capacity = made.inspect_err(|_| qpns.give_back(number))?;
        Ok((Self { number, shard, adapter, is_replica: false }, capacity))
    }

    pub(super) fn of_replica(
        adapter: &'static Adapter,
        shard: &'static Shard,
        number: Qpn,
    ) -> Self {
        Self { number, shard, adapter, is_replica: true }
    }

    fn claims(&self) -> Result<MutexGuard<'static, Claims>, Errno> {
        self.adapter.claims(self.shard).map(lock)
    }

    fn with_engine<T>(
        &self,
        action: impl FnOnce(&mut Engine) -> Result<T, Error>,
    ) -> Result<T, QpError> {
        Ok(self.shard.with(|endpoint| action(&mut endpoint.engine))??)
    }

    pub fn port(&self) -> Result<Port, QpError> {
        self.with_engine(|engine| Ok(engine.qp(self.number)?.port().clone()))
    }

    /// Gives another port of the QP's device, for a [`Change`].
    pub fn other_port(&self, id: DevicePort, page: &Arc<Page>) -> Result<Port, Errno> {
        self.shard.with(|endpoint| endpoint.port(id, page))?
    }

    pub fn modify(&self, change: Change) -> Result<(), QpError> {
        let driver = &self.adapter.driver;
        let mut claims = self.claims()?;
        let (qp_type, destination, old_port, groups) = self.with_engine(|engine| {
            let qp = engine.qp(self.number)?;
            let qp_type = qp.init().qp_type;
            let may_move = qp_type == QpType::Ud && change.port.is_some();
            let groups =
                if may_move { engine.groups_of(self.number).collect() } else { Vec::new() };
            Ok((qp_type, qp.attributes().destination, qp.port().clone(), groups))
        })?;
        let port = change.port.clone().unwrap_or(old_port);
        let state = change.mask.contains(Mask::STATE).then_some(change.to.state);
        let is_named = change.mask.contains(Mask::DEST_QPN);
        let qpn = if is_named { change.to.destination } else { destination };
        // The peer may be the first to use the alternate path, so the queue listens there from now on.
        if let Some((alt, alt_port)) = change.to.alt_path.as_ref().zip(change.alt_port.as_ref()) {
            let to = Destination::Connected { path: &alt.path, qpn };
            driver.resolve_route(claims.queue, alt_port, to)?;
        }
        if change.mask.contains(Mask::AV) {
            let to = Destination::Connected { path: &change.to.path, qpn };
            driver.resolve_route(claims.queue, &port, to)?;
        } else if qp_type == QpType::Ud && state == Some(State::Rtr) {
            driver.resolve_route(claims.queue, &port, Destination::Any)?;
        }
        if matches!(state, Some(State::Reset | State::Error)) {
            driver.drain(claims.queue);
        }
        // The QP's groups move with it to another port.
        let joined = groups.iter().try_for_each(|&group| self.join(&mut claims, &port, group));
        let outcome = joined.map_err(QpError::from).and_then(|()| {
            Ok(self.shard.with(|endpoint| {
                if state.is_some_and(|state| state != State::Rts) {
                    endpoint.catch_up_for(self.number);
                }
                endpoint.engine.modify_qp(self.number, change)
            })??)
        });
        for group in groups {
            self.leave_unused(&mut claims, group);
        }
        outcome
    }

    /// Gives `None` if the QP has been destroyed.
    pub fn inspect<T>(&self, look: impl FnOnce(&Qp) -> T) -> Option<T> {
        self.shard.endpoint().ok()?.engine.qp(self.number).ok().map(look)
    }

    /// Fails the QP as a fault in the adapter would.
    pub fn inject_error(&self) {
        let _ = self.shard.with(|endpoint| {
            endpoint.catch_up_for(self.number);
            endpoint.engine.inject_error(self.number)
        });
    }

    /// Replaces the faults of the QP's packets.
    pub fn change_faults(
        &self,
        change: impl FnOnce(Option<&Arc<QpFaults>>) -> Option<Arc<QpFaults>>,
    ) {
        let _ = self.with_engine(|engine| {
            let faults = change(engine.qp(self.number)?.port().qp_faults());
            engine.set_faults(self.number, faults);
            Ok(())
        });
    }

    pub fn destroy(&self) -> Result<(), QpError> {
        let mut claims = self.claims()?;
        self.adapter.driver.drain(claims.queue);
        self.shard.with(|endpoint| {
            endpoint.catch_up_for(self.number);
            let destroyed = endpoint.engine.destroy_qp(self.number);
            destroyed.map(|()| endpoint.pipeline.release_delayed(self.number))
        })??;
        claims.qpns.give_back(self.number);
        Ok(())
    }

    pub fn attach(&self, group: Gid) -> Result<(), QpError> {
        let mut claims = self.claims()?;
        self.with_engine(|engine| engine.attach(self.number, group))?;
        if let Err(errno) = self.join(&mut claims, &self.port()?, group) {
            self.with_engine(|engine| engine.detach(self.number, group))?;
            return Err(errno.into());
        }
        Ok(())
    }

    pub fn detach(&self, group: Gid) -> Result<(), QpError> {
        let mut claims = self.claims()?;
        self.with_engine(|engine| engine.detach(self.number, group))?;
        self.leave_unused(&mut claims, group);
        Ok(())
    }

    pub fn detach_all(&self) -> Result<(), QpError> {
        let groups: Vec<_> = self.with_engine(|it| Ok(it.groups_of(self.number).collect()))?;
        groups.into_iter().try_for_each(|group| self.detach(group))
    }

    fn join(&self, claims: &mut Claims, port: &Port, group: Gid) -> Result<(), Errno> {
        if !claims.groups.get(&group).is_some_and(|ports| ports.contains_key(&port.id())) {
            self.adapter.driver.join_group(claims.queue, port, group)?;
            claims.groups.entry(group).or_default().insert(port.id(), port.clone());
        }
        Ok(())
    }

    /// Leaves the group on each port that has no attached QP.
    fn leave_unused(&self, claims: &mut Claims, group: Gid) {
        let Entry::Occupied(mut ports) = claims.groups.entry(group) else { return };
        let used = self.with_engine(|engine| {
            engine.members(&group).iter().map(|&qp| Ok(engine.qp(qp)?.port().id())).collect()
        });
        let used: Vec<DevicePort> = used.unwrap_or_default();
        for (_, port) in ports.get_mut().extract_if(|id, _| !used.contains(id)) {
            self.adapter.driver.leave_group(claims.queue, &port, group);
        }
        if ports.get().is_empty() {
            ports.remove();
        }
    }
}
