//! One `rdma_cm_id`.

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_control::cm::{Address, Handle, Route, Transport};
use uhca_pages::device::DeviceId;
use uhca_wire::mad::sa::ServiceRecord;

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
    /// The subnet administrator is being asked for ServiceRecords.
    ServiceQuery,
    /// The first of those is the destination, unless the program resolves another.
    ServiceResolved,
    /// The subnet administrator is being asked for the path.
    RouteQuery,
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

/// An id's membership in a multicast group of InfiniBand.
#[derive(Debug, Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Group {
    pub(crate) membership: u32,
    pub(crate) device: DeviceId,
    pub(crate) port: u8,
    pub(crate) port_gid: [u8; 16],
    pub(crate) mgid: [u8; 16],
    pub(crate) join_state: u8,
    pub(crate) has_joined: bool,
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
    /// The alternate path of the peer's REQ.
    pub alternate: Option<Route>,
    /// The partition that an `AF_IB` id asks for until it has a path. Its port need not be in it.
    pub pkey: Option<u16>,
    pub services: Vec<[u8; ServiceRecord::LEN]>,
    pub groups: Vec<Group>,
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
            alternate: None,
            pkey: None,
            services: Vec::new(),
            groups: Vec::new(),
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

    /// The service id of the id's own address. `AF_IB` may choose another port space than the id's.
    pub fn service_id(&self) -> Option<u64> {
        self.source.map(|source| source.service_id(self.port_space))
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
