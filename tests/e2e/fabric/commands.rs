//! `uhca fabric`, `uhca monitor --mads` and `uhca doctor`.

use serde_json::{Value, json};
use uhca_tests::{Cmd, Fabric, Host, Process, Sandbox, Signal, wait_until};

fn uhca(host: &Host, line: &str) -> Cmd {
    host.uhca(line.split(' '))
}

/// A shell line in the host's directory, in which `$0` is `uhca`.
fn shell(host: &Host, line: &str) -> Cmd {
    host.command(["sh", "-ec", line]).arg(host.product("uhca")).current_dir(host.dir())
}

#[track_caller]
fn assert_refused(command: Cmd, cause: &str) {
    let output = command.output();
    output.assert_contains(cause);
    assert_eq!((output.status.code(), output.stderr.lines().count()), (Some(1), 1), "{output}");
}

/// The checks that fail, which must agree with the exit status.
fn failures(host: &Host) -> Vec<Value> {
    let output = uhca(host, "doctor --json").output();
    let mut checks = output.json().as_array().unwrap().clone();
    checks.retain(|check| check["status"] == "failure");
    assert_eq!(output.status.code(), Some(i32::from(!checks.is_empty())), "{output}");
    checks.retain(|check| check["area"] == "fabric");
    checks
}

#[track_caller]
fn wait_for_failures(host: &Host, names: &[&str]) {
    wait_until(&format!("the failures {names:?}"), || {
        failures(host).iter().map(|check| check["name"].as_str().unwrap()).eq(names.iter().copied())
    });
}

fn monitor(host: &Host, line: &str) -> Process {
    let mut monitor = uhca(host, line).spawn();
    monitor.wait_for("listening for management datagrams");
    monitor
}

#[test]
fn a_generated_fabric_is_loaded_shown_changed_and_unloaded() {
    let sandbox = Sandbox::new(&[]);
    shell(&sandbox, "\"$0\" fabric generate --hcas 4 --ports 8 | \"$0\" fabric load -").succeed();
    let generated = uhca(&sandbox, "fabric generate --hcas 4 --ports 8").succeed().stdout;
    assert_eq!(uhca(&sandbox, "fabric show --topology").succeed().stdout, generated);
    let again = uhca(&sandbox, "fabric load").arg(sandbox.write("again", generated));
    assert_refused(again, "loaded already");

    uhca(&sandbox, "fabric cable node0001/1 down").succeed();
    let pulled =
        "    port 1 state DOWN physical_state POLLING to \"node0001 HCA-1\"/1 4xEDR pulled\n";
    uhca(&sandbox, "fabric").succeed().assert_contains(pulled);
    uhca(&sandbox, "fabric cable leaf01/1 up").succeed();
    let nodes = uhca(&sandbox, "fabric show --json").succeed().json()["nodes"].take();
    let address =
        json!({"guid": "0x0200000100000051", "lid": 0, "lmc": 0, "sm_lid": 0, "is_sm": false});
    let cable = json!({"guid": nodes[2]["guid"], "description": "leaf01", "port": 1, "rate": "4xEDR", "pulled": false});
    let port = json!({"port": 1, "state": "INIT", "physical_state": "LINK_UP", "address": address, "cable": cable});
    assert_eq!((&nodes[4]["kind"], &nodes[4]["ports"]), (&json!("hca"), &json!([port])));

    assert_refused(uhca(&sandbox, "fabric cable leaf01 down"), "is not NODE/PORT");
    assert_refused(uhca(&sandbox, "fabric cable leaf09/1 down"), "no node \"leaf09\"");
    assert_refused(uhca(&sandbox, "fabric cable leaf01/9 down"), "no port 9");
    assert_refused(uhca(&sandbox, "fabric generate --hcas 17 --ports 4"), "up to 16 HCAs");
    uhca(&sandbox, "fabric unload").succeed();
    for line in ["fabric show", "fabric unload", "fabric cable leaf01/1 up"] {
        assert_refused(uhca(&sandbox, line), "no fabric is loaded");
    }
}

#[test]
fn includes_are_found_beside_the_file_and_an_error_in_one_loads_nothing() {
    let sandbox = Sandbox::new(&[]);
    let main = sandbox.write("main", "Hca 1 \"a\"\n[1] \"b\"\ninclude \"rest\"\ndo Dump\n");
    let load = || uhca(&sandbox, "fabric load").arg(&main).current_dir("/");
    assert_refused(load(), "main:3: cannot include \"rest\": No such file");
    sandbox.write("rest", "Hca 1 \"b\"\n[2] \"a\"\n");
    assert_refused(load(), "rest:2: \"b\" has no port 2");
    assert_refused(uhca(&sandbox, "fabric load").arg(sandbox.dir()), "Is a directory");
    assert_refused(uhca(&sandbox, "fabric show"), "no fabric is loaded");
    sandbox.write("rest", "Hca 1 \"b\"\n[1] \"a\"\n");
    load().succeed().assert_contains("main:4: `do Dump` is ignored");
    uhca(&sandbox, "fabric show").succeed().assert_contains("to \"b\"/1 4xSDR");
}

#[test]
fn graphviz_draws_a_description_as_it_is_written() {
    let sandbox = Sandbox::new(&["dot"]);
    let text = Fabric::topology("two-spine").replace("spine01", r#"\N "x"] &lt;\"#);
    uhca(&sandbox, "fabric load").arg(sandbox.write("odd", text)).succeed();
    let picture = shell(&sandbox, "\"$0\" fabric show --dot | dot -Tsvg").succeed();
    picture.assert_contains(r">\N &quot;x&quot;] &amp;lt;\<");
    let count = |class| picture.stdout.matches(&format!("class=\"{class}\"")).count();
    assert_eq!((count("node"), count("edge")), (8, 8));
}

#[test]
fn opensms_ftree_engine_routes_generated_trees() {
    for size in ["--hcas 2", "--hcas 7 --ports 6", "--hcas 23 --ports 6"] {
        let sandbox = Sandbox::new(&[]);
        let text = uhca(&sandbox, &format!("fabric generate {size}")).succeed().stdout;
        let fabric = Fabric::load(sandbox, &text);
        let log = fabric.manage("routing_engine ftree").kill_without_errors();
        log.assert_contains("ftree tables configured on all switches");
    }
}

#[test]
fn the_monitor_shows_datagrams_with_their_answers_or_why_they_have_none() {
    let fabric = Fabric::new("one-switch", &["smpquery", "sminfo", "saquery"]);
    let mut text = monitor(&fabric.sandbox, "monitor --mads");
    fabric.query("smpquery -D nodedesc 0,1,2");
    let request = text.wait_for("Get NodeDescription");
    assert!(request.contains("\"node0001 HCA-1\"/1 > \"node0002 HCA-1\"/1 SubnDR"), "{request}");
    assert!(text.next_line().ends_with("path 0,1,2 data[description=\"node0002 HCA-1\"]"));
    fabric.on(Fabric::FIRST, "smpquery -t 20 -D nodedesc 0,1,5").output();
    assert!(text.wait_for("path 0,1,5").ends_with("LOST: the link is down"));
    fabric.on(Fabric::FIRST, "sminfo -D 0,1,2").output();
    assert!(text.wait_for("LOST: nothing there takes it").contains(" Get SMInfo"));
    assert!(text.next_line().ends_with("status \"unsupported attribute\""));

    let _manager = fabric.manage("");
    let mut objects = monitor(&fabric.sandbox, "monitor --mads --json");
    fabric.on("node0002", "saquery NR").succeed();
    let mut next = |part| serde_json::from_str::<Value>(&objects.wait_for(part)).unwrap();
    let (request, answer) = (next("\"GetTable\""), next("\"GetTableResp\""));
    assert_eq!((&answer["tid"], &answer["end"]), (&request["tid"], &request["from"]));
    // Three records of 112 bytes, and the SA's header in each of two segments.
    let rmpp = json!({"type": "DATA", "segment": 1, "first": 1, "last": 0, "length": 376});
    assert_eq!((&answer["attribute"], &answer["rmpp"]), (&json!("NodeRecord"), &rmpp));
    assert_eq!(answer["sa"]["attribute_offset"], 14);
    let nodes = ["switch01", "node0001 HCA-1", "node0002 HCA-1"];
    assert!(nodes.contains(&answer["data"]["description"].as_str().unwrap()), "{answer}");
    assert_eq!(next("\"ACK\"")["rmpp"]["segment"], 1);
}

#[test]
fn the_doctor_follows_a_fabric_through_its_troubles() {
    let fabric = Fabric::new("two-spine", &[]);
    let host = &fabric.sandbox;
    let output = uhca(host, "doctor").output();
    output.assert_contains("FAILURE fabric manager: no subnet manager runs");
    output
        .assert_contains("remedy: start one, as with `uhca run --node 0x0200000100000040 opensm`");

    let inactive = fabric.start_manager(Fabric::FIRST, "sm_inactive TRUE");
    wait_for_failures(host, &["master"]);
    fabric.cable("node0001/1", "down");
    wait_for_failures(host, &["manager_link"]);
    fabric.cable("node0001/1", "up");
    inactive.kill();

    let mut manager = fabric.manage("");
    wait_for_failures(host, &[]);
    ["leaf02/3", "leaf02/4"].into_iter().for_each(|port| fabric.cable(port, "down"));
    wait_for_failures(host, &["islands"]);
    fabric.cable("leaf02/3", "up");
    wait_for_failures(host, &[]);
    manager.process.signal(Signal::SIGSTOP);
    fabric.cable("leaf02/4", "up");
    wait_for_failures(host, &["ports"]);
    manager.kill();
    wait_for_failures(host, &["manager"]);
    uhca(host, "fabric unload").succeed();
    assert_eq!(failures(host), [] as [Value; 0]);
}
