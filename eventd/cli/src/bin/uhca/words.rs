//! The words for ports, events and times that commands and scripts share.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use uhca_control::event::EventKind;
use uhca_pages::device::PortState;
use uhca_pages::faults::PacketFaults;
use uhca_pages::speed::LinkSpeed;

/// Keeps deadlines far from overflow, and milliseconds within 32 bits.
const LONGEST: Duration = Duration::from_secs(24 * 60 * 60);

const EVENTS: [EventKind; 8] = [
    EventKind::PortErr,
    EventKind::PortActive,
    EventKind::GidChange,
    EventKind::LidChange,
    EventKind::PkeyChange,
    EventKind::SmChange,
    EventKind::ClientReregister,
    EventKind::DeviceFatal,
];

/// The units of a rate, as `tc` writes them, each in kbit/s.
const RATE_UNITS: [(&str, u32); 4] =
    [("tbit", 1_000_000_000), ("gbit", 1_000_000), ("mbit", 1000), ("kbit", 1)];

/// `NAME/PORT`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortName {
    pub device: String,
    pub number: u8,
}

impl PortName {
    pub fn parse(text: &str) -> Result<Self> {
        let (device, Some(number)) = device_or_port(text)? else {
            bail!("{text:?} names no port; write NAME/PORT, such as uhca0/1");
        };
        Ok(Self { device: device.to_owned(), number })
    }
}

impl fmt::Display for PortName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.device.escape_debug(), self.number)
    }
}

/// `NAME[/PORT]`.
pub fn device_or_port(text: &str) -> Result<(&str, Option<u8>)> {
    let Some((name, port)) = text.split_once('/') else { return Ok((text, None)) };
    let port = port.parse().ok().with_context(|| {
        format!("{port:?} is not a port number; write NAME/PORT, such as uhca0/1")
    })?;
    Ok((name, Some(port)))
}

/// The name in `enum ibv_event_type`, without `IBV_EVENT_`.
pub fn event_name(kind: EventKind) -> &'static str {
    match kind {
        EventKind::DeviceFatal => "DEVICE_FATAL",
        EventKind::PortActive => "PORT_ACTIVE",
        EventKind::PortErr => "PORT_ERR",
        EventKind::LidChange => "LID_CHANGE",
        EventKind::PkeyChange => "PKEY_CHANGE",
        EventKind::SmChange => "SM_CHANGE",
        EventKind::ClientReregister => "CLIENT_REREGISTER",
        EventKind::GidChange => "GID_CHANGE",
        EventKind::DeviceSpeedChange => "DEVICE_SPEED_CHANGE",
    }
}

/// The name in `enum ibv_port_state`.
pub fn state_name(state: u8) -> &'static str {
    match state {
        PortState::DOWN => "DOWN",
        2 => "INIT",
        3 => "ARMED",
        PortState::ACTIVE => "ACTIVE",
        5 => "ACTIVE_DEFER",
        _ => "UNKNOWN",
    }
}

/// The name of PortInfo's PortPhysicalState.
pub fn physical_state_name(state: u8) -> &'static str {
    match state {
        1 => "SLEEP",
        PortState::POLLING => "POLLING",
        PortState::DISABLED => "DISABLED",
        4 => "TRAINING",
        PortState::LINK_UP => "LINK_UP",
        6 => "LINK_ERROR_RECOVERY",
        7 => "PHY_TEST",
        _ => "UNKNOWN",
    }
}

pub fn event(text: &str) -> Result<EventKind> {
    let name = text.to_ascii_uppercase().replace('-', "_");
    let name = name.strip_prefix("IBV_EVENT_").unwrap_or(&name);
    EVENTS.into_iter().find(|&kind| event_name(kind) == name).with_context(|| {
        let all = EVENTS.map(event_name).join(", ").to_ascii_lowercase().replace('_', "-");
        format!("{text:?} is not a port or device event; write one of {all}")
    })
}

pub fn duration(text: &str) -> Result<Duration> {
    // To humantime "M" is a month; a time in capitals means the same as in small letters here.
    let time = humantime::parse_duration(&text.to_ascii_lowercase()).ok().with_context(|| {
        format!("{text:?} is not a duration; write a number and its unit, such as 250ms or 1.5s")
    })?;
    ensure!(time <= LONGEST, "{text:?} is too long; the limit is 24h");
    Ok(time)
}

pub fn count(text: &str) -> Result<u32> {
    (text.parse().ok().filter(|&count| count > 0))
        .with_context(|| format!("{text:?} is not a count; write a whole number from 1"))
}

/// A percentage, in parts of [`PacketFaults::CERTAIN`].
pub fn chance(text: &str) -> Result<u32> {
    // Without the sign, 0.1 could be a tenth or a thousandth.
    let number = text.strip_suffix('%').or((text == "0").then_some(text));
    let percent = number.and_then(|number| number.parse::<f64>().ok());
    let percent = percent.filter(|it| (0.0..=100.0).contains(it)).with_context(|| {
        format!("{text:?} is not a chance; write 0% to 100%, such as 5% or 0.1%")
    })?;
    ensure!(percent == 0.0 || percent >= 0.0001, "{text:?} is too small; the least is 0.0001%");
    Ok((percent / 100.0 * f64::from(PacketFaults::CERTAIN)).round() as u32)
}

/// The inverse of [`chance`].
pub fn percent(chance: u32) -> f64 {
    f64::from(chance) / f64::from(PacketFaults::CERTAIN / 100)
}

/// The delay of a packet, in microseconds.
pub fn delay(text: &str) -> Result<u32> {
    let time = duration(text)?;
    let most = PacketFaults::LONGEST_DELAY;
    ensure!(time <= most, "{text:?} is too long for a delay; the limit is {most:?}");
    Ok(time.as_nanos().div_ceil(1000).try_into()?)
}

fn kbit(text: &str) -> Option<u32> {
    let text = text.to_ascii_lowercase();
    let (number, unit) = RATE_UNITS.iter().find_map(|it| Some((text.strip_suffix(it.0)?, it.1)))?;
    // The cast saturates, and gives 0 for what is negative or no number.
    Some((number.parse::<f64>().ok()? * f64::from(unit)).round() as u32)
}

/// The limit on a port's rate, in kbit/s.
pub fn rate(text: &str) -> Result<u32> {
    kbit(text).filter(|it| PacketFaults::RATES_KBIT.contains(it)).with_context(|| {
        format!("{text:?} is not a rate; write 100kbit to 1tbit, such as 100mbit or 2.5gbit")
    })
}

/// The inverse of [`rate`].
pub fn rate_name(kbit: u32) -> String {
    let (name, unit) = RATE_UNITS.into_iter().find(|it| kbit >= it.1).unwrap_or(("kbit", 1));
    format!("{}{name}", f64::from(kbit) / f64::from(unit))
}

pub fn speed(text: &str) -> Result<LinkSpeed> {
    let mbit = kbit(text).filter(|it| it.is_multiple_of(1000)).map(|it| it / 1000);
    let speed = LinkSpeed::named(text).or(mbit.map(LinkSpeed::of_mbit));
    speed.filter(|it| it.is_in_range()).with_context(|| {
        format!(
            "{text:?} is not a speed; write 100mbit to 1.2tbit in steps of 100mbit, such as 25gbit, \
             or lanes from 1xSDR to 12xNDR"
        )
    })
}

pub fn seed(text: &str) -> Result<u64> {
    text.parse().ok().with_context(|| {
        format!("{text:?} is not a seed; write a whole number from 0 to {}", u64::MAX)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_has_many_spellings() {
        for text in ["port-err", "PORT_ERR", "IBV_EVENT_PORT_ERR", "ibv-event-Port_err"] {
            assert_eq!(event(text).unwrap(), EventKind::PortErr);
        }
        assert!(event("qp-fatal").unwrap_err().to_string().contains("client-reregister"));
    }

    #[test]
    fn a_chance_is_a_percentage() {
        for (text, parts) in [("0", 0), ("0.0001%", 1), ("0.07%", 700), ("100%", 1_000_000)] {
            assert_eq!(chance(text).unwrap(), parts);
            assert_eq!(percent(parts).to_string(), text.trim_end_matches('%'));
        }
        for text in ["0.1", "%", "", "-1%", "100.1%", "1,5%", "nan%", "inf%", "0.00001%", "5%%"] {
            assert!(chance(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_rate_and_a_speed_have_a_unit_and_a_range() {
        for (text, kbit) in [("100kbit", 100), ("2.5gbit", 2_500_000), ("1tbit", 1_000_000_000)] {
            assert_eq!((rate(text).unwrap(), rate_name(kbit).as_str()), (kbit, text));
        }
        for text in ["100", "mbit", "99kbit", "0mbit", "-1gbit", "nangbit", "infgbit", "9tbit"] {
            assert!(rate(text).is_err() && speed(text).is_err(), "{text}");
        }
        assert_eq!(speed("100GBit").unwrap(), speed("4Xedr").unwrap());
        assert!(speed("150mbit").is_err() && speed("3xEDR").is_err());
    }

    #[test]
    fn a_duration_needs_a_unit_unless_it_is_zero() {
        for (text, micros) in [("0", 0), ("7us", 7), ("2MS", 2000), ("1.5s", 1_500_000)] {
            assert_eq!(duration(text).unwrap(), Duration::from_micros(micros));
        }
        for text in ["5", "", "-1s", "1,5s", "25h", "99999999999999999999s"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
