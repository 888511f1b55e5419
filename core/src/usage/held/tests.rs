use std::collections::BTreeMap;

use super::*;
use crate::usage::{Advice, DAY_SECONDS, Detail, Details, MEBIBYTE, PodId, Profile, Recommender, Sample};

const LEVELS: Option<RaiseLevels> = levels(Some(1000), 500);

const fn levels(cpu_millicores: Option<u32>, mebibytes: u64) -> Option<RaiseLevels> {
    let bytes = Some(mebibytes * MEBIBYTE);
    Some(RaiseLevels { cpu_millicores, memory_bytes: bytes, known_peak_bytes: bytes })
}

fn sample(pod: u32, at: i64, cpu_millicores: u32, mebibytes: u64) -> PodSample {
    PodSample::live(PodId(pod), 30, Sample { at, cpu_millicores, memory_bytes: mebibytes * MEBIBYTE })
}

fn round(held: &mut Held, samples: &[PodSample], levels: Option<RaiseLevels>) -> Release {
    held.add(samples);
    held.release(samples[0].at, levels)
}

#[test]
fn a_quiet_slot_is_sent_once_as_one_sample_when_it_has_ended() {
    let mut held = Held::default();
    for at in (29..300).step_by(30) {
        assert_eq!(round(&mut held, &[sample(1, at, 900, 500)], LEVELS), Release::default());
    }
    let ended = vec![PodSample { seconds: 300, ..sample(1, 299, 900, 500) }];
    assert_eq!(held.release(300, LEVELS), Release { ended, ..Release::default() });
    assert!(held.is_empty());
}

#[test]
fn a_surge_or_more_memory_calls_for_a_raise_and_a_start_or_one_hot_pod_of_many_does_not() {
    let among_thirty = (1..=30).map(|pod| sample(pod, 29, if pod == 1 { 9000 } else { 100 }, 1)).collect();
    let table = [
        (vec![sample(1, 29, 1400, 500)], false),
        (vec![sample(1, 29, 1401, 500)], true),
        (vec![sample(1, 29, 10, 501)], true),
        (vec![PodSample { is_starting: true, ..sample(1, 29, 9000, 1) }], false),
        (among_thirty, false),
    ];
    for (samples, expected) in table {
        let release = round(&mut Held::default(), &samples, LEVELS);
        assert_eq!(release.calls_for_raise, expected, "{:?}", samples[0]);
        assert_eq!(release.early.is_empty(), !expected);
    }
}

#[test]
fn usage_just_over_the_request_calls_for_a_raise_when_its_slot_ends() {
    let mut held = Held::default();
    assert!(!round(&mut held, &[sample(1, 299, 1100, 1)], LEVELS).calls_for_raise);
    let release = round(&mut held, &[sample(1, 329, 1100, 1)], LEVELS);
    assert!(release.calls_for_raise);
    assert_eq!(release.early, release.ended);
}

#[test]
fn samples_go_at_once_until_each_resource_has_advice() {
    let only_memory = levels(None, 500);
    let mut held = Held::default();
    let table = [(29, 0, None, true), (59, 0, only_memory, false), (89, 5, only_memory, true), (119, 5, LEVELS, false)];
    for (at, millicores, levels, is_sent) in table {
        let release = round(&mut held, &[sample(1, at, millicores, 1)], levels);
        assert_eq!(release.early.is_empty(), !is_sent, "at {at}");
        assert!(!release.calls_for_raise);
    }
}

#[test]
fn a_copy_brings_the_slot_before_only_if_the_hub_has_had_part_of_it() {
    for (first_mebibytes, expected_times) in [(900, vec![299, 329]), (1, vec![329])] {
        let higher = levels(Some(1000), 1000);
        let mut held = Held::default();
        round(&mut held, &[sample(1, 269, 1, first_mebibytes)], LEVELS);
        round(&mut held, &[sample(1, 299, 1, 1)], higher);
        held.release(300, higher);
        let early = round(&mut held, &[sample(1, 329, 9000, 1)], higher).early;
        assert_eq!(Vec::from_iter(early.iter().map(|sample| sample.at)), expected_times);
    }
}

/// Merges and folds uploads as the hub does.
#[derive(Default)]
struct Hub {
    slots: BTreeMap<i64, Detail>,
    recommender: Recommender,
}

impl Hub {
    fn take(&mut self, samples: Vec<PodSample>) {
        for (start, arrived) in Details::of(samples).slots {
            let detail = self.slots.entry(start).or_default();
            if detail.merge(arrived) {
                self.recommender.step(&detail.summary().unwrap());
            }
        }
    }

    fn advice(&self) -> [Advice; 2] {
        [Profile::Steady, Profile::Tracking].map(|profile| self.recommender.advice(profile))
    }
}

#[test]
fn held_samples_give_the_same_advice_after_each_slot_and_cover_each_spike_at_once() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut of_every_sample = Hub::default();
    let mut of_held_samples = Hub::default();
    let mut held = Held::default();
    let mut early_uploads = 0;
    let slots = 2 * DAY_SECONDS / SLOT_SECONDS;
    for slot in 0..slots {
        let end = (slot + 1) * SLOT_SECONDS;
        for at in (end - 271..end).step_by(30) {
            let is_spike = slot % 100 == 99 && at == end - 151;
            let cpu_scale = if is_spike { 5 } else { 1 };
            let mebibytes = if is_spike { 1000 + slot as u64 } else { 500 };
            let samples = [1, 2].map(|pod| sample(pod, at, cpu_scale * random.u32(700..1300), mebibytes));
            of_every_sample.take(samples.to_vec());
            let early = round(&mut held, &samples, Some(of_held_samples.recommender.raise_levels())).early;
            early_uploads += i64::from(!early.is_empty());
            of_held_samples.take(early);
            if is_spike {
                let [steady, tracking] = of_held_samples.advice();
                assert!(steady.memory_bytes.min(tracking.memory_bytes) > Some(mebibytes * MEBIBYTE), "slot {slot}");
                assert!(tracking.cpu_millicores > Some(3500), "slot {slot}");
            }
        }
        of_held_samples.take(held.release(end, Some(of_held_samples.recommender.raise_levels())).ended);
        of_held_samples.recommender.end_slots_before(end);
        of_every_sample.recommender.end_slots_before(end);
        assert_eq!(of_held_samples.advice(), of_every_sample.advice(), "slot {slot}");
    }
    assert!(early_uploads < slots / 50, "{early_uploads} uploads were early");
}

#[test]
fn advice_goes_on_covering_the_memory_of_a_slot_that_is_lost_with_its_agent() {
    let mut hub = Hub::default();
    let mut slots = (0..).map(|slot| (slot + 1) * SLOT_SECONDS - 1);
    let whole_slot = |at, mebibytes| vec![PodSample { seconds: 300, ..sample(1, at, 100, mebibytes) }];
    // This early peak keeps the requests far above the later spike, until it leaves their windows.
    hub.take(whole_slot(slots.next().unwrap(), 4000));
    let mut pass_days = |hub: &mut Hub, days: usize| {
        for at in slots.by_ref().take(days * 288) {
            hub.take(whole_slot(at, 500));
        }
        slots.next().unwrap()
    };
    let at = pass_days(&mut hub, 6);
    let levels = Some(hub.recommender.raise_levels());
    assert_eq!(round(&mut Held::default(), &[sample(1, at, 100, 504)], levels), Release::default());

    let release = round(&mut Held::default(), &[sample(1, at, 100, 900)], levels);
    assert!(!release.calls_for_raise);
    hub.take(release.early);

    pass_days(&mut hub, 12);
    let [steady, _] = hub.advice();
    assert!((900..2000).contains(&(steady.memory_bytes.unwrap() / MEBIBYTE)), "{steady:?}");
}
