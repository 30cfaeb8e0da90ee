//! Who gets which datagram.

use uhca_control::fabric::PortId;
use uhca_control::umad::{FileId, MAX_AGENTS, Registration};
use uhca_wire::mad::rmpp::{OUI_CLASSES, field};
use uhca_wire::mad::{Mad, header};

use super::MadLayer;

/// The upper half of the transaction id of each of the agent's requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct AgentId(pub u32);

#[derive(Clone, Copy)]
pub(super) struct Agent {
    pub file: FileId,
    /// What the program calls it.
    pub number: u32,
    pub port: PortId,
    pub registration: Registration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    #[error("{0}")]
    Invalid(&'static str),
    #[error("the file has 32 agents already")]
    TooManyAgents,
    #[error("another agent on the port takes one of those methods")]
    MethodInUse,
    #[error("the file has no such agent")]
    NoAgent,
    #[error("the file is not open")]
    NotOpen,
}

impl MadLayer {
    /// Gives the agent's number in its file.
    pub fn register(&mut self, id: FileId, registration: Registration) -> Result<u32, Refused> {
        let file = self.files.get(&id).ok_or(Refused::NotOpen)?;
        registration.check().map_err(Refused::Invalid)?;
        let number = file.agents.iter().position(Option::is_none).ok_or(Refused::TooManyAgents)?;
        self.register_as(id, number, registration).map(|()| number as u32)
    }

    /// Opens a file with the agents that it had in another layer, by their numbers.
    pub fn reopen(
        &mut self,
        id: FileId,
        port: PortId,
        agents: &[Option<Registration>],
    ) -> Result<(), Refused> {
        self.open(id, port);
        let mut agents = (0..MAX_AGENTS).zip(agents).filter_map(|(at, it)| Some((at, (*it)?)));
        let registered = agents.try_for_each(|(number, registration)| {
            registration.check().map_err(Refused::Invalid)?;
            self.register_as(id, number, registration)
        });
        registered.inspect_err(|_| self.close(id))
    }

    fn register_as(
        &mut self,
        id: FileId,
        number: usize,
        registration: Registration,
    ) -> Result<(), Refused> {
        let port = self.files[&id].port;
        if self.server(port, &registration).is_some() {
            return Err(Refused::MethodInUse);
        }
        // The ids are given out in turn, so that a late response finds no successor of its agent.
        let agent = loop {
            self.last_agent.0 = self.last_agent.0 % 0xff_ffff + 1;
            if !self.agents.contains_key(&self.last_agent) {
                break self.last_agent;
            }
        };
        self.agents.insert(agent, Agent { file: id, number: number as u32, port, registration });
        self.file_of(agent).agents[number] = Some(agent);
        if registration.class != 0 && registration.methods != 0 {
            self.servers.entry(port).or_default().push(agent);
        }
        Ok(())
    }

    /// Ends what the agent has under way. What it has received can still be read.
    pub fn unregister(&mut self, id: FileId, number: u32) -> Result<(), Refused> {
        let agent = self.agent(id, number)?;
        self.cancel_sends(agent);
        self.cancel_receptions(agent);
        let file = self.file_of(agent);
        file.agents[number as usize] = None;
        let port = file.port;
        if let Some(servers) = self.servers.get_mut(&port) {
            servers.retain(|other| *other != agent);
        }
        self.agents.remove(&agent);
        Ok(())
    }

    pub(super) fn agent(&self, id: FileId, number: u32) -> Result<AgentId, Refused> {
        let file = self.files.get(&id).ok_or(Refused::NotOpen)?;
        file.agents.get(number as usize).copied().flatten().ok_or(Refused::NoAgent)
    }

    /// The agent that a datagram is for.
    pub(super) fn addressee(&self, port: PortId, mad: &Mad) -> Option<AgentId> {
        if mad.is_response() {
            let id = AgentId((mad.tid() >> 32) as u32);
            return self.agents.get(&id).filter(|agent| agent.port == port).map(|_| id);
        }
        let wanted = Registration {
            class: mad.class(),
            class_version: mad.get(header::CLASS_VERSION) as u8,
            methods: 1 << mad.method(),
            oui: mad.get(field::OUI) as u32,
            ..Registration::default()
        };
        self.server(port, &wanted)
    }

    /// An agent that takes some of what `wanted` asks for.
    fn server(&self, port: PortId, wanted: &Registration) -> Option<AgentId> {
        self.servers.get(&port)?.iter().copied().find(|id| {
            let own = &self.agents[id].registration;
            (own.class, own.class_version) == (wanted.class, wanted.class_version)
                && own.methods & wanted.methods != 0
                && (own.oui == wanted.oui || !OUI_CLASSES.contains(&own.class))
        })
    }
}
