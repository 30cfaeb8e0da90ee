//! What a process costs the machine.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::time::ClockId;
use nix::unistd::Pid;

pub struct Usage {
    /// Of one core.
    pub cpu_percent: f64,
    /// Context switches of all its threads, voluntary or not.
    pub switches: u64,
}

impl Usage {
    /// Watches a process for `period`, without waking it.
    pub fn over(pid: Pid, period: Duration) -> Self {
        let cpu = || cpu_time(pid);
        let (switches_before, cpu_before, start) = (switches(pid), cpu(), Instant::now());
        std::thread::sleep(period);
        Self {
            cpu_percent: 100.0 * (cpu() - cpu_before).div_duration_f64(start.elapsed()),
            // A thread that ends takes its count along, which must not pass for quiet.
            switches: switches(pid).abs_diff(switches_before),
        }
    }
}

/// Unlike the ticks in /proc/PID/stat, this clock resolves a small share in a short time.
pub fn cpu_time(pid: Pid) -> Duration {
    let clock = ClockId::pid_cpu_clock_id(pid).expect("the process's CPU clock");
    clock.now().expect("the process's CPU time").into()
}

pub fn resident_mib(pid: Pid) -> f64 {
    status_field(Path::new(&format!("/proc/{pid}")), "VmRSS:") as f64 / 1024.0
}

pub fn peak_resident_mib(pid: Pid) -> f64 {
    status_field(Path::new(&format!("/proc/{pid}")), "VmHWM:") as f64 / 1024.0
}

fn switches(pid: Pid) -> u64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).expect("the process's threads");
    let fields = ["voluntary_ctxt_switches:", "nonvoluntary_ctxt_switches:"];
    threads.flatten().flat_map(|thread| fields.map(|name| status_field(&thread.path(), name))).sum()
}

fn status_field(dir: &Path, name: &str) -> u64 {
    let status = fs::read_to_string(dir.join("status")).expect("the process's status");
    let number = |line: &str| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok();
    status.lines().find_map(number).unwrap_or_else(|| panic!("no {name} in {}", dir.display()))
}
