//! An ACK that waits for the answer to its message still goes out when no answer comes.

use uhca_tests::{Connection, Sandbox};

#[test]
fn the_last_message_is_acknowledged_whatever_its_receiver_does_next() {
    let Some(sandbox) = Sandbox::isolated(&[]) else { return };
    let end = |role| sandbox.run([sandbox.program("last_word")]).arg(role).env("UHCA_WIRE", "1");
    for next in ["exit", "destroy", "wait"] {
        let mut connection = Connection::open(end("ask"), end(next));
        connection.ends.iter_mut().for_each(|end| end.send_line("go"));
        connection.close();
    }
}
