//! Accepts uploads of usage, and shows one workload's history and how its advice was worked out.

#[cfg(test)]
mod tests;

use prost::Message;
use shipshape_core::{
    backtest::{self, Contender},
    rightsizing::{Brief, Reserved, Workload},
    usage::{Bound, Kill, Profile, Recommender, SLOT_SECONDS, Slot},
};
use shipshape_crds::{Kind, names::kinds_called, pod_resources::ResourceName};
use shipshape_proto::{
    Timestamp,
    v1::{
        ContainerUsage, Explanation, GetUsageResponse, Size, StoredBlock, StoredKill, UsageRequest, UsageResponse,
        Workings,
    },
};

use super::{
    Service,
    advice::{self, AdvisedContainer, ObservedWorkload},
    series::{Series, StoredHistory},
};
use crate::{
    db::{
        self,
        inventory::WorkloadKey,
        usage::{NewBatch, PastRequests, Progress},
    },
    error::CallResult,
};

const MEBIBYTE: f64 = (1 << 20) as f64;

/// A workload as a user names it.
#[derive(Clone, Copy)]
pub struct WorkloadName<'a> {
    pub cluster: &'a str,
    pub namespace: &'a str,
    /// Any spelling that kubectl accepts, such as `deploy` or `deployments.apps`.
    pub kind: &'a str,
    pub name: &'a str,
}

struct WorkloadInCluster {
    cluster_id: i32,
    workload: ObservedWorkload,
}

impl Service {
    pub async fn append_usage(&self, cluster_id: i32, batch: &UsageRequest) -> CallResult<()> {
        // If an agent's clock is ahead, the time up to its "now" must not count as read.
        let now = jiff::Timestamp::now().as_second();
        let progress = batch.complete_until.map(|until| Progress {
            complete_until: until.seconds.min(now),
            reader_version: batch.reader_version.into(),
        });
        let oldest = batch.series.iter().flat_map(|series| &series.unix_seconds).min().map_or(now, |at| (*at).max(0));
        let queued = NewBatch {
            body: batch.encode_to_vec(),
            ends_slots: batch.ended_before.is_some() && !batch.calls_for_raise,
            first_slot: oldest - oldest % SLOT_SECONDS,
            series_count: batch.series.len() as i32,
        };
        Ok(db::usage::append_batch(&self.pool, cluster_id, &queued, progress).await?)
    }

    /// The first response of a usage stream, which says how far the cluster's Prometheus has been read.
    pub async fn usage_greeting(&self, cluster_id: i32) -> CallResult<UsageResponse> {
        let Some(progress) = db::usage::progress(&self.pool, cluster_id).await? else {
            return Ok(UsageResponse::default());
        };
        Ok(UsageResponse {
            complete_until: Some(Timestamp { seconds: progress.complete_until, nanos: 0 }),
            reader_version: progress.reader_version as u32,
        })
    }

    /// The stored history of each of a workload's containers.
    pub async fn usage(&self, wanted: WorkloadName<'_>) -> sqlx::Result<Option<GetUsageResponse>> {
        let found = self.find_workload(wanted).await?;
        let Some(WorkloadInCluster { workload, .. }) = found else { return Ok(None) };
        let mut items = vec![];
        for container in &workload.facts.containers {
            let Some(series) = workload.series_of(&container.name) else { continue };
            let history = StoredHistory::load(&mut *self.pool.acquire().await?, series.row.id).await?;
            let past_requests = db::usage::past_requests(&self.pool, series.row.id).await?;
            items.push(container_usage(&workload.facts, container, &history, &past_requests));
        }
        Ok(Some(GetUsageResponse { workload: workload.key.name, items }))
    }

    /// Returns an explanation for each resource of each container that has advice.
    pub async fn explain_advice(&self, wanted: WorkloadName<'_>) -> sqlx::Result<Vec<Explanation>> {
        let found = self.find_workload(wanted).await?;
        let Some(WorkloadInCluster { cluster_id, workload }) = found else { return Ok(vec![]) };
        let nodes = advice::load_nodes(&mut *self.pool.acquire().await?, cluster_id).await?;
        let advice = workload.advise(&nodes);
        let mut explanations = vec![];
        for container in workload.advised_containers(&advice) {
            explanations.extend(ResourceName::ALL.into_iter().filter_map(|resource| explain(&container, resource)));
        }
        Ok(explanations)
    }

    async fn find_workload(&self, wanted: WorkloadName<'_>) -> sqlx::Result<Option<WorkloadInCluster>> {
        let kind_without_group = wanted.kind.split('.').next().unwrap_or_default();
        let kinds = kinds_called(&db::name(kind_without_group).to_lowercase());
        let namespace = db::name(wanted.namespace);
        let name = db::name(wanted.name);
        let Some(found) = db::usage::find_workload(&self.pool, wanted.cluster, &namespace, &kinds, &name).await? else {
            return Ok(None);
        };
        let cluster_id = found.cluster_id;
        let key = WorkloadKey { namespace, name: found.name };
        let loaded = ObservedWorkload::load(&mut *self.pool.acquire().await?, cluster_id, &[key]).await?;
        Ok(loaded.into_iter().next().map(|workload| WorkloadInCluster { cluster_id, workload }))
    }
}

fn container_usage(
    workload: &Workload,
    container: &Reserved,
    history: &StoredHistory,
    past_requests: &[PastRequests],
) -> ContainerUsage {
    let slots: Vec<Slot> = history.slots().collect();
    let blocks = history.blocks.iter().map(|(day, block)| StoredBlock { day: *day, body: block.encode() });
    let requested = past_requests.iter().map(|requests| Size {
        unix_seconds: requests.at,
        cpu_millicores: requests.cpu_millicores as u64,
        memory_bytes: requests.memory_bytes as u64,
    });
    ContainerUsage {
        container: container.name.clone(),
        requests: Some(advice::amounts_message(&container.resources.requests)),
        unix_seconds: slots.iter().map(|slot| slot.at).collect(),
        cpu_millicores: slots.iter().map(|slot| slot.peak_millicores).collect(),
        memory_bytes: slots.iter().map(|slot| slot.peak_memory_bytes).collect(),
        mean_cpu_millicores: slots.iter().map(known_mean_millicores).collect(),
        total_cpu_millicores: slots.iter().map(|slot| slot.total_millicores().unwrap_or(0)).collect(),
        total_memory_bytes: slots.iter().map(|slot| slot.total_memory_bytes().unwrap_or(0)).collect(),
        blocks: blocks.collect(),
        oom_kills: history.kills.iter().map(kill_message).collect(),
        requested: requested.collect(),
        advised: past_advice(workload, &backtest::Series::stored(slots, history.kills.clone())),
    }
}

fn known_mean_millicores(slot: &Slot) -> u32 {
    if slot.has_only_peaks() { 0 } else { slot.mean_millicores }
}

fn kill_message(kill: &Kill) -> StoredKill {
    StoredKill { unix_seconds: kill.at, request_bytes: kill.request_bytes, limit_bytes: kill.limit_bytes }
}

/// Past advice is not stored. This replays the history under the workload's present policy.
fn past_advice(workload: &Workload, history: &backtest::Series) -> Vec<Size> {
    let contender = Contender::Shipshape(Brief::profile(workload.brief.as_ref()), workload.targets());
    let sizes = backtest::replay(history, contender).into_iter().map(|decision| Size {
        unix_seconds: decision.at,
        cpu_millicores: decision.request.cpu_millicores,
        memory_bytes: decision.request.memory_bytes,
    });
    sizes.collect()
}

/// Returns `None` if the container has no advice for this resource.
fn explain(advised: &AdvisedContainer<'_>, resource: ResourceName) -> Option<Explanation> {
    let workings = workings(advised, resource)?;
    let brief = advised.workload_advice.brief.as_ref();
    let confidence = advised.advice.confidence();
    let hours = advised.series.history().hours;
    let fit = advised.workload_advice.fit(advised.workload_advice.profile());
    let held = advised.advice.held.get(&resource).map(|reason| format!("; held: {reason}")).unwrap_or_default();
    Some(Explanation {
        selects: true,
        policy: brief.map(|brief| brief.policy.clone()).unwrap_or_default(),
        policy_kind: brief.map(|_| Kind::RightsizingPolicy.to_string()).unwrap_or_default(),
        decision: "Advise".into(),
        reason: format!("{confidence} confidence, from {hours} h of samples; {fit}{held}"),
        due_at: workings.next_review_at,
        advice: Some(workings),
        overrides: vec![],
    })
}

fn workings(advised: &AdvisedContainer<'_>, resource: ResourceName) -> Option<Workings> {
    let AdvisedContainer { workload, workload_advice, container, advice, series } = advised;
    let profile = workload_advice.profile();
    let recommended = advice.requests(profile).get(resource)?;
    let targets = workload.facts.targets();
    let target_percent = match resource {
        ResourceName::Cpu => targets.cpu_percent,
        ResourceName::Memory => targets.memory_percent,
    };
    let from_recommender = recommender_workings(series, profile, resource);
    Some(Workings {
        workload: workload.key.name.clone(),
        container: container.name.clone(),
        resource: resource.to_string(),
        profile: profile.to_string(),
        current: container.resources.requests.get(resource).map(ToString::to_string).unwrap_or_default(),
        recommended: recommended.to_string(),
        target_utilization: f64::from(target_percent) / 100.0,
        // The policy's bound is applied after the recommender's, so it is the one to show.
        bound: advice.bounds.get(&resource).unwrap_or(&from_recommender.bound).clone(),
        ..from_recommender
    })
}

/// The fields that the recommender knows. They are empty before the first sample.
fn recommender_workings(series: &Series, profile: Profile, resource: ResourceName) -> Workings {
    let workings = series.recommender.workings(profile);
    let working = match resource {
        ResourceName::Cpu => workings.cpu,
        ResourceName::Memory => workings.memory,
    };
    let Some(working) = working else { return Workings::default() };
    let base = quantity_text(resource, working.percentile);
    let sampled_seconds = match resource {
        ResourceName::Cpu => series.recommender.cpu_history_seconds(),
        ResourceName::Memory => series.recommender.history_seconds(),
    };
    Workings {
        percentile_rank: if resource == ResourceName::Cpu {
            to_thousandths(Recommender::cpu_rank(profile))
        } else {
            0.0
        },
        percentile: if resource == ResourceName::Cpu { base.clone() } else { String::new() },
        base,
        peak: quantity_text(resource, working.peak),
        window_seconds: working.window_seconds.min(sampled_seconds) as u32,
        proportional: to_thousandths(working.proportional),
        integral: to_thousandths(working.integral),
        derivative: to_thousandths(working.derivative),
        signal: to_thousandths(working.signal),
        headroom: to_thousandths(working.headroom),
        next_review_at: Some(Timestamp { seconds: working.next_review, nanos: 0 }),
        bound: working.bound.map(describe_bound).unwrap_or_default().into(),
        ..Workings::default()
    }
}

fn describe_bound(bound: Bound) -> &'static str {
    if bound == Bound::Floor { "it is the least that is advised" } else { "it is the most that is advised" }
}

/// Rounds millicores or bytes up to whole millicores or MiB.
fn quantity_text(resource: ResourceName, amount: f64) -> String {
    let unit = match resource {
        ResourceName::Cpu => 1.0,
        ResourceName::Memory => MEBIBYTE,
    };
    let rounded = (amount / unit).ceil() * unit;
    resource.quantity(rounded as u64).to_string()
}

/// Adding zero turns a negative zero into a plain one.
fn to_thousandths(term: f32) -> f64 {
    (f64::from(term) * 1e3).round() / 1e3 + 0.0
}
