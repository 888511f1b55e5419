//! `shipshape get recommendations --write`: edits a checkout, and lists what came of each recommendation.

use std::{collections::HashSet, path::PathBuf};

use anyhow::Result;
use clap::Args;
use serde_json::json;
use shipshape_checkout::{Item, Listing, Outcome, Report};
use shipshape_proto::v1::{ListRecommendationsRequest, Query, Recommendation};

use super::{
    hub::Hub,
    paging::{self, Page},
};
use crate::output::{self, Format, Row, count, printable};

#[derive(Args)]
pub struct WriteFlags {
    /// Write recommendations into the manifests, Kustomize folders and marked Helm values under this folder
    // With a limit, a file that several clusters share could get the advice of only the smallest.
    #[arg(long, value_name = "DIR", value_parser = folder, conflicts_with_all = ["watch", "group_by", "limit"])]
    write: Option<PathBuf>,
    /// With --write: skip a change of less than this, unless it is a raise after an OOM kill
    #[arg(long, value_name = "PERCENT", default_value = "10%", value_parser = percentage, requires = "write")]
    threshold: f64,
}

impl WriteFlags {
    pub fn is_set(&self) -> bool {
        self.write.is_some()
    }

    /// `advice` is what `query` gave.
    pub async fn run(&self, hub: &mut Hub, query: Query, advice: &[Recommendation], format: Format) -> Result<()> {
        let Some(folder) = &self.write else { return Ok(()) };
        let left_out = left_out(hub, &query, advice).await?;
        let cluster = Some(query.cluster.as_str()).filter(|cluster| !cluster.is_empty());
        let report =
            shipshape_checkout::write(folder, Listing { advice, left_out: &left_out, cluster }, self.threshold)?;
        for warning in &report.warnings {
            eprintln!("warning: {}", printable(warning));
        }
        match format {
            Format::Table => output::write(table(&report)),
            _ => output::print_listing(&json!(report), format),
        }
    }
}

/// What the filters hide. `--cluster` still holds, since it is how a user says whose a folder is.
async fn left_out(hub: &mut Hub, query: &Query, advice: &[Recommendation]) -> Result<Vec<Recommendation>> {
    let unfiltered = Query { cluster: query.cluster.clone(), ..Query::default() };
    if unfiltered == *query {
        return Ok(vec![]);
    }
    let fetch_page = async |query| {
        let request = ListRecommendationsRequest { query: Some(query), skip_usage: false };
        let response = hub.list_recommendations(request).await?.into_inner();
        Ok(Page::new(response.items, response.next_page_token))
    };
    let all: Vec<Recommendation> = paging::fetch(unfiltered, paging::NO_LIMIT, fetch_page).await?.items;
    let selected: HashSet<_> = advice.iter().map(key).collect();
    Ok(all.into_iter().filter(|other| !selected.contains(&key(other))).collect())
}

fn key(advice: &Recommendation) -> [String; 4] {
    [&advice.cluster, &advice.namespace, &advice.workload, &advice.container].map(String::clone)
}

fn folder(text: &str) -> Result<PathBuf, &'static str> {
    Some(PathBuf::from(text)).filter(|path| path.is_dir()).ok_or("there is no such folder")
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.strip_suffix('%').unwrap_or(text).parse::<f64>().ok();
    number.filter(|number| (0.0..=100.0).contains(number)).ok_or("use a percentage from 0 to 100, such as 10%")
}

fn table(report: &Report) -> String {
    let listed: Vec<_> = report.items.iter().filter(|item| item.outcome != Outcome::Unchanged).cloned().collect();
    let number = |outcome| report.items.iter().filter(|item| item.outcome == outcome).count();
    format!(
        "{}Changed {} in {}. {} skipped, {} not found, {} as advised already.\n",
        output::table(&listed),
        count(number(Outcome::Changed), "value"),
        count(report.files.len(), "file"),
        number(Outcome::Skipped),
        number(Outcome::NotFound),
        number(Outcome::Unchanged),
    )
}

impl Row for Item {
    const HEADER: &[&str] =
        &["RESULT", "CLUSTERS", "NAMESPACE", "OBJECT", "CONTAINER", "FIELD", "FROM", "TO", "FILE", "NOTE"];

    fn cells(&self) -> Vec<String> {
        let Self { outcome, clusters, namespace, object, container, field, from, to, file, note } = self.clone();
        let clusters = shipshape_render::text::first_few(&clusters, 3);
        vec![outcome.to_string(), clusters, namespace, object, container, field, from, to, file, note]
    }
}
