//! The copy of the library that a `uhca` from `cargo install` carries; see build.rs.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use nix::sys::statvfs::{FsFlags, statvfs};
use tempfile::NamedTempFile;
use uhca_ipc::location;

pub const LIBRARY: &str = "libuhca.so";

/// Empty in an ordinary build.
static CONTENTS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/library"));
/// Each build has a directory of its own, since programs of an earlier one may still start others.
const NAME: &str = concat!("lib", env!("LIBRARY_HASH"));

/// The unpacked library, if this program carries one.
pub fn library() -> Option<Result<PathBuf>> {
    (!CONTENTS.is_empty()).then(|| {
        let dir = directory()?;
        unpack(CONTENTS, &dir).with_context(|| format!("cannot unpack {LIBRARY} into {dir:?}"))
    })
}

fn directory() -> Result<PathBuf> {
    if !statvfs("/tmp").is_ok_and(|it| it.flags().contains(FsFlags::ST_NOEXEC)) {
        return Ok(location::user_dir(NAME));
    }
    let home = env::home_dir().filter(|home| home.is_absolute());
    let cache = home.context("/tmp is mounted noexec, so the library needs HOME")?.join(".cache");
    fs::create_dir_all(&cache).with_context(|| format!("cannot make {cache:?}"))?;
    Ok(cache.join(format!("uhca-{NAME}")))
}

fn unpack(contents: &[u8], dir: &Path) -> io::Result<PathBuf> {
    location::create_private(dir)?;
    let file = dir.join(LIBRARY);
    if !fs::read(&file).is_ok_and(|found| found == contents) {
        // The file is renamed into place, so that no program ever loads half a file.
        let mut fresh = NamedTempFile::new_in(dir)?;
        fresh.write_all(contents)?;
        fresh.persist(&file)?;
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};

    use super::*;

    #[test]
    fn a_whole_copy_stays_a_damaged_one_is_replaced_and_an_open_directory_is_refused() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = scratch.path().join("private");
        let inode = || fs::metadata(unpack(b"library", &dir).unwrap()).unwrap().ino();
        assert_eq!(inode(), inode());
        fs::write(dir.join(LIBRARY), "lib").unwrap();
        assert_eq!(fs::read(unpack(b"library", &dir).unwrap()).unwrap(), b"library");
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o777)).unwrap();
        assert_eq!(unpack(b"library", &dir).unwrap_err().to_string(), "it is open to other users");
    }
}
