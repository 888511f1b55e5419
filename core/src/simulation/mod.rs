//! Runs the permits, the revisions, the halts and the holds through seeded random schedules of edits and faults.
//!
//! Every decision is the product's own code. Only its surroundings are modelled: the links, the clocks, the
//! processes, the objects and the rows in the database. [`seeds`] says how to run more schedules, or to replay one.

mod halts;
mod holds;
mod permits;
mod queue;
mod revisions;
mod seeds;

use fastrand::Rng;
use queue::EventQueue;

/// Simulated times are in microseconds.
const SECOND: i64 = 1_000_000;

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// Leaves out about a third of the choices. A schedule that has only some kinds of fault has more of each of those, and
/// so reaches states that an even mix seldom does.
fn some_of<T: Copy>(random: &mut Rng, choices: &[T]) -> Vec<T> {
    let chosen: Vec<T> = choices.iter().copied().filter(|_| random.u8(..3) > 0).collect();
    if chosen.is_empty() { choices.to_vec() } else { chosen }
}
