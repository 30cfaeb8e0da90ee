//! What programs ask of their ids.

use std::time::Duration;

use uhca_control::cm::{
    Action, Address, CmEvent, CmEventKind, CmReply, CmRequest, ConnParam, Description, Handle,
    Setting, Transport,
};
use uhca_wire::Psn;

use crate::ib_cm::{IbCmId, State};
use crate::id::{Id, IdState, Owner};
use crate::network::is_same_partition;
use crate::{Error, Manager, request, require};

const MAX_BACKLOG: u32 = 1024;
/// One host has at most so many ids.
pub(crate) const MAX_IDS: usize = 1 << 19;

impl Manager {
    pub fn call(
        &mut self,
        owner: Owner,
        request: CmRequest,
        now: Duration,
    ) -> Result<CmReply, Error> {
        self.now = now;
        let (handle, action) = match request {
            CmRequest::On(handle, action) => (handle, action),
            CmRequest::Create { .. } if self.ids.len() >= MAX_IDS => {
                return Err(Error(libc::ENOMEM, "too many ids"));
            }
            CmRequest::Create { port_space, transport, devices } => {
                return Ok(CmReply::Created(self.add_id(Id::new(
                    owner,
                    port_space,
                    transport,
                    devices.unwrap_or_default(),
                ))));
            }
        };
        let state = self
            .ids
            .get(&handle)
            .filter(|id| id.owner == owner)
            .ok_or(Error(libc::ENOENT, "no such id"))?
            .state;
        let mut cm_id = |action: &mut dyn FnMut(&mut IbCmId) -> Result<(), Error>| {
            let IdState::Connecting(local_id) = state else {
                return require(false, "the id has no connection");
            };
            self.with_cm_id(local_id, action).unwrap_or(Ok(()))
        };
        match action {
            Action::Destroy => self.destroy(handle),
            Action::Describe => {
                self.mark_read(handle);
                return Ok(CmReply::Described(Box::new(self.description(&self.ids[&handle]))));
            }
            _ if state == IdState::Removed => {
                return Err(Error(libc::ENODEV, "the device has been deleted"));
            }
            Action::Accept(mut param) => cm_id(&mut |cm_id| cm_id.accept(param.take(), now))?,
            Action::Reject { reason, private } => {
                cm_id(&mut |cm_id| cm_id.reject(reason, private.clone(), now))?
            }
            Action::Establish => cm_id(&mut IbCmId::establish)?,
            Action::Disconnect => cm_id(&mut |cm_id| {
                cm_id.disconnect(now);
                Ok(())
            })?,
            Action::Bind(address) => self.bind(handle, address)?,
            Action::ResolveAddress { source, destination, timeout_millis } => {
                self.resolve_address(handle, source, destination, timeout_millis)?;
            }
            Action::ResolveRoute { timeout_millis } => {
                self.resolve_route(handle, timeout_millis)?
            }
            Action::SetPath(record) => self.set_path(handle, &record)?,
            Action::ResolveService { id, name } => self.resolve_service(handle, id, name)?,
            Action::ListServices => {
                return Ok(CmReply::Services(self.ids[&handle].services.clone()));
            }
            Action::Listen { backlog } => self.listen(handle, backlog)?,
            Action::Connect(param) => self.connect(handle, param)?,
            Action::Join { membership, group, is_send_only } => {
                self.join(handle, membership, group, is_send_only)?
            }
            Action::Leave { membership } => self.leave(handle, |it| it.membership == membership),
            Action::Set(setting) => self.set(handle, setting)?,
        }
        Ok(CmReply::Done)
    }

    /// Describes the id that librdmacm would ask about after an event.
    pub fn describe_for(&self, event: &CmEvent) -> Option<Description> {
        use CmEventKind::{AddressResolved, ConnectResponse, RouteResolved};
        let is_wanted = matches!(event.kind, AddressResolved | RouteResolved | ConnectResponse);
        let handle = event.new_handle.or(is_wanted.then_some(event.handle))?;
        self.ids.get(&handle).map(|id| self.description(id))
    }

    fn description(&self, id: &Id) -> Description {
        let cm_id = if let IdState::Connecting(local_id) = id.state {
            self.cm_ids.get(&local_id)
        } else {
            None
        };
        let has_heard = |cm_id: &&IbCmId| {
            id.transport != Transport::Ud
                && !matches!(cm_id.state, State::ReqSent | State::TimeWait | State::Closed)
        };
        Description {
            port_space: id.port_space,
            transport: id.transport,
            source: id.source,
            destination: id.destination,
            route: id.route_with_options(),
            alternate: id.alternate,
            missing_pkey: id.pkey.filter(|&pkey| {
                id.route.is_some_and(|route| !is_same_partition(route.pkey(), pkey))
            }),
            is_over: id.transport != Transport::Ud && cm_id.is_some_and(IbCmId::is_over),
            has_path: matches!(id.state, IdState::RouteResolved | IdState::Connecting(_)),
            qp_params: cm_id.filter(has_heard).map(|cm_id| cm_id.qp_params),
        }
    }

    fn set(&mut self, handle: Handle, setting: Setting) -> Result<(), Error> {
        let id = self.id(handle);
        match setting {
            Setting::TrafficClass(class) => id.traffic_class = class,
            Setting::ReuseAddress(reuse) => {
                let is_early = id.state == IdState::Idle
                    || reuse && !matches!(id.state, IdState::Listening { .. });
                require(is_early, "too late to set REUSEADDR")?;
                id.reuses_address = reuse;
            }
            Setting::OneFamily(one) => {
                require(
                    matches!(id.state, IdState::Idle | IdState::Bound),
                    "too late to set AFONLY",
                )?;
                id.set_afonly(one);
            }
            Setting::AckTimeout(code) => {
                require(
                    matches!(id.transport, Transport::Rc | Transport::XrcSend) && code < 32,
                    "an ACK timeout is for RC and XRC senders, and at most 31",
                )?;
                id.ack_timeout = Some(code);
            }
        }
        Ok(())
    }

    fn listen(&mut self, handle: Handle, backlog: u32) -> Result<(), Error> {
        if self.id(handle).state == IdState::Idle {
            self.bind(handle, Address::ANY)?;
        }
        let id = &self.ids[&handle];
        require(id.state == IdState::Bound, "the id is in use")?;
        self.bindings.check(&self.ids, handle, id.source.unwrap_or(Address::ANY), false)?;
        let backlog = if (1..MAX_BACKLOG).contains(&backlog) { backlog } else { MAX_BACKLOG };
        let id = self.id(handle);
        id.state = IdState::Listening { backlog, unread: 0 };
        id.reuses_address = false;
        self.dispatch_pending();
        Ok(())
    }

    fn connect(&mut self, handle: Handle, param: ConnParam) -> Result<(), Error> {
        let local_id = self.new_local_id();
        let starting_psn = Psn::new(self.random.u32(..));
        let id = self.id(handle);
        let route = id.route.filter(|_| id.state == IdState::RouteResolved);
        let route = route.ok_or(Error(libc::EINVAL, "the route has not been resolved"))?;
        let request = request::compose(id, local_id, starting_psn, &param)?;
        id.state = IdState::Connecting(local_id);
        self.add_cm_id(IbCmId::active(handle, route, local_id, request, &param, self.now));
        Ok(())
    }
}
