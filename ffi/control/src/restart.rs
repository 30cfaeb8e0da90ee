//! How a provider finds its place again in a daemon that has been restarted.

use borsh::{BorshDeserialize, BorshSerialize};
use zerocopy::IntoBytes;

use crate::event::EventKind;
use crate::message::{ContextId, Listen};
use uhca_pages::device::{Carrier, DeviceId, DevicePage, PortState, SubnetState};
use uhca_pages::directory::{Block, EndpointId};
use uhca_pages::speed::LinkSpeed;

/// One run of a daemon. A random number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Incarnation(pub u64);

/// Each gives [`Reply::Done`](crate::message::Reply::Done) unless it says otherwise.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum RestartRequest {
    /// Gives [`Reply::Incarnation`](crate::message::Reply::Incarnation). It is refused with ESTALE
    /// unless the daemon has taken over from `last`.
    Greet { last: Option<Incarnation> },
    /// The reply carries the device's page.
    Page { device: DeviceId },
    /// As `OpenContext`, with what the context has been told of each port. It gets the events that
    /// bring it up to date.
    ReopenContext { context: ContextId, device: DeviceId, reported: Vec<ReportedState> },
    /// Takes back a block that the endpoint had.
    ReclaimBlock { endpoint: EndpointId, block: Block },
    /// The reply carries a vault, which keeps all UDP sockets of that netdev and family open.
    KeepSockets(Listen),
    /// Carries a vault that the last daemon gave.
    ReturnSockets,
    /// Gives the owner of the connection's rdma_cm ids a random name, by which it gets them `again`.
    OwnIds { name: u64, again: bool },
    /// Says that the provider has replayed all of its state.
    Finish,
}

/// As much of a port's state as events stand for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct ReportedState {
    pub is_active: bool,
    pub carrier: Carrier,
    pub injected_speed: Option<LinkSpeed>,
    /// A hash of the state behind each of [`CHANGES`].
    digests: [u64; 4],
}

const CHANGES: [EventKind; 4] =
    [EventKind::LidChange, EventKind::SmChange, EventKind::PkeyChange, EventKind::GidChange];

impl ReportedState {
    pub fn of(page: DevicePage, port: u8) -> Self {
        let state = page.read(port);
        let SubnetState { lid, lmc, sm_lid, sm_sl, pkeys, .. } = state.subnet;
        let lids = [lid, lmc.into()];
        let manager = [sm_lid, sm_sl.into()];
        let parts = [lids.as_bytes(), manager.as_bytes(), pkeys.as_bytes(), state.gids.as_bytes()];
        Self {
            is_active: state.state == PortState::ACTIVE,
            carrier: page.carrier(port),
            injected_speed: page.injected_speed(port),
            digests: parts.map(digest),
        }
    }

    /// A pair of events for each of the whole `flaps`, and one event for each thing that differs.
    pub fn events_until(self, now: Self, flaps: u32) -> impl Iterator<Item = EventKind> + Clone {
        let changed = (0..CHANGES.len()).filter(move |&it| self.digests[it] != now.digests[it]);
        let turns = 2 * flaps + u32::from(self.is_active != now.is_active);
        let port = move |turn: u32| match turn.is_multiple_of(2) == self.is_active {
            true => EventKind::PortErr,
            false => EventKind::PortActive,
        };
        (0..turns).map(port).chain(changed.map(|it| CHANGES[it]))
    }
}

/// FNV-1a, which unlike the standard hashers is the same in every build.
fn digest(bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}
