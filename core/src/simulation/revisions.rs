//! Checks that revisions reach agents whole, that bad ones stop at their wave, and that the fleet converges.

mod world;

use shipshape_crds::status::Phase;
use world::{CLUSTERS, World, phase_of};

use super::{
    EventQueue, SECOND,
    seeds::{Tally, explore, hunt, trace},
};
use crate::{placement::Policy, rollout::State};

const DISTURBANCES: usize = 25;
const DISTURBANCES_END: i64 = 20 * SECOND;
const RUN_END: i64 = 50 * SECOND;

/// A mistake that is put in on purpose, to show that the checks notice it.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    /// A session assumes that the agent holds what the hub last assigned, which a restored cluster does not.
    IgnoresWhatTheAgentHolds,
    TakesEveryReportForHealthy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    StepSession { cluster: usize },
    ReviewRollouts,
    Disturb,
}

fn run(seed: u64, flaw: Option<Flaw>, tally: &mut Tally) {
    let mut world = World::new(seed, flaw);
    let mut queue = EventQueue::new();
    for _ in 0..DISTURBANCES {
        queue.at(world.random.i64(0..DISTURBANCES_END), Event::Disturb);
    }
    for cluster in 0..CLUSTERS {
        queue.at(0, Event::StepSession { cluster });
    }
    queue.at(0, Event::ReviewRollouts);

    while let Some(event) = queue.next_before(RUN_END) {
        trace(format_args!("{} µs: {event:?}", queue.now));
        match event {
            Event::StepSession { cluster } => {
                // Once the disturbances are over, an operator adopts every cluster that needs it.
                if queue.now > DISTURBANCES_END {
                    world.database.clusters[cluster].needs_adoption = false;
                }
                world.step_session(cluster);
            }
            Event::ReviewRollouts => world.review_rollouts(queue.now),
            Event::Disturb => world.disturb(),
        }
        if event != Event::Disturb {
            queue.after(world.random.i64(1..2 * SECOND), event);
        }
    }
    assert_converged(&mut world, tally);
    tally.add("restores that took a cluster back", world.rewinds);
}

fn assert_converged(world: &mut World, tally: &mut Tally) {
    for cluster in 0..CLUSTERS {
        for _ in 0..10 {
            world.step_session(cluster);
        }
        let newest = world.database.clusters[cluster].generations.last();
        assert_eq!(world.agents[cluster].generation.as_ref(), newest, "cluster {cluster} has not caught up");
    }
    for Policy { current, staging, progress, .. } in world.database.policies.values() {
        if phase_of(current.id) == Phase::Active {
            let has_settled = progress.state == State::Complete || progress.message.contains("no cluster");
            assert!(has_settled, "a good revision's rollout has not ended: {progress:?}");
            tally.add("staged rollouts that ended", staging.is_staged().into());
        }
    }
}

#[test]
fn no_schedule_splits_a_generation_or_lets_a_bad_revision_pass_a_wave_and_the_fleet_converges() {
    explore("revisions", |seed, tally| run(seed, None, tally));
}

#[test]
#[should_panic(expected = "holds no one generation")]
fn it_catches_a_hub_that_ignores_what_the_agent_holds() {
    hunt(|seed, tally| run(seed, Some(Flaw::IgnoresWhatTheAgentHolds), tally));
}

#[test]
#[should_panic(expected = "a bad revision has passed a wave")]
fn it_catches_a_rollout_that_takes_every_report_for_healthy() {
    hunt(|seed, tally| run(seed, Some(Flaw::TakesEveryReportForHealthy), tally));
}
