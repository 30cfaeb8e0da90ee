//! `make soak`: checked traffic on both back ends, under faults that are drawn from a seed.
//!
//! Usage: `soak SECONDS [SEED]`

mod faults;
mod growth;
mod lane;
mod peer;
mod world;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::faults::Round;
use crate::growth::Growth;
use crate::world::World;

fn arguments() -> Result<(Duration, u64), String> {
    let number = |name: &str, text: &String| {
        text.trim().parse().map_err(|_| format!("{name} must be a whole number, not {text:?}"))
    };
    let words: Vec<_> = std::env::args().skip(1).collect();
    let (seconds, seed) = match &words[..] {
        [seconds] => (seconds, fastrand::u32(..).into()),
        [seconds, seed] => (seconds, number("SEED", seed)?),
        _ => return Err("usage: soak SECONDS [SEED]".into()),
    };
    Ok((Duration::from_secs(number("SECONDS", seconds)?), seed))
}

fn main() -> ExitCode {
    let (length, seed) = match arguments() {
        Ok(arguments) => arguments,
        Err(error) => {
            eprintln!("soak: {error}");
            return ExitCode::from(2);
        }
    };
    println!("soak: SECONDS={} SEED={seed}", length.as_secs());
    // Faults have a generator of their own, since timing decides how many lanes are opened.
    let mut rng = Rng::with_seed(seed);
    let mut world = match uhca_tests::catch_skip(|| World::new(rng.fork())) {
        Ok(world) => world,
        Err(reason) => {
            eprintln!("soak: {reason}");
            return ExitCode::FAILURE;
        }
    };
    let (start, mut growth) = (Instant::now(), Growth::default());
    growth.sample(world.long_lived());
    for (number, round) in (1..).zip(Round::draw(rng)) {
        if start.elapsed() >= length {
            break;
        }
        println!("{:7.1} s  round {number}: {round}", start.elapsed().as_secs_f64());
        round.play(&mut world);
        growth.sample(world.long_lived());
    }
    println!("\n{}", world.finish());
    growth.check();
    println!("soak: passed with SEED={seed}");
    ExitCode::SUCCESS
}
