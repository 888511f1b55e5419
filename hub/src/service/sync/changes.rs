//! Stores what one call of Sync asks for. It is all one transaction, so that no cluster sees half of a commit, and each
//! resource has a savepoint, so that a refusal undoes only that resource. [`Blockers`] says what else must then wait.

use std::{collections::HashMap, time::Duration};

use shipshape_core::permits::{Lane, Limit};
use shipshape_crds::{
    Document, PolicyKey, Spec,
    budget::BudgetSpec,
    fleet::{FleetCluster, FleetKind},
    selector::ClusterSelector,
};
use tokio::time::Instant;

use super::{
    GONE_AFTER, LONG_SILENCE,
    blockers::{Blockers, Revision},
    refusals::{self, Refusals},
    request::{Intent, Request, Resource},
};
use crate::{
    access::{Caller, Role},
    db::{
        self, PgConnection,
        owners::{Owner, OwnerKey},
        placement::Changed,
        policies::LockedPolicy,
        stored,
        sync_troubles::Refused,
    },
    error::{CallError, CallResult},
    refusal::Refusal,
    service::{declared_labels::Relabelling, ownership::describe, placement::FleetChange},
};

/// The transaction locks the fleet, so after this time the remaining resources are left for the next call.
const TIME_FOR_A_CALL: Duration = Duration::from_secs(2);
/// New labels were written for the new policies, so a call that has changed labels takes this much longer before it lets
/// the two part.
const EXTRA_TIME_AFTER_RELABELLING: Duration = Duration::from_secs(8);

pub enum Verdict {
    Stored,
    Refused(Box<Refused>),
    /// It is left for a later stage or a later call.
    Deferred,
}

/// If a commit takes several calls, this order keeps the states in between safe.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    TighterBudgets,
    Labels,
    Policies,
    Withdrawals,
    LooserBudgets,
}

impl Stage {
    const ALL: [Self; 5] = [Self::TighterBudgets, Self::Labels, Self::Policies, Self::Withdrawals, Self::LooserBudgets];

    fn takes(self, resource: &Resource) -> bool {
        let is_withdrawal = matches!(resource.intent, Intent::Withdraw);
        match self {
            Self::TighterBudgets => resource.kind == FleetKind::Budget && !is_withdrawal,
            Self::Labels => resource.kind == FleetKind::Cluster,
            Self::Policies => resource.kind == FleetKind::Policy && !is_withdrawal,
            Self::Withdrawals => resource.kind == FleetKind::Policy && is_withdrawal,
            Self::LooserBudgets => resource.kind == FleetKind::Budget,
        }
    }
}

/// The owners whose resources the inventories no longer have, as far as the caller may speak for them.
pub async fn absentees(connection: &mut PgConnection, request: &Request, caller: &Caller) -> sqlx::Result<Vec<Owner>> {
    let mut absentees = vec![];
    for inventory in request.inventories.iter().filter(|inventory| check_role(inventory.kind, caller).is_ok()) {
        let names: Vec<&str> = inventory.live.iter().chain(&inventory.deleting).map(String::as_str).collect();
        let owners = db::owners::all_except(&mut *connection, &request.source, inventory.kind, &names).await?;
        absentees.extend(owners.into_iter().filter(|owner| speaks_for_all(caller) || owner.token == caller.name));
    }
    Ok(absentees)
}

/// Whether the caller may end what other tokens have synced from its source.
pub fn speaks_for_all(caller: &Caller) -> bool {
    caller.role != Role::Deployer && caller.clusters.is_none() && caller.namespaces.is_none()
}

fn check_role(kind: FleetKind, caller: &Caller) -> Result<(), Refusal> {
    match kind {
        _ if caller.role == Role::Sync => Ok(()),
        FleetKind::Budget => caller.require(Role::Operator, "a FleetBudget"),
        FleetKind::Cluster => caller.require(Role::Admin, "a FleetCluster"),
        FleetKind::Policy => caller.require(Role::Deployer, "a FleetPolicy"),
    }
}

pub struct Changes<'a> {
    change: &'a mut FleetChange,
    request: &'a Request,
    caller: &'a Caller,
    blockers: Blockers,
    has_relabelled: bool,
}

impl<'a> Changes<'a> {
    pub fn new(change: &'a mut FleetChange, request: &'a Request, caller: &'a Caller) -> Self {
        Self { change, request, caller, blockers: Blockers::default(), has_relabelled: false }
    }

    /// Returns what became of the resources, by index. One that has no verdict was not looked at.
    ///
    /// The resources of this call may depend on each other, so the first round assumes that all will be stored. If some
    /// are not, the round is undone, and the next one knows of them.
    pub async fn store(mut self, known: &Refusals) -> CallResult<HashMap<usize, Verdict>> {
        let request = self.request;
        for owner in absentees(&mut self.change.tx, request, self.caller).await? {
            self.change.disown(&owner, "is gone from its management cluster", self.caller).await?;
            db::sync_troubles::note_orphan(&mut *self.change.tx, &owner).await?;
        }
        // What was blocked in an earlier pass is judged afresh in this one, or two could wait for each other for ever.
        let mut standing = known.current.clone();
        standing.retain(|_, refused| refused.pass.is_none_or(|pass| pass == request.pass));
        let mut retried = HashMap::new();
        for (index, resource) in request.resources.iter().enumerate().filter(|(_, item)| item.asks_for_change()) {
            retried.extend(standing.remove(&refusals::key_of(resource)).map(|refused| (index, refused)));
        }

        let deadline = Instant::now() + TIME_FOR_A_CALL;
        let mut new_blockers: Vec<Refused> = standing.into_values().collect();
        let mut settled = HashMap::new();
        loop {
            self.blockers.add(&mut self.change.tx, request, std::mem::take(&mut new_blockers)).await?;
            db::owners::begin_step(&mut self.change.tx).await?;
            let verdicts = self.run_round(deadline).await?;
            for (index, resource) in request.resources.iter().enumerate() {
                match verdicts.get(&index) {
                    Some(Verdict::Stored) => {}
                    Some(Verdict::Refused(refused)) => {
                        new_blockers.push((**refused).clone());
                        settled.insert(index, Verdict::Refused(refused.clone()));
                    }
                    None | Some(Verdict::Deferred) if self.blockers.has(resource.kind, &resource.name) => {}
                    None | Some(Verdict::Deferred) => new_blockers.extend(retried.remove(&index)),
                }
            }
            if new_blockers.is_empty() || !verdicts.values().any(|verdict| matches!(verdict, Verdict::Stored)) {
                db::owners::keep_step(&mut self.change.tx).await?;
                settled.extend(verdicts);
                return Ok(settled);
            }
            db::owners::undo_step(&mut self.change.tx).await?;
        }
    }

    async fn run_round(&mut self, deadline: Instant) -> CallResult<HashMap<usize, Verdict>> {
        let request = self.request;
        let mut verdicts = HashMap::new();
        for stage in Stage::ALL {
            if stage == Stage::LooserBudgets && request.more_follows {
                break;
            }
            for (index, resource) in request.resources.iter().enumerate() {
                // A tighter budget that was refused is tried again at the end, since new labels may have made it fit.
                let is_stored = matches!(verdicts.get(&index), Some(Verdict::Stored));
                let is_open = !is_stored && !self.blockers.has(resource.kind, &resource.name);
                if !is_open || !resource.asks_for_change() || !stage.takes(resource) {
                    continue;
                }
                let verdict = self.take_step(resource, stage).await?;
                let is_progress = !matches!(verdict, Verdict::Deferred);
                verdicts.insert(index, verdict);
                let extra_time = if self.has_relabelled { EXTRA_TIME_AFTER_RELABELLING } else { Duration::ZERO };
                if is_progress && Instant::now() > deadline + extra_time {
                    return Ok(verdicts);
                }
            }
        }
        Ok(verdicts)
    }

    async fn take_step(&mut self, resource: &Resource, stage: Stage) -> CallResult<Verdict> {
        db::owners::begin_step(&mut self.change.tx).await?;
        let verdict = match self.store_resource(resource, stage).await {
            Err(CallError::Refused(refusal)) => Verdict::Refused(Box::new(refusals::refused(resource, &refusal))),
            result => result?,
        };
        match verdict {
            Verdict::Stored => db::owners::keep_step(&mut self.change.tx).await?,
            Verdict::Refused(_) | Verdict::Deferred => db::owners::undo_step(&mut self.change.tx).await?,
        }
        Ok(verdict)
    }

    async fn store_resource(&mut self, resource: &Resource, stage: Stage) -> CallResult<Verdict> {
        let before = db::owners::find(&mut *self.change.tx, self.request.key_of(resource)).await?;
        // A resource that was never accepted can be deleted, whatever the token's role.
        if before.is_none() && matches!(resource.intent, Intent::Withdraw) {
            return Ok(Verdict::Stored);
        }
        check_role(resource.kind, self.caller)?;
        if let Some(before) = &before {
            self.check_token(before)?;
        }
        let blocked = match (&resource.intent, before) {
            (Intent::Apply(parsed), before) => {
                let (document, selector) = &**parsed;
                let policy = self.change.lock_policy(&document.key, self.caller).await?;
                let loosens = resource.kind == FleetKind::Budget && may_loosen(&policy, document, selector)?;
                if stage == Stage::TighterBudgets && loosens {
                    return Ok(Verdict::Deferred);
                }
                let holder = db::owners::of_policy(&mut *self.change.tx, policy.id).await?;
                self.claim(resource, holder, Some((policy.id, &document.key))).await?;
                let blocked_budget = if loosens { self.check_loosening(policy.id).await? } else { None };
                let blocked_policy = self.revise(resource, &policy, document, selector).await?;
                self.place(policy.id).await?;
                if let Some(left_id) = before.and_then(|before| before.policy_id).filter(|id| *id != policy.id) {
                    self.leave_policy(left_id).await?;
                }
                blocked_budget.or(blocked_policy)
            }
            (Intent::Label(cluster), _) => self.label(resource, cluster).await?,
            (Intent::Withdraw, Some(before)) => self.withdraw(resource, &before).await?,
            (Intent::Withdraw | Intent::Observe | Intent::Invalid(_), _) => None,
        };
        Ok(match blocked {
            Some(message) => Verdict::Refused(Box::new(refusals::blocked(resource, &message, self.request.pass))),
            None => Verdict::Stored,
        })
    }

    /// Like the next three methods, this returns why the step must be undone and wait, if it must.
    async fn revise(
        &mut self,
        resource: &Resource,
        policy: &LockedPolicy,
        document: &Document,
        selector: &ClusterSelector,
    ) -> CallResult<Option<String>> {
        if resource.kind == FleetKind::Budget || !self.blockers.may_block_policies() {
            self.change.revise_from_git(policy, document, selector, self.caller).await?;
            return Ok(None);
        }
        let before = Revision::read(&mut self.change.tx, policy.id).await?;
        self.change.revise_from_git(policy, document, selector, self.caller).await?;
        let after = Revision::read(&mut self.change.tx, policy.id).await?;
        let mut fleet = db::clusters::all(&mut *self.change.tx).await?;
        fleet.retain(|cluster| self.caller.sees(&cluster.name));
        Ok(after.and_then(|after| self.blockers.check_policy(before.as_ref(), &after, &fleet)))
    }

    async fn check_loosening(&mut self, budget_id: i32) -> CallResult<Option<String>> {
        let Some(current) = db::policies::current(&mut *self.change.tx, budget_id).await? else { return Ok(None) };
        Ok(self.blockers.check_loosening(&db::selector(&current.selector)?))
    }

    async fn label(&mut self, resource: &Resource, cluster: &FleetCluster) -> CallResult<Option<String>> {
        let relabelling = Relabelling::read(&mut self.change.tx, &cluster.name, &cluster.labels).await?;
        self.change.declare_labels(cluster, self.caller).await?;
        let holder = db::owners::of_cluster(&mut *self.change.tx, &cluster.name).await?;
        self.claim(resource, holder, None).await?;
        let blocked = self.blockers.check_relabelling(&cluster.name, &relabelling);
        self.has_relabelled |=
            blocked.is_none() && relabelling.before.is_some_and(|before| before != relabelling.after);
        Ok(blocked)
    }

    async fn withdraw(&mut self, resource: &Resource, owner: &Owner) -> CallResult<Option<String>> {
        self.change.disown(owner, "was deleted", self.caller).await?;
        let Some(policy_id) = owner.policy_id else {
            self.change.forget_declared_labels(&owner.name, self.caller).await?;
            return Ok(None);
        };
        let blocked = if resource.kind == FleetKind::Budget { self.check_loosening(policy_id).await? } else { None };
        self.leave_policy(policy_id).await?;
        Ok(blocked)
    }

    /// Withdraws the policy that a resource no longer stands for, unless another resource is to take it over.
    async fn leave_policy(&mut self, policy_id: i32) -> CallResult<()> {
        let key = db::owners::policy_key(&mut *self.change.tx, policy_id).await?.parse()?;
        let policy = self.change.lock_policy(&key, self.caller).await?;
        let mut open = self.request.resources.iter().filter(|other| !self.blockers.has(other.kind, &other.name));
        let is_wanted = open.any(|resource| wanted_key(resource) == Some(&key));
        if policy.current.is_some() && !is_wanted && !self.hand_over(policy_id, &key).await? {
            self.change.withdraw(&policy, &key, "delete", self.caller).await?;
            self.place(policy_id).await?;
        }
        Ok(())
    }

    /// Gives a policy, with its last good revision, to a refused resource that stands for it. Returns whether there is one.
    async fn hand_over(&mut self, policy_id: i32, key: &PolicyKey) -> CallResult<bool> {
        let source = &self.request.source;
        for Refused { kind, name, location, .. } in self.blockers.naming(key) {
            // A resource can own only one policy.
            if db::owners::find(&mut *self.change.tx, OwnerKey { source, kind, name: &name }).await?.is_some() {
                continue;
            }
            let heir = Owner {
                source: source.clone(),
                kind: kind.as_str().into(),
                name,
                policy_id: Some(policy_id),
                location,
                token: self.caller.name.clone(),
                fingerprint: vec![],
            };
            db::owners::upsert(&mut *self.change.tx, &heir).await?;
            self.change.note_owner(&heir, "own", &describe(&heir), self.caller).await?;
            return Ok(true);
        }
        Ok(false)
    }

    async fn place(&mut self, policy_id: i32) -> CallResult<()> {
        self.change.place(Changed::Policies(&[policy_id])).await?;
        self.change.check_budgets(Changed::Policies(&[policy_id])).await
    }

    /// Makes the resource the owner of a policy, or else of its cluster's labels. `holder` is their owner so far.
    async fn claim(
        &mut self,
        resource: &Resource,
        holder: Option<Owner>,
        policy: Option<(i32, &PolicyKey)>,
    ) -> CallResult<()> {
        let owner = Owner {
            source: self.request.source.clone(),
            kind: resource.kind.as_str().into(),
            name: resource.name.clone(),
            policy_id: policy.map(|(id, _)| id),
            location: resource.location.clone(),
            token: self.caller.name.clone(),
            fingerprint: resource.fingerprint.to_vec(),
        };
        let is_kept = holder.as_ref().is_some_and(|holder| holder.source == owner.source && holder.name == owner.name);
        if let Some(holder) = holder.filter(|_| !is_kept) {
            self.check_takeover(&holder, resource).await?;
            db::owners::delete(&mut *self.change.tx, &holder).await?;
        }
        db::owners::upsert(&mut *self.change.tx, &owner).await?;
        if !is_kept {
            self.change.note_owner(&owner, "own", &describe(&owner), self.caller).await?;
        }
        Ok(())
    }

    /// A deployer cannot show that it speaks for a management cluster, so it must leave alone what others have synced.
    fn check_token(&self, owner: &Owner) -> Result<(), Refusal> {
        if owner.token == self.caller.name || self.caller.role == Role::Sync {
            return Ok(());
        }
        self.caller.require(Role::Operator, &format!("changing what another token syncs from {}", describe(owner)))
    }

    async fn check_takeover(&mut self, holder: &Owner, resource: &Resource) -> CallResult<()> {
        self.check_token(holder)?;
        let what = wanted_key(resource).map_or_else(|| format!("cluster {}", resource.name), ToString::to_string);
        if holder.source == self.request.source {
            if self.is_leaving(holder, resource) {
                return Ok(());
            }
            let message =
                format!("{what} belongs to {}; delete one of the two, or rename its template", describe(holder));
            return Err(Refusal::already_exists(message).into());
        }
        let theirs = db::owners::source(&mut *self.change.tx, &holder.source).await?;
        let ours = db::owners::source(&mut *self.change.tx, &self.request.source).await?;
        let is_gone = theirs.is_none_or(|source| source.silent_seconds > GONE_AFTER.as_secs_f64());
        let returned_seconds = ours.and_then(|source| source.returned_seconds);
        if is_gone && returned_seconds.is_none_or(|seconds| seconds > LONG_SILENCE.as_secs_f64()) {
            return Ok(());
        }
        let message = format!(
            "{what} belongs to {} of another management cluster; it is taken over once that one has been silent for {} \
             minutes, or after `shipshape disown {} {}`",
            describe(holder),
            GONE_AFTER.as_secs() / 60,
            holder.kind,
            holder.name,
        );
        Err(Refusal::already_exists(message).into())
    }

    /// Whether the holder of what `successor` wants is being deleted, or now stands for another policy.
    fn is_leaving(&self, holder: &Owner, successor: &Resource) -> bool {
        let mut inventories = self.request.inventories.iter().filter(|inventory| inventory.kind == successor.kind);
        let mut resources = self.request.resources.iter();
        let namesake = resources.find(|resource| resource.kind == successor.kind && resource.name == holder.name);
        inventories.any(|inventory| inventory.deleting.contains(&holder.name))
            || namesake.and_then(wanted_key).is_some_and(|key| Some(key) != wanted_key(successor))
    }
}

fn wanted_key(resource: &Resource) -> Option<&PolicyKey> {
    match &resource.intent {
        Intent::Apply(parsed) => Some(&parsed.0.key),
        _ => None,
    }
}

/// Whether a budget's next revision may allow something that its current one does not. In doubt, it may.
fn may_loosen(policy: &LockedPolicy, next: &Document, selector: &ClusterSelector) -> sqlx::Result<bool> {
    let Some(current) = &policy.current else { return Ok(false) };
    let covers_the_same = db::selector(&current.selector)?.is_within(selector);
    Ok(match (&stored(Document::parse(&current.document))?.spec, &next.spec) {
        (Spec::Budget(before), Spec::Budget(after)) => !covers_the_same || !is_as_tight(after, before),
        _ => true,
    })
}

fn is_as_tight(after: &BudgetSpec, before: &BudgetSpec) -> bool {
    let is_as_slow = |lane| match (Limit::of(after, lane), Limit::of(before, lane)) {
        (_, None) => true,
        (None, Some(_)) => false,
        (Some(after), Some(before)) => after.per_second <= before.per_second && after.burst <= before.burst,
    };
    let keeps_freezes = before.calendar.freezes.iter().all(|freeze| after.calendar.freezes.contains(freeze));
    Lane::ALL.into_iter().all(is_as_slow)
        && after.offline_rate() <= before.offline_rate()
        && after.max_due.unwrap_or(u32::MAX) <= before.max_due.unwrap_or(u32::MAX)
        && keeps_freezes
        && after.calendar.time_zone == before.calendar.time_zone
        && (before.calendar.windows.is_none() || after.calendar.windows == before.calendar.windows)
}
