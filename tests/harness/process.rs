//! A running command, and the output of one that has ended.

use std::fmt;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::procfs;
use crate::wait::poll;

#[derive(Clone, Copy, PartialEq)]
enum Stream {
    Stdout,
    Stderr,
}

type Line = (Stream, String);

/// A child process. Dropping it kills it and its descendants; if the test is failing, their
/// output is shown.
pub struct Process {
    name: String,
    child: Child,
    deadline: Duration,
    incoming: Receiver<Line>,
    lines: Vec<Line>,
    /// How many lines have been handed out.
    seen: usize,
    finished: bool,
}

impl Process {
    #[track_caller]
    pub(crate) fn spawn(name: String, mut command: Command, deadline: Duration) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let (sender, incoming) = mpsc::channel();
        forward(Stream::Stdout, child.stdout.take().expect("a pipe"), sender.clone());
        forward(Stream::Stderr, child.stderr.take().expect("a pipe"), sender);
        Self { name, child, deadline, incoming, lines: Vec::new(), seen: 0, finished: false }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("waitpid").is_none()
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "`{}` ended before it could get {signal}", self.name);
        kill(self.pid(), signal).expect("kill");
    }

    /// Writes a line to its standard input.
    #[track_caller]
    pub fn send_line(&mut self, line: &str) {
        let stdin = self.child.stdin.as_mut().expect("an open standard input");
        if let Err(error) = stdin.write_all(format!("{line}\n").as_bytes()) {
            panic!("cannot write {line:?} to `{}`: {error}", self.name);
        }
    }

    /// Sends a line, and returns the next one that it prints.
    #[track_caller]
    pub fn ask(&mut self, line: &str) -> String {
        self.send_line(line);
        self.next_line()
    }

    /// Sends a command to a program of tests/programs, which must answer `status success`.
    #[track_caller]
    pub fn perform(&mut self, line: &str) {
        assert_eq!(self.ask(line), "status success", "{line}");
    }

    /// Waits for the next line, of either stream.
    #[track_caller]
    pub fn next_line(&mut self) -> String {
        self.wait_for("")
    }

    /// Passes over lines, of either stream, up to the next one that contains `text`, and returns it.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        let end = Instant::now() + self.deadline;
        loop {
            while let Some((_, line)) = self.lines.get(self.seen) {
                self.seen += 1;
                if line.contains(text) {
                    return line.trim_end_matches('\n').to_owned();
                }
            }
            match self.receive(end) {
                Ok(()) => {}
                Err(RecvTimeoutError::Timeout) => {
                    panic!("`{}` printed no {text:?} within {:?}", self.name, self.deadline)
                }
                Err(RecvTimeoutError::Disconnected) => {
                    panic!("`{}` ended without printing {text:?}", self.name)
                }
            }
        }
    }

    /// Leaves the lines that have been handed out from what a failure shows.
    pub fn forget_seen(&mut self) {
        self.lines.drain(..std::mem::take(&mut self.seen));
    }

    /// Waits until something listens on a TCP port in its network namespace.
    #[track_caller]
    pub fn wait_listening(&mut self, port: u16) {
        let listening = poll(self.deadline, || match self.is_running() {
            true => procfs::is_listening(self.pid(), port).then_some(true),
            false => Some(false),
        });
        assert!(listening == Some(true), "`{}` does not listen on port {port}", self.name);
    }

    /// Closes its standard input and waits for it to end, with any status.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        drop(self.child.stdin.take());
        let end = Instant::now() + self.deadline;
        while self.receive(end).is_ok() {}
        let left = end.saturating_duration_since(Instant::now());
        assert!(
            !left.is_zero(),
            "`{}` still has its output open after {:?}",
            self.name,
            self.deadline
        );
        let Some(status) = poll(left, || self.child.try_wait().expect("waitpid")) else {
            panic!("`{}` did not end within {:?}", self.name, self.deadline);
        };
        self.finished = true;
        self.output(status)
    }

    /// As [`Self::finish`], and the status must be 0.
    #[track_caller]
    pub fn succeed(self) -> Output {
        let output = self.finish();
        assert!(output.status.success(), "{output}");
        output
    }

    pub(crate) fn has_failed(&mut self) -> bool {
        self.child.try_wait().expect("waitpid").is_some_and(|status| !status.success())
    }

    fn receive(&mut self, end: Instant) -> Result<(), RecvTimeoutError> {
        let left = end.checked_duration_since(Instant::now()).ok_or(RecvTimeoutError::Timeout)?;
        self.lines.push(self.incoming.recv_timeout(left)?);
        Ok(())
    }

    fn output(&self, status: ExitStatus) -> Output {
        let text = |wanted| {
            let lines = self.lines.iter().filter(|(stream, _)| *stream == wanted);
            lines.map(|(_, line)| line.as_str()).collect()
        };
        let (stdout, stderr) = (text(Stream::Stdout), text(Stream::Stderr));
        Output { command: self.name.clone(), status, stdout, stderr }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() {
            for pid in procfs::family(self.pid()) {
                let _ = kill(pid, Signal::SIGKILL);
            }
        }
        let status = self.child.wait();
        if let (Ok(status), false, true) = (status, self.finished, std::thread::panicking()) {
            let end = Instant::now() + Duration::from_secs(1);
            while self.receive(end).is_ok() {}
            eprintln!("{}", self.output(status));
        }
    }
}

fn forward(stream: Stream, pipe: impl Read + Send + 'static, sender: Sender<Line>) {
    std::thread::spawn(move || {
        let mut pipe = BufReader::new(pipe);
        let mut line = Vec::new();
        while pipe.read_until(b'\n', &mut line).is_ok_and(|length| length > 0)
            && sender.send((stream, String::from_utf8_lossy(&line).into_owned())).is_ok()
        {
            line.clear();
        }
    });
}

/// What a command left. Its `Display` shows all of it, for failure messages.
#[derive(Debug)]
pub struct Output {
    pub command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Checks that `text` is on either stream.
    #[track_caller]
    pub fn assert_contains(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text) || self.stderr.contains(text), "no {text:?} in {self}");
        self
    }

    /// The value of the first line `NAME: VALUE` of standard output.
    #[track_caller]
    pub fn field(&self, name: &str) -> &str {
        let value = |line| str::trim_start(line).strip_prefix(name)?.strip_prefix(':');
        match self.stdout.lines().find_map(value) {
            Some(value) => value.trim(),
            None => panic!("no field {name:?} in {self}"),
        }
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!("not JSON ({error}): {self}"),
        }
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { command, status, stdout, stderr } = self;
        write!(f, "`{command}` ({status})\n--- stdout\n{stdout}--- stderr\n{stderr}--- end")
    }
}
