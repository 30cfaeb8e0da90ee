//! UC and UD.

use uhca_drivers::sim::Impairments;
use uhca_engine::qp::{Mask, State};
use uhca_engine::{Destination, Error, Opcode, Status};
use uhca_pages::counters::Counter;
use uhca_wire::QpType;

use crate::pair::{Options, Pair, QKEY, QP, SEND};

#[test]
fn uc_delivers_whole_messages_or_none() {
    let weather =
        Impairments { loss: 0.1, reordering: 0.02, cohesion: 0.5, ..Impairments::default() };
    let mut pair = Pair::new(Options { weather, ..Options::of(QpType::Uc) });
    for id in 0..100 {
        pair.a.write(id * 2000, &[id as u8; 2000]);
        pair.b.post_recv(id as u64, &[pair.b.sge(id * 2000, 2000)]);
        pair.a.post(id as u64, SEND, &[pair.a.sge(id * 2000, 2000)]);
        pair.settle();
    }
    assert_eq!(pair.a.outcomes(), (0..100).map(|id| (id, Status::Success)).collect::<Vec<_>>());
    let received = pair.b.completions();
    assert!((20..90).contains(&received.len()), "{}", received.len());
    for (index, completion) in received.iter().enumerate() {
        assert_eq!(
            (completion.id, completion.status, completion.len),
            (index as u64, Status::Success, 2000)
        );
        let bytes = pair.b.read(index * 2000, 2000);
        assert!(bytes.iter().all(|byte| *byte == bytes[0]));
    }
    let read = Opcode::Read(pair.b.remote(0));
    assert!(matches!(pair.a.try_post(0, read, &[]), Err(Error::Invalid(_))));
}

#[test]
fn a_receiver_that_never_has_room_does_not_hold_the_sender_for_ever() {
    let weather = Impairments { congestion: 1.0, ..Impairments::default() };
    let mut pair = Pair::new(Options { weather, ..Options::of(QpType::Uc) });
    pair.a.post(1, SEND, &[]);
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(1, Status::Success)]);
}

fn datagram(pair: &Pair, qkey: u32) -> Opcode {
    let to = Destination { path: pair.a.options.attributes.path, qpn: QP, qkey };
    Opcode::Datagram { to, immediate: None }
}

#[test]
fn a_datagram_needs_the_qkey_and_room_for_the_grh() {
    let mut pair = Pair::of(QpType::Ud);
    pair.a.write(0, b"payload");
    pair.b.post_recv(1, &[pair.b.sge(0, 46)]);
    pair.b.post_recv(2, &[pair.b.sge(0, 47)]);
    for qkey in [QKEY + 1, QKEY, 1 << 31] {
        pair.a.post(0, datagram(&pair, qkey), &[pair.a.sge(0, 7)]);
    }
    pair.settle();
    let received = pair.b.completions();
    assert_eq!((received.len(), received[0].status), (2, Status::LocalLength));
    assert_eq!(
        (received[1].status, received[1].len, received[1].source),
        (Status::Success, 47, QP)
    );
    assert_eq!(pair.b.read(32, 15), b"\xc0\x00\x02\x01\xc0\x00\x02\x02payload");
    assert_eq!(pair.b.counted(Counter::DroppedBadQkey), 1);
}

#[test]
fn a_send_error_stops_the_send_queue_alone() {
    let mut pair = Pair::of(QpType::Ud);
    let opcode = datagram(&pair, QKEY);
    pair.a.post_recv(9, &[]);
    pair.a.post(1, opcode, &[pair.a.sge(0, 4097)]);
    pair.a.post(2, opcode, &[]);
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(1, Status::LocalLength), (2, Status::Flushed)]);
    assert_eq!(pair.a.state(), State::Sqe);
    pair.a.modify(State::Rts, Mask::empty()).unwrap();
    pair.a.post(3, opcode, &[pair.a.sge(0, 4096)]);
    pair.settle();
    assert_eq!(pair.a.outcomes(), [(3, Status::Success)]);
}
