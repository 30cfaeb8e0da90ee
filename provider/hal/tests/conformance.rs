//! What every back end must do. To add one, write a function that connects two of it, and name
//! that in `conformance!` at the end.

#[path = "conformance/checks.rs"]
mod checks;
#[path = "conformance/pair.rs"]
mod pair;
#[path = "conformance/subnet.rs"]
mod subnet;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};

use uhca_control::directory::{Block, Directory, EndpointId};
use uhca_control::message::{GroupSender, Member, Peer};
use uhca_hal::roce::{Roce, Settings};
use uhca_hal::shm::{Broker, Link, Shm};
use uhca_hal::sim::{self, Station, Weather, Wire};
use uhca_hal::switch::Switch;
use uhca_ipc::shared::{Page, Rights};
use uhca_wire::{Gid, Mtu};

use self::pair::{Bench, DESTINATION, Pair, SOURCE};

const V4: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2)), IpAddr::V4(Ipv4Addr::LOCALHOST)];
const V6: [IpAddr; 2] = [IpAddr::V6(Ipv6Addr::LOCALHOST); 2];

fn simulated() -> Pair<Station> {
    let (bench, calm) = (Bench::new(V4), Weather { cohesion: 0.5, ..Weather::default() });
    let wire = Wire::new(1, calm);
    let ends = V4.map(|address| wire.station(address.into()));
    let (mut pair, clock) = (bench.pair(ends), wire.clone());
    pair.attend = Box::new(move |_| clock.advance(clock.now() + Wire::LATENCY));
    pair.congest = Box::new(move |congested| {
        wire.set_weather(Weather { congestion: f64::from(u8::from(congested)), ..calm });
        true
    });
    pair.has_virtual_time = true;
    pair
}

/// Stands in for the daemon, which passes a new link's memory on and gives the receiver's doorbell.
struct Introducer(mpsc::Sender<OwnedFd>, Arc<[OwnedFd; 2]>);

impl Broker for Introducer {
    fn connect(&self, endpoint: EndpointId) -> io::Result<Link> {
        Link::create(|memory| {
            self.0.send(memory.try_clone_to_owned()?).map_err(io::Error::other)?;
            Ok((Peer { endpoint, user: 0, same_user: true }, self.1[1].try_clone()?))
        })
    }

    fn members(&self, _: Gid, _: Option<GroupSender>) -> io::Result<Vec<Member>> {
        Ok(Vec::new())
    }
}

fn directory() -> Arc<Page> {
    let page = Arc::new(Page::create("directory", Directory::WORDS, Rights::Read).unwrap().0);
    for (qpn, owner) in [(SOURCE, 1), (DESTINATION, 2)] {
        Directory(&page).set_owner(Block::of(qpn.get()), Some(EndpointId(owner)));
    }
    page
}

/// The two ends, and what makes the second take the links that it is offered.
fn shm_ends(page: &Arc<Page>, bench: &Bench) -> ([Shm; 2], impl Fn(&mut Shm) + use<>) {
    let (offer, offers) = mpsc::channel();
    let doorbells = bench.doorbell_files.clone();
    let end = |_| Shm::new(page.clone(), Box::new(Introducer(offer.clone(), doorbells.clone())));
    let ends = [(); 2].map(end);
    let peer = Peer { endpoint: EndpointId(1), user: 0, same_user: true };
    let open = move |memory: OwnedFd| Link::accept(peer, memory.as_fd(), doorbells[0].as_fd());
    (ends, move |shm| offers.try_iter().for_each(|it| shm.accept(open(it).unwrap()).unwrap()))
}

fn shared_memory() -> Pair<Shm> {
    let bench = Bench::new(V6);
    let (ends, accept) = shm_ends(&directory(), &bench);
    Pair { attend: Box::new(accept), ..bench.pair(ends) }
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
    let (([shm_a, shm_b], accept), [roce_a, roce_b]) =
        (shm_ends(&directory(), &bench), roce_ends(&bench, V4[1], true));
    let ends = [(shm_a, roce_a), (shm_b, roce_b)]
        .map(|(shm, roce)| Switch::new(shm, roce, Box::new(move |_| is_local), prefers_wire));
    let mut pair = bench.pair(ends);
    pair.attend = Box::new(move |switch| accept(&mut switch.shm));
    pair.carries_flow_label = is_local && !prefers_wire;
    assert_eq!(pair.sender.uses_wire(&pair.route.port, &pair.route.path), !pair.carries_flow_label);
    pair
}

/// It keeps to shared memory although no GID is local and the wire is preferred.
fn infiniband() -> Pair<Switch> {
    let mut pair = switch(false, true);
    (pair.route, pair.carries_flow_label) = (subnet::route(SOURCE, 1, 2), true);
    pair.route.mtu = Mtu::MIN;
    assert!(!pair.sender.uses_wire(&pair.route.port, &pair.route.path));
    pair
}

macro_rules! conformance {
    ($($name:ident: $pair:expr,)*) => {$(
        mod $name {
            use super::*;

            conformance!(@each $pair;
                bursts_arrive_whole
                a_batch_arrives_in_order
                path_fields_survive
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
