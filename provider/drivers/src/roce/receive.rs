//! Checking the packets of a batch, and joining those of one message into bursts again.

use smallvec::SmallVec;
use uhca_pages::counters::Counter;
use uhca_wire::roce::{Envelope, RxError, Verifier};
use uhca_wire::{Header, Mtu, Path};

use super::receipts::WireReceipts;
use super::sys::Incoming;
use uhca_hal::{Arrival, Memory, Port};

/// The most packets in one burst.
const LONGEST: usize = 64;

struct Burst<'a> {
    path: Path,
    header: Header,
    payload: SmallVec<[Memory<'a>; LONGEST]>,
}

impl<'a> Burst<'a> {
    /// Adds a packet if it is the next of the same message. Only a full packet can be followed.
    fn absorb(&mut self, path: &Path, header: &Header, payload: &'a [u8]) -> bool {
        let segment = self.payload[0].len();
        let count = self.payload.len();
        let fits = count < LONGEST
            && segment >= Mtu::MIN.bytes()
            && self.payload[count - 1].len() == segment
            && (1..=segment).contains(&payload.len())
            && *path == self.path;
        let Some(joined) = self.header.joined(count as u32, header).filter(|_| fits) else {
            return false;
        };
        self.header = joined;
        self.payload.push(Memory::of(payload));
        true
    }

    fn deliver(&self, port: &Port, deliver: &mut impl FnMut(&Arrival)) {
        let path = &self.path;
        let header = &self.header;
        let segment = self.payload[0].len();
        deliver(&Arrival {
            port: Some(port.id()),
            path,
            header,
            payload: &self.payload,
            segment,
            source: None,
            receipts: Some(&WireReceipts),
        });
    }
}

/// Hands on what is sound in `datagrams`, which came to `udp_port`, and counts the rest.
pub fn unpack<'a>(
    datagrams: impl Iterator<Item = Incoming<'a>>,
    (port, udp_port): (&Port, u16),
    verifier: &mut Verifier,
    deliver: &mut impl FnMut(&Arrival),
) {
    let mut burst: Option<Burst> = None;
    for Incoming { bytes, segment, path, source_port } in datagrams {
        if bytes.is_empty() {
            port.count(Counter::DroppedMalformed, 1);
        }
        for (identification, packet) in (0..).zip(bytes.chunks(segment.max(1))) {
            let envelope =
                Envelope { path: &path, source_port, destination_port: udp_port, identification };
            match verifier.open(&envelope, packet) {
                Ok((header, payload)) => match &mut burst {
                    Some(burst) => {
                        if !burst.absorb(&path, &header, payload) {
                            burst.deliver(port, deliver);
                            burst.path = path;
                            burst.header = header;
                            burst.payload.clear();
                            burst.payload.push(Memory::of(payload));
                        }
                    }
                    None => burst
                        .insert(Burst { path, header, payload: SmallVec::new() })
                        .payload
                        .push(Memory::of(payload)),
                },
                Err(RxError::Cnp) => port.count(Counter::CnpsIgnored, 1),
                Err(RxError::Icrc) => port.count(Counter::DroppedBadIcrc, 1),
                Err(RxError::Malformed(_)) => port.count(Counter::DroppedMalformed, 1),
            }
        }
    }
    if let Some(burst) = burst {
        burst.deliver(port, deliver);
    }
}
