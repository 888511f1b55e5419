//! `shipshape get`: prints a listing once, summed up in groups, or with a watch.

use anyhow::Result;
use clap::{Args, ValueEnum, error::ErrorKind};
use serde_json::json;
use shipshape_proto::v1::{
    CountDeletionsRequest, GetSavingsRequest, ListRecommendationsRequest, ListSavingsRequest, Query,
};
use shipshape_render::{savings, text::grouping};

use super::{
    checkout::WriteFlags,
    filter::Filter,
    findings::{self, FindingFilter},
    hub::Hub,
    listings,
    paging::{self, Fetched, Page},
    recommendations,
    tables::UngroupedSavings,
    volumes,
    watch::{Watch, WatchedListing},
};
use crate::output::{self, Format, Row};

/// The hub gives no more groups than this.
const MAX_GROUPS: usize = 1000;
/// Deletions, changes and the audit grow without end, so by default only the newest are listed.
const DEFAULT_HISTORY_LIMIT: usize = 100;

#[derive(Args)]
pub struct Flags {
    /// What to list
    listing: Listing,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    findings: FindingFilter,
    /// At most this many; 0 means all [default: 100 deletions, changes or audit entries, and all of the rest]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Then print each change, of deletions, changes, policies or clusters. JSON has one item a line
    #[arg(short, long)]
    watch: bool,
    /// Sum up findings, recommendations, deletions or savings by cluster, by namespace, or by a label's key, such as team. Findings also by type or check, and savings by policy
    #[arg(long, value_name = "KEY", conflicts_with = "watch")]
    group_by: Option<String>,
    /// How to print the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: GetFormat,
    /// With -o patch: state metadata.namespace, for manifests that do [default: only if there are several namespaces]
    #[arg(long)]
    with_namespace: bool,
    #[command(flatten)]
    checkout: WriteFlags,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum GetFormat {
    Table,
    Json,
    Yaml,
    Csv,
    /// Of recommendations: strategic merge patches to commit
    Patch,
}

impl GetFormat {
    fn format(self) -> Format {
        match self {
            Self::Table | Self::Patch => Format::Table,
            Self::Json => Format::Json,
            Self::Yaml => Format::Yaml,
            Self::Csv => Format::Csv,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Listing {
    #[value(alias = "cluster")]
    Clusters,
    #[value(alias = "policy")]
    Policies,
    #[value(alias = "budget")]
    Budgets,
    #[value(alias = "deletion")]
    Deletions,
    #[value(alias = "change")]
    Changes,
    #[value(alias = "finding")]
    Findings,
    #[value(alias = "survey")]
    Surveys,
    #[value(alias = "recommendation")]
    Recommendations,
    #[value(alias = "saving")]
    Savings,
    #[value(alias = "volume")]
    Volumes,
    Audit,
    #[value(alias = "token")]
    Tokens,
    #[value(alias = "join-token")]
    JoinTokens,
    #[value(alias = "webhook")]
    Webhooks,
}

impl Listing {
    /// Returns `None` for a listing that cannot be watched.
    fn watched(self) -> Option<WatchedListing> {
        match self {
            Self::Deletions => Some(WatchedListing::Deletions),
            Self::Changes => Some(WatchedListing::Changes),
            Self::Policies => Some(WatchedListing::Policies),
            Self::Clusters => Some(WatchedListing::Clusters),
            _ => None,
        }
    }

    fn empty_message(self) -> &'static str {
        match self {
            Self::Findings => "No findings.",
            Self::Clusters | Self::Surveys => "No clusters. `shipshape cluster add NAME` adds one.",
            Self::Policies => "No policies. `shipshape apply -f FILE --clusters SELECTOR` adds one.",
            Self::Budgets => "No budgets, so only each policy's and each agent's own rate binds.",
            Self::Deletions => "Nothing has been deleted.",
            Self::Webhooks => "No webhooks. `shipshape webhook create NAME --url URL` adds one.",
            Self::Audit | Self::Tokens | Self::JoinTokens => "There is none that this token may see.",
            Self::Volumes => "No volume is being kept in the clusters that answered.",
            Self::Changes => "No pod has been changed.",
            Self::Savings => "Nothing has been saved yet. `shipshape get recommendations` shows what could be.",
            Self::Recommendations => {
                "No recommendations yet. They come within a minute of an agent's seeing a running pod."
            }
        }
    }
}

impl Flags {
    pub async fn run(self, connect: impl Future<Output = Result<Hub>>) -> Result<()> {
        self.check_usage();
        let mut hub = connect.await?;
        if let Some(key) = &self.group_by
            && matches!(self.listing, Listing::Recommendations | Listing::Deletions)
        {
            return self.print_groups(&mut hub, grouping(key)).await;
        }
        match self.listing {
            Listing::Clusters => self.print_listing(&mut hub, listings::clusters).await,
            Listing::Policies => self.print_listing(&mut hub, listings::policies).await,
            Listing::Budgets => self.print_listing(&mut hub, listings::budgets).await,
            Listing::Deletions => self.print_listing(&mut hub, listings::deletions).await,
            Listing::Changes => self.print_listing(&mut hub, listings::changes).await,
            Listing::Audit => self.print_listing(&mut hub, listings::audit).await,
            Listing::Tokens => self.print_listing(&mut hub, listings::tokens).await,
            Listing::JoinTokens => self.print_listing(&mut hub, listings::join_tokens).await,
            Listing::Webhooks => self.print_listing(&mut hub, listings::webhooks).await,
            Listing::Findings => self.print_findings(&mut hub).await,
            Listing::Surveys => {
                self.print_listing(&mut hub, async |hub, query| self.findings.surveys(hub, query).await).await
            }
            Listing::Savings => self.print_savings(&mut hub).await,
            Listing::Volumes => self.print_volumes(&mut hub).await,
            Listing::Recommendations => self.print_recommendations(&mut hub).await,
        }
    }

    /// Exits as clap does if a flag does not fit the listing. clap's own rules cannot express these conditions.
    fn check_usage(&self) {
        let is_patch = self.output == GetFormat::Patch;
        let can_group = matches!(
            self.listing,
            Listing::Deletions | Listing::Findings | Listing::Recommendations | Listing::Savings
        ) && !is_patch;
        let message = if is_patch && self.listing != Listing::Recommendations {
            "-o patch is for `get recommendations`\n"
        } else if self.checkout.is_set() && (is_patch || self.listing != Listing::Recommendations) {
            "--write is for `get recommendations`, without -o patch\n"
        } else if self.with_namespace && !is_patch {
            "--with-namespace is for -o patch\n"
        } else if self.watch && self.listing.watched().is_none() {
            "--watch is for deletions, changes, policies and clusters\n"
        } else if self.group_by.is_some() && !can_group {
            "--group-by is for deletions, findings, recommendations and savings, without -o patch\n"
        } else if self.findings.names_type_or_check() && self.listing != Listing::Findings {
            "--type and --check are for `get findings`\n"
        } else if self.findings.selects_clusters() && !matches!(self.listing, Listing::Findings | Listing::Surveys) {
            "--clusters is for findings and surveys\n"
        } else {
            return;
        };
        clap::Error::raw(ErrorKind::InvalidValue, message).exit()
    }

    async fn print_listing<T: Row>(
        &self,
        hub: &mut Hub,
        fetch_page: impl AsyncFn(&mut Hub, Query) -> Result<Page<T>>,
    ) -> Result<()> {
        // The watch starts before the listing, so that nothing falls between the two.
        let watch = match self.listing.watched() {
            Some(listing) if self.watch => Some(Watch::start(hub.clone(), listing, self.filter.query()).await?),
            _ => None,
        };
        let mut fetched = self.fetch(async |query| fetch_page(hub, query).await).await?;
        if let Some(watch) = watch {
            // The hub lists records newest first, but a watch adds new ones at the bottom.
            if matches!(self.listing, Listing::Deletions | Listing::Changes) {
                fetched.items.reverse();
            }
            return watch.follow(&fetched.items, self.output.format()).await;
        }
        output::print(&fetched.items, self.output.format())?;
        self.print_footnote(&fetched);
        Ok(())
    }

    async fn print_recommendations(&self, hub: &mut Hub) -> Result<()> {
        let mut totals = None;
        let fetch_page = async |query| {
            let request = ListRecommendationsRequest { query: Some(query), skip_usage: false };
            let response = hub.list_recommendations(request).await?.into_inner();
            if totals.is_none() {
                totals = response.totals;
            }
            Ok(Page::new(response.items, response.next_page_token))
        };
        let fetched = self.fetch(fetch_page).await?;
        if self.output == GetFormat::Patch {
            recommendations::print_patches(&fetched.items, self.with_namespace)?;
        } else if self.checkout.is_set() {
            self.checkout.run(hub, self.filter.query(), &fetched.items, self.output.format()).await?;
        } else {
            recommendations::print(&fetched.items, &totals.unwrap_or_default(), self.output.format())?;
        }
        self.print_footnote(&fetched);
        Ok(())
    }

    async fn print_findings(&self, hub: &mut Hub) -> Result<()> {
        let format = self.output.format();
        let surveys = self.findings.surveys_behind(hub, self.filter.query()).await?;
        let mut totals = None;
        if let Some(key) = &self.group_by {
            let fetched = self.fetch(async |query| self.findings.groups(hub, query, key, &mut totals).await).await?;
            findings::print(&fetched.items, &totals.unwrap_or_default(), &surveys, format)?;
            self.print_footnote(&fetched);
        } else {
            let fetched = self.fetch(async |query| self.findings.findings(hub, query, &mut totals).await).await?;
            findings::print(&fetched.items, &totals.unwrap_or_default(), &surveys, format)?;
            self.print_footnote(&fetched);
        }
        findings::warn_of_gaps(&surveys);
        Ok(())
    }

    async fn print_savings(&self, hub: &mut Hub) -> Result<()> {
        let group_by = match self.group_by.as_deref() {
            None => String::new(),
            Some("policy") => "policy".into(),
            Some(key) => grouping(key),
        };
        let mut totals = None;
        let fetch_page = async |query| {
            let request = ListSavingsRequest { query: Some(query), group_by: group_by.clone(), steps: 0 };
            let response = hub.list_savings(request).await?.into_inner();
            if totals.is_none() {
                totals = response.totals;
            }
            Ok(Page::new(response.items, response.next_page_token))
        };
        let fetched = self.fetch(fetch_page).await?;
        let items = &fetched.items;
        let totals = totals.unwrap_or_default();
        match self.output.format() {
            Format::Table if items.is_empty() => {}
            Format::Table => {
                let table = match self.group_by {
                    Some(_) => output::table(items),
                    None => output::table(&Vec::from_iter(items.iter().map(UngroupedSavings))),
                };
                output::write(format!("{table}\n{}", savings::summary(&totals)))?;
            }
            Format::Csv => output::print(items, Format::Csv)?,
            format => output::print_listing(&json!({"items": items, "totals": totals}), format)?,
        }
        self.print_footnote(&fetched);
        Ok(())
    }

    /// The hub gives them all at once, and the total is of them all.
    async fn print_volumes(&self, hub: &mut Hub) -> Result<()> {
        let mut listing = volumes::list(hub, self.filter.query()).await?;
        let limit = self.limit.filter(|limit| *limit > 0).unwrap_or(paging::NO_LIMIT);
        let has_more = listing.items.len() > limit;
        listing.items.truncate(limit);
        volumes::print(&listing, self.output.format())?;
        self.print_footnote(&Fetched { items: listing.items, has_more });
        Ok(())
    }

    /// The listing is recommendations or deletions.
    async fn print_groups(&self, hub: &mut Hub, group_by: String) -> Result<()> {
        let limit = self.limit.filter(|limit| (1..MAX_GROUPS).contains(limit)).unwrap_or(MAX_GROUPS);
        let query = Some(Query { page_size: limit as u32, ..self.filter.query() });
        if self.listing == Listing::Recommendations {
            let request = GetSavingsRequest { query, group_by, skip_usage: false };
            let response = hub.get_savings(request).await?.into_inner();
            self.print_group_rows(&response.items)
        } else {
            let response = hub.count_deletions(CountDeletionsRequest { query, group_by }).await?.into_inner();
            self.print_group_rows(&response.items)
        }
    }

    fn print_group_rows<T: Row>(&self, groups: &[T]) -> Result<()> {
        output::print(groups, self.output.format())?;
        if groups.len() == MAX_GROUPS {
            eprintln!("Only the first {MAX_GROUPS} groups are shown; narrow the filter for the rest.");
        } else if groups.is_empty() {
            self.explain_empty_table();
        }
        Ok(())
    }

    async fn fetch<T>(&self, fetch_page: impl AsyncFnMut(Query) -> Result<Page<T>>) -> Result<Fetched<T>> {
        let limit = match (self.limit, self.listing) {
            (None, Listing::Deletions | Listing::Changes | Listing::Audit) => DEFAULT_HISTORY_LIMIT,
            (None | Some(0), _) => paging::NO_LIMIT,
            (Some(limit), _) => limit,
        };
        paging::fetch(self.filter.query(), limit, fetch_page).await
    }

    fn print_footnote<T>(&self, fetched: &Fetched<T>) {
        if fetched.has_more {
            eprintln!("There are more than these {}; --limit 0 shows all.", fetched.items.len());
        } else if fetched.items.is_empty() {
            self.explain_empty_table();
        }
    }

    fn explain_empty_table(&self) {
        if self.output.format() == Format::Table {
            let is_filtered = self.filter.is_set() || self.findings.is_set();
            let message = if is_filtered { "Nothing matches." } else { self.listing.empty_message() };
            eprintln!("{message}");
        }
    }
}
