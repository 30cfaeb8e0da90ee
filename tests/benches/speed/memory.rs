//! What it costs to keep registered memory as if it were pinned.

use uhca_tests::{Cmd, Sandbox};

use crate::report::{Report, Target};
use crate::samples::Samples;

const ROUNDS: usize = 9;

fn nanoseconds(command: Cmd) -> f64 {
    command.succeed().field("nanoseconds").parse().expect("a time")
}

pub fn run(report: &mut Report) {
    let sandbox = Sandbox::new(&[]);
    let program = sandbox.program("memory_costs");
    let on_uhca = |measure: &str| nanoseconds(sandbox.run([&program, measure]));

    report.table("Allocation, ns", &["uhca", "without", "ratio", "least", "greatest"]);
    for (label, measure, bare, limit) in [
        ("malloc and free, no region", "malloc", "malloc", Some(1.05)),
        ("malloc and free, with a region", "malloc+mr", "malloc", None),
        ("mmap and munmap, no region", "mmap", "mmap", Some(1.05)),
        ("mmap and munmap, with a region", "mmap+mr", "mmap", None),
    ] {
        let pair = |_| [on_uhca(measure), nanoseconds(sandbox.command([&program, bare]))];
        let pairs: Vec<_> = (0..ROUNDS).map(pair).collect();
        let [own, other] =
            [0, 1].map(|side| Samples::new(pairs.iter().map(|it| it[side])).median());
        let ratios = Samples::new(pairs.iter().map(|[own, other]| own / other));
        let cells = [own, other, ratios.median(), ratios.percentile(0), ratios.max()];
        let target = limit.and_then(|limit| Target::at_most(ratios.median(), limit, ""));
        report.row(label, &cells.map(|cell| format!("{cell:.2}")), target);
    }

    report.table("Regions, µs", &["median", "least", "greatest"]);
    for (label, measure) in [
        ("register and deregister 4 KiB", "register"),
        ("register and deregister 64 GiB", "register-huge"),
        ("munmap of 8 KiB that are registered", "unmap"),
        ("munmap of 64 MiB that are registered", "unmap-large"),
    ] {
        let times = Samples::new((0..ROUNDS).map(|_| on_uhca(measure) / 1000.0));
        let cells = [times.median(), times.percentile(0), times.max()];
        report.row(label, &cells.map(|cell| format!("{cell:.1}")), None);
    }
}
