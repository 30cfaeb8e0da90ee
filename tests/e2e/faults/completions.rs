//! Once a message can be seen, its sender gets success.

use uhca_tests::{Setting, all_cores};

use super::case;

cases! {
    on [shared_memory, wire] {
        the_last_message_succeeds_however_its_receiver_ends,
        what_has_arrived_takes_effect_before_a_qp_fails,
    }
}

fn the_last_message_succeeds_however_its_receiver_ends(setting: &Setting) {
    let _cores = all_cores();
    for name in ["receiver_ends", "send_behind_read"] {
        case(setting, "last_word", name).succeed();
    }
}

fn what_has_arrived_takes_effect_before_a_qp_fails(setting: &Setting) {
    let _cores = all_cores();
    for name in ["sender_fails", "receiver_fails"] {
        case(setting, "last_word", name).succeed();
    }
}

#[test]
fn an_ack_that_is_being_delayed_outlives_its_sender() {
    let setting = Setting::shared_memory(&[]);
    let _cores = all_cores();
    setting.sandbox.uhca(["link", "add", "uhca0", "netdev", "lo"]).succeed();
    setting.sandbox.uhca(["inject", "packets", "uhca0/1", "--delay", "1ms"]).succeed();
    case(&setting, "last_word", "receiver_ends").succeed();
}
