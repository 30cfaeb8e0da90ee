//! The two ends of one RMPP transfer.

use std::collections::BTreeMap;

use uhca_wire::mad::rmpp::{Fault, PAYLOAD, VERSION, data_offset, field, kind};
use uhca_wire::mad::{MAD_LEN, Mad, header, method};

/// How many segments a receiver asks for at a time, as Linux does.
const WINDOW: u32 = 64;
const PAYLOAD_LEN: usize = MAD_LEN - PAYLOAD;

/// What an arriving datagram with the Active flag is.
pub enum Arrival {
    Data,
    Ack {
        segment: u32,
        window: u32,
    },
    /// A STOP or an ABORT.
    End,
}

pub fn classify(mad: &Mad) -> Result<Arrival, Fault> {
    let segment = mad.get(field::SEGMENT) as u32;
    let window = mad.get(field::NEW_WINDOW_LAST) as u32;
    let is_first = mad.get(field::FIRST) != 0;
    match mad.get(field::TYPE) as u8 {
        // Never answered, or two ends could abort each other without end.
        kind::STOP | kind::ABORT => Ok(Arrival::End),
        _ if mad.get(field::VERSION) != VERSION.into() => Err(Fault::UnsupportedVersion),
        kind::DATA | kind::ACK if mad.get(field::STATUS) != 0 => Err(Fault::BadStatus),
        kind::DATA if segment == 0 || is_first != (segment == 1) => Err(Fault::BadFirstSegment),
        kind::DATA => Ok(Arrival::Data),
        kind::ACK if window < segment => Err(Fault::WindowTooSmall),
        kind::ACK => Ok(Arrival::Ack { segment, window }),
        _ => Err(Fault::BadType),
    }
}

pub fn ack(to: &Mad, segment: u32, window: u32) -> Mad {
    let mut ack = answer(to, kind::ACK);
    ack.set(field::SEGMENT, segment);
    ack.set(field::NEW_WINDOW_LAST, window);
    ack
}

pub fn abort(to: &Mad, fault: Fault) -> Mad {
    let kind = if fault == Fault::ResourcesExhausted { kind::STOP } else { kind::ABORT };
    let mut abort = answer(to, kind);
    abort.set(field::STATUS, fault as u8);
    abort
}

fn answer(to: &Mad, kind: u8) -> Mad {
    let mut mad = headers(to, kind);
    mad.set(header::METHOD, to.method() ^ method::RESPONSE);
    mad
}

/// The headers of `like`, with a fresh one for RMPP.
fn headers(like: &Mad, kind: u8) -> Mad {
    let mut mad = Mad::from_prefix(&like.0[..offset(like)]);
    mad.clear_rmpp_header();
    mad.set(field::VERSION, VERSION);
    mad.set(field::TYPE, kind);
    mad.set(field::ACTIVE, true);
    mad
}

fn offset(mad: &Mad) -> usize {
    data_offset(mad.class()).expect("only a class with RMPP has the Active flag")
}

pub struct Sender {
    headers: Mad,
    data: Vec<u8>,
    segments: u32,
    sent: u32,
    acked: u32,
    /// The last segment that the receiver has room for.
    window: u32,
}

impl Sender {
    /// `start` stands for the headers of `message`.
    pub fn new(start: &Mad, mut message: Vec<u8>) -> Self {
        message.drain(..offset(start).min(message.len()));
        let segments = message.len().div_ceil(MAD_LEN - offset(start)).max(1) as u32;
        let headers = headers(start, kind::DATA);
        Self { headers, data: message, segments, sent: 0, acked: 0, window: 1 }
    }

    pub fn is_done(&self) -> bool {
        self.acked == self.segments
    }

    /// Goes back to the first segment that has no ACK. If all have, the last one is repeated.
    pub fn rewind(&mut self) {
        self.sent = self.acked.min(self.segments - 1);
    }

    /// Gives whether the ACK brings anything new.
    pub fn acknowledge(&mut self, segment: u32, window: u32) -> Result<bool, Fault> {
        if segment > self.segments.min(self.window) {
            return Err(Fault::SegmentTooBig);
        }
        let is_old = segment < self.acked || window < self.window;
        if self.is_done() || is_old || (segment, window) == (self.acked, self.window) {
            return Ok(false);
        }
        self.acked = segment;
        self.window = window;
        self.sent = self.sent.max(segment);
        Ok(true)
    }

    /// The next segment that may be sent.
    pub fn next_segment(&mut self) -> Option<Mad> {
        if self.sent >= self.segments.min(self.window) {
            return None;
        }
        let mut mad = self.headers.clone();
        let offset = offset(&self.headers);
        let room = MAD_LEN - offset;
        let data = self.data.chunks(room).nth(self.sent as usize).unwrap_or_default();
        mad.0[offset..][..data.len()].copy_from_slice(data);
        self.sent += 1;
        let is_first = self.sent == 1;
        let is_last = self.sent == self.segments;
        // The class's own header counts as payload, in every segment.
        let length = match (is_first, is_last) {
            (_, true) => offset - PAYLOAD + data.len(),
            (true, _) => (offset - PAYLOAD) * self.segments as usize + self.data.len(),
            _ => 0,
        };
        mad.set(field::SEGMENT, self.sent);
        mad.set(field::FIRST, is_first);
        mad.set(field::LAST, is_last);
        mad.set(field::PAYLOAD_LENGTH, length as u32);
        Some(mad)
    }
}

pub enum Progress {
    Quiet,
    /// An ACK is due.
    Acknowledge,
    /// The message, with its headers once. An ACK is due too.
    Complete(Vec<u8>),
}

pub struct Receiver {
    message: Vec<u8>,
    /// Segments behind a gap.
    early: BTreeMap<u32, Mad>,
    received: u32,
    window: u32,
    is_complete: bool,
}

impl Receiver {
    pub fn new() -> Self {
        Self {
            message: Default::default(),
            early: Default::default(),
            received: 0,
            window: 1,
            is_complete: false,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        self.message.len() + self.early.len() * MAD_LEN
    }

    pub fn ack(&self, to: &Mad) -> Mad {
        ack(to, self.received, self.window)
    }

    pub fn take(&mut self, segment: &Mad) -> Result<Progress, Fault> {
        let number = segment.get(field::SEGMENT) as u32;
        if self.is_complete || number <= self.received {
            return Ok(Progress::Acknowledge);
        }
        if number > self.window {
            return Ok(Progress::Quiet);
        }
        self.early.insert(number, segment.clone());
        while let Some(mad) = self.early.remove(&(self.received + 1)) {
            let start = if self.received == 0 { 0 } else { offset(&mad) };
            self.received += 1;
            if mad.get(field::LAST) == 0 {
                self.message.extend_from_slice(&mad.0[start..]);
                continue;
            }
            // Linux takes a length that is too large for a full segment.
            let end = PAYLOAD + PAYLOAD_LEN.min(mad.get(field::PAYLOAD_LENGTH) as usize);
            self.message.extend_from_slice(mad.0.get(start..end).ok_or(Fault::BadLength)?);
            self.is_complete = true;
            self.early.clear();
            return Ok(Progress::Complete(std::mem::take(&mut self.message)));
        }
        if self.received < self.window {
            return Ok(Progress::Quiet);
        }
        self.window += WINDOW;
        Ok(Progress::Acknowledge)
    }
}
