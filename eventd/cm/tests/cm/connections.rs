//! The protocol, one story at a time. `World::finish` fails on any event that a story left out.

use std::time::Duration;

use libc::{EINVAL, EISCONN, ENODEV, ENOENT, ETIMEDOUT};
use uhca_control::cm::Action::{self, Accept, Connect, Destroy, Disconnect};
use uhca_control::cm::CmEventKind::*;
use uhca_control::cm::Transport::{Rc, Uc, Ud};
use uhca_control::cm::{Address, ConnParam, UDP_QKEY};
use uhca_wire::cm::Message;

use crate::world::*;

/// The world, the listener, the client and the id made for its request.
fn requested() -> (World, Id, Id, Id) {
    let mut world = World::new(1);
    let listener = world.listen(SERVER, Rc, 0);
    let client = world.dial(Rc);
    let server = world.take_request(listener);
    (world, listener, client, server)
}

fn connected() -> (World, Id, Id, Id) {
    let (mut world, listener, client, server) = requested();
    world.establish(client, server);
    world.sent.clear();
    (world, listener, client, server)
}

fn with_data(qpn: u32, private: &[u8]) -> ConnParam {
    ConnParam { private: private.to_vec(), ..param(qpn) }
}

fn reject(private: &[u8]) -> Action {
    Action::Reject { reason: 28, private: private.to_vec() }
}

#[test]
fn a_connection_carries_the_terms_both_ways() {
    let remote = ips(SERVER).map(|ip| (SERVER, ip));
    let local = [ips(CLIENT)[0], address("127.0.0.1", 0).ip, address("::1", 0).ip];
    for (host, ip) in remote.into_iter().chain(local.map(|ip| (CLIENT, ip))) {
        let mut world = World::new(1);
        let listener = world.listen(host, Rc, 0);
        let client = world.routed(CLIENT, Rc, Address { ip, ..service(host) });
        let asked = ConnParam {
            responder_resources: 4,
            initiator_depth: 2,
            retry_count: 6,
            rnr_retry_count: 5,
            srq: true,
            ..with_data(11, &[7; 56])
        };
        world.act(client, Connect(asked.clone()));
        world.settle();
        let request = world.expect(listener, ConnectRequest, 0);
        assert_eq!(
            request.param,
            ConnParam { responder_resources: 2, initiator_depth: 4, ..asked }
        );
        let server = (host, request.new_handle.unwrap());
        let given =
            ConnParam { responder_resources: 1, initiator_depth: 3, ..with_data(22, &[8; 196]) };
        world.act(server, Accept(Some(given)));
        world.settle();
        let response = world.expect(client, ConnectResponse, 0).param;
        assert_eq!((response.qpn, response.private), (22, vec![8; 196]));
        world.act(client, Accept(None));
        world.settle();
        world.expect(server, Established, 0);

        let [ours, theirs] = [client, server].map(|id| world.describe(id));
        assert_eq!((ours.source, ours.destination), (theirs.destination, theirs.source));
        assert_agreed(ours.qp_params.unwrap(), theirs.qp_params.unwrap());

        world.act(client, Disconnect);
        world.settle();
        world.expect(server, Disconnected, 0);
        world.act(server, Disconnect);
        world.settle();
        world.expect(client, Disconnected, 0);
        let on_the_wire = if host == SERVER { 5 } else { 0 };
        assert_eq!(world.sent, ["REQ", "REP", "RTU", "DREQ", "DREP"][..on_the_wire]);
        world.finish();
    }
}

#[test]
fn too_much_private_data_is_refused_and_changes_nothing() {
    let (mut world, _, client, server) = requested();
    for (transport, len) in [(Rc, 57), (Ud, 181)] {
        let id = world.routed(CLIENT, transport, service(SERVER));
        assert_eq!(world.attempt(id, Connect(with_data(1, &vec![0; len]))), Err(EINVAL));
    }
    assert_eq!(world.attempt(server, Accept(Some(with_data(1, &[0; 197])))), Err(EINVAL));
    assert_eq!(world.attempt(server, reject(&[0; 149])), Err(EINVAL));
    world.establish(client, server);
    world.finish();
}

#[test]
fn a_lost_rejection_is_repeated_with_its_data() {
    let (mut world, _, client, server) = requested();
    world.lose("REJ", 1);
    world.act(server, reject(&[9; 148]));
    world.pass(TIMEOUT);
    assert_eq!(world.expect(client, Rejected, 28).param.private, [9; 148]);
    assert_eq!(world.sent, ["REQ", "REJ", "REQ", "REJ"]);
    world.finish();
}

#[test]
fn a_request_without_a_fitting_listener_is_refused_at_once() {
    let mut world = World::new(1);
    world.listen(SERVER, Uc, 0);
    let (connection, datagram) = (world.dial(Rc), world.dial(Ud));
    world.expect(connection, Rejected, 8);
    world.expect(datagram, Unreachable, 1);
    world.finish();
}

#[test]
fn a_silent_peer_is_unreachable_after_sixteen_tries() {
    for (transport, name) in [(Rc, "REQ"), (Ud, "SIDR_REQ")] {
        let mut world = World::new(1);
        world.lose(name, usize::MAX);
        let client = world.dial(transport);
        world.pass(16 * TIMEOUT - world.now - LATENCY);
        assert_eq!(world.events, []);
        world.settle();
        world.expect(client, Unreachable, -ETIMEDOUT);
        assert_eq!(world.sent, [name; 16]);
        world.finish();
    }
}

#[test]
fn a_reply_to_a_request_that_has_timed_out_is_rejected_as_stale() {
    let (mut world, _, client, server) = requested();
    world.lose("MRA", usize::MAX);
    world.pass(16 * TIMEOUT);
    world.expect(client, Unreachable, -ETIMEDOUT);
    world.act(server, Accept(Some(param(22))));
    world.settle();
    world.expect(server, Rejected, 10);
    world.finish();
}

#[test]
fn slow_programs_get_time_through_mras() {
    let (mut world, _, client, server) = requested();
    world.pass(Duration::from_secs(60));
    world.reply(client, server);
    world.pass(Duration::from_secs(60));
    world.act(client, Accept(None));
    world.settle();
    world.expect(server, Established, 0);
    let repeats = |name| [name, "MRA"].repeat(55);
    assert_eq!(
        world.sent,
        [&["REQ"], &*repeats("REQ"), &["REP"], &repeats("REP"), &["RTU"]].concat()
    );
    world.finish();
}

#[test]
fn an_rtu_that_is_lost_after_an_mra_costs_one_timeout() {
    let (mut world, _, client, server) = requested();
    world.reply(client, server);
    world.pass(TIMEOUT);
    assert_eq!(world.sent.last(), Some(&"MRA"));
    world.lose("RTU", 1);
    world.act(client, Accept(None));
    world.pass(TIMEOUT);
    world.expect(server, Established, 0);
    // The time that the MRA gave is not carried over to the next question.
    world.lose("DREQ", usize::MAX);
    world.act(server, Disconnect);
    world.pass(16 * TIMEOUT);
    world.expect(server, Disconnected, -ETIMEDOUT);
    world.finish();
}

#[test]
fn a_rej_that_is_lost_after_an_mra_costs_one_timeout() {
    let (mut world, _, client, server) = requested();
    world.pass(TIMEOUT);
    assert_eq!(world.sent.last(), Some(&"MRA"));
    world.lose("REJ", 1);
    world.act(server, reject(&[]));
    world.pass(TIMEOUT);
    world.expect(client, Rejected, 28);
    world.finish();
}

#[test]
fn a_peer_that_asks_for_a_tiny_timeout_draws_no_flood_with_an_mra() {
    let mut world = World::new(1);
    world.rewrite = |message| {
        if let Message::Req(req) = message {
            // 4 ms, which is just over a round trip.
            req.local_response_timeout = 10;
        }
    };
    let listener = world.listen(SERVER, Rc, 0);
    let client = world.dial(Rc);
    let server = world.take_request(listener);
    world.reply(client, server);
    assert_eq!(world.sent.last(), Some(&"MRA"));
    world.sent.clear();
    world.pass(10 * TIMEOUT);
    assert_eq!(world.sent, ["REP", "MRA"].repeat(10));
    world.act(client, Accept(None));
    world.settle();
    world.expect(server, Established, 0);
    world.finish();
}

#[test]
fn mras_do_not_keep_a_client_waiting_for_ever() {
    let (mut world, _, client, _) = requested();
    world.pass(Duration::from_secs(15 * 69));
    assert_eq!(world.events, []);
    world.pass(Duration::from_secs(69));
    world.expect(client, Unreachable, -ETIMEDOUT);
    world.finish();
}

#[test]
fn a_lost_rtu_is_made_up_for_by_a_retry_or_by_data() {
    for data_arrives in [false, true] {
        let (mut world, _, client, server) = requested();
        world.reply(client, server);
        world.lose("RTU", 1);
        world.act(client, Accept(None));
        world.settle();
        assert_eq!(world.events, []);
        if data_arrives {
            world.act(server, Action::Establish);
        }
        world.pass(20 * TIMEOUT);
        world.expect(server, Established, 0);
        assert_eq!(world.attempt(server, Action::Establish), Err(EISCONN));
        assert_eq!(world.sent.len(), if data_arrives { 3 } else { 5 });
        world.finish();
    }
}

#[test]
fn crossed_dreqs_disconnect_each_side_once() {
    let (mut world, _, client, server) = connected();
    world.act(client, Disconnect);
    world.act(server, Disconnect);
    world.pass(2 * TIMEOUT);
    for id in [client, server] {
        world.expect(id, Disconnected, 0);
        world.expect(id, TimewaitExit, 0);
    }
    assert_eq!(world.sent, ["DREQ", "DREQ", "DREP", "DREP"]);
    world.finish();
}

#[test]
fn an_unanswered_dreq_ends_the_connection_all_the_same() {
    let (mut world, _, client, _) = connected();
    world.lose("DREQ", 16);
    world.act(client, Disconnect);
    world.pass(16 * TIMEOUT);
    world.expect(client, Disconnected, -ETIMEDOUT);
    world.finish();
}

#[test]
fn time_wait_answers_duplicates_and_lets_the_same_qps_reconnect() {
    let (mut world, listener, client, server) = connected();
    world.lose("DREP", 1);
    world.act(client, Disconnect);
    world.settle();
    world.expect(server, Disconnected, 0);
    world.act(server, Destroy);
    let again = world.dial(Rc);
    let server = world.take_request(listener);
    world.establish(again, server);
    world.pass(3 * TIMEOUT);
    world.expect(client, Disconnected, 0);
    world.expect(client, TimewaitExit, 0);
    world.finish();
}

#[test]
fn destroying_an_id_tells_the_peer_in_every_state() {
    // How many of REP, RTU and DREQ have arrived, who goes, and what the other hears.
    for (steps, goes, kind, status) in [
        (0, CLIENT, Rejected, 4),
        (0, SERVER, Rejected, 28),
        (1, CLIENT, Rejected, 28),
        (1, SERVER, Rejected, 28),
        (2, CLIENT, Disconnected, 0),
        (2, SERVER, Disconnected, 0),
        (3, SERVER, Disconnected, 0),
    ] {
        for is_killed in [false, true] {
            let (mut world, _, client, server) = requested();
            match steps {
                0 => {}
                1 => world.reply(client, server),
                _ => world.establish(client, server),
            }
            if steps == 3 {
                world.act(client, Disconnect);
                world.settle();
                world.expect(server, Disconnected, 0);
            }
            let ids = [client, server];
            if is_killed {
                world.kill(goes)
            } else {
                world.act(ids[goes], Destroy)
            }
            world.settle();
            world.expect(ids[1 - goes], kind, status);
            assert_eq!(world.attempt(ids[goes], Disconnect), Err(ENOENT));
            world.finish();
        }
    }
}

#[test]
fn a_dreq_is_repeated_after_its_id_has_gone() {
    let (mut world, _, client, server) = connected();
    world.lose("DREQ", 2);
    world.act(client, Disconnect);
    world.act(client, Destroy);
    world.pass(3 * TIMEOUT);
    world.expect(server, Disconnected, 0);
    world.finish();
}

#[test]
fn a_request_beyond_the_backlog_gets_in_with_a_retry() {
    let mut world = World::new(1);
    let listener = world.listen(SERVER, Rc, 2);
    let clients = [(); 3].map(|()| world.dial(Rc));
    world.pass(TIMEOUT);
    assert_eq!(world.events.len(), 2);
    for client in clients {
        let server = world.take_request(listener);
        world.establish(client, server);
        world.pass(TIMEOUT);
    }
    world.finish();
}

#[test]
fn a_qp_that_is_offered_again_ends_its_stale_connection() {
    for in_reply in [false, true] {
        let mut world = World::new(1);
        let listener = world.listen(SERVER, Rc, 0);
        let client = world.dial(Rc);
        let server = world.take_request(listener);
        world.establish(client, server);

        let (refused, stale) = if in_reply {
            world.dial(Rc);
            let second = world.take_request(listener);
            world.act(second, Accept(Some(param(server.1.0))));
            (second, server)
        } else {
            let second = world.routed(CLIENT, Rc, service(SERVER));
            world.act(second, Connect(param(client.1.0)));
            (second, client)
        };
        world.settle();
        world.expect(refused, Rejected, 10);
        world.expect(stale, Disconnected, 0);
    }
}

#[test]
fn a_datagram_service_answers_or_refuses() {
    let mut world = World::new(1);
    let listener = world.listen(SERVER, Ud, 0);
    let client = world.dial(Ud);
    let server = world.take_request(listener);
    world.lose("SIDR_REP", 1);
    world.act(server, Accept(Some(with_data(22, &[3; 136]))));
    world.pass(TIMEOUT);
    let event = world.expect(client, Established, 0);
    let (route, qkey) = event.service.unwrap();
    assert_eq!((event.param.qpn, event.param.private, qkey), (22, vec![3; 136], UDP_QKEY));
    assert_eq!(route.dgid, port(SERVER).gids[0].1.0);

    for refusal in [reject(&[]), Destroy] {
        let client = world.dial(Ud);
        let server = world.take_request(listener);
        world.act(server, refusal);
        world.settle();
        assert_eq!(world.expect(client, Unreachable, 2).service, None);
    }
    world.finish();
}

#[test]
fn a_deleted_device_ends_its_connections_and_spares_a_wildcard_listener() {
    let (mut world, listener, client, server) = connected();
    world.set_ports(SERVER, Vec::new());
    world.settle();
    world.expect(server, DeviceRemoval, 0);
    world.expect(client, Disconnected, 0);
    assert_eq!(world.attempt(server, Disconnect), Err(ENODEV));
    world.act(server, Destroy);

    world.set_ports(SERVER, vec![port(SERVER)]);
    let client = world.dial(Rc);
    let server = world.take_request(listener);
    world.establish(client, server);
    world.finish();
}

#[test]
fn an_address_change_is_told_once_to_the_ids_that_it_concerns() {
    let (mut world, _, _, server) = connected();
    let mut view = port(SERVER);
    view.active = false;
    view.gids.pop();
    world.set_ports(SERVER, vec![view.clone()]);
    assert_eq!(world.events, []);
    let changes: [fn(&mut uhca_cm::PortView); 3] =
        [|it| it.hardware.0.push(1), |it| it.hardware.1 += 1, |it| it.gids.clear()];
    for change in changes {
        change(&mut view);
        world.set_ports(SERVER, vec![view.clone()]);
        world.set_ports(SERVER, vec![view.clone()]);
        world.expect(server, AddressChange, 0);
    }
    world.finish();
}

#[test]
fn a_request_waits_briefly_for_a_server_that_is_between_two_listeners() {
    let mut world = World::new(1);
    let listener = world.listen(SERVER, Rc, 1);
    let client = world.dial(Rc);
    let server = world.take_request(listener);
    world.establish(client, server);
    world.act(listener, Destroy);

    let early = world.dial(Rc);
    assert_eq!(world.events, []);
    let listener = world.listen(SERVER, Rc, 1);
    let second = world.take_request(listener);
    world.establish(early, second);
    world.act(listener, Destroy);

    let late = world.dial(Rc);
    world.pass(Duration::from_millis(250));
    world.expect(late, Rejected, 8);
    assert_eq!(world.sent.iter().filter(|name| **name == "REQ").count(), 3);
    world.finish();
}
