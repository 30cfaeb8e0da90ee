//! Binding, listening and resolving.

use libc::{EADDRINUSE, EADDRNOTAVAIL, EINVAL, ENODEV, ENOENT, ETIMEDOUT};
use uhca_cm::Owner;
use uhca_control::cm::Action::{self, Bind, Destroy, Listen, Set};
use uhca_control::cm::CmEventKind::*;
use uhca_control::cm::Setting::{OneFamily, ReuseAddress};
use uhca_control::cm::Transport::{Rc, Ud};
use uhca_control::cm::{CmRequest, Setting};

use crate::world::*;

fn bind(world: &mut World, ip: &str, setting: Option<Setting>) -> Result<Id, i32> {
    let id = world.create(SERVER, Rc);
    if let Some(setting) = setting {
        world.act(id, Set(setting));
    }
    world.attempt(id, Bind(address(ip, PORT))).map(|()| id)
}

#[test]
fn two_ids_share_a_port_only_if_their_addresses_are_apart() {
    for (first, second, setting, refusal) in [
        ("192.0.2.2", "192.0.2.2", None, Some(EADDRINUSE)),
        ("192.0.2.2", "0.0.0.0", None, Some(EADDRNOTAVAIL)),
        ("0.0.0.0", "192.0.2.2", None, Some(EADDRNOTAVAIL)),
        ("::", "0.0.0.0", None, Some(EADDRNOTAVAIL)),
        ("::", "0.0.0.0", Some(OneFamily(true)), None),
        ("192.0.2.2", "2001:db8::2", None, None),
        ("192.0.2.2", "192.0.2.2", Some(ReuseAddress(true)), None),
        ("192.0.2.2", "192.0.2.9", None, Some(ENODEV)),
    ] {
        let mut world = World::new(1);
        bind(&mut world, first, setting).unwrap();
        assert_eq!(bind(&mut world, second, setting).err(), refusal, "{first}, {second}");
        world.finish();
    }
}

#[test]
fn a_listener_has_its_port_alone_until_it_is_destroyed() {
    let (mut world, reuse) = (World::new(1), Some(ReuseAddress(true)));
    let [one, other] = [(); 2].map(|()| bind(&mut world, "192.0.2.2", reuse).unwrap());
    assert_eq!(world.attempt(one, Listen { backlog: 0 }), Err(EADDRINUSE));
    world.act(other, Destroy);
    world.act(one, Listen { backlog: 0 });
    assert_eq!(bind(&mut world, "192.0.2.2", reuse), Err(EADDRINUSE));
    // That one is in another port space.
    world.listen(SERVER, Ud, 0);

    let client = world.dial(Rc);
    let server = world.take_request(one);
    world.act(one, Destroy);
    bind(&mut world, "192.0.2.2", None).unwrap();
    world.establish(client, server);
    world.finish();
}

#[test]
fn a_listener_hears_only_its_own_address_and_family() {
    for (ip, setting) in
        [("2001:db8::2", None), ("::", Some(OneFamily(true))), ("::1", Some(OneFamily(true)))]
    {
        let mut world = World::new(1);
        let listener = bind(&mut world, ip, setting).unwrap();
        world.act(listener, Listen { backlog: 0 });
        let client = world.dial(Rc);
        world.expect(client, Rejected, 8);
        world.finish();
    }
}

#[test]
fn a_listener_on_loopback_hears_every_address() {
    let mut world = World::new(1);
    let listener = bind(&mut world, "127.0.0.1", None).unwrap();
    world.act(listener, Listen { backlog: 0 });
    let client = world.dial(Rc);
    let server = world.take_request(listener);
    world.establish(client, server);
    world.finish();
}

#[test]
fn port_zero_gives_each_id_an_ephemeral_port_of_its_own() {
    let (mut world, mut ports) = (World::new(1), std::collections::HashSet::new());
    for _ in 0..1000 {
        let id = world.create(SERVER, Rc);
        world.act(id, Bind(address("0.0.0.0", 0)));
        let port = world.describe(id).source.unwrap().port;
        assert!((32768..=60999).contains(&port) && ports.insert(port));
    }
    world.finish();
}

#[test]
fn an_address_that_does_not_resolve_leaves_the_id_usable() {
    let mut world = World::new(1);
    let id = world.create(CLIENT, Rc);
    world.resolve(id, address("192.0.2.9", PORT));
    world.expect(id, AddressError, -ETIMEDOUT);
    for early in
        [Action::ResolveRoute { timeout_millis: 1 }, Action::Connect(param(1)), Action::Disconnect]
    {
        assert_eq!(world.attempt(id, early), Err(EINVAL));
    }
    world.resolve(id, service(SERVER));
    world.expect(id, AddressResolved, 0);
    assert_eq!(world.describe(id).source.unwrap().ip, ips(CLIENT)[0]);
    world.finish();
}

#[test]
fn an_id_obeys_only_its_owner() {
    let mut world = World::new(1);
    let id = world.create(CLIENT, Rc);
    assert_eq!(world.call(CLIENT, Owner(2), CmRequest::On(id.1, Destroy)), Err(ENOENT));
    world.act(id, Destroy);
    world.finish();
}
