//! The endpoints, their blocks of QP numbers, and the directory page that publishes the owners.

use std::collections::BTreeSet;
use std::collections::HashMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use uhca_control::message::Member;
use uhca_control::xrc::Inode;
use uhca_pages::counters::{Counter, CounterPage};
use uhca_pages::device::DeviceId;
use uhca_pages::directory::{Block, Directory, EndpointId};
use uhca_pages::port_clocks::PortClocks;
use uhca_pages::shared::{Page, Rights};

use super::blocks::FreeBlocks;
use super::groups::Groups;
use super::retired::Retired;
use crate::caller::Caller;
use crate::counters::Totals;
use crate::os::clock::epoch_nanos;
use crate::outputs::Outputs;
use crate::peer::{ConnectionId, User};
use crate::quota::{Account, Claim, Resource};
use crate::refusal::{Refusal, Result};
use crate::state::{Changes, LogFile, Persistent, RECONNECT_GRACE, Row, Table};

/// An endpoint is of no use without a block, so there need be no more endpoints than blocks.
const MAX_ENDPOINTS: usize = Block::COUNT;
/// For so long after a restart, a file stays the name of the XRC domain that it had.
const DOMAIN_GRACE: Duration = Duration::from_secs(1);

struct Endpoint {
    owner: ConnectionId,
    user: User,
    /// This is the user, unless that is an administrator, whose counts everybody sees.
    counts_for: Option<u32>,
    account: Account,
    /// There is one claim for the endpoint, and one for each block.
    claims: Vec<Claim>,
    blocks: Vec<Block>,
    counters: Rc<Page>,
    /// The endpoints of one user have the same page, which ends with the last of them.
    port_clocks: Option<Rc<OwnedFd>>,
}

pub struct Endpoints {
    all: HashMap<EndpointId, Endpoint>,
    free: FreeBlocks,
    /// The free blocks that a client of the last daemon may still come back for.
    inherited: HashMap<Block, SavedBlock>,
    grace_ends: Option<Instant>,
    domain_grace_ends: Option<Instant>,
    /// The blocks of XRC domains. Each is shown as that of one member's endpoint.
    domain_blocks: BTreeSet<Block>,
    retired: Retired,
    /// What the endpoints that have ended had counted, by [`Endpoint::counts_for`].
    ended: HashMap<Option<u32>, Totals>,
    at_reset: HashMap<Option<u32>, Totals>,
    groups: Groups,
    directory: Page,
    directory_fd: OwnedFd,
    saved: Table<SavedBlock>,
    outputs: Outputs<Output>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Output {
    /// An endpoint has got a block, or endpoints or blocks have gone.
    OwnersChanged,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct SavedBlock {
    block: u16,
    endpoint: u64,
    user: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    domain: Option<DomainName>,
}

/// What an XRC domain is found by.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct DomainName {
    pub device: u32,
    pub inode: Option<Inode>,
}

impl Row for SavedBlock {
    type Key = u16;

    fn key(&self) -> u16 {
        self.block
    }
}

impl Endpoints {
    pub fn new() -> io::Result<Self> {
        let (directory, directory_fd) =
            Page::create("uhca-directory", Directory::WORDS, Rights::Read)?;
        Directory(&directory).start_generations(epoch_nanos());
        Ok(Self {
            all: HashMap::new(),
            free: FreeBlocks::new(),
            inherited: HashMap::new(),
            grace_ends: None,
            domain_grace_ends: None,
            domain_blocks: BTreeSet::new(),
            retired: Retired::default(),
            ended: HashMap::new(),
            at_reset: HashMap::new(),
            groups: Groups::default(),
            directory,
            directory_fd,
            saved: Table::default(),
            outputs: Outputs::default(),
        })
    }

    pub fn output(&mut self) -> Option<Output> {
        self.outputs.pop()
    }

    pub fn directory(&self) -> Directory<'_> {
        Directory(&self.directory)
    }

    pub fn share_directory(&self) -> Result<OwnedFd> {
        self.directory_fd.try_clone().map_err(Refusal::failed("share a page"))
    }

    pub fn add(&mut self, caller: &Caller, id: EndpointId, counters: BorrowedFd) -> Result<()> {
        let &Caller { id: owner, user, is_trusted, .. } = caller;
        let account = caller.account.clone();
        if id.0 == 0 || self.all.contains_key(&id) || self.retired.was_anothers(id, user.id()) {
            return Err(Refusal::new(Errno::EEXIST, "that endpoint number is taken"));
        }
        if self.all.len() >= MAX_ENDPOINTS {
            let reason = format!("all {MAX_ENDPOINTS} endpoints are in use; end some programs");
            return Err(Refusal::new(Errno::ENOSPC, reason));
        }
        let claims = vec![account.claim(Resource::Endpoints, 1)?];
        let counters = Page::open(counters, CounterPage::WORDS, Rights::Read)
            .map(Rc::new)
            .map_err(Refusal::failed("map the counter page"))?;
        let counts_for = (!is_trusted).then_some(user.id());
        self.all.insert(
            id,
            Endpoint {
                owner,
                user,
                counts_for,
                account,
                claims,
                blocks: Vec::new(),
                counters,
                port_clocks: None,
            },
        );
        Ok(())
    }

    pub fn share_port_clocks(&mut self, id: EndpointId) -> Result<OwnedFd> {
        let user = self.all.get(&id).map(|endpoint| endpoint.user.id());
        let mut of_user = self.all.values().filter(|it| Some(it.user.id()) == user);
        let page = match of_user.find_map(|it| it.port_clocks.clone()) {
            Some(page) => page,
            None => Page::create("uhca-port-clocks", PortClocks::WORDS, Rights::ReadWrite)
                .map(|(_, fd)| Rc::new(fd))
                .map_err(Refusal::failed("make a page"))?,
        };
        self.all.entry(id).and_modify(|endpoint| endpoint.port_clocks = Some(page.clone()));
        page.try_clone().map_err(Refusal::failed("share a page"))
    }

    pub fn owner(&self, id: EndpointId) -> Option<ConnectionId> {
        self.all.get(&id).map(|endpoint| endpoint.owner)
    }

    /// Returns the connection's endpoints, each with its counter page.
    pub fn pages_of(&self, owner: ConnectionId) -> impl Iterator<Item = (EndpointId, &Rc<Page>)> {
        let own = self.all.iter().filter(move |(_, endpoint)| endpoint.owner == owner);
        own.map(|(id, endpoint)| (*id, &endpoint.counters))
    }

    pub fn members(&self, group: &[u8; 16]) -> Vec<Member> {
        self.groups.members(group)
    }

    /// Returns the endpoint's blocks, with those that it had from the last daemon, while they are kept for it.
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
        let block = self.take_block()?;
        self.assign(block, id, claim);
        Ok(block)
    }

    /// Takes a free block, which the caller then assigns.
    pub fn take_block(&mut self) -> Result<Block> {
        // A free block that has an owner in the directory is kept for a client of the last daemon.
        let directory = Directory(&self.directory);
        self.free.take(|it| directory.owner(it).is_none()).ok_or_else(|| {
            Refusal::new(Errno::ENOSPC, "all QP numbers are in use; end some programs")
        })
    }

    /// As [`Self::take_block`], for the block that one of the user's domains had from the last daemon.
    pub fn take_domain_block_back(&mut self, user: User, block: Block) -> Result<()> {
        let was_its = |it: &SavedBlock| it.domain.is_some() && it.user == user.id();
        if self.inherited.get(&block).is_some_and(was_its) && self.free.take_this(block) {
            Ok(())
        } else {
            Err(not_kept())
        }
    }

    /// Whether the last daemon's clients may be about to bring this domain back.
    pub fn expects_domain(&self, user: User, name: DomainName, now: Instant) -> bool {
        name.inode.is_some()
            && self.domain_grace_ends.is_some_and(|end| now < end)
            && self.inherited.values().any(|it| it.domain == Some(name) && it.user == user.id())
    }

    /// Gives a domain a block that has been taken, or its block another `home`.
    pub fn assign_to_domain(
        &mut self,
        block: Block,
        name: DomainName,
        user: User,
        home: EndpointId,
    ) {
        if self.domain_blocks.insert(block) || self.directory().owner(block) != Some(home) {
            self.show(SavedBlock {
                block: block.0,
                endpoint: home.0,
                user: user.id(),
                domain: Some(name),
            });
        }
    }

    pub fn free_domain_block(&mut self, block: Block) {
        self.domain_blocks.remove(&block);
        hide(Directory(&self.directory), block);
        self.free.give_back(block);
        self.saved.delete(&block.0);
        self.outputs.push_once(Output::OwnersChanged);
    }

    /// Returns the blocks of the domains whose home the endpoint is.
    pub fn domain_blocks(&self, id: EndpointId) -> impl Iterator<Item = Block> {
        self.domain_blocks.iter().copied().filter(move |it| self.directory().owner(*it) == Some(id))
    }

    pub fn reclaim_block(
        &mut self,
        asker: ConnectionId,
        id: EndpointId,
        block: Block,
    ) -> Result<()> {
        self.check_owner(asker, id)?;
        let claim = self.all[&id].account.claim(Resource::Blocks, 1)?;
        let user = self.all[&id].user.id();
        let was_its =
            |it: &SavedBlock| it.endpoint == id.0 && it.user == user && it.domain.is_none();
        if !self.inherited.get(&block).is_some_and(was_its) || !self.free.take_this(block) {
            return Err(not_kept());
        }
        self.assign(block, id, claim);
        Ok(())
    }

    pub fn set_membership(
        &mut self,
        asker: ConnectionId,
        member: Member,
        group: [u8; 16],
        joins: bool,
    ) -> Result<()> {
        self.check_owner(asker, member.endpoint)?;
        if self.groups.set(member, group, joins, &self.all[&member.endpoint].account)? {
            self.directory().advance_generation();
        }
        Ok(())
    }

    fn assign(&mut self, block: Block, id: EndpointId, claim: Claim) {
        let endpoint = self.all.get_mut(&id).expect("its owner has been checked");
        endpoint.blocks.push(block);
        endpoint.claims.push(claim);
        let user = endpoint.user.id();
        self.show(SavedBlock { block: block.0, endpoint: id.0, user, domain: None });
    }

    /// Enters a block's owner into the directory and the log.
    fn show(&mut self, saved: SavedBlock) {
        let block = Block(saved.block);
        self.saved.put(saved);
        self.inherited.remove(&block);
        self.directory().set_domain_user(block, saved.domain.map(|_| saved.user));
        self.directory().set_owner(block, Some(EndpointId(saved.endpoint)));
        self.outputs.push_once(Output::OwnersChanged);
    }

    /// While clients of the last daemon are awaited, returns when that ends.
    pub fn deadline(&self) -> Option<Instant> {
        self.grace_ends
    }

    /// Stops showing the blocks of clients that have not come back. They may still reclaim them.
    pub fn expire(&mut self, now: Instant) {
        if self.grace_ends.take_if(|time| *time <= now).is_none() {
            return;
        }
        for &block in self.inherited.keys() {
            hide(Directory(&self.directory), block);
            self.saved.delete(&block.0);
        }
        self.outputs.push_once(Output::OwnersChanged);
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// What has been counted on one device, or on all, by those who are `wanted`: `None` for the
    /// daemon and its administrators, and else a user.
    pub fn totals(&self, device: Option<DeviceId>, wanted: impl Fn(Option<u32>) -> bool) -> Totals {
        let mut totals = Totals::default();
        self.ended.iter().filter(|(user, _)| wanted(**user)).for_each(|(_, it)| totals.merge(it));
        for endpoint in self.all.values().filter(|it| wanted(it.counts_for)) {
            totals.add(CounterPage(&endpoint.counters), |it| {
                device.is_none_or(|device| it == device)
            });
        }
        totals
    }

    /// As [`Self::totals`], but since each port's last reset.
    pub fn totals_since_reset(
        &self,
        device: DeviceId,
        wanted: impl Fn(Option<u32>) -> bool,
    ) -> Totals {
        let mut totals = self.totals(Some(device), &wanted);
        self.at_reset
            .iter()
            .filter(|(user, _)| wanted(**user))
            .for_each(|(_, it)| totals.subtract(it));
        totals
    }

    pub fn reset_counters(&mut self, device: DeviceId, port: Option<u8>) {
        let living = self.all.values().map(|endpoint| endpoint.counts_for);
        for user in BTreeSet::from_iter(self.ended.keys().copied().chain(living)) {
            let now = self.totals(Some(device), |it| it == user);
            let is_reset = |at, number| at == device && port.is_none_or(|port| port == number);
            self.at_reset.entry(user).or_default().take_from(now, is_reset);
        }
    }

    /// Drops the counts of devices that have been deleted.
    pub fn forget_deleted(&mut self, exists: impl Fn(DeviceId) -> bool) {
        for totals in self.ended.values_mut().chain(self.at_reset.values_mut()) {
            totals.retain(&exists);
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
                self.saved.delete(&block.0);
            }
            self.outputs.push_once(Output::OwnersChanged);
        }
    }
}

impl Persistent for Endpoints {
    fn log_file(&self) -> LogFile {
        LogFile::new("blocks.jsonl")
    }

    fn restore(&mut self, log: &[u8], now: Instant) -> anyhow::Result<()> {
        for saved in Table::<SavedBlock>::parse(log)? {
            if Block::ASSIGNABLE.contains(&saved.block) {
                self.retired.add(EndpointId(saved.endpoint), saved.user);
                self.directory().set_owner(Block(saved.block), Some(EndpointId(saved.endpoint)));
                self.inherited.insert(Block(saved.block), saved);
                self.directory()
                    .set_domain_user(Block(saved.block), saved.domain.map(|_| saved.user));
                self.saved.put(saved);
                self.grace_ends = Some(now + RECONNECT_GRACE);
                self.domain_grace_ends = Some(now + DOMAIN_GRACE);
            }
        }
        self.free.defer(|block| self.inherited.contains_key(block));
        Ok(())
    }

    fn take_changes(&mut self) -> Changes {
        self.saved.take_changes()
    }

    fn snapshot(&mut self) -> Option<Vec<u8>> {
        Some(self.saved.snapshot())
    }
}

fn hide(directory: Directory, block: Block) {
    directory.set_owner(block, None);
    directory.set_domain_user(block, None);
}

fn not_kept() -> Refusal {
    Refusal::new(Errno::EPERM, "those QP numbers were not kept for this process")
}

fn not_yours() -> Refusal {
    Refusal::new(Errno::EPERM, "that endpoint was not added on this connection")
}
