//! Stores what an agent reports of its workloads, nodes and OOM kills, and renews their advice in the same transaction.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use shipshape_proto::v1::{AdviceRequest, Described, OomKill};

use super::{
    Service, advice, savings,
    series::{self, Series},
};
use crate::db::{
    self, PgConnection,
    inventory::{Update, WorkloadKey},
    series::{KillRow, SeriesKey},
};

/// The facts of a workload that runs on 5,000 nodes take about half of this.
const MOST_FACTS_BYTES: usize = 1 << 20;

/// Older OOM kills are ignored. They do arrive, because a pod's status shows its last kill for as long as it lives.
const OLDEST_KILL: Duration = Duration::from_secs(14 * 86_400);

impl Service {
    pub async fn note_inventory(
        &self,
        cluster_id: i32,
        request: &AdviceRequest,
        now: i64,
        retention: Duration,
    ) -> sqlx::Result<()> {
        let AdviceRequest { roster, workloads, nodes, kills, .. } = request;
        if roster.is_none() && workloads.is_empty() && nodes.is_empty() && kills.is_empty() {
            return Ok(());
        }
        let mut tx = self.pool.begin().await?;
        db::series::lock_cluster(&mut *tx, cluster_id).await?;

        // A roster names everything that the cluster has, so whatever else the hub knows of has gone.
        let mut gone_workloads = vec![];
        let mut gone_nodes = vec![];
        if let Some(roster) = roster {
            let known_workloads = db::inventory::workload_keys(&mut *tx, cluster_id).await?;
            let known_nodes = db::inventory::node_names(&mut *tx, cluster_id).await?;
            gone_workloads = missing_from(&roster.workloads, known_workloads, workload_key);
            gone_nodes = missing_from(&roster.nodes, known_nodes, node_name);
        }
        let workloads = updates(gone_workloads, workloads, workload_key);
        let workloads = db::inventory::without_repeats(&mut *tx, cluster_id, workloads, *advice::BUILD).await?;
        let nodes = updates(gone_nodes, nodes, node_name);
        let kill_times = series::accepted_times(now, retention.min(OLDEST_KILL));

        if !workloads.is_empty() {
            savings::note_workloads(&mut tx, cluster_id, &workloads).await?;
            db::inventory::update_workloads(&mut *tx, cluster_id, &workloads).await?;
        }
        let mut outdated = BTreeSet::from_iter(workloads.into_iter().map(|update| update.key));
        if !nodes.is_empty() {
            outdated.extend(db::inventory::update_nodes(&mut *tx, cluster_id, &nodes).await?);
        }
        outdated.extend(store_kills(&mut tx, cluster_id, kills, kill_times).await?);
        advice::renew(&mut tx, cluster_id, outdated).await?;
        tx.commit().await
    }
}

fn workload_key(workload: &Described) -> WorkloadKey {
    WorkloadKey { namespace: db::name(&workload.namespace), name: db::name(&workload.name) }
}

fn node_name(node: &Described) -> String {
    db::name(&node.name)
}

/// The `known` keys that `roster` does not have.
fn missing_from<Key: Ord>(roster: &[Described], mut known: Vec<Key>, key_of: fn(&Described) -> Key) -> Vec<Key> {
    let listed: BTreeSet<Key> = roster.iter().map(key_of).collect();
    known.retain(|key| !listed.contains(key));
    known
}

/// One update for each key, in order. A description overrides `gone`, and a later description overrides an earlier one.
fn updates<Key: Ord>(gone: Vec<Key>, described: &[Described], key_of: fn(&Described) -> Key) -> Vec<Update<Key>> {
    let mut facts_by_key: BTreeMap<Key, Option<String>> = gone.into_iter().map(|key| (key, None)).collect();
    for object in described {
        // An agent sends empty JSON for an object that has gone.
        let facts = (!object.json.is_empty()).then(|| db::storable(&object.json, MOST_FACTS_BYTES));
        facts_by_key.insert(key_of(object), facts);
    }
    facts_by_key.into_iter().map(|(key, facts)| Update { key, facts }).collect()
}

/// Returns the workloads whose advice may have changed.
async fn store_kills(
    tx: &mut PgConnection,
    cluster_id: i32,
    kills: &[OomKill],
    accepted_times: Range<i64>,
) -> sqlx::Result<Vec<WorkloadKey>> {
    let mut kills_by_series = BTreeMap::<SeriesKey, Vec<&OomKill>>::new();
    for kill in kills.iter().filter(|kill| accepted_times.contains(&kill.unix_seconds)) {
        let key = series::storable_key(&kill.namespace, &kill.workload, &kill.container);
        kills_by_series.entry(key).or_default().push(kill);
    }
    if kills_by_series.is_empty() {
        return Ok(vec![]);
    }
    let mut loaded = Series::load_or_create(tx, cluster_id, &kills_by_series).await?;
    let mut new_kills = vec![];
    for series in &mut loaded {
        for kill in kills_by_series.remove(&series.key()).unwrap_or_default() {
            if store_kill(tx, series, kill).await? {
                new_kills.push(kill);
            }
        }
    }
    savings::note_kills(tx, cluster_id, &new_kills).await?;
    Series::save_all(tx, &loaded).await?;
    Ok(loaded.iter().map(Series::workload).collect())
}

/// Only the first report of a kill counts. By the time of a later one, the container may have been given more memory.
/// Returns whether this report is the first.
async fn store_kill(tx: &mut PgConnection, series: &mut Series, kill: &OomKill) -> sqlx::Result<bool> {
    let storable_bytes = |bytes: u64| i64::try_from(bytes).unwrap_or(i64::MAX);
    let row = KillRow {
        at: kill.unix_seconds,
        request_bytes: kill.request_bytes.map(storable_bytes),
        limit_bytes: kill.limit_bytes.map(storable_bytes),
    };
    let is_new = db::series::add_kill(tx, series.row.id, &db::name(&kill.id), &row).await?;
    if is_new {
        series.recommender.note_kill(&series::kill_of(&row));
        series.row.last_kill = series.row.last_kill.max(Some(row.at));
    }
    Ok(is_new)
}
