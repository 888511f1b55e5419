//! Whether one more of a workload's pods may be put on trial.

use serde::Deserialize;
use shipshape_crds::selector::LabelSelector;

use crate::{
    object::Object,
    pods::{LabelSet, Siblings, TrialWait},
};

/// What the agent keeps of a PodDisruptionBudget.
#[derive(Clone, Debug, PartialEq)]
pub struct DisruptionBudget {
    name: String,
    /// A budget with no selector covers no pod.
    selector: Option<LabelSelector>,
    status: BudgetStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct BudgetStatus {
    disruptions_allowed: usize,
    desired_healthy: usize,
    expected_pods: usize,
}

impl DisruptionBudget {
    /// A selector that cannot be read covers every pod, and a status that cannot be read allows no disruption.
    pub fn of(budget: &Object) -> Self {
        let selector = &budget.0["spec"]["selector"];
        Self {
            name: budget.name().into(),
            selector: (!selector.is_null()).then(|| LabelSelector::deserialize(selector).unwrap_or_default()),
            status: BudgetStatus::deserialize(&budget.0["status"]).unwrap_or_default(),
        }
    }

    pub fn covers(&self, labels: &LabelSet) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.selects(|key| labels.get(key)))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The value of one label that every pod which it covers must have, if there is such a label.
    pub fn required_value(&self) -> Option<&str> {
        self.selector.as_ref()?.match_labels.values().next_back().map(String::as_str)
    }

    /// Whether it would allow no disruption even if all of its pods were healthy.
    pub fn allows_none(&self) -> bool {
        self.status.disruptions_allowed == 0 && self.status.expected_pods <= self.status.desired_healthy
    }
}

/// The other pods of the workload.
#[derive(Clone, Copy, Default)]
pub struct Peers {
    pub siblings: Siblings,
    pub on_trial: usize,
    /// How many have passed a trial at the size that is wanted, or a smaller one.
    pub passed: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Allowance {
    Any,
    /// The disruption budget of this name allows no disruption, so no limit may fall.
    RequestsOnly(String),
    Wait(TrialWait),
}

/// `budgets` are those that cover the pod. `on_trial_under` counts the other pods on trial under one, of any workload.
pub fn allowance(
    is_ready: bool,
    peers: Peers,
    budgets: &[&DisruptionBudget],
    on_trial_under: impl Fn(&DisruptionBudget) -> usize,
) -> Allowance {
    let strict = budgets.iter().find(|budget| budget.allows_none());
    let has_slack = !budgets.is_empty() && strict.is_none();
    let most_on_trial = if has_slack { (2 * peers.passed).max(1) } else { 1 };
    if peers.on_trial >= most_on_trial {
        return Allowance::Wait(TrialWait::Trial);
    }
    for budget in budgets {
        let could_lose = if budget.allows_none() { 1 } else { budget.status.disruptions_allowed };
        // The budget has already counted a pod that is not ready as lost.
        if is_ready && on_trial_under(budget) >= could_lose {
            return Allowance::Wait(TrialWait::Budget(budget.name.clone()));
        }
    }
    let is_short_of_pods = peers.siblings.unready > 0 || peers.siblings.terminating > 0;
    if is_ready && is_short_of_pods && !has_slack {
        return Allowance::Wait(TrialWait::Siblings);
    }
    match strict {
        Some(budget) => Allowance::RequestsOnly(budget.name.clone()),
        None => Allowance::Any,
    }
}
