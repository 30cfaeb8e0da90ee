//! What a daemon must not wait for, and only a kernel of one's own may be made to do.

use uhca_tests::{Bystanders, all_cores};

#[test]
fn a_fuse_file_that_is_never_flushed_stalls_nobody() {
    let _cores = all_cores();
    let sandbox = crate::sandbox(&["veth", "fuse"], Bystanders::PROGRAMS);
    let mut bystanders = Bystanders::new(&sandbox);
    let staller = bystanders.send_files("fuse");
    bystanders.go_on();
    staller.succeed();
}

#[test]
fn events_and_connections_go_on_while_the_rtnl_lock_is_held() {
    let _cores = all_cores();
    // librdmacm has the kernel load rdma_ucm if it is missing, and that would wait for the lock.
    let sandbox = crate::sandbox(&["veth", "rdma_ucm"], Bystanders::PROGRAMS);
    let (mut bystanders, far) = (Bystanders::new(&sandbox), sandbox.add_host());
    let ends = [(&*sandbox, "198.51.100.1/24"), (&far, "198.51.100.2/24")];
    sandbox.veth_to("w0", &far, "w0");
    for (host, address) in ends {
        host.add_address("w0", address);
        host.uhca(["link", "add", "wire", "netdev", "w0"]).succeed();
    }
    let mut holder = sandbox.admin([&sandbox.program("stall"), "rtnl"]).spawn();
    holder.wait_for("stalling");
    let mut blocked = sandbox.admin(["ip", "link", "set", "lo", "mtu", "60000"]).spawn();
    bystanders.go_on();
    Bystanders::connect([&sandbox, &far], "198.51.100.1");
    assert!(blocked.is_running(), "the lock is not held");
    holder.succeed();
    blocked.succeed();
    bystanders.go_on();
}
