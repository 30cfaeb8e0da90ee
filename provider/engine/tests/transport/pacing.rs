//! The rate limit of a send queue.

use std::time::Duration;

use uhca_engine::qp::{Mask, RateLimit, State};
use uhca_engine::{Opcode, Status};
use uhca_pages::counters::Counter;
use uhca_wire::QpType;

use crate::pair::Pair;

/// A frame with 256 bytes of payload takes 338 on an IPv4 link, so this is 1,000 a second.
const KBIT: u32 = 338 * 8;

fn limit(pair: &mut Pair, kbit: u32, max_burst: u32) {
    pair.a.options.attributes.rate_limit = RateLimit { kbit, max_burst };
    pair.a.modify(State::Rts, Mask::RATE_LIMIT).unwrap();
}

/// Starts a write of 1,000 packets after a long pause.
fn paced(qp_type: QpType, max_burst: u32) -> Pair {
    let mut pair = Pair::of(qp_type);
    // No congestion window is to cut the burst short.
    pair.a.station.is_lossy = false;
    limit(&mut pair, KBIT, max_burst);
    pair.wire.advance(Duration::from_secs(100));
    let write = Opcode::Write { to: pair.b.remote(0), immediate: None };
    pair.a.post(1, write, &[pair.a.sge(0, 256_000)]);
    pair
}

#[test]
fn packets_leave_at_the_rate_after_one_burst_and_waiting_costs_no_retry() {
    for qp_type in [QpType::Rc, QpType::Uc] {
        for (max_burst, burst) in [(1, 1..=1), (0, 1..=2), (33_800, 99..=101)] {
            let mut pair = paced(qp_type, max_burst);
            pair.a.step();
            let at_once = pair.a.counted(Counter::TxPackets);
            assert!(burst.contains(&at_once), "{at_once} for {max_burst}");
            pair.run_for(Duration::from_millis(500));
            let later = pair.a.counted(Counter::TxPackets) - at_once;
            assert!((495..=501).contains(&later), "{later} for {max_burst}");
            pair.settle();
            assert_eq!(pair.a.outcomes(), [(1, Status::Success)]);
            assert_eq!(pair.a.counted(Counter::Retries), 0);
        }
    }
}

#[test]
fn a_limit_of_zero_lets_the_rest_go_and_a_failed_qp_keeps_no_timer() {
    let mut pair = paced(QpType::Rc, 0);
    pair.run_for(Duration::from_millis(10));
    limit(&mut pair, 0, 0);
    pair.run_for(Duration::from_millis(10));
    assert_eq!(pair.a.outcomes(), [(1, Status::Success)]);

    let mut pair = paced(QpType::Rc, 0);
    pair.a.step();
    pair.a.modify(State::Error, Mask::empty()).unwrap();
    assert_eq!(pair.a.engine.deadline(), None);
}
