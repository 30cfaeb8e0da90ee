//! How many connections a second librdmacm makes and ends.

use uhca_tests::Setting;

use crate::report::Report;
use crate::samples::Samples;

const CYCLES: u32 = 1000;
const ROUNDS: usize = 5;

pub fn run(report: &mut Report) {
    report.table("Connections per second, one at a time", &["median", "worst", "best"]);
    for (label, setting) in [
        ("one host", Setting::isolated_shared_memory(&[])),
        ("two namespaces, by RoCE", Setting::veth_1500(&[])),
    ] {
        let rates = rates(&setting);
        let cells = [rates.median(), rates.percentile(0), rates.max()];
        report.row(label, &cells.map(|rate| format!("{rate:.0}")), None);
    }
}

fn rates(setting: &Setting) -> Samples {
    let (program, address) = (setting.sandbox.program("cm_peer"), setting.server_address);
    let mut server = setting.server(&[&program, "serve-cycles", address]).spawn();
    server.wait_for("listening");
    let mut client = setting.client(&[&program, "call-cycles", address]).spawn();
    let mut round = || {
        client.send_line(&CYCLES.to_string());
        let line = client.wait_for("seconds ");
        f64::from(CYCLES) / line["seconds ".len()..].parse::<f64>().expect("a time")
    };
    // This one opens the device and finds the neighbour.
    round();
    Samples::new((0..ROUNDS).map(|_| round()))
}
