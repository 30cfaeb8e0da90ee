//! XRC connections through librdmacm.

use uhca_tests::Setting;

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
        one_connection_reaches_two_srqs,
    }
}
