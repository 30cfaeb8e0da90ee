//! The GIDs that `uhca inject gid` has moved.

use nix::errno::Errno;
use uhca_control::admin::Cause;
use uhca_control::event::EventKind;
use uhca_link::port::{Event, GidMove};

use super::Device;
use crate::peer::Scope;
use crate::refusal::{Refusal, Result};

/// So many moves of one port can wait to be undone.
const MAX_MOVES: usize = 1024;
const GID_CHANGE: Event = Event { kind: EventKind::GidChange, cause: Cause::Injected };

impl Device {
    pub fn move_gid(&mut self, number: u8, scope: Scope, from: u8, to: Option<u8>) -> Result<()> {
        self.check_movable(number)?;
        let name = format!("{}/{number}", self.info.name);
        if self.gid_moves(number).count() >= MAX_MOVES {
            let reason = format!("the GIDs of {name} have moved {MAX_MOVES} times; clear that");
            return Err(Refusal::new(Errno::ENOSPC, reason));
        }
        let done = self.ports_mut()[usize::from(number - 1)].move_gid(from, to).map_err(|why| {
            let reason = format!("{name}: {why}; `uhca link show --json` lists the GIDs");
            Refusal::new(Errno::EINVAL, reason)
        })?;
        self.gid_moves.push((number, scope, done));
        self.page().set_moved_gids(number, true);
        self.announce(number, &[GID_CHANGE]);
        Ok(())
    }

    /// Undoes a connection's moves, or for the permanent scope all of them, the last one first.
    pub fn restore_gids(&mut self, number: u8, scope: Scope) -> Result<()> {
        self.check_movable(number)?;
        let is_ended = |other| scope == Scope::Permanent || scope == other;
        let ended = self.gid_moves.extract_if(.., |it| it.0 == number && is_ended(it.1));
        let ended: Vec<_> = ended.map(|(.., done)| done).collect();
        let mut has_changed = false;
        for done in ended.into_iter().rev() {
            has_changed |= self.ports_mut()[usize::from(number - 1)].undo_gid_move(done);
        }
        self.page().set_moved_gids(number, self.gid_moves(number).next().is_some());
        self.announce(number, has_changed.then_some(GID_CHANGE).as_slice());
        Ok(())
    }

    /// The moves of a port, in their order.
    pub fn gid_moves(&self, number: u8) -> impl DoubleEndedIterator<Item = (Scope, GidMove)> {
        self.gid_moves.iter().filter(move |it| it.0 == number).map(|&(_, scope, it)| (scope, it))
    }

    /// Says whether the scope had any.
    pub(super) fn end_gid_moves(&mut self, ended: Scope) -> bool {
        let mut any = false;
        for number in 1..=self.ports().len() as u8 {
            if self.gid_moves(number).any(|(scope, _)| scope == ended) {
                any |= self.restore_gids(number, ended).is_ok();
            }
        }
        any
    }

    fn check_movable(&self, number: u8) -> Result<()> {
        self.check_own("its GID table is the kernel's")?;
        self.check_port(number)?;
        if self.hca().is_none() {
            return Ok(());
        }
        let reason = "only the GIDs of an Ethernet port move; on InfiniBand the manager sets them";
        Err(Refusal::new(Errno::EOPNOTSUPP, reason))
    }
}
