//! A MAD that waits for its response.

use std::time::{Duration, Instant};

use uhca_control::umad::{Header, Record};
use uhca_wire::mad::{HEADER_LEN, Mad};
use zerocopy::IntoBytes;

/// A request whose outcome the program has not read.
pub(super) struct Pending {
    /// What the program gets if no response comes.
    pub record: Record,
    written: Instant,
    timeout: Duration,
    /// The record is in the socket.
    pub has_ended: bool,
}

impl Pending {
    pub fn new(header: &Header, mad: &Mad) -> Self {
        let status = libc::ETIMEDOUT as u32;
        let reserved = Header::AFTER_RESTART;
        let mut record: Record = [0; size_of::<Record>()];
        let (head, start) = record.split_at_mut(Header::LEN);
        head.copy_from_slice(Header { status, reserved, more: 0, ..*header }.as_bytes());
        start.copy_from_slice(&mad.0[..HEADER_LEN]);
        let millis = u64::from(header.timeout_ms) * (u64::from(header.retries) + 1);
        let timeout = Duration::from_millis(millis);
        Self { record, written: Instant::now(), timeout, has_ended: false }
    }

    pub fn time_left(&self) -> Duration {
        self.timeout.saturating_sub(self.written.elapsed())
    }
}
