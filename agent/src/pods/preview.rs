//! Answers `plan` and `explain` for the policies that size pods.

mod draft;
mod forecast;
mod sizes;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use shipshape_core::{object::ObjectKey, pods::Plan, reach::Scope};
use shipshape_crds::Spec;
use shipshape_proto::v1::Explanation;

use super::{
    Sizer,
    claims::Claim,
    error::{NotReady, SizingError},
    reach::{follows_advice, is_dry_run, sizes_pods},
    survey::Survey,
};
use crate::policy::Policy;

const MOST_EXAMPLES: usize = 5;

impl Sizer {
    /// Waits for the first lists, and then calls `read` with a survey and with the policy's scope or the reason why
    /// the policy cannot run. It fails only if no survey can be made.
    async fn with_survey<T>(
        &self,
        policy: &Policy,
        read: impl Fn(&Survey, Result<Scope, SizingError>) -> T,
    ) -> Result<T, SizingError> {
        let nodes = self.watch_nodes();
        let mut changes = self.changed.subscribe();
        self.learn_version(Duration::ZERO).await;
        self.learn_rights(&[policy]).await;
        self.trials.records.load(&self.context).await;
        loop {
            if follows_advice(policy) || policy.is_draft() {
                self.learn_owners().await;
            }
            let scope = self.scope(policy);
            match self.survey(&nodes) {
                Ok(survey) => match scope {
                    Ok(scope) => return Ok(read(&survey, Ok(scope))),
                    Err(NotReady::Failed(error)) => return Ok(read(&survey, Err(error))),
                    Err(NotReady::TooSoon) => {}
                },
                Err(NotReady::Failed(error)) => return Err(error),
                Err(NotReady::TooSoon) => {}
            }
            let _ = changes.changed().await;
        }
    }

    /// What each sizing policy does with a pod.
    pub async fn explain(&self, key: &ObjectKey) -> Result<Vec<Explanation>, SizingError> {
        let running = self.policies.running().borrow().clone();
        let mut explanations = vec![];
        for policy in running.iter().filter(|policy| sizes_pods(policy)) {
            let explanation = self.with_survey(policy, |survey, scope| {
                let decision = match scope {
                    Ok(scope) if scope.contains(&key.namespace) => self.decide(policy, &running, survey, key),
                    Ok(_) => None,
                    Err(error) => return Decision::not_running(&error).without_selection(policy),
                };
                match decision {
                    Some(decision) => decision.explanation(policy),
                    None => Decision::keep("the policy does not select it").without_selection(policy),
                }
            });
            explanations.push(explanation.await?);
        }
        Ok(explanations)
    }

    /// What each RightsizingPolicy does with a workload's pods. Pods that fare alike share one explanation.
    pub async fn explain_workload(&self, namespace: &str, workload: &str) -> Result<Vec<Explanation>, SizingError> {
        let running = self.policies.running().borrow().clone();
        let mut explanations = vec![];
        for policy in running.iter().filter(|policy| follows_advice(policy)) {
            let decisions = self.with_survey(policy, |survey, scope| {
                let decisions: BTreeSet<Decision> = survey
                    .pods
                    .in_namespace(namespace)
                    .filter(|(_, pod)| self.context.owners.is_of(namespace, pod, workload))
                    .filter_map(|(key, _)| self.decide(policy, &running, survey, key))
                    .collect();
                match scope {
                    Err(error) if !decisions.is_empty() => BTreeSet::from([Decision::not_running(&error)]),
                    _ => decisions,
                }
            });
            let examples = decisions.await?.into_iter().take(MOST_EXAMPLES);
            explanations.extend(examples.map(|decision| decision.explanation(policy)));
        }
        Ok(explanations)
    }

    /// Returns `None` if the policy does not select the pod.
    fn decide(
        &self,
        policy: &Arc<Policy>,
        running: &[Arc<Policy>],
        survey: &Survey,
        key: &ObjectKey,
    ) -> Option<Decision> {
        let pod = survey.pods.objects.get(key)?;
        let (plan, notes) = match self.claim(policy, running, survey, key, pod)? {
            Claim::LeftTo(prior) => return Some(Decision::keep(format!("it is left to {prior}"))),
            Claim::Own { plan, notes, .. } => (plan, notes),
        };
        Some(match plan {
            Plan::Settled if !notes.is_empty() => Decision::keep(notes.join("; ")),
            Plan::Settled => match &policy.spec {
                Spec::Rightsizing(spec) if !spec.resizes() => {
                    Decision::keep(format!("the mode {} changes no running pod", spec.mode.as_str()))
                }
                _ => Decision::keep("it has its size"),
            },
            Plan::Blocked(blocker) => Decision::keep(blocker),
            Plan::Waiting(wait) => Decision::hold(wait),
            Plan::Act(step) if is_dry_run(policy) => {
                Decision { name: "DryRun", reason: format!("{}: {step}", step.method.as_str()) }
            }
            Plan::Act(step) => match self.delays.lock().get(key) {
                Some(delay) => Decision::hold(delay),
                None => Decision { name: step.method.as_str(), reason: step.to_string() },
            },
        })
    }
}

/// What a policy does with a pod, in the words of `explain`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Decision {
    name: &'static str,
    reason: String,
}

impl Decision {
    fn keep(reason: impl ToString) -> Self {
        Self { name: "Keep", reason: reason.to_string() }
    }

    fn hold(reason: impl ToString) -> Self {
        Self { name: "Hold", reason: reason.to_string() }
    }

    fn not_running(error: &SizingError) -> Self {
        Self::keep(format!("the policy is not running: {error}"))
    }

    fn explanation(self, policy: &Policy) -> Explanation {
        Explanation {
            policy: policy.key.path(),
            policy_kind: policy.key.kind.to_string(),
            decision: self.name.into(),
            reason: self.reason,
            selects: true,
            ..Explanation::default()
        }
    }

    /// The explanation of a policy that does not select the pod.
    fn without_selection(self, policy: &Policy) -> Explanation {
        Explanation { selects: false, ..self.explanation(policy) }
    }
}
