//! InfiniBand mode: opensm and ibnetdiscover beside ibsim, and perftest beside Ethernet mode.

use std::path::Path;
use std::time::{Duration, Instant};

use uhca_tests::{Cmd, Fabric, Host, Manager, Process, Sandbox};

use crate::comparison::{Comparisons, Peer, Unit, digits, rounds_wanted, row_name};
use crate::probe::{KIB, Probe};
use crate::report::{Report, Target};
use crate::samples::Samples;
use crate::usage::peak_resident_mib;

const PROGRAMS: [&str; 6] =
    ["opensm", "ibnetdiscover", "ibsim-run", "stdbuf", "ib_send_lat", "taskset"];
/// The HCAs of each fabric, and its usual rounds.
const SIZES: [(usize, usize); 2] = [(648, 5), (5184, 3)];
const MAX_WAIT: Duration = Duration::from_secs(600);

/// What a round measures: its name, its unit, and the ratios to ibsim that it must and should reach.
const FIGURES: [(&str, &str, Option<f64>, Option<f64>); 4] = [
    ("load", "s", None, None),
    ("SUBNET UP", "s", Some(1.0), Some(0.5)),
    ("ibnetdiscover", "s", Some(1.0), Some(0.5)),
    ("peak memory", "MiB", Some(2.0), None),
];
type Round = [f64; FIGURES.len()];

pub fn run(report: &mut Report) {
    for (hcas, rounds) in SIZES {
        if report.wants(&format!("subnet/{hcas}")) {
            management(report, hcas, rounds_wanted().expect("valid ROUNDS").unwrap_or(rounds));
        }
    }
    traffic(report);
}

fn management(report: &mut Report, hcas: usize, rounds: usize) {
    let sandbox = Sandbox::isolated(&PROGRAMS);
    let topology = sandbox.uhca(["fabric", "generate", "--hcas", &hcas.to_string()]).succeed();
    let file = sandbox.write("fabric.topo", &topology.stdout);
    // The id of the HCA that the programs run on.
    let first = topology.stdout.lines().find(|line| line.starts_with("Ca"));
    let node = first.and_then(|line| line.split('"').nth(1)).expect("an HCA");
    let subnet = Subnet { host: &sandbox, file: &file, node, hcas };
    let pairs: Vec<_> = (0..rounds).map(|_| [subnet.on_uhca(), subnet.on_ibsim()]).collect();

    let columns = ["pairs", "uhca", "ibsim", "unit", "ratio", "    min to max"];
    report.table(&format!("A fat tree of {hcas} HCAs"), &columns);
    for (index, (name, unit, must, aim)) in FIGURES.into_iter().enumerate() {
        let median = |side: usize| Samples::new(pairs.iter().map(|it| it[side][index])).median();
        let ratios = Samples::new(pairs.iter().map(|[ours, theirs]| ours[index] / theirs[index]));
        let cells = [
            rounds.to_string(),
            digits(median(0)),
            digits(median(1)),
            unit.to_owned(),
            digits(ratios.median()),
            format!("{} to {}", digits(ratios.percentile(0)), digits(ratios.max())),
        ];
        let target = |limit: Option<f64>| Target::at_most(ratios.median(), limit?, "x");
        report.row_with_aim(&format!("subnet/{hcas} {name}"), &cells, target(must), target(aim));
    }
}

struct Subnet<'a> {
    host: &'a Host,
    file: &'a Path,
    node: &'a str,
    hcas: usize,
}

impl Subnet<'_> {
    fn on_uhca(&self) -> Round {
        let start = Instant::now();
        let daemon = self.host.start_daemon();
        self.host.uhca(["fabric", "load"]).arg(self.file).succeed();
        let round =
            self.measure(start, &daemon, self.host.run_with(["--node", self.node], [""; 0]));
        // A daemon that was only killed would leave its fabric to the next round's.
        self.host.uhca(["stop"]).succeed();
        round
    }

    fn on_ibsim(&self) -> Round {
        let start = Instant::now();
        let line = "stdbuf -oL ibsim -s -n -N 6200 -S 1000 -P 50000".split(' ');
        let mut ibsim = self.host.command(line).arg(self.file).deadline(MAX_WAIT).spawn();
        ibsim.wait_for("Network simulator ready");
        self.measure(start, &ibsim, self.host.command(["ibsim-run"]).env("SIM_HOST", self.node))
    }

    /// `server` has loaded the fabric since `start`, and `wrapper` runs a program on it.
    fn measure(&self, mut start: Instant, server: &Process, wrapper: Cmd) -> Round {
        let mut lap = || std::mem::replace(&mut start, Instant::now()).elapsed().as_secs_f64();
        let program = |name| wrapper.clone().arg(name).deadline(MAX_WAIT);
        let load = lap();
        let mut manager = Manager::start(self.host, program("opensm"), "");
        manager.wait_for_sweep();
        let subnet_up = lap();
        let found = program("ibnetdiscover").succeed().stdout;
        let discovery = lap();
        assert_eq!(found.lines().filter(|line| line.starts_with("Ca")).count(), self.hcas);
        assert!(!found.contains(" lid 0 "), "a port has no LID");
        [load, subnet_up, discovery, peak_resident_mib(server.pid())]
    }
}

fn traffic(report: &mut Report) {
    let fabric = Fabric::load(Sandbox::isolated(&PROGRAMS), &Fabric::topology("two-spine"));
    let _manager = fabric.manage("");
    let mut table = Comparisons::new(report, "By LID, across three switches");
    let rows = [
        ("ib_send_lat", 8, Unit::Microseconds, 1.1),
        ("ib_send_bw", 8, Unit::MillionsPerSecond, 0.9),
        ("ib_write_bw", 64 * KIB, Unit::GibPerSecond(64 * KIB), 0.9),
    ];
    for (test, size, unit, limit) in rows {
        let probe = |sides, test: &str| Probe::perftest_between(sides, "127.0.0.1", test, size);
        let by_lid = probe(["node0002", "node0004"].map(|node| fabric.on(node, "")), test);
        let side = fabric.sandbox.run_with(["--netdev", "lo"], [""; 0]);
        let ethernet = probe([side.clone(), side], &format!("{test} -x 0"));
        let peer = Peer::new("Ethernet mode", ethernet).must(limit);
        table.compare(unit, [(row_name("lid", test, size), by_lid)], [peer]);
    }
}
