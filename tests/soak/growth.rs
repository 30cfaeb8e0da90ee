//! What the long-lived processes hold between rounds, which must not grow.

use std::collections::BTreeMap;
use std::fs;

use nix::unistd::Pid;

struct Measure {
    name: &'static str,
    /// What it may rise by with no leak: two peers have one link or two, and a heap keeps its peak.
    slack: usize,
    read: fn(Pid) -> usize,
}

const MEASURES: [Measure; 4] = [
    Measure { name: "fds", slack: 2, read: |pid| entries(pid, "fd") },
    Measure { name: "threads", slack: 0, read: |pid| entries(pid, "task") },
    Measure { name: "mappings", slack: 8, read: |pid| text(pid, "maps").lines().count() },
    Measure { name: "private KiB", slack: 1024, read: private_memory },
];

fn entries(pid: Pid, dir: &str) -> usize {
    fs::read_dir(format!("/proc/{pid}/{dir}")).expect("a running process").count()
}

fn text(pid: Pid, file: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{file}")).expect("a running process")
}

fn private_memory(pid: Pid) -> usize {
    let size = |line: &str| {
        let rest = line.strip_prefix("RssAnon:").or(line.strip_prefix("VmSwap:"))?;
        rest.split_whitespace().next()?.parse::<usize>().ok()
    };
    text(pid, "status").lines().filter_map(size).sum()
}

#[derive(Default)]
pub struct Growth(BTreeMap<&'static str, Vec<[usize; MEASURES.len()]>>);

impl Growth {
    pub fn sample(&mut self, processes: impl IntoIterator<Item = (&'static str, Pid)>) {
        for (name, pid) in processes {
            self.0.entry(name).or_default().push(MEASURES.map(|measure| (measure.read)(pid)));
        }
    }

    /// Compares the most of the run's first third with the least of its last, which passes over
    /// what is held for a moment.
    pub fn check(&self) {
        let mut grown = Vec::new();
        for (process, samples) in &self.0 {
            let (third, mut figures) = (samples.len().div_ceil(3), Vec::new());
            for (index, Measure { name, slack, .. }) in MEASURES.iter().enumerate() {
                let series = samples.iter().map(|sample| sample[index]);
                let early = series.clone().take(third).max().unwrap_or(0);
                let late = series.rev().take(third).min().unwrap_or(0);
                figures.push(format!("{name} {early} to {late}"));
                if late > early + slack {
                    grown.push(format!("the {name} of {process}"));
                }
            }
            println!("{process}: {}", figures.join(", "));
        }
        assert!(grown.is_empty(), "these have grown: {}", grown.join(", "));
    }
}
