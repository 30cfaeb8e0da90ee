use std::collections::VecDeque;

use uhca_pages::link::{Side, WORDS};
use uhca_wire::{Extra, Gid, Position};

use super::*;

fn page() -> Vec<AtomicU64> {
    (0..WORDS).map(|_| AtomicU64::new(0)).collect()
}

#[test]
fn bursts_of_any_size_come_out_as_they_went_in() {
    let (page, mut random) = (page(), fastrand::Rng::with_seed(1));
    let ring = Ring::new(&page, Side::Acceptor);
    // Start just before both counts wrap.
    let start = Cursor { slots: u32::MAX - 100, bytes: 0u32.wrapping_sub(1 << 20) };
    let mut writer = Writer { written: start, consumed: start, ..Writer::default() };
    let mut reader = Reader::default();
    reader.release(&ring, start);
    let port = crate::sim::port(Gid([1; 16]));
    let mut route = Route::new(port, Qpn::new(9));
    let noise: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(2 * MAX_BURST).collect();
    let (mut expected, mut refusals) = (VecDeque::new(), 0);
    for psn in 0..20_000 {
        let len =
            if psn / 2000 % 2 == 0 { random.usize(..120) } else { random.usize(..=MAX_BURST) };
        let payload = &noise[random.usize(..MAX_BURST)..][..len];
        route.path.dgid = Gid([random.u8(..2); 16]);
        let (slid, dlid) = (random.u16(..), random.u16(..));
        let lrh = Lrh { slid, dlid, sl: random.u8(..16), is_global: random.bool() };
        route.path.lrh = (psn % 8 == 0).then_some(lrh);
        let header = Header {
            qp_type: QpType::Rc,
            operation: Operation::Send { position: Position::ONLY, extra: Extra::None },
            destination: Qpn::new(7),
            psn: Psn::new(psn),
            pkey: 0xffff,
            solicited: false,
            ack_request: true,
            migrated: false,
            srqn: Qpn::new(0),
        };
        while writer.write(&ring, &route, &header, &[Memory::of(payload)], false).is_err() {
            refusals += 1;
            assert!(reader.is_ready(&ring));
            let check = |arrival: &Arrival| {
                let (path, header, payload) = expected.pop_front().unwrap();
                assert_eq!((*arrival.path, *arrival.header), (path, header));
                assert!(memory::to_vec(arrival.payload).unwrap() == payload);
            };
            reader.read(&ring, || None, &mut { check }).unwrap();
        }
        expected.push_back((route.path, header, payload));
        let operation = Operation::Acknowledge(Aeth { syndrome: Syndrome::ACK, msn: psn });
        let ack = Header { operation, ack_request: false, ..header };
        assert!(!writer.piggyback_ack(&ring, &route, &Header { destination: Qpn::new(8), ..ack }));
        if random.bool() {
            assert!(
                writer.piggyback_ack(&ring, &route, &ack)
                    && !writer.piggyback_ack(&ring, &route, &ack)
            );
            expected.push_back((route.path, ack, &[]));
        }
    }
    assert!(refusals > 1000 && expected.len() <= 2 * SLOTS);
}

#[test]
fn scribbles_never_lead_outside_the_page() {
    let (page, mut random) = (page(), fastrand::Rng::with_seed(2));
    let ring = Ring::new(&page, Side::Creator);
    // SAFETY: this test has one thread.
    let whole = unsafe { Memory::shared(&page) };
    let (mut reader, mut delivered) = (Reader::default(), 0);
    for _ in 0..50_000 {
        let slot = ring.slot(reader.read.slots);
        let masks = [0x073f << 32, 0xffff, 0, 0xffff_f01f];
        for (word, mask) in slot.iter().zip(masks) {
            word.store(random.u64(..) & mask, Ordering::Relaxed);
        }
        let _ = reader.read(&ring, || None, &mut |arrival| {
            let place = arrival.payload[0];
            assert!(whole.get(place.address() - whole.address(), place.len()).is_some());
            delivered += 1;
        });
    }
    assert!(delivered > 1000);
}
