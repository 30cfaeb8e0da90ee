//! A queue that is still resolving the route.

use std::time::Duration;

use uhca_drivers::sim::Wire;
use uhca_engine::{Caller, Opcode, Status};
use uhca_hal::{Arrival, Memory, Queue, Route, RouteLimits, TxError};
use uhca_pages::counters::Counter;
use uhca_wire::{Header, QpType};

use crate::pair::{Node, Pair};

/// A queue that refuses every burst for one reason.
struct Refusing(TxError);

impl Queue for Refusing {
    fn route_limits(&mut self, route: &mut Route) -> RouteLimits {
        RouteLimits { burst: route.mtu.bytes(), lossy: false, receive_buffer: None }
    }

    fn transmit(&mut self, _: &mut Route, _: &Header, _: &[Memory]) -> Result<(), TxError> {
        Err(self.0)
    }

    fn flush(&mut self) {}

    fn receive(&mut self, _: &mut impl FnMut(&Arrival)) -> bool {
        false
    }

    fn arm(&mut self, _: bool) {}

    fn woken(&mut self, _: u32) {}
}

/// Lets `node` try to send once a millisecond, in vain.
fn refuse(wire: &Wire, node: &mut Node, tx_error: TxError, milliseconds: u32) {
    for _ in 0..milliseconds {
        node.engine.expire(&mut Refusing(tx_error));
        node.engine.transmit(Caller::Leaving, &mut Refusing(tx_error));
        wire.advance(wire.now() + Duration::from_millis(1));
    }
}

#[test]
fn a_request_waits_for_its_route_however_long_that_takes() {
    for qp_type in [QpType::Rc, QpType::Uc, QpType::Ud] {
        let mut pair = Pair::of(qp_type);
        pair.b.post_recv(1, &[pair.b.sge(0, 40)]);
        pair.a.post(2, pair.a.send_action(), &[]);
        refuse(&pair.wire, &mut pair.a, TxError::Unresolved, 5000);
        assert!(pair.a.engine.is_blocked() && !pair.a.engine.is_idle());
        assert_eq!(pair.a.outcomes(), []);
        pair.settle();
        assert_eq!(pair.a.outcomes(), [(2, Status::Success)]);
        assert_eq!(pair.b.outcomes(), [(1, Status::Success)]);
    }
}

#[test]
fn the_wait_for_room_starts_when_the_route_is_resolved() {
    let Pair { wire, mut a, .. } = Pair::of(QpType::Ud);
    a.post(1, a.send_action(), &[]);
    refuse(&wire, &mut a, TxError::Unresolved, 1400);
    refuse(&wire, &mut a, TxError::Busy, 400);
    assert_eq!(a.outcomes(), []);
    refuse(&wire, &mut a, TxError::Busy, 700);
    assert_eq!(a.outcomes(), [(1, Status::Success)]);
    assert_eq!(a.counted(Counter::DroppedNoReceive), 1);
}

#[test]
fn a_datagram_waits_for_its_route_even_while_others_are_shed() {
    let Pair { wire, mut a, .. } = Pair::of(QpType::Ud);
    a.post(1, a.send_action(), &[]);
    refuse(&wire, &mut a, TxError::Busy, 1100);
    a.post(2, a.send_action(), &[]);
    refuse(&wire, &mut a, TxError::Unresolved, 1100);
    assert_eq!(a.outcomes(), [(1, Status::Success)]);
    assert_eq!(a.counted(Counter::DroppedNoReceive), 1);
}

#[test]
fn a_responder_keeps_its_ack_or_response_until_the_route_is_resolved() {
    for reads in [false, true] {
        let mut pair = Pair::of(QpType::Rc);
        let to = pair.b.remote(0);
        let opcode = if reads { Opcode::Read(to) } else { Opcode::Write { to, immediate: None } };
        pair.a.post(1, opcode, &[pair.a.sge(0, 8)]);
        pair.a.step();
        pair.wire.advance(pair.wire.next_arrival().unwrap());
        pair.b.station.receive(&mut |arrival| pair.b.engine.receive(arrival));
        refuse(&pair.wire, &mut pair.b, TxError::Unresolved, 3);
        assert!(pair.b.engine.is_blocked());
        pair.settle();
        assert_eq!(pair.a.outcomes(), [(1, Status::Success)]);
        assert_eq!(pair.a.counted(Counter::Retries), 0);
    }
}
