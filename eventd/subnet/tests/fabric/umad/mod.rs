//! The MAD layer, with a client on HCA A and a server on HCA B.

mod agents;
mod rmpp;

use std::time::Duration;

use uhca_control::fabric::Loss;
use uhca_control::umad::{FileId, Header, Registration};
use uhca_subnet::fabric::{Output, Packet};
use uhca_subnet::umad::{MadLayer, Message};
use uhca_wire::mad::rmpp::field;
use uhca_wire::mad::{Mad, class, header, method};

use crate::line::{A, B, Line};

const CLIENT: FileId = FileId(1);
const SERVER: FileId = FileId(2);
const SERVER_LID: u16 = 4;
const SA_HEADERS: usize = 56;
const SA: Registration = Registration {
    qpn: 1,
    class: class::ADMINISTRATION,
    class_version: 1,
    methods: 0,
    oui: 0,
    rmpp_version: 1,
    user_rmpp: false,
};
const SA_SERVER: Registration = Registration { methods: 1 << method::GET | 1 << method::SET, ..SA };

struct Rig {
    line: Line,
    layer: MadLayer,
    /// How many times a datagram arrives.
    copies: Box<dyn FnMut(&Packet) -> usize>,
    /// Every datagram that was sent.
    wire: Vec<Mad>,
    losses: Vec<Loss>,
}

impl Rig {
    fn new() -> Self {
        Self::with(SA, 64 << 20)
    }

    /// Agent 0 of each file is registered.
    fn with(client: Registration, budget: usize) -> Self {
        let (mut line, mut layer) = (Line::managed(), MadLayer::new(budget));
        line.fabric.is_traced = true;
        for (file, port, registration) in [(CLIENT, A, client), (SERVER, B, SA_SERVER)] {
            layer.open(file, port);
            assert_eq!(layer.register(file, registration), Ok(0));
        }
        Self { line, layer, copies: Box::new(|_| 1), wire: Vec::new(), losses: Vec::new() }
    }

    fn write(&mut self, file: FileId, message: Message) {
        self.layer.write(&mut self.line.fabric, file, message, self.line.now).unwrap();
        self.run();
    }

    fn run(&mut self) {
        while let Some(output) = self.line.fabric.next_output() {
            match output {
                Output::Deliver(port, packet) => {
                    for _ in 0..(self.copies)(&packet) {
                        self.layer.deliver(&mut self.line.fabric, port, &packet, self.line.now);
                    }
                    self.wire.push(packet.mad);
                }
                Output::Trace(trace) => self.losses.extend(trace.loss),
                _ => {}
            }
        }
    }

    /// Goes to the next deadline, and gives how far off that was.
    fn wait(&mut self) -> Option<Duration> {
        let before = self.line.now;
        self.line.now = self.layer.deadline()?;
        self.layer.expire(&mut self.line.fabric, self.line.now);
        self.run();
        Some(self.line.now - before)
    }

    fn read_all(&mut self, file: FileId) -> Vec<Message> {
        std::iter::from_fn(|| self.layer.read(file)).collect()
    }

    #[track_caller]
    fn read_one(&mut self, file: FileId) -> Message {
        let [message] = self.read_all(file).try_into().unwrap();
        message
    }
}

/// A Get for the server, with a timeout of 100 ms.
fn request(tid: u64, retries: u32) -> Message {
    let mut mad = Mad::new(class::ADMINISTRATION, method::GET, 0x11, 0);
    mad.set(header::TID, tid);
    let (qpn, lid) = (1.into(), SERVER_LID.into());
    let header = Header { timeout_ms: 100, retries, qpn, lid, ..Header::default() };
    Message { header, bytes: mad.0.to_vec() }
}

fn response(to: &Message) -> Message {
    Message { header: to.header, bytes: mad_of(to).response(None).0.to_vec() }
}

/// `message` with `len` bytes of data, to be sent by RMPP.
fn long(mut message: Message, len: usize) -> Message {
    message.bytes.truncate(SA_HEADERS);
    field::ACTIVE.set(&mut message.bytes, true);
    message.bytes.extend((0..len).map(|index| (index % 251) as u8));
    message
}

fn mad_of(message: &Message) -> Mad {
    Mad::from_prefix(&message.bytes)
}
