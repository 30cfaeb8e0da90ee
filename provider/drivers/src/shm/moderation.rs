//! Keeps the reader of a stream of short messages a little behind their writer.
//!
//! A reader that keeps up looks at the very slot that is being filled, and each look takes the slot's
//! cache line from the writer. So it pauses, as an adapter moderates its interrupts.

use std::time::{Duration, Instant};

use super::link::Taken;

const PAUSE: Duration = Duration::from_micros(1);
/// So many reads make a stream, if this side has sent no request meanwhile.
const STREAM: u32 = 8;
/// A reader that has found so many slots or bytes is far enough behind.
const BACKLOG: Taken = Taken { slots: 8, bytes: 2048 };

#[derive(Debug, Default)]
pub struct Moderation {
    unanswered: u32,
    pause_end: Option<Instant>,
}

impl Moderation {
    #[inline(always)]
    pub fn on_request_sent(&mut self) {
        self.unanswered = 0;
    }

    #[inline(always)]
    pub fn on_read(&mut self, taken: Taken) {
        if self.unanswered < STREAM {
            self.unanswered += 1;
        } else if taken.slots < BACKLOG.slots && (1..BACKLOG.bytes).contains(&taken.bytes) {
            self.pause_end = Some(Instant::now() + PAUSE);
        }
    }

    #[inline(always)]
    pub fn wait(&mut self) {
        while self.pause_end.is_some() {
            self.pause_end.take_if(|end| Instant::now() >= *end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_reader_of_a_stream_that_keeps_up_pauses() {
        let pauses = |moderation: &mut Moderation, slots, bytes| {
            moderation.on_read(Taken { slots, bytes });
            moderation.pause_end.take().is_some()
        };
        let moderation = &mut Moderation::default();
        assert_eq!((0..).find(|_| pauses(moderation, 1, 8)), Some(STREAM));
        assert!(!pauses(moderation, 64, 512) && !pauses(moderation, 1, 4096));
        moderation.on_request_sent();
        assert!(!pauses(moderation, 1, 8));
    }
}
