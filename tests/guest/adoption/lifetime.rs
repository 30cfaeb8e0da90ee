//! Before adoption, and after it.

use std::fs;

use uhca_tests::{Signal, wait_until};

use super::rig::{ACTIVE, ERR, Events, GID_CHANGE, Rig, WATCH, read};
use crate::rig::RXE_PORT;

/// Flaps the link, and checks that each of `others` gets just what a program without uhca gets.
#[track_caller]
fn expect_the_kernels_events(rig: &Rig, others: &mut [Events]) {
    let mut kernel = rig.watch_kernel();
    let mut wanted = Vec::new();
    for (state, event) in [("down", ERR), ("up", ACTIVE)] {
        rig.ip(&format!("link set near0 {state}"));
        while wanted.last().is_none_or(|last| last != event) {
            wanted.push(kernel.next());
        }
    }
    rig.change_gid();
    wanted.extend(kernel.until_gid_change());
    for events in others {
        assert_eq!(events.until_gid_change(), wanted);
    }
}

#[test]
fn the_plugin_does_nothing_without_a_daemon_or_without_adoption() {
    let rig = Rig::on_veth();
    let preloaded = || rig.command(WATCH).env("LD_PRELOAD", rig.product("libuhca.so"));
    let mut idle = vec![Events::start(preloaded()), Events::start(rig.installed(&WATCH))];
    let _daemon = rig.start_daemon();
    idle.push(Events::start(preloaded()));
    expect_the_kernels_events(&rig, &mut idle);
    for events in &idle {
        let maps = fs::read_to_string(format!("/proc/{}/maps", events.0.pid())).expect("maps");
        assert!(maps.contains("libuhca"), "the plugin is not loaded");
        assert_eq!(events.threads(), 1);
    }

    // Nor for contexts that were open before the adoption.
    rig.tell("link adopt rxe0");
    rig.tell("link set rxe0/1 down");
    expect_the_kernels_events(&rig, &mut idle);
}

/// Ends an adoption twice: with the consumer level with the kernel, and with its port held down.
fn the_kernel_takes_over(end: impl Fn(&Rig)) {
    let rig = Rig::on_veth();
    for held in [false, true] {
        rig.tell("link adopt rxe0");
        let mut query = rig.run([&rig.program("soft_roce_events"), "query"]).spawn();
        let mut events = rig.watch();
        query.wait_for("ready");
        if held {
            rig.tell("link set rxe0/1 down");
            events.expect(&[ERR]);
        }
        end(&rig);
        if held {
            events.expect(&[ACTIVE]);
        }
        rig.change_gid();
        events.expect(&[GID_CHANGE]);
        query.send_line("");
        assert_eq!(query.next_line(), "active");
        expect_the_kernels_events(&rig, &mut [events]);
        wait_until("the port", || read(&format!("{RXE_PORT}/state")).ends_with("ACTIVE"));
        query.succeed();
    }
}

#[test]
fn the_kernel_takes_over_on_release() {
    the_kernel_takes_over(|rig| drop(rig.tell("link release rxe0")));
}

#[test]
fn the_kernel_takes_over_from_a_killed_daemon() {
    the_kernel_takes_over(|rig| rig.signal_daemon(Signal::SIGKILL));
}

#[test]
fn a_daemon_that_comes_back_takes_the_contexts_back() {
    let rig = Rig::on_veth();
    rig.tell("link adopt rxe0");
    let mut events = rig.watch();
    let expect_to_be_fed = |events: &mut Events| {
        wait_until("the context to return", || rig.tell("link show rxe0").contains("contexts 1"));
        for (state, event) in [("down", ERR), ("up", ACTIVE)] {
            rig.tell(&format!("link set rxe0/1 {state}"));
            events.expect(&[event]);
        }
    };
    let standby = rig.standby_pid().unwrap();
    nix::sys::signal::kill(standby, Signal::SIGSTOP).unwrap();
    rig.signal_daemon_alone(Signal::SIGKILL);
    rig.ip("link set far0 down");
    nix::sys::signal::kill(standby, Signal::SIGCONT).unwrap();
    events.expect(&[ERR]);
    wait_until("the context to return", || rig.tell("link show rxe0").contains("contexts 1"));
    rig.ip("link set far0 up");
    events.expect(&[ACTIVE]);
    expect_to_be_fed(&mut events);

    // After a longer absence, in which the kernel's events have come.
    rig.signal_daemon(Signal::SIGKILL);
    rig.change_gid();
    events.expect(&[GID_CHANGE]);
    let _daemon = rig.start_daemon();
    expect_to_be_fed(&mut events);
    rig.expect_no_more(&mut events);
}
