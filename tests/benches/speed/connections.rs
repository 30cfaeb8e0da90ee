//! How many connections a second librdmacm makes and ends.

use uhca_tests::{Cmd, Process, Setting};

use crate::report::{Report, Target};
use crate::samples::Samples;
use crate::scale::compare;

const CYCLES: u32 = 1000;
const ROUNDS: usize = 5;

pub fn run(report: &mut Report) {
    report.table("Connections per second, one at a time", &["median", "worst", "best"]);
    for (label, setting) in [
        ("one host", Setting::isolated_shared_memory(&[])),
        ("two namespaces, by RoCE", Setting::veth_1500(&[])),
    ] {
        let mut cycles = Cycles::of_this_build(&setting);
        let rates = Samples::new((0..ROUNDS).map(|_| cycles.rate()));
        let cells = [rates.median(), rates.percentile(0), rates.max()];
        report.row(label, &cells.map(|rate| format!("{rate:.0}")), None);
    }
    if let Ok(baseline) = std::env::var("BASELINE") {
        beside(report, &baseline);
    }
}

/// `baseline` is the `uhca` command of another build.
fn beside(report: &mut Report, baseline: &str) {
    let [ours, theirs] = [(); 2].map(|()| Setting::isolated_shared_memory(&[]));
    let run = theirs.sandbox.command([baseline, "run", "--"]);
    let mut both = [Cycles::of_this_build(&ours), Cycles::start(&theirs, [run.clone(), run])];
    let pairs: Vec<_> = (0..ROUNDS).map(|_| both.each_mut().map(Cycles::rate)).collect();
    report.table(
        "Connections per second, beside BASELINE",
        &["uhca", "baseline", "ratio", "lowest", "highest"],
    );
    let (cells, ratio) = compare(&pairs, 1.0);
    let [target, aim] = [3.0, 10.0].map(|limit| Target::at_least(ratio, limit, "x"));
    report.row_with_aim("one host", &cells, target, aim);
}

struct Cycles {
    client: Process,
    _server: Process,
}

impl Cycles {
    fn of_this_build(setting: &Setting) -> Self {
        Self::start(setting, [setting.server(&[]), setting.client(&[])])
    }

    /// Takes the first words of the server's command and of the client's.
    fn start(setting: &Setting, [server, client]: [Cmd; 2]) -> Self {
        let (program, address) = (setting.sandbox.program("cm_peer"), setting.server_address);
        let mut server = server.args([&program, "serve-cycles", address]).spawn();
        server.wait_for("listening");
        let client = client.args([&program, "call-cycles", address]).spawn();
        let mut cycles = Self { client, _server: server };
        // This round opens the device and finds the neighbour.
        cycles.rate();
        cycles
    }

    fn rate(&mut self) -> f64 {
        self.client.send_line(&CYCLES.to_string());
        let line = self.client.wait_for("seconds ");
        f64::from(CYCLES) / line["seconds ".len()..].parse::<f64>().expect("a time")
    }
}
