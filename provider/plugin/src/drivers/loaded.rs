//! A device whose driver is a shared object. The daemon runs the half that owns the hardware, and
//! this process the half for its one queue.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use uhca_control::driver::{DriverInfo, DriverRequest};
use uhca_control::message::{Reply, Request};
use uhca_driver_host::{Library, Ticket};
use uhca_drivers::loaded::{LoadedQueue, Mapping, Mappings};
use uhca_hal::memory::pin::Pin;
use uhca_hal::{
    Capabilities, Destination, Driver, Poller, Port, Queue, QueueFactory, QueueHandle, Registered,
    Registration, TxCounts,
};
use uhca_ipc::client::Error;
use uhca_pages::device::{DeviceId, DeviceInfo, DevicePort, LinkLayer, PortState};
use uhca_pages::directory::{Block, EndpointId};
use uhca_wire::{DEFAULT_HOP_LIMIT, Gid, Path};

use crate::client::{self, Session};
use crate::process::boundary::uncancellable;
use crate::process::fork::{self, Origin, lock};
use crate::process::{logging, pinning};

/// A verb waits so long for the device to read what it has been given, and looks so often.
const DMA_TIMEOUT: Duration = Duration::from_secs(5);
const DMA_PAUSE: Duration = Duration::from_micros(50);

enum State {
    Unattached,
    /// A region has needed the queue before any QP has.
    Attached(Box<LoadedQueue>),
    InUse(QueueHandle<LoadedQueue>, Option<Arc<Mappings>>),
    Removed,
}

pub struct Loaded {
    session: Arc<Session>,
    device: DeviceInfo,
    info: DriverInfo,
    library: Arc<Library>,
    state: Arc<Mutex<State>>,
}

fn complain(device: &DeviceInfo, error: uhca_driver_host::Error) -> Errno {
    logging::complain(format_args!("{}: {error}", device.name));
    error.errno
}

fn describe(session: &Session, device: DeviceId) -> Result<DriverInfo, Error> {
    match session.call(&Request::Driver(DriverRequest::Describe { device }), &[])?.0 {
        Reply::Driver(info) => Ok(info),
        _ => Err(Error::Unexpected),
    }
}

/// Waits until the device has read so many frames, or with `None` all. Says whether it has.
fn await_dma(state: &Mutex<State>, frames: Option<u64>) -> bool {
    let end = Instant::now() + DMA_TIMEOUT;
    let mut wanted = frames;
    loop {
        let counts = match &*lock(state) {
            State::InUse(handle, Some(_)) => handle.with(LoadedQueue::tx_counts),
            _ => None,
        };
        let Some(TxCounts { submitted, completed }) = counts else { return true };
        if completed >= *wanted.get_or_insert(submitted) {
            return true;
        }
        if end <= Instant::now() {
            log::warn!("the device has not read its frames within {DMA_TIMEOUT:?}");
            return false;
        }
        uncancellable(|| std::thread::sleep(DMA_PAUSE));
    }
}

/// A region that the device can read.
struct MappedRegion {
    mapping: Option<Mapping>,
    state: Arc<Mutex<State>>,
    origin: Origin,
    _pin: Pin,
}

impl Drop for MappedRegion {
    fn drop(&mut self) {
        let Some(mapping) = self.mapping.take() else { return };
        if self.origin.is_inherited() {
            return fork::abandon(mapping);
        }
        // Pages that a stalled device may still read stay mapped until the queue ends.
        mapping.end(|frames| await_dma(&self.state, Some(frames)));
    }
}

impl Loaded {
    pub fn new(session: &Arc<Session>, device: &DeviceInfo) -> Result<Self, Errno> {
        let info = describe(session, device.id).map_err(client::report)?;
        let library = Library::load(OsStr::from_bytes(&info.path).as_ref());
        Ok(Self {
            library: library.map_err(|error| complain(device, error))?,
            session: session.clone(),
            device: device.clone(),
            info,
            state: Arc::new(Mutex::new(State::Unattached)),
        })
    }

    pub fn device(&self) -> DeviceId {
        self.device.id
    }

    pub fn is_removed(&self) -> bool {
        matches!(*lock(&self.state), State::Removed)
    }

    /// A device cannot be unplugged, or opened again, while any process has its queue.
    pub fn detach_if_removed(&self) {
        if !self.is_removed() && describe(&self.session, self.device.id).is_err() {
            self.detach();
        }
    }

    fn detach(&self) {
        let mut state = lock(&self.state);
        if let State::InUse(handle, _) = std::mem::replace(&mut *state, State::Removed) {
            // The driver may block, so this is dropped outside the queue's lock.
            drop(handle.with(LoadedQueue::take_device));
        }
    }

    fn call(&self, request: DriverRequest) -> Result<(Reply, Vec<OwnedFd>), Errno> {
        self.session.call(&Request::Driver(request), &[]).map_err(client::report)
    }

    fn attach(&self) -> Result<Box<LoadedQueue>, Errno> {
        let device = self.device.id;
        let (Reply::Ticket(bytes), fds) = self.call(DriverRequest::CreateQueue { device })? else {
            return Err(Errno::EPROTO);
        };
        let queue = uhca_driver_host::Queue::attach(&self.library, &Ticket { bytes: *bytes, fds });
        let queue = queue.map_err(|error| complain(&self.device, error))?;
        let is_infiniband = self.device.link_layer == LinkLayer::InfiniBand;
        Ok(Box::new(LoadedQueue::new(queue, device, is_infiniband, self.info.is_lossy)))
    }

    /// Only a device that sends by DMA has these.
    fn mappings(&self) -> Result<Option<Arc<Mappings>>, Errno> {
        let mut state = lock(&self.state);
        if let State::Unattached = *state {
            *state = State::Attached(self.attach()?);
        }
        match &*state {
            State::Attached(queue) => Ok(queue.mappings()),
            State::InUse(_, mappings) => Ok(mappings.clone()),
            State::Unattached | State::Removed => Err(Errno::EIO),
        }
    }

    fn set_group(&self, port: &Port, group: Gid, member: bool) -> Result<(), Error> {
        let request = DriverRequest::SetGroup { port: port.id(), group: group.0, member };
        self.session.call(&Request::Driver(request), &[]).map(drop)
    }
}

impl Driver for Loaded {
    fn capabilities(&self) -> Capabilities {
        let DriverInfo { vendor_id, vendor_part_id, hw_ver, fw_ver, max_qp, max_mr_size, .. } =
            self.info.clone();
        // A driver steers by the destination QP alone.
        let has_xrc = false;
        Capabilities { vendor_id, vendor_part_id, hw_ver, fw_ver, max_qp, max_mr_size, has_xrc }
    }

    fn max_queues(&self) -> usize {
        1
    }

    fn register_memory(
        &self,
        address: usize,
        len: usize,
        writable: bool,
    ) -> Result<(Registered, Registration), Errno> {
        let (memory, pin) = pinning::pin(address, len, writable)?;
        let mapping = self.mappings()?.map(|mappings| mappings.map(memory)).transpose();
        let mapping =
            mapping.inspect_err(|errno| log::warn!("the driver cannot map it: {errno}"))?;
        let state = self.state.clone();
        Ok((memory, Box::new(MappedRegion { mapping, state, origin: Origin::here(), _pin: pin })))
    }

    fn claim_qpns(&self, endpoint: EndpointId) -> Result<Block, Errno> {
        let block = self.session.allocate_block(endpoint).map_err(client::report)?;
        self.call(DriverRequest::Steer { device: self.device.id, block }).map(|_| block)
    }

    fn resolve_address(
        &self,
        port: DevicePort,
        state: &PortState,
        path: &Path,
    ) -> Result<u8, Errno> {
        if path.lrh.is_some() || path.dgid.is_multicast() {
            return Ok(path.hop_limit);
        }
        if !state.gids.contains(&path.dgid.0) {
            let request = Request::Driver(DriverRequest::Resolve { port, gid: path.dgid.0 });
            self.session.call(&request, &[]).map_err(|error| {
                log::warn!("{error}");
                Errno::from_raw(error.errno())
            })?;
        }
        Ok(DEFAULT_HOP_LIMIT)
    }

    fn resolve_route(&self, _: EndpointId, port: &Port, _: Destination) -> Result<(), Errno> {
        let State::InUse(handle, _) = &*lock(&self.state) else { return Err(Errno::EIO) };
        handle.with(|queue| queue.count_on(port)).ok_or(Errno::EIO)
    }

    fn join_group(&self, _: EndpointId, port: &Port, group: Gid) -> Result<(), Errno> {
        self.set_group(port, group, true).map_err(client::report)
    }

    fn leave_group(&self, _: EndpointId, port: &Port, group: Gid) {
        // If this fails, packets still come, and the engine drops them.
        let _ = self.set_group(port, group, false);
    }

    fn drain(&self, _: EndpointId) {
        await_dma(&self.state, None);
    }

    fn close(&self) {
        // The last QP may have left an ACK.
        await_dma(&self.state, None);
        self.detach();
    }
}

impl QueueFactory for Loaded {
    type Queue = LoadedQueue;

    fn open_queue(
        &self,
        handle: QueueHandle<LoadedQueue>,
        poller: Poller,
    ) -> Result<LoadedQueue, Errno> {
        let mut state = lock(&self.state);
        let mut queue = match std::mem::replace(&mut *state, State::Unattached) {
            State::Attached(queue) => queue,
            // A queue that was opened before has never come into use.
            State::Unattached | State::InUse(..) => self.attach()?,
            State::Removed => {
                *state = State::Removed;
                return Err(Errno::EIO);
            }
        };
        queue.watch(poller).map_err(|error| client::report(error.into()))?;
        *state = State::InUse(handle, queue.mappings());
        Ok(*queue)
    }
}
