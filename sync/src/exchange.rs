//! Tells the hub of the resources, and collects its answers.
//!
//! A pass first asks how each resource fares, by its digest alone, and reports those that have mistakes. It then
//! sends the documents that the hub lacks, and the withdrawals. So a settled pass is small, and changes nothing.

#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use shipshape_crds::fleet::FleetKind;
use shipshape_proto::v1::{
    SyncIntent, SyncInventory, SyncOutcome, SyncRequest, SyncResource, SyncResponse, SyncResult,
};
use tokio::time::Instant;
use tonic::Status;

use crate::resource::{Resource, ResourceKey, Wish};

const MOST_OBSERVED_IN_A_CALL: usize = 1000;
const MOST_CHANGED_IN_A_CALL: usize = 200;
/// A call may have 4 MiB, and the rest is for the inventories.
const MOST_DOCUMENT_BYTES_IN_A_CALL: usize = 2 << 20;
/// A change locks the fleet, so one that was refused is not sent in every pass.
const RETRY_REFUSED_AFTER: Duration = Duration::from_secs(15);

/// The one method of the client API that sync calls.
pub trait HubClient {
    fn sync(&mut self, request: SyncRequest) -> impl Future<Output = Result<SyncResponse, Status>>;
}

#[derive(Debug)]
pub enum Interruption {
    /// The hub may have been told something newer, so the resources must be listed again.
    Superseded,
    Failed(Status),
}

/// The hub's answer for each resource that it was asked about.
pub type Results = HashMap<ResourceKey, SyncResult>;

pub struct Exchange<Hub> {
    hub: Hub,
    checkpoint: String,
    refusals: Results,
    refused_at: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// The hub only finds out what it would refuse.
    Trial,
    Store,
}

/// What every call of one pass says.
struct Pass<'a> {
    source: &'a str,
    id: i64,
    inventories: Vec<SyncInventory>,
}

impl<Hub: HubClient> Exchange<Hub> {
    pub fn new(hub: Hub) -> Self {
        Self { hub, checkpoint: String::new(), refusals: Results::new(), refused_at: Instant::now() }
    }

    /// Any change to the resources may have removed the cause of a refusal.
    pub fn forget_refusals(&mut self) {
        self.refusals.clear();
    }

    /// `resources` must be all that the source has, and must have been listed since the last interruption by
    /// [`Interruption::Superseded`].
    pub async fn run(&mut self, source: &str, resources: &[Resource]) -> Result<Results, Interruption> {
        let id = jiff::Timestamp::now().as_microsecond();
        let pass = Pass { source, id, inventories: FleetKind::ALL.map(|kind| inventory(kind, resources)).into() };
        // Without the finalizer, the resource could be deleted unseen.
        let finalized = resources.iter().filter(|resource| resource.has_finalizer());
        let valid: Vec<_> = finalized.clone().filter(|resource| matches!(resource.wish, Wish::Apply { .. })).collect();
        let invalid = resources.iter().filter(|resource| matches!(resource.wish, Wish::Invalid(_)));
        let observed: Vec<_> = invalid.chain(valid.iter().copied()).collect();
        let mut results = self.observe(&pass, &observed).await?;

        let outdated = valid.into_iter().filter(|resource| outcome(&results, resource) == SyncOutcome::Outdated);
        let mut open: Vec<_> = outdated.chain(finalized.filter(|resource| resource.wish == Wish::Withdraw)).collect();
        let is_refused = |resource: &&Resource| self.refusals.contains_key(&resource.key());
        if open.iter().all(is_refused) && self.refused_at.elapsed() < RETRY_REFUSED_AFTER {
            let keys = open.into_iter().map(Resource::key);
            results.extend(keys.filter_map(|key| Some((key.clone(), self.refusals.get(&key)?.clone()))));
            return Ok(results);
        }

        open.sort_by_key(|resource| (resource.wish == Wish::Withdraw, resource.kind));
        // A commit may take several calls, and the first must already know what a later one will refuse. Policies alone
        // never wait for each other.
        if open.len() > 1 && open.iter().any(|resource| resource.kind != FleetKind::Policy) {
            self.change(&pass, &open, Mode::Trial, &mut Results::new()).await?;
        }
        // What one resource stores may let another in, as a larger budget does for a further cluster.
        while !open.is_empty() {
            self.change(&pass, &open, Mode::Store, &mut results).await?;
            let open_before = open.len();
            open.retain(|resource| {
                !matches!(outcome(&results, resource), SyncOutcome::InStep | SyncOutcome::Withdrawn)
            });
            if open.len() == open_before {
                break;
            }
        }
        let keys = open.into_iter().map(Resource::key);
        self.refusals = keys.filter_map(|key| Some((key.clone(), results.get(&key)?.clone()))).collect();
        self.refused_at = Instant::now();
        Ok(results)
    }

    /// It calls even if there is no resource, so that the hub knows that this source is alive and what it has lost.
    async fn observe(&mut self, pass: &Pass<'_>, resources: &[&Resource]) -> Result<Results, Interruption> {
        let mut results = Results::new();
        let mut inventories = pass.inventories.clone();
        let mut chunks = resources.chunks(MOST_OBSERVED_IN_A_CALL);
        let first = chunks.next().unwrap_or_default();
        for chunk in std::iter::once(first).chain(chunks) {
            let request = SyncRequest {
                resources: chunk.iter().map(|resource| observation(resource)).collect(),
                inventories: std::mem::take(&mut inventories),
                ..SyncRequest::default()
            };
            let answers = self.call(pass, request).await?;
            results.extend(chunk.iter().map(|resource| resource.key()).zip(answers));
        }
        Ok(results)
    }

    /// Sends changes in the given order. What the hub has left for later is sent again before anything that follows it.
    async fn change(
        &mut self,
        pass: &Pass<'_>,
        open: &[&Resource],
        mode: Mode,
        results: &mut Results,
    ) -> Result<(), Interruption> {
        let mut queue: VecDeque<&Resource> = open.iter().copied().collect();
        while !queue.is_empty() {
            let batch: Vec<&Resource> = queue.drain(..batch_length(&queue)).collect();
            let more_follows = queue.iter().any(|resource| resource.kind != FleetKind::Budget);
            let request = SyncRequest {
                resources: batch.iter().map(|resource| change(resource)).collect(),
                inventories: pass.inventories.clone(),
                more_follows,
                trial: mode == Mode::Trial,
                ..SyncRequest::default()
            };
            let answers = self.call(pass, request).await?;
            results.extend(batch.iter().map(|resource| resource.key()).zip(answers));

            let mut left = batch.clone();
            left.retain(|resource| outcome(results, resource) == SyncOutcome::Outdated);
            let are_budgets = left.iter().all(|resource| resource.kind == FleetKind::Budget);
            if left.len() < batch.len() {
                queue = left.into_iter().chain(queue).collect();
            } else if more_follows && are_budgets {
                // The whole batch loosens budgets, and so waits for the rest.
                queue.extend(left);
            } else {
                break;
            }
        }
        Ok(())
    }

    async fn call(&mut self, pass: &Pass<'_>, request: SyncRequest) -> Result<Vec<SyncResult>, Interruption> {
        let request =
            SyncRequest { source: pass.source.into(), checkpoint: self.checkpoint.clone(), pass: pass.id, ..request };
        let response = self.hub.sync(request).await.map_err(Interruption::Failed)?;
        self.checkpoint = response.checkpoint;
        if response.superseded { Err(Interruption::Superseded) } else { Ok(response.results) }
    }
}

fn outcome(results: &Results, resource: &Resource) -> SyncOutcome {
    results.get(&resource.key()).map_or(SyncOutcome::Outdated, SyncResult::outcome)
}

fn inventory(kind: FleetKind, resources: &[Resource]) -> SyncInventory {
    let mut inventory = SyncInventory { kind: kind.to_string(), ..SyncInventory::default() };
    for resource in resources.iter().filter(|resource| resource.kind == kind) {
        match resource.wish {
            Wish::Apply { .. } | Wish::Invalid(_) => inventory.live.push(resource.name.clone()),
            Wish::Withdraw => inventory.deleting.push(resource.name.clone()),
            Wish::Disown => {}
        }
    }
    inventory
}

/// How many of the first resources fit in one call. It is at least one.
fn batch_length(queue: &VecDeque<&Resource>) -> usize {
    let mut bytes = 0;
    let fitting = queue.iter().take(MOST_CHANGED_IN_A_CALL).take_while(|resource| {
        if let Wish::Apply { document, .. } = &resource.wish {
            bytes += document.len();
        }
        bytes <= MOST_DOCUMENT_BYTES_IN_A_CALL
    });
    fitting.count().max(1)
}

fn observation(resource: &Resource) -> SyncResource {
    let digest = if let Wish::Apply { digest, .. } = &resource.wish { digest.clone() } else { String::new() };
    let mistake = if let Wish::Invalid(mistake) = &resource.wish { Some(mistake.clone()) } else { None };
    let intent = if mistake.is_some() { SyncIntent::ReportMistake } else { SyncIntent::Observe };
    SyncResource {
        kind: resource.kind.to_string(),
        name: resource.name.clone(),
        intent: intent.into(),
        location: resource.location.clone(),
        digest,
        document: String::new(),
        mistake,
    }
}

fn change(resource: &Resource) -> SyncResource {
    let observed = observation(resource);
    match &resource.wish {
        Wish::Apply { document, .. } => {
            SyncResource { intent: SyncIntent::Apply.into(), document: document.clone(), ..observed }
        }
        Wish::Withdraw => SyncResource { intent: SyncIntent::Withdraw.into(), ..observed },
        Wish::Invalid(_) | Wish::Disown => observed,
    }
}
