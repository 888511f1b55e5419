//! Turns each new description of a workload into the rates of its accounts.

use std::collections::BTreeMap;

use prost::Message;
use shipshape_core::rightsizing::{
    Workload,
    savings::{Adoptions, Saved},
};
use shipshape_crds::pod_resources::Amounts;
use shipshape_proto::v1::Recommendation;
use uuid::Uuid;

use crate::db::{
    self, PgConnection,
    inventory::{Update, WorkloadKey},
    savings::{
        Account, Line,
        ledger::{self, RateRow},
    },
};

/// This bounds the memory that the stored descriptions take.
const WORKLOADS_AT_ONCE: usize = 1000;

/// A workload as the ledger sees it. One that is unknown, has gone or cannot be read has no pods.
#[derive(Default)]
pub(super) struct Observed {
    pub facts: Workload,
    pub adoptions: Adoptions,
}

impl Observed {
    pub async fn load(
        connection: &mut PgConnection,
        cluster_id: i32,
        keys: &[WorkloadKey],
    ) -> sqlx::Result<BTreeMap<WorkloadKey, Self>> {
        let rows = db::savings::workloads::find(connection, cluster_id, keys).await?;
        let workloads = rows.into_iter().map(|row| {
            let facts = serde_json::from_str(&row.facts).unwrap_or_default();
            let adoptions = row.adoptions.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default();
            (WorkloadKey { namespace: row.namespace, name: row.name }, Self { facts, adoptions })
        });
        Ok(workloads.collect())
    }

    pub fn account(&self, cluster: &str, key: &WorkloadKey, line: Line, policy: &str) -> Account {
        Account {
            cluster: cluster.into(),
            namespace: key.namespace.clone(),
            workload: key.name.clone(),
            line,
            policy: db::name(policy),
            labels: db::labels(&self.facts.labels),
        }
    }

    /// The accounts that save something now, or that cost something.
    fn entries(&self, cluster: &str, key: &WorkloadKey) -> Vec<Entry> {
        let resizes = self.facts.reservations.resizes.iter();
        let mut lines: Vec<_> =
            resizes.map(|(policy, sums)| (Line::Resizes, policy.as_str(), sums.saved(&self.facts))).collect();
        lines.push((Line::AdoptedAdvice, "", self.adoptions.saved(&self.facts)));
        lines.retain(|(_, _, saved)| *saved != Saved::default());
        let entries = lines.into_iter().map(|(line, policy, saved)| {
            let account = self.account(cluster, key, line, policy);
            Entry { rate: RateRow { account_id: account.id(), cpu: saved.millicores, memory: saved.bytes }, account }
        });
        entries.collect()
    }
}

struct Entry {
    account: Account,
    rate: RateRow,
}

/// The caller must hold the cluster's lock, and must not yet have stored the updates: an edit is judged by the
/// description and the advice that came before it.
pub async fn note_workloads(
    tx: &mut PgConnection,
    cluster_id: i32,
    updates: &[Update<WorkloadKey>],
) -> sqlx::Result<()> {
    if updates.is_empty() {
        return Ok(());
    }
    let cluster = db::savings::workloads::cluster_name(&mut *tx, cluster_id).await?;
    let mut new_adoptions = vec![];
    for updates in updates.chunks(WORKLOADS_AT_ONCE) {
        let keys: Vec<WorkloadKey> = updates.iter().map(|update| update.key.clone()).collect();
        let mut known = Observed::load(tx, cluster_id, &keys).await?;
        let mut entries = BTreeMap::new();
        for Update { key, facts } in updates {
            let earlier = known.remove(key).unwrap_or_default();
            let facts: Workload = facts.as_ref().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
            let mut adoptions = earlier.adoptions.clone();
            if is_edited(&earlier.facts, &facts) {
                adoptions.follow(&earlier.facts, &facts, &patches(tx, cluster_id, key).await?);
            }
            if adoptions != earlier.adoptions {
                new_adoptions.push((key, serde_json::json!(adoptions).to_string()));
            }
            for entry in (Observed { facts, adoptions }).entries(&cluster, key) {
                entries.insert(entry.rate.account_id, entry);
            }
        }
        let stored = ledger::rates_of_workloads(&mut *tx, &cluster, &keys).await?;
        replace_rates(tx, cluster_id, stored, entries).await?;
    }
    for (key, json) in new_adoptions {
        db::savings::workloads::set_adoptions(&mut *tx, cluster_id, key, &json).await?;
    }
    Ok(())
}

fn is_edited(earlier: &Workload, later: &Workload) -> bool {
    let before = &earlier.reservations.template;
    let after = &later.reservations.template;
    !before.is_empty() && !after.is_empty() && before != after
}

/// The requests in the workload's patch, by container.
async fn patches(tx: &mut PgConnection, cluster_id: i32, key: &WorkloadKey) -> sqlx::Result<BTreeMap<String, Amounts>> {
    let mut patches = BTreeMap::new();
    for body in db::savings::workloads::recommendations(tx, cluster_id, key).await? {
        let recommendation = db::stored(Recommendation::decode(body.as_slice()))?;
        let requests = recommendation.patch_requests.unwrap_or_default();
        let amounts = Amounts { cpu: requests.cpu.parse().ok(), memory: requests.memory.parse().ok() };
        patches.insert(recommendation.container, amounts);
    }
    Ok(patches)
}

/// Writes only what differs from `stored`.
async fn replace_rates(
    tx: &mut PgConnection,
    cluster_id: i32,
    stored: Vec<RateRow>,
    mut entries: BTreeMap<Uuid, Entry>,
) -> sqlx::Result<()> {
    let mut ended = vec![];
    for rate in stored {
        match entries.get(&rate.account_id) {
            None => ended.push(rate.account_id),
            Some(entry) if entry.rate == rate => {
                entries.remove(&rate.account_id);
            }
            Some(_) => {}
        }
    }
    if entries.is_empty() && ended.is_empty() {
        return Ok(());
    }
    let affected: Vec<Uuid> = entries.keys().chain(&ended).copied().collect();
    let accounts: Vec<&Account> = entries.values().map(|entry| &entry.account).collect();
    let rates: Vec<&RateRow> = entries.values().map(|entry| &entry.rate).collect();
    let now = ledger::lock(&mut *tx, cluster_id).await?;
    ledger::settle(&mut *tx, cluster_id, Some(&affected), now).await?;
    ledger::open_accounts(&mut *tx, &accounts).await?;
    ledger::set_rates(tx, cluster_id, &rates, &ended, now).await
}
