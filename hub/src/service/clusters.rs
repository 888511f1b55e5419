//! Adding, labelling, adopting, removing and listing clusters.

#[cfg(test)]
mod tests;

use std::time::Duration;

use shipshape_crds::selector::{ClusterSelector, Labels};
use shipshape_proto::{Timestamp, v1};

use super::{Page, Service, Subject, placement::FleetChange};
pub use crate::db::clusters::ClusterState;
use crate::{
    access::Caller,
    db::{
        self, PgConnection,
        clusters::{Filter, ListedCluster, NewJoinToken, StateFilter},
        owners::Owner,
        placement::Changed,
    },
    error::CallResult,
    refusal::Refusal,
};

const DEFAULT_JOIN_TOKEN_LIFETIME: Duration = Duration::from_secs(86_400);

/// Reads a request's `lifetime_seconds`, in which 0 asks for the default.
pub(super) fn join_token_lifetime(seconds: u32) -> Duration {
    if seconds == 0 { DEFAULT_JOIN_TOKEN_LIFETIME } else { Duration::from_secs(seconds.into()) }
}

/// Writes labels as the audit log shows them, such as `env=prod,region=east`.
pub(super) fn describe_labels(labels: &Labels) -> String {
    let pairs: Vec<String> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    pairs.join(",")
}

impl FleetChange {
    /// Registers a cluster or relabels it, and gives it the policies that then select it. The commit gives it the halts.
    /// Returns the cluster's id.
    pub async fn set_labels(&mut self, name: &str, labels: &Labels) -> CallResult<i32> {
        let id = db::placement::stage_labels(&mut self.tx, name, labels).await?;
        self.place(Changed::Cluster(id)).await?;
        self.check_budgets(Changed::Cluster(id)).await?;
        Ok(id)
    }

    /// Returns a cluster's labels, and refuses if there is no such cluster.
    async fn require_cluster(&mut self, name: &str) -> CallResult<Labels> {
        let labels = db::clusters::labels(&mut *self.tx, name).await?;
        Ok(labels.ok_or_else(|| Refusal::no_such_cluster(name))?)
    }
}

impl Service {
    /// The names of the clusters that `selector` selects, in order.
    pub async fn selected(&self, selector: &ClusterSelector) -> sqlx::Result<Vec<String>> {
        let clusters = db::clusters::all(&self.pool).await?;
        let selected = clusters.into_iter().filter(|cluster| selector.selects(&cluster.name, &cluster.labels));
        Ok(selected.map(|cluster| cluster.name).collect())
    }

    /// Registers a cluster, or adds labels to one that may join again. Its one join token is replaced.
    /// Returns when the token expires.
    pub async fn add_cluster(
        &self,
        request: &v1::AddClusterRequest,
        token_hash: &[u8],
        caller: &Caller,
    ) -> CallResult<Timestamp> {
        let name = &request.name;
        let mut change = self.begin_change().await?;
        let before = db::clusters::labels(&mut *change.tx, name).await?;
        if let Some(before) = &before {
            caller.check_labels(name, before)?;
        }
        let mut after = match &before {
            Some(before) => before.clone(),
            None => change.with_declared_labels(name, &Labels::new()).await?,
        };
        after.extend(request.labels.clone());
        caller.check_labels(name, &after)?;
        change.check_owned_labels(name, &after).await?;
        let cluster_id = change.set_labels(name, &after).await?;
        // An enrolment locks the cluster before its token, too.
        change.lock_cluster(cluster_id).await?;

        let lifetime = join_token_lifetime(request.lifetime_seconds);
        let token = NewJoinToken { cluster_id, hash: token_hash, lifetime, may_rejoin: request.rejoin };
        let Some(expires_at) = db::clusters::replace_join_token(&mut *change.tx, token).await? else {
            let message = format!("cluster {name} has already enrolled; if its agent must enrol again, add --rejoin");
            return Err(Refusal::already_exists(message).into());
        };
        Subject::cluster(name).note(&mut *change.tx, &caller.name, "cluster add", &describe_labels(&after)).await?;
        change.commit().await?;
        Ok(Timestamp::from_micros(expires_at))
    }

    /// Returns the policies that the cluster gains and loses by the new labels.
    pub async fn label_cluster(
        &self,
        name: &str,
        set: &Labels,
        remove: &[String],
        dry_run: bool,
        caller: &Caller,
    ) -> CallResult<v1::LabelClusterResponse> {
        let mut change = self.begin_change().await?;
        let before = change.require_cluster(name).await?;
        let mut after = before.clone();
        after.retain(|key, _| !remove.contains(key));
        after.extend(set.clone());
        caller.check_labels(name, &after)?;
        change.check_owned_labels(name, &after).await?;
        let mut effect = effect_of_labels(&mut change.tx, name, &before, &after).await?;
        super::variants::add_reassignments(&mut effect, &mut change.tx, name, &after).await?;
        if !dry_run {
            change.set_labels(name, &after).await?;
            let detail = describe_labels(&after);
            Subject::cluster(name).note(&mut *change.tx, &caller.name, "cluster label", &detail).await?;
            change.commit().await?;
        }
        Ok(effect)
    }

    pub async fn remove_cluster(&self, name: &str, caller: &Caller) -> CallResult<()> {
        let mut change = self.begin_change().await?;
        change.require_cluster(name).await?;
        super::savings::note_removal(&mut change.tx, name).await?;
        db::placement::delete_usage_of(&mut change.tx, name).await?;
        db::clusters::remove(&mut *change.tx, name).await?;
        // A synced FleetCluster goes on to label the next cluster of this name.
        if db::owners::of_cluster(&mut *change.tx, name).await?.is_none() {
            db::clusters::forget_declared_labels(&mut *change.tx, name).await?;
        }
        Subject::cluster(name).note(&mut *change.tx, &caller.name, "cluster remove", "").await?;
        Ok(change.commit().await?)
    }

    /// Lets this hub's policies replace those that a cluster has from another database.
    pub async fn adopt_cluster(&self, name: &str, caller: &Caller) -> CallResult<()> {
        let mut change = self.begin_change().await?;
        change.require_cluster(name).await?;
        if !db::clusters::adopt(&mut *change.tx, name).await? {
            return Err(Refusal::failed_precondition(format!("cluster {name} does not need adoption")).into());
        }
        Subject::cluster(name).note(&mut *change.tx, &caller.name, "cluster adopt", "").await?;
        Ok(change.commit().await?)
    }

    pub async fn clusters(&self, page: &Page) -> CallResult<v1::ListClustersResponse> {
        page.only_by(&["name", "search", "state", "label"])?;
        let state = page.state.as_deref().map(parse_state_filter).transpose()?;
        let after_name = page.after::<String>()?;
        let among = self.labelled_clusters(page).await?;
        let filter = Filter {
            among: among.as_deref(),
            name: page.name.as_deref(),
            search: page.search.as_deref(),
            state,
            after_name: after_name.as_deref(),
            limit: page.fetch(),
        };
        let clusters = db::clusters::list(&self.pool, filter).await?;
        let (clusters, next_page_token) = page.cut(clusters, |cluster| cluster.name.clone());
        let names: Vec<String> = clusters.iter().map(|cluster| cluster.name.clone()).collect();
        let gaps = self.gaps(Some(&names)).await?;
        let owners = db::owners::of_clusters(&self.pool, &names).await?;
        let items = clusters.into_iter().map(|cluster| cluster_message(cluster, &gaps, &owners)).collect();
        Ok(v1::ListClustersResponse { items, next_page_token })
    }
}

async fn effect_of_labels(
    connection: &mut PgConnection,
    cluster: &str,
    before: &Labels,
    after: &Labels,
) -> sqlx::Result<v1::LabelClusterResponse> {
    let mut effect = v1::LabelClusterResponse::default();
    for policy in db::policies::selectors(connection).await? {
        let was_selected = policy.selector.selects(cluster, before);
        let is_selected = policy.selector.selects(cluster, after);
        if is_selected && !was_selected {
            effect.gained.push(policy.key.into());
        } else if was_selected && !is_selected {
            effect.lost.push(policy.key.into());
        }
    }
    Ok(effect)
}

fn parse_state_filter(text: &str) -> Result<StateFilter, Refusal> {
    let mut filters = vec![StateFilter::Halted];
    filters.extend(ClusterState::ALL.map(StateFilter::In));
    if let Some(filter) = filters.iter().find(|filter| filter.as_str() == text) {
        return Ok(*filter);
    }
    let names: Vec<&str> = filters.into_iter().map(StateFilter::as_str).collect();
    Err(Refusal::invalid_argument(format!("{text:?} is not a state: use {}", names.join(", "))))
}

fn cluster_message(cluster: ListedCluster, gaps: &[v1::Gap], owners: &[Owner]) -> v1::Cluster {
    v1::Cluster {
        owner: owners.iter().find(|owner| owner.name == cluster.name).map(v1::Owner::from),
        gaps: gaps.iter().filter(|gap| gap.cluster == cluster.name).cloned().collect(),
        name: cluster.name,
        labels: cluster.labels.0,
        connected: cluster.is_connected,
        state: cluster.state.as_str().into(),
        agent_version: cluster.agent_version,
        halted: cluster.is_halted,
        halt_confirmed: cluster.is_halt_confirmed,
        last_contact_at: cluster.last_contact_micros.map(Timestamp::from_micros),
    }
}
