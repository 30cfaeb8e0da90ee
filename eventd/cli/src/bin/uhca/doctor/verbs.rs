//! Whether the libibverbs that programs get can be served, as tried on a scratch daemon.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use uhca_ipc::location::{
    CAPTURE_VAR, DEVICES_VAR, HOST_VAR, NODE_VAR, RUNTIME_DIR_VAR, UDP_PORT_VAR,
};

use super::probe::{self, Verbs};
use super::{Check, RELEASE, plugin};
use crate::{install, one_line};

const REINSTALL: &str = "install all parts of one release of uhca, or run `cargo build`";

pub(super) fn checks() -> Vec<Check> {
    let (library, daemon) = match parts() {
        Ok(parts) => parts,
        Err(error) => return vec![Check::failure("files", one_line(&error), REINSTALL)],
    };
    let mut checks =
        vec![Check::ok("files", format!("release {RELEASE}, {library:?}, {daemon:?}"))];
    match list() {
        Ok((verbs, complaint)) => {
            checks.push(judge(&verbs, complaint));
            checks.extend(verbs.abi.map(|abi| plugin::check(&verbs.file, abi, &library)));
        }
        Err(error) => {
            let remedy = "mend that; the package is libibverbs1 (Debian) or libibverbs (Fedora), \
                          and LD_LIBRARY_PATH may name another copy";
            checks.push(Check::failure("libibverbs", one_line(&error), remedy));
        }
    }
    checks
}

fn parts() -> Result<(PathBuf, PathBuf)> {
    let library = install::preloadable_library()?;
    let daemon = install::daemon()?;
    let version = probe::run(Command::new(&daemon).arg("--version"))?.stdout;
    let version = String::from_utf8_lossy(&version);
    let release = version.split_whitespace().last().unwrap_or_default();
    ensure!(release == RELEASE, "{daemon:?} is release {release:?}, and uhca {RELEASE}");
    Ok((library, daemon))
}

/// What a program sees under `uhca run`, and what the library has said to it. The library examines
/// libibverbs only when a daemon answers, and the user's must not be given a device.
fn list() -> Result<(Verbs, Option<String>)> {
    let scratch = tempfile::tempdir().context("cannot make a directory in TMPDIR")?;
    let uhca = || -> Result<Command> {
        let mut command = probe::uhca()?;
        for name in [CAPTURE_VAR, DEVICES_VAR, HOST_VAR, NODE_VAR, UDP_PORT_VAR, "UHCA_LOG"] {
            command.env_remove(name);
        }
        command.env(RUNTIME_DIR_VAR, scratch.path());
        Ok(command)
    };
    let listed =
        probe::run(uhca()?.args(["run", "--"]).arg(install::program()?).args(["probe", "verbs"]));
    probe::run(uhca()?.args(["stop", "--force"]))?;
    let listed = listed?;
    Ok((serde_json::from_slice(&listed.stdout)?, probe::complaint(&listed)))
}

fn judge(verbs: &Verbs, complaint: Option<String>) -> Check {
    let release =
        release(&verbs.file).map_or("an unknown rdma-core".into(), |it| format!("rdma-core {it}"));
    let what = format!("{release} in {:?}", verbs.file);
    // One copy of libibverbs may list the device while another is refused.
    let is_refused = complaint.as_ref().is_some_and(|line| line.starts_with("cannot use"));
    let is_listed = verbs.devices.iter().any(|name| name.starts_with("uhca"));
    match verbs.abi.filter(|_| is_listed && !is_refused) {
        Some(abi) => Check::ok(
            "libibverbs",
            format!("{what}, private ABI {abi}: its layout is known, and it lists a trial device"),
        ),
        None => {
            let cause = complaint.unwrap_or_else(|| "it does not list a trial device".into());
            let remedy = "use rdma-core 39 to 65, or a later release of uhca";
            Check::failure("libibverbs", format!("{what}: {cause}"), remedy)
        }
    }
}

/// The file of rdma-core 44.0 is libibverbs.so.1.14.44.0.
fn release(file: &Path) -> Option<&str> {
    let numbers = file.file_name()?.to_str()?.strip_prefix("libibverbs.so.1.")?;
    numbers.split_once('.').map(|(_, release)| release)
}
