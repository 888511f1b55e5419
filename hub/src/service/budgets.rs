//! Grants permits from the fleet's budgets, and refuses changes after which a budget would not hold.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    time::Duration,
};

use shipshape_core::permits::{self, Ask, Bucket, Grant, Lane, Limit, Line, SetAside};

use super::{Service, placement::FleetChange};
use crate::{
    db::{
        self,
        budgets::{BudgetLane, Place, Requester},
        placement::Changed,
    },
    error::CallResult,
    refusal::Refusal,
};

/// When a cluster that may do nothing at all is to ask again.
const RETRY_WHEN_BARRED: Duration = Duration::from_secs(1);
/// When a cluster that has yet to accept its newest generation is to ask again.
const RETRY_WHEN_SYNCING: Duration = Duration::from_millis(100);

/// A cluster's request for permits.
#[derive(Clone, Copy)]
pub struct ClusterAsk {
    pub cluster_id: i32,
    pub ask: Ask,
}

/// The answer to a request for permits.
#[derive(Debug, PartialEq)]
pub struct Granted {
    pub grant: Grant,
    /// The names of the budgets that limit the lane.
    pub budgets: Vec<String>,
}

impl FleetChange {
    /// Refuses a change after which the offline rates of some budget's clusters would not fit in that budget.
    pub async fn check_budgets(&mut self, changed: Changed<'_>) -> CallResult<()> {
        for budget in db::budgets::with_offline_rate(&mut *self.tx, changed).await? {
            let Some(limit) = Limit::of(&budget.spec, Lane::Deletions) else { continue };
            let set_aside = SetAside {
                per_second: budget.spec.offline_rate() * budget.clusters as f64,
                clusters: budget.clusters as u32,
            };
            if let Err(cause) = limit.less(set_aside) {
                let message = format!("FleetBudget {} would not hold: {cause}. Nothing was stored", budget.name);
                return Err(Refusal::failed_precondition(message).into());
            }
        }
        Ok(())
    }
}

impl Service {
    /// Answers the requests in their order. It debits all of their budgets in one transaction, which is durable before
    /// any permit leaves the hub. A budget has one row, so a transaction for each request would make a fleet queue for it.
    pub async fn grant_each(&self, lane: Lane, asks: &[ClusterAsk]) -> sqlx::Result<Vec<Granted>> {
        let cluster_ids = Vec::from_iter(asks.iter().map(|ask| ask.cluster_id));
        let mut tx = self.pool.begin().await?;
        let memberships = db::budgets::lock_lanes(&mut tx, &cluster_ids, lane).await?;
        let policy_ids = Vec::from_iter(BTreeSet::from_iter(memberships.iter().map(|member| member.policy_id)));
        let budgets = db::budgets::lanes(&mut tx, &policy_ids, lane).await?;
        let places = db::budgets::places(&mut tx, &policy_ids, lane).await?;
        // A budget may have been loosened since a policy was withdrawn, and a cluster must not spend it on that policy.
        // Whether it is in step is read last, and so covers all that was read above.
        let requesters = db::budgets::requesters(&mut tx, &cluster_ids).await?;
        let requesters: HashMap<_, _> = requesters.iter().map(|requester| (requester.cluster_id, requester)).collect();

        let mut ledger = Ledger {
            lane,
            memberships: memberships.iter().map(|member| (member.cluster_id, member.policy_id)).collect(),
            budgets,
            places: places.into_iter().map(|place| (place.cluster_id, place)).collect(),
            changed_places: BTreeMap::new(),
        };
        let answers = asks.iter().enumerate().map(|(index, ask)| match requesters.get(&ask.cluster_id) {
            // Those who ask together are a microsecond apart in line.
            Some(requester) => ledger.grant(requester, ask.ask, requester.now - (asks.len() - index) as i64),
            None => no_permits(RETRY_WHEN_BARRED),
        });
        let answers = Vec::from_iter(answers);
        let places = Vec::from_iter(ledger.changed_places.into_values());
        db::budgets::debit(&mut tx, lane, &ledger.budgets, &places).await?;
        tx.commit().await?;
        Ok(answers)
    }

    #[cfg(test)]
    pub async fn grant(&self, cluster_id: i32, lane: Lane, ask: Ask) -> sqlx::Result<Granted> {
        Ok(self.grant_each(lane, &[ClusterAsk { cluster_id, ask }]).await?.remove(0))
    }
}

/// One lane of the budgets that a transaction has locked, as its grants so far have left them.
struct Ledger {
    lane: Lane,
    /// The ids of a cluster, and of a budget that it has.
    memberships: HashSet<(i32, i32)>,
    budgets: Vec<BudgetLane>,
    /// Both of these go by the cluster's id.
    places: HashMap<i32, Place>,
    changed_places: BTreeMap<i32, Place>,
}

impl Ledger {
    /// If the cluster must wait, and has no place in line yet, it waits from `arrived_at`.
    fn grant(&mut self, requester: &Requester, ask: Ask, arrived_at: i64) -> Granted {
        let Requester { cluster_id, now, is_barred, is_in_step } = *requester;
        let old_place = self.places.get(&cluster_id).copied().filter(|place| place.until > now);
        let since = old_place.map_or(arrived_at, |place| place.since);
        let mut budgets = vec![];
        let mut buckets = vec![];
        for budget in &mut self.budgets {
            if self.memberships.contains(&(cluster_id, budget.policy_id))
                && let Some(bucket) = bucket_of(budget, self.lane, now)
            {
                let others = self.places.values().filter(|place| place.cluster_id != cluster_id && place.until > now);
                let line = line_of(others.filter(|place| place.policy_id == budget.policy_id), since);
                buckets.push(Bucket { line, ..bucket });
                budgets.push(budget);
            }
        }

        // A cluster that needs adoption has budgets from another database, so this one cannot know what they allow.
        if is_barred || buckets.iter().any(|bucket| bucket.limit.per_second == 0.0) {
            return no_permits(RETRY_WHEN_BARRED);
        }
        if !is_in_step {
            return no_permits(RETRY_WHEN_SYNCING);
        }

        let grant = permits::grant(&mut buckets, now, ask);
        for (budget, bucket) in budgets.iter_mut().zip(&buckets) {
            budget.paid_until = bucket.paid_until;
            budget.per_second = bucket.limit.per_second;
        }
        let new_place = match grant.in_line {
            Some((index, until)) => Some(Place { cluster_id, policy_id: budgets[index].policy_id, since, until }),
            None => old_place.map(|place| Place { until: 0, ..place }),
        };
        if let Some(place) = new_place {
            self.places.insert(cluster_id, place);
            self.changed_places.insert(cluster_id, place);
        }
        Granted { grant, budgets: budgets.into_iter().map(|budget| budget.name.clone()).collect() }
    }
}

fn no_permits(retry_after: Duration) -> Granted {
    Granted { grant: Grant { retry_after, ..Grant::default() }, budgets: vec![] }
}

/// Returns `None` if the budget does not limit the lane.
fn bucket_of(budget: &BudgetLane, lane: Lane, now: i64) -> Option<Bucket> {
    let set_aside = match lane {
        Lane::Deletions => SetAside { per_second: budget.set_aside, clusters: budget.offline_clusters as u32 },
        Lane::PodChanges => SetAside::default(),
    };
    // After an edit, clusters that have yet to hear of it may be using more than the budget now has.
    let nothing_left = Limit { per_second: 0.0, burst: 1 };
    let limit = Limit::of(&budget.spec, lane)?.less(set_aside).unwrap_or(nothing_left);
    Some(Bucket::resume(limit, budget.paid_until, budget.per_second, now))
}

/// The line that `others` make, for a cluster that has waited from `since`.
fn line_of<'a>(others: impl Iterator<Item = &'a Place>, since: i64) -> Line {
    let mut line = Line::default();
    for place in others {
        line.length += 1;
        line.ahead += u32::from(place.since < since);
    }
    line
}
