//! The contract of [`Queue`], on a medium that is given no reason to lose anything.

use uhca_hal::{Memory, Queue, TxError};
use uhca_wire::{
    Aeth, AtomicOp, Deth, Extra, Header, Mtu, Nak, Operation, Path, Position, Psn, QpType, Reth,
    Syndrome,
};

use crate::pair::{DESTINATION, Pair, RECEIVER, SENDER, SOURCE};

const RETH: Reth = Reth { address: 0x1122_3344_5566_7788, rkey: 0x99aa_bbcc, len: 0x12_3456 };
const AETH: Aeth = Aeth { syndrome: Syndrome::ACK, msn: 0xab_cdef };

/// Its PSN is `index` after one that is about to wrap.
pub fn header(qp_type: QpType, operation: Operation, index: u32) -> Header {
    Header {
        qp_type,
        operation,
        destination: DESTINATION,
        psn: Psn::new(0xff_fffe) + index,
        pkey: 0x8001,
        solicited: index.is_multiple_of(2),
        ack_request: index.is_multiple_of(3),
        migrated: index.is_multiple_of(2),
        srqn: uhca_wire::Qpn::new(0),
    }
}

pub fn send(index: u32) -> Header {
    header(QpType::Rc, Operation::Send { position: Position::ONLY, extra: Extra::None }, index)
}

/// Every operation, with the lengths at the edges of padding, packet and burst.
fn bursts(mtu: usize, burst: usize) -> Vec<(Header, usize)> {
    use Operation::*;
    use QpType::*;
    let (position, immediate, reth) = (Position::ONLY, Some(0x0102_0304), Some(RETH));
    let (short, mut all) = ([0, 1, 2, 3, 4, 61, mtu - 1, mtu], Vec::new());
    for (qp_type, operation) in [
        (Rc, Send { position, extra: Extra::None }),
        (Rc, Send { position, extra: Extra::Invalidate(5) }),
        (Uc, Send { position, extra: Extra::Immediate(6) }),
        (Rc, Write { reth, last: true, immediate }),
        (Uc, Write { reth, last: true, immediate: None }),
        (Rc, ReadResponse { position, aeth: AETH }),
    ] {
        let whole = header(qp_type, operation, 0);
        let long = [mtu + 1, 2 * mtu, burst - 1, burst].map(|len| len.min(burst));
        all.extend(short.iter().chain(&long).map(|&len| (whole, len)));
        // The start, the middle and the end of a message that takes several bursts.
        for len in [mtu, burst] {
            let parts = [whole.part(0, false), whole.part(1000, false), whole.part(2000, true)];
            all.extend(parts.map(|part| (part, len)));
        }
    }
    for immediate in [None, immediate] {
        let deth = Deth { qkey: 0x1111_2222, source: SOURCE };
        all.extend(short.map(|len| (header(Ud, Datagram { deth, immediate }, 1), len)));
    }
    let atomic = |op| Atomic { op, address: RETH.address, rkey: RETH.rkey };
    let bare = [
        ReadRequest(RETH),
        Acknowledge(AETH),
        Acknowledge(Aeth { syndrome: Syndrome::RnrNak { timer: 12 }, ..AETH }),
        Acknowledge(Aeth { syndrome: Syndrome::Nak(Nak::RemoteAccess), ..AETH }),
        atomic(AtomicOp::FetchAdd(u64::MAX)),
        atomic(AtomicOp::CompareSwap { compare: 1 << 63, swap: 3 }),
        AtomicAcknowledge { aeth: AETH, original: 1 << 40 },
    ];
    all.extend((0..).zip(bare).map(|(index, operation)| (header(Rc, operation, index), 0)));
    all.push((header(Rc, AtomicWrite(RETH), 0), 8));
    all
}

pub fn bursts_arrive_whole(mut pair: Pair<impl Queue>) {
    for mtu in (1..).map_while(Mtu::from_code) {
        pair.route.mtu = mtu;
        let burst = pair.sender.route_limits(&mut pair.route).burst;
        assert!(burst > 0 && burst.is_multiple_of(mtu.bytes()), "bursts of {burst} bytes");
        for (header, len) in bursts(mtu.bytes(), burst) {
            pair.send(&header, len).unwrap();
            pair.drain();
        }
    }
}

pub fn a_batch_arrives_in_order(mut pair: Pair<impl Queue>) {
    let mtu = pair.route.mtu.bytes();
    let burst = pair.sender.route_limits(&mut pair.route).burst.min(3 * mtu);
    let (mut all, mut random) = (bursts(mtu, burst), fastrand::Rng::with_seed(1));
    for _ in 0..20 {
        random.shuffle(&mut all);
        for batch in all.chunks(24) {
            for (index, (header, len)) in (0..).zip(batch) {
                // PSNs far apart, so that no burst continues another.
                pair.send(&Header { psn: Psn::new(100 * index), ..*header }, *len).unwrap();
            }
            pair.drain();
        }
    }
}

pub fn a_packet_goes_at_once_in_its_turn_or_not_at_all(mut pair: Pair<impl Queue>) {
    for len in 1..=pair.route.mtu.bytes() {
        pair.send_at_once(&send(0), &vec![len as u8; len]);
        pair.send(&send(2), len).unwrap();
        pair.drain();
    }
}

pub fn path_fields_survive(mut pair: Pair<impl Queue>) {
    let fields = [(0, 1, 0), (0xb8, 64, 0xf_ffff), (0xfc, 255, 1), (4, 255, 1), (0, 1, 0)];
    for (index, (traffic_class, hop_limit, flow_label)) in (0..).zip(fields) {
        pair.route.path = Path { traffic_class, hop_limit, flow_label, ..pair.route.path };
        pair.send(&send(index), 64).unwrap();
    }
    pair.drain();
}

pub fn busy_takes_nothing_and_clears(mut pair: Pair<impl Queue>) {
    let route_limits = pair.sender.route_limits(&mut pair.route);
    pair.sender.arm(true);
    for len in [0, route_limits.burst] {
        pair.send(&send(0), len).unwrap();
        pair.drain();
        // A lossy medium may drop a flood and never refuse it.
        if !(pair.congest)(true) && route_limits.lossy {
            continue;
        }
        let tx_error = (1..100_000).find_map(|index| pair.send(&send(index), len).err());
        assert_eq!(tx_error, Some(TxError::Busy));
        pair.flush();
        (pair.congest)(false);
        pair.receive();
        pair.await_wake(SENDER);
        pair.drain();
        pair.send(&send(0), len).unwrap();
        pair.drain();
    }
}

pub fn an_unreadable_payload_sends_nothing(mut pair: Pair<impl Queue>) {
    // SAFETY: it is only reached through the guard. The first page is never mapped.
    let hole = unsafe { uhca_hal::Registered::new(8, 8, false) }.guarded().memory();
    let sound = vec![1; pair.sender.route_limits(&mut pair.route).burst - hole.len()];
    for payload in [&[hole][..], &[Memory::of(&sound), hole]] {
        pair.send(&send(0), 100).unwrap();
        assert_eq!(pair.sender.transmit(&mut pair.route, &send(1), payload), Err(TxError::Fault));
        // Anything that slipped out would come before this.
        pair.send(&send(2), 100).unwrap();
        pair.drain();
    }
}

pub fn an_arrival_wakes_an_armed_receiver(mut pair: Pair<impl Queue>) {
    pair.send(&send(0), 8).unwrap();
    pair.drain();
    // After a short spell of polling, a long one, and none.
    for polls in [1, 10_000, 0] {
        pair.receiver.arm(false);
        assert!((0..polls).all(|_| !pair.receive()));
        pair.receiver.arm(true);
        assert!(!pair.receive());
        pair.dispatch(0);
        assert_eq!(pair.dispatch(0), [], "an idle queue keeps the progress thread awake");
        pair.send(&send(1), 8).unwrap();
        pair.flush();
        pair.await_wake(RECEIVER);
        assert!(pair.receive(), "woken, but nothing is there");
        pair.drain();
    }
}
