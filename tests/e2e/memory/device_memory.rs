//! Device memory, null regions and dma-bufs. Each test is a case of tests/programs/device_memory.c.

use uhca_tests::{Cable, Cmd, Sandbox, Setting, Signal, wait_until};

fn case(setting: &Setting, name: &str) -> Cmd {
    setting.server(&[&setting.sandbox.program("device_memory"), name]).env("UHCA_LOG", "warn")
}

/// Runs a case with direct access, in strict mode, which has none, and on the wire.
fn passes_on_every_path(name: &str) {
    let local = Setting::shared_memory(&[]);
    case(&local, name).succeed();
    case(&local, name).env("UHCA_STRICT", "1").succeed();
    case(&Setting::wire(&[]), name).succeed();
}

#[test]
fn device_memory_serves_every_kind_of_request() {
    passes_on_every_path("dm_traffic");
}

#[test]
fn a_null_region_gives_zeros_and_discards_but_not_for_peers() {
    passes_on_every_path("null_region");
}

#[test]
fn a_region_on_a_descriptor_outlives_it_and_the_programs_mapping() {
    passes_on_every_path("dmabuf_traffic");
}

#[test]
fn they_work_with_lost_packets_and_in_a_capture() {
    let host = Sandbox::new(&[]);
    host.uhca(["link", "add", "uhca0", "netdev", "lo"]).succeed();
    host.uhca(["inject", "packets", "uhca0/1", "--loss", "0.2%", "--duplicate", "1%"]).succeed();
    for name in ["dm_traffic", "null_region"] {
        let file = format!("{name}.pcap");
        host.run_with(["--capture", &file], [&host.program("device_memory"), name]).succeed();
        let size = host.dir().join(file).metadata().unwrap().len();
        assert!(size > 6 * 128 * 1024, "the capture of {name} has only {size} bytes");
    }
}

#[test]
fn a_loaded_driver_sends_from_them_with_no_stray_dma() {
    let host = Sandbox::new(&["ibv_devinfo"]);
    let cable = Cable::new(&host, "cable");
    cable.link_add(&host, "uhca0", "address 192.0.2.1/24").succeed();
    cable.link_add(&host, "uhca1", "address 192.0.2.2/24").succeed();
    let is_up =
        || host.run(["ibv_devinfo", "-d", "uhca0"]).succeed().stdout.contains("PORT_ACTIVE");
    wait_until("the link", is_up);
    for name in ["dm_traffic", "null_region", "dmabuf_traffic"] {
        host.run([&host.program("device_memory"), name]).succeed();
    }
}

#[test]
fn a_truncated_file_fails_the_request_and_spares_the_program() {
    passes_on_every_path("truncated");
}

#[test]
fn bad_arguments_get_the_errors_of_hardware() {
    let setting = Setting::shared_memory(&[]);
    case(&setting, "dm_checks").succeed().assert_contains("bytes of device memory are free");
    case(&setting, "dmabuf_checks").succeed().assert_contains("does not lie inside the file");
}

#[test]
fn the_regions_are_listed_outlast_a_restart_and_are_counted_at_exit() {
    let host = Sandbox::new(&["prlimit"]);
    // None of them counts against the limit, which the dma-buf exceeds.
    let argv = ["prlimit", "--memlock=65536", &host.program("device_memory"), "held"];
    let mut program = host.run_with(["--strict"], argv).spawn();
    program.wait_for("registered");
    let listing = host.uhca(["resource", "show", "mr"]).succeed();
    listing.assert_contains("iova 0x0 length 40 ");
    listing.assert_contains("iova 0x7000000 length 67108864 ");
    listing.assert_contains(&format!("iova 0x0 length {} ", u64::MAX));
    let old = host.daemon_pid();
    host.signal_daemon_alone(Signal::SIGKILL);
    let is_back = || host.daemon_pid().is_some_and(|pid| Some(pid) != old);
    wait_until("the daemon's return", is_back);
    program.send_line("");
    program.succeed().assert_contains("left at exit: 2 CQs, 1 DM, 5 MRs, 2 PDs, 2 QPs, 1 context");
}

#[test]
fn strict_mode_sees_device_memory_change_under_a_send() {
    let report = case(&Setting::shared_memory(&[]), "overwritten").env("UHCA_STRICT", "1").output();
    assert_eq!(report.status.code(), Some(66), "{report}");
    report.assert_contains("a send buffer changed after it was posted");
}

#[test]
fn each_call_can_be_failed() {
    let host = Sandbox::new(&[]);
    let calls = "alloc_dm reg_dm_mr reg_dmabuf_mr alloc_null_mr import_device import_pd import_mr \
        import_dm memcpy_to_dm memcpy_from_dm free_dm";
    let options = calls.split_whitespace().map(|call| format!("--fail=ibv_{call}:1"));
    host.run_with(options, [&host.program("device_memory"), "failing"]).succeed();
}
