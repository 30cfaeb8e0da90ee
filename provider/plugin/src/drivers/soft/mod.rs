//! The driver of the daemon's own devices. It reaches local peers through shared memory, and all
//! others by RoCE v2.

mod doorbells;
mod listening;
mod neighbour;
mod queues;
mod resolver;

use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use uhca_control::message::Request;
use uhca_drivers::switch::Switch;
use uhca_hal::memory::restartable;
use uhca_hal::{
    Capabilities, Destination, Driver, Poller, Port, QueueFactory, QueueHandle, Registered,
    Registration,
};
use uhca_ipc::location::MAP_MEMORY_VAR;
use uhca_pages::device::{DevicePort, PortState};
use uhca_pages::directory::{Block, EndpointId};
use uhca_pages::shared::Page;
use uhca_wire::{Gid, Path};

use self::listening::{Need, socket_for};
use self::queues::Queues;
use crate::client::{self, Session};
use crate::process::fork::lock;
use crate::process::pinning;

/// "uh" behind the bit that marks a locally administered OUI, so it is no vendor's.
const VENDOR_ID: u32 = 0x02_7568;
/// Each side may make a link, and both sides may be in this process.
const ROOM_FOR_LINKS: usize = 5 * uhca_pages::link::WORDS;

pub struct Soft {
    session: Arc<Session>,
    /// This is made when the first queue is opened.
    queues: Mutex<Option<Arc<Queues>>>,
    maps_memory: bool,
}

impl Soft {
    pub fn new(session: &Arc<Session>) -> Self {
        let mut maps_memory = std::env::var_os(MAP_MEMORY_VAR).is_some_and(|value| value == "1");
        if maps_memory && !restartable::prepare() {
            log::warn!("--map-memory has no effect: it needs x86-64, and rseq from glibc 2.35");
            maps_memory = false;
        }
        Self { session: session.clone(), queues: Mutex::default(), maps_memory }
    }

    fn queues(&self) -> Result<Arc<Queues>, Errno> {
        lock(&self.queues).clone().ok_or(Errno::EIO)
    }
}

/// Anyone on a real network may send a datagram. On lo there are only local peers.
fn datagram_need(port: &Port) -> Need {
    if port.is_loopback() { Need::IfForced } else { Need::Wanted }
}

impl Driver for Soft {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            vendor_id: VENDOR_ID,
            vendor_part_id: 1,
            hw_ver: 0,
            fw_ver: env!("CARGO_PKG_VERSION").into(),
            max_qp: u32::MAX,
            max_mr_size: u64::MAX,
            has_xrc: true,
        }
    }

    fn max_queues(&self) -> usize {
        EndpointId::PER_PROCESS
    }

    fn register_memory(
        &self,
        address: usize,
        len: usize,
        writable: bool,
    ) -> Result<(Registered, Registration), Errno> {
        let (memory, pin) = pinning::pin(address, len, writable)?;
        Ok((memory, Box::new(pin)))
    }

    fn offer_memory(&self, memory: Registered) {
        if self.maps_memory {
            pinning::share(memory.memory());
        }
    }

    fn claim_qpns(&self, endpoint: EndpointId) -> Result<Block, Errno> {
        self.session.allocate_block(endpoint).map_err(client::report)
    }

    fn resolve_address(&self, _: DevicePort, state: &PortState, path: &Path) -> Result<u8, Errno> {
        neighbour::resolve(&self.session, state, path)
    }

    fn resolve_route(&self, id: EndpointId, port: &Port, to: Destination) -> Result<(), Errno> {
        let queues = self.queues()?;
        let queue = queues.get(id)?;
        let listen =
            |ipv6, need| lock(&queue.sockets).ask(socket_for(port, ipv6, None), port, need);
        let Destination::Connected { path, qpn } = to else {
            listen(false, datagram_need(port))?;
            return listen(true, datagram_need(port));
        };
        let ipv6 = path.sgid.ip().is_ipv6();
        if queues.policy.uses_wire(port, path) {
            return listen(ipv6, Need::Required);
        }
        // The link may be made later, when no verb can fail for it.
        if !Page::has_room(ROOM_FOR_LINKS) {
            return Err(Errno::ENOMEM);
        }
        listen(ipv6, Need::IfForced)?;
        queues.resolver.connect(&queue.handle, qpn);
        Ok(())
    }

    fn join_group(&self, endpoint: EndpointId, port: &Port, group: Gid) -> Result<(), Errno> {
        let queue = self.queues()?.get(endpoint)?;
        let request =
            Request::SetMembership { endpoint, port: port.id(), group: group.0, member: true };
        let joined = self.session.call_and_keep(&request, &[], |replay, _, _| {
            replay.groups.insert((endpoint, port.id(), group.0));
            Ok(())
        });
        joined.map_err(client::report)?;
        let socket = socket_for(port, group.ip().is_ipv6(), Some(group));
        lock(&queue.sockets).ask(socket, port, datagram_need(port))
    }

    fn leave_group(&self, endpoint: EndpointId, port: &Port, group: Gid) {
        if let Ok(queue) = self.queues().and_then(|queues| queues.get(endpoint)) {
            lock(&queue.sockets).close(socket_for(port, group.ip().is_ipv6(), Some(group)));
        }
        // If this fails, packets still come, and the engine drops them.
        let port = port.id();
        let group = group.0;
        let request = Request::SetMembership { endpoint, port, group, member: false };
        self.session.give_up(&request, |replay| _ = replay.groups.remove(&(endpoint, port, group)));
    }

    fn drain(&self, id: EndpointId) {
        if let Ok(queues) = self.queues() {
            queues.resolver.drain(id);
        }
    }

    fn close(&self) {
        if let Some(queues) = lock(&self.queues).take() {
            queues.close();
        }
    }
}

impl QueueFactory for Soft {
    type Queue = Switch;

    fn open_queue(&self, handle: QueueHandle<Switch>, poller: Poller) -> Result<Switch, Errno> {
        let mut known = lock(&self.queues);
        let queues = match &*known {
            Some(queues) => queues,
            None => known.insert(Queues::start(&self.session)?),
        };
        queues.open(handle, poller).map_err(client::report)
    }
}
