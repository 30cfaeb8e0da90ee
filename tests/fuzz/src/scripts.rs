//! Fault scripts and the configuration file. A refusal is one line, with no control character.

#[path = "../../../eventd/cli/src/bin/uhca/inject/script.rs"]
mod script;
#[allow(dead_code)]
#[path = "../../../eventd/cli/src/bin/uhca/inject/step.rs"]
mod step;

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use nix::sys::memfd::{MFdFlags, memfd_create};

fn check(error: impl Display) {
    let text = format!("{error:#}");
    assert!(!text.is_empty() && !text.contains(char::is_control), "{text:?}");
}

pub fn run(input: &[u8]) {
    let mut file = File::from(memfd_create("input", MFdFlags::MFD_CLOEXEC).unwrap());
    file.write_all(input).unwrap();
    let path = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
    _ = script::read(&path, |_| Ok(())).map_err(check);
    _ = uhca_daemon::check_config(&path).map_err(check);
}

/// The manual's examples, and a script with every word.
pub fn seeds() -> Vec<Vec<u8>> {
    let script = "uhca-script 1\nwait open a contexts 2 timeout 2s\ndown a/1 # why\nsleep 1.5ms\n\
                  up a/1\nflap a/2 up 1m count 3 down 2h\nevent a/1 port-err spurious\n\
                  packets a/1 seed 5 delay 4us reorder 3% duplicate 2% loss 0.1%\n\
                  packets a/1 clear\nevent a device-fatal\n";
    let config = "version = 1\nudp_port = 4792\nadmin_group = \"rdma\"\n";
    let mut seeds = vec![script.into(), config.into()];
    for (_, page) in crate::files("docs/reference", "md") {
        let page = String::from_utf8(page).expect("the manual is UTF-8");
        let blocks = page.split("```").skip(1).step_by(2).filter_map(|it| it.split_once('\n'));
        let examples = blocks.filter(|(tag, text)| *tag == "toml" || text.contains("uhca-script"));
        seeds.extend(examples.map(|(_, text)| text.into()));
    }
    seeds
}
