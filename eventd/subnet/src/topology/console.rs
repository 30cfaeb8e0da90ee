//! The commands of ibsim's console that inject faults: `Error` and `PerformanceSet`.

use uhca_control::fabric::{NodeFault, PortLoss};
use uhca_control::port_counters::{Counter, CounterFault};
use uhca_pages::faults::PacketFaults;

use super::text::excerpt;

type Result<T> = std::result::Result<T, String>;

const ERROR: &str = "write `Error \"NODE\"[PORT] PERCENT [ATTRIBUTE]`";
const PERFORMANCE_SET: &str = "write `PerformanceSet \"NODE\"[PORT] ATTRIBUTE.FIELD=VALUE`";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Action {
    Error(Option<PortLoss>),
    PerformanceSet(Counter, u64),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Command {
    /// In a topology this may be an alias, which names the port as well.
    pub node: String,
    pub port: Option<u8>,
    action: Action,
}

impl Command {
    pub fn parse(line: &str) -> Result<Self> {
        let (name, rest) = first_word(line);
        let (usage, read): (_, fn(&str) -> Result<Action>) = match &*name.to_ascii_lowercase() {
            "error" => (ERROR, error),
            "performanceset" => (PERFORMANCE_SET, performance_set),
            _ => return Err("of ibsim's commands only Error and PerformanceSet are run".into()),
        };
        let (node, port, rest) = target(rest).ok_or(usage)?;
        let port = port.map(|port| number(port, "the port", 254)).transpose()?;
        if rest.is_empty() {
            return Err(usage.into());
        }
        Ok(Self { node: node.into(), port: port.map(|it| it as u8), action: read(rest)? })
    }

    pub fn fault(&self) -> Result<NodeFault> {
        Ok(match self.action {
            Action::Error(loss) => NodeFault::PortLoss { port: self.port, loss },
            Action::PerformanceSet(counter, value) => NodeFault::Counter {
                port: self.port.ok_or(PERFORMANCE_SET)?,
                counter,
                fault: Some(CounterFault { start: Some(value), per_hour: 0 }),
            },
        })
    }
}

fn first_word(text: &str) -> (&str, &str) {
    let text = text.trim();
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim()))
}

/// Gives the node, the port and the rest. A shell may have taken the quotation marks away.
fn target(text: &str) -> Option<(&str, Option<&str>, &str)> {
    let (node, rest) = match text.strip_prefix('"') {
        Some(quoted) => quoted.split_once('"')?,
        None => text.split_at(text.find(|c: char| c == '[' || c.is_whitespace())?),
    };
    let Some(bracketed) = rest.strip_prefix('[') else { return Some((node, None, rest.trim())) };
    let (port, rest) = bracketed.split_once(']')?;
    Some((node, Some(port), rest.trim()))
}

/// Reads a number as C does, where a leading 0 means octal.
fn number(text: &str, what: &str, most: u64) -> Result<u64> {
    let text = text.trim();
    let value = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => u64::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }),
    };
    (value.ok().filter(|value| *value <= most)).ok_or_else(|| {
        format!("{what} must be a number from 0 to {most}, and not {}", excerpt(text))
    })
}

fn without_comment(text: &str) -> &str {
    text.split_once('#').map_or(text, |it| it.0)
}

fn error(text: &str) -> Result<Action> {
    let (rate, attribute) = first_word(without_comment(text));
    let chance = number(rate, "the error rate", 100)? as u32 * (PacketFaults::CERTAIN / 100);
    let attribute = match attribute {
        "" => None,
        text => Some(number(text, "the attribute", 0xffff)? as u16).filter(|id| *id != 0),
    };
    let data = if attribute.is_none() { chance } else { 0 };
    Ok(Action::Error((chance != 0).then_some(PortLoss { data, mads: chance, attribute, seed: 0 })))
}

/// As in ibsim, a value that is too large for its field becomes the largest that fits.
fn performance_set(text: &str) -> Result<Action> {
    let (name, value) = without_comment(text).split_once('=').ok_or(PERFORMANCE_SET)?;
    let (attribute, field) = name.trim().split_once('.').ok_or(PERFORMANCE_SET)?;
    let unknown = || {
        format!(
            "{} is no counter of PortCounters, PortCountersExtended, PortRcvErrorDetails or \
             PortXmitDiscardDetails",
            excerpt(name.trim())
        )
    };
    let counter = Counter::named(field).ok_or_else(unknown)?;
    let most = if attribute.eq_ignore_ascii_case(counter.attribute()) {
        counter.limit()
    } else if attribute.eq_ignore_ascii_case("PortCounters") && counter <= Counter::RcvPackets {
        u32::MAX.into()
    } else {
        return Err(unknown());
    };
    Ok(Action::PerformanceSet(counter, number(value, "the value", u64::MAX)?.min(most)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commands_mean_what_they_do_in_ibsim() {
        let loss = |data, attribute| Some(PortLoss { data, mads: 80_000, attribute, seed: 0 });
        for (line, node, port, action) in [
            ("Error \"a b\"[2] 8", "a b", Some(2), Action::Error(loss(80_000, None))),
            ("error a 010 0x15 # why", "a", None, Action::Error(loss(0, Some(21)))),
            ("ERROR a[0] 0", "a", Some(0), Action::Error(None)),
            (
                "PerformanceSet \"a\"[1] portcounters.LinkDownedCounter = 999",
                "a",
                Some(1),
                Action::PerformanceSet(Counter::LinkDowned, 255),
            ),
            (
                "PerformanceSet a[1] PortCounters.PortRcvData=0x100000000",
                "a",
                Some(1),
                Action::PerformanceSet(Counter::RcvData, 0xffff_ffff),
            ),
        ] {
            assert_eq!(Command::parse(line), Ok(Command { node: node.into(), port, action }));
        }
    }

    #[test]
    fn an_error_names_its_cause() {
        for (line, cause) in [
            ("Error \"a\"[1]", "write `Error"),
            ("Error \"a 5", "write `Error"),
            ("Error a 101", "the error rate must be"),
            ("Error a[x] 1", "the port must be"),
            ("PerformanceSet a PortCounters.VL15Dropped=1", "write `PerformanceSet"),
            ("PerformanceSet a[1] PortCountersExtended.VL15Dropped=1", "is no counter"),
        ] {
            let error = Command::parse(line).and_then(|it| it.fault()).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
