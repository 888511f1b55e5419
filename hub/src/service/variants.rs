//! Shows callers the overrides of a policy, and works out what other labels would change for a cluster.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;
use shipshape_core::placement::{Cluster, difference};
use shipshape_crds::{
    PolicyKey,
    fleet_policy::Stored,
    overrides::{Override, selecting},
    selector::Labels,
};
use shipshape_proto::v1;
use uuid::Uuid;

use super::{Service, placement::Wanted, statuses::Origin};
use crate::{
    access::Caller,
    db::{self, PgConnection, placement::Changed, statuses::PolicyName, stored},
};

pub(super) fn override_messages<'a>(overrides: impl IntoIterator<Item = &'a Override>) -> Vec<v1::Override> {
    let message =
        |item: &Override| v1::Override { cluster_selector: item.clusters.to_string(), patch: item.patch_json() };
    overrides.into_iter().map(message).collect()
}

/// Leaves out the overrides that are only for clusters which the caller may not see. `selector` is their revision's.
pub(super) fn hide_overrides(
    overrides: &mut Vec<Override>,
    selector: &str,
    clusters: &[Cluster<i32>],
    caller: &Caller,
) {
    let Ok(selector) = db::selector(selector) else { return overrides.clear() };
    if selector.is_within(&caller.scope) {
        return;
    }
    overrides.retain(|item| {
        let reach = item.clusters.and(&selector);
        let is_got_by = |cluster: &Cluster<i32>| reach.selects(&cluster.name, &cluster.labels);
        reach.is_within(&caller.scope)
            || clusters.iter().any(|cluster| caller.sees(&cluster.name) && is_got_by(cluster))
    });
}

impl Service {
    /// Adds to each of the hub's policies its overrides, and to each of its clusters the overrides that it gets.
    pub(super) async fn add_overrides(&self, policies: &mut [v1::Policy], caller: &Caller) -> sqlx::Result<()> {
        let mut policies = Vec::from_iter(policies.iter_mut().filter(|policy| policy.origin == Origin::Hub.as_str()));
        let names: Vec<PolicyName> = policies.iter().map(|policy| name_of(policy)).collect();
        let lists_clusters = policies.iter().any(|policy| !policy.clusters.is_empty());
        let revisions = db::variants::live_overrides(&self.pool, &names, lists_clusters).await?;
        if revisions.is_empty() {
            return Ok(());
        }
        let clusters = db::clusters::all(&self.pool).await?;
        let labels: HashMap<&str, &Labels> =
            clusters.iter().map(|cluster| (cluster.name.as_str(), &cluster.labels)).collect();
        for row in revisions {
            let policy = &mut policies[row.policy_index as usize];
            let revision = row.revision as u32;
            let mut overrides = row.overrides.0;
            for cluster in policy.clusters.iter_mut().filter(|cluster| cluster.revision == revision) {
                if let Some(labels) = labels.get(cluster.name.as_str()) {
                    cluster.overrides = override_messages(selecting(&overrides, &cluster.name, labels));
                }
            }
            if policy.revision != revision {
                self.correct_kept_variants(policy, revision, &labels).await?;
            } else {
                hide_overrides(&mut overrides, &policy.cluster_selector, &clusters, caller);
                policy.overrides = override_messages(&overrides);
            }
        }
        Ok(())
    }

    /// A cluster that waits for its wave may have kept the variant of its earlier labels. It is then shown with the
    /// overrides whose settings it has.
    async fn correct_kept_variants(
        &self,
        policy: &mut v1::Policy,
        revision: u32,
        labels: &HashMap<&str, &Labels>,
    ) -> sqlx::Result<()> {
        let kind = stored(policy.kind.parse())?;
        let key = PolicyKey { kind, namespace: policy.namespace.clone(), name: policy.name.clone() };
        let Some(document) = db::variants::document(&self.pool, &key, revision as i32).await? else { return Ok(()) };
        let document = stored(Stored::read(document))?;
        let specs = db::variants::assigned_specs(&self.pool, &key).await?;
        let mut spec_of: HashMap<&str, &Value> = HashMap::new();
        for assigned in &specs {
            spec_of.extend(assigned.clusters.iter().map(|name| (name.as_str(), &assigned.spec)));
        }
        for cluster in policy.clusters.iter_mut().filter(|cluster| cluster.revision == revision) {
            if let Some(&spec) = spec_of.get(cluster.name.as_str())
                && let Some(labels) = labels.get(cluster.name.as_str())
                && document.manifest_for(&cluster.name, labels)["spec"] != *spec
            {
                cluster.overrides = override_messages(document.overrides_in(spec));
            }
        }
        Ok(())
    }
}

fn name_of(policy: &v1::Policy) -> PolicyName {
    PolicyName { kind: policy.kind.clone(), namespace: policy.namespace.clone(), name: policy.name.clone() }
}

/// A policy or a budget that a cluster would gain, lose or get in another form if it had other labels.
pub(super) struct Reassignment {
    pub key: v1::PolicyKey,
    /// The manifest that the cluster has now.
    pub before: Option<Value>,
    /// The revision that it would get.
    pub after: Option<Stored>,
}

/// Returns them in order of key. There are none for a cluster that the hub does not have.
pub(super) async fn reassignments(
    connection: &mut PgConnection,
    cluster: &str,
    labels: &Labels,
) -> sqlx::Result<Vec<Reassignment>> {
    let Some(id) = db::clusters::find_id(&mut *connection, cluster).await? else { return Ok(vec![]) };
    let current = db::placement::assignments(&mut *connection, Changed::Cluster(id)).await?;
    let relabelled = [Cluster { id, name: cluster.into(), labels: labels.clone() }];
    let wanted = Wanted::find(connection, &relabelled, None, &current, &[id].into()).await?.assignments;
    let changes = difference(&current, &wanted);
    let changed_keys = changes.upserts.iter().map(|(key, _)| key).chain(&changes.removals);

    let before_ids: Vec<Uuid> = changed_keys.filter_map(|key| Some(current.get(key)?.spec_id())).collect();
    let after_ids: Vec<Uuid> = changes.upserts.iter().map(|(_, assignment)| assignment.revision_id).collect();
    let mut by_key = BTreeMap::new();
    for revision in db::deliveries::revisions(&mut *connection, &[before_ids.as_slice(), &after_ids].concat()).await? {
        let document: Value = stored(serde_json::from_str(&revision.document))?;
        let key = v1::PolicyKey { kind: revision.kind, namespace: revision.namespace, name: revision.name };
        let reassignment = by_key.entry(key.clone()).or_insert(Reassignment { key, before: None, after: None });
        if before_ids.contains(&revision.id) {
            reassignment.before = Some(document);
        } else {
            reassignment.after = Some(stored(Stored::read(document))?);
        }
    }
    Ok(by_key.into_values().collect())
}

/// Adds to `effect` the policies that a cluster would keep with another spec, or would lose until its wave.
pub(super) async fn add_reassignments(
    effect: &mut v1::LabelClusterResponse,
    connection: &mut PgConnection,
    cluster: &str,
    labels: &Labels,
) -> sqlx::Result<()> {
    for Reassignment { key, before, after } in reassignments(connection, cluster, labels).await? {
        match (before, after) {
            (Some(_), Some(_)) => effect.changed.push(key),
            (Some(_), None) if !effect.lost.contains(&key) => effect.lost.push(key),
            _ => {}
        }
    }
    Ok(())
}
