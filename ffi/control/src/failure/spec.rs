//! The text `VERB:N[:ERRNO][@PROGRAM]`, which `--fail` takes and the library reads.

use std::fmt;
use std::str::FromStr;

use super::calls::{Call, NamedErrno, SendStatus};

const COMPLETION: &str = "completion";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    pub effect: Effect,
    /// Which call or send request of a process fails, counted from 1.
    pub nth: u64,
    /// A program's name, or the whole name that a sweep gives to a process.
    pub process: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Call(Call, NamedErrno),
    /// Without a status, the request gets one that suits its QP.
    Completion(Option<SendStatus>),
}

impl Failure {
    /// The most that one process takes.
    pub const MAX: usize = 256;

    /// Reads failures that are separated by commas.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, String> {
        let all = text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(str::parse);
        let all = all.collect::<Result<Vec<Self>, _>>()?;
        if all.len() > Self::MAX {
            return Err(format!("there are more than {} failures", Self::MAX));
        }
        Ok(all)
    }
}

impl Effect {
    pub fn name(self) -> &'static str {
        match self {
            Self::Call(call, _) => call.name(),
            Self::Completion(_) => COMPLETION,
        }
    }

    pub fn parse(name: &str, error: Option<&str>) -> Result<Self, String> {
        let error = error.map(str::to_ascii_uppercase);
        if name == COMPLETION {
            return Ok(Self::Completion(error.as_deref().map(status).transpose()?));
        }
        let call = Call::named(name).ok_or_else(|| {
            let known = list(Call::ALL.iter().map(|it| it.name()));
            format!("{name:?} is no call that can be failed; use {COMPLETION}, {known}")
        })?;
        let Some(error) = error else { return Ok(Self::Call(call, call.errnos()[0])) };
        let errno = call.errnos().iter().find(|(known, _)| *known == error).ok_or_else(|| {
            let known = list(call.errnos().iter().map(|(known, _)| *known));
            format!("{name} does not fail with {error:?}; it can give {known}")
        })?;
        Ok(Self::Call(call, *errno))
    }
}

fn status(text: &str) -> Result<SendStatus, String> {
    let name = text.strip_prefix("IBV_WC_").unwrap_or(text);
    SendStatus::ALL.iter().copied().find(|it| it.name == name).ok_or_else(|| {
        let known = list(SendStatus::ALL.iter().map(|it| it.name));
        format!("a send request cannot be ended with {text:?}; use {known}")
    })
}

fn list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    names.collect::<Vec<_>>().join(", ")
}

/// A program's name as it stands in a failure, where it must be one word and a safe file name.
pub fn plain_name(name: &str) -> String {
    let keep = |it: char| if it.is_ascii_alphanumeric() || "_-.".contains(it) { it } else { '_' };
    name.chars().take(64).map(keep).collect()
}

impl FromStr for Failure {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (point, process) = match text.split_once('@') {
            Some((point, process)) => (point, Some(process)),
            None => (text, None),
        };
        let is_name = |name: &str| name.split('+').all(|it| !it.is_empty() && plain_name(it) == it);
        if !process.is_none_or(is_name) {
            return Err(
                "after @ give a program's name, with _ for all but letters, digits, - and .".into(),
            );
        }
        let (name, nth, error) = match point.split(':').collect::<Vec<_>>()[..] {
            [name, nth] => (name, nth, None),
            [name, nth, error] => (name, nth, Some(error)),
            _ => return Err("write VERB:N[:ERRNO] or completion:N[:STATUS]".into()),
        };
        let effect = Effect::parse(name, error)?;
        let Ok(nth @ 1..) = nth.parse() else {
            return Err(format!("{nth:?} is no count; the first call is 1"));
        };
        Ok(Self { effect, nth, process: process.map(String::from) })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}", self.effect.name(), self.nth)?;
        match self.effect {
            Effect::Call(_, (name, _)) | Effect::Completion(Some(SendStatus { name, .. })) => {
                write!(out, ":{name}")?
            }
            Effect::Completion(None) => {}
        }
        self.process.iter().try_for_each(|process| write!(out, "@{process}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_written_as_it_is_read() {
        for (text, written) in [
            ("ibv_reg_mr:2", "ibv_reg_mr:2:ENOMEM"),
            ("ibv_create_qp_ex:1:eperm@a.out", "ibv_create_qp:1:EPERM@a.out"),
            ("completion:9:IBV_WC_REM_OP_ERR", "completion:9:REM_OP_ERR"),
            ("completion:9@rping+12ab+2", "completion:9@rping+12ab+2"),
        ] {
            let failure: Failure = text.parse().unwrap();
            assert_eq!(failure.to_string(), written);
            assert_eq!(written.parse(), Ok(failure));
        }
    }

    #[test]
    fn each_mistake_has_its_remedy() {
        for (text, remedy) in [
            ("ibv_reg_mr", "write VERB:N"),
            ("ibv_reg_mr:0", "the first call is 1"),
            ("ibv_reg_mr:99999999999999999999", "is no count"),
            ("ibv_regmr:1", "ibv_reg_mr, "),
            ("ibv_destroy_qp:1:ENOMEM", "it can give EBUSY, EIO"),
            ("completion:1:SUCCESS", "RETRY_EXC_ERR"),
            ("ibv_reg_mr:1@../x", "a program's name"),
            ("ibv_reg_mr:1@", "a program's name"),
        ] {
            let error = text.parse::<Failure>().unwrap_err();
            assert!(error.contains(remedy), "{text}: {error}");
        }
        assert!(Failure::parse_list(&"completion:1,".repeat(Failure::MAX + 1)).is_err());
    }
}
