//! Registration, transaction ids, timeouts and limits.

use uhca_control::umad::Transaction;
use uhca_subnet::umad::{Issm, Refused};
use uhca_wire::mad::attributes::port_info;
use uhca_wire::mad::{HEADER_LEN, Status};

use super::*;
use crate::line::ROUTES;

#[test]
fn a_response_finds_the_agent_that_asked() {
    let mut rig = Rig::new();
    assert_eq!(rig.layer.register(CLIENT, SA), Ok(1));
    for agent in [0, 1] {
        let mut request = request(0xdead_0000_0007, 0);
        request.header.agent = agent;
        rig.write(CLIENT, request);
    }
    let [first, second] = rig.read_all(SERVER).try_into().unwrap();
    let tids = [&first, &second].map(|it| mad_of(it).tid());
    assert!(tids[0] != tids[1] && tids.map(|tid| tid as u32) == [7, 7]);
    assert_eq!((first.header.lid.get(), first.header.qpn.get()), (1, 1));
    for asked in [&second, &first, &first] {
        rig.write(SERVER, response(asked));
    }
    let agents: Vec<_> = rig.read_all(CLIENT).iter().map(|it| it.header.agent).collect();
    assert_eq!((agents, rig.layer.deadline()), (vec![1, 0], None));
    assert_eq!(rig.losses, [Loss::Unmatched]);
}

#[test]
fn a_request_is_repeated_and_then_comes_back() {
    let mut rig = Rig::new();
    rig.write(CLIENT, request(7, 2));
    let transaction = Transaction { agent: 0, class: SA.class, tid: 7 };
    assert!(rig.layer.is_in_flight(CLIENT, transaction));
    rig.write(CLIENT, request(7, 2));
    let waits: Vec<_> = std::iter::from_fn(|| rig.wait()).collect();
    assert_eq!(waits, [Duration::from_millis(100); 3]);
    let (asked, back) = (rig.read_all(SERVER), rig.read_one(CLIENT));
    assert_eq!((asked.len(), back.header.status), (3, libc::ETIMEDOUT as u32));
    assert_eq!(back.bytes, asked[0].bytes[..HEADER_LEN]);
    assert_eq!(rig.losses, [Loss::Duplicate, Loss::TimedOut]);
    assert!(!rig.layer.is_in_flight(CLIENT, transaction));
}

#[test]
fn without_a_timeout_no_response_is_expected() {
    let (mut rig, mut request) = (Rig::new(), request(7, 3));
    request.header.timeout_ms = 0;
    rig.write(CLIENT, request);
    let asked = rig.read_one(SERVER);
    rig.write(SERVER, response(&asked));
    assert_eq!((rig.layer.read(CLIENT), rig.layer.deadline()), (None, None));
}

#[test]
fn a_get_that_nobody_takes_is_refused() {
    let mut rig = Rig::new();
    rig.layer.close(SERVER);
    rig.write(CLIENT, request(7, 0));
    assert_eq!(mad_of(&rig.read_one(CLIENT)).status(), Status::UnsupportedAttribute as u16);
    assert_eq!(rig.losses, [Loss::Unclaimed]);
}

#[test]
fn a_method_has_one_owner_on_a_port() {
    let layer = &mut Rig::new().layer;
    layer.open(FileId(3), B);
    assert_eq!(layer.register(FileId(3), SA_SERVER), Err(Refused::MethodInUse));
    let vendor = |oui| Registration { class: 0x32, oui, ..SA_SERVER };
    for other in [Registration { class_version: 2, ..SA_SERVER }, vendor(1), vendor(2)] {
        layer.register(FileId(3), other).unwrap();
    }
    assert_eq!(layer.register(SERVER, vendor(2)), Err(Refused::MethodInUse));
    assert!(matches!(layer.register(SERVER, vendor(0)), Err(Refused::Invalid(_))));
    layer.unregister(SERVER, 0).unwrap();
    assert_eq!(layer.register(FileId(3), SA_SERVER), Ok(3));
    let results: Vec<_> = (0..33).map(|_| layer.register(SERVER, SA)).collect();
    assert_eq!(results[31..], [Ok(31), Err(Refused::TooManyAgents)]);
}

#[test]
fn a_header_names_the_way_back() {
    let (mut rig, mut request) = (Rig::new(), request(7, 0));
    for route in [ROUTES[0], ROUTES[3]] {
        rig.line.change_port(route, 0, &[(port_info::GID_PREFIX, 0xfe80 << 48)]);
    }
    let gid = |guid: u128| (0xfe80 << 112 | guid).to_be_bytes();
    request.header = Header { grh_present: 1, gid: gid(0x203), sl: 5, ..request.header };
    rig.write(CLIENT, request);
    let asked = rig.read_one(SERVER);
    assert_eq!((asked.header.gid, asked.header.sl), (gid(0x200), 5));
    rig.write(SERVER, response(&asked));
    assert_eq!(rig.read_one(CLIENT).header.gid, gid(0x203));
}

#[test]
fn queues_are_bounded_and_every_request_still_ends() {
    let mut rig = Rig::with(SA, 10_000);
    (0..10).for_each(|tid| rig.write(CLIENT, request(tid, 1)));
    while rig.wait().is_some() {}
    let statuses: Vec<_> = rig.read_all(CLIENT).iter().map(|it| it.header.status as i32).collect();
    assert_eq!(statuses, [[libc::ENOMEM; 2].as_slice(), &[libc::ETIMEDOUT; 8]].concat());
    assert_eq!(rig.read_all(SERVER).len(), 8);
    assert_eq!(rig.losses.iter().filter(|loss| **loss == Loss::QueueFull).count(), 2 + 8);
}

#[test]
fn issm_passes_to_the_next_in_line() {
    let (Line { mut fabric, now, .. }, mut issm) = (Line::managed(), Issm::default());
    (1..=3).for_each(|file| issm.open(&mut fabric, B, FileId(file), now));
    let outcomes = [2, 1, 3].map(|file| {
        (issm.close(&mut fabric, B, FileId(file), now), fabric.report().ports[3][1].is_sm)
    });
    assert_eq!(outcomes, [(None, true), (Some(FileId(3)), true), (None, false)]);
}
