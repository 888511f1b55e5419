//! Gathers the uploads of one pass by series.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use shipshape_core::usage::{PodId, PodSample, Startup};
use shipshape_proto::v1::{UsageRequest, UsageSeries};

use super::startups::StartupsBySeries;
use crate::{db::series::SeriesKey, service::series};

/// What has been uploaded for one series.
#[derive(Default)]
pub(super) struct Uploaded {
    pub samples: Vec<PodSample>,
    /// The slots before this time will get no more samples.
    pub ended_before: Option<i64>,
    /// The collector may see only one node, and others may bring the rest of these slots, however old they are.
    pub may_lack_pods: bool,
}

pub(super) struct Uploads {
    pub by_series: BTreeMap<SeriesKey, Uploaded>,
    pub startups: StartupsBySeries,
    accepted_times: Range<i64>,
}

impl Uploads {
    pub fn new(now: i64, retention: Duration) -> Self {
        Self {
            by_series: BTreeMap::new(),
            startups: BTreeMap::new(),
            accepted_times: series::accepted_times(now, retention),
        }
    }

    /// Leaves out what is from the future, and the samples that are too old.
    pub fn add(&mut self, batch: &UsageRequest) {
        // Only a collector that sees the whole cluster reads Prometheus, or says that a slot has ended.
        let may_lack_pods = batch.reader_version == 0 && batch.ended_before.is_none();
        for sent in &batch.series {
            let mut accepted = samples_of(sent).filter(|sample| self.accepted_times.contains(&sample.at)).peekable();
            if accepted.peek().is_none() {
                continue;
            }
            let key = series::storable_key(&sent.namespace, &sent.workload, &sent.container);
            let uploaded = self.by_series.entry(key).or_default();
            uploaded.samples.extend(accepted);
            uploaded.may_lack_pods |= may_lack_pods;
            uploaded.ended_before = uploaded.ended_before.max(batch.ended_before.map(|end| end.seconds));
        }
        // However old a start is, it may be the container's latest.
        for need in batch.startups.iter().filter(|need| need.unix_seconds < self.accepted_times.end) {
            let key = series::storable_key(&need.namespace, &need.workload, &need.container);
            let startup =
                Startup { at: need.unix_seconds, millicores: need.cpu_millicores, is_lower_bound: need.is_lower_bound };
            self.startups.entry(key).or_default().push(startup);
        }
    }

    pub fn samples(&self) -> impl Iterator<Item = &PodSample> {
        self.by_series.values().flat_map(|uploaded| &uploaded.samples)
    }
}

/// An upload that an earlier release queued has only the first three lists.
fn samples_of(uploaded: &UsageSeries) -> impl Iterator<Item = PodSample> + '_ {
    (0..uploaded.unix_seconds.len()).map_while(move |index| {
        Some(PodSample {
            at: uploaded.unix_seconds[index],
            cpu_millicores: *uploaded.cpu_millicores.get(index)?,
            memory_bytes: *uploaded.memory_bytes.get(index)?,
            pod: uploaded.pods.get(index).copied().map(PodId).unwrap_or_default(),
            seconds: uploaded.seconds.get(index).copied().unwrap_or_default(),
            peak_cpu_millicores: uploaded.peak_cpu_millicores.get(index).copied().unwrap_or_default(),
            is_starting: uploaded.is_starting.get(index).copied().unwrap_or_default(),
        })
    })
}
