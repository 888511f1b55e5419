//! Brings one object back, or finds out what has its name.

use jiff::Timestamp;
use shipshape_core::{
    object::{Object, Resource},
    restore::{
        self, GroupKind, Options, Revived,
        existing::{self, Namesake},
        finished, injection, service, token, workloads,
    },
};

use super::{
    claim,
    cluster::Cluster,
    outcome::{Failure, Fate, Outcome},
    status,
};
use crate::{
    cluster::{ApiError, path},
    executor::actions::write::Verb,
};

/// When a restore created an object's namespace.
#[derive(Clone, Copy)]
pub enum NamespaceRestored {
    InThisRun,
    At(Timestamp),
    Never,
}

pub struct Creation<'a> {
    pub cluster: &'a Cluster<'a>,
    pub archived: &'a Object,
    pub options: Options,
    pub namespace_restored: NamespaceRestored,
    /// The kind and name of an owner with which the object is left out.
    pub left_out_with: Option<&'a str>,
}

impl Creation<'_> {
    pub async fn run(&self) -> Result<Outcome, Failure> {
        let Self { cluster, archived, .. } = *self;
        let resource = cluster.resource_of(archived).await?;
        let own_path = path(&resource, archived.namespace(), archived.name());
        if self.must_look_first()
            && let Some(live) = cluster.get("look for it", &own_path).await?
        {
            return self.meet(&own_path, live).await;
        }
        if let Some(owner) = self.left_out_with {
            let note = format!("it belongs to {owner}, which is left out; to create both, restore with --run-again");
            return Ok(Outcome::new(Fate::LeftOut, note));
        }
        // A creation drops such a status, and the operator would be at work before it could be put back.
        let would_run_again = self.has_completed() && cluster.has_status_subresource(&resource).await?;
        if would_run_again && !self.options.run_again {
            let note =
                "it had finished, and would run again if it were created; to allow that, restore with --run-again";
            return Ok(Outcome::new(Fate::LeftOut, note));
        }
        let mut revived = self.prepare().await?;
        if would_run_again {
            revived.notes.push("it runs again".into());
        }
        match self.create(&path(&resource, archived.namespace(), ""), &mut revived).await {
            Ok(live) => {
                tracing::info!("restored {} {}", resource.kind, archived.key());
                self.complete(&own_path, live, Outcome { fate: Fate::Restored, notes: revived.notes }).await
            }
            // A controller may have been quicker, or the request may have taken effect with no answer.
            Err(failure) => match cluster.get("look for it", &own_path).await {
                Ok(Some(live)) => self.meet(&own_path, live).await,
                Ok(None) | Err(_) => Err(failure),
            },
        }
    }

    /// In a namespace that has just been created, nearly every name is free, and a refusal tells of the others. That is too
    /// late for an object that may be left out, or whose preparation does more than to build its manifest. A Service that
    /// exists would be refused for its address, and not for its name.
    fn must_look_first(&self) -> bool {
        !matches!(self.namespace_restored, NamespaceRestored::InThisRun)
            || self.left_out_with.is_some()
            || self.has_completed()
            || [GroupKind::SERVICE, GroupKind::CLAIM].contains(&GroupKind::of(self.archived))
            || token::account_name(self.archived).is_some()
    }

    fn has_completed(&self) -> bool {
        finished::has_completed(self.archived, self.cluster.api.now())
    }

    async fn prepare(&self) -> Result<Revived, Failure> {
        let Self { cluster, archived, options, .. } = *self;
        let mut revived = restore::revive(archived, options);
        let owners = cluster.owners(archived).await?.references;
        if !owners.is_empty() {
            revived.manifest["metadata"]["ownerReferences"] = owners.into();
        }
        if GroupKind::of(archived) == GroupKind::CLAIM {
            claim::reserve(cluster, archived, &mut revived).await?;
        }
        if let Some(name) = token::account_name(archived) {
            let accounts = Resource::new("v1", "ServiceAccount", "serviceaccounts", true);
            let found = cluster.get("look for its ServiceAccount", &path(&accounts, archived.namespace(), name)).await;
            let account = match found {
                Ok(None) => return Err(Failure::NoAccount(name.into())),
                Err(failure) if failure.is_missing_right() => None,
                found => found?,
            };
            token::fit_to_account(&mut revived, archived, account.as_ref());
        }
        Ok(revived)
    }

    /// The API server may name only one of the values that stand in the way. Each round removes one, so the rounds end.
    async fn create(&self, collection: &str, revived: &mut Revived) -> Result<Object, Failure> {
        loop {
            let created = self.cluster.write("create it", Verb::Create, collection, &revived.manifest).await;
            let causes = created.as_ref().err().and_then(Failure::api_error).map(ApiError::causes).unwrap_or_default();
            let has_given_up = causes.iter().any(|cause| match GroupKind::of(self.archived) {
                GroupKind::SERVICE => service::give_up(revived, &cause.field, &cause.message),
                GroupKind::POD => injection::give_up(revived, &cause.reason, &cause.field, &cause.message),
                _ => false,
            });
            if !has_given_up {
                return created;
            }
        }
    }

    async fn meet(&self, own_path: &str, mut live: Object) -> Result<Outcome, Failure> {
        let Self { cluster, archived, .. } = *self;
        let is_namespace_new = match self.namespace_restored {
            NamespaceRestored::InThisRun => true,
            NamespaceRestored::At(created) => existing::came_with_namespace(&live, created),
            NamespaceRestored::Never => false,
        };
        match Namesake::of(&live, archived, is_namespace_new) {
            Namesake::Terminating => Err(Failure::Terminating),
            Namesake::Foreign => Ok(Outcome::new(Fate::Exists, existing::describe_foreign(&live, archived))),
            Namesake::Restored => {
                let mut outcome = Outcome { fate: Fate::AlreadyRestored, notes: vec![] };
                if live.uid() == archived.uid() {
                    if let Some(owner) = cluster.terminating_owner(&live).await? {
                        return Err(Failure::OwnerTerminating(owner));
                    }
                    outcome.notes.push(existing::describe_survivor(archived).into());
                } else if self.options.run_again && workloads::start(archived, &live).is_some() {
                    cluster.amend("start it", own_path, &mut live, &|live| workloads::start(archived, live)).await?;
                    outcome.notes.push("it runs again".into());
                } else if self.options.run_again && finished::has_old_result(archived, &live) {
                    cluster.note_successor(archived.uid(), &live);
                    return Err(Failure::RestoredAsFinished);
                } else if self.options.run_again && finished::has_finished(GroupKind::of(archived), &live) {
                    let note = "it has run since it was restored; to run it once more, delete it and restore it again";
                    outcome.notes.push(note.into());
                }
                self.complete(own_path, live, outcome).await
            }
            Namesake::Remade => {
                cluster.note_successor(archived.uid(), &live);
                if GroupKind::of(archived) == GroupKind::SERVICE_ACCOUNT {
                    let additions = |live: &Object| existing::account_additions(live, archived);
                    cluster.amend("put back what had been added to it", own_path, &mut live, &additions).await?;
                }
                let has_other_data = existing::has_other_data(&live, archived);
                let note = has_other_data.then(|| "a controller has made it again, with other data".to_owned());
                Ok(Outcome { fate: Fate::Remade, notes: note.into_iter().collect() })
            }
        }
    }

    /// Does what must follow the creation at once. An earlier run may have done it already.
    async fn complete(&self, own_path: &str, mut live: Object, mut outcome: Outcome) -> Result<Outcome, Failure> {
        let Self { cluster, archived, .. } = *self;
        cluster.note_successor(archived.uid(), &live);
        if GroupKind::of(archived) == GroupKind::CLAIM {
            let note = claim::rebind(cluster, archived, &live).await?;
            let new_note = note.filter(|note| !outcome.notes.contains(note));
            outcome.notes.extend(new_note);
        }
        outcome.notes.extend(status::put_progress_back(cluster, own_path, archived, &mut live).await?);
        outcome.notes.extend(status::put_scaled_to_zero_back(cluster, own_path, archived, &mut live).await);
        // A new object has only the defaults of its status. Later, any status is its operator's, and so is newer.
        // One that had completed is here only if it is to run again, or if its status went in with the rest.
        let may_replace_status =
            !self.has_completed() && (outcome.fate == Fate::Restored || live.0["status"].is_null());
        let status =
            restore::custom_status(archived).filter(|status| may_replace_status && live.0["status"] != *status);
        if let Some(status) = status {
            outcome.notes.extend(status::put_back(cluster, own_path, archived, live, status).await);
        } else if !self.options.run_again {
            outcome.notes.extend(status::put_result_back(cluster, own_path, archived, live).await);
        }
        Ok(outcome)
    }
}
