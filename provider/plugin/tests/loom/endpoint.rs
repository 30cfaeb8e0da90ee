//! A model of an endpoint and its one link. The real doorbell has its own tests in `uhca-drivers`.

use loom::sync::atomic::Ordering::{AcqRel, Acquire};
use loom::sync::atomic::{AtomicBool, AtomicU32};
use real::sync::Arc;
use real::time::Duration;
use uhca_engine::{Backoff, Caller, Engine, Error, SendRequest};
use uhca_wire::Qpn;

/// In the word of a [`Link`], this bit says that the reader wants a wake-up.
const ASLEEP: u32 = 1 << 31;

#[derive(Default)]
pub struct Link {
    /// The packets in the ring and [`ASLEEP`]. One word orders them, as the doorbell's fences do.
    pub word: AtomicU32,
    pub doorbell: AtomicBool,
    /// A fault for the check to find: only the first request for a wake-up counts.
    pub rings_once: bool,
}

impl Link {
    pub fn send(&self) {
        let before = self.word.fetch_update(AcqRel, Acquire, |word| Some((word & !ASLEEP) + 1));
        if before.unwrap() & ASLEEP != 0 {
            self.doorbell.swap(true, AcqRel);
        }
    }

    pub fn take_wake_up(&self) -> bool {
        self.doorbell.swap(false, AcqRel)
    }

    pub fn unread(&self) -> u32 {
        self.word.fetch_add(0, AcqRel) & !ASLEEP
    }
}

#[derive(Default)]
pub struct Activity {
    pub any: bool,
    pub one_sided: bool,
    pub cost: u32,
}

pub struct Endpoint {
    pub engine: Engine,
    link: &'static Link,
    pub owes_ack: bool,
    pub lingering: Backoff,
    pub spinning: Backoff,
}

impl Endpoint {
    pub fn new(link: &'static Link) -> Self {
        link.word.fetch_or(ASLEEP, AcqRel);
        let engine = Engine::new(Arc::default(), Arc::default(), Arc::new(Duration::default));
        Self {
            engine,
            link,
            owes_ack: false,
            lingering: Backoff::default(),
            spinning: Backoff::default(),
        }
    }

    pub fn arm(&mut self, wake: bool) {
        match wake && !self.link.rings_once {
            true => self.link.word.fetch_or(ASLEEP, AcqRel),
            false => self.link.word.fetch_and(!ASLEEP, AcqRel),
        };
    }

    pub fn receive(&mut self) -> Activity {
        let any = self.link.unread() > 0;
        if any {
            self.link.word.fetch_sub(1, AcqRel);
        }
        self.owes_ack |= any;
        Activity { any, one_sided: false, cost: 1 }
    }

    /// The ACK waits whenever the engine is allowed to let it.
    pub fn post(&mut self, _: Qpn, _: &mut SendRequest, caller: Caller) -> Result<(), Error> {
        self.transmit(caller);
        Ok(())
    }

    pub fn transmit(&mut self, caller: Caller) {
        self.owes_ack &= caller == Caller::Answering;
    }

    pub fn kick_peers(&mut self) -> bool {
        false
    }

    pub fn has_loans(&mut self) -> bool {
        false
    }

    pub fn catch_up(&mut self) -> Activity {
        let backlog = self.link.unread();
        (0..backlog).for_each(|_| _ = self.receive());
        self.transmit(Caller::Leaving);
        Activity { any: backlog > 0, one_sided: false, cost: 1 }
    }

    pub fn woken(&mut self, _: u32) -> Activity {
        Activity::default()
    }
}
