//! Programs under valgrind's memcheck: no error, and no definite leak.

use uhca_tests::{Cmd, Output, Pair, Setting, cm_pair, require};

cases! {
    on [shared_memory, wire] {
        rc,
        uc,
        ud,
        srq,
        rping,
        all_that_arrives_is_defined,
    }
}

const VALGRIND: &str = "valgrind --quiet --error-exitcode=99 --vgdb=no --read-inline-info=no \
    --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite";

fn checked(setting: &Setting, line: &str) -> Cmd {
    setting.server(&VALGRIND.split(' ').chain(line.split(' ')).collect::<Vec<_>>())
}

fn assert_clean(sides: (Output, Output), text: &str) {
    for side in <[_; 2]>::from(sides) {
        assert!(side.stdout.contains(text) && !side.stdout.contains("invalid data"), "{side}");
        assert!(!side.stderr.contains("=="), "{side}");
    }
}

/// With -c the server looks at what it has received.
fn pingpong(setting: &Setting, program: &str) {
    require(&["valgrind"]);
    let side = checked(setting, &format!("{program} -d uhca0 -g 0 -c -e -n 20"));
    let pair = Pair::start(side.clone(), side, setting.server_address);
    assert_clean(pair.succeed(), "20 iters in");
}

fn rc(setting: &Setting) {
    pingpong(setting, "ibv_rc_pingpong -s 100000");
}

fn uc(setting: &Setting) {
    pingpong(setting, "ibv_uc_pingpong");
}

fn ud(setting: &Setting) {
    pingpong(setting, "ibv_ud_pingpong");
}

fn srq(setting: &Setting) {
    pingpong(setting, "ibv_srq_pingpong -q 2");
}

fn rping(setting: &Setting) {
    require(&["valgrind", "rping"]);
    setting.sandbox.uhca("link add uhca0 netdev lo".split(' ')).succeed();
    let side = |role| checked(setting, &format!("rping {role} -a 127.0.0.1 -v -V -C 3"));
    assert_clean(cm_pair(side("-s"), side("-c")), "ping data: rdma-ping-2");
}

fn all_that_arrives_is_defined(setting: &Setting) {
    require(&["valgrind"]);
    let line = format!("{} definedness", setting.sandbox.program("process_life"));
    assert_eq!(checked(setting, &line).succeed().stderr, "");
}
