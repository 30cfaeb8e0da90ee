//! What one line says.
//!
//! ibsim picks numbers and quoted names out of a line, and passes over all else. What it would pass
//! over is a warning here.

use uhca_control::fabric::NodeKind;

use super::rate::{Limits, Mask, Masks};
use super::text::excerpt;
use super::{MAX_NODE_PORTS, UNICAST_LIDS};

type Result<T> = std::result::Result<T, String>;

pub enum Statement<'a> {
    /// A blank line, a comment or a heading.
    Nothing,
    Header(Header<'a>),
    Port(PortLine<'a>),
    Guid {
        kind: NodeKind,
        value: u64,
        is_relative: bool,
        port: Option<u64>,
    },
    SystemGuid(u64),
    Vendor(u32),
    Device(u16),
    Default(Mask, u64),
    Module(&'a str),
    Include(&'a str),
    /// This is a command of ibsim's console.
    Do(&'a str),
    /// The line is ignored for this reason.
    Ignored(String),
}

pub struct Header<'a> {
    pub kind: NodeKind,
    pub ports: u8,
    pub id: &'a str,
    pub description: &'a str,
    pub details: Details,
}

pub struct PortLine<'a> {
    /// In an alias, `name` is a name for this port, and not the far end.
    pub is_alias: bool,
    pub number: u8,
    pub guid: Option<u64>,
    pub name: &'a str,
    pub far_number: Option<u8>,
    pub far_guid: Option<u64>,
    pub details: Details,
}

/// What the words around a description say.
#[derive(Default)]
pub struct Details {
    pub lid: u16,
    pub lmc: u8,
    pub is_enhanced: bool,
    pub rate: Limits,
    pub masks: Masks,
}

const NO_LINE: &str = "it is no line of a topology";
/// ibsim takes any line that starts with one of these for a header.
const HEADERS: [(&str, NodeKind); 4] = [
    ("Switch", NodeKind::Switch),
    ("Hca", NodeKind::Hca),
    ("Ca", NodeKind::Hca),
    ("Rt", NodeKind::Router),
];

/// `text` has no space around it.
pub fn line<'a>(text: &'a str, warnings: &mut Vec<String>) -> Result<Statement<'a>> {
    let mut rest = Cursor(text);
    if text.is_empty() || text.starts_with('#') {
        return Ok(Statement::Nothing);
    } else if is_port_line(text) {
        return port(rest, warnings).map(Statement::Port);
    }
    let word = rest.take(|c| c.is_ascii_alphabetic() || c == '-');
    let has_name = text.contains('"');
    let has_value = text.contains('=');
    if let Some(&(_, kind)) = HEADERS.iter().find(|(it, _)| it.eq_ignore_ascii_case(word))
        && (has_name || HEADERS.iter().any(|(it, _)| *it == word))
    {
        return header(kind, rest, warnings);
    }
    let keyword = word.to_ascii_lowercase();
    let line = match keyword.as_str() {
        "chassis" | "non-chassis" | "hostname" | "pdebug" => return Ok(Statement::Nothing),
        "do" => return Ok(Statement::Do(rest.0)),
        "switchguid" | "switchguids" => guid(NodeKind::Switch, &mut rest),
        "caguid" | "caguids" | "hcaguid" | "hcaguids" => guid(NodeKind::Hca, &mut rest),
        "rtguid" | "rtguids" => guid(NodeKind::Router, &mut rest),
        "sysimgguid" => rest.assigned(&keyword, u64::MAX).map(Statement::SystemGuid),
        "vendid" => rest.assigned(&keyword, 0xff_ffff).map(|id| Statement::Vendor(id as u32)),
        "devid" => rest.assigned(&keyword, 0xffff).map(|id| Statement::Device(id as u16)),
        _ if word != keyword && !has_name && !has_value => Err(NO_LINE.into()),
        "width" => Ok(Statement::Default(Mask::Width, rest.assigned(&keyword, u64::MAX)?)),
        "speed" => Ok(Statement::Default(Mask::Speed, rest.assigned(&keyword, u64::MAX)?)),
        "extspeed" => {
            Ok(Statement::Default(Mask::ExtendedSpeed, rest.assigned(&keyword, u64::MAX)?))
        }
        "module" => {
            rest.eat("=");
            Ok(Statement::Module(rest.quoted("the module's name", warnings)?))
        }
        "include" => Ok(Statement::Include(rest.quoted("the file's name", warnings)?)),
        _ => Err(NO_LINE.into()),
    };
    match line {
        Ok(line) => {
            rest.comment(warnings);
            Ok(line)
        }
        Err(why) => Ok(longer_header(text, warnings).unwrap_or(Statement::Ignored(why))),
    }
}

pub fn is_port_line(text: &str) -> bool {
    text.starts_with(['[', '@'])
}

/// Reads a header whose first word only starts as it should.
fn longer_header<'a>(text: &'a str, warnings: &mut Vec<String>) -> Option<Statement<'a>> {
    let (rest, kind) =
        HEADERS.iter().find_map(|(it, kind)| Some((text.strip_prefix(it)?, *kind)))?;
    let mut own = Vec::new();
    let header = header(kind, Cursor(rest), &mut own).ok()?;
    warnings.append(&mut own);
    Some(header)
}

fn pass_over(text: &str, warnings: &mut Vec<String>) {
    if !text.trim().is_empty() {
        warnings.push(format!("{} is ignored: it means nothing there", excerpt(text.trim())));
    }
}

fn guid(kind: NodeKind, rest: &mut Cursor) -> Result<Statement<'static>> {
    let is_relative = rest.eat("+");
    if !rest.eat("=") && !is_relative {
        return Err(rest.expected("`=`"));
    }
    let value = rest.number("the GUID", 0, u64::MAX)?;
    Ok(Statement::Guid { kind, value, is_relative, port: rest.port_guid() })
}

fn header<'a>(
    kind: NodeKind,
    mut rest: Cursor<'a>,
    warnings: &mut Vec<String>,
) -> Result<Statement<'a>> {
    pass_over(rest.take(|c| !c.is_ascii_digit() && c != '"'), warnings);
    let ports = rest.count("the number of ports")?;
    let id = rest.quoted("the node's id", warnings)?;
    if id.is_empty() || id.contains(['#', '@']) {
        return Err(format!("the id {id:?} must not be empty, or hold `#` or `@`"));
    }
    let comment = rest.comment(warnings);
    let (description, after) = match comment.strip_prefix('"') {
        // ibnetdiscover does not escape a quotation mark.
        Some(quoted) => quoted.rsplit_once('"').unwrap_or_else(|| {
            warnings.push("the description has no closing `\"`".into());
            (quoted, "")
        }),
        None => {
            let ends = [" enhanced port ", " base port ", " lid ", " lmc "];
            let end = ends.iter().filter_map(|end| comment.find(end)).min();
            comment.split_at(end.unwrap_or(comment.len()))
        }
    };
    let mut details = Details::default();
    details.read(after, true, warnings)?;
    Ok(Statement::Header(Header { kind, ports, id, description, details }))
}

fn port<'a>(mut rest: Cursor<'a>, warnings: &mut Vec<String>) -> Result<PortLine<'a>> {
    let is_alias = rest.eat("@");
    let number = rest.port_number()?.ok_or_else(|| rest.expected("`[`"))?;
    let guid = rest.port_guid();
    let name =
        rest.quoted(if is_alias { "the alias" } else { "the id of the far node" }, warnings)?;
    let far_number = rest.port_number()?;
    let far_guid = rest.port_guid();
    let (options, comment) = rest.0.split_once('#').unwrap_or((rest.0, ""));
    let is_option = |word: &str| word.contains('=') || is_rate(&word.to_ascii_lowercase());
    let stray: Vec<_> = options.split_whitespace().filter(|word| !is_option(word)).collect();
    pass_over(&stray.join(" "), warnings);
    // The far node's description separates this port's LID from that node's.
    let own = comment.split_once('"').map_or(comment, |it| it.0);
    let far = comment.rsplit_once('"').map_or("", |it| it.1);
    let mut details = Details::default();
    for (words, is_own) in [(options, false), (own, true), (far, false)] {
        details.read(words, is_own, warnings)?;
    }
    Ok(PortLine { is_alias, number, guid, name, far_number, far_guid, details })
}

impl Details {
    /// Words that mean nothing are a comment.
    fn read(
        &mut self,
        text: &str,
        mut has_own_lid: bool,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let text = text.to_ascii_lowercase();
        let mut words = text.split_whitespace().peekable();
        let is_number = |word: &&str| word.starts_with(|c: char| c.is_ascii_digit());
        while let Some(word) = words.next() {
            let outcome = match word.split_once('=').unwrap_or((word, "")) {
                ("enhanced", "") => {
                    self.is_enhanced = true;
                    Ok(())
                }
                ("lid", "") => {
                    let Some(value) = words.next_if(is_number) else { continue };
                    if std::mem::take(&mut has_own_lid) { self.set_lid(value) } else { Ok(()) }
                }
                ("lmc", "") => {
                    let Some(value) = words.next_if(is_number) else { continue };
                    number(value, "the LMC", 0, 7).map(|lmc| self.lmc = lmc as u8)
                }
                ("w", bits) if word != "w" => self.mask(Mask::Width, bits)?,
                ("s", bits) if word != "s" => self.mask(Mask::Speed, bits)?,
                ("e", bits) if word != "e" => self.mask(Mask::ExtendedSpeed, bits)?,
                _ if is_rate(word) => Limits::of_text(word).map(|rate| self.rate = rate),
                _ => Ok(()),
            };
            if let Err(why) = outcome {
                warnings.push(format!("{} is ignored: {why}", excerpt(word)));
            }
        }
        Ok(())
    }

    fn set_lid(&mut self, text: &str) -> Result<()> {
        // Some adapters report the permissive LID until they are given one.
        if number(text, "the LID", 0, u64::MAX)? != 0xffff {
            self.lid = number(text, "the LID", 0, UNICAST_LIDS as u64)? as u16;
        }
        Ok(())
    }

    /// A mask that is out of range is an error, as in ibsim. The inner error is only a warning.
    fn mask(&mut self, mask: Mask, bits: &str) -> Result<Result<()>> {
        // Behind a rate, the masks of ibnetdiscover -f only repeat it.
        if self.rate != Limits::default() {
            return Ok(Ok(()));
        }
        match number(bits, "the mask", 0, u64::MAX) {
            Ok(bits) => self.masks.set(mask, bits).map(Ok),
            Err(why) => Ok(Err(why)),
        }
    }
}

fn is_rate(word: &str) -> bool {
    let rest = word.trim_start_matches(|c: char| c.is_ascii_digit() || c == '?');
    let has_speed = rest.contains("dr") || rest.ends_with('?');
    rest.len() < word.len() && has_speed && (rest.starts_with('x') || word.starts_with("??"))
}

/// Decimal, or hexadecimal behind `0x`.
pub fn number(text: &str, what: &str, least: u64, most: u64) -> Result<u64> {
    let value = hex_digits(text).map_or_else(|| text.parse(), |it| u64::from_str_radix(it, 16));
    match value {
        Ok(value) if (least..=most).contains(&value) => Ok(value),
        Ok(_) => Err(format!("{what} must be from {least} to {most}, and not {}", excerpt(text))),
        Err(_) => Err(Cursor(text).expected(&format!("{what}, in decimal or behind 0x"))),
    }
}

fn hex_digits(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or(text.strip_prefix("0X"))
}

/// The rest of a line. Space before a token is skipped.
#[derive(Clone, Copy)]
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn eat(&mut self, token: &str) -> bool {
        self.0.trim_start().strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn take(&mut self, fits: impl Fn(char) -> bool) -> &'a str {
        let text = self.0.trim_start();
        let (taken, rest) = text.split_at(text.find(|c| !fits(c)).unwrap_or(text.len()));
        self.0 = rest;
        taken
    }

    fn expected(&self, what: &str) -> String {
        match self.0.trim() {
            "" => format!("expected {what}, but the line ends"),
            rest => format!("expected {what}, but found {}", excerpt(rest)),
        }
    }

    fn require(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    fn number(&mut self, what: &str, least: u64, most: u64) -> Result<u64> {
        match self.take(char::is_alphanumeric) {
            "" => Err(self.expected(what)),
            digits => number(digits, what, least, most),
        }
    }

    /// A port's number, or a number of ports. It ends with its digits.
    fn count(&mut self, what: &str) -> Result<u8> {
        let text = match hex_digits(self.0.trim_start()) {
            Some(_) => self.take(char::is_alphanumeric),
            None => self.take(|c| c.is_ascii_digit()),
        };
        if text.is_empty() {
            return Err(self.expected(what));
        }
        Ok(number(text, what, 1, MAX_NODE_PORTS.into())? as u8)
    }

    fn assigned(&mut self, name: &str, most: u64) -> Result<u64> {
        self.require("=")?;
        self.number(name, 0, most)
    }

    fn quoted(&mut self, what: &str, warnings: &mut Vec<String>) -> Result<&'a str> {
        if self.0.contains('"') {
            pass_over(self.take(|c| c != '"'), warnings);
        }
        if !self.eat("\"") {
            return Err(self.expected(&format!("{what} between two `\"`")));
        }
        let (inside, rest) = self.0.split_once('"').ok_or(format!("{what} has no closing `\"`"))?;
        self.0 = rest;
        Ok(inside)
    }

    /// `[N]`, and perhaps the number on the front of a chassis.
    fn port_number(&mut self) -> Result<Option<u8>> {
        if !self.eat("[") {
            return Ok(None);
        }
        let number = self.count("the port's number")?;
        self.eat("]");
        let mut ahead = *self;
        if ahead.eat("[") {
            ahead.take(char::is_alphabetic);
            if !ahead.take(|c| c.is_ascii_digit()).is_empty() && ahead.eat("]") {
                *self = ahead;
            }
        }
        Ok(Some(number))
    }

    /// `(HEX)`. Zero is no GUID.
    fn port_guid(&mut self) -> Option<u64> {
        let mut ahead = *self;
        ahead.require("(").ok()?;
        let text = ahead.take(char::is_alphanumeric);
        let guid = u64::from_str_radix(hex_digits(text).unwrap_or(text), 16).ok()?;
        ahead.require(")").ok()?;
        *self = ahead;
        (guid != 0).then_some(guid)
    }

    /// What follows `#`.
    fn comment(self, warnings: &mut Vec<String>) -> &'a str {
        let (stray, comment) = self.0.split_once('#').unwrap_or((self.0, ""));
        pass_over(stray, warnings);
        comment.trim()
    }
}
