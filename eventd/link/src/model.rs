//! The whole way from a kernel's link to consumers' pipes, against a simple model: what a consumer
//! reads is the series of states that the link really went through since it opened.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, Write};
use std::rc::Rc;
use std::time::Instant;

use proptest::prelude::*;
use uhca_control::event::{EventKind, EventRecord};
use uhca_pages::device::PortState;
use zerocopy::FromBytes;

use crate::netdev::{Change, Netdev, Netdevs, Update};
use crate::port::{Event, Port};
use crate::queue::EventQueue;

#[derive(Debug, Clone, Copy)]
enum Step {
    /// The carrier changes, and the kernel keeps that to itself for now.
    Carrier,
    /// The kernel's timer, or a poll, announces the present state.
    Announce,
    /// The kernel makes its answer to a question, and later queues it.
    Ask,
    Answer,
    Admin,
    /// The netdev is deleted, and another made under its name.
    Replace,
    Hold(bool),
    /// The netlink socket overflows: nothing more is queued until the daemon has emptied it.
    Overrun,
    /// The daemon reads one message.
    Receive,
    Open,
    Read(usize),
}

#[derive(Clone, Default)]
struct Pipe(Rc<RefCell<VecDeque<u32>>>);

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut records = self.0.borrow_mut();
        if records.len() == 3 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        records.push_back(EventRecord::read_from_bytes(bytes).unwrap().kind);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Consumer {
    queue: EventQueue<Pipe>,
    pipe: Pipe,
    believes_active: bool,
    /// The model's count of changes when it opened, and the events read since.
    opened_at: usize,
    read: usize,
}

impl Consumer {
    fn read(&mut self) -> bool {
        let Some(kind) = self.pipe.0.borrow_mut().pop_front() else { return false };
        let due = if self.believes_active { EventKind::PortErr } else { EventKind::PortActive };
        assert_eq!(kind, due as u32, "events alternate");
        self.believes_active = !self.believes_active;
        self.read += 1;
        self.queue.flush();
        true
    }
}

struct World {
    link: Netdev,
    carrier: bool,
    held: bool,
    socket: VecDeque<Update>,
    answer: Option<Netdev>,
    overrun: bool,
    netdevs: Netdevs,
    port: Port,
    consumers: Vec<Consumer>,
    /// The model: whether the port is truly active, and how often that has changed.
    active: bool,
    changes: usize,
    /// Whether a change has happened that the kernel left no trace of.
    traceless: bool,
}

impl World {
    fn new() -> Self {
        let link = Netdev {
            ifindex: 2,
            name: "v0".into(),
            admin_up: true,
            lower_up: true,
            ..Netdev::default()
        };
        let mut netdevs = Netdevs::default();
        netdevs.apply(Update::Link(link.clone()));
        let port = Port::new(&link);
        let socket = VecDeque::new();
        let consumers = Vec::new();
        let [carrier, active, held, overrun, traceless] = [true, true, false, false, false];
        Self {
            link,
            carrier,
            held,
            socket,
            answer: None,
            overrun,
            netdevs,
            port,
            consumers,
            active,
            changes: 0,
            traceless,
        }
    }

    fn note_truth(&mut self) {
        self.link.lower_up = self.link.admin_up && self.carrier;
        let active = self.link.lower_up && !self.held;
        self.changes += usize::from(std::mem::replace(&mut self.active, active) != active);
    }

    fn announce(&mut self, update: Update) {
        self.socket.extend((!self.overrun).then_some(update));
    }

    fn receive(&mut self) -> bool {
        let mut events = Vec::new();
        let mut observe = |change: Change| {
            events.extend(self.port.observe(change, Instant::now()).into_iter().flatten())
        };
        if let Some(update) = self.socket.pop_front() {
            self.netdevs.apply(update).map(observe);
        } else if std::mem::take(&mut self.overrun) {
            let mut dump = Netdevs::default();
            dump.apply(Update::Link(self.link.clone()));
            self.netdevs.replace(dump, &mut observe);
        } else {
            return false;
        }
        self.deliver(&events);
        true
    }

    fn deliver(&mut self, events: &[Event]) {
        for consumer in &mut self.consumers {
            events.iter().for_each(|event| consumer.queue.push(event.kind, 1));
        }
    }

    /// What the daemon does before it opens a context or changes a hold.
    fn refresh(&mut self) {
        self.announce(Update::Link(self.link.clone()));
        while self.receive() {}
        assert_eq!(self.port.state().state == PortState::ACTIVE, self.active);
    }

    fn step(&mut self, step: Step) {
        match step {
            Step::Carrier => {
                self.carrier = !self.carrier;
                *if self.carrier {
                    &mut self.link.carrier_ups
                } else {
                    &mut self.link.carrier_downs
                } += 1;
            }
            Step::Announce => self.announce(Update::Link(self.link.clone())),
            Step::Ask => self.answer = Some(self.link.clone()),
            Step::Answer => {
                if let Some(link) = self.answer.take() {
                    self.announce(Update::Answer(link));
                }
            }
            Step::Admin | Step::Replace => {
                // Counters say nothing of when a change was, so what is held back goes first.
                self.traceless |= self.overrun;
                self.announce(Update::Link(self.link.clone()));
                self.link.admin_up = !self.link.admin_up && matches!(step, Step::Admin);
                if let Step::Replace = step {
                    self.announce(Update::LinkGone(self.link.ifindex));
                    self.link = Netdev {
                        ifindex: self.link.ifindex + 1,
                        name: "v0".into(),
                        ..Netdev::default()
                    };
                }
                self.note_truth();
                self.announce(Update::Link(self.link.clone()));
            }
            Step::Hold(held) => {
                self.refresh();
                self.held = held;
                let events = self.port.set_held(held);
                self.deliver(&events);
            }
            Step::Overrun => self.overrun = true,
            Step::Receive => _ = self.receive(),
            Step::Open => {
                self.refresh();
                let pipe = Pipe::default();
                let believes_active = self.active;
                let queue = EventQueue::new(pipe.clone());
                self.consumers.push(Consumer {
                    queue,
                    pipe,
                    believes_active,
                    opened_at: self.changes,
                    read: 0,
                });
            }
            Step::Read(index) => _ = self.consumers.get_mut(index).map(Consumer::read),
        }
        self.note_truth();
    }
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        16 => Just(Step::Carrier),
        5 => Just(Step::Announce),
        4 => Just(Step::Ask),
        4 => Just(Step::Answer),
        3 => Just(Step::Admin),
        1 => Just(Step::Replace),
        2 => prop::bool::weighted(0.3).prop_map(Step::Hold),
        1 => Just(Step::Overrun),
        10 => Just(Step::Receive),
        2 => Just(Step::Open),
        8 => (0..4usize).prop_map(Step::Read),
    ];
    prop::collection::vec(step, 0..80)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
    })]

    #[test]
    fn consumers_read_what_truly_happened(steps in steps()) {
        let mut world = World::new();
        [Step::Open].into_iter().chain(steps).for_each(|step| world.step(step));
        world.refresh();
        for consumer in &mut world.consumers {
            while consumer.read() {}
            prop_assert_eq!(consumer.believes_active, world.active);
            // Admin changes during an overrun are counted nowhere, so those may go unreported.
            if !world.traceless {
                prop_assert_eq!(consumer.read, world.changes - consumer.opened_at);
            }
        }
    }
}
