//! The users of endpoints that have ended.
//!
//! Every user can read endpoints' numbers in the directory, and peers go on sending to one that has
//! gone. So another user must not get that number.

use std::collections::{HashMap, VecDeque};

use uhca_pages::directory::{Block, EndpointId};

/// The limit is for each user, so that nobody can push out another's.
const KEPT: usize = Block::COUNT;

#[derive(Default)]
pub struct Retired {
    users: HashMap<EndpointId, u32>,
    oldest_first: HashMap<u32, VecDeque<EndpointId>>,
}

impl Retired {
    pub fn add(&mut self, id: EndpointId, user: u32) {
        if self.users.insert(id, user).is_some() {
            return;
        }
        let ids = self.oldest_first.entry(user).or_default();
        ids.push_back(id);
        if ids.len() > KEPT
            && let Some(oldest) = ids.pop_front()
        {
            self.users.remove(&oldest);
        }
    }

    pub fn was_anothers(&self, id: EndpointId, user: u32) -> bool {
        self.users.get(&id).is_some_and(|former| *former != user)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_pushes_out_only_its_own() {
        let mut retired = Retired::default();
        retired.add(EndpointId(1), 7);
        (2..=KEPT as u64 + 2).for_each(|id| retired.add(EndpointId(id), 8));
        assert!(retired.was_anothers(EndpointId(1), 8) && !retired.was_anothers(EndpointId(1), 7));
        assert!(!retired.was_anothers(EndpointId(2), 7) && retired.was_anothers(EndpointId(3), 7));
    }
}
