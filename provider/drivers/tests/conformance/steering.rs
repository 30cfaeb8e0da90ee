//! What a driver's control path does to its queues, on the driver in [`loopback`](crate::loopback).

use std::sync::Arc;

use nix::errno::Errno;
use uhca_hal::{Driver, QueueFactory, QueueHandle, QueueOwner, TxError, Worker};
use uhca_pages::device::PortState;
use uhca_pages::directory::{Block, EndpointId};
use uhca_wire::{Deth, Gid, Header, Operation, Psn, QpType, Qpn};

use crate::loopback::{Nic, NicQueue};
use crate::pair::{Bench, DESTINATION, Pair, SOURCE};

const IDS: [EndpointId; 2] = [EndpointId(8), EndpointId(9)];

/// The test owns the queues, and this driver never reaches for them.
struct Unowned;

impl QueueOwner<NicQueue> for Unowned {
    fn lock(&self, _: &mut dyn FnMut(&mut NicQueue)) {}

    fn worker(&self) -> Box<dyn Worker> {
        unreachable!()
    }
}

pub fn pair(nic: &Nic) -> Pair<NicQueue> {
    let bench = Bench::new(crate::V6);
    let open = |index: usize| {
        let handle = QueueHandle::new(IDS[index], Arc::new(Unowned));
        nic.open_queue(handle, bench.pollers()[index].clone()).unwrap()
    };
    let ends = [0, 1].map(open);
    let blocks = IDS.map(|id| nic.claim_qpns(id).unwrap());
    assert_eq!(blocks, [SOURCE, DESTINATION].map(|qpn| Block::of(qpn.get())));
    bench.pair(ends)
}

/// Sends a datagram, and tells whether the second queue gets it.
fn arrives(pair: &mut Pair<NicQueue>, destination: Qpn) -> Result<bool, TxError> {
    let header = Header {
        qp_type: QpType::Ud,
        operation: Operation::Datagram { deth: Deth { qkey: 0, source: SOURCE }, immediate: None },
        destination,
        psn: Psn::new(0),
        pkey: 0xffff,
        solicited: false,
        ack_request: false,
    };
    pair.send(&header, 256)?;
    let has_arrived = pair.receive();
    pair.due.clear();
    Ok(has_arrived)
}

#[test]
fn qp0_and_qp1_go_to_the_one_queue_that_has_claimed_them() {
    let nic = Nic::default();
    let mut pair = pair(&nic);
    assert_eq!([0, 1].map(|qpn| arrives(&mut pair, Qpn::new(qpn))), [Ok(false); 2]);
    nic.claim_management_qps(IDS[1], &pair.route.port).unwrap();
    assert_eq!(nic.claim_management_qps(IDS[0], &pair.route.port), Err(Errno::EBUSY));
    assert_eq!([0, 1].map(|qpn| arrives(&mut pair, Qpn::new(qpn))), [Ok(true); 2]);
}

#[test]
fn a_queue_hears_a_group_only_while_it_is_a_member() {
    let nic = Nic::default();
    let mut pair = pair(&nic);
    let group: Gid = pair.route.path.dgid;
    nic.join_group(IDS[1], &pair.route.port, group).unwrap();
    assert_eq!(arrives(&mut pair, Qpn::MULTICAST), Ok(true));
    nic.leave_group(IDS[1], &pair.route.port, group);
    assert_eq!(arrives(&mut pair, Qpn::MULTICAST), Ok(false));
}

#[test]
fn the_link_and_the_failure_of_the_device_come_from_the_driver() {
    let nic = Nic::default();
    let mut pair = pair(&nic);
    let port = pair.route.port.clone();
    let state = || nic.link_state(port.page(), 1).map(|it| it.state);
    assert_eq!((state(), arrives(&mut pair, DESTINATION)), (Ok(PortState::ACTIVE), Ok(true)));
    nic.registers().is_link_down = true;
    assert_eq!(
        (state(), arrives(&mut pair, DESTINATION)),
        (Ok(PortState::DOWN), Err(TxError::NoRoute))
    );
    nic.registers().has_failed = true;
    assert_eq!(state(), Err(Errno::EIO));
}
