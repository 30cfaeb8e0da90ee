//! A user who takes all that is to be had leaves some for the next.

use std::os::fd::AsFd;

use nix::errno::Errno;
use uhca_control::cm::{Action, Address, CmReply, CmRequest, Transport};
use uhca_control::message::{ContextId, Reply, Request};
use uhca_pages::directory::EndpointId;
use uhca_tests::wait_until;

use super::rig::{ALICE, BOB, FILES, RawClient, Rig};

const FILE_SHARE: usize = FILES / 4 * 3 / 2;
const A: EndpointId = EndpointId(1 << 32);
const B: EndpointId = EndpointId(1);

/// How many succeed, and why the next does not.
fn until_refused<T>(mut take: impl FnMut(usize) -> Result<T, Errno>) -> (usize, Errno) {
    (0..1 << 20).find_map(|count| Some((count, take(count).err()?))).expect("a limit")
}

/// The same for requests, which are sent well ahead of their replies.
fn flood(who: &RawClient, request: impl Fn(usize) -> Request) -> (usize, Errno) {
    const AHEAD: usize = 64;
    until_refused(|count| {
        if count % AHEAD == 0 {
            (count..count + AHEAD).for_each(|it| who.channel.send(&request(it), &[]).unwrap());
        }
        who.reply()
    })
}

fn alice_works(rig: &Rig) {
    let mut pair = rig.transfer([ALICE, ALICE]);
    pair.exchange(1, 64);
    pair.close();
}

#[test]
fn connections_and_contexts() {
    let rig = Rig::new();
    let mut held = Vec::new();
    let connections = until_refused(|_| rig.try_connect(BOB).map(|it| held.push(it)));
    assert_eq!(connections, (FILE_SHARE / 3, Errno::EMFILE));
    let refused = rig.uhca(BOB, "link show").output();
    assert!(
        refused.stderr.contains("a full share of the daemon's open files"),
        "{}",
        refused.stderr
    );
    alice_works(&rig);

    held.truncate(1);
    let (bob, (_reader, writer)) = (&held[0], uhca_ipc::channel::Channel::pair().unwrap());
    let open = |number| {
        let context = ContextId(number as u64);
        bob.call(&Request::OpenContext { context, device: bob.device }, &[writer.as_fd()])
    };
    (0..FILE_SHARE - 3).for_each(|it| wait_until("room for a context", || open(it).is_ok()));
    assert_eq!(open(FILE_SHARE).err(), Some(Errno::EMFILE));
    bob.ask(Request::CloseContext { context: ContextId(0) }).unwrap();
    open(FILE_SHARE).unwrap();
    alice_works(&rig);
}

#[test]
fn endpoints_qp_numbers_and_groups() {
    let rig = Rig::new();
    let bob = rig.attach(BOB, B);
    assert_eq!(until_refused(|it| bob.add(EndpointId(2 + it as u64))), (1019, Errno::ENOSPC));
    assert_eq!(until_refused(|_| bob.allocate(B)), (1020, Errno::ENOSPC));
    let join = |endpoint, number: usize| Request::SetMembership {
        endpoint,
        port: uhca_pages::device::DevicePort { device: bob.client.device, number: 1 },
        group: (number as u128).to_be_bytes(),
        member: true,
    };
    let groups = flood(&bob.client, |it| join(EndpointId(1 + it as u64 / 1024), it));
    assert_eq!(groups, (65_536, Errno::ENOMEM));
    rig.attach(ALICE, A).client.ask(join(A, 0)).unwrap();
    alice_works(&rig);
}

#[test]
fn connection_ids_whose_memory_is_given_back() {
    let rig = Rig::new();
    let resident = || -> usize {
        let sizes = std::fs::read_to_string(format!("/proc/{}/statm", rig.daemon.pid())).unwrap();
        sizes.split(' ').nth(1).unwrap().parse().unwrap()
    };
    let (alice, bob, before) = (rig.connect_for_ids(ALICE), rig.connect_for_ids(BOB), resident());
    let create = |count| {
        let (transport, devices) = (Transport::Rc, Some(vec![alice.device; count]));
        Request::Cm(CmRequest::Create { port_space: 0x106, transport, devices })
    };
    assert_eq!(bob.ask(create(10_000)), Err(Errno::EINVAL));
    let Ok(Reply::Cm(CmReply::Created(listener))) = bob.ask(create(1)) else { panic!("no id") };
    let address = Address { port: 7471, ..Address::ANY };
    for action in [Action::Bind(address), Action::Listen { backlog: 1 }] {
        bob.ask(Request::Cm(CmRequest::On(listener, action))).unwrap();
    }
    assert_eq!(flood(&bob, |_| create(1)), (131_071, Errno::ENOMEM));
    let caller = rig.uhca(ALICE, "run -- rping -c -a 127.0.0.1 -p 7471").output();
    assert!(caller.stderr.contains("REJECTED, error 28"), "{}", caller.stderr);
    alice.ask(create(1)).unwrap();
    let growth = resident() - before;
    drop(bob);
    wait_until("the memory to be given back", || resident() < before + growth / 10);
}
