//! The PodDisruptionBudget that lets a drain take only one broker at a time.

use serde::Deserialize;
use serde_json::{Value, json};
use shipshape_crds::{rabbitmq::FEWEST_REPLICAS_WITH_BUDGET, selector::Labels};

use super::{Child, Family, pod_names, views::StatefulSet};
use crate::{grouping, trial::DisruptionBudget};

/// The StatefulSet controller gives each pod this label.
const POD_NAME: &str = "statefulset.kubernetes.io/pod-name";

impl Family<'_> {
    /// It selects the brokers by name, since an application may have the label that their StatefulSet selects.
    pub fn budget(&self, stateful_set: &Value) -> Child {
        let brokers = json!({"key": POD_NAME, "operator": "In", "values": pod_names(stateful_set)});
        let manifest = json!({
            "metadata": self.names.metadata(self.names.server()),
            "spec": {
                "maxUnavailable": 1,
                "selector": {"matchExpressions": [brokers]},
                // A broker that cannot start must not hold up a drain.
                "unhealthyPodEvictionPolicy": "AlwaysAllow",
            },
        });
        self.child("PodDisruptionBudget", manifest)
    }

    /// A pod under two budgets cannot be evicted at all, so ours gives way to any of `others` that covers a broker.
    pub fn needs_budget(stateful_set: &Value, others: &[DisruptionBudget]) -> bool {
        let view = StatefulSet(stateful_set);
        let template_labels = Labels::deserialize(&view.pod_template()["metadata"]["labels"]).unwrap_or_default();
        let is_covered = |pod: String| {
            let mut labels = template_labels.clone();
            labels.insert(POD_NAME.into(), pod);
            let labels = grouping::pairs(&labels).collect();
            others.iter().any(|budget| budget.covers(&labels))
        };
        view.replicas() >= FEWEST_REPLICAS_WITH_BUDGET && !pod_names(stateful_set).into_iter().any(is_covered)
    }
}
