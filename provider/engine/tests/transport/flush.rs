//! The flush operation.

use uhca_drivers::sim::Impairments;
use uhca_engine::keys::{Access, Region};
use uhca_engine::qp::State;
use uhca_engine::{CompletionOpcode, Opcode, Remote, Status};
use uhca_wire::{Feth, QpType};

use crate::pair::{MEMORY, Options, Pair, RIGHTS};

const RANGE: Feth = Feth { placement: Feth::GLOBAL, selectivity: Feth::RANGE };
const REGION: Feth = Feth { selectivity: Feth::REGION, ..RANGE };

fn outcome(mut pair: Pair, of: Remote, len: u32, feth: Feth) -> Status {
    pair.a.post(1, Opcode::Flush { of, len, feth }, &[]);
    pair.settle();
    pair.a.outcomes()[0].1
}

#[test]
fn each_flush_completes_once_behind_its_write_on_a_bad_wire() {
    let weather =
        Impairments { loss: 0.2, duplication: 0.2, reordering: 0.2, ..Default::default() };
    let mut pair = Pair::new(Options { weather, ..Options::of(QpType::Rc) });
    let of = pair.b.remote(0);
    for id in 0..40 {
        pair.a.post(id, Opcode::Write { to: of, immediate: None }, &[pair.a.sge(0, 700)]);
        pair.a.post(id, Opcode::Flush { of, len: 700, feth: RANGE }, &[]);
    }
    pair.settle();
    let done: Vec<_> = pair.a.completions().iter().map(|it| (it.status, it.opcode)).collect();
    let expected =
        [CompletionOpcode::Write, CompletionOpcode::Flush].map(|it| (Status::Success, it));
    assert_eq!(done, expected.repeat(40));
}

#[test]
fn a_flush_needs_its_right_and_a_range_inside_unless_it_means_the_region() {
    let new = || Pair::of(QpType::Rc);
    for (feth, status) in [(RANGE, Status::RemoteAccess), (REGION, Status::Success)] {
        let pair = new();
        let of = pair.b.remote(MEMORY);
        assert_eq!(outcome(pair, of, 1, feth), status);
        let pair = new();
        let access = RIGHTS - Access::FLUSH_GLOBAL;
        let rkey = pair.b.keys.register(Region { access, ..pair.b.region }).unwrap();
        let of = Remote { rkey, ..pair.b.remote(0) };
        assert_eq!(outcome(pair, of, 1, feth), Status::RemoteAccess);
    }
    let persistent = Feth { placement: Feth::PERSISTENT, ..RANGE };
    for (access, status) in
        [(RIGHTS, Status::RemoteInvalidRequest), (Access::all(), Status::RemoteAccess)]
    {
        let mut pair = new();
        pair.b.options.attributes.access = access;
        pair.b.bring_to(State::Rts);
        let of = pair.b.remote(0);
        assert_eq!(outcome(pair, of, 1, persistent), status);
    }
    let mut pair = new();
    let undefined =
        Opcode::Flush { of: pair.b.remote(0), len: 1, feth: Feth { placement: 0, ..RANGE } };
    assert!(pair.a.try_post(1, undefined, &[]).is_err());
}
