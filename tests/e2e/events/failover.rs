//! The example consumer, through real losses of its links.

use uhca_tests::{Signal, all_cores};

use super::rig;

#[test]
fn the_example_moves_between_ports_and_loses_no_message() {
    let sandbox = rig::sandbox();
    sandbox.veth("w0", "w1");
    sandbox.add_address("v0", "192.0.2.1/24");
    sandbox.add_address("w0", "198.51.100.1/24");
    rig::add_device(&sandbox, &["v0", "w0"]);
    sandbox.write("failover.c", include_str!("../../../examples/failover.c"));
    let cc = "cc -Wall -Wextra -Werror -o failover failover.c -libverbs";
    sandbox.command(cc.split(' ')).succeed();

    let _cores = all_cores();
    let mut example = sandbox.run(["./failover", "uhca0"]).spawn();
    assert_eq!(example.next_line(), "port 1 carries traffic from message 0");
    let mut set = |changes: &[&str], lines: &[&str]| {
        changes.iter().for_each(|change| drop(sandbox.ip(&format!("link set {change}"))));
        lines.iter().for_each(|line| drop(example.wait_for(line)));
    };
    for _ in 0..5 {
        set(&["w1 up", "v1 down"], &["port 1 is down", "port 2 carries traffic"]);
        set(&["v1 up", "w1 down"], &["port 2 is down", "port 1 carries traffic"]);
    }
    set(&["v0 down"], &["port 1 is down", "no port is active"]);
    set(&["w1 up"], &["port 2 carries traffic"]);

    example.signal(Signal::SIGINT);
    let output = example.succeed();
    assert_eq!(output.field("received"), output.field("sent"), "{output}");
}
