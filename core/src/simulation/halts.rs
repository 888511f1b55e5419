//! Checks that a cluster stands still when it must, through halts, resumes and restores of the cluster or of the hub's
//! database, and that it goes on afterwards.
//!
//! The decisions are those of [`crate::sync`]. A generation stands for the policies in it, which [`super::revisions`]
//! follows.

mod agent;
mod hub;
mod promises;
mod world;

use world::{Step, World};

use super::{
    pick,
    seeds::{Tally, explore, hunt},
    some_of,
};

const STEPS: usize = 400;

/// A mistake that is put in on purpose, to show that the checks notice it.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    ResumesWithoutItsGeneration,
    CommitsWithoutTheHeardHalt,
    TakesAnUnansweredWriteForUndone,
    LeavesTheDoubtUnstored,
    IgnoresTheCountOfWrites,
    IgnoresAnUnattendedLease,
    LeavesNoMarkOnTheLease,
    IgnoresAdoption,
}

fn run(seed: u64, flaw: Option<Flaw>, tally: &mut Tally) {
    let mut world = World::new(seed, flaw);
    let disturbances = some_of(&mut world.random, &Step::DISTURBANCES);
    let one_in = pick(&mut world.random, &[3, 6, 12]);
    for _ in 0..STEPS {
        let steps = if world.random.u8(..one_in) == 0 { &disturbances[..] } else { &Step::PROGRESS };
        let step = pick(&mut world.random, steps);
        world.take(step);
    }

    world.settle();
    world.take(Step::Adopt);
    world.take(Step::Resume);
    world.settle();
    world.assert_running();
    world.add_to(tally);
}

#[test]
fn no_schedule_lets_a_halted_or_restored_cluster_act_and_every_cluster_goes_on_afterwards() {
    explore("halts", |seed, tally| run(seed, None, tally));
}

fn hunt_for(flaw: Flaw) {
    hunt(|seed, tally| run(seed, Some(flaw), tally));
}

#[test]
#[should_panic(expected = "acts on policies from before the resume")]
fn it_catches_a_resume_that_does_not_wait_for_its_generation() {
    hunt_for(Flaw::ResumesWithoutItsGeneration);
}

#[test]
#[should_panic(expected = "acts under a halt")]
fn it_catches_a_commit_that_ends_a_doubt_before_the_halt_is_stored() {
    hunt_for(Flaw::CommitsWithoutTheHeardHalt);
}

#[test]
#[should_panic(expected = "the cluster acts")]
fn it_catches_an_unanswered_write_that_is_taken_for_undone() {
    hunt_for(Flaw::TakesAnUnansweredWriteForUndone);
}

#[test]
#[should_panic(expected = "the cluster acts")]
fn it_catches_a_doubt_that_is_lost_with_the_state_directory() {
    hunt_for(Flaw::LeavesTheDoubtUnstored);
}

#[test]
#[should_panic(expected = "acts on a restored store")]
fn it_catches_an_agent_that_ignores_the_count_of_writes() {
    hunt_for(Flaw::IgnoresTheCountOfWrites);
}

#[test]
#[should_panic(expected = "acts on a restored store")]
fn it_catches_an_agent_that_ignores_an_unattended_lease() {
    hunt_for(Flaw::IgnoresAnUnattendedLease);
}

#[test]
#[should_panic(expected = "acts on a restored store")]
fn it_catches_a_leader_that_renews_an_unattended_lease_and_leaves_no_mark() {
    hunt_for(Flaw::LeavesNoMarkOnTheLease);
}

#[test]
#[should_panic(expected = "acts before it is adopted")]
fn it_catches_an_agent_that_ignores_the_need_for_adoption() {
    hunt_for(Flaw::IgnoresAdoption);
}
