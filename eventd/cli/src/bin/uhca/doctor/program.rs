//! Whether preloading reaches a program.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use elf::ElfStream;
use elf::abi::PT_INTERP;
use elf::endian::AnyEndian;
use nix::sys::stat::Mode;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, access, getgid, getuid};

use super::Check;
use crate::{install, one_line};

/// The kernel follows so many `#!` lines, and reads so much of each.
const MAX_SCRIPTS: usize = 4;
const MAX_LINE: u64 = 256;

pub(super) fn checks(name: &OsStr) -> Vec<Check> {
    match locate(name).and_then(interpreter) {
        Ok(file) => [linking(&file), privileges(&file)].into(),
        Err(error) => {
            vec![Check::failure(
                "file",
                one_line(&error),
                "name an executable file, by its path or in PATH",
            )]
        }
    }
}

fn locate(name: &OsStr) -> Result<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    let path = env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    let mut files = env::split_paths(&path).map(|dir| dir.join(name));
    files
        .find(|file| check_executable(file).is_ok())
        .with_context(|| format!("{name:?} is not in PATH"))
}

fn check_executable(file: &Path) -> Result<()> {
    access(file, AccessFlags::X_OK).with_context(|| format!("cannot execute {file:?}"))?;
    ensure!(file.is_file(), "{file:?} is not a regular file");
    Ok(())
}

/// The file that the kernel loads: for a script, its interpreter.
fn interpreter(mut file: PathBuf) -> Result<PathBuf> {
    for _ in 0..=MAX_SCRIPTS {
        check_executable(&file)?;
        let mut start = Vec::new();
        // A file that may be executed but not read is no script.
        let _ = File::open(&file).and_then(|it| it.take(MAX_LINE).read_to_end(&mut start));
        let Some(rest) = start.strip_prefix(b"#!") else { return Ok(file) };
        let line = rest.split(|&byte| byte == b'\n').next().unwrap_or_default();
        let word = line.split(|byte| b" \t".contains(byte)).find(|word| !word.is_empty());
        file = OsStr::from_bytes(word.with_context(|| format!("{file:?} names no interpreter"))?)
            .into();
    }
    bail!("the interpreters of {file:?} nest too deeply")
}

fn open_elf(file: &Path) -> Result<ElfStream<AnyEndian, File>> {
    let opened = File::open(file).with_context(|| format!("cannot read {file:?}"))?;
    ElfStream::open_stream(opened).ok().with_context(|| format!("{file:?} is not a valid ELF file"))
}

fn linking(file: &Path) -> Check {
    const NAME: &str = "linking";
    let both = || anyhow::Ok((open_elf(file)?, open_elf(&install::program()?)?));
    let (theirs, ours) = match both() {
        Ok(both) => both,
        Err(error) => {
            return Check::warning(
                NAME,
                one_line(&error),
                "name the compiled program, as a user who may read it",
            );
        }
    };
    if (theirs.ehdr.class, theirs.ehdr.e_machine) != (ours.ehdr.class, ours.ehdr.e_machine) {
        let finding = format!("{file:?} is for another architecture than the library");
        return Check::failure(NAME, finding, format!("build it for {}", env::consts::ARCH));
    }
    if !theirs.segments().iter().any(|segment| segment.p_type == PT_INTERP) {
        let finding = format!("{file:?} is statically linked, so nothing can be preloaded into it");
        return Check::failure(NAME, finding, "link it dynamically against libc and libibverbs");
    }
    Check::ok(NAME, format!("{file:?} is dynamically linked"))
}

/// The loader ignores LD_PRELOAD in a program that gains a privilege as it starts.
fn privileges(file: &Path) -> Check {
    const NAME: &str = "privileges";
    let mut marks = Vec::new();
    let is_honoured = !statvfs(file).is_ok_and(|it| it.flags().contains(FsFlags::ST_NOSUID));
    if let (true, Ok(status)) = (is_honoured, fs::metadata(file)) {
        let mode = Mode::from_bits_truncate(status.mode());
        if mode.contains(Mode::S_ISUID) {
            marks.push(("is setuid", status.uid() != getuid().as_raw()));
        }
        if mode.contains(Mode::S_ISGID | Mode::S_IXGRP) {
            marks.push(("is setgid", status.gid() != getgid().as_raw()));
        }
        if rustix::fs::getxattr(file, "security.capability", &mut [0; 0][..]).is_ok() {
            marks.push(("has file capabilities", !getuid().is_root()));
        }
    }
    let remedy = "run a plain copy (`install -m 755`); uhca's devices need no privilege";
    match marks.into_iter().max_by_key(|&(_, applies)| applies) {
        Some((mark, true)) => Check::failure(
            NAME,
            format!("{file:?} {mark}, so the loader ignores LD_PRELOAD"),
            remedy,
        ),
        Some((mark, false)) => {
            let finding =
                format!("{file:?} {mark}, so preloading reaches it for this user but not for all");
            Check::warning(NAME, finding, remedy)
        }
        None => Check::ok(NAME, format!("{file:?} gains none, so LD_PRELOAD applies")),
    }
}
