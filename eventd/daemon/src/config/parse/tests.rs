use super::*;

const SAMPLE: &str = "version = 1\npoll_interval_ms = 7\n\
    [[device]]\nname = 'a'\nnetdevs = ['x', 'y']\nhold_down_ms = [5, 0]\n\
    [[device]]\nname = 'b'\nnetdevs = ['x', 'z']\nhold_down_ms = 9\n";

#[track_caller]
fn assert_mistake(text: impl AsRef<[u8]>, line: usize, cause: &str) {
    let mistake = parse(text.as_ref()).unwrap_err();
    assert!(mistake.line == line && mistake.reason.contains(cause), "{cause}: {mistake:?}");
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let device = |name: &str, line, netdevs: [&str; 2], millis: [u64; 2]| DeviceConfig {
        name: name.to_owned(),
        line,
        netdevs: netdevs.map(str::to_owned).into(),
        hold_downs: millis.map(Duration::from_millis).into(),
        gid_order: GidOrder::default(),
        driver: None,
    };
    let devices = vec![device("a", 4, ["x", "y"], [5, 0]), device("b", 8, ["x", "z"], [9, 9])];
    let expected = Config {
        poll_interval: Some(Duration::from_millis(7)),
        udp_port: None,
        admin_group: None,
        adopt: Vec::new(),
        devices,
    };
    let windows = format!("\u{feff}{SAMPLE}\n \n").replace('\n', "\r\n");
    for text in [SAMPLE, SAMPLE.trim_end(), &windows] {
        assert_eq!(parse(text.as_bytes()).unwrap(), expected);
    }
    assert_mistake(windows.replace("'b'", "'a'"), 8, "already used on line 4");
}

#[test]
fn polling_has_a_default_and_zero_turns_it_off() {
    assert_eq!(parse(b"version = 1").unwrap().poll_interval, Some(DEFAULT_INTERVAL));
    assert_eq!(parse(b"version = 1\npoll_interval_ms = 0").unwrap().poll_interval, None);
}

#[test]
fn the_udp_port_is_a_port_number() {
    assert_eq!(parse(b"version = 1\nudp_port = 65535").unwrap().udp_port, Some(65535));
    for value in ["0", "65536", "-1", "'4791'"] {
        assert_mistake(format!("version = 1\nudp_port = {value}"), 2, "from 1 to 65535");
    }
}

#[test]
fn the_admin_group_is_a_name() {
    assert_eq!(parse(b"version = 1\nadmin_group = 'a'").unwrap().admin_group.unwrap(), "a");
    for value in ["27", "''", "'a:b'", "['a']", "\"a\\nb\""] {
        assert_mistake(format!("version = 1\nadmin_group = {value}"), 2, "a group's name");
    }
}

#[test]
fn lo_may_serve_several_ports() {
    assert!(parse(SAMPLE.replace("['x', 'z']", "['lo', 'lo']").as_bytes()).is_ok());
}

#[test]
fn only_kernel_devices_are_adopted_and_each_once() {
    let with = |list: &str| SAMPLE.replace("poll_interval_ms = 7", &format!("adopt = {list}"));
    let adopt = parse(with("['rxe0',\n'mlx5_0']").as_bytes()).unwrap().adopt;
    assert_eq!(adopt, [("rxe0".to_owned(), 2), ("mlx5_0".to_owned(), 3)]);
    assert_mistake(with("'rxe0'"), 2, "a list in [brackets]");
    assert_mistake(with("['rxe0',\n'rxe0']"), 3, "named twice");
    assert_mistake(with("['rxe0/1']"), 2, "not a kernel device's name");
    assert_mistake(with("['b']"), 2, "the device on line 8");
}

#[test]
fn every_mistake_names_its_line() {
    for (from, to, line, cause) in [
        ("version = 1", "", 1, "version is missing"),
        ("version = 1", "\nversion = 2\nnew = 1", 2, "version 2 needs a later release"),
        ("version = 1", "version = '1'", 1, "not a known version"),
        ("version = 1", "version = 0", 1, "not a known version"),
        ("poll_interval_ms", "poll_ms", 2, "unknown field `poll_ms`"),
        ("= 7", "= -1", 2, "from 0 to 60000, not -1"),
        ("= 7", "= 60001", 2, "from 0 to 60000"),
        ("= 7", "= 0.5", 2, "whole number"),
        ("= 7", "= 99999999999999999999999", 2, "99999999999999999999999"),
        ("= 9", "= 3600001", 10, "from 0 to 3600000"),
        ("= 9", "= 9\nmtu = 1", 11, "unknown field `mtu`"),
        ("= 9", "= 9\nname = 'c'", 11, "duplicate key"),
        ("[5, 0]", "[5]", 6, "one time for each port"),
        ("[5, 0]", "[5, '1s']", 6, "whole number"),
        ("name = 'b'", "", 7, "missing field `name`"),
        ("'b'", "'b", 8, "string"),
        ("'b'", "'b/c'", 8, "not a valid device name"),
        ("'b'", "'uverbs0'", 8, "reserved"),
        ("['x', 'z']", "[]", 9, "1 to 16 ports"),
        ("['x', 'z']", "'x'", 9, "a list in [brackets]"),
        ("'z'", "\n'x'", 10, "named twice"),
        ("'z'", "'eth0:1'", 9, "not a netdev's name"),
        ("'z'", "'sixteen-letters!'", 9, "not a netdev's name"),
    ] {
        assert_mistake(SAMPLE.replace(from, to), line, cause);
    }
    assert_mistake("version = 1\n[device]\nname = 'a'", 2, "double brackets");
    assert_mistake(b"version = 1\n# caf\xe9", 2, "not UTF-8");
    let device = |n| format!("[[device]]\nname = 'd{n}'\nnetdevs = ['lo']\n");
    let many: String = (0..=MAX_DEVICES).map(device).collect();
    assert_mistake(format!("version = 1\n{many}"), 3 + 3 * MAX_DEVICES, "at most 256");
}

#[test]
fn a_drivers_options_become_its_words() {
    let with = |lines: &str| format!("version = 1\n[[device]]\nname = 'a'\n{lines}");
    let text = with("driver = 'acme'\noptions = { address = ['10.0.0.1/8', 'fd00::1/64'], n = 7 }");
    let DriverSpec { driver, options } =
        parse(text.as_bytes()).unwrap().devices.remove(0).driver.unwrap();
    let options: Vec<_> = options.iter().map(|(key, value)| format!("{key} {value}")).collect();
    assert_eq!(driver, "acme");
    assert_eq!(options, ["address 10.0.0.1/8", "address fd00::1/64", "n 7"]);
    assert_mistake(with(""), 3, "give it `netdevs`, or a `driver`");
    assert_mistake(with("driver = 'acme'\nnetdevs = ['x']"), 3, "has both");
    assert_mistake(with("netdevs = ['x']\noptions = {}"), 3, "need a `driver`");
    assert_mistake(with("driver = './acme.so'"), 4, "or an absolute path");
    assert_mistake(with("driver = 'acme'\noptions = { a = 1.5 }"), 5, "must be text");
    assert_mistake(with("driver = 'acme'\noptions = { address = 'x' }"), 5, "no host's address");
}
