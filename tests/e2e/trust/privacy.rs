//! What one user cannot read, take or change.

use std::collections::BTreeSet;
use std::os::fd::AsFd;

use nix::errno::Errno;
use uhca_control::admin::AdminRequest;
use uhca_control::cm::{Action, Address, CmReply, CmRequest, InterfaceSpec, Transport};
use uhca_control::message::{Listen, Reply, Request};
use uhca_control::restart::RestartRequest;
use uhca_ipc::channel::Channel;
use uhca_pages::directory::{Block, EndpointId};
use uhca_tests::{Connection, wait_until};

use super::rig::{ALICE, Attached, BOB, RawClient, Rig};

const A: EndpointId = EndpointId(0xa);
const B: EndpointId = EndpointId(0xb);

#[test]
fn another_users_memory_opens_to_the_right_key_alone() {
    let rig = Rig::new();
    let mut pair = Connection::open(rig.run(ALICE, "remote_key"), rig.run(BOB, "remote_key"));
    let [alice, bob] = &mut pair.ends;
    let region = alice.wait_for("region ");
    bob.wait_for("region ");
    bob.send_line(&format!("{region} 0"));
    assert_eq!(bob.next_line(), format!("success: user {ALICE}"));
    bob.send_line(&format!("{region} 1"));
    assert_eq!(bob.next_line(), "remote access error: ");
    pair.close();
}

#[test]
fn keys_and_first_qp_numbers_follow_no_pattern_and_are_listed_for_their_user() {
    let rig = Rig::new();
    let mut holders = [(); 6].map(|()| rig.run(ALICE, "holder").args(["0", "alices"]).spawn());
    let held = holders.each_mut().map(|it| it.next_line().parse::<serde_json::Value>().unwrap());
    let [keys, qps] = ["key", "a"].map(|name| held.each_ref().map(|it| it[name].as_u64().unwrap()));
    let len = u64::from(Block::LEN);
    for mut numbers in [keys, qps.map(|it| it / len), qps.map(|it| it % len)] {
        numbers.sort_unstable();
        let steps: BTreeSet<_> = numbers.windows(2).map(|it| it[1] - it[0]).collect();
        assert!(steps.len() > 2, "{numbers:?}");
    }

    let sees = |user| rig.uhca(user, "resource --json").succeed().stdout.contains("alices");
    assert!(sees(ALICE) && !sees(BOB));
    let (bob, (_near, far)) = (rig.connect(BOB), Channel::pair().unwrap());
    for connection in 0..100 {
        let answer = bob.call(&Request::AskForInventory { connection }, &[far.as_fd()]);
        assert_eq!(answer.err(), Some(Errno::ENOENT));
    }
}

#[test]
fn a_user_fails_only_their_own_objects_and_connections() {
    let rig = Rig::new();
    let mut holder = rig.run(ALICE, "holder").args(["0", "alices"]).spawn();
    holder.next_line();
    for words in ["inject qp uhca0 --error", "inject cq uhca0 --overrun"] {
        rig.uhca(BOB, words).output().assert_contains("on uhca0 matches");
        rig.uhca(ALICE, words).succeed();
    }
    uhca_tests::require(&["ucmatose"]);
    let connect = |user| rig.uhca(user, "run -- ucmatose -s 127.0.0.1").output();
    rig.uhca(BOB, "inject connection uhca0 --timeout").succeed();
    rig.uhca(ALICE, "inject connection uhca0 --clear").succeed();
    connect(ALICE).assert_contains("RDMA_CM_EVENT_REJECTED, error: 8");
    connect(BOB).assert_contains("RDMA_CM_EVENT_UNREACHABLE");
}

#[test]
fn an_ordinary_user_changes_no_device_and_sees_no_management_datagram() {
    let rig = Rig::new();
    for words in [
        "link add mine netdev lo",
        "link delete uhca0",
        "link set uhca0/1 down",
        "fabric unload",
        "monitor --mads",
        "stop",
    ] {
        let output = rig.uhca(BOB, words).output();
        assert!(
            !output.status.success() && output.stderr.contains("only root"),
            "{words}: {}",
            output.stderr
        );
    }
    let (bob, (near, far)) = (rig.connect(BOB), Channel::pair().unwrap());
    let (name, port) = (|| "uhca0".to_owned(), 1);
    let (faults, kind) = (Default::default(), uhca_control::event::EventKind::PortErr);
    let sockets = Listen { device: bob.device, port, ipv6: false, group: None };
    for request in [
        Request::Admin(AdminRequest::Inject { name: name(), port, kind }),
        Request::Admin(AdminRequest::HoldWhileConnected { name: name(), port, held: true }),
        Request::Admin(AdminRequest::SetPacketFaults {
            name: name(),
            port,
            faults,
            while_connected: true,
        }),
        Request::Restart(RestartRequest::KeepSockets(sockets)),
    ] {
        assert_eq!(bob.ask(request), Err(Errno::EPERM));
    }
    let interface = Request::AddInterface(InterfaceSpec {
        device: uhca_pages::device::DeviceId(1),
        port,
        pkey: 0xffff,
        ifindex: None,
    });
    assert_eq!(bob.call(&interface, &[near.as_fd(), far.as_fd()]).err(), Some(Errno::EPERM));
    rig.uhca(BOB, "link show").succeed().assert_contains("ACTIVE");
}

#[test]
fn an_endpoint_and_its_qp_numbers_stay_with_their_user_across_a_restart() {
    let mut rig = Rig::new();
    let (alice, bob) = (rig.attach(ALICE, A), rig.attach(BOB, B));
    let block = alice.allocate(A).unwrap();
    assert_eq!(bob.add(A), Err(Errno::EEXIST));
    assert_eq!(bob.allocate(A), Err(Errno::EPERM));
    assert_eq!(bob.link(A, B).err(), Some(Errno::EPERM));

    rig.restart();
    let reclaim = |who: &Attached, endpoint| {
        who.client.ask(Request::Restart(RestartRequest::ReclaimBlock { endpoint, block }))
    };
    let bob = rig.attach(BOB, B);
    assert_eq!(bob.add(A), Err(Errno::EEXIST));
    assert_eq!([reclaim(&bob, A), reclaim(&bob, B)], [const { Err(Errno::EPERM) }; 2]);
    assert_eq!(reclaim(&rig.attach(ALICE, A), A), Ok(Reply::Done));

    wait_until("the end of the endpoint", || bob.owners().is_empty());
    assert_eq!(bob.add(A), Err(Errno::EEXIST));
}

#[test]
fn a_port_of_the_connection_manager_stays_with_its_listener() {
    let rig = Rig::new();
    let create = |who: &RawClient| {
        let (transport, devices) = (Transport::Rc, Some(vec![who.device]));
        match who.ask(Request::Cm(CmRequest::Create { port_space: 0x106, transport, devices })) {
            Ok(Reply::Cm(CmReply::Created(handle))) => handle,
            other => panic!("{other:?}"),
        }
    };
    let on =
        |who: &RawClient, handle, action| who.ask(Request::Cm(CmRequest::On(handle, action))).err();
    let bind = || Action::Bind(Address { port: 7471, ..Address::ANY });
    let (alice, bob) = (rig.connect_for_ids(ALICE), rig.connect_for_ids(BOB));
    let (hers, his) = (create(&alice), create(&bob));
    assert_eq!(on(&alice, hers, bind()), None);
    assert_eq!(on(&alice, hers, Action::Listen { backlog: 1 }), None);
    assert_eq!(on(&bob, his, Action::Set(uhca_control::cm::Setting::ReuseAddress(true))), None);
    for action in [Action::Describe, Action::Destroy] {
        assert_eq!(on(&bob, hers, action), Some(Errno::ENOENT));
    }
    assert_eq!(on(&bob, his, bind()), Some(Errno::EADDRNOTAVAIL));
}

#[test]
fn a_lent_socket_takes_no_program_that_steers_the_others_packets() {
    let rig = Rig::new();
    let root = rig.attach(0, B);
    let what = Listen { device: root.client.device, port: 1, ipv6: false, group: None };
    let (_, fds) = root.client.call(&Request::Listen { endpoint: B, what }, &[]).unwrap();
    let (option, ret) = (nix::libc::SO_ATTACH_REUSEPORT_CBPF, nix::libc::BPF_RET);
    assert_eq!(uhca_ipc::udp::attach(&fds[0], option, &[(ret, 0, 0, 1)]), Err(Errno::EPERM));
}
