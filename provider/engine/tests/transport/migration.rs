//! Automatic path migration.

use std::net::{IpAddr, Ipv4Addr};

use uhca_drivers::sim;
use uhca_engine::qp::{AltPath, Attributes, Change, Mask, MigState, State};
use uhca_engine::{Error, Event, Status};
use uhca_hal::Port;
use uhca_pages::device::PortState;
use uhca_wire::{Gid, Path, QpType};

use crate::pair::{Node, Pair, QP, SEND};

/// The two ports of a node, each with the path to the peer's port of the same index.
pub struct Rails([(Port, Path); 2]);

impl Rails {
    pub fn add_to(pair: &mut Pair) -> [Self; 2] {
        let gid = |host| Gid::from(IpAddr::from(Ipv4Addr::new(198, 51, 100, host)));
        [(&mut pair.a, 1, 2), (&mut pair.b, 2, 1)].map(|(node, own, peer)| {
            node.station.second_gid = Some(gid(own));
            let second = Path { sgid: gid(own), dgid: gid(peer), ..Path::default() };
            Self([(node.port.clone(), node.options.attributes.path), (sim::port(gid(own)), second)])
        })
    }

    pub fn ports(&self) -> Vec<Port> {
        self.0.iter().map(|(port, _)| port.clone()).collect()
    }

    pub fn in_use(&self, node: &Node) -> usize {
        usize::from(attributes(node).path == self.0[1].1)
    }

    pub fn set(&self, rail: usize, state: u8) {
        let page = self.0[rail].0.page();
        page.publish(1, &PortState { state, ..page.read(1) });
    }

    /// Loads the rail that is not in use as the alternate path.
    pub fn rearm(&self, node: &mut Node) {
        let (port, path) = self.0[1 - self.in_use(node)].clone();
        rearm(node, port, path);
    }
}

fn rearm(node: &mut Node, port: Port, path: Path) {
    let alt_path = Some(AltPath { path, pkey_index: 0, timeout: 15 });
    let to = Attributes { alt_path, mig_state: MigState::Rearm, ..Attributes::default() };
    let change = Change::of(Mask::ALT_PATH | Mask::PATH_MIG_STATE, to);
    node.engine.modify_qp(node.qp, Change { alt_port: Some(port), ..change }).unwrap();
}

pub fn attributes(node: &Node) -> Attributes {
    node.engine.qp(node.qp).unwrap().attributes()
}

pub fn set_mig_state(node: &mut Node, mig_state: MigState) -> Result<(), Error> {
    let to = Attributes { mig_state, ..Attributes::default() };
    node.engine.modify_qp(QP, Change::of(Mask::PATH_MIG_STATE, to))
}

pub fn mig_states(pair: &Pair) -> [MigState; 2] {
    [&pair.a, &pair.b].map(|node| attributes(node).mig_state)
}

fn send(pair: &mut Pair) -> Status {
    pair.b.post_recv(1, &[]);
    pair.a.post(2, SEND, &[]);
    pair.settle();
    pair.a.outcomes()[0].1
}

fn armed() -> (Pair, [Rails; 2]) {
    let mut pair = Pair::of(QpType::Rc);
    let rails = Rails::add_to(&mut pair);
    rails[0].rearm(&mut pair.a);
    rails[1].rearm(&mut pair.b);
    assert_eq!((send(&mut pair), mig_states(&pair)), (Status::Success, [MigState::Armed; 2]));
    (pair, rails)
}

#[test]
fn a_qp_is_armed_only_by_a_peer_that_has_an_alternate_path_too() {
    let mut pair = Pair::of(QpType::Rc);
    let [rails, _] = Rails::add_to(&mut pair);
    assert!(set_mig_state(&mut pair.a, MigState::Rearm).is_err());
    rails.rearm(&mut pair.a);
    assert_eq!(send(&mut pair), Status::Success);
    assert_eq!(mig_states(&pair), [MigState::Rearm, MigState::Migrated]);
    for state in [MigState::Armed, MigState::Migrated] {
        assert!(matches!(set_mig_state(&mut pair.a, state), Err(Error::Invalid(_))));
    }
    rails.set(0, PortState::DOWN);
    assert_eq!((send(&mut pair), pair.a.events()), (Status::RetryExceeded, vec![]));
}

#[test]
fn both_ends_migrate_once_when_either_loses_its_port() {
    for side in 0..2 {
        let (mut pair, rails) = armed();
        rails[side].set(0, PortState::DOWN);
        assert_eq!(send(&mut pair), Status::Success);
        for (node, rails) in [&pair.a, &pair.b].into_iter().zip(&rails) {
            let now = attributes(node);
            assert_eq!(
                (rails.in_use(node), now.mig_state, now.timeout),
                (1, MigState::Migrated, 15)
            );
            assert_eq!(node.events(), [Event::PathMigrated]);
        }
        rails[side].set(0, PortState::ACTIVE);
        rails[side].set(1, PortState::DOWN);
        assert_eq!(send(&mut pair), Status::RetryExceeded);
    }
}

#[test]
fn a_command_migrates_at_once_and_the_peer_follows_with_the_next_packet() {
    let (mut pair, _rails) = armed();
    assert!(set_mig_state(&mut pair.a, MigState::Rearm).is_err());
    set_mig_state(&mut pair.a, MigState::Migrated).unwrap();
    assert_eq!((pair.a.events(), pair.b.events()), (vec![Event::PathMigrated], vec![]));
    assert_eq!((send(&mut pair), pair.b.events()), (Status::Success, vec![Event::PathMigrated]));
    assert_eq!(pair.a.counted(uhca_pages::counters::Counter::AckTimeouts), 0);
}

#[test]
fn a_request_to_migrate_elsewhere_is_reported_once_and_changes_nothing() {
    let mut pair = Pair::of(QpType::Rc);
    let rails = Rails::add_to(&mut pair);
    rails[0].rearm(&mut pair.a);
    let (port, path) = rails[1].0[1].clone();
    rearm(&mut pair.b, port, Path { dgid: path.sgid, ..path });
    assert_eq!(send(&mut pair), Status::Success);
    set_mig_state(&mut pair.a, MigState::Migrated).unwrap();
    assert_eq!(send(&mut pair), Status::RetryExceeded);
    assert_eq!(pair.b.events(), [Event::PathMigrationError]);
    assert_eq!((pair.b.state(), attributes(&pair.b).mig_state), (State::Rts, MigState::Armed));
}

#[test]
fn uc_migrates_on_command_and_a_reset_forgets_the_alternate_path() {
    let mut pair = Pair::of(QpType::Uc);
    let rails = Rails::add_to(&mut pair);
    rails[0].rearm(&mut pair.a);
    rails[1].rearm(&mut pair.b);
    pair.b.post(3, SEND, &[]);
    send(&mut pair);
    set_mig_state(&mut pair.a, MigState::Migrated).unwrap();
    pair.b.completions();
    send(&mut pair);
    assert_eq!(pair.b.outcomes(), [(1, Status::Success)]);
    assert_eq!(pair.b.events(), [Event::PathMigrated]);
    pair.b.bring_to(State::Rts);
    assert!(pair.b.engine.qp(QP).unwrap().alt_port().is_none());
    assert_eq!(attributes(&pair.b).alt_path, None);
}
