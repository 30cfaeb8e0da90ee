use uhca_wire::{Extra, Gid, Mtu, Operation, Path, Position, Psn, QpType};

use super::*;
use crate::sim::{self, Impairments, SimQueue, Wire};

const HERE: Gid = Gid([1; 16]);
const TENTH: u32 = PacketFaults::CERTAIN / 10;
const MTU: usize = Mtu::MIN.bytes();

/// A station that sends to itself. Each packet is filled with the low byte of its PSN.
struct Rig {
    wire: Wire,
    queue: Faults<SimQueue>,
    route: Route,
    next: u32,
    arrived: Vec<u32>,
}

impl Rig {
    fn new(faults: PacketFaults, congestion: f64) -> Self {
        let wire = Wire::new(1, Impairments { congestion, ..Impairments::default() });
        let (clock, port) = (wire.clone(), sim::port(HERE));
        port.page().set_faults(1, faults);
        let path = Path { sgid: HERE, dgid: HERE, hop_limit: 1, ..Path::default() };
        let route = Route { path, mtu: Mtu::MIN, ..Route::new(port, Qpn::new(2)) };
        let queue = Faults::new(wire.queue(HERE), move || clock.now());
        Self { wire, queue, route, next: 0, arrived: Vec::new() }
    }

    fn send(&mut self, packets: u32) -> Result<(), TxError> {
        let position = Position { first: true, last: true };
        let header = Header {
            qp_type: QpType::Uc,
            operation: Operation::Send { position, extra: Extra::None },
            destination: Qpn::new(3),
            psn: Psn::new(self.next),
            pkey: 0xffff,
            solicited: false,
            ack_request: false,
            migrated: false,
            srqn: Qpn::new(0),
        };
        let bytes: Vec<_> = (0..packets).flat_map(|n| [(self.next + n) as u8; MTU]).collect();
        self.queue.transmit(&mut self.route, &header, &[Memory::of(&bytes)])?;
        self.next += packets;
        self.queue.flush();
        Ok(())
    }

    fn pass(&mut self, time: Duration) {
        self.wire.advance(self.wire.now() + time);
        self.queue.receive(&mut |arrival| {
            let psn = arrival.header.psn.get();
            assert_eq!(memory::to_vec(arrival.payload).unwrap(), [psn as u8; MTU]);
            self.arrived.push(psn);
        });
    }

    /// The PSNs that arrive of 1000 packets, sent in bursts of that size.
    fn run(&mut self, burst: u32) -> Vec<u32> {
        (0..1000 / burst).for_each(|_| self.send(burst).unwrap());
        while self.queue.packets > 0 || self.wire.next_arrival().is_some() {
            self.pass(REORDER_WAIT);
        }
        std::mem::take(&mut self.arrived)
    }
}

#[test]
fn a_seed_gives_one_pattern_whatever_the_bursts_and_the_room() {
    let faults = PacketFaults { loss: TENTH, duplicate: TENTH, seed: 7, ..Default::default() };
    let mut rig = Rig::new(faults, 0.0);
    let arrived = rig.run(1);
    let [lost, doubled] =
        [Counter::InjectedLosses, Counter::InjectedDuplicates].map(|it| rig.route.port.counted(it));
    assert!((60..140).contains(&lost) && (60..140).contains(&doubled), "{lost} {doubled}");
    assert_eq!(arrived.len() as u64, 1000 - lost + doubled);
    assert!(arrived.is_sorted());
    assert_eq!(Rig::new(faults, 0.5).run(8), arrived);
    assert_ne!(Rig::new(PacketFaults { seed: 8, ..faults }, 0.0).run(1), arrived);

    rig.route.port.page().set_faults(1, faults);
    rig.next = 0;
    assert_eq!(rig.run(1), arrived, "setting the faults starts the pattern anew");
}

#[test]
fn reordering_loses_nothing() {
    for (reorder, is_in_order) in [(TENTH, false), (PacketFaults::CERTAIN, true)] {
        let mut arrived = Rig::new(PacketFaults { reorder, ..Default::default() }, 0.3).run(4);
        assert_eq!(arrived.is_sorted(), is_in_order);
        arrived.sort_unstable();
        assert!(arrived.into_iter().eq(0..1000));
    }
}

#[test]
fn delayed_packets_wait_in_bounded_room_for_the_deadline() {
    let faults = PacketFaults { delay_micros: 5000, ..Default::default() };
    let mut rig = Rig::new(faults, 0.0);
    (0..FLOW_ROOM / 4).for_each(|_| rig.send(4).unwrap());
    assert_eq!(rig.send(1), Err(TxError::Busy));
    assert_eq!(rig.queue.deadline(), Some(faults.delay()));

    rig.pass(faults.delay() - Duration::from_nanos(1));
    assert_eq!(rig.wire.next_arrival(), None);
    rig.pass(Duration::from_nanos(1));
    assert_eq!(rig.queue.deadline(), Some(faults.delay()), "the refused sender has a turn");
    rig.pass(Wire::LATENCY);
    assert_eq!((rig.arrived.len(), rig.queue.deadline()), (FLOW_ROOM, None));

    rig.send(1).unwrap();
    rig.queue.release_delayed(rig.route.source);
    rig.pass(Wire::LATENCY);
    assert_eq!(rig.arrived.len(), FLOW_ROOM + 1);
}
