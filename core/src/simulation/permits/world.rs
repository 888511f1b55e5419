//! A model of a hub and its agents, in which every agent has an endless backlog of deletions.

use std::time::Duration;

use fastrand::Rng;
use shipshape_crds::budget::BudgetSpec;
use smallvec::SmallVec;

use crate::{
    permits::{Ask, Bucket, Grant, Lane, Limit, Line, Permit, SetAside, Terms, Wallet, grant},
    simulation::{EventQueue, seeds::trace},
};

/// Something that happens to one agent.
#[derive(Debug)]
pub enum Event {
    /// The agent looks at its wallet.
    Wake,
    RequestArrives {
        session: u32,
        request: Ask,
    },
    GrantArrives {
        session: u32,
        grant: Grant,
    },
    /// The intent is journalled, and the permit's slot has opened.
    ReadyToCall {
        process: u32,
        permit: Permit,
    },
    /// The link goes down, and loses the messages that are on it.
    Disconnect {
        downtime: i64,
    },
    /// The agent's process ends, and another starts after the downtime.
    Restart {
        downtime: i64,
    },
}

struct AgentEvent {
    agent: usize,
    event: Event,
}

#[derive(Clone, Default)]
pub struct AgentSpec {
    /// How many deletions the agent would have in flight at once.
    pub concurrency: u32,
    /// The indexes of the budgets that select its cluster.
    pub budgets: Vec<usize>,
}

/// A cluster's row in the line for a budget.
#[derive(Clone, Copy)]
struct PlaceInLine {
    budget: usize,
    since: i64,
    expires: i64,
}

#[derive(Default)]
pub struct Agent {
    spec: AgentSpec,
    in_flight: u32,
    wallet: Wallet,
    /// When the agent's process started, which is the zero of its monotonic clock.
    started: i64,
    process: u32,
    session: u32,
    link_returns: i64,
    next_wake: i64,
    place: Option<PlaceInLine>,
    /// The time of each call that the agent has sent.
    pub calls: Vec<i64>,
}

impl Agent {
    fn monotonic(&self, now: i64) -> Duration {
        Duration::from_micros((now - self.started).max(0) as u64)
    }

    /// Converts a time on the agent's monotonic clock to simulated time, rounding up.
    fn simulated(&self, monotonic: Duration) -> i64 {
        self.started + 1 + monotonic.as_micros() as i64
    }

    fn place_at(&self, now: i64) -> Option<PlaceInLine> {
        self.place.filter(|place| place.expires > now)
    }

    fn has_capacity(&self) -> bool {
        self.in_flight < self.spec.concurrency
    }
}

pub struct World {
    random: Rng,
    queue: EventQueue<AgentEvent>,
    budgets: Vec<BudgetSpec>,
    buckets: Vec<Bucket>,
    pub agents: Vec<Agent>,
    /// The longest that a message, a journal write or a wake-up takes.
    pub max_delay: i64,
    /// This is a mistake that is put in on purpose, to show that the checks notice it.
    pub spends_late: bool,
}

/// Returns the bucket of the budget with this index, or `None` if its clusters' offline rates overcommit it.
fn new_bucket(index: usize, budget: &BudgetSpec, agents: &[AgentSpec]) -> Option<Bucket> {
    let selected = agents.iter().filter(|agent| agent.budgets.contains(&index)).count() as u32;
    let clusters = if budget.offline_rate() > 0.0 { selected } else { 0 };
    let set_aside = SetAside { per_second: budget.offline_rate() * f64::from(clusters), clusters };
    let limit = Limit::of(budget, Lane::Deletions)?.less(set_aside).ok()?;
    Some(Bucket { limit, paid_until: 0, line: Line::default() })
}

impl World {
    /// Returns `None` if the hub would refuse one of the budgets.
    pub fn new(seed: u64, budgets: Vec<BudgetSpec>, agents: &[AgentSpec], max_delay: i64) -> Option<Self> {
        let buckets = budgets.iter().enumerate().map(|(index, budget)| new_bucket(index, budget, agents));
        let mut world = Self {
            random: Rng::with_seed(seed),
            queue: EventQueue::new(),
            buckets: buckets.collect::<Option<_>>()?,
            budgets,
            agents: agents.iter().map(|spec| Agent { spec: spec.clone(), ..Agent::default() }).collect(),
            max_delay,
            spends_late: false,
        };
        for agent in 0..agents.len() {
            world.schedule(0, agent, Event::Restart { downtime: 0 });
        }
        Some(world)
    }

    pub fn schedule(&mut self, time: i64, agent: usize, event: Event) {
        self.queue.at(time, AgentEvent { agent, event });
    }

    pub fn run_until(&mut self, end: i64) {
        while let Some(AgentEvent { agent, event }) = self.queue.next_before(end) {
            trace(format_args!("{} µs, agent {agent}: {event:?}", self.queue.now));
            self.handle(agent, event);
            self.run_agent(agent);
        }
    }

    fn random_delay(&mut self) -> i64 {
        self.random.i64(self.max_delay / 10..=self.max_delay)
    }

    fn handle(&mut self, index: usize, event: Event) {
        let now = self.queue.now;
        let agent = &mut self.agents[index];
        let clock = agent.monotonic(now);
        match event {
            Event::RequestArrives { session, request } => self.serve(index, session, request),
            Event::GrantArrives { session, grant } if session == agent.session => agent.wallet.receive(&grant, clock),
            Event::ReadyToCall { process, permit } if process == agent.process => {
                agent.in_flight -= 1;
                if agent.wallet.spend(&permit, clock) || self.spends_late {
                    agent.calls.push(now);
                }
            }
            Event::Disconnect { downtime } => {
                agent.session += 1;
                agent.link_returns = now + downtime;
                agent.wallet.hang_up();
            }
            Event::Restart { downtime } => {
                agent.process += 1;
                agent.session += 1;
                agent.in_flight = 0;
                agent.started = now + downtime;
                agent.wallet = Wallet::default();
                let budgets: Vec<_> = agent.spec.budgets.iter().map(|budget| self.budgets[*budget].clone()).collect();
                agent.wallet.renew(Terms::of(&budgets).offline_rate, Duration::ZERO);
            }
            // An event of an earlier session or process is lost.
            Event::Wake | Event::GrantArrives { .. } | Event::ReadyToCall { .. } => {}
        }
    }

    /// Answers a request, as one transaction in the hub does.
    fn serve(&mut self, index: usize, session: u32, request: Ask) {
        let now = self.queue.now;
        let budgets = SmallVec::<[usize; 2]>::from_slice(&self.agents[index].spec.budgets);
        let since = self.agents[index].place_at(now).map_or(now, |place| place.since);
        let load = |&budget: &usize| Bucket { line: self.line_for(budget, index, since), ..self.buckets[budget] };
        let mut buckets: SmallVec<[Bucket; 2]> = budgets.iter().map(load).collect();

        let grant = grant(&mut buckets, now, request);

        for (&budget, bucket) in budgets.iter().zip(buckets) {
            self.buckets[budget] = bucket;
        }
        self.agents[index].place =
            grant.in_line.map(|(bucket, expires)| PlaceInLine { budget: budgets[bucket], since, expires });
        let arrival = now + self.random_delay();
        self.schedule(arrival, index, Event::GrantArrives { session, grant });
    }

    /// Returns the line for a budget, as it is seen by an agent that has waited since `since`.
    fn line_for(&self, budget: usize, asking_agent: usize, since: i64) -> Line {
        let mut line = Line::default();
        for (index, agent) in self.agents.iter().enumerate() {
            let Some(place) = agent.place_at(self.queue.now) else { continue };
            if index != asking_agent && place.budget == budget {
                line.length += 1;
                line.ahead += u32::from(place.since < since);
            }
        }
        line
    }

    /// Lets an agent start what deletions it can, request more permits, and set its timer.
    fn run_agent(&mut self, index: usize) {
        let now = self.queue.now;
        let journal_delay = self.random_delay();
        let wake_delay = self.random_delay() / 2;
        let send_delay = self.random_delay();

        let started = self.agents[index].started;
        if now < started {
            self.wake_at(index, started);
            return;
        }
        let next_permit = self.start_deletions(index, journal_delay, wake_delay);
        let next_request = self.request_permits(index, send_delay);
        if let Some(time) = next_permit.into_iter().chain(next_request).min() {
            self.wake_at(index, time);
        }
    }

    /// Starts a deletion for each permit that the wallet hands out. Returns when the next permit is due, if one is.
    fn start_deletions(&mut self, index: usize, journal_delay: i64, wake_delay: i64) -> Option<i64> {
        let now = self.queue.now;
        while self.agents[index].has_capacity() {
            let agent = &mut self.agents[index];
            let permit = match agent.wallet.take(agent.monotonic(now)) {
                Ok(permit) => permit,
                Err(due) => return due.map(|due| agent.simulated(due)),
            };
            let opens = match &permit {
                Permit::Slot { window, .. } => agent.simulated(window.start),
                Permit::SetAside => now,
            };
            agent.in_flight += 1;
            let event = Event::ReadyToCall { process: agent.process, permit };
            self.schedule(opens.max(now + journal_delay) + wake_delay, index, event);
        }
        None
    }

    /// Sends a request if the agent needs permits. If it is too early for that, returns when to try again.
    fn request_permits(&mut self, index: usize, send_delay: i64) -> Option<i64> {
        let now = self.queue.now;
        let agent = &mut self.agents[index];
        if !agent.has_capacity() {
            return None;
        }
        let due = agent.wallet.next_ask()?;
        let clock = agent.monotonic(now);
        if due > clock || agent.link_returns > now {
            return Some(agent.simulated(due).max(agent.link_returns));
        }
        let request = agent.wallet.ask(agent.spec.concurrency - agent.in_flight, clock);
        let event = Event::RequestArrives { session: agent.session, request };
        self.schedule(now + send_delay, index, event);
        None
    }

    /// Sets the agent's timer, unless it is already set for the same time or an earlier one.
    fn wake_at(&mut self, index: usize, time: i64) {
        let agent = &mut self.agents[index];
        if agent.next_wake <= self.queue.now || time < agent.next_wake {
            agent.next_wake = time;
            self.schedule(time, index, Event::Wake);
        }
    }

    fn calls_under(&self, budget: usize) -> Vec<i64> {
        let selected = self.agents.iter().filter(|agent| agent.spec.budgets.contains(&budget));
        let mut calls: Vec<_> = selected.flat_map(|agent| agent.calls.iter().copied()).collect();
        calls.sort_unstable();
        calls
    }

    /// Checks that no window of time holds more calls than a budget's rate pays for, plus its burst.
    pub fn assert_within_budgets(&self) {
        for (index, budget) in self.budgets.iter().enumerate() {
            let Limit { per_second, burst } = Limit::of(budget, Lane::Deletions).unwrap();
            // This is the most by which any window that ends at the current call exceeds the rate.
            let mut excess = 0.0;
            let mut previous_call = 0;
            for call in self.calls_under(index) {
                let paid_for = per_second * (call - previous_call) as f64 / 1e6;
                excess = 1.0 + f64::max(0.0, excess - paid_for);
                previous_call = call;
                assert!(excess <= f64::from(burst) + 1e-6, "{excess} calls beyond the rate of {budget:?} at {call}");
            }
        }
    }
}
