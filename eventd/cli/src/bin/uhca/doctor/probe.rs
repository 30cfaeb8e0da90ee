//! `uhca probe`: the parts of the checks that need a process of their own.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::{IoSlice, IoSliceMut};
use std::path::PathBuf;
use std::process::{Command, Output};
use std::{fs, ptr};

use anyhow::{Context, Result, bail};
use clap::Subcommand;
use libloading::Library;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::getppid;
use serde::{Deserialize, Serialize};
use uhca_verbs::ops::ABIS;

use crate::{install, output};

const SONAME: &str = "libibverbs.so.1";

#[derive(Subcommand)]
pub enum Probe {
    /// Load libibverbs, and print what it is and what it lists
    Verbs,
    /// Read a byte of the parent's memory, and write it back
    Memory { address: usize },
}

#[derive(Serialize, Deserialize)]
pub struct Verbs {
    pub file: PathBuf,
    /// Its private ABI number.
    pub abi: Option<u32>,
    pub devices: Vec<String>,
}

pub fn execute(probe: Probe) -> Result<()> {
    match probe {
        Probe::Verbs => output::json(&verbs()?),
        Probe::Memory { address } => {
            // Yama lets a process reach its children, but its parent no more than any peer.
            let mut byte = [0];
            let there = [RemoteIoVec { base: address, len: 1 }];
            process_vm_readv(getppid(), &mut [IoSliceMut::new(&mut byte)], &there)
                .context("process_vm_readv fails")?;
            process_vm_writev(getppid(), &[IoSlice::new(&byte)], &there)
                .context("process_vm_writev fails")?;
            Ok(())
        }
    }
}

/// This program once more.
pub(super) fn uhca() -> Result<Command> {
    install::program().map(Command::new)
}

/// Runs a command of ours. If it fails, its last line is the error.
pub(super) fn run(command: &mut Command) -> Result<Output> {
    let output =
        command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    if !output.status.success() {
        let cause = complaint(&output);
        bail!("{}", cause.unwrap_or_else(|| format!("the test ended with {}", output.status)));
    }
    Ok(output)
}

pub(super) fn complaint(output: &Output) -> Option<String> {
    let text = String::from_utf8_lossy(&output.stderr);
    text.lines().last().map(|line| line.trim_start_matches("uhca: ").to_owned())
}

#[allow(unsafe_code)]
fn verbs() -> Result<Verbs> {
    type List = unsafe extern "C" fn(*mut c_int) -> *const *const c_void;
    type Name = unsafe extern "C" fn(*const c_void) -> *const c_char;
    // SAFETY: the library is made to be loaded and stays so, and these are the types in its header.
    // A list ends in null, and each of its devices has a name.
    let (abi, devices) = unsafe {
        let library = Library::new(SONAME).context("cannot load libibverbs")?;
        let library = Box::leak(Box::new(library));
        let has = |abi: &u32| {
            library.get::<*const ()>(format!("verbs_register_driver_{abi}").as_bytes()).is_ok()
        };
        let abi = ABIS.into_iter().find(has);
        let name = library.get::<Name>(b"ibv_get_device_name")?;
        let mut next = library.get::<List>(b"ibv_get_device_list")?(ptr::null_mut());
        let mut devices = Vec::new();
        while !next.is_null() && !next.read().is_null() {
            devices.push(CStr::from_ptr(name(next.read())).to_string_lossy().into_owned());
            next = next.add(1);
        }
        (abi, devices)
    };
    let maps = fs::read("/proc/self/maps").context("cannot read /proc/self/maps")?;
    let maps = String::from_utf8_lossy(&maps);
    let mut files = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let file = files.find(|file| file.contains("/libibverbs.so")).unwrap_or(SONAME).into();
    Ok(Verbs { file, abi, devices })
}
