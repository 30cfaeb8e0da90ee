//! Who receives packets for which QP numbers.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use uhca_control::counters::{Counter, CounterPage};
use uhca_control::device::DeviceId;
use uhca_control::directory::{Block, Directory, EndpointId};
use uhca_ipc::shared::{Page, Rights};

use crate::blocks::FreeBlocks;
use crate::connection::ConnectionId;
use crate::devices::Devices;
use crate::groups::Groups;
use crate::refusal::{Refusal, Result};
use crate::totals::Totals;

/// An endpoint is of no use without a block, so there need be no more endpoints than blocks.
const MAX_ENDPOINTS: usize = Block::COUNT;

struct Endpoint {
    owner: ConnectionId,
    blocks: Vec<Block>,
    counters: Page,
}

pub struct Endpoints {
    all: HashMap<EndpointId, Endpoint>,
    free: FreeBlocks,
    /// What the endpoints that have ended had counted.
    ended: Totals,
    pub groups: Groups,
    directory: Page,
    directory_fd: OwnedFd,
}

impl Endpoints {
    pub fn new() -> io::Result<Self> {
        let (directory, directory_fd) =
            Page::create("uhca-directory", Directory::WORDS, Rights::Read)?;
        Ok(Self {
            all: HashMap::new(),
            free: FreeBlocks::new(),
            ended: Totals::default(),
            groups: Groups::default(),
            directory,
            directory_fd,
        })
    }

    pub fn directory(&self) -> Directory<'_> {
        Directory(&self.directory)
    }

    pub fn directory_fd(&self) -> BorrowedFd<'_> {
        self.directory_fd.as_fd()
    }

    pub fn add(&mut self, owner: ConnectionId, id: EndpointId, counters: BorrowedFd) -> Result<()> {
        if id.0 == 0 || self.all.contains_key(&id) {
            return Err(Refusal::new(Errno::EEXIST, "that endpoint number is taken"));
        }
        if self.all.len() >= MAX_ENDPOINTS {
            let reason = format!("all {MAX_ENDPOINTS} endpoints are in use; end some programs");
            return Err(Refusal::new(Errno::ENOSPC, reason));
        }
        let counters = Page::open(counters, CounterPage::WORDS, Rights::Read)
            .map_err(Refusal::failed("map the counter page"))?;
        self.all.insert(id, Endpoint { owner, blocks: Vec::new(), counters });
        Ok(())
    }

    pub fn owner(&self, id: EndpointId) -> Option<ConnectionId> {
        self.all.get(&id).map(|endpoint| endpoint.owner)
    }

    pub fn of(&self, owner: ConnectionId) -> impl Iterator<Item = EndpointId> {
        self.all.iter().filter(move |(_, endpoint)| endpoint.owner == owner).map(|(id, _)| *id)
    }

    pub fn counters(&self, id: EndpointId) -> Option<CounterPage<'_>> {
        self.all.get(&id).map(|endpoint| CounterPage(&endpoint.counters))
    }

    pub fn blocks(&self, id: EndpointId) -> &[Block] {
        self.all.get(&id).map_or(&[], |endpoint| &endpoint.blocks)
    }

    /// Counts a packet that reached no endpoint.
    pub fn count(&mut self, device: DeviceId, port: u8, counter: Counter) {
        self.ended.count(device, port, counter);
    }

    pub fn check_owner(&self, asker: ConnectionId, id: EndpointId) -> Result<()> {
        if self.owner(id) == Some(asker) { Ok(()) } else { Err(not_yours()) }
    }

    pub fn allocate_block(&mut self, asker: ConnectionId, id: EndpointId) -> Result<Block> {
        let endpoint =
            self.all.get_mut(&id).filter(|it| it.owner == asker).ok_or_else(not_yours)?;
        let block = self.free.take().ok_or_else(|| {
            Refusal::new(Errno::ENOSPC, "all QP numbers are in use; end some programs")
        })?;
        endpoint.blocks.push(block);
        Directory(&self.directory).set_owner(block, Some(id));
        Ok(block)
    }

    /// What has been counted on a device since it was made.
    pub fn totals(&self, device: DeviceId) -> Totals {
        let mut totals = self.ended.clone();
        for endpoint in self.all.values() {
            totals.add(CounterPage(&endpoint.counters), |it| it == device);
        }
        totals
    }

    /// Drops the counts of devices that have been deleted.
    pub fn forget_deleted(&mut self, devices: &Devices) {
        self.ended.retain(|id| devices.iter().any(|device| device.info.id == id));
    }

    /// Frees all that a connection had.
    pub fn release(&mut self, owner: ConnectionId) {
        for (id, endpoint) in self.all.extract_if(|_, endpoint| endpoint.owner == owner) {
            self.ended.add(CounterPage(&endpoint.counters), |_| true);
            let ports = CounterPage(&endpoint.counters).rows();
            tracing::debug!("endpoint {:x} is gone; it used {} ports", id.0, ports.count());
            if self.groups.forget(id) {
                Directory(&self.directory).advance_generation();
            }
            for block in endpoint.blocks {
                Directory(&self.directory).set_owner(block, None);
                self.free.give_back(block);
            }
        }
    }
}

fn not_yours() -> Refusal {
    Refusal::new(Errno::EPERM, "that endpoint was not added on this connection")
}
