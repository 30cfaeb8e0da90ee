//! A multicast group with members on two ports of one engine.

use uhca_drivers::sim;
use uhca_engine::{Destination, Opcode};
use uhca_hal::{Arrival, Queue};
use uhca_pages::counters::Counter;
use uhca_wire::{Gid, Lrh, Path, QpType, Qpn};

use crate::pair::{Options, Pair, QKEY, QP};

const GROUP: Gid = Gid([0xff; 16]);
const OTHER_QP: Qpn = Qpn::new(0x4321);

#[test]
fn each_member_takes_only_the_copy_for_its_own_port() {
    for infiniband in [false, true] {
        let Pair { wire, mut a, mut b } =
            Pair::new(Options { infiniband, ..Options::of(QpType::Ud) });
        let gid = Gid([7; 16]);
        let other_port = if infiniband { sim::infiniband_port(gid, 12) } else { sim::port(gid) };
        let ports = [b.port.clone(), other_port.clone()];
        b.port = other_port;
        b.add_qp(OTHER_QP);
        for qp in [QP, OTHER_QP] {
            b.engine.attach(qp, GROUP).unwrap();
            b.qp = qp;
            for id in 0..3 {
                b.post_recv(id, &[b.sge(0, 40)]);
            }
        }

        let lrh = infiniband.then_some(Lrh { dlid: 0xc001, is_global: true, ..Lrh::default() });
        let path = Path { dgid: GROUP, lrh, ..a.options.attributes.path };
        let to = Destination { path, qpn: Qpn::MULTICAST, qkey: QKEY };
        let mut group_queue = wire.queue(GROUP);
        let copies =
            [(Some(ports[0].id()), Some(QP)), (Some(ports[1].id()), Some(OTHER_QP)), (None, None)];
        for (port, receiver) in copies {
            a.post(0, Opcode::Datagram { to, immediate: None }, &[]);
            a.step();
            wire.advance(wire.next_arrival().unwrap());
            assert!(group_queue.receive(&mut |copy| b.engine.receive(&Arrival { port, ..*copy })));
            let receivers: Vec<Qpn> = b.completions().iter().map(|done| done.qp).collect();
            assert_eq!(receivers, receiver.as_slice());
        }
        for port in ports {
            assert_eq!(port.counted(Counter::RxPackets), 1);
            assert_eq!(port.counted(Counter::DroppedWrongAddress), 0);
            assert_eq!(port.counted(Counter::DroppedUnknownQp), 0);
        }
    }
}
