//! Containers' usage, generated or from a trace, in the uploads that an agent would make of it.

use std::{collections::BTreeMap, f64::consts::TAU, fs::File, io, mem, path::Path};

use anyhow::{Context, Result};
use flate2::read::GzDecoder;
use shipshape_core::usage::{DAY_SECONDS, PodId, PodSample, SLOT_SECONDS, Sample};
use shipshape_crds::encoding::to_utf8;
use shipshape_proto::v1::{UsageRequest, UsageSeries};

use super::objects;

pub const INTERVAL_SECONDS: i64 = 30;
pub const FORTNIGHT_SECONDS: i64 = 14 * DAY_SECONDS;
/// Generated usage has this many different patterns. Further containers repeat them.
pub const PATTERNS: usize = 50;
/// The size of a window and the size of an upload are those of a real agent.
const SAMPLES_IN_A_WINDOW: usize = 120_000;
const UPLOAD_BYTES: usize = 512 << 10;
/// What a series adds to an upload besides its samples.
const SERIES_OVERHEAD_BYTES: usize = 190;

/// Each team has a namespace, and the containers are dealt out to them in turn.
pub const TEAMS: usize = 10;
/// That of the agent's reader of Prometheus. It tells the hub that no other upload adds to the same slots.
const READER_VERSION: u32 = 2;

pub fn namespace(container: usize) -> String {
    format!("team-{}", container % TEAMS)
}

/// Each container is the only one of its workload, so the two have the same number.
pub fn workload(container: usize) -> String {
    format!("Deployment/{}", objects::deployment_name(container))
}

/// The reverse of [`workload`].
pub fn number_of(workload: &str) -> Option<usize> {
    workload.rsplit('-').next()?.parse().ok()
}

/// Every workload has one pod. An id tells only one workload's pods apart, so they can all share it.
fn pod() -> PodId {
    PodId::of("only")
}

/// Generates a daily wave with noise. The same arguments always give the same sample.
pub fn sample(container: usize, at: i64) -> PodSample {
    let pattern = container % PATTERNS;
    let level = (pattern + 1) as f64;
    let wave = 1.0 + 0.4 * (TAU * (at as f64 / DAY_SECONDS as f64 + pattern as f64 / 7.0)).sin();
    let mut noise = fastrand::Rng::with_seed((at as u64) << 20 | container as u64);
    let cpu = 40.0 * level * wave * (0.7 + 0.6 * noise.f64());
    let memory = 5e7 * level * (3.0 + wave + 0.1 * noise.f64()) / 4.0;
    let sample = Sample { at, cpu_millicores: cpu as u32, memory_bytes: memory as u64 };
    PodSample::live(pod(), INTERVAL_SECONDS as u32, sample)
}

/// The last second of the newest slot that has ended by this time.
fn last_slot_end(at: i64) -> i64 {
    at - at.rem_euclid(SLOT_SECONDS) - 1
}

/// Generates the mean and the peak of each five minutes, for the 14 days before `until`.
pub fn fortnight(container: usize, until: i64) -> Vec<PodSample> {
    let slots = (until - FORTNIGHT_SECONDS + SLOT_SECONDS..=until).step_by(SLOT_SECONDS as usize);
    slots.map(|at| whole_slot(container, last_slot_end(at))).collect()
}

fn whole_slot(container: usize, end: i64) -> PodSample {
    let count = SLOT_SECONDS / INTERVAL_SECONDS;
    let mut slot = PodSample { at: end, pod: pod(), seconds: SLOT_SECONDS as u32, ..PodSample::default() };
    let mut sum = 0;
    for earlier in 0..count {
        let sample = sample(container, end - earlier * INTERVAL_SECONDS);
        sum += sample.cpu_millicores;
        slot.peak_cpu_millicores = slot.peak_cpu_millicores.max(sample.cpu_millicores);
        slot.memory_bytes = slot.memory_bytes.max(sample.memory_bytes);
    }
    PodSample { cpu_millicores: sum / count as u32, ..slot }
}

/// Returns the last 14 days of each series in a trace, moved so that they end at `until`.
pub fn read_trace(path: &Path, until: i64) -> Result<Vec<Vec<PodSample>>> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let is_gzipped = path.extension().is_some_and(|extension| extension == "gz");
    let text = if is_gzipped {
        io::read_to_string(to_utf8(GzDecoder::new(file)))?
    } else {
        io::read_to_string(to_utf8(file))?
    };

    let mut samples_by_series = BTreeMap::<&str, Vec<Sample>>::new();
    for (line, number) in text.lines().zip(1..).skip(1) {
        let row = TraceRow::parse(line).with_context(|| {
            format!("{}:{number} is not series,unix_seconds,cpu_cores,memory_bytes", path.display())
        })?;
        samples_by_series.entry(row.series).or_default().push(row.sample);
    }
    Ok(samples_by_series.into_values().map(|samples| last_fortnight(samples, until)).collect())
}

struct TraceRow<'a> {
    series: &'a str,
    sample: Sample,
}

impl<'a> TraceRow<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut cells = line.split(',');
        let series = cells.next()?;
        let at: f64 = cells.next()?.parse().ok()?;
        let cores: f64 = cells.next()?.parse().ok()?;
        let bytes: f64 = cells.next()?.parse().ok()?;
        // A trace's zero is a measurement, which an upload's is not.
        let cpu_millicores = ((cores * 1000.0).round() as u32).max(1);
        let sample = Sample { at: at as i64, cpu_millicores, memory_bytes: bytes as u64 };
        Some(Self { series, sample })
    }
}

/// Each row stands for a whole slot.
fn last_fortnight(mut samples: Vec<Sample>, until: i64) -> Vec<PodSample> {
    samples.sort();
    let shift = samples.last().map_or(0, |last| until - last.at);
    let moved = samples.into_iter().map(|sample| Sample { at: last_slot_end(sample.at + shift), ..sample });
    let recent = moved.filter(|sample| sample.at >= until - FORTNIGHT_SECONDS);
    recent.map(|sample| PodSample::live(pod(), SLOT_SECONDS as u32, sample)).collect()
}

/// Gives each of a container's slots to several pods. Each pod's CPU is within 20% of the slot's, and its memory within 5%.
pub fn with_replicas(history: &[PodSample], replicas: usize) -> Vec<PodSample> {
    let pods: Vec<PodId> = (0..replicas).map(|replica| PodId::of(&format!("replica-{replica}"))).collect();
    let mut noise = fastrand::Rng::with_seed(history.iter().map(|slot| u64::from(slot.cpu_millicores)).sum());
    let mut samples = Vec::with_capacity(history.len() * replicas);
    for slot in history {
        for pod in &pods {
            let cpu_factor = 0.8 + 0.4 * noise.f64();
            let scaled = |millicores: u32| ((f64::from(millicores) * cpu_factor) as u32).max(1);
            samples.push(PodSample {
                pod: *pod,
                cpu_millicores: scaled(slot.cpu_millicores),
                peak_cpu_millicores: scaled(slot.peak_cpu_millicores),
                memory_bytes: (slot.memory_bytes as f64 * (0.95 + 0.1 * noise.f64())) as u64,
                ..*slot
            });
        }
    }
    samples
}

/// Packs samples into uploads. Each item of `containers` has the number of one, and its samples.
pub fn uploads(containers: impl IntoIterator<Item = (usize, impl AsRef<[PodSample]>)>) -> Vec<UsageRequest> {
    let mut uploads = vec![];
    let mut upload = UsageRequest::default();
    let mut upload_bytes = 0;
    for (container, samples) in containers {
        let samples = samples.as_ref();
        if samples.is_empty() {
            continue;
        }
        upload.series.push(series(container, samples));
        upload_bytes += SERIES_OVERHEAD_BYTES + size_of_val(samples);
        if upload_bytes >= UPLOAD_BYTES {
            uploads.push(mem::take(&mut upload));
            upload_bytes = 0;
        }
    }
    if !upload.series.is_empty() {
        uploads.push(upload);
    }
    uploads
}

fn series(container: usize, samples: &[PodSample]) -> UsageSeries {
    UsageSeries {
        namespace: namespace(container),
        workload: workload(container),
        container: "app".into(),
        unix_seconds: samples.iter().map(|sample| sample.at).collect(),
        cpu_millicores: samples.iter().map(|sample| sample.cpu_millicores).collect(),
        memory_bytes: samples.iter().map(|sample| sample.memory_bytes).collect(),
        pods: samples.iter().map(|sample| sample.pod.0).collect(),
        seconds: samples.iter().map(|sample| sample.seconds).collect(),
        peak_cpu_millicores: samples.iter().map(|sample| sample.peak_cpu_millicores).collect(),
        is_starting: samples.iter().map(|sample| sample.is_starting).collect(),
    }
}

/// Uploads one window of time for all containers and then the next, as an agent does when it reads a Prometheus.
pub fn backfill(histories: &[Vec<PodSample>], until: i64) -> Vec<UsageRequest> {
    let window_seconds = (SAMPLES_IN_A_WINDOW / histories.len()).max(1) as i64 * SLOT_SECONDS;
    let mut requests = vec![];
    for start in (until - FORTNIGHT_SECONDS..=until).step_by(window_seconds as usize) {
        let windows = histories.iter().map(|samples| between(samples, start, start + window_seconds));
        let uploads = uploads(windows.enumerate()).into_iter();
        requests.extend(uploads.map(|upload| UsageRequest { reader_version: READER_VERSION, ..upload }));
    }
    requests
}

pub fn between(sorted: &[PodSample], start: i64, end: i64) -> &[PodSample] {
    let from = sorted.partition_point(|sample| sample.at < start);
    let to = sorted.partition_point(|sample| sample.at < end);
    &sorted[from..to]
}
