//! The events that only the process itself can give, when no daemon has its ids.

use nix::errno::Errno;
use uhca_control::cm::{Action, CmEvent, CmEventKind as Kind, CmRequest, Handle, Transport};

use super::{Id, call};
use crate::datapath::Adapter;
use crate::fork::lock;

/// What the program waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Quiet,
    Resolving,
    Connecting,
    Connected,
    Disconnecting,
    /// It has had its last event.
    Over,
}

impl Phase {
    pub fn after_call(self, action: &Action, transport: Transport) -> Self {
        match (self, action) {
            (Self::Quiet, Action::ResolveAddress { .. }) => Self::Resolving,
            (Self::Quiet, Action::Connect(_)) => Self::Connecting,
            (Self::Quiet, Action::Accept(Some(_))) if transport != Transport::Ud => {
                Self::Connecting
            }
            (Self::Connecting | Self::Connected, Action::Reject { .. }) => Self::Quiet,
            (Self::Connected, Action::Disconnect) => Self::Disconnecting,
            _ => self,
        }
    }

    pub fn after_event(self, kind: Kind, transport: Transport) -> Self {
        match kind {
            Kind::AddressChange | Kind::RouteResolved => self,
            Kind::DeviceRemoval => Self::Over,
            Kind::ConnectResponse | Kind::Established if transport != Transport::Ud => {
                Self::Connected
            }
            _ => Self::Quiet,
        }
    }
}

impl Id {
    fn end_with(&mut self, handle: Handle, kind: Kind, status: i32) {
        if std::mem::replace(&mut self.phase, Phase::Over) != Phase::Over && self.uid != 0 {
            self.push((CmEvent::new(handle, kind, status), None));
        }
    }
}

/// The daemon has been away for too long: all that waits for it fails.
pub fn time_out(adapter: &Adapter) {
    let (mut ids, mut failed) = (lock(&adapter.cm), Vec::new());
    ids.is_forsaken = true;
    for (&handle, id) in &mut ids.all {
        let kind = match id.phase {
            Phase::Resolving => Kind::AddressError,
            Phase::Connecting => Kind::Unreachable,
            Phase::Disconnecting => Kind::Disconnected,
            Phase::Quiet | Phase::Connected | Phase::Over => continue,
        };
        id.end_with(handle, kind, -libc::ETIMEDOUT);
        failed.push(handle);
    }
    drop(ids);
    // So that a later daemon does not carry on with them.
    failed.into_iter().for_each(|it| _ = adapter.session.act_or_defer(it, Action::Destroy));
}

pub fn resume(adapter: &Adapter) {
    lock(&adapter.cm).is_forsaken = false;
}

/// The new daemon has not got the ids of the last. To the program, their device has gone.
pub fn bury_lost(adapter: &Adapter) {
    let mut ids = lock(&adapter.cm);
    (ids.last_serial, ids.is_forsaken) = (0, false);
    let handles: Vec<_> = ids.all.keys().copied().collect();
    drop(ids);
    for handle in handles {
        // It may have been made since.
        if call(adapter, CmRequest::On(handle, Action::Describe)) == Err(Errno::ENOENT)
            && let Some(id) = lock(&adapter.cm).all.get_mut(&handle)
        {
            id.end_with(handle, Kind::DeviceRemoval, 0);
        }
    }
}
