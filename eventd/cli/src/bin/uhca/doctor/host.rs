//! Limits of the host that cost speed, or that stop the middleware above uhca.

use std::fs;
use std::sync::atomic::AtomicU8;

use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use nix::sys::statvfs::{FsFlags, statvfs};
use uhca_ipc::udp;

use super::{Check, probe};
use crate::one_line;

/// The kernel's default limit, and the least that uhca is tested with.
const USUAL_BUFFER_KIB: usize = 208;
/// What uhca asks for.
const WANTED_BUFFER: usize = 4 << 20;
/// Containers often get 64 MiB in all.
const SMALL_SHM_MIB: u64 = 64;

pub(super) fn checks() -> Vec<Check> {
    vec![socket_buffers(), memory_access(), shared_memory()]
}

fn socket_buffers() -> Check {
    const NAME: &str = "socket_buffers";
    let (receive, send) = match granted_buffers() {
        Ok(granted) => granted,
        Err(errno) => {
            let remedy = "allow AF_INET sockets; only RoCE v2 needs them";
            return Check::warning(NAME, format!("cannot try a UDP socket: {errno}"), remedy);
        }
    };
    let finding = format!(
        "of the {} KiB asked for, a socket gets {receive} to receive and {send} to send",
        WANTED_BUFFER >> 10
    );
    if receive.min(send) >= USUAL_BUFFER_KIB {
        return Check::ok(NAME, finding);
    }
    Check::warning(
        NAME,
        format!("{finding}; under {USUAL_BUFFER_KIB}, bursts of RoCE v2 may be lost"),
        format!(
            "on the host, `sysctl net.core.rmem_max={WANTED_BUFFER} net.core.wmem_max={WANTED_BUFFER}`"
        ),
    )
}

/// In KiB. They are tried, since a network namespace may not show the limits in /proc.
fn granted_buffers() -> nix::Result<(usize, usize)> {
    let socket = udp::socket(false)?;
    setsockopt(&socket, sockopt::RcvBuf, &WANTED_BUFFER)?;
    setsockopt(&socket, sockopt::SndBuf, &WANTED_BUFFER)?;
    // The kernel reports twice the size, for its own bookkeeping.
    Ok((getsockopt(&socket, sockopt::RcvBuf)? / 2048, getsockopt(&socket, sockopt::SndBuf)? / 2048))
}

fn memory_access() -> Check {
    const NAME: &str = "memory_access";
    static TARGET: AtomicU8 = AtomicU8::new(1);
    let address = TARGET.as_ptr().expose_provenance().to_string();
    let tried =
        probe::uhca().and_then(|mut uhca| probe::run(uhca.args(["probe", "memory", &address])));
    let Err(error) = tried else {
        return Check::ok(NAME, "this user's processes can copy straight between each other");
    };
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let remedy = match scope.trim() {
        "" | "0" => {
            "allow process_vm_readv and process_vm_writev in the seccomp profile".to_owned()
        }
        scope => format!(
            "kernel.yama.ptrace_scope is {scope}; 0 allows the calls, and also lets any of a user's \
             processes debug the others. A seccomp profile must allow them too"
        ),
    };
    let cause = one_line(&error);
    Check::warning(NAME, format!("{cause}; all works, but large messages are copied twice"), remedy)
}

fn shared_memory() -> Check {
    const NAME: &str = "dev_shm";
    const USERS: &str = "uhca's rings are memfds and take none of it, but MPI and UCX use it";
    let (is_enough, state) = match statvfs("/dev/shm") {
        Ok(it) if it.flags().contains(FsFlags::ST_RDONLY) => (false, "is read-only".to_owned()),
        Ok(it) if it.blocks() == 0 => (true, "has no limit".to_owned()),
        Ok(it) => {
            let [free, size] = [it.blocks_available(), it.blocks()]
                .map(|blocks| (blocks * it.fragment_size()) >> 20);
            (free > SMALL_SHM_MIB, format!("has {free} of {size} MiB free"))
        }
        Err(errno) => (false, format!("cannot be used ({})", errno.desc())),
    };
    let finding = format!("/dev/shm {state}; {USERS}");
    if is_enough {
        return Check::ok(NAME, finding);
    }
    let remedy = "for those, `mount -o remount,rw,size=1G /dev/shm`, or start the container with --shm-size=1g";
    Check::warning(NAME, finding, remedy)
}
