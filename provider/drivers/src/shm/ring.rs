//! Writing and reading one direction of a link. Neither side trusts what the other stores.
//!
//! | Word of a slot | A burst | A change of path |
//! |---|---|---|
//! | 0 | sequence (32 bits), header length (8), MTU code (8), lent (8), has an ACK (8) | sequence, header length 0, 1 (8) |
//! | 1 | payload length (32), source QP (32) | flow label (32), class (8), hop limit (8) |
//! | 2 | an ACK between the same QPs that rides along: PSN (32), MSN (32); for multicast, the ingress port | the LRH, if there is one |
//! | 3… | transport headers, then the payload if it fits | source GID, destination GID |

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};

use uhca_pages::device::DevicePort;
use uhca_pages::link::{DATA_BYTES, MAX_BURST, Ring, SLOTS};
use uhca_wire::{Aeth, Header, Lrh, MAX_HEADER, Mtu, Operation, Path, Psn, QpType, Qpn, Syndrome};

use super::cma::{Cma, Loan};
use super::receipts::Receipts;
use uhca_hal::direct::MAX_LOAN;
use uhca_hal::memory::{self, Lender, Memory};
use uhca_hal::{Arrival, Route, TxError};

const PIGGYBACK: usize = 2;
const HAS_PIGGYBACK: u64 = 1 << 56;
const INGRESS: usize = 2;
const LRH: usize = 2;
const BODY: usize = 3;
/// The room that the headers of a send or an ACK take, and that any headers take at least.
const SHORT_HEADER: usize = 16;
/// Headers of up to this length lie in the first cache line of a slot.
const HEADER_IN_LINE: usize = 64 - 8 * BODY;
/// Where a slot whose payload is lent has its address, and the loan's validity word.
const ADDRESS: usize = BODY + MAX_HEADER / 8;
const VALIDITY: usize = ADDRESS + 1;

pub fn validity<'a>(ring: &Ring<'a>, at: Cursor) -> &'a AtomicU64 {
    &ring.slot(at.slots)[VALIDITY]
}

/// How far a side has come. Both counts wrap.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Cursor {
    slots: u32,
    bytes: u32,
}

impl Cursor {
    #[inline]
    pub fn consumed(ring: &Ring) -> Self {
        let word = ring.consumed.load(Ordering::Acquire);
        Self { slots: word as u32, bytes: (word >> 32) as u32 }
    }

    /// Where the payload of the burst at this cursor lies, and the cursor after that burst.
    #[inline(always)]
    fn place<'a>(self, ring: &Ring<'a>, header_len: usize, len: usize) -> (Memory<'a>, Self) {
        let slots = self.slots.wrapping_add(1);
        let rest_of_slot = &ring.slot(self.slots)[BODY + header_len.div_ceil(8)..];
        // SAFETY: each side of a link has a mapping of its own, and one writer and one reader, which
        // use different rings.
        let [rest_of_slot, data] =
            [rest_of_slot, ring.data].map(|it| unsafe { Memory::shared(it) });
        if let Some(inline) = rest_of_slot.get(0, len) {
            return (inline, Self { slots, ..self });
        }
        // A payload never wraps around the end of the data area.
        let before_end = DATA_BYTES - self.bytes as usize % DATA_BYTES;
        let start = self.bytes.wrapping_add(if len > before_end { before_end as u32 } else { 0 });
        let place = data.split(start as usize % DATA_BYTES).1.split(len).0;
        (place, Self { slots, bytes: start.wrapping_add(len.next_multiple_of(64) as u32) })
    }

    /// The whole quarters of the slots, and of the data area, before this cursor.
    #[inline]
    pub fn quarters(self) -> [usize; 2] {
        [self.slots as usize / (SLOTS / 4), self.bytes as usize / (DATA_BYTES / 4)]
    }

    pub fn is_past(self, other: Self) -> bool {
        self.slots.wrapping_sub(other.slots).cast_signed() > 0
    }

    #[inline]
    fn fits_after(self, consumed: Self) -> bool {
        self.slots.wrapping_sub(consumed.slots) as usize <= SLOTS
            && self.bytes.wrapping_sub(consumed.bytes) as usize <= DATA_BYTES
    }

    /// What the first word of the slot at this cursor starts with once it is filled.
    #[inline]
    fn sequence(self) -> u32 {
        self.slots.wrapping_add(1)
    }
}

#[inline(always)]
fn store_bytes(words: &[AtomicU64], bytes: &[u8]) {
    for (word, chunk) in words.iter().zip(bytes.as_chunks().0) {
        word.store(u64::from_ne_bytes(*chunk), Ordering::Relaxed);
    }
}

#[inline(always)]
fn load_bytes(words: &[AtomicU64], bytes: &mut [u8]) {
    for (word, chunk) in words.iter().zip(bytes.as_chunks_mut().0) {
        *chunk = word.load(Ordering::Relaxed).to_ne_bytes();
    }
}

/// Packs an LRH into one word, in which zero stands for none.
fn pack(lrh: Option<Lrh>) -> u64 {
    lrh.map_or(0, |Lrh { slid, dlid, sl, is_global }| {
        let flags = u16::from_le_bytes([sl, 1 + u8::from(is_global)]);
        u64::from(flags) << 48 | u64::from(dlid) << 16 | u64::from(slid)
    })
}

fn unpack(word: u64) -> Option<Lrh> {
    let [flags, dlid, slid] = [48, 16, 0].map(|shift| (word >> shift) as u16);
    let [sl, kind] = flags.to_le_bytes();
    (kind != 0).then_some(Lrh { slid, dlid, sl: sl & 15, is_global: kind == 2 })
}

#[derive(Debug, Default)]
pub struct Writer {
    pub written: Cursor,
    /// The slots written, in a count that does not wrap.
    pub count: u64,
    /// The reader's cursor when last looked at. Looking costs a cache miss.
    consumed: Cursor,
    /// The path that the reader takes bursts to be on.
    path: Path,
    /// The first word of the last slot while it is kept back, or else zero.
    unpublished: u64,
    /// That slot's source, destination and MigReq bit, which an ACK that rides along shares.
    ends: (Qpn, Qpn, bool),
}

impl Writer {
    /// Piggybacks an ACK on the slot before it, if it can. Each slot costs the reader a cache miss.
    #[inline(always)]
    pub fn piggyback_ack(&mut self, ring: &Ring, route: &Route, header: &Header) -> bool {
        let Operation::Acknowledge(Aeth { syndrome: Syndrome::ACK, msn }) = header.operation else {
            return false;
        };
        let fits = self.unpublished != 0
            && self.ends == (route.source, header.destination, header.migrated)
            && self.path == route.path;
        if fits {
            let word = u64::from(header.psn.get()) << 32 | u64::from(msn);
            ring.slot(self.written.slots.wrapping_sub(1))[PIGGYBACK].store(word, Ordering::Relaxed);
            self.unpublished |= HAS_PIGGYBACK;
            self.publish(ring);
        }
        fits
    }

    /// Names the port at which the multicast packet that was just written arrives.
    pub fn set_ingress(&mut self, ring: &Ring, port: DevicePort) {
        let slot = ring.slot(self.written.slots.wrapping_sub(1));
        slot[INGRESS].store(port.to_word(), Ordering::Relaxed);
    }

    /// Returns the cursor at the burst's slot, which the reader sees after the next call or
    /// [`Self::publish`]. A payload that is `lent` has one piece.
    #[inline(always)]
    pub fn write(
        &mut self,
        ring: &Ring,
        route: &Route,
        header: &Header,
        payload: &[Memory],
        lent: bool,
    ) -> Result<Cursor, TxError> {
        self.publish(ring);
        if self.path != route.path {
            self.write_path(ring, &route.path)?;
        }
        let len = memory::total(payload);
        let mut bytes = [0; MAX_HEADER];
        let header_len = header.emit(len, &mut bytes);
        let at = self.written;
        let slot = ring.slot(self.written.slots);
        let (place, after) = at.place(ring, header_len, if lent { 0 } else { len });
        self.reserve(ring, after)?;
        if lent {
            slot[ADDRESS].store(payload[0].address() as u64, Ordering::Relaxed);
            slot[VALIDITY].store(Loan::VALID, Ordering::Relaxed);
        } else {
            memory::copy(&[place], payload)?;
        }
        if header_len <= SHORT_HEADER {
            store_bytes(&slot[BODY..], &bytes[..SHORT_HEADER]);
        } else {
            store_bytes(&slot[BODY..BODY + header_len.div_ceil(8)], &bytes);
        }
        slot[1].store(u64::from(route.source.get()) << 32 | len as u64, Ordering::Relaxed);
        self.ends = (route.source, header.destination, header.migrated);
        self.finish(
            u64::from(lent) << 16 | u64::from(route.mtu.code()) << 8 | header_len as u64,
            after,
        );
        // The fence that follows waits for this slot's cache line, so a later one is asked for now.
        memory::prefetch_for_writing(&ring.slot(after.slots.wrapping_add(2))[0]);
        Ok(at)
    }

    #[cold]
    fn write_path(&mut self, ring: &Ring, path: &Path) -> Result<(), TxError> {
        let (_, after) = self.written.place(ring, 0, 0);
        self.reserve(ring, after)?;
        let slot = ring.slot(self.written.slots);
        let class = u64::from(path.hop_limit) << 8 | u64::from(path.traffic_class);
        slot[1].store(class << 32 | u64::from(path.flow_label), Ordering::Relaxed);
        slot[LRH].store(pack(path.lrh), Ordering::Relaxed);
        store_bytes(&slot[BODY..], &path.sgid.0);
        store_bytes(&slot[BODY + 2..], &path.dgid.0);
        self.finish(1 << 8, after);
        self.publish(ring);
        self.path = *path;
        Ok(())
    }

    #[inline(always)]
    fn reserve(&mut self, ring: &Ring, after: Cursor) -> Result<(), TxError> {
        if !after.fits_after(self.consumed) {
            self.consumed = Cursor::consumed(ring);
            if !after.fits_after(self.consumed) {
                return Err(TxError::Busy);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn finish(&mut self, fields: u64, after: Cursor) {
        self.unpublished = fields << 32 | u64::from(self.written.sequence());
        self.written = after;
        self.count += 1;
    }

    /// The slots that the reader is done with, counted as in [`Self::count`].
    pub fn count_consumed(&self, ring: &Ring) -> u64 {
        let unread = self.written.slots.wrapping_sub(Cursor::consumed(ring).slots);
        self.count.saturating_sub(unread.into())
    }

    #[inline(always)]
    pub fn publish(&mut self, ring: &Ring) {
        if self.unpublished != 0 {
            let slot = ring.slot(self.written.slots.wrapping_sub(1));
            slot[0].store(std::mem::take(&mut self.unpublished), Ordering::Release);
        }
    }
}

/// The writer broke the ring's rules, so nothing further in it can be found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Corrupt;

#[derive(Debug, Default)]
pub struct Reader {
    pub read: Cursor,
    /// The slots read, in a count that does not wrap.
    pub count: u64,
    path: Path,
}

impl Reader {
    #[inline(always)]
    pub fn is_ready(&self, ring: &Ring) -> bool {
        ring.slot(self.read.slots)[0].load(Ordering::Acquire) as u32 == self.read.sequence()
    }

    /// Starts to fetch a later slot. That pays only in a backlog, and else takes it from the writer.
    #[inline(always)]
    pub fn prefetch(&self, ring: &Ring) {
        memory::prefetch_for_reading(ring.slot(self.read.slots.wrapping_add(3)).as_ptr().addr());
    }

    /// How many slots are ready.
    pub fn backlog(&self, ring: &Ring) -> u64 {
        let numbers = (0..SLOTS as u32).map(|ahead| self.read.slots.wrapping_add(ahead));
        let is_filled =
            |&at: &u32| ring.slot(at)[0].load(Ordering::Acquire) as u32 == at.wrapping_add(1);
        numbers.take_while(is_filled).count() as u64
    }

    /// Takes the next slot, which [`Self::is_ready`] has seen, and returns its payload's length.
    #[inline(always)]
    pub fn read<'a>(
        &mut self,
        ring: &Ring<'a>,
        cma: impl FnOnce() -> Option<Cma<'a>>,
        deliver: &mut impl FnMut(&Arrival),
    ) -> Result<usize, Corrupt> {
        let slot = ring.slot(self.read.slots);
        let [.., header_len, mtu, lent, has_piggyback] =
            slot[0].load(Ordering::Relaxed).to_le_bytes();
        let header_len = usize::from(header_len);
        let second = slot[1].load(Ordering::Relaxed);
        if header_len == 0 {
            let [.., traffic_class, hop_limit, _, _] = second.to_le_bytes();
            self.path = Path { flow_label: second as u32, traffic_class, hop_limit, ..self.path };
            self.path.lrh = unpack(slot[LRH].load(Ordering::Relaxed));
            load_bytes(&slot[BODY..], &mut self.path.sgid.0);
            load_bytes(&slot[BODY + 2..], &mut self.path.dgid.0);
            self.release(ring, self.read.place(ring, 0, 0).1);
            return Ok(0);
        }
        let len = second as u32 as usize;
        let mtu = Mtu::from_code(mtu).ok_or(Corrupt)?;
        if header_len > MAX_HEADER || len > if lent == 0 { MAX_BURST } else { MAX_LOAN } {
            return Err(Corrupt);
        }
        let mut bytes = [0; MAX_HEADER];
        load_bytes(&slot[BODY..], &mut bytes[..HEADER_IN_LINE]);
        if header_len > HEADER_IN_LINE {
            load_bytes(&slot[BODY + HEADER_IN_LINE / 8..], &mut bytes[HEADER_IN_LINE..]);
        }
        let parsed = Header::parse(&bytes[..header_len]).map_err(|_| Corrupt)?;
        let (mut place, after) = self.read.place(ring, header_len, if lent == 0 { len } else { 0 });
        let (loan, lender): (Loan, &dyn Lender);
        if lent != 0 {
            loan = Loan { cma: cma().ok_or(Corrupt)?, validity: &slot[VALIDITY] };
            lender = &loan;
            place = Memory::lent(&lender, slot[ADDRESS].load(Ordering::Relaxed) as usize, len);
        }
        let is_multicast = parsed.header.destination == Qpn::MULTICAST;
        let arrival = Arrival {
            port: is_multicast
                .then(|| DevicePort::from_word(slot[INGRESS].load(Ordering::Relaxed))),
            path: &self.path,
            header: &parsed.header,
            payload: &[place],
            segment: len.min(mtu.bytes()),
            source: Some(Qpn::new((second >> 32) as u32)),
            receipts: Some(&Receipts { ring, slot: self.count + 1 }),
        };
        deliver(&arrival);
        if has_piggyback != 0 {
            let word = slot[PIGGYBACK].load(Ordering::Relaxed);
            let is_xrc = parsed.header.qp_type == QpType::XrcRecv;
            let header = Header {
                qp_type: if is_xrc { QpType::XrcRecv } else { QpType::Rc },
                operation: Operation::Acknowledge(Aeth {
                    syndrome: Syndrome::ACK,
                    msn: word as u32,
                }),
                psn: Psn::new((word >> 32) as u32),
                solicited: false,
                ack_request: false,
                ..parsed.header
            };
            deliver(&Arrival { header: &header, payload: &[], segment: 0, ..arrival });
        }
        self.release(ring, after);
        Ok(len)
    }

    #[inline]
    fn release(&mut self, ring: &Ring, after: Cursor) {
        self.read = after;
        self.count += 1;
        ring.consumed
            .store(u64::from(after.bytes) << 32 | u64::from(after.slots), Ordering::Release);
    }
}

#[cfg(test)]
mod tests;
