//! `uhca run --strict`. Each misuse is a case of a C program, which also has its corrected twin.

use uhca_tests::{Cmd, Output, Sandbox, Setting, cm_pair, repository, require, require_root};

const STATUS: i32 = 66;

fn case(setting: &Setting, name: &str) -> Cmd {
    setting.server(&[&setting.sandbox.program("misuse"), name]).env("UHCA_STRICT", "1")
}

#[track_caller]
fn assert_no_report(output: &Output) {
    let is_report = |line: &str| line.contains("strict: ") && !line.contains("left at exit");
    assert!(!output.stderr.lines().any(is_report), "{output}");
}

/// Checks with addr2line that the report has each line that the program marks for this case.
fn assert_sites(sandbox: &Sandbox, name: &str, report: &Output) {
    require(&["addr2line"]);
    let program = sandbox.program("misuse");
    let source = std::fs::read_to_string(repository().join("tests/programs/misuse.c")).unwrap();
    let mut marks = 0;
    for (index, line) in source.lines().enumerate() {
        let mark = line.split_once("; /* ").and_then(|(_, mark)| mark.split_once(": "));
        let Some((what, _)) = mark.filter(|(_, cases)| cases.split(' ').any(|it| it == name))
        else {
            continue;
        };
        let heading = format!("  {what} at:");
        let frames = report.stderr.lines().skip_while(|line| *line != heading).skip(1);
        let frames: Vec<_> = frames.take_while(|line| line.starts_with("    #")).collect();
        assert!(frames.iter().any(|frame| frame.contains(" main (")), "{what}: {report}");
        let offsets = frames.iter().filter_map(|frame| frame.split_once("/misuse+"));
        let offsets = offsets.map(|(_, offset)| offset.trim_end_matches(')'));
        let places = sandbox.command(["addr2line", "-ie", &program]).args(offsets).succeed();
        let wanted = format!("misuse.c:{}", index + 1);
        let is_named = places.stdout.split_whitespace().any(|place| place.ends_with(&wanted));
        assert!(is_named, "no {wanted} in {places}, from {report}");
        marks += 1;
    }
    assert!(marks > 0, "no line is marked for {name}");
}

fn reported(setting: &Setting, name: &str, texts: &[&str]) {
    let report = case(setting, name).output();
    assert_eq!(report.status.code(), Some(STATUS), "{report}");
    for text in texts {
        report.assert_contains(text);
    }
    assert_sites(&setting.sandbox, name, &report);
    assert_no_report(&case(setting, name).env("FIXED", "1").succeed());
}

fn passes(setting: &Setting, name: &str) {
    assert_no_report(&case(setting, name).succeed());
}

const FULL: &str = "a send queue is full of unsignalled requests\n  QP ";
const CHANGED: &str = "a send buffer changed after it was posted\n  QP ";
const STALE: &str = "a key is used whose memory was freed or unmapped\n  QP ";
const OUTSIDE: &str = "is not inside region";

cases! {
    on [shared_memory, wire] {
        never_signalled => reported("never_signalled", &[FULL, "0x77 (RDMA write): 64 of 64"]),
        changed => reported("changed", &[CHANGED, "request 0x77 (send), entry 0"]),
        unmapped_for_peer => reported("unmapped_for_peer", &[STALE, "an RDMA write of its peer"]),
        fair_reuse => passes("fair_reuse"),
        last_word => passes("last_word"),
    }
    on [shared_memory] {
        never_signalled_ex => reported("never_signalled_ex", &[FULL]),
        changed_late => reported("changed_late", &[CHANGED]),
        changed_ex => reported("changed_ex", &[CHANGED]),
        freed => reported("freed", &[STALE, "request 0x77 (RDMA write)"]),
        unmapped_under_receive => reported("unmapped_under_receive", &[STALE]),
        deregistered => reported("deregistered", &["after its region was deregistered"]),
        outside => reported("outside", &[OUTSIDE, "request 0x77 (RDMA read)"]),
        outside_receive => reported("outside_receive", &[OUTSIDE, "request 0x1 (receive)"]),
        outside_srq => reported("outside_srq", &[OUTSIDE, "\n  SRQ "]),
        overrun => reported("overrun", &["a CQ overran\n  CQ ", "send request 0x77 of QP"]),
        unacknowledged => reported("unacknowledged", &["events unacknowledged\n  CQ ", ": 1 read"]),
        unacknowledged_cm => reported("unacknowledged_cm", &["unacknowledged\n  rdma_cm id "]),
        over_memlock => reported("over_memlock", &["RLIMIT_MEMLOCK\n  MR ", "786432 in all"]),
        paced_by_enomem => passes("paced_by_enomem"),
        on_demand => passes("on_demand"),
        refused_by_peer => passes("refused_by_peer"),
    }
}

#[test]
fn each_way_to_start_a_program_takes_the_option() {
    let sandbox = Sandbox::new(&[]);
    let argv = [&sandbox.program("misuse"), "freed"];
    assert_eq!(sandbox.run(argv).succeed().stderr, "");
    sandbox.write("script", "uhca-script 1\n");
    let from_env = ["sh", "-c", "eval \"$(uhca env --strict)\" && exec \"$@\"", "sh"];
    for command in [
        sandbox.run_with(["--strict"], argv),
        sandbox.run_with(["--strict", "--sandbox"], argv),
        sandbox.uhca(["inject", "script", "script", "--strict", "--"]).args(argv),
        sandbox.command(from_env).args(argv),
    ] {
        let output = command.output();
        assert_eq!(output.assert_contains(STALE).status.code(), Some(STATUS), "{output}");
    }
}

#[test]
fn the_monitor_shows_a_misuse() {
    let setting = Setting::shared_memory(&[]);
    let _daemon = setting.sandbox.start_daemon();
    let mut monitor = setting.sandbox.uhca(["monitor"]).spawn();
    monitor.wait_for("listening");
    case(&setting, "changed").output();
    let line = monitor.wait_for("MISUSE");
    assert!(line.contains("uhca0") && line.contains("a send buffer changed"), "{line}");
}

#[test]
fn an_injected_failure_is_no_misuse_but_may_lead_to_one() {
    let sandbox = Sandbox::new(&[]);
    let argv = [&sandbox.program("misuse"), "bad_error_path"];
    let injected = ["--strict", "--fail", "completion:1:LOC_PROT_ERR"];
    let output = sandbox.run_with(injected, argv).succeed();
    assert_eq!(output.field("status"), "local protection error");
    assert_no_report(&output);

    let sweep = "inject sweep --strict --call ibv_reg_mr --allow-leaks --".split(' ');
    let output = sandbox.uhca(sweep).args(argv).output();
    output.assert_contains("misused verbs").assert_contains("--strict");
    assert_eq!(output.status.code(), Some(1), "{output}");
}

#[test]
fn objects_left_at_exit_are_listed_without_failing() {
    let setting = Setting::shared_memory(&[]);
    let listed = "strict: left at exit: 1 CQ, 1 MR, 1 PD, 1 QP, 1 context\n";
    case(&setting, "left_behind").succeed().assert_contains(listed);
    assert_eq!(case(&setting, "left_behind").env("FIXED", "1").succeed().stderr, "");
}

#[test]
fn cap_ipc_lock_exempts_only_in_the_initial_user_namespace() {
    require_root("CAP_IPC_LOCK");
    let sandbox = Sandbox::isolated(&["unshare"]);
    let argv = [&sandbox.program("misuse"), "over_memlock"];
    let run = ["uhca", "run", "--strict", "--"];
    let _daemon = sandbox.start_daemon();
    assert_no_report(&sandbox.admin(run).args(argv).succeed());
    let nested = sandbox.run_with(["--strict"], ["unshare", "--map-root-user"]).args(argv).output();
    assert_eq!(nested.status.code(), Some(STATUS), "{nested}");
}

#[test]
fn stock_programs_get_no_report() {
    let setting = Setting { run_options: &["--strict"], ..Setting::isolated_shared_memory(&[]) };
    let words = |line: &'static str| line.split(' ').collect::<Vec<_>>();
    let mut outputs = Vec::new();
    for line in [
        "ibv_rc_pingpong -g 0 -n 100 -c -N -t",
        "ibv_srq_pingpong -g 0 -n 100 -c -e",
        "ib_write_lat -x 0 -F -n 100 -s 4096",
    ] {
        require(&words(line)[..1]);
        outputs.push(setting.pair(&words(line)).succeed());
    }
    require(&["rping"]);
    let _daemon = setting.sandbox.uhca(["env"]).succeed();
    let server = setting.server(&words("rping -s -C 20 -V -a 127.0.0.1"));
    outputs.push(cm_pair(server, setting.client(&words("rping -c -C 20 -V -a 127.0.0.1"))));
    outputs.into_iter().flat_map(<[_; 2]>::from).for_each(|output| assert_no_report(&output));
}
