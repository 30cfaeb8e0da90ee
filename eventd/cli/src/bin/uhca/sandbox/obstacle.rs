//! Says why the kernel has refused a sandbox, and how to allow one.

use std::{fs, io};

use anyhow::anyhow;
use nix::libc::{EACCES, EINVAL, ENOENT, ENOSPC, ENOSYS, EPERM};

const CONTAINER: &str = "start the container with `--security-opt seccomp=unconfined \
    --security-opt apparmor=unconfined --security-opt systempaths=unconfined` \
    (Podman: `--security-opt unmask=ALL`)";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Unshare,
    MapUser,
    /// This is the first call that mounts, so it meets any policy against that.
    DetachMounts,
    /// A new proc or sysfs is mounted for this directory.
    Mount(&'static str),
}

pub fn explain(step: Step, error: impl Into<io::Error>) -> anyhow::Error {
    let error = error.into();
    let action = match step {
        Step::Unshare => "make the sandbox's namespaces".into(),
        Step::MapUser => "map this user into the sandbox".into(),
        Step::DetachMounts => "mount in the sandbox".into(),
        Step::Mount(dir) => format!("mount the sandbox's {dir}"),
    };
    let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
    let remedy = remedy(step, error.raw_os_error().unwrap_or(0), read);
    anyhow!("cannot {action}: {error}; {remedy}")
}

/// `read` gives a file of /proc, or nothing if there is none.
fn remedy(step: Step, errno: i32, read: impl Fn(&str) -> String) -> String {
    let sysctl = |name: &str| read(&format!("/proc/sys/{}", name.replace('.', "/")));
    let is_denied = matches!(errno, EPERM | EACCES);
    let has_seccomp = read("/proc/self/status").lines().any(|line| line == "Seccomp:\t2");
    let apparmor = "kernel.apparmor_restrict_unprivileged_userns";
    let is_restricted = sysctl(apparmor).trim() == "1";
    let debian = "kernel.unprivileged_userns_clone";
    match step {
        Step::Unshare if errno == ENOSPC => {
            "a limit on namespaces is 0 or used up: see `sysctl user`, and raise it as in \
             `sudo sysctl user.max_user_namespaces=15000`"
                .into()
        }
        Step::Unshare if errno == EINVAL => {
            "the kernel needs CONFIG_USER_NS, CONFIG_NET_NS and CONFIG_PID_NS".into()
        }
        Step::Unshare if is_denied && sysctl(debian).trim() == "0" => {
            format!("allow user namespaces with `sudo sysctl {debian}=1`")
        }
        Step::Unshare if has_seccomp && (is_denied || errno == ENOSYS) => {
            format!("a seccomp filter forbids them: {CONTAINER}")
        }
        Step::MapUser if errno == ENOENT => "mount /proc".into(),
        // The kernel mounts neither anew while parts of the old one are covered.
        Step::Mount(dir) if errno == EPERM => format!("parts of {dir} are masked: {CONTAINER}"),
        // Ubuntu lets the namespace be made, and then denies every capability in it.
        _ if is_denied && is_restricted && !has_seccomp => {
            format!(
                "AppArmor restricts user namespaces: allow them with `sudo sysctl {apparmor}=0`"
            )
        }
        Step::MapUser if is_denied => "root needs CAP_SETFCAP for that; run as another user".into(),
        Step::Unshare => "a chroot or a security module forbids user namespaces; run outside it, \
                          or as root"
            .into(),
        _ => format!("a security module or a chroot may forbid that: leave it, or {CONTAINER}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_obstacle_gets_its_own_remedy() {
        let ubuntu = ("/proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1\n");
        let debian = ("/proc/sys/kernel/unprivileged_userns_clone", "0\n");
        let docker = ("/proc/self/status", "NoNewPrivs:\t0\nSeccomp:\t2\n");
        for (step, errno, files, expected) in [
            (Step::Unshare, ENOSPC, &[][..], "user.max_user_namespaces="),
            (Step::Unshare, EPERM, &[debian, docker], "unprivileged_userns_clone=1"),
            (Step::Unshare, EPERM, &[ubuntu, docker], "seccomp filter"),
            (Step::Unshare, EPERM, &[], "chroot"),
            (Step::MapUser, EPERM, &[ubuntu], "apparmor_restrict_unprivileged_userns=0"),
            (Step::DetachMounts, EACCES, &[ubuntu], "apparmor_restrict_unprivileged_userns=0"),
            (Step::DetachMounts, EACCES, &[], "apparmor=unconfined"),
            (Step::Mount("/sys"), EPERM, &[ubuntu], "parts of /sys are masked"),
        ] {
            let read = |path: &str| {
                files.iter().find(|it| it.0 == path).map(|it| it.1.to_owned()).unwrap_or_default()
            };
            let remedy = remedy(step, errno, read);
            assert!(remedy.contains(expected), "{step:?} {files:?}: {remedy}");
        }
    }
}
