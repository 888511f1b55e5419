//! The listings as `shipshape get` prints them. They are sent a page at a time, so their length has no limit.

use axum::{
    body::Body,
    extract::{Path, RawQuery, State},
    http::{HeaderMap, HeaderValue, header},
    response::{IntoResponse, Response},
};
use futures::{Stream, StreamExt, stream};
use serde_json::{Value, json};
use shipshape_proto::v1::*;
use shipshape_render::text::Csv;
use tonic::Status;

use super::{
    client::{Client, Credential, client},
    error::HttpError,
};
use crate::api::Stack;

const FILTERS: [&str; 12] =
    ["cluster", "namespace", "name", "kind", "policy", "since", "until", "search", "state", "label", "actor", "action"];
const PAGE_SIZE: usize = 1000;
const DEFAULT_HISTORY_LIMIT: usize = 100;
/// CSV has no place for the clusters that did not answer, so this header counts them.
const UNANSWERED_HEADER: &str = "shipshape-unanswered-clusters";

/// `parameter` gives each filter's text, which is empty if it is not set.
pub fn query<'a>(parameter: impl Fn(&str) -> &'a str) -> Result<Query, Status> {
    let text = |name: &str| parameter(name).trim().to_owned();
    let time = |name: &str| match parameter(name).trim() {
        "" => Ok(None),
        given => given.parse().map(Some).map_err(|cure| Status::invalid_argument(format!("{name}: {cure}"))),
    };
    Ok(Query {
        cluster: text("cluster"),
        namespace: text("namespace"),
        name: text("name"),
        kind: text("kind"),
        policy: text("policy"),
        since: time("since")?,
        until: time("until")?,
        search: text("search"),
        state: text("state"),
        label: text("label"),
        actor: text("actor"),
        action: text("action"),
        ..Query::default()
    })
}

#[derive(Clone, Copy)]
pub enum Format {
    Json,
    Csv,
}

/// Reads a listing a page at a time.
struct Pages {
    api: Client,
    listing: String,
    query: Query,
    /// Some listings take more than a query.
    parameters: Parameters,
    /// How many more items are wanted.
    left: usize,
}

impl Pages {
    /// Fetches the next page, as the JSON of the listing's response.
    async fn next(&mut self) -> Result<Value, Status> {
        let api = &mut self.api;
        let query = Some(Query { page_size: self.left.min(PAGE_SIZE) as u32, ..self.query.clone() });
        let text = |name: &str| self.parameters.get(name).to_owned();
        let page = match self.listing.as_str() {
            "clusters" => json!(api.list_clusters(ListClustersRequest { query }).await?.get_ref()),
            "policies" => json!(api.list_policies(ListPoliciesRequest { query, summary: false }).await?.get_ref()),
            "budgets" => json!(api.list_budgets(ListBudgetsRequest { query }).await?.get_ref()),
            "deletions" => json!(api.list_deletions(ListDeletionsRequest { query }).await?.get_ref()),
            "changes" => json!(api.list_changes(ListChangesRequest { query }).await?.get_ref()),
            "recommendations" => {
                let request = ListRecommendationsRequest { query, skip_usage: false };
                json!(api.list_recommendations(request).await?.get_ref())
            }
            "savings" => {
                let request = ListSavingsRequest { query, group_by: text("groupBy"), steps: 0 };
                json!(api.list_savings(request).await?.get_ref())
            }
            "findings" => {
                let request = ListFindingsRequest {
                    query,
                    r#type: text("type"),
                    check: text("check"),
                    clusters: text("clusters"),
                };
                json!(api.list_findings(request).await?.get_ref())
            }
            "finding-groups" => {
                let request = ListFindingGroupsRequest {
                    query,
                    r#type: text("type"),
                    check: text("check"),
                    clusters: text("clusters"),
                    group_by: text("groupBy"),
                };
                json!(api.list_finding_groups(request).await?.get_ref())
            }
            "surveys" => {
                let request = ListSurveysRequest { query, clusters: text("clusters") };
                json!(api.list_surveys(request).await?.get_ref())
            }
            "audit" => json!(api.list_audit(ListAuditRequest { query }).await?.get_ref()),
            "tokens" => json!(api.list_tokens(ListTokensRequest { query }).await?.get_ref()),
            "join-tokens" => json!(api.list_join_tokens(ListJoinTokensRequest { query }).await?.get_ref()),
            "webhooks" => json!(api.list_webhooks(ListWebhooksRequest { query }).await?.get_ref()),
            "volumes" => {
                let mut volumes = api.list_volumes(ListVolumesRequest { query }).await?.into_inner();
                volumes.items.truncate(self.left);
                json!(volumes)
            }
            other => {
                return Err(Status::not_found(format!(
                    "there is no listing {other:?}; /api/v1/openapi.json describes them"
                )));
            }
        };
        self.query.page_token = page["nextPageToken"].as_str().unwrap_or_default().into();
        self.left = if self.query.page_token.is_empty() { 0 } else { self.left.saturating_sub(items(&page).len()) };
        Ok(page)
    }
}

fn items(page: &Value) -> &[Value] {
    shipshape_core::object::items(&page["items"])
}

pub async fn respond(
    api: Client,
    listing: String,
    query: Query,
    limit: usize,
    format: Format,
) -> Result<Response, Status> {
    respond_with(api, listing, query, vec![], limit, format).await
}

/// Like [`respond`], for a listing that has parameters of its own, such as the `type` of findings.
pub async fn respond_with(
    api: Client,
    listing: String,
    query: Query,
    parameters: Vec<(String, String)>,
    limit: usize,
    format: Format,
) -> Result<Response, Status> {
    send(Pages { api, listing, query, parameters: Parameters(parameters), left: limit }, format).await
}

/// An error on the first page is the answer. A later one breaks the connection, so that a part never passes for the whole.
async fn send(mut pages: Pages, format: Format) -> Result<Response, Status> {
    let listing = pages.listing.clone();
    let first = pages.next().await?;
    let field = |name: &str| first.get(name).map(|value| format!(",\"{name}\":{value}")).unwrap_or_default();
    let last_fields = ["totals", "unanswered"].map(field).concat();
    let unanswered = first["unanswered"].as_array().map(Vec::len);
    let later = stream::try_unfold(pages, async |mut pages| {
        if pages.left == 0 {
            return Ok::<_, Status>(None);
        }
        let page = pages.next().await?;
        Ok(Some((page, pages)))
    });
    let pages = stream::iter([Ok(first)]).chain(later);
    let mut response = match format {
        Format::Csv => csv_response(&listing, pages),
        Format::Json => json_response(pages, &last_fields),
    };
    if let Some(clusters) = unanswered {
        response.headers_mut().insert(UNANSWERED_HEADER, HeaderValue::from(clusters));
    }
    Ok(response)
}

fn csv_response(listing: &str, pages: impl Stream<Item = Result<Value, Status>> + Send + 'static) -> Response {
    let (mut csv, header) = Csv::of(listing);
    let rows = pages.map(move |page| Ok::<_, Status>(csv.rows(items(&page?))?));
    let body = Body::from_stream(stream::iter([Ok(header)]).chain(rows));
    ([(header::CONTENT_TYPE, "text/csv; charset=utf-8")], body).into_response()
}

/// `last_fields` is the JSON text that follows the items, with its leading comma.
fn json_response(pages: impl Stream<Item = Result<Value, Status>> + Send + 'static, last_fields: &str) -> Response {
    let mut separator = "";
    let list = pages.map(move |page| {
        let mut text = String::new();
        for item in items(&page?) {
            text.push_str(separator);
            text.push_str(&item.to_string());
            separator = ",";
        }
        Ok::<_, Status>(text)
    });
    let opening = stream::iter([Ok("{\"items\":[".to_owned())]);
    let closing = stream::iter([Ok(format!("]{last_fields}}}\n"))]);
    ([(header::CONTENT_TYPE, "application/json")], Body::from_stream(opening.chain(list).chain(closing)))
        .into_response()
}

/// The parameters in a listing's address.
struct Parameters(Vec<(String, String)>);

impl Parameters {
    /// Refuses an unknown or repeated parameter, since ignoring one would widen the filter.
    fn parse(text: &str, listing: &str) -> Result<Self, Status> {
        let own: &[&str] = match listing {
            "savings" => &["groupBy"],
            "findings" => &["type", "check", "clusters"],
            "finding-groups" => &["type", "check", "clusters", "groupBy"],
            "surveys" => &["clusters"],
            _ => &[],
        };
        let known = [&FILTERS[..], &["limit", "format"], own].concat();
        let mut given: Vec<(String, String)> = vec![];
        for (name, value) in form_urlencoded::parse(text.as_bytes()).into_owned() {
            let is_repeated = given.iter().any(|(earlier, _)| *earlier == name);
            if is_repeated || !known.contains(&name.as_str()) {
                let message = format!("{name:?} is unknown or repeated; use each of these once: {}", known.join(", "));
                return Err(Status::invalid_argument(message));
            }
            given.push((name, value));
        }
        Ok(Self(given))
    }

    /// Returns an empty string for a parameter that was not given.
    fn get(&self, name: &str) -> &str {
        self.0.iter().find(|(given, _)| given == name).map_or("", |(_, value)| value)
    }

    /// A history has no natural end, so by default only its newest records are listed.
    fn limit(&self, listing: &str) -> Result<usize, Status> {
        let limit = match self.get("limit") {
            "" if matches!(listing, "deletions" | "changes" | "audit") => DEFAULT_HISTORY_LIMIT,
            "" => 0,
            text => text.parse().map_err(|_| Status::invalid_argument("limit must be a whole number, or 0 for all"))?,
        };
        Ok(if limit == 0 { usize::MAX } else { limit })
    }

    fn format(&self) -> Result<Format, Status> {
        match self.get("format") {
            "" | "json" => Ok(Format::Json),
            "csv" => Ok(Format::Csv),
            _ => Err(Status::invalid_argument("format must be json or csv")),
        }
    }
}

pub async fn get(
    State(stack): State<Stack>,
    Path(listing): Path<String>,
    RawQuery(text): RawQuery,
    headers: HeaderMap,
) -> Result<Response, HttpError> {
    let parameters = Parameters::parse(text.as_deref().unwrap_or_default(), &listing)?;
    let limit = parameters.limit(&listing)?;
    let format = parameters.format()?;
    let query = query(|name| parameters.get(name))?;
    let api = client(stack, Credential::Headers(headers));
    Ok(send(Pages { api, listing, query, parameters, left: limit }, format).await?)
}
