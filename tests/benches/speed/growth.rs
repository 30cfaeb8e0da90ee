//! Whether time and memory grow in proportion, from a usual size to ten times that.

use nix::unistd::Pid;
use uhca_tests::Sandbox;

use crate::report::{Report, Target};
use crate::samples::Samples;
use crate::usage::{cpu_time, resident_mib};

const USUAL: [(&str, u32); 7] = [
    ("contexts", 100),
    ("processes", 20),
    ("qps", 10_000),
    ("ids", 1000),
    ("connections", 100),
    ("groups", 100),
    ("devices", 25),
];
const ROUNDS: usize = 3;
/// Growth in proportion gives 10, and with the square 100.
const MAX_RATIO: f64 = 20.0;

pub fn run(report: &mut Report) {
    let columns = ["CPU ms", "at 10x", "ratio", "KiB", "at 10x"];
    report.table("The cost to daemon and program together", &columns);
    for (kind, usual) in USUAL {
        if report.wants(kind) {
            let [[time, memory], [more_time, more_memory]] =
                [median(kind, usual), median(kind, 10 * usual)];
            let ratio = more_time / time;
            let cells = [time, more_time, ratio, memory, more_memory].map(|it| format!("{it:.1}"));
            report.row(&format!("{usual} {kind}"), &cells, Target::at_most(ratio, MAX_RATIO, ""));
        }
    }
}

fn median(kind: &str, count: u32) -> [f64; 2] {
    let costs: Vec<_> = (0..ROUNDS).map(|_| cost(kind, count)).collect();
    [0, 1].map(|part| Samples::new(costs.iter().map(|cost| cost[part])).median())
}

/// CPU time in milliseconds and resident memory in KiB, with a fresh daemon.
fn cost(kind: &str, count: u32) -> [f64; 2] {
    let sandbox = Sandbox::isolated(&[]);
    let daemon = sandbox.start_daemon();
    if kind == "devices" {
        let add = |n| _ = sandbox.uhca(["link", "add", &format!("d{n}"), "netdev", "lo"]).succeed();
        add(0);
        return growth(&[daemon.pid()], || (1..=count).for_each(add));
    }
    let mut program = sandbox.run([&sandbox.program("many"), kind, &count.to_string()]).spawn();
    program.wait_for("ready");
    growth(&[daemon.pid(), program.pid()], || {
        program.send_line("");
        program.wait_for("made");
    })
}

fn growth(processes: &[Pid], work: impl FnOnce()) -> [f64; 2] {
    let sum = |of: fn(Pid) -> f64| processes.iter().copied().map(of).sum::<f64>();
    let now = || [sum(|it| cpu_time(it).as_secs_f64()) * 1e3, sum(resident_mib) * 1024.0];
    let before = now();
    work();
    let after = now();
    [0, 1].map(|part| after[part] - before[part])
}
