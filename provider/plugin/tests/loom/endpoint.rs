//! A model of an endpoint and its one link. The real doorbell has its own tests in `uhca-hal`.

use loom::sync::atomic::Ordering::{AcqRel, Acquire};
use loom::sync::atomic::{AtomicBool, AtomicU32};
use real::sync::Arc;
use real::time::Duration;
use uhca_control::directory::EndpointId;
use uhca_engine::{Caller, Engine};
use uhca_hal::{Arrival, Backend, Memory, Profile, Refusal, Route};
use uhca_wire::Header;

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

pub struct Doorbell(&'static Link);

impl Backend for Doorbell {
    fn arm(&mut self, wake: bool) {
        match wake && !self.0.rings_once {
            true => self.0.word.fetch_or(ASLEEP, AcqRel),
            false => self.0.word.fetch_and(!ASLEEP, AcqRel),
        };
    }

    fn profile(&mut self, _: &mut Route) -> Profile {
        unreachable!()
    }

    fn transmit(&mut self, _: &mut Route, _: &Header, _: &[Memory]) -> Result<(), Refusal> {
        unreachable!()
    }

    fn flush(&mut self) {}

    fn receive(&mut self, _: &mut impl FnMut(&Arrival)) -> bool {
        unreachable!()
    }

    fn woken(&mut self, _: u32) {}
}

#[derive(Default)]
pub struct Activity {
    pub any: bool,
    pub one_sided: bool,
}

pub struct Endpoint {
    pub engine: Engine,
    pub backend: Doorbell,
    pub owes_ack: bool,
}

impl Endpoint {
    pub fn new(link: &'static Link) -> Self {
        link.word.fetch_or(ASLEEP, AcqRel);
        let engine = Engine::new(Arc::default(), Arc::default(), Arc::new(Duration::default));
        Self { engine, backend: Doorbell(link), owes_ack: false }
    }

    pub fn id(&self) -> EndpointId {
        EndpointId(1)
    }

    pub fn receive(&mut self) -> Activity {
        let any = self.backend.0.unread() > 0;
        if any {
            self.backend.0.word.fetch_sub(1, AcqRel);
        }
        self.owes_ack |= any;
        Activity { any, one_sided: false }
    }

    /// The ACK waits whenever the engine is allowed to let it.
    pub fn transmit(&mut self, caller: Caller) {
        self.owes_ack &= caller == Caller::Answering;
    }

    pub fn round_cost(&self) -> u32 {
        1
    }

    pub fn catch_up(&mut self) -> Activity {
        let backlog = self.backend.0.unread();
        (0..backlog).for_each(|_| _ = self.receive());
        self.transmit(Caller::Leaving);
        Activity { any: backlog > 0, one_sided: false }
    }

    pub fn woken(&mut self, _: u32) -> Activity {
        Activity::default()
    }
}
