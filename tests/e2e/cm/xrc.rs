//! XRC connections through librdmacm.

use uhca_tests::{Setting, require};

fn stock_programs(setting: &Setting) {
    require(&["rdma_xserver", "rdma_xclient"]);
    let mut holder = setting.server(&["cat"]).spawn();
    assert_eq!(holder.ask("ready"), "ready");
    let server = setting.server(&["rdma_xserver", "-c", "x"]).spawn();
    setting.sandbox.uhca(["wait", "listener", setting.device]).succeed();
    let client = setting.client(&["rdma_xclient", "-c", "x", "-s", setting.server_address]);
    client.succeed().assert_contains("rdma_xclient: end 0");
    server.succeed().assert_contains("rdma_xserver: end 0");
    setting.assert_carried(1);
}

fn one_connection_reaches_two_srqs(setting: &Setting) {
    let program = setting.sandbox.program("cm_xrc");
    let mut server = setting.server(&[&program, "serve", setting.server_address]).spawn();
    server.wait_for("listening");
    setting.client(&[&program, "call", setting.server_address]).succeed();
    server.succeed();
    setting.assert_carried(4);
}

cases! {
    on [shared_memory, veth_1500] {
        stock_programs,
        one_connection_reaches_two_srqs,
    }
}
