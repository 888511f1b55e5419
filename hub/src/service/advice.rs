//! Computes each workload's advice from its facts and its usage, for its agent and for the listing of recommendations.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::LazyLock,
    time::SystemTime,
};

use prost::Message;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shipshape_core::{
    pods::{Load, Nodes},
    rightsizing::{
        self, Advice, Age, AutoscalerChange, ContainerAdvice, Outlook, Owner, Reserved, Standing, Workload,
        savings::Adoptions,
    },
};
use shipshape_crds::pod_resources::{Amounts, ResourceName};
use shipshape_proto::v1::{self, AdviceResponse, Described};

use super::{Service, findings, harms, series::Series};
use crate::{
    db::{
        self, PgConnection,
        advice::{NewAdvice, NewRecommendation},
        inventory::WorkloadKey,
        series::SeriesRow,
    },
    error::CallResult,
};

/// This bounds both the memory of a pass and the size of a response.
const WORKLOADS_AT_ONCE: usize = 1000;

/// Identifies this build of the hub, because another build may give other advice for the same facts. A hub that cannot
/// read its own executable counts as a new build.
pub(super) static BUILD: LazyLock<i64> = LazyLock::new(|| {
    let executable = fs::metadata("/proc/self/exe").and_then(|file| Ok((file.len(), file.modified()?)));
    let size_and_date = executable.unwrap_or_else(|_| (0, SystemTime::now()));
    BuildHasherDefault::<DefaultHasher>::new().hash_one((env!("CARGO_PKG_VERSION"), size_and_date)) as i64
});

/// A workload that exists, with its containers' series. Their recommenders aim at the targets of the workload's policy.
pub(super) struct ObservedWorkload {
    pub key: WorkloadKey,
    pub facts: Workload,
    series: Vec<Series>,
    last_capacity: Option<LastCapacity>,
    adoptions: Adoptions,
}

/// What the workload's nodes could hold when its agent last knew. This is a stored format.
#[derive(Serialize, Deserialize)]
struct LastCapacity {
    capacity: Load,
    /// A workload with another placement runs on other nodes.
    placement: Value,
}

/// A container that has advice, with everything from which the advice was made.
pub(super) struct AdvisedContainer<'a> {
    pub workload: &'a ObservedWorkload,
    pub workload_advice: &'a Advice,
    pub container: &'a Reserved,
    pub advice: &'a ContainerAdvice,
    pub series: &'a Series,
}

impl ObservedWorkload {
    pub async fn load(connection: &mut PgConnection, cluster_id: i32, keys: &[WorkloadKey]) -> sqlx::Result<Vec<Self>> {
        let series_rows = db::series::of_workloads(&mut *connection, cluster_id, keys).await?;
        Self::load_with_series(connection, cluster_id, keys, series_rows).await
    }

    /// If a newer agent sent facts that this hub cannot read, the workload has no containers, and so gets no advice.
    async fn load_with_series(
        connection: &mut PgConnection,
        cluster_id: i32,
        keys: &[WorkloadKey],
        series_rows: Vec<SeriesRow>,
    ) -> sqlx::Result<Vec<Self>> {
        let workload_rows = db::inventory::find_workloads(&mut *connection, cluster_id, keys).await?;
        let mut series_by_workload = BTreeMap::<WorkloadKey, Vec<Series>>::new();
        for series in Series::open_all(&mut *connection, series_rows).await? {
            series_by_workload.entry(series.workload()).or_default().push(series);
        }
        let mut harms_by_workload = harms::load_elsewhere(&mut *connection, cluster_id, keys).await?;
        let mut workloads = Vec::with_capacity(workload_rows.len());
        for row in workload_rows {
            let key = WorkloadKey { namespace: row.namespace, name: row.name };
            let harmed_elsewhere = harms_by_workload.remove(&key).unwrap_or_default();
            let mut workload = Self {
                facts: Workload { harmed_elsewhere, ..Workload::default() },
                series: series_by_workload.remove(&key).unwrap_or_default(),
                last_capacity: row.last_capacity.and_then(|json| serde_json::from_str(&json).ok()),
                adoptions: row.adoptions.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default(),
                key,
            };
            workload.redescribe(serde_json::from_str(&row.facts).unwrap_or_default());
            workloads.push(workload);
        }
        Ok(workloads)
    }

    /// Takes an agent's `facts` in place of the present ones, and adds what only the hub knows: the harm in other clusters,
    /// the capacity of a node group that has scaled to zero, and an HPA's target from before half of a patch was applied.
    pub fn redescribe(&mut self, mut facts: Workload) {
        self.adoptions.recall_targets(&mut facts);
        facts.harmed_elsewhere = std::mem::take(&mut self.facts.harmed_elsewhere);
        if let Some(capacity) = facts.node_capacity {
            self.last_capacity = Some(LastCapacity { capacity, placement: facts.placement.clone() });
        } else if let Some(last) = &self.last_capacity
            && last.placement == facts.placement
        {
            facts.node_capacity = Some(last.capacity);
        }
        for series in &mut self.series {
            series.recommender.set_targets(facts.targets());
        }
        self.facts = facts;
    }

    pub fn series_of(&self, container: &str) -> Option<&Series> {
        self.series.iter().find(|series| series.row.container == container)
    }

    pub fn advise(&self, nodes: &Nodes) -> Advice {
        let history_of = |container: &str| self.series_of(container).map(Series::history);
        rightsizing::advise(&self.key.name, &self.facts, history_of, nodes)
    }

    pub fn advised_containers<'a>(&'a self, advice: &'a Advice) -> impl Iterator<Item = AdvisedContainer<'a>> {
        self.facts.containers.iter().filter_map(|container| {
            Some(AdvisedContainer {
                workload: self,
                workload_advice: advice,
                container,
                advice: advice.of_container(&container.name)?,
                series: self.series_of(&container.name)?,
            })
        })
    }

    /// When the advice will change if no more samples come, in Unix seconds.
    fn ages_at(&self, now: i64) -> Option<i64> {
        let changes = self.series.iter().filter_map(|series| Age::changes_at(series.row.last_sample?, now));
        changes.chain(self.startup_falls_at(now)).min()
    }

    fn startup_falls_at(&self, now: i64) -> Option<i64> {
        self.series.iter().filter_map(|series| series.startups.falls_at(now)).min()
    }
}

impl AdvisedContainer<'_> {
    pub fn outlook(&self) -> Outlook<'_> {
        Outlook { workload: &self.workload.facts, container: self.container, advice: self.advice }
    }

    fn listing_row(&self) -> NewRecommendation {
        let container = self.container;
        let [cpu_saved, memory_saved] = self.outlook().saving(self.workload_advice.profile());
        let request = |resource| {
            let amount = container.resources.requests.amount(resource).unwrap_or(0);
            i64::try_from(amount).unwrap_or(i64::MAX)
        };
        NewRecommendation {
            series_id: self.series.row.id,
            workload: self.workload.key.clone(),
            cpu_reserved: container.requested.cpu as f64,
            // `requested` counts thousandths of a byte.
            memory_reserved: container.requested.memory as f64 / 1000.0,
            cpu_saved,
            memory_saved,
            cpu_saved_with_autoscaler: self.outlook().saving_with_autoscaler_change(),
            is_confident: self.advice.is_confident,
            body: self.recommendation().encode_to_vec(),
            replicas: container.replicas as i32,
            cpu_request: request(ResourceName::Cpu),
            memory_request: request(ResourceName::Memory),
            labels: db::labels(&self.workload.facts.labels),
        }
    }

    /// The listing fills in the remaining fields when it reads the row.
    fn recommendation(&self) -> v1::Recommendation {
        let Self { workload, workload_advice, container, advice, series } = self;
        let profile = workload_advice.profile();
        let brief = workload_advice.brief.as_ref();
        let fit = workload_advice.fit(profile);
        let outlook = self.outlook();
        let patch = outlook.manifest();
        let mut notes = vec![];
        if fit.is_trouble() {
            notes.push(fit.to_string());
        }
        notes.extend(outlook.notes(profile));
        v1::Recommendation {
            namespace: workload.key.namespace.clone(),
            workload: workload.key.name.clone(),
            container: container.name.clone(),
            current: Some(amounts_message(&container.resources.requests)),
            current_limits: Some(amounts_message(&container.resources.limits)),
            original_requests: container.original.as_ref().map(|original| amounts_message(&original.requests)),
            original_limits: container.original.as_ref().map(|original| amounts_message(&original.limits)),
            recommended: Some(amounts_message(advice.requests(profile))),
            steady: Some(amounts_message(&advice.steady)),
            tracking: Some(amounts_message(&advice.tracking)),
            patch_requests: Some(amounts_message(&patch.requests)),
            patch_limits: Some(amounts_message(&patch.limits)),
            confidence: advice.confidence().into(),
            history_hours: series.history().hours,
            profile: profile.to_string(),
            sidecar: container.is_sidecar,
            replicas: container.replicas,
            fit: fit.as_str().into(),
            node: fit.node().into(),
            policy: brief.map(|brief| brief.policy.clone()).unwrap_or_default(),
            mode: brief.map(|brief| brief.mode.as_str()).unwrap_or_default().into(),
            notes,
            autoscaler_changes: outlook.autoscaler_changes().into_iter().map(autoscaler_change_message).collect(),
            standing: outlook.standing().map(Standing::as_str).unwrap_or_default().into(),
            patch_notes: outlook.patch_notes(profile),
            ..Default::default()
        }
    }
}

fn autoscaler_change_message(change: AutoscalerChange) -> v1::AutoscalerChange {
    v1::AutoscalerChange {
        name: change.name.into(),
        metrics: change.metrics,
        average_utilization: change.average_utilization,
        average_value: change.average_value.to_string(),
        owner: change.owner.map(ToString::to_string).unwrap_or_default(),
        scaled_object: change.owner.and_then(Owner::scaled_object).map(String::from),
    }
}

pub(super) fn amounts_message(amounts: &Amounts) -> v1::Amounts {
    let text = |resource| amounts.get(resource).map(ToString::to_string).unwrap_or_default();
    v1::Amounts { cpu: text(ResourceName::Cpu), memory: text(ResourceName::Memory) }
}

/// Nodes whose facts this hub cannot read are left out.
pub(super) async fn load_nodes(connection: &mut PgConnection, cluster_id: i32) -> sqlx::Result<Nodes> {
    let rows = db::inventory::nodes(connection, cluster_id).await?;
    Ok(rows.into_iter().filter_map(|node| Some((node.name, serde_json::from_str(&node.facts).ok()?))).collect())
}

/// Computes and stores the advice of these workloads. The caller must hold the cluster's lock.
pub(super) async fn renew(tx: &mut PgConnection, cluster_id: i32, keys: BTreeSet<WorkloadKey>) -> sqlx::Result<()> {
    if keys.is_empty() {
        return Ok(());
    }
    let nodes = load_nodes(tx, cluster_id).await?;
    let now = jiff::Timestamp::now().as_second();
    let keys = Vec::from_iter(keys);
    for keys in keys.chunks(WORKLOADS_AT_ONCE) {
        let series_rows = db::series::of_workloads(&mut *tx, cluster_id, keys).await?;
        let series_ids: Vec<i64> = series_rows.iter().map(|row| row.id).collect();
        let workloads = ObservedWorkload::load_with_series(tx, cluster_id, keys, series_rows).await?;
        let mut advice_rows = Vec::with_capacity(workloads.len());
        let mut listing_rows = vec![];
        let mut size_findings = vec![];
        for workload in &workloads {
            let advice = workload.advise(&nodes);
            advice_rows.push(NewAdvice {
                workload: &workload.key,
                json: serde_json::json!(advice).to_string(),
                depends_on_nodes: advice.depends_on_nodes,
                decisive_nodes: advice.decisive_nodes.as_ref().map(|names| serde_json::json!(names)),
                ages_at: workload.ages_at(now),
                startup_falls_at: workload.startup_falls_at(now),
                last_capacity: workload.last_capacity.as_ref().map(|last| serde_json::json!(last).to_string()),
            });
            listing_rows.extend(workload.advised_containers(&advice).map(|container| container.listing_row()));
            size_findings
                .extend(workload.advised_containers(&advice).flat_map(|container| findings::of_size(&container)));
        }
        db::advice::save(&mut *tx, cluster_id, &advice_rows, *BUILD).await?;
        replace_recommendations(tx, cluster_id, &series_ids, &listing_rows).await?;
        findings::replace_sizes(tx, cluster_id, &series_ids, &size_findings).await?;
    }
    Ok(())
}

/// Makes `rows` the only recommendations of these series.
async fn replace_recommendations(
    tx: &mut PgConnection,
    cluster_id: i32,
    series_ids: &[i64],
    rows: &[NewRecommendation],
) -> sqlx::Result<()> {
    let listed: BTreeSet<i64> = rows.iter().map(|row| row.series_id).collect();
    let unlisted: Vec<i64> = series_ids.iter().copied().filter(|id| !listed.contains(id)).collect();
    if !unlisted.is_empty() {
        db::advice::remove_recommendations(&mut *tx, &unlisted).await?;
    }
    db::advice::save_recommendations(tx, cluster_id, rows).await
}

/// The advice for each of these descriptions. It is empty for a workload of which the hub has yet to hear.
async fn advise_on(
    connection: &mut PgConnection,
    cluster_id: i32,
    workloads: &[Described],
    nodes: &Nodes,
) -> sqlx::Result<Vec<Described>> {
    let keys: Vec<WorkloadKey> = workloads.iter().map(workload_key).collect();
    let loaded = ObservedWorkload::load(connection, cluster_id, &keys).await?;
    let mut known: BTreeMap<_, _> = loaded.into_iter().map(|workload| (workload.key.clone(), workload)).collect();
    let mut advised = Vec::with_capacity(workloads.len());
    for (key, described) in keys.iter().zip(workloads) {
        let advice = match known.get_mut(key) {
            Some(workload) => {
                workload.redescribe(serde_json::from_str(&described.json).unwrap_or_default());
                workload.advise(nodes)
            }
            None => Advice::default(),
        };
        let json = serde_json::json!(advice).to_string();
        advised.push(Described { namespace: described.namespace.clone(), name: described.name.clone(), json });
    }
    Ok(advised)
}

fn workload_key(workload: &Described) -> WorkloadKey {
    WorkloadKey { namespace: db::name(&workload.namespace), name: db::name(&workload.name) }
}

impl Service {
    /// Advises on workloads as an agent has described them under a draft, and stores nothing.
    pub(super) async fn advise_on_drafted(
        &self,
        cluster_id: i32,
        drafted: &[Described],
    ) -> sqlx::Result<Vec<Described>> {
        let mut connection = self.pool.acquire().await?;
        let nodes = load_nodes(&mut connection, cluster_id).await?;
        let mut advice = Vec::with_capacity(drafted.len());
        for workloads in drafted.chunks(WORKLOADS_AT_ONCE) {
            advice.extend(advise_on(&mut connection, cluster_id, workloads, &nodes).await?);
        }
        Ok(advice)
    }

    /// Renews the advice of workloads whose samples have stopped coming, or whose start-up need has fallen.
    ///
    /// One cluster's failure does not hold up the others that are due with it. The first error is returned.
    pub async fn age_advice(&self) -> sqlx::Result<()> {
        let now = jiff::Timestamp::now().as_second();
        loop {
            let due =
                db::advice::postpone_ageing(&self.pool, now, &Age::CHANGES_AFTER, WORKLOADS_AT_ONCE as i64).await?;
            let has_more = due.len() == WORKLOADS_AT_ONCE;
            let mut aged = BTreeMap::<i32, BTreeSet<WorkloadKey>>::new();
            for workload in due.into_iter().filter(|workload| !workload.is_postponed) {
                let key = WorkloadKey { namespace: workload.namespace, name: workload.name };
                aged.entry(workload.cluster_id).or_default().insert(key);
            }
            let mut result = Ok(());
            for (cluster_id, workloads) in aged {
                let renewed = self.renew_advice(cluster_id, workloads).await;
                result = result.and(renewed);
            }
            if result.is_err() || !has_more {
                return result;
            }
        }
    }

    async fn renew_advice(&self, cluster_id: i32, workloads: BTreeSet<WorkloadKey>) -> sqlx::Result<()> {
        let mut tx = self.pool.begin().await?;
        db::series::lock_cluster(&mut *tx, cluster_id).await?;
        renew(&mut tx, cluster_id, workloads).await?;
        tx.commit().await
    }

    /// The next batch of advice for an agent that has everything up to the serial `after`.
    pub async fn advice_after(&self, cluster_id: i32, after: i64) -> CallResult<AdviceResponse> {
        let rows = db::advice::changed_after(&self.pool, cluster_id, after, WORKLOADS_AT_ONCE as i64).await?;
        let serial = rows.last().map_or(after, |row| row.serial);
        let has_more = rows.len() == WORKLOADS_AT_ONCE;
        let advice =
            rows.into_iter().map(|row| Described { namespace: row.namespace, name: row.name, json: row.advice });
        Ok(AdviceResponse { advice: advice.collect(), serial, has_more, is_pushed: false })
    }
}
