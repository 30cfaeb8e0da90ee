//! Which endpoints have a QP in which multicast group.

use std::collections::{BTreeMap, BTreeSet};

use nix::errno::Errno;
use uhca_control::directory::EndpointId;

use crate::refusal::{Refusal, Result};

/// Twice what a provider allows itself.
const MAX_PER_ENDPOINT: usize = 2048;

type Group = [u8; 16];

#[derive(Default)]
pub struct Groups(BTreeMap<EndpointId, BTreeSet<Group>>);

impl Groups {
    pub fn set(&mut self, endpoint: EndpointId, group: Group, member: bool) -> Result<()> {
        let groups = self.0.entry(endpoint).or_default();
        if !member {
            groups.remove(&group);
        } else if groups.len() < MAX_PER_ENDPOINT {
            groups.insert(group);
        } else {
            return Err(Refusal::new(Errno::ENOMEM, "the process is in too many multicast groups"));
        }
        Ok(())
    }

    pub fn members(&self, group: &Group) -> Vec<EndpointId> {
        self.0.iter().filter(|(_, groups)| groups.contains(group)).map(|(id, _)| *id).collect()
    }

    /// Says whether the endpoint was in any group.
    pub fn forget(&mut self, endpoint: EndpointId) -> bool {
        self.0.remove(&endpoint).is_some_and(|groups| !groups.is_empty())
    }
}
