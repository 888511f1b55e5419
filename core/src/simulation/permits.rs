//! Checks that a fleet stays within its budgets, uses them fully, and shares them fairly.

mod world;

use fastrand::Rng;
use shipshape_crds::budget::BudgetSpec;
use world::{Agent, AgentSpec, Event, World};

use super::{
    SECOND, pick,
    seeds::{Tally, explore, hunt},
};
use crate::permits::OUTSTANDING;

/// The longest delay on a healthy network, in microseconds.
const SHORT_DELAY: i64 = 3000;
/// Every fault of a random schedule is over by this time.
const FAULTS_END: i64 = 30 * SECOND;
/// By this time, every agent has made a call since the faults.
const ALL_GO_ON_BY: i64 = FAULTS_END + 59 * SECOND;

fn budget(rate: f64, burst: Option<u32>, offline_rate: f64) -> BudgetSpec {
    BudgetSpec {
        max_due: None,
        deletions_per_second: Some(rate),
        burst,
        pod_changes_per_minute: None,
        offline_deletions_per_second: Some(offline_rate),
        calendar: Default::default(),
    }
}

fn agent(concurrency: u32, budgets: &[usize]) -> AgentSpec {
    AgentSpec { concurrency, budgets: budgets.to_vec() }
}

fn calls_since(agent: &Agent, time: i64) -> usize {
    agent.calls.iter().filter(|call| **call >= time).count()
}

fn random_budget(random: &mut Rng) -> BudgetSpec {
    let rate = pick(random, &[1.0, 2.5, 7.0, 20.0]);
    let burst = random.bool().then(|| random.u32(1..12));
    let offline_share = pick(random, &[0.0, 0.0, 0.05, 0.15]);
    budget(rate, burst, offline_share * rate)
}

/// The first budget selects every agent, and each other budget selects about half of them.
fn random_agent(random: &mut Rng, budget_count: usize) -> AgentSpec {
    let concurrency = random.u32(1..20);
    let budgets = (0..budget_count).filter(|budget| *budget == 0 || random.bool()).collect();
    AgentSpec { concurrency, budgets }
}

/// Schedules the loss of one link, the restart of one agent, or an outage of the hub, within the first 20 seconds.
fn schedule_random_fault(world: &mut World, random: &mut Rng) {
    let time = random.i64(0..20 * SECOND);
    let downtime = random.i64(0..9 * SECOND);
    let agents = world.agents.len();
    let choice = random.usize(..agents * 2 + 1);
    if choice < agents {
        world.schedule(time, choice, Event::Disconnect { downtime });
    } else if choice < 2 * agents {
        world.schedule(time, choice - agents, Event::Restart { downtime: downtime / 9 });
    } else {
        // The hub keeps all its state in the database, so its outage only drops every link.
        for agent in 0..agents {
            world.schedule(time, agent, Event::Disconnect { downtime });
        }
    }
}

/// Draws budgets and agents until the hub would accept them.
fn random_world(random: &mut Rng) -> World {
    loop {
        let budgets: Vec<_> = (0..random.usize(1..=2)).map(|_| random_budget(random)).collect();
        let agents: Vec<_> = (0..random.usize(2..=4)).map(|_| random_agent(random, budgets.len())).collect();
        let max_delay = pick(random, &[2000, 40_000, 400_000]);
        if let Some(world) = World::new(random.u64(..), budgets, &agents, max_delay) {
            return world;
        }
    }
}

fn is_stuck(agent: &Agent) -> bool {
    agent.calls.last() < Some(&FAULTS_END)
}

fn run(seed: u64, spends_late: bool, tally: &mut Tally) {
    let mut random = Rng::with_seed(seed);
    let mut world = random_world(&mut random);
    world.spends_late = spends_late;
    for _ in 0..8 {
        schedule_random_fault(&mut world, &mut random);
    }

    let mut now = FAULTS_END;
    while now < ALL_GO_ON_BY && world.agents.iter().any(is_stuck) {
        now += SECOND;
        world.run_until(now);
    }
    world.assert_within_budgets();
    assert!(!world.agents.iter().any(is_stuck), "an agent has not gone on");
    tally.add("calls", world.agents.iter().map(|agent| agent.calls.len() as u64).sum());
}

#[test]
fn no_schedule_of_faults_breaks_a_budget_and_every_agent_goes_on_afterwards() {
    explore("permits", |seed, tally| run(seed, false, tally));
}

#[test]
#[should_panic(expected = "calls beyond the rate")]
fn it_catches_an_agent_that_calls_after_its_permit_has_expired() {
    hunt(|seed, tally| run(seed, true, tally));
}

/// Returns how many calls each agent sends in 100 seconds, after 10 seconds to get going.
fn shares(budgets: Vec<BudgetSpec>, agents: &[AgentSpec]) -> Vec<usize> {
    let mut world = World::new(1, budgets, agents, SHORT_DELAY).unwrap();
    world.run_until(110 * SECOND);
    world.assert_within_budgets();
    world.agents.iter().map(|agent| calls_since(agent, 10 * SECOND)).collect()
}

#[test]
fn a_backlog_uses_nine_tenths_of_the_rate_in_one_cluster_or_spread_fairly_over_many() {
    let limits = [(0.2, None), (1.0, None), (5.0, Some(1)), (5.0, None), (50.0, Some(3)), (50.0, None), (300.0, None)];
    for (rate, burst) in limits {
        for clusters in [1, 2, 10] {
            let shares = shares(vec![budget(rate, burst, 0.0)], &vec![agent(50, &[0]); clusters]);
            let total = shares.iter().sum::<usize>() as f64;
            let fair_share = rate * 100.0 / clusters as f64;
            assert!(total >= 90.0 * rate, "{rate} {burst:?}: {shares:?}");
            assert!(shares.iter().all(|share| *share as f64 >= fair_share / 2.0), "{rate} {burst:?}: {shares:?}");
        }
    }
}

#[test]
fn large_backlogs_starve_no_small_one() {
    let mut agents = vec![agent(50, &[0]); 30];
    agents.push(agent(1, &[0]));
    let small_share = shares(vec![budget(20.0, None, 0.0)], &agents)[30];
    assert!(small_share >= 2000 / 31 / 2, "{small_share}");
}

#[test]
fn a_slow_budget_does_not_drag_on_a_shared_one() {
    let budgets = vec![budget(20.0, None, 0.0), budget(0.25, None, 0.0)];
    let shares = shares(budgets, &[agent(50, &[0]), agent(50, &[0, 1])]);
    assert!(shares[0] >= 1800, "{shares:?}");
    assert!(shares[1] >= 22, "{shares:?}");
}

#[test]
fn an_agent_out_of_contact_soon_falls_to_its_offline_rate() {
    for offline_rate in [0.0, 2.0] {
        let mut world = World::new(1, vec![budget(20.0, None, offline_rate)], &[agent(50, &[0])], SHORT_DELAY).unwrap();
        world.schedule(20 * SECOND, 0, Event::Disconnect { downtime: 1000 * SECOND });
        let permits_expired = 20 * SECOND + OUTSTANDING.as_micros() as i64;
        world.run_until(permits_expired + 50 * SECOND);
        let rate = calls_since(&world.agents[0], permits_expired) as f64 / 50.0;
        assert!((0.95 * offline_rate..=offline_rate + 0.02).contains(&rate), "{rate}");
    }
}

#[test]
fn a_fleet_is_back_at_full_speed_within_seconds_of_a_spell_in_which_everything_was_slow() {
    for (rate, burst) in [(5.0, Some(1)), (20.0, None), (1000.0, None)] {
        for spell in [SECOND / 2, 30 * SECOND] {
            let mut world =
                World::new(1, vec![budget(rate, burst, 0.0)], &[agent(64, &[0]), agent(64, &[0])], SHORT_DELAY)
                    .unwrap();
            world.run_until(5 * SECOND);
            world.max_delay = 2 * SECOND;
            world.run_until(5 * SECOND + spell);
            world.max_delay = SHORT_DELAY;
            // The permits of the spell run out, and each cluster has one more turn of wide slots.
            let recovered = 5 * SECOND + spell + 10 * SECOND;
            world.run_until(recovered + 10 * SECOND);
            world.assert_within_budgets();
            let calls: usize = world.agents.iter().map(|agent| calls_since(agent, recovered)).sum();
            assert!(calls as f64 >= 8.0 * rate, "{calls} calls in 10 s at {rate} a second, after {spell} µs");
        }
    }
}

#[test]
fn a_slow_link_does_not_reduce_a_large_budget_to_one_call_a_turn() {
    let mut world = World::new(1, vec![budget(100_000.0, None, 0.0)], &[agent(64, &[0])], SECOND).unwrap();
    world.run_until(60 * SECOND);
    world.assert_within_budgets();
    let calls = calls_since(&world.agents[0], 20 * SECOND);
    assert!(calls >= 40 * 10, "{calls} calls in 40 s");
}
