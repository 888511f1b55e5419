//! What a fleet's clusters do all the time, beside whatever is being measured.

use std::{
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use parking_lot::Mutex;
use shipshape_core::usage::SLOT_SECONDS;

use super::{
    simulated::{Round, SimulatedAgent},
    size::Size,
    usage::INTERVAL_SECONDS,
};

/// These are for each container and five-minute slot.
const DELETIONS: f64 = 0.01;
const RESIZES: f64 = 0.01;
const SURGES: f64 = 0.001;
const ROUNDS_IN_A_SLOT: f64 = (SLOT_SECONDS / INTERVAL_SECONDS) as f64;
/// An agent makes a survey every six hours.
const SURVEYS_IN_A_ROUND: f64 = INTERVAL_SECONDS as f64 / 21_600.0;
/// The agents whose turns have come are served this often, so that the thread does not wake for each.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// The agents only sample.
    Calm,
    /// They also delete, resize and make surveys.
    Steady,
    /// In each round, every cluster also deletes an object. One in ten replaces a workload, and one in fifty reconnects.
    Churn,
    Stopped,
}

/// Gives each agent a turn in each round of samples, at its own moment of the round.
pub struct Load {
    /// How long a round lasts.
    pub interval: Duration,
    /// How long agents hold their samples. It is five minutes, except in a trial.
    pub slot: Duration,
    /// In Unix seconds.
    pub started_at: i64,
    pace: Arc<Mutex<Pace>>,
    thread: Option<JoinHandle<()>>,
}

impl Load {
    pub fn start(size: &Size, agents: Vec<Arc<SimulatedAgent>>) -> Self {
        let interval = size.fixed_seconds(INTERVAL_SECONDS as u64, 1);
        // A trial has no time to wait for a slot's end, so its agents take each slot for ended at once.
        let release_ahead = if size.is_trial() { SLOT_SECONDS } else { 0 };
        let pace = Arc::new(Mutex::new(Pace::Steady));
        let driver = Driver { agents, interval, release_ahead, pace: pace.clone() };
        Self {
            interval,
            slot: size.fixed_seconds(SLOT_SECONDS as u64, 3),
            started_at: Timestamp::now().as_second(),
            pace,
            thread: Some(thread::spawn(move || driver.run())),
        }
    }

    pub fn set_pace(&self, pace: Pace) {
        *self.pace.lock() = pace;
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.set_pace(Pace::Stopped);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Driver {
    agents: Vec<Arc<SimulatedAgent>>,
    interval: Duration,
    release_ahead: i64,
    pace: Arc<Mutex<Pace>>,
}

impl Driver {
    fn run(&self) {
        let turn_length = self.interval / self.agents.len() as u32;
        let mut turn_at = Instant::now();
        for agent in self.agents.iter().cycle() {
            while Instant::now() < turn_at {
                thread::sleep(TICK);
            }
            turn_at += turn_length;
            // The lock is held throughout the turn, so that no turn has the old pace once `set_pace` has returned.
            let pace = self.pace.lock();
            if *pace == Pace::Stopped {
                return;
            }
            self.take_turn(agent, *pace);
        }
    }

    fn take_turn(&self, agent: &SimulatedAgent, pace: Pace) {
        let in_a_round = |rate: f64| occurrences(rate * agent.containers as f64 / ROUNDS_IN_A_SLOT);
        let at = Timestamp::now().as_second();
        let slot_start = at - at.rem_euclid(SLOT_SECONDS);
        agent.sample(Round { at, release_at: at + self.release_ahead, slot_start, surges: in_a_round(SURGES) });
        if pace == Pace::Calm {
            return;
        }
        for _ in 0..in_a_round(DELETIONS) {
            agent.delete();
        }
        for _ in 0..in_a_round(RESIZES) {
            agent.resize();
        }
        if fastrand::f64() < SURVEYS_IN_A_ROUND {
            agent.survey();
        }
        if pace == Pace::Churn {
            agent.delete();
            if fastrand::u8(..10) == 0 {
                agent.replace_oldest_workload();
            }
            if fastrand::u8(..50) == 0 {
                agent.reconnect();
            }
        }
    }
}

/// Rounds up or down at random, so that the results have this mean.
fn occurrences(mean: f64) -> usize {
    (mean + fastrand::f64()) as usize
}
