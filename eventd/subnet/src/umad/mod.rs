//! What the kernel's `ib_mad` and `ib_umad` do for programs: agents, transaction ids, retries, RMPP.
//!
//! Messages go in by [`MadLayer::write`] and come out by [`MadLayer::read`]. Datagrams go straight
//! into the [`Fabric`], and whoever drains its outputs hands them to [`MadLayer::deliver`].

mod address;
mod agents;
mod issm;
mod receiving;
mod rmpp;
mod sa_client;
mod sending;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use rustc_hash::FxHashMap;
use uhca_control::fabric::PortId;
use uhca_control::umad::{FileId, Header, MAX_AGENTS};

pub use self::agents::Refused;
use self::agents::{Agent, AgentId};
pub use self::issm::Issm;
use self::receiving::{Reception, ReceptionKey};
pub use self::sa_client::{SaAnswer, SaQuery};
use self::sending::{Send, SendKey};
use crate::fabric::Fabric;

/// What a message or a transfer counts for, besides its bytes.
const OVERHEAD: usize = 1024;

/// What one `read` or `write` moves.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    pub header: Header,
    pub bytes: Vec<u8>,
}

struct File {
    port: PortId,
    agents: [Option<AgentId>; MAX_AGENTS],
    unread: VecDeque<Message>,
    /// What `unread` counts for.
    backlog: usize,
    /// What the transfers of its agents count for.
    under_way: usize,
}

/// A deadline, and a number that tells it from equal ones.
type Due = (Instant, u64);

enum Timer {
    Send(SendKey),
    Reception(ReceptionKey),
}

/// The umad files of all ports of a fabric. A file that is not open is ignored.
pub struct MadLayer {
    budget: usize,
    files: FxHashMap<FileId, File>,
    agents: FxHashMap<AgentId, Agent>,
    /// The agents that take requests.
    servers: FxHashMap<PortId, Vec<AgentId>>,
    sends: BTreeMap<SendKey, Box<Send>>,
    receptions: FxHashMap<ReceptionKey, Reception>,
    timers: BTreeMap<Due, Timer>,
    readable: Vec<FileId>,
    sa_answers: VecDeque<SaAnswer>,
    last_agent: AgentId,
    serial: u64,
}

impl MadLayer {
    /// Each file may have about `budget` bytes unread, and as many under way.
    pub fn new(budget: usize) -> Self {
        let last_agent = AgentId(0);
        let serial = 0;
        Self {
            budget,
            files: Default::default(),
            agents: Default::default(),
            servers: Default::default(),
            sends: Default::default(),
            receptions: Default::default(),
            timers: Default::default(),
            readable: Default::default(),
            sa_answers: Default::default(),
            last_agent,
            serial,
        }
    }

    pub fn open(&mut self, id: FileId, port: PortId) {
        self.files.insert(
            id,
            File {
                port,
                agents: Default::default(),
                unread: Default::default(),
                backlog: 0,
                under_way: 0,
            },
        );
    }

    /// Ends the file's agents, and all that they have under way.
    pub fn close(&mut self, id: FileId) {
        for number in 0..MAX_AGENTS as u32 {
            let _ = self.unregister(id, number);
        }
        self.files.remove(&id);
    }

    /// A file that has got a message while it had none.
    pub fn next_readable(&mut self) -> Option<FileId> {
        self.readable.pop()
    }

    pub fn read(&mut self, id: FileId) -> Option<Message> {
        let file = self.files.get_mut(&id)?;
        let message = file.unread.pop_front()?;
        file.backlog -= OVERHEAD + message.bytes.len();
        Some(message)
    }

    /// When [`Self::expire`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.first_key_value().map(|((time, _), _)| *time)
    }

    pub fn expire(&mut self, fabric: &mut Fabric, now: Instant) {
        while let Some(entry) = self.timers.first_entry().filter(|entry| entry.key().0 <= now) {
            match entry.remove() {
                Timer::Send(key) => self.retry(fabric, key, now),
                Timer::Reception(key) => self.expire_reception(fabric, key, now),
            }
        }
    }

    fn start_timer(&mut self, time: Instant, timer: Timer) -> Due {
        self.serial += 1;
        self.timers.insert((time, self.serial), timer);
        (time, self.serial)
    }

    fn file_of(&mut self, agent: AgentId) -> &mut File {
        self.files.get_mut(&self.agents[&agent].file).expect("a file outlives its agents")
    }

    fn enqueue(&mut self, agent: AgentId, mut message: Message) {
        let Agent { file: id, number, .. } = self.agents[&agent];
        if sa_client::is_own(id) {
            return self.sa_answers.push_back(SaAnswer::of(message));
        }
        message.header.agent = number;
        let file = self.file_of(agent);
        file.backlog += OVERHEAD + message.bytes.len();
        file.unread.push_back(message);
        if file.unread.len() == 1 {
            self.readable.push(id);
        }
    }
}
