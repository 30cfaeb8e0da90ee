//! What many QPs and several threads cost, on one host.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use nix::unistd::Pid;
use uhca_tests::{Process, Sandbox};

use crate::report::{Report, Target};
use crate::samples::Samples;
use crate::usage::{Usage, resident_mib};

const PAIRS: usize = 5;
const IDLE_QPS: u32 = 10_000;
const BUSY_QPS: u32 = 1000;

const MAX_LATENCY_RATIO: f64 = 1.1;
const MIN_RATE_RATIO: f64 = 0.5;
const MAX_BYTES_PER_QP: f64 = 4096.0;
/// Two processes that first send at the same moment each open a link.
const MAX_LINKS: f64 = 2.0;
const MIN_THREAD_RATIO: f64 = 1.5;

pub fn run(report: &mut Report) {
    let sandbox = Sandbox::isolated(&[]);
    let _daemon = sandbox.start_daemon();
    let figure = |measure, count| Run::start(&sandbox, measure, count).finish()[0];

    report.table("Many QPs on one CQ", &["many", "one", "ratio", "lowest", "highest"]);
    let pairs = [(); PAIRS].map(|()| [figure("latency", IDLE_QPS), figure("latency", 0)]);
    let (cells, ratio) = compare(&pairs, 1.0);
    report.row(
        "latency, 10,000 idle QPs (us)",
        &cells,
        Target::at_most(ratio, MAX_LATENCY_RATIO, ""),
    );
    let pairs = [(); PAIRS].map(|()| [figure("rate", BUSY_QPS), figure("rate", 1)]);
    let (cells, ratio) = compare(&pairs, 1e6);
    report.row("rate, 1,000 busy QPs (M/s)", &cells, Target::at_least(ratio, MIN_RATE_RATIO, ""));

    idle(report, &sandbox);
    threads(report, &sandbox);
}

/// tests/programs/scale.c, which has measured and still has its QPs.
struct Run {
    process: Process,
    pid: Pid,
    figures: Vec<f64>,
}

impl Run {
    fn start(sandbox: &Sandbox, measure: &str, count: u32) -> Self {
        let mut process =
            sandbox.run([&sandbox.program("scale"), measure, &count.to_string()]).spawn();
        let line = process.wait_for("figures ");
        let mut words = line.split_whitespace().skip(1);
        let pid = Pid::from_raw(words.next().and_then(|word| word.parse().ok()).expect("a PID"));
        Self { process, pid, figures: words.map(|word| word.parse().expect("a figure")).collect() }
    }

    fn finish(self) -> Vec<f64> {
        self.process.succeed();
        self.figures
    }

    /// The shared memory files with rings that it has mapped.
    fn links(&self) -> usize {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.pid)).expect("its mappings");
        let lines = maps.lines().filter(|line| line.contains("/memfd:uhca-link"));
        let inodes: BTreeSet<_> = lines.map(|line| line.split_whitespace().nth(4)).collect();
        assert!(!inodes.is_empty(), "no link among its mappings:\n{maps}");
        inodes.len()
    }
}

/// The cells of a row, and the median ratio.
pub fn compare(pairs: &[[f64; 2]], unit: f64) -> (Vec<String>, f64) {
    let side = |index: usize| Samples::new(pairs.iter().map(|pair| pair[index] / unit)).median();
    let ratios = Samples::new(pairs.iter().map(|[ours, other]| ours / other));
    let figures = [side(0), side(1), ratios.median(), ratios.percentile(0), ratios.max()];
    (figures.map(|figure| format!("{figure:.2}")).into(), ratios.median())
}

fn idle(report: &mut Report, sandbox: &Sandbox) {
    let [one, many] = [0, IDLE_QPS].map(|count| Run::start(sandbox, "latency", count));
    // The ACK timers of the last messages run out in this time.
    std::thread::sleep(Duration::from_millis(500));
    let usage = Usage::over(many.pid, Duration::from_secs(1));
    let bytes = (resident_mib(many.pid) - resident_mib(one.pid)) * f64::from(1 << 20);
    let per_qp = bytes / f64::from(IDLE_QPS);

    report.table("An idle process with 10,000 connected QPs", &["value"]);
    let mut row = |label, value: f64, digits, limit| {
        report.row(label, &[format!("{value:.digits$}")], Target::at_most(value, limit, ""));
    };
    row("resident bytes per QP", per_qp, 0, MAX_BYTES_PER_QP);
    row("pairs of shared rings", many.links() as f64, 0, MAX_LINKS);
    row("CPU, in percent of a core", usage.cpu_percent, 3, 0.0);
    row("wake-ups in a second", usage.switches as f64, 0, 0.0);
    one.finish();
    many.finish();
}

fn threads(report: &mut Report, sandbox: &Sandbox) {
    let cases = [("threads", 1), ("threads", 2), ("sharing", 2)];
    let rounds = [(); PAIRS]
        .map(|()| cases.map(|(measure, count)| Run::start(sandbox, measure, count).finish()));
    report.table(
        "Two threads against one, in millions of messages a second",
        &["two", "one", "ratio", "lowest", "highest", "sleeps/M"],
    );
    for (case, label, limit) in
        [(1, "a CQ for each", Some(MIN_THREAD_RATIO)), (2, "one CQ for both", None)]
    {
        let pairs = rounds.each_ref().map(|round| [round[case][0], round[0][0]]);
        let (mut cells, ratio) = compare(&pairs, 1e6);
        let sleeps = Samples::new(rounds.iter().map(|round| round[case][1]));
        cells.push(format!("{:.1}", sleeps.median()));
        report.row(label, &cells, limit.and_then(|limit| Target::at_least(ratio, limit, "")));
    }
}
