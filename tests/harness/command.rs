//! A command that has yet to start.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::process::{Output, Process};
use crate::require::PATH;
use crate::wait::DEADLINE;

pub(crate) type Words = Vec<OsString>;

pub(crate) fn words(words: impl IntoIterator<Item: AsRef<OsStr>>) -> Words {
    words.into_iter().map(|word| word.as_ref().to_owned()).collect()
}

/// Made by a [`Host`](crate::Host). Nothing of the test's own environment is passed on.
#[derive(Clone)]
#[must_use]
pub struct Cmd {
    /// Wrappers that enter namespaces. Like those of `demote`, each execs the next, so the child's
    /// process id is the command's.
    enter: Words,
    /// Wrappers that give up privileges.
    demote: Words,
    argv: Words,
    env: BTreeMap<String, OsString>,
    dir: PathBuf,
    deadline: Duration,
}

impl Cmd {
    pub(crate) fn new(enter: Words, demote: Words, argv: Words) -> Self {
        let env = BTreeMap::from([("PATH".to_owned(), PATH.into())]);
        Self { enter, demote, argv, env, dir: "/".into(), deadline: DEADLINE }
    }

    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.argv.extend(words(args));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.insert(name.to_owned(), value.as_ref().to_owned());
        self
    }

    pub fn env_remove(mut self, name: &str) -> Self {
        self.env.remove(name);
        self
    }

    pub fn current_dir(mut self, dir: impl AsRef<Path>) -> Self {
        self.dir = dir.as_ref().to_owned();
        self
    }

    /// Replaces [`DEADLINE`] for each wait on this command.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Runs the command in a mount namespace of its own, which the shell script `setup` prepares
    /// with privilege. The sandbox must be an isolated one.
    pub fn with_mounts(mut self, setup: &str) -> Self {
        let script = format!("{setup}\nexec \"$@\"");
        self.enter.extend(words(["unshare", "--mount", "sh", "-ec", &script, "sh"]));
        self
    }

    #[track_caller]
    pub fn spawn(self) -> Process {
        let shown: Vec<_> = self.argv.iter().map(|word| word.to_string_lossy()).collect();
        // The variables are set last, so that LD_PRELOAD and its like miss the wrappers.
        let variables = self.env.iter().map(|(name, value)| {
            let mut assignment = OsString::from(format!("{name}="));
            assignment.push(value);
            assignment
        });
        let mut command = Command::new("env");
        command.env_clear().env("PATH", PATH).current_dir(&self.dir);
        command.args(&self.enter).args(&self.demote).args(["env", "-i"]).args(variables);
        command.args(&self.argv);
        Process::spawn(shown.join(" "), command, self.deadline)
    }

    /// Runs it to its end, with any status.
    #[track_caller]
    pub fn output(self) -> Output {
        self.spawn().finish()
    }

    /// Runs it to its end, and the status must be 0.
    #[track_caller]
    pub fn succeed(self) -> Output {
        self.spawn().succeed()
    }
}
