//! Runtime directories, sockets and state files of someone else.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};

use uhca_ipc::location::{DAEMON_DIR_VAR, RUNTIME_DIR_VAR, STATE};
use uhca_ipc::owner::TRUST_VAR;
use uhca_tests::Cmd;

use super::rig::{ALICE, BOB, Rig, sandbox};

#[track_caller]
fn assert_refused(command: Cmd, fault: &str) {
    let output = command.output();
    assert!(output.stderr.contains(fault), "{}", output.stderr);
    assert!(!output.stdout.contains("uhca0"), "{}", output.stdout);
}

#[test]
fn the_command_and_the_provider_refuse_a_strangers_directory_and_socket() {
    let rig = Rig::new();
    let dir = rig.sandbox.runtime_dir();
    let provider = rig.sandbox.command_as(ALICE, ["ibv_devices"]);
    let provider = provider.env("LD_PRELOAD", rig.sandbox.product("libuhca.so"));
    let clients = [
        rig.uhca(ALICE, "link show"),
        rig.uhca(0, "link show"),
        provider.clone(),
        provider.env_remove(RUNTIME_DIR_VAR).env(DAEMON_DIR_VAR, &dir),
    ];
    let all_refuse = |fault| {
        clients.iter().for_each(|it| assert_refused(it.clone().env_remove(TRUST_VAR), fault));
    };
    clients.iter().for_each(|it| _ = it.clone().succeed().assert_contains("uhca0"));
    all_refuse("it belongs to user 65534");
    chown(&dir, Some(0), None).unwrap();
    all_refuse("its socket belongs to user 65534");
    fs::set_permissions(&dir, Permissions::from_mode(0o1777)).unwrap();
    all_refuse("every user can write to it");
}

#[test]
fn the_systems_directory_is_trusted_even_where_its_owner_is_not_mapped() {
    let rig = Rig::new();
    let unshared = ["unshare", "--map-root-user", "uhca", "link", "show"];
    let unshared = rig.sandbox.command_as(ALICE, unshared).env_remove(TRUST_VAR);
    assert_refused(unshared.clone(), "it belongs to user 65534");
    let mounts = format!(
        "mount -t tmpfs none /run; mkdir /run/uhca; mount --bind '{}' /run/uhca",
        rig.sandbox.runtime_dir().display()
    );
    for client in [unshared, rig.uhca(ALICE, "link show").env_remove(TRUST_VAR)] {
        client.env_remove(RUNTIME_DIR_VAR).with_mounts(&mounts).succeed().assert_contains("uhca0");
    }
}

#[test]
fn a_daemon_does_not_start_in_a_strangers_directory() {
    let sandbox = sandbox();
    let dir = sandbox.runtime_dir();
    fs::create_dir(&dir).unwrap();
    chown(&dir, Some(BOB), None).unwrap();
    assert_refused(sandbox.admin(["uhca-eventd", "--system"]), "it belongs to user 61002");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn a_state_file_that_another_could_have_written_is_not_taken_over() {
    let mut rig = Rig::new();
    let dir = rig.sandbox.runtime_dir();
    let has_device = |rig: &Rig| rig.uhca(ALICE, "link show").succeed().stdout.contains("uhca0");
    rig.restart();
    assert!(has_device(&rig));
    fs::set_permissions(&dir, Permissions::from_mode(0o775)).unwrap();
    rig.restart();
    assert!(!has_device(&rig));

    rig.kill();
    fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
    fs::rename(dir.join(format!("{STATE}.unread")), dir.join(STATE)).unwrap();
    fs::set_permissions(dir.join(STATE), Permissions::from_mode(0o644)).unwrap();
    chown(dir.join(STATE), Some(BOB), None).unwrap();
    let _daemon = rig.sandbox.start_daemon();
    assert!(!rig.sandbox.uhca(["link", "show"]).succeed().stdout.contains("uhca0"));
}
