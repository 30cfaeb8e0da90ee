//! Finding the path to an id's peer, and the services that the subnet administrator knows.

use uhca_control::cm::{Address, CmEvent, CmEventKind as Kind, Handle, IbAddress, Route};
use uhca_pages::device::DevicePort;
use uhca_wire::mad::sa::{self, PathRecord, ServiceRecord};
use uhca_wire::mad::{Mad, method};
use uhca_wire::{Gid, Mtu};

use crate::id::{Id, IdState};
use crate::network::with_qos_of;
use crate::question::{Question, TIMEOUT_MILLIS};
use crate::{Error, Manager, Output, require};

/// The service id, DGID, SGID, traffic class, Reversible, NumbPath and P_Key.
const PATH_MASK: u64 = 0x3c0f;
const SERVICE_ID_MASK: u64 = 1;
const SERVICE_NAME_MASK: u64 = 1 << 6;
/// An id keeps so many ServiceRecords, which fit one message to its program.
const MAX_SERVICES: usize = 256;

const UNRESOLVED: Error = Error(libc::EINVAL, "the address has not been resolved");
const NO_NETDEV: Error = Error(libc::ENODEV, "an AF_IB address has no route on Ethernet");

/// Gives the route with which the id asks for a path.
fn resolved_route(id: &Id, takes_service: bool) -> Result<Route, Error> {
    let is_resolved = id.state == IdState::AddressResolved
        || takes_service && id.state == IdState::ServiceResolved;
    let route = id.route.filter(|_| is_resolved).ok_or(UNRESOLVED)?;
    // Linux takes the netdev from an IP address, and so has none.
    if route.subnet.is_none() && id.pkey.is_some() { Err(NO_NETDEV) } else { Ok(route) }
}

impl Manager {
    pub(crate) fn resolve_route(
        &mut self,
        handle: Handle,
        timeout_millis: u32,
    ) -> Result<(), Error> {
        require(timeout_millis != 0, "the timeout is 0")?;
        let id = &self.ids[&handle];
        let route = resolved_route(id, true)?;
        if let Some(pkey) = id.pkey {
            let flow_info = id.source.and_then(|it| it.ib).map_or(0, |it| it.flow_info);
            let wanted = PathRecord {
                service_id: id.destination.map_or(0, |it| it.service_id(id.port_space)),
                dgid: Gid(route.dgid),
                sgid: Gid(route.sgid),
                traffic_class: (flow_info >> 20) as u8,
                pkey,
                ..PathRecord::default()
            };
            let mad = sa::request(method::GET, sa::PATH_RECORD, PATH_MASK, &wanted.emit());
            self.id(handle).state = IdState::RouteQuery;
            self.ask_sa(Question::Path(handle), &route, mad, timeout_millis);
            return Ok(());
        }
        // The look-up of an IP address has found the path already.
        let port = self.network.port(&route).filter(|_| route.subnet.is_none());
        let mtu = port.map_or(route.mtu, |port| port.mtu);
        let [own, peer] =
            [id.source, id.destination].map(|address| address.map_or(0, |it| u32::from(it.port)));
        // The hash is that of Linux's `cma_get_roce_udp_flow_label`.
        let flow_label = if route.subnet.is_none() { (own * 31 + peer) & 0xf_ffff } else { 0 };
        self.take_route(
            handle,
            Route { mtu, flow_label, traffic_class: id.traffic_class, ..route },
        );
        Ok(())
    }

    pub(crate) fn set_path(
        &mut self,
        handle: Handle,
        record: &[u8; PathRecord::LEN],
    ) -> Result<(), Error> {
        let route = resolved_route(&self.ids[&handle], false)?;
        let route = self.route_by(route, &PathRecord::parse(record))?;
        self.take_route(handle, route);
        Ok(())
    }

    /// Gives the route that a record describes, for an id that has `route` so far.
    fn route_by(&self, route: Route, record: &PathRecord) -> Result<Route, Error> {
        require(Mtu::from_code(record.mtu).is_some(), "the path's MTU is not valid")?;
        if route.subnet.is_some() {
            let reason = "no port of the id's device has the path's source GID and P_Key";
            return self
                .network
                .route_along(route.device, record)
                .ok_or(Error(libc::EINVAL, reason));
        }
        // The next hop is known only for the address that has been resolved.
        let is_same = (record.sgid.0, record.dgid.0) == (route.sgid, route.dgid);
        require(is_same, "the path's GIDs are not those of the resolved addresses")?;
        Ok(with_qos_of(&PathRecord { hop_limit: record.hop_limit.max(1), ..*record }, route))
    }

    fn take_route(&mut self, handle: Handle, route: Route) {
        let id = self.id(handle);
        id.state = IdState::RouteResolved;
        id.route = Some(route);
        id.pkey = None;
        self.emit_event(CmEvent::new(handle, Kind::RouteResolved, 0));
    }

    pub(crate) fn resolve_service(
        &mut self,
        handle: Handle,
        service_id: Option<u64>,
        name: Option<[u8; ServiceRecord::NAME_LEN]>,
    ) -> Result<(), Error> {
        let id = &self.ids[&handle];
        let route = id.route.filter(|_| id.state == IdState::Bound);
        let route =
            route.ok_or(Error(libc::EINVAL, "the id must be bound to a port, and no more"))?;
        if route.subnet.is_none() {
            return Err(Error(libc::EOPNOTSUPP, "an Ethernet port has no subnet administrator"));
        }
        let mut wanted = [0; ServiceRecord::LEN];
        let mut mask = 0;
        if let Some(service_id) = service_id {
            sa::service_record::SERVICE_ID.set(&mut wanted, service_id);
            mask |= SERVICE_ID_MASK;
        }
        if let Some(name) = name {
            // The last byte is kept for the string's end.
            let text = name.into_iter().take(name.len() - 1).take_while(|&byte| byte != 0);
            for (slot, byte) in wanted[ServiceRecord::NAME..].iter_mut().zip(text) {
                *slot = byte;
            }
            mask |= SERVICE_NAME_MASK;
        }
        let mad = sa::request(sa::GET_TABLE, sa::SERVICE_RECORD, mask, &wanted);
        self.id(handle).state = IdState::ServiceQuery;
        self.ask_sa(Question::Services(handle), &route, mad, TIMEOUT_MILLIS);
        Ok(())
    }

    fn ask_sa(&mut self, question: Question, from: &Route, mad: Mad, timeout_millis: u32) {
        let from = DevicePort { device: from.device, number: from.port };
        self.outputs.push_back(Output::AskSa {
            question,
            from,
            mad: Box::new(mad),
            timeout_millis,
        });
    }

    /// Takes the subnet administrator's whole response, or an error number.
    pub fn on_sa_answer(&mut self, question: Question, outcome: Result<&[u8], i32>) {
        let is_in = |handle, state| self.ids.get(&handle).is_some_and(|id| id.state == state);
        match question {
            Question::Path(handle) if is_in(handle, IdState::RouteQuery) => {
                if let Err(errno) = outcome.and_then(|it| self.take_path(handle, it)) {
                    self.id(handle).state = IdState::AddressResolved;
                    self.emit_event(CmEvent::new(handle, Kind::RouteError, -errno));
                }
            }
            Question::Services(handle) if is_in(handle, IdState::ServiceQuery) => {
                if let Err(errno) = outcome.and_then(|it| self.take_services(handle, it)) {
                    self.id(handle).state = IdState::Bound;
                    self.emit_event(CmEvent::new(handle, Kind::AddrinfoError, -errno));
                }
            }
            Question::Broadcast(handle, group) => self.on_broadcast_group(handle, group, outcome),
            Question::Join(handle, group) => self.on_joined(handle, group, outcome),
            _ => {}
        }
    }

    fn take_path(&mut self, handle: Handle, response: &[u8]) -> Result<(), i32> {
        let record = response.get(sa::DATA..).and_then(<[u8]>::first_chunk);
        let (record, route) = record.zip(self.ids[&handle].route).ok_or(libc::EINVAL)?;
        let route = self.route_by(route, &PathRecord::parse(record)).map_err(|error| error.0)?;
        self.take_route(handle, route);
        Ok(())
    }

    fn take_services(&mut self, handle: Handle, response: &[u8]) -> Result<(), i32> {
        let services: Vec<_> = sa::table(response).take(MAX_SERVICES).copied().collect();
        let first = ServiceRecord(*services.first().ok_or(libc::ENOENT)?);
        let route = self.ids[&handle].route.ok_or(libc::ENODEV)?;
        let route = self.network.in_partition(Route { dgid: first.gid().0, ..route }, first.pkey());
        let ib = IbAddress { pkey: first.pkey(), service_id: first.id(), ..IbAddress::default() };
        let id = self.id(handle);
        id.state = IdState::ServiceResolved;
        id.destination = Some(Address::of_gid(first.gid(), ib));
        id.route = Some(route);
        id.pkey = Some(first.pkey());
        id.services = services;
        self.emit_event(CmEvent::new(handle, Kind::AddrinfoResolved, 0));
        Ok(())
    }
}
