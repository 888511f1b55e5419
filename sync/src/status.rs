//! Decides a resource's status from the hub's answer.
//!
//! The conditions are those of kstatus, which Flux reads: Reconciling while waiting will help, Stalled while only a
//! person can, and otherwise Ready.

#[cfg(test)]
mod tests;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;
use shipshape_core::rollout::State;
use shipshape_crds::{
    fleet::{
        FleetKind,
        status::{Cause, ClusterCounts, FleetStatus},
    },
    status::{Condition, time},
};
use shipshape_proto::v1::{SyncCause, SyncOutcome, SyncResult, SyncedPolicy};
use shipshape_render::text::count;
use tonic::{Code, Status};

use crate::resource::Resource;

const NOT_REGISTERED: &str = "NotRegistered";

#[derive(Clone, Copy, Debug, PartialEq)]
enum ConditionType {
    Ready,
    Reconciling,
    Stalled,
}

impl ConditionType {
    const ALL: [Self; 3] = [Self::Ready, Self::Reconciling, Self::Stalled];

    fn as_str(self) -> &'static str {
        match self {
            Self::Ready => "Ready",
            Self::Reconciling => "Reconciling",
            Self::Stalled => "Stalled",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reason {
    Ready,
    NoClusters,
    NotRegistered,
    Progressing,
    Waiting,
    Disconnected,
    Halted,
    HubUnavailable,
    Invalid,
    Forbidden,
    Conflict,
    Refused,
    Blocked,
    Failing,
    Held,
    RolloutStopped,
    RolloutFailed,
    Reverted,
}

impl Reason {
    /// The reason's name, and the one condition that is True for it.
    fn meaning(self) -> (&'static str, ConditionType) {
        use ConditionType::{Ready, Reconciling, Stalled};
        match self {
            Self::Ready => ("Ready", Ready),
            Self::NoClusters => ("NoClusters", Ready),
            Self::NotRegistered => (NOT_REGISTERED, Ready),
            Self::Progressing => ("Progressing", Reconciling),
            Self::Waiting => ("Waiting", Reconciling),
            Self::Disconnected => ("Disconnected", Reconciling),
            Self::Halted => ("Halted", Reconciling),
            Self::HubUnavailable => ("HubUnavailable", Reconciling),
            Self::Invalid => ("Invalid", Stalled),
            Self::Forbidden => ("Forbidden", Stalled),
            Self::Conflict => ("Conflict", Stalled),
            Self::Refused => ("Refused", Stalled),
            Self::Blocked => ("Blocked", Stalled),
            Self::Failing => ("Failing", Stalled),
            Self::Held => ("Held", Stalled),
            Self::RolloutStopped => ("RolloutStopped", Stalled),
            Self::RolloutFailed => ("RolloutFailed", Stalled),
            Self::Reverted => ("Reverted", Stalled),
        }
    }
}

/// Whether the resource's status is expected to change within seconds.
pub fn is_progressing(resource: &Resource) -> bool {
    let (progressing, _) = Reason::Progressing.meaning();
    resource.status.conditions.iter().any(|condition| condition.reason == progressing)
}

/// What a status is to say.
#[derive(Debug)]
pub struct Report {
    reason: Reason,
    pub message: String,
    policy: Option<SyncedPolicy>,
    cluster_state: Option<String>,
}

impl Report {
    fn plain(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), policy: None, cluster_state: None }
    }

    pub fn invalid(problem: &str) -> Self {
        Self::plain(Reason::Invalid, problem)
    }

    /// The API server does not let sync add its finalizer.
    pub fn unfinalized(cause: String) -> Self {
        Self::plain(Reason::Refused, cause)
    }

    /// The whole call has failed.
    pub fn of_outage(status: &Status) -> Self {
        let cause = status.message();
        match status.code() {
            Code::Unauthenticated | Code::PermissionDenied => {
                Self::plain(Reason::Forbidden, format!("the hub refuses the token of `shipshape sync`: {cause}"))
            }
            _ => Self::plain(Reason::HubUnavailable, format!("the hub does not answer: {cause}")),
        }
    }

    pub fn of(kind: FleetKind, result: &SyncResult) -> Self {
        let reason = match (result.outcome(), &result.policy) {
            (SyncOutcome::InStep, _) if kind == FleetKind::Cluster => return Self::of_cluster(&result.cluster_state),
            (SyncOutcome::InStep, Some(policy)) => return Self::of_policy(policy),
            (SyncOutcome::InStep | SyncOutcome::Outdated | SyncOutcome::Withdrawn | SyncOutcome::Unspecified, _) => {
                return Self::plain(Reason::Progressing, "the hub has yet to store it");
            }
            (SyncOutcome::Invalid, _) => Reason::Invalid,
            (SyncOutcome::Forbidden, _) => Reason::Forbidden,
            (SyncOutcome::Conflict, _) => Reason::Conflict,
            (SyncOutcome::Refused, _) => Reason::Refused,
            (SyncOutcome::Blocked, _) => Reason::Blocked,
        };
        Self::plain(reason, &result.message)
    }

    /// A FleetCluster is ready once its labels are stored, whether or not its cluster is connected.
    fn of_cluster(state: &str) -> Self {
        if state.is_empty() {
            let message = "the hub has no cluster of this name yet; it gets these labels when it is registered";
            return Self { cluster_state: Some(NOT_REGISTERED.into()), ..Self::plain(Reason::NotRegistered, message) };
        }
        Self { cluster_state: Some(state.into()), ..Self::plain(Reason::Ready, "the cluster has these labels") }
    }

    fn of_policy(policy: &SyncedPolicy) -> Self {
        let (reason, mut message) = judge(policy);
        if policy.selected > 0 {
            for selector in &policy.unmatched_overrides {
                message.push_str(&format!("; the override for `{selector}` matches none of its clusters"));
            }
        }
        Self { policy: Some(policy.clone()), ..Self::plain(reason, message) }
    }

    /// The status that follows `last`. A condition whose status does not change keeps its transition time, and those
    /// that other controllers have added stay.
    pub fn to_status(&self, last: &FleetStatus, generation: i64, now: Timestamp) -> FleetStatus {
        let (reason, true_type) = self.reason.meaning();
        let mut conditions = vec![];
        for condition_type in ConditionType::ALL {
            let name = condition_type.as_str();
            let status = match condition_type {
                _ if condition_type == true_type => "True",
                ConditionType::Ready if self.reason == Reason::HubUnavailable => "Unknown",
                _ => "False",
            };
            let unchanged = last.conditions.iter().find(|old| old.r#type == name && old.status == status);
            conditions.push(Condition {
                r#type: name.into(),
                status: status.into(),
                reason: reason.into(),
                message: self.message.clone(),
                observed_generation: generation,
                last_transition_time: unchanged.map_or_else(|| time(now), |old| old.last_transition_time.clone()),
            });
        }
        let is_foreign = |old: &&Condition| ConditionType::ALL.iter().all(|own| own.as_str() != old.r#type);
        conditions.extend(last.conditions.iter().filter(is_foreign).cloned());

        let policy = self.policy.as_ref();
        let causes: Vec<Cause> = policy.iter().flat_map(|policy| &policy.causes).map(cause_of).collect();
        FleetStatus {
            observed_generation: generation,
            policy: policy.and_then(|policy| policy.key.as_ref()).map(ToString::to_string),
            revision: policy.map(|policy| policy.revision),
            clusters: policy.map(counts_of),
            causes: (!causes.is_empty()).then_some(causes),
            state: self.cluster_state.clone(),
            conditions,
        }
    }
}

/// A cluster that is away keeps nothing from being ready, as long as some other cluster has answered.
fn judge(policy: &SyncedPolicy) -> (Reason, String) {
    let SyncedPolicy { revision, selected, rollout_message, .. } = policy;
    let rollout = State::deserialize(json!(policy.rollout)).unwrap_or(State::Progressing);
    let share = |clusters: u32| format!("{clusters} of {}", count(*selected as usize, "cluster"));
    // The causes come in the order of the checks below.
    let with_first_cause = |summary: String| match policy.causes.first() {
        Some(SyncCause { cluster, message, .. }) => format!("{summary}; {cluster}: {message}"),
        None => summary,
    };
    match rollout {
        _ if policy.reverted => {
            let message = "`shipshape revert` has stopped it, and gives its pods their original sizes back; \
                           a change to the template's spec or to the overrides ends that, such as adding or removing `revert: false`";
            (Reason::Reverted, message.into())
        }
        State::Failed => (Reason::RolloutFailed, format!("the rollout has failed: {rollout_message}")),
        _ if policy.failing > 0 => (Reason::Failing, with_first_cause(format!("failing in {}", share(policy.failing)))),
        _ if policy.held > 0 => (Reason::Held, with_first_cause(format!("held in {}", share(policy.held)))),
        State::Stopped => (Reason::RolloutStopped, format!("the rollout has stopped: {rollout_message}")),
        _ if *selected == 0 => (
            Reason::NoClusters,
            format!("it has no effect, because its selector `{}` matches no cluster", policy.cluster_selector),
        ),
        _ if policy.halted > 0 => (Reason::Halted, with_first_cause(format!("halted in {}", share(policy.halted)))),
        State::Progressing if !rollout_message.is_empty() => {
            (Reason::Progressing, format!("revision {revision} is rolling out: {rollout_message}"))
        }
        State::Progressing => (Reason::Progressing, format!("revision {revision} is rolling out")),
        _ if policy.pending > 0 => {
            (Reason::Progressing, with_first_cause(format!("pending in {}", share(policy.pending))))
        }
        _ if policy.answered == 0 && policy.not_enrolled < *selected => {
            (Reason::Disconnected, format!("none of its clusters is connected, so none has revision {revision}"))
        }
        _ if policy.waiting > 0 && policy.waiting == policy.answered => {
            (Reason::Waiting, with_first_cause("no cluster has its namespace".into()))
        }
        State::Complete => (Reason::Ready, format!("revision {revision} is ready in {}", share(policy.ready))),
    }
}

fn counts_of(policy: &SyncedPolicy) -> ClusterCounts {
    let &SyncedPolicy { selected, ready, held, failing, pending, halted, waiting, disconnected, .. } = policy;
    ClusterCounts { selected, ready, held, failing, pending, halted, waiting, disconnected }
}

fn cause_of(cause: &SyncCause) -> Cause {
    Cause { cluster: cause.cluster.clone(), phase: cause.phase.clone(), message: cause.message.clone() }
}
