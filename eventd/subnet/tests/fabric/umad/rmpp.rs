//! Long messages, on a good wire and on a bad one.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use uhca_wire::mad::rmpp::{Fault, PAYLOAD, kind};

use super::*;

/// Has the client ask, and gives the server's table of `len` bytes for it.
fn table(rig: &mut Rig, len: usize) -> Message {
    let mut request = request(7, 0);
    request.header.timeout_ms = 100_000;
    rig.write(CLIENT, request);
    long(response(&rig.read_one(SERVER)), len)
}

fn of_kind(mads: &[Mad], kind: u8) -> impl Iterator<Item = &Mad> {
    mads.iter().filter(move |mad| mad.get(field::TYPE) == u64::from(kind))
}

#[test]
fn a_table_arrives_with_its_exact_length() {
    for len in [0, 1, 199, 200, 201, 400, 65 * 200, 65 * 200 + 1, 2 << 20] {
        let mut rig = Rig::new();
        let table = table(&mut rig, len);
        rig.write(SERVER, table.clone());
        assert!(rig.read_one(CLIENT).bytes[PAYLOAD..] == table.bytes[PAYLOAD..], "{len}");
        assert_eq!(of_kind(&rig.wire, kind::DATA).count(), len.div_ceil(200).max(1));
        assert_eq!((rig.wait(), rig.wait()), (Some(Duration::from_secs(10)), None));
        assert_eq!(rig.losses, []);
    }
}

#[test]
fn segments_and_acks_are_those_of_the_specification() {
    let mut rig = Rig::new();
    let table = table(&mut rig, 450);
    rig.write(SERVER, table);
    let headers: Vec<_> = rig.wire[1..].iter().map(|it| (it.method(), &it.0[24..36])).collect();
    let expected: [(u8, &[u8]); 5] = [
        (0x81, &[1, 1, 0b011, 0, 0, 0, 0, 1, 0, 0, 0x01, 0xfe]),
        (0x01, &[1, 2, 0b001, 0, 0, 0, 0, 1, 0, 0, 0, 65]),
        (0x81, &[1, 1, 0b001, 0, 0, 0, 0, 2, 0, 0, 0, 0]),
        (0x81, &[1, 1, 0b101, 0, 0, 0, 0, 3, 0, 0, 0, 70]),
        (0x01, &[1, 2, 0b001, 0, 0, 0, 0, 3, 0, 0, 0, 65]),
    ];
    assert_eq!(headers, expected);
}

#[test]
fn an_agent_with_user_rmpp_sees_segments_and_sends_acks() {
    let mut rig = Rig::with(Registration { user_rmpp: true, ..SA }, 1 << 20);
    let table = table(&mut rig, 450);
    rig.write(SERVER, table);
    let mut ack = rig.read_one(CLIENT);
    header::METHOD.set(&mut ack.bytes, method::GET);
    field::TYPE.set(&mut ack.bytes, kind::ACK);
    field::NEW_WINDOW_LAST.set(&mut ack.bytes, 2u8);
    rig.write(CLIENT, ack.clone());
    assert_eq!(mad_of(&rig.read_one(CLIENT)).get(field::SEGMENT), 2);

    field::SEGMENT.set(&mut ack.bytes, 9u8);
    field::NEW_WINDOW_LAST.set(&mut ack.bytes, 9u8);
    rig.write(CLIENT, ack);
    assert_eq!(mad_of(&rig.read_one(CLIENT)).get(field::STATUS), Fault::SegmentTooBig as u64);
    assert_eq!((rig.layer.deadline(), rig.losses), (None, vec![Loss::Aborted]));
}

#[test]
fn both_ends_give_up_a_transfer_that_stalls() {
    let mut rig = Rig::new();
    let table = table(&mut rig, 1000);
    rig.copies = Box::new(|packet| usize::from(packet.mad.get(field::SEGMENT) != 3));
    rig.write(SERVER, table);
    assert_eq!(rig.wait(), Some(Duration::from_secs(2)));
    assert_eq!(rig.read_one(SERVER).header.status, libc::ETIMEDOUT as u32);
    assert_eq!(rig.wait(), Some(Duration::from_secs(38)));
    let abort = of_kind(&rig.wire, kind::ABORT).next().unwrap();
    assert_eq!(abort.get(field::STATUS), Fault::TotalTimeTooLong as u64);
    rig.wait();
    assert_eq!(rig.read_one(CLIENT).header.status, libc::ETIMEDOUT as u32);
}

#[test]
fn a_receiver_without_room_stops_the_sender() {
    let mut rig = Rig::with(SA, 10_000);
    let table = table(&mut rig, 100_000);
    rig.write(SERVER, table);
    assert_eq!((of_kind(&rig.wire, kind::STOP).count(), rig.layer.read(CLIENT)), (1, None));
    assert_eq!(rig.wait(), Some(Duration::from_secs(100)), "only the request is left");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// With enough retries it ends in its response.
    #[test]
    fn every_request_ends_once_and_what_arrives_is_whole(
        mut seed in 1..u64::MAX,
        loss_percent in 0..30_u64,
        retries in prop::sample::select(vec![0, 2, 200]),
        lengths in prop::collection::vec((prop::option::of(0..2000_usize), 0..20_000_usize), 1..4),
    ) {
        let mut rig = Rig::new();
        rig.copies = Box::new(move |_| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let roll = (seed >> 33) % 100;
            usize::from(roll >= loss_percent) + usize::from(roll >= 95)
        });
        let data = |len| long(request(0, 0), len).bytes.split_off(SA_HEADERS);
        for (tid, (asking, _)) in (0..).zip(&lengths) {
            let request = request(tid, retries);
            rig.write(CLIENT, asking.map_or(request.clone(), |len| long(request, len)));
        }
        loop {
            while let Some(asked) = rig.layer.read(SERVER) {
                let (asking, answering) = lengths[mad_of(&asked).tid() as u32 as usize];
                if asked.header.status == 0 {
                    prop_assert!(asking.is_none_or(|len| asked.bytes[SA_HEADERS..] == data(len)));
                    let mut table = long(response(&asked), answering);
                    // A short timeout, so that the table's retries fit into the request's.
                    table.header = Header { timeout_ms: 20, retries, ..table.header };
                    rig.write(SERVER, table);
                }
            }
            if rig.wait().is_none() {
                break;
            }
        }
        let mut ends = rig.read_all(CLIENT);
        ends.sort_by_key(|end| mad_of(end).tid());
        prop_assert_eq!(ends.len(), lengths.len());
        for ((tid, end), (_, len)) in (0..).zip(&ends).zip(lengths) {
            prop_assert_eq!(mad_of(end).tid() as u32, tid);
            if end.header.status == 0 {
                prop_assert!(end.bytes[SA_HEADERS..] == data(len));
            } else {
                prop_assert!(loss_percent > 0 && retries < 200);
            }
        }
    }

    #[test]
    fn any_rmpp_headers_leave_nothing_behind(
        headers in prop::collection::vec(
            (any::<bool>(), 1..4_u8, 0..8_u8, 0..5_u8, prop::sample::select(vec![0, 3, 19, 120, u32::MAX])),
            1..40,
        ),
    ) {
        let mut rig = Rig::new();
        let table = table(&mut rig, 1000);
        rig.copies = Box::new(|packet| usize::from(packet.mad.get(field::SEGMENT) != 2));
        rig.write(SERVER, table.clone());
        for (to_server, kind, flags, segment, length) in headers {
            let mut mad = mad_of(&table);
            mad.0[24..27].copy_from_slice(&[1, kind, flags | 1]);
            mad.set(field::SEGMENT, segment);
            mad.set(field::PAYLOAD_LENGTH, length);
            mad.set(header::METHOD, if to_server { method::GET } else { method::GET_RESP });
            let (port, slid, dlid) = if to_server { (B, 1, SERVER_LID) } else { (A, SERVER_LID, 1) };
            rig.layer.deliver(&mut rig.line.fabric, port, &Packet::new(slid, dlid, mad), rig.line.now);
            rig.run();
        }
        prop_assert!(std::iter::from_fn(|| rig.wait()).nth(20).is_none());
        prop_assert_eq!(rig.read_all(CLIENT).len(), 1);
    }
}
