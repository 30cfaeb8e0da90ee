//! The benchmarks of `make bench`. Arguments name the sections to run; with none, all run.
//! `SECTION:TEXT` runs only the rows with that text in their name.
//! tests/benches/README.md has the method.

#![forbid(unsafe_code)]

mod comparison;
mod connections;
mod events;
mod fabric;
mod growth;
mod guest;
mod host;
mod ipoib;
mod ivshmem;
mod link_timer;
mod memory;
mod mpi;
mod probe;
mod report;
mod samples;
mod scale;
mod usage;
mod wire;

use std::process::ExitCode;
use std::time::Instant;

use report::Report;

type Section = fn(&mut Report);

const SECTIONS: &[(&str, Section)] = &[
    ("events", events::run),
    ("connections", connections::run),
    ("host", host::run),
    ("wire", wire::run),
    ("mpi", mpi::run),
    ("ivshmem", ivshmem::run),
    ("memory", memory::run),
    ("scale", scale::run),
    ("growth", growth::run),
    ("fabric", fabric::run),
    ("ipoib", ipoib::run),
    ("guest", guest::run),
];

fn main() -> ExitCode {
    let (flags, wanted): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|argument| argument.starts_with('-'));
    // `cargo test --all-targets` runs this too, but without the flag.
    if !flags.iter().any(|flag| flag == "--bench") {
        return ExitCode::SUCCESS;
    }
    let wanted: Vec<_> =
        wanted.iter().map(|word| word.split_once(':').unwrap_or((word, ""))).collect();
    let names: Vec<_> = SECTIONS.iter().map(|(name, _)| *name).collect();
    if let Some((unknown, _)) = wanted.iter().find(|(name, _)| !names.contains(name)) {
        eprintln!("no section {unknown:?}; the sections are: {}", names.join(", "));
        return ExitCode::FAILURE;
    }
    // The guest's runner asks this while the benchmark that has started it holds the cores.
    if flags.iter().any(|flag| flag == "--list") {
        names.iter().for_each(|name| println!("{name}: benchmark"));
        return ExitCode::SUCCESS;
    }
    if let Err(error) = comparison::rounds_wanted() {
        eprintln!("{error}");
        return ExitCode::FAILURE;
    }

    let _cores = uhca_tests::all_cores();
    let mut report = Report::start();
    let mut status = ExitCode::SUCCESS;
    for (name, run) in SECTIONS {
        let mut parts: Vec<_> =
            wanted.iter().filter(|(section, _)| section == name).map(|(_, part)| *part).collect();
        if wanted.is_empty() {
            parts.push("");
        }
        if !parts.is_empty() {
            report.pick_rows(&parts);
            println!("\n== {name}");
            let start = Instant::now();
            match uhca_tests::catch_skip(|| run(&mut report)) {
                Ok(()) => println!("\n{name} took {:.0?}", start.elapsed()),
                Err(reason) => {
                    eprintln!("{name} cannot run: {reason}");
                    status = ExitCode::FAILURE;
                }
            }
            for part in report.unused_picks() {
                eprintln!("{part:?} picked no row of {name}");
                status = ExitCode::FAILURE;
            }
        }
    }
    report.finish();
    status
}
