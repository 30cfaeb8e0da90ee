//! `AF_IB` addresses, path records and service records.

use libc::{EADDRNOTAVAIL, EINVAL, ENODEV, ENOENT, EOPNOTSUPP, EPROTONOSUPPORT, ETIMEDOUT};
use uhca_control::cm::Action::{self, Bind, Connect, Destroy, Listen, SetPath};
use uhca_control::cm::CmEventKind::*;
use uhca_control::cm::Transport::{self, Rc, Ud};
use uhca_control::cm::{Address, CmReply, CmRequest, ConnParam, IbAddress};
use uhca_wire::Gid;
use uhca_wire::cm::{IpHeader, Message, ReqPath};
use uhca_wire::mad::sa::{self, PathRecord, ServiceRecord};

use crate::world::*;

const SERVICE_ID: u64 = (IB as u64) << 16 | PORT as u64;
const RESOLVE_ROUTE: Action = Action::ResolveRoute { timeout_millis: 2000 };
const FIND_SERVICE: Action = Action::ResolveService { id: Some(SERVICE_ID), name: None };

fn masked(gid: Gid, service_id: u64, service_mask: u64) -> Address {
    Address::of_gid(gid, IbAddress { pkey: 0xffff, flow_info: 0, service_id, service_mask })
}

fn at(gid: Gid) -> Address {
    masked(gid, SERVICE_ID, u64::MAX)
}

/// A path between the first ports, by other LIDs than their base ones.
fn path() -> PathRecord {
    PathRecord {
        service_id: SERVICE_ID,
        sgid: gid(CLIENT, 1),
        dgid: gid(SERVER, 1),
        slid: lid(CLIENT, 1) + 1,
        dlid: lid(SERVER, 1) + 2,
        pkey: 0xffff,
        sl: 3,
        mtu: 4,
        rate: 7,
        packet_life: 12,
        ..PathRecord::default()
    }
}

fn response(records: &[&[u8]]) -> Vec<u8> {
    let mut message = vec![0; sa::DATA];
    sa::header::ATTRIBUTE_OFFSET
        .set(&mut message, records.first().map_or(0, |it| it.len() as u64 / 8));
    [message, records.concat()].concat()
}

fn listen(world: &mut World, transport: Transport, address: Address) -> Id {
    let id = world.create_in(SERVER, IB, transport);
    world.act(id, Bind(address));
    world.act(id, Listen { backlog: 0 });
    id
}

fn resolved(world: &mut World, transport: Transport) -> Id {
    let id = world.create_in(CLIENT, IB, transport);
    world.resolve(id, at(gid(SERVER, 1)));
    world.expect(id, AddressResolved, 0);
    id
}

fn dial(world: &mut World, transport: Transport, private: &[u8]) -> Id {
    let id = resolved(world, transport);
    world.act(id, SetPath(path().emit()));
    world.expect(id, RouteResolved, 0);
    world.act(id, Connect(ConnParam { private: private.to_vec(), ..param(id.1.0) }));
    id
}

#[test]
fn the_mask_says_what_binding_chooses_of_the_service_id() {
    let tcp = u64::from(TCP) << 16;
    for (id_space, service_id, mask, outcome) in [
        (IB, 0, 0, Ok((IB, None))),
        (TCP, 77, 0xffff, Ok((TCP, Some(77)))),
        (IB, tcp | 77, !0xffff, Ok((TCP, None))),
        (IB, tcp | 0x1234, !0xff, Ok((TCP, Some(0x1200)))),
        (UDP, tcp | 77, !0, Err(EPROTONOSUPPORT)),
        (IB, 1 << 40, !0, Err(EPROTONOSUPPORT)),
        (2, 0, 0, Err(EPROTONOSUPPORT)),
    ] {
        let mut world = World::on_subnet(1);
        let id = world.create_in(SERVER, id_space, Rc);
        let bound = world.attempt(id, Bind(masked(Gid::default(), service_id, mask)));
        assert_eq!(bound, outcome.map(drop));
        if let Ok((space, port)) = outcome {
            let own = world.describe(id).source.unwrap();
            assert!(port.map_or(own.port >= 32768, |port| port == own.port));
            assert_eq!(
                own,
                masked(Gid::default(), u64::from(space) << 16 | u64::from(own.port), !0)
            );
            // The port is taken for IP too, until the id ends.
            let other = world.create_in(SERVER, space, Rc);
            let same = Bind(address("0.0.0.0", own.port));
            assert_eq!(world.attempt(other, same.clone()), Err(EADDRNOTAVAIL));
            world.act(id, Destroy);
            world.act(other, same);
        }
        world.finish();
    }
}

#[test]
fn the_administrators_path_reaches_both_ends() {
    let mut world = World::on_subnet(1);
    let listener = listen(&mut world, Rc, at(gid(SERVER, 1)));
    let client = resolved(&mut world, Rc);
    for errno in [ETIMEDOUT, EINVAL] {
        world.act(client, RESOLVE_ROUTE);
        assert_eq!(world.attempt(client, RESOLVE_ROUTE), Err(EINVAL));
        world.answer(Err(errno));
        world.expect(client, RouteError, -errno);
    }
    world.act(client, RESOLVE_ROUTE);
    let query = world.answer(Ok(&response(&[&path().emit()])));
    let asked = PathRecord::parse(query.0[sa::DATA..].first_chunk().unwrap());
    let PathRecord { service_id, sgid, dgid, pkey, .. } = path();
    assert_eq!(asked, PathRecord { service_id, sgid, dgid, pkey, ..PathRecord::default() });
    world.expect(client, RouteResolved, 0);
    assert_eq!(world.describe(client).route.unwrap().record(SERVICE_ID), path());

    let private = |len| ConnParam { private: (0..len).collect(), ..param(5) };
    assert_eq!(world.attempt(client, Connect(private(93))), Err(EINVAL));
    world.act(client, Connect(private(92)));
    let request = world.expect(listener, ConnectRequest, 0);
    assert_eq!(request.param.private, private(92).private);
    let server = (SERVER, request.new_handle.unwrap());
    world.restart(SERVER, 2);
    let theirs = world.describe(server);
    let PathRecord { slid, dlid, .. } = path();
    let back = PathRecord { sgid: dgid, dgid: sgid, slid: dlid, dlid: slid, ..path() };
    assert_eq!(theirs.route.unwrap().record(SERVICE_ID), back);
    assert_eq!(theirs.route.unwrap().subnet.unwrap().path_bits, 2);
    assert_eq!((theirs.source, theirs.destination), (Some(at(dgid)), Some(masked(sgid, 0, 0))));
    world.establish(client, server);
    world.kill(CLIENT);
    world.expect(server, Disconnected, 0);
    world.finish();
}

#[test]
fn a_request_finds_only_a_listener_that_can_read_it() {
    let header = IpHeader { source: ([192, 0, 2, 1], 9).into(), destination: ips(SERVER)[0] };
    let any = at(Gid::default());
    for (listening, private, reason) in [
        (any, vec![0, 1], None),
        (any, vec![1], Some(28)),
        (at(gid(SERVER, 2)), vec![], Some(28)),
        (address("::", PORT), vec![], Some(28)),
        (masked(Gid::default(), SERVICE_ID + 1, !0), vec![], Some(8)),
        // No interface has the address.
        (any, header.emit(&[]), Some(8)),
    ] {
        let mut world = World::on_subnet(1);
        let listener = listen(&mut world, Rc, listening);
        let client = dial(&mut world, Rc, &private);
        match reason {
            Some(reason) => world.expect(client, Rejected, reason),
            None => world.expect(listener, ConnectRequest, 0),
        };
        assert_eq!(world.events, []);
    }
    // With its own IP header, as ibacm has librdmacm send, a request reaches either family.
    for (listening, offset) in [(address("0.0.0.0", PORT), IpHeader::LEN), (any, 0)] {
        let mut world = World::on_subnet(1);
        let gids = vec![(0, header.destination.into())];
        world.set_ports(SERVER, vec![uhca_cm::PortView { gids, ..hca_port(SERVER, 1) }]);
        let listener = listen(&mut world, Rc, listening);
        let private = header.emit(&[7; 56]);
        dial(&mut world, Rc, &private);
        assert_eq!(world.expect(listener, ConnectRequest, 0).param.private, private[offset..]);
    }
}

#[test]
fn a_datagram_service_gets_all_of_the_private_data() {
    let mut world = World::on_subnet(1);
    let listener = listen(&mut world, Ud, at(Gid::default()));
    let private: Vec<_> = (0..216).collect();
    let client = dial(&mut world, Ud, &private);
    let request = world.expect(listener, ConnectRequest, 0);
    assert_eq!(request.param.private, private);
    world.act((SERVER, request.new_handle.unwrap()), Action::Accept(Some(param(9))));
    let answer = world.expect(client, Established, 0);
    assert_eq!((answer.param.qpn, answer.service.unwrap().0.record(SERVICE_ID)), (9, path()));
    let refused = dial(&mut world, Ud, &[1]);
    world.expect(refused, Unreachable, 2);
    world.finish();
}

#[test]
fn a_path_must_start_at_the_ids_device() {
    let mut world = World::on_subnet(1);
    let id = world.create_in(CLIENT, IB, Rc);
    assert_eq!(world.attempt(id, SetPath(path().emit())), Err(EINVAL));
    assert_eq!(world.attempt(id, Bind(at(gid(SERVER, 1)))), Err(ENODEV));
    let destination = at(Gid([9; 16]));
    let elsewhere = Action::ResolveAddress { source: None, destination, timeout_millis: 1 };
    assert_eq!(world.attempt(id, elsewhere), Err(ENODEV));
    let id = resolved(&mut world, Rc);
    let sgid = gid(SERVER, 1);
    for bad in [
        PathRecord { sgid, ..path() },
        PathRecord { pkey: 0x8001, ..path() },
        PathRecord { mtu: 0, ..path() },
    ] {
        assert_eq!(world.attempt(id, SetPath(bad.emit())), Err(EINVAL));
    }
    world.act(id, SetPath(PathRecord { sgid: gid(CLIENT, 2), ..path() }.emit()));
    world.expect(id, RouteResolved, 0);
    assert_eq!(world.describe(id).route.unwrap().port, 2);
    world.finish();
}

#[test]
fn on_ethernet_a_gid_resolves_but_has_no_route() {
    let mut world = World::new(1);
    let id = world.create_in(CLIENT, IB, Rc);
    assert_eq!(world.attempt(id, Bind(at(ips(CLIENT)[1].into()))), Err(ENODEV));
    world.resolve(id, at(ips(SERVER)[1].into()));
    world.expect(id, AddressResolved, 0);
    assert_eq!(world.attempt(id, RESOLVE_ROUTE), Err(ENODEV));
    assert_eq!(world.attempt(id, SetPath(path().emit())), Err(ENODEV));
    let id = world.create(CLIENT, Rc);
    world.act(id, Bind(service(CLIENT)));
    assert_eq!(world.attempt(id, FIND_SERVICE), Err(EOPNOTSUPP));
    world.finish();
}

#[test]
fn a_service_record_names_the_destination() {
    let mut world = World::on_subnet(1);
    let id = world.create_in(CLIENT, IB, Rc);
    assert_eq!(world.attempt(id, FIND_SERVICE), Err(EINVAL));
    world.act(id, Bind(masked(gid(CLIENT, 1), 0, 0)));
    world.act(id, FIND_SERVICE);
    world.answer(Ok(&response(&[])));
    world.expect(id, AddrinfoError, -ENOENT);

    let records = [1, 2].map(|number| {
        let mut record = [0; ServiceRecord::LEN];
        sa::service_record::SERVICE_ID.set(&mut record, SERVICE_ID);
        sa::service_record::P_KEY.set(&mut record, 0xffff_u16);
        record[ServiceRecord::GID..][..16].copy_from_slice(&gid(SERVER, number).0);
        record
    });
    world.act(id, FIND_SERVICE);
    world.answer(Ok(&response(&[&records[0], &records[1]])));
    world.expect(id, AddrinfoResolved, 0);
    world.restart(CLIENT, 2);
    let listed = world.call(CLIENT, OWNER, CmRequest::On(id.1, Action::ListServices));
    assert_eq!(listed, Ok(CmReply::Services(records.to_vec())));
    assert_eq!(world.describe(id).destination, Some(masked(gid(SERVER, 1), SERVICE_ID, 0)));

    // A query that a restart interrupts fails, and its late answer means nothing.
    world.act(id, RESOLVE_ROUTE);
    world.restart(CLIENT, 3);
    world.expect(id, RouteError, -ETIMEDOUT);
    world.answer(Ok(&response(&[&path().emit()])));
    assert_eq!(world.events, []);
    world.finish();
}

fn add_alternate(message: &mut Message) {
    if let Message::Req(req) = message {
        req.alternate = ReqPath {
            local_lid: lid(CLIENT, 2),
            remote_lid: lid(SERVER, 2) + 1,
            local_gid: gid(CLIENT, 2),
            remote_gid: gid(SERVER, 2),
            sl: 5,
            ack_timeout: 9,
            ..req.primary
        };
    }
}

#[test]
fn a_requests_alternate_path_needs_an_infiniband_port_of_the_device() {
    let mut world = World::on_subnet(1);
    world.rewrite = add_alternate;
    let listener = listen(&mut world, Rc, at(Gid::default()));
    dial(&mut world, Rc, &[]);
    let server = world.take_request(listener);
    world.restart(SERVER, 2);
    let alternate = world.describe(server).alternate.unwrap();
    let path = alternate.subnet.unwrap();
    assert_eq!((alternate.port, alternate.ack_timeout, alternate.dgid), (2, 9, gid(CLIENT, 2).0));
    assert_eq!((path.dlid, path.path_bits, path.sl), (lid(CLIENT, 2), 1, 5));
    world.set_ports(SERVER, vec![hca_port(SERVER, 1)]);
    let client = dial(&mut world, Rc, &[]);
    world.expect(client, Rejected, 18);

    let mut world = World::new(1);
    world.rewrite = add_alternate;
    world.listen(SERVER, Rc, 0);
    let client = world.dial(Rc);
    world.expect(client, Rejected, 18);
    world.finish();
}
