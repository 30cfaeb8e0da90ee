//! A client that sends garbage, floods, stalls or scribbles harms only itself.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use uhca_control::message::{ContextId, Listen, Reply, Request};
use uhca_control::restart::RestartRequest;
use uhca_pages::counters::{Counter, CounterPage};
use uhca_pages::directory::EndpointId;
use uhca_pages::link::{self, Ring, SLOTS, Side};
use uhca_tests::{Bystanders, Cmd, Connection, Sandbox, wait_until};

use super::rig::{ALICE, BOB, RawClient, Rig, has_ended};

const B: EndpointId = EndpointId(0xb);

#[test]
fn garbage_and_unread_replies_end_their_own_connection_and_silence_holds_up_nobody() {
    let rig = Rig::new();
    let (_silent, garbler, flooder) = (rig.dial(BOB), rig.connect(BOB), rig.connect(BOB));
    garbler.channel.send(&[0xffu8; 32], &[]).unwrap();
    wait_until("the end of the connection", || has_ended(&garbler.channel));
    assert!((0..100_000).any(|_| flooder.channel.send(&Request::ListDevices, &[]).is_err()));

    let (staller, (_reader, writer)) =
        (rig.connect(BOB), uhca_ipc::channel::Channel::pair().unwrap());
    let open = Request::OpenContext { context: ContextId(1), device: staller.device };
    staller.call(&open, &[writer.as_fd()]).unwrap();
    fcntl(&writer, FcntlArg::F_SETFL(OFlag::empty())).unwrap();
    while writer.try_send(&0u8, &[]).is_ok() {}

    for state in ["down", "up"] {
        rig.sandbox.uhca(["link", "set", "uhca0/1", state]).succeed();
    }
    let mut pair = rig.transfer([ALICE, BOB]);
    pair.exchange(2, 1 << 20);
    pair.close();
}

#[test]
fn scribbled_pages_and_a_flood_of_links_leave_other_connections_whole() {
    let rig = Rig::new();
    let mut pair = rig.transfer([ALICE, ALICE]);
    pair.exchange(1, 64);
    let bob = rig.attach(BOB, B);
    let mut state = 1u64;
    let mut noise = || {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f);
        state >> (state >> 58)
    };
    bob.allocate(B).unwrap();
    let is_closed = |page: &[_]| link::hung_up(page, Side::Acceptor).load(Relaxed) != 0;
    for victim in bob.owners().into_iter().filter(|&owner| owner != B) {
        let (page, doorbell) = bob.link(B, victim).unwrap();
        wait_until("the damaged link to be closed", || {
            page[3..].iter().for_each(|word| word.store(noise(), Relaxed));
            // Only a slot with the right sequence number is looked at.
            let ring = Ring::new(&page, Side::Creator);
            (0..SLOTS as u32)
                .for_each(|n| ring.slot(n)[0].store(noise() << 32 | u64::from(n + 1), Relaxed));
            doorbell.ring(u32::MAX);
            is_closed(&page)
        });
        let links = [(); 12].map(|()| bob.link(B, victim).unwrap());
        let open = || links.iter().filter(|(page, _)| !is_closed(page)).count();
        wait_until("the surplus links to be closed", || open() == 4);
    }
    bob.counters.iter().for_each(|word| word.store(noise(), Relaxed));
    let row = CounterPage(&bob.counters).row(0);
    row.label(uhca_pages::device::DevicePort { device: bob.client.device, number: 1 });
    row.add(Counter::ALL[0], (u64::MAX - 1).wrapping_sub(row.get(Counter::ALL[0])));
    let name = Counter::ALL[0].name();
    let counted = |words: &str| {
        let ports = rig.uhca(ALICE, &format!("statistic show --json{words}")).succeed().json();
        ports[0]["counters"][name].as_u64().unwrap()
    };
    let file = format!("/sys/class/infiniband/uhca0/ports/1/hw_counters/{name}");
    let read = |command: Cmd| command.arg(&file).succeed().stdout.trim().parse::<u64>().unwrap();
    let check = || {
        assert!((1..1 << 20).contains(&counted("")) && counted(" user all") > 1 << 32);
        assert!(
            counted(&format!(" user {BOB}")) > 1 << 32 && read(rig.uhca(BOB, "run cat")) > 1 << 32
        );
        assert_eq!(
            [read(rig.uhca(ALICE, "run cat")), read(rig.sandbox.run(["cat"]))],
            [counted(""), 0]
        );
    };
    check();
    pair.exchange(4, 100_000);
    drop(bob);
    check();
    pair.close();
}

#[test]
fn files_in_unread_replies_stay_on_the_share_when_their_connection_has_ended() {
    let rig = Rig::new();
    let hoard = |bob: RawClient| {
        let page = Request::Restart(RestartRequest::Page { device: bob.device });
        assert!((0..100_000).any(|_| bob.channel.send(&page, &[]).is_err()));
        bob
    };
    let held: Vec<_> = (0..20).map_while(|_| rig.try_connect(BOB).ok().map(hoard)).collect();
    assert!(held.len() < 20);
    rig.transfer([ALICE, ALICE]).exchange(1, 64);
    drop(held);
    wait_until("the share to be free again", || rig.try_connect(BOB).is_ok());
}

#[test]
fn links_to_a_stopped_process_wait_on_their_senders_share() {
    let rig = Rig::new();
    let (a, c) = (EndpointId(0xa), EndpointId(0xc));
    let (stopped, bob) = (rig.attach(ALICE, a), rig.attach(BOB, B));
    assert_eq!((0..2000).find_map(|_| bob.link(B, a).err()), Some(Errno::EMFILE));
    rig.attach(ALICE, c).link(c, a).unwrap();
    drop(stopped.notices);
    wait_until("the share to be free again", || rig.try_connect(BOB).is_ok());
}

#[test]
fn an_ordinary_user_gets_packets_but_no_socket_that_could_divert_those_of_others() {
    let rig = Rig::new();
    let bob = rig.attach(BOB, B);
    let what = Listen { device: bob.client.device, port: 1, ipv6: false, group: None };
    let (reply, fds) = bob.client.call(&Request::Listen { endpoint: B, what }, &[]).unwrap();
    let family = uhca_ipc::descriptor::socket_family(fds[0].as_fd());
    assert_eq!((reply, family), (Reply::Relayed, Some(nix::sys::socket::AddressFamily::Unix)));
    assert_eq!(
        bob.client.ask(Request::Restart(RestartRequest::KeepSockets(what))),
        Err(Errno::EPERM)
    );

    let end = || rig.uhca(ALICE, "run --wire --").arg(rig.sandbox.program("transfer"));
    let mut pair = Connection::open(end(), end());
    [1, 5000, 1 << 20].into_iter().for_each(|size| pair.exchange(4, size));
    pair.close();
    let relay = uhca_ipc::channel::Channel::on(&fds[0]);
    assert_eq!(relay.try_receive::<u8>().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[test]
fn a_lingering_socket_or_a_locked_pipe_stalls_nobody() {
    let sandbox = Sandbox::isolated(Bystanders::PROGRAMS);
    let mut bystanders = Bystanders::new(&sandbox);
    let _stallers = ["linger", "splice"].map(|kind| bystanders.send_files(kind));
    bystanders.go_on();
}
