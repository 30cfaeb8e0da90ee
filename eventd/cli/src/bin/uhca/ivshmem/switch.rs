//! The InfiniBand switch, which is a ninth peer of the memory, with a port for each machine.
//!
//! It forwards and answers management datagrams. Data goes straight from machine to machine.

use std::collections::VecDeque;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use uhca_control::fabric::NodeKind;
use uhca_daemon::node_spec;
use uhca_driver_host::sys::uhca_address;
use uhca_driver_host::{Device, Library, Link, PortConfig, Queue, address, locate};
use uhca_subnet::fabric::external::LinkMode;
use uhca_subnet::fabric::{Fabric, Output};

/// So many datagrams may wait for each machine. Further ones are lost, as on a full link.
const MAX_UNSENT: usize = 1024;

#[derive(Default)]
struct Port {
    link: Option<Link>,
    unsent: VecDeque<(uhca_address, Vec<u8>)>,
}

pub struct Switch {
    /// This is detached before the device is closed.
    queue: Queue,
    device: Device,
    fabric: Fabric,
    ports: Vec<Port>,
    next_poll: Instant,
}

impl Switch {
    /// The server must be running on another thread.
    pub fn open(socket: &Path) -> Result<Self> {
        let socket = std::path::absolute(socket)?;
        let socket = socket.to_str().context("the socket's path is not UTF-8; choose another")?;
        let options = [("socket", socket), ("mode", "infiniband"), ("role", "switch")];
        let options = options.map(|(key, value)| (key.to_owned(), value.to_owned()));
        let library = Library::load(&locate("ivshmem")?)?;
        let mut device = Device::open(&library, &options)?;
        let (id, ticket) = device.create_queue()?;
        let queue = Queue::attach(&library, &ticket)?;
        device.steer(id, 0)?;
        let mut ports = Vec::new();
        for number in 1..=device.info.ports {
            device.set_port(number, &PortConfig { is_enabled: true, ..PortConfig::default() })?;
            ports.push(Port::default());
        }
        let node =
            node_spec(NodeKind::Switch, "switch", "uhca ivshmem switch".into(), &device.info);
        let fabric = Fabric::external(node, Instant::now())?;
        Ok(Self { queue, device, fabric, ports, next_poll: Instant::now() })
    }

    /// Returns only if the device fails.
    pub fn run(&mut self) -> Result<()> {
        loop {
            self.queue.arm(true);
            let frames = self.queue.receive_copies();
            // A frame may be the first sign of a link that has come up.
            if !frames.is_empty() || Instant::now() >= self.next_poll {
                self.poll_links()?;
            }
            for (port, frame) in &frames {
                self.fabric.receive_frame(*port, frame, Instant::now());
            }
            self.fabric.expire(Instant::now());
            self.carry_out()?;
            if frames.is_empty() {
                self.wait()?;
            }
        }
    }

    fn poll_links(&mut self) -> Result<()> {
        let now = Instant::now();
        self.next_poll =
            now + self.device.info.poll_interval.context("the driver is never polled")?;
        for ((number, port), link) in (1..).zip(&mut self.ports).zip(self.device.poll()?) {
            let link = link.is_up.then_some(link);
            if link == port.link {
                continue;
            }
            if port.link.is_some() {
                port.unsent.clear();
                self.fabric.set_external_link(number, None, now);
            }
            if let Some(Link { width, speed, mtu, .. }) = link {
                self.fabric.set_external_link(number, Some(LinkMode { width, speed, mtu }), now);
            }
            port.link = link;
        }
        Ok(())
    }

    fn carry_out(&mut self) -> Result<()> {
        while let Some(output) = self.fabric.next_output() {
            match output {
                Output::Transmit(exit, packet) => {
                    let to = address(exit.number, &packet.path(), packet.destination);
                    let unsent = &mut self.ports[usize::from(exit.number) - 1].unsent;
                    if unsent.len() < MAX_UNSENT {
                        unsent.push_back((to, packet.to_frame()));
                    }
                }
                Output::Retrain(port) if port.number != 0 => {
                    // The reply to the manager that has asked for this has to leave first.
                    self.transmit();
                    let is_enabled = !self.fabric.port(port).is_disabled();
                    for is_enabled in [false, is_enabled] {
                        let config = PortConfig { is_enabled, ..PortConfig::default() };
                        self.device.set_port(port.number, &config)?;
                    }
                }
                _ => {}
            }
        }
        self.transmit();
        Ok(())
    }

    /// A machine that does not read holds up only its own port.
    fn transmit(&mut self) {
        for port in &mut self.ports {
            while let Some((to, frame)) = port.unsent.front() {
                if self.queue.send(to, &[frame]) == Err(Errno::EAGAIN) {
                    break;
                }
                port.unsent.pop_front();
            }
        }
        self.queue.flush();
    }

    fn wait(&mut self) -> Result<()> {
        let millis = (self.next_poll - Instant::now()).as_micros().div_ceil(1000);
        let mut fds = [PollFd::new(self.queue.interrupt_fd(), PollFlags::POLLIN)];
        if poll(&mut fds, PollTimeout::try_from(millis)?) == Ok(1) {
            self.queue.acknowledge();
        }
        Ok(())
    }
}
