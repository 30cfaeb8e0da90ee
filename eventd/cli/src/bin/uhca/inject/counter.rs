//! `uhca inject counter`.

use std::fmt;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};
use uhca_control::admin::AdminRequest;
use uhca_control::port_counters::{Counter, CounterFault};

use crate::daemon::Daemon;
use crate::fabric::node_and_port;

/// Each unit of a rate, and how many of it an hour has.
const UNITS: [(&str, u64); 3] = [("s", 3600), ("min", 60), ("h", 1)];
const MAX_RATE: u64 = 1_000_000_000_000;

#[derive(Debug, Clone, PartialEq, Eq, Args)]
#[command(group(ArgGroup::new("fault").required(true).multiple(true)))]
pub struct CounterArgs {
    /// A port of a device, or of any node of the fabric
    #[arg(value_name = "NAME/PORT", value_parser = node_and_port)]
    port: (String, u8),
    /// Its name in sysfs or in perfquery, such as symbol_error or SymbolErrorCounter
    #[arg(value_parser = counter)]
    counter: Counter,
    /// Give it this value
    #[arg(long, group = "fault", value_name = "N")]
    set: Option<u64>,
    /// Have it rise by N/s, N/min or N/h
    #[arg(long, group = "fault", value_parser = Rate::parse)]
    rate: Option<Rate>,
    /// Have it show only what has really happened
    #[arg(long, group = "fault", conflicts_with_all = ["set", "rate"])]
    clear: bool,
}

impl CounterArgs {
    pub fn apply(&self, daemon: &mut Daemon, while_connected: bool) -> Result<()> {
        let Self { port: (ref name, port), counter, set, rate, clear } = *self;
        let shown = counter.file().unwrap_or(counter.field());
        let limit = counter.limit();
        ensure!(
            set.is_none_or(|value| value <= limit),
            "{shown} stops at {limit}; set no more than that"
        );
        let per_hour = rate.map_or(0, |rate| rate.count * rate.unit.1);
        let fault = (!clear).then_some(CounterFault { start: set, per_hour });
        daemon.ask(AdminRequest::SetCounterFault {
            name: name.clone(),
            port,
            counter,
            fault,
            while_connected,
        })?;
        let mut words = vec![format!("counter {shown}")];
        words.extend(set.map(|value| format!("set {value}")));
        words.extend(rate.map(|rate| format!("rate {rate}")));
        words.extend(clear.then(|| "clear".to_owned()));
        Ok(daemon.report_fault(name, port, words.join(" "))?)
    }
}

fn counter(text: &str) -> Result<Counter> {
    Counter::named(text).with_context(|| {
        let files: Vec<_> = Counter::ALL.iter().filter_map(|it| it.file()).collect();
        format!("write a name that perfquery prints, or one of {}", files.join(", "))
    })
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Rate {
    count: u64,
    unit: (&'static str, u64),
}

impl Rate {
    fn parse(text: &str) -> Result<Self> {
        let rate = text.split_once('/').and_then(|(count, unit)| {
            let count = count.parse().ok().filter(|count| *count <= MAX_RATE)?;
            let unit = UNITS.into_iter().find(|it| it.0.eq_ignore_ascii_case(unit))?;
            Some(Self { count, unit })
        });
        rate.with_context(|| {
            format!("write N/s, N/min or N/h, with a whole number up to {MAX_RATE}")
        })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.count, self.unit.0)
    }
}
