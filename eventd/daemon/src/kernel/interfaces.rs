//! Follows the IP interfaces over HCAs, which are in their programs' network namespaces.

use std::collections::BTreeMap;
use std::sync::Arc;

use nix::sys::socket::AddressFamily;
use uhca_link::foreign::ForeignNetdev;
use uhca_link::netdev::Netdev;

use crate::cm::InterfaceId;
use crate::os::client_fd::ClientFd;
use crate::os::watch::{Wake, Watched, Watcher};
use crate::peer::ConnectionId;
use crate::refusal::{Refusal, Result};

pub struct ForeignInterface {
    owner: ConnectionId,
    source: Watched<Arc<ForeignNetdev>>,
    /// Whether a reading has ended, and no other has begun since.
    is_read: bool,
}

impl ForeignInterface {
    fn is_stale(&self) -> bool {
        !self.is_read || self.source.has_news()
    }
}

/// One look at an interface, which is taken off the loop.
pub struct Reading {
    id: InterfaceId,
    source: Arc<ForeignNetdev>,
    netdev: Netdev,
}

impl Reading {
    pub fn take(self) -> Self {
        // An interface that was deleted, or has left its namespace, has no addresses.
        Self { netdev: self.source.read().unwrap_or_default(), ..self }
    }
}

#[derive(Default)]
pub struct ForeignInterfaces {
    all: BTreeMap<InterfaceId, ForeignInterface>,
    /// Without news, no query has to poll each socket.
    has_news: bool,
}

impl ForeignInterfaces {
    pub fn open(
        owner: ConnectionId,
        sockets: [ClientFd; 2],
        ifindex: u32,
        watcher: &Watcher,
    ) -> Result<ForeignInterface> {
        let [news, questions] = sockets.map(|socket| socket.trusted_socket(AddressFamily::Netlink));
        let source = Arc::new(ForeignNetdev::new([news?, questions?], ifindex));
        let source = watcher.watch(source, Wake::Interface);
        let source = source.map_err(Refusal::failed("watch the interface"))?;
        Ok(ForeignInterface { owner, source, is_read: false })
    }

    pub fn insert(&mut self, id: InterfaceId, interface: ForeignInterface) {
        self.all.insert(id, interface);
        self.note_news();
    }

    pub fn release_connection(&mut self, owner: ConnectionId) {
        self.all.retain(|_, interface| interface.owner != owner);
    }

    pub fn note_news(&mut self) {
        self.has_news = true;
    }

    /// Says whether an interface may have changed. The next query then reads it.
    pub fn check_for_news(&mut self) -> bool {
        self.has_news = self.all.values().any(ForeignInterface::is_stale);
        self.has_news
    }

    pub fn begin_readings(&mut self) -> Vec<Reading> {
        let mut readings = Vec::new();
        if std::mem::take(&mut self.has_news) {
            for (&id, interface) in self.all.iter_mut().filter(|(_, it)| it.is_stale()) {
                interface.is_read = false;
                let source = Arc::clone(&interface.source);
                readings.push(Reading { id, source, netdev: Netdev::default() });
            }
        }
        readings
    }

    /// Returns what was read, unless the interface has been replaced meanwhile.
    pub fn end_reading(&mut self, reading: Reading) -> Option<(InterfaceId, Netdev)> {
        let interface = self.all.get_mut(&reading.id)?;
        if !Arc::ptr_eq(&interface.source, &reading.source) {
            return None;
        }
        interface.is_read = true;
        Some((reading.id, reading.netdev))
    }
}
