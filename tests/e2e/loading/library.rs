//! How the library gets into a program, and what it leaves alone there.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;

use uhca_ipc::location;
use uhca_pages::version::{STAMP, VERSION};
use uhca_tests::{Cmd, Output, Pair, Sandbox, Signal};

/// Gives a command a /dev of its own, in which /dev/infiniband/NODE is a link to `target`.
fn with_device_node(command: Cmd, node: &str, target: &str) -> Cmd {
    command.with_mounts(&format!(
        "mkdir -p dev
         mount -t tmpfs -o mode=755 none dev
         for node in full null urandom zero; do
             touch dev/$node
             mount --bind /dev/$node dev/$node
         done
         mkdir -m 755 dev/infiniband
         ln -s {target} dev/infiniband/{node}
         mount --rbind dev /dev"
    ))
}

/// Runs a command on a kernel of a kind that tests/programs/mock_kernel.c describes.
fn on_kernel(sandbox: &Sandbox, kind: &str, command: Cmd) -> Cmd {
    let command = match kind {
        "siw" => with_device_node(command, "uverbs0", "/dev/zero"),
        _ => command,
    };
    command.env("LD_PRELOAD", sandbox.program("mock_kernel")).env("MOCK_KERNEL", kind)
}

/// As [`on_kernel`], with the library preloaded by hand, so that nothing starts a daemon.
fn preloaded(sandbox: &Sandbox, kind: &str, argv: &[&str]) -> Cmd {
    let library = sandbox.product("libuhca.so");
    let both = format!("{} {}", library.display(), sandbox.program("mock_kernel"));
    on_kernel(sandbox, kind, sandbox.command(argv)).env("LD_PRELOAD", both)
}

/// A script that preloads its first argument last, and runs the others.
const BEHIND: &str = r#"LD_PRELOAD="$LD_PRELOAD $0" exec "$@""#;

/// As [`on_kernel`] under `uhca run`, where the kernel has to lie behind the library.
fn run_on_kernel(sandbox: &Sandbox, kind: &str, argv: &[&str]) -> Cmd {
    let command = sandbox.run(["sh", "-c", BEHIND, &sandbox.program("mock_kernel")]).args(argv);
    on_kernel(sandbox, kind, command).env_remove("LD_PRELOAD")
}

/// The names in the output of ibv_devices.
fn names(list: &Output) -> Vec<&str> {
    list.stdout.lines().skip(2).filter_map(|line| line.split_whitespace().next()).collect()
}

#[test]
fn a_program_that_uses_dlopen_and_dlvsym_sends_and_gets_its_cq_event() {
    let sandbox = Sandbox::new(&[]);
    assert_eq!(
        sandbox.run([sandbox.program("dlopen")]).succeed().field("received"),
        "through dlvsym"
    );
}

/// Adds uhca0, and returns what makes commands that load the library as a driver plugin.
fn plain_plugin(sandbox: &Sandbox) -> impl Fn(&[&str]) -> Cmd {
    sandbox.uhca(["link", "add", "uhca0", "netdev", "lo"]).succeed();
    for abi in [34, 57, 59, 64, 65] {
        symlink("libuhca.so", sandbox.product(&format!("libuhca-rdmav{abi}.so"))).unwrap();
    }
    |argv| {
        let command = on_kernel(sandbox, "absent", sandbox.command(argv));
        with_device_node(command, "uhca0", "/dev/full")
            .env("RDMAV_DRIVERS", sandbox.product("libuhca"))
            .env("SYSFS_PATH", location::sysfs_root(&sandbox.runtime_dir()))
    }
}

#[test]
fn a_plain_plugin_lists_the_device_and_delivers_its_events() {
    let sandbox = Sandbox::isolated(&["ibv_asyncwatch", "mount"]);
    let plain = plain_plugin(&sandbox);
    let list = plain(&["ibv_devices"]).succeed();
    assert_eq!(names(&list), ["uhca0"]);
    assert_eq!(plain(&["ibv_devinfo"]).succeed().field("state"), "PORT_ACTIVE (4)");
    assert_eq!(plain(&[&sandbox.program("tables")]).succeed().field("pkey"), "0xffff");

    // The tree has the device under two names, and here both have a node.
    let nodes = location::sysfs_root(&sandbox.runtime_dir()).join("nodes");
    let script = "mount --bind \"$0\" /dev/infiniband && exec ibv_devices";
    let both = plain(&["unshare", "-rm", "sh", "-c", script, nodes.to_str().unwrap()]);
    assert_eq!(both.succeed().stdout, list.stdout);

    // Loaded both ways at once, it lists the same device, once.
    let both = plain(&["uhca", "run", "sh", "-c", BEHIND, &sandbox.program("mock_kernel")]);
    assert_eq!(both.env_remove("LD_PRELOAD").arg("ibv_devices").succeed().stdout, list.stdout);

    let mut watch = plain(&["ibv_asyncwatch"]).spawn();
    watch.wait_for("async event FD");
    sandbox.uhca(["link", "set", "uhca0/1", "down"]).succeed();
    assert!(watch.next_line().contains("IBV_EVENT_PORT_ERR"));
}

#[test]
fn a_plain_plugin_carries_traffic_and_cq_events() {
    let sandbox = Sandbox::isolated(&["ibv_rc_pingpong", "mount"]);
    let side = plain_plugin(&sandbox)(&["ibv_rc_pingpong", "-g", "0", "-e", "-n", "100"]);
    let (_, client) = Pair::start(side.clone(), side, "127.0.0.1").succeed();
    client.assert_contains("100 iters in");
}

#[test]
fn a_plain_plugin_fails_requests_for_unmapped_memory_and_spares_its_owner() {
    let sandbox = Sandbox::isolated(&["mount"]);
    plain_plugin(&sandbox)(&[&sandbox.program("pinned"), "not_preloaded"]).succeed();
}

#[test]
fn the_device_is_listed_whether_or_not_the_kernel_has_rdma() {
    let sandbox = Sandbox::new(&["ibv_devices"]);
    for kind in ["absent", "empty"] {
        let command = run_on_kernel(&sandbox, kind, &["ibv_devices"]);
        let list = command.env("SYSFS_PATH", sandbox.dir()).succeed();
        assert_eq!(names(&list), ["uhca0"], "{kind}");
    }
}

#[test]
fn a_device_of_the_kernel_stays_listed_and_usable() {
    let sandbox = Sandbox::isolated(&["ibv_devices", "mount", "rdma"]);
    sandbox.uhca(["link", "add", "uhca0", "netdev", "lo"]).succeed();
    let list = run_on_kernel(&sandbox, "siw", &["ibv_devices"]).succeed();
    assert_eq!(names(&list), ["siw0", "uhca0"]);
    list.assert_contains("0211223344556677");
    let shown = run_on_kernel(&sandbox, "siw", &["rdma", "-j", "dev"]).succeed().json();
    assert_eq!([&shown[0]["ifname"], &shown[1]["ifname"]], ["siw0", "uhca0"]);

    let program = sandbox.program("kernel_device");
    let used = run_on_kernel(&sandbox, "siw", &[&program, "uhca0"]).succeed();
    let from_the_kernel =
        "index: 7\nfork: safe\nfirmware: 1.2.3\nevent: LID change\nchannel: kernel's\n";
    assert_eq!((&*used.stdout, &*used.stderr), (from_the_kernel, ""));
}

#[test]
fn with_no_daemon_the_library_changes_and_prints_nothing() {
    let sandbox = Sandbox::isolated(&["ibv_devices", "mount"]);
    let program = sandbox.program("kernel_device");
    let outcome = |command: Cmd| {
        let output = command.output();
        (output.status.code(), output.stdout, output.stderr)
    };
    let compare = || {
        let listings = ["absent", "empty", "siw"].map(|kind| (kind, "ibv_devices"));
        for (kind, program) in listings.into_iter().chain([("siw", &*program)]) {
            let without = outcome(on_kernel(&sandbox, kind, sandbox.command([program])));
            assert!(kind == "absent" || without.0 == Some(0), "{without:?}");
            let with = preloaded(&sandbox, kind, &[program]);
            assert_eq!(outcome(with.clone().env_remove(location::RUNTIME_DIR_VAR)), without);
            assert_eq!(outcome(with), without);
        }
    };
    compare();
    assert!(!sandbox.runtime_dir().exists());

    // A daemon that is killed leaves its socket and its files.
    sandbox.uhca(["link", "add", "uhca0", "netdev", "lo"]).succeed();
    sandbox.signal_daemon(Signal::SIGKILL);
    compare();
    assert_eq!(sandbox.daemons(), []);
}

#[test]
fn a_daemon_of_another_version_gets_one_clear_line() {
    let sandbox = Sandbox::new(&["ibv_devices"]);
    sandbox.command(["mkdir", "-m", "700"]).arg(sandbox.runtime_dir()).succeed();
    let mock = sandbox.command([sandbox.program("mock_daemon")]).current_dir(sandbox.runtime_dir());
    let mut daemon = mock.args([location::SOCKET, &(STAMP + (1 << 32)).to_string()]).spawn();
    daemon.wait_for("ready");

    let library = preloaded(&sandbox, "empty", &["ibv_devices"]).succeed();
    assert_eq!(names(&library), [""; 0]);
    let run = sandbox.run(["ibv_devices"]).output();
    assert!(!run.status.success(), "{run}");
    for output in [library, run] {
        assert_eq!(output.stderr.lines().count(), 1, "{output}");
        output.assert_contains(&format!("version {} and this side version {VERSION}", VERSION + 1));
    }
}

#[test]
fn a_later_release_that_moves_the_ops_is_served() {
    let sandbox = Sandbox::new(&[]);
    let program = sandbox.run([&sandbox.program("guest"), "nothing_stays"]);
    let future = sandbox.program("libibverbs_future");
    let log = program.env("LD_PRELOAD", &future).env("UHCA_LOG", "debug").succeed().stderr;
    // The copy that registers first gets the devices.
    let first = log.lines().find(|line| line.contains("Layout")).unwrap();
    assert!(first.contains(&future) && first.contains(r#"("advise_mr", 1)"#), "{first}");
}

#[test]
fn a_later_release_that_changes_an_op_is_refused_in_one_line() {
    let sandbox = Sandbox::new(&["ibv_devices"]);
    let future = sandbox.program("libibverbs_future");
    let command = run_on_kernel(&sandbox, "empty", &["ibv_devices"]);
    let list = command.env("LD_PRELOAD", future).env("CHANGED_OP", "1").succeed();
    // The stock library behind it is served all the same.
    assert_eq!(names(&list), ["uhca0"]);
    assert_eq!(list.stderr.lines().count(), 1, "{list}");
    list.assert_contains("the place of its reg_mr").assert_contains("is unknown");
}

#[test]
fn a_library_is_known_by_its_symbols_and_each_copy_of_libibverbs_is_served() {
    let sandbox = Sandbox::new(&["ldd"]);
    let program = sandbox.program("guest");
    let libraries = sandbox.command(["ldd", &program]).succeed().stdout;
    let stock = libraries.split_whitespace().find(|word| word.contains("/libibverbs.so")).unwrap();
    sandbox.write("libcopy-of-verbs.so", std::fs::read(stock).unwrap());
    assert_eq!(sandbox.run([&program, "second_copy"]).succeed().stderr, "");

    // As pyverbs has them. Preloaded, they come before the real ones.
    let stranger = std::fs::read(sandbox.program("small_buffers")).unwrap();
    let names = ["libibverbs_enums.so", "librdmacm_enums.so"];
    let paths = names.map(|name| sandbox.write(name, &stranger).display().to_string());
    let command = run_on_kernel(&sandbox, "absent", &[&program, "pre_fork"]);
    assert_eq!(command.env("LD_PRELOAD", paths.join(" ")).succeed().stderr, "");
}

#[test]
fn the_library_exports_only_its_hooks_and_needs_only_the_c_runtime() {
    let sandbox = Sandbox::new(&["nm", "readelf"]);
    let inspect =
        |argv: &[&str]| sandbox.command(argv).arg(sandbox.product("libuhca.so")).succeed();
    let exports = inspect(&["nm", "--dynamic", "--defined-only", "--format=just-symbols"]).stdout;
    // The tests of netlink and of the sanitizers, and tests/e2e/memory/pinning.rs show the need for these.
    let others = "__asan_default_options
        socket bind connect getsockname setsockopt send sendto sendmsg
        recv recvfrom recvmsg __recv_chk __recvfrom_chk
        mmap mmap64 munmap mremap madvise mprotect pkey_mprotect shmat shmdt brk sbrk";
    let lookups = "
        open open64 openat openat64 __open_2 __open64_2 __openat_2 __openat64_2
        fopen fopen64 freopen freopen64 opendir scandir scandir64 glob glob64 chdir
        access eaccess euidaccess faccessat getxattr lgetxattr listxattr llistxattr
        stat stat64 lstat lstat64 fstatat fstatat64 statx statfs statfs64
        __xstat __xstat64 __lxstat __lxstat64 __fxstatat __fxstatat64
        readlink readlinkat __readlink_chk __readlinkat_chk
        realpath __realpath_chk canonicalize_file_name";
    let lookups: Vec<_> = lookups.split_whitespace().collect();
    let expected = others.split_whitespace().chain(lookups.iter().copied());
    assert_eq!(BTreeSet::from_iter(exports.lines()), expected.collect());
    let tried = sandbox.run([sandbox.program("exports")]).args(&lookups).succeed();
    assert_eq!(tried.field("needed"), lookups.len().to_string());

    let dynamic = inspect(&["readelf", "--dynamic"]);
    let needed = dynamic.stdout.lines().filter(|line| line.contains("(NEEDED)"));
    let needed: Vec<_> = needed.filter_map(|line| line.split(['[', ']']).nth(1)).collect();
    assert!(needed.contains(&"libc.so.6"), "{dynamic}");
    // Before glibc 2.34, libdl and libpthread are files of their own.
    let runtime = ["libc.so", "libgcc_s.so", "ld-linux", "libdl.so", "libpthread.so"];
    for name in needed {
        assert!(runtime.iter().any(|known| name.starts_with(known)), "{name} in {dynamic}");
    }
    // libibverbs holds pointers into it, so it must survive a dlclose.
    dynamic.assert_contains("NODELETE");
}
