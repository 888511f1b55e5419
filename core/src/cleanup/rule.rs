//! How one policy comes to its verdict on one object.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use shipshape_crds::gc::GcSpec;

use super::{
    Keep, KeepReason, NamespaceFacts, Protections, Verdict, conditions, context::Context, disuse, finalizer,
    metadata::Metadata, references, retain, ttl,
};
use crate::{
    object::{Object, Resource},
    reach::Scope,
};

/// Names a rule within an [`super::Index`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuleId(pub u32);

/// A clean-up policy, bound to the kind and the scope that it has in this cluster.
#[derive(Clone, Debug)]
pub struct Rule {
    pub spec: Arc<GcSpec>,
    pub resource: Resource,
    pub scope: Scope,
    pub protections: Arc<Protections>,
}

impl Rule {
    /// The whole verdict. `namespace` is `None` if the object has none, or if it has not been seen.
    ///
    /// Only an [`super::Index`] knows of other objects and of the past. Here, what depends on them keeps the object.
    pub fn judge(&self, object: &Object, namespace: Option<&NamespaceFacts>, now: Timestamp) -> Verdict {
        let verdict = self.in_namespace(&self.judge_alone(object, now), namespace);
        let Some(mut context) = Context::of(&self.spec, object) else { return verdict };
        context.refresh(&self.spec, &verdict, references::Use::Unknown, now);
        context.complete(&self.spec, verdict)
    }

    /// The part of the verdict that depends on the object alone.
    pub(super) fn judge_alone(&self, object: &Object, now: Timestamp) -> Verdict {
        self.deadline(object, now).map_or_else(Verdict::Keep, |at| Verdict::Due { at })
    }

    /// Whether the object is in scope and passes the selectors, apart from the one on its namespace.
    fn selects(&self, object: &Object) -> bool {
        let target = &self.spec.target_resource;
        self.scope.contains(object.namespace())
            && target.label_selector.selects(|key| object.label(key))
            && target.field_selector.selects(&object.0)
    }

    fn deadline(&self, object: &Object, now: Timestamp) -> Result<Timestamp, KeepReason> {
        if !self.selects(object) {
            return Err(KeepReason::NotSelected);
        }
        if object.is_terminating() {
            let since = Metadata::of(object).deletion_timestamp();
            return Err(KeepReason::Terminating { since: since.unwrap_or(now) });
        }
        self.protections.check_object(&self.resource, object)?;
        conditions::check(&self.spec.conditions, &self.resource, object)?;
        if self.spec.conditions.unreferenced
            && let Some(reason) = references::implicit_use(object)
        {
            return Err(KeepReason::ConditionUnmet(reason.into()));
        }
        let disused_from = disuse::holds_from(&self.spec.conditions, &self.protections, object)?;
        let expiry = ttl::expiry(&self.spec.ttl, object)?.max(disused_from);
        let earliest = Keep::of(object).delay(expiry).ok_or(KeepReason::Marked)?;
        let at = conditions::first_true(self.spec.conditions.expression.as_ref(), object, earliest, now)?;
        if let Some(retain) = &self.spec.retain {
            // An object whose group cannot be read is kept.
            retain::group_of(retain, object)?;
        }
        match self.finalizer() {
            Some(name) if at <= now && finalizer::is_awaited(object, name) => Err(KeepReason::AwaitingFinalizer),
            _ => Ok(at),
        }
    }

    /// Adds the part that depends on the namespace, which can change while the object does not.
    pub(super) fn in_namespace(&self, alone: &Verdict, namespace: Option<&NamespaceFacts>) -> Verdict {
        if let Some(selector) = &self.spec.target_resource.namespace_selector
            && !namespace.is_some_and(|namespace| namespace.is_selected_by(selector))
        {
            return Verdict::Keep(KeepReason::NotSelected);
        }
        match (alone, namespace) {
            (Verdict::Due { .. }, None) if self.resource.namespaced => Verdict::Keep(KeepReason::NamespaceUnknown),
            (Verdict::Due { at }, Some(namespace)) => {
                namespace.keep.delay(*at).map_or(Verdict::Keep(KeepReason::NamespaceMarked), |at| Verdict::Due { at })
            }
            (verdict, _) => verdict.clone(),
        }
    }

    /// Why a due object goes, for its record.
    pub fn reason(&self) -> String {
        let mut parts: Vec<String> = self.spec.conditions.flags().map(String::from).collect();
        if let Some(retain) = &self.spec.retain {
            parts.push(format!("not among the newest {} of its group", retain.newest));
        }
        parts.extend(ttl::describe(&self.spec.ttl));
        parts.join("; ")
    }

    /// The finalizer to add. A dry run adds none.
    pub fn finalizer(&self) -> Option<&str> {
        if self.spec.behavior.dry_run { None } else { self.spec.behavior.finalizer.as_deref() }
    }

    /// How long before its deletion an object gets an Event. A dry run gives none.
    pub fn notice(&self) -> Option<SignedDuration> {
        if self.spec.behavior.dry_run {
            return None;
        }
        let seconds = self.spec.behavior.notice_seconds.filter(|seconds| *seconds > 0)?;
        Some(SignedDuration::from_secs(seconds.into()))
    }

    pub fn archives(&self) -> bool {
        !self.spec.behavior.dry_run && self.would_archive(&self.resource)
    }

    /// Whether objects of this kind are archived, or would be if this were no dry run.
    pub fn would_archive(&self, kind: &Resource) -> bool {
        self.spec.behavior.archive != Some(false) && self.protections.may_archive(kind)
    }

    /// Whether a deletion needs the whole object, and not just its name and version.
    pub fn needs_body(&self) -> bool {
        self.archives() || self.reads_body()
    }

    /// Whether a deletion must look into the object again. An expression that uses the time may no longer hold, and the
    /// object may lack its finalizer. An archive only copies the text.
    pub fn reads_body(&self) -> bool {
        let is_timed = self.spec.conditions.expression.as_ref().is_some_and(|expression| expression.uses_now());
        is_timed || self.finalizer().is_some()
    }
}

#[cfg(test)]
pub(super) mod tests;
