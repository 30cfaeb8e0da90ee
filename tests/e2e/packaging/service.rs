//! What packages rely on: notifications, the admin group, and the generated files.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;

use uhca_tests::{Cmd, DEADLINE, Pair, Process, Sandbox, Signal, repository, require_root};

const GROUP: u32 = 4242;

/// A system daemon, and the service manager's socket.
struct Service {
    daemon: Process,
    manager: UnixDatagram,
}

impl Service {
    /// In its view of /etc/group, `operators` is [`GROUP`].
    fn start(sandbox: &Sandbox, config: &str) -> Self {
        let socket = sandbox.dir().join("notify");
        let manager = UnixDatagram::bind(&socket).unwrap();
        manager.set_read_timeout(Some(DEADLINE)).unwrap();
        fs::set_permissions(&socket, Permissions::from_mode(0o666)).unwrap();
        sandbox.write("uhca.toml", config);
        sandbox.write("group", format!("operators:x:{GROUP}:\n"));
        let daemon = sandbox.command(["uhca-eventd", "--system", "--config", "uhca.toml"]);
        let daemon = daemon.with_mounts("mount --bind group /etc/group");
        let service = Self { daemon: daemon.env("NOTIFY_SOCKET", socket).spawn(), manager };
        assert_eq!(service.next_state(), "READY=1\n");
        service
    }

    fn next_state(&self) -> String {
        let mut bytes = [0; 256];
        let len = self.manager.recv(&mut bytes).expect("a notification");
        String::from_utf8_lossy(&bytes[..len]).into_owned()
    }

    fn reload(&mut self, sandbox: &Sandbox, config: &str) {
        sandbox.write("uhca.toml", config);
        self.daemon.signal(Signal::SIGHUP);
        assert!(self.next_state().starts_with("RELOADING=1\nMONOTONIC_USEC="));
        assert_eq!(self.next_state(), "READY=1\n");
    }
}

/// A sandbox in which [`as_user`] works.
fn with_users(programs: &[&str]) -> Sandbox {
    require_root("be several users");
    Sandbox::isolated(programs)
}

/// A user who is neither root nor the daemon's, with a primary group and supplementary ones.
fn as_user(sandbox: &Sandbox, primary: u32, others: &str, line: &str) -> Cmd {
    let ids =
        ["--reuid=4000".to_owned(), format!("--regid={primary}"), format!("--groups={others}")];
    sandbox.admin(["setpriv"]).args(ids).args(line.split(' '))
}

#[test]
fn the_manager_hears_of_each_state_once_it_holds() {
    let sandbox = Sandbox::isolated(&["mount"]);
    let config = |name| format!("version = 1\n[[device]]\nname = '{name}'\nnetdevs = ['lo']\n");
    let mut service = Service::start(&sandbox, &config("first"));
    sandbox.uhca(["link", "show", "first"]).succeed();
    service.reload(&sandbox, &config("second"));
    service.reload(&sandbox, "nonsense");
    sandbox.uhca(["link", "show", "second"]).succeed();
    service.daemon.signal(Signal::SIGTERM);
    assert_eq!(service.next_state(), "STOPPING=1\n");
    service.daemon.succeed();
}

#[test]
fn only_members_of_the_admin_group_change_devices_and_fabrics() {
    let sandbox = with_users(&["mount", "smpquery"]);
    let mut service = Service::start(&sandbox, "version = 1\nadmin_group = 'operators'");
    sandbox.write("tree", sandbox.uhca(["fabric", "generate", "--hcas", "2"]).succeed().stdout);
    let many = (GROUP - 200..=GROUP).map(|id| id.to_string()).collect::<Vec<_>>().join(",");
    let members = [(GROUP, "4000"), (4000, &*many)];
    let changes = [
        "uhca link add made netdev lo",
        "uhca link set made/1 down",
        "uhca inject packets made/1 --loss 1%",
        "uhca link delete made",
        "uhca fabric load tree",
        "uhca run --node node0001 smpquery -D nodeinfo 0",
        "uhca fabric unload",
    ];
    for (primary, others) in members {
        for line in changes {
            let refused = as_user(&sandbox, 4000, "4001", line).env("UHCA_LOG", "debug").output();
            assert!(!refused.status.success(), "{refused}");
            refused.assert_contains("members of the group \"operators\" may");
            as_user(&sandbox, primary, others, line).succeed();
        }
    }

    service.reload(&sandbox, "version = 1\nadmin_group = 'absent'");
    as_user(&sandbox, GROUP, "4000", changes[0]).output().assert_contains("group \"absent\" may");
    sandbox.uhca(["stop"]).succeed();
    service.daemon.succeed().assert_contains("the admin_group \"absent\" does not exist");
}

#[test]
fn any_user_runs_on_a_system_daemon_without_devices_and_opens_no_network_port() {
    let sandbox = with_users(&["mount", "ibv_rc_pingpong", "ss"]);
    sandbox.veth("v0", "v1");
    let _service = Service::start(&sandbox, "version = 1\nadmin_group = 'absent'");
    let user = |line| as_user(&sandbox, 4000, "4000", line);
    let sockets = || sandbox.admin(["ss", "-Hanu"]).succeed().stdout;
    assert_eq!(sockets(), "");

    let side = user("uhca run ibv_rc_pingpong -g 0 -e -n 10");
    Pair::start(side.clone(), side.clone(), "127.0.0.1").succeed();
    let mut server = side.spawn();
    server.wait_listening(18515);
    user("uhca run --netdev v0 true").output().assert_contains("may add a device on \"v0\"");
    let open = sockets();
    assert!(open.lines().all(|line| line.contains("%lo:")), "{open}");
}

#[test]
fn the_manual_pages_are_clean_and_bash_completes_a_command() {
    let sandbox = Sandbox::new(&["groff", "bash"]);
    sandbox.uhca(["generate", "made"]).succeed();
    for page in ["uhca.7", "uhca.toml.5"] {
        sandbox.write(page, fs::read(repository().join("docs/man").join(page)).unwrap());
    }
    let script = "groff -k -man -Tutf8 -wall -z made/man/man[18]/* uhca.7 uhca.toml.5
        cat made/man/man1/uhca.1 made/man/man1/uhca-link-add.1 made/man/man8/uhca-eventd.8
        . made/completions/uhca.bash
        COMP_WORDS=(uhca link ad) COMP_CWORD=2
        _uhca uhca ad link
        echo \"offered: ${COMPREPLY[*]}\"";
    let output = sandbox.command(["bash", "-ec", script]).succeed();
    assert_eq!((&*output.stderr, output.field("offered")), ("", "add adopt"));
    assert_eq!(output.stdout.matches(".SH ENVIRONMENT").count(), 2);
    assert!(!output.stdout.contains("uhca\\-probe"), "{output}");
}

#[test]
fn zsh_and_fish_complete_commands_and_options() {
    let sandbox = Sandbox::new(&["zsh", "fish"]);
    sandbox.uhca(["generate", "made"]).succeed();
    // zsh completes only at a terminal.
    let zsh = r#"zmodload zsh/zpty
        zpty shell zsh -fi
        zpty -w shell 'fpath+=(made/completions); autoload compinit; compinit -uD'
        zpty -w shell 'uhca() { print -r "got <$*>" }'
        zpty -w shell $'uhca li\tado\t--he\t; exit'
        zpty -r shell"#;
    let output = sandbox.command(["zsh", "-fc", zsh]).env("TERM", "dumb").succeed();
    output.assert_contains("got <link adopt --help>");
    let fish = "source made/completions/uhca.fish
        echo offered: (complete -C 'uhca link ad' | string split -f1 \\t)
        echo option: (complete -C 'uhca run --ne' | string split -f1 \\t)";
    let output = sandbox.command(["fish", "--no-config", "-c", fish]).succeed();
    assert_eq!([output.field("offered"), output.field("option")], ["add adopt", "--netdev"]);
}
