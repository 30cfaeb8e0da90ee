//! Which endpoints have a QP in which multicast group.

use std::collections::BTreeMap;

use nix::errno::Errno;
use uhca_control::directory::EndpointId;

use crate::quota::{Account, Claim, Resource};
use crate::refusal::{Refusal, Result};

/// This is twice what a provider allows itself.
const MAX_PER_ENDPOINT: usize = 2048;

type Group = [u8; 16];

#[derive(Default)]
pub struct Groups(BTreeMap<EndpointId, BTreeMap<Group, Claim>>);

impl Groups {
    /// Says whether anything has changed.
    pub fn set(
        &mut self,
        endpoint: EndpointId,
        group: Group,
        member: bool,
        account: &Account,
    ) -> Result<bool> {
        let groups = self.0.entry(endpoint).or_default();
        if groups.contains_key(&group) == member {
            return Ok(false);
        }
        if !member {
            groups.remove(&group);
        } else if groups.len() < MAX_PER_ENDPOINT {
            groups.insert(group, account.claim(Resource::Memberships, 1)?);
        } else {
            return Err(Refusal::new(Errno::ENOMEM, "the process is in too many multicast groups"));
        }
        Ok(true)
    }

    pub fn members(&self, group: &Group) -> Vec<EndpointId> {
        self.0.iter().filter(|(_, groups)| groups.contains_key(group)).map(|(id, _)| *id).collect()
    }

    /// Says whether the endpoint was in any group.
    pub fn forget(&mut self, endpoint: EndpointId) -> bool {
        self.0.remove(&endpoint).is_some_and(|groups| !groups.is_empty())
    }
}
