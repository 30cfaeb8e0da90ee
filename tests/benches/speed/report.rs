//! Tables of figures, each row with its target.

use std::fs;

const LABEL_WIDTH: usize = 36;

/// What a row must achieve, and whether it did.
pub struct Target {
    text: String,
    met: bool,
}

impl Target {
    pub fn at_most(value: f64, limit: f64, unit: &str) -> Option<Self> {
        Some(Self { text: format!("<= {limit}{unit}"), met: value <= limit })
    }

    pub fn under(value: f64, limit: f64, unit: &str) -> Option<Self> {
        Some(Self { text: format!("< {limit}{unit}"), met: value < limit })
    }
}

#[derive(Default)]
pub struct Report {
    widths: Vec<usize>,
    targets: usize,
    met: usize,
}

impl Report {
    /// Prints what the figures depend on.
    pub fn start() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let cpuinfo = read("/proc/cpuinfo");
        let model =
            cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        println!(
            "{} CPUs ({}), Linux {}, {} build",
            std::thread::available_parallelism().map_or(1, usize::from),
            model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()),
            read("/proc/sys/kernel/osrelease").trim(),
            if cfg!(debug_assertions) { "unoptimised" } else { "release" },
        );
        Self::default()
    }

    pub fn table(&mut self, title: &str, columns: &[&str]) {
        self.widths = columns.iter().map(|column| column.len().max(7)).collect();
        println!("\n{title}");
        self.line("", columns, "target");
    }

    /// A row without a target is there for comparison.
    pub fn row(&mut self, label: &str, cells: &[String], target: Option<Target>) {
        let verdict = target.map_or("none".to_owned(), |Target { text, met }| {
            self.targets += 1;
            self.met += usize::from(met);
            format!("{text:<10} {}", if met { "met" } else { "MISSED" })
        });
        self.line(label, cells, &verdict);
    }

    pub fn finish(self) {
        println!("{} of {} targets met", self.met, self.targets);
    }

    fn line(&self, label: &str, cells: &[impl AsRef<str>], end: &str) {
        print!("  {label:<LABEL_WIDTH$}");
        for (cell, width) in cells.iter().zip(&self.widths) {
            print!("  {:>width$}", cell.as_ref());
        }
        println!("  {end}");
    }
}
