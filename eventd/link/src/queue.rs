//! The events on their way to one context.

use std::collections::VecDeque;
use std::io::{self, Write};

use uhca_control::event::{EventKind, EventRecord};
use zerocopy::IntoBytes;

/// Events that wait behind a full socket before any is merged with another.
pub const BACKLOG: usize = 16_384;

/// Writes events into a non-blocking socket, and keeps those that do not fit yet.
#[derive(Debug)]
pub struct EventQueue<W> {
    socket: W,
    backlog: VecDeque<(EventKind, u64)>,
    sequence: u32,
    dropped: u64,
}

impl<W: Write> EventQueue<W> {
    pub fn new(socket: W) -> Self {
        Self { socket, backlog: VecDeque::new(), sequence: 0, dropped: 0 }
    }

    /// How many events were left out because the consumer fell too far behind.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    pub fn socket(&self) -> &W {
        &self.socket
    }

    /// Adds an event. `element` is as in [`EventRecord`].
    pub fn push(&mut self, kind: EventKind, element: u64) {
        if self.backlog.len() < BACKLOG || !self.merge(kind, element) {
            self.backlog.push_back((kind, element));
        }
        // Behind older events the socket is known to be full.
        if self.backlog.len() == 1 {
            self.flush();
        }
    }

    /// Call this when the socket has room again.
    pub fn flush(&mut self) {
        while let Some(&(kind, element)) = self.backlog.front() {
            let record = EventRecord { element, kind: kind as u32, sequence: self.sequence };
            // A socket takes a record this small whole or not at all.
            match self.socket.write_all(record.as_bytes()) {
                Ok(()) => {
                    self.backlog.pop_front();
                    self.sequence = self.sequence.wrapping_add(1);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // Nobody is left to read.
                Err(_) => self.backlog.clear(),
            }
        }
    }

    /// Tells whether the event could be left out with the consumer still ending on the true state:
    /// a change of state cancels the opposite one, and any other event need wait only once.
    fn merge(&mut self, kind: EventKind, element: u64) -> bool {
        let partner = match kind {
            EventKind::PortActive => EventKind::PortErr,
            EventKind::PortErr => EventKind::PortActive,
            other => other,
        };
        let Some(index) = self.backlog.iter().rposition(|&it| it == (partner, element)) else {
            return false;
        };
        if partner != kind {
            self.backlog.remove(index);
            self.dropped += 1;
        }
        self.dropped += 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use zerocopy::FromBytes;

    use super::*;

    /// A socket with room for so many more records.
    #[derive(Default)]
    struct Socket {
        room: usize,
        records: Vec<EventRecord>,
    }

    impl Write for Socket {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.room = self.room.checked_sub(1).ok_or(io::ErrorKind::WouldBlock)?;
            self.records.push(EventRecord::read_from_bytes(bytes).unwrap());
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    const FLAP: [EventKind; 2] = [EventKind::PortErr, EventKind::PortActive];

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn events_arrive_once_and_in_order_however_the_reader_stalls(
            reads in prop::collection::vec(prop::option::weighted(0.2, 0..8usize), 0..200),
        ) {
            let mut queue = EventQueue::new(Socket::default());
            for (element, read) in (0..).zip(&reads) {
                queue.push(EventKind::GidChange, element);
                if let Some(count) = read {
                    queue.socket.room += count;
                    queue.flush();
                }
            }
            queue.socket.room = usize::MAX;
            queue.flush();
            let seen = queue.socket.records.iter().map(|it| (it.element, it.sequence));
            prop_assert!(seen.eq((0..reads.len()).map(|n| (n as u64, n as u32))));
        }
    }

    #[test]
    fn a_consumer_that_never_reads_costs_bounded_memory_and_ends_on_the_true_state() {
        let mut queue = EventQueue::new(Socket::default());
        let flaps = BACKLOG + 1;
        for n in 0..flaps {
            queue.push(FLAP[n % 2], 1);
            queue.push(FLAP[n % 2], 2);
            queue.push(EventKind::GidChange, 1);
            assert!(queue.backlog.len() <= BACKLOG + 2);
        }
        queue.push(EventKind::DeviceFatal, EventRecord::LAST);
        queue.socket.room = usize::MAX;
        queue.flush();

        let records = &queue.socket.records;
        assert_eq!(records.len() as u64 + queue.dropped(), 3 * flaps as u64 + 1);
        assert_eq!(records.last().unwrap().element, EventRecord::LAST);
        for port in [1, 2] {
            let states: Vec<_> = (records.iter())
                .filter(|it| it.element == port && it.kind != EventKind::GidChange as u32)
                .collect();
            assert!(states.iter().enumerate().all(|(n, it)| it.kind == FLAP[n % 2] as u32));
            assert_eq!(states.last().unwrap().kind, EventKind::PortErr as u32);
        }
    }
}
