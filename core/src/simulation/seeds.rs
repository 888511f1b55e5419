//! Chooses the schedules that a simulation runs. Each schedule follows from its seed alone.
//!
//! `SHIPSHAPE_SCHEDULES=1000000` runs that many, from seed 0. `SHIPSHAPE_SEED=17` runs only that one, and prints its
//! steps. A failure names its seed.

use std::{
    collections::BTreeMap,
    env::{self, VarError},
    fmt::Arguments,
    sync::LazyLock,
    time::Instant,
};

/// How many schedules a simulation runs by default.
const USUAL_SCHEDULES: u64 = 2000;
/// How many schedules a simulation gets to catch a flaw that was put in on purpose.
const SCHEDULES_FOR_A_FLAW: u64 = 50_000;

static REPLAYED_SEED: LazyLock<Option<u64>> = LazyLock::new(|| number_in("SHIPSHAPE_SEED"));

fn number_in(variable: &str) -> Option<u64> {
    let text = env::var(variable);
    if text == Err(VarError::NotPresent) {
        return None;
    }
    let number = text.ok().and_then(|text| text.parse().ok());
    Some(number.unwrap_or_else(|| panic!("{variable} must be a whole number, such as 1000000")))
}

/// Prints a step of a schedule that is being replayed.
pub fn trace(step: Arguments) {
    if REPLAYED_SEED.is_some() {
        println!("{step}");
    }
}

/// How often the schedules reached each of the situations that a simulation is about.
#[derive(Default)]
pub struct Tally(BTreeMap<&'static str, u64>);

impl Tally {
    pub fn add(&mut self, situation: &'static str, count: u64) {
        *self.0.entry(situation).or_default() += count;
    }
}

/// Names the seed if its schedule panics, whether in a check or in the product's code.
struct Running(u64);

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("to replay this schedule, set SHIPSHAPE_SEED={}", self.0);
        }
    }
}

fn run_each(seeds: impl Iterator<Item = u64>, run: impl Fn(u64, &mut Tally)) -> Tally {
    let mut tally = Tally::default();
    for seed in seeds {
        let _running = Running(seed);
        run(seed, &mut tally);
    }
    tally
}

/// Runs the chosen schedules. An invariant proves little if they seldom come near it, so each situation in the tally must
/// have come up at least once in a hundred schedules.
pub fn explore(name: &str, run: impl Fn(u64, &mut Tally)) {
    if let Some(seed) = *REPLAYED_SEED {
        run_each([seed].into_iter(), run);
        return;
    }
    let schedules = number_in("SHIPSHAPE_SCHEDULES").unwrap_or(USUAL_SCHEDULES);
    let began = Instant::now();
    let Tally(tally) = run_each(0..schedules, run);
    println!("{name}: {schedules} schedules in {:.0?}, with {tally:#?}", began.elapsed());
    for (situation, count) in tally {
        assert!(count >= schedules / 100, "{schedules} schedules had only {count} {situation}");
    }
}

/// Runs schedules of a flawed model, until one of them panics.
pub fn hunt(run: impl Fn(u64, &mut Tally)) {
    run_each(0..SCHEDULES_FOR_A_FLAW, run);
}
