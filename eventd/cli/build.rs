//! `cargo install` installs only programs, so for it the library is built here and goes into `uhca`.

use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

/// Set to 1, it asks for the library in any build.
const EMBED_VAR: &str = "UHCA_EMBED";
/// Cargo leaves this file in the checkouts that it makes for `--git`.
const CHECKOUT_MARK: &str = ".cargo-ok";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed={EMBED_VAR}");
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let workspace = Path::new("../..").canonicalize()?;
    let is_wanted = env::var_os(EMBED_VAR).is_some_and(|it| it == "1")
        || workspace.join(CHECKOUT_MARK).exists();
    let library = if is_wanted { build_library(&workspace, &out)? } else { Vec::new() };
    let mut hasher = DefaultHasher::new();
    hasher.write(&library);
    println!("cargo::rustc-env=LIBRARY_HASH={:016x}", hasher.finish());
    Ok(fs::write(out.join("library"), library)?)
}

fn build_library(workspace: &Path, out: &Path) -> Result<Vec<u8>, Box<dyn Error>> {
    for source in ["Cargo.lock", "Cargo.toml", "ffi", "provider"] {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }
    let (target, profile) = (env::var("TARGET")?, env::var("PROFILE")?);
    // The outer cargo holds the lock of its own directory.
    let dir = out.join("target");
    let mut cargo = Command::new(env::var_os("CARGO").ok_or("CARGO is not set")?);
    cargo.args(["build", "--locked", "--package", "uhca-plugin", "--target", &target]);
    cargo.args((profile == "release").then_some("--release")).arg("--target-dir").arg(&dir);
    cargo.env("CARGO_BUILD_BUILD_DIR", &dir);
    if !cargo.current_dir(workspace).stdout(io::stderr()).status()?.success() {
        return Err("cannot build libuhca.so; the cause is above".into());
    }
    Ok(fs::read(dir.join(target).join(profile).join("libuhca.so"))?)
}
