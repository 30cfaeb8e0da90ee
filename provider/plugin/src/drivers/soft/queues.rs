//! The driver's queues, and the threads and notices that serve them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use uhca_control::message::{Notice, Peer, Request};
use uhca_drivers::roce::{Roce, Settings};
use uhca_drivers::shm::{Link, Shm};
use uhca_drivers::switch::{Policy, Switch};
use uhca_hal::memory::restartable;
use uhca_hal::{Poller, QueueHandle};
use uhca_ipc::client::Error;
use uhca_ipc::location::{DIRECT_VAR, OFFLOAD_VAR, WIRE_VAR};
use uhca_pages::directory::EndpointId;
use uhca_pages::shared::Page;

use super::doorbells::Doorbells;
use super::listening::Sockets;
use super::resolver::Resolver;
use crate::client::{self, Attachment, Session, Subscriber, is_shortage};
use crate::process::fork::lock;

pub struct SoftQueue {
    pub handle: QueueHandle<Switch>,
    pub sockets: Mutex<Sockets>,
}

pub struct Queues {
    session: Arc<Session>,
    attachment: Arc<Attachment>,
    pub policy: Policy,
    pub resolver: Arc<Resolver>,
    doorbells: Arc<Doorbells>,
    all: Mutex<Vec<Arc<SoftQueue>>>,
}

impl Queues {
    pub fn start(session: &Arc<Session>) -> Result<Arc<Self>, Errno> {
        let attachment = session.attach().map_err(client::report)?;
        let prefers_wire = std::env::var_os(WIRE_VAR).is_some_and(|value| value == "1");
        if prefers_wire {
            let forced = session.call_and_keep(&Request::ForceWire, &[], |replay, _, _| {
                replay.forces_wire = true;
                Ok(())
            });
            forced.map_err(client::report)?;
        }
        restartable::prepare();
        let doorbells = Arc::new(Doorbells::new(attachment.clone()));
        session.subscriber(|| Self {
            session: session.clone(),
            policy: Policy { directory: attachment.directory.clone(), prefers_wire },
            resolver: Arc::new(Resolver::new(session, &attachment, &doorbells)),
            attachment,
            doorbells,
            all: Mutex::default(),
        })
    }

    pub fn open(&self, handle: QueueHandle<Switch>, poller: Poller) -> Result<Switch, Error> {
        // Links are made later, when no verb can fail for it.
        Page::check_size_limit(uhca_pages::link::WORDS)?;
        self.resolver.start()?;
        let anchor = self.doorbells.serve(&handle)?;
        let is_on = |variable| std::env::var_os(variable).is_none_or(|value| value != "0");
        let settings = Settings {
            udp_port: self.attachment.directory().udp_port(),
            loops_multicast: self.policy.prefers_wire,
            offloads: is_on(OFFLOAD_VAR),
        };
        let mut shm = Shm::new(self.attachment.directory.clone(), self.resolver.asker(&handle));
        shm.allows_direct &= is_on(DIRECT_VAR);
        shm.anchor = anchor.unwrap_or(shm.anchor);
        let sockets = Mutex::new(Sockets::new(&self.session, &self.attachment, &handle));
        let mut all = lock(&self.all);
        // An earlier queue in this place never came into use.
        all.retain(|queue| queue.handle.id().doorbell_bit() != handle.id().doorbell_bit());
        all.push(Arc::new(SoftQueue { handle, sockets }));
        Ok(Switch { shm, roce: Roce::new(settings, poller), policy: self.policy.clone() })
    }

    pub fn get(&self, id: EndpointId) -> Result<Arc<SoftQueue>, Errno> {
        lock(&self.all).iter().find(|queue| queue.handle.id() == id).cloned().ok_or(Errno::EIO)
    }

    pub fn close(&self) {
        self.resolver.stop();
        self.doorbells.stop();
        lock(&self.all).clear();
    }

    fn with_sockets(&self, action: fn(&mut Sockets)) {
        let all = lock(&self.all).clone();
        for queue in all.iter() {
            action(&mut lock(&queue.sockets));
        }
    }

    fn accept_link(&self, from: Peer, to: EndpointId, fds: &[OwnedFd]) -> io::Result<()> {
        let Ok(queue) = self.get(to) else { return Ok(()) };
        let [memory, doorbell] = fds else { return Ok(()) };
        if !from.same_user {
            self.doorbells.expect_other_user();
        }
        let link = Link::accept(from, memory.as_fd(), doorbell.as_fd())?;
        queue.handle.with(|queue| queue.shm.accept(link)).transpose()?;
        // The link may hold packets already.
        self.doorbells.ring(to);
        Ok(())
    }
}

impl Subscriber for Queues {
    fn on_notice(&self, notice: &Notice, fds: &[OwnedFd]) -> io::Result<()> {
        match notice {
            &Notice::Link { from, to } => match self.accept_link(from, to, fds) {
                Err(error) if is_shortage(&error) => return Err(error),
                Err(error) => log::warn!("cannot take a peer's link: {error}"),
                Ok(()) => {}
            },
            Notice::DeviceRemoved => self.with_sockets(Sockets::close_removed),
            Notice::Restarted => self.with_sockets(Sockets::carry_over),
            Notice::ListenAgain => self.with_sockets(Sockets::renew),
            _ => {}
        }
        Ok(())
    }
}
