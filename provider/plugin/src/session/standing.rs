//! What a process has set up in the daemon, and sets up again in the next one.
//!
//! All of it is renewed under the session's lock, by whichever thread first notices the new daemon.
//! That thread may hold any other lock, so a renewal takes none but an event queue's.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use nix::errno::Errno;
use nix::sys::socket::{setsockopt, sockopt};
use uhca_control::device::{DeviceId, DeviceInfo, DevicePage};
use uhca_control::directory::{Block, EndpointId};
use uhca_control::message::{ContextId, Notice, Request};
use uhca_control::restart::{RestartRequest, Told};
use uhca_ipc::channel::Channel;
use uhca_ipc::client::{Client, Error};
use uhca_ipc::shared::Page;

use crate::events::EventQueue;
use crate::umad::KeptFiles;

#[derive(Default)]
pub struct Standing {
    pub attachment: Option<Attachment>,
    pub forces_wire: bool,
    /// Each with its counter page.
    pub endpoints: Vec<(EndpointId, OwnedFd)>,
    pub blocks: Vec<(EndpointId, Block)>,
    pub groups: std::collections::BTreeSet<(EndpointId, [u8; 16])>,
    /// They keep RoCE's sockets open, for each device, port and whether it is IPv6.
    pub vaults: std::collections::HashMap<(DeviceId, u8, bool), OwnedFd>,
    pub ids: super::cm::Ownership,
    pub contexts: BTreeMap<ContextId, Context>,
    pub mad_files: KeptFiles,
    /// Every mapping of a device's page. The data path may keep one after its context is closed.
    pages: Vec<(DeviceId, Weak<Page>)>,
}

pub struct Attachment {
    /// The daemon's end of the socket.
    pub notices: Channel,
    pub doorbells: [OwnedFd; 2],
    pub directory: Arc<Page>,
}

impl Attachment {
    /// Sends notices to this process itself.
    fn tell(&self, notices: &[Notice]) {
        for notice in notices {
            // The last daemon may have left the socket full.
            if self.notices.try_send(notice, &[]).is_err() {
                let _ = setsockopt(&self.notices, sockopt::SndBuf, &(1 << 20));
                let _ = self.notices.try_send(notice, &[]);
            }
        }
    }
}

pub struct Context {
    device: DeviceInfo,
    page: Arc<Page>,
    events: Arc<EventQueue>,
    /// Whether each port was active before the present daemon's first event.
    at_first: Vec<bool>,
    /// From the end of one daemon until another has taken the context.
    told: Option<Vec<Told>>,
}

impl Context {
    fn note_what_it_was_told(&mut self) {
        let (page, last_events) = (DevicePage(&self.page), self.events.close_series());
        let ports = 1..=self.device.ports;
        let told =
            self.told.get_or_insert_with(|| ports.map(|port| Told::of(page, port)).collect());
        // A daemon may have died between a change of the page and its event.
        for ((port, told), is_active) in (1..).zip(told).zip(&mut self.at_first) {
            *is_active = last_events.get(&port).copied().unwrap_or(*is_active);
            told.is_active = *is_active;
        }
    }
}

impl Standing {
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
        let (device, page, events) = (device.clone(), page.clone(), events.clone());
        self.contexts.insert(id, Context { device, page, events, at_first, told: None });
    }

    fn take_stock(&mut self) {
        self.contexts.retain(|_, context| !DevicePage(&context.page).is_removed());
        self.contexts.values_mut().for_each(Context::note_what_it_was_told);
    }

    /// No daemon will take over. All ends as it does when a driver is unloaded.
    pub(super) fn end(&mut self) {
        self.take_stock();
        for page in self.pages.drain(..).filter_map(|(_, page)| page.upgrade()) {
            if let Err(error) = show_removed(&page) {
                log::warn!("cannot mark a device as removed: {error}");
            }
        }
        std::mem::take(&mut self.contexts).values().for_each(|it| it.events.end_with_fatal());
        self.mad_files.end();
        self.vaults.clear();
        self.attachment.iter().for_each(|it| it.tell(&[Notice::DeviceRemoved, Notice::NoDaemon]));
    }

    /// An error means that this daemon has gone too. It may be tried again with the next.
    pub(super) fn renew(&mut self, client: &mut Client) -> Result<(), Error> {
        self.take_stock();
        self.renew_pages(client)?;
        self.mad_files.renew(client)?;
        if let Some(Attachment { notices, doorbells: [own, others], directory }) = &self.attachment
        {
            let (_, fds) =
                client.call(&Request::Attach, &[notices.as_fd(), own.as_fd(), others.as_fd()])?;
            directory.replace(fds.first().ok_or(Error::Unexpected)?.as_fd())?;
        }
        for (endpoint, counters) in &self.endpoints {
            allowing_refusal(
                client.call(&Request::AddEndpoint { endpoint: *endpoint }, &[counters.as_fd()]),
            )?;
        }
        let blocks = self.blocks.iter().map(|&(endpoint, block)| {
            Request::Restart(RestartRequest::ReclaimBlock { endpoint, block })
        });
        let groups = (self.groups.iter()).map(|&(endpoint, group)| Request::SetMembership {
            endpoint,
            group,
            member: true,
        });
        for request in blocks.chain(groups).chain(self.forces_wire.then_some(Request::ForceWire)) {
            allowing_refusal(client.call(&request, &[]))?;
        }
        for vault in self.vaults.values() {
            let request = Request::Restart(RestartRequest::ReturnSockets);
            allowing_refusal(client.call(&request, &[vault.as_fd()]))?;
        }
        for (&id, context) in &mut self.contexts {
            let Some(told) = context.told.take() else { continue };
            let request = RestartRequest::ReopenContext {
                context: id,
                device: context.device.id,
                told: told.clone(),
            };
            let reopen =
                |socket: OwnedFd| client.call(&Request::Restart(request), &[socket.as_fd()]);
            allowing_refusal(context.events.writer().map_err(Error::from).and_then(reopen))
                .inspect_err(|_| context.told = Some(told))?;
        }
        self.ids.renew(client)?;
        client.call(&Request::Restart(RestartRequest::Finish), &[]).map(drop)
    }

    /// State first: every page shows the new daemon's before any event comes.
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
            context.told = None;
            context.events.end_with_fatal();
            self.attachment.iter().for_each(|it| it.tell(&[Notice::DeviceRemoved]));
        }
        Ok(())
    }
}

fn show_removed(page: &Page) -> std::io::Result<()> {
    page.blank().map(|()| DevicePage(page).set_removed())
}

/// One thing that cannot be had again must not cost the process all others.
pub(super) fn allowing_refusal<T>(result: Result<T, Error>) -> Result<(), Error> {
    match result {
        Err(error @ Error::Refused { .. }) => log::warn!("after the daemon's restart: {error}"),
        result => drop(result?),
    }
    Ok(())
}
