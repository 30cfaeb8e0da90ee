//! From the bytes of a configuration file to checked values.

use std::ops::Range;
use std::time::Duration;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use toml::{Spanned, Value};
use uhca_control::driver::DriverSpec;
use uhca_control::gid_order::GidOrder;
use uhca_link::watchdog::DEFAULT_INTERVAL;

use crate::devices::identity;
use crate::devices::{MAX_DEVICES, MAX_PORTS};
use crate::hardware;

const VERSION: i64 = 1;
const MAX_POLL_INTERVAL_MS: u64 = 60_000;
const MAX_HOLD_DOWN_MS: u64 = 3_600_000;

#[derive(Debug, PartialEq, Eq)]
pub struct Config {
    pub poll_interval: Option<Duration>,
    pub udp_port: Option<u16>,
    pub admin_group: Option<String>,
    /// Names of the kernel's devices, each with its line.
    pub adopt: Vec<(String, usize)>,
    pub devices: Vec<DeviceConfig>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceConfig {
    pub name: String,
    /// The name stands on this line.
    pub line: usize,
    pub netdevs: Vec<String>,
    pub gid_order: GidOrder,
    /// Each netdev has one hold-down time.
    pub hold_downs: Vec<Duration>,
    /// A device has either this or netdevs.
    pub driver: Option<DriverSpec>,
}

impl DeviceConfig {
    /// Whether one can become the other without being made anew.
    pub fn is_same_device(&self, other: &Self) -> bool {
        self.name == other.name
            && self.netdevs == other.netdevs
            && self.gid_order == other.gid_order
    }
}

#[derive(Debug)]
pub struct ConfigError {
    pub line: usize,
    pub reason: String,
}

type Result<T> = std::result::Result<T, ConfigError>;

/// The version is read first and alone, so that a later version's keys are not reported as unknown ones.
#[derive(Deserialize)]
struct Header {
    version: Option<Spanned<Value>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "version")]
    _version: IgnoredAny,
    poll_interval_ms: Option<Spanned<Value>>,
    udp_port: Option<Spanned<Value>>,
    admin_group: Option<Spanned<Value>>,
    #[serde(default)]
    adopt: Vec<Spanned<String>>,
    #[serde(default)]
    device: Vec<DeviceTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[device]] table")]
struct DeviceTable {
    name: Spanned<String>,
    netdevs: Option<Spanned<Vec<Spanned<String>>>>,
    gid_order: Option<Spanned<String>>,
    hold_down_ms: Option<Spanned<Value>>,
    driver: Option<Spanned<String>>,
    options: Option<Spanned<toml::Table>>,
}

pub fn parse(bytes: &[u8]) -> Result<Config> {
    let text = str::from_utf8(bytes).map_err(|error| ConfigError {
        line: line_at(bytes, error.valid_up_to()),
        reason: "this is not UTF-8 text; save the file as UTF-8".to_owned(),
    })?;
    Text(text.trim_start_matches('\u{feff}')).config()
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

/// Applies the kernel's rule. A port would wait for ever for a name that breaks it.
fn is_netdev_name(name: &str) -> bool {
    (1..libc::IFNAMSIZ).contains(&name.len())
        && !matches!(name, "." | "..")
        && !name.contains(['/', ':', '\0', ' ', '\t', '\n', '\x0b', '\x0c', '\r'])
}

struct Text<'a>(&'a str);

impl Text<'_> {
    fn config(&self) -> Result<Config> {
        self.check_version()?;
        let document: Document = self.deserialize()?;
        let poll_interval = match document.poll_interval_ms {
            Some(it) => {
                self.millis("poll_interval_ms", it.get_ref(), it.span(), MAX_POLL_INTERVAL_MS)?
            }
            None => DEFAULT_INTERVAL,
        };
        let udp_port = document.udp_port.map(|it| self.udp_port(&it)).transpose()?;
        let admin_group = document.admin_group.map(|it| self.group(&it)).transpose()?;
        let mut devices = Vec::new();
        for table in document.device {
            devices.push(self.device(table, &devices)?);
        }
        let poll_interval = Some(poll_interval).filter(|it| !it.is_zero());
        let adopt = self.adopt(document.adopt, &devices)?;
        Ok(Config { poll_interval, udp_port, admin_group, adopt, devices })
    }

    fn adopt(
        &self,
        list: Vec<Spanned<String>>,
        own: &[DeviceConfig],
    ) -> Result<Vec<(String, usize)>> {
        let mut names: Vec<(String, usize)> = Vec::new();
        for item in list {
            let span = item.span();
            let name = item.into_inner();
            let reason = if let Err(refusal) = identity::check_kernel_name(&name) {
                refusal.into_reason()
            } else if let Some(DeviceConfig { line, .. }) = own.iter().find(|it| it.name == name) {
                format!("{name} is the device on line {line}; only the kernel's can be adopted")
            } else if names.iter().any(|it| it.0 == name) {
                format!("the device {name:?} is named twice")
            } else if names.len() == MAX_DEVICES {
                format!("a daemon adopts at most {MAX_DEVICES} devices")
            } else {
                names.push((name, line_at(self.0.as_bytes(), span.start)));
                continue;
            };
            return Err(self.mistake(span, reason));
        }
        Ok(names)
    }

    fn udp_port(&self, value: &Spanned<Value>) -> Result<u16> {
        let number = value.get_ref().as_integer().and_then(|number| u16::try_from(number).ok());
        number.filter(|&port| port != 0).ok_or_else(|| {
            let reason =
                format!("udp_port must be a whole number from 1 to 65535, not {}", value.get_ref());
            self.mistake(value.span(), reason)
        })
    }

    fn group(&self, value: &Spanned<Value>) -> Result<String> {
        let is_name = |name: &&str| {
            !name.trim().is_empty() && !name.contains(|c: char| c == ':' || c.is_control())
        };
        value.get_ref().as_str().filter(is_name).map(str::to_owned).ok_or_else(|| {
            let reason =
                format!("admin_group must be a group's name in quotes, not {}", value.get_ref());
            self.mistake(value.span(), reason)
        })
    }

    fn check_version(&self) -> Result<()> {
        let Header { version: Some(version) } = self.deserialize()? else {
            let reason =
                format!("the version is missing; begin the file with `version = {VERSION}`");
            return Err(self.mistake(0..0, reason));
        };
        let reason = match version.get_ref().as_integer() {
            Some(VERSION) => return Ok(()),
            Some(later) if later > VERSION => {
                format!("version {later} needs a later release of uhca; this one reads {VERSION}")
            }
            _ => {
                format!("not a known version; write `version = {VERSION}`, without quotes")
            }
        };
        Err(self.mistake(version.span(), reason))
    }

    fn device(&self, table: DeviceTable, earlier: &[DeviceConfig]) -> Result<DeviceConfig> {
        let span = table.name.span();
        let name = table.name.into_inner();
        identity::check_name(&name).map_err(|it| self.mistake(span.clone(), it.into_reason()))?;
        if let Some(DeviceConfig { line, .. }) = earlier.iter().find(|it| it.name == name) {
            return Err(
                self.mistake(span, format!("the name {name:?} is already used on line {line}"))
            );
        }
        if earlier.len() == MAX_DEVICES {
            return Err(self.mistake(span, format!("a daemon holds at most {MAX_DEVICES} devices")));
        }
        let line = line_at(self.0.as_bytes(), span.start);
        let gid_order = match table.gid_order {
            Some(order) if table.driver.is_some() => {
                let reason = format!("{name} has a driver, and only `netdevs` have a `gid_order`");
                return Err(self.mistake(order.span(), reason));
            }
            Some(order) => {
                order.get_ref().parse().map_err(|why| self.mistake(order.span(), why))?
            }
            None => GidOrder::default(),
        };
        let reason = match (table.netdevs, table.driver, table.options, table.hold_down_ms) {
            (Some(netdevs), None, None, hold_down) => {
                let netdevs = self.netdevs(netdevs)?;
                let hold_downs = match hold_down {
                    Some(value) => self.hold_downs(&value, netdevs.len())?,
                    None => vec![Duration::ZERO; netdevs.len()],
                };
                return Ok(DeviceConfig {
                    name,
                    line,
                    netdevs,
                    gid_order,
                    hold_downs,
                    driver: None,
                });
            }
            (None, Some(driver), options, None) => {
                let driver = Some(self.driver(driver, options)?);
                let (netdevs, hold_downs) = Default::default();
                return Ok(DeviceConfig { name, line, netdevs, gid_order, hold_downs, driver });
            }
            (None, None, ..) => "has no ports; give it `netdevs`, or a `driver`",
            (Some(_), Some(_), ..) => "has both `netdevs` and a `driver`; keep one",
            (Some(_), None, ..) => "has `options`, which need a `driver` in place of `netdevs`",
            (None, Some(_), ..) => "has a driver, so set its hold-down time with `uhca link set`",
        };
        Err(self.mistake(span, format!("{name} {reason}")))
    }

    /// A list gives its key once for each item.
    fn driver(
        &self,
        driver: Spanned<String>,
        table: Option<Spanned<toml::Table>>,
    ) -> Result<DriverSpec> {
        let check = |spec: &DriverSpec, span| {
            hardware::check_spec(spec).map(drop).map_err(|it| self.mistake(span, it.into_reason()))
        };
        let mut spec = DriverSpec { driver: driver.get_ref().clone(), options: Vec::new() };
        check(&spec, driver.span())?;
        let Some(table) = table else { return Ok(spec) };
        for (key, value) in table.get_ref() {
            for item in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
                let text = match item {
                    Value::String(text) => text.clone(),
                    Value::Integer(_) | Value::Boolean(_) => item.to_string(),
                    _ => {
                        let reason = format!(
                            "the option {key:?} must be text, a whole number, true or false, \
                             or a list of those"
                        );
                        return Err(self.mistake(table.span(), reason));
                    }
                };
                spec.options.push((key.clone(), text));
            }
        }
        check(&spec, table.span()).map(|()| spec)
    }

    fn netdevs(&self, list: Spanned<Vec<Spanned<String>>>) -> Result<Vec<String>> {
        if !(1..=MAX_PORTS).contains(&list.get_ref().len()) {
            let reason = format!("a device has 1 to {MAX_PORTS} ports, one for each netdev");
            return Err(self.mistake(list.span(), reason));
        }
        let mut netdevs = Vec::new();
        for item in list.into_inner() {
            let span = item.span();
            let name = item.into_inner();
            let reason = if !is_netdev_name(&name) {
                format!(
                    "{name:?} is not a netdev's name: 1 to 15 bytes, without '/', ':' or blanks"
                )
            } else if name != "lo" && netdevs.contains(&name) {
                format!("the netdev {name:?} is named twice; only lo may serve several ports")
            } else {
                netdevs.push(name);
                continue;
            };
            return Err(self.mistake(span, reason));
        }
        Ok(netdevs)
    }

    fn hold_downs(&self, value: &Spanned<Value>, ports: usize) -> Result<Vec<Duration>> {
        let millis = |item| self.millis("hold_down_ms", item, value.span(), MAX_HOLD_DOWN_MS);
        match value.get_ref() {
            Value::Array(items) if items.len() == ports => items.iter().map(millis).collect(),
            Value::Array(items) => {
                let reason = format!(
                    "hold_down_ms lists {} and netdevs {ports}; give one time for each port, \
                     or a plain number for all",
                    items.len()
                );
                Err(self.mistake(value.span(), reason))
            }
            one => Ok(vec![millis(one)?; ports]),
        }
    }

    fn millis(&self, key: &str, value: &Value, span: Range<usize>, max: u64) -> Result<Duration> {
        let number = value.as_integer().and_then(|number| u64::try_from(number).ok());
        number.filter(|&number| number <= max).map(Duration::from_millis).ok_or_else(|| {
            self.mistake(span, format!("{key} must be a whole number from 0 to {max}, not {value}"))
        })
    }

    fn deserialize<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(self.0).map_err(|error| {
            // serde's words for TOML's things would not tell anyone what to write.
            let reason = match error.message().trim_end() {
                "invalid type: map, expected a sequence" => {
                    "expected a list; a device begins with [[device]], in double brackets"
                        .to_owned()
                }
                other => other.replace("expected a sequence", "expected a list in [brackets]"),
            };
            self.mistake(error.span().unwrap_or_default(), reason)
        })
    }

    fn mistake(&self, span: Range<usize>, reason: String) -> ConfigError {
        ConfigError { line: line_at(self.0.as_bytes(), span.start), reason }
    }
}

#[cfg(test)]
mod tests;
