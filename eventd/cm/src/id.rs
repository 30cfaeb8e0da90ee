//! One `rdma_cm_id`.

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_control::cm::{Address, Handle, Route, Transport};
use uhca_pages::device::DeviceId;

/// The process that an id belongs to.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub struct Owner(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) enum IdState {
    Idle,
    Bound,
    Resolving,
    AddressResolved,
    RouteResolved,
    /// `unread` counts the requests that the program has yet to take.
    Listening {
        backlog: u32,
        unread: u32,
    },
    /// The id has, or had, the IB CM id with this communication id.
    Connecting(u32),
    Removed,
}

#[derive(Debug, Clone, BorshSerialize, BorshDeserialize)]
pub(crate) struct Id {
    pub owner: Owner,
    pub port_space: u16,
    pub transport: Transport,
    pub devices: Vec<DeviceId>,
    pub state: IdState,
    pub source: Option<Address>,
    pub destination: Option<Address>,
    pub route: Option<Route>,
    /// The listener in whose backlog the id waits.
    pub unread_by: Option<Handle>,
    pub is_for_request: bool,
    pub reuses_address: bool,
    afonly: Option<bool>,
    pub traffic_class: u8,
    pub ack_timeout: Option<u8>,
}

impl Id {
    pub fn new(
        owner: Owner,
        port_space: u16,
        transport: Transport,
        devices: Vec<DeviceId>,
    ) -> Self {
        Self {
            owner,
            port_space,
            transport,
            devices,
            state: IdState::Idle,
            source: None,
            destination: None,
            route: None,
            unread_by: None,
            is_for_request: false,
            reuses_address: false,
            afonly: None,
            traffic_class: 0,
            ack_timeout: None,
        }
    }

    /// Whether a wildcard at `address` leaves the other family out. IPv6's takes both by default.
    pub fn is_afonly(&self, address: Address) -> bool {
        self.afonly.unwrap_or(address.ip.is_ipv4())
    }

    pub fn set_afonly(&mut self, one: bool) {
        self.afonly = Some(one);
    }

    /// The route, with this id's options.
    pub fn route_with_options(&self) -> Option<Route> {
        self.route.map(|route| Route {
            ack_timeout: self.ack_timeout.unwrap_or(route.ack_timeout),
            ..route
        })
    }
}
