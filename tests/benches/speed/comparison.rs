//! Runs uhca and its peers in turn, and prints the ratios.

use std::num::NonZeroUsize;

use uhca_tests::Host;

use crate::probe::{Distance, KIB, MIB, Probe};
use crate::report::{Report, Target};
use crate::samples::Samples;

const ROUNDS_VAR: &str = "ROUNDS";
/// The rounds of a row with a target, and of one that is only reported.
const JUDGED_ROUNDS: usize = 5;
const REPORTED_ROUNDS: usize = 3;

/// What a row shows of the time that a message takes.
#[derive(Clone, Copy)]
pub enum Unit {
    Microseconds,
    MillionsPerSecond,
    /// For messages of that size.
    GibPerSecond(usize),
}

impl Unit {
    fn of(self, seconds: f64) -> f64 {
        match self {
            Self::Microseconds => seconds * 1e6,
            Self::MillionsPerSecond => 1e-6 / seconds,
            Self::GibPerSecond(size) => size as f64 / seconds / (KIB * MIB) as f64,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Microseconds => "us",
            Self::MillionsPerSecond => "Mmsg/s",
            Self::GibPerSecond(_) => "GiB/s",
        }
    }

    fn target(self, ratio: f64, limit: f64) -> Option<Target> {
        match self {
            Self::Microseconds => Target::at_most(ratio, limit, "x"),
            _ => Target::at_least(ratio, limit, "x"),
        }
    }
}

/// What uhca is compared with, and the ratios to it that uhca must and should reach.
pub struct Peer<'a> {
    name: &'a str,
    probe: Probe<'a>,
    must: Option<f64>,
    aim: Option<f64>,
}

impl<'a> Peer<'a> {
    pub fn new(name: &'a str, probe: Probe<'a>) -> Self {
        Self { name, probe, must: None, aim: None }
    }

    pub fn must(self, ratio: f64) -> Self {
        Self { must: Some(ratio), ..self }
    }

    pub fn aim(self, ratio: f64) -> Self {
        Self { aim: Some(ratio), ..self }
    }
}

/// The number of rounds that the environment asks for.
pub fn rounds_wanted() -> Result<Option<usize>, String> {
    let Some(text) = std::env::var_os(ROUNDS_VAR).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    match text.to_str().and_then(|text| text.trim().parse::<NonZeroUsize>().ok()) {
        Some(rounds) => Ok(Some(rounds.get())),
        None => Err(format!("{ROUNDS_VAR} is {text:?}, not a whole number above 0")),
    }
}

/// A row's name, such as `direct/write_bw/64KiB`. It has no blank, so one word can pick it.
pub fn row_name(variant: &str, test: &str, size: usize) -> String {
    let test = test.trim_start_matches("ib_");
    match size {
        MIB.. => format!("{variant}/{test}/{}MiB", size / MIB),
        KIB.. => format!("{variant}/{test}/{}KiB", size / KIB),
        _ => format!("{variant}/{test}/{size}B"),
    }
}

/// A table of comparisons. It prints nothing unless one of its rows is wanted.
pub struct Comparisons<'r> {
    report: &'r mut Report,
    title: Option<&'r str>,
    /// With this, each row is given for near and for far CPUs, as measured there.
    host: Option<&'r Host>,
}

impl<'r> Comparisons<'r> {
    pub fn new(report: &'r mut Report, title: &'r str) -> Self {
        Self { report, title: Some(title), host: None }
    }

    pub fn by_distance(self, host: &'r Host) -> Self {
        Self { host: Some(host), ..self }
    }

    /// Each round runs every wanted row and then every peer. Returns whether any row was wanted.
    pub fn compare<'a>(
        &mut self,
        unit: Unit,
        rows: impl IntoIterator<Item = (String, Probe<'a>)>,
        peers: impl IntoIterator<Item = Peer<'a>>,
    ) -> bool {
        let mut rows: Vec<_> = rows.into_iter().filter(|row| self.report.wants(&row.0)).collect();
        if rows.is_empty() {
            return false;
        }
        if let Some(title) = self.title.take() {
            let beside = format!("{:>20}", "beside");
            let columns = [&beside, "pairs", "uhca", "peer", "unit", "ratio", "    min to max"];
            self.report.table(title, &columns);
        }

        let mut peers: Vec<_> = peers.into_iter().collect();
        let is_judged = peers.iter().any(|peer| peer.must.or(peer.aim).is_some());
        let usual = if is_judged { JUDGED_ROUNDS } else { REPORTED_ROUNDS };
        let rounds = rounds_wanted().expect("checked at the start").unwrap_or(usual);
        let distance = || self.host.map(Distance::measure);
        let mut kept = Vec::new();
        // A round is repeated if the CPUs have moved in it, but not without end.
        for _ in 0..3 * rounds {
            let before = distance();
            let ours = rows.iter_mut().map(|(_, probe)| probe);
            let probes = ours.chain(peers.iter_mut().map(|peer| &mut peer.probe));
            let measure = |probe: &mut Probe| (unit.of(probe.measure()), distance());
            let (figures, distances): (Vec<_>, Vec<_>) = probes.map(measure).unzip();
            if distances.iter().all(|&after| after == before) {
                kept.push((before, figures));
            }
            if kept.len() == rounds {
                break;
            }
        }
        assert!(!kept.is_empty(), "the CPUs have moved in every round of {}", rows[0].0);

        for (distance, label) in
            [(None, ""), (Some(Distance::Near), " near"), (Some(Distance::Far), " far")]
        {
            let rounds: Vec<_> = kept.iter().filter(|round| round.0 == distance).collect();
            let column =
                |index: usize| rounds.iter().map(|round| round.1[index]).collect::<Vec<_>>();
            for (row, (name, _)) in rows.iter().enumerate().filter(|_| !rounds.is_empty()) {
                for (index, peer) in (rows.len()..).zip(&peers) {
                    self.print(&format!("{name}{label}"), unit, peer, &column(row), &column(index));
                }
            }
        }
        true
    }

    fn print(&mut self, name: &str, unit: Unit, peer: &Peer, ours: &[f64], theirs: &[f64]) {
        let median = |figures: &[f64]| digits(Samples::new(figures.iter().copied()).median());
        let ratios = Samples::new(ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs));
        let cells = [
            peer.name.to_owned(),
            ratios.count().to_string(),
            median(ours),
            median(theirs),
            unit.name().to_owned(),
            digits(ratios.median()),
            format!("{} to {}", digits(ratios.percentile(0)), digits(ratios.max())),
        ];
        let target = |limit: Option<f64>| unit.target(ratios.median(), limit?);
        self.report.row_with_aim(name, &cells, target(peer.must), target(peer.aim));
    }
}

/// About three significant digits.
pub fn digits(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{value:.decimals$}")
}
