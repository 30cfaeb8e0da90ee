//! A daemon takes over from the `state.json` of the first release.

use std::fs;
use std::path::Path;
use std::thread;

use serde_json::{Value, json};
use uhca_control::admin::AdminRequest;
use uhca_control::message::Request;
use uhca_control::restart::{Incarnation, RestartRequest};
use uhca_daemon::{Daemon, Mode, Settings};
use uhca_ipc::client::Client;
use uhca_ipc::location::{Location, LocationKind, STATE};

/// The first release writes this. The text never changes.
const VERSION_1: &str = r#"{"version":1,"incarnations":[7,6],"stays":true,"next_device":3,
    "devices":[{"id":2,"name":"a","guid":5,"made_by":"hand","ports":[{"netdev":"lo",
    "held":true,"hold_down_ms":9,"gids":[[5,"::ffff:127.0.0.1"]],
    "faults":{"loss":1,"duplicate":2,"reorder":3,"delay_us":4,"seed":5}}]}],
    "adopted":[{"name":"absent0","made_by":"configuration","ports":[]}],
    "blocks":[{"block":4,"endpoint":11,"user":1000}],
    "socket_groups":[{"ifindex":1,"ipv6":false,"udp_port":4791,"device":2,"port":1,"first":8,
    "loans":[[1000,11]]}]}"#;

/// Runs a daemon that takes over, and has it leave its state.
fn restart(dir: &Path) {
    let location = Location { dir: dir.to_owned(), kind: LocationKind::Named };
    let (ready, started) = std::sync::mpsc::channel();
    let daemon = thread::spawn(move || {
        let settings = Settings { mode: Mode::User, config: None, standby: None, is_restart: true };
        let daemon = Daemon::start(&location, settings).unwrap();
        ready.send(()).unwrap();
        daemon.run().unwrap();
    });
    started.recv().unwrap();
    let mut client = Client::connect(dir).unwrap();
    let greet = RestartRequest::Greet { last: Some(Incarnation(6)) };
    client.call(&Request::Restart(greet), &[]).unwrap();
    client.call(&Request::Admin(AdminRequest::GiveWay { after_crash: false }), &[]).unwrap();
    daemon.join().unwrap();
}

fn rows(dir: &Path, name: &str) -> Vec<Value> {
    let log = fs::read_to_string(dir.join(name)).unwrap();
    log.lines()
        .skip(1)
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["put"].take())
        .collect()
}

#[test]
fn version_1_is_taken_over_whole() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    fs::write(dir.join(STATE), VERSION_1).unwrap();
    let old: Value = serde_json::from_str(VERSION_1).unwrap();
    restart(dir);
    // The daemon has since found that nobody holds those sockets.
    assert_eq!(rows(dir, "sockets.jsonl")[0], old["socket_groups"][0]);

    restart(dir);
    let mut devices = rows(dir, "devices.jsonl");
    assert!(devices[0]["next_id"].as_u64().unwrap() > 3);
    // lo has further addresses.
    let gids = devices[1]["ethernet"]["ports"][0]["gids"].as_array_mut().unwrap();
    gids.retain(|gid| gid[0] == 5);
    let mut expected = old["devices"][0].clone();
    expected["gid_order"] = json!("uhca");
    assert_eq!(devices[1]["ethernet"], expected);
    devices[2]["adopted"].as_object_mut().unwrap().remove("id");
    assert_eq!(devices[2]["adopted"], old["adopted"][0]);
    assert_eq!(json!(rows(dir, "blocks.jsonl")), old["blocks"]);
    assert_eq!(rows(dir, "holds.jsonl"), [json!({ "order": 0, "hold": 0 })]);
}
