//! The part of a status that every kind shares.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a person can do about a hold. A held policy's message is its cause, followed by this.
pub enum HoldRemedy<'a> {
    Approve {
        kind: &'a str,
        namespace: &'a str,
        name: &'a str,
        is_local: bool,
    },
    /// An agent without a hub takes no approvals.
    RaiseMaxDue,
}

impl std::fmt::Display for HoldRemedy<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("; to go on: ")?;
        match self {
            Self::Approve { kind, namespace, name, is_local } => {
                write!(f, "shipshape approve {kind} {name}")?;
                if !namespace.is_empty() {
                    write!(f, " -n {namespace}")?;
                }
                if *is_local { f.write_str(" --local") } else { Ok(()) }
            }
            Self::RaiseMaxDue => {
                f.write_str("check what it selects, and set spec.behavior.maxDue to that many or more")
            }
        }
    }
}

/// The state of a policy in one cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// A clean-up policy is watching and deleting, or a budget binds.
    Active,
    /// Every selected pod has its size.
    Reconciled,
    /// The policy has not been delivered yet, or pods are still being resized.
    Pending,
    Paused,
    /// More objects are due than `maxDue` allows.
    Held,
    /// The policy would be at work, but the cluster is halted.
    Halted,
    /// The policy would be deleting, but a budget has a freeze, or no window is open.
    Frozen,
    /// A lower size harmed a pod, and its workload is kept at its last good size.
    RolledBack,
    Error,
    /// A hub policy whose namespace the cluster does not have.
    Waiting,
    /// A hub policy whose name a local object has taken.
    Conflict,
    /// The agent could not read this revision. It keeps the last one that it could.
    Rejected,
    /// The last agent has stopped, and none has taken over.
    NoAgent,
}

impl Phase {
    /// The phases that a running agent reports.
    pub const ALL: [Self; 12] = [
        Self::Active,
        Self::Reconciled,
        Self::Pending,
        Self::Paused,
        Self::Held,
        Self::Halted,
        Self::Frozen,
        Self::RolledBack,
        Self::Error,
        Self::Waiting,
        Self::Conflict,
        Self::Rejected,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Active => "Active",
            Self::Reconciled => "Reconciled",
            Self::Pending => "Pending",
            Self::Paused => "Paused",
            Self::Held => "Held",
            Self::Halted => "Halted",
            Self::Frozen => "Frozen",
            Self::RolledBack => "RolledBack",
            Self::Error => "Error",
            Self::Waiting => "Waiting",
            Self::Conflict => "Conflict",
            Self::Rejected => "Rejected",
            Self::NoAgent => "NoAgent",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct CommonStatus {
    /// The policy's state in one word, such as Active, Held or Error.
    pub phase: String,
    /// What the phase means here, and what to do about it.
    pub message: String,
    /// The metadata.generation that this status describes.
    pub observed_generation: i64,
    /// The conditions Ready and Error, and Stalled or Reconciling while it is true, for `kubectl wait` and health checks.
    pub conditions: Vec<Condition>,
}

/// One aspect of the resource's state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Condition {
    /// The condition's name, such as Ready.
    pub r#type: String,
    /// Whether the condition holds, as True, False or Unknown.
    pub status: String,
    /// The cause, in one word.
    pub reason: String,
    /// The cause, and what to do about it.
    pub message: String,
    /// The metadata.generation that this condition describes.
    pub observed_generation: i64,
    /// When the status last changed.
    pub last_transition_time: String,
}

/// The conditions that the agent writes.
#[derive(Clone, Copy)]
enum ConditionType {
    Ready,
    Error,
    /// Something has gone wrong, and a person must act. Flux reads this as Failed, and Argo CD's check as Degraded.
    Stalled,
    /// The agent is still working towards the spec.
    Reconciling,
}

impl ConditionType {
    const ALL: [Self; 4] = [Self::Ready, Self::Error, Self::Stalled, Self::Reconciling];

    fn as_str(self) -> &'static str {
        match self {
            Self::Ready => "Ready",
            Self::Error => "Error",
            Self::Stalled => "Stalled",
            Self::Reconciling => "Reconciling",
        }
    }

    fn is_true_in(self, phase: Phase) -> bool {
        match self {
            Self::Ready => matches!(phase, Phase::Active | Phase::Reconciled | Phase::Frozen),
            Self::Error => matches!(phase, Phase::Error | Phase::Conflict | Phase::Rejected),
            Self::Stalled => {
                Self::Error.is_true_in(phase) || matches!(phase, Phase::Held | Phase::RolledBack | Phase::NoAgent)
            }
            Self::Reconciling => matches!(phase, Phase::Pending | Phase::Waiting),
        }
    }

    /// By the convention that Flux follows, Stalled and Reconciling are left out when they are false.
    fn is_present_in(self, phase: Phase) -> bool {
        matches!(self, Self::Ready | Self::Error) || self.is_true_in(phase)
    }

    /// A condition carries the status's message only when it is bad news.
    fn is_bad_news_in(self, phase: Phase) -> bool {
        match self {
            Self::Ready => !self.is_true_in(phase),
            Self::Error | Self::Stalled | Self::Reconciling => self.is_true_in(phase),
        }
    }
}

impl CommonStatus {
    /// The status that follows `self`. A condition whose status does not change keeps its transition time, and
    /// those that other controllers have added stay.
    pub fn next(&self, phase: Phase, message: &str, generation: i64, now: jiff::Timestamp) -> Self {
        let mut conditions = vec![];
        for condition_type in ConditionType::ALL.into_iter().filter(|ours| ours.is_present_in(phase)) {
            let name = condition_type.as_str();
            let status = if condition_type.is_true_in(phase) { "True" } else { "False" };
            let unchanged = self.conditions.iter().find(|old| old.r#type == name && old.status == status);
            conditions.push(Condition {
                r#type: name.into(),
                status: status.into(),
                reason: phase.as_str().into(),
                message: if condition_type.is_bad_news_in(phase) { message.into() } else { String::new() },
                observed_generation: generation,
                last_transition_time: unchanged.map_or_else(|| time(now), |old| old.last_transition_time.clone()),
            });
        }
        let is_ours = |condition: &Condition| ConditionType::ALL.iter().any(|ours| ours.as_str() == condition.r#type);
        conditions.extend(self.conditions.iter().filter(|condition| !is_ours(condition)).cloned());
        Self { phase: phase.as_str().into(), message: message.into(), observed_generation: generation, conditions }
    }
}

/// A time as Kubernetes writes it, in whole seconds.
pub fn time(at: jiff::Timestamp) -> String {
    format!("{at:.0}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_condition_that_flips_gets_a_new_time() {
        let at = |second| jiff::Timestamp::from_second(second).unwrap();
        let active = CommonStatus::default().next(Phase::Active, "", 1, at(0));
        assert_eq!(active.next(Phase::Active, "", 1, at(60)), active);
        let paused = active.next(Phase::Paused, "", 2, at(60));
        let times: Vec<_> = paused.conditions.iter().map(|condition| condition.last_transition_time.as_str()).collect();
        assert_eq!(times, ["1970-01-01T00:01:00Z", "1970-01-01T00:00:00Z"]);
    }

    #[test]
    fn another_controllers_condition_stays() {
        let audited = Condition { r#type: "Audited".into(), status: "True".into(), ..Condition::default() };
        let old = CommonStatus { conditions: vec![audited.clone()], ..CommonStatus::default() };
        let next = old.next(Phase::Active, "", 1, jiff::Timestamp::UNIX_EPOCH);
        assert_eq!(next.conditions[2..], [audited]);
        assert_eq!(next.next(Phase::Active, "", 1, jiff::Timestamp::UNIX_EPOCH), next);
    }

    #[test]
    fn a_rollback_is_not_ready_and_says_why_but_is_no_error() {
        let status = CommonStatus::default().next(Phase::RolledBack, "the cause", 1, jiff::Timestamp::UNIX_EPOCH);
        assert!(status.conditions[..2].iter().all(|condition| condition.status == "False"));
        assert_eq!(status.conditions[0].message, "the cause");
    }

    #[test]
    fn each_phase_has_the_conditions_by_which_flux_judges_it() {
        let expectations: [(&[Phase], &[&str]); 5] = [
            (&[Phase::Active, Phase::Reconciled, Phase::Frozen], &["Ready"]),
            (&[Phase::Pending, Phase::Waiting], &["Reconciling"]),
            (&[Phase::Paused, Phase::Halted], &[]),
            (&[Phase::Held, Phase::RolledBack, Phase::NoAgent], &["Stalled"]),
            (&[Phase::Error, Phase::Conflict, Phase::Rejected], &["Error", "Stalled"]),
        ];
        // Each status follows the one before, so this also shows that no condition outlasts its phase.
        let mut status = CommonStatus::default().next(Phase::Error, "", 1, jiff::Timestamp::UNIX_EPOCH);
        for (phases, expected) in expectations {
            for phase in phases {
                status = status.next(*phase, "the cause", 1, jiff::Timestamp::UNIX_EPOCH);
                let holding = status.conditions.iter().filter(|condition| condition.status == "True");
                let names: Vec<_> = holding.map(|condition| condition.r#type.as_str()).collect();
                assert_eq!(names, expected, "{phase:?}");
                let later = jiff::Timestamp::MAX;
                assert_eq!(status.next(*phase, "the cause", 1, later), status, "{phase:?} would be written again");
            }
        }
    }
}
