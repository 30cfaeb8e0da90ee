//! What a process has set up in the daemon, and sets up again in the next one.
//!
//! All of it is renewed under the session's lock, by whichever thread first notices the new daemon.
//! That thread may hold any other lock, so a renewal takes none but an event queue's.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use nix::errno::Errno;
use uhca_control::message::{ContextId, Notice, Request};
use uhca_control::restart::{ReportedState, RestartRequest};
use uhca_control::xrc::{Membership, XrcRequest};
use uhca_ipc::client::{Client, Error};
use uhca_pages::device::{DeviceId, DeviceInfo, DevicePage, DevicePort};
use uhca_pages::directory::{Block, EndpointId};
use uhca_pages::shared::Page;

use super::attachment::Attachment;
use super::events::EventQueue;

#[derive(Default)]
pub struct Replay {
    pub attachment: Option<Arc<Attachment>>,
    pub forces_wire: bool,
    /// Each endpoint has its counter page beside it.
    pub endpoints: Vec<(EndpointId, OwnedFd)>,
    pub blocks: Vec<(EndpointId, Block)>,
    /// Each has its page beside it.
    pub(super) xrc_domains: BTreeMap<Block, (Membership, Arc<OwnedFd>)>,
    pub groups: BTreeSet<(EndpointId, DevicePort, [u8; 16])>,
    /// The vaults keep RoCE's sockets open, one for each device, port and whether it is IPv6.
    pub vaults: HashMap<(DeviceId, u8, bool), OwnedFd>,
    pub ids: IdOwner,
    pub contexts: BTreeMap<ContextId, SavedContext>,
    others: Vec<Box<dyn Renewable>>,
    /// Every mapping of a device's page. The data path may keep one after its context is closed.
    pages: Vec<(DeviceId, Weak<Page>)>,
}

/// What a layer above has set up in the daemon. The methods run under the session's lock.
pub trait Renewable: Any + Send {
    /// Does the daemon's work as far as possible. It is called repeatedly while there is no daemon.
    fn run_without_daemon(&mut self);

    /// An error means that this daemon has gone too.
    fn renew(&mut self, client: &mut Client) -> Result<(), Error>;

    /// No daemon will take over.
    fn end(&mut self);
}

/// The daemon keeps a process's rdma_cm ids under the name of their owner.
#[derive(Default)]
pub struct IdOwner {
    pub(super) name: Option<u64>,
    /// These requests found no daemon.
    pub(super) deferred: Vec<Request>,
}

impl IdOwner {
    fn renew(&mut self, client: &mut Client) -> Result<(), Error> {
        let Some(name) = self.name else { return Ok(()) };
        let introduction = Request::Restart(RestartRequest::OwnIds { name, again: true });
        for request in [&introduction].into_iter().chain(&self.deferred) {
            allowing_refusal(client.call(request, &[]))?;
        }
        self.deferred.clear();
        Ok(())
    }
}

pub struct SavedContext {
    device: DeviceInfo,
    page: Arc<Page>,
    events: Arc<EventQueue>,
    /// Whether each port was active before the present daemon's first event.
    at_first: Vec<bool>,
    /// What the program has been told of each port. This is set from the end of one daemon until
    /// another has taken the context.
    reported: Option<Vec<ReportedState>>,
}

impl SavedContext {
    fn record_reported_state(&mut self) {
        let page = DevicePage(&self.page);
        let last_events = self.events.close_series();
        let ports = 1..=self.device.ports;
        let reported = self
            .reported
            .get_or_insert_with(|| ports.map(|port| ReportedState::of(page, port)).collect());
        // A daemon may have died between a change of the page and its event.
        for ((port, reported), is_active) in (1..).zip(reported).zip(&mut self.at_first) {
            *is_active = last_events.get(&port).copied().unwrap_or(*is_active);
            reported.is_active = *is_active;
        }
    }
}

impl Replay {
    pub fn add_context(
        &mut self,
        id: ContextId,
        device: &DeviceInfo,
        page: &Arc<Page>,
        events: &Arc<EventQueue>,
    ) {
        self.pages.retain(|(_, page)| page.strong_count() > 0);
        self.pages.push((device.id, Arc::downgrade(page)));
        let at_first = (1..=device.ports).map(|port| DevicePage(page).is_active(port)).collect();
        let device = device.clone();
        let page = page.clone();
        let events = events.clone();
        self.contexts.insert(id, SavedContext { device, page, events, at_first, reported: None });
    }

    /// Gives the entry of this type, and adds it if there is none.
    pub fn entry<T: Renewable + Default>(&mut self) -> &mut T {
        if !self.others.iter().any(|it| (&**it as &dyn Any).is::<T>()) {
            self.others.push(Box::new(T::default()));
        }
        let mut all = self.others.iter_mut();
        all.find_map(|it| (&mut **it as &mut dyn Any).downcast_mut()).expect("it was just added")
    }

    pub(super) fn run_without_daemon(&mut self) {
        for it in &mut self.others {
            it.run_without_daemon();
        }
    }

    fn record_port_states(&mut self) {
        self.contexts.retain(|_, context| !DevicePage(&context.page).is_removed());
        self.contexts.values_mut().for_each(SavedContext::record_reported_state);
    }

    /// No daemon will take over. All ends as it does when a driver is unloaded.
    pub(super) fn end(&mut self) {
        self.record_port_states();
        for page in self.pages.drain(..).filter_map(|(_, page)| page.upgrade()) {
            if let Err(error) = show_removed(&page) {
                log::warn!("cannot mark a device as removed: {error}");
            }
        }
        for it in std::mem::take(&mut self.contexts).values() {
            it.events.end_with_fatal();
        }
        for it in &mut self.others {
            it.end();
        }
        self.vaults.clear();
        if let Some(attachment) = &self.attachment {
            attachment.notify(&Notice::DeviceRemoved);
            attachment.notify(&Notice::NoDaemon);
        }
    }

    /// An error means that this daemon has gone too. It may be tried again with the next.
    pub(super) fn renew(&mut self, client: &mut Client) -> Result<(), Error> {
        self.record_port_states();
        self.renew_pages(client)?;
        self.others.iter_mut().try_for_each(|it| it.renew(client))?;
        if let Some(attachment) = &self.attachment {
            attachment.renew(client)?;
        }
        for (endpoint, counters) in &self.endpoints {
            allowing_refusal(
                client.call(&Request::AddEndpoint { endpoint: *endpoint }, &[counters.as_fd()]),
            )?;
        }
        let blocks = self.blocks.iter().map(|&(endpoint, block)| {
            Request::Restart(RestartRequest::ReclaimBlock { endpoint, block })
        });
        let groups = (self.groups.iter()).map(|&(endpoint, port, group)| Request::SetMembership {
            endpoint,
            port,
            group,
            member: true,
        });
        for request in blocks.chain(groups).chain(self.forces_wire.then_some(Request::ForceWire)) {
            allowing_refusal(client.call(&request, &[]))?;
        }
        for (&domain, &(membership, ref page)) in &self.xrc_domains {
            let request = Request::Xrc(XrcRequest::Rejoin { membership, domain });
            allowing_refusal(client.call(&request, &[page.as_fd()]))?;
        }
        for vault in self.vaults.values() {
            let request = Request::Restart(RestartRequest::ReturnSockets);
            allowing_refusal(client.call(&request, &[vault.as_fd()]))?;
        }
        for (&id, context) in &mut self.contexts {
            let Some(reported) = context.reported.take() else { continue };
            let request = RestartRequest::ReopenContext {
                context: id,
                device: context.device.id,
                reported: reported.clone(),
            };
            let reopen =
                |socket: OwnedFd| client.call(&Request::Restart(request), &[socket.as_fd()]);
            allowing_refusal(context.events.writer().map_err(Error::from).and_then(reopen))
                .inspect_err(|_| context.reported = Some(reported))?;
        }
        self.ids.renew(client)?;
        client.call(&Request::Restart(RestartRequest::Finish), &[]).map(drop)
    }

    /// Maps the new daemon's pages. This comes first, so that no event is ahead of the state that
    /// it reports.
    fn renew_pages(&mut self, client: &mut Client) -> Result<(), Error> {
        for (device, page) in self.pages.iter().filter_map(|(id, it)| Some((*id, it.upgrade()?))) {
            match client.call(&Request::Restart(RestartRequest::Page { device }), &[]) {
                Ok((_, fds)) => page.replace(fds.first().ok_or(Error::Unexpected)?.as_fd())?,
                Err(Error::Refused { errno, .. }) if errno == Errno::ENODEV as i32 => {
                    show_removed(&page)?
                }
                Err(error) => return Err(error),
            }
        }
        for context in self.contexts.values_mut().filter(|it| DevicePage(&it.page).is_removed()) {
            context.reported = None;
            context.events.end_with_fatal();
            if let Some(attachment) = &self.attachment {
                attachment.notify(&Notice::DeviceRemoved);
            }
        }
        Ok(())
    }
}

fn show_removed(page: &Page) -> std::io::Result<()> {
    page.blank().map(|()| DevicePage(page).set_removed())
}

/// Logs a refused request and goes on, so that one lost resource does not cost the process all
/// others.
fn allowing_refusal<T>(result: Result<T, Error>) -> Result<(), Error> {
    match result {
        Err(error @ Error::Refused { .. }) => log::warn!("after the daemon's restart: {error}"),
        result => drop(result?),
    }
    Ok(())
}
