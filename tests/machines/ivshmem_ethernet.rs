//! Ethernet mode: rdma_cm between the ports' addresses, lost peers and a lost device.

use uhca_tests::{Output, wait_until};

use crate::events::{DEVICE_FATAL, Events, PORT_ACTIVE, PORT_ERR};
use crate::guest::{DEVICE, Guest};
use crate::rig::Rig;
use crate::shell::Job;

const A: (&str, &str) = ("a", "mode ethernet address 10.7.0.1/24 address fd07::1/64");
const B: (&str, &str) = ("b", "mode ethernet address 10.7.0.2/24 address fd07::2/64");
const PINGS: usize = 10;

#[test(alone)]
fn two_guests_connect_through_pause_kill_and_unplug() {
    let rig = Rig::new(&["rping", "ib_write_bw", "ibv_rc_pingpong"]);
    let [mut a, mut b] = rig.boot([A, B]);
    a.wait_for_state("PORT_ACTIVE");
    b.wait_for_state("PORT_ACTIVE");
    let (mut on_a, mut on_b) = (Events::watch(&a), Events::watch(&b));

    rig.step("rping");
    let port = a.run("ibv_devinfo -v");
    assert_eq!(port.field("link_layer"), "Ethernet");
    port.assert_contains("::ffff:10.7.0.1").assert_contains("fd07::1");
    rping(&a, &b, "10.7.0.1");
    rping(&b, &a, "fd07::2");

    rig.step("pause");
    on_a.expect_prompt_error(|| b.qemu.pause());
    assert_eq!(a.run("ibv_devinfo").field("state"), "PORT_DOWN (1)");
    b.qemu.resume();
    on_a.expect(&[PORT_ACTIVE]);
    on_b.expect(&[PORT_ERR, PORT_ACTIVE]);
    rping(&a, &b, "10.7.0.1");
    b.assert_sound();

    rig.step("kill");
    let (mut b, mut on_b) = rig.kill_and_reboot((b, on_b), B, &mut on_a);
    rping(&b, &a, "10.7.0.2");

    rig.step("unplug under a transfer");
    let (server, client) = start_transfer(&a, &b, "10.7.0.1");
    // This one has a QP and waits for a client, so it must let go of the device without ending.
    let mut idle = b.spawn("ibv_rc_pingpong -g 0 -p 18600");
    b.wait_listening(18600);
    b.unplug();
    assert!(idle.is_running());
    on_b.expect(&[DEVICE_FATAL]);
    on_a.expect(&[PORT_ERR]);
    let client = client.finish();
    client.assert_contains("Completion with error");
    assert_eq!(client.status.code(), Some(1), "{client}");
    a.shell.terminate(server);
    b.assert_sound();

    rig.step("plug in again");
    b.plug();
    on_a.expect(&[PORT_ACTIVE]);
    b.wait_for_state("PORT_ACTIVE");
    rping(&a, &b, "10.7.0.1");
    on_a.expect_no_more(&a);
    a.assert_sound();
    b.assert_sound();
    rig.step("done");
}

#[test(alone)]
fn a_process_on_the_host_is_the_peer_of_a_guest() {
    let rig = Rig::new(&["rping"]);
    let [mut guest] = rig.boot([A]);
    assert_eq!(guest.run("ibv_devinfo").field("state"), "PORT_DOWN (1)");
    let mut events = Events::watch(&guest);

    rig.step("the host joins");
    let add = rig.host.uhca(["link", "add", DEVICE, "driver", "ivshmem", "socket"]);
    add.arg(&rig.socket).args(B.1.split(' ')).succeed();
    events.expect(&[PORT_ACTIVE]);
    let devinfo = rig.host.run(["ibv_devinfo", "-d", DEVICE]);
    wait_until("the host's port", || devinfo.clone().succeed().stdout.contains("PORT_ACTIVE"));

    rig.step("rping both ways");
    let on_host = |line: String| rig.host.run(line.split(' '));
    let server = guest.spawn(&rping_line("-s", "10.7.0.1"));
    let client = until_accepted(|| on_host(rping_line("-c", "10.7.0.1")).output());
    check_pings(&client);
    check_pings(&server.finish());
    let server = on_host(rping_line("-s", "10.7.0.2")).spawn();
    check_pings(&until_accepted(|| guest.spawn(&rping_line("-c", "10.7.0.2")).finish()));
    check_pings(&server.finish());

    rig.step("the host leaves");
    events.expect_prompt_error(|| _ = rig.host.uhca(["link", "delete", DEVICE]).succeed());
    events.expect_no_more(&guest);
    guest.assert_sound();
    rig.step("done");
}

#[track_caller]
fn rping(server: &Guest, client: &Guest, address: &str) {
    let server = server.spawn(&rping_line("-s", address));
    check_pings(&until_accepted(|| client.spawn(&rping_line("-c", address)).finish()));
    check_pings(&server.finish());
}

/// -V makes the client compare what the server has read and written back, in three packets.
fn rping_line(role: &str, address: &str) -> String {
    format!("rping {role} -v -V -C {PINGS} -S 10000 -a {address}")
}

#[track_caller]
fn check_pings(output: &Output) {
    assert!(output.status.success(), "{output}");
    assert_eq!(output.stdout.matches("ping data: rdma-ping-").count(), PINGS, "{output}");
}

/// The stock servers do not say when they have begun to listen, so a refused client runs again.
#[track_caller]
fn until_accepted(client: impl Fn() -> Output) -> Output {
    let mut last = None;
    wait_until("the server to listen", || {
        let output = last.insert(client());
        !output.to_string().contains("RDMA_CM_EVENT_REJECTED, error 8")
    });
    last.unwrap()
}

/// Starts writes that would go on for hours, and waits until they arrive.
fn start_transfer(server: &Guest, client: &Guest, address: &str) -> (Job, Job) {
    let line = format!("ib_write_bw -R -F -d {DEVICE} -t 8 --run_infinitely");
    let before = server.counter("rx_bytes");
    let serving = server.spawn(&line);
    let mut writing = client.spawn(&format!("{line} {address}"));
    wait_until("the transfer", || {
        if !writing.is_running() {
            let again = client.spawn(&format!("{line} {address}"));
            let refused = std::mem::replace(&mut writing, again).finish();
            refused.assert_contains("Unexpected CM event bl blka 8");
        }
        server.counter("rx_bytes") > before + (1 << 20)
    });
    (serving, writing)
}
