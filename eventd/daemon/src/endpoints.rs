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
use crate::connection::{Connection, ConnectionId, User};
use crate::device::epoch_nanos;
use crate::devices::Devices;
use crate::groups::Groups;
use crate::refusal::{Refusal, Result};
use crate::retired::Retired;
use crate::shares::{Account, Claim, Resource};
use crate::state::format;
use crate::totals::Totals;

/// An endpoint is of no use without a block, so there need be no more endpoints than blocks.
const MAX_ENDPOINTS: usize = Block::COUNT;

struct Endpoint {
    owner: ConnectionId,
    user: User,
    /// Its user, unless that is an administrator, whose counts everybody sees.
    counts_for: Option<u32>,
    account: Account,
    /// For itself and for each block.
    claims: Vec<Claim>,
    blocks: Vec<Block>,
    counters: Page,
}

pub struct Endpoints {
    all: HashMap<EndpointId, Endpoint>,
    free: FreeBlocks,
    /// The free blocks that a client of the last daemon may still come back for.
    inherited: HashMap<Block, format::Block>,
    retired: Retired,
    blocks_changed: bool,
    /// What the endpoints that have ended had counted, by [`Endpoint::counts_for`].
    ended: HashMap<Option<u32>, Totals>,
    pub groups: Groups,
    directory: Page,
    directory_fd: OwnedFd,
}

impl Endpoints {
    pub fn new(inherited: &[format::Block]) -> io::Result<Self> {
        let (directory, directory_fd) =
            Page::create("uhca-directory", Directory::WORDS, Rights::Read)?;
        Directory(&directory).start_generations(epoch_nanos());
        let inherited = inherited.iter().filter(|it| Block::ASSIGNABLE.contains(&it.block));
        let inherited: HashMap<_, _> = inherited.map(|it| (Block(it.block), *it)).collect();
        let mut retired = Retired::default();
        for (&block, saved) in &inherited {
            retired.add(EndpointId(saved.endpoint), saved.user);
            Directory(&directory).set_owner(block, Some(EndpointId(saved.endpoint)));
        }
        let mut free = FreeBlocks::new();
        free.defer(|block| inherited.contains_key(block));
        Ok(Self {
            all: HashMap::new(),
            free,
            inherited,
            retired,
            blocks_changed: false,
            ended: HashMap::new(),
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

    pub fn add(
        &mut self,
        (owner, client): (ConnectionId, &Connection),
        id: EndpointId,
        counters: BorrowedFd,
        is_trusted: bool,
    ) -> Result<()> {
        let (user, account) = (client.user, client.account.clone());
        if id.0 == 0 || self.all.contains_key(&id) || self.retired.was_anothers(id, user.id()) {
            return Err(Refusal::new(Errno::EEXIST, "that endpoint number is taken"));
        }
        if self.all.len() >= MAX_ENDPOINTS {
            let reason = format!("all {MAX_ENDPOINTS} endpoints are in use; end some programs");
            return Err(Refusal::new(Errno::ENOSPC, reason));
        }
        let claims = vec![account.claim(Resource::Endpoints, 1)?];
        let counters = Page::open(counters, CounterPage::WORDS, Rights::Read)
            .map_err(Refusal::failed("map the counter page"))?;
        let counts_for = (!is_trusted).then_some(user.id());
        self.all.insert(
            id,
            Endpoint { owner, user, counts_for, account, claims, blocks: Vec::new(), counters },
        );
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

    /// With those that it had from the last daemon, while they are kept for it.
    pub fn blocks(&self, id: EndpointId) -> impl Iterator<Item = Block> {
        let own = self.all.get(&id).into_iter().flat_map(|endpoint| &endpoint.blocks);
        let kept = self.inherited.keys().filter(move |it| self.directory().owner(**it) == Some(id));
        own.chain(kept).copied()
    }

    /// Counts a packet that reached no endpoint.
    pub fn count(&mut self, device: DeviceId, port: u8, counter: Counter) {
        self.ended.entry(None).or_default().count(device, port, counter);
    }

    pub fn check_owner(&self, asker: ConnectionId, id: EndpointId) -> Result<()> {
        if self.owner(id) == Some(asker) { Ok(()) } else { Err(not_yours()) }
    }

    pub fn allocate_block(&mut self, asker: ConnectionId, id: EndpointId) -> Result<Block> {
        self.check_owner(asker, id)?;
        let claim = self.all[&id].account.claim(Resource::Blocks, 1)?;
        // A free block that has an owner in the directory is kept for a client of the last daemon.
        let directory = Directory(&self.directory);
        let block = self.free.take(|it| directory.owner(it).is_none()).ok_or_else(|| {
            Refusal::new(Errno::ENOSPC, "all QP numbers are in use; end some programs")
        })?;
        self.assign(block, id, claim);
        Ok(block)
    }

    pub fn reclaim_block(
        &mut self,
        asker: ConnectionId,
        user: User,
        id: EndpointId,
        block: Block,
    ) -> Result<()> {
        self.check_owner(asker, id)?;
        let claim = self.all[&id].account.claim(Resource::Blocks, 1)?;
        let was_its = |it: &format::Block| (it.endpoint, it.user) == (id.0, user.id());
        if !self.inherited.get(&block).is_some_and(was_its) || !self.free.take_this(block) {
            return Err(Refusal::new(
                Errno::EPERM,
                "those QP numbers were not kept for this process",
            ));
        }
        self.assign(block, id, claim);
        Ok(())
    }

    pub fn set_membership(
        &mut self,
        asker: ConnectionId,
        id: EndpointId,
        group: [u8; 16],
        member: bool,
    ) -> Result<()> {
        self.check_owner(asker, id)?;
        if self.groups.set(id, group, member, &self.all[&id].account)? {
            self.directory().advance_generation();
        }
        Ok(())
    }

    fn assign(&mut self, block: Block, id: EndpointId, claim: Claim) {
        self.all.entry(id).and_modify(|endpoint| {
            endpoint.blocks.push(block);
            endpoint.claims.push(claim);
        });
        self.inherited.remove(&block);
        self.blocks_changed = true;
        Directory(&self.directory).set_owner(block, Some(id));
    }

    /// Stops showing the blocks of those who have not come back. They may still reclaim them.
    pub fn end_grace(&mut self) {
        self.inherited.keys().for_each(|&block| Directory(&self.directory).set_owner(block, None));
        self.blocks_changed = true;
    }

    pub fn take_blocks_changed(&mut self) -> bool {
        std::mem::take(&mut self.blocks_changed)
    }

    pub fn saved_blocks(
        &self,
        user_of: impl Fn(ConnectionId) -> Option<User>,
    ) -> Vec<format::Block> {
        let awaited =
            self.inherited.iter().filter(|(it, _)| self.directory().owner(**it).is_some());
        let mut saved: Vec<_> = awaited.map(|(_, saved)| *saved).collect();
        for (id, endpoint) in &self.all {
            let Some(user) = user_of(endpoint.owner).map(User::id) else { continue };
            saved.extend(endpoint.blocks.iter().map(|it| format::Block {
                block: it.0,
                endpoint: id.0,
                user,
            }));
        }
        saved.sort_by_key(|it| it.block);
        saved
    }

    /// What has been counted on a device since it was made, by those who are `wanted`: `None` for the
    /// daemon and its administrators, and else a user.
    pub fn totals(&self, device: DeviceId, wanted: impl Fn(Option<u32>) -> bool) -> Totals {
        let mut totals = Totals::default();
        self.ended.iter().filter(|(user, _)| wanted(**user)).for_each(|(_, it)| totals.merge(it));
        for endpoint in self.all.values().filter(|it| wanted(it.counts_for)) {
            totals.add(CounterPage(&endpoint.counters), |it| it == device);
        }
        totals
    }

    /// Drops the counts of devices that have been deleted.
    pub fn forget_deleted(&mut self, devices: &Devices) {
        for totals in self.ended.values_mut() {
            totals.retain(|id| devices.iter().any(|device| device.info.id == id));
        }
    }

    /// Frees all that a connection had.
    pub fn release(&mut self, owner: ConnectionId) {
        for (id, endpoint) in self.all.extract_if(|_, endpoint| endpoint.owner == owner) {
            self.retired.add(id, endpoint.user.id());
            self.ended
                .entry(endpoint.counts_for)
                .or_default()
                .add(CounterPage(&endpoint.counters), |_| true);
            let ports = CounterPage(&endpoint.counters).rows();
            tracing::debug!("endpoint {:x} is gone; it used {} ports", id.0, ports.count());
            if self.groups.forget(id) {
                Directory(&self.directory).advance_generation();
            }
            for block in endpoint.blocks {
                Directory(&self.directory).set_owner(block, None);
                self.free.give_back(block);
                self.blocks_changed = true;
            }
        }
    }
}

fn not_yours() -> Refusal {
    Refusal::new(Errno::EPERM, "that endpoint was not added on this connection")
}
