//! Chooses the failures to try.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use fastrand::Rng;
use uhca_control::failure::{Call, Effect, Failure};

use super::args::SweepArgs;
use super::records::Processes;

const MAX_POINTS: u64 = 1_000_000;

/// Gives the points of a run without failure, in the order in which they are to be tried.
pub fn choose(processes: &Processes, args: &SweepArgs) -> Result<Vec<Failure>> {
    let mut random = Rng::with_seed(args.seed);
    let mut points = Vec::new();
    for (name, process) in processes {
        let calls = Call::ALL.iter().map(|&call| Effect::Call(call, call.errnos()[0]));
        let counts = calls.zip(process.calls.iter().copied());
        for (effect, count) in counts.chain([(Effect::Completion(None), process.send_requests)]) {
            if !args.calls.is_empty() && !args.calls.contains(&effect.name()) {
                continue;
            }
            let wanted = match effect {
                // How often a program polls or waits depends on timing, so only its first is sure.
                Effect::Call(Call::PollCq | Call::ReqNotifyCq | Call::GetCqEvent, _) => 1,
                Effect::Call(call, _) if !call.is_data_path() => count,
                _ => args.data_points.into(),
            };
            ensure!(
                points.len() as u64 + wanted.min(count) <= MAX_POINTS,
                "there are more than {MAX_POINTS} points; choose some with --call, or do less in a run"
            );
            let point = |nth| Failure { effect, nth, process: Some(name.clone()) };
            points.extend(spread(count, wanted, &mut random).into_iter().map(point));
        }
    }
    if let Some(sample) = args.sample {
        random.shuffle(&mut points);
        points.truncate(sample as usize);
    }
    Ok(points)
}

/// Gives `wanted` of the numbers from 1 to `count`: the first, the last, and others at random.
fn spread(count: u64, wanted: u64, random: &mut Rng) -> BTreeSet<u64> {
    if count <= wanted {
        return (1..=count).collect();
    }
    let mut chosen: BTreeSet<_> = [1, count].into_iter().take(wanted as usize).collect();
    // A generator of its own keeps one count that varies from changing all later choices.
    let mut random = random.fork();
    while (chosen.len() as u64) < wanted {
        chosen.insert(random.u64(1..=count));
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ends_are_always_tried_and_the_seed_chooses_the_rest() {
        let with =
            |count, wanted, seed| Vec::from_iter(spread(count, wanted, &mut Rng::with_seed(seed)));
        assert_eq!(with(0, 3, 0), [0; 0]);
        assert_eq!(with(2, 3, 0), [1, 2]);
        assert_eq!(with(1000, 1, 0), [1]);
        assert!(matches!(with(1000, 3, 0)[..], [1, 2..1000, 1000]));
        assert_eq!(with(1000, 9, 1), with(1000, 9, 1));
        assert_ne!(with(1000, 9, 1), with(1000, 9, 2));
    }
}
