//! Joins that fail, or that are overtaken by the id's end or by a restart.

use libc::{EADDRNOTAVAIL, EINVAL, ENOMEM, ETIMEDOUT};
use uhca_cm::{PortView, Question};
use uhca_control::cm::Action::{self, Bind, Destroy};
use uhca_control::cm::CmEventKind::*;
use uhca_control::cm::Transport::Ud;
use uhca_control::cm::{Address, IbAddress};

use crate::world::*;

fn join(membership: u32) -> Action {
    Action::Join { membership, group: address("239.1.2.3", 0), is_send_only: false }
}

fn bound() -> (World, Id) {
    let mut world = World::on_subnet(1);
    let gids = vec![(0, ips(CLIENT)[0].into())];
    world.set_ports(CLIENT, vec![PortView { gids, ..hca_port(CLIENT, 1) }]);
    let id = world.create(CLIENT, Ud);
    world.act(id, Bind(service(CLIENT)));
    (world, id)
}

/// Answers the oldest query with its own record.
fn grant(world: &mut World) {
    let response = world.queries[0].1.0;
    world.answer(Ok(&response));
}

fn is_leaving(world: &World) -> bool {
    matches!(world.queries.last(), Some((Question::Leave(_), _)))
}

#[test]
fn a_join_that_succeeds_too_late_is_undone() {
    let (mut world, id) = bound();
    world.act(id, join(1));
    grant(&mut world);
    world.act(id, Destroy);
    world.queries.truncate(1);
    grant(&mut world);
    assert!(is_leaving(&world));
    world.finish();
}

#[test]
fn a_restart_keeps_a_membership_and_fails_a_join() {
    let (mut world, id) = bound();
    world.act(id, join(1));
    grant(&mut world);
    grant(&mut world);
    assert_eq!(world.expect(id, MulticastJoin, 0).membership, Some(1));
    world.act(id, join(2));
    world.restart(CLIENT, 2);
    assert_eq!(world.expect(id, MulticastError, -ETIMEDOUT).membership, Some(2));
    world.queries.clear();
    world.act(id, Action::Leave { membership: 1 });
    assert!(is_leaving(&world));
    world.finish();
}

#[test]
fn joining_needs_an_ip_address_and_has_a_limit() {
    let (mut world, id) = bound();
    let other = world.create(CLIENT, Ud);
    assert_eq!(world.attempt(other, join(1)), Err(EINVAL));
    world.act(other, Bind(Address::of_gid(gid(CLIENT, 1), IbAddress::default())));
    assert_eq!(world.attempt(other, join(1)), Err(EADDRNOTAVAIL));
    for membership in 0..256 {
        world.act(id, join(membership));
    }
    assert_eq!(world.attempt(id, join(256)), Err(ENOMEM));
    world.finish();
}
