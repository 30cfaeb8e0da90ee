//! Link widths and speeds, as text and as PortInfo's masks.

use std::fmt;
use std::str::FromStr;

use uhca_control::fabric::{Speed, Width};

use super::text::excerpt;

/// Narrowest first.
const WIDTHS: [(Width, &str); 5] =
    [(Width::X1, "1"), (Width::X2, "2"), (Width::X4, "4"), (Width::X8, "8"), (Width::X12, "12")];
const SPEEDS: [(Speed, &str); 9] = [
    (Speed::Sdr, "SDR"),
    (Speed::Ddr, "DDR"),
    (Speed::Qdr, "QDR"),
    (Speed::Fdr10, "FDR10"),
    (Speed::Fdr, "FDR"),
    (Speed::Edr, "EDR"),
    (Speed::Hdr, "HDR"),
    (Speed::Ndr, "NDR"),
    (Speed::Xdr, "XDR"),
];

/// Written as in `4xEDR`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rate(pub Width, pub Speed);

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}x{}", name(&WIDTHS, self.0), name(&SPEEDS, self.1))
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match Limits::of_text(text)? {
            Limits { width: Some(width), speed: Some(speed) } => Ok(Self(width, speed)),
            _ => Err(no_rate(text)),
        }
    }
}

/// What a file says of a link's rate.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Limits {
    pub width: Option<Width>,
    pub speed: Option<Speed>,
}

impl Limits {
    /// ibnetdiscover writes `??` for a width that it does not know, and `???` for such a speed.
    pub fn of_text(text: &str) -> Result<Self, String> {
        let parts = text.split_once(['x', 'X']).filter(|_| !text.starts_with("??"));
        let (width, speed) =
            parts.or(text.strip_prefix("??").map(|speed| ("?", speed))).unwrap_or((text, ""));
        let limits = named(&WIDTHS, width).zip(named(&SPEEDS, speed));
        limits.map(|(width, speed)| Self { width, speed }).ok_or_else(|| no_rate(text))
    }

    pub fn or(self, other: Self) -> Self {
        Self { width: self.width.or(other.width), speed: self.speed.or(other.speed) }
    }

    /// A link trains to what both ends can do. The default is ibsim's.
    pub fn agree(self, other: Self) -> Rate {
        let widths = [self.width, other.width];
        let width = WIDTHS.into_iter().map(|it| it.0).find(|&it| widths.contains(&Some(it)));
        let speed = self.speed.into_iter().chain(other.speed).min();
        Rate(width.unwrap_or(Width::X4), speed.unwrap_or(Speed::Sdr))
    }
}

/// One of PortInfo's masks of enabled modes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Mask {
    Width,
    Speed,
    ExtendedSpeed,
}

/// The best mode of each mask that was given.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Masks {
    plain: Limits,
    /// `Some(None)` turns the extended speeds off.
    extended: Option<Option<Speed>>,
}

impl Masks {
    pub fn set(&mut self, mask: Mask, bits: u64) -> Result<(), String> {
        let (what, range) = match mask {
            Mask::Width => ("width", 1..=31),
            Mask::Speed => ("speed", 0..=7),
            Mask::ExtendedSpeed => ("extended speed", 0..=15),
        };
        if !range.contains(&bits) {
            let (least, most) = range.into_inner();
            return Err(format!("the {what} is a mask from {least} to {most}, and not {bits}"));
        }
        let best = |first: usize| bits.checked_ilog2().map(|bit| SPEEDS[first + bit as usize].0);
        match mask {
            Mask::Width => {
                self.plain.width = WIDTHS.iter().map(|it| it.0).rfind(|&it| bits & it as u64 != 0);
            }
            // ibnetdiscover -f may print 0 beside an extended speed.
            Mask::Speed => self.plain.speed = best(0).or(Some(Speed::Qdr)),
            Mask::ExtendedSpeed => self.extended = Some(best(4)),
        }
        Ok(())
    }

    pub fn over(self, defaults: Self) -> Limits {
        let speed = self.extended.or(defaults.extended).flatten();
        Limits { width: None, speed }.or(self.plain).or(defaults.plain)
    }
}

fn name<T: PartialEq>(table: &[(T, &'static str)], value: T) -> &'static str {
    table.iter().find(|it| it.0 == value).map_or("?", |it| it.1)
}

fn named<T: Copy>(table: &[(T, &str)], text: &str) -> Option<Option<T>> {
    let value = table.iter().find(|it| it.1.eq_ignore_ascii_case(text)).map(|it| it.0);
    (value.is_some() || text.starts_with('?')).then_some(value)
}

fn no_rate(text: &str) -> String {
    format!(
        "{} is no link rate: give 1x, 2x, 4x, 8x or 12x, and then one of {}",
        excerpt(text),
        SPEEDS.map(|it| it.1).join(", ")
    )
}
