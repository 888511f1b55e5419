//! The controller's loop, which decides when the next pass begins.

use std::{convert::Infallible, sync::Arc, time::Duration};

use shipshape_core::calendar::Closure;
use tokio::{sync::watch, time::Instant};

use super::{Sizer, reach, reconcile::Reconciler};
use crate::{advice_cache::AdviceByWorkload, executor::Absent, policy::Policy, throttling_cache::ThrottlingByPod};

/// Changes to pods that come this close together share one pass.
const COALESCE: Duration = Duration::from_millis(200);
/// While some pod does not have its size, or follows advice, there is a pass this often for the sake of deadlines.
const RECHECK: Duration = Duration::from_secs(5);
/// A large cluster never stops changing, so a pass is followed by a rest this many times as long, up to [`RECHECK`].
const REST_PER_PASS: u32 = 3;
/// The API server's version is read again after this time, because a cluster may be upgraded under a running agent.
const VERSION_LIFETIME: Duration = Duration::from_secs(300);
/// The hub answers a sample that calls for a raise within this time.
const RAISE_COMES_WITHIN: Duration = Duration::from_secs(3);

/// All that can call for a pass.
struct Triggers {
    running: watch::Receiver<Vec<Arc<Policy>>>,
    objects: watch::Receiver<()>,
    absent_pods: watch::Receiver<Absent>,
    advice: watch::Receiver<Option<AdviceByWorkload>>,
    closures: watch::Receiver<Option<Closure>>,
    throttling: watch::Receiver<ThrottlingByPod>,
}

impl Triggers {
    /// Returns when the next pass is due, and starts raises until then.
    async fn wait(&mut self, reconciler: &mut Reconciler, policies: &[Arc<Policy>], must_recheck: bool) {
        let rested = Instant::now() + (REST_PER_PASS * reconciler.busy).min(RECHECK);
        let mut next_pass = must_recheck.then(|| Instant::now() + RECHECK);
        let mut have_objects_changed = false;
        loop {
            let mut pause = Duration::ZERO;
            tokio::select! {
                _ = self.running.changed() => return,
                () = tokio::time::sleep_until(next_pass.unwrap_or(rested)), if next_pass.is_some() => return,
                _ = self.objects.changed(), if !have_objects_changed => {
                    have_objects_changed = true;
                    pause = COALESCE;
                }
                _ = self.absent_pods.changed() => {}
                _ = self.advice.changed() => {}
                _ = self.closures.changed() => {}
                _ = self.throttling.changed() => {}
                () = reconciler.changed() => {}
            }
            let wanted = (Instant::now() + pause).max(rested);
            next_pass = Some(next_pass.map_or(wanted, |earlier| earlier.min(wanted)));
            reconciler.start_raises(policies).await;
        }
    }
}

impl Sizer {
    pub async fn run(self: &Arc<Self>) -> Infallible {
        tokio::select! {
            never = self.make_passes() => never,
            never = self.prepare_for_raises() => never,
        }
    }

    /// A watch takes a second to prove that it is current. This lets it do so while the hub works out the raise.
    async fn prepare_for_raises(&self) -> Infallible {
        loop {
            self.context.advice.raise_expected().await;
            let running = self.policies.running().borrow().clone();
            // All such policies rest on the same watches.
            if let Some(policy) = running.iter().find(|policy| reach::resizes_by_advice(policy)) {
                self.context.resize_inputs(policy).warm_for(RAISE_COMES_WITHIN);
            }
        }
    }

    /// With no policy that sizes pods, nothing is watched for harm, and nothing is in trouble.
    async fn rest(&self) {
        self.context.throttling.closely_watched.send_if_modified(|watched| !std::mem::take(watched).is_empty());
        if self.policies.is_whole() {
            self.lift_stops(&[]);
            self.publish_troubles(&[], vec![]);
            self.trials.records.save(&self.context).await;
        }
    }

    async fn make_passes(self: &Arc<Self>) -> Infallible {
        let mut triggers = Triggers {
            running: self.policies.running(),
            objects: self.changed.subscribe(),
            absent_pods: self.executor.absent_pods(),
            advice: self.context.advice.subscribe(),
            closures: self.executor.permits().closures(),
            throttling: self.context.throttling.measurements.subscribe(),
        };
        let mut reconciler = None;
        let mut policies = vec![];
        loop {
            let before = std::mem::replace(&mut policies, triggers.running.borrow_and_update().clone());
            policies.retain(|policy| reach::sizes_pods(policy));
            self.trials.departed.note(&before, &policies, self.context.api.now());
            let has_departed = !self.trials.departed.is_empty();
            if policies.is_empty() && !has_departed {
                reconciler = None;
                self.rest().await;
                // The set may become known without any change to the policies that run.
                let _ = tokio::time::timeout(RECHECK, triggers.running.changed()).await;
                continue;
            }
            let reconciler = reconciler.get_or_insert_with(|| Reconciler::new(self.clone()));
            // An upgrade matters only if it may spare some pod a disruption.
            self.learn_version(if reconciler.wants_disruption { VERSION_LIFETIME } else { Duration::MAX }).await;
            triggers.objects.mark_unchanged();
            triggers.advice.mark_unchanged();
            let follows_advice = policies.iter().any(|policy| reach::follows_advice(policy));
            // A lookup that hangs must not hold a rollback up. The pods that it is for wait for the next pass.
            let unreviewed: Vec<&Policy> = policies.iter().map(Arc::as_ref).collect();
            let owners = tokio::time::timeout(RECHECK, self.learn_owners());
            let rights = tokio::time::timeout(RECHECK, self.learn_rights(&unreviewed));
            let (_, reviewed) = tokio::join!(owners, rights);
            let lacks_rights = reviewed.unwrap_or(true);
            let absent = triggers.absent_pods.borrow_and_update().clone();
            let is_settled = reconciler.pass(&policies, &absent).await;
            let must_recheck = !is_settled || follows_advice || has_departed || lacks_rights;
            triggers.wait(reconciler, &policies, must_recheck).await;
        }
    }
}
