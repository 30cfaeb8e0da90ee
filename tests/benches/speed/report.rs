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

    pub fn at_least(value: f64, limit: f64, unit: &str) -> Option<Self> {
        Some(Self { text: format!(">= {limit}{unit}"), met: value >= limit })
    }

    pub fn under(value: f64, limit: f64, unit: &str) -> Option<Self> {
        Some(Self { text: format!("< {limit}{unit}"), met: value < limit })
    }
}

#[derive(Default)]
struct Tally {
    all: usize,
    met: usize,
}

impl Tally {
    fn judge(&mut self, Target { text, met }: Target, missed: &str) -> String {
        self.all += 1;
        self.met += usize::from(met);
        format!("{text:<10} {}", if met { "met" } else { missed })
    }
}

#[derive(Default)]
pub struct Report {
    widths: Vec<usize>,
    targets: Tally,
    aims: Tally,
    /// Parts of the wanted rows' names, and whether a row has had each.
    picks: Vec<(String, bool)>,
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
        self.row_with_aim(label, cells, target, None);
    }

    /// An aim lies beyond the target, and is counted apart.
    pub fn row_with_aim(
        &mut self,
        label: &str,
        cells: &[String],
        target: Option<Target>,
        aim: Option<Target>,
    ) {
        let mut verdict =
            target.map_or("none".to_owned(), |target| self.targets.judge(target, "MISSED"));
        if let Some(aim) = aim {
            verdict = format!("{verdict:<17}  aim {}", self.aims.judge(aim, "missed"));
        }
        self.line(label, cells, &verdict);
    }

    /// From now on a row is wanted if its name contains one of these.
    pub fn pick_rows(&mut self, parts: &[&str]) {
        self.picks = parts.iter().map(|part| (part.to_string(), false)).collect();
    }

    pub fn wants(&mut self, name: &str) -> bool {
        let matching = self.picks.iter_mut().filter(|(part, _)| name.contains(part.as_str()));
        matching.map(|(_, is_used)| *is_used = true).count() > 0
    }

    /// The parts of names that have picked no row.
    pub fn unused_picks(&self) -> impl Iterator<Item = &str> {
        let unused = self.picks.iter().filter(|(part, is_used)| !is_used && !part.is_empty());
        unused.map(|(part, _)| part.as_str())
    }

    pub fn finish(self) {
        println!("{} of {} targets met", self.targets.met, self.targets.all);
        if self.aims.all > 0 {
            println!("{} of {} aims met", self.aims.met, self.aims.all);
        }
    }

    fn line(&self, label: &str, cells: &[impl AsRef<str>], end: &str) {
        print!("  {label:<LABEL_WIDTH$}");
        for (cell, width) in cells.iter().zip(&self.widths) {
            print!("  {:>width$}", cell.as_ref());
        }
        println!("  {end}");
    }
}
