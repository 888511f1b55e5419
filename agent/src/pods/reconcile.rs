//! One pass over every policy's pods. It starts the changes that can start, and reports on each policy.
//!
//! A pass over 100,000 pods would hold the agent's thread for too long, so it works in slices of a few milliseconds. Each
//! slice has a survey of its own, and the raises that new advice calls for start between two slices.

mod one_policy;
mod raises;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use raises::Raises;
use shipshape_core::{
    object::ObjectKey,
    pods::{Node, Pod, Wait},
    reach::Scope,
};
use shipshape_crds::{PolicyKey, Spec, status::Phase};
use tokio::time::Instant;

use super::{
    Sizer,
    attempts::{Attempts, Delay, DueStep},
    autoscalers::Adjustments,
    change::PlannedChange,
    error::NotReady,
    rollbacks::OutstandingRollbacks,
    status::PolicyStatus,
    survey::Survey,
    tally::{PodTally, Shortage},
    trials::{NewHarm, Review},
};
use crate::{
    cluster::{Cache, Cursor, drain_slice},
    executor::Absent,
    policy::{Policy, Report},
};

const FORGET_RECORDS_EVERY: Duration = Duration::from_secs(3600);

pub struct Reconciler {
    sizer: Arc<Sizer>,
    nodes: Arc<Cache<Node>>,
    attempts: Attempts,
    /// These are apart, so that no rollback queues behind a change that waits for a permit.
    rollbacks: Attempts,
    adjustments: Adjustments,
    raises: Raises,
    records_forgotten: Instant,
    /// In the last pass, some pod could not be resized in place.
    pub wants_disruption: bool,
    /// How long the slices of the last pass have held the thread.
    pub busy: Duration,
    statuses: HashMap<PolicyKey, PolicyStatus>,
    /// As of the last pass that had advice, so that an alert outlasts an outage of the hub.
    shortages: HashMap<PolicyKey, Shortage>,
    /// The UIDs of the pods whose sizing at admission is on record.
    recorded_admissions: HashSet<String>,
}

/// What all policies in one pass go by.
struct PassInputs<'a> {
    policies: &'a [Arc<Policy>],
    absent: &'a Absent,
    rollbacks: &'a OutstandingRollbacks,
}

/// What a pass has found so far. It takes the place of the last one's findings only if the pass gets to its end.
#[derive(Default)]
struct PassOutcome {
    /// Some pod does not have its size, or something else is left for the next pass.
    is_unsettled: bool,
    wants_disruption: bool,
    delays: HashMap<ObjectKey, String>,
    recorded_admissions: HashSet<String>,
    unrecorded_admissions: Vec<Admission>,
}

/// A pod that the webhook has sized.
struct Admission {
    policy: Arc<Policy>,
    key: ObjectKey,
    pod: Pod,
}

impl Reconciler {
    pub fn new(sizer: Arc<Sizer>) -> Self {
        let nodes = sizer.watch_nodes();
        Self {
            adjustments: Adjustments::new(sizer.clone(), nodes.clone()),
            nodes,
            sizer,
            attempts: Attempts::default(),
            rollbacks: Attempts::default(),
            raises: Raises::default(),
            records_forgotten: Instant::now(),
            wants_disruption: false,
            busy: Duration::ZERO,
            statuses: HashMap::new(),
            shortages: HashMap::new(),
            recorded_admissions: HashSet::new(),
        }
    }

    /// Returns when a change or a pause has ended.
    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.attempts.changed() => {}
            () = self.rollbacks.changed() => {}
        }
    }

    /// Returns whether there is nothing to do until something changes.
    pub async fn pass(&mut self, policies: &[Arc<Policy>], absent: &Absent) -> bool {
        self.busy = Duration::ZERO;
        let sizer = self.sizer.clone();
        let records = &sizer.trials.records;
        records.load(&sizer.context).await;
        sizer.lift_stops(policies);
        let mut new_harms = vec![];
        let is_review_final = self.review_trials(policies, &mut new_harms).await.unwrap_or(false);
        // Harm is stored before it is undone, since undoing it wipes out the evidence.
        records.save(&sizer.context).await;
        let outcome = self.reconcile_all(policies, absent).await;
        if let Err(NotReady::Failed(error)) = &outcome {
            for policy in policies {
                sizer.policies.report(policy, Report::plain(Phase::Error, error));
            }
        }
        sizer.announce(&new_harms).await;
        records.save(&sizer.context).await;
        let Ok(outcome) = outcome else { return false };

        self.wants_disruption = outcome.wants_disruption;
        self.recorded_admissions = outcome.recorded_admissions;
        *sizer.delays.lock() = outcome.delays;
        for Admission { policy, key, pod } in outcome.unrecorded_admissions {
            let workload = sizer.context.owners.workload(&key.namespace, &pod);
            if sizer.executor.note_admitted(&policy, &key, &pod, workload.as_deref()).await.is_ok() {
                self.recorded_admissions.insert(pod.uid);
            }
        }
        !outcome.is_unsettled && records.is_stored() && is_review_final
    }

    /// One slice of a pass.
    fn with_survey<T>(&mut self, work: impl FnOnce(&mut Self, &Survey) -> T) -> Result<T, NotReady> {
        let began = Instant::now();
        let sizer = self.sizer.clone();
        let survey = sizer.survey(&self.nodes)?;
        let output = work(self, &survey);
        self.busy += began.elapsed();
        Ok(output)
    }

    /// Calls `slice` until it returns true. It fails if a watch does meanwhile.
    async fn in_slices(
        &mut self,
        policies: &[Arc<Policy>],
        mut slice: impl FnMut(&mut Self, &Survey) -> bool,
    ) -> Result<(), NotReady> {
        while !self.with_survey(&mut slice)? {
            self.start_raises(policies).await;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn for_each_pod(
        &mut self,
        policies: &[Arc<Policy>],
        scope: &Scope,
        mut visit: impl FnMut(&mut Self, &Survey, &ObjectKey, &Pod),
    ) -> Result<(), NotReady> {
        let mut cursor = Cursor::over(scope);
        self.in_slices(policies, |this, survey| cursor.advance(&survey.pods, |key, pod| visit(this, survey, key, pod)))
            .await
    }

    async fn for_each<T>(
        &mut self,
        policies: &[Arc<Policy>],
        items: Vec<T>,
        mut visit: impl FnMut(&mut Self, &Survey, T),
    ) -> Result<(), NotReady> {
        if items.is_empty() {
            return Ok(());
        }
        let mut items = items.into_iter();
        self.in_slices(policies, |this, survey| drain_slice(&mut items, |item| visit(this, survey, item))).await
    }

    /// Returns whether only a change to the cluster could alter what it has found.
    async fn review_trials(
        &mut self,
        policies: &[Arc<Policy>],
        new_harms: &mut Vec<NewHarm>,
    ) -> Result<bool, NotReady> {
        let sizer = self.sizer.clone();
        let mut review = self.with_survey(|_, survey| Review::begin(&sizer, policies, survey))?;
        self.for_each_pod(policies, &Scope::Everywhere, |_, survey, key, pod| {
            new_harms.extend(review.add(survey, key, pod));
        })
        .await?;
        Ok(review.finish())
    }

    /// Starts the rollbacks, and then gives pods the requests back that an autoscaler would misread.
    async fn go_back(&mut self, policies: &[Arc<Policy>]) -> Result<OutstandingRollbacks, NotReady> {
        let sizer = self.sizer.clone();
        let mut outstanding =
            self.with_survey(|this, survey| sizer.roll_back(&mut this.rollbacks, &this.nodes, policies, survey))?;
        if sizer.may_have_to_give_back(policies) {
            self.for_each_pod(policies, &Scope::Everywhere, |this, survey, key, pod| {
                // A pod's rollback goes first.
                if !outstanding.contains_key(key)
                    && let Some(way_back) =
                        sizer.give_back(&mut this.rollbacks, &this.nodes, policies, survey, key, pod)
                {
                    outstanding.insert(key.clone(), way_back);
                }
            })
            .await?;
        }
        Ok(outstanding)
    }

    async fn reconcile_all(&mut self, policies: &[Arc<Policy>], absent: &Absent) -> Result<PassOutcome, NotReady> {
        let rollbacks = self.go_back(policies).await?;
        let inputs = PassInputs { policies, absent, rollbacks: &rollbacks };
        self.with_survey(|this, survey| this.attempts.review(policies, survey))?;
        self.adjustments.review(policies);
        self.statuses.retain(|key, _| policies.iter().any(|policy| policy.key == *key));

        let mut outcome = PassOutcome { is_unsettled: !rollbacks.is_empty(), ..PassOutcome::default() };
        for policy in policies {
            if let Some(scope) = self.scope_if_ready(policy, &inputs) {
                self.reconcile(policy, &scope, &inputs, &mut outcome).await?;
                tokio::task::yield_now().await;
            }
        }
        self.shortages.retain(|key, _| policies.iter().any(|policy| policy.key == *key));
        let lacking_room = self.shortages.values().flat_map(|shortage| shortage.lacking_room.iter().cloned());
        self.sizer.starvation.update(lacking_room.collect(), self.sizer.context.api.now());
        if self.sizer.trials.records.is_loaded() {
            let of_advice = self.shortages.values().flat_map(|shortage| &shortage.starved);
            let of_rollbacks = rollbacks.values().flat_map(|rollback| &rollback.starved);
            self.sizer.publish_troubles(policies, of_advice.chain(of_rollbacks).cloned().collect());
        }
        if self.records_forgotten.elapsed() > FORGET_RECORDS_EVERY {
            self.records_forgotten = Instant::now();
            self.sizer.forget_old_records().await;
        }
        Ok(outcome)
    }

    /// A tally with only the policy's rollbacks.
    fn tally_rollbacks(&self, policy: &Policy, inputs: &PassInputs) -> PodTally {
        let holds = self.sizer.trials.records.holds(self.sizer.context.api.now()).into_iter().map(|(_, harm)| harm);
        let mut tally = PodTally::default();
        tally.add_rollbacks(policy, holds, inputs.rollbacks);
        tally
    }

    /// Returns the policy's scope if the policy can run. Otherwise it reports why not, unless it is only too soon.
    fn scope_if_ready(&self, policy: &Policy, inputs: &PassInputs) -> Option<Scope> {
        let advice = &self.sizer.context.advice;
        let needs_advice = matches!(&policy.spec, Spec::Rightsizing(spec) if spec.sizes_new_pods());
        let report = match self.sizer.scope(policy) {
            Err(NotReady::TooSoon) => return None,
            Err(NotReady::Failed(error)) => Report::plain(Phase::Error, error),
            Ok(_) if needs_advice && advice.is_stale() => {
                self.tally_rollbacks(policy, inputs).over(policy, Report::plain(Phase::Pending, Wait::StaleAdvice))
            }
            Ok(_) if needs_advice && !advice.is_loaded() => return None,
            Ok(scope) => return Some(scope),
        };
        self.sizer.policies.report(policy, report);
        None
    }

    fn try_step(&mut self, due: DueStep, survey: &Survey) -> Option<Delay> {
        self.attempts.try_now(due, survey, || PlannedChange::new(&self.sizer, &self.nodes, due, survey).start())
    }
}
