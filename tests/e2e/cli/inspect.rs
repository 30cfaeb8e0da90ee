//! `uhca resource` and `uhca statistic`.

use serde_json::{Value, json};
use uhca_pages::counters::Counter;
use uhca_tests::{Host, Process, Sandbox, Signal, Watch, wait_until};

/// Starts tests/programs/holder.c. Also returns what it says of its objects.
fn holder(host: &Host, more_qps: u32, name: &str) -> (Process, Value) {
    let mut process = host.run([&host.program("holder"), &more_qps.to_string(), name]).spawn();
    let facts = serde_json::from_str(&process.wait_for("{")).unwrap();
    (process, facts)
}

fn text(host: &Host, command: &str) -> String {
    host.uhca(command.split(' ')).succeed().stdout
}

fn listing(host: &Host, command: &str) -> Value {
    host.uhca(command.split(' ')).arg("--json").succeed().json()
}

fn find<'a>(list: &'a Value, field: &str, value: &Value) -> &'a Value {
    let found = list.as_array().unwrap().iter().find(|item| item[field] == *value);
    found.unwrap_or_else(|| panic!("no {field} {value} in {list}"))
}

#[test]
fn resource_lists_what_a_program_made() {
    let sandbox = Sandbox::new(&[]);
    let name = "a \"b\"\n\x1b[1m";
    let (program, facts) = holder(&sandbox, 1, name);
    let pid = program.pid().as_raw();
    let all = listing(&sandbox, "resource");
    assert_eq!(
        all["devices"],
        json!([{"name": "uhca0", "processes": 1, "qps": 3, "cqs": 2, "mrs": 2}])
    );
    let process = find(&all["processes"], "pid", &pid.into());
    assert_eq!((&process["comm"], &process["answered"]), (&name.into(), &true.into()));
    assert_eq!(
        *find(&process["qps"], "lqpn", &facts["a"]),
        json!({"device": "uhca0", "port": 1, "lqpn": facts["a"], "rqpn": facts["b"],
            "rgid": "::ffff:127.0.0.1", "type": "RC", "state": "RTS", "rq_psn": 0, "sq_psn": 1,
            "pdn": facts["pd"]})
    );
    let fresh = find(&process["qps"], "type", &"UD".into());
    assert_eq!(json!([fresh["state"], fresh["port"], fresh["rqpn"]]), json!(["RESET", null, null]));
    for waiting in [0, 1] {
        assert_eq!(find(&process["cqs"], "waiting", &waiting.into())["cqe"], facts["cqe"]);
    }
    assert_eq!(
        *find(&process["mrs"], "key", &facts["key"]),
        json!({"device": "uhca0", "key": facts["key"], "address": facts["address"],
            "iova": facts["address"], "length": 4096, "pdn": facts["pd"],
            "access": ["local_write", "remote_write", "remote_read"]})
    );

    let owner = format!(r#" pid {pid} comm a \"b\"\n\u{{1b}}[1m"#);
    for (filter, count) in [("qp", 3), ("qp link uhca0/1", 2), ("cq dev uhca0", 2), ("mr pid 1", 0)]
    {
        let lines = text(&sandbox, &format!("resource show {filter}"));
        assert_eq!(lines.lines().count(), count, "{lines}");
        assert!(lines.lines().all(|it| it.starts_with(&filter[..2]) && it.ends_with(&owner)));
    }
    program.succeed();
    assert_eq!(listing(&sandbox, "resource")["processes"], json!([]));
}

#[test]
fn resource_lists_65536_qps() {
    let sandbox = Sandbox::new(&[]);
    let _program = holder(&sandbox, 65_534, "many");
    let lines = text(&sandbox, "resource");
    assert_eq!(lines.lines().next(), Some("dev uhca0 processes 1 qp 65536 cq 2 mr 2"));
    assert_eq!(lines.lines().filter(|line| line.starts_with("qp ")).count(), 65_536);
}

#[test]
fn a_stopped_process_is_named_and_hides_no_other() {
    let sandbox = Sandbox::new(&["ibv_asyncwatch"]);
    let (mut stopped, _) = holder(&sandbox, 0, "stopped");
    let _running = holder(&sandbox, 0, "running");
    // It has no progress thread, and no objects.
    let _watch = Watch::start(&sandbox, "lo", "uhca0");
    stopped.signal(Signal::SIGSTOP);
    let line = format!("\nnot-answering dev uhca0 pid {} comm stopped\n", stopped.pid());
    let mut lines = String::new();
    wait_until("the process to stop", || {
        lines = text(&sandbox, "resource");
        lines.contains(&line)
    });
    assert!(lines.starts_with("dev uhca0 processes 3 qp 2 cq 2 mr 2\n"), "{lines}");
    assert_eq!(lines.matches("not-answering").count(), 1, "{lines}");
    stopped.signal(Signal::SIGCONT);
    assert_eq!(listing(&sandbox, "resource")["devices"][0]["qps"], 4);
    stopped.succeed();
}

#[test]
fn counters_outlast_programs_but_not_their_device() {
    let sandbox = Sandbox::isolated(&[]);
    sandbox.veth("v0", "v1");
    let add = "link add uhca0 netdev lo netdev v0";
    let bytes = || {
        let ports = listing(&sandbox, "statistic");
        let count = |port: usize, name| ports[port]["counters"][name].as_u64().unwrap();
        [count(0, "tx_bytes"), count(0, "rx_bytes"), count(1, "tx_bytes")]
    };
    text(&sandbox, add);
    let (first, _) = holder(&sandbox, 0, "first");
    assert_eq!(bytes(), [100, 100, 0]);
    first.succeed();
    let (second, _) = holder(&sandbox, 0, "second");
    assert_eq!(bytes(), [200, 200, 0]);
    second.succeed();
    assert_eq!(bytes(), [200, 200, 0]);

    let zeros: Vec<_> = Counter::ALL.iter().map(|it| format!("{} 0", it.name())).collect();
    let line = format!("link uhca0/2 {}\n", zeros.join(" "));
    assert_eq!(text(&sandbox, "statistic show link uhca0/2"), line);
    text(&sandbox, "link delete uhca0");
    text(&sandbox, add);
    assert_eq!(bytes(), [0, 0, 0]);
}

#[test]
fn no_daemon_is_an_empty_list_and_a_bad_filter_an_error() {
    let sandbox = Sandbox::new(&[]);
    assert_eq!(listing(&sandbox, "statistic"), json!([]));
    assert_eq!(
        listing(&sandbox, "resource"),
        json!({"devices": [], "processes": [], "cm_ids": []})
    );
    assert_eq!(sandbox.daemon_pid(), None);
    text(&sandbox, "link add one netdev lo");
    for (command, cause) in [
        ("resource show ah", "cannot use \"ah\""),
        ("resource show qp link", "cannot use \"link\""),
        ("resource show pid me", "\"me\" is not a process id"),
        ("resource show link two", "\"two\""),
        ("statistic show link one/2", "one has no port 2"),
        ("statistic show pid 1", "not by process"),
    ] {
        let output = sandbox.uhca(command.split(' ')).output();
        assert_eq!(output.assert_contains(cause).status.code(), Some(1), "{output}");
    }
}

#[test]
fn resource_lists_what_a_child_made_on_an_inherited_context() {
    let sandbox = Sandbox::new(&[]);
    let holder = sandbox.run([&sandbox.program("holder"), "0", "child"]);
    let mut program = holder.env("IN_CHILD", "1").spawn();
    program.wait_for("{");
    assert_eq!(listing(&sandbox, "resource")["devices"][0]["qps"], 2);
    program.succeed();
}
