//! Who does a shard's work, under the schedules that loom explores.
//!
//! `shard` is the product's own file. It gets loom's atomics and mutexes because this crate stands
//! in for `std`. The endpoint under it is a model: a ring that is a count, and a doorbell.

#![no_std]

extern crate self as std;
extern crate self as uhca_sys;
extern crate std as real;

#[allow(dead_code)]
#[path = "../../src/runtime/shard.rs"]
mod shard;

mod endpoint;
mod stand_ins;

pub use real::*;
pub use stand_ins::{BiasedGuard, BiasedMutex, process, sync, thread};

use crate::endpoint::{self as pipeline, Endpoint, Link};
use crate::shard::Shard;
use crate::stand_ins::now;

struct World {
    shard: Shard,
    link: &'static Link,
}

impl World {
    /// The program has been spinning, so the progress thread has left the work to it.
    fn disarmed(link: Link) -> &'static Self {
        let world = Self::armed(link);
        (0..100).for_each(|_| world.shard.count_poll());
        world.shard.serve(None);
        assert!(!world.shard.is_armed());
        world
    }

    fn armed(link: Link) -> &'static Self {
        let link = &*boxed::Box::leak(boxed::Box::new(link));
        boxed::Box::leak(boxed::Box::new(Self { shard: Shard::new(0, Endpoint::new(link)), link }))
    }

    /// One turn of the progress thread, as in `rounds.rs`. Returns whether it may sleep for good.
    fn turn(&self) -> bool {
        let mut has_work = if self.link.take_wake_up() {
            self.shard.serve(Some(0))
        } else if self.shard.is_armed() {
            return true;
        } else {
            !self.shard.is_polled() && self.shard.serve(None)
        };
        while has_work {
            has_work = self.shard.serve(None);
        }
        false
    }

    /// Runs `program` beside a peer that sends and a turn of the progress thread. Then the program
    /// makes no more calls, and nothing may be left undone by the time that the thread sleeps.
    fn race(&'static self, sends: u32, program: impl FnOnce(&Shard)) {
        let peer = loom::thread::spawn(move || (0..sends).for_each(|_| self.link.send()));
        let progress = loom::thread::spawn(move || _ = self.turn());
        program(&self.shard);
        peer.join().unwrap();
        progress.join().unwrap();
        assert!((0..10).any(|_| self.turn()), "the progress thread never sleeps");
        assert_eq!(self.link.unread(), 0, "a packet was left");
        assert!(!self.shard.endpoint().unwrap().owes_ack, "an ACK was left");
    }
}

fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    // Unbounded, the models take too long. LOOM_MAX_PREEMPTIONS asks for more.
    builder.preemption_bound.get_or_insert(2);
    builder.max_branches = 100_000;
    builder.check(model);
}

#[test]
fn a_program_that_stops_polling_leaves_nothing() {
    check(|| World::disarmed(Link::default()).race(1, Shard::poll));
}

#[test]
fn a_program_that_starts_spinning_and_then_stops_leaves_nothing() {
    check(|| {
        let world = World::armed(Link::default());
        (0..100).for_each(|_| world.shard.count_poll());
        world.race(2, Shard::poll);
    });
}

#[test]
fn a_program_that_asks_for_an_event_leaves_nothing() {
    check(|| {
        World::disarmed(Link::default()).race(1, |shard| {
            shard.poll();
            shard.hand_over();
        });
    });
}

#[test]
fn a_program_that_spins_before_it_sleeps_leaves_nothing() {
    check(|| {
        World::armed(Link::default()).race(2, |shard| {
            let looks = real::cell::Cell::new(0);
            shard.spin_for_event(|| looks.replace(looks.get() + 1) > 0);
        });
    });
}

/// Each round takes one packet here, as it does when a packet stands for a large loan.
#[test]
fn a_long_backlog_is_not_left_when_the_program_asks_for_an_event() {
    check(|| {
        let world = World::disarmed(Link::default());
        (0..100).for_each(|_| world.link.send());
        world.shard.hand_over();
        world.race(0, |_| {});
    });
}

#[test]
fn a_post_beside_the_progress_thread_leaves_nothing() {
    check(|| {
        World::disarmed(Link::default()).race(1, |shard| {
            shard.poll();
            shard.post(|_| ()).unwrap();
        });
    });
}

/// The wire's thread serves the shard while the doorbell's does.
#[test]
fn two_threads_of_the_library_leave_nothing() {
    check(|| {
        let world = World::armed(Link::default());
        (0..100).for_each(|_| world.shard.count_poll());
        world.race(1, |shard| while shard.serve(None) {});
    });
}

#[test]
#[should_panic(expected = "a packet was left")]
fn the_check_finds_a_doorbell_that_is_not_armed_again() {
    check(|| World::armed(Link { rings_once: true, ..Link::default() }).race(2, |_| {}));
}
