use proptest::prelude::*;

use super::*;
use crate::usage::{MEBIBYTE, Sample};

/// The peaks of slot 0, which are 900m and 2 MiB, and of slot 3, which are 7m and 4 MiB.
const VERSION_1: [u8; 12] = [1, 2, 0, 136, 14, 128, 32, 6, 249, 13, 128, 32];

fn sample(pod: &str, at: i64, seconds: u32, cpu_millicores: u32) -> PodSample {
    PodSample::live(PodId::of(pod), seconds, Sample { at, cpu_millicores, memory_bytes: MEBIBYTE })
}

/// A pod's ten live samples of the first slot.
fn live(pod: &str, cpu_millicores: u32) -> Vec<PodSample> {
    (1..=10).map(|tick| sample(pod, tick * 30 - 1, 30, cpu_millicores)).collect()
}

fn first_slot(samples: Vec<PodSample>) -> Detail {
    Details::of(samples).slots.remove(&0).unwrap()
}

fn block_of(samples: Vec<PodSample>) -> Block {
    let mut block = Block::default();
    for detail in Details::of(samples).slots.values() {
        block.merge(detail);
    }
    block
}

#[test]
fn version_1_is_read_as_peaks_and_keeps_them_when_it_is_written_again() {
    let block = Block::decode(&VERSION_1).unwrap();
    let peaks = [(86_400, 900, 2), (87_300, 7, 4)].map(|(at, cpu_millicores, mebibytes)| Sample {
        at,
        cpu_millicores,
        memory_bytes: mebibytes * MEBIBYTE,
    });
    assert_eq!(Vec::from_iter(block.slots(1)), peaks.map(Slot::of_peaks));
    assert_eq!(Block::decode(&block.encode()).unwrap(), block);
    assert!(matches!(Block::decode(&VERSION_1[..5]), Err(FormatError::Damaged(_))));
    assert!(matches!(Block::decode(&[4, 0]), Err(FormatError::Version(4))));
}

#[test]
fn a_second_reading_replaces_a_slot_of_version_1_and_keeps_its_memory() {
    let mut block = Block::decode(&VERSION_1).unwrap();
    let merged = block.merge(&first_slot([live("a", 100), live("b", 300)].concat())).unwrap();
    assert!(merged.has_changed);
    assert_eq!(merged.slot.total_millicores(), Some(400));
    assert_eq!(merged.slot.peak_memory_bytes, 2 * MEBIBYTE);
    assert!(block.slots(0).last().unwrap().has_only_peaks());
}

#[test]
fn the_memory_that_an_old_agent_sent_counts_beside_a_named_pod() {
    let of_old_agent = PodSample { pod: PodId::default(), memory_bytes: 9 * MEBIBYTE, ..sample("", 100, 0, 700) };
    let slot = first_slot([live("a", 100), vec![of_old_agent]].concat()).summary().unwrap();
    assert_eq!(slot.peak_memory_bytes, 9 * MEBIBYTE);
    assert_eq!(slot.total_millicores(), Some(100));
}

#[test]
fn a_block_of_version_2_and_details_of_version_1_are_still_read() {
    let whole = |at, cpu_millicores| PodSample { pod: PodId(7), ..sample("", at, 300, cpu_millicores) };
    let block = [2, 1, 0, 5, 1, 7, 0, 4, 2, 20, 0, 8, 4, 0, 0, 0];
    assert_eq!(Block::decode(&block).unwrap(), block_of(vec![whole(299, 10), whole(599, 12)]));
    let details = [1, 1, 0, 1, 214, 4, 7, 172, 2, 10, 10, 128, 128, 64, 0];
    assert_eq!(Details::decode(&details).unwrap(), Details::of(vec![whole(299, 10)]));
}

#[test]
fn the_present_formats_keep_their_bytes() {
    let whole = |pod, at, cpu_millicores| PodSample { pod: PodId(pod), ..sample("", at, 300, cpu_millicores) };
    let samples = vec![whole(7, 299, 10), whole(7, 899, 12), whole(8, 899, 50)];
    let block =
        [3, 52, 129, 160, 76, 32, 10, 32, 116, 6, 27, 68, 4, 7, 41, 133, 106, 10, 13, 4, 65, 18, 176, 0, 100, 84, 1];
    assert_eq!(block_of(samples.clone()).encode(), block);
    let details = [2, 12, 29, 32, 13, 128, 4, 160, 21, 0, 196, 34, 144, 50, 36, 100, 2, 32, 0, 1];
    assert_eq!(Details::of(samples).encode(), details);
}

#[test]
fn a_noisy_day_takes_under_two_kilobytes_even_with_thirty_replicas() {
    let mut random = fastrand::Rng::with_seed(1);
    // Four blocks of under 1,990 bytes fit in a page of PostgreSQL.
    for pods in [1, 3, 30] {
        let mut samples = vec![];
        for at in (29..DAY_SECONDS).step_by(30) {
            for pod in 1..=pods {
                let memory_bytes = random.u64(970 * MEBIBYTE..1000 * MEBIBYTE);
                let reading = Sample { at, cpu_millicores: random.u32(700..1300), memory_bytes };
                samples.push(PodSample::live(PodId(pod), 30, reading));
            }
        }
        let bytes = block_of(samples).encode().len();
        assert!(bytes < 1990, "{pods} pods take {bytes} bytes");
    }
}

#[test]
fn a_stretch_has_the_mean_and_the_peak_of_its_samples_and_ends_at_a_gap_or_a_start() {
    let starting = PodSample { is_starting: true, ..sample("a", 29, 30, 2000) };
    let mut samples = vec![sample("a", 299, 30, 50), sample("a", 119, 30, 400), sample("a", 59, 30, 100), starting];
    condense(&mut samples);
    let joined = PodSample { peak_cpu_millicores: 400, ..sample("a", 119, 90, 250) };
    assert_eq!(samples, [joined, sample("a", 299, 30, 50), starting]);
}

#[test]
fn a_second_collector_and_a_backfill_add_nothing_to_a_pod() {
    let mut detail = first_slot(live("a", 100));
    let out_of_step = (0..10).map(|tick| sample("a", tick * 30 + 11, 30, 100));
    assert!(!detail.merge(first_slot(out_of_step.collect())));
    assert!(!detail.merge(first_slot(vec![sample("a", 299, 300, 100)])));
    assert_eq!(detail.summary().unwrap().total_millicores(), Some(100));
}

#[test]
fn a_block_gives_back_a_sole_pod_so_that_another_can_join_it() {
    let block = Block::decode(&block_of(live("a", 100)).encode()).unwrap();
    let mut detail = block.detail(0);
    assert!(!detail.merge(first_slot(live("a", 100))));
    assert!(detail.merge(first_slot(live("b", 300))));
    assert!(!detail.fits_in_block());
    assert_eq!(detail.summary().unwrap().total_millicores(), Some(400));
}

#[test]
fn a_late_pod_does_not_replace_the_summary_of_many_whose_detail_has_gone() {
    let mut block = block_of([live("a", 100), live("b", 300)].concat());
    assert!(!block.merge(&first_slot(live("c", 50))).unwrap().has_changed);
    assert_eq!(block.detail(0), Detail::default());
}

#[test]
fn the_total_leaves_out_a_minute_that_only_some_collectors_have_reported() {
    for reported in [4, 10] {
        let mut samples = [&live("a", 100)[..reported], &live("b", 300)[..reported]].concat();
        samples.push(sample("a", reported as i64 * 30 + 29, 30, 100));
        assert_eq!(Details::of(samples).settled_summary().unwrap().total_millicores(), Some(400));
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_block_reads_back_and_a_repeat_changes_nothing(
        points in prop::collection::vec(
            (0..3000_i64, 0..4_u32, 0..400_u32, any::<u32>(), any::<u64>(), any::<bool>()),
            0..100,
        ),
    ) {
        let samples: Vec<_> = points
            .into_iter()
            .map(|(at, pod, seconds, cpu_millicores, memory_bytes, is_starting)| PodSample {
                is_starting,
                ..PodSample::live(PodId(pod), seconds, Sample { at, cpu_millicores, memory_bytes })
            })
            .collect();
        let block = block_of(samples.clone());
        prop_assert_eq!(&Block::decode(&block.encode()).unwrap(), &block);
        let details = Details::of(samples.clone());
        prop_assert_eq!(&Details::decode(&details.encode()).unwrap(), &details);
        for sample in samples {
            let repeat = Details::of(vec![sample]).slots.remove(&sample.slot_start()).unwrap();
            let mut detail = details.slots[&sample.slot_start()].clone();
            prop_assert!(!detail.merge(repeat));
        }
    }
}
