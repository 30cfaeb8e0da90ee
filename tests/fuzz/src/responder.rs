//! A queue pair whose peer sends anything. No byte changes, and none is sent, unless a sound
//! request with a valid key or a work request of the program has named it.

#[allow(dead_code)]
#[path = "../../../provider/engine/tests/transport/pair.rs"]
mod pair;
mod victim;

use borsh::{BorshDeserialize, BorshSerialize};
use uhca_hal::{Arrival, Memory};
use uhca_wire::{Extra, Header, MAX_HEADER, Mtu, Operation, Position, Psn, QpType, Reth};

pub use self::pair::QP;
use self::victim::IOVA;
pub use self::victim::{Span, Victim};
use crate::steps;

#[derive(BorshSerialize, BorshDeserialize)]
enum Step {
    /// The bytes are the headers of a burst, whose keys are places in the victim's list of keys.
    Burst {
        len: u16,
        segment: u16,
    },
    Receive([Span; 2]),
    Read(Span),
    Send(Span),
    Bind,
    Deregister(u8),
    Transmit {
        room: u8,
        millis: u8,
    },
    Reset,
}

static PAYLOAD: [u8; 1 << 16] = [0x5a; 1 << 16];

pub fn run(input: &[u8]) {
    let Some((&kind, input)) = input.split_first() else { return };
    Victim::with(kind, |victim| {
        for (step, bytes) in steps::decode(input) {
            match step {
                Step::Burst { len, segment } => burst(victim, bytes, len.into(), segment.into()),
                Step::Receive(spans) => victim.post_receive(spans),
                Step::Read(span) => victim.post_read(span),
                Step::Send(span) => victim.post_send(span),
                Step::Bind => victim.bind(),
                Step::Deregister(place) => victim.deregister(place.into()),
                Step::Transmit { room, millis } => victim.transmit(room, millis),
                Step::Reset => victim.reset(),
            }
            victim.check();
        }
    });
}

fn burst(victim: &mut Victim, bytes: &[u8], len: usize, segment: usize) {
    let mut headers = [0; MAX_HEADER];
    headers.iter_mut().zip(bytes).for_each(|(own, byte)| *own = *byte);
    let Ok(parsed) = Header::parse(&headers) else { return };
    let (header, path) = (victim.translate(parsed.header), victim.path());
    // No back end joins packets that are shorter than the least MTU.
    let segment = if segment < Mtu::MIN.bytes() { len } else { segment.min(len) };
    let (front, back) = Memory::of(&PAYLOAD[..len]).split(segment);
    let payload = &[front, back][..1 + usize::from(segment < len)];
    victim.receive(&Arrival {
        port: None,
        path: &path,
        header: &header,
        payload,
        segment,
        source: None,
        receipts: None,
    });
}

/// The operations of each of Soft-RoCE's captures, and those that they lack.
pub fn seeds() -> Vec<Vec<u8>> {
    let parse = |packet: &Vec<u8>| Header::parse(packet).expect("a capture is sound").header;
    let captures = crate::packets::captures().into_iter();
    let mut runs: Vec<Vec<_>> =
        captures.map(|it| it.iter().take(8).map(|it| parse(it).operation).collect()).collect();
    let reth = Reth { address: IOVA, rkey: 0, len: 8 };
    let invalidate = Operation::Send { position: Position::ONLY, extra: Extra::Invalidate(7) };
    runs.push(vec![Operation::AtomicWrite(reth), invalidate]);
    let kinds = [(0, QpType::Rc), (2, QpType::Uc), (4, QpType::XrcSend)];
    runs.iter().flat_map(|run| kinds.map(|(kind, qp_type)| seed(kind, qp_type, run))).collect()
}

fn seed(kind: u8, qp_type: QpType, operations: &[Operation]) -> Vec<u8> {
    let span = Span { place: 0, offset: 0, len: 600 };
    let own = [Step::Receive([span; 2]), Step::Bind, Step::Read(span), Step::Send(span)];
    let transmit = || (Step::Transmit { room: 9, millis: 1 }, Vec::new());
    let mut steps: Vec<_> =
        own.map(|it| (it, Vec::new())).into_iter().chain([transmit()]).collect();
    let mut psn = Psn::new(0xff_fffe);
    for mut operation in operations.iter().copied() {
        let mut len = if operation.is_response() { 0 } else { 256 };
        match &mut operation {
            Operation::Write { reth: Some(reth), last, .. } => {
                *reth = Reth { address: IOVA, rkey: 0, len: if *last { 256 } else { 1024 } };
            }
            Operation::ReadRequest(reth) => {
                (*reth, len) = (Reth { address: IOVA, rkey: 0, len: 256 }, 0);
            }
            Operation::Atomic { address, rkey, .. } => (*address, *rkey, len) = (IOVA, 0, 0),
            Operation::AtomicWrite(_) => len = 8,
            Operation::ReadResponse { .. } => len = 256,
            _ => {}
        }
        let (destination, pkey, solicited, ack_request) = (QP, 0xffff, false, true);
        let header = Header {
            qp_type,
            operation,
            destination,
            psn,
            pkey,
            solicited,
            ack_request,
            migrated: true,
            srqn: uhca_wire::Qpn::new(0),
        };
        let mut bytes = [0; MAX_HEADER];
        header.emit(0, &mut bytes);
        steps.push((Step::Burst { len, segment: 256 }, bytes.into()));
        psn = psn + u32::from(!operation.is_response());
    }
    steps.push(transmit());
    [vec![kind], steps::encode(steps)].concat()
}
