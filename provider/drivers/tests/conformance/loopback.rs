//! A whole driver, made of nothing but the public interface: a NIC whose one port is looped back.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};
use uhca_hal::{
    Arrival, Capabilities, Destination, Driver, Memory, Poller, Port, Queue, QueueFactory,
    QueueHandle, Registered, Registration, Route, RouteLimits, TxError, memory,
};
use uhca_pages::device::{DeviceInfo, DevicePage, DevicePort, PortState};
use uhca_pages::directory::{Block, EndpointId};
use uhca_wire::{Gid, Header, Path, Qpn};

/// A queue that has sent so many bursts which are still unread is busy.
const RING: usize = 64;

#[derive(Clone)]
struct Burst {
    sender: EndpointId,
    port: DevicePort,
    path: Path,
    header: Header,
    payload: Vec<u8>,
    segment: usize,
}

/// What a queue has in the NIC.
struct Context {
    id: EndpointId,
    blocks: Vec<Block>,
    groups: Vec<Gid>,
    has_management_qps: bool,
    inbox: VecDeque<Burst>,
    interrupt: EventFd,
    is_armed: bool,
}

impl Context {
    fn takes(&self, burst: &Burst) -> bool {
        match burst.header.destination {
            Qpn::MULTICAST => self.groups.contains(&burst.path.dgid),
            qpn if qpn.get() < 2 => self.has_management_qps,
            qpn => self.blocks.contains(&Block::of(qpn.get())),
        }
    }

    fn raise_interrupt(&self) {
        if self.is_armed {
            let _ = self.interrupt.write(1);
        }
    }
}

#[derive(Default)]
pub struct Registers {
    pub is_link_down: bool,
    pub has_failed: bool,
    last_block: u16,
    contexts: Vec<Context>,
}

impl Registers {
    fn context(&mut self, id: EndpointId) -> &mut Context {
        self.contexts.iter_mut().find(|it| it.id == id).expect("the queue is open")
    }
}

#[derive(Clone, Default)]
pub struct Nic(Arc<Mutex<Registers>>);

impl Nic {
    pub fn registers(&self) -> MutexGuard<'_, Registers> {
        self.0.lock().unwrap()
    }
}

impl Driver for Nic {
    fn probe(&self, device: &DeviceInfo) -> Option<Capabilities> {
        (device.ports == 1).then_some(Capabilities {
            vendor_id: 0x02_0000,
            vendor_part_id: 1,
            hw_ver: 1,
            max_qp: Block::LEN,
            max_mr_size: 1 << 30,
        })
    }

    fn link_state(&self, page: DevicePage, port: u8) -> Result<PortState, Errno> {
        let registers = self.registers();
        if registers.has_failed {
            return Err(Errno::EIO);
        }
        let state = if registers.is_link_down { PortState::DOWN } else { PortState::ACTIVE };
        Ok(PortState { state, ..page.read(port) })
    }

    fn register_memory(
        &self,
        address: usize,
        len: usize,
        writable: bool,
    ) -> Result<(Registered, Registration), Errno> {
        // SAFETY: the range is the program's, and is reached only through the kernel.
        Ok((unsafe { Registered::new(address, len, writable) }.guarded(), Box::new(())))
    }

    fn claim_qpns(&self, queue: EndpointId) -> Result<Block, Errno> {
        let mut registers = self.registers();
        let block = Block(registers.last_block + 1);
        if !Block::ASSIGNABLE.contains(&block.0) {
            return Err(Errno::ENOSPC);
        }
        registers.last_block = block.0;
        registers.context(queue).blocks.push(block);
        Ok(block)
    }

    fn claim_management_qps(&self, queue: EndpointId, _: &Port) -> Result<(), Errno> {
        let mut registers = self.registers();
        if registers.contexts.iter().any(|it| it.has_management_qps && it.id != queue) {
            return Err(Errno::EBUSY);
        }
        registers.context(queue).has_management_qps = true;
        Ok(())
    }

    fn resolve_address(&self, _: &PortState, path: &Path) -> Result<u8, Errno> {
        Ok(path.hop_limit)
    }

    fn resolve_route(&self, _: EndpointId, _: &Port, _: Destination) -> Result<(), Errno> {
        Ok(())
    }

    fn join_group(&self, queue: EndpointId, _: &Port, group: Gid) -> Result<(), Errno> {
        self.registers().context(queue).groups.push(group);
        Ok(())
    }

    fn leave_group(&self, queue: EndpointId, _: &Port, group: Gid) {
        self.registers().context(queue).groups.retain(|it| *it != group);
    }
}

impl QueueFactory for Nic {
    type Queue = NicQueue;

    fn open_queue(&self, handle: QueueHandle<NicQueue>, poller: Poller) -> Result<NicQueue, Errno> {
        let interrupt = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        poller.watch(&interrupt, 0).map_err(|_| Errno::ENOMEM)?;
        self.registers().contexts.push(Context {
            id: handle.id(),
            blocks: Vec::new(),
            groups: Vec::new(),
            has_management_qps: false,
            inbox: VecDeque::new(),
            interrupt,
            is_armed: false,
        });
        Ok(NicQueue { nic: self.clone(), id: handle.id() })
    }
}

pub struct NicQueue {
    nic: Nic,
    id: EndpointId,
}

impl Queue for NicQueue {
    fn route_limits(&mut self, route: &mut Route) -> RouteLimits {
        RouteLimits { burst: 4 * route.mtu.bytes(), lossy: false, receive_buffer: None }
    }

    fn transmit(
        &mut self,
        route: &mut Route,
        header: &Header,
        payload: &[Memory],
    ) -> Result<(), TxError> {
        let mut registers = self.nic.registers();
        let unread = registers.contexts.iter().flat_map(|it| &it.inbox);
        if unread.filter(|burst| burst.sender == self.id).count() >= RING {
            return Err(TxError::Busy);
        }
        if registers.is_link_down {
            return Err(TxError::NoRoute);
        }
        let payload = memory::to_vec(payload)?;
        let segment = payload.len().min(route.mtu.bytes());
        let port = route.port.id();
        let burst =
            Burst { sender: self.id, port, path: route.path, header: *header, payload, segment };
        for context in registers.contexts.iter_mut().filter(|it| it.takes(&burst)) {
            context.inbox.push_back(burst.clone());
            context.raise_interrupt();
        }
        Ok(())
    }

    fn flush(&mut self) {}

    fn receive(&mut self, deliver: &mut impl FnMut(&Arrival)) -> bool {
        let arrived = std::mem::take(&mut self.nic.registers().context(self.id).inbox);
        for burst in &arrived {
            deliver(&Arrival {
                port: Some(burst.port),
                path: &burst.path,
                header: &burst.header,
                payload: &[Memory::of(&burst.payload)],
                segment: burst.segment,
                source: None,
                receipts: None,
            });
            // Its sender has room again.
            self.nic.registers().context(burst.sender).raise_interrupt();
        }
        !arrived.is_empty()
    }

    fn arm(&mut self, wake: bool) {
        self.nic.registers().context(self.id).is_armed = wake;
    }

    fn woken(&mut self, _token: u32) {
        let _ = self.nic.registers().context(self.id).interrupt.read();
    }
}
