//! Puts the pods of a harmed workload back at its last good size, and makes that known.
//!
//! This needs only the watches of pods and nodes. It goes on without advice, and during a freeze or a halt.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use shipshape_core::{
    object::{ObjectKey, Resource},
    pods::{Blocker, Load, Manner, Node, Plan, Pod, Rollback, Stage, Step},
};
use shipshape_crds::{PolicyKey, Share, Spec, pod_resources::UpdateMode};

use super::{
    Sizer,
    attempts::{Attempts, Delay, DueStep},
    change::PlannedChange,
    survey::Survey,
    trials::{NewHarm, blame},
    troubles::StarvedPod,
};
use crate::{
    cluster::{Cache, Event, EventType},
    policy::Policy,
};

const EVENTS_WITHIN: Duration = Duration::from_secs(3);

/// A pod that does not have its last good size yet.
pub struct Outstanding {
    pub policy: PolicyKey,
    /// It is being changed now, so its policy must leave it alone.
    pub is_changing: bool,
    pub delay: Delay,
    pub starved: Option<StarvedPod>,
}

pub type OutstandingRollbacks = BTreeMap<ObjectKey, Outstanding>;

/// What the rollbacks of one pass are about to take, by node. If two counted on the same room, the kubelet would defer one.
#[derive(Default)]
struct ContestedRoom(HashMap<String, Load>);

impl ContestedRoom {
    /// Returns whether the step still finds its room.
    fn take(&mut self, pod: &Pod, step: &Step, survey: &Survey) -> bool {
        let Some(free) = survey.nodes.free_on(&pod.node).filter(|_| !step.method.removes_pod()) else { return true };
        let taken = self.0.entry(pod.node.clone()).or_default();
        let with_this = *taken + step.wanted.load(pod).less(pod.load);
        let has_room = with_this.fits_in(free);
        if has_room {
            *taken = with_this;
        }
        has_room
    }
}

/// The policy's own safeguards hold, but no tolerance does. A policy that has been paused disturbs no pod.
fn manner(policy: &Policy) -> Manner {
    match &policy.spec {
        Spec::PodResources(spec) if !spec.dry_run => Manner { tolerance: Share::default(), ..Manner::of(spec) },
        Spec::Rightsizing(spec) if spec.removes_pods() => {
            Manner { update_mode: UpdateMode::Auto, ..Manner::in_place() }
        }
        _ => Manner::in_place(),
    }
}

impl Sizer {
    /// How far the policy may go to undo a size. One that has been deleted disturbs no pod.
    pub(super) fn manner_of_going_back(&self, policy: &Policy) -> Manner {
        let is_deleted = self.trials.departed.since(&policy.key).is_some();
        if is_deleted { Manner::in_place() } else { manner(policy) }
    }

    /// `None` unless harm holds the pod's workload at more than the pod has.
    pub(super) fn plan_rollback(&self, policy: &Policy, survey: &Survey, key: &ObjectKey, pod: &Pod) -> Option<Plan> {
        let lowered = pod.lowered.as_deref().filter(|_| pod.is_live())?;
        let workload = ObjectKey { namespace: key.namespace.clone(), name: lowered.workload.as_str().into() };
        let harm = self.trials.records.hold(&workload, &blame(policy), survey.now)?;
        let last_good = harm.floor_for(pod);
        let is_being_applied = lowered.stage == Stage::RolledBack && !pod.runs_at_its_size();
        if !pod.sizes().is_below(&last_good) && !is_being_applied {
            return None;
        }
        let manner = self.manner_of_going_back(policy);
        let rollback = Rollback {
            pod,
            last_good: &last_good,
            is_harmed: self.shows_harm(pod),
            limits: &self.workloads().namespace_limits(&key.namespace, pod),
            manner: &manner,
        };
        let plan = survey.around(key, |surroundings| rollback.plan(surroundings));
        Some(match plan {
            Plan::Act(step) => Plan::Act(Step { reason: harm.cause(), ..step }),
            plan => plan,
        })
    }

    /// Starts every rollback that can start. The pods that show harm go first.
    pub(super) fn roll_back(
        self: &Arc<Self>,
        attempts: &mut Attempts,
        nodes: &Arc<Cache<Node>>,
        running: &[Arc<Policy>],
        survey: &Survey,
    ) -> OutstandingRollbacks {
        attempts.review(&[running, &self.trials.departed.policies()].concat(), survey);
        let mut outstanding = OutstandingRollbacks::new();
        let holds = self.trials.records.holds(survey.now);
        let mut namespaces: Vec<&str> = holds.iter().map(|(workload, _)| workload.namespace.as_str()).collect();
        namespaces.dedup();
        let held: HashSet<&str> = holds.iter().map(|(workload, _)| workload.name.as_str()).collect();
        let may_be_held = |pod: &Pod| pod.lowered.as_ref().is_some_and(|lowered| held.contains(&*lowered.workload));
        let neighbours = namespaces.into_iter().flat_map(|name| survey.pods.in_namespace(name));
        let mut pods: Vec<_> = neighbours.filter(|(_, pod)| may_be_held(pod)).collect();
        pods.sort_by_cached_key(|(_, pod)| !self.shows_harm(pod));
        let mut room = ContestedRoom::default();
        for (key, pod) in pods {
            let Some(policy) = &self.guardian(running, survey, key, pod) else { continue };
            let Some(plan) = self.plan_rollback(policy, survey, key, pod) else { continue };
            let delay = match &plan {
                Plan::Settled => continue,
                Plan::Waiting(wait) => Delay::Waiting(wait.to_string()),
                Plan::Blocked(blocker) => Delay::Failing(blocker.to_string()),
                Plan::Act(step) if !room.take(pod, step, survey) => {
                    Delay::Waiting("another pod on its node goes first".into())
                }
                Plan::Act(step) => {
                    let due = DueStep { policy, key, pod, step };
                    let delay = attempts.try_now(due, survey, || PlannedChange::new(self, nodes, due, survey).start());
                    delay.unwrap_or(Delay::Waiting("it is being changed".into()))
                }
            };
            let is_changing = matches!(plan, Plan::Act(_)) && matches!(delay, Delay::Waiting(_));
            let starved = match (&plan, pod.lowered.as_deref()) {
                (Plan::Blocked(blocker @ (Blocker::Starved { .. } | Blocker::OverQuota)), Some(lowered)) => {
                    Some(StarvedPod {
                        policy: policy.clone(),
                        workload: ObjectKey {
                            namespace: key.namespace.clone(),
                            name: lowered.workload.as_str().into(),
                        },
                        message: format!("pod {key}: {blocker}"),
                        since: lowered.since,
                    })
                }
                _ => None,
            };
            outstanding.insert(key.clone(), Outstanding { policy: policy.key.clone(), is_changing, delay, starved });
        }
        outstanding
    }

    pub(super) async fn announce(&self, new_harms: &[NewHarm]) {
        let announcements = new_harms.iter().map(|NewHarm { key, uid, harm }| async move {
            self.context.metrics.rollbacks.inc();
            let message = harm.to_string();
            tracing::warn!(policy = %harm.blame.policy.path(), "{message}");
            let resource = &Resource::pods();
            let event =
                Event { resource, key, uid, event_type: EventType::Warning, reason: "RolledBack", message: &message };
            if let Err(error) = self.context.api.emit(event, &harm.at.to_string()).await {
                tracing::warn!(%error, "cannot emit an Event for Pod {key}");
            }
        });
        let _ = tokio::time::timeout(EVENTS_WITHIN, futures::future::join_all(announcements)).await;
    }
}
