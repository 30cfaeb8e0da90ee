//! The benchmarks of `make bench`. Arguments name the sections to run; with none, all run.
//! docs/performance.md has the method.

#![forbid(unsafe_code)]

mod connections;
mod events;
mod link_timer;
mod report;
mod samples;
mod usage;

use std::process::ExitCode;
use std::time::Instant;

use report::Report;

/// `None` means that the machine lacks something, which the harness has reported.
type Section = fn(&mut Report) -> Option<()>;

const SECTIONS: &[(&str, Section)] = &[("events", events::run), ("connections", connections::run)];

fn main() -> ExitCode {
    let (flags, wanted): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|argument| argument.starts_with('-'));
    // `cargo test --all-targets` runs this too, but without the flag.
    if !flags.iter().any(|flag| flag == "--bench") {
        return ExitCode::SUCCESS;
    }
    let names: Vec<_> = SECTIONS.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("no section {unknown:?}; the sections are: {}", names.join(", "));
        return ExitCode::FAILURE;
    }

    let _cores = uhca_tests::all_cores();
    let mut report = Report::start();
    let mut status = ExitCode::SUCCESS;
    for (name, run) in SECTIONS {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            println!("\n== {name}");
            let start = Instant::now();
            match run(&mut report) {
                Some(()) => println!("\n{name} took {:.0?}", start.elapsed()),
                None => status = ExitCode::FAILURE,
            }
        }
    }
    report.finish();
    status
}
