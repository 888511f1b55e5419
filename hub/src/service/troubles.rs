//! Gathers what webhooks are notified of: holds, stopped rollouts, silent clusters, missing pods, rollbacks, starved pods
//! and coming deletions.

#[cfg(test)]
mod tests;

use shipshape_proto::v1::{self, PolicyKey, Upcoming};

use super::{Service, statuses::storable_policy_name};
use crate::{
    db::{
        self,
        sizing_troubles::{SizingTroubleKind, SizingTroubleRow},
        statuses::PolicyName,
        troubles::{MissingPod, MissingPodRow, TroubleKind, TroubleRow},
    },
    error::CallResult,
    webhook::{Event, Item, Trouble},
};

const MOST_MISSING_PODS: usize = 200;
const MOST_TROUBLE_BYTES: usize = 2000;

impl Service {
    /// Replaces the list of pods that the cluster's agent could not put back.
    pub async fn note_missing_pods(&self, cluster_id: i32, report: v1::MissingPods) -> CallResult<()> {
        let pods: Vec<_> = report.items.iter().take(MOST_MISSING_PODS).map(storable_pod).collect();
        if pods.is_empty() {
            self.clear_missing_pods(&[cluster_id]).await?;
        } else {
            db::troubles::set_missing_pods(&self.pool, cluster_id, &pods).await?;
        }
        Ok(())
    }

    pub async fn clear_missing_pods(&self, cluster_ids: &[i32]) -> sqlx::Result<()> {
        db::troubles::clear_missing_pods(&self.pool, cluster_ids).await
    }

    /// Everything that is wrong now.
    pub async fn troubles(&self) -> sqlx::Result<Vec<Trouble>> {
        let ongoing = db::troubles::ongoing(&self.pool).await?;
        let missing_pods = db::troubles::missing_pods(&self.pool).await?;
        let mut troubles: Vec<_> = ongoing.into_iter().map(ongoing_trouble).collect();
        troubles.extend(missing_pods.into_iter().map(missing_pod_trouble));
        troubles.extend(self.sizing_troubles(None).await?.into_iter().map(sizing_trouble));
        Ok(troubles)
    }

    /// The clusters that last reported something due within `seconds`.
    pub async fn clusters_with_deadlines(&self, seconds: i64) -> sqlx::Result<Vec<String>> {
        db::troubles::clusters_with_deadlines(&self.pool, seconds).await
    }
}

fn storable_pod(pod: &v1::MissingPod) -> MissingPod {
    MissingPod {
        namespace: db::name(&pod.namespace),
        name: db::name(&pod.name),
        policy: pod.policy.as_ref().map(storable_policy_name),
        trouble: db::storable(&pod.trouble, MOST_TROUBLE_BYTES),
    }
}

fn policy_key(PolicyName { kind, namespace, name }: PolicyName) -> PolicyKey {
    PolicyKey { kind, namespace, name }
}

fn ongoing_trouble(row: TroubleRow) -> Trouble {
    let event = match row.kind {
        TroubleKind::Hold => Event::Hold,
        TroubleKind::StoppedRollout => Event::StoppedRollout,
        TroubleKind::SilentCluster => Event::SilentCluster,
    };
    // A rollout belongs to no one cluster.
    let cluster = if event == Event::StoppedRollout { None } else { row.clusters.first().cloned() };
    let item = Item {
        cluster: cluster.unwrap_or_default(),
        policy: row.policy.map(|policy| policy_key(policy.0)),
        message: row.message,
        ..Item::default()
    };
    Trouble { event, id: row.id, clusters: row.clusters, seconds: row.seconds, item }
}

fn missing_pod_trouble(row: MissingPodRow) -> Trouble {
    let cluster = row.cluster;
    let pod = row.pod.0;
    let object = format!("{}/{}", pod.namespace, pod.name);
    let id = format!("{cluster} {object}");
    let item = Item {
        cluster: cluster.clone(),
        policy: pod.policy.map(policy_key),
        message: format!("Pod {object} {}", pod.trouble),
        kind: "Pod".into(),
        count: 1,
        objects: vec![Upcoming { object, due_at: None }],
    };
    Trouble { event: Event::MissingPod, id, clusters: vec![cluster], seconds: 0, item }
}

fn sizing_trouble(row: SizingTroubleRow) -> Trouble {
    let SizingTroubleRow { cluster, namespace, workload, message, since, .. } = row;
    let policy = PolicyKey::from(row.policy);
    let subject = format!("{cluster} {namespace} {workload} {policy}");
    // A second rollback is news even while the first lasts. A second starved pod of one workload is not.
    let (event, id) = match row.kind {
        SizingTroubleKind::Rollback => (Event::Rollback, format!("rollback {subject} {since}")),
        SizingTroubleKind::Starved => (Event::StarvedPod, format!("starved {subject}")),
    };
    let (kind, name) = workload.split_once('/').unwrap_or_default();
    let object = format!("{namespace}/{name}");
    let item = Item {
        cluster: cluster.clone(),
        policy: Some(policy),
        message: format!("{kind} {object}: {message}"),
        kind: kind.into(),
        count: 1,
        objects: vec![Upcoming { object, due_at: None }],
    };
    Trouble { event, id, clusters: vec![cluster], seconds: 0, item }
}
