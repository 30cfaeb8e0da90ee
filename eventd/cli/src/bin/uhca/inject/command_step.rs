//! The steps of a script that are written as their commands are, with or without the dashes.

use anyhow::{Result, anyhow, ensure};
use clap::{Command, CommandFactory, Parser};

use super::fault::Fault;
use crate::wait::WaitArgs;

pub type Step = super::step::Step<CommandStep>;

#[derive(Debug, PartialEq, Eq, Parser)]
#[command(no_binary_name = true, disable_help_flag = true, disable_help_subcommand = true)]
pub enum CommandStep {
    Wait(WaitArgs),
    #[command(flatten)]
    Fault(Fault),
}

impl CommandStep {
    pub fn read(line: &[&str]) -> Result<Self> {
        let mut command = Self::command();
        command.build();
        let names: Vec<_> = command.get_subcommands().map(Command::get_name).collect();
        ensure!(
            names.iter().any(|name| name.eq_ignore_ascii_case(line[0])),
            "{:?} is not a step; write sleep, down, up, flap, packets, event, {}",
            line[0],
            names.join(", ")
        );
        let step = Self::try_parse_from(with_dashes(&command, line)).map_err(|error| {
            let text = error.render().to_string();
            let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error:");
            anyhow!(
                cause
                    .replace(char::is_control, " ")
                    .split_whitespace()
                    .collect::<Vec<_>>()
                    .join(" ")
            )
        })?;
        // A mistake must show before anything runs, and clap does not look into ibsim's words.
        if let Self::Fault(Fault::Error(args) | Fault::PerformanceSet(args)) = &step {
            args.parse(line[0])?;
        }
        Ok(step)
    }
}

impl Step {
    /// Gives the device, and the port if it names one.
    pub fn target(&self) -> Option<(&str, Option<u8>)> {
        match self {
            Self::Down(port)
            | Self::Up(port)
            | Self::Packets(port, _)
            | Self::Flap { port, .. }
            | Self::PortEvent(port, _) => Some((&port.device, Some(port.number))),
            Self::DeviceEvent(device, _) => Some((device, None)),
            Self::Command(CommandStep::Wait(wait)) => Some(wait.condition.target()),
            Self::Command(CommandStep::Fault(fault)) => fault.target(),
            Self::Sleep(_) => None,
        }
    }

    /// Whether the step only prepares a fault, which a later attempt to connect may meet.
    pub fn arms(&self) -> bool {
        matches!(self, Self::Command(CommandStep::Fault(Fault::Connection(it))) if it.is_armed())
    }

    /// Whether the step sets a failure, which a later call of a running process may meet.
    pub fn fails_call(&self) -> bool {
        matches!(self, Self::Command(CommandStep::Fault(Fault::Call(_))))
    }

    pub fn is_fault(&self) -> bool {
        !matches!(self, Self::Sleep(_) | Self::Command(CommandStep::Wait(_)))
    }
}

/// A word is an option's name only once the command has all the arguments that it needs, since a
/// device may have any name.
fn with_dashes(mut command: &Command, line: &[&str]) -> Vec<String> {
    let mut words = Vec::new();
    let mut values = 0;
    for &word in line {
        let key = word.trim_start_matches("--").to_ascii_lowercase();
        let option = command.get_arguments().find(|it| it.get_long() == Some(&key));
        if values > 0 && !(option.is_some() && word.starts_with("--")) {
            values -= 1;
            words.push(word.to_owned());
        } else if let Some(inner) = command.find_subcommand(&key) {
            command = inner;
            values = command.get_positionals().filter(|it| it.is_required_set()).count();
            words.push(key);
        } else if let Some(option) = option {
            values += usize::from(option.get_action().takes_values());
            words.push(format!("--{key}"));
        } else {
            words.push(word.to_owned());
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::wait::Condition;

    fn read(line: &str) -> Result<CommandStep> {
        CommandStep::read(&Vec::from_iter(line.split(' ')))
    }

    #[test]
    fn a_device_may_have_the_name_of_an_option_and_dashes_are_optional() {
        let condition = Condition::Open { device: "timeout".into(), contexts: 2 };
        let timeout = Some(Duration::from_secs(3));
        let expected = CommandStep::Wait(WaitArgs { condition, timeout });
        for line in [
            "WAIT OPEN timeout CONTEXTS 2 timeout 3S",
            "wait open --contexts 2 timeout --timeout 3s",
        ] {
            assert_eq!(read(line).unwrap(), expected);
        }
    }

    #[test]
    fn an_error_is_one_line_that_names_its_cause() {
        for (line, cause) in [
            ("jump a/1", "\"jump\" is not a step"),
            ("Error \"a\"[1] 101", "the error rate must be"),
            ("wait", "requires a subcommand"),
            ("wait open a timeout", "a value is required for '--timeout"),
            ("wait open a/1", "leave out the port"),
            ("wait port a/1 up", "invalid value 'up'"),
        ] {
            let error = read(line).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains('\n'), "{error}");
        }
    }
}
