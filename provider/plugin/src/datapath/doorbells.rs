//! The threads that local peers wake.
//!
//! Whoever has a doorbell can keep its owner from waking. So peers of other users get a second one,
//! whose thread starts with the first such peer and never sleeps for long.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::time::Duration;

use nix::errno::Errno;
use uhca_control::directory::EndpointId;
use uhca_hal::shm::Doorbell;

use super::Adapter;
use super::rounds::Rounds;
use crate::thread::Thread;
use crate::{boundary, fork};

const SHARDS: u32 = (1 << EndpointId::PER_PROCESS) - 1;
/// The bits with which the process rings for itself.
const OTHER_USER: u32 = 1 << 30;
const RETRY: u32 = 1 << 29;

/// How often the links are searched for peers that have died.
const SWEEP: Duration = Duration::from_secs(1);
/// The most that one user can delay the wake-up that another has asked for.
const DISTRUST: Duration = Duration::from_millis(20);
/// How soon a link that could not be made is tried again.
const PAUSE: Duration = Duration::from_millis(5);

pub struct Doorbells {
    own_user: Doorbell,
    other_users: Doorbell,
}

impl Doorbells {
    /// With the files for the daemon.
    pub fn new() -> io::Result<(Self, [OwnedFd; 2])> {
        let ((own_user, first), (other_users, second)) = (Doorbell::create()?, Doorbell::create()?);
        Ok((Self { own_user, other_users }, [first, second]))
    }

    pub fn expect_other_user(&self) {
        self.own_user.ring(OTHER_USER);
    }

    pub fn retry_soon(&self) {
        self.own_user.ring(RETRY);
    }

    pub fn wake_all(&self) {
        [&self.own_user, &self.other_users].iter().for_each(|it| it.ring(RETRY));
    }
}

/// The body of the first thread.
pub fn answer(adapter: &'static Adapter) {
    let doorbells = &adapter.doorbells;
    let (mut own, mut second, mut is_wanted) = (Porter::new(adapter), None, false);
    let answer_others = move || {
        let mut porter = Porter::new(adapter);
        let mut turn = || porter.turn(&doorbells.other_users, DISTRUST);
        while boundary::guard(&mut turn) != Err(Errno::EBADF) {}
    };
    let mut longest = SWEEP;
    let mut turn = || {
        let rung = own.turn(&doorbells.own_user, longest)?;
        is_wanted |= rung & OTHER_USER != 0;
        if is_wanted && second.is_none() {
            second = Thread::spawn("uhca-others", answer_others).ok();
        }
        let is_behind = rung & RETRY != 0 || is_wanted && second.is_none();
        longest = if is_behind { PAUSE } else { SWEEP };
        Ok(())
    };
    doorbells.own_user.attend(|| while boundary::guard(&mut turn) != Err(Errno::EBADF) {});
    second.into_iter().for_each(Thread::join);
}

struct Porter {
    adapter: &'static Adapter,
    rounds: Rounds,
    next_sweep: Duration,
    /// When all shards are next served, whether or not anybody has rung for them.
    next_look: Duration,
}

impl Porter {
    fn new(adapter: &'static Adapter) -> Self {
        let later = super::now() + SWEEP;
        Self { adapter, rounds: Rounds::default(), next_sweep: later, next_look: later }
    }

    /// Gives the bits that were rung. EBADF ends the thread.
    fn turn(&mut self, doorbell: &Doorbell, longest: Duration) -> nix::Result<u32> {
        let (adapter, before) = (self.adapter, super::now());
        self.next_look = self.next_look.min(before + longest);
        let left = self.next_look.saturating_sub(before);
        let rung = doorbell.wait(self.rounds.patience().map_or(left, |it| it.min(left)));
        if adapter.is_ending.load(Ordering::Acquire) || adapter.is_inherited() {
            return Err(Errno::EBADF);
        }
        // A shard writes to pipes and sockets, whose numbers may be the program's by now.
        if !adapter.reserve.is_intact() {
            fork::disown_all();
            return Err(Errno::EBADF);
        }
        let (now, mut due) = (super::now(), rung & SHARDS);
        if now >= self.next_look {
            self.next_look = now + longest;
            due |= adapter.shards().filter(|it| it.is_armed()).map(|it| it.bit()).sum::<u32>();
        }
        if rung & Doorbell::HANG_UP != 0 || now >= self.next_sweep {
            self.next_sweep = now + SWEEP;
            for shard in adapter.shards() {
                if shard.with(|endpoint| endpoint.backend.shm.find_departed()) == Ok(true) {
                    due |= shard.bit();
                }
            }
        }
        self.rounds.finish(adapter, due);
        Ok(rung)
    }
}
