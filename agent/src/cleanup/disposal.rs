//! Takes one claimed object through its next step: a notice, a finalizer, or the deletion.

use std::sync::Arc;

use futures::FutureExt;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use shipshape_core::{
    cleanup::{Candidate, archive, finalizer},
    object::Object,
};
use shipshape_crds::status;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    cascade::Surveyor,
    ledger::{Affects, Ledger},
    run::Run,
};
use crate::{
    cluster::{ApiError, Event, EventType, Inputs, path},
    executor::{Acted, AddFinalizer, Cascade, Deletion, Lineage, NotDone},
};

const RECREATED: &str = "something keeps recreating it, so its deletions are spaced out";

impl Run {
    /// Succeeds only if the object was deleted, or would have been in a dry run.
    pub(super) async fn dispose(self: Arc<Self>, claimed: Candidate, cancel: CancellationToken) -> Acted {
        if let Some(until) = self.recreation_pause(&claimed) {
            self.ledger.lock().note_failure(&claimed, RECREATED, Affects::ThisObject);
            self.registration.with_index(|index, rule| index.defer(rule, &claimed, until));
            return Err(NotDone::Dropped);
        }
        cancel.run_until_cancelled(self.pacer.wait()).await.ok_or(NotDone::Dropped)?;
        let started = Instant::now();
        let acted = match self.rule().notice().filter(|_| claimed.needs_notice) {
            Some(notice) => match self.give_notice(&claimed, notice).await {
                // The object is back in the queue until its notice has run.
                Ok(()) => return Err(NotDone::Dropped),
                Err(error) => Err(NotDone::Failed(format!("cannot give notice: {error}"))),
            },
            None => self.delete(&claimed, &cancel).await,
        };
        self.note_outcome(&claimed, &acted, started);
        acted
    }

    /// Until when the object must wait, if it keeps coming back after its deletions.
    fn recreation_pause(&self, claimed: &Candidate) -> Option<Timestamp> {
        let until = self.ledger.lock().recreations.pause_until(claimed.birth)?;
        Timestamp::from_second(until).ok().filter(|until| *until > self.now())
    }

    /// Updates the metrics and the ledger, and tells the index whether to try the object again.
    fn note_outcome(&self, claimed: &Candidate, acted: &Acted, started: Instant) {
        let series = &self.worker.series;
        let now = self.now();
        let mut ledger = self.ledger.lock();
        match acted {
            Ok(()) if self.is_dry_run() => {
                series.dry_run.inc();
                ledger.note_dry_run(&self.rule().resource.kind, claimed);
            }
            Ok(()) => {
                series.deleted.inc();
                series.duration.observe(started.elapsed().as_secs_f64());
                self.note_deleted(&mut ledger, claimed, now);
            }
            Err(NotDone::Failed(cause)) => {
                series.failed.inc();
                ledger.note_failure(claimed, cause, Affects::ThisObject);
            }
            Err(NotDone::Held(cause)) => {
                series.held.inc();
                ledger.note_failure(claimed, cause, Affects::ThisObject);
            }
            Err(NotDone::Blocked(cause)) => {
                series.blocked.inc();
                ledger.note_failure(claimed, cause, Affects::EveryObject);
            }
            Err(NotDone::Gone | NotDone::Dropped) => {}
        }
        self.registration.with_index(|index, rule| match acted {
            Ok(()) | Err(NotDone::Gone) => index.finish(rule, claimed),
            Err(_) => index.retry(rule, claimed, now),
        });
    }

    fn note_deleted(&self, ledger: &mut Ledger, deleted: &Candidate, now: Timestamp) {
        ledger.recreations.note_deletion(deleted.birth, now.as_second());
        ledger.note_deleted(&self.rule().resource.kind, deleted);
        let mut totals = self.worker.totals.lock();
        totals.resources_deleted += 1;
        totals.last_gc_run = Some(status::time(now));
    }

    /// Announces the deletion with an Event. The whole notice runs first, even for an object that is already overdue.
    async fn give_notice(&self, claimed: &Candidate, notice: SignedDuration) -> Result<(), ApiError> {
        let policy = &self.policy().key;
        let earliest = claimed.due.max(self.now() + notice);
        let at = self.permits().first_open(earliest).unwrap_or(earliest);
        let message = format!("{policy} will delete this at {at:.0}. To keep it, label it shipshape.dev/keep=true.");
        let event = || Event {
            resource: &self.rule().resource,
            key: &claimed.key,
            uid: &claimed.uid,
            event_type: EventType::Warning,
            reason: "DeletionScheduled",
            message: &message,
        };
        let api = &self.context().api;
        let now = self.now();
        let mut given = api.emit(event(), &format!("{policy} {} {}", claimed.due, claimed.resource_version)).await?;
        // An Event on this very version counts only if an earlier run gave it. If this run did, then something has
        // since made that notice void.
        if (self.started..now).contains(&given) {
            given = api.emit(event(), &format!("{policy} {now}")).await?;
        }
        self.registration.with_index(|index, rule| index.noticed(rule, claimed, given + notice));
        Ok(())
    }

    /// Deletes the object, or adds the policy's finalizer if the object has yet to get it.
    async fn delete(&self, claimed: &Candidate, cancel: &CancellationToken) -> Acted {
        let rule = self.rule();
        let inputs = cancel.run_until_cancelled(self.prove_inputs(claimed)).await.ok_or(NotDone::Dropped)??;
        let mut lineage = self.lineage(claimed)?;
        let mut judged = self.confirm(claimed)?;
        let lacks_body = rule.needs_body() && judged.body.is_none();
        let finalizer_patch = if lacks_body || rule.reads_body() {
            let object = self.due_body(&mut judged).await?;
            // Reading the body may have taken a request.
            lineage = self.lineage(claimed)?;
            self.finalizer_patch(&object)
        } else {
            None
        };

        let survey = || self.survey(claimed).boxed();
        let labels = self.registration.with_index(|index, _| index.labels(&judged.key));
        let deletion = Deletion {
            policy: self.policy(),
            rule,
            judged: &judged,
            labels: &labels,
            is_confirmed: &|| self.confirm(claimed).is_ok(),
            is_due: &|fresh: &Object| self.finalizer_patch(fresh).is_none() && self.is_due(fresh),
            inputs: &inputs,
            lineage,
            trace_lineage: &|| self.lineage(claimed),
            survey: &survey,
        };
        let Some(patch) = finalizer_patch else { return self.executor().delete(&deletion, cancel).await };

        // An object that is going to be held does not get the finalizer.
        cancel.run_until_cancelled(survey()).await.ok_or(NotDone::Dropped)??;
        let recorded = self.worker.cleanup.finalizers_recorded(&rule.resource);
        cancel.run_until_cancelled(recorded).await.ok_or(NotDone::Dropped)?;
        cancel.run_until_cancelled(self.permits().resumed()).await.ok_or(NotDone::Dropped)?;
        self.executor().execute(&AddFinalizer { deletion: &deletion, patch: &patch }, cancel).await?;
        // The object is not deleted yet. That follows once the watch has shown its finalizer.
        Err(NotDone::Dropped)
    }

    /// Returns the watches on which the deletion rests, once they have proved to be current.
    async fn prove_inputs(&self, claimed: &Candidate) -> Result<Arc<Inputs>, NotDone> {
        let mut recent_inputs = self.proof_turn.lock().await;
        self.confirm(claimed)?;
        self.dependents.refresh(self.rule()).await;
        if let Some(referrers) = self.registration.referrers() {
            referrers.refresh().await;
        }
        // Keeping an object takes no proof, so one that is held back for good costs no requests.
        self.lineage(claimed)?;
        let inputs = recent_inputs.get(|| self.inputs());
        let proof = inputs.prove().await;
        // If one of the index's own watches has failed, the status says so, and the object need not count as a failure.
        self.confirm(claimed)?;
        proof.map_err(|error| NotDone::Blocked(error.to_string()))?;
        Ok(inputs)
    }

    /// Returns the object as the watch now has it, if it is still to be deleted.
    fn confirm(&self, claimed: &Candidate) -> Result<Candidate, NotDone> {
        let is_synced = self.registration.is_synced();
        match self.registration.with_index(|index, rule| index.confirm(rule, claimed, self.now())) {
            Some(current) if is_synced && !current.needs_notice && self.may_delete(&current) => Ok(current),
            _ => Err(NotDone::Dropped),
        }
    }

    fn surveyor(&self) -> Surveyor<'_> {
        self.worker.cleanup.surveyor(self.rule(), &self.dependents)
    }

    /// Finds what would go with the object, unless a hold keeps that.
    async fn survey(&self, claimed: &Candidate) -> Result<Cascade, NotDone> {
        let cascade = self.surveyor().survey(&claimed.key, &claimed.uid).await?;
        if self.may_delete_contents(claimed, &cascade).await { Ok(cascade) } else { Err(NotDone::Dropped) }
    }

    fn lineage(&self, owner: &Candidate) -> Result<Lineage, NotDone> {
        Ok(self.surveyor().lineage(&owner.uid)?)
    }

    fn is_due(&self, object: &Object) -> bool {
        self.judge(object).is_due(self.now())
    }

    /// The patch that adds the policy's finalizer, if the object has yet to get it.
    fn finalizer_patch(&self, object: &Object) -> Option<Value> {
        finalizer::patch(object, self.rule().finalizer()?)
    }

    /// Returns the whole object, if that too is judged to be due.
    async fn due_body(&self, candidate: &mut Candidate) -> Result<Object, NotDone> {
        let mut object = self.body(candidate).await?;
        // The index's copy lacks managedFields, which the policy may read.
        if !self.is_due(&object) && candidate.body.is_some() {
            candidate.body = None;
            object = self.body(candidate).await?;
        }
        if self.is_due(&object) { Ok(object) } else { Err(NotDone::Dropped) }
    }

    /// Returns the index's copy of the whole object. With no such copy, it reads one and updates `candidate` to match.
    async fn body(&self, candidate: &mut Candidate) -> Result<Object, NotDone> {
        if let Some(object) = candidate.body.as_deref().and_then(|body| Object::parse(body.as_bytes()).ok()) {
            return Ok(object);
        }
        let resource = &self.rule().resource;
        let found = self.context().api.get(&path(resource, &candidate.key.namespace, &candidate.key.name)).await;
        let found = found.map_err(|error| self.executor().refused(error))?;
        let object = found.filter(|object| *object.uid() == *candidate.uid).ok_or(NotDone::Gone)?;
        candidate.resource_version = object.resource_version().into();
        candidate.body = Some(archive::manifest(resource, &object).into());
        Ok(object)
    }
}
