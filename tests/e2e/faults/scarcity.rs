//! Too few file descriptors, too little memory, and full file systems.

use nix::sys::resource::{Resource, getrlimit};
use uhca_ipc::location::RUNTIME_DIR_VAR;
use uhca_tests::{Sandbox, Setting, all_cores, skip};

use super::case;

cases! {
    on [shared_memory, wire] {
        each_step_survives_a_lack_of_files,
        each_step_survives_a_lack_of_address_space,
        each_step_survives_an_empty_heap,
    }
}

fn each_step_survives_a_lack_of_files(setting: &Setting) {
    case(setting, "scarcity", "files").succeed();
}

fn each_step_survives_a_lack_of_address_space(setting: &Setting) {
    case(setting, "scarcity", "memory").succeed();
}

fn each_step_survives_an_empty_heap(setting: &Setting) {
    case(setting, "scarcity", "heap").succeed();
}

#[test]
fn an_empty_heap_is_survived_under_seccomp() {
    let sandbox = Sandbox::new(&[]);
    let [deny, scarcity] = ["deny_process_vm", "scarcity"].map(|name| sandbox.program(name));
    sandbox.run([&deny, &scarcity, "heap"]).succeed();
}

#[test]
fn objects_and_requests_are_refused_when_memory_runs_out() {
    let setting = Setting::shared_memory(&[]);
    // With one arena, malloc has no address space set aside.
    case(&setting, "scarcity", "hoarding").env("MALLOC_ARENA_MAX", "1").succeed();
}

#[test]
fn a_server_with_1024_files_serves_2000_clients() {
    let setting = Setting::shared_memory(&[]);
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    if hard_limit < 16_384 {
        skip("the daemon needs 16,384 files, and `ulimit -Hn` is lower");
    }
    let _cores = all_cores();
    case(&setting, "crowd", "many_clients").succeed();
}

#[test]
fn a_program_that_has_no_file_left_gets_new_peers() {
    let setting = Setting::shared_memory(&[]);
    case(&setting, "crowd", "no_files_left").succeed();
}

#[test]
fn limits_on_file_sizes_and_threads_fail_a_verb_and_nothing_else() {
    let setting = Setting::shared_memory(&[]);
    case(&setting, "crowd", "small_file_limit").succeed().assert_contains("ulimit -f");
    case(&setting, "crowd", "no_threads_left").succeed();
}

#[test]
fn a_full_dev_shm_does_not_matter() {
    let sandbox = Sandbox::isolated(&["mount"]);
    let fill =
        "mount -t tmpfs -o size=4k,nr_inodes=2 full /dev/shm; head -c 4096 /dev/zero >/dev/shm/all";
    sandbox.run([sandbox.program("cancel")]).with_mounts(fill).succeed();
}

#[test]
fn a_full_runtime_directory_gives_an_error_that_says_so() {
    let sandbox = Sandbox::isolated(&["mount"]);
    let run = |room: &str| {
        let mount = format!("mkdir -p small; mount -t tmpfs -o {room} small small");
        let dir = sandbox.dir().join("small/run");
        let command = sandbox.run([sandbox.program("cancel")]).env(RUNTIME_DIR_VAR, dir);
        let output = command.with_mounts(&mount).output();
        if !output.status.success() {
            assert!(output.status.code().is_some() && !output.stderr.contains("panic"), "{output}");
            assert!(output.stderr.contains("No space left"), "{room}: {output}");
        }
        output.status.success()
    };
    for count in [1, 2, 3, 4, 5, 6, 8, 100] {
        assert!(!run(&format!("nr_inodes={count}")));
    }
    assert!((0..7).any(|power| run(&format!("size={}k", 4 << (2 * power)))));
}

#[test]
fn programs_go_on_when_the_runtime_directory_fills_up() {
    let sandbox = Sandbox::isolated(&["mount"]);
    let script = "uhca link add uhca0 netdev lo; cat /dev/zero >small/all || uhca run -- \"$0\"";
    let command = sandbox.command(["sh", "-ec", script, &sandbox.program("cancel")]);
    let command = command.env(RUNTIME_DIR_VAR, sandbox.dir().join("small/run"));
    let output =
        command.with_mounts("mkdir small; mount -t tmpfs -o size=1m small small").succeed();
    assert!(output.stderr.contains("No space left"), "{output}");
}
