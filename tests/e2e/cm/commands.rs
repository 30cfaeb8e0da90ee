//! The kernel's commands that the installed librdmacm does not write.

use nix::errno::Errno;
use uhca_tests::Sandbox;

use super::gids::{gid, managed};

#[test]
fn a_program_writes_its_own_events() {
    let sandbox = Sandbox::new(&[]);
    sandbox.run([&sandbox.program("cm_commands"), "events"]).succeed();
}

#[test]
fn the_commands_for_ip_alone_still_work() {
    let sandbox = Sandbox::isolated(&[]);
    sandbox.run([&sandbox.program("cm_commands"), "ip"]).succeed();
}

#[test]
fn a_service_is_found_through_the_administrator() {
    let (fabric, _manager) = managed();
    let gids = ["node0002", "node0003"].map(|node| gid(fabric.on(node, "ibaddr")));
    let program = fabric.sandbox.program("cm_commands");
    fabric.on("node0002", "").args([&program, "services"]).args(gids).succeed();
}

#[test]
fn each_command_fails_under_the_name_of_its_call() {
    let sandbox = Sandbox::new(&[]);
    let program = sandbox.program("cm_commands");
    for (call, command, errno) in [
        ("rdma_write_cm_event", "user", Errno::ENOMEM as i32),
        ("rdma_write_cm_event", "internal", 0),
        ("rdma_resolve_addrinfo", "internal", Errno::ENOMEM as i32),
        ("rdma_resolve_addrinfo", "sa", Errno::ENOMEM as i32),
    ] {
        let fail = ["--fail", &format!("{call}:1")];
        let output = sandbox.run_with(fail, [&program, "once", command]).output();
        assert_eq!(output.stdout, format!("{errno}\n"), "{call}, {command}: {output}");
    }
}
