//! Which endpoints have a QP in which multicast group, and on which ports.

use std::collections::BTreeMap;

use nix::errno::Errno;
use uhca_control::message::Member;
use uhca_pages::device::DevicePort;
use uhca_pages::directory::EndpointId;

use crate::quota::{Account, Claim, Resource};
use crate::refusal::{Refusal, Result};

/// This is twice what a provider allows itself.
const MAX_PER_ENDPOINT: usize = 2048;

type Group = [u8; 16];

#[derive(Default)]
pub struct Groups(BTreeMap<EndpointId, BTreeMap<(Group, DevicePort), Claim>>);

impl Groups {
    /// Says whether anything has changed.
    pub fn set(
        &mut self,
        Member { endpoint, port }: Member,
        group: Group,
        member: bool,
        account: &Account,
    ) -> Result<bool> {
        let groups = self.0.entry(endpoint).or_default();
        if groups.contains_key(&(group, port)) == member {
            return Ok(false);
        }
        if !member {
            groups.remove(&(group, port));
        } else if groups.len() < MAX_PER_ENDPOINT {
            groups.insert((group, port), account.claim(Resource::Memberships, 1)?);
        } else {
            return Err(Refusal::new(Errno::ENOMEM, "the process is in too many multicast groups"));
        }
        Ok(true)
    }

    pub fn members(&self, group: &Group) -> Vec<Member> {
        let first = (*group, DevicePort::from_word(0));
        let mut members = Vec::new();
        for (&endpoint, groups) in &self.0 {
            let joined = groups.range(first..).take_while(|((it, _), _)| it == group);
            members.extend(joined.map(|(&(_, port), _)| Member { endpoint, port }));
        }
        members
    }

    /// Says whether the endpoint was in any group.
    pub fn forget(&mut self, endpoint: EndpointId) -> bool {
        self.0.remove(&endpoint).is_some_and(|groups| !groups.is_empty())
    }
}
