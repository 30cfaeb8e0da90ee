//! Whether libibverbs loads the library by itself, as a plugin.

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::Check;

const NAME: &str = "plugin";
const SYSTEM_CONFIG: &str = "/etc/libibverbs.d";

pub(super) fn check(libibverbs: &Path, abi: u32, own: &Path) -> Check {
    let lib_dir = libibverbs.parent().unwrap_or(libibverbs);
    // A build with a prefix of its own, as conda's is, reads the directory below that.
    let config = Some(lib_dir.with_file_name("etc/libibverbs.d")).filter(|dir| dir.is_dir());
    let config = config.unwrap_or(SYSTEM_CONFIG.into());
    let Some((driver, source)) = registration(&config) else {
        return Check::warning(
            NAME,
            format!("not registered in {config:?}, so only `uhca run` and `uhca env` load uhca"),
            "if programs on adopted devices are to start without them, install the provider's package",
        );
    };
    let places = places(&driver, abi, lib_dir);
    let Some(file) = places.iter().find(|file| file.is_file()) else {
        return Check::failure(
            NAME,
            format!("{source} names {driver:?}, but {:?} is missing", places[0]),
            format!("make that a link to {own:?}, or take the name out of {source}"),
        );
    };
    if fs::read(file).is_ok_and(|theirs| fs::read(own).is_ok_and(|ours| ours == theirs)) {
        return Check::ok(NAME, format!("{source} registers {file:?}"));
    }
    Check::warning(
        NAME,
        format!("{source} registers {file:?}, which differs from {own:?}"),
        "install the provider and the daemon of one build; `uhca run` uses its own either way",
    )
}

/// The driver's name, and where it stands.
fn registration(config: &Path) -> Option<(String, String)> {
    let is_ours = |name: &&str| matches!(name.rsplit('/').next(), Some("uhca" | "libuhca"));
    let variable =
        ["RDMAV_DRIVERS", "IBV_DRIVERS"].into_iter().find_map(|it| Some((it, env::var(it).ok()?)));
    let in_variable = variable.and_then(|(variable, list)| {
        Some((list.split([':', ';']).find(is_ours)?.to_owned(), variable.to_owned()))
    });
    in_variable.or_else(|| {
        fs::read_dir(config).ok()?.flatten().find_map(|entry| {
            let text = fs::read_to_string(Some(entry.path()).filter(|it| it.is_file())?).ok()?;
            // Split as libibverbs does, to which a carriage return is part of the name.
            let mut names = text.split('\n').filter_map(|line| {
                let mut words = line.split([' ', '\t']).filter(|word| !word.is_empty());
                words.next().filter(|&word| word == "driver").and(words.next())
            });
            let name = names.find(|name| is_ours(&name.trim_end()))?;
            Some((name.to_owned(), format!("{:?}", entry.path())))
        })
    })
}

/// The files that libibverbs tries for a driver, in order.
fn places(driver: &str, abi: u32, lib_dir: &Path) -> Vec<PathBuf> {
    if driver.starts_with('/') {
        return vec![format!("{driver}-rdmav{abi}.so").into()];
    }
    let mut dirs = vec![lib_dir.join("libibverbs")];
    dirs.extend(env::var_os("LD_LIBRARY_PATH").iter().flat_map(env::split_paths));
    dirs.extend([lib_dir, Path::new("/usr/local/lib")].map(Path::to_owned));
    dirs.iter().map(|dir| dir.join(format!("lib{driver}-rdmav{abi}.so"))).collect()
}
