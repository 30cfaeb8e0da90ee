//! A client that sends garbage, floods, stalls or scribbles harms only itself.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use uhca_control::counters::{Counter, CounterPage};
use uhca_control::directory::EndpointId;
use uhca_control::link::{self, Ring, SLOTS, Side};
use uhca_control::message::{ContextId, Request};
use uhca_control::restart::RestartRequest;
use uhca_tests::wait_until;

use crate::rig::{ALICE, BOB, Bare, Rig, has_ended};

const B: EndpointId = EndpointId(0xb);

#[test]
fn garbage_and_unread_replies_end_their_own_connection_and_silence_holds_up_nobody() {
    let Some(rig) = Rig::new() else { return };
    let (_silent, garbler, flooder) = (rig.dial(BOB), rig.connect(BOB), rig.connect(BOB));
    garbler.channel.send(&[0xffu8; 32], &[]).unwrap();
    wait_until("the end of the connection", || has_ended(&garbler.channel));
    assert!((0..100_000).any(|_| flooder.channel.send(&Request::ListDevices, &[]).is_err()));

    let (staller, (_reader, writer)) = (rig.connect(BOB), nix::unistd::pipe().unwrap());
    uhca_ipc::descriptor::allow_reopening(&writer).unwrap();
    let open = Request::OpenContext { context: ContextId(1), device: staller.device };
    staller.call(&open, &[writer.as_fd()]).unwrap();
    fcntl(&writer, FcntlArg::F_SETFL(OFlag::empty())).unwrap();
    let size = fcntl(&writer, FcntlArg::F_SETPIPE_SZ(1)).unwrap();
    nix::unistd::write(&writer, &vec![0; size as usize]).unwrap();

    for state in ["down", "up"] {
        rig.sandbox.uhca(["link", "set", "uhca0/1", state]).succeed();
    }
    let mut pair = rig.transfer([ALICE, BOB]);
    pair.exchange(2, 1 << 20);
    pair.close();
}

#[test]
fn scribbled_pages_and_a_flood_of_links_leave_other_connections_whole() {
    let Some(rig) = Rig::new() else { return };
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
    row.label(bob.bare.device, 1);
    row.add(Counter::ALL[0], u64::MAX);
    rig.uhca(ALICE, "statistic").succeed();
    pair.exchange(4, 100_000);
    drop(bob);
    rig.uhca(ALICE, "statistic").succeed();
    pair.close();
}

#[test]
fn files_in_unread_replies_stay_on_the_share_when_their_connection_has_ended() {
    let Some(rig) = Rig::new() else { return };
    let hoard = |bob: Bare| {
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
    let Some(rig) = Rig::new() else { return };
    let (a, c) = (EndpointId(0xa), EndpointId(0xc));
    let (stopped, bob) = (rig.attach(ALICE, a), rig.attach(BOB, B));
    assert_eq!((0..2000).find_map(|_| bob.link(B, a).err()), Some(Errno::EMFILE));
    rig.attach(ALICE, c).link(c, a).unwrap();
    drop(stopped.notices);
    wait_until("the share to be free again", || rig.try_connect(BOB).is_ok());
}
