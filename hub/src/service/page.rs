//! Checks a listing's filters against its caller, and pages the result.
//!
//! Paging is by key: a page token holds the sort key of the last item that was returned.

#[cfg(test)]
mod tests;

use serde::{Serialize, de::DeserializeOwned};
use shipshape_crds::{
    Kind,
    names::check_label_key,
    selector::{Requirement, parse_requirements},
};
use shipshape_proto::{Timestamp, v1::Query};
use uuid::Uuid;

use super::Service;
pub use crate::db::page::{Between, Moment};
use crate::{
    access::Caller,
    db::{
        self,
        page::{Filter, GroupBy, HistoryKey, Window},
    },
    error::CallResult,
    refusal::Refusal,
};

const DEFAULT_SIZE: u32 = 100;
const LARGEST_SIZE: u32 = 1000;
/// Each term and value of a selector becomes a condition of the query.
const LONGEST_SELECTOR: usize = 4096;
const SECONDS_PER_DAY: i64 = 86_400;

/// The filters that every table of history supports.
pub(super) const HISTORY_FILTERS: &[&str] = &["namespace", "name", "kind", "policy", "time", "search"];

/// A request for one page of a listing. A filter that is `None` excludes nothing.
#[derive(Clone)]
pub struct Page {
    /// The cluster that was asked for, or else the clusters that the caller may see.
    pub clusters: Option<Vec<String>>,
    /// Whether `clusters` comes from the request, and not from the caller's token.
    pub names_a_cluster: bool,
    pub namespace: Option<String>,
    /// The namespaces that the caller may see.
    pub namespaces: Option<Vec<String>>,
    label: Option<Vec<Requirement>>,
    pub name: Option<String>,
    /// In lower case.
    pub kind: Option<String>,
    policy: Option<String>,
    /// In lower case.
    pub search: Option<String>,
    pub state: Option<String>,
    pub actor: Option<String>,
    pub action: Option<String>,
    /// Selects one record of a history.
    pub id: Option<Uuid>,
    pub between: Option<Between>,
    /// The totals of recommendations are to leave out what is used.
    pub skips_usage: bool,
    /// Unix seconds.
    since: Option<f64>,
    until: Option<f64>,
    size: usize,
    /// It is empty for the first page.
    pub token: String,
}

impl Service {
    pub async fn moment(&self) -> sqlx::Result<Moment> {
        db::page::current_moment(&self.pool).await
    }

    /// For a listing of clusters: the page's clusters, narrowed by its label selector. `None` means all of them.
    pub(super) async fn labelled_clusters(&self, page: &Page) -> sqlx::Result<Option<Vec<String>>> {
        if page.label.is_none() {
            return Ok(page.clusters.clone());
        }
        db::page::labelled_clusters(&self.pool, page.filter()).await.map(Some)
    }

    /// Refuses an unknown cluster, so that a misspelt name does not pass for a cluster in which nothing has happened.
    pub async fn page(&self, query: Option<Query>, caller: &Caller) -> CallResult<Page> {
        let query = query.unwrap_or_default();
        let cluster = text_filter(&query.cluster);
        if let Some(cluster) = &cluster {
            caller.check_cluster(cluster)?;
        }
        let namespace = text_filter(&query.namespace);
        if let Some(namespace) = &namespace {
            caller.check_namespace(namespace)?;
        }
        let label = parse_label_filter(&query.label)?;
        let until = period_end(query.since, query.until)?;
        if let Some(cluster) = &cluster
            && !db::page::is_known_cluster(&self.pool, cluster).await?
        {
            return Err(Refusal::no_such_cluster(cluster).into());
        }
        let size = if query.page_size == 0 { DEFAULT_SIZE } else { query.page_size.min(LARGEST_SIZE) };
        Ok(Page {
            names_a_cluster: cluster.is_some(),
            clusters: cluster.map(|name| vec![name]).or_else(|| caller.clusters.clone()),
            namespace,
            namespaces: caller.namespaces.clone(),
            label,
            name: text_filter(&query.name),
            kind: text_filter(&query.kind.to_lowercase()),
            policy: text_filter(&query.policy),
            search: text_filter(&query.search.trim().to_lowercase()),
            state: text_filter(&query.state),
            actor: text_filter(&query.actor),
            action: text_filter(query.action.trim()),
            id: None,
            between: None,
            skips_usage: false,
            since: query.since.map(unix_seconds),
            until,
            size: size as usize,
            token: query.page_token,
        })
    }
}

/// The API leaves a filter empty to mean that there is none.
fn text_filter(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| db::name(text))
}

fn unix_seconds(time: Timestamp) -> f64 {
    time.to_jiff().as_microsecond().max(0) as f64 / 1e6
}

/// A period ends before `until`. One from a day until the same day would be empty, so it means that whole day. Any
/// other time that is given twice means that second.
fn period_end(since: Option<Timestamp>, until: Option<Timestamp>) -> Result<Option<f64>, Refusal> {
    let Some((since, until)) = since.zip(until) else { return Ok(until.map(unix_seconds)) };
    if since == until {
        let is_midnight = until.seconds % SECONDS_PER_DAY == 0 && until.nanos == 0;
        let length = if is_midnight { SECONDS_PER_DAY } else { 1 };
        return Ok(Some(unix_seconds(until) + length as f64));
    }
    if until.to_jiff() < since.to_jiff() {
        return Err(Refusal::invalid_argument("since must not be later than until"));
    }
    Ok(Some(unix_seconds(until)))
}

fn parse_label_key(key: &str) -> Result<String, Refusal> {
    check_label_key(key).map_err(|error| Refusal::invalid_argument(error.to_string()))?;
    Ok(key.into())
}

fn parse_label_filter(text: &str) -> Result<Option<Vec<Requirement>>, Refusal> {
    if text.is_empty() {
        return Ok(None);
    }
    if text.len() > LONGEST_SELECTOR {
        return Err(Refusal::invalid_argument(format!("a label selector may have up to {LONGEST_SELECTOR} bytes")));
    }
    parse_requirements(text).map(Some).map_err(|cause| {
        Refusal::invalid_argument(format!(
            "{text:?} is not a label selector: {cause}. Examples: team=shop, 'tier in (web,api),env!=dev,!canary'"
        ))
    })
}

pub(super) fn parse_group_by(text: &str) -> Result<GroupBy, Refusal> {
    if let Some(key) = text.strip_prefix("label:") {
        return Ok(GroupBy::Label { key: parse_label_key(key)? });
    }
    match text {
        "cluster" => Ok(GroupBy::Cluster),
        "namespace" => Ok(GroupBy::Namespace),
        _ => Err(Refusal::invalid_argument("group_by must be cluster or namespace, or label:KEY")),
    }
}

impl Page {
    /// Refuses every filter but the cluster and those in `supported`. If a listing ignored a filter, its items would
    /// look like matches.
    pub(super) fn only_by(&self, supported: &[&str]) -> Result<(), Refusal> {
        let filters = [
            ("namespace", self.namespace.is_some()),
            ("name", self.name.is_some()),
            ("kind", self.kind.is_some()),
            ("policy", self.policy.is_some()),
            ("search", self.search.is_some()),
            ("state", self.state.is_some()),
            ("actor", self.actor.is_some()),
            ("action", self.action.is_some()),
            ("time", self.since.is_some() || self.until.is_some()),
            ("label", self.label.is_some()),
        ];
        for (filter, is_given) in filters {
            if is_given && !supported.contains(&filter) {
                return Err(Refusal::invalid_argument(format!("this listing cannot be filtered by {filter}")));
            }
        }
        Ok(())
    }

    pub(super) fn filter(&self) -> Filter<'_> {
        Filter {
            clusters: self.clusters.as_deref(),
            visible_namespaces: self.namespaces.as_deref(),
            namespace: self.namespace.as_deref(),
            name: self.name.as_deref(),
            kind: self.kind.as_deref(),
            policy: self.policy.as_deref(),
            search: self.search.as_deref(),
            label: self.label.as_deref(),
            id: self.id,
            between: self.between.as_ref(),
            since: self.since,
            until: self.until,
        }
    }

    /// The `kind` filter of a listing of policies, where it must be one of Shipshape's own kinds.
    pub(super) fn policy_kind(&self) -> Result<Option<Kind>, Refusal> {
        let kind = self.kind.as_deref().map(str::parse::<Kind>).transpose();
        kind.map_err(|error| Refusal::invalid_argument(error.to_string()))
    }

    pub fn is_first(&self) -> bool {
        self.token.is_empty()
    }

    /// The sort key after which this page starts.
    pub(super) fn after<Key: DeserializeOwned>(&self) -> Result<Option<Key>, Refusal> {
        if self.is_first() {
            return Ok(None);
        }
        let key = hex::decode(&self.token).ok().and_then(|json| serde_json::from_slice(&json).ok());
        key.map(Some).ok_or_else(|| Refusal::invalid_argument("page_token is not one that this listing gave"))
    }

    /// How many items the page holds.
    pub(super) fn size(&self) -> i64 {
        self.size as i64
    }

    /// How many rows to fetch: one more than the page holds, to learn whether another page follows.
    pub(super) fn fetch(&self) -> i64 {
        self.size() + 1
    }

    /// The rows to fetch from a table of history, whose page tokens hold a time in microseconds and an id.
    pub(super) fn history_window<Id: DeserializeOwned>(&self) -> Result<Window<HistoryKey<Id>>, Refusal> {
        let after = self.after()?.map(|(micros, id)| HistoryKey { micros, id });
        Ok(Window { after, limit: self.fetch() })
    }

    /// Returns the page's rows and the next page's token. The token is empty if this page is the last.
    pub(super) fn cut<Row, Key: Serialize>(&self, mut rows: Vec<Row>, key: impl Fn(&Row) -> Key) -> (Vec<Row>, String) {
        let has_more = rows.len() > self.size;
        rows.truncate(self.size);
        let token = match rows.last() {
            Some(last) if has_more => hex::encode(serde_json::json!(key(last)).to_string()),
            _ => String::new(),
        };
        (rows, token)
    }
}
