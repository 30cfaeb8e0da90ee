//! The sandbox's /proc, /run, /sys and /dev.
//!
//! Nothing can be added to sysfs, nor by an ordinary user to /dev or /run. So a tmpfs covers each
//! such directory, and the entries that it had are bound into that.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::fcntl::{OFlag, open};
use nix::mount::{MsFlags, mount};
use nix::sys::stat::Mode;
use nix::sys::statvfs::{FsFlags, statvfs};
use uhca_ipc::location::{self, RDMA_DIRS, SANDBOX_KERNEL_ROOT, SYSTEM_DIR};

use super::obstacle::{Step, explain};

const NONE: Option<&str> = None;
/// Opening this works only in the mount that has the `pts` beside it.
const PTMX: &str = "/dev/ptmx";

pub fn set_up() -> Result<()> {
    // Without this, the mounts of a privileged caller would appear on the host too.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)
        .map_err(|errno| explain(Step::DetachMounts, errno))?;
    mount_anew("proc", "/proc", Path::new("/proc"))?;
    // An outer sandbox keeps the kernel's /dev in the /run that is about to be covered.
    let kernel_dev = Held::open(&location::kernel_path("/dev"))?;
    cover("/run", &Held::open(Path::new("/run"))?, &[SYSTEM_DIR, SANDBOX_KERNEL_ROOT])?;

    let root = Path::new(SANDBOX_KERNEL_ROOT);
    let (sys, dev) = (root.join("sys"), root.join("dev"));
    fs::create_dir_all(&sys)?;
    fs::create_dir(&dev)?;
    bind(&kernel_dev.path(), &dev)?;
    // Only a new sysfs shows the new network. It lacks what is mounted in the old, such as cgroups.
    mount_anew("sysfs", "/sys", &sys)?;
    let old_sys = Held::open(Path::new("/sys"))?;
    bind(&sys, Path::new("/sys"))?;
    for name in ["fs", "kernel"] {
        bind(&old_sys.path().join(name), &Path::new("/sys").join(name))?;
    }

    let rdma_dirs = RDMA_DIRS.map(|(kernel, _)| kernel);
    cover("/sys/class", &Held::open(&sys.join("class"))?, &rdma_dirs)?;
    cover("/dev", &Held::open(&dev)?, &[&rdma_dirs[..], &[PTMX]].concat())?;
    symlink(dev.join("ptmx"), PTMX)?;
    // These are links, because a daemon that restarts makes its tree anew.
    for (kernel, ours) in RDMA_DIRS {
        symlink(location::sysfs_root(Path::new(SYSTEM_DIR)).join(ours), kernel)?;
    }
    Ok(())
}

/// A directory that can still be reached when it is covered.
struct Held(OwnedFd);

impl Held {
    fn open(dir: &Path) -> Result<Self> {
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let fd = open(dir, flags, Mode::empty());
        fd.map(Self).with_context(|| format!("a sandbox needs the directory {dir:?}"))
    }

    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

/// In a user namespace the kernel insists on the flags of the mount that is at `old`.
fn mount_anew(kind: &str, old: &'static str, target: &Path) -> Result<()> {
    let has = statvfs(old).with_context(|| format!("a sandbox needs {old}; mount it"))?.flags();
    let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    flags.set(MsFlags::MS_RDONLY, has.contains(FsFlags::ST_RDONLY));
    flags.set(MsFlags::MS_NOATIME, has.contains(FsFlags::ST_NOATIME));
    flags.set(MsFlags::MS_NODIRATIME, has.contains(FsFlags::ST_NODIRATIME));
    flags.set(MsFlags::MS_STRICTATIME, !has.intersects(FsFlags::ST_NOATIME | FsFlags::ST_RELATIME));
    mount(Some(kind), target, Some(kind), flags, NONE).map_err(|it| explain(Step::Mount(old), it))
}

fn bind(source: &Path, target: &Path) -> Result<()> {
    mount(Some(source), target, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)
        .with_context(|| format!("cannot mount the sandbox's {target:?}"))
}

/// Mounts a tmpfs on `dir` that has the entries of `source`, but for the paths in `left_out`.
fn cover(dir: &str, source: &Held, left_out: &[&str]) -> Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    mount(Some("tmpfs"), dir, Some("tmpfs"), flags, Some("mode=755"))
        .with_context(|| format!("cannot mount the sandbox's {dir}"))?;
    for entry in fs::read_dir(source.path()).with_context(|| format!("cannot list {dir}"))? {
        let entry = entry?;
        let target = Path::new(dir).join(entry.file_name());
        if left_out.iter().any(|path| target == Path::new(path)) {
            continue;
        }
        // An entry may have gone meanwhile, or be a mount that is closed to this user.
        if let Err(error) = copy_entry(&entry.path(), &target)
            && entry.path().symlink_metadata().is_ok()
        {
            return Err(error);
        }
    }
    Ok(())
}

fn copy_entry(source: &Path, target: &Path) -> Result<()> {
    let kind = source.symlink_metadata()?.file_type();
    if kind.is_symlink() {
        return Ok(symlink(fs::read_link(source)?, target)?);
    }
    if kind.is_dir() {
        fs::create_dir(target)?;
    } else {
        File::create_new(target)?;
    }
    bind(source, target)
}
