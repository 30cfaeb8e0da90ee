//! The `main` of a test binary. It takes libtest's options, and can report a test as skipped.
//!
//! Each test runs in a process of its own, so that its output can be held back until it fails, and
//! so that no test uses up the file descriptors of another.

use std::io::{Read, Seek};
use std::process::{Command, ExitCode, Stdio};
use std::sync::RwLock;

use clap::{CommandFactory, FromArgMatches};
use libtest_mimic::{Arguments, Completion, Failed, Trial};

use crate::require::catch_skip;

/// With this option and a test's name, the binary runs that test itself.
const IN_PROCESS: &str = "--in-process";
/// A skipped test prints this and its reason last, and ends with [`SKIPPED_STATUS`].
const SKIPPED: &str = "SKIPPED: ";
const SKIPPED_STATUS: u8 = 77;

/// What `#[test]` registers.
#[doc(hidden)]
pub struct Test {
    /// The function's path, which begins with the name of its crate.
    pub path: &'static str,
    pub function: fn(),
    pub alone: bool,
    /// The reason that `#[ignore]` gives.
    pub ignored: Option<&'static str>,
}

inventory::collect!(Test);

/// Runs the tests that the command line selects.
pub fn run_tests() -> ExitCode {
    let mut tests: Vec<_> = inventory::iter::<Test>.into_iter().collect();
    if let [_, option, name] = &std::env::args().collect::<Vec<_>>()[..]
        && option == IN_PROCESS
    {
        let test = tests.iter().find(|test| test.name() == name);
        return test.expect("a test of that name").run_in_process();
    }
    // At the start, a test that runs alone has no other to wait for.
    tests.sort_by_key(|test| (!test.alone, test.path));
    let (arguments, filters) = parse_arguments();
    let mut trials: Vec<_> = tests.into_iter().map(|test| test.trial(&arguments)).collect();
    if filters.len() > 1 {
        let selects = |filter: &String, trial: &Trial| {
            !Arguments { filter: Some(filter.clone()), ..arguments.clone() }.is_filtered_out(trial)
        };
        trials.retain(|trial| filters.iter().any(|filter| selects(filter, trial)));
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// Unlike libtest, libtest-mimic applies only one filter and does not read `RUST_TEST_THREADS`.
fn parse_arguments() -> (Arguments, Vec<String>) {
    let matches = Arguments::command()
        .mut_arg("filter", |arg| arg.action(clap::ArgAction::Append).num_args(1..))
        .mut_arg("nocapture", |arg| arg.alias("no-capture").help("Show output as it is printed"))
        .get_matches();
    let filters: Vec<String> = matches.get_many("filter").into_iter().flatten().cloned().collect();
    let mut arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if filters.len() > 1 {
        arguments.filter = None;
    }
    if let (None, Ok(count)) = (arguments.test_threads, std::env::var("RUST_TEST_THREADS")) {
        arguments.test_threads = Some(count.parse().expect("RUST_TEST_THREADS must be a number"));
    }
    assert_ne!(arguments.test_threads, Some(0), "the tests need at least one thread");
    (arguments, filters)
}

impl Test {
    fn name(&self) -> &'static str {
        self.path.split_once("::").expect("a crate's name").1
    }

    fn trial(&'static self, arguments: &Arguments) -> Trial {
        let Arguments { ignored, include_ignored, nocapture, show_output, .. } = *arguments;
        match self.ignored {
            // The ignored flag of a trial has no place for the reason.
            Some(reason) if !ignored && !include_ignored => {
                Trial::ignorable_test(self.name(), move || Ok(Completion::ignored_with(reason)))
            }
            _ => Trial::ignorable_test(self.name(), move || self.run(nocapture, show_output))
                .with_ignored_flag(self.ignored.is_some()),
        }
    }

    fn run(&self, nocapture: bool, show_output: bool) -> Result<Completion, Failed> {
        static RUNNING: RwLock<()> = RwLock::new(());
        let _exclusive = self.alone.then(|| RUNNING.write());
        let _shared = (!self.alone).then(|| RUNNING.read());

        // A pipe could be held open by a process that outlives the test.
        let mut log = tempfile::tempfile()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args([IN_PROCESS, self.name()]).stdin(Stdio::null());
        if !nocapture {
            command.stdout(log.try_clone()?).stderr(log.try_clone()?);
        }
        let status = command.status()?;
        let mut bytes = Vec::new();
        log.rewind()?;
        log.read_to_end(&mut bytes)?;
        let output = String::from_utf8_lossy(&bytes);

        if status.code() == Some(SKIPPED_STATUS.into()) {
            let reason = output.rsplit_once(SKIPPED).map(|(_, reason)| reason.trim().to_owned());
            return Ok(Completion::Ignored { reason });
        }
        if !status.success() {
            return Err(format!("{output}The test ended with {status}").into());
        }
        if show_output && !output.is_empty() {
            println!("\n---- {} ----\n{output}", self.name());
        }
        Ok(Completion::Completed)
    }

    fn run_in_process(&self) -> ExitCode {
        match catch_skip(self.function) {
            Ok(()) => ExitCode::SUCCESS,
            Err(reason) => {
                println!("{SKIPPED}{reason}");
                ExitCode::from(SKIPPED_STATUS)
            }
        }
    }
}
