//! Holds live samples until their slot ends, and sorts what is released into uploads.

use std::{collections::BTreeMap, time::Duration};

use shipshape_core::{
    object::ObjectKey,
    usage::{Held, RaiseLevels, SLOT_SECONDS},
};
use shipshape_proto::{Timestamp, v1::UsageRequest};

use super::{
    own_node,
    series::{SeriesKey, SeriesSet},
};
use crate::{advice_cache::AdviceCache, config::Config};

/// Whoever asks for samples more often than this wants to see them at once.
const SHORTEST_INTERVAL_TO_HOLD: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pace {
    EachSlot,
    EachRound,
}

impl Pace {
    /// A replica of a DaemonSet holds nothing back. If only the busy nodes reported early, the hub would take their pods
    /// for the whole workload.
    pub fn of(config: &Config) -> Self {
        let may_hold = own_node(config).is_none() && config.usage_interval >= SHORTEST_INTERVAL_TO_HOLD;
        if may_hold { Self::EachSlot } else { Self::EachRound }
    }
}

pub(super) fn raise_levels(advice: &AdviceCache, series: &SeriesKey) -> Option<RaiseLevels> {
    let workload = ObjectKey { namespace: series.namespace.as_str().into(), name: series.workload.as_str().into() };
    Some(advice.latest(&workload)?.of_container(&series.container)?.raise_levels)
}

/// Samples that are ready for the hub, in the order in which they go.
#[derive(Default)]
pub(super) struct Outgoing {
    /// Copies of the series that call for a raise.
    pub raises: SeriesSet,
    /// The only set that must not be lost.
    pub due: SeriesSet,
    /// Copies of the other series that cannot wait for their slot's end.
    pub early: SeriesSet,
    /// The start of the slot whose samples are being held, in Unix seconds.
    pub held_from: Option<i64>,
}

impl Outgoing {
    pub fn is_empty(&self) -> bool {
        self.raises.is_empty() && self.due.is_empty() && self.early.is_empty()
    }

    pub fn take_raises(&mut self) -> Option<UsageRequest> {
        let request = take_request(&mut self.raises, self.held_from)?;
        Some(UsageRequest { calls_for_raise: true, ..request })
    }

    pub fn take_due(&mut self) -> Option<UsageRequest> {
        take_request(&mut self.due, self.held_from)
    }

    pub fn take_early(&mut self) -> Option<UsageRequest> {
        take_request(&mut self.early, None)
    }
}

fn take_request(samples: &mut SeriesSet, ended_before: Option<i64>) -> Option<UsageRequest> {
    let ended_before = ended_before.map(|seconds| Timestamp { seconds, nanos: 0 });
    (!samples.is_empty()).then(|| UsageRequest { series: samples.take_batch(), ended_before, ..Default::default() })
}

/// At either pace it has the slot so far, because a raise depends on all of that.
#[derive(Default)]
pub(super) struct Hold {
    series: BTreeMap<SeriesKey, Held>,
    slot_start: i64,
}

impl Hold {
    /// Takes the samples of the round at `now`, in Unix seconds, and adds what is to be sent to `outgoing`.
    pub fn pass(
        &mut self,
        round: SeriesSet,
        now: i64,
        pace: Pace,
        levels_of: impl Fn(&SeriesKey) -> Option<RaiseLevels>,
        outgoing: &mut Outgoing,
    ) {
        let slot_start = now - now.rem_euclid(SLOT_SECONDS);
        if slot_start != self.slot_start {
            // The copies that an outage has kept from going are part of what is now due.
            outgoing.raises = SeriesSet::default();
            outgoing.early = SeriesSet::default();
            self.slot_start = slot_start;
        }
        outgoing.held_from = (pace == Pace::EachSlot).then_some(slot_start);
        for (key, samples) in round.into_series() {
            if pace == Pace::EachRound {
                outgoing.due.extend(key.clone(), samples.clone());
            }
            self.series.entry(key).or_default().add(&samples);
        }
        self.series.retain(|key, held| {
            let release = held.release(now, levels_of(key));
            if pace == Pace::EachSlot && !release.ended.is_empty() {
                outgoing.due.extend(key.clone(), release.ended);
            }
            if release.calls_for_raise {
                outgoing.raises.replace(key.clone(), release.early);
            } else if pace == Pace::EachSlot && !release.early.is_empty() {
                outgoing.early.replace(key.clone(), release.early);
            }
            !held.is_empty()
        });
    }

    /// Releases the slot in progress, because sampling has stopped.
    pub fn release_all(&mut self, outgoing: &mut Outgoing) {
        let series = std::mem::take(&mut self.series);
        if outgoing.held_from.is_none() {
            return;
        }
        for (key, mut held) in series {
            outgoing.early.replace(key, held.copy());
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::usage::series::tests::{key, sample};

    pub const LEVELS: RaiseLevels =
        RaiseLevels { cpu_millicores: Some(100), memory_bytes: Some(1), known_peak_bytes: Some(1) };

    /// The uploads after a round in which one pod used these millicores.
    fn uploads(hold: &mut Hold, pace: Pace, at: i64, millicores: u32) -> Vec<UsageRequest> {
        let mut round = SeriesSet::default();
        round.add(key(), vec![sample(1, at, millicores)]);
        let mut outgoing = Outgoing::default();
        hold.pass(round, at, pace, |_| Some(LEVELS), &mut outgoing);
        [outgoing.take_raises(), outgoing.take_due(), outgoing.take_early()].into_iter().flatten().collect()
    }

    #[test]
    fn a_slot_goes_once_it_has_ended_and_a_raise_goes_at_once_and_again_with_its_slot() {
        let mut hold = Hold::default();
        assert_eq!(uploads(&mut hold, Pace::EachSlot, 269, 50), []);

        let [raise] = &uploads(&mut hold, Pace::EachSlot, 299, 150)[..] else { panic!("one upload") };
        assert!(raise.calls_for_raise);

        let sent = uploads(&mut hold, Pace::EachSlot, 329, 50);
        let due = sent.last().unwrap();
        assert!(!due.calls_for_raise);
        assert_eq!(due.ended_before.map(|end| end.seconds), Some(300));
        assert_eq!(due.series, raise.series);
    }

    #[test]
    fn a_collector_that_holds_nothing_back_sends_each_sample_once_and_never_says_that_a_slot_has_ended() {
        let mut hold = Hold::default();
        for at in [269, 299, 329] {
            let [upload] = &uploads(&mut hold, Pace::EachRound, at, 50)[..] else { panic!("one upload") };
            assert_eq!(upload.series[0].unix_seconds, [at]);
            assert_eq!(upload.ended_before, None);
        }
        assert!(uploads(&mut hold, Pace::EachRound, 359, 500)[0].calls_for_raise);
    }
}
