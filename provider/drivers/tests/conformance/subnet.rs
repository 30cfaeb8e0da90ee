//! What shared memory does for InfiniBand ports beyond carrying their packets.

use uhca_drivers::sim;
use uhca_hal::direct::{Batch, Grant, Transfer};
use uhca_hal::{Memory, PortCache, Queue, Route, memory};
use uhca_pages::directory::Directory;
use uhca_wire::{Extra, Gid, Header, Lrh, Operation, Path, Position, Psn, QpType, Qpn};

use crate::pair::{Bench, DESTINATION, SOURCE};

pub fn route(source: Qpn, lid: u16, dlid: u16) -> Route {
    let mut route = Route::new(sim::infiniband_port(Gid([1; 16]), lid), source);
    route.follow(Path { lrh: Some(Lrh { dlid, sl: 5, ..Lrh::default() }), ..Path::default() });
    route.port.page().set_reach(1, dlid, 1);
    route
}

fn set_pkey(route: &Route, pkey: u16) {
    let mut state = route.port.page().read(1);
    state.subnet.pkeys[0] = pkey;
    route.port.page().publish(1, &state);
}

#[test]
fn a_grant_holds_only_while_packets_would_pass_both_ways() {
    let (directory, bench) = (crate::directory(), Bench::new(crate::V6));
    let [mut user, mut owner] = crate::shm_ends(&directory, &bench);
    let (mut there, mut back) = (route(SOURCE, 1, 2), route(DESTINATION, 2, 1));
    let header = Header {
        qp_type: QpType::Rc,
        operation: Operation::Send { position: Position::ONLY, extra: Extra::None },
        destination: DESTINATION,
        psn: Psn::new(0),
        pkey: 0xffff,
        solicited: false,
        ack_request: false,
        migrated: false,
        srqn: Qpn::new(0),
    };
    user.transmit(&mut there, &header, &[]).unwrap();
    user.flush();
    while owner.receive(&mut |_| {}) {}
    assert!(user.direct(&mut there, DESTINATION).is_some());

    let memory = Memory::leak(8);
    let grant =
        Grant { key: 7, iova: 0, memory, readable: true, writable: true, takes_atomics: false };
    let mut offer =
        |back: &mut Route| owner.direct(back, SOURCE).unwrap().grant(back, SOURCE, &grant);
    let mut write = |there: &mut Route| {
        let transfers = &[Transfer { address: 0, pieces: 1 }];
        let batch = Batch { rkey: 7, write: true, transfers, local: &[Memory::of(b"12345678")] };
        user.direct(there, DESTINATION).unwrap().access(there, DESTINATION, &batch) == 1
    };
    offer(&mut back);
    assert!(write(&mut there));
    assert_eq!(memory::to_vec(&[memory]).unwrap(), b"12345678");
    assert!(!write(&mut route(SOURCE, 3, 2)) && !write(&mut route(SOURCE, 1, 3)));

    there.port.page().set_reach(1, 2, 0);
    assert!(!write(&mut there));
    there.port.page().set_reach(1, 2, 1);
    assert!(write(&mut there));

    back.port.page().set_reach(1, 1, 0);
    Directory(&directory).advance_generation();
    offer(&mut back);
    assert!(!write(&mut there));
    back.port.page().set_reach(1, 1, 1);
    offer(&mut back);
    assert!(write(&mut there));

    // An owner that has yet to notice a change of its port grants nothing.
    set_pkey(&back, 0x7fff);
    Directory(&directory).advance_generation();
    offer(&mut back);
    assert!(!write(&mut there));
    back.port_cache = PortCache::on(&back.port, 0);
    offer(&mut back);
    assert!(write(&mut there));
    set_pkey(&there, 0x7fff);
    there.port_cache = PortCache::on(&there.port, 0);
    assert!(!write(&mut there));
}
