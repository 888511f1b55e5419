//! The samples of a simulated agent. It holds and releases them with the real agent's own code.

use std::{collections::HashMap, ops::Range, slice};

use shipshape_core::usage::{Held, PodSample, RaiseLevels, Release};
use shipshape_proto::{
    Timestamp,
    v1::{Described, UsageRequest},
};

use crate::bench::usage;

/// A container that surges uses this many times its usual CPU, for one sample.
const SURGE_FACTOR: u32 = 4;

#[derive(Default)]
struct Series {
    held: Held,
    /// `None` while the container has no advice.
    raise_levels: Option<RaiseLevels>,
}

/// Each container's series, by its number.
#[derive(Default)]
pub struct Sampler(HashMap<usize, Series>);

/// One sample of every container of a cluster.
#[derive(Clone, Copy)]
pub struct Round {
    /// The samples' time, in Unix seconds.
    pub at: i64,
    /// The time by which the agent judges whether a slot has ended.
    pub release_at: i64,
    /// The start of the slot that holds `at`.
    pub slot_start: i64,
    /// How many containers surge.
    pub surges: usize,
}

impl Sampler {
    pub(super) fn note_advice(&mut self, advice: &[Described]) {
        for described in advice {
            let Some(number) = usage::number_of(&described.name) else { continue };
            if described.json.is_empty() {
                self.0.remove(&number);
            } else {
                self.0.entry(number).or_default().raise_levels = raise_levels(&described.json);
            }
        }
    }

    /// Returns the uploads that the round calls for, in the order in which an agent sends them.
    pub(super) fn sample(&mut self, containers: Range<usize>, round: Round) -> Vec<UsageRequest> {
        let surging: Vec<usize> = (0..round.surges).map(|_| fastrand::usize(containers.clone())).collect();
        let mut raises = vec![];
        let mut summaries = vec![];
        let mut unadvised = vec![];
        for number in containers {
            let mut sample = usage::sample(number, round.at);
            if surging.contains(&number) {
                let cpu_millicores = sample.cpu_millicores * SURGE_FACTOR;
                sample = PodSample { cpu_millicores, peak_cpu_millicores: cpu_millicores, ..sample };
            }
            let series = self.0.entry(number).or_default();
            series.held.add(slice::from_ref(&sample));
            let Release { ended, early, calls_for_raise } = series.held.release(round.release_at, series.raise_levels);
            if !ended.is_empty() {
                summaries.push((number, ended));
            }
            if !early.is_empty() {
                if calls_for_raise { &mut raises } else { &mut unadvised }.push((number, early));
            }
        }

        let ended_before = Some(Timestamp { seconds: round.slot_start, nanos: 0 });
        let raises = usage::uploads(raises).into_iter();
        let raises = raises.map(|upload| UsageRequest { calls_for_raise: true, ended_before, ..upload });
        let summaries = usage::uploads(summaries).into_iter().map(|upload| UsageRequest { ended_before, ..upload });
        raises.chain(summaries).chain(usage::uploads(unadvised)).collect()
    }
}

/// Reads only the one field, of the one container. Parsing all of a fleet's advice would take cores from the hub.
fn raise_levels(advice_json: &str) -> Option<RaiseLevels> {
    let (_, from_value) = advice_json.split_once(r#""raiseLevels":"#)?;
    serde_json::Deserializer::from_str(from_value).into_iter().next()?.ok()
}
