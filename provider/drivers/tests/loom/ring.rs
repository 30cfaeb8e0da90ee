//! A model of `shm/ring.rs`, with its orderings: a sequence number publishes each slot, and the
//! reader's cursor, of which the writer keeps a copy, frees it.

use loom::sync::atomic::AtomicU64;
use loom::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};
use loom::thread::{spawn, yield_now};

use crate::stand_ins::{Plain, check, share};

pub const SLOTS: u64 = 2;

#[derive(Default)]
pub struct Ring {
    slots: [(AtomicU64, Plain); SLOTS as usize],
    consumed: AtomicU64,
    /// The step that does without its ordering.
    weakened: &'static str,
}

#[derive(Default)]
pub struct Writer {
    pub written: u64,
    consumed: u64,
}

impl Ring {
    fn order(&self, step: &str, order: Ordering) -> Ordering {
        if step == self.weakened { Relaxed } else { order }
    }

    /// Says whether there was room.
    pub fn write(&self, writer: &mut Writer) -> bool {
        if writer.written - writer.consumed == SLOTS {
            writer.consumed = self.consumed.load(self.order("reserve", Acquire));
            if writer.written - writer.consumed == SLOTS {
                return false;
            }
        }
        let (sequence, payload) = &self.slots[(writer.written % SLOTS) as usize];
        writer.written += 1;
        payload.replace(writer.written);
        sequence.store(writer.written, self.order("publish", Release));
        true
    }

    /// Says whether there was a message, which must be the next.
    pub fn read(&self, read: &mut u64) -> bool {
        let (sequence, payload) = &self.slots[(*read % SLOTS) as usize];
        if sequence.load(self.order("is_ready", Acquire)) != *read + 1 {
            return false;
        }
        *read += 1;
        assert_eq!(payload.replace(0), *read);
        self.consumed.store(*read, self.order("release", Release));
        true
    }
}

fn go_round(weakened: &'static str) {
    check(None, move || {
        let ring = share(Ring { weakened, ..Ring::default() });
        let writer = spawn(move || {
            let mut writer = Writer::default();
            while writer.written <= SLOTS {
                if !ring.write(&mut writer) {
                    yield_now();
                }
            }
        });
        let mut read = 0;
        while read <= SLOTS {
            if !ring.read(&mut read) {
                yield_now();
            }
        }
        writer.join().unwrap();
    });
}

#[test]
fn messages_arrive_whole_and_in_order_when_a_slot_is_used_again() {
    go_round("");
}

macro_rules! needs_its_ordering {
    ($($step:ident),+) => {
        mod needs_its_ordering {$(
            #[test]
            #[should_panic(expected = "Causality violation")]
            fn $step() {
                super::go_round(stringify!($step));
            }
        )+}
    };
}

needs_its_ordering!(reserve, publish, is_ready, release);
