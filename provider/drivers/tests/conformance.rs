//! What every queue must do. To add one, write a function that connects two of it, and name
//! that in `conformance!` at the end.

#[path = "conformance/checks.rs"]
mod checks;
#[path = "conformance/pair.rs"]
mod pair;
#[path = "conformance/subnet.rs"]
mod subnet;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::AsFd;
use std::sync::Arc;

use uhca_control::message::Peer;
use uhca_drivers::roce::{Roce, Settings};
use uhca_drivers::shm::{Link, Shm};
use uhca_drivers::sim::{self, Impairments, SimQueue, Wire};
use uhca_drivers::switch::{Policy, Switch};
use uhca_pages::directory::{Block, Directory, EndpointId};
use uhca_pages::shared::{Page, Rights};
use uhca_wire::{Aeth, Mtu, Operation, QpType};

use self::pair::{Bench, DESTINATION, Pair, SOURCE};

const V4: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2)), IpAddr::V4(Ipv4Addr::LOCALHOST)];
const V6: [IpAddr; 2] = [IpAddr::V6(Ipv6Addr::LOCALHOST); 2];

fn simulated() -> Pair<SimQueue> {
    let (bench, calm) = (Bench::new(V4), Impairments { cohesion: 0.5, ..Impairments::default() });
    let wire = Wire::new(1, calm);
    let ends = V4.map(|address| wire.queue(address.into()));
    let (mut pair, clock) = (bench.pair(ends), wire.clone());
    pair.run_as_owner = Box::new(move |_| clock.advance(clock.now() + Wire::LATENCY));
    pair.congest = Box::new(move |congested| {
        wire.set_impairments(Impairments { congestion: f64::from(u8::from(congested)), ..calm });
        true
    });
    pair.has_virtual_time = true;
    pair
}

fn directory() -> Arc<Page> {
    let page = Arc::new(Page::create("directory", Directory::WORDS, Rights::Read).unwrap().0);
    for (qpn, owner) in [(SOURCE, 1), (DESTINATION, 2)] {
        Directory(&page).set_owner(Block::of(qpn.get()), Some(EndpointId(owner)));
    }
    page
}

/// Makes two ends, and the link that the daemon would have passed between them.
fn shm_ends(directory: &Arc<Page>, bench: &Bench) -> [Shm; 2] {
    let mut ends = [(); 2].map(|()| Shm::new(directory.clone(), Box::new(|_| unreachable!())));
    let peer = |id| Peer { endpoint: EndpointId(id), user: 0, same_user: true };
    let [sender, receiver] = &*bench.doorbell_files;
    let link = Link::create(|memory| {
        ends[1].accept(Link::accept(peer(1), memory, sender.as_fd())?)?;
        Ok((peer(2), receiver.try_clone()?))
    });
    ends[0].finish_link(EndpointId(2), link.map(Some));
    ends
}

fn shared_memory() -> Pair<Shm> {
    let bench = Bench::new(V6);
    let ends = shm_ends(&directory(), &bench);
    bench.pair(ends)
}

fn roce_ends(bench: &Bench, address: IpAddr, offloads: bool) -> [Roce; 2] {
    let socket = UdpSocket::bind((address, 0)).unwrap();
    let udp_port = socket.local_addr().unwrap().port();
    let settings = Settings { udp_port, loops_multicast: false, offloads };
    let mut ends = bench.pollers().map(|poller| Roce::new(settings, poller));
    ends[1].listen(socket.into(), address.is_ipv6(), sim::port(address.into())).unwrap();
    ends
}

fn roce(addresses: [IpAddr; 2], offloads: bool) -> Pair<Roce> {
    let bench = Bench::new(addresses);
    let ends = roce_ends(&bench, addresses[1], offloads);
    Pair { carries_flow_label: false, ..bench.pair(ends) }
}

fn switch(is_local: bool, prefers_wire: bool) -> Pair<Switch> {
    let bench = Bench::new(V4);
    let directory = directory();
    Directory(&directory).set_gids(is_local.then(|| uhca_wire::Gid::from(V4[1]).0));
    let [shm_a, shm_b] = shm_ends(&directory, &bench);
    let [roce_a, roce_b] = roce_ends(&bench, V4[1], true);
    let policy = Policy { directory, prefers_wire };
    let ends = [(shm_a, roce_a), (shm_b, roce_b)];
    let mut pair = bench.pair(ends.map(|(shm, roce)| Switch { shm, roce, policy: policy.clone() }));
    pair.carries_flow_label = is_local && !prefers_wire;
    assert_eq!(
        pair.sender.policy.uses_wire(&pair.route.port, &pair.route.path),
        !pair.carries_flow_label
    );
    pair
}

/// It keeps to shared memory although no GID is local and the wire is preferred.
fn infiniband() -> Pair<Switch> {
    let mut pair = switch(false, true);
    (pair.route, pair.carries_flow_label) = (subnet::route(SOURCE, 1, 2), true);
    pair.route.mtu = Mtu::MIN;
    assert!(!pair.sender.policy.uses_wire(&pair.route.port, &pair.route.path));
    pair
}

/// A program that finds no completion may give up its CPU, as MPI does with more ranks than cores.
#[test]
fn one_look_at_a_ring_that_was_empty_gets_past_an_ack_to_a_message() {
    let mut pair = shared_memory();
    assert!(!pair.receive());
    let ack = Operation::Acknowledge(Aeth::default());
    pair.send(&checks::header(QpType::Rc, ack, 0), 0).unwrap();
    pair.send(&checks::send(1), 8).unwrap();
    pair.flush();
    assert!(pair.receive() && pair.due.is_empty());
}

macro_rules! conformance {
    ($($name:ident: $pair:expr,)*) => {$(
        mod $name {
            use super::*;

            conformance!(@each $pair;
                bursts_arrive_whole
                a_batch_arrives_in_order
                path_fields_survive
                a_packet_goes_at_once_in_its_turn_or_not_at_all
                busy_takes_nothing_and_clears
                an_unreadable_payload_sends_nothing
                an_arrival_wakes_an_armed_receiver
            );
        }
    )*};
    (@each $pair:expr; $($check:ident)*) => {$(
        #[test]
        fn $check() {
            checks::$check($pair);
        }
    )*};
}

conformance! {
    simulation: simulated(),
    shm: shared_memory(),
    roce_ipv4: roce(V4, true),
    roce_ipv6: roce(V6, true),
    roce_ipv4_without_offloads: roce(V4, false),
    roce_ipv6_without_offloads: roce(V6, false),
    switch_to_local_peer: switch(true, false),
    switch_to_local_peer_by_wire: switch(true, true),
    switch_to_remote_peer: switch(false, false),
    switch_on_infiniband: infiniband(),
}
