//! An ACK that waits for the answer to its message still goes out when no answer comes.

use uhca_tests::{Connection, Sandbox};

#[test]
fn the_last_message_is_acknowledged_whatever_its_receiver_does_next() {
    let Some(sandbox) = Sandbox::isolated(&[]) else { return };
    for (wire, next) in
        ["0", "1"].iter().flat_map(|wire| ["exit", "destroy", "wait"].map(|next| (wire, next)))
    {
        let end =
            |role| sandbox.run([sandbox.program("last_word")]).arg(role).env("UHCA_WIRE", wire);
        let mut connection = Connection::open(end("ask"), end(next));
        connection.ends.iter_mut().for_each(|end| end.send_line("go"));
        connection.close();
    }
}
