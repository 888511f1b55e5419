//! Checks that a mass deletion waits for a person, that an approval covers only what the person saw, and that deployers
//! cannot get round a hold, through restarts of the agent and restores of the cluster.
//!
//! The decisions are those of [`crate::holds`] and of [`crate::cleanup::Guard`]. The index of the objects is modelled.

mod agent;
mod objects;
mod promises;
mod specs;
mod world;

use world::{Step, World};

use super::{
    pick,
    seeds::{Tally, explore, hunt},
    some_of,
};

const STEPS: usize = 120;
const POLICIES: usize = 2;

/// A mistake that is put in on purpose, to show that the checks notice it.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    TakesDeployersForOperators,
    DeletesBeforeTheCountIsStored,
    IgnoresDependents,
    ApprovesWhateverIsDue,
    ForgetsHoldsAtRestart,
    StartsWithoutProbation,
}

fn run(seed: u64, flaw: Option<Flaw>, tally: &mut Tally) {
    let mut world = World::new(seed, flaw);
    let disturbances = some_of(&mut world.random, &Step::DISTURBANCES);
    let one_in = pick(&mut world.random, &[2, 3, 5]);
    for _ in 0..STEPS {
        let steps = if world.random.u8(..one_in) == 0 { &disturbances[..] } else { &Step::PROGRESS };
        let step = pick(&mut world.random, steps);
        let policy = world.random.usize(..POLICIES);
        world.take(step, policy);
    }
    world.add_to(tally);
    world.approve_everything();
    world.assert_nothing_is_due();
}

#[test]
fn no_schedule_gets_round_a_hold_and_approvals_clear_every_backlog() {
    explore("holds", |seed, tally| run(seed, None, tally));
}

fn hunt_for(flaw: Flaw) {
    hunt(|seed, tally| run(seed, Some(flaw), tally));
}

#[test]
#[should_panic(expected = "more of a hold's objects than its limit")]
fn it_catches_a_deployers_revision_that_releases_a_hold() {
    hunt_for(Flaw::TakesDeployersForOperators);
}

#[test]
#[should_panic(expected = "more of a hold's objects than its limit")]
fn it_catches_a_deletion_that_the_next_leader_does_not_count() {
    hunt_for(Flaw::DeletesBeforeTheCountIsStored);
}

#[test]
#[should_panic(expected = "more of a hold's objects than its limit")]
fn it_catches_held_objects_that_go_with_their_owners() {
    hunt_for(Flaw::IgnoresDependents);
}

#[test]
#[should_panic(expected = "nobody was shown")]
fn it_catches_an_approval_of_objects_that_were_not_listed() {
    hunt_for(Flaw::ApprovesWhateverIsDue);
}

#[test]
#[should_panic(expected = "hold")]
fn it_catches_a_restart_that_ends_a_hold() {
    hunt_for(Flaw::ForgetsHoldsAtRestart);
}

#[test]
#[should_panic(expected = "deletes while too much is due")]
fn it_catches_a_new_policy_that_has_no_probation() {
    hunt_for(Flaw::StartsWithoutProbation);
}
